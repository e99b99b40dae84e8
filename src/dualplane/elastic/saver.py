"""Writing commits to disk in the background, and the last one at the end."""

from __future__ import annotations

import functools
import logging
import sys
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, wait
from datetime import timedelta
from pathlib import Path

from dualplane.elastic import directory as folders
from dualplane.elastic import sigterm
from dualplane.elastic.checkpoints import Checkpoints
from dualplane.elastic.memory import Seal, Slot
from dualplane.elastic.snapshot import Commit, Part
from dualplane.elastic.team import Team
from dualplane.elastic.worker import Worker
from dualplane.errors import StateError

_log = logging.getLogger("dualplane")

BACKLOG_BYTES = 256 << 20
BACKLOG_COUNT = 64
SEALING_SECONDS = 2.0
DYING_SECONDS = 0.2  # A process's sockets may close a little before its locks are let go.


class Saver:
    """One rank's writer. In a directory, the lowest rank writes the whole part, and each rank its own shards."""

    def __init__(self, settings: Checkpoints, team: Team) -> None:
        self.directory = settings._directory
        self._every, self._keep, self._team = settings._every, settings._keep or sys.maxsize, team
        self._worker = Worker("checkpoints")
        self._backlog: list[tuple[Future[None], int]] = []
        self._last_time = time.monotonic()
        self._overdue = False
        self._skip_below = 0
        self._queued: list[int] = []
        self.failure: str | None = None
        self.agreed: Commit | None = None  # The newest commit known to be sealed on every host.
        self.sealing: Future[bool] | None = None  # The last commit's copying, if it goes on in the background.
        self._from_disk: Commit | None = None
        self.written = 0  # The newest commit whose checkpoint this rank has seen appear.
        self.written_everywhere = 0
        self.damaged: set[Path] = set()
        self._stands_for(team.rank, is_dying=False)
        self._worker.start()
        sigterm.add(self._flush_at_once)

    @property
    def writes_whole(self) -> bool:
        return self._team.rank == self._team.directory[0]

    def path_of(self, commit: Commit) -> Path:
        return self.directory / (commit.name or folders.rotating_name(commit))

    def is_due(self, number: int) -> bool:
        if isinstance(self._every, timedelta):
            return time.monotonic() - self._last_time >= self._every.total_seconds()
        return self._overdue or (self._every is not None and number % self._every == 0)

    def is_busy(self) -> bool:
        """Whether another write would pile copies up faster than the disk takes them."""
        self._backlog = [(future, size) for future, size in self._backlog if not future.done()]
        return len(self._backlog) >= BACKLOG_COUNT or sum(size for _, size in self._backlog) >= BACKLOG_BYTES

    def postpone(self) -> None:
        self._overdue = True

    def submit(self, commit: Commit, parts: Future[list[Part]], nbytes: int, rotate: bool) -> Future[None]:
        """Write the parts, once they are ready, under the commit's name if it has one, and as a rotating one."""
        if rotate:
            self._last_time, self._overdue = time.monotonic(), False
            self._queued = [*self._queued[-BACKLOG_COUNT:], commit.number]

        def job() -> None:
            try:
                self._try_to_write(commit, parts.result(), rotate and commit.number >= self._skip_below, lambda: True)
            except Exception as error:
                self.failure = self.failure or f"commit {commit.number} could not be written to disk: {error!r}"

        future = self._worker.submit(job)
        self._backlog.append((future, nbytes))
        return future

    def rewind(self, commit: Commit, from_disk: bool, damaged: set[Path]) -> None:
        """Go on from a restored commit, and finish its `save` if a failure cut that short."""
        self._from_disk = commit if from_disk else None
        self.damaged |= damaged
        self.agreed, self._skip_below, self._queued = commit, 0, []
        self.written = self.written_everywhere = 0
        if commit.name is not None and not from_disk:
            self._worker.submit(lambda: self._flush(rotate=False)).result()

    def respect_deletion(self) -> None:
        """Leave the last commit unwritten if the program has deleted the checkpoints before it."""
        if self.written and not folders.rotating(self.directory):
            self.agreed = None

    def close(self, lost: Collection[int]) -> str | None:
        """Write the last commit and whatever pruning would leave, and return the first failure."""
        try:
            if len(self._queued) > self._keep:
                self._skip_below = self._queued[-self._keep]
            self._worker.submit(lambda: self._flush(dying=lost)).result()
        finally:
            sigterm.remove(self._flush_at_once)
            self._worker.close()
        return self.failure

    def _flush_at_once(self) -> Future[None]:
        def job() -> None:
            self._flush()
            if self.sealing is not None and not self.sealing.done():  # The GPU is still in the last commit's step.
                self._team.wait_while_healthy(self.sealing, sigterm.PATIENCE_SECONDS)
                self._flush()
            if self.failure is not None:
                _log.error("The last commit is not on disk: %s", self.failure)

        self._skip_below = self._queued[-1] if self._queued else 0
        return self._worker.submit(job)

    def _flush(self, rotate: bool = True, dying: Collection[int] = ()) -> None:
        """Write straight from the host's memory: this rank's parts, and those of its ranks that have died.

        Other hosts may be a commit behind or ahead. Shards are only whole together, so each writes both.
        """
        team = self._team
        ranks = [rank for rank in team.host if self._stands_for(rank, rank in dying)]
        shelves = [team.memory.shards(team.host.index(rank)) for rank in ranks]
        if team.directory[0] in ranks:
            shelves.append(team.memory.whole)
        if self.sealing is not None:
            wait([self.sealing], timeout=SEALING_SECONDS)
        sealed = [(slot, seal) for shelf in shelves for slot, seal in shelf.sealed() if self._is_news(seal.commit)]
        commits = sorted({seal.commit for _, seal in sealed})
        for commit in commits:
            slots = [(slot, seal) for slot, seal in sealed if seal.commit == commit]
            parts = [slot.read(seal) for slot, seal in slots]
            if commit.world_size == team.ctx.world_size if parts[0].is_sharded else commit == commits[-1]:
                # A program that handles SIGTERM itself may go on committing meanwhile.
                self._try_to_write(commit, parts, rotate, functools.partial(_are_sealed, slots))

    def _stands_for(self, rank: int, is_dying: bool) -> bool:
        """A rank holds its seat for as long as it lives. Of those that find one empty, the first takes it."""
        deadline = time.monotonic() + DYING_SECONDS * is_dying
        while not self._team.memory.take_seat(int(self._team.attempt, 16) + rank):
            if time.monotonic() >= deadline:
                return rank == self._team.rank
            time.sleep(0.005)
        return True

    def _is_news(self, commit: Commit) -> bool:
        """Until a first commit or sync, whatever is in memory may yet lose the election."""
        return self.agreed is not None and commit >= self.agreed and commit.number > 0

    def _try_to_write(self, commit: Commit, parts: Sequence[Part], rotate: bool, is_intact: Callable[[], bool]) -> None:
        given = commit.name if commit != self._from_disk else None  # The name may since have gone to a better one.
        for name in (given, folders.rotating_name(commit) if rotate else None):
            if name is not None and parts:
                try:
                    self._write(self.directory / name, commit, parts, is_intact)
                except (OSError, StateError) as error:
                    why = error.strerror if isinstance(error, OSError) and error.strerror else error
                    self.failure = self.failure or (
                        f"commit {commit.number} could not be written to {self.directory / name}: {why}. "
                        "It is still in memory, and earlier checkpoints are untouched."
                    )

    def _write(self, target: Path, commit: Commit, parts: Sequence[Part], is_intact: Callable[[], bool]) -> None:
        sharded = parts[0].is_sharded
        draft = folders.Draft(target, commit, self._team.directory, sharded)
        for part in parts:
            draft.add(part, is_intact)
        if draft.publish() and target.name != commit.name:
            self.written = max(self.written, commit.number)
            self.damaged.discard(target)
            if not self._team.memory.has_room:  # Only now would the commit outlive the workers.
                self._team.memory.announce(commit)
            # Shards in separate directories are only whole together, and the others may lag behind.
            apart = sharded and len(self._team.directories) > 1
            folders.prune(
                self.directory, commit, self._keep, self.written_everywhere if apart else commit.number, self.damaged
            )


def _are_sealed(slots: list[tuple[Slot, Seal]]) -> bool:
    return all(slot.read_seal() == seal for slot, seal in slots)
