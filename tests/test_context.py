"""Opening and closing contexts in each way that there is, and `dp.testing.spawn`."""

import copy
import datetime
import os
import pickle

import pytest
import torch
import torch.distributed as dist

import dualplane as dp
from dualplane.context import communicator_of
from dualplane.errors import UsageError
from dualplane.testing._processes import run_ranks
from tests.support.failures import assert_blames, caught, results


def results_of(fn, world_size, *args):
    outcomes = run_ranks(fn, world_size, *args)
    returned = results(outcomes)
    assert [outcome.exitcode for outcome in outcomes] == [0] * world_size
    return returned


def open_context(**options):
    return dp.CommContext(device="cpu", **options)


def forget_the_launcher():
    rank = int(os.environ["RANK"])
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        del os.environ[name]
    return rank


def torch_sum(group=None):
    dist.all_reduce(count := torch.ones(()), group=group)
    return count.item()


def stands_alone():
    forget_the_launcher()
    with open_context() as ctx:
        assert (ctx.rank, ctx.world_size, ctx.local_rank, ctx.device) == (0, 1, 0, torch.device("cpu"))
        assert (ctx.all_gather("x"), torch_sum(), torch_sum(ctx.data_group)) == (["x"], 1, 1)
        for duplicate in (pickle.dumps, copy.deepcopy):
            with pytest.raises(dp.DualplaneError, match="cannot be pickled"):
                duplicate(ctx)
    ctx.close()
    for call in (ctx.barrier, lambda: ctx.send(1, dst=0), lambda: ctx.all_reduce(1, async_op=True).wait()):
        with pytest.raises(dp.DualplaneError, match="closed"):
            call()
    return dist.is_initialized(), "closed" in repr(ctx)


def test_with_no_launcher_it_is_a_world_of_one():
    assert results_of(stands_alone, 1) == [(False, True)]


def opens_one_after_another():
    for shared_memory in (True, False, True):
        with open_context(shared_memory=shared_memory) as ctx:
            assert (ctx.all_gather(ctx.local_rank), torch_sum()) == ([0, 1, 2], 3)
        assert not dist.is_initialized()
    return ctx.rank


def test_contexts_open_one_after_another():
    assert results_of(opens_one_after_another, 3) == [0, 1, 2]


def opens_together():
    first, second = open_context(), open_context(shared_memory=False)
    in_my_order = (first, second) if first.rank else (second, first)
    handles = {ctx: ctx.all_gather(ctx is first, async_op=True) for ctx in in_my_order}
    assert (handles[first].wait(), handles[second].wait()) == ([True, True], [False, False])
    first.close()
    assert (second.all_reduce(1), torch_sum()) == (2, 2)
    second.close()
    return dist.is_initialized()


def test_contexts_open_together_keep_apart_and_share_the_default_group():
    assert results_of(opens_together, 2) == [False, False]


def adopts():
    dist.init_process_group("gloo")
    rank, group = dist.get_rank(), dist.new_group([0, 2])
    with open_context() as ctx:
        assert ctx.all_gather(rank) == [0, 1, 2]
    if rank == 1:
        with pytest.raises(dp.DualplaneError, match="group="):
            open_context(group=group)
    else:
        with open_context(group=group) as ctx:
            assert (ctx.rank, ctx.all_gather(rank), ctx.broadcast(rank, src=1)) == (rank // 2, [0, 2], 2)
            assert dist.get_process_group_ranks(ctx.control_group) == [0, 2]
        assert torch_sum(group) == 2
    total = torch_sum()
    dist.destroy_process_group()
    return total


def test_an_existing_group_is_adopted_and_left_running():
    assert results_of(adopts, 3) == [3, 3, 3]


def joins_through_a_store(path):
    rank = 1 - forget_the_launcher()
    store, seen = dist.FileStore(path), []
    for _ in range(2):
        with open_context(store=store, rank=rank, world_size=2) as ctx:
            seen.append((ctx.rank, ctx.all_gather(rank), torch_sum(ctx.control_group)))
    return seen


def test_processes_launched_apart_join_through_a_store(tmp_path):
    assert results_of(joins_through_a_store, 2, str(tmp_path / "store")) == [[(r, [0, 1], 2)] * 2 for r in (1, 0)]


def takes_options():
    os.environ.update(DUALPLANE_TIMEOUT="12.5", DUALPLANE_SHARED_MEMORY="0", DUALPLANE_DATA_BACKEND="gloo")
    with open_context() as first, open_context(timeout=datetime.timedelta(minutes=1), shared_memory=True) as second:
        comms = map(communicator_of, (first, second))
        return [(comm.options.timeout, comm.options.data_backend, len(comm.hosts)) for comm in comms]


def test_options_come_from_the_arguments_and_then_the_environment():
    assert results_of(takes_options, 2)[0] == [(12.5, "gloo", 2), (60, "gloo", 1)]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"timeout": 0}, "timeout=0"),
        ({"data_backend": "mpi"}, "data_backend='mpi'"),
        ({"device": "meta"}, "device='meta'"),
        ({"device": "cuda:99"}, "device='cuda:99'"),
        ({"device": "tpu"}, "not a device"),
        ({"rank": 0}, "all three"),
        ({"rank": 0, "world_size": 2}, "go together"),
        ({"store": dist.HashStore(), "rank": 2, "world_size": 2}, "rank=2 is outside a world of 2"),
        ({"group": "world"}, "not a live process group"),
    ],
)
def test_bad_options_are_named(options, words):
    assert_blames(caught(dp.CommContext, **options), UsageError, [], words)


def leaves_work_pending():
    with open_context() as ctx:
        handle = ctx.all_reduce(torch.ones(100_000), async_op=True)
        child = ctx.split(0)
    return handle.done(), handle.wait()[-1].item(), "closed" in repr(child)


def test_closing_finishes_async_calls_and_closes_split_contexts():
    assert results_of(leaves_work_pending, 2) == [(True, 2, True)] * 2


def describes_itself(ctx, word):
    return (
        ctx.rank,
        ctx.world_size,
        word,
        communicator_of(ctx).options.allow_pickle,
        torch.full((2,), ctx.rank).tolist(),
    )


@pytest.mark.parametrize("size", [1, 3])
def test_spawn_passes_arguments_and_options_and_returns_by_rank(size):
    seen = dp.testing.spawn(describes_itself, size, "hi", allow_pickle=True, device="cpu")
    assert seen == [(rank, size, "hi", True, [rank, rank]) for rank in range(size)]


def fails_on_rank_1(ctx):
    if ctx.rank == 1:
        raise KeyError("the cause")
    ctx.barrier()


def test_spawn_raises_the_first_error_with_its_traceback():
    with pytest.raises(KeyError, match="the cause") as info:
        dp.testing.spawn(fails_on_rank_1, 2, device="cpu")
    assert "fails_on_rank_1" in str(info.value.__cause__)


def test_spawn_explains_what_it_cannot_run():
    with pytest.raises(dp.DualplaneError, match="top level"):
        dp.testing.spawn(lambda ctx: None, 2)
    with pytest.raises(dp.DualplaneError, match="world_size=0"):
        dp.testing.spawn(fails_on_rank_1, 0)
