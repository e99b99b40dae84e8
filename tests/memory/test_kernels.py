"""The raw copy, native and portable, at every alignment, and the native sum."""

import functools
import random

import pytest
import torch

from dualplane._native import HAS_CORE
from dualplane.collectives.reduce import arithmetic
from dualplane.memory import kernels

COPIES = {"native": kernels.copy, "portable": kernels.portable_copy}


def test_the_extension_is_built():
    assert HAS_CORE, "install a C compiler and Python's headers, and install dualplane again"


@pytest.mark.parametrize("past_cache", [False, True])
@pytest.mark.parametrize("kind", COPIES)
def test_a_copy_writes_its_bytes_and_no_others(kind, past_cache):
    """Within one buffer, so that some copies overlap their source."""
    draw = random.Random(0)
    original = torch.frombuffer(bytearray(draw.randbytes(200_000)), dtype=torch.uint8)
    for nbytes in (0, 1, 63, 4095, 4096, 4097, 4159, 4160, 10_000, 65_535, 70_001) * 20:
        target, source = draw.randrange(100_000), draw.randrange(100_000)
        buffer, expected = original.clone(), original.clone()
        expected[target : target + nbytes] = original[source : source + nbytes]
        COPIES[kind](buffer.data_ptr() + target, buffer.data_ptr() + source, nbytes, past_cache)
        assert torch.equal(buffer, expected), (target, source, nbytes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("terms", "scale"), [(1, 1), (2, 1), (3, 1), (3, 1 / 3), (9, 1), (64, 1)])
def test_the_native_sum_has_the_bits_of_torchs_from_left_to_right(dtype, terms, scale):
    """Into each term in turn and into a spare row, with rows that start anywhere in a cache line."""
    draw, tiny = torch.Generator().manual_seed(0), torch.finfo(dtype).tiny
    for count in (0, 1, 7, 8, 15, 16, 17, 20_003):
        rows = torch.randn(terms + 1, count + 5, generator=draw, dtype=dtype).mul_(9).sinh_()
        rows[:, 1], rows[:, 2], rows[0, 3] = -0.0, tiny / 1024, torch.inf
        for into in {0, min(1, terms), terms - 1, terms}:
            actual, expected = rows.clone(), rows.clone()
            expected[into, 1 : 1 + count] = functools.reduce(torch.add, rows[:terms, 1 : 1 + count] * scale)
            views = actual[:, 1 : 1 + count].unbind()
            assert kernels.combine_natively("sum", views[:terms], views[into], scale)
            assert torch.equal(actual.view(torch.uint8), expected.view(torch.uint8)), (count, into)


@pytest.mark.parametrize(("dtype", "terms"), [(torch.int16, 2), (torch.float32, 65)])
def test_other_sums_are_left_to_torch(dtype, terms):
    into = torch.zeros(4, dtype=dtype)
    assert not kernels.combine_natively("sum", [torch.ones_like(into)] * terms, into)
    assert not into.any()


@pytest.mark.parametrize("is_native", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_minus_zero_is_less_than_zero_at_every_position(dtype, is_native, monkeypatch):
    if not is_native:
        monkeypatch.setattr(kernels, "KERNELS", {})
    a, b = (torch.tensor(row * 67, dtype=dtype) for row in ([0.0, 0.0, -0.0, -0.0, 1], [0.0, -0.0, 0.0, -0.0, -0.0]))
    for op, expected in [("min", [0.0, -0.0, -0.0, -0.0, -0.0]), ("max", [0.0, 0.0, 0.0, -0.0, 1])]:
        total = torch.empty_like(a)
        arithmetic.recipe_for(dtype, op, False).combine([a, b], total)
        assert torch.equal(total.view(torch.uint8), torch.tensor(expected * 67, dtype=dtype).view(torch.uint8))
