"""out= values: filled in place where they fit, and refused before any write where they do not."""

import re
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import ones, zeros
from torch.nn import Parameter

from dualplane import MismatchError
from dualplane.codec import Codec, flatten
from tests.codec.roundtrip import CODEC, DoublesOnDevice, carry, picture, send, send_into
from tests.codec.samples import SAMPLES, Celsius, Colour, Image, Keyed, Rollout


def tensors_of(value):
    return [leaf for leaf in flatten(value).leaves if isinstance(leaf, torch.Tensor)]


@pytest.mark.parametrize("name", SAMPLES)
def test_any_value_lands_in_a_copy_of_itself(name):
    value, out = SAMPLES[name], send(SAMPLES[name])
    for tensor in tensors_of(out):
        (tensor.data if tensor.layout is torch.strided else tensor).zero_()
    received = send_into(value, out)
    assert picture(received) == picture(value)
    assert list(map(id, tensors_of(received))) == list(map(id, tensors_of(out)))


def test_places_pair_by_key_and_everything_else_comes_from_the_message():
    value = OrderedDict([("a", ones(1)), ((Colour.RED, 1), [ones(1) * 2, "new"]), ("step", 5), ("more", (1,))])
    out = {"old": [0], "step": None, (Colour.RED, 1): (zeros(1),), "a": zeros(1)}
    received = send_into(value, out)
    assert picture(received) == picture(value)
    assert received["a"] is out["a"]
    assert received[Colour.RED, 1][0] is out[Colour.RED, 1][0]
    assert out["step"] is None
    assert send_into(dict(value), OrderedDict(out))["a"] is out["a"]


def test_ordinary_tensors_are_the_targets_themselves_whatever_their_strides():
    grid = zeros(2, 3)
    out = [grid[:, 0], zeros(1, 2, 1, 2).contiguous(memory_format=torch.channels_last)]
    value = [ones(2), torch.arange(4.0).view(1, 2, 1, 2)]
    assert list(map(id, CODEC.match(CODEC.split(value)[0], out).tensors)) == list(map(id, out))
    send_into(value, out)
    assert grid.tolist() == [[1, 0, 0], [1, 0, 0]]
    assert out[1].flatten().tolist() == [0, 1, 2, 3]


def test_unusual_tensors_are_filled_and_stand_in_the_result():
    with torch.inference_mode():
        frozen = zeros(2)
    z = zeros(2, dtype=torch.complex64)
    out = [Parameter(zeros(2)), zeros(2).as_subclass(Image), frozen, z.clone().conj().imag, z.conj()]
    value = [ones(2), ones(2), Parameter(ones(2)), ones(2), z + 1j]
    received = send_into(value, out)
    assert list(map(id, received)) == list(map(id, out))
    assert [tensor.tolist() for tensor in out] == [tensor.tolist() for tensor in value]
    assert out[0].requires_grad


def test_data_that_was_received_elsewhere_is_copied_in():
    skeleton, tensors, specs = CODEC.split([ones(2)])
    out = [zeros(2)]
    assert CODEC.join(skeleton, carry(tensors, specs), CODEC.match(skeleton, out))[0] is out[0]
    assert out[0].tolist() == [1, 1]


def test_a_tie_in_the_message_fills_tied_and_untied_places():
    sent, tied = ones(2), zeros(2)
    out = [tied, zeros(2), tied.detach()]
    assert list(map(id, send_into([sent] * 3, out))) == list(map(id, out))
    assert [tensor.tolist() for tensor in out] == [[1, 1]] * 3


@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
def test_a_sparse_tensor_takes_another_number_of_elements(layout):
    value = SAMPLES[layout]
    blocks = {"blocksize": (2, 2)} if layout.startswith("b") else {}
    for fill in (zeros, ones):
        out = fill(value.shape, dtype=value.dtype).to_sparse(layout=value.layout, **blocks)
        assert send_into(value, out) is out
        assert picture(out) == picture(value)


