"""Each call of the context, on every set-up."""

import collections
import dataclasses
import functools
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist

import dualplane as dp
from dualplane.context import communicator_of
from tests.support.setups import on
from tests.support.tensors import assert_fresh, assert_same, portrait

KINDS = ["bare", "inline", "long skeleton", "bulk", "mixed"]


def make(ctx, kind, seed):
    """A value that takes one of the ways that there are for a message."""
    device = torch.arange(3 + seed, device=ctx.device) + seed
    if kind == "bare":
        return {"seed": seed, "text": "é" * seed, "none": None}
    if kind == "inline":
        return (torch.tensor([seed], dtype=torch.int16), np.arange(seed))
    if kind == "long skeleton":
        return [list(range(seed, 700)), torch.tensor(seed)]
    if kind == "bulk":
        return [torch.arange(300.0 + seed), bytes([seed]) * 700]
    return {"device": [device, device.float().repeat(70)], "host": torch.arange(200.0) - seed, "seed": seed}


def delivers(ctx, async_op):
    """Ranks send different kinds of message in one call. With `async_op`, all calls are pending at once."""
    rank, size, checks = ctx.rank, ctx.world_size, []

    def expect(result, expected):
        checks.append((result.wait if async_op else lambda: result, expected))

    for turn in range(len(KINDS)):
        root = turn % size
        values = [make(ctx, KINDS[(turn + peer // 2) % len(KINDS)], peer) for peer in range(2 * size)]
        mine = values[rank]
        expect(ctx.broadcast(mine if rank == root else None, src=root, async_op=async_op), values[root])
        expect(ctx.all_gather(mine, async_op=async_op), values[:size])
        expect(ctx.gather(mine, dst=root, async_op=async_op), values[:size] if rank == root else None)
        expect(ctx.scatter(values[size:] if rank == root else None, src=root, async_op=async_op), values[size + rank])
        expect(ctx.all_to_all(values[rank : rank + size], async_op=async_op), values[rank : rank + size])
        expect(ctx.barrier(async_op=async_op), None)
    for result, expected in reversed(checks):
        assert_same(result(), expected)


@pytest.mark.parametrize("async_op", [False, True])
def test_values_are_delivered(ranks, async_op):
    ranks(delivers, async_op)


def reduces_in_the_background(ctx):
    size, total = ctx.world_size, sum(range(ctx.world_size))

    def value(number):
        return {
            "host": torch.full((300,), number),
            "device": torch.full((300,), number, device=ctx.device),
            "n": number,
        }

    handles = [
        ctx.all_reduce(value(ctx.rank), async_op=True),
        ctx.all_reduce(torch.full((300,), ctx.rank), op=dist.ReduceOp.MAX, async_op=True),
        ctx.reduce(value(ctx.rank), dst=size - 1, async_op=True),
        ctx.reduce_scatter([value(ctx.rank + dst) for dst in range(size)], async_op=True),
    ]
    assert ctx.all_reduce(1) == size
    expected = [value(total), torch.full((300,), size - 1), value(total) if ctx.rank == size - 1 else None]
    assert_same([handle.wait() for handle in handles], [*expected, value(total + size * ctx.rank)])
    assert handles[1].wait() is handles[1].wait()


def test_async_reductions_keep_program_order(ranks):
    ranks(reduces_in_the_background)


def is_pending_until_the_peer_comes(ctx):
    if ctx.rank == 0:
        handle = ctx.all_reduce(torch.ones(2), async_op=True)
        assert not handle.done()
        dist.barrier(ctx.control_group)
    else:
        dist.barrier(ctx.control_group)
        handle = ctx.all_reduce(torch.ones(2), async_op=True)
    assert handle.wait().tolist() == [ctx.world_size] * 2
    if ctx.device.type == "cuda":
        torch.cuda.synchronize()
    assert handle.done()


@on("shm-2", "gloo-2", "nccl-2")
def test_an_async_call_returns_before_the_peer_comes(ranks):
    ranks(is_pending_until_the_peer_comes)


def sends(ctx):
    ahead, behind = (ctx.rank + 1) % ctx.world_size, (ctx.rank - 1) % ctx.world_size
    handles = [ctx.send(make(ctx, kind, ctx.rank), dst=ahead, async_op=True) for kind in KINDS]
    assert ctx.all_reduce(1) == ctx.world_size  # pending sends hold up no collective
    for kind in KINDS:
        assert_same(ctx.recv(src=behind), make(ctx, kind, behind))
    assert [handle.wait() for handle in handles] == [None] * len(KINDS)
    received = ctx.recv(src=behind, async_op=True)
    assert ctx.send(make(ctx, "mixed", ctx.rank), dst=ahead) is None
    assert_same(received.wait(), make(ctx, "mixed", behind))


def test_messages_keep_their_order(ranks):
    ranks(sends)


def results_of_every_call(ctx, value):
    """What each call makes of a value that is the same on every rank, `broadcast` on its source aside."""
    size, ahead = ctx.world_size, (ctx.rank + 1) % ctx.world_size
    sent = ctx.send(value, dst=ahead, async_op=True)
    results = [ctx.recv(src=(ctx.rank - 1) % size), ctx.scatter([value] * size), *ctx.all_gather(value)]
    sent.wait()
    results += [*(ctx.gather(value) or ()), *ctx.all_to_all([value] * size)]
    shared = ctx.broadcast(value)
    assert (shared is value) == (ctx.rank == 0)
    return results if ctx.rank == 0 else [*results, shared]


def keeps_results_apart(ctx):
    leaf = torch.arange(1000.0, device=ctx.device).requires_grad_()
    value = {"history": leaf * 2, "slice": leaf.detach()[3:5], "host": torch.arange(4), "array": np.arange(3.0)}
    before = portrait(value)
    results = results_of_every_call(ctx, value)
    results += [ctx.all_reduce(value, op="max"), ctx.reduce_scatter([value] * ctx.world_size, op="min")]
    for index, result in enumerate(results):
        assert_same(result, value)
        assert_fresh(result, [value, *results[:index]])
        assert not np.shares_memory(result["array"], value["array"])
    assert portrait(value) == before
    assert not results[-1]["history"].requires_grad


def test_results_share_nothing_with_inputs_or_each_other(ranks):
    ranks(keeps_results_apart)


def keeps_ties_and_formats(ctx):
    weight = torch.arange(60.0, device=ctx.device).view(6, 10)
    image = weight.view(1, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    clip = weight.view(1, 3, 2, 2, 5).contiguous(memory_format=torch.channels_last_3d)
    value = [weight, weight.detach(), weight.t(), image, clip, torch.nn.Parameter(weight[0].clone())]
    for result in results_of_every_call(ctx, value):
        assert_same(result, value)
        assert result[0].data_ptr() == result[1].data_ptr() != result[2].data_ptr()
        assert (result[3].stride(), result[4].stride()) == (image.stride(), clip.stride())
        assert result[5].requires_grad
    total = ctx.all_reduce(value[:5])
    assert_same(total, [tensor * ctx.world_size for tensor in value[:5]])
    assert (total[3].stride(), total[4].stride()) == (image.stride(), clip.stride())


def test_ties_and_channels_last_are_kept(ranks):
    ranks(keeps_ties_and_formats)


class Interval:
    def __init__(self, low, high):
        self.low, self.high = low, high


@dataclasses.dataclass
class Config:
    width: int


Pair = collections.namedtuple("Pair", "left right")


@functools.cache
def register_interval():
    dp.register_type(Interval, lambda interval: [interval.low, interval.high], lambda plain: Interval(*plain))


def carries_own_types(ctx):
    register_interval()
    config = Config(3)
    config.extra = "kept"
    value = Pair(Interval(torch.ones(2, device=ctx.device), 5), config)
    for interval, config in results_of_every_call(ctx, value):
        assert_same(vars(interval), vars(value.left))
        assert (type(interval), type(config), vars(config)) == (Interval, Config, {"width": 3, "extra": "kept"})
    total = ctx.all_reduce(Pair(value.left, Config(1)))
    assert_same(vars(total.left), {"low": value.left.low * ctx.world_size, "high": 5 * ctx.world_size})
    assert total.right == Config(ctx.world_size)


@on("alone", "shm-3", "three-levels", "nccl-2")
def test_registered_types_and_dataclasses_travel_and_reduce(ranks):
    ranks(carries_own_types)


class Unknown:
    pass


def pickles_only_if_allowed(ctx):
    value = Unknown()
    value.tensor = torch.arange(500.0, device=ctx.device)
    with pytest.raises(dp.EncodeError, match="allow_pickle"):
        ctx.broadcast(value)
    with dp.CommContext(device="cpu" if value.tensor.is_cpu else None, allow_pickle=True) as lenient:
        for result in lenient.all_gather(value):
            assert type(result) is Unknown
            assert_same(result.tensor, value.tensor)
        return lenient.stats()["data"]["bytes"] >= value.tensor.nbytes


@on("shm-2", "nccl-2")
def test_pickled_objects_put_their_tensors_on_their_plane(ranks):
    assert ranks(pickles_only_if_allowed) == [ranks.setup.data_backend == "nccl"] * 2


def uses_groups_directly(ctx):
    pending = ctx.all_gather(torch.full((300,), ctx.rank), async_op=True)
    for group, device in ((ctx.control_group, "cpu"), (ctx.data_group, ctx.device), (None, "cpu"), (None, ctx.device)):
        assert (dist.get_rank(group), dist.get_world_size(group)) == (ctx.rank, ctx.world_size)
        dist.all_reduce(tensor := torch.ones(3, device=device), group=group)
        assert tensor.tolist() == [ctx.world_size] * 3
        assert ctx.all_reduce(tensor).tolist() == [ctx.world_size**2] * 3
    if ctx.world_size > 1 and ctx.rank < 2:
        (dist.recv if ctx.rank else dist.send)(torch.ones(1), 1 - ctx.rank, group=ctx.control_group)
    assert [tensor[-1].item() for tensor in pending.wait()] == list(range(ctx.world_size))
    return dist.get_backend(ctx.control_group), dist.get_backend(ctx.data_group)


def test_plain_torch_calls_work_beside_the_context(ranks):
    data = "nccl" if ranks.setup.data_backend == "nccl" else "gloo"
    assert set(ranks(uses_groups_directly)) == {("gloo", data)}


def splits(ctx):
    rank, size = ctx.rank, ctx.world_size
    members = list(range(rank % 2, size, 2))[::-1]
    with ctx.split(rank % 2, key=-rank) as half:
        assert (half.rank, half.world_size, half.device) == (members.index(rank), len(members), ctx.device)
        assert half.all_gather(rank) == dist.get_process_group_ranks(half.control_group) == members
        assert half.all_reduce(torch.full((300,), rank, device=ctx.device))[-1] == sum(members)
        assert ctx.all_reduce(1) == size
        with half.split("all", async_op=True).wait() as inner:
            assert inner.broadcast(rank) == members[0]
    rest = ctx.split(0 if rank else None)
    assert (rest is None) == (rank == 0)
    if rest is not None:
        with rest:
            assert rest.all_gather(rank) == list(range(1, size))
    assert ctx.all_gather(rank) == list(range(size))


@on("alone", "shm-3", "gloo-2", "two-hosts", "nccl-3")
def test_split_makes_contexts_with_ranks_of_their_own(ranks):
    ranks(splits)


def accounts(ctx):
    value = {"step": 3, "host": torch.zeros(1000), "device": torch.zeros(5000, device=ctx.device)}
    before, routes = ctx.stats(), ctx.explain(value)
    assert ctx.stats() == before
    ctx.broadcast(value)
    after = ctx.stats()
    spent = {plane: {key: after[plane][key] - before[plane][key] for key in after[plane]} for plane in after}
    return {route.path: (route.plane, route.bytes) for route in routes}, str(routes), spent


@on("shm-2", "gloo-2", "nccl-2", "staged-2")
def test_explain_and_stats_tell_the_plane(ranks):
    nccl = ranks.setup.data_backend == "nccl"
    for routes, table, spent in ranks(accounts):
        assert routes["value['device']"] == ("data" if nccl else "control", 20000)
        assert routes["value['host']"] == ("control", 4000)
        assert routes["value['step']"][0] == "control"
        assert "value['device']" in table and "20,000" in table
        assert (spent["control"]["calls"], spent["data"]["calls"], spent["data"]["bytes"]) == (1, nccl, 20000 * nccl)
        assert 0 < spent["control"]["bytes"] - (4000 if nccl else 24000) < 300
        assert spent["control"]["seconds"] > 0 and (spent["data"]["seconds"] > 0) == nccl


def profiles(ctx):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        ctx.all_reduce(torch.ones(2))
        ctx.broadcast(1, async_op=True).wait()
        ctx.recv(src=0) if ctx.rank else ctx.send(1, dst=1)
    return [event.name for event in profile.events() if event.name.startswith("dualplane.")]


@on("shm-2")
def test_calls_show_in_the_profiler(ranks):
    common = ["dualplane.all_reduce", "dualplane.broadcast"]
    assert ranks(profiles) == [[*common, "dualplane.send"], [*common, "dualplane.recv"]]


def hosts_of(ctx):
    return communicator_of(ctx).hosts


@pytest.mark.parametrize(
    ("setup", "hosts"),
    [
        ("shm-3", ((0, 1, 2),)),
        ("gloo-2", ((0,), (1,))),
        ("two-hosts", ((0, 3), (1, 2, 4))),
        ("three-levels", ((0, 2), (1,), (3,))),
    ],
)
def test_ranks_find_who_shares_their_host(ranks, hosts):
    assert set(ranks(hosts_of)) == {hosts}


def receives_from_itself(ctx):
    first, second, third = (ctx.recv(src=ctx.rank, async_op=True) for _ in range(3))
    assert not first.done()
    ctx.send(1, dst=ctx.rank)
    ctx.send(2, dst=ctx.rank)
    assert (second.wait(), first.wait(), third.done()) == (2, 1, False)
    with pytest.raises(dp.MismatchError, match="from itself"):
        third.wait()
    ctx.send(3, dst=ctx.rank)
    assert ctx.recv(src=ctx.rank) == 3


@on("alone")
def test_receives_from_oneself_are_met_in_program_order(ranks):
    ranks(receives_from_itself)


def calls_under_a_transform(ctx):
    for call in (ctx.all_reduce, ctx.all_gather):
        with pytest.raises(dp.EncodeError):
            torch.func.vmap(call)(torch.ones(2, 2))
    assert ctx.all_reduce(1) == ctx.world_size


@on("shm-3")
def test_a_tensor_under_a_transform_is_refused_and_the_context_lives(ranks):
    ranks(calls_under_a_transform)


def calls_in_compiled_code(ctx):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    @torch.compile(backend=backend)
    def step(x):
        ctx.send(x * 2, dst=ctx.rank)
        return ctx.all_reduce({"x": ctx.recv(src=ctx.rank)})["x"] + 1

    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always", UserWarning)
        assert step(torch.ones(2)).tolist() == [2 * ctx.world_size + 1] * 2
    assert graphs and not [str(one.message) for one in complaints if "Dynamo" in str(one.message)]


@on("shm-2")
def test_torch_compile_does_not_trace_into_a_call(ranks):
    ranks(calls_in_compiled_code)
