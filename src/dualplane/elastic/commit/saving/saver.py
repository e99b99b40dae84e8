"""A live job's checkpoints: those that are written in the background, at a signal, and at close."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from dualplane.context import communicator_of
from dualplane.elastic.commit.group import StateGroup, wait_on_all_ranks
from dualplane.elastic.commit.history import History
from dualplane.elastic.commit.memory.slots import Slot
from dualplane.elastic.commit.saving import signals
from dualplane.elastic.commit.saving.ownership import Claimant
from dualplane.elastic.commit.saving.rank_writer import RankWriter
from dualplane.elastic.commit.saving.schedule import Schedule
from dualplane.elastic.disk import directory as folders
from dualplane.elastic.disk.checkpoints import Checkpoints
from dualplane.elastic.disk.runs import Ownership
from dualplane.elastic.disk.thread import DiskThread, StallError
from dualplane.elastic.snapshot import Commit, CommitPart
from dualplane.errors import StateError
from dualplane.formatting import name_ranks
from dualplane.system.jobs import Job

_log = logging.getLogger("dualplane")


class DiskStatus(NamedTuple):
    """What each rank says of its writes at the start of a commit. Rank 0's `is_due` counts."""

    is_due: bool
    is_busy: bool
    written: int
    failure: str | None


class Saver:
    """One rank's queue of writes. It decides when its RankWriter runs, and waits for it."""

    def __init__(self, settings: Checkpoints, group: StateGroup, history: History) -> None:
        self.directory = settings._directory
        self._group = group
        self._history = history
        self._keep = settings._keep or sys.maxsize
        self._patience = communicator_of(group.ctx).options.timeout
        self._schedule = Schedule(settings._every)
        self._ownership = Ownership(self.directory, group.attempt)
        self._flusher = RankWriter(group, history, self._ownership)
        self._worker = DiskThread("checkpoints")
        self._snapshots = DiskThread("snapshots")
        self._latest: Job[None] | None = None
        self._held: tuple[Commit, Callable[[], None]] | None = None
        self._closing: Job[None] | None = None
        self._signal_count = 0
        self._reported: str | None = None
        self.claimant = Claimant(group, self._ownership, self._flusher, self._worker, self._keep)
        self._worker.start()
        signals.add(self._flush_for_signal)

    def path_of(self, commit: Commit) -> Path:
        return self.directory / (commit.name or folders.rotating_name(commit))

    def status(self, number: int) -> DiskStatus:
        is_due = number > 0 and self._schedule.is_due(number)
        return DiskStatus(is_due, self._schedule.is_busy(), self._flusher.written, self._flusher.failure)

    def schedule(
        self, commit: Commit, statuses: Sequence[DiskStatus], slots: Sequence[Slot], *, save: bool, is_checked: bool
    ) -> None:
        """Start the write of a new commit if one is due, and raise on every rank if an earlier one has failed.

        Unless its replicas have been checked, the write is held back for `release`.
        """
        written = (max(statuses[rank].written for rank in ranks) for ranks in self._group.directories)
        self._flusher.written_everywhere = min(written)
        rotate = statuses[0].is_due or (save and commit.name is None)
        if rotate and not save and any(status.is_busy for status in statuses):
            self._schedule.postpone()
        elif rotate or save:
            own = list(filter(self._flusher.is_own, slots))
            self._held = commit, functools.partial(self._submit, commit, own, rotate, is_awaited=save)
            if is_checked:
                self.release()
            else:
                self._schedule.restart_clock()
        self._raise_failures([status.failure for status in statuses])

    def release(self) -> None:
        """Start the write that was held back. If its commit is no longer the last, the next one is written instead."""
        if self._held is not None:
            commit, submit = self._held
            self._held = None
            if commit == self._history.last:
                submit()
            else:
                self._schedule.postpone()

    def postpone_held(self) -> None:
        """Its check is not going to be read."""
        if self._held is not None:
            self._held = None
            self._schedule.postpone()

    def wait_for_disk(self) -> None:
        """Collective. Wait for every rank's latest write, and raise on all if any has failed or is stuck."""
        is_over = functools.partial(self._is_over, self._latest)
        self._raise_failures(wait_on_all_ranks(self._group.ctx, is_over, lambda: self._flusher.failure))

    def rewind(self, commit: Commit, from_disk: bool, damaged: set[Path]) -> None:
        """Collective. Go on from a restored commit, and finish its `save` if a failure cut that short."""
        self._flusher.damaged |= damaged
        self._flusher.written = self._flusher.written_everywhere = 0
        self._schedule.rewind()
        if not from_disk and self._group.rank == 0 and self._ownership.run is not None:
            self._schedule.catch_up(commit, self.directory, self._ownership.run.created)
        if not from_disk and commit.name is not None:
            self._group.run_aside(functools.partial(self._flusher.flush, rotate=False), self._patience, self._worker)

    def write_last(self) -> Callable[[], bool]:
        """Start to write the last commit. The call that is returned waits a little, and says whether that is over."""
        return functools.partial(self._is_over, self._worker.submit(self._flusher.flush))

    def begin_closing(self, *, has_failed: bool = False, respects_deletion: bool = False) -> None:
        """Start to write the last commit, and whatever pruning would leave."""
        if self._closing is None:
            self._schedule.skip_all_but(self._keep)
            self._closing = self._worker.submit(
                functools.partial(self._flusher.flush_last, stand_in=has_failed, respects_deletion=respects_deletion)
            )

    def has_closed_writing(self) -> bool:
        """After a short wait: whether what `begin_closing` started is over, or stuck."""
        with contextlib.suppress(StallError):
            return self._is_over(self._closing)
        return True

    def close(self) -> str | None:
        """Wait for what `begin_closing` has started, if anything, and let the directory go. Returns the failure."""
        is_idle = False
        try:
            if self._closing is None:
                self._ownership.release()
                return None
            self._worker.wait(self._worker.submit(self._ownership.release), self._patience)
            is_idle = True
            return self._flusher.failure
        except StallError as error:
            return f"the last commit is not on disk: {error} It is still in memory, for a rerun on this host."
        finally:
            signals.remove(self._flush_for_signal)
            self._snapshots.close(patience=1 if is_idle else 0)
            self._worker.close(patience=1 if is_idle else 0)

    def _is_over(self, job: Job[None] | None) -> bool:
        return job is None or self._worker.look(job, self._patience)

    def _raise_failures(self, failures: Sequence[str | None]) -> None:
        if failures[self._group.rank] is not None:
            self._flusher.take_failure()
        if ranks := [rank for rank, failure in enumerate(failures) if failure is not None]:
            raise StateError(f"on {name_ranks(ranks)}: {failures[ranks[0]]}", ranks)

    def _submit(self, commit: Commit, slots: Sequence[Slot], rotate: bool, *, is_awaited: bool) -> None:
        """Copy the slots, so that training can have them back, and write the copies."""
        sealing = self._history.sealing
        destination = self.claimant.destination
        signals_before = self._signal_count

        def snapshot() -> list[CommitPart]:
            with self._flusher.noting_failure(commit):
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
                self._flusher.write_copies(parts, commit.name, destination)
            if parts and destination and rotate and commit.number >= self._schedule.skip_below:
                self._flusher.write_copies(parts, None, destination)
            parts.clear()  # The slots remember the job that made them.

        copies = self._snapshots.submit(snapshot)
        for slot in slots:
            slot.reader = copies
        if rotate:
            self._schedule.note_rotation(commit.number)
        self._latest = self._worker.submit(write)
        self._schedule.note_queued(self._latest, sum(len(slot.buffer) for slot in slots))

    def _flush_for_signal(self) -> Callable[[], None]:
        def flush() -> None:
            self._flusher.flush(stand_in=True)
            sealing = self._history.sealing
            if sealing is not None and not sealing.is_done:  # The GPU is still in the last commit's step.
                self._group.wait_while_healthy(sealing, self._patience)
                self._flusher.flush(stand_in=True)

        def wait_and_report() -> None:
            self._worker.wait(job, math.inf)
            if (failure := self._flusher.failure) not in (None, self._reported):
                self._reported = failure
                _log.error("The last commit is not on disk: %s", failure)

        self._signal_count += 1
        self._schedule.skip_all_but(1)
        job = self._worker.submit(flush)
        return wait_and_report
