"""CPU reductions with several segments under way between hosts, on trees of each shape."""

import functools
import itertools
import os

import pytest
import torch

import dualplane as dp
from dualplane.collectives.reduce import arithmetic
from dualplane.config import SIZES
from dualplane.context import communicator_of
from dualplane.memory import kernels
from dualplane.testing._processes import run_ranks
from dualplane.world import host
from tests.support.setups import TINY
from tests.support.tensors import assert_same

# A host for each rank, and the fan-out.
TREES = [("abcd", 8), ("abcd", 3), ("abcd", 2), ("abca", 8), ("abbb", 8), ("aaaa", 8)]
HALVES = (torch.bfloat16, torch.float16)
COUNTS = (97, 128, 129, 257, 385, 1501)  # from 1 to 12 segments of float32, some ending in one element


def _share(rank, count, dtype):
    return torch.randn(count, generator=torch.Generator().manual_seed(rank)).mul_(3).sinh_().to(dtype)


def _ordered_sum(shares, hosts, fan_out):
    """Rank by rank within a host, and then group by group of hosts."""
    groups = [[share for share, at in zip(shares, hosts, strict=True) if at == name] for name in dict.fromkeys(hosts)]
    while True:
        sums = [functools.reduce(torch.add, group) for group in groups]
        if len(sums) == 1:
            return sums[0]
        groups = [sums[start : start + fan_out] for start in range(0, len(sums), fan_out)]


def _check(ctx, hosts, fan_out, count, dtype):
    shares = [_share(rank, count, dtype) for rank in range(ctx.world_size)]
    mine, expected = shares[ctx.rank], _ordered_sum([share.float() for share in shares], hosts, fan_out).to(dtype)
    assert_same(ctx.all_reduce(mine), expected)
    for dst in (0, ctx.world_size - 1):
        assert_same(ctx.reduce(mine, dst=dst), expected if ctx.rank == dst else None)
    strided = mine.repeat_interleave(2)[::2]
    assert_same(ctx.all_reduce(strided, out=strided), expected)
    bucket = mine.clone()
    communicator_of(ctx).all_reduce(bucket, "sum")
    assert_same(bucket, expected)
    cuts = [1, 1, 50, 97, 99, count // 2 + 99]  # pieces that travel together and alone, and slices across them
    assert_same(torch.cat(ctx.all_reduce(mine.tensor_split(cuts))), expected)
    if dtype is torch.float32:
        pieces = [piece.clone() for piece in mine.tensor_split(cuts)]
        communicator_of(ctx).sum_scaled(pieces, 1 / 3)
        assert_same(torch.cat(pieces), _ordered_sum([share * (1 / 3) for share in shares], hosts, fan_out))


def _on_each_tree():
    vars(SIZES).update(TINY)
    for hosts, fan_out in TREES:
        host._machine_hint, SIZES.fan_out = functools.partial(hosts.__getitem__, int(os.environ["RANK"])), fan_out
        with dp.CommContext(device="cpu", timeout=30) as ctx:
            for count, dtype in [*itertools.product(COUNTS, [torch.float32]), *itertools.product(COUNTS[-1:], HALVES)]:
                _check(ctx, hosts, fan_out, count, dtype)


@pytest.mark.long
def test_segments_that_overlap_give_the_sum_in_the_trees_order():
    assert [(outcome.error, outcome.exitcode) for outcome in run_ranks(_on_each_tree, 4)] == [(None, 0)] * 4


@pytest.mark.parametrize(("dtype", "weight"), [(torch.float32, 1 / 3), (torch.float64, 1 / 3), (torch.bfloat16, 1)])
def test_an_owner_gets_the_same_bits_without_the_native_core(monkeypatch, dtype, weight):
    recipe = arithmetic.recipe_for(dtype, "sum", False)._replace(working=dtype, weight=weight)
    native, portable = ([_share(rank, 1501, dtype) for rank in range(3)] for _ in range(2))
    recipe.combine(native, native[1])
    monkeypatch.setattr(kernels, "KERNELS", {})
    recipe.combine(portable, portable[1])
    assert_same(portable, native)
