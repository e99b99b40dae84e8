"""Shared memory that outlives its processes, under a path.

It is a file in /dev/shm where that has room to spare. Otherwise it is a System V segment, which the size of /dev/shm
does not limit, and the path is a link whose text is the segment's key.
"""

import ctypes
import mmap
import os
import secrets
import shutil
import stat
import time
import weakref
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from dualplane.errors import StateError, ignoring
from dualplane.formatting import format_bytes
from dualplane.system import free_memory, lifetime

_LEFT_FOR_OTHERS = 1 << 30  # DataLoader workers and NCCL crash in a full /dev/shm. They keep this, or half of it.
_KEY_PREFIX = 0x64  # With the tail of its size, this marks a segment as dualplane's.
_SIZE_TAIL = 1357
_IPC_CREATE_NEW = 0o3000
_IPC_REMOVE = 0
_FAILED = ctypes.c_void_p(-1).value

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.shmget.argtypes = [ctypes.c_int, ctypes.c_size_t, ctypes.c_int]
_libc.mmap.restype = _libc.shmat.restype = ctypes.c_void_p


class Segment(NamedTuple):
    """One piece of shared memory, told from whatever later takes its path."""

    number: int  # The file's inode, or the System V key.
    nbytes: int
    is_file: bool


def find(path: Path | str) -> Segment | None:
    try:
        found = os.lstat(path)
        if stat.S_ISLNK(found.st_mode):
            key, nbytes = os.readlink(path).split()
            return Segment(int(key), int(nbytes), False)
    except FileNotFoundError:
        return None
    return Segment(found.st_ino, found.st_size, True)


def create(path: Path, nbytes: int) -> None:
    """Raises StateError if the host has no room, and FileNotFoundError if the folder is gone."""
    room = shutil.disk_usage(path.parent)
    if lifetime.ROOT == lifetime.SHM and room.free - nbytes >= min(_LEFT_FOR_OTHERS, room.total // 2):
        with path.open("xb") as file, ignoring(OSError):
            return os.posix_fallocate(file.fileno(), 0, nbytes)  # Or a full /dev/shm would be a SIGBUS.
        path.unlink()
    nbytes += (_SIZE_TAIL - nbytes) % mmap.PAGESIZE
    key = _KEY_PREFIX << 24 | secrets.randbits(24)
    while _libc.shmget(key, 0, 0) >= 0:
        key = _KEY_PREFIX << 24 | secrets.randbits(24)
    path.symlink_to(f"{key} {nbytes}")  # First, so that a kill leaves no segment without a link.
    if _libc.shmget(key, nbytes, _IPC_CREATE_NEW | 0o600) < 0:
        path.unlink()
        raise StateError(
            f"a commit needs {format_bytes(nbytes)} of shared memory, and neither {lifetime.SHM} nor System V has that "
            f"({os.strerror(ctypes.get_errno())}). Raise the size of {lifetime.SHM}: with Docker, by --shm-size."
        )


def require_spare_memory(nbytes: int, ranks: int) -> None:
    """For what the job can do without. The kernel grants a segment that it cannot fill, and then kills a process.

    All of the host's `ranks` may be asking at once.
    """
    if (ranks + 1) * nbytes > (available := free_memory.available_bytes()):
        raise StateError(f"a copy needs {format_bytes(nbytes)}, and only {format_bytes(available)} of memory is free")


def attach(path: Path, segment: Segment) -> Tensor:
    """The segment's bytes, for as long as the tensor lives. Unlike Python's mmap, it keeps no descriptor."""
    if segment.is_file:
        with path.open("r+b", buffering=0) as file:
            if os.fstat(file.fileno()).st_ino != segment.number:
                raise FileNotFoundError(f"{path} has been replaced")
            access = mmap.PROT_READ | mmap.PROT_WRITE
            address = _libc.mmap(None, segment.nbytes, access, mmap.MAP_SHARED | mmap.MAP_POPULATE, file.fileno(), 0)
    else:
        address = _libc.shmat(_libc.shmget(segment.number, segment.nbytes, 0), None, 0)
    if address == _FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
    pages = (ctypes.c_char * segment.nbytes).from_address(address)
    weakref.finalize(pages, _libc.munmap, address, segment.nbytes).atexit = False
    return torch.frombuffer(pages, dtype=torch.uint8)


def remove(path: Path, known: Segment | None = None) -> None:
    """Free what lies at the path, and a segment that used to. Each goes once no process has it attached."""
    for segment in {find(path), known}:
        if segment is not None and not segment.is_file:
            _libc.shmctl(_libc.shmget(segment.number, 0, 0), _IPC_REMOVE, None)
    path.unlink(missing_ok=True)


def remove_orphans() -> None:
    """Free this user's System V segments whose links were deleted, once no restart can still be after them."""
    with ignoring(OSError):
        names, *rows = (line.split() for line in Path("/proc/sysvipc/shm").read_text().splitlines())
        for row in (dict(zip(names, map(int, row), strict=True)) for row in rows):
            is_ours = (row["key"] >> 24, row["size"] % mmap.PAGESIZE) == (_KEY_PREFIX, _SIZE_TAIL)
            is_idle = not row["nattch"] and time.time() - max(row["dtime"], row["ctime"]) > lifetime.RESTART_SECONDS
            if is_ours and is_idle and row["uid"] == os.getuid():
                linked = map(find, lifetime.ROOT.glob("dualplane-commits-*/*/*.data"))
                if Segment(row["key"], row["size"], False) not in linked:
                    _libc.shmctl(row["shmid"], _IPC_REMOVE, None)
