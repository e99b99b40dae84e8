"""NCCL's part in a failure: pending work is aborted, the cause is raised, and no process is killed or left waiting."""

import contextlib
import os
import signal
import threading
import time
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import dualplane as dp
from dualplane.context import communicator_of
from dualplane.testing._processes import run_ranks
from dualplane.world import groups, nccl_groups
from tests.support.failures import (
    PROMPTLY,
    assert_blames,
    caught,
    die,
    my_rank,
    parametrize_at_once,
    play,
    results,
    until_failed,
)
from tests.support.gpu import is_real, keep_busy, short_timeout
from tests.support.setups import simulated

pytestmark = pytest.mark.gpu
mostly_waiting = pytest.mark.parametrize if is_real() else parametrize_at_once  # a stuck kernel keeps a real GPU busy


def ones(ctx):
    return torch.ones(1000, device=ctx.device)


def backend_of(group):
    return group._get_backend(torch.device("cuda"))


def summing(ctx, through):
    """A sum over the context itself or one of torch's groups, which has connected."""
    if through == "context":
        call = ctx.all_reduce
    else:
        group = {"data_group": lambda: ctx.data_group, "default": lambda: None, "subgroup": dist.new_group}[through]()

        def call(x):
            dist.all_reduce(x, group=group)
            return x

    assert call(ones(ctx))[0].item() == ctx.world_size
    return call


def _lose_a_peer_with_work_pending(through):
    with dp.CommContext(timeout=60) as ctx:
        add_up = summing(ctx, through)
        if ctx.rank == 1:
            keep_busy(10)  # so that its share never leaves
        add_up(ones(ctx))
        ctx.barrier()
        if ctx.rank == 1:
            die()
        began = time.monotonic()
        torch.cuda.synchronize()
        error = caught(ctx.barrier)
    return error, time.monotonic() - began


@mostly_waiting("through", ["context", "data_group", "default", "subgroup"])
def test_a_peer_dies_while_nccl_work_is_pending(through):
    survivor, victim = run_ranks(_lose_a_peer_with_work_pending, 2, through)
    assert (victim.exitcode, survivor.exitcode) == (-signal.SIGKILL, 0)
    [(error, seconds)] = results([survivor])
    assert_blames(error, dp.PeerLostError, [1], "died")
    assert seconds < PROMPTLY


def _launch_after_a_death(ctx, through="data_group"):
    add_up = summing(ctx, through)
    ctx.barrier()
    if ctx.rank == 1:
        die()
    with contextlib.suppress(RuntimeError):
        add_up(ones(ctx))
        torch.cuda.synchronize()
    return caught(ctx.barrier)


def test_a_launch_that_races_with_the_abort_is_released():
    assert_blames(*results(play(_launch_after_a_death, 2)[:1]), dp.PeerLostError, [1], "died")


def _fail_with_an_idle_gpu_and_launch(ctx):
    """The launch comes while the abort gives earlier work its time to finish."""
    with contextlib.suppress(ZeroDivisionError, dp.RemoteError), ctx.split(0) as other:
        add_up = summing(other, "data_group")
        await_work = nccl_groups.NcclGroups._await_own_work
        is_waiting, has_launched = threading.Event(), threading.Event()

        def await_work_slowly(groups):
            (work := await_work(groups)).result()
            is_waiting.set()
            has_launched.wait()
            return work

        if ctx.rank == 0:
            nccl_groups.NcclGroups._await_own_work = await_work_slowly
        other.barrier()
        if ctx.rank == 0:
            is_waiting.wait()
            nccl_groups.NcclGroups._await_own_work = await_work
            add_up(ones(ctx))
            has_launched.set()
        other.broadcast(1 / (1 - ctx.rank))
    ctx.barrier()
    return communicator_of(ctx).world.nccl.count_aborts() > 0


def test_a_launch_during_an_abort_counts_as_spoiled():
    assert results(play(_fail_with_an_idle_gpu_and_launch, 2)) == [True, True]


def _wait_for_an_aborted_call(ctx):
    summing(ctx, "context")
    if ctx.rank == 1:
        keep_busy(10)
    handle = ctx.all_reduce(ones(ctx), async_op=True)
    ctx.barrier()
    if ctx.rank == 1:
        die()
    torch.cuda.synchronize()
    return caught(handle.wait)


