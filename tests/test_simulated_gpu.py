"""The simulated GPU objects to each mistake that it claims to, and not to the same program without the mistake."""

import contextlib
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from dualplane.testing._processes import run_ranks
from tests.support.failures import play, results
from tests.support.gpu import faults, keep_busy, no_host_wait, own_gpu
from tests.support.setups import SETUPS, Pool, simulated
from tests.support.stock_programs import PROGRAMS, pipeline_parallelism

pytestmark = simulated("these are its own rules")


@pytest.fixture(scope="module")
def alone():
    with contextlib.closing(Pool(SETUPS["nccl-1"])) as pool:
        yield pool


def rules_broken():
    return "\n".join(fault.splitlines()[0] for fault in faults.take())


def ones(ctx):
    return torch.ones(8, device=ctx.device)


def read_on_another_stream(ctx, is_right):
    x, side = ones(ctx), torch.cuda.Stream()
    if is_right:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.sum().item()


def start_reading_on_another_stream(x):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.sum()
    return side


def write_while_another_stream_reads(ctx, is_right):
    side = start_reading_on_another_stream(x := ones(ctx))
    if is_right:
        torch.cuda.current_stream().wait_stream(side)
    x.zero_()
    torch.cuda.synchronize()


def free_while_another_stream_reads(ctx, is_right):
    side = start_reading_on_another_stream(x := ones(ctx))
    if is_right:
        x.record_stream(side)
    del x
    torch.cuda.synchronize()


def read_before_nccl_has_finished(ctx, is_right):
    work = dist.all_reduce(x := ones(ctx), async_op=True)
    if is_right:
        work.wait()
    x.sum().item()


def reuse_a_pinned_source(ctx, is_right):
    host = torch.ones(8).pin_memory()
    ones(ctx).copy_(host, non_blocking=True)
    if is_right:
        torch.cuda.synchronize()
    host.zero_()
    torch.cuda.synchronize()


def reuse_a_pinned_source_behind_torchs_back(ctx, is_right):
    host = torch.ones(8).pin_memory()
    array = host.numpy()
    ones(ctx).copy_(host, non_blocking=True)
    if is_right:
        torch.cuda.synchronize()
    array[:] = 0
    torch.cuda.synchronize()


def read_a_pinned_target(ctx, is_right):
    host = ones(ctx).to("cpu", non_blocking=True)
    if is_right:
        torch.cuda.synchronize()
    assert host.eq(1).all() == is_right
    torch.cuda.synchronize()


def wait_on_the_host(ctx, is_right):
    with no_host_wait():
        total = ones(ctx).sum()
        if not is_right:
            total.item()


def launch_from_a_helper_thread(ctx, is_right):
    dist.all_reduce(x := ones(ctx))
    if is_right:
        dist.all_reduce(x)
    else:
        with ThreadPoolExecutor() as helper:
            helper.submit(dist.all_reduce, x).result()


def wait_during_a_capture(ctx, is_right):
    event = torch.cuda.current_stream().record_event()
    with torch.cuda.graph(torch.cuda.CUDAGraph()), contextlib.suppress(RuntimeError):
        if not is_right:
            event.synchronize()


MISTAKES = {
    read_on_another_stream: "reads memory that another stream may be using",
    write_while_another_stream_reads: "writes memory that another stream may be using",
    free_while_another_stream_reads: "32 bytes were freed while another stream may still be using them",
    read_before_nccl_has_finished: "reads memory that another stream may be using",
    reuse_a_pinned_source: "touches pinned memory",
    reuse_a_pinned_source_behind_torchs_back: "pinned memory was written",
    read_a_pinned_target: "touches pinned memory",
    wait_on_the_host: "the host waits for the GPU",
    launch_from_a_helper_thread: "a launch from a helper thread",
    wait_during_a_capture: "during the capture of a CUDA graph",
}


@pytest.mark.parametrize("program", MISTAKES)
def test_a_mistake_on_one_rank_is_found(alone, program):
    alone(program, True)
    assert rules_broken() == ""
    alone(program, False)
    assert MISTAKES[program] in rules_broken()


