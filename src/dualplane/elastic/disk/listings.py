"""What a directory holds: the checkpoints to go on from, and other traces of saved work."""

import contextlib
import itertools
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from dualplane.elastic.disk import directory as folders
from dualplane.elastic.disk import lease
from dualplane.elastic.disk.manifest import FILE_NAME, NewerFormatError
from dualplane.elastic.storage import files
from dualplane.elastic.storage.requests import StoreError
from dualplane.elastic.storage.url import Location, Url
from dualplane.errors import StateError, ignoring

_FOREIGN_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".distcp", ".pth.tar")
_TORCH_SAVE = re.compile(rb"PK\x03\x04.{26}[^\x00]*/data\.pkl|\x80.\x8a\x0a\x6c\xfc\x9c\x46", re.DOTALL)
_STRAY_NAMES = re.compile(r"\.(log|out|err|txt|md|csv|jsonl?|ya?ml|py|png|jpe?g)$|tfevents")
_DEEPEST = 4
_MOST_ENTRIES = 10_000
READ_ATTEMPTS = 10  # A live job may replace or prune a checkpoint under a reader, who then looks again.

Candidates = dict[int, list[Location]]  # Checkpoints by the number of their commit.


@dataclass
class Listing:
    """A directory's checkpoints, which their reader has yet to verify."""

    own: Candidates = field(default_factory=dict)
    guests: Candidates = field(default_factory=dict)  # Named ones of other runs, which count only if nothing else does.
    damage: list[str] = field(default_factory=list)  # What has been found wrong so far.
    damaged: set[Location] = field(default_factory=set)

    @property
    def numbers(self) -> list[int]:
        return sorted(self.own or self.guests)

    def in_order(self) -> Iterator[Location]:
        """The newest first."""
        for _, found in sorted((self.own or self.guests).items(), reverse=True):
            yield from found

    @contextlib.contextmanager
    def noting_damage(self, folder: Location) -> Iterator[None]:
        """Note why a checkpoint is unusable, and go on. A newer format or a failing store is no damage."""
        try:
            yield
        except (NewerFormatError, StoreError):
            raise
        except StateError as error:
            self.damage.append(str(error))
            self.damaged.add(folder)


def of_directory(directory: Location) -> Listing:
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


def of_source(path: Location) -> Listing:
    """For a path that is given to be read, and is one checkpoint or a directory. Raises StateError."""
    if not path.is_dir() and path.is_file():  # In a bucket, rights to `run/*` give none to a key `run`.
        raise StateError(f"{path} is a file. Give a checkpoint's folder, or a directory of them.")
    if folders.is_checkpoint(path):
        return Listing({folders.read_manifest(path).commits: [path]})
    return of_directory(path)


def require_no_trace(directory: Location) -> None:
    """Raise StateError if a directory with no checkpoint of its own has any sign of saved work."""
    with ignoring(OSError, StoreError):  # In a bucket, a file is no obstacle to a folder of the same name.
        if isinstance(directory, Url) and directory.stat().size:
            raise StateError(f"{directory} is a file. Give Checkpoints a directory of its own.")
    has_run = folders.read_run(directory) is not None
    for path in _walk(directory, 2 if has_run else _DEEPEST):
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


def _runs_of(directory: Location, rotating: Collection[Location]) -> set[str | None]:
    """The directory's run, and that of its newest rotating checkpoint, which may have been copied here."""
    run = folders.read_run(directory)
    runs = {None, run.id if run else None}
    for folder in itertools.islice(rotating, 1):
        if manifest := folders.manifest_in(folder):
            runs.add(manifest.run)
    return runs


def _walk(directory: Location, depth: int) -> list[Location]:
    """The shallowest first. Hidden folders are tools' own, and another State's are its own business."""
    paths: list[Location] = []
    level = [directory]
    for _ in range(depth):
        parents = level
        level = []
        for parent in parents:
            with ignoring(OSError):
                entries = files.entries(parent)
                drafts = folders.unfinished(parent, entries) if parent == directory else set()
                for name in sorted(entries.keys() - drafts):
                    paths.append(parent / name)
                    if entries[name] and not name.startswith(".") and not lease.is_held_here(parent / name):
                        level.append(parent / name)
            if len(paths) >= _MOST_ENTRIES:
                return paths[:_MOST_ENTRIES]
    return paths


def _is_foreign(path: Location) -> bool:
    if path.name.lower().endswith(_FOREIGN_SUFFIXES) or path.name == ".metadata":
        return True
    if isinstance(path, Url) and _STRAY_NAMES.search(path.name):  # A look inside would take two requests.
        return False
    with ignoring(OSError):
        return _TORCH_SAVE.match(files.head_of(path, 512)) is not None
    return False
