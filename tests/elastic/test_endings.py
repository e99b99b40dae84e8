"""However a job ends, its last commit reaches the disk, or waits in memory for whoever comes next."""

import contextlib
import errno
import os
import resource
import shutil
import signal
import threading
import time

import pytest
import torch

import dualplane as dp
from dualplane.elastic import lifetime
from dualplane.elastic.commit import rescue, segments
from dualplane.elastic.disk import lease, tensorfile
from dualplane.testing._processes import run_ranks
from tests.elastic.support import advance, count_to, counter, die, listing, logged, memory_of, names, resumed, run_alone
from tests.world.support import until

ENDING = ["SIGHUP", "SIGQUIT", "SIGINT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU", "SIGPWR"]


def _commit(ctx, path, last, **settings):
    state = counter(ctx, path, **settings)
    state.sync()
    while state.n < last:
        advance(ctx, state)
        state.commit()
    return state


def _signalled(ctx, path, number):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    state = _commit(ctx, path, 50)
    die(number)
    advance(ctx, state)
    state.commit()


@pytest.mark.parametrize("name", ENDING)
def test_any_signal_that_ends_the_job_writes_the_last_commit(cluster, tmp_path, name):
    [outcome] = cluster.attempt(_signalled, "a", tmp_path, signal.Signals[name])
    assert outcome.exitcode == -signal.Signals[name] or isinstance(outcome.error, KeyboardInterrupt)
    assert listing(tmp_path) == names(50)


def _off_the_main_thread(ctx, path, number, is_idle):
    def train():
        if is_idle:
            _state = _commit(ctx, path, 50)
            die(number)
            time.sleep(60)
        _signalled(ctx, path, number)

    thread = threading.Thread(target=train)
    thread.start()
    thread.join()


@pytest.mark.parametrize(("number", "is_idle"), [(signal.SIGTERM, True), (signal.SIGHUP, False)])
def test_so_it_does_for_a_state_on_another_thread(cluster, tmp_path, number, is_idle):
    [outcome] = cluster.attempt(_off_the_main_thread, "a", tmp_path, number, is_idle)
    assert (outcome.exitcode, listing(tmp_path)) == (-number, names(50))


def _keep_own_handlers(ctx, path):
    heard = []
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGUSR1, lambda number, _: heard.append(number))
    _state = _commit(ctx, path, 2)
    signal.signal(signal.SIGALRM, lambda number, _: heard.append(number))
    assert signal.getsignal(signal.SIGUSR2) == signal.SIG_DFL  # or Lightning would not take it
    os.system("sleep 0.1")  # It ignores SIGINT and SIGQUIT meanwhile.
    for number in (signal.SIGHUP, signal.SIGUSR1, signal.SIGALRM):
        die(number)
    time.sleep(0.1)
    return heard, listing(path)


def test_signals_that_do_not_end_the_job_are_left_alone(cluster, tmp_path):
    assert cluster.run(_keep_own_handlers, "a", tmp_path) == [([signal.SIGUSR1, signal.SIGALRM], [])]


def _terminated_with_its_loader(ctx, path):
    """The loader's SIGCHLD handler raises while the write is under way."""
    os.setsid()
    _state = _commit(ctx, path, 3)
    batches = iter(torch.utils.data.DataLoader(range(100), num_workers=2, multiprocessing_context="fork"))
    next(batches)
    write = tensorfile.write
    tensorfile.write = lambda *args: (time.sleep(0.5), write(*args))[1]
    os.system(f"kill -TERM -{os.getpid()}")
    time.sleep(60)


def test_a_loaders_dying_workers_do_not_cut_the_write_short(cluster, tmp_path):
    [outcome] = cluster.attempt(_terminated_with_its_loader, "a", tmp_path)
    assert (outcome.exitcode, listing(tmp_path)) == (-signal.SIGTERM, names(3))


def _slow_write(ctx, path, seconds):
    _state = _commit(ctx, path, 3)
    write = tensorfile.write
    tensorfile.write = lambda *args: (time.sleep(seconds), write(*args))[1]
    die(signal.SIGTERM)


