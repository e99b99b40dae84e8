"""How a checkpoint appears whole, and how old ones leave: the same steps on a disk and in a bucket.

A marker comes first, then the files, each followed by a JSON sidecar. Whoever finds every sidecar there writes the
manifest, so the writers never have to talk: not in the background, nor while being stopped. Pruning goes backwards.
"""

import contextlib
import os
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import pydantic

from dualplane.elastic.disk import directory as folders
from dualplane.elastic.disk import tensorfile
from dualplane.elastic.disk.directory import MANIFEST, Marker
from dualplane.elastic.disk.lease import HeldError
from dualplane.elastic.disk.manifest import FILE_NAME, FileInfo, Manifest, NewerFormatError
from dualplane.elastic.snapshot import Commit, CommitPart
from dualplane.elastic.storage import files
from dualplane.elastic.storage.requests import StoreError
from dualplane.elastic.storage.url import Location
from dualplane.errors import StateError, ignoring

_OUR_FILE = re.compile(rf"({FILE_NAME}(\.json)?|manifest\.json(?=\.))(\.[0-9a-f]{{8}}\.tmp)?")  # But the manifest.
_COMMIT_ID = re.compile("[0-9a-f]{16}")
_NO_ID = "0" * 16


class Draft:
    """A checkpoint in the making. `ranks` are those that share the directory."""

    def __init__(self, target: Location, commit: Commit, ranks: Sequence[int], sharded: bool) -> None:
        self._link = None
        if isinstance(target, Path) and target.is_symlink():  # It may lead to another run's, and stays until the end.
            self._link = target
            target = target.with_name(f".{commit.id}-{folders.digest(target.name)}")
        self._target = target
        self._commit = commit
        self._marker = Marker.of(commit.number, commit.id, target.name)
        self._files = [tensorfile.file_name(commit, rank) for rank in (None, *(ranks if sharded else ()))]

    def add(self, part: CommitPart, is_intact: Callable[[], bool]) -> None:
        """Write a part, unless that has been done. It counts only if its memory `is_intact` afterwards."""
        name = tensorfile.file_name(self._commit, part.author if part.is_shards else None)
        if self._read_sidecar(name) is not None or self._is_published():
            return
        self._begin()
        try:
            info = tensorfile.write(self._target / name, part)
            if is_intact():  # Shards may wait for the others' long after their memory is freed.
                files.replace(
                    self._target / f"{name}.json", info.model_dump_json().encode(), durably=len(self._files) > 1
                )
        except (HeldError, StoreError):
            raise
        except (OSError, StateError):
            if self._is_published():  # By another writer of the same part.
                return
            with ignoring(OSError):  # Give a full disk its room back.
                _delete(self._target, [name, f"{name}.json"])
                if len(self._files) == 1:
                    _settle(self._target.parent, self._marker, self._target)
            raise

    def publish(self, run: str) -> bool:
        """Make the checkpoint appear, if all its files are there. Two writers may do so at once."""
        is_whole = self._write_manifest(run)
        if is_whole and self._link is not None:
            with contextlib.suppress(IsADirectoryError, FileNotFoundError):
                self._link.unlink()
            with contextlib.suppress(FileNotFoundError):
                os.rename(str(self._target), self._link)
            files.flush(self._link.parent)
        return is_whole

    def _write_manifest(self, run: str) -> bool:
        try:
            if not {*self._files, *(f"{name}.json" for name in self._files)} <= set(files.names(self._target)):
                return self._is_published()
            state, *shards = map(self._read_sidecar, self._files)
            if state is None or None in shards:
                return self._is_published()
            files.flush(self._target)
            files.replace(
                self._target / MANIFEST, Manifest.of(self._commit, state, [*filter(None, shards)], run).dump()
            )
        except FileNotFoundError:  # Another writer has published it, and tidied up.
            return self._is_published()
        with ignoring(OSError):
            _tidy(self._target.parent, self._marker, self._target, self._commit.id)
        return True

    def _begin(self) -> None:
        target = self._target
        with contextlib.suppress(FileNotFoundError):
            names = files.names(target)
            if MANIFEST in names and not folders.is_checkpoint(target, names):
                raise StateError(f"{target / MANIFEST} is in the way, and dualplane did not write it")
        _mark(target.parent, self._marker)
        files.make_folder(target)
        files.flush(target.parent)

    def _is_published(self) -> bool:
        if folders.holds(self._target, self._commit):
            return True
        return self._link is not None and not self._link.is_symlink() and folders.holds(self._link, self._commit)

    def _read_sidecar(self, name: str) -> FileInfo | None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, pydantic.ValidationError):
            return FileInfo.model_validate_json((self._target / f"{name}.json").read_bytes())
        return None


