"""Clients of object stores: the few requests that checkpoints need, on any fsspec file system and on S3."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import fsspec
import xxhash

from dualplane.elastic.storage.requests import StoreError, event_loop, send, time_limit
from dualplane.elastic.storage.thread import note_progress
from dualplane.errors import ignoring
from dualplane.system.jobs import Job, start_job

T = TypeVar("T")

PART_BYTES = 8 << 20
IN_FLIGHT = 4  # The parts of one file that move at once.
_MOST_PARTS = 10_000
_MOST_DELETIONS = 1000

_BUCKETS = ("s3", "gs", "abfs", "abfss", "az", "oci", "oss")  # They have no folders, and `makedirs` makes a bucket.
_EXTRAS = {"s3": "s3", "gs": "gcs"}
_SETTINGS = ("AWS_", "GOOGLE_", "GCSFS_", "AZURE_", "STORAGE_EMULATOR_HOST")
_SERVER_VARIABLES = {
    "s3": ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_PROFILE"),
    "gs": ("STORAGE_EMULATOR_HOST",),
}
_SERVER_OPTIONS = ("endpoint_url", "profile", "host", "port", "account_name")

_clients: dict[tuple[int, str, str], Client] = {}  # A parent's stay, since closing them would disturb its connections.


class FileStat(NamedTuple):
    """A file's size, and the time of its last change by the store's clock."""

    size: int
    modified: float


class Client:
    """A connection to any fsspec file system. Its calls take URLs, and raise FileNotFoundError or StoreError."""

    def __init__(self, fs: Any, protocol: str) -> None:
        self._fs = fs
        self._has_folders = protocol not in _BUCKETS
        self._turn = contextlib.nullcontext() if fs.async_impl else threading.Lock()

    def entries(self, folder: str, prefix: str = "") -> dict[str, bool]:
        """Whether each name in a folder that starts with `prefix` is a folder. One that is missing is empty."""
        try:
            found = self._send(folder, lambda: self._fs.ls(self._path(folder), detail=True))
        except FileNotFoundError:
            return {}
        own = self._path(folder).strip("/")
        inside = (one for one in found if one["name"].strip("/") != own)
        kinds = {one["name"].rstrip("/").rpartition("/")[2]: one["type"] == "directory" for one in inside}
        return {name: is_folder for name, is_folder in kinds.items() if name.startswith(prefix)}

    def contents(self, folder: str, prefix: str) -> dict[str, list[str]]:
        """The names in each of the subfolders that start with `prefix`."""
        subfolders = [name for name, is_folder in self.entries(folder, prefix).items() if is_folder]
        return {name: list(self.entries(f"{folder}/{name}")) for name in subfolders}

    def stat(self, url: str) -> FileStat:
        def look() -> FileStat:
            info = self._fs.info(self._path(url))
            if info["type"] == "directory":
                raise FileNotFoundError
            with contextlib.suppress(NotImplementedError):  # An archive can be read without.
                return FileStat(info["size"], self._fs.modified(self._path(url)).timestamp())
            return FileStat(info["size"], 0)

        return self._send(url, look)

    def read(self, url: str, *, nbytes: int = 0, once: bool = False, **span: int) -> bytes:
        """A whole file, or its bytes from `start` to `end`."""
        return bytes(self._send(url, lambda: self._fs.cat_file(self._path(url), **span), nbytes=nbytes, once=once))

    def write(self, url: str, data: bytes, *, once: bool = False) -> None:
        """Make a small file appear whole."""
        target = f"{url}.{secrets.token_hex(4)}.tmp" if self._has_folders else url
        self._make_parent(url)
        self._send(url, lambda: self._fs.pipe_file(self._path(target), data), nbytes=len(data), changes=True, once=once)
        if target != url:
            self._send(url, lambda: self._fs.mv(self._path(target), self._path(url)), changes=True, once=True)

    def upload(self, url: str, size: int, pieces: Iterable[memoryview]) -> None:
        """Stream a large file. The file system's own retries are the only ones, since a write cannot be repeated."""
        self._make_parent(url)
        part_bytes = _part_bytes(size)
        file = self._send(url, lambda: self._fs.open(self._path(url), "wb", block_size=part_bytes), changes=True)
        try:
            for part in _parts(pieces, part_bytes):
                self._send(url, functools.partial(file.write, part), nbytes=part_bytes, once=True)
            self._send(url, file.close, nbytes=part_bytes, changes=True, once=True)
        except BaseException:
            with ignoring(OSError, StoreError):
                self._send(url, file.discard, once=True)
            with ignoring(AttributeError):
                file.closed = True  # Or dropping it would complete the upload.
            raise

    def abort_uploads(self, folder: str, is_ours: Callable[[str], bool]) -> None:
        """Drop unfinished uploads, chosen by their paths within the folder. Only S3 keeps those for ever."""

    def delete(self, folder: str, names: Sequence[str], *, once: bool = False) -> None:
        for url in (f"{folder}/{name}" for name in names):
            with contextlib.suppress(FileNotFoundError):
                self._send(url, functools.partial(self._fs.rm_file, self._path(url)), changes=True, once=once)

    def remove_if_empty(self, folder: str) -> None:
        if self._has_folders and not self.entries(folder):
            with ignoring(OSError, StoreError):
                self._send(folder, lambda: self._fs.rmdir(self._path(folder)), once=True)

    def _path(self, url: str) -> str:
        return str(self._fs._strip_protocol(url))  # noqa: SLF001

    def _make_parent(self, url: str) -> None:
        if self._has_folders:
            self._send(url, lambda: self._fs.makedirs(self._path(url).rpartition("/")[0], exist_ok=True))

    def _send(self, url: str, call: Callable[[], T], **options: Any) -> T:
        def uncached() -> T:
            with self._turn:  # A blocking client has one connection.
                self._fs.invalidate_cache()
                return call()

        return send(url, uncached, **options)