@pytest.mark.parametrize("seconds", [1, pytest.param(35, marks=pytest.mark.long)])
def test_a_signals_write_outlasts_every_timeout(cluster, tmp_path, seconds):
    [outcome] = cluster.attempt(_slow_write, "a", tmp_path, seconds, timeout=0.3)
    assert (outcome.exitcode, listing(tmp_path)) == (-signal.SIGTERM, names(3))


def _killed_alone(path, last, settings):
    """Each process is its own launch, as under plain python."""
    del os.environ["DUALPLANE_LAUNCH"]
    with dp.CommContext(device="cpu") as ctx:
        _state = _commit(ctx, path, last, **settings)
        ctx.barrier()
        die()


def kill_at(last, path, ranks=1, **settings):
    outcomes = run_ranks(_killed_alone, ranks, path, last, settings)
    assert -signal.SIGKILL in [outcome.exitcode for outcome in outcomes]


def dead_launches():
    return [launch.name for launch in lifetime.launches() if launch.is_over()]


@pytest.fixture
def swept():
    rescue.sweep()
    yield
    rescue.sweep()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_rerun_adopts_the_commit_of_a_killed_launch(tmp_path, swept, ranks):
    kill_at(95, tmp_path, ranks, every=50)
    assert run_alone(0, tmp_path)["commits"] == 95
    assert not dead_launches()


def test_another_jobs_sweep_writes_it_first(tmp_path, swept):
    kill_at(7, tmp_path)
    assert listing(tmp_path) == [] and dead_launches()
    run_alone(1, None)
    assert dp.load_checkpoint(tmp_path)["n"] == 7 and not dead_launches()


@pytest.mark.parametrize("how", ["deleted", "emptied"])
def test_a_deleted_or_emptied_directory_is_a_new_run(tmp_path, swept, how):
    kill_at(7, tmp_path / "run")
    assert os.system(f"rm -r {tmp_path}/run" + "/*" * (how == "emptied")) == 0
    assert run_alone(0, tmp_path / "run")["source"] == "fresh"
    assert not dead_launches()


@pytest.mark.parametrize("carry", [shutil.move, shutil.copytree])
def test_the_commit_follows_its_run_to_another_path(tmp_path, swept, carry):
    kill_at(7, tmp_path / "old")
    carry(tmp_path / "old", tmp_path / "new")
    assert run_alone(0, tmp_path / "new")["commits"] == 7
    assert dp.load_checkpoint(tmp_path / "old")["n"] == 7 if carry is shutil.copytree else listing(tmp_path) == ["new"]
    assert not dead_launches()


def test_a_commit_that_the_run_has_gone_on_without_is_not_written(cluster, tmp_path):
    cluster.attempt(_signalled, "a", tmp_path, signal.SIGKILL)
    away = cluster.folder("a").rename(cluster.folder("a").with_name(f"away-{os.getpid()}"))
    try:
        assert resumed(cluster.run(count_to, "b", 3, tmp_path)) == [("fresh", 0)]
    finally:
        away.rename(cluster.folder("a"))
    assert rescue.release(cluster.launch("a")) == []
    assert listing(tmp_path) == names(3) and not cluster.folder("a").exists()


def _lose_the_first_host(ctx, path):
    lease.EXPIRY_SECONDS = 0.5
    _state = _commit(ctx, path, 4)
    ctx.barrier()
    if ctx.rank == 0:
        lifetime.machine = lambda: "elsewhere"
        _state._runtime._parts.saver._ownership._lease.put()
        die()
    ctx.barrier()


def test_another_host_writes_for_one_that_is_lost(cluster, tmp_path):
    cluster.attempt(_lose_the_first_host, "abc", tmp_path)
    assert dp.load_checkpoint(tmp_path)["own"] == [(rank, 4) for rank in range(3)]


def _sharded(ctx, path, last):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    rows = torch.arange(6.0).chunk(ctx.world_size)[ctx.rank].clone()
    weight = DTensor.from_local(rows, init_device_mesh("cpu", (ctx.world_size,)), [Shard(0)])
    state = dp.State(ctx, {"weight": weight}, checkpoints=dp.Checkpoints(path))
    if state.sync().source != "fresh":
        return state.commits, rows.tolist()
    for _ in range(last):
        rows += 10
        state.commit()
    ctx._closers.clear()  # So that no rank outlives another for long enough to write.
    ctx.barrier()
    die()


