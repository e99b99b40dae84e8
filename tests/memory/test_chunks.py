"""Cutting tensors into chunks, and copying chunks between layouts."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dualplane.memory.chunks import Chunk, cut, host_bytes
from tests.support.tensors import DTYPES, LAYOUTS, assert_same, laid_out, sample

SHAPES = st.lists(st.integers(0, 5), max_size=4).map(tuple)
WRITABLE = st.sampled_from([layout for layout in LAYOUTS if layout != "expanded"])
TENSORS = st.lists(st.tuples(st.sampled_from(DTYPES), SHAPES, st.sampled_from(LAYOUTS), WRITABLE), max_size=6)
SIZES = st.lists(st.sampled_from([16, 48, 64, 160, 1024]), min_size=3, max_size=3).map(sorted)


@settings(max_examples=150)
@given(TENSORS, SIZES, st.booleans(), st.booleans())
def test_chunks_carry_tensors_from_any_layout_into_any_other(tensors, sizes, batch_out, batch_in):
    """The copies for the CPU and the batched ones for the device give the same bytes, so they can be mixed."""
    sources = [laid_out(sample(dtype, shape, 1, layout), layout, "cpu") for dtype, shape, layout, _ in tensors]
    targets = [laid_out(sample(dtype, shape, 2), layout, "cpu") for dtype, shape, _, layout in tensors]
    for source, target in zip(cut(sources, *sizes), cut(targets, *sizes), strict=True):
        assert 0 < source.nbytes == target.nbytes <= sizes[-1]
        buffer = host_bytes(source.nbytes)
        source.copy_on_device(buffer, outward=True) if batch_out else source.pack(buffer)
        target.copy_on_device(buffer, outward=False) if batch_in else target.unpack(buffer)
    assert_same(targets, sources)


def test_small_tensors_share_a_chunk_and_large_ones_are_cut():
    tensors = [torch.ones(3, dtype=torch.uint8), torch.ones(100), torch.ones(0), torch.ones(2, dtype=torch.float64)]
    chunks = cut(tensors, 64, 128, 256)
    assert [chunk.nbytes for chunk in chunks] == [256, 144, 24]
    assert [offset for *_, offset in chunks[-1].pieces] == [0, 8]


def test_only_a_chunk_that_lies_as_it_travels_is_sent_without_a_copy():
    matrix = torch.ones(8, 8, dtype=torch.complex64)
    assert cut([matrix], 16, 16, 256)[1].direct().data_ptr() == matrix[4].data_ptr()
    assert [cut([view], 16, 16, 256)[0].direct() for view in (matrix.t(), matrix.conj())] == [None, None]


@settings(max_examples=60)
@given(st.lists(st.tuples(SHAPES, WRITABLE), min_size=1, max_size=4))
def test_joined_tensors_are_filled_end_to_end(forms):
    sources = [sample(torch.float32, shape, 1) for shape, _ in forms]
    targets = [laid_out(sample(torch.float32, shape, 2), layout, "cpu") for shape, layout in forms]
    Chunk.joining(targets).unpack(torch.cat([source.flatten() for source in sources]).view(torch.uint8))
    assert_same(targets, sources)
