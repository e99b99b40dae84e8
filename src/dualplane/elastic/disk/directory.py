"""A directory of checkpoints: the run that it belongs to, how one appears in it whole, and how old ones leave.

Files are written in a hidden draft folder, each followed by a JSON sidecar. Whoever finds every sidecar there writes
the manifest and renames the folder, so the writers never have to talk: not in the background, nor while being stopped.
"""

import contextlib
import os
import re
import secrets
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import pydantic

from dualplane.elastic.disk import tensorfile
from dualplane.elastic.disk.manifest import FILE_NAME, FORMAT, FileInfo, Manifest, NewerFormatError
from dualplane.elastic.disk.thread import note_progress
from dualplane.elastic.snapshot import Commit, CommitPart
from dualplane.errors import StateError, ignoring, raise_if_interruption

MANIFEST = "manifest.json"
RUN_FILE = "DUALPLANE_RUN.json"  # Not hidden, so that `rm -r directory/*` ends the run.
ROTATING = re.compile(r"commit-(\d{8}|[1-9]\d{8,})")

_DRAFT = re.compile(r"\.(?:draft|pruned)-(\d+)-[0-9a-f]{16}-.*")
_OUR_FILE = re.compile(rf"({FILE_NAME}(\.json)?|manifest\.json)(\.[0-9a-f]{{8}}\.tmp)?")


class RunInfo(pydantic.BaseModel, frozen=True):
    """The contents of a directory's run file, which ties commits in memory to it until it is deleted or emptied."""

    id: str = pydantic.Field(pattern="^[0-9a-f]{16}$")
    created: float
    path: str = ""  # With the inode, this tells the directory from a copy of it.
    inode: int = 0


def read_run(directory: Path) -> RunInfo | None:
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


def has_run(directory: Path, run: str) -> bool:
    found = read_run(directory)
    return found is not None and found.id == run


def locate(directory: Path, run: str, inode: int) -> Path | None:
    """A run's directory: where it was, or beside that under another name. Raises StateError."""
    if has_run(directory, run):
        return directory
    with ignoring(OSError), os.scandir(directory.parent) as entries:
        return next((Path(entry) for entry in entries if entry.inode() == inode and has_run(Path(entry), run)), None)
    return None


def rotating_name(commit: Commit) -> str:
    return f"commit-{commit.number:08d}"


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        if path.exists() and not path.is_file():
            raise StateError("is not a file")
        return Manifest.parse(path.read_bytes())
    except OSError as error:
        raise_if_interruption(error)
        raise StateError(f"{path} cannot be read: {error.strerror}") from error
    except StateError as error:
        raise type(error)(f"{path} {error}") from None


def is_checkpoint(folder: Path) -> bool:
    """Whether dualplane wrote this folder, however damaged it is now."""
    try:
        if any(re.fullmatch(FILE_NAME, name) for name in os.listdir(folder)):
            return True
        if not (folder / MANIFEST).is_file():
            return False
        with (folder / MANIFEST).open("rb") as file:
            return FORMAT.encode() in file.read(4096)
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError as error:
        raise_if_interruption(error)
        return True  # It must not pass for absent just because it cannot be read.


def rotating(directory: Path) -> dict[int, Path]:
    """The unnamed checkpoints by commit, newest first."""
    names = _list(directory)
    found = {int(match[1]): directory / name for name in names if (match := ROTATING.fullmatch(name))}
    return {number: found[number] for number in sorted(found, reverse=True) if is_checkpoint(found[number])}


def named(directory: Path) -> list[Path]:
    names = (name for name in _list(directory) if not name.startswith(".") and not ROTATING.fullmatch(name))
    return sorted(filter(is_checkpoint, (directory / name for name in names)))


def sharded_drafts(directory: Path) -> list[int]:
    """The commits of which some ranks have written their shards, and others have not."""
    drafts = filter(None, (_DRAFT.fullmatch(name) for name in _list(directory) if name.startswith(".draft")))
    return [int(draft[1]) for draft in drafts if any((directory / draft[0]).glob("shards-*.json"))]


def commit_in(folder: Path) -> Commit | None:
    """The commit that a checkpoint says it holds, or None if there is no readable manifest."""
    with contextlib.suppress(StateError):
        return read_manifest(folder).commit
    return None


def holds(target: Path, commit: Commit) -> bool:
    found = commit_in(target)
    return found is not None and found.id == commit.id


