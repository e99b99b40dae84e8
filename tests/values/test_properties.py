"""Random nested values, through the collectives and against one process."""

import random

import numpy as np
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.support.setups import on
from tests.support.tensors import DTYPES, LAYOUTS, assert_fresh, assert_same, laid_out, portrait, sample
from tests.values.reference import assert_equal, ops_for, reduced

SETUPS = ("shm-3", "three-levels", "nccl-3")
SHAPES = st.lists(st.sampled_from([0, 1, 1, 2, 2, 3, 3, 4, 11]), max_size=4).filter(lambda s: np.prod(s) < 200)


class Leaf:
    """Stands for a tensor, whose layout and contents depend on the seed that it is made with."""

    def __init__(self, dtype, shape, on_device, salt):
        self.dtype, self.shape, self.on_device, self.salt = dtype, tuple(shape), on_device, salt

    def make(self, seed, device):
        layout = LAYOUTS[(seed + self.salt) % len(LAYOUTS)]
        values = sample(self.dtype, self.shape, 10 * self.salt + seed, layout, small=True)
        return laid_out(values, layout, device if self.on_device else "cpu")

    def __repr__(self):
        return f"Leaf{tuple(vars(self).values())}"


LEAVES = st.builds(Leaf, st.sampled_from(DTYPES), SHAPES, st.booleans(), st.integers(0, 99))
PLAIN = st.none() | st.integers() | st.floats() | st.text(max_size=5) | st.binary(max_size=600)


def nested(leaves):
    def containers(children):
        keys = st.sampled_from(["a", "b", "c", 0, 1, (2, "d"), None])
        lists = st.lists(children, min_size=1, max_size=4)
        return lists | lists.map(tuple) | st.dictionaries(keys, children, max_size=4)

    return st.lists(st.recursive(leaves, containers, max_leaves=5), min_size=1, max_size=3)


def fill(outline, seed, device):
    """The outline with a tensor for each Leaf, and its dicts in an order that depends on the seed."""
    if isinstance(outline, dict):
        keys = random.Random(seed).sample(list(outline), len(outline))
        return {key: fill(outline[key], seed, device) for key in keys}
    if isinstance(outline, list | tuple):
        return type(outline)(fill(item, seed, device) for item in outline)
    return outline.make(seed, device) if isinstance(outline, Leaf) else outline


def delivers(ctx, outlines, root):
    rank, size = ctx.rank, ctx.world_size
    values = [fill(outlines[peer % len(outlines)], peer, ctx.device) for peer in range(size)]
    before, pieces = portrait(values), [values[(rank + peer) % size] for peer in range(size)]
    for result, expected in [(ctx.all_gather(values[rank]), values), (ctx.all_to_all(pieces), pieces)]:
        assert_same(result, expected)
        assert_fresh(result, values)
    assert_same(ctx.broadcast(values[rank], src=root % size), values[root % size])
    assert portrait(values) == before


@on(*SETUPS)
def test_any_values_are_delivered(ranks):
    @settings(max_examples=15, phases=[Phase.generate])
    @given(st.lists(nested(LEAVES | LEAVES | PLAIN), min_size=2, max_size=3), st.integers(0, 3))
    def check(outlines, root):
        ranks(delivers, outlines, root)

    check()


def compare(result, own, outline, op, size):
    assert type(result) is type(own)
    if isinstance(outline, dict):
        assert list(result) == list(own)
    if isinstance(outline, Leaf):
        assert result.device == own.device
        assert_equal(result, reduced([outline.make(peer, "cpu") for peer in range(size)], op), op)
    else:
        for key in outline if isinstance(outline, dict) else range(len(outline)):
            compare(result[key], own[key], outline[key], op, size)


def reduces(ctx, outline, op):
    value = fill(outline, ctx.rank, ctx.device)
    before = portrait(value)
    compare(result := ctx.all_reduce(value, op=op), value, outline, op, ctx.world_size)
    assert_fresh(result, value)
    assert portrait(value) == before


@on(*SETUPS)
def test_any_structure_is_reduced_leaf_by_leaf(ranks):
    @settings(max_examples=25, phases=[Phase.generate])
    @given(nested(LEAVES), st.sampled_from(ops_for(torch.complex64)))
    def check(outline, op):
        ranks(reduces, outline, op)

    check()
