"""Collectives on GPU tensors give what they give on the CPU, keep to their streams, and do not wait on the host."""

import os
import random
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import dualplane as dp
from tests.backend.test_calls import WRITABLE, Step, run_program
from tests.support.backend import group_on, job
from tests.support.failures import caught, results
from tests.support.gpu import is_real, keep_busy, nccl, no_host_wait, own_gpu
from tests.support.setups import on, simulated
from tests.support.tensors import DTYPES, bits_of, laid_out, numbers_in, sample

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::FutureWarning")]


class StepOn(Step):
    """A call of a random program, on any device. Half of the tensors are plain, as NCCL takes them."""

    def __init__(self, seed, group, device):
        super().__init__(seed, group, is_plain=False)
        self.device = device

    def tensor(self, *shape):
        values = sample(self.dtype, shape or self.shape, self._own.randrange(7))
        return laid_out(values, self._layouts.choice(WRITABLE + ["contiguous"] * 20), self.device)


def _run_program(seed, group, device):
    made = run_program(seed, 25, lambda step_seed: StepOn(step_seed, group, device))
    return [(name, list(map(numbers_in, tensors))) for name, tensors in made]


def _compare_programs(ctx, seed):
    group = group_on(ctx)
    for got, wanted in zip(_run_program(seed, group, ctx.device), _run_program(seed, group, "cpu"), strict=True):
        assert got == wanted


@on("nccl-1", "nccl-2", "nccl-3")
@pytest.mark.parametrize("seed", range(2))
def test_a_random_program_gives_the_cpus_results(ranks, seed):
    ranks(_compare_programs, seed)


def _compare_staged_programs(rank):
    with patch.dict(os.environ, DUALPLANE_DATA_BACKEND="gloo"):
        group = dist.new_group()
    return _run_program(0, group, own_gpu()) == _run_program(0, group, "cpu"), nccl.launches


def test_so_it_does_through_the_cpu():
    assert results(job(_compare_staged_programs, 2)) == [(True, [])] * 2


def _on_both(ctx, call, *values):
    """The numbers that `call` leaves in tensors with these values, which must be the same on the GPU and the CPU."""
    layout = WRITABLE[(DTYPES.index(values[0].dtype) + ctx.rank) % len(WRITABLE)]
    outcomes = []
    for device in (ctx.device, "cpu"):
        tensors = [laid_out(each, layout, device) for each in values]
        call(*tensors)
        outcomes.append(
            repr(list(map(numbers_in, tensors))).replace("-0.0", "0.0").replace("-0", "0").replace("+0", "0")
        )
    assert outcomes[0] == outcomes[1], (values[0].dtype, layout)


def _use_every_dtype(ctx):
    group = group_on(ctx)
    for dtype in DTYPES:
        own = sample(dtype, (4, 3), ctx.rank)
        outputs = [laid_out(sample(dtype, (4, 3), 9), "transposed", ctx.device) for _ in range(2)]
        dist.all_gather(outputs, laid_out(own, "contiguous", ctx.device), group)
        assert list(map(bits_of, outputs)) == [bits_of(sample(dtype, (4, 3), rank)) for rank in range(2)]
        rows = [1, 3] if ctx.rank else [3, 1]
        _on_both(ctx, lambda a, b, rows=rows: dist.all_to_all_single(a, b, rows, rows, group), own, own)
        is_whole = not (dtype.is_floating_point or dtype.is_complex)
        ops = [ReduceOp.SUM, ReduceOp.PRODUCT] + [ReduceOp.AVG] * (dtype.is_signed or dtype == torch.uint8)
        ops += [ReduceOp.MIN] * (not dtype.is_complex) + [ReduceOp.BXOR] * is_whole
        for op in ops:
            _on_both(ctx, lambda a, op=op: dist.all_reduce(a, op, group), own)
        _on_both(ctx, lambda a, b, op=op: dist.reduce_scatter_tensor(a, b, op, group), own[:2], own)


@on("nccl-2")
def test_every_dtype_moves_and_reduces_as_on_the_cpu(ranks):
    ranks(_use_every_dtype)