class Draft:
    """A checkpoint in the making. `ranks` are those that share the directory."""

    def __init__(self, target: Path, commit: Commit, ranks: Sequence[int], sharded: bool) -> None:
        self._target = target
        self._commit = commit
        self._folder = target.parent / f".draft-{commit.number}-{commit.id}-{ranks[0]}-{target.name:.40}"
        self._files = [tensorfile.file_name(commit, rank) for rank in (None, *(ranks if sharded else ()))]

    def add(self, part: CommitPart, is_intact: Callable[[], bool]) -> None:
        """Write a part, unless that has been done. It counts only if its memory `is_intact` afterwards."""
        path = self._folder / tensorfile.file_name(self._commit, part.author if part.is_shards else None)
        sidecar = path.with_name(f"{path.name}.json")
        if sidecar.exists() or holds(self._target, self._commit):
            return
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            info = tensorfile.write(path, part)
            if is_intact():
                write_atomically(sidecar, info.model_dump_json().encode())
        except (OSError, StateError):
            with ignoring(OSError):  # Give a full disk its room back.
                path.unlink(missing_ok=True)
                if len(self._files) == 1:
                    _remove(self._folder)
            raise

    def publish(self, run: str) -> bool:
        """Make the checkpoint appear, if all its files are there. Two writers may do so at once."""
        try:
            if not {f"{name}.json" for name in self._files} <= set(os.listdir(self._folder)):
                return False
            files = [FileInfo.model_validate_json((self._folder / f"{name}.json").read_bytes()) for name in self._files]
            manifest = Manifest.of(self._commit, files[0], files[1:], run).dump()
            write_atomically(self._folder / MANIFEST, manifest)
            if self._target.is_symlink():  # What it points to may be another run's.
                with contextlib.suppress(IsADirectoryError):
                    self._target.unlink()
            if self._target.exists():
                self._replace(manifest)
            else:
                self._folder.rename(self._target)
            _flush(self._target.parent)
        except FileNotFoundError:  # Another writer has published it, or is just doing so.
            return holds(self._target, self._commit)
        _remove(self._target, but={MANIFEST, *self._files})
        _remove(self._folder)
        return True

    def _replace(self, manifest: bytes) -> None:
        """A folder cannot be renamed over another. The new files move in beside the old, then the manifest changes."""
        if (self._target / MANIFEST).exists() and not is_checkpoint(self._target):
            raise StateError(f"{self._target / MANIFEST} is in the way, and dualplane did not write it")
        for name in self._files:
            try:
                (self._folder / name).rename(self._target / name)
            except FileNotFoundError:
                (self._target / name).stat()
        _flush(self._target)
        write_atomically(self._target / MANIFEST, manifest)


def prune(directory: Path, newest: Commit, keep: int, spare_from: int, damaged: Collection[Path]) -> None:
    """Delete what `newest` supersedes, short of commit `spare_from`. Damaged checkpoints do not count as kept."""
    kept = 0
    for number, folder in rotating(directory).items():
        if number > newest.number:
            continue
        if kept < keep or number >= spare_from:
            kept += folder not in damaged
        elif not folder.is_symlink() and not _is_newer_format(folder):
            with contextlib.suppress(FileNotFoundError):
                hidden = _hide(folder, number)
                if not _remove(hidden):
                    hidden.rename(folder)  # What is left in it is the user's.
    for folder in directory.iterdir():
        if (draft := _DRAFT.fullmatch(folder.name)) and int(draft[1]) <= newest.number and newest.id not in folder.name:
            with contextlib.suppress(FileNotFoundError):  # Renamed first, or its writer might publish what is left.
                _remove(_hide(folder, int(draft[1])))


def _hide(folder: Path, number: int) -> Path:
    return folder.rename(folder.with_name(f".pruned-{number}-{secrets.token_hex(8)}-"))


def _list(directory: Path) -> list[str]:
    try:
        return os.listdir(directory)
    except FileNotFoundError:
        return []
    except OSError as error:
        raise_if_interruption(error)
        raise StateError(f"{directory} cannot be read as a directory of checkpoints: {error.strerror}") from error


def _is_newer_format(folder: Path) -> bool:
    try:
        read_manifest(folder)
    except StateError as error:
        return isinstance(error, NewerFormatError)
    return False


def _remove(folder: Path, but: Collection[str] = ()) -> bool:
    """Delete dualplane's files in a folder, and the folder if that empties it."""
    with ignoring(OSError):
        for name in os.listdir(folder):
            if _OUR_FILE.fullmatch(name) and name not in but:
                (folder / name).unlink(missing_ok=True)
                note_progress(folder)
        folder.rmdir()
    return not folder.exists()


def write_atomically(path: Path, data: bytes, *, flush: bool = True) -> None:
    temporary = path.with_name(f"{path.name}.{secrets.token_hex(4)}.tmp")
    note_progress(path)
    try:
        with temporary.open("wb") as file:
            file.write(data)
            file.flush()
            if flush:
                os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    if flush:
        _flush(path.parent)


def _flush(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with ignoring(OSError):  # Some network file systems cannot flush a folder.
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