@pytest.mark.parametrize("by", ["supervisors", "rerun"])
def test_shards_that_killed_hosts_have_left_are_put_together(cluster, tmp_path, by):
    cluster.attempt(_sharded, "aab", tmp_path, 2, device="cpu")
    assert listing(tmp_path) == []
    if by == "supervisors":
        assert [rescue.release(cluster.launch(host)) for host in "ba"] == [[], []]
    assert cluster.run(_sharded, "cc", tmp_path, 2, device="cpu") == [(2, [20, 21, 22]), (2, [23, 24, 25])]


def test_shards_that_are_lost_with_a_host_are_no_fresh_start(cluster, tmp_path):
    cluster.attempt(_sharded, "ab", tmp_path, 2, device="cpu")
    cluster.lose("b")
    with pytest.raises(dp.StateError, match="shards of commit 2 were lost"):
        cluster.run(_sharded, "cc", tmp_path, 2, device="cpu")


def _on_own_host(path, generation, ending):
    """Each rank has its own /dev/shm, and replicas that differ."""
    lifetime.ROOT = lifetime.SHM = path / f"host-{os.environ['RANK']}"
    lifetime.ROOT.mkdir(exist_ok=True)
    lifetime.current_launch = lambda: f"1-{generation}"
    del os.environ["DUALPLANE_LAUNCH"]
    with dp.CommContext(device="cpu") as ctx:
        state = dp.State(ctx, {"x": torch.zeros(1 << 21)}, checkpoints=dp.Checkpoints(path / "run", keep=1))
        if state.sync().source != "fresh":
            return state.commits, state.x.unique().tolist()
        state.x += 1 + ctx.rank
        state.commit()
        if ending == "kill":
            ctx._closers.clear()
            ctx.barrier()
            die()
        if ctx.rank == 0:
            until((path / "closed").exists, 20)
            shutil.rmtree(lifetime.ROOT)
            die()
    (path / "closed").touch()


@pytest.mark.parametrize(("ending", "winner"), [("kill", 1), ("the others close, and then the first host is lost", 2)])
def test_hosts_adopt_one_whole_copy(tmp_path, ending, winner):
    run_ranks(_on_own_host, 3, tmp_path, 1, ending)
    assert [one.result for one in run_ranks(_on_own_host, 3, tmp_path, 2, None)] == [(1, [winner])] * 3


def _linger(ctx, path):
    _state = _commit(ctx, path / "run", 7)
    ctx.barrier()
    if ctx.rank == 0:
        (path / "dying").touch()
        die()
    until((path / "resumed").exists, 20)


def test_a_successor_adopts_while_a_rank_of_the_dead_job_lingers(cluster, tmp_path):
    job = threading.Thread(target=cluster.attempt, args=(_linger, "aa", tmp_path))
    job.start()
    try:
        until((tmp_path / "dying").exists, 30)
        assert run_alone(8, tmp_path / "run")["commits"] == 7
    finally:
        (tmp_path / "resumed").touch()
        job.join()
    assert listing(tmp_path / "run") == names(7, 8)


@pytest.mark.parametrize("successor", [0, 4])
def test_a_shells_next_command_does_not_resume_a_deleted_run(cluster, tmp_path, successor):
    """Under `srun --pty bash` a launch outlives its jobs."""
    cluster.attempt(_signalled, "a", tmp_path / "run", signal.SIGKILL)
    shutil.rmtree(tmp_path / "run")
    run_alone(successor, tmp_path / "run")
    assert cluster.run(count_to, "a", 0, tmp_path / "run")[0]["commits"] == successor


def test_a_commit_goes_where_its_directorys_link_pointed(tmp_path, swept):
    for run in ("first", "second"):
        (tmp_path / run).mkdir()
        (tmp_path / "latest").unlink(missing_ok=True)
        (tmp_path / "latest").symlink_to(run)
        kill_at(3, tmp_path / "latest")
    assert listing(tmp_path / "first") == names(3)


