"""Which views share memory, against a list of their bytes."""

import itertools
import random

import numpy as np
import pytest
import torch

from dualplane import MismatchError
from dualplane.memory.overlaps import overlapping
from tests.codec.roundtrip import send_into
from tests.codec.samples import Scaled


def test_overlaps_are_exact():
    draw, memory = random.Random(0), torch.arange(64, dtype=torch.int16)

    def view():
        grid = memory.view(draw.choice([(8, 8), (8, 8), (4, 16), (4, 4, 4)]))
        part = grid[tuple(slice(draw.randrange(n), draw.randrange(n) + 2, draw.randint(1, 3)) for n in grid.shape)]
        return draw.choice([part, part.transpose(0, 1), part.numpy()[::-1]])

    for _ in range(500):
        views = dict(enumerate(view() for _ in range(3)))
        elements = [set(np.asarray(each).flat) for each in views.values()]
        assert overlapping(views) == [(a, b) for a, b in itertools.combinations(views, 2) if elements[a] & elements[b]]


def test_columns_are_told_apart_without_comparing_each_two(monkeypatch):
    monkeypatch.delattr(np, "shares_memory")
    assert overlapping(dict(enumerate(torch.zeros(3, 50).unbind(1)))) == []


def test_a_tensor_that_is_made_of_others_is_filled_through_them():
    sent, out = (Scaled(torch.arange(3) * n, torch.ones(1) * n) for n in (2, 0))
    for wrong in (torch.zeros(3), Scaled(out.codes, out.scale, "s"), Scaled(out.codes.int(), out.scale)):
        with pytest.raises(MismatchError, match=r"^out\[0\]"):
            send_into([sent], [wrong])
    assert send_into([sent], [out])[0] is out
    assert (out.codes.tolist(), out.scale.tolist()) == ([0, 2, 4], [2])
