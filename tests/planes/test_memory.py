"""The raw copy, native and portable, at every alignment."""

import random

import pytest
import torch

from dualplane.planes import memory, pages

COPIES = {"native": memory.copy, "portable": memory.portable_copy}


def test_the_extension_is_built():
    assert memory.IS_NATIVE, "install a C compiler and Python's headers, and install dualplane again"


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


def test_faulting_pages_in_changes_nothing_that_was_written():
    tensors = [torch.empty(20 << 20, dtype=torch.uint8) for _ in range(3)]
    tensors[2].fill_(2)
    pages.prepare(tensors)
    tensors[0].fill_(0), tensors[1].fill_(1)
    assert [(int(tensor.min()), int(tensor.max())) for tensor in tensors] == [(0, 0), (1, 1), (2, 2)]
