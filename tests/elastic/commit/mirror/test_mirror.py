"""Shards that outlive their host. The hosts are launch names, and a slow link is one that is held up in mid-copy."""

import contextlib
import gc
import io
import json
import os
import random
import threading
import time

import pytest
import torch

import dualplane as dp
from dualplane.cli import status
from dualplane.context import communicator_of
from dualplane.elastic.commit.memory import segments
from dualplane.elastic.commit.mirror import link, mirror
from dualplane.elastic.commit.saving import rescue
from dualplane.system import free_memory
from tests.elastic.support import die, listing, logged, memory_of

ROWS = 12
WIDTH = 1 << 14


class _Job:
    """A sharded tensor and a per-rank value, whose contents say which commit they belong to."""

    def __init__(self, ctx, directory=None, shape=None, **options):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import DTensor, Replicate, Shard

        link.CHUNK_BYTES = 1 << 15
        self.ctx = ctx
        mesh = init_device_mesh(ctx.device.type, shape or (ctx.world_size,))
        whole = torch.arange(ROWS * WIDTH, dtype=torch.float32, device=ctx.device).view(ROWS, WIDTH)
        self._first = whole.chunk(mesh.shape[-1])[mesh.get_coordinate()[-1]]
        self.rows = self._first.clone()
        weight = DTensor.from_local(self.rows, mesh, [Replicate(), Shard(0)][-mesh.ndim :])
        items = {"weight": weight, "n": 0, "own": dp.PerRank([(ctx.rank, 0)], on_resize=_gather_own)}
        self.state = dp.State(ctx, items, checkpoints=directory and dp.Checkpoints(directory), **options)
        with logged() as self.log:
            self.report = self.state.sync()
        self.resumed_own = list(self.state.own)
        self.committer = self.state._runtime._committer
        self.check()

    def check(self):
        assert self.state.n == self.state.commits
        assert torch.equal(self.rows, self._first + self.state.n)

    def commit_to(self, last):
        while self.state.n < last:
            self.state.n += 1
            self.rows += 1
            self.state.own = [(self.ctx.rank, self.state.n)]
            self.state.commit()

    def await_copy(self):
        while self.committer.mirror.lag():
            time.sleep(0.005)
        self.ctx.barrier()

    def sizes(self):
        self.ctx.barrier()
        sizes = {path.name: segments.find(path).nbytes for path in memory_of(self.state).folder.glob("*.data")}
        self.ctx.barrier()
        return sizes


def _gather_own(old, *_):
    return [pair for own in old for pair in own]


def _hold_links():
    """Copies stop halfway until the event is set."""
    gate = threading.Event()
    move = link.MirrorLink._move

    def held(self, operation, *chunks):
        half = len(chunks) // 2
        move(self, operation, *chunks[:half])
        if half and self._rank == link._SENDER:
            gate.wait(60)
        move(self, operation, *chunks[half:])

    link.MirrorLink._move = held
    mirror.WAIT_SECONDS = 0.02
    return gate


def _resume(ctx, last=0, directory=None, options=None):
    job = _Job(ctx, directory, **(options or {}))
    job.rows.zero_()
    job.state.rollback()
    job.check()
    job.commit_to(last)
    job.await_copy()
    return {"commits": job.report.commits, "own": job.resumed_own, "log": job.log, "sizes": job.sizes()}


def _keep_pace(ctx):
    mirror.WAIT_SECONDS = 10  # However busy the machine is, this link is not too slow.
    job = _Job(ctx)
    for last in range(1, 6):
        job.commit_to(last)
        assert job.committer.mirror.lag() <= 1
    job.await_copy()
    with pytest.raises(ValueError, match="replicate_shards must be True or False, not 'no'"):
        dp.State(ctx, {}, replicate_shards="no")
    with pytest.raises(dp.MismatchError, match="replicate_shards=False"):
        dp.State(ctx, {"m": 0}, replicate_shards=ctx.rank == 0).sync()
    return job.sizes()


def test_a_job_goes_on_without_a_lost_host_and_at_most_doubles_its_memory(cluster):
    for sizes in cluster.run(_keep_pace, "ab"):
        own = [size for name, size in sizes.items() if not name.startswith("mirror")]
        assert len(own) == 4 and sum(own) < sum(sizes.values()) <= 2 * sum(own)
    cluster.lose("a")
    [result] = cluster.run(_resume, "b", 6)
    assert (result["commits"], result["own"]) == (5, [(0, 5), (1, 5)])
    assert not any(name.startswith("mirror") for name in result["sizes"])


@pytest.mark.long
def test_hosts_of_unequal_sizes_are_lost_one_right_after_another(cluster):
    cluster.run(_resume, "abacad", 3)
    for lost, hosts in (("a", "bcd"), ("c", "bdde"), ("d", "be"), ("b", "e")):
        cluster.lose(lost)
        for result in cluster.run(_resume, hosts):  # It makes no commit.
            assert (result["commits"], result["own"]) == (3, [(rank, 3) for rank in range(6)])