def test_arrays_are_filled_where_they_fit_and_replaced_elsewhere():
    value = [np.arange(6).reshape(2, 3).T, np.arange(2).astype(">f4"), *(np.full(2, n) for n in range(5))]
    shared = np.zeros(2, int)
    out = [np.zeros((3, 2), int), np.zeros(4, ">f4")[::2], shared, shared, np.zeros(2), np.broadcast_to(7, 2), None]
    received = send_into(value, out)
    assert picture(received) == picture(value)
    assert [a is b for a, b in zip(received, out, strict=True)] == [True] * 3 + [False] * 4


TIED = zeros(2)
CYCLE = []
CYCLE.append(CYCLE)


@pytest.mark.parametrize(
    ("value", "out", "message"),
    [
        (ones(2), zeros(3), "out is float32[3], but the message has float32[2] there"),
        ([ones(2)], [zeros(2).int()], "out[0] is int32[2], but the message has float32[2] there"),
        (ones(2, 3), zeros(3, 2), "out is float32[3, 2], but the message has float32[2, 3]"),
        ({"a": ones(1)}, {}, "out['a'] is missing, but the message has float32[1]"),
        ({"a": ones(1)}, [zeros(1)], "out[0] is float32[1], but the message has nothing"),
        ({"a": ones(1)}, zeros(1), "out is float32[1], but the message has dict"),
        ({"a": 1}, {"a": zeros(1)}, "out['a'] is float32[1], but the message has"),
        ([ones(1)], [zeros(1), {"b": (zeros(1),)}], "out[1]['b'][0] is float32[1], but the message has nothing"),
        ([ones(1), ones(1)], [zeros(1)], "out[1] is missing"),
        (Rollout(ones(1)), Rollout(3), "out.reward is int, but the message has float32[1]"),
        (Celsius([ones(1)]), Celsius([zeros(2)]), "out[0] is float32[2]"),
        (np.ones(1, "f4"), zeros(1), "out is float32[1], but the message has ndarray"),
        (ones(1), np.ones(1, "f4"), "out is numpy float32[1], but the message has float32[1]"),
        (Keyed(a=ones(1), b=ones(1)), Keyed(b=zeros(1), a=zeros(1)), "out[0] is float32[1]"),
        (ones(2, 2), zeros(2).expand(2, 2), "out has elements that share memory"),
        (ones(2, 2), zeros(3).unfold(0, 2, 1), "out has elements that share memory"),
        ([ones(2), ones(2)], [TIED, TIED.detach()], "out[1] is tied to an earlier tensor"),
        ([SAMPLES["coo"], SAMPLES["coo"].clone()], [SAMPLES["coo"]] * 2, "out[1] is tied to an earlier tensor"),
        (SAMPLES["coo"], zeros(4, 4), "out is float32[4, 4], but the message has sparse_coo float32[4, 4]"),
        (ones(4, 4), SAMPLES["csr"], "out is sparse_csr float32[4, 4], but the message has float32[4, 4]"),
        (ones(2), zeros(2, device="meta"), "out is float32[2] on meta, but the message has it on the CPU"),
        (ones(2), torch.nn.UninitializedParameter(), "out cannot be filled: it belongs to a lazy module"),
        ({TIED: ones(1)}, {zeros(2): zeros(1)}, "out[<Tensor>] is missing"),
        (1, CYCLE, "out[0] cannot be filled: it contains itself"),
    ],
    ids=lambda part: part if type(part) is str else "",
)
def test_a_misfit_is_named_with_both_sides(value, out, message):
    with pytest.raises(MismatchError, match=f"^{re.escape(message)}.*$"):
        CODEC.match(CODEC.split(value)[0], out)


def test_planes_must_agree():
    placement = DoublesOnDevice()
    codec, on_device = Codec(placement), placement.empty((2,), torch.float32)
    with pytest.raises(MismatchError, match="on the CPU, but the message has it on the device"):
        codec.match(codec.split(on_device)[0], zeros(2))
    with pytest.raises(MismatchError, match="on the device, but the message has it on the CPU"):
        codec.match(codec.split(ones(2))[0], on_device)


def test_matching_writes_nothing():
    out = {"a": zeros(2), "b": SAMPLES["coo"] * 0, "c": np.zeros(1)}
    before = picture(out)
    CODEC.match(CODEC.split({"a": ones(2), "b": SAMPLES["coo"], "c": np.ones(1)})[0], out)
    assert picture(out) == before
