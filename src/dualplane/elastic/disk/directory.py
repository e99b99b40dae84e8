"""A directory of checkpoints, on a disk or in a bucket: the run that it belongs to, and the folders that it holds."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

import pydantic
import xxhash

from dualplane.elastic.disk.manifest import FILE_NAME, FORMAT, Manifest
from dualplane.elastic.snapshot import Commit
from dualplane.elastic.storage import files
from dualplane.elastic.storage.requests import StoreError
from dualplane.elastic.storage.url import Location, Url
from dualplane.errors import StateError, ignoring, raise_if_interruption

MANIFEST = "manifest.json"
RUN_FILE = "DUALPLANE_RUN.json"  # Not hidden, so that `rm -r directory/*` ends the run.
ROTATING = re.compile(r"commit-(\d{8}|[1-9]\d{8,})")
MARKER_PREFIX = ".draft-"

_MARKER = re.compile(r"\.draft-(\d+)-([0-9a-f]{16})-([0-9a-f]{16})")


class Marker(NamedTuple):
    """An empty hidden file, which says that a commit's files are being written to a folder, or deleted from it.

    A folder that lacks its manifest is our own unfinished work if it has one, and otherwise damage or half a copy.
    """

    number: int
    id: str
    folder: str  # A digest of its name, which may be as long as any name can be.

    @classmethod
    def of(cls, number: int, commit_id: str, name: str) -> Marker:
        return cls(number, commit_id, digest(name))

    @property
    def name(self) -> str:
        return f"{MARKER_PREFIX}{self.number}-{self.id}-{self.folder}"

    def find(self, names: Iterable[str]) -> str | None:
        """Which of these is its folder."""
        return next((name for name in names if digest(name) == self.folder), None)


class RunInfo(pydantic.BaseModel, frozen=True):
    """The contents of a directory's run file, which ties commits in memory to it until it is deleted or emptied."""

    id: str = pydantic.Field(pattern="^[0-9a-f]{16}$")
    created: float
    path: str = ""  # With the inode, this tells the directory from a copy of it.
    inode: int = 0


def read_run(directory: Location) -> RunInfo | None:
    """None if the directory has no run. Raises StateError."""
    path = directory / RUN_FILE
    try:
        text = path.read_bytes()
        # A power cut may empty it, and takes the memory too.
        return RunInfo.model_validate_json(text) if text else None
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise_if_interruption(error)
        raise StateError(f"{path} cannot be read: {error.strerror}") from error
    except pydantic.ValidationError:
        raise StateError(f"{path} is damaged. Delete it to go on from the checkpoints beside it.") from None


def has_run(directory: Location, run: str) -> bool:
    found = read_run(directory)
    return found is not None and found.id == run


def locate(directory: Location, run: str, inode: int) -> Location | None:
    """A run's directory: where it was, or beside that under another name. Raises StateError."""
    if has_run(directory, run):
        return directory
    if isinstance(directory, Url):
        return None
    with ignoring(OSError), os.scandir(directory.parent) as entries:
        return next((Path(entry) for entry in entries if entry.inode() == inode and has_run(Path(entry), run)), None)
    return None


def rotating_name(commit: Commit) -> str:
    return f"commit-{commit.number:08d}"


def read_manifest(folder: Location) -> Manifest:
    path = folder / MANIFEST
    try:
        if isinstance(path, Path) and path.exists() and not path.is_file():
            raise StateError("is not a file")
        return Manifest.parse(path.read_bytes())
    except OSError as error:
        raise_if_interruption(error)
        raise StateError(f"{path} cannot be read: {error.strerror}") from error
    except StoreError:
        raise
    except StateError as error:
        raise type(error)(f"{path} {error}") from None


def is_checkpoint(folder: Location, names: Collection[str] | None = None) -> bool:
    """Whether dualplane wrote this folder, however damaged it is now. `names` are those in it, if they are known."""
    try:
        names = files.names(folder) if names is None else names
        if any(re.fullmatch(FILE_NAME, name) for name in names):
            return True
        return MANIFEST in names and FORMAT.encode() in files.head_of(folder / MANIFEST, 4096)
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError as error:
        raise_if_interruption(error)
        return True  # It must not pass for absent just because it cannot be read.


def rotating(directory: Location) -> dict[int, Location]:
    """The unnamed checkpoints by commit, newest first."""
    found = entries_of(directory, "commit-") | entries_of(directory, MARKER_PREFIX)
    numbers = {name: int(match[1]) for name in found if (match := ROTATING.fullmatch(name))}
    skipped = unfinished(directory, found)
    contents = directory.client.contents(directory.address, "commit-") if isinstance(directory, Url) and numbers else {}
    newest_first = sorted(numbers.keys() - skipped, key=numbers.__getitem__, reverse=True)
    return {
        numbers[name]: directory / name for name in newest_first if is_checkpoint(directory / name, contents.get(name))
    }


def named(directory: Location) -> list[Location]:
    found = entries_of(directory)
    subfolders = sorted({name for name, is_folder in found.items() if is_folder} - unfinished(directory, found))
    names = (name for name in subfolders if not name.startswith(".") and not ROTATING.fullmatch(name))
    return [directory / name for name in names if is_checkpoint(directory / name)]


def markers_among(names: Iterable[str]) -> list[Marker]:
    return [Marker(int(match[1]), match[2], match[3]) for match in filter(None, map(_MARKER.fullmatch, names))]


def unfinished(directory: Location, names: Collection[str]) -> set[str]:
    """Those of a directory's `names` that are not yet checkpoints, or no longer."""
    marked = filter(None, (marker.find(names) for marker in markers_among(names)))
    return {name for name in marked if not has_manifest(directory / name)}


def drafts(directory: Location) -> list[tuple[Marker, Location | None]]:
    """Each marker, with its folder if that exists."""
    markers = markers_among(entries_of(directory, MARKER_PREFIX))
    names = entries_of(directory) if markers else {}
    return [(marker, directory / name if (name := marker.find(names)) else None) for marker in markers]


def sharded_drafts(directory: Location) -> list[int]:
    """The commits of which some ranks have written their shards, and others have not."""
    numbers = []
    for marker, folder in drafts(directory):
        with ignoring(OSError):
            shards = files.names(folder, "shards-") if folder else []
            if any(one.endswith(f"{marker.id}.safetensors.json") for one in shards):
                numbers.append(marker.number)
    return numbers


def has_manifest(folder: Location) -> bool:
    try:
        return MANIFEST in files.names(folder, MANIFEST)
    except OSError as error:
        raise_if_interruption(error)
        return not isinstance(error, FileNotFoundError | NotADirectoryError)


def manifest_in(folder: Location) -> Manifest | None:
    """None if it is missing or damaged. Raises StoreError."""
    try:
        return read_manifest(folder)
    except StoreError:
        raise
    except StateError:
        return None


def commit_in(folder: Location) -> Commit | None:
    """The commit that a checkpoint says it holds."""
    manifest = manifest_in(folder)
    return manifest.commit if manifest else None


def holds(target: Location, commit: Commit) -> bool:
    found = commit_in(target)
    return found is not None and found.id == commit.id


def entries_of(directory: Location, prefix: str = "") -> dict[str, bool]:
    """Whether each name in a directory that starts with `prefix` is a folder. Raises StateError."""
    try:
        return files.entries(directory, prefix)
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise_if_interruption(error)
        raise StateError(f"{directory} cannot be read as a directory of checkpoints: {error.strerror}") from error


def digest(name: str) -> str:
    return xxhash.xxh3_64_hexdigest(os.fsencode(name))