def test_a_commit_that_cannot_be_mapped_is_not_taken_for_absent(tmp_path, swept):
    kill_at(3, tmp_path)
    with pytest.MonkeyPatch.context() as patch, logged() as messages:
        patch.setattr(segments, "attach", _refuse(errno.ENOMEM))
        rescue.sweep()
    assert "Cannot allocate memory" in messages[0]
    assert run_alone(0, tmp_path)["commits"] == 3


def _save_over_a_file(ctx, path):
    state = counter(ctx, path)
    (path / "best").touch()
    advance(ctx, state)
    with pytest.raises(dp.StateError, match="Not a directory"):
        state.save("best")
    die()


def test_a_name_that_cannot_be_written_does_not_hold_the_commit_back(cluster, tmp_path):
    assert cluster.attempt(_save_over_a_file, "a", tmp_path)[0].exitcode == -signal.SIGKILL
    assert run_alone(0, tmp_path)["commits"] == 1


def _interrupt_the_close(_, path):
    gate, write = threading.Event(), tensorfile.write
    tensorfile.write = lambda *args: (die(signal.SIGINT), gate.wait(), write(*args))[-1]
    with pytest.raises(KeyboardInterrupt):
        run_alone(3, path)
    tensorfile.write = write
    gate.set()
    return run_alone(0, path)["commits"]


def test_ctrl_c_during_the_last_write_does_not_keep_the_directory(cluster, tmp_path):
    assert cluster.run(_interrupt_the_close, "a", tmp_path) == [3]


def _deleted_under_it(ctx, path, more, ending):
    state = _commit(ctx, path, 3, size=1000)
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
        ctx._closers.clear()
        ctx.barrier()
        die(ending)


@pytest.mark.parametrize(("more", "ending"), [(0, None), (0, signal.SIGHUP), (2, None), (1, signal.SIGKILL)])
def test_deleting_the_jobs_memory_under_it_loses_nothing(cluster, tmp_path, more, ending):
    cluster.attempt(_deleted_under_it, "aa", tmp_path, more, ending)
    if ending != signal.SIGKILL:
        assert dp.load_checkpoint(tmp_path)["a"].eq(3 + more).all()
        cluster.lose()
    assert cluster.run(count_to, "aa", 0, tmp_path, {"size": 1000})[0]["commits"] == 3 + more


def _refuse(number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    return refuse


def _on_a_full_disk(ctx, path):
    os.fsync = _refuse(errno.ENOSPC)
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
        patch.setattr(os, "fsync", _refuse(errno.ENOSPC))
        [failure] = rescue.release(cluster.launch("a"))
        with pytest.raises(dp.StateError, match=r"could not be written.*No space left"):
            run_alone(0, tmp_path)
    assert f"still in {cluster.folder('a')}" in failure
    assert run_alone(0, tmp_path)["commits"] == reached


def _blocked_fsync(ctx, path):
    state = _commit(ctx, path, 1)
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
    _state = _commit(ctx, path, 7, every=every)
    die()


def _one_more_commit(ctx, path, settings):
    state = _commit(ctx, path, 8, **settings)
    state._runtime._parts.saver._latest.result()
    return listing(path)


def test_a_restart_does_not_cancel_a_checkpoint(cluster, tmp_path):
    cluster.attempt(_killed_before_its_checkpoint, "a", tmp_path, 5)
    assert cluster.run(_one_more_commit, "a", tmp_path, {"every": 5}) == [names(8)]


def _killed_after_ten_minutes(ctx, path):
    state = _commit(ctx, path, 6)
    now = time.time
    time.time = lambda: now() + 601
    advance(ctx, state)
    state.commit()
    die()


def test_by_default_ten_minutes_bring_a_checkpoint_however_often_the_job_restarts(cluster, tmp_path):
    cluster.attempt(_killed_after_ten_minutes, "a", tmp_path)
    assert listing(tmp_path) == []
    assert cluster.run(_one_more_commit, "a", tmp_path, {}) == [names(8)]
