"""A live job's checkpoints: those that are written in the background, at a signal, and at close."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import sys
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import NamedTuple

from dualplane.elastic.commit.group import StateGroup, wait_on_all_ranks
from dualplane.elastic.commit.history import History
from dualplane.elastic.commit.memory.slots import Slot
from dualplane.elastic.commit.saving import signals
from dualplane.elastic.commit.saving.ownership import DirectoryOwnership
from dualplane.elastic.commit.saving.rank_writer import RankWriter
from dualplane.elastic.commit.saving.writer import explain
from dualplane.elastic.disk import directory as folders
from dualplane.elastic.disk.checkpoints import CheckpointSettings
from dualplane.elastic.snapshot import Commit, CommitPart
from dualplane.elastic.storage import files
from dualplane.elastic.storage.requests import StoreError
from dualplane.elastic.storage.thread import DiskThread, StallError
from dualplane.elastic.storage.url import Location
from dualplane.errors import StateError, ignoring
from dualplane.formatting import name_ranks
from dualplane.system.jobs import Job, JobThread

BACKLOG_BYTES = 256 << 20
BACKLOG_COUNT = 64

_log = logging.getLogger("dualplane")


class DiskStatus(NamedTuple):
    """One rank's report on its writes, at the start of a commit. Rank 0's `is_due` counts."""

    is_due: bool
    is_busy: bool  # Another write would pile copies up faster than the disk takes them.
    written: int
    failure: str | None


class Schedule:
    """One rank's timetable of checkpoints."""

    def __init__(self, every: int | timedelta | None) -> None:
        self._every = every
        self._last_time = time.monotonic()
        self.is_overdue = False

    def is_due(self, number: int) -> bool:
        if isinstance(self._every, timedelta):
            return self.is_overdue or time.monotonic() - self._last_time >= self._every.total_seconds()
        return self.is_overdue or (self._every is not None and number % self._every == 0)

    def restart_clock(self) -> None:
        self._last_time = time.monotonic()
        self.is_overdue = False

    def catch_up(self, commit: Commit, directory: Location, run_created: float) -> None:
        """Go on from a commit in memory. A restart neither cancels a checkpoint nor sets the clock back."""
        number = 0
        written_at = run_created
        with ignoring(StateError, OSError, StopIteration):
            number, folder = next(iter(folders.rotating(directory).items()))
            written_at = files.modified(folder / folders.MANIFEST)
        if isinstance(self._every, timedelta):
            self._last_time = min(self._last_time, time.monotonic() - (commit.time - written_at))
        elif self._every is not None:
            self.is_overdue = commit.number // self._every > number // self._every


