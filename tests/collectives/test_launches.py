"""What reaches NCCL."""

import itertools

import torch

from dualplane.config import SIZES
from tests.support.gpu import nccl
from tests.support.setups import on, simulated
from tests.support.tensors import assert_same

counts_launches = simulated("it keeps the list of launches")


def connect(ctx):
    ctx.all_reduce(torch.ones(1, device=ctx.device))


def launches_of(call, *args, **options):
    nccl.launches.clear()
    call(*args, **options)
    return list(nccl.launches)


def packs_small_tensors(ctx):
    connect(ctx)
    value = [torch.ones(4, device=ctx.device) for _ in range(100)]
    mixed = [*value, *(tensor.long() for tensor in value)]
    assert launches_of(ctx.broadcast, mixed) == [("broadcast from 0", 4800)]
    assert launches_of(ctx.all_gather, mixed) == [("all_gather", 4800)]
    assert launches_of(ctx.all_to_all, [mixed] * 2) == [("exchange", 9600)]
    assert launches_of(ctx.all_reduce, mixed) == [("SUM to None", 1600), ("SUM to None", 3200)]
    assert launches_of(ctx.broadcast, [value[0]] * 50) == [("broadcast from 0", 16)]


@counts_launches
@on("nccl-2")
def test_many_small_tensors_take_few_launches(ranks):
    ranks(packs_small_tensors)


def keeps_the_cpu_off_nccl(ctx):
    connect(ctx)
    value = {"host": torch.ones(1000), "n": 1, "empty": torch.ones(0, device=ctx.device)}
    for call in (ctx.broadcast, ctx.all_gather, ctx.gather, ctx.all_reduce, ctx.reduce):
        assert launches_of(call, value) == []
    before = ctx.stats()["control"]["bytes"]
    launches = launches_of(ctx.all_reduce, torch.ones(2000, device=ctx.device))
    assert max(nbytes for _, nbytes in launches) == SIZES.device_chunk
    assert ctx.stats()["control"]["bytes"] - before < 200


@counts_launches
@on("nccl-3")
def test_each_tensor_keeps_to_its_plane(ranks):
    ranks(keeps_the_cpu_off_nccl)


def message(ctx, number, count):
    tied = torch.arange(count, device=ctx.device) + number
    columns = torch.full((count, 2), number / 2, device=ctx.device).t()
    return {"tied": [tied, tied], "host": torch.full((count,), number), "columns": columns, "n": number}


def passes(ctx, value, out, is_async):
    """Rank 0's or rank 1's side of a message. Returns what gives the result."""
    result = ctx.recv(src=0, out=out, async_op=is_async) if ctx.rank else ctx.send(value, dst=1, async_op=is_async)
    return result.wait if is_async else lambda: result


def routes_messages(ctx):
    for count, *ends in itertools.product((3, 50_000), (False, True), (False, True)):
        value, before = message(ctx, 1, count), ctx.stats()
        result = passes(ctx, value, None, ends[ctx.rank])()
        moved = {plane: after["bytes"] - before[plane]["bytes"] for plane, after in ctx.stats().items()}
        assert moved["data"] == (0 if any(ends) else 16 * count)
        assert 24 * count <= moved["control"] + moved["data"] < 24 * count + 1000
        if ctx.rank:
            assert_same(result, value)
            assert result["tied"][0] is result["tied"][1]


@on("nccl-2")
def test_a_message_takes_nccl_only_if_both_ends_block(ranks):
    ranks(routes_messages)


def mixes_blocking_and_async_messages(ctx):
    kinds, pending = list(itertools.product((False, True), repeat=2)), []
    for number, ends in enumerate(itertools.chain(*itertools.product(kinds, repeat=2)) if ctx.rank < 2 else ()):
        value, out = message(ctx, number, 150), message(ctx, -1, 150) if number % 3 else None
        pending.append((passes(ctx, value, out, ends[ctx.rank]), value, out))
    for wait, value, out in reversed(pending):
        assert_same(result := wait(), value if ctx.rank else None)
        assert not (result and out) or result["columns"] is out["columns"]


@on("nccl-2", "nccl-3")
def test_blocking_and_async_messages_keep_their_order(ranks):
    ranks(mixes_blocking_and_async_messages)


def rings_beside_a_collective(ctx):
    connect(ctx)
    ahead, behind = (ctx.rank + 1) % ctx.world_size, (ctx.rank - 1) % ctx.world_size
    nccl.launches.clear()
    received = ctx.recv(src=behind, async_op=True)
    sent = ctx.send(message(ctx, ctx.rank, 500), dst=ahead, async_op=True)
    ctx.all_reduce(torch.ones(4, device=ctx.device))
    assert_same([received.wait(), sent.wait()], [message(ctx, behind, 500), None])
    assert nccl.launches == [("SUM to None", 16)]


@counts_launches
@on("nccl-2", "nccl-3")
def test_an_async_ring_launches_nothing(ranks):
    ranks(rings_beside_a_collective)
