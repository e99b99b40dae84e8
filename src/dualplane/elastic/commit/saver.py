"""A live job's checkpoints: taking the directory, writing in the background, and writing the last commit at the end."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import os
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import NamedTuple, TypeVar

from dualplane.elastic.commit import rescue, signals
from dualplane.elastic.commit.group import StateGroup, wait_on_all_ranks
from dualplane.elastic.commit.history import History
from dualplane.elastic.commit.schedule import Schedule
from dualplane.elastic.commit.slots import WHOLE, Destination, Slot
from dualplane.elastic.commit.writing import Writer, explain, volume_of
from dualplane.elastic.disk import directory as folders
from dualplane.elastic.disk.checkpoints import Checkpoints
from dualplane.elastic.disk.lease import HeldError
from dualplane.elastic.disk.runs import Ownership, Run, read_run
from dualplane.elastic.snapshot import Commit, Part
from dualplane.elastic.worker import StallError, Worker
from dualplane.errors import StateError, name_ranks

T = TypeVar("T")

_log = logging.getLogger("dualplane")

SEALING_SECONDS = 2.0


class DiskStatus(NamedTuple):
    """What each rank says of its writes at the start of a commit. Rank 0's `is_due` counts."""

    is_due: bool
    is_busy: bool
    written: int  # The newest commit whose checkpoint the rank has seen appear.
    failure: str | None


