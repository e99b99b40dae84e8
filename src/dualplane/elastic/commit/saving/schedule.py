"""When a commit is due to be written in the background."""

import time
from datetime import timedelta
from pathlib import Path

from dualplane.elastic.disk import directory as folders
from dualplane.elastic.snapshot import Commit
from dualplane.errors import StateError, ignoring
from dualplane.system.jobs import Job

BACKLOG_BYTES = 256 << 20
BACKLOG_COUNT = 64


class Schedule:
    """One rank's timetable of checkpoints, and its backlog of writes."""

    def __init__(self, every: int | timedelta | None) -> None:
        self._every = every
        self._last_time = time.monotonic()
        self._is_overdue = False
        self._backlog: list[tuple[Job[None], int]] = []
        self._queued: list[int] = []
        self.skip_below = 0  # Queued rotating checkpoints of earlier commits are no longer worth writing.

    def is_due(self, number: int) -> bool:
        if isinstance(self._every, timedelta):
            return self._is_overdue or time.monotonic() - self._last_time >= self._every.total_seconds()
        return self._is_overdue or (self._every is not None and number % self._every == 0)

    def is_busy(self) -> bool:
        """Whether another write would pile copies up faster than the disk takes them."""
        self._backlog = [(job, size) for job, size in self._backlog if not job.is_done]
        return len(self._backlog) >= BACKLOG_COUNT or sum(size for _, size in self._backlog) >= BACKLOG_BYTES

    def postpone(self) -> None:
        self._is_overdue = True

    def restart_clock(self) -> None:
        self._last_time = time.monotonic()
        self._is_overdue = False

    def note_rotation(self, number: int) -> None:
        self.restart_clock()
        self._queued = [*self._queued[-BACKLOG_COUNT:], number]

    def note_queued(self, job: Job[None], nbytes: int) -> None:
        self._backlog.append((job, nbytes))

    def skip_all_but(self, newest: int) -> None:
        if len(self._queued) > newest:
            self.skip_below = self._queued[-newest]

    def rewind(self) -> None:
        self._queued = []
        self.skip_below = 0

    def catch_up(self, commit: Commit, directory: Path, run_created: float) -> None:
        """Go on from a commit in memory. A restart neither cancels a checkpoint nor sets the clock back."""
        number, written_at = 0, run_created
        with ignoring(StateError, OSError, StopIteration):
            number, folder = next(iter(folders.rotating(directory).items()))
            written_at = folder.stat().st_mtime
        if isinstance(self._every, timedelta):
            self._last_time = min(self._last_time, time.monotonic() - (commit.time - written_at))
        elif self._every is not None:
            self._is_overdue = commit.number // self._every > number // self._every
