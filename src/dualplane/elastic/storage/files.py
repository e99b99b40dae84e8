"""Listing, writing and deleting at any location. No call needs a lock, an append or the renaming of a folder.

A disk's failures are OSErrors, and a store's are StoreErrors.
"""

import contextlib
import errno
import functools
import os
import secrets
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import psutil
import xxhash

from dualplane.elastic.storage import guard
from dualplane.elastic.storage.requests import StoreError
from dualplane.elastic.storage.thread import note_progress
from dualplane.elastic.storage.url import Location, Url
from dualplane.errors import ignoring

FLUSH_BYTES = 1 << 30  # So that a long write keeps showing that it is not stuck.
_CANNOT_RENAME = (errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM, errno.EXDEV, errno.EINVAL)


def entries(folder: Location, prefix: str = "") -> dict[str, bool]:
    """Whether each name in a folder that starts with `prefix` is a folder. In a store, a missing folder is empty."""
    if isinstance(folder, Url):
        return folder.client.entries(folder.address, prefix)
    with os.scandir(folder) as found:
        return {one.name: _may_be_folder(one) for one in found if one.name.startswith(prefix)}


def names(folder: Location, prefix: str = "") -> list[str]:
    if isinstance(folder, Url):
        return list(entries(folder, prefix))
    return [name for name in os.listdir(folder) if name.startswith(prefix)]


def size_of(path: Location) -> int:
    return path.stat().size if isinstance(path, Url) else path.stat().st_size


def modified(path: Location) -> float:
    """When a file last changed, by its own clock. Opening it makes NFS ask the server."""
    if isinstance(path, Url):
        return path.stat().modified
    with path.open("rb") as file:
        return os.fstat(file.fileno()).st_mtime


def head_of(path: Location, size: int) -> bytes:
    """A file's first bytes. Anything else has none."""
    if isinstance(path, Url):
        with contextlib.suppress(FileNotFoundError):
            return path.read_range(0, min(size, path.stat().size))
    elif path.is_file():
        with path.open("rb") as file:
            return file.read(size)
    return b""


def inode_of(folder: Location) -> int:
    """A number that tells a folder from a copy of it."""
    return xxhash.xxh3_64_intdigest(os.fsencode(str(folder))) >> 1 if isinstance(folder, Url) else folder.stat().st_ino


def volume_of(folder: Location) -> str:
    """What is mounted where a folder is or would be, or which server this process would ask for it."""
    if isinstance(folder, Url):
        from dualplane.elastic.storage.clients import server_of

        return server_of(folder.protocol)
    mount = next(path for path in (folder, *folder.parents) if os.path.ismount(path))
    found = mount.stat()
    return f"{found.st_dev} {found.st_ino}"


def make_folder(folder: Location) -> None:
    if isinstance(folder, Path):
        folder.mkdir(parents=True, exist_ok=True)


def put(path: Location, data: bytes, *, once: bool = False) -> None:
    """Write a small file that a reader may find torn, and that a power cut may empty. `once` forbids retries."""
    if isinstance(path, Url):
        return path.client.write(path.address, data, once=once)
    guard.confirm()
    path.write_bytes(data)


def replace(path: Location, data: bytes, *, durably: bool = True) -> None:
    """Make a small file appear, or change, in one step."""
    if isinstance(path, Url):
        return put(path, data)
    temporary = path.with_name(f"{path.name}.{secrets.token_hex(4)}.tmp")
    note_progress(path)
    try:
        _write(temporary, data, durably)
        guard.confirm()
        try:
            temporary.replace(path)
        except OSError as error:
            if error.errno not in _CANNOT_RENAME:
                raise
            _write(path, data, durably)  # This is a bucket's mount, where a file changes only when it is closed.
    finally:
        temporary.unlink(missing_ok=True)
    if durably:
        flush(path.parent)


