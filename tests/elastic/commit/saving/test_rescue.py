"""Commits that a dead job has left in memory: who writes them, and where."""

import errno
import os
import shutil
import signal
import threading

import pytest
import torch

import dualplane as dp
from dualplane.context import communicator_of
from dualplane.elastic.commit.memory import segments
from dualplane.elastic.commit.saving import rescue
from dualplane.elastic.disk import lease
from dualplane.system import lifetime
from dualplane.testing._processes import run_ranks
from tests.elastic.support import (
    advance,
    commit_to,
    count_to,
    counter,
    die,
    listing,
    logged,
    names,
    refusing,
    resumed,
    run_alone,
    signalled,
)
from tests.support.failures import until


def _killed_alone(path, last, settings):
    """Each process is its own launch, as under plain python."""
    del os.environ["DUALPLANE_LAUNCH"]
    with dp.CommContext(device="cpu") as ctx:
        _state = commit_to(ctx, path, last, **settings)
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


@pytest.mark.parametrize(("place", "sweeps"), [("new", False), ("new", True), ("far/away", False)])
def test_the_commit_follows_its_directory_to_another_path(tmp_path, swept, place, sweeps):
    kill_at(7, tmp_path / "old")
    os.renames(tmp_path / "old", tmp_path / place)
    if sweeps:
        assert run_alone(1, tmp_path / "old")["source"] == "fresh"
    assert run_alone(0, tmp_path / place)["commits"] == 7
    assert not dead_launches()


def test_copies_of_a_directory_keep_their_own_commits(tmp_path, swept):
    run_alone(3, tmp_path / "base")
    for copy in ("killed", "deleted", "idle"):
        shutil.copytree(tmp_path / "base", tmp_path / copy)
    kill_at(5, tmp_path / "base")
    assert run_alone(0, tmp_path / "idle")["commits"] == 3
    kill_at(7, tmp_path / "killed")
    kill_at(9, tmp_path / "deleted")
    shutil.rmtree(tmp_path / "deleted")
    assert [run_alone(0, tmp_path / name)["commits"] for name in ("base", "killed")] == [5, 7]


def test_deleting_a_checkpoint_goes_back_though_its_commit_is_in_memory(cluster, tmp_path):
    run_alone(3, tmp_path)
    cluster.attempt(signalled, "a", tmp_path, signal.SIGTERM)
    shutil.rmtree(tmp_path / names(50)[0])
    assert run_alone(0, tmp_path)["commits"] == 3


def test_a_reader_is_told_of_a_newer_commit_in_memory(tmp_path, swept):
    run_alone(3, tmp_path)
    kill_at(7, tmp_path)
    with logged() as messages:
        assert dp.load_checkpoint(tmp_path)["n"] == 3
    assert messages[0].startswith(f"Commit 7 of {tmp_path} is only in memory")


def test_a_commit_that_the_run_has_gone_on_without_is_not_written(cluster, tmp_path):
    cluster.attempt(signalled, "a", tmp_path, signal.SIGKILL)
    away = cluster.folder("a").rename(cluster.folder("a").with_name(f"away-{os.getpid()}"))
    try:
        assert resumed(cluster.run(count_to, "b", 3, tmp_path)) == [("fresh", 0)]
    finally:
        away.rename(cluster.folder("a"))
    assert rescue.release(cluster.launch("a")) == []
    assert listing(tmp_path) == names(3) and not cluster.folder("a").exists()


def _lose_the_first_host(ctx, path):
    lease.EXPIRY_SECONDS = 0.5
    _state = commit_to(ctx, path, 4)
    ctx.barrier()
    if ctx.rank == 0:
        lifetime.machine = lambda: "elsewhere"
        _state._runtime.saver.ownership._lease.put()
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
    state = dp.State(ctx, {"weight": weight}, checkpoints=dp.Checkpoints(path), replicate_shards=False)
    if state.sync().source != "fresh":
        return state.commits, rows.tolist()
    for _ in range(last):
        rows += 10
        state.commit()
    communicator_of(ctx).closers.clear()  # So that no rank outlives another for long enough to write.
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
    """Each rank has its own /dev/shm, and a buffer that differs."""
    lifetime.ROOT = lifetime.SHM = path / f"host-{os.environ['RANK']}"
    lifetime.ROOT.mkdir(exist_ok=True)
    lifetime.current_launch = lambda: f"1-{generation}"
    del os.environ["DUALPLANE_LAUNCH"]
    with dp.CommContext(device="cpu") as ctx:
        module = torch.nn.Module()
        module.register_buffer("x", torch.zeros(1 << 21))
        state = dp.State(ctx, {"module": module}, checkpoints=dp.Checkpoints(path / "run", keep=1))
        if state.sync().source != "fresh":
            return state.commits, module.x.unique().tolist()
        module.x += 1 + ctx.rank
        state.commit()
        if ending == "kill":
            communicator_of(ctx).closers.clear()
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
    _state = commit_to(ctx, path / "run", 7)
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
    cluster.attempt(signalled, "a", tmp_path / "run", signal.SIGKILL)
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
        patch.setattr(segments, "attach", refusing(errno.ENOMEM))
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
