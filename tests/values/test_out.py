"""out=: written in place, whatever it overlaps, and not at all unless it fits on every rank."""

import contextlib

import numpy as np
import pytest
import torch

import dualplane as dp
from dualplane.context import codec_of
from tests.support.setups import on
from tests.support.tensors import assert_same, portrait

PLANES = ("alone", "shm-pair", "shm-3", "gloo-2", "nccl-3", "cuda-staged")


def ramp(ctx, count, factor):
    return torch.arange(float(count), device=ctx.device) * factor


def stands_in_the_result(ctx):
    total = sum(range(1, ctx.world_size + 1))
    for count in (4, 300):
        value = {"a": ramp(ctx, count, ctx.rank + 1), "n": 1, "b": [torch.ones(count)]}
        for call, factor in ((ctx.all_reduce, total), (ctx.broadcast, 1)):
            canvas = torch.full((count, 3), -1.0, device=ctx.device)
            with torch.inference_mode():
                frozen = torch.zeros(count)
            out = {"b": [frozen], "a": canvas[:, 1], "n": None}
            result = call(value, out=out)
            assert result["a"] is out["a"] and result["b"][0] is frozen and result["n"] == frozen[0] > 0
            assert canvas.t().tolist() == [[-1] * count, ramp(ctx, count, factor).tolist(), [-1] * count]
        with torch.inference_mode():
            frozen = [ramp(ctx, count, ctx.rank + 1), ramp(ctx, count, ctx.rank + 1).double()]
            pending = ctx.all_reduce(frozen, async_op=True)
        assert_same(pending.wait(), ctx.all_reduce(frozen, out=frozen))
        assert ctx.all_reduce(frozen[0], op="max", out=frozen[0]).tolist() == ramp(ctx, count, total).tolist()
        weight = torch.nn.Parameter(ramp(ctx, count, ctx.rank + 1))
        assert ctx.all_reduce(weight, out=weight, async_op=True).wait() is weight
        assert weight.requires_grad and weight.tolist() == ramp(ctx, count, total).tolist()


def test_the_tensors_of_out_stand_in_the_result(ranks):
    ranks(stands_in_the_result)


OVERLAPS = {
    "itself": lambda x: ([x], [x]),
    "shifted": lambda x: ([x[:-3]], [x[3:]]),
    "transposed": lambda x: ([(square := x.view(int(len(x) ** 0.5), -1))], [square.t()]),
    "swapped": lambda x: (list(x.chunk(2)), list(x.chunk(2))[::-1]),
    "tied": lambda x: ([x, x], [x, x]),
    "tied to one": lambda x: ([x, x], [x, torch.zeros_like(x)]),
    "a part and the whole": lambda x: ([x[:3], x], [x[:3], x]),
    "interleaved": lambda x: ([x[::2], x[1::2]], [x[1::2], x[::2]]),
}


def overlaps(ctx):
    total = sum(range(1, ctx.world_size + 1))
    for name, arrange in OVERLAPS.items():
        for count in (4, 256):
            for call, factor in ((ctx.all_reduce, total), (ctx.broadcast, 1)):
                value, out = arrange(ramp(ctx, count, ctx.rank + 1))
                call(value, out=out)
                assert_same(out, arrange(ramp(ctx, count, factor))[0], f"{call.__name__} of {count}, {name}")


@on(*PLANES)
def test_out_may_overlap_the_input_in_any_way(ranks):
    ranks(overlaps)


def overlaps_across_kinds(ctx):
    """A leaf that is reduced in a later run, or is an array, is still read before `out` is written."""
    size = ctx.world_size
    for count in (4, 200):
        memory = torch.ones(count)
        bits = memory.view(torch.int32).clone()
        result = ctx.all_reduce([memory, memory.view(torch.int32), memory.numpy()], op="max", out=[memory, bits, None])
        assert_same(result, [torch.ones(count), torch.ones(count).view(torch.int32), np.ones(count, np.float32)])
        result = ctx.all_reduce([memory, memory.numpy()], out=[memory, None])
        assert [leaf[-1] for leaf in result] == [size, size]


@on("shm-3")
def test_out_may_overlap_leaves_of_other_kinds(ranks):
    ranks(overlaps_across_kinds)


def misfits(ctx):
    def zeros(*shape, dtype=None):
        return torch.zeros(shape, dtype=dtype, device=ctx.device)

    value = {"a": zeros(200) + 1, "b": zeros(2, 3) + 1}
    for wrong in (zeros(3, 2), zeros(2, 3, dtype=torch.int32), zeros(3).expand(2, 3), None, np.zeros((2, 3), "f4")):
        for call in (ctx.all_reduce, ctx.broadcast):
            out = {"a": zeros(200), "b": wrong if ctx.rank == ctx.world_size - 1 else zeros(2, 3)}
            before = portrait(out)
            with pytest.raises(dp.MismatchError, match=r"\['b'\]"):
                call(value, out=out)
            assert portrait(out) == before
    for call in (ctx.all_reduce, ctx.broadcast):
        for out, path in (({"a": zeros(200)}, "b"), ({"a": zeros(200), "b": zeros(2, 3), "c": zeros(1)}, "c")):
            with pytest.raises(dp.MismatchError, match=rf"\['{path}'\]"):
                call(value, out=out)
        if codec_of(ctx).placement.holds(value["a"]):
            with pytest.raises(dp.MismatchError, match=r"\['a'\]"):
                call(value, out={"a": torch.zeros(200), "b": zeros(2, 3)})
    with pytest.raises(dp.MismatchError, match="float64"):
        ctx.all_reduce(counts := zeros(2, dtype=torch.int64), op="mean", out=counts)
    with pytest.raises(dp.MismatchError, match="writable"):
        ctx.all_reduce(np.ones(2), out=np.broadcast_to(0.0, 2))
    with pytest.raises(dp.MismatchError, match=r"out is float32\[\], but the result has float there"):
        ctx.all_reduce(1.0, out=zeros())
    assert ctx.all_reduce(1) == ctx.world_size


