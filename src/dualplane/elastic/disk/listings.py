"""What a directory holds: the checkpoints to go on from, and other traces of saved work."""

import contextlib
import itertools
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from dualplane.elastic.disk import directory as folders
from dualplane.elastic.disk import lease
from dualplane.elastic.disk.manifest import FILE_NAME, NewerFormatError
from dualplane.errors import StateError, ignoring

_FOREIGN_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".distcp", ".pth.tar")
_TORCH_SAVE = re.compile(rb"PK\x03\x04.{26}[^\x00]*/data\.pkl|\x80.\x8a\x0a\x6c\xfc\x9c\x46", re.DOTALL)
_DEEPEST = 4
_MOST_ENTRIES = 10_000

Candidates = dict[int, list[Path]]  # Checkpoints by the number of their commit.


@dataclass
class Listing:
    """A directory's checkpoints, which their reader has yet to verify."""

    own: Candidates = field(default_factory=dict)
    guests: Candidates = field(default_factory=dict)  # Named ones of other runs, which count only if nothing else does.
    damage: list[str] = field(default_factory=list)  # What has been found wrong so far.
    damaged: set[Path] = field(default_factory=set)

    def in_order(self) -> Iterator[Path]:
        """The newest first."""
        for _, found in sorted((self.own or self.guests).items(), reverse=True):
            yield from found

    @contextlib.contextmanager
    def noting_damage(self, folder: Path) -> Iterator[None]:
        """Note why a checkpoint is unusable, and go on. One of a newer format is no damage, and ends the search."""
        try:
            yield
        except NewerFormatError:
            raise
        except StateError as error:
            self.damage.append(str(error))
            self.damaged.add(folder)


def of_directory(directory: Path) -> Listing:
    """Raises StateError."""
    rotating = folders.rotating(directory)
    listing = Listing({number: [folder] for number, folder in rotating.items()})
    for number in folders.sharded_drafts(directory):
        listing.own.setdefault(number, [])  # Nothing to try, but no fresh start either.
    manifests = {}
    for folder in folders.named(directory):
        with listing.noting_damage(folder):
            manifests[folder] = folders.read_manifest(folder)
    runs = _runs_of(directory, rotating.values()) if manifests else ()
    for folder, manifest in manifests.items():
        is_own = manifest.run in runs and (manifest.run is not None or manifest.saved_as == folder.name)
        (listing.own if is_own else listing.guests).setdefault(manifest.commits, []).append(folder)
    return listing


def of_source(path: Path) -> Listing:
    """For a path that is given to be read, and is one checkpoint or a directory. Raises StateError."""
    if path.is_file():
        raise StateError(f"{path} is a file. Give a checkpoint's folder, or a directory of them.")
    if folders.is_checkpoint(path):
        return Listing({folders.read_manifest(path).commits: [path]})
    return of_directory(path)


def require_no_trace(directory: Path) -> None:
    """Raise StateError if a directory with no checkpoint of its own has any sign of saved work."""
    has_run = folders.read_run(directory) is not None
    for path in itertools.islice(_walk(directory, 2 if has_run else _DEEPEST), _MOST_ENTRIES):
        is_ours = folders.ROTATING.fullmatch(path.name) or re.search(FILE_NAME, path.name)
        if is_ours and folders.ROTATING.fullmatch(path.name) and path.parent != directory:
            if not has_run:
                raise StateError(
                    f"{directory} holds no checkpoint, but {path.parent} does. Give Checkpoints that directory to go "
                    "on with its run, or an empty one to start afresh."
                )
        elif is_ours:
            raise StateError(
                f"{path} is part of a checkpoint that is not whole. If it is being copied, wait until that is done. "
                "To start afresh, delete it or give Checkpoints another directory."
            )
        elif not has_run and _is_foreign(path):
            raise StateError(
                f"{path} is saved work in a format that sync() cannot resume, and a fresh start would ignore it. Give "
                "Checkpoints a directory of its own, such as a new folder in this one. To go on from that file, load "
                "it into the items before sync()."
            )


def _runs_of(directory: Path, rotating: Collection[Path]) -> set[str | None]:
    """The directory's run, and that of its newest rotating checkpoint, which may have been copied here."""
    run = folders.read_run(directory)
    runs = {None, run.id if run else None}
    for folder in itertools.islice(rotating, 1):
        with contextlib.suppress(StateError):
            runs.add(folders.read_manifest(folder).run)
    return runs


def _walk(directory: Path, depth: int) -> Iterator[Path]:
    """The shallowest first. Hidden folders are drafts or tools' own, and another State's are its own business."""
    level = [directory]
    for _ in range(depth):
        parents = level
        level = []
        for parent in parents:
            with ignoring(OSError):
                for path in sorted(parent.iterdir()):
                    yield path
                    if path.is_dir() and not path.name.startswith(".") and not lease.is_held_here(path):
                        level.append(path)


def _is_foreign(path: Path) -> bool:
    if path.name.lower().endswith(_FOREIGN_SUFFIXES) or path.name == ".metadata":
        return True
    with ignoring(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return _TORCH_SAVE.match(file.read(512)) is not None
    return False
