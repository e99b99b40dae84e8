"""However a job ends, its last commit reaches the disk, or waits in memory for whoever comes next."""

import contextlib
import errno
import os
import shutil
import signal
import threading
import time

import pytest
import torch

import dualplane as dp
from dualplane.context import communicator_of
from dualplane.elastic.commit.saving import rescue
from dualplane.elastic.disk import tensorfile
from tests.elastic.support import (
    advance,
    commit_to,
    count_to,
    counter,
    die,
    listing,
    logged,
    memory_of,
    names,
    refusing,
    run_alone,
    signalled,
)

ENDING = ["SIGHUP", "SIGQUIT", "SIGINT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU", "SIGPWR"]


@pytest.mark.parametrize("name", ENDING)
def test_any_signal_that_ends_the_job_writes_the_last_commit(cluster, tmp_path, name):
    [outcome] = cluster.attempt(signalled, "a", tmp_path, signal.Signals[name])
    assert outcome.exitcode == -signal.Signals[name] or isinstance(outcome.error, KeyboardInterrupt)
    assert listing(tmp_path) == names(50)


def _off_the_main_thread(ctx, path, number, is_idle):
    def train():
        if is_idle:
            _state = commit_to(ctx, path, 50)
            die(number)
            time.sleep(60)
        signalled(ctx, path, number)

    thread = threading.Thread(target=train)
    thread.start()
    thread.join()


@pytest.mark.parametrize(
    ("number", "is_idle"), [(signal.SIGTERM, True), (signal.SIGHUP, False), (signal.SIGRTMIN, True)]
)
def test_so_it_does_for_a_state_on_another_thread(cluster, tmp_path, number, is_idle):
    [outcome] = cluster.attempt(_off_the_main_thread, "a", tmp_path, number, is_idle)
    assert (outcome.exitcode, listing(tmp_path)) == (-number, names(50))


def _keep_own_handlers(ctx, path):
    heard = []
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGUSR1, lambda number, _: heard.append(number))
    _state = commit_to(ctx, path, 2)
    signal.signal(signal.SIGALRM, lambda number, _: heard.append(number))
    assert signal.getsignal(signal.SIGUSR2) == signal.SIG_DFL  # or Lightning would not take it
    os.system("sleep 0.1")  # It ignores SIGINT and SIGQUIT meanwhile.
    for number in (signal.SIGHUP, signal.SIGUSR1, signal.SIGALRM):
        die(number)
    time.sleep(0.1)
    return heard, listing(path)


def test_signals_that_do_not_end_the_job_are_left_alone(cluster, tmp_path):
    assert cluster.run(_keep_own_handlers, "a", tmp_path) == [([signal.SIGUSR1, signal.SIGALRM], [])]


def _set_a_handler_later(ctx, path, is_chained):
    def leave(number, frame):
        if is_chained:
            earlier(number, frame)
        os._exit(7)

    state = commit_to(ctx, path, 1)
    earlier = signal.signal(signal.SIGTERM, leave)
    advance(ctx, state)
    state.commit()
    die(signal.SIGTERM)


@pytest.mark.parametrize("is_chained", [False, True])
def test_the_write_comes_before_a_handler_that_is_set_later(cluster, tmp_path, is_chained):
    [outcome] = cluster.attempt(_set_a_handler_later, "a", tmp_path, is_chained)
    assert (outcome.exitcode, listing(tmp_path)) == (7, names(2))


def _terminated_with_its_loader(ctx, path):
    """The loader's SIGCHLD handler raises while the write is under way."""
    os.setsid()
    _state = commit_to(ctx, path, 3)
    batches = iter(
        torch.utils.data.DataLoader(range(100), num_workers=2, collate_fn=list, multiprocessing_context="fork")
    )
    next(batches)
    write = tensorfile.write
    tensorfile.write = lambda *args: (time.sleep(0.5), write(*args))[1]
    os.system(f"kill -TERM -{os.getpid()}")
    time.sleep(60)


def test_a_loaders_dying_workers_do_not_cut_the_write_short(cluster, tmp_path):
    [outcome] = cluster.attempt(_terminated_with_its_loader, "a", tmp_path)
    assert (outcome.exitcode, listing(tmp_path)) == (-signal.SIGTERM, names(3))


def _slow_write(ctx, path, seconds):
    _state = commit_to(ctx, path, 3)
    write = tensorfile.write
    tensorfile.write = lambda *args: (time.sleep(seconds), write(*args))[1]
    die(signal.SIGTERM)


@pytest.mark.parametrize("seconds", [1, pytest.param(35, marks=pytest.mark.long)])
def test_a_signals_write_outlasts_every_timeout(cluster, tmp_path, seconds):
    [outcome] = cluster.attempt(_slow_write, "a", tmp_path, seconds, timeout=0.3)
    assert (outcome.exitcode, listing(tmp_path)) == (-signal.SIGTERM, names(3))


