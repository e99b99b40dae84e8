"""A rank's side of `dualplane status`: keeping its recent waits, and answering for its job.

A process may have many contexts. One whose ranks are all in another, as a subgroup's are, belongs to that one's job.
"""

from __future__ import annotations

import abc
import hashlib
import math
import os
import queue
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from dualplane.errors import ignoring
from dualplane.health import status
from dualplane.health.call_sites import site_of_thread, stack_of
from dualplane.health.monitor import Monitor
from dualplane.health.status import Address, Period, RankReport, Roster
from dualplane.system import sockets
from dualplane.system.jobs import TICK

_SAMPLE_SECONDS = 0.25
_PERIOD_ENDS = (0, 2, 4, 8, 16, 40, 80, 160)  # in samples back from now, so that steps of any length fill a few
_STOPPED_SECONDS = 1.0  # a sample that comes this late shows that the process did not run


class BlockingCall(NamedTuple):
    """A call that a thread of the program is waiting in."""

    seconds: float
    name: str
    site: str
    stall: tuple[int, float] | None  # as in a RankReport, but with the context's number for the peer


class StatusSource(abc.ABC):
    """One context of this process, as `dualplane status` sees it between `open` and `close`.

    Args:
        monitor: Carries the surveys.
        global_ranks, processes: Each rank's number in the job, and its host and pid.
        identity: Equal on the context's ranks, and different for any other context.
    """

    def __init__(
        self, monitor: Monitor, global_ranks: Sequence[int], processes: Sequence[tuple[str, int]], identity: str
    ) -> None:
        self.monitor = monitor
        self.global_ranks = global_ranks
        self.identity = identity
        self.rank = global_ranks[monitor.rank]
        self.members = dict(zip(global_ranks, processes, strict=True))
        self.thread = threading.get_ident()
        self.count_commits: Callable[[], int] | None = None  # once the context has a State
        self.count_lag: Callable[[], int | None] | None = None  # the same

    @abc.abstractmethod
    def blocking_calls(self) -> list[BlockingCall]:
        """From any thread: the context's present calls."""

    @abc.abstractmethod
    def add_figures_to(self, period: Period) -> None:
        """From any thread: add the calls and waits that have ended since this was last called."""

    def open(self) -> None:
        _registry.update(opened=self)

    def close(self) -> None:
        _registry.update(closed=self)

    def includes(self, other: StatusSource) -> bool:
        return other.rank == self.rank and other.members.items() <= self.members.items()