class Saver:
    """One rank's writer. In a directory, the lowest rank writes the whole part, and each rank its own shards."""

    def __init__(self, settings: Checkpoints, group: StateGroup, history: History) -> None:
        self.directory = settings._directory
        self.destination: Destination | None = None
        self._group = group
        self._history = history
        self._keep = settings._keep or sys.maxsize
        self._patience = group.ctx._options.timeout
        self._schedule = Schedule(settings._every)
        self._ownership = Ownership(self.directory, group.attempt)
        self._worker = Worker("checkpoints")
        self._snapshots = Worker("snapshots")
        self._is_writable = False  # As all ranks know.
        self._latest: Future[None] | None = None
        self._closing: Future[None] | None = None
        self._failure: str | None = None
        self._written = 0
        self._written_everywhere = 0
        self._damaged: set[Path] = set()
        self._worker.start()
        signals.add(self._flush_for_signal)

    # Collective calls

    def take_directory(self) -> None:
        """Take the lease, and write what dead launches of the run have left in memory, for the election to find."""
        self._choose_holders()
        run = self._together(self._acquire)[self._group.directory[0]]
        adopts = run is not None and self._group.leads
        self._together(lambda: rescue.adopt(self.directory, run or "", self._group.launches) if adopts else None)

    def establish_run(self) -> None:
        """Give the directory a run id. If it cannot be written, that is no obstacle until the first commit."""
        outcomes = self._together(self._establish)
        self._is_writable = all(is_writable for _, is_writable in outcomes)
        if (run := outcomes[self._group.directory[0]][0]) is not None:
            self._ownership.run = Run.model_validate_json(run)
            if self._group.leads:
                self._group.memory.bind(self._ownership.run.id)

    def require_writable(self) -> None:
        """Before a commit: raise if the directory could not be written, and still cannot."""
        if not self._is_writable:
            self._choose_holders()
            self._together(self._try_writing)
            self.establish_run()

    def schedule(self, commit: Commit, statuses: Sequence[DiskStatus], slots: Sequence[Slot], *, save: bool) -> None:
        """Start the write of a new commit if one is due, and raise on every rank if an earlier one has failed."""
        directories = self._group.directories
        self._written_everywhere = min(max(statuses[rank].written for rank in ranks) for ranks in directories)
        rotate = statuses[0].is_due or (save and commit.name is None)
        if rotate and not save and any(status.is_busy for status in statuses):
            self._schedule.postpone()
        elif rotate or save:
            self._submit(commit, [slot for slot in slots if self._is_own(slot)], rotate)
        self._raise_failures([status.failure for status in statuses])

    def wait_for_disk(self) -> None:
        """Wait for every rank's latest write, and raise on all if any has failed or is stuck."""
        failures = wait_on_all_ranks(self._group.ctx, lambda: self._is_over(self._latest), lambda: self._failure)
        self._raise_failures(failures)

    def rewind(self, commit: Commit, from_disk: bool, damaged: set[Path]) -> None:
        """Go on from a restored commit, and finish its `save` if a failure cut that short."""
        self._damaged |= damaged
        self._written = self._written_everywhere = 0
        self._schedule.rewind()
        if not from_disk and self._group.rank == 0 and self._ownership.run is not None:
            self._schedule.catch_up(commit, self.directory, self._ownership.run.created)
        if not from_disk and commit.name is not None:
            self._together(functools.partial(self._flush, rotate=False))

    # One rank's calls

    def path_of(self, commit: Commit) -> Path:
        return self.directory / (commit.name or folders.rotating_name(commit))

    def status(self, number: int) -> DiskStatus:
        is_due = number > 0 and self._schedule.is_due(number)
        return DiskStatus(is_due, self._schedule.is_busy(), self._written, self._failure)

    def begin_closing(self, *, has_failed: bool = False, respects_deletion: bool = False) -> Future[None]:
        """Start to write the last commit, and whatever pruning would leave."""

        def job() -> None:
            self._failure = None  # An earlier checkpoint's no longer matters.
            with self._noting_failure(self._history.last):
                was_written = self._history.last is not None and self._written == self._history.last.number
                if not ((respects_deletion or was_written) and self._ownership.is_deleted()):
                    self._flush(stand_in=has_failed)

        if self._closing is None:
            self._schedule.skip_all_but(self._keep)
            self._closing = self._worker.submit(job)
        return self._closing

    def has_closed_writing(self) -> bool:
        """After a short wait: whether what `begin_closing` started is over, or stuck."""
        with contextlib.suppress(StallError):
            return self._is_over(self._closing)
        return True

    def close(self) -> str | None:
        """Wait for what `begin_closing` has started, if anything, and let the directory go. Returns the failure."""
        try:
            if self._closing is not None:
                self._worker.wait(self._closing, self._patience)
                self._worker.wait(self._worker.submit(self._ownership.release), self._patience)
                return self._failure
            self._ownership.release()
            return None
        except StallError as error:
            return f"the last commit is not on disk: {error} It is still in memory, for a rerun on this host."
        finally:
            signals.remove(self._flush_for_signal)
            self._snapshots.close()
            self._worker.close(patience=1 if self._closing and self._closing.done() else 0)

    def _choose_holders(self) -> None:
        self._group.find_sharers(self.directory)
        self._ownership.is_holder = self._group.rank == self._group.directory[0]

    def _together(self, job: Callable[[], T]) -> list[T]:
        return self._group.run_aside(self._worker, job, self._patience)

    def _is_over(self, future: Future[None] | None) -> bool:
        return future is None or self._worker.look(future, self._patience)

    def _is_own(self, slot: Slot) -> bool:
        if slot.name.startswith(WHOLE):
            return self._ownership.is_holder
        return any(slot in buffer.slots for buffer in self._group.shard_buffers())

    def _is_this_hosts(self, slot: Slot) -> bool:
        return self._group.directory[0] in self._group.host or not slot.name.startswith(WHOLE)

    def _raise_failures(self, failures: Sequence[str | None]) -> None:
        if failures[self._group.rank] is not None:
            self._failure = None
        if ranks := [rank for rank, failure in enumerate(failures) if failure is not None]:
            raise StateError(f"on {name_ranks(ranks)}: {failures[ranks[0]]}", ranks)

    def _submit(self, commit: Commit, slots: Sequence[Slot], rotate: bool) -> None:
        """Copy the slots, so that training can have them back, and write the copies."""
        sealing = self._history.sealing

        def snapshot() -> list[Part]:
            if sealing is not None:
                sealing.result()
            return [slot.read(seal).private_copy() for slot in slots if (seal := slot.read_seal())]

        def write() -> None:
            with self._noting_failure(commit):
                is_wanted = rotate and commit.number >= self._schedule.skip_below
                self._write_copies(copies.result(), [commit.name] * bool(commit.name) + [None] * is_wanted)

        copies = self._snapshots.submit(snapshot)
        for slot in slots:
            slot.reader = copies
        if rotate:
            self._schedule.note_rotation(commit.number)
        self._latest = self._worker.submit(write)
        self._schedule.note_write(self._latest, sum(len(slot.buffer) for slot in slots))

    def _flush_for_signal(self) -> Callable[[], None]:
        def job() -> None:
            self._flush(stand_in=True)
            if (sealing := self._history.sealing) and not sealing.done():  # The GPU is still in the last commit's step.
                self._group.wait_while_healthy(sealing, self._patience)
                self._flush(stand_in=True)

        def wait_and_report() -> None:
            self._worker.wait(future, math.inf)
            if self._failure not in (None, earlier):
                _log.error("The last commit is not on disk: %s", self._failure)

        self._schedule.skip_all_but(1)
        earlier, future = self._failure, self._worker.submit(job)
        return wait_and_report

    # On the worker's thread

    def _acquire(self) -> str | None:
        if not self._ownership.is_holder:
            return None
        with contextlib.suppress(OSError):
            self._ownership.acquire()
        run = read_run(self.directory)
        return run.id if run else None

    def _establish(self) -> tuple[str | None, bool]:
        """The directory's run if this rank holds it, and whether nothing is known against writing there."""
        group, run, is_writable = self._group, None, not self._group.memory.has_failed_write
        if self._ownership.is_holder:
            try:
                run = self._ownership.establish()
            except OSError:
                run, is_writable = read_run(self.directory), False
        path = os.fsencode(self.directory)
        volume = volume_of(self.directory)
        self.destination = Destination(path, self._keep, group.directory, group.attempt, socket.gethostname(), volume)
        return run.model_dump_json() if run else None, is_writable

    def _try_writing(self) -> None:
        try:
            if self._ownership.is_holder:
                self._ownership.confirm()
        except OSError as error:
            raise StateError(
                f"checkpoints cannot be written to {self.directory}: {explain(error)}. Mend that, or give Checkpoints "
                "another directory. This commit was not made."
            ) from error
        if self._group.memory.has_failed_write:
            self._failure = None
            self._flush()
            failure, self._failure = self._failure, None
            if failure is not None:
                raise StateError(failure)

    def _writer(self) -> Writer:
        run = self._ownership.confirm().id
        group = self._group
        return Writer(group.memory, self.directory, run, self._damaged, self._written_everywhere, group.rank)

    def _write_copies(self, parts: list[Part], names: list[str | None]) -> None:
        if not parts or self.destination is None:
            return
        commit = parts[0].commit
        for name in names:
            try:
                if self._writer().write(name, parts, self.destination, lambda: True) and name is None:
                    self._note_written(commit)
            except FileNotFoundError:  # A rank that stood in for this one may have written a later one, and pruned.
                if name is not None or max(folders.rotating(self.directory), default=0) <= commit.number:
                    raise

    def _flush(self, *, rotate: bool = True, stand_in: bool = False) -> None:
        """Write this rank's parts straight from the host's memory. To `stand_in`, also those of ranks that may be dead.

        Other hosts may be a commit behind or ahead. Shards are only whole together, so then both are written.
        """
        if (sealing := self._history.sealing) is not None:
            wait([sealing], timeout=SEALING_SECONDS)
        with self._noting_failure(self._history.last):
            unwritten = self._group.memory.unwritten()
            sealed = {commit: slots for commit, slots in unwritten.items() if self._history.includes(commit)}
            stand_in = stand_in and (self._ownership.is_holder or not self._ownership.is_deleted())
            for commit, slots in sealed.items():
                chosen = [one for one in slots if self._is_own(one[0]) or (stand_in and self._is_this_hosts(one[0]))]
                if chosen and self._writer().write_sealed(chosen, rotate=rotate):
                    return self._note_written(commit) if rotate else None
            if stand_in and sealed and self._group.directory[0] not in self._group.host:
                with contextlib.suppress(HeldError):  # The holder is alive, and has the commit too.
                    rescue.stand_in(self._writer(), sealed, job="")

    def _note_written(self, commit: Commit) -> None:
        self._written = max(self._written, commit.number)
        self._damaged.discard(self.directory / folders.rotating_name(commit))
        self._group.memory.note_write(has_failed=False)

    @contextlib.contextmanager
    def _noting_failure(self, commit: Commit | None) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._group.memory.note_write(has_failed=True)
            self._failure = self._failure or (
                f"commit {commit.number if commit else 0} could not be written to {self.directory}: {explain(error)}. "
                "The last commit is still in memory, for a rerun on this host, and earlier checkpoints are untouched."
            )
