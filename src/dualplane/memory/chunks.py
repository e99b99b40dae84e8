"""Cutting a list of tensors into chunks of bytes, and copying a chunk to and from a flat buffer.

A tensor's bytes are its elements in row-major order, whatever its strides. Chunks follow from sizes alone, so a
sender and a receiver cut alike.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from dualplane import _torch
from dualplane.config import SIZES
from dualplane.memory.kernels import copy
from dualplane.system.collector import uncollected

_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Piece = tuple[Tensor, int, int, int]  # a tensor, the first byte taken from it, how many, and their offset in the chunk


@dataclasses.dataclass(slots=True, eq=False)
class Chunk:
    """Bytes that travel as one message: several small tensors, or a part of a large one."""

    pieces: list[Piece]
    nbytes: int
    cold: bool = False  # its transfer is too large to stay in the cache, so copies of it write past the cache

    @classmethod
    def within(cls, tensor: Tensor, start: int, nbytes: int, cold: bool = False) -> Chunk:
        return cls([(tensor, start, nbytes, 0)], nbytes, cold)

    @classmethod
    def joining(cls, tensors: Sequence[Tensor]) -> Chunk:
        """The tensors end to end."""
        *offsets, nbytes = itertools.accumulate([tensor.nbytes for tensor in tensors], initial=0)
        return cls([(tensor, 0, tensor.nbytes, at) for tensor, at in zip(tensors, offsets, strict=True)], nbytes)

    def is_direct(self) -> bool:
        """Whether the chunk lies in memory as it travels."""
        return len(self.pieces) == 1 and is_plain(self.pieces[0][0])

    def elements(self) -> Tensor | None:
        """The chunk as a flat view of its tensor, if it is direct."""
        if not self.is_direct():
            return None
        tensor, start, nbytes, _ = self.pieces[0]
        if tensor.requires_grad:
            tensor = tensor.detach()
        size = tensor.itemsize
        return tensor.as_strided((nbytes // size,), (1,), tensor.storage_offset() + start // size)

    def direct(self) -> Tensor | None:
        """The same, as bytes."""
        elements = self.elements()
        return None if elements is None else elements.view(torch.uint8)

    def spans(self) -> list[int] | None:
        """The address and the length of each piece, by turns, if all lie in the CPU's memory as they travel."""
        spans: list[int] = []
        for tensor, start, nbytes, _ in self.pieces:
            if not (tensor.is_cpu and is_plain(tensor) and (address := tensor.data_ptr())):
                return None
            spans += address + start, nbytes
        return spans

    def pack(self, buffer: Tensor, at: int = 0) -> None:
        """Copy the chunk into a byte tensor on the CPU, from byte `at` on."""
        base = buffer.data_ptr() + at
        for tensor, start, nbytes, offset in self.pieces:
            if tensor.is_cpu and is_plain(tensor) and (address := tensor.data_ptr()):
                copy(base + offset, address + start, nbytes, self.cold)
            else:
                _copy_piece(tensor, start, buffer.narrow(0, at + offset, nbytes), outward=True)

    def unpack(self, buffer: Tensor, at: int = 0) -> None:
        """Fill the chunk from a byte tensor on the CPU, from byte `at` on."""
        base = buffer.data_ptr() + at
        for tensor, start, nbytes, offset in self.pieces:
            if tensor.is_cpu and is_plain(tensor) and (address := tensor.data_ptr()):
                copy(address + start, base + offset, nbytes, self.cold)
            else:
                _copy_piece(tensor, start, buffer.narrow(0, at + offset, nbytes), outward=False)

    def copy_on_device(self, buffer: Tensor, *, outward: bool) -> None:
        """`pack` (outward) or `unpack` with a byte tensor on the device. Neighbours of one dtype share a kernel."""
        for dtype, group in itertools.groupby(self.pieces, _batch_of):
            pieces = list(group)
            if dtype is None:
                for tensor, start, nbytes, offset in pieces:
                    _copy_piece(tensor, start, buffer[offset : offset + nbytes], outward=outward)
                continue
            tensors = [piece[0] for piece in pieces]
            with torch.inference_mode():
                views = _torch.views_like(buffer[pieces[0][3] : pieces[-1][3] + pieces[-1][2]].view(dtype), tensors)
                _torch.copy_each(*((views, tensors) if outward else (tensors, views)))


