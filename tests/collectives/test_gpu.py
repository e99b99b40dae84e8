"""Calls keep to the rules of streams and devices."""

import itertools
import os

import pytest
import torch

import dualplane as dp
from dualplane.testing._processes import run_ranks
from tests.support.gpu import keep_busy, no_host_wait
from tests.support.models import batch, check_training, mlp, squares
from tests.support.setups import on
from tests.support.tensors import LAYOUTS, assert_same, laid_out

pytestmark = pytest.mark.gpu


def late(ctx, number, count=300):
    """A tensor of zeros that the current stream is going to fill with `number`, but not soon."""
    tensor = torch.zeros(count, device=ctx.device)
    keep_busy(0.1)
    return tensor.fill_(number)


def calls_of(ctx):
    """Each call on a tensor that is `rank + 1` throughout, and the number that must come of it."""
    size = ctx.world_size
    total = size * (size + 1) // 2
    return [
        (lambda x, **how: ctx.broadcast(x, src=size - 1, **how), size),
        (lambda x, **how: ctx.broadcast([x], out=[x], **how), 1),
        (lambda x, **how: ctx.all_gather(x, **how), size),
        (lambda x, **how: ctx.all_to_all([x] * size, **how), size),
        (lambda x, **how: ctx.all_reduce(x, **how), total),
        (lambda x, **how: ctx.all_reduce([x.half(), x], op="max", **how), size),
        (lambda x, **how: ctx.reduce_scatter([x] * size, **how), total),
    ]


def last(result):
    return result[-1] if isinstance(result, list) else result


def warm_up(ctx):
    """Connecting, and loading a kernel for the first time, may wait for the GPU."""
    for call, _ in calls_of(ctx):
        call(torch.ones(300, device=ctx.device))
    torch.cuda.synchronize()


def reads_on_the_current_stream(ctx):
    warm_up(ctx)
    with torch.cuda.stream(torch.cuda.Stream()):
        for call, number in calls_of(ctx):
            assert last(call(late(ctx, ctx.rank + 1))).unique().tolist() == [number]


@on("nccl-2", "cuda-staged")
def test_inputs_are_read_on_the_stream_that_is_current(ranks):
    ranks(reads_on_the_current_stream)


def orders_results_at_wait(ctx):
    warm_up(ctx)
    producer, consumer = torch.cuda.Stream(), torch.cuda.Stream()
    for call, number in calls_of(ctx):
        with torch.cuda.stream(producer):
            handle = call(late(ctx, ctx.rank + 1), async_op=True)
            litter = [torch.full((300,), -1.0, device=ctx.device) for _ in range(4)]  # where a freed input would be
        with torch.cuda.stream(consumer):
            assert last(handle.wait()).unique().tolist() == [number]
        assert handle.done() and litter


@on("nccl-2", "cuda-staged")
def test_results_are_ordered_on_the_stream_that_waits(ranks):
    ranks(orders_results_at_wait)


def returns_before_the_gpu(ctx):
    warm_up(ctx)
    for async_op in (False, True):
        x = torch.ones(300, device=ctx.device)
        keep_busy(3)
        awake = torch.cuda.current_stream().record_event()
        with no_host_wait():
            for index, (call, _) in enumerate(calls_of(ctx)):
                result = call(x, async_op=async_op)
                if async_op:
                    assert not result.done()
                    result.wait()
                assert not awake.query(), f"call {index} waited for the GPU, with {async_op=}"
        torch.cuda.synchronize()


@on("nccl-1", "nccl-2")
def test_no_call_makes_the_host_wait_for_the_gpu(ranks):
    ranks(returns_before_the_gpu)


def takes_any_layout(ctx):
    values = torch.arange(12.0).view(3, 4) * (1 + 2j)
    for layout in (layout for layout in LAYOUTS if layout != "expanded"):
        x, out = laid_out(values, layout, ctx.device), laid_out(-values, layout, ctx.device)
        handles = [ctx.all_gather(x, async_op=True), ctx.all_reduce(x, async_op=True)]
        handles += [ctx.broadcast(x, out=out, async_op=True), ctx.send(x, dst=1 - ctx.rank, async_op=True)]
        received = ctx.recv(src=1 - ctx.rank, async_op=True).wait()
        gathered, total, shared, _ = [handle.wait() for handle in handles]
        assert all(torch.equal(one.cpu(), values) for one in (*gathered, total / 2, shared, received)), layout


@on("nccl-2", "staged-2")
def test_async_calls_take_conj_and_neg_views(ranks):
    ranks(takes_any_layout)


def overlapping(ctx):
    """An input, and an out= that would overwrite it before it is read."""
    both = late(ctx, ctx.rank + 1, 600)
    return ctx.all_reduce([both[:300], both[300:] * 1], out=[both[1:301], torch.empty_like(both[:300])], async_op=True)


def input_in_out(ctx):
    x = late(ctx, ctx.rank + 1)
    return ctx.all_reduce([x, x * 1], out=[torch.empty_like(x), x], async_op=True)


def sparse(ctx, layout, into=False):
    x = late(ctx, ctx.rank + 1).view(20, 15).to_sparse(layout=layout)
    return ctx.all_reduce(x, out=x.clone() if into else None, async_op=True)


def forgets_its_tensors(ctx):
    """The program keeps nothing but the handle, and then nothing but the result, each on another stream."""
    calls = [
        overlapping,
        input_in_out,
        lambda ctx: sparse(ctx, torch.sparse_coo),
        lambda ctx: sparse(ctx, torch.sparse_csr),
        lambda ctx: sparse(ctx, torch.sparse_coo, into=True),
    ]
    for call, is_waited_for in itertools.product(calls, (True, False)):
        with torch.cuda.stream(torch.cuda.Stream()):
            handle = call(ctx)
        with torch.cuda.stream(torch.cuda.Stream()):
            result = last(handle.wait()) if is_waited_for else None
            del handle
            doubled = None if result is None else result.to_dense() * 2
            del result
            ctx.barrier()
            assert doubled is None or doubled.unique().tolist() == [6]
    torch.cuda.synchronize()