def _interrupt_the_close(_, path, presses):
    def press():
        for _ in range(presses):
            time.sleep(0.3)
            die(signal.SIGINT)
        if presses == 1:
            threading.Timer(0.3, gate.set).start()

    gate, write = threading.Event(), tensorfile.write
    tensorfile.write = lambda *args: (press(), gate.wait(), write(*args))[-1]
    with pytest.raises(KeyboardInterrupt):
        run_alone(3, path)
    assert (path / names(3)[0] / "manifest.json").exists() == (presses == 1)
    tensorfile.write = write
    gate.set()
    return run_alone(0, path)["commits"]


@pytest.mark.parametrize("presses", [1, 2])
def test_only_a_second_ctrl_c_abandons_the_last_write(cluster, tmp_path, presses):
    assert cluster.run(_interrupt_the_close, "a", tmp_path, presses) == [3]


def _deleted_under_it(ctx, path, more, ending):
    state = commit_to(ctx, path, 3, size=1000)
    ctx.barrier()
    if ctx.rank == 0:
        shutil.rmtree(memory_of(state).folder.parent)
    ctx.barrier()
    advance(ctx, state)
    state.rollback()
    for _ in range(more):
        advance(ctx, state)
        state.commit()
    if ending:
        communicator_of(ctx).closers.clear()
        ctx.barrier()
        die(ending)


@pytest.mark.parametrize(("more", "ending"), [(0, None), (0, signal.SIGHUP), (2, None), (1, signal.SIGKILL)])
def test_deleting_the_jobs_memory_under_it_loses_nothing(cluster, tmp_path, more, ending):
    cluster.attempt(_deleted_under_it, "aa", tmp_path, more, ending)
    if ending != signal.SIGKILL:
        assert dp.load_checkpoint(tmp_path)["a"].eq(3 + more).all()
        cluster.lose()
    assert cluster.run(count_to, "aa", 0, tmp_path, {"size": 1000})[0]["commits"] == 3 + more


def _on_a_full_disk(ctx, path):
    os.fsync = refusing(errno.ENOSPC)
    state = counter(ctx, path, every=2)
    start = state.sync().commits
    with pytest.raises(dp.StateError, match=r"No space left.*still in memory"):
        while True:
            advance(ctx, state)
            state.commit()
    with contextlib.suppress(dp.StateError):
        ctx.close()
    return start, state.commits


def test_a_restart_does_not_train_on_past_a_full_disk(cluster, tmp_path):
    (_, reached), _ = cluster.run(_on_a_full_disk, "aa", tmp_path)
    assert cluster.run(_on_a_full_disk, "aa", tmp_path) == [(reached, reached)] * 2
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", refusing(errno.ENOSPC))
        [failure] = rescue.release(cluster.launch("a"))
        with pytest.raises(dp.StateError, match=r"could not be written.*No space left"):
            run_alone(0, tmp_path)
    assert f"still in {cluster.folder('a')}" in failure
    assert run_alone(0, tmp_path)["commits"] == reached


def _blocked_fsync(ctx, path):
    state = commit_to(ctx, path, 1)
    gate, fsync = threading.Event(), os.fsync
    os.fsync = lambda descriptor: (gate.wait(), fsync(descriptor))
    with logged() as messages, pytest.raises(dp.StateError, match=f"on rank 0: {path}.*has not answered for 1 s"):
        state.save()
    gate.set()
    return messages


def test_a_blocked_write_is_named_and_then_an_error(cluster, tmp_path):
    [warning], other = cluster.run(_blocked_fsync, "aa", tmp_path, timeout=1)
    assert warning.startswith(f"Waiting for {tmp_path}") and not other
    assert dp.load_checkpoint(tmp_path)["n"] == 1


def _killed_before_its_checkpoint(ctx, path, every):
    tensorfile.write = lambda *_: time.sleep(60)
    _state = commit_to(ctx, path, 7, every=every)
    die()


def _one_more_commit(ctx, path, settings):
    state = commit_to(ctx, path, 8, **settings)
    state._runtime.saver._latest.result()
    return listing(path)


def test_a_restart_does_not_cancel_a_checkpoint(cluster, tmp_path):
    cluster.attempt(_killed_before_its_checkpoint, "a", tmp_path, 5)
    assert cluster.run(_one_more_commit, "a", tmp_path, {"every": 5}) == [names(8)]


def _killed_after_ten_minutes(ctx, path):
    state = commit_to(ctx, path, 6)
    now = time.time
    time.time = lambda: now() + 601
    advance(ctx, state)
    state.commit()
    die()


def test_by_default_ten_minutes_bring_a_checkpoint_however_often_the_job_restarts(cluster, tmp_path):
    cluster.attempt(_killed_after_ten_minutes, "a", tmp_path)
    assert listing(tmp_path) == []
    assert cluster.run(_one_more_commit, "a", tmp_path, {}) == [names(8)]