def _status(*words):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status.main(words)
    return printed.getvalue()


def _lag(ctx):
    mirror.WAIT_SECONDS = 0.02
    job = _Job(ctx)
    gate = _hold_links()
    job.commit_to(6)
    job.rows.zero_()
    job.state.rollback()
    job.check()
    if ctx.rank == 0:
        jobs = json.loads(_status("--json"))["jobs"]
        [rows] = [one["ranks"] for one in jobs if one["ranks"][0]["pid"] == os.getpid()]
        assert [row["shard_lag"] for row in rows] == [6] * ctx.world_size
        [table] = [one.splitlines() for one in _status().split("\n\n") if f" {os.getpid()} " in one]
        assert table[0].endswith("shard lag") and table[1].endswith(" 6")
    assert sum(name.startswith("shards") for name in job.sizes()) == 4

    gate.set()  # The link recovers, and the extra slots are freed.
    for last in range(7, 14):
        while job.committer.mirror.report() is not True:
            time.sleep(0.005)
        job.commit_to(last)
    job.await_copy()
    assert sum(name.startswith("shards") for name in job.sizes()) == 2

    gate.clear()
    job.commit_to(20)
    ctx.barrier()
    if ctx.rank == 1:
        die()
    ctx.barrier()


def _resume_behind(ctx):
    """The last commit has no copy yet, and sync() does not wait for one, since an earlier one has."""
    mirror.WAIT_SECONDS = 0.02
    _hold_links()
    job = _Job(ctx)
    assert job.committer.mirror.lag() == 7
    job.commit_to(23)
    return job.report.commits


@pytest.mark.long
def test_a_slow_link_holds_nothing_up_and_its_torn_copy_is_passed_over(cluster):
    start = time.monotonic()
    outcomes = cluster.attempt(_lag, "abc")
    assert [type(one.error) for one in outcomes] == [dp.PeerLostError, type(None), dp.PeerLostError], outcomes
    assert cluster.run(_resume_behind, "abc") == [20] * 3
    assert time.monotonic() - start < 50  # The links are held for 60 s.
    cluster.lose("b")
    results = cluster.run(_resume, "ac", 15)
    assert [(one["commits"], one["own"]) for one in results] == [(13, [(0, 13), (1, 13), (2, 13)])] * 2
    assert "Going back to commit 13: shards of commit 23 were lost with a host" in results[0]["log"][0]
    assert cluster.run(_resume, "ac")[0]["commits"] == 15


def _leave(ctx, leaving, options, is_slow=False):
    mirror.WAIT_SECONDS = 0.02
    job = _Job(ctx, **options)
    move = link.MirrorLink._move
    if is_slow:
        _hold_links()
    job.commit_to(job.report.commits + 3)
    link.MirrorLink._move = move
    job.committer.hand_over([])
    job.committer.hand_over(leaving)
    return job.report.commits


@pytest.mark.long
def test_leaving_hosts_hand_their_shards_over(cluster):
    cluster.run(_leave, "abbc", [0, 1, 2], {"replicate_shards": False})
    cluster.lose("ab")
    assert cluster.run(_leave, "cde", [0, 1], {}, True) == [3] * 3
    cluster.lose("cd")
    assert cluster.run(_leave, "ef", [0], {}) == [6] * 2
    cluster.lose("e")
    assert cluster.run(_resume, "f")[0]["commits"] == 9


def _limit_memory(slots):
    """The host has room for so many segments."""
    create = segments.create

    def limited(path, nbytes):
        if len(list(path.parent.glob("*.data"))) >= slots:
            raise dp.StateError("there is no room")
        create(path, nbytes)

    segments.create = limited


def _short_of_memory(ctx, directory):
    mirror.WAIT_SECONDS = 10
    if ctx.rank == 0:
        _limit_memory(4)  # Its own two double buffers.
    job = _Job(ctx, directory)
    with logged() as messages:
        job.commit_to(8)
    assert ctx.rank or ("no memory for both the commits and their copies" in messages[0] and len(messages) == 1)
    assert job.committer.mirror.lag() == 8
    if directory is None:
        with pytest.raises(dp.StateError, match=r"rank 1 cannot hand the shards of commit 8 over.*no room.*Free mem"):
            job.committer.hand_over([1])
        job.commit_to(9)
    else:
        job.committer.hand_over([1])
        assert dp.load_checkpoint(directory)["n"] == 8


def _lag_in_a_full_container(ctx):
    """The kernel would grant the fourth slot that a slow link takes, and then kill a process."""
    job = _Job(ctx)
    _hold_links()
    job.commit_to(2)
    free_memory.available_bytes = lambda: job.rows.nbytes
    with logged() as messages:
        job.commit_to(3)
    assert ctx.rank or "no memory for both the commits and their copies" in messages[0]
    assert sorted(name.partition("-")[0] for name in job.sizes() if "-" in name) == ["shards"] * 2


