"""Writing a host's parts of one commit as a checkpoint, for a live job and for whoever comes after a dead one."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from dualplane.elastic.commit.memory.host_memory import HostMemory
from dualplane.elastic.commit.memory.slots import WHOLE, Destination, Seal, Slot, destination_of
from dualplane.elastic.disk import directory as folders
from dualplane.elastic.disk import publishing
from dualplane.elastic.snapshot import Commit, CommitPart
from dualplane.elastic.storage.guard import guarded
from dualplane.elastic.storage.url import Location

_MOST_MANIFESTS = 16  # A run goes on from its highest sound checkpoint, so only damaged ones lie above its latest.


@dataclass
class CheckpointWriter:
    """A writer of checkpoints from one host's memory to one run's directory. Its calls raise OSError or StateError."""

    memory: HostMemory
    directory: Location
    run: str
    require_owner: Callable[[], None]  # Raises HeldError once the directory has gone to another job.
    damaged: Collection[Location] = ()
    written_everywhere: int = 0  # The newest commit that every directory of the job is known to have.
    rank: int | None = None  # A live rank leaves other ranks' parts to a process that is already writing them.

    def write(
        self, name: str | None, parts: Sequence[CommitPart], destination: Destination, is_intact: Callable[[], bool]
    ) -> bool:
        """Add the parts to the checkpoint of that name, or the rotating one. Returns whether that is now whole."""
        with guarded(self.require_owner):
            return self._write(name, parts, destination, is_intact)

    def _write(
        self, name: str | None, parts: Sequence[CommitPart], destination: Destination, is_intact: Callable[[], bool]
    ) -> bool:
        commit = parts[0].commit
        is_sharded = parts[0].is_sharded
        target = self.directory / (name or folders.rotating_name(commit))
        draft = publishing.Draft(target, commit, destination.ranks, is_sharded)
        for part in parts:
            lock = f"shards-of-{part.author}" if part.is_shards else WHOLE
            owner = part.author if part.is_shards else destination.ranks[0]
            with self.memory.writing(lock, wait=self.rank in (None, owner)) as is_mine:
                if is_mine:
                    draft.add(part, is_intact)
        if not draft.publish(self.run):
            return False
        if name is None:
            self.memory.note_written(commit)
            # Shards in separate directories are only whole together, and the others may lag behind.
            are_apart = is_sharded and len(destination.ranks) < commit.world_size
            spare_from = self.written_everywhere if are_apart else commit.number
            publishing.prune(self.directory, commit, destination.keep, spare_from, set(self.damaged) - {target})
        return True

    def write_sealed(self, slots: Sequence[tuple[Slot, Seal]], *, rotate: bool = True) -> bool:
        """Write straight from the slots of one commit, and finish its `save`. Returns whether all is now whole."""
        commit = slots[0][1].commit
        destination = destination_of(slots)
        if destination is None:
            return False
        parts = [slot.read(seal) for slot, seal in slots]
        is_name_owed = self._is_name_owed(commit)

        def write(name: str | None) -> bool:
            return self.write(name, parts, destination, lambda: all(slot.holds(commit) for slot, _ in slots))

        try:
            is_named_whole = not is_name_owed or write(commit.name)
        finally:  # The rotating one is written even if the named one fails.
            is_rotating_whole = not rotate or write(None)
        return is_named_whole and is_rotating_whole

    def _is_name_owed(self, commit: Commit) -> bool:
        """It is not if the name has since gone to a later commit, or the rotating checkpoint that follows is there."""
        if commit.name is None or folders.holds(self.directory / folders.rotating_name(commit), commit):
            return False
        found = folders.commit_in(self.directory / commit.name)
        return found is None or found.time < commit.time


def is_superseded(directory: Location, commit: Commit, *, by_itself: bool = True) -> bool:
    """Whether a later commit is on disk, or this one. Numbers do not tell: the run may have gone on from an older."""
    highest = itertools.islice(folders.rotating(directory).values(), _MOST_MANIFESTS)
    saved = filter(None, map(folders.commit_in, highest))
    return any(found.time > commit.time or (by_itself and found.id == commit.id) for found in saved)


def explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        path = error.filename2 or error.filename
        return f"{error.strerror} ({path})" if path else error.strerror
    return str(error).removesuffix(".")
