"""What supervisors and agents do with commits when a job ends, or gets nowhere."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import dualplane as dp
from dualplane.elastic.disk import tensorfile
from dualplane.system import lifetime
from dualplane.testing._processes import run_ranks
from tests.elastic.support import advance, counter, die, listing, names
from tests.launch.support import Journal, skip_warm_imports, supervise
from tests.support.torchrun import Job

pytestmark = pytest.mark.long


def sweep_with_a_kill(ctx, journal):
    attempt = journal.begin(ctx)
    sweep = dp.State(ctx, {"trial": 0})
    sweep.sync()
    while sweep.trial < 3:
        state = counter(ctx, journal.directory / str(sweep.trial))
        state.sync()
        while state.n < 3:
            advance(ctx, state)
            state.commit()
        sweep.trial += 1
        sweep.commit()
        if (attempt, sweep.trial, ctx.rank) == (0, 2, 0):
            die()


def test_every_trial_of_a_sweep_reaches_the_disk(journal):
    assert [outcome.error for outcome in supervise(sweep_with_a_kill, 2, journal)] == [None] * 2
    assert [listing(journal.directory / str(trial)) for trial in range(3)] == [names(3)] * 3


def get_nowhere(ctx, journal, how):
    journal.begin(ctx)
    state = counter(ctx, journal.directory / (str(time.time_ns()) if how == "timed name" else "run"))
    state.sync()
    while state.n < 5:
        advance(ctx, state)
        state.commit()
    if how == "final save":
        state.save("final")
    raise KeyError


@pytest.mark.parametrize("how", ["timed name", "final save"])
def test_commits_that_lead_nowhere_do_not_restart_for_ever(journal, how):
    [outcome] = supervise(get_nowhere, 1, journal, how, max_retries=2)
    assert isinstance(outcome.error, KeyError) and len(journal.read(attempt=...)) == 3
    assert ("choose a name with the time in it once" in str(outcome.error.__cause__)) == (how == "timed name")
    assert all(dp.load_checkpoint(run)["n"] == 5 for run in journal.directory.iterdir() if run.is_dir())


def killed_after_each_trial(ctx, journal):
    journal.begin(ctx)
    for trial in range(4):
        state = counter(ctx, journal.directory / str(trial))
        if state.sync().source == "fresh":
            advance(ctx, state)
            state.commit()
            die()


def test_a_new_trial_at_each_start_is_progress(journal):
    assert supervise(killed_after_each_trial, 1, journal, max_retries=1)[0].error is None


def give_up_and_be_terminated(ctx, journal):
    state = counter(ctx, journal.directory / "run")
    state.commit()
    raise KeyError


def _terminated_while_writing(journal):
    skip_warm_imports()
    write = tensorfile.write
    tensorfile.write = lambda *args: (die(signal.SIGTERM), time.sleep(0.3), write(*args))[-1]
    dp.run_elastic(give_up_and_be_terminated, journal, max_retries=0)


def test_a_supervisor_finishes_its_write_before_it_answers_a_signal(journal):
    assert run_ranks(_terminated_while_writing, 1, journal)[0].exitcode == -signal.SIGTERM
    assert listing(journal.directory / "run") == names(1)


def train(ctx, journal):
    attempt = journal.begin(ctx)
    state = counter(ctx, journal.directory / "run", every=5)
    state.sync()
    while state.n < 10_000:
        advance(ctx, state)
        state.commit()
        journal.write(commits=state.commits, of=attempt)
        if state.n == 13 and not (journal.directory / "full").exists():
            time.sleep(100)


def run_command(journal, mode, prefix=()):
    command = ["-m", "dualplane", "run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command += ["--max-restarts=1", "-m", __name__, mode, journal.directory]
    return Job([*prefix, sys.executable, *command], env={"GLOO_SOCKET_IFNAME": "lo"})


@pytest.mark.netns
def test_a_full_disk_stops_the_job_and_its_commit_waits_for_the_rerun(journal):
    run = journal.directory / "run"
    run.mkdir()
    (journal.directory / "full").touch()
    if subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("needs the right to make namespaces")
    script = f'mount -t tmpfs -o size=12k disk {run}; "$@"; code=$?; cp -r {run} {run}-mended; exit $code'
    with run_command(journal, "elastic", ["unshare", "--mount", "sh", "-c", script, "sh"]) as job:
        code, output = job.wait()
    assert code == 1 and "No space left on device" in output and "still in /dev/shm" in output, output
    assert {entry["of"] for entry in journal.read(commits=...)} == {0}
    with dp.CommContext(device="cpu") as ctx:
        assert counter(ctx, f"{run}-mended").sync().commits >= journal.read(commits=...)[-1]["commits"]
    assert not [launch for launch in lifetime.launches() if launch.is_over()]


@pytest.mark.parametrize(("mode", "number"), [("elastic", signal.SIGTERM), ("plain", signal.SIGKILL)])
def test_a_signal_to_every_process_but_the_agent_leaves_the_last_commit_on_disk(journal, mode, number):
    with run_command(journal, mode) as job:
        job.until(lambda: len(journal.read(commits=13)) == 2)
        job.until(lambda: listing(journal.directory / "run") == names(5, 10))  # They are written in the background.
        os.kill(job.pid, signal.SIGSTOP)
        for pid in set(job.pids()) - {job.pid}:
            os.kill(pid, number)
        os.kill(job.pid, signal.SIGTERM)
        os.kill(job.pid, signal.SIGCONT)
        job.wait()
    assert listing(journal.directory / "run") == names(5, 10, 13)
    assert not [launch for launch in lifetime.launches() if launch.name.startswith(f"{job.pid}-")]


if __name__ == "__main__":
    if sys.argv[1] == "elastic":
        dp.run_elastic(train, Journal(Path(sys.argv[2])), max_retries=1)
    else:
        with dp.CommContext() as context:
            train(context, Journal(Path(sys.argv[2])))
