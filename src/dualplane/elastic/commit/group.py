"""The ranks that keep one State: who shares memory, who shares a directory, and how they fail together."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, TypeVar

from dualplane import errors
from dualplane.context import CommContext, communicator_of
from dualplane.elastic.commit.memory.host_memory import HostMemory
from dualplane.elastic.commit.memory.slots import DoubleBuffer, Slot
from dualplane.elastic.snapshot import Commit
from dualplane.elastic.storage.thread import POLL_SECONDS, DiskThread
from dualplane.elastic.storage.url import Location, Url
from dualplane.errors import DualplaneError, StateError, ignoring, raise_if_interruption
from dualplane.formatting import disagreement, name_ranks, ranks_by_value
from dualplane.system.jobs import TICK, Job
from dualplane.system.stopwatch import Stopwatch

T = TypeVar("T")

_KEPT_ERRORS = ("EncodeError", "MismatchError", "ReplicaError", "UsageError")  # Any other becomes a StateError.


class StateGroup:
    """The ranks of one State, grouped by the memory and by the directory that they are seen to share."""

    def __init__(self, ctx: CommContext, attempt: str, launches: set[str], memory: HostMemory) -> None:
        self.ctx = ctx
        self.comm = communicator_of(ctx)
        self.rank: int = ctx.rank
        self.size: int = ctx.world_size
        self.timeout = self.comm.options.timeout
        self.attempt = attempt  # Names this start of the State, on all ranks alike.
        self.launches = launches
        self.memory = memory
        self.hosts: list[tuple[int, ...]] = []
        self.host: tuple[int, ...] = (self.rank,)
        self.directories: list[tuple[int, ...]] = []
        self.directory: tuple[int, ...] = (self.rank,)

    def join_memory(self, launch: str) -> None:
        """Collective. A host's ranks find that they share its memory by reading the same token."""
        self.hosts = self.directories = groups_of(self.run_on_all_ranks(lambda: self.memory.join(launch)))
        self.host = self.directory = next(host for host in self.hosts if self.rank in host)

    def find_sharers(self, directory: Location) -> None:
        """Collective. Merge the hosts that see each other's files."""
        if len(self.hosts) == 1:
            return
        if isinstance(directory, Url):  # A failed probe would pass for a directory of one's own.
            self.directories = groups_of(self.ctx.all_gather(str(directory)))
            self.directory = next(ranks for ranks in self.directories if self.rank in ranks)
            return
        prefix = f".probe-{self.attempt}-"
        probe = directory / f"{prefix}{self.rank}"
        seen = [self.host[0]]
        try:
            if self.leads:
                with ignoring(OSError):
                    directory.mkdir(parents=True, exist_ok=True)
                    probe.touch()
            self.ctx.barrier()
            with ignoring(OSError):
                seen += [int(path.name.removeprefix(prefix)) for path in directory.glob(f"{prefix}*")]
            self.directories = groups_of(self.ctx.all_gather(min(seen)))
        finally:
            with ignoring(OSError):
                probe.unlink()
        self.directory = next(ranks for ranks in self.directories if self.rank in ranks)

    @property
    def leads(self) -> bool:
        """Whether this is the lowest rank of its host."""
        return self.rank == self.host[0]

    @property
    def holder(self) -> int:
        """The lowest of the ranks that share this one's directory. It has the lease, and writes the whole part."""
        return self.directory[0]

    @property
    def is_holder(self) -> bool:
        return self.rank == self.holder

    def shard_buffers(self) -> list[DoubleBuffer]:
        """The shards that this rank looks after: its own, and its share of those that a resize left."""
        indices = self.memory.shard_indices()
        return [self.memory.shards(index) for index in indices if self._looks_after(index)]

    def slots_in_care(self) -> list[Slot]:
        """All that this rank looks after, but for mirrors that are being filled."""
        memory = self.memory
        own = [slot for buffer in self.shard_buffers() + [memory.whole] * self.leads for slot in buffer.slots]
        mirrors = map(memory.mirror, filter(self._looks_after, memory.mirror_indices()))
        return own + [slot for slot in mirrors if slot not in memory.receiving]

    def reserve_mirrors(self, count: int, keep: Collection[Commit | None]) -> list[Slot]:
        """So many of this rank's mirror slots, to be filled. The others are freed, unless they hold one of `keep`."""
        memory = self.memory
        free = [index for index, slot in memory.mirrors.items() if self._looks_after(index) and slot.is_free(keep)]
        for index in free[count:]:
            memory.mirrors.pop(index).drop()
        new = (index for index in itertools.count() if self._looks_after(index) and index not in memory.mirrors)
        slots = list(map(memory.mirror, itertools.islice(itertools.chain(free, new), count)))
        memory.receiving.update(slots)
        return slots

    def unseal_all_but(self, *keep: Commit) -> None:
        """In the slots that this rank looks after, so that a commit that lost an election cannot win a later one."""
        for slot in self.slots_in_care():
            slot.keep_if(keep)

    def run_on_all_ranks(self, work: Callable[[], T]) -> list[T]:
        return run_on_all_ranks(self.ctx, work)

    def run_aside(self, work: Callable[[], T], timeout: float, thread: DiskThread | None = None) -> list[T]:
        """Every rank's result of work on a disk, which may take longer than a rank waits for a call."""
        with contextlib.ExitStack() as stack:
            if thread is None:
                thread = DiskThread("disk")
                stack.callback(thread.close, POLL_SECONDS)
            job = thread.submit(work)
            return wait_on_all_ranks(self.ctx, functools.partial(thread.poll, job, timeout), job.result)

    def wait_while_healthy(self, job: Job[Any], seconds: float) -> None:
        """Wait for this rank's own work, but no longer than that, nor once the context has failed."""
        stopwatch = Stopwatch()
        while not (job.wait(TICK) or self.comm.monitor.fault or stopwatch.read() > seconds):
            pass

    def attempt_everywhere(self, work: Callable[[], T]) -> T:
        """This rank's result of `work`, once it has succeeded on every rank."""
        results: list[T] = []
        self.run_on_all_ranks(lambda: results.append(work()))
        return results[0]

    def _looks_after(self, index: int) -> bool:
        return self.host[index % len(self.host)] == self.rank