class S3Client(Client):
    """A connection to S3, in single requests through s3fs, each of which can be cancelled and repeated.

    s3fs's own calls list a missing folder's parent, take a missing bucket for a missing key, and upload parts singly.
    """

    def entries(self, folder: str, prefix: str = "") -> dict[str, bool]:
        paths = self._list(folder, prefix, Delimiter="/")
        return {path.removesuffix("/"): path.endswith("/") for path in paths if path.strip("/")}

    def contents(self, folder: str, prefix: str) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for subfolder, slash, rest in (path.partition("/") for path in self._list(folder, prefix)):
            if slash and rest:
                found.setdefault(subfolder, []).append(rest.partition("/")[0])
        return found

    def stat(self, url: str) -> FileStat:
        if not _key(url):
            raise FileNotFoundError(url)
        head = self._call("head_object", url, Key=_key(url))
        return FileStat(head["ContentLength"], head["LastModified"].timestamp())

    def read(self, url: str, *, nbytes: int = 0, once: bool = False, **span: int) -> bytes:
        read = functools.partial(self._fs.cat_file, url, timeout=time_limit(nbytes), **span)
        return bytes(send(url, read, nbytes=nbytes, once=once))

    def write(self, url: str, data: bytes, *, once: bool = False) -> None:
        self._call("put_object", url, Key=_key(url), Body=data, changes=True, once=once)

    def upload(self, url: str, size: int, pieces: Iterable[memoryview]) -> None:
        if size <= PART_BYTES:
            return self.write(url, b"".join(pieces))
        upload_id = self._call("create_multipart_upload", url, Key=_key(url), changes=True)["UploadId"]
        upload = {"Key": _key(url), "UploadId": upload_id}

        def send_part(number: int, body: bytes) -> dict[str, Any]:
            reply = self._call("upload_part", url, PartNumber=number, Body=body, **upload)
            return {"PartNumber": number, **{key: reply[key] for key in ("ETag", "ChecksumSHA256") if key in reply}}

        try:
            bodies = enumerate(_parts(pieces, _part_bytes(size)), 1)
            parts = run_overlapped(url, (functools.partial(send_part, *body) for body in bodies))
            with contextlib.suppress(FileNotFoundError):  # The reply to an earlier try was lost, or it is aborted.
                self._call("complete_multipart_upload", url, MultipartUpload={"Parts": parts}, changes=True, **upload)
        except BaseException:
            with ignoring(OSError, StoreError):
                self._call("abort_multipart_upload", url, once=True, **upload)
            raise

    def abort_uploads(self, folder: str, is_ours: Callable[[str], bool]) -> None:
        start = _key(f"{folder}/")
        markers: dict[str, str] = {}
        while True:
            page = self._call("list_multipart_uploads", folder, Prefix=start, **markers)
            for one in page.get("Uploads", ()):
                if one["Key"].startswith(start) and is_ours(one["Key"].removeprefix(start)):
                    upload = {"Key": one["Key"], "UploadId": one["UploadId"]}
                    with contextlib.suppress(FileNotFoundError):
                        self._call("abort_multipart_upload", folder, changes=True, **upload)
            if not page.get("IsTruncated"):
                return
            markers = {"KeyMarker": page["NextKeyMarker"], "UploadIdMarker": page["NextUploadIdMarker"]}

    def delete(self, folder: str, names: Sequence[str], *, once: bool = False) -> None:
        """Some stores lack the request for many keys, and it reports failures only in its reply. Those go singly."""
        keys = [_key(f"{folder}/{name}") for name in names]
        for start in range(0, len(keys), _MOST_DELETIONS):
            left = keys[start : start + _MOST_DELETIONS]
            if len(left) > IN_FLIGHT:
                with ignoring(StoreError):
                    request = {"Objects": [{"Key": key} for key in left], "Quiet": True}
                    reply = self._call("delete_objects", folder, Delete=request, changes=True, once=True)
                    left = [one["Key"] for one in reply.get("Errors", ())]
            for key in left:
                with contextlib.suppress(FileNotFoundError):
                    self._call("delete_object", folder, Key=key, changes=True, once=once)

    def _list(self, folder: str, prefix: str, **options: str) -> list[str]:
        """Paths within a folder, from every page."""
        start = _key(f"{folder}/")
        keys = []
        while True:
            page = self._call("list_objects_v2", folder, Prefix=start + prefix, **options)
            keys += [one["Key"] for one in page.get("Contents", ())]
            keys += [one["Prefix"] for one in page.get("CommonPrefixes", ())]
            if not page.get("IsTruncated"):
                return [key.removeprefix(start) for key in keys]
            options["ContinuationToken"] = page["NextContinuationToken"]

    def _call(self, method: str, url: str, *, changes: Any = False, once: Any = False, **fields: Any) -> Any:
        nbytes = len(fields.get("Body", b""))
        if "MultipartUpload" in fields:  # The store may take a while to join the parts.
            nbytes = PART_BYTES * IN_FLIGHT
        fields.update(self._fs.req_kw, Bucket=url.split("/")[2], timeout=time_limit(nbytes))
        return send(url, lambda: self._fs.call_s3(method, **fields), nbytes=nbytes, changes=changes, once=once)