def test_an_aborted_async_call_gives_no_result():
    assert_blames(*results(play(_wait_for_an_aborted_call, 2)[:1]), dp.PeerLostError, [1], "died")


def _die_before_connecting(ctx, through):
    nccl_groups._SHUTDOWN_SECONDS = 1
    model = dp.DDP(ctx, torch.nn.Linear(1000, 1).to(ctx.device), init_sync=False)
    if ctx.rank == 1:
        nccl_groups.NcclGroups.connect = lambda *_: die()
    return caught(lambda: ctx.all_reduce(ones(ctx)) if through == "context" else model(ones(ctx)).sum().backward())


@pytest.mark.parametrize("through", ["context", "DDP"])
def test_a_peer_dies_while_a_communicator_connects(through):
    assert_blames(*results(play(_die_before_connecting, 2, through)[:1]), dp.PeerLostError, [1], "died")


@contextlib.contextmanager
def impatient(**options):
    """A context whose NCCL groups time out soon."""
    groups.GRACE_SECONDS = nccl_groups.GRACE_SECONDS = 0
    with dp.CommContext(timeout=short_timeout(), **options) as ctx:
        yield ctx


def _wait_for_a_peer_that_never_launches(settings):
    os.environ.update(settings)
    dist.set_debug_level_from_env()
    with impatient() as ctx:
        add_up = summing(ctx, "default")
        if ctx.rank == 0:
            add_up(ones(ctx))
            torch.cuda.synchronize()
        until_failed(ctx)
        error = caught(ctx.barrier)
    assert settings.items() <= os.environ.items()
    is_detailed = dist.get_debug_level() == dist.DebugLevel.DETAIL
    assert is_detailed == ("TORCH_DISTRIBUTED_DEBUG" in settings)
    ctx_again = dp.CommContext()
    with ctx_again:
        summing(ctx_again, "default")
    return error


