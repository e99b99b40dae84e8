"""Commits of GPU state: behind the training stream, through pinned memory, and never of a spoiled step."""

import contextlib
import os
import signal
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import dualplane as dp
from dualplane import accelerator
from dualplane.elastic.commit import committer
from dualplane.elastic.commit.memory import copier
from dualplane.elastic.commit.saving import rank_writer
from dualplane.testing._processes import run_ranks
from dualplane.world import nccl_groups
from tests.elastic.support import die
from tests.support.failures import until
from tests.support.gpu import keep_busy, no_host_wait, short_timeout

pytestmark = pytest.mark.gpu


def _commit_behind_a_busy_stream(ctx, directory):
    weight = torch.zeros(1 << 22, device=ctx.device)
    state = dp.State(ctx, {"w": weight, "own": dp.PerRank(weight[:2].clone())}, checkpoints=dp.Checkpoints(directory))
    state.sync()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            keep_busy(0.1)
            weight += 1
            state.commit()
        weight += 100
        drawn = torch.rand(3, device=ctx.device)
        state.rollback()
        assert weight.eq(3).all() and state.own.is_cuda
        assert torch.equal(torch.rand(3, device=ctx.device), drawn)
        assert dp.load_checkpoint(state.save())["w"].eq(3).all()
    pinned = len(accelerator._pinned)
    ctx.close()
    return pinned, len(accelerator._pinned)


def test_commits_follow_the_callers_stream_into_pinned_memory(cluster, tmp_path):
    assert cluster.run(_commit_behind_a_busy_stream, "a", tmp_path) == [(2, 0)]


