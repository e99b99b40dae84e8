"""What only a real GPU can show: streams, devices, and NCCL work that is pending."""

import contextlib
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import dualplane as dp
from dualplane.testing._processes import run_ranks
from tests.support.models import batch, check_training, mlp, squares
from tests.support.setups import on
from tests.support.tensors import assert_same

pytestmark = pytest.mark.gpu
CYCLES = 300_000_000  # keeps a GPU busy for about 0.2 s


def late(ctx, number, count=300):
    """A tensor of zeros that the current stream is going to fill with `number`, but not soon."""
    tensor = torch.zeros(count, device=ctx.device)
    torch.cuda._sleep(CYCLES)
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


@contextlib.contextmanager
def no_host_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def returns_before_the_gpu(ctx):
    warm_up(ctx)
    for async_op in (False, True):
        x = torch.ones(300, device=ctx.device)
        torch.cuda._sleep(5 * CYCLES)
        awake = torch.cuda.current_stream().record_event()
        with no_host_sync():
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
    stock = torch.nn.parallel.DistributedDataParallel(mlp(ctx), process_group=ctx.data_group)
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


@on("nccl-2", "nccl-3", "cuda-staged")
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


@on("nccl-2")
def test_many_small_tensors_take_few_launches(ranks):
    ranks(counts_kernels)


def loses_a_peer_with_work_pending(through):
    with dp.CommContext(timeout=60) as ctx:
        x = torch.ones(1000, device=ctx.device)
        ctx.all_reduce(x)
        dist.all_reduce(x, group=ctx.data_group)
        torch.cuda.synchronize()
        if ctx.rank == 1:
            torch.cuda._sleep(50 * CYCLES)  # so that its share never leaves
        if through == "context":
            ctx.all_reduce(x)
        else:
            dist.all_reduce(x, group=ctx.data_group)
        ctx.barrier()
        if ctx.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        began = time.monotonic()
        torch.cuda.synchronize()
        with pytest.raises(dp.PeerLostError) as caught:
            ctx.barrier()
    return tuple(caught.value.ranks), time.monotonic() - began < 30


@pytest.mark.parametrize("through", ["context", "data_group"])
def test_a_peer_dies_while_nccl_work_is_pending(through):
    survivor, victim = run_ranks(loses_a_peer_with_work_pending, 2, through)
    assert victim.exitcode == -signal.SIGKILL
    assert survivor == (((1,), True), None, 0)


def waits_for_a_peer_that_never_launches():
    with dp.CommContext(timeout=4) as ctx:
        x = torch.ones(1000, device=ctx.device)
        dist.all_reduce(x, group=ctx.data_group)
        torch.cuda.synchronize()
        if ctx.rank == 0:
            dist.all_reduce(x, group=ctx.data_group)
            torch.cuda.synchronize()
        deadline = time.monotonic() + 40
        while not ctx._engine.monitor.fault and time.monotonic() < deadline:
            time.sleep(0.1)
        with pytest.raises(dp.CommTimeoutError, match="NCCL work on rank 0"):
            ctx.barrier()


def test_an_nccl_timeout_is_raised_and_does_not_end_the_process():
    assert run_ranks(waits_for_a_peer_that_never_launches, 2) == [(None, None, 0)] * 2