class Saver:
    """One rank's queue of writes. It decides when its RankWriter runs, and waits for it."""

    def __init__(self, settings: CheckpointSettings, group: StateGroup, history: History) -> None:
        self.directory = settings.directory
        self._group = group
        self._history = history
        self._keep = settings.keep or sys.maxsize
        self._schedule = Schedule(settings.every)
        self._disk_thread = DiskThread("checkpoints")
        self._copy_thread = JobThread("snapshots")
        self.ownership = DirectoryOwnership(group, self.directory, self._keep, self._disk_thread)
        self._writer = RankWriter(group, history, self.ownership)
        self._scheduled: tuple[Commit, Callable[[], None]] | None = None
        self._latest: Job[None] | None = None
        self._backlog: dict[Job[None], int] = {}  # The queued writes, with their sizes.
        self._rotating: list[int] = []  # The latest commits that were queued as rotating checkpoints.
        self._skip_below = 0  # Those of earlier commits are no longer worth writing.
        self._closing: Job[None] | None = None
        self._told_written = 0
        self._signal_count = 0
        self._reported: str | None = None

    def start(self) -> None:
        """From now on, a signal that ends the process has the last commit written first."""
        self._disk_thread.start()
        signals.add(self._flush_for_signal)

    def status(self, number: int) -> DiskStatus:
        is_due = number > 0 and self._schedule.is_due(number)
        self._backlog = {job: nbytes for job, nbytes in self._backlog.items() if not job.is_done}
        is_busy = len(self._backlog) >= BACKLOG_COUNT or sum(self._backlog.values()) >= BACKLOG_BYTES
        return DiskStatus(is_due, is_busy, self._writer.written, self._writer.failure)

    def is_quiet(self, number: int) -> bool:
        """Whether `status` would have nothing to tell the other ranks, and `schedule` nothing to do."""
        is_due = self._group.rank == 0 and self._schedule.is_due(number)
        return not is_due and self._writer.failure is None and self._writer.written == self._told_written

    def require_writable(self) -> None:
        """Collective. Before a commit: raise if the directory could not be written, and still cannot."""
        if not self.ownership.is_writable:
            self._group.find_sharers(self.directory)
            self.ownership.run_on_disk(self._try_writing)
            self.ownership.establish_run()

    def schedule(self, commit: Commit, statuses: Sequence[DiskStatus], slots: Sequence[Slot], *, save: bool) -> None:
        """Prepare the write of a new commit if one is due. `start_scheduled` follows once its replicas are checked."""
        written = (max(statuses[rank].written for rank in ranks) for ranks in self._group.directories)
        self._writer.everywhere = min(written)
        self._told_written = statuses[self._group.rank].written
        rotate = statuses[0].is_due or (save and commit.name is None)
        if rotate and not save and any(status.is_busy for status in statuses):
            self._schedule.is_overdue = True
        elif rotate or save:
            own = list(filter(self._writer.is_own, slots))
            self._scheduled = commit, functools.partial(self._submit, commit, own, rotate, is_awaited=save)
            if rotate:
                self._schedule.restart_clock()

    def start_scheduled(self) -> None:
        """If the write's commit is no longer the last, the next one is written instead."""
        if self._scheduled is not None and self._scheduled[0] == self._history.last:
            _, submit = self._scheduled
            self._scheduled = None
            submit()
        self.postpone_scheduled()

    def postpone_scheduled(self) -> None:
        if self._scheduled is not None:
            self._scheduled = None
            self._schedule.is_overdue = True

    def raise_failures(self, failures: Sequence[str | None]) -> None:
        """Raise on every rank if a write has failed on any."""
        if failures[self._group.rank] is not None:
            self._writer.take_failure()
        if ranks := [rank for rank, failure in enumerate(failures) if failure is not None]:
            raise StateError(f"on {name_ranks(ranks)}: {failures[ranks[0]]}", ranks)

    def wait_for_checkpoint(self, commit: Commit) -> Location:
        """Collective. Wait for every rank's latest write, and raise on all if any has failed or is stuck."""
        is_over = functools.partial(self._is_over, self._latest)
        self.raise_failures(wait_on_all_ranks(self._group.ctx, is_over, lambda: self._writer.failure))
        return self.directory / (commit.name or folders.rotating_name(commit))

    def rewind(self, commit: Commit, from_disk: bool, damaged: set[Location]) -> None:
        """Collective. Go on from a restored commit, and finish its `save` if a failure cut that short."""
        self._writer.rewind(damaged)
        self._rotating = []
        self._skip_below = 0
        if not from_disk and self._group.rank == 0 and self.ownership.run is not None:
            self._schedule.catch_up(commit, self.directory, self.ownership.run.created)
        if not from_disk and commit.name is not None:
            self.ownership.run_on_disk(functools.partial(self._writer.write_last, rotate=False))

    def write_last(self) -> Callable[[], bool]:
        """Start to write the last commit. The call that is returned waits a little, and says whether that is over."""
        return functools.partial(self._is_over, self._disk_thread.submit(self._writer.write_last))

    def begin_closing(self, *, has_failed: bool = False, respects_deletion: bool = False) -> None:
        """Start to write the last commit, and whatever pruning would leave."""
        if self._closing is None:
            self._skip_all_but(self._keep)
            write = functools.partial(self._writer.write_at_close, has_failed, respects_deletion)
            self._closing = self._disk_thread.submit(write)

    def has_closed_writing(self) -> bool:
        """After a short wait: whether what `begin_closing` started is over, or stuck."""
        with contextlib.suppress(StallError):
            return self._is_over(self._closing)
        return True

    def close(self) -> str | None:
        """Wait for what `begin_closing` has started, if anything, and let the directory go. Returns the failure."""
        join_seconds = 0  # A thread that may be stuck is not waited for.
        try:
            if self._closing is None:
                self.ownership.release()
                return None
            self._disk_thread.wait(self._disk_thread.submit(self.ownership.release), self._group.timeout)
            join_seconds = 1
            return self._writer.failure
        except StallError as error:
            return f"the last commit is not on disk: {error} It is still in memory, for a rerun on this host."
        finally:
            signals.remove(self._flush_for_signal)
            self._copy_thread.close(join_seconds)
            self._disk_thread.close(join_seconds)

    def _is_over(self, job: Job[None] | None) -> bool:
        return job is None or self._disk_thread.poll(job, self._group.timeout)

    def _skip_all_but(self, newest: int) -> None:
        if len(self._rotating) > newest:
            self._skip_below = self._rotating[-newest]

    def _try_writing(self) -> None:
        try:
            if self._group.is_holder:
                self.ownership.prepare_to_write()
        except (OSError, StoreError) as error:
            raise StateError(
                f"checkpoints cannot be written to {self.directory}: {explain(error)}. Mend that, or give Checkpoints "
                "another directory. This commit was not made."
            ) from error
        if self._group.memory.has_failed_write:
            self._writer.take_failure()
            self._writer.write_last()
            if (failure := self._writer.take_failure()) is not None:
                raise StateError(failure)

    def _submit(self, commit: Commit, slots: Sequence[Slot], rotate: bool, *, is_awaited: bool) -> None:
        """Copy the slots, so that training can have them back, and write the copies."""
        sealing = self._history.sealing
        destination = self.ownership.destination
        signals_before = self._signal_count

        def snapshot() -> list[CommitPart]:
            with self._writer.noting_failure(commit):
                if sealing is not None:
                    sealing.result()
                return [slot.read(seal).private_copy() for slot in slots if (seal := slot.read_seal())]
            return []

        def write() -> None:
            while sealing is not None and not sealing.wait():
                if self._signal_count > signals_before and not is_awaited:
                    return  # The GPU may be stuck, and the signal's own write is behind this one.
            parts = copies.result()
            if parts and destination and commit.name is not None:
                self._writer.write_copies(parts, commit.name, destination)
            if parts and destination and rotate and commit.number >= self._skip_below:
                self._writer.write_copies(parts, None, destination)
            parts.clear()  # The slots remember the job that made them.

        copies = self._copy_thread.submit(snapshot)
        for slot in slots:
            slot.reader = copies
        if rotate:
            self._rotating = [*self._rotating[-BACKLOG_COUNT:], commit.number]
        self._latest = self._disk_thread.submit(write)
        self._backlog[self._latest] = sum(len(slot.buffer) for slot in slots)

    def _flush_for_signal(self) -> Callable[[], None]:
        def flush() -> None:
            self._writer.write_last(for_peers=True)
            sealing = self._history.sealing
            if sealing is not None and not sealing.is_done:  # The GPU is still in the last commit's step.
                self._group.wait_while_healthy(sealing, self._group.timeout)
                self._writer.write_last(for_peers=True)

        def wait_and_report() -> None:
            self._disk_thread.wait(job, math.inf)
            if (failure := self._writer.failure) not in (None, self._reported):
                self._reported = failure
                _log.error("The last commit is not on disk: %s", failure)

        self._signal_count += 1
        self._skip_all_but(1)
        job = self._disk_thread.submit(flush)
        return wait_and_report
