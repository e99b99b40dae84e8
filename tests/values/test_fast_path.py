"""The fast path: it is taken, gives what the general path gives, and yields to it whenever any rank needs that."""

import contextlib
import functools
import itertools
import os
import random
import signal
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

import dualplane as dp
from dualplane.collectives.fast_path import MISSED
from dualplane.config import SIZES
from dualplane.context import communicator_of
from dualplane.memory.kernels import KERNELS
from tests.support.failures import assert_blames, caught, play, results, until
from tests.support.setups import on
from tests.support.tensors import assert_fresh, assert_same

ONE_HOST = ("shm-2", "shm-pair", "shm-3")
DTYPES = sorted({dtype for dtype, _ in KERNELS}, key=str)
METRICS = {"step": 12, "loss": 0.25, "lrs": [0.1, 0.01], "phase": "train", "done": None}


@contextlib.contextmanager
def general_calls(ctx):
    """Yields the names of the calls that take the general path in the block."""
    comm = communicator_of(ctx)
    names = []
    run = comm.run
    comm.run = lambda call, *args: (names.append(call.__name__), run(call, *args))[1]
    try:
        yield names
    finally:
        del comm.run


def share_of(rank, count, dtype):
    """Floats of all sizes, whose sums and products round, and integers that overflow."""
    draw = torch.Generator().manual_seed(1000 * rank + count)
    if dtype.is_floating_point:
        return torch.randn(count, generator=draw, dtype=torch.float64).mul_(3).sinh_().to(dtype)
    return torch.randint(-(2**62), 2**62, (count,), generator=draw).to(dtype)


def reduced_by_torch(shares, op):
    kernel = {"sum": torch.add, "mean": torch.add, "prod": torch.mul, "min": torch.minimum, "max": torch.maximum}[op]
    dtype = shares[0].dtype
    total = functools.reduce(kernel, [share.float() if dtype is torch.bfloat16 else share for share in shares])
    return (total / len(shares) if op == "mean" else total).to(dtype)