def run_on_all_ranks(ctx: CommContext, work: Callable[[], T]) -> list[T]:
    """Every rank's result of `work`. If it fails on any rank, every rank raises."""
    result = failure = cause = None
    try:
        result = work()
    except DualplaneError as error:
        failure = type(error).__name__, str(error)
        cause = error.__cause__
    except Exception as error:
        raise_if_interruption(error)
        failure = "StateError", f"{type(error).__name__}: {error}"
        cause = error
    outcomes: list[Any] = ctx.all_gather([result, failure])
    results, reports = zip(*outcomes, strict=True)
    if any(reports):
        failures = {rank: failure for rank, failure in enumerate(reports) if failure is not None}
        name, message = failures[min(failures)]
        kind = getattr(errors, name) if name in _KEPT_ERRORS else StateError
        raise kind(f"on {name_ranks(failures)}: {message}", list(failures)) from cause
    return list(results)


def wait_on_all_ranks(ctx: CommContext, is_ready: Callable[[], bool], finish: Callable[[], T]) -> list[T]:
    """Every rank's result of `finish`, once it `is_ready`. Ranks meet after each poll, so a death is noticed."""
    results: list[T] = []

    def poll() -> list[T]:
        if not results and is_ready():
            results.append(finish())
        return results

    while True:
        if all(outcomes := run_on_all_ranks(ctx, poll)):
            return [result for [result] in outcomes]


def require_same(sides: Sequence[str], subject: str, remedy: str) -> None:
    if len(set(sides)) > 1:
        raise disagreement(subject, ranks_by_value(sides), remedy)


def groups_of(labels: Sequence[Hashable]) -> list[tuple[int, ...]]:
    return [tuple(ranks) for ranks in ranks_by_value(labels).values()]