@pytest.mark.long
@mostly_waiting(
    "settings",
    [
        {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "TORCH_NCCL_DESYNC_DEBUG": "1", "TORCH_NCCL_BLOCKING_WAIT": "1"},
        {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"},
    ],
)
def test_a_timeout_is_raised_whatever_the_watchdog_is_told(settings):
    outcomes = run_ranks(_wait_for_a_peer_that_never_launches, 2, settings)
    assert [outcome.exitcode for outcome in outcomes] == [0, 0]
    for error in results(outcomes):
        assert_blames(error, dp.CommTimeoutError, [], "GPU work on rank 0")


def _fail_in_a_kernel(ctx):
    summing(ctx, "context")
    keep_busy(0.2)
    torch._assert_async(torch.zeros((), device=ctx.device))
    ctx.all_reduce(ones(ctx))
    time.sleep(1)  # the watchdog meets the error first
    torch.cuda.synchronize()


def test_a_cuda_error_is_raised_and_does_not_end_the_process():
    [outcome] = play(_fail_in_a_kernel, 1)
    assert outcome.exitcode == 0 and "CUDA error" in str(outcome.error)


def _close_with_stuck_work(through):
    with pytest.raises(dp.CommTimeoutError, match="GPU work on rank 0"), impatient() as ctx:
        add_up = summing(ctx, through)
        if ctx.rank == 0:
            add_up(ones(ctx))
        else:
            until_failed(ctx)
            ctx.barrier()
    torch.cuda.synchronize()
    return dist.is_initialized()


@pytest.mark.long
@mostly_waiting("through", ["data_group", "subgroup"])
def test_close_raises_if_pending_work_fails_and_leaves_the_gpu_free(through):
    assert results(run_ranks(_close_with_stuck_work, 2, through)) == [False] * 2


def _close_with_slow_work():
    nccl_groups._SHUTDOWN_SECONDS = 0.2
    with dp.CommContext() as ctx:
        summing(ctx, "context")
        if ctx.rank == 1:
            keep_busy(1.5)
        total = ctx.all_reduce(ones(ctx))
    return total[0].item()


def test_a_clean_close_waits_for_pending_work():
    assert results(run_ranks(_close_with_slow_work, 2)) == [2, 2]


def _close_with_a_live_ddp():
    with dp.CommContext() as ctx:
        model = dp.DDP(ctx, torch.nn.Linear(1000, 1).to(ctx.device))
        model(ones(ctx)).sum().backward()
    return model.module.bias.grad.item()


def test_a_group_that_ddp_shares_is_shut_down_once():
    assert results(run_ranks(_close_with_a_live_ddp, 2)) == [1, 1]


def _outlive_the_maker_of_the_default_group():
    first, second = dp.CommContext(), dp.CommContext()
    first.close()
    with second:
        return _launch_after_a_death(second, "default")


def test_the_default_group_is_aborted_by_whichever_context_has_it_last():
    assert_blames(*results(run_ranks(_outlive_the_maker_of_the_default_group, 2)[:1]), dp.PeerLostError, [1], "died")


def _start_after_a_dump():
    os.environ["TORCH_NCCL_DUMP_ON_TIMEOUT"] = "1"
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    store.set("exception_dump", bytes(4))
    with dp.CommContext() as ctx:
        summing(ctx, "default")
        return store.check(["exception_dump"])


def test_a_restart_meets_no_dump_signal():
    assert results(run_ranks(_start_after_a_dump, 1)) == [False]


def _use_communicators_at_once(ctx):
    summing(ctx, "context"), summing(ctx, "data_group")
    keep_busy(0.1)
    first = dist.all_reduce(x := ones(ctx), group=ctx.data_group, async_op=True)
    total = ctx.all_reduce(ones(ctx))
    first.wait()
    own = [ctx.data_group, dist.group.WORLD, communicator_of(ctx).nccl._group]
    is_blocking = [backend_of(group).options.config.blocking for group in own]
    return (x + total)[0].item(), os.environ["NCCL_LAUNCH_ORDER_IMPLICIT"], is_blocking


def test_communicators_are_ordered_and_can_be_aborted_safely():
    assert results(play(_use_communicators_at_once, 2)) == [(4, "1", [0, 0, 0])] * 2


def _become_deterministic(ctx):
    """Returns whether NVLS is ruled out after each way in which a first launch can come."""
    torch.use_deterministic_algorithms(True)
    found = []
    for use in (lambda: ctx.all_reduce(ones(ctx)), lambda: ctx.data_group, dp.State(ctx, {"n": 0}).sync):
        with patch.dict(os.environ):
            os.environ.pop("NCCL_ALGO", None)
            use()
            found.append(os.environ.get("NCCL_ALGO"))
    return found


def test_deterministic_mode_may_be_set_after_the_context_is_open():
    assert results(play(_become_deterministic, 1)) == [["^NVLS"] * 3]


def _choose_a_backend(settings):
    os.environ.pop("NCCL_HOSTID", None)
    os.environ.update(settings, SIMULATED_GPU_COUNT="2")
    with dp.CommContext(device=my_rank() if "SIMULATED_GPU_MIG" in settings else 0) as ctx:
        summing(ctx, "context")
        return communicator_of(ctx).world.backend


@simulated("it needs two releases of NCCL, and MIG")
@pytest.mark.parametrize("sharing", ["NCCL_MULTI_RANK_GPU_ENABLE", "SIMULATED_GPU_MIG"])
@pytest.mark.parametrize(("version", "backend"), [("2.28.9", "gloo"), ("2.30.3", "nccl")])
def test_ranks_share_a_gpu_over_nccl_only_where_it_lets_them(sharing, version, backend):
    settings = {sharing: "1", "SIMULATED_NCCL_VERSION": version}
    assert results(run_ranks(_choose_a_backend, 2, settings)) == [backend] * 2


def _use_other_gpus():
    """No rank's GPU has its number, in the context or in a part of it."""
    os.environ["SIMULATED_GPU_COUNT"] = "3"
    with dp.CommContext(device=2 - my_rank()) as ctx, ctx.split(0, key=(ctx.rank + 1) % 3) as part:
        dp.DDP(part, torch.nn.Linear(1, 1).to(ctx.device), init_sync=False)
        for context, through in [(ctx, "default"), (ctx, "data_group"), (part, "context")]:
            summing(context, through)
        return ctx.device.index


@simulated("it needs three GPUs")
def test_groups_are_made_on_the_contexts_gpu():
    assert results(run_ranks(_use_other_gpus, 3)) == [2, 1, 0]
