"""Deal seeded faults to a training job, and check that it ends with the same bits as an undisturbed one.

python -m benchmarks.chaos [--faults 100] [--ranks 2 3] [--seed 0]
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import dualplane as dp
from benchmarks import training_job
from benchmarks.watched_job import WatchedJob, watch
from tests.support.torchrun import read_processes

# "kill twice" also kills the rank's newest process a moment later: the spare, or the worker that is just joining.
KINDS = ("kill one", "kill all", "kill twice", "raise", "stop")
PHASES = ("step", "load", "commit", "save", "build", "sync")
RECOVERY_PHASES = ("build", "sync")


class Outcome(NamedTuple):
    disturbed: dict[str, object]
    undisturbed: dict[str, object]
    landed: Counter[tuple[str, str]]  # faults by kind, and by the phase in which they really found the worker
    starts: int  # how often the function started on rank 0
    most_redone: int  # the most steps that one recovery went back


def plan(faults: int, rng: random.Random) -> list[tuple[str, str]]:
    """Kinds and phases, dealt like cards so that a short run has some of each. Recoveries follow other faults."""
    kinds, phases = [], ["step"]
    while len(kinds) < faults:
        kinds += rng.sample(KINDS, len(KINDS))
        phases += rng.sample(PHASES, len(PHASES))
    return list(zip(kinds[:faults], phases, strict=False))


def usual_seconds(job: WatchedJob, phase: str) -> float:
    events = [event for event in job.events if event.rank == 0]
    spans = [b.time - a.time for a, b in itertools.pairwise(events) if a.phase == phase and a.pid == b.pid]
    return statistics.median(spans) if spans else 0


def send(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def newest_sibling(keeper: int) -> int:
    stats = ((pid, stat.rpartition(b")")[2].split()) for pid, stat in read_processes("stat"))
    return max((int(fields[19]), pid) for pid, fields in stats if int(fields[1]) == keeper)[1]


class Dealer:
    def __init__(self, job: WatchedJob, ranks: int, rng: random.Random) -> None:
        self._job, self._ranks, self._rng = job, ranks, rng
        self._last_fault = 0  # an index into the job's events

    def deal(self, kind: str, phase: str) -> str:
        """Deal one fault at a random instant of a phase, wait for the restart, and return where the fault landed."""
        job, rng = self._job, self._rng
        rank, delay, gap = rng.randrange(self._ranks), rng.random() * usual_seconds(job, phase), rng.uniform(0, 0.1)
        for _ in range(0 if phase in RECOVERY_PHASES else rng.randint(1, 4)):
            job.next_event(lambda event: (event.rank, event.phase) == (rank, "load"))
        since = self._last_fault if phase in RECOVERY_PHASES else None
        victim = job.next_event(lambda e: (e.rank, e.phase) == (rank, phase) and bool(parent_of(e.pid)), since)
        time.sleep(delay)
        # Python swallows an exception that is raised in a finalizer or a fork hook, and the job trains on.
        while (landed := self._strike(kind, victim.pid, gap)) is None:
            victim = job.next_event(lambda event: event.rank == rank)
        return landed

    def _strike(self, kind: str, pid: int, gap: float) -> str | None:
        job, keeper = self._job, parent_of(pid)
        workers, self._last_fault, dealt_at = job.workers(), len(job.events), time.monotonic()
        for target in workers.values() if kind == "kill all" else [pid]:
            send(target, {"raise": signal.SIGUSR1, "stop": signal.SIGSTOP}.get(kind, signal.SIGKILL))
        if kind == "kill twice" and keeper:
            time.sleep(gap)
            send(newest_sibling(keeper), signal.SIGKILL)
        unharmed = max(event.step for event in job.events) + 3
        after = job.next_event(lambda e: e.pid not in workers.values() or e.step >= unharmed, self._last_fault)
        if after.pid in workers.values():
            return None
        return next(e.phase for e in reversed(job.events) if e.pid == pid and e.time <= dealt_at)


def parent_of(pid: int) -> int | None:
    with contextlib.suppress(OSError):
        return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return None


def most_redone(job: WatchedJob) -> int:
    finished = redone = 0
    for event in job.events:
        if event.phase in ("commit", "save"):
            finished = max(finished, event.step)
        elif event.phase == "step":
            redone = max(redone, finished - event.step)
    return redone


def run(faults: int, ranks: int, seed: int, timeout: float = 2, workers: int = 0) -> Outcome:
    rng = random.Random(f"{seed} {ranks}")
    with watch("warm", ranks, f"--timeout={timeout}", f"--workers={workers}") as job:
        job.next_event(lambda event: event.step >= 10)
        dealer = Dealer(job, ranks, rng)
        landed = Counter((kind, dealer.deal(kind, phase)) for kind, phase in plan(faults, rng))
        job.next_event(lambda event: event.phase == "save")
        disturbed = job.finish()
    with tempfile.TemporaryDirectory() as directory:
        calm = training_job.Job(Path(directory), steps=disturbed["steps"])
        undisturbed = dp.testing.spawn(training_job.train, ranks, calm)[0]
    starts = sum(event.phase == "build" and event.rank == 0 for event in job.events)
    return Outcome(disturbed, undisturbed, landed, starts, most_redone(job))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 3])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=1, help="DataLoader workers of each rank")
    args = parser.parse_args()
    differences = 0
    for ranks in args.ranks:
        outcome = run(args.faults, ranks, args.seed, workers=args.workers)
        print(f"\n{ranks} ranks, {args.faults} faults, seed {args.seed}. Where the faults landed:")
        print(" " * 10, *(f"{phase:>7}" for phase in PHASES))
        for kind in KINDS:
            print(f"{kind:10}", *(f"{outcome.landed[kind, phase]:7}" for phase in PHASES))
        print(f"{outcome.starts} starts; a recovery redid at most {outcome.most_redone} step(s)")
        print(f"disturbed:   {outcome.disturbed}\nundisturbed: {outcome.undisturbed}")
        differences += outcome.disturbed != outcome.undisturbed
    print("\nDIFFERENT BITS" if differences else "\nSame bits.")
    return 1 if differences else 0


if __name__ == "__main__":
    sys.exit(main())