def _ask_for_what_is_refused(ctx):
    x = ones(ctx)
    refusals = [
        (lambda: dist.all_reduce(x.cpu(), group=ctx.data_group), "must be CUDA"),
        (lambda: dist.all_reduce(x.to_sparse(), group=ctx.data_group), "must be CUDA and dense"),
        (lambda: dist.broadcast(x[::2], 0), "must be contiguous"),
        (lambda: dist.broadcast(x.to(torch.int16), 0), "data type is not supported"),
        (lambda: dist.all_reduce(x.int(), dist.ReduceOp.BAND), "Cannot use ReduceOp.BAND"),
        (lambda: x + torch.ones(8), "on the same device"),
        (x.numpy, "can't convert cuda"),
        (lambda: x.cfloat().conj().record_stream(torch.cuda.Stream()), "Expected Tensor but got None"),
    ]
    for call, message in refusals:
        with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
            call()


def test_what_cuda_and_nccl_refuse_is_refused(alone):
    alone(_ask_for_what_is_refused)


def _launch_on_two_groups(ctx, is_right):
    groups = [dist.group.WORLD, ctx.data_group]
    for group in groups:
        dist.all_reduce(ones(ctx), group=group)
    for group in groups if is_right or ctx.rank == 0 else reversed(groups):
        with contextlib.suppress(RuntimeError):
            dist.all_reduce(ones(ctx), group=group)
    torch.cuda.synchronize()
    ctx.barrier()


def _launch_two_sizes(ctx, is_right):
    dist.all_reduce(ones(ctx))
    dist.all_reduce(ones(ctx)[: 8 if is_right else 4 + ctx.rank])
    torch.cuda.synchronize()
    ctx.barrier()


@pytest.mark.parametrize(
    ("program", "rule"),
    [(_launch_on_two_groups, "ranks launch in different orders"), (_launch_two_sizes, "launches differ")],
)
def test_ranks_that_launch_differently_are_found(program, rule):
    results(play(program, 2, True))
    assert rules_broken() == ""
    play(program, 2, False)
    assert rule in rules_broken()


def _abort_pending_work():
    torch.cuda.set_device(int(os.environ["RANK"]) % torch.cuda.device_count())
    dist.init_process_group("nccl")
    dist.all_reduce(x := torch.ones(8, device="cuda"))
    torch.cuda.synchronize()
    if dist.get_rank() == 0:
        dist.all_reduce(x)
        dist.group.WORLD.abort()
    return x.isnan().all().item()


def test_an_abort_leaves_garbage():
    assert results(run_ranks(_abort_pending_work, 2)) == [True, False]


def _race_on_purpose(seed):
    """Which of two streams that nothing orders has finished first, time after time."""
    os.environ["SIMULATED_GPU_SEED"] = str(seed)
    streams, order = [torch.cuda.Stream(), torch.cuda.Stream()], []
    keep_busy(0.2)
    for index, stream in enumerate(streams):
        stream.wait_stream(torch.cuda.current_stream())
        for _ in range(10):
            stream.enqueue(lambda index=index: order.append(index))
    is_pending = not order
    torch.cuda.synchronize()
    return is_pending, order


def test_work_finishes_later_and_in_an_order_that_depends_on_the_seed():
    (is_pending, first), (_, second) = (results(run_ranks(_race_on_purpose, 1, seed))[0] for seed in (1, 2))
    assert is_pending
    assert sorted(first) == sorted(second) == [0] * 10 + [1] * 10
    assert first != second


def _free_under_a_running_kernel(ctx):
    """As FSDP frees a layer's weights, right behind the last kernel that reads them."""
    storage = ones(ctx).untyped_storage()
    has_started = threading.Event()
    sizes = []

    def kernel():
        has_started.set()
        time.sleep(0.05)
        sizes.append(storage.nbytes())

    torch.cuda.current_stream().enqueue(kernel)
    has_started.wait()
    storage.resize_(0)
    torch.cuda.synchronize()
    return sizes


def test_a_kernel_that_is_running_keeps_its_memory(alone):
    assert alone(_free_under_a_running_kernel) == [[32]]


def _run_on_stock_nccl(program):
    device = own_gpu()
    dist.init_process_group("nccl", device_id=device if program is pipeline_parallelism else None)
    program(device)
    dist.barrier()
    return "done"


@pytest.mark.parametrize("program", PROGRAMS)
def test_stock_programs_run_on_stock_nccl(program):
    assert results(run_ranks(_run_on_stock_nccl, 2, program)) == ["done"] * 2