def stream(path: Location, size: int, pieces: Iterable[memoryview]) -> None:
    """Write a large file durably, with no copy of it in memory."""
    if isinstance(path, Url):
        path.client.upload(path.address, size, pieces)
        if (stored := path.stat().size) != size:
            raise StoreError(f"{path} has {stored} bytes after an upload of {size}. Check the store.")
        return
    may_flush = size > FLUSH_BYTES and not _is_fuse(path)
    unflushed = 0
    guard.confirm()
    path.unlink(missing_ok=True)  # A suspended writer may still have it open.
    with path.open("wb") as file:
        for piece in pieces:
            file.write(piece)
            unflushed += len(piece)
            note_progress(path)
            if may_flush and unflushed >= FLUSH_BYTES:
                os.fsync(file.fileno())
                unflushed = 0
        file.flush()
        os.fsync(file.fileno())


def flush(folder: Location) -> None:
    """Make the names in a folder durable."""
    if isinstance(folder, Url):
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with ignoring(OSError):  # Some network file systems cannot flush a folder.
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def delete(folder: Location, doomed: Sequence[str], *, once: bool = False) -> None:
    """Delete those of a folder's files that exist. `once` forbids retries."""
    if isinstance(folder, Url):
        return folder.client.delete(folder.address, doomed, once=once)
    if doomed:
        guard.confirm()
    for name in doomed:
        (folder / name).unlink(missing_ok=True)
        note_progress(folder)


def remove_if_empty(folder: Location) -> None:
    if isinstance(folder, Url):
        return folder.client.remove_if_empty(folder.address)
    with ignoring(OSError):
        folder.rmdir()


def abort_uploads(folder: Location, is_ours: Callable[[str], bool]) -> None:
    """Drop the unfinished uploads that `is_ours` picks by their paths in the folder, if the store allows that."""
    if isinstance(folder, Url):
        with ignoring(StoreError):
            folder.client.abort_uploads(folder.address, is_ours)


@contextlib.contextmanager
def scratch_file(size: int) -> Iterator[Path]:
    """A nameless file for a download, which lasts for as long as it is mapped. It is in memory if no disk has room."""
    has_room = False
    with ignoring(OSError):
        has_room = shutil.disk_usage(tempfile.gettempdir()).free > 2 * size
    with tempfile.TemporaryFile() if has_room else open(os.memfd_create("dualplane"), "wb") as file:
        yield Path(f"/proc/self/fd/{file.fileno()}")


def download(url: Url, spans: Iterable[tuple[int, int]], copy: Path) -> None:
    """Copy ranges of a file to the same places in a local one, a few parts at a time."""
    from dualplane.elastic.storage import clients

    ranges: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if ranges and ranges[-1][1] == start:
            start, _ = ranges.pop()
        ranges += [(at, min(at + clients.PART_BYTES, end)) for at in range(start, end, clients.PART_BYTES)]

    turn = threading.Lock()

    def fetch(start: int, end: int) -> None:
        data = url.read_range(start, end)
        try:
            with turn:
                file.seek(start)
                file.write(data)
                file.flush()
        except OSError as error:
            raise StoreError(f"{url} cannot be downloaded: {error.strerror}. Set TMPDIR to a larger disk.") from error

    # Opened once: parts may arrive after a failure, when a scratch file's path has come to mean another file.
    file = copy.open("r+b")
    try:
        clients.run_overlapped(url, [functools.partial(fetch, *one) for one in ranges])
    finally:
        with ignoring(OSError):  # What a full disk has refused is refused again.
            file.close()


def _write(path: Path, data: bytes, durably: bool) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        if durably:
            os.fsync(file.fileno())


def _may_be_folder(entry: os.DirEntry[str]) -> bool:
    with ignoring(OSError):
        return entry.is_dir()
    return True


def _is_fuse(path: Path) -> bool:
    """On a bucket's mount, a flush may complete the upload, and then nothing can be added."""
    real = Path(os.path.realpath(path))
    mounts = {one.mountpoint: one.fstype for one in psutil.disk_partitions(all=True)}
    return next((mounts[str(one)] for one in real.parents if str(one) in mounts), "").startswith("fuse")