def _do_what_nccl_gets_wrong(ctx):
    group = group_on(ctx)
    for op in (ReduceOp.MIN, ReduceOp.MAX):
        dist.all_reduce(x := torch.tensor([float("nan") if ctx.rank else 1.0, 2.0], device=ctx.device), op, group)
        assert repr(x.tolist()) == "[nan, 2.0]"
    dist.all_reduce(flags := torch.tensor([True, ctx.rank == 0, False], device=ctx.device), group=group)
    assert flags.view(torch.uint8).tolist() == [1, 1, 0]
    x = torch.arange(2.0, device=ctx.device) + 2 * ctx.rank
    dist.all_to_all_single(x, x, group=group)
    assert x.tolist() == [ctx.rank, ctx.rank + 2]
    parts = [torch.zeros(rank + 1, device=ctx.device) for rank in range(2)]
    dist.all_gather(parts, torch.full((ctx.rank + 1,), 7.0, device=ctx.device), group)
    assert torch.cat(parts).tolist() == [7, 7, 7]
    assert "share memory" in str(caught(dist.all_gather, [x, x], x + 1, group))
    assert isinstance(caught(dist.all_reduce, x, ReduceOp.BAND, group), dp.MismatchError)
    dist.all_reduce(x.fill_(1), group=group)
    assert x.tolist() == [2, 2]


@on("nccl-2")
def test_nans_bools_overlaps_and_mistakes_that_all_ranks_make(ranks):
    ranks(_do_what_nccl_gets_wrong)


def _coalesce(ctx):
    group = group_on(ctx)
    totals = [torch.ones(2, device=ctx.device), torch.ones(4, device=ctx.device)[:: 1 + ctx.rank][:2]]
    wholes = [torch.zeros(4, device=ctx.device), torch.zeros(8, device=ctx.device)[:: 2 - ctx.rank][:4]]
    with dist._coalescing_manager(group, ctx.device, async_ops=True) as batch:
        for total in totals:
            dist.all_reduce(total, group=group)
    batch.wait()
    with dist._coalescing_manager(group):
        for whole, total in zip(wholes, totals, strict=True):
            dist.all_gather_into_tensor(whole, total + ctx.rank, group)
    return [whole.flatten().tolist() for whole in wholes]


@on("nccl-2")
def test_calls_are_coalesced_alike_whatever_a_ranks_strides(ranks):
    assert ranks(_coalesce) == [[[2, 2, 3, 3]] * 2] * 2


def _reduce_tied_tensors(ctx):
    """Only rank 0's overlap in the last case, and both ranks must still launch alike."""
    group = group_on(ctx)
    cases = [
        lambda x: [x, x],
        lambda x: [x[:3], x[1:]],
        lambda x: [x, x[::2]],
        lambda x: [x[:2], x[1 + ctx.rank :][:2]],
    ]
    totals = []
    for dtype in (torch.float32, torch.int16):
        for views in cases:
            tensors = views(torch.full((4,), ctx.rank + 1, dtype=dtype, device=ctx.device))
            group.allreduce_coalesced(tensors).wait()
            totals.append({number for tensor in tensors for number in tensor.tolist()})
    return totals


@on("nccl-2")
def test_memory_that_a_coalesced_call_names_twice_is_summed_once(ranks):
    assert ranks(_reduce_tied_tensors) == [[{3}] * 8] * 2


def _scale_bfloat16(ctx):
    group = group_on(ctx)
    whole = torch.full((4,), ctx.rank + 1.0, dtype=torch.bfloat16, device=ctx.device)
    dist.reduce_scatter_tensor(part := whole.new_empty(2), whole, dist._make_nccl_premul_sum(0.5), group)
    dist.all_reduce(whole, dist._make_nccl_premul_sum(0.25), group)
    return part.tolist(), whole.tolist()


@on("nccl-2")
def test_a_premultiplied_sum_of_bfloat16_keeps_its_factor(ranks):
    assert ranks(_scale_bfloat16) == [([1.5] * 2, [0.75] * 4)] * 2


def _average_alone(ctx):
    group = group_on(ctx)
    whole = torch.arange(1.0, 2**20 + 9, device=ctx.device)  # NCCL's 32 blocks would leave 8 elements over
    nccl.launches.clear()
    dist.reduce_scatter_tensor(part := torch.zeros_like(whole), whole, ReduceOp.AVG, group)
    return torch.equal(part, whole), [what for what, _ in nccl.launches if "AVG" in what]


@on("nccl-1")
def test_the_mean_of_one_rank_has_every_element(ranks):
    assert ranks(_average_alone) == [(True, [])]