def counts_around_the_thresholds(dtype):
    edges = [nbytes // dtype.itemsize for nbytes in (40, SIZES.offer // 2, SIZES.offer, 9 * SIZES.piece)]
    return [1, *edges, *(edge + 1 for edge in edges)]


def takes_no_other_path(ctx):
    ctx.barrier()  # behind any async call of an earlier test
    x = torch.full((3, 5), float(ctx.rank))
    total = sum(range(ctx.world_size))
    before = ctx.stats()["control"]
    with general_calls(ctx) as general:
        assert ctx.barrier() is None
        assert ctx.all_gather(METRICS, timeout=20) == [METRICS] * ctx.world_size
        assert ctx.broadcast(None if ctx.rank else METRICS) == METRICS
        assert ctx.all_reduce(ctx.rank) == total
        assert ctx.all_reduce(ctx.rank == 1, op="any") is True
        assert_same(ctx.all_reduce(x, op=dist.ReduceOp.SUM), torch.full((3, 5), float(total)))
        assert ctx.broadcast(x, src=1, out=x) is x
        assert_same(x, torch.ones(3, 5))
        assert communicator_of(ctx).barrier(flag=ctx.rank == 0)
    after = ctx.stats()["control"]
    assert general == []
    assert after["calls"] == before["calls"] + 8
    assert after["bytes"] > before["bytes"] + x.nbytes
    assert after["seconds"] > before["seconds"]


@on(*ONE_HOST)
def test_the_commonest_calls_take_it_and_are_counted(ranks):
    ranks(takes_no_other_path)


def reduces_as_torch_does(ctx):
    ctx.barrier()
    for dtype, op in itertools.product(DTYPES, ("sum", "mean", "prod", "min", "max")):
        is_widened = not dtype.is_floating_point and (op == "mean" or (op in ("sum", "prod") and dtype.itemsize < 8))
        for count in () if is_widened else counts_around_the_thresholds(dtype)[:: 1 if op == "sum" else 4]:
            shares = [share_of(rank, count, dtype) for rank in range(ctx.world_size)]
            expected = reduced_by_torch(shares, op)
            mine = shares[ctx.rank]
            out = torch.empty_like(mine)
            with general_calls(ctx) as general:
                fresh = ctx.all_reduce(mine, op=op)
                assert ctx.all_reduce(mine, op=op, out=out) is out
                [listed] = ctx.all_reduce([mine], op=op)
                assert ctx.all_reduce(mine, op=op, out=mine) is mine
            assert general == ["all_reduce"]
            assert_fresh(fresh, mine)
            assert_same([fresh, out, listed, mine], [expected] * 4, f"the {op} of {count} {dtype}")


@on(*ONE_HOST)
def test_both_paths_reduce_to_the_bits_of_torch_from_left_to_right(ranks):
    ranks(reduces_as_torch_does)


def keeps_nan(ctx):
    for dtype, op, holder in itertools.product((torch.float32, torch.bfloat16), ("min", "max"), range(ctx.world_size)):
        x = torch.ones(300, dtype=dtype)
        x[::7] = torch.nan if ctx.rank == holder else 0
        assert ctx.all_reduce(x, op=op).isnan().tolist() == [index % 7 == 0 for index in range(300)]


@on("shm-3")
def test_a_nan_on_any_rank_wins_a_min_or_max(ranks):
    ranks(keeps_nan)


def broadcasts_at_any_address(ctx):
    for count, src in itertools.product(counts_around_the_thresholds(torch.int16), (0, ctx.world_size - 1)):
        memory = bytearray(2 * count + 2)
        x = torch.frombuffer(memory, dtype=torch.int16, count=count, offset=1)
        x.copy_(share_of(ctx.rank, count, torch.int16))
        assert ctx.broadcast(x, src=src, out=x) is x
        assert_same(x, share_of(src, count, torch.int16))
        assert memory[0] == memory[-1] == 0


@on(*ONE_HOST)
def test_a_broadcast_fills_its_tensor_and_nothing_around_it(ranks):
    ranks(broadcasts_at_any_address)


def delivers_new_tensors(ctx):
    """Ranks may bring tensors of any sizes, or plain values in their place."""
    ctx.barrier()
    counts = counts_around_the_thresholds(torch.float64)
    for turn, dtype in itertools.product(range(len(counts) + 1), (torch.float64, torch.bool)):
        values = [share_of(rank, counts[(turn + rank) % len(counts)], dtype)[None] for rank in range(ctx.world_size)]
        if turn == len(counts):
            values[0] = METRICS
            values[1] = values[1][0, 0]
        mine = values[ctx.rank]
        with general_calls(ctx) as general:
            gathered = ctx.all_gather(mine)
            received = ctx.broadcast(mine, src=1)
        assert general == []
        assert_same([gathered, received], [values, values[1]])
        assert_fresh([gathered, None if ctx.rank == 1 else received], mine)
        assert (received is mine) == (ctx.rank == 1)


@on(*ONE_HOST)
def test_tensors_arrive_with_no_out(ranks):
    ranks(delivers_new_tensors)


def mixes_the_paths(ctx):
    """At each step every rank draws its own way to make the same call."""
    steps = random.Random(0)
    ways = random.Random(ctx.rank)
    for _ in range(300):
        count = steps.choice([1, 30, 700])
        src = steps.randrange(ctx.world_size)
        shares = [share_of(rank, count, torch.float32) for rank in range(ctx.world_size)]
        way = ways.choice(["plain"] * 4 + ["strided", "neg", "async", "parameter"])
        mine = shares[ctx.rank].clone()
        x = {"strided": mine.repeat_interleave(2)[::2], "neg": torch._neg_view(-mine)}.get(way, mine)
        x = torch.nn.Parameter(x) if way == "parameter" else x
        value = [ctx.rank] * count
        call, expected = steps.choice(
            [
                (functools.partial(ctx.all_reduce, x, out=x), reduced_by_torch(shares, "sum")),
                (functools.partial(ctx.broadcast, x, src=src, out=x), shares[src]),
                (functools.partial(ctx.all_gather, value), [[rank] * count for rank in range(ctx.world_size)]),
                (functools.partial(ctx.all_reduce, 2**70 if ctx.rank == src else 0), 2**70),
                (functools.partial(ctx.all_gather, x.detach()), shares),
                (functools.partial(ctx.broadcast, x.detach(), src=src), shares[src]),
                (ctx.barrier, None),
            ]
        )
        result = call(async_op=True).wait() if way == "async" else call()
        assert_same(result.detach() if result is x else result, expected)


@on(*ONE_HOST)
def test_ranks_need_not_take_the_same_path(ranks):
    ranks(mixes_the_paths)


def changes_nothing_in_a_mismatch(ctx):
    x = torch.ones(2, 3)
    is_odd = ctx.rank == 1
    for odd in [
        {"op": "max"},
        {"value": x.view(3, 2), "out": x.view(3, 2)},
        {"value": x.view(torch.int32), "out": None},
        {"out": torch.ones(6)},
        {"out": x.double()},
        {"op": 0},
        {"timeout": True},
        {"timeout": -1},
        {"timeout": float("nan")},
    ]:
        with pytest.raises(dp.MismatchError, match=f"call {communicator_of(ctx).executor.issued + 1}"):
            ctx.all_reduce(**{"value": x, "out": x} | (odd if is_odd else {}))
    for src in (1, True, 0.0, -1, ctx.world_size):
        for call in (functools.partial(ctx.broadcast, x, out=x), functools.partial(ctx.broadcast, "text")):
            with pytest.raises(dp.MismatchError, match="src="):
                call(src=src if is_odd else 0)
    with pytest.raises(dp.MismatchError, match=r"test_fast_path\.py"):
        ctx.barrier() if is_odd else ctx.all_gather(None)
    with pytest.raises(dp.MismatchError), communicator_of(ctx).labelled("mine" if is_odd else ""):
        ctx.barrier()
    assert x._version == 0
    assert_same(x, torch.ones(2, 3))


@on("shm-3")
def test_a_mismatch_has_the_general_path_s_error_and_changes_nothing(ranks):
    ranks(changes_nothing_in_a_mismatch)


def minds_overlaps_and_autograd(ctx):
    memory = torch.arange(1001.0)
    ctx.all_reduce(memory[:-1], out=memory[1:])
    assert_same(memory[1:], torch.arange(1000.0) * ctx.world_size)

    for call in (ctx.all_reduce, functools.partial(ctx.broadcast, src=1)):
        saved = torch.ones(4)
        loss = (torch.ones(4, requires_grad=True) * saved).sum()
        call(saved, out=saved)
        is_written = call == ctx.all_reduce or ctx.rank != 1
        with pytest.raises(RuntimeError, match="inplace") if is_written else contextlib.nullcontext():
            loss.backward()

    with torch.inference_mode():
        made_for_inference = torch.ones(4)
    assert_same(ctx.all_reduce(made_for_inference, out=made_for_inference), torch.ones(4) * ctx.world_size)
    assert not ctx.all_reduce(torch.ones(4, requires_grad=True) * 2).requires_grad


@on("shm-pair")
def test_an_overlapping_out_is_safe_and_autograd_hears_of_writes(ranks):
    ranks(minds_overlaps_and_autograd)


def leaks_no_references(ctx):
    x = torch.ones(4)
    sparse = x.to_sparse()
    calls = communicator_of(ctx).fast_calls
    watched = [x, sparse, x.dtype, MISSED, METRICS]

    def make_calls():
        for _ in range(50):
            ctx.all_reduce(x, op="max")
            ctx.broadcast(x, out=x)
            ctx.all_gather(METRICS if ctx.rank else x)
            ctx.broadcast(x)
            assert calls.all_reduce(sparse, "sum", None, None) is MISSED
            assert calls.broadcast(x, ctx.rank, None) is MISSED
        return [sys.getrefcount(each) for each in watched], sys.getallocatedblocks()

    make_calls()
    (first, blocks), (second, later_blocks) = make_calls(), make_calls()
    assert first == second
    assert later_blocks - blocks < 50


@on("shm-pair")
def test_hits_and_misses_leak_nothing(ranks):
    ranks(leaks_no_references)


def lets_threads_run(ctx):
    """Rank 1 comes only once rank 0's other thread has seen its main thread wait, and has been refused a turn."""
    side = ctx.split(0)
    if ctx.rank == 1:
        side.barrier()
        return ctx.barrier()
    seen = []

    def watch():
        while communicator_of(ctx).executor.running != "barrier":
            time.sleep(0.001)
        seen.append(caught(ctx.barrier))
        side.barrier()

    thread = threading.Thread(target=watch)
    thread.start()
    ctx.barrier()
    thread.join()
    assert "another thread" in str(seen[0])


def test_a_wait_releases_the_gil_and_keeps_its_turn():
    dp.testing.spawn(lets_threads_run, 2, timeout=30)


def is_interrupted_after_a_miss(ctx):
    """As if a signal's handler had raised between the miss and the general path, and the program had gone on."""
    calls = communicator_of(ctx).fast_calls
    for _ in range(3 if ctx.rank == 1 else 0):
        assert calls.all_gather("barrier", "", b"", False, None) is MISSED
    assert ctx.all_gather(ctx.rank) == [0, 1, 2]
    assert ctx.all_reduce(1) == 3


@on("shm-3")
def test_a_miss_that_no_call_follows_leaves_the_ranks_in_step(ranks):
    ranks(is_interrupted_after_a_miss)


def _closes_in_mid_call(ctx, wrap, has_left):
    """As a handler of preemption does. Rank 1 comes once rank 0 has left, and finds its offer or its handshake."""
    value = wrap(torch.ones(1 << 20))
    ctx.barrier()
    if ctx.rank == 0:
        signal.signal(signal.SIGALRM, lambda *_: ctx.close())
        signal.setitimer(signal.ITIMER_REAL, 0.1)
    else:
        until(has_left.exists)
    error = caught(ctx.all_reduce, value)
    has_left.touch()
    return error


@pytest.mark.parametrize("wrap", [torch.clone, torch.Tensor.numpy], ids=["fast", "general"])
def test_a_rank_that_closes_in_the_middle_of_a_call_is_known_to_have_left(wrap, tmp_path):
    own, peers = dp.testing.spawn(_closes_in_mid_call, 2, wrap, tmp_path / "left", timeout=60)
    assert "this CommContext is closed" in str(own)
    assert_blames(peers, dp.PeerLostError, [0], "left")


def _struck_in_a_stream(ctx, call, strike):
    """A stream has no Python in it, so the blow comes from a timer, in one of endless calls."""
    x = torch.zeros(8 << 20)
    pids = ctx.all_gather(os.getpid())
    if ctx.rank == 1:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.2, os.kill, (pids[1], strike)).start()
    with pytest.raises((dp.DualplaneError, KeyboardInterrupt)) as info:
        while True:
            getattr(ctx, call)(x, out=x, timeout=2 if strike == signal.SIGSTOP else 60)
    if ctx.rank == 0 and strike == signal.SIGSTOP:
        os.kill(pids[1], signal.SIGKILL)
    if ctx.rank == 1:
        raise info.value
    return info.value


@pytest.mark.parametrize(
    ("call", "strike", "kind"),
    [
        ("all_reduce", signal.SIGKILL, dp.PeerLostError),
        ("broadcast", signal.SIGINT, dp.RemoteError),
        ("all_reduce", signal.SIGSTOP, dp.CommTimeoutError),
    ],
)
def test_a_rank_that_is_struck_in_a_stream_is_named(call, strike, kind):
    for error in results(play(_struck_in_a_stream, 3, call, strike)[::2]):
        assert_blames(error, kind, [1])
