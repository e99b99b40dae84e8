"""Finding this host's jobs, and asking their ranks what they are doing. It imports no torch, which takes seconds.

Each rank listens on an abstract socket, which ends with its process. It greets a caller with the job's `Roster`. The
caller asks one rank, the first to greet, which surveys the job over the liveness links and passes on each `RankReport`.
"""

from __future__ import annotations

import dataclasses
import errno
import os
import socket
import threading
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import msgpack

from dualplane.errors import ignoring
from dualplane.system import sockets

WITH_STACKS = b"s"  # a caller's request is one byte
WITHOUT_STACKS = b"-"
PATIENCE_SECONDS = 2.0  # of either end of a connection

_ROUNDS = 3  # while a rank is silent, the survey is repeated: its way may have led through that rank
_ROUND_SECONDS = 0.35

Waits = dict[int, float]  # seconds, by the rank that was waited for


class Address(NamedTuple):
    """The name of a rank's socket. It has what must be known of a rank that cannot answer, and no figure."""

    job: str
    rank: int
    size: int  # 0 unless the job's ranks are 0 to size - 1
    pid: int

    def encode(self) -> str:
        return f"\0{_prefix()}{'-'.join(map(str, self))}"


class Roster(NamedTuple):
    """A job's ranks. Here and in a report, they have their global numbers."""

    processes: dict[int, tuple[str | None, int | None]]  # each one's host and pid
    left: Sequence[int]  # those that have closed their context


@dataclasses.dataclass
class Period:
    """A stretch of a rank's time, with the calls and waits that ended in it."""

    seconds: float = 0.0
    in_calls: float = 0.0
    waits: Waits = dataclasses.field(default_factory=dict)

    def add_wait(self, rank: int, seconds: float) -> None:
        self.waits[rank] = self.waits.get(rank, 0.0) + seconds


def join_periods(periods: Iterable[Period]) -> Period:
    whole = Period()
    for period in periods:
        whole.seconds += period.seconds
        whole.in_calls += period.in_calls
        for rank, seconds in period.waits.items():
            whole.add_wait(rank, seconds)
    return whole


class RankReport(NamedTuple):
    """A rank's answer to a survey."""

    rank: int
    call: str | None  # that it is blocked in
    site: str  # the user's line
    seconds: float  # in that call
    stall: tuple[int, float] | None  # the peer that the call is waiting for, and for how long nothing has come
    commits: int | None
    stack: str | None
    periods: Sequence[Period]  # the latest first
    shard_lag: int | None = None  # in commits, if its shards are copied to another host


class RunningJob:
    """What is known of one job: at first what the `local` ranks' addresses say, and then what the ranks do."""

    def __init__(self, local: list[Address]) -> None:
        self.local = local
        self.roster = Roster(dict.fromkeys(range(local[0].size), (None, None)), ())
        self.roster.processes.update({address.rank: (socket.gethostname(), address.pid) for address in local})
        self.reports: dict[int, RankReport] = {}
        self._threads: list[threading.Thread] = []

    def is_known(self) -> bool:
        """Whether there is nothing more to wait for."""
        return self.roster.processes.keys() <= {*self.reports, *self.roster.left} or not self.is_connected()

    def is_connected(self) -> bool:
        return any(thread.is_alive() for thread in self._threads)

    def ask(self, request: bytes) -> None:
        turn = threading.Lock()
        for address in self.local:
            self._threads.append(threading.Thread(target=self._read, args=(address, request, turn), daemon=True))
            self._threads[-1].start()

    def _read(self, address: Address, request: bytes, turn: threading.Lock) -> None:
        with ignoring(OSError, msgpack.OutOfData), socket.socket(socket.AF_UNIX) as sock:
            sock.settimeout(PATIENCE_SECONDS)
            failure = sock.connect_ex(address.encode())  # the kernel queues the callers of a rank that is stopped
            if failure == errno.EAGAIN and os.stat(f"/proc/{address.pid}").st_uid == os.geteuid():
                time.sleep(PATIENCE_SECONDS)  # it has been silent for so long that the queue is full
            if failure or not sockets.is_own_user(sock):
                return
            with sock.makefile("rb", buffering=0) as stream:
                messages = msgpack.Unpacker(stream, strict_map_key=False, use_list=False)
                self.roster = Roster(*messages.unpack())
                if turn.acquire(blocking=False):
                    sock.sendall(request, socket.MSG_NOSIGNAL)
                    for *fields, periods, lag in messages:
                        report = RankReport._make([*fields, [Period(**period) for period in periods], lag])
                        self.reports[report.rank] = report


def survey_jobs(with_stacks: bool) -> list[RunningJob]:
    """This user's jobs that have a rank on this host, with the reports of the ranks that answer within a second."""
    by_job: dict[str, list[Address]] = {}
    for address in sorted(find_addresses(), key=lambda address: address.pid):
        by_job.setdefault(address.job, []).append(address)
    jobs = awaited = [RunningJob(local) for local in by_job.values()]
    for _ in range(_ROUNDS):
        for job in awaited:
            job.ask(WITH_STACKS if with_stacks else WITHOUT_STACKS)
        end = time.monotonic() + _ROUND_SECONDS
        while (awaited := [job for job in awaited if not job.is_known()]) and time.monotonic() < end:
            time.sleep(0.005)
    return [job for job in jobs if job.is_connected() or job.reports]


def find_addresses() -> set[Address]:
    addresses = set()
    for line in Path("/proc/net/unix").read_bytes().decode(errors="replace").splitlines():
        with ignoring(ValueError):  # it is another program's
            job, rank, size, pid = line.partition(f" @{_prefix()}")[2].split("-")
            addresses.add(Address(job, int(rank), int(size), int(pid)))
    return addresses


def pack(message: Roster | RankReport) -> bytes:
    packed: bytes = msgpack.packb(message, default=vars, unicode_errors="backslashreplace")
    return packed


def _prefix() -> str:
    return f"dualplane-status-{os.geteuid()}-"
