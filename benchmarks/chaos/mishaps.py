"""Deal the faults that `run_elastic` mends within its launch."""

from __future__ import annotations

import contextlib
import itertools
import random
import signal
import statistics
import time
from pathlib import Path

from benchmarks.chaos.launchers import read_stats
from benchmarks.chaos.plan import Mishap
from benchmarks.watched_job import WatchedJob
from tests.support.torchrun import signal_all

_RECOVERY_PHASES = ("build", "sync")
_SIGNALS = {"raise": signal.SIGUSR1, "stop": signal.SIGSTOP}


class MishapDealer:
    """The dealer of one launch's mishaps. One that aims at a recovery hits the recovery from the mishap before."""

    def __init__(self, job: WatchedJob, rng: random.Random) -> None:
        self._job = job
        self._rng = rng
        self._last_strike = 0  # an index into the job's events

    def aim(self, mishap: Mishap) -> int:
        """Wait for a random instant of the mishap's phase, and return the pid of the worker that is in it."""
        job = self._job
        rank = self._rng.randrange(mishap.ranks)
        delay = self._rng.random() * self._usual_seconds(mishap.phase)
        is_recovery = mishap.phase in _RECOVERY_PHASES
        for _ in range(0 if is_recovery else self._rng.randint(1, 4)):
            job.next_event(lambda event: (event.rank, event.phase) == (rank, "load"))
        victim = job.next_event(
            lambda event: (event.rank, event.phase) == (rank, mishap.phase) and _parent_of(event.pid) is not None,
            since=self._last_strike if is_recovery else None,
        )
        time.sleep(delay)
        return victim.pid

    def strike(self, mishap: Mishap, pid: int) -> str:
        """Deal the mishap, wait for the restart, and return the phase in which it really found the worker."""
        gap = self._rng.uniform(0, 0.1)
        # Python swallows an exception that is raised in a finalizer or a fork hook, and the job trains on.
        while (phase := self._try(mishap.kind, pid, gap)) is None:
            pass
        return "load" if phase == "resume" else phase

    def _try(self, kind: str, pid: int, gap: float) -> str | None:
        job = self._job
        subreaper = _parent_of(pid)
        workers = set(job.workers().values())
        self._last_strike = len(job.events)
        unharmed = max(event.step for event in job.events) + 5  # a step that a struck worker cannot reach
        dealt_at = time.monotonic()
        signal_all(workers if kind == "kill all" else [pid], _SIGNALS.get(kind, signal.SIGKILL))
        if kind == "kill twice" and subreaper is not None:
            time.sleep(gap)
            signal_all(_newest_child(subreaper), signal.SIGKILL)
        # Another rank's first event may still be to come, so only a new worker of this rank shows a restart.
        last = next(event for event in reversed(job.events) if event.pid == pid and event.time <= dealt_at)
        after = job.next_event(
            lambda event: event.rank == last.rank and (event.pid != pid or event.step >= unharmed),
            since=self._last_strike,
        )
        return None if after.pid == pid else last.phase

    def _usual_seconds(self, phase: str) -> float:
        events = [event for event in self._job.events if event.rank == 0]
        spans = [b.time - a.time for a, b in itertools.pairwise(events) if a.phase == phase and a.pid == b.pid]
        return statistics.median(spans) if spans else 0


def _parent_of(pid: int) -> int | None:
    with contextlib.suppress(OSError):
        return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return None


def _newest_child(parent: int) -> list[int]:
    children = sorted((int(fields[19]), pid) for pid, fields in read_stats() if int(fields[1]) == parent)
    return [pid for _, pid in children[-1:]]
