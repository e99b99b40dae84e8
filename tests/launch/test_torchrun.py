"""`run_elastic` and plain contexts under a real torchrun agent."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest

import dualplane as dp
from dualplane.system import lifetime
from tests.launch.support import Journal, skip_warm_imports
from tests.support.torchrun import run_torchrun, start_torchrun

pytestmark = pytest.mark.long


def exit_once(ctx, journal):
    if journal.begin(ctx) == 0:
        sys.exit(1)
    journal.write(total=ctx.all_reduce(ctx.rank + 1))


def test_a_context_reconnects_after_both_ranks_exit_once(journal):
    code, output = run_torchrun("-m", __name__, "exit_once", journal.directory, max_restarts=1)
    assert code == 0, output
    assert [entry["total"] for entry in journal.read(total=...)] == [3, 3]


def always_fail(ctx, journal):
    attempt = journal.begin(ctx)
    state = dp.State(ctx, {"step": 0})
    journal.write(source=state.sync().source, step=state.step, of=ctx.rank, launch=os.environ["DUALPLANE_LAUNCH"])
    if attempt == 0:
        state.step = 1
        state.commit()
    ctx.barrier()
    if ctx.rank == 1:
        raise ZeroDivisionError(f"in attempt {attempt}")
    ctx.barrier()


def test_torchrun_takes_over_with_the_commits_kept_and_quotes_the_first_cause(journal):
    code, output = run_torchrun("-m", __name__, "always_fail", journal.directory, max_restarts=1)
    starts = journal.read(of=1)
    assert [(start["source"], start["step"]) for start in starts] == [("fresh", 0), *[("memory", 1)] * 3], output
    root_cause = output.rpartition("Root Cause")[2]
    assert code == 1 and "rank      : 1" in root_cause, output
    assert "raise ZeroDivisionError(" in root_cause and "rank 1 raised ZeroDivisionError: in attempt 2" in root_cause
    assert not lifetime.folder_of(starts[0]["launch"]).exists()


def idle(ctx, journal):
    state = dp.State(ctx, {"step": 0}, checkpoints=dp.Checkpoints(journal.directory / "checkpoints", every=1000))
    state.sync()
    state.step = 1
    state.commit()
    journal.write(launch=os.environ["DUALPLANE_LAUNCH"])
    time.sleep(100)


def test_nothing_is_orphaned_or_lost_when_torchrun_is_killed(journal):
    with start_torchrun("-m", __name__, "idle", journal.directory) as job:
        job.until(lambda: len(journal.read(launch=...)) == 2)
        folder = lifetime.folder_of(journal.read()[0]["launch"])
        assert folder.exists()
        os.kill(job.pid, signal.SIGKILL)
        deadline = time.monotonic() + 20
        while job.pids() and time.monotonic() < deadline:
            time.sleep(0.05)
        assert job.pids() == []
    assert not folder.exists()
    assert dp.load_checkpoint(journal.directory / "checkpoints")["step"] == 1


if __name__ == "__main__":
    function, arguments = globals()[sys.argv[1]], [Journal(Path(sys.argv[2]))]
    if function is exit_once:
        with dp.CommContext() as context:
            function(context, *arguments)
    else:
        skip_warm_imports()
        dp.run_elastic(function, *arguments, max_retries=1)