@pytest.mark.long
def test_commits_come_before_copies_where_memory_is_short(cluster, tmp_path):
    cluster.run(_short_of_memory, "ab", None)
    cluster.run(_short_of_memory, "cd", tmp_path)
    cluster.run(_lag_in_a_full_container, "ef")


def _finish_stages(ctx):
    """A dropped State whose copy lags, and then one that gets its first shards behind a slow link."""
    from torch.distributed.tensor import Shard, init_device_mesh, ones

    job = _Job(ctx)
    move = link.MirrorLink._move
    _hold_links()
    job.commit_to(4)
    link.MirrorLink._move = move
    folder = memory_of(job.state).folder
    resumed = job.report.commits
    del job
    gc.collect()
    late = dp.State(ctx, {"average": None})
    report = late.sync()
    if not resumed:
        assert sorted(path.name[:5] for path in folder.glob("*.data")) == ["mirro", "shard", "whole"]
        late.commit()
        _hold_links()
        late.average = ones(ROWS * WIDTH, device_mesh=init_device_mesh("cpu", (ctx.world_size,)), placements=[Shard(0)])
        for _ in range(3):
            late.commit()
    return resumed, report.commits


@pytest.mark.long
def test_a_finished_state_and_one_with_new_shards_outlive_a_host(cluster):
    cluster.run(_finish_stages, "ab")
    cluster.lose("b")
    assert cluster.run(_finish_stages, "a") == [(4, 1)]


def _small_shm(ctx):
    segments.shutil.disk_usage = lambda _: segments.shutil._ntuple_diskusage(1 << 20, 1 << 20, 0)
    return _resume(ctx, 2)


def _replicated(ctx):
    plain = dp.State(ctx, {"t": torch.ones(4)})
    plain.sync()
    job = _Job(ctx, shape=(2, 2))
    job.commit_to(3)
    plain.commit()
    assert plain._runtime._committer.mirror.lag() is None
    assert not any(name.startswith("mirror") for name in job.sizes())
    assert "dualplane-mirror" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.long
def test_a_small_shm_is_no_obstacle_and_what_two_hosts_have_is_not_copied(cluster):
    cluster.run(_small_shm, "ab")
    assert [path.is_symlink() for path in cluster.folder("a").glob("*/mirror-*.data")] == [True, True]
    cluster.lose("b")
    assert cluster.run(_resume, "a")[0]["commits"] == 2
    cluster.run(_replicated, "ccdd")


def _killed(ctx, directory):
    job = _Job(ctx, directory)
    job.commit_to(4)
    job.await_copy()
    communicator_of(ctx).closers.clear()  # So that no rank outlives another for long enough to write.
    ctx.barrier()
    die()


@pytest.mark.long
@pytest.mark.parametrize("starts", [["ab"], ["cb", "ca"]], ids=["a survivor", "a newcomer"])
def test_a_rescue_writes_a_lost_hosts_shards_from_their_copies(cluster, tmp_path, starts):
    for hosts in starts:
        cluster.attempt(_killed, hosts, tmp_path)
        cluster.lose("b")
    cluster.lose("c")
    assert listing(tmp_path) == []
    assert rescue.release(cluster.launch("a")) == []
    assert not cluster.folder("a").exists()
    assert torch.equal(dp.load_checkpoint(tmp_path)["weight"].flatten(), torch.arange(ROWS * WIDTH) + 4.0)


@pytest.mark.gpu
@pytest.mark.long
def test_shards_on_gpus_are_copied_once_they_are_sealed(cluster):
    cluster.run(_resume, "ab", 4)
    cluster.lose("a")
    assert cluster.run(_resume, "b")[0]["commits"] == 4


def _until_killed(ctx, victims, seconds):
    """Returns where it resumed, and the newest commit that it knows to have been copied."""
    job = _Job(ctx)
    ctx.barrier()
    if ctx.rank in victims:
        threading.Timer(seconds, die).start()
    with contextlib.suppress(dp.PeerLostError):
        job.commit_to(1 << 20)
    return job.report.commits, job.committer.mirror.kept[0].number


@pytest.mark.long
def test_hosts_that_are_killed_at_any_instant_leave_a_whole_commit(cluster):
    draw = random.Random(0)
    hosts = ["a", "b", "c"]
    last = 0
    for newcomer in "defg":
        layout = "".join(draw.sample([*hosts, draw.choice(hosts)], 4))
        lost = hosts.pop(draw.randrange(3))
        victims = [rank for rank, host in enumerate(layout) if host == lost]
        outcomes = cluster.attempt(_until_killed, layout, victims, draw.uniform(0, 0.2))
        results = [one.result for rank, one in enumerate(outcomes) if rank not in victims and one.result]
        assert all(one.error is None or isinstance(one.error, dp.PeerLostError) for one in outcomes), outcomes
        assert all(resumed >= last for resumed, _ in results)
        last = max((protected for _, protected in results), default=last)
        cluster.lose(lost)
        hosts.append(newcomer)
    assert cluster.run(_resume, "".join(hosts))[0]["commits"] >= last