@on("nccl-2", "staged-2")
def test_no_memory_is_reused_while_an_async_call_needs_it(ranks):
    ranks(forgets_its_tensors)


def lands_on_own_device(ctx):
    assert ctx.device == torch.device("cuda", ctx.local_rank % torch.cuda.device_count())
    for src, value in enumerate(
        ctx.all_gather({"x": torch.full((2,), ctx.rank, device=ctx.device), "y": torch.ones(1)})
    ):
        assert_same(value, {"x": torch.full((2,), src, device=ctx.device), "y": torch.ones(1)})


@on("nccl-3", "cuda-staged")
def test_tensors_land_on_the_receivers_device(ranks):
    ranks(lands_on_own_device)


def meets_a_rank_with_no_gpu():
    with dp.CommContext(device="cpu" if os.environ["RANK"] == "1" else None) as ctx:
        values = ctx.all_gather(torch.full((2,), ctx.rank, device=ctx.device))
        return [(value.device.type, value.tolist()) for value in values]


def test_a_rank_with_no_gpu_gets_gpu_tensors_on_its_cpu():
    assert [(outcome.result, outcome.error) for outcome in run_ranks(meets_a_rank_with_no_gpu, 2)] == [
        ([("cuda", [0, 0]), ("cpu", [1, 1])], None),
        ([("cpu", [0, 0]), ("cpu", [1, 1])], None),
    ]


def overlaps_ddp(ctx):
    ddp, handles = dp.DDP(ctx, mlp(ctx), bucket_cap_mb=1e-4), []

    def run(x):
        handles.append(ctx.all_reduce(torch.full((1000,), len(handles), device=ctx.device), async_op=True))
        return ddp(x)

    check_training(ctx, ddp, run=run)
    stock = torch.nn.parallel.DistributedDataParallel(mlp(ctx), process_group=ctx.data_group, init_sync=False)
    handles.append(ctx.all_reduce(torch.full((1000,), len(handles), device=ctx.device), async_op=True))
    squares(stock, batch(ctx)).backward()
    assert [handle.wait().unique().item() for handle in handles] == [step * ctx.world_size for step in range(4)]


@on("nccl-2", "nccl-3")
def test_async_calls_run_beside_ddp(ranks):
    ranks(overlaps_ddp)


def passes_around_a_ring(ctx):
    ahead, behind = (ctx.rank + 1) % ctx.world_size, (ctx.rank - 1) % ctx.world_size
    for step in range(3):
        with torch.cuda.stream(torch.cuda.Stream()):
            sent = ctx.send({"x": late(ctx, ctx.rank + step)}, dst=ahead, async_op=True)
        received = ctx.recv(src=behind, async_op=True)
        assert received.wait()["x"].unique().tolist() == [behind + step]
        sent.wait()


@on("nccl-1", "nccl-2", "nccl-3", "cuda-staged")
def test_async_sends_go_around_a_ring(ranks):
    ranks(passes_around_a_ring)


def sends_on_side_streams(ctx):
    for step, ends in enumerate([(False, False), (False, True), (True, False), (True, True)] * 2, 1):
        with torch.cuda.stream(torch.cuda.Stream()):
            x, is_async = late(ctx, -1 if ctx.rank else step), ends[ctx.rank]
            call = ctx.recv(src=0, out=x, async_op=is_async) if ctx.rank else ctx.send(x, dst=1, async_op=is_async)
            assert is_async or x.unique().tolist() == [step]
        with torch.cuda.stream(torch.cuda.Stream()):
            if is_async:
                call.wait()
                assert x.unique().tolist() == [step]


@on("nccl-2")
def test_messages_keep_to_the_streams_whichever_end_is_async(ranks):
    ranks(sends_on_side_streams)


def sends_to_itself(ctx):
    for is_received_first, has_out in itertools.product((False, True), repeat=2):
        with torch.cuda.stream(torch.cuda.Stream()):
            out = late(ctx, -1) if has_out else None
            received = ctx.recv(src=0, out=out, async_op=True) if is_received_first else None
        with torch.cuda.stream(torch.cuda.Stream()):
            ctx.send(late(ctx, 7), dst=0, async_op=True)
        with torch.cuda.stream(torch.cuda.Stream()):
            if out is not None and not received:
                torch.cuda.synchronize()  # this stream did not make `out`
            received = received or ctx.recv(src=0, out=out, async_op=True)
        assert received.wait().unique().tolist() == [7] and received.done()


@on("nccl-1")
def test_messages_to_oneself_keep_to_the_streams(ranks):
    ranks(sends_to_itself)


def counts_kernels(ctx):
    warm_up(ctx)
    value = [torch.full((3,), index, device=ctx.device, dtype=torch.float32) for index in range(1000)]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        ctx.broadcast(value)
        total = ctx.all_reduce(value)
    assert torch.equal(torch.stack(total), torch.stack(value) * ctx.world_size)
    names = [event.name for event in profile.events()]
    assert names.count("c10d::broadcast_") == names.count("c10d::allreduce_") == 1
    assert names.count("aten::copy_") < 10


@pytest.mark.gpu(real_only="it reads the profiler")
@on("nccl-2")
def test_many_small_tensors_take_few_launches(ranks):
    ranks(counts_kernels)