def _launch_ordinary_calls(ctx):
    group = group_on(ctx)
    whole = torch.ones(8, dtype=torch.bfloat16, device=ctx.device)
    dist.all_reduce(whole, group=group)
    nccl.launches.clear()
    work = dist.all_reduce(whole, ReduceOp.AVG, group, async_op=True)
    work.wait()
    dist.all_gather_into_tensor(whole, whole.chunk(2)[ctx.rank], group)
    dist.reduce_scatter_tensor(whole.chunk(2)[ctx.rank], whole, group=group)
    return nccl.launches


@simulated("it keeps the list of launches")
@on("nccl-2")
def test_ordinary_calls_are_one_launch_of_their_own_dtype(ranks):
    assert ranks(_launch_ordinary_calls) == [[("AVG to None", 16), ("all_gather", 8), ("SUM scattered", 16)]] * 2


def _operands(ctx):
    """Plain, strided, and of a dtype that NCCL lacks, each of which a kernel is yet to fill."""
    tensors = [torch.zeros(6, device=ctx.device), torch.zeros(6, 2, device=ctx.device)[:, 0]]
    tensors.append(torch.zeros(6, dtype=torch.int16, device=ctx.device))
    keep_busy(0.1)
    return [tensor.fill_(ctx.rank + 1) for tensor in tensors]


def _run_ahead_of_a_peer(ctx):
    group = group_on(ctx)
    for tensor in _operands(ctx):  # connecting, and loading a kernel, may wait
        dist.all_reduce(tensor, group=group, async_op=True).wait()
    dist.barrier(group)
    if ctx.rank == 1:
        ctx.recv(src=0)
    with no_host_wait():
        tensors = _operands(ctx)
        for tensor in tensors:
            dist.all_reduce(tensor, group=group)
            dist.all_reduce(tensor, group=group, async_op=True).wait()
    if ctx.rank == 0:
        ctx.send("launched", dst=1)
    return [tensor.unique().tolist() for tensor in tensors]


@on("nccl-2")
def test_a_rank_launches_before_its_peer_has_come(ranks):
    assert ranks(_run_ahead_of_a_peer) == [[[6]] * 3] * 2


def _wait_on_another_stream(ctx):
    group = group_on(ctx)
    for finish in (lambda work: work.wait(), lambda work: work.get_future().wait(), lambda work: dist.barrier(group)):
        for index in range(3):
            tensor = _operands(ctx)[index]
            work = dist.all_reduce(tensor, group=group, async_op=True)
            with torch.cuda.stream(torch.cuda.Stream()):
                finish(work)
                assert tensor.tolist() == [3] * 6
            assert work.is_completed()


@on("nccl-2")
def test_a_work_its_future_and_a_barrier_each_order_the_stream_that_waits(ranks):
    ranks(_wait_on_another_stream)


def _wait_for_a_batch_on_another_stream(ctx):
    group = group_on(ctx)
    tensors = [torch.full((2,), ctx.rank + 1.0, device=ctx.device) for _ in range(2)]
    keep_busy(0.05)
    with dist._coalescing_manager(group, ctx.device, async_ops=True) as batch:
        for root, tensor in enumerate(tensors):
            dist.broadcast(tensor, root, group=group, async_op=True)
    future = batch.works[-1].get_future()
    assert is_real() or future.has_devices  # the simulation orders a stream by any future that has held the tensors
    with torch.cuda.stream(torch.cuda.Stream()):
        future.wait()
        return tensors[1 - ctx.rank].tolist()


@on("nccl-2")
def test_the_future_of_a_batch_orders_the_stream_that_waits(ranks):
    assert ranks(_wait_for_a_batch_on_another_stream) == [[2, 2], [1, 1]]


def _mix_devices(ctx):
    """The check of each launch keeps its place among calls on the CPU, whenever the background gets to it."""
    group = group_on(ctx)
    pace = random.Random(ctx.rank)
    tensors = [torch.ones(index % 7 + 1, device=ctx.device if index % 5 else "cpu") for index in range(40)]
    works = []
    for tensor in tensors:
        works.append(dist.all_reduce(tensor, group=group, async_op=True))
        if pace.random() < 0.1:
            keep_busy(0.1)
            works[-1].wait()
    for work in works:
        work.wait()
    return {number for tensor in tensors for number in tensor.tolist()}


@on("nccl-3", "cuda-staged")  # the second for its two hosts
def test_calls_on_the_gpu_and_the_cpu_mix_in_one_group(ranks):
    assert ranks(_mix_devices) == [{3}] * 3