@on("alone", "shm-3", "three-levels", "nccl-2")
def test_an_out_that_does_not_fit_is_left_alone(ranks):
    ranks(misfits)


def tells_autograd(ctx):
    for call in (ctx.all_reduce, ctx.broadcast):
        saved = torch.ones(3, device=ctx.device)
        loss = (torch.ones(3, device=ctx.device, requires_grad=True) * saved).sum()
        call(torch.zeros(3, device=ctx.device), out=saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@on("shm-2", "nccl-2")
def test_autograd_hears_of_the_writes(ranks):
    ranks(tells_autograd)


def one_place_for_two_results(ctx):
    buffer = torch.zeros(6, device=ctx.device)
    value = {"a": buffer[:4] + 1, "b": buffer[:4] + 2}
    for a, b in [(buffer[:4], buffer[2:]), (buffer[:4], buffer[:4]), (buffer[:4], buffer[1:5])]:
        out = {"a": a, "b": b if ctx.rank == ctx.world_size - 1 else b.clone()}
        for call in (ctx.all_reduce, ctx.broadcast):
            with pytest.raises(dp.MismatchError, match=r"\['b'\] (overlap|is tied)"):
                call(value, out=out)
    sent = ctx.send(value, dst=(ctx.rank + 1) % ctx.world_size, async_op=True)
    with pytest.raises(dp.MismatchError, match=r"out\['a'\] and out\['b'\] overlap"):
        ctx.recv(src=(ctx.rank - 1) % ctx.world_size, out={"a": buffer[:4], "b": buffer[2:]})
    with contextlib.suppress(dp.MismatchError):
        sent.wait()
    array = np.zeros(6)
    for call in (ctx.all_reduce, ctx.broadcast):
        with pytest.raises(dp.MismatchError, match="overlap"):
            call([np.ones(4), np.zeros(4)], out=[array[:4], array[2:]])
    assert buffer.tolist() == array.tolist() == [0] * 6


@on("alone", "shm-3", "nccl-2")
def test_one_place_cannot_hold_two_results(ranks):
    ranks(one_place_for_two_results)


def pooled_arrays_overlap(ctx):
    def with_views(flat):
        return {"early": [np.zeros(1) for _ in range(16)], "flat": flat, "views": [flat[:0], flat[:4], flat[2:6]]}

    for count in (6, 2000):  # The flat array is pooled like its views, or not.
        mine = with_views(np.arange(count) + ctx.rank)
        apart = {**mine, "views": [view.copy() for view in mine["views"]]}
        out = with_views(np.zeros(count, int))
        refusal = r"out\['flat'\] and out\['views'\]\[1\] overlap"
        with pytest.raises(dp.MismatchError, match=refusal):
            ctx.broadcast(apart, out=out)
        sent = ctx.send(mine, dst=(ctx.rank + 1) % ctx.world_size, async_op=True)
        with pytest.raises(dp.MismatchError, match=refusal):
            ctx.recv(src=(ctx.rank - 1) % ctx.world_size, out=out)
        with contextlib.suppress(dp.MismatchError):
            sent.wait()
        assert not out["flat"].any()
        for target in (out, mine):
            result = ctx.broadcast(mine, out=target)
            assert target["flat"].tolist() == list(range(count))
            assert result["flat"] is target["flat"] and result["views"][2] is target["views"][2]


@on("alone", "shm-3")
def test_pooled_arrays_of_out_may_overlap_only_as_the_senders_do(ranks):
    ranks(pooled_arrays_overlap)


def leaves_tensors_resizable(ctx):
    size = ctx.world_size
    for count in (2, 50_000):
        given, out = torch.ones(count), torch.ones(count)
        pending = ctx.send(given, dst=(ctx.rank + 1) % size, async_op=True)
        tensors = [given, ctx.recv(src=(ctx.rank - 1) % size), *ctx.all_gather(given), *ctx.all_to_all([given] * size)]
        pending.wait()
        tensors += [ctx.broadcast(given), ctx.broadcast(given, out=out), ctx.all_reduce(given, out=out)]
        tensors += [ctx.all_reduce(given), ctx.reduce_scatter([given] * size), ctx.all_reduce(given.int())]
        tensors += [dp.autograd.all_reduce(ctx, given)]
        for tensor in tensors:
            assert not (tensor.is_inference() or tensor._is_view())
            tensor.resize_(count + 8)


@on("alone", "shm-2", "gloo-2")
def test_inputs_and_results_remain_ordinary_tensors(ranks):
    ranks(leaves_tensors_resizable)
