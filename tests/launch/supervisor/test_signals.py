"""Signals pass through a supervisor, and nothing outlives it."""

import os
import signal
import subprocess
import time

import pytest

import dualplane as dp
from tests.launch.support import supervise

pytestmark = pytest.mark.long


def signal_supervisor(number):
    os.kill(int(os.environ["SUPERVISOR"]), number)


def commit_until_terminated(ctx, journal):
    journal.begin(ctx)
    state = dp.State(ctx, {"step": 0}, checkpoints=dp.Checkpoints(journal.directory / "checkpoints", every=1000))
    state.sync()
    for state.step in range(1, 4):
        state.commit()
    ctx.barrier()
    if ctx.rank == 1:
        signal_supervisor(signal.SIGTERM)
    time.sleep(100)


def test_sigterm_to_one_rank_flushes_the_last_commit_and_ends_the_job(journal):
    bystander, terminated = supervise(commit_until_terminated, 2, journal)
    assert terminated.exitcode == -signal.SIGTERM
    assert isinstance(bystander.error, dp.PeerLostError) and "rank 1 was told to end by SIGTERM" in str(bystander.error)
    assert dp.load_checkpoint(journal.directory / "checkpoints")["step"] == 3
    assert journal.read(attempt=1) == []
    assert journal.survivors() == []


def handle_signals(ctx):
    both_stopped = "[ $(cat /proc/$PPID/stat /proc/$SUPERVISOR/stat | grep -c ') T ') = 2 ]"
    shell = f"kill -TSTP $SUPERVISOR; until {both_stopped}; do sleep 0.02; done; kill -CONT $SUPERVISOR"
    subprocess.run(["sh", "-c", shell], start_new_session=True, check=True)
    heard = []
    for number in (signal.SIGUSR1, signal.SIGTERM):
        signal.signal(number, lambda number, _: heard.append(number))
        signal_supervisor(number)
        while number not in heard:
            time.sleep(0.01)
    time.sleep(0.2)
    return heard


def test_a_function_that_is_suspended_and_handles_signals_still_returns():
    [outcome] = supervise(handle_signals, 1)
    assert outcome.result == [signal.SIGUSR1, signal.SIGTERM]


def handle_a_limit(ctx):
    heard = []
    signal.signal(signal.SIGXCPU, lambda number, _: heard.append(number))
    os.kill(os.getppid(), signal.SIGXCPU)
    signal_supervisor(signal.SIGXCPU)
    while not heard:
        time.sleep(0.01)
    return heard


def test_a_limit_signal_to_the_subreaper_and_the_supervisor_lets_the_worker_finish():
    [outcome] = supervise(handle_a_limit, 1)
    assert outcome.result == [signal.SIGXCPU]


def ignore_interrupts(ctx, journal):
    journal.begin(ctx)
    signal.signal(signal.SIGINT, lambda *_: signal_supervisor(signal.SIGINT))
    signal_supervisor(signal.SIGINT)
    time.sleep(100)


def test_a_second_ctrl_c_ends_a_worker_that_ignores_the_first(journal):
    [outcome] = supervise(ignore_interrupts, 1, journal)
    assert isinstance(outcome.error, KeyboardInterrupt)
    assert journal.read(attempt=1) == []
    assert journal.survivors() == []


def kill_supervisor(ctx, journal):
    journal.begin(ctx)
    journal.write(pid=os.getppid())
    journal.write(pid=subprocess.Popen(["sleep", "100"], start_new_session=True).pid)
    ctx.barrier()
    if ctx.rank == 0:
        signal_supervisor(signal.SIGKILL)
    time.sleep(100)


def test_a_killed_supervisor_takes_its_processes_along_and_the_others_hear_of_it(journal):
    killed, bystander = supervise(kill_supervisor, 2, journal)
    assert killed.exitcode == -signal.SIGKILL
    assert isinstance(bystander.error, dp.PeerLostError) and bystander.error.ranks == (0,)
    assert journal.survivors(patience=5) == []
