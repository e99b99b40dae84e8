"""`run_elastic` with many descriptors open, with a stopped subreaper, and in a job that its scheduler suspends."""

import os
import resource
import signal
import subprocess
import sys
import time

import pytest

import dualplane as dp
from dualplane.launch.common import linux
from dualplane.testing._processes import run_ranks
from tests.launch.support import skip_warm_imports, supervise
from tests.support.torchrun import Job, signal_all

pytestmark = pytest.mark.long


def die_once(ctx, journal):
    if journal.begin(ctx) == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    return ctx.all_reduce(1)


def supervise_with_many_descriptors(journal):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (2048, most))
    for _ in range(1100):
        os.open(os.devnull, os.O_RDONLY)
    skip_warm_imports()
    return dp.run_elastic(die_once, journal)


def test_over_1024_descriptors(journal):
    assert [outcome.result for outcome in run_ranks(supervise_with_many_descriptors, 2, journal)] == [2, 2]


def stop_subreaper(ctx, journal):
    """The subreaper is stopped under a worker that then dies, runs on, or returns."""
    attempt = journal.begin(ctx)
    journal.write(pid=os.getppid())
    journal.write(pid=subprocess.Popen(["sleep", "100"], start_new_session=True).pid)
    os.kill(os.getppid(), signal.SIGSTOP)
    if attempt == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    elif attempt == 1:
        time.sleep(100)
    return attempt


def test_a_stopped_subreaper_is_replaced_and_leaves_nothing_behind(journal):
    [outcome] = supervise(stop_subreaper, 1, journal, timeout=0.5)
    assert outcome.result == 2
    assert journal.survivors() == []


SUSPENDED = """
import pathlib, sys, time
import dualplane as dp
from tests.launch.support import Journal, skip_warm_imports

def wait(ctx, journal):
    attempt = journal.begin(ctx)
    while not journal.read(resumed=True):
        time.sleep(0.01)
    return attempt

if __name__ == "__main__":
    skip_warm_imports()
    print("attempt", dp.run_elastic(wait, Journal(pathlib.Path(sys.argv[1])), timeout=2))
"""


def test_a_job_that_is_suspended_beyond_the_timeout_goes_on(journal, tmp_path):
    (tmp_path / "train.py").write_text(SUSPENDED)
    with Job([sys.executable, tmp_path / "train.py", tmp_path], env={"DUALPLANE_HOST_TIMEOUT": "2"}) as job:
        worker = job.until(journal.read)[0]["pid"]
        others = [pid for pid in job.pids() if pid != worker]
        os.kill(worker, signal.SIGSTOP)
        job.until(lambda: linux.is_stopped(worker))
        time.sleep(0.1)  # The supervisor hears of it before its own turn comes.
        signal_all(others, signal.SIGSTOP)
        time.sleep(3)
        signal_all(others, signal.SIGCONT)
        time.sleep(0.1)
        signal_all([worker], signal.SIGCONT)
        journal.write(resumed=True)
        assert job.wait() == (0, "attempt 0\n")
