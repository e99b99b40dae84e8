"""Locations: a Path on a disk, or a Url in an object store, which has the few of Path's methods that fit one."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from dualplane.elastic.storage.requests import StoreError
from dualplane.errors import UsageError

if TYPE_CHECKING:  # A job on a disk does not wait for fsspec to be imported.
    from dualplane.elastic.storage.clients import Client, FileStat

_ALIASES = {"s3a": "s3", "gcs": "gs", "local": "file"}
_CACHES = ("simplecache", "filecache", "blockcache", "cached")
_WITH_USER = "abfss?|sftp|ssh|ftp|smb|hdfs|webhdfs"  # There, a bare name before an "@" is no secret.
_SECRET = re.compile(rf"\?|://[^/]*:(?!//).*@|(^|::)(?!({_WITH_USER})://)[^:/]*://[^/]*@", re.DOTALL)


@dataclasses.dataclass(frozen=True, order=True)
class Url:
    """A file or folder in an fsspec file system. It holds no credentials, so it may be shown and stored.

    Its calls raise FileNotFoundError or StoreError, and nothing is cached.
    """

    protocol: str
    path: str  # From the bucket or host on.
    chain: str = ""  # The "::" and the URL of an archive that it lies in.

    def __str__(self) -> str:
        return self.address + self.chain

    def __truediv__(self, name: str) -> Url:
        return dataclasses.replace(self, path=f"{self.path}/{name}" if self.path else name)

    @property
    def address(self) -> str:
        """What its client calls it."""
        return f"{self.protocol}://{self.path}"

    @property
    def client(self) -> Client:
        from dualplane.elastic.storage.clients import client_of

        return client_of(self.protocol, f"{self.protocol}://{self.path.partition('/')[0]}{self.chain}")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Url:
        return dataclasses.replace(self, path=self.path.rpartition("/")[0] or self.path)

    def absolute(self) -> Url:
        return self

    def exists(self) -> bool:
        return self.is_dir() or self.is_file()

    def is_dir(self) -> bool:
        return bool(self.client.entries(self.address))

    def is_file(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            self.stat()
            return True
        return False

    def is_symlink(self) -> bool:
        return False

    def stat(self) -> FileStat:
        return self.client.stat(self.address)

    def read_bytes(self) -> bytes:
        """Most files are small. The size of one that has failed says how long it may take."""
        with contextlib.suppress(StoreError):
            return self.client.read(self.address, once=True)
        size = 0
        with contextlib.suppress(FileNotFoundError):  # Only the reply to a read tells of a missing bucket.
            size = self.stat().size
        return self.client.read(self.address, nbytes=size)

    def read_range(self, start: int, end: int) -> bytes:
        return self.client.read(self.address, start=start, end=end, nbytes=end - start) if end > start else b""


Location = Path | Url


def parse(given: str | os.PathLike[str] | Url) -> Location:
    """A user's path or URL. Raises UsageError, which does not quote it."""
    if isinstance(given, Url):
        return given
    text = os.fspath(given)
    if "://" not in text:
        mangled = re.match(r"(\w+):/", text) or re.search("/(s3a?|gc?s):/", text)  # The second was made absolute.
        if mangled and _is_protocol(mangled[1]):
            raise UsageError(f"a {mangled[1]}:// URL has lost a slash, as it does in a Path. Give it as a str.")
        return Path(text).expanduser()
    if _SECRET.search(text):
        raise UsageError(
            "a checkpoint's URL must have no password, token or query string, since it is logged and stored. Put "
            "credentials in the environment (AWS_ACCESS_KEY_ID, say) or in fsspec's configuration."
        )
    links = [link for link in text.split("::") if link.partition("://")[0] not in _CACHES]  # They would go stale.
    protocol, separator, path = links[0].partition("://") if links else ("", "", "")
    protocol = _ALIASES.get(protocol, protocol)
    if protocol == "file":
        return Path(path).expanduser()
    if not separator or not _is_protocol(protocol):
        raise UsageError("a checkpoint's URL must start with a protocol that fsspec knows, as s3://bucket/run does")
    if len(links) == 1 and not (path.partition("/")[0] if protocol in ("s3", "gs") else path.strip("/")):
        raise UsageError(f"a checkpoint's URL must name a bucket or folder, as {protocol}://bucket/run does")
    return Url(protocol, re.sub("/+", "/", path).rstrip("/"), "".join(f"::{link}" for link in links[1:]))


def of_text(text: str) -> Location:
    """The location that `str` gave this text for, perhaps in another process. Its protocol may be unknown here."""
    if match := re.fullmatch(r"([^:/]+)://(.*?)(::[^:/]+://.*)?", text, re.DOTALL):
        return Url(*match.groups(""))
    return Path(text)


def _is_protocol(name: str) -> bool:
    import fsspec

    return name in fsspec.available_protocols() or name in fsspec.registry


def can_name(location: Location) -> bool:
    """Whether `parse` would take its text for this very location."""
    with contextlib.suppress(UsageError):
        return isinstance(location, Path) or parse(str(location)) == location
    return False


def real(location: Location) -> Location:
    """With its links resolved."""
    return location if isinstance(location, Url) else Path(os.path.realpath(location))


def show(given: object) -> str:
    """An argument for an error message, unless it may be a URL with credentials."""
    return f"a {type(given).__name__} with a URL" if ":/" in repr(given) else repr(given)
