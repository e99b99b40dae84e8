"""Pooling of very many small leaves."""

import numpy as np
import pytest
import torch

import dualplane as dp
from dualplane.codec import Codec, Placement, format_of, pool
from dualplane.codec.skeleton import POOLED, pack, pack_skeleton

CODEC = Codec(Placement(torch.device("cpu")))
POOLABLE = [
    np.arange(6, dtype=">i2").reshape(2, 3),
    np.arange(9.0)[::-2],
    np.array(1j),
    torch.tensor(True),
    torch.arange(6).view(2, 3).bfloat16(),
    torch.arange(9)[4:],
]
OTHERS = [
    np.asfortranarray(np.arange(6).reshape(2, 3)),
    np.array(["a"]),
    np.zeros(0),
    np.zeros(1 << 14),
    torch.arange(6).view(2, 3).t(),
    torch.tensor([1j]).conj(),
    torch.zeros(0),
]


def test_leaves_come_back_equal_with_their_identities_and_memory_of_their_own():
    early = [torch.ones(1) for _ in range(pool.FEW_TENSORS - 1)] + [np.ones(1)]
    skeleton, tensors, _ = CODEC.split([early, early[0], early[-1], POOLABLE, tuple(POOLABLE), OTHERS], pool=True)
    assert (format_of(skeleton), len(tensors)) == (2, len(early) + len(OTHERS) + 1)
    first, tensor, array, pooled, again, others = CODEC.join(skeleton, tensors)
    tensors[-1].zero_()
    assert tensor is first[0] and array is first[-1] and all(a is b for a, b in zip(pooled, again, strict=True))
    for found, expected in zip(pooled + others, POOLABLE + OTHERS, strict=True):
        assert (type(found), found.dtype, found.shape) == (type(expected), expected.dtype, expected.shape)
        assert (found == expected).all()
    assert others[0].flags.f_contiguous


def test_a_value_with_few_leaves_keeps_the_first_format():
    assert CODEC.split(POOLABLE, pool=True)[0] == CODEC.split(POOLABLE)[0]


@pytest.mark.parametrize(
    ("form", "offset"), [("<f4 3", 0), ("<f4", -1), ("|O8", 0), ("float32 -1", 0), ("x", 0), (1, 0)]
)
def test_a_damaged_leaf_is_refused(form, offset):
    skeleton = pack_skeleton(pack(([["uint8", False, 0, 8]], [0])), pack((POOLED, form, offset)), 2)
    with pytest.raises(dp.DecodeError):
        CODEC.join(skeleton, [torch.zeros(8, dtype=torch.uint8)])


def test_pooled_tensors_can_still_be_resized_on_both_sides():
    value = [torch.ones(1) for _ in range(pool.FEW_TENSORS + 1)]
    skeleton, tensors, _ = CODEC.split(value, pool=True)
    for tensor in (value[-1], CODEC.join(skeleton, tensors)[-1]):
        assert tensor.resize_(8)[0] == 1