@uncollected
def cut(tensors: Sequence[Tensor], alone: int, bucket: int, longest: int) -> list[Chunk]:
    """Gather tensors under `alone` bytes into chunks of up to `bucket`; cut the others into chunks of `longest`."""
    chunks: list[Chunk] = []
    pieces: list[Piece] = []
    filled = 0
    for tensor in tensors:
        nbytes = tensor.nbytes
        if nbytes >= alone:
            chunks += [Chunk.within(tensor, at, min(longest, nbytes - at)) for at in range(0, nbytes, longest)]
        elif nbytes:
            offset = filled + -filled % tensor.itemsize
            if offset + nbytes > bucket and pieces:
                chunks.append(Chunk(pieces, filled))
                pieces = []
                offset = 0
            pieces.append((tensor, 0, nbytes, offset))
            filled = offset + nbytes
    if pieces:
        chunks.append(Chunk(pieces, filled))
    if sum([chunk.nbytes for chunk in chunks]) >= SIZES.cold:
        for chunk in chunks:
            chunk.cold = True
    return chunks


def copy_across(target: Tensor, source: Tensor) -> Tensor:
    """`target.copy_(source)`, for tensors that may be on different devices.

    There CUDA makes a conj or neg source contiguous, which applies its sign, and then sets the bit again. A target's
    bits are safe: they go on a temporary that holds nothing yet.
    """
    if source.device != target.device:
        source = source.resolve_conj().resolve_neg()
    return target.copy_(source)


def copy_tensor(source: Tensor, target: Tensor, cold: bool = False) -> None:
    """Copy bit for bit, whatever the dtype and the strides."""
    if source.is_cpu and target.is_cpu and is_plain(source) and is_plain(target) and source.data_ptr():
        copy(target.data_ptr(), source.data_ptr(), source.nbytes, cold or source.nbytes >= SIZES.cold)
        return
    with torch.inference_mode():
        if not any(tensor.is_conj() or tensor.is_neg() for tensor in (source, target)):
            source = _as_integers(source)
            target = _as_integers(target)
        copy_across(target, source)


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's memory, read in order, is its value."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def host_bytes(nbytes: int) -> Tensor:
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu")


def view_bytes(buffer: object) -> Tensor:
    """A writable buffer as a byte tensor."""
    return torch.frombuffer(buffer, dtype=torch.uint8)


def _as_integers(tensor: Tensor) -> Tensor:
    """The same bits in a dtype that every copy kernel knows."""
    return tensor.detach().view(_INTEGER_OF_SIZE.get(tensor.itemsize, tensor.dtype))


def _batch_of(piece: Piece) -> torch.dtype | None:
    tensor, _, nbytes, _ = piece
    can_batch = tensor.dtype in _torch.BATCHED_DTYPES and nbytes == tensor.nbytes and is_plain(tensor)
    return tensor.dtype if can_batch else None


def _copy_piece(tensor: Tensor, start: int, raw: Tensor, *, outward: bool) -> None:
    """Copy between `raw` and the tensor's bytes from `start` on, touching and staging nothing else."""
    with torch.inference_mode():  # no autograd, and tensors made in inference mode can be written too
        if not tensor.is_conj() and not tensor.is_neg():
            tensor = _as_integers(tensor)
        flat = raw.view(tensor.dtype)
        done = 0
        first = start // tensor.itemsize
        for box in _boxes(tensor, first, first + flat.numel()):
            part = flat[done : done + box.numel()].view(box.shape)
            done += box.numel()
            if outward:
                copy_across(part, box)
            else:
                box.copy_(part)


def _boxes(tensor: Tensor, start: int, stop: int) -> Iterator[Tensor]:
    """Views that together hold the elements `start` to `stop` in row-major order: at most two for each dimension."""
    if stop - start == tensor.numel():
        yield tensor
        return
    row = tensor.numel() // len(tensor)
    first = -(-start // row)  # rows first <= i < last are taken whole
    last = stop // row
    if first > last:
        yield from _boxes(tensor[last], start - last * row, stop - last * row)
        return
    if start < first * row:
        yield from _boxes(tensor[first - 1], start % row, row)
    if first < last:
        yield tensor[first:last]
    if stop > last * row:
        yield from _boxes(tensor[last], 0, stop % row)
