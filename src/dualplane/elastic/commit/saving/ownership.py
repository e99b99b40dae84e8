"""A job's taking of its checkpoint directory: the lease, earlier launches' commits, and the run id."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from dualplane.context import communicator_of
from dualplane.elastic.commit.group import StateGroup
from dualplane.elastic.commit.memory.slots import Destination
from dualplane.elastic.commit.saving import rescue
from dualplane.elastic.commit.saving.rank_writer import RankWriter
from dualplane.elastic.commit.saving.writer import explain, is_superseded, volume_of
from dualplane.elastic.disk.runs import Ownership, RunInfo, read_run
from dualplane.elastic.disk.thread import DiskThread
from dualplane.errors import StateError
from dualplane.system import lifetime

T = TypeVar("T")


class Claimant:
    """One rank's part in taking a directory. The public calls are collective, and come in this order."""

    def __init__(
        self, group: StateGroup, ownership: Ownership, flusher: RankWriter, worker: DiskThread, keep: int
    ) -> None:
        self.destination: Destination | None = None  # What this job's commits say of where they belong.
        self._group = group
        self._ownership = ownership
        self._directory = ownership.directory
        self._flusher = flusher
        self._worker = worker
        self._keep = keep
        self._is_writable = False  # As all ranks know.

    def take_directory(self) -> None:
        """Take the lease, and write what dead launches of the run have left in memory, for the election to find."""
        group = self._group
        self._choose_holders()
        run = self._together(self._acquire)[group.holder]
        orphans = self._together(lambda: self._sort_out_memory(run) if group.leads else None)
        # Hosts take turns, since they would write the same file. The one that had the lowest rank goes first.
        for _, rank in sorted((orphan, rank) for rank, orphan in enumerate(orphans) if orphan is not None):
            adopt = functools.partial(rescue.adopt, self._directory, run or "", group.launches)
            self._together(adopt if rank == group.rank else lambda: None)

    def establish_run(self) -> None:
        """Give the directory a run id. If it cannot be written, that is no obstacle until the first commit."""
        outcomes = self._together(self._establish)
        self._is_writable = all(is_writable for _, is_writable in outcomes)
        if (run := outcomes[self._group.holder][0]) is not None:
            self._bind(RunInfo.model_validate_json(run))

    def require_writable(self) -> None:
        """Before a commit: raise if the directory could not be written, and still cannot."""
        if not self._is_writable:
            self._choose_holders()
            self._together(self._try_writing)
            self.establish_run()

    def _bind(self, run: RunInfo) -> None:
        group = self._group
        real = Path(os.path.realpath(self._directory))  # A link may point elsewhere by the time that this is read.
        self.destination = Destination(
            directory=os.fsencode(real),
            keep=self._keep,
            ranks=group.directory,
            job=group.attempt,
            host=socket.gethostname(),
            inode=run.inode,
            volume=volume_of(real),
        )
        self._ownership.run = run
        if group.leads:
            group.memory.bind(run.id, group.rank)

    def _choose_holders(self) -> None:
        self._group.find_sharers(self._directory)
        self._ownership.is_holder = self._group.rank == self._group.holder

    def _together(self, work: Callable[[], T]) -> list[T]:
        return self._group.run_aside(work, communicator_of(self._group.ctx).options.timeout, self._worker)

    def _acquire(self) -> str | None:
        if not self._ownership.is_holder:
            return None
        with contextlib.suppress(OSError):
            self._ownership.acquire()
        run = read_run(self._directory)
        return run.id if run else None

    def _sort_out_memory(self, run: str | None) -> int | None:
        """Drop this launch's commits if they are not the run's. Returns the lowest rank of other launches' commits."""
        memory = self._group.memory
        if memory.run is not None and not lifetime.is_restart():
            for commit, slots in memory.sealed().items():
                if memory.run != run or is_superseded(self._directory, commit, by_itself=False):
                    for slot, _ in slots:
                        slot.unseal()
        elif run is not None and memory.run not in (None, run):
            raise StateError(f"{self._directory} has become another run's since this job started. Give each its own.")
        return next((rank for rank, _ in rescue.orphans_of(run, self._group.launches)), None) if run else None

    def _establish(self) -> tuple[str | None, bool]:
        """The directory's run if this rank holds it, and whether nothing is known against writing there."""
        is_writable = not self._group.memory.has_failed_write
        if not self._ownership.is_holder:
            return None, is_writable
        try:
            return self._ownership.establish().model_dump_json(), is_writable
        except OSError:
            run = read_run(self._directory)
            return run.model_dump_json() if run else None, False

    def _try_writing(self) -> None:
        try:
            if self._ownership.is_holder:
                self._ownership.prepare_to_write()
        except OSError as error:
            raise StateError(
                f"checkpoints cannot be written to {self._directory}: {explain(error)}. Mend that, or give Checkpoints "
                "another directory. This commit was not made."
            ) from error
        if self._group.memory.has_failed_write:
            self._flusher.take_failure()
            self._flusher.flush()
            if (failure := self._flusher.take_failure()) is not None:
                raise StateError(failure)