def _training(ctx, directory=None):
    """Each step takes 3 from a weight that starts at 0: the mean of the gradients 2 and 4."""
    model = torch.nn.Linear(1, 1, bias=False).to(ctx.device)
    torch.nn.init.zeros_(model.weight)
    model = dp.DDP(ctx, model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    checkpoints = directory and dp.Checkpoints(directory, every=1)
    state = dp.State(ctx, {"model": model, "optimizer": optimizer}, checkpoints=checkpoints)
    x = torch.full((1,), 2.0 + 2 * ctx.rank, device=ctx.device)

    def step():
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    return state, step


def _steps_ahead_of_the_gpu(ctx):
    state, step = _training(ctx)
    state.sync()
    for _ in range(3):  # DDP lays its buckets out anew, and both slots are pinned
        step()
        state.commit()
    state.rollback()
    keep_busy(2)
    awake = torch.cuda.current_stream().record_event()
    with no_host_wait():
        step()
        state.commit()
    has_waited = awake.query()
    torch.cuda.synchronize()
    state.rollback()
    return has_waited, state.model.module.weight.item()


def test_a_step_and_its_commit_do_not_wait_for_the_gpu(cluster):
    assert cluster.run(_steps_ahead_of_the_gpu, "aa") == [(False, -12)] * 2


def _resume(ctx, directory):
    state, step = _training(ctx, directory)
    resumed = state.sync().commits, state.model.module.weight.item()
    while state.commits < 4:
        step()
        state.commit()
    return resumed, state.model.module.weight.item()


def _fail_behind_the_gpu(ctx, directory, is_staged, lag, how):
    """Rank 1 fails once the hosts have agreed on commit 3, while its GPU is `lag` seconds from that step."""
    copier.has_room = lambda *_: is_staged
    state, step = _training(ctx, directory)
    state.sync()
    for _ in range(2):
        step()
        state.save()
    if ctx.rank == 1:
        keep_busy(lag)
    step()
    if ctx.rank == 1 and not is_staged:
        threading.Timer(0.5, die).start()
    state.commit()
    ctx.barrier()
    if ctx.rank == 1:
        die() if how == "kill" else ctx.broadcast(1 / 0)
    torch.cuda.synchronize()  # as `loss.item()` would
    ctx.barrier()


@pytest.mark.parametrize(
    ("hosts", "is_staged", "how"),
    [("ab", True, "kill"), pytest.param("aa", True, "raise", marks=pytest.mark.long), ("ab", False, "kill")],
)
def test_a_step_whose_gradients_were_aborted_is_never_committed(cluster, tmp_path, hosts, is_staged, how):
    survivor, _ = cluster.attempt(_fail_behind_the_gpu, hosts, tmp_path, is_staged, 3, how)
    assert isinstance(survivor.error, dp.PeerLostError if how == "kill" else dp.RemoteError)
    assert dp.load_checkpoint(tmp_path)["model"]["weight"].item() == -6
    assert cluster.run(_resume, hosts, tmp_path) == [((2, -6), -12)] * 2


def test_a_step_that_the_gpus_can_still_finish_is_kept(cluster, tmp_path):
    survivor, _ = cluster.attempt(_fail_behind_the_gpu, "ab", tmp_path, True, 0.1, "raise")
    assert isinstance(survivor.error, dp.RemoteError)
    assert cluster.run(_resume, "ab", tmp_path) == [((3, -9), -12)] * 2


def _use_another_context(ctx, is_pending):
    """The State's own context stays healthy, while one that fed the weight fails."""
    weight = torch.zeros(4, device=ctx.device)
    state = dp.State(ctx, {"weight": weight})
    state.sync()
    with contextlib.suppress(ZeroDivisionError, dp.RemoteError), ctx.split(0) as other:
        weight += other.all_reduce(torch.zeros(4, device=ctx.device))  # loading a kernel can wait for the GPU
        torch.cuda.synchronize()
        if is_pending and ctx.rank == 1:
            keep_busy(2)
        weight += other.all_reduce(torch.ones(4, device=ctx.device))
        if not is_pending:
            keep_busy(1.5)  # work that has nothing to do with NCCL
        state.commit()
        other.barrier()
        other.broadcast(1 / (1 - ctx.rank), src=1)
    refusals = 0
    for _ in range(2):
        try:
            state.commit()
        except dp.StateError as error:
            refusals += "rollback()" in str(error)
    state.rollback()
    restored = state.commits, weight.tolist()
    state.commit()
    return refusals, restored


def test_an_abort_in_another_context_stops_commits_until_a_rollback(cluster):
    assert cluster.run(_use_another_context, "aa", True) == [(2, (0, [0] * 4))] * 2


def test_a_failure_of_another_context_that_aborts_nothing_is_no_obstacle(cluster):
    assert cluster.run(_use_another_context, "aa", False) == [(0, (3, [2] * 4))] * 2


def _time_out_in_a_group_of_ones_own(ctx):
    group = dist.new_group(backend="nccl", timeout=timedelta(seconds=short_timeout()))
    weight = torch.ones(4, device=ctx.device)
    state = dp.State(ctx, {"weight": torch.nn.Parameter(weight, False)})
    state.sync()
    dist.all_reduce(weight, group=group)
    state.commit()
    if ctx.rank == 0:
        dist.all_reduce(weight, group=group)
    state.commit()
    state.commit()


def _look(ctx):
    state = dp.State(ctx, {"weight": torch.nn.Parameter(torch.zeros(4, device=ctx.device), False)})
    return state.sync().commits, state.weight.tolist()


@pytest.mark.long
def test_a_failure_in_the_programs_own_group_is_never_committed(cluster):
    outcomes = cluster.attempt(_time_out_in_a_group_of_ones_own, "aa")
    assert [type(outcome.error) for outcome in outcomes] == [dp.CommTimeoutError] * 2
    assert cluster.run(_look, "aa") == [(1, [2] * 4)] * 2


def _abort_a_group_oneself(ctx, directory, is_pending, how):
    group = dist.new_group()
    weight = torch.nn.Parameter(torch.zeros(4, device=ctx.device), requires_grad=False)
    state = dp.State(ctx, {"weight": weight}, checkpoints=dp.Checkpoints(directory))
    state.sync()
    for step in range(2):
        gradient = torch.ones(4, device=ctx.device)
        if not (is_pending and step == ctx.rank == 1):
            dist.all_reduce(gradient, group=group)
        weight += gradient
        state.commit()
    group.abort() if how == "method" else dist.distributed_c10d._abort_process_group(group)


@pytest.mark.parametrize(("is_pending", "how"), [(True, "method"), (True, "function"), (False, "function")])
def test_work_that_the_program_aborts_is_never_committed(cluster, tmp_path, is_pending, how):
    waiting, _ = cluster.attempt(_abort_a_group_oneself, "aa", tmp_path, is_pending, how)
    assert "the last commit was dropped" in str(waiting.error) if is_pending else waiting.error is None
    assert dp.load_checkpoint(tmp_path)["weight"].tolist() == [2 if is_pending else 4] * 4


def _abort_while_a_commit_waits(ctx):
    copier.has_room = lambda *_: False
    group = dist.new_group()
    weight = torch.nn.Parameter(torch.zeros(4, device=ctx.device), requires_grad=False)
    state = dp.State(ctx, {"weight": weight})
    state.sync()
    dist.all_reduce(weight, group=group)
    state.commit()
    if ctx.rank == 0:
        dist.all_reduce(weight, group=group)
        threading.Timer(0.5, group.abort).start()
    with pytest.raises(dp.StateError, match=r"rollback\(\)"):
        state.commit()
    return state.commits


def test_a_commit_that_waits_for_the_gpu_refuses_work_that_is_aborted_meanwhile(cluster):
    assert cluster.run(_abort_while_a_commit_waits, "aa") == [1] * 2


def _lose_a_peer_of_an_adopted_group(launch):
    """The program aborts its own group, but only after the context has closed."""
    os.environ["DUALPLANE_LAUNCH"] = launch
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "0"
    torch.cuda.set_device(int(os.environ["RANK"]) % torch.cuda.device_count())
    dist.init_process_group("nccl")
    with pytest.raises(dp.PeerLostError), dp.CommContext() as ctx:
        weight = torch.ones(4, device=ctx.device)
        state = dp.State(ctx, {"weight": weight})
        state.sync()
        for step in range(3):
            if step == 2 and ctx.rank == 1:
                keep_busy(10)
            dist.all_reduce(weight)
            state.commit()
        ctx.barrier()
        if ctx.rank == 1:
            die()
        state.commit()
    dist.group.WORLD.abort()
    until(lambda: "dualplane-commits" not in [thread.name for thread in threading.enumerate()], 10)


def test_a_commit_is_not_sealed_once_its_context_has_failed_and_closed(cluster):
    survivor, _ = run_ranks(_lose_a_peer_of_an_adopted_group, 2, cluster.launch("a"))
    assert survivor.error is None
    assert cluster.run(_look, "aa") == [(2, [4] * 4)] * 2


def _commit_behind(ctx, directory, lags, ending):
    """Each rank's GPU is so many seconds behind the second commit, in work that is not NCCL's."""
    nccl_groups.GRACE_SECONDS = 0
    rank_writer.SEALING_SECONDS = committer._LAST_CHANCE_SECONDS = 0.1
    weight = torch.nn.Parameter(torch.zeros(4, device=ctx.device), requires_grad=False)
    state = dp.State(ctx, {"weight": weight}, checkpoints=dp.Checkpoints(directory))
    state.sync()
    for step in range(2):
        keep_busy(step * lags[ctx.rank])
        weight += 1
        state.commit()
    if ending == "SIGTERM":
        die(signal.SIGTERM)
    state.save() if ending == "save" else ctx.close()


@pytest.mark.parametrize("ending", ["close", "SIGTERM"])
def test_an_ending_waits_for_the_last_commits_step(cluster, tmp_path, ending):
    cluster.attempt(_commit_behind, "aa", tmp_path, [1, 1], ending)
    assert dp.load_checkpoint(tmp_path)["weight"].tolist() == [2] * 4


@pytest.mark.parametrize("ending", ["save", pytest.param("close", marks=pytest.mark.long)])
def test_a_gpu_that_is_stuck_in_a_commits_step_times_out(cluster, tmp_path, ending):
    seconds = short_timeout() / 2
    stuck, _ = cluster.attempt(_commit_behind, "aa", tmp_path, [4 * seconds, 0], ending, timeout=seconds)
    assert isinstance(stuck.error, dp.CommTimeoutError) and "GPU work on rank 0" in str(stuck.error)
    assert dp.load_checkpoint(tmp_path)["weight"].tolist() == [1] * 4


def _capture_a_graph(ctx):
    """The commit's thread is held back, so that it pins, copies and waits in the middle of the capture."""
    weight = torch.zeros(1 << 20, device=ctx.device)
    state, copy = dp.State(ctx, {"weight": weight}), copier.Copier.copy
    is_capturing, has_copied = threading.Event(), threading.Event()

    def copy_during_the_capture(self):
        is_capturing.wait()
        try:
            copy(self)
        finally:
            has_copied.set()

    weight += 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(copier.Copier, "copy", copy_during_the_capture)
        state.sync()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            weight += 1
            is_capturing.set()
            until(has_copied.is_set, 10)
    for _ in range(2):
        graph.replay()
        state.commit()
    graph.replay()
    state.rollback()
    return weight.unique().tolist()


def test_a_cuda_graph_can_be_captured_while_a_commit_is_copied(cluster):
    assert cluster.run(_capture_a_graph, "a") == [[3]]
