"""Pooling of very many small leaves."""

import numpy as np
import pytest
import torch

import dualplane as dp
from dualplane.codec import pool
from dualplane.codec.skeleton import POOLED, pack, pack_skeleton
from tests.codec.roundtrip import CODEC, assert_walks_agree, picture, send, send_into

POOLABLE = [
    np.arange(6, dtype=">i2").reshape(2, 3),
    np.arange(9.0)[::-2],
    np.array(1j),
    np.array(["a"]),
    np.zeros((0, 4)),
    torch.tensor(True),
    torch.arange(6).view(2, 3).bfloat16(),
    torch.arange(9)[4:],
]
OTHERS = [
    np.asfortranarray(np.arange(6).reshape(2, 3)),
    np.zeros(1, "i2,i2"),
    np.zeros(1 << 14),
    torch.arange(6).view(2, 3).t(),
    torch.tensor([1j]).conj(),
    torch.zeros(0),
]


def test_leaves_come_back_equal_with_their_identities_and_memory_of_their_own():
    early = [torch.ones(1) for _ in range(pool.FEW_TENSORS - 1)] + [np.ones(1)]
    skeleton, tensors, _ = CODEC.split_canonical(
        [early, early[0], early[-1], POOLABLE, tuple(POOLABLE), OTHERS], pool=True
    )
    assert len(tensors) == len(early) + len(OTHERS) + 1
    first, tensor, array, pooled, again, others = CODEC.join(skeleton, tensors)
    tensors[-1].zero_()
    assert tensor is first[0] and array is first[-1] and all(a is b for a, b in zip(pooled, again, strict=True))
    for found, expected in zip(pooled + others, POOLABLE + OTHERS, strict=True):
        assert (type(found), found.dtype, found.shape) == (type(expected), expected.dtype, expected.shape)
        assert (found == expected).all()
    assert others[0].flags.f_contiguous


def test_a_value_with_few_leaves_has_no_pool():
    assert CODEC.split_canonical(POOLABLE, pool=True)[0] == CODEC.split_canonical(POOLABLE)[0]


@pytest.mark.parametrize(
    ("form", "offset"),
    [("<f4 3", 0), ("<f4", -1), ("|O8", 0), ("float32 -1", 0), ("x", 0), (1, 0), ("|V0 9999999999", 0), ("qint8", 0)],
)
def test_a_damaged_leaf_is_refused(form, offset):
    skeleton = pack_skeleton(pack(([["uint8", False, 0, 8]], [0])), pack((POOLED, form, offset)), 2)
    with pytest.raises(dp.DecodeError):
        CODEC.join(skeleton, [torch.zeros(8, dtype=torch.uint8)])


def test_pooled_tensors_can_still_be_resized_on_both_sides():
    value = [torch.ones(1) for _ in range(pool.FEW_TENSORS + 1)]
    skeleton, tensors, _ = CODEC.split_canonical(value, pool=True)
    for tensor in (value[-1], CODEC.join(skeleton, tensors)[-1]):
        assert tensor.resize_(8)[0] == 1


def test_leaves_cannot_take_more_than_the_pool_holds():
    skeleton = pack_skeleton(pack(([["uint8", False, 0, 8]], [0])), pack([10, None, *[(POOLED, "<f8", 0)] * 2]))
    with pytest.raises(dp.DecodeError, match="outside its pool"):
        CODEC.join(skeleton, [torch.zeros(8, dtype=torch.uint8)])


def early_arrays():
    return [np.full(1, index) for index in range(pool.FOR_SENDING.after)]


def test_many_small_arrays_are_sent_in_one_tensor():
    arrays = [leaf for leaf in POOLABLE if type(leaf) is np.ndarray] + [
        np.ones(1, code) for code in ("l", "q", "M8[s]")
    ]
    value = [early_arrays(), arrays, arrays[0], np.zeros(pool.FOR_SENDING.too_large, "u1"), torch.ones(1), OTHERS[0]]
    assert len(CODEC.split(value)[1]) == len(value[0]) + 4
    assert_walks_agree(value)
    received = send(value)
    assert received[2] is received[1][0]
    assert all(array.flags.owndata and array.flags.writeable for array in received[1])


def test_a_pool_may_be_empty():
    assert_walks_agree([early_arrays(), np.zeros(0)])


def test_pooled_arrays_fill_those_of_out_that_fit():
    twice = np.arange(2.0)
    value = [early_arrays(), np.arange(4.0), twice, twice, *(np.full(2, n + 5.0) for n in range(5))]
    fitting = [np.zeros(8)[::2], np.zeros(2), np.zeros(2)]
    out = [None, *fitting, fitting[1][:], np.zeros(2)[::-1], np.zeros(2, "f4"), np.zeros(3), np.broadcast_to(0.0, 2)]
    received = send_into(value, out)
    assert picture(received) == picture(value)
    assert [a is b for a, b in zip(received[1:], out[1:], strict=True)] == [True] * 3 + [False] * 5
    with pytest.raises(dp.MismatchError, match=r"out\[1\] is float32\[4\], but the message has ndarray"):
        send_into(value, [None, torch.zeros(4)])


def test_a_shared_list_of_pooled_arrays_fills_each_of_its_places():
    arrays = [np.full(2, n + 1.0) for n in range(3)]
    value = [early_arrays(), arrays, arrays, arrays]
    out = [None, [np.zeros(2) for _ in arrays], [np.zeros(2) for _ in arrays], None]
    assert picture(send_into(value, out)) == picture(value)
    assert picture(out[1]) == picture(out[2]) == picture(arrays)