def client_of(protocol: str, root: str) -> Client:
    """This process's client for the store at `root`, with the settings as they are now. Raises StoreError."""
    key = os.getpid(), root, _digest_of_settings()
    if key not in _clients:
        _clients.setdefault(key, _connect(protocol, root))
    return _clients[key]


def server_of(protocol: str) -> str:
    """A digest of the settings that say which server a URL means. It takes no request, and covers no credential."""
    found = [os.environ.get(name) for name in _SERVER_VARIABLES.get(protocol, ())]
    for name in ("gs", "gcs") if protocol == "gs" else (protocol,):
        options = fsspec.config.conf.get(name, {})
        found += [one.get(key) for one in (options, options.get("client_kwargs", {})) for key in _SERVER_OPTIONS]
    return xxhash.xxh3_64_hexdigest(repr([str(one).rpartition("@")[2] for one in found if one]).encode())


def run_overlapped(subject: object, calls: Iterable[Callable[[], T]]) -> list[T]:
    """The calls' results. A few run at a time, and no more than those are taken from `calls`."""
    running: collections.deque[Job[T]] = collections.deque()
    results = []

    def finish_all_but(count: int) -> None:
        while len(running) > count:
            results.append(running.popleft().result())
            note_progress(subject)

    for call in calls:
        running.append(start_job(call))
        finish_all_but(IN_FLIGHT - 1)
    finish_all_but(0)
    return results


def _digest_of_settings() -> str:
    """They hold secrets, which a traceback that shows local variables must not find."""
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_SETTINGS))
    return xxhash.xxh3_128_hexdigest(ascii([variables, fsspec.config.conf]).encode())


def _connect(protocol: str, root: str) -> Client:
    try:
        kind = fsspec.get_filesystem_class(protocol)
    except (ImportError, ValueError) as error:
        remedy = f"Run: pip install 'dualplane[{_EXTRAS[protocol]}]'" if protocol in _EXTRAS else f"{error}."
        raise StoreError(f"{protocol}:// URLs need a package that cannot be imported. {remedy}") from error
    note_progress(root)
    options: dict[str, Any] = {"skip_instance_cache": True}
    if kind.async_impl:
        options.update(use_listings_cache=False, loop=event_loop(os.getpid()))
    if protocol != "s3":
        return Client(send(root, lambda: fsspec.url_to_fs(root, **options)[0]), protocol)
    config = {**fsspec.config.conf.get("s3", {}).get("config_kwargs", {}), "retries": {"total_max_attempts": 1}}
    fs = send(root, lambda: kind(config_kwargs=config, max_concurrency=1, **options))
    fs.retries = 1
    return S3Client(fs, protocol)


def _key(url: str) -> str:
    return "/".join(url.split("/")[3:])


def _part_bytes(size: int) -> int:
    return PART_BYTES * (size // (PART_BYTES * _MOST_PARTS) + 1)


def _parts(pieces: Iterable[memoryview], size: int) -> Iterator[bytes]:
    """The same bytes in parts of one size, but for the last."""
    return iter(functools.partial(_take_bytes, iter(pieces), [], size), b"")


def _take_bytes(pieces: Iterator[memoryview], rest: list[memoryview], size: int) -> bytes:
    taken = []
    while size and (piece := rest.pop() if rest else next(pieces, None)) is not None:
        taken.append(piece[:size])
        if len(piece) > size:
            rest.append(piece[size:])
        size -= len(taken[-1])
    return b"".join(taken)