class _Registry:
    """This process's open contexts, and a server for each that no other includes."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # a signal handler may close a context
        self._sources: list[StatusSource] = []
        self._servers: dict[StatusSource, _StatusServer] = {}

    def update(self, opened: StatusSource | None = None, closed: StatusSource | None = None) -> None:
        with self.lock:
            self._sources = [source for source in (*self._sources, opened) if source and source is not closed]
            jobs = self._group_by_job()
            ended = [self._servers.pop(root) for root in list(self._servers) if root not in jobs]
            for server in ended:
                server.sources = []
            for root, sources in jobs.items():
                if root in self._servers:
                    self._servers[root].take_over(sources)
                else:
                    with ignoring(OSError, RuntimeError):  # the job can do without a socket or a thread for this
                        self._servers[root] = _StatusServer(sources)
        for server in ended:
            server.close()

    def _group_by_job(self) -> dict[StatusSource, list[StatusSource]]:
        """The contexts that still work, under the largest and oldest of those that include them."""
        jobs: dict[StatusSource, list[StatusSource]] = {}
        for source in sorted(self._sources, key=lambda source: -len(source.members)):
            if not source.monitor.fault:
                root = next((root for root in jobs if root.includes(source)), source)
                jobs.setdefault(root, []).append(source)
        return jobs


class _StatusServer:
    """The socket on which one rank answers for its job, and the thread that accepts callers and samples the waits.

    The first of `sources` has all of the job's ranks.
    """

    def __init__(self, sources: list[StatusSource]) -> None:
        self.sources = sources
        self._root = root = sources[0]
        self._samples: deque[Period] = deque(maxlen=_PERIOD_ENDS[-1])  # the latest first
        self._next_sample = Period()
        size = len(root.members) if max(root.members) < len(root.members) else 0
        address = Address(hashlib.sha256(root.identity.encode()).hexdigest()[:16], root.rank, size, os.getpid())
        listener = socket.create_server(address.encode(), family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
        self._listener = sockets.private(listener)
        self._thread = threading.Thread(target=self._run, name="dualplane-status", daemon=True)
        self._thread.start()
        root.monitor.report = self._report

    def take_over(self, sources: list[StatusSource]) -> None:
        self._collect_figures()  # one of the present ones may be closing
        self.sources = sources

    def close(self) -> None:
        self._root.monitor.report = None
        with ignoring(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # which wakes the thread
        self._thread.join(status.PATIENCE_SECONDS)
        self._listener.close()

    def _run(self) -> None:
        sampled_at = time.monotonic()
        while self.sources:
            due_in = max(sampled_at + _SAMPLE_SECONDS - time.monotonic(), 0)
            if sockets.is_readable(self._listener, math.ceil(1000 * due_in)) and self.sources:
                self._accept()
            if (seconds := time.monotonic() - sampled_at) >= _SAMPLE_SECONDS:
                self._sample(seconds)
                sampled_at = time.monotonic()

    def _sample(self, seconds: float) -> None:
        was_stopped = seconds > _STOPPED_SECONDS
        if was_stopped:
            time.sleep(TICK)  # for the wait that it was stopped in to end, which is no fault of the peer's
        with _registry.lock:
            self._collect_figures()
            self._next_sample.seconds = seconds
            self._samples.appendleft(Period(seconds) if was_stopped else self._next_sample)
            self._next_sample = Period()

    def _collect_figures(self) -> None:
        for source in self.sources:
            source.add_figures_to(self._next_sample)

    def _accept(self) -> None:
        try:
            sock = sockets.private(self._listener.accept()[0])
            if sockets.is_own_user(sock):
                threading.Thread(target=self._serve, args=(sock,), name="dualplane-status", daemon=True).start()
            else:
                sock.close()
        except (OSError, RuntimeError):  # there is no descriptor or thread to spare just now
            time.sleep(TICK)

    def _serve(self, sock: socket.socket) -> None:
        root = self._root
        left = [root.global_ranks[rank] for rank in list(root.monitor.left)]
        with sock, ignoring(OSError, queue.Empty):
            sock.settimeout(status.PATIENCE_SECONDS)
            sock.sendall(status.pack(Roster(dict(root.members), left)), socket.MSG_NOSIGNAL)
            if request := sock.recv(1):
                reports = root.monitor.survey(request == status.WITH_STACKS)
                for _ in range(len(root.members) - len(left)):
                    sock.sendall(reports.get(timeout=status.PATIENCE_SECONDS), socket.MSG_NOSIGNAL)

    def _report(self, with_stack: bool) -> bytes:
        """It runs under the monitor's lock, so it takes no other."""
        root = self._root
        calls = [(call, source) for source in self.sources for call in source.blocking_calls()]
        commits = next((count() for source in self.sources if (count := source.count_commits)), None)
        lags = [lag for source in self.sources if source.count_lag and (lag := source.count_lag()) is not None]
        stack = stack_of(root.thread) if with_stack else None
        samples = list(self._samples)
        periods = [status.join_periods(samples[start:end]) for start, end in pairwise(_PERIOD_ENDS)]
        report = RankReport(root.rank, None, site_of_thread(root.thread), 0.0, None, commits, stack, periods)
        report = report._replace(shard_lag=max(lags, default=None))
        if calls:
            call, source = max(calls, key=lambda pair: pair[0].seconds)
            stall = call.stall and (source.global_ranks[call.stall[0]], call.stall[1])
            report = report._replace(call=call.name, site=call.site or report.site, seconds=call.seconds, stall=stall)
        return status.pack(report)


def _forget_in_child() -> None:
    global _registry
    _registry = _Registry()


_registry = _Registry()
os.register_at_fork(after_in_child=_forget_in_child)
