"""Deal the faults that can end a launch."""

from __future__ import annotations

import errno
import os
import random
import tempfile
import time

from benchmarks.chaos import host
from benchmarks.chaos.plan import BARE, Ending
from benchmarks.watched_job import WatchedJob
from tests.support.torchrun import Job, signal_all

_STEPS_ON_A_FULL_DISK = 100  # a dozen checkpoints: a job that gets so far is not going to stop


def await_commits(job: WatchedJob, count: int) -> None:
    for _ in range(count):
        job.next_event(lambda event: (event.rank, event.phase) == (0, "load"))


def aim(job: WatchedJob, rng: random.Random) -> None:
    """Wait for a random instant of a step, anywhere between two checkpoints."""
    await_commits(job, rng.randint(1, 8))
    start = time.monotonic()
    await_commits(job, 1)
    time.sleep(rng.random() * (time.monotonic() - start))


def strike(job: WatchedJob, ending: Ending, rng: random.Random) -> list[tuple[str, str]]:
    """Deal an ending, and wait until the job is over or has started again. Returns the checks that it broke."""
    if ending.deletes_memory:
        host.delete_commit_folders()
        await_commits(job, rng.randint(0 if ending.signal else 1, 3))
    if ending.fills_disk:
        return _fill_disk(job, ending)
    if ending.signal is None:
        job.finish()
    else:
        _signal(job, ending, rng)
    return []


def _signal(job: WatchedJob, ending: Ending, rng: random.Random) -> None:
    workers = list(job.workers().values())
    since = len(job.events)

    def has_restarted() -> bool:
        return any(event.phase == "resume" and event.pid not in workers for event in job.events[since:])

    if ending.target == "one worker":
        signal_all([rng.choice(workers)], ending.signal)
        job.until(lambda: has_restarted() or is_over(job, ending), "start again or end")
    elif ending.target == "all":
        pids = job.processes.pids()
        signal_all(rng.sample(pids, len(pids)), ending.signal)
        job.until(lambda: is_over(job, ending), "end")
    else:
        assert isinstance(job.processes, Job)
        signal_all([job.processes.pid], ending.signal)
        job.until(lambda: is_over(job, ending), "end")


def _fill_disk(job: WatchedJob, ending: Ending) -> list[tuple[str, str]]:
    too_far = job.events[-1].step + _STEPS_ON_A_FULL_DISK
    with tempfile.TemporaryFile(dir=job.directory / "checkpoints") as filler:

        def has_answered() -> bool:
            host.fill_disk(filler)  # again and again, since pruning frees room
            return is_over(job, ending) or job.events[-1].step >= too_far

        job.until(has_answered, "stop on a full disk")
    code = job.processes.poll()
    if code is None:
        problem = f"it trained on for {_STEPS_ON_A_FULL_DISK} steps"
    elif code == 0:
        problem = "it exited with 0"
    elif os.strerror(errno.ENOSPC) not in job.processes.output:
        problem = f"it exited with {code}, and did not name the cause"
    else:
        return []
    return [("a full disk stops the job", str(job.error(problem)))]


def is_over(job: WatchedJob, ending: Ending) -> bool:
    """Whether all that is left of the job may be killed: orphans, and the DataLoader workers of dead ranks."""
    if job.processes.poll() is None:
        return False
    if ending.leaves_orphans or ending.launcher in BARE:
        return True
    left = set(job.processes.pids())
    return not (left if ending.launcher == "run_elastic" else left & set(job.workers().values()))