def prune(directory: Location, newest: Commit, keep: int, spare_from: int, damaged: Collection[Location]) -> None:
    """Delete what `newest` supersedes, short of commit `spare_from`. Damaged checkpoints do not count as kept."""
    kept = 0
    for number, folder in folders.rotating(directory).items():
        if number > newest.number:
            continue
        if kept < keep or number >= spare_from:
            kept += folder not in damaged
        elif not folder.is_symlink() and not _is_newer_format(folder):
            with ignoring(OSError):
                _withdraw(folder, number)
    for marker, draft in folders.drafts(directory):
        if marker.number <= newest.number and marker.id != newest.id:
            with ignoring(OSError):
                _settle(directory, marker, draft)


def abort_uploads(directory: Location, commit_id: str = "") -> None:
    """Drop what killed writers have uploaded of one commit's files, or of any's. A store would charge for it."""
    ours = re.compile(f"[^/]+/{FILE_NAME}")
    files.abort_uploads(directory, lambda path: commit_id in path and ours.fullmatch(path) is not None)


def _withdraw(folder: Location, number: int) -> None:
    """Turn a checkpoint back into a draft."""
    for commit_id in set(map(_id_of, _our_files(folder))) or {_NO_ID}:
        _mark(folder.parent, Marker.of(number, commit_id, folder.name))
    files.delete(folder, [MANIFEST])


def _mark(directory: Location, marker: Marker) -> None:
    """Every writer of a draft does so, and a store or its mount may refuse one that comes second."""
    try:
        if not files.names(directory, marker.name):
            files.put(directory / marker.name, b"")
    except (OSError, StoreError):
        if not files.names(directory, marker.name):
            raise


def _settle(directory: Location, marker: Marker, folder: Location | None) -> None:
    """Clear a draft away that nobody will finish. It may have been published just before its writer was killed."""
    if folder is not None and not folder.is_symlink():
        published = folders.commit_in(folder)
        if published is not None and published.id == marker.id:
            return _tidy(directory, marker, folder, published.id)
        if published is not None or not folders.has_manifest(folder):  # An unreadable one may need these files.
            _delete(folder, [name for name in _our_files(folder) if _id_of(name) in (marker.id, _NO_ID)])
            files.remove_if_empty(folder)
    abort_uploads(directory, marker.id)
    files.delete(directory, [marker.name])


def _tidy(directory: Location, marker: Marker, folder: Location, published: str) -> None:
    """Leave a published checkpoint its own files, and those of any later draft."""
    names = _our_files(folder)
    markers = folders.markers_among(files.names(directory, folders.MARKER_PREFIX))
    later = {one.id for one in markers if one.number > marker.number}
    needed = {name for name in names if _id_of(name) == published and name.endswith(".safetensors")}
    _delete(folder, [name for name in names if name not in needed and _id_of(name) not in later])
    files.abort_uploads(folder, lambda path: published in path and re.fullmatch(FILE_NAME, path) is not None)
    files.delete(directory, [marker.name])


def _delete(folder: Location, names: Sequence[str]) -> None:
    """The sidecars go first, or a writer might publish what is left."""
    files.delete(folder, sorted(names, key=lambda name: not name.endswith(".json")))


def _our_files(folder: Location) -> list[str]:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return [name for name in files.names(folder) if _OUR_FILE.fullmatch(name)]
    return []


def _id_of(name: str) -> str:
    found = _COMMIT_ID.search(name)
    return found[0] if found else _NO_ID


def _is_newer_format(folder: Location) -> bool:
    try:
        folders.read_manifest(folder)
    except StoreError:
        raise
    except StateError as error:
        return isinstance(error, NewerFormatError)
    return False
