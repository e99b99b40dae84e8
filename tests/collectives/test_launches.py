"""What reaches NCCL, as the strict stand-in sees it, and that the stand-in is as strict as it claims."""

import concurrent.futures
import time

import pytest
import torch
import torch.distributed as dist

import dualplane as dp
from dualplane.config import SIZES
from dualplane.testing._processes import run_ranks
from dualplane.world import groups
from tests.support import strict_nccl
from tests.support.setups import SETUPS, on
from tests.support.strict_nccl import NcclError


def launches_of(call, *args, **options):
    strict_nccl.launches.clear()
    call(*args, **options)
    return list(strict_nccl.launches)


def packs_small_tensors(ctx):
    value = [torch.ones(4, device=ctx.device) for _ in range(100)]
    mixed = [*value, *(tensor.long() for tensor in value)]
    assert launches_of(ctx.broadcast, mixed) == [("broadcast from 0", 4800)]
    assert launches_of(ctx.all_gather, mixed) == [("all_gather", 4800)]
    assert launches_of(ctx.all_to_all, [mixed] * 2) == [("exchange", 9600)]
    assert launches_of(ctx.all_reduce, mixed) == [("SUM to None", 1600), ("SUM to None", 3200)]
    assert launches_of(ctx.broadcast, [value[0]] * 50) == [("broadcast from 0", 16)]


@on("strict-2")
def test_many_small_tensors_take_few_launches(ranks):
    ranks(packs_small_tensors)


def keeps_the_cpu_off_nccl(ctx):
    value = {"host": torch.ones(1000), "n": 1, "empty": torch.ones(0, device=ctx.device)}
    for call in (ctx.broadcast, ctx.all_gather, ctx.gather, ctx.all_reduce, ctx.reduce):
        assert launches_of(call, value) == []
    before = ctx.stats()["control"]["bytes"]
    launches = launches_of(ctx.all_reduce, torch.ones(2000, device=ctx.device))
    assert max(nbytes for _, nbytes in launches) == SIZES.device_chunk
    assert ctx.stats()["control"]["bytes"] - before < 200


@on("strict-3")
def test_each_tensor_keeps_to_its_plane(ranks):
    ranks(keeps_the_cpu_off_nccl)


def misuses_nccl(ctx):
    ones, group = torch.ones(2, 2, device=ctx.device), ctx.data_group
    for operand, complaint in [
        (ones.cpu(), "CUDA and dense"),
        (ones.to_sparse(), "CUDA and dense"),
        (ones.t(), "contiguous"),
        (ones.short(), "not supported"),
        (ones.to(torch.uint32), "not supported"),
        (ones * 1j, "not supported"),
        (ones[: 1 + ctx.rank], "launches differ"),
    ]:
        with pytest.raises(NcclError, match=complaint):
            group.allreduce(operand)
    with pytest.raises(NcclError, match="no such op"):
        group.allreduce(ones.int(), dist.ReduceOp.BAND)
    with concurrent.futures.ThreadPoolExecutor(1) as helper, pytest.raises(NcclError, match="helper thread"):
        helper.submit(group.allreduce, ones).result()
    with dp.CommContext() as other, pytest.raises(NcclError, match="different orders"):
        (other.data_group if ctx.rank else group).allreduce(ones)
    with pytest.raises(TypeError, match="numpy"):
        (ones + 1).numpy()
    group.allreduce(largest := torch.tensor([torch.nan if ctx.rank else 1.0], device=ctx.device), dist.ReduceOp.MAX)
    assert largest.item() == 1


@on("strict-2")
def test_the_stand_in_rejects_what_nccl_rejects(ranks):
    ranks(misuses_nccl)


def closes_with_slow_work_pending():
    options, aborts, end = SETUPS["strict-2"].prepare(), [], []
    groups._SHUTDOWN_SECONDS = 0.2
    strict_nccl.StrictNccl._wait_for_pending_works = lambda self: time.sleep(max(end[0] - time.monotonic(), 0))
    strict_nccl.StrictNccl.abort = lambda self: aborts.append(self)
    with dp.CommContext(**options) as ctx:
        ctx.all_reduce(torch.ones(4, device=ctx.device))
        end.append(time.monotonic() + 0.8)
    return len(aborts), time.monotonic() >= end[0]


def test_a_clean_close_waits_for_pending_work():
    assert [outcome[:2] for outcome in run_ranks(closes_with_slow_work_pending, 2)] == [((0, True), None)] * 2
