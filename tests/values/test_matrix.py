"""Every dtype and layout through every collective and op, against one process. Each rank has other layouts."""

import functools
import hashlib
import random

import pytest
import torch

from tests.support.setups import on
from tests.support.tensors import (
    COMPLEX,
    DTYPES,
    FLOATS,
    FP8,
    INTEGERS,
    LAYOUTS,
    assert_fresh,
    assert_same,
    bits_of,
    laid_out,
    portrait,
    sample,
)
from tests.values.reference import assert_equal, ops_for, reduced

FAMILIES = {"integers": [torch.bool, *INTEGERS], "floats": FLOATS, "fp8": FP8, "complex": COMPLEX}
EACH_PLANE = ("alone", "shm-3", "gloo-2", "nccl-3")
OTHERS = ("shm-2", "two-hosts", "three-levels", "nccl-1", "nccl-2", "cuda-staged")
WRITABLE = [layout for layout in LAYOUTS if layout != "expanded"]


@functools.cache
def leaves(dtype, seed, small=False):
    """Each leaf's values and layout: small ones to coalesce, a long one to cut, a 0-dim and an empty one."""
    shapes = [(2, 3, 1, 2)] * len(LAYOUTS) + [(3, 2, 1 + 24 // dtype.itemsize, 7), (), (2, 0, 3)]
    layouts = [LAYOUTS[(index + seed + DTYPES.index(dtype)) % len(LAYOUTS)] for index in range(len(shapes))]
    return [
        (sample(dtype, shape, 100 * seed + index, layout, small), layout)
        for index, (shape, layout) in enumerate(zip(shapes, layouts, strict=True))
    ]


@functools.cache
def value_of(device, dtypes, seed, small=False):
    return [laid_out(values, layout, device) for dtype in dtypes for values, layout in leaves(dtype, seed, small)]


def room_for(ctx, tensors):
    """An out= in yet other layouts."""
    return [
        laid_out(sample(tensor.dtype, tuple(tensor.shape), 7), WRITABLE[(index + ctx.rank) % len(WRITABLE)], ctx.device)
        for index, tensor in enumerate(tensors)
    ]


def moves(ctx, dtypes):
    rank, size, last = ctx.rank, ctx.world_size, ctx.world_size - 1
    values = [value_of(ctx.device, tuple(dtypes), seed) for seed in range(size + 1)]
    before = portrait(values)
    ragged = [values[(rank + dst) % size] for dst in range(size)]

    def check(result, expected):
        assert_same(result, expected)
        assert_fresh(result, values)

    check(ctx.all_gather(values[rank]), values[:size])
    check(ctx.gather(values[rank], dst=last), values[:size] if rank == last else None)
    check(ctx.scatter(values[1:] if rank == last else None, src=last), values[rank + 1])
    check(ctx.all_to_all(ragged), ragged)
    assert_same(ctx.broadcast(values[rank], src=last), values[last])
    assert_same(ctx.broadcast(values[rank], out=(out := room_for(ctx, values[0]))), values[0])
    assert_same(out, values[0])
    sent = ctx.send(values[rank], dst=(rank + 1) % size, async_op=True)
    ctx.recv(src=(rank - 1) % size, out=out)
    sent.wait()
    assert_same(out, values[(rank - 1) % size])
    if rank == 0 != last:  # only with both ends blocking does a message take NCCL
        ctx.send(values[size], dst=last)
    elif rank == last != 0:
        assert_same(ctx.recv(src=0, out=out), values[size])
    assert portrait(values) == before


@on(*EACH_PLANE)
@pytest.mark.parametrize("family", FAMILIES)
def test_tensors_arrive_bit_for_bit(ranks, family):
    ranks(moves, FAMILIES[family])


@on(*OTHERS)
def test_mixed_dtypes_arrive_bit_for_bit(ranks):
    ranks(moves, [torch.bool, torch.complex128, torch.uint16, FP8[0]])


def moves_any_bits(ctx):
    """Also of dtypes that torch cannot compute with, and NaNs with payloads."""
    opaque = [getattr(torch, name) for name in ("bits8", "bits16", "uint4", "float4_e2m1fn_x2")]
    value = [
        laid_out(torch.frombuffer(bytearray(data * dtype.itemsize), dtype=dtype).view(3, 4), layout, ctx.device)
        for dtype in (*opaque, *FLOATS, *FP8, *COMPLEX)
        for layout, data in (("contiguous", b"\xff\x7f\xf1" * 4), ("transposed", random.Random(0).randbytes(12)))
    ]
    assert_same(ctx.all_gather(value), [value] * ctx.world_size)


def test_any_bits_arrive(ranks):
    ranks(moves_any_bits)


def reduces(ctx, cases):
    """Returns a digest of all the bits that all_reduce gave."""
    digest, rank, size = hashlib.sha1(), ctx.rank, ctx.world_size
    for turn, (dtype, op, scaled) in enumerate(cases):
        small, scales = op == "mean" or scaled, [0.5 * (peer + 1) for peer in range(size)] if scaled else None
        value, dst = value_of(ctx.device, (dtype,), rank, small), turn % size
        columns = zip(*(leaves(dtype, peer, small) for peer in range(size)), strict=True)
        expected = [reduced([values for values, _ in column], op, scales) for column in columns]
        before = portrait(value)
        out = room_for(ctx, expected) if turn % 4 == 1 else None
        results = {"all_reduce": ctx.all_reduce(value, op=op, scale=scales and scales[rank], out=out)}
        if out is None:  # torch drops the sign of a zero in a complex neg view
            digest.update(b"".join(map(bits_of, results["all_reduce"])))
        if not scaled:
            results["reduce"] = ctx.reduce(value, op=op, dst=dst)
            assert (results["reduce"] is None) == (rank != dst)
            results["reduce_scatter"] = ctx.reduce_scatter([value[peer::size] for peer in range(size)], op=op)
        for call, result in results.items():
            wanted = expected[rank::size] if call == "reduce_scatter" else expected
            for index, pair in enumerate(zip(result, wanted, strict=True) if result else ()):
                assert pair[0].device == ctx.device
                assert_equal(*pair, f"{call} {op} of {dtype}, leaf {index}")
            if call != "all_reduce" or out is None:
                assert_fresh(result, value)
        assert portrait(value) == before
    return digest.hexdigest()


def cases_of(dtypes):
    plain = [(dtype, op, False) for dtype in dtypes for op in ops_for(dtype)]
    return plain + [(dtype, op, True) for dtype in dtypes for op in ("sum", "mean")]


@on("alone", "shm-3", "shm-pair", "gloo-2", "nccl-2")
@pytest.mark.parametrize("family", FAMILIES)
def test_reductions_equal_one_process(ranks, family):
    assert len(set(ranks(reduces, cases_of(FAMILIES[family])))) == 1


@on("shm-2", "two-hosts", "three-levels", "nccl-1", "nccl-3", "cuda-staged")
def test_a_draw_of_reductions_equals_one_process(ranks, setup):
    assert len(set(ranks(reduces, random.Random(setup).sample(cases_of(DTYPES), 10)))) == 1
