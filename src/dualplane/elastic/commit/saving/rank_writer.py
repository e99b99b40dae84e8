"""A live rank's writes: of the copies that are queued for it, and of its host's memory when the job ends."""

import contextlib
from collections.abc import Iterator, Sequence

from dualplane.elastic.commit.group import StateGroup
from dualplane.elastic.commit.history import History
from dualplane.elastic.commit.memory.slots import Destination, Sealed, Slot
from dualplane.elastic.commit.saving import rescue
from dualplane.elastic.commit.saving.ownership import DirectoryOwnership
from dualplane.elastic.commit.saving.writer import CheckpointWriter, explain, is_superseded
from dualplane.elastic.disk import directory as folders
from dualplane.elastic.disk.lease import HeldError
from dualplane.elastic.snapshot import Commit, CommitPart
from dualplane.elastic.storage.url import Location

SEALING_SECONDS = 2.0
_NOTHING_IS_LOST = (
    "The last commit is still in memory, for a rerun on this host, and earlier checkpoints are untouched."
)


class RankWriter:
    """One rank's writer of checkpoints. In a directory, the holder writes the whole part, and each rank its own shards.

    Its writes block, so they run on a DiskThread. They raise nothing, and leave a `failure`.
    """

    def __init__(self, group: StateGroup, history: History, ownership: DirectoryOwnership) -> None:
        self.written = 0  # The newest commit whose checkpoint this rank has seen appear.
        self.failure: str | None = None
        self.everywhere = 0  # The newest that every directory of the job is known to have.
        self._damaged: set[Location] = set()
        self._group = group
        self._history = history
        self._ownership = ownership

    def take_failure(self) -> str | None:
        failure = self.failure
        self.failure = None
        return failure

    def rewind(self, damaged: set[Location]) -> None:
        """The run goes on from an earlier commit, and the search for that has found these checkpoints `damaged`."""
        self._damaged |= damaged
        self.written = self.everywhere = 0

    def is_own(self, slot: Slot) -> bool:
        if not slot.is_shards:
            return self._group.is_holder
        return any(slot in buffer.slots for buffer in self._group.shard_buffers())

    def write_copies(self, parts: Sequence[CommitPart], name: str | None, destination: Destination) -> None:
        """Write parts that no commit can overwrite, under that name or as a rotating checkpoint."""
        commit = parts[0].commit
        with self.noting_failure(commit):
            if self._ownership.is_overtaken(commit):
                return
            try:
                if self._prepare_writer().write(name, parts, destination, lambda: True) and name is None:
                    self._note_written(commit)
            except FileNotFoundError:  # A peer that wrote for this rank may have added a later one, and pruned.
                if name is not None or max(folders.rotating(self._ownership.directory), default=0) <= commit.number:
                    raise

    def write_last(self, *, rotate: bool = True, for_peers: bool = False) -> None:
        """Write this rank's parts straight from memory. `for_peers` adds those of ranks that may be dead.

        Other hosts may be a commit behind or ahead. Shards are only whole together, so then both are written.
        """
        if self._ownership.is_released:
            return
        if (sealing := self._history.sealing) is not None:
            sealing.wait(SEALING_SECONDS)
        with self.noting_failure(self._history.last):
            unwritten = self._group.memory.unwritten()
            sealed = {commit: slots for commit, slots in unwritten.items() if self._history.includes(commit)}
            for_peers = for_peers and (self._group.is_holder or not self._ownership.is_deleted())
            if not sealed or self._write_from_memory(sealed, rotate, for_peers):
                return
            if for_peers and self._group.holder not in self._group.host:
                with contextlib.suppress(HeldError):  # The holder is alive, and has the commit too.
                    rescue.write_under_own_lease(self._prepare_writer(), sealed, job="")

    def write_at_close(self, for_peers: bool, respects_deletion: bool) -> None:
        """At close. A directory that the program has renamed gets the commit under its new name."""
        self.failure = None  # An earlier checkpoint's no longer matters.
        with self.noting_failure(self._history.last):
            self._ownership.follow_rename()
            if not (respects_deletion and self._ownership.is_deleted()):
                self.write_last(for_peers=for_peers)

    @contextlib.contextmanager
    def noting_failure(self, commit: Commit | None) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._group.memory.note_failed_write()
            what = f"commit {commit.number if commit else 0} could not be written to {self._ownership.directory}"
            remedy = "End one of the jobs." if isinstance(error, HeldError) else _NOTHING_IS_LOST
            self.failure = self.failure or f"{what}: {explain(error)}. {remedy}"

    def _write_from_memory(self, sealed: Sealed, rotate: bool, for_peers: bool) -> bool:
        """Returns whether a checkpoint is now whole."""
        has_holder = self._group.holder in self._group.host
        for commit, slots in sealed.items():
            chosen = [one for one in slots if self.is_own(one[0]) or (for_peers and (has_holder or one[0].is_shards))]
            if not chosen:
                continue
            if not self._group.is_holder and is_superseded(self._ownership.directory, commit):
                self._group.memory.note_written(commit)
                return True
            with self._ownership.sharing_lease() if for_peers else contextlib.nullcontext():
                is_whole = self._prepare_writer().write_sealed(chosen, rotate=rotate)
            if is_whole:
                if rotate:
                    self._note_written(commit)
                return True
        return False

    def _prepare_writer(self) -> CheckpointWriter:
        run = self._ownership.prepare_to_write().id
        return CheckpointWriter(
            memory=self._group.memory,
            directory=self._ownership.directory,
            run=run,
            require_owner=self._ownership.require_no_successor,
            damaged=self._damaged,
            written_everywhere=self.everywhere,
            rank=self._group.rank,
        )

    def _note_written(self, commit: Commit) -> None:
        self.written = max(self.written, commit.number)
        self._damaged.discard(self._ownership.directory / folders.rotating_name(commit))
