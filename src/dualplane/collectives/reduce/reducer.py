"""Reducing tensors of one dtype, segment by segment: the steps that both planes share, and NCCL's."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dualplane.collectives.reduce.arithmetic import Recipe
from dualplane.config import SIZES
from dualplane.memory.chunks import Chunk, cut
from dualplane.system.collector import uncollected
from dualplane.transport.nccl import NcclTransport

_KEY_DTYPES = {torch.float32: torch.int32, torch.float64: torch.int64}
_BITWISE = ("band", "bor", "bxor")

Segment = tuple[Chunk, Chunk | None]  # a chunk of the inputs, and the same elements of the outputs if there are any


class OpenSegment(NamedTuple):
    """A segment while it is combined, as flat, wide tensors."""

    share: Tensor
    total: Tensor  # which may be `share`, and is scratch space on a rank that gets no result
    target: Chunk | None  # where the total has yet to be stored
    has_scratch: bool  # whether either of the two is memory of the reduction's own


class Reducer(abc.ABC):
    """A way to reduce tensors: each segment is widened, combined with the other ranks', and narrowed into place."""

    def reduce(
        self, recipe: Recipe, inputs: Sequence[Tensor], outputs: Sequence[Tensor], scale: float | None, dst: int | None
    ) -> None:
        """`dst` is the rank that gets the result, or None for all. The others pass no `outputs`."""
        self._reduce_segments(recipe, self._segments(recipe, inputs, outputs), scale, dst)

    def _open(self, recipe: Recipe, source: Chunk, target: Chunk | None, scale: float | None) -> OpenSegment:
        own = self._direct(source)
        share = recipe.widen(self._pack(source).view(recipe.dtype) if own is None else own, scale)
        is_scratch = own is None or (share is not own and share.data_ptr() != own.data_ptr())
        if target is not None and recipe.working is recipe.result:
            direct = own if target is source else self._direct(target)
            if direct is not None:
                return OpenSegment(share, direct.view(recipe.wide) if recipe.in_pairs else direct, None, is_scratch)
        return OpenSegment(share, share if is_scratch else torch.empty_like(share), target, True)

    def _store(self, recipe: Recipe, total: Tensor, target: Chunk) -> None:
        self._unpack(target, recipe.narrow(total).view(torch.uint8))

    @uncollected
    def _segments(self, recipe: Recipe, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Segment]:
        given = recipe.dtype.itemsize
        made = recipe.result.itemsize
        sources = cut(inputs, *self._sizes(recipe))
        if outputs is inputs:
            return [(source, source) for source in sources]
        output_of = dict(zip(map(id, inputs), outputs, strict=False))

        def counterpart(source: Chunk) -> Chunk:
            pieces = [
                (output_of[id(tensor)], start * made // given, nbytes * made // given, offset * made // given)
                for tensor, start, nbytes, offset in source.pieces
            ]
            return Chunk(pieces, source.nbytes * made // given, source.cold)

        return [(source, counterpart(source) if outputs else None) for source in sources]

    @abc.abstractmethod
    def _sizes(self, recipe: Recipe) -> tuple[int, int, int]:
        """The arguments of `cut`."""

    @abc.abstractmethod
    def _direct(self, chunk: Chunk) -> Tensor | None:
        """The chunk's elements where they lie, if they can be reduced there."""

    @abc.abstractmethod
    def _pack(self, chunk: Chunk) -> Tensor: ...

    @abc.abstractmethod
    def _unpack(self, chunk: Chunk, raw: Tensor) -> None: ...

    @abc.abstractmethod
    def _reduce_segments(
        self, recipe: Recipe, segments: Sequence[Segment], scale: float | None, dst: int | None
    ) -> None: ...


class NcclReducer(Reducer):
    """The Reducer of the data plane. It takes NCCL's own reductions, but for complex products and bitwise ops."""

    def __init__(self, nccl: NcclTransport) -> None:
        self._nccl = nccl

    def _sizes(self, recipe: Recipe) -> tuple[int, int, int]:
        """Only tensors that are reduced as they are go in the longest pieces, since they need no scratch space."""
        growth = recipe.growth
        if recipe.wide.is_complex or recipe.kernel in _BITWISE:
            growth <<= (self._nccl.size - 1).bit_length()
        bucket = max(SIZES.device_bucket // growth, recipe.dtype.itemsize)
        as_it_is = growth == 1 and recipe.working == recipe.dtype and recipe.kernel == "sum"
        return min(SIZES.device_alone, bucket), bucket, SIZES.device_chunk if as_it_is else bucket

    def _direct(self, chunk: Chunk) -> Tensor | None:
        return chunk.elements()

    def _pack(self, chunk: Chunk) -> Tensor:
        raw = self._nccl.empty(chunk.nbytes)
        chunk.copy_on_device(raw, outward=True)
        return raw

    def _unpack(self, chunk: Chunk, raw: Tensor) -> None:
        chunk.copy_on_device(raw, outward=False)

    def _reduce_segments(
        self, recipe: Recipe, segments: Sequence[Segment], scale: float | None, dst: int | None
    ) -> None:
        for segment in segments:
            share, total, target, _ = self._open(recipe, *segment, scale)
            self._combine(recipe, share, total, dst)
            if target is not None:
                self._store(recipe, total, target)
            del share, total  # before the next segment's are allocated

    def _combine(self, recipe: Recipe, share: Tensor, total: Tensor, dst: int | None) -> None:
        if share.is_complex() or recipe.kernel in _BITWISE:
            recipe.combine(self._nccl.all_gather(share.view(torch.uint8)).view(share.dtype).unbind(), total)
        elif share.is_floating_point() and recipe.kernel in ("min", "max"):
            keys = _flip(share.view(_KEY_DTYPES[share.dtype]))
            limits = torch.iinfo(keys.dtype)  # both are the keys of a NaN
            keys.masked_fill_(share.isnan(), limits.min if recipe.kernel == "min" else limits.max)
            self._nccl.reduce(keys, recipe.kernel, dst)
            total.copy_(_flip(keys).view(share.dtype))
        else:
            if total.data_ptr() != share.data_ptr():
                total.copy_(share)
            self._nccl.reduce(total, recipe.kernel, dst)
        recipe.conclude(total, self._nccl.size)


def _flip(bits: Tensor) -> Tensor:
    """Between a float's bits and an integer key with the same order. NCCL's min and max on floats drop NaN."""
    return torch.where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits)
