"""Which tensors and arrays have memory in common, to the byte, and how to write into those that do."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dualplane import _torch
from dualplane.memory.chunks import copy_tensor

Span = tuple[int, int, int]  # the first byte, the end, and whose they are


class Footprint(NamedTuple):
    """The addresses at which the elements of a dense tensor or an array lie. Strides are in bytes."""

    address: int
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    encoding: str  # all else that decides what the bytes mean

    @classmethod
    def of(cls, leaf: Any) -> Footprint:
        if isinstance(leaf, Tensor):
            address = leaf.data_ptr()
            strides = [stride * leaf.itemsize for stride in leaf.stride()]
            encoding = f"{leaf.dtype} {leaf.is_conj()} {leaf.is_neg()}"
        else:
            leaf = np.asarray(leaf)
            address = leaf.ctypes.data
            strides = leaf.strides
            encoding = leaf.dtype.str
        used = tuple(stride if size > 1 else 0 for size, stride in zip(leaf.shape, strides, strict=True))
        return cls(address, leaf.itemsize, tuple(leaf.shape), used, encoding)

    def span(self, pitch: int = 0) -> tuple[int, int]:
        """Its first byte and its end. With `pitch`, those of one row, if memory is cut into rows of that length."""
        steps = zip(self.shape, self.strides, strict=True)
        reaches = [(size - 1) * stride for size, stride in steps if not pitch or stride % pitch]
        start = self.address + sum(reach for reach in reaches if reach < 0)
        return start, start + sum(map(abs, reaches)) + self.itemsize


def span_of(leaf: Any) -> tuple[int, int]:
    """The first byte and the end of a dense tensor or an array that is not empty."""
    if isinstance(leaf, Tensor) and leaf.is_contiguous():
        start = leaf.data_ptr()
        return start, start + leaf.nbytes
    return Footprint.of(leaf).span()


def overlapping(leaves: Mapping[int, Any]) -> list[tuple[int, int]]:
    """The keys of each two dense tensors or arrays that share a byte. The columns of a matrix share none."""
    pairs = []
    for cluster in _clusters([(*span_of(leaf), key) for key, leaf in leaves.items() if leaf.nbytes]):
        prints = {key: Footprint.of(leaves[key]) for _, _, key in cluster}
        for first, second in _crossing(_within_a_row(prints) or cluster):
            if np.shares_memory(_phantom(prints[first]), _phantom(prints[second])):
                pairs.append((min(first, second), max(first, second)))
    return sorted(pairs)


def overlap_alike(targets: Sequence[Footprint], sources: Sequence[Footprint]) -> bool:
    """Whether two targets overlap just as their sources do, so that both want the same in each common byte."""
    shifts = {target.address - source.address for target, source in zip(targets, sources, strict=True)}
    return len(shifts) == 1 and all(target[1:] == source[1:] for target, source in zip(targets, sources, strict=True))


def _clusters(spans: list[Span]) -> list[list[Span]]:
    """The groups of two or more spans that hang together."""
    clusters: list[list[Span]] = []
    reach = 0
    for span in sorted(spans):
        if not clusters or span[0] >= reach:
            clusters.append([])
        clusters[-1].append(span)
        reach = max(reach, span[1])
    return [cluster for cluster in clusters if len(cluster) > 1]


def _within_a_row(prints: Mapping[int, Footprint]) -> list[Span] | None:
    """Spans that tell columns apart, so that n of them do not take n² comparisons. None if these are no columns."""
    pitch = math.gcd(*(max(map(abs, each.strides), default=0) for each in prints.values()))
    if not pitch:
        return None
    rows = [(*each.span(pitch), key) for key, each in prints.items()]
    base = min(rows)[0]
    spans = [((start - base) % pitch, (start - base) % pitch + end - start, key) for start, end, key in rows]
    return spans if all(end <= pitch for _, end, _ in spans) else None


def _crossing(spans: list[Span]) -> Iterator[tuple[int, int]]:
    begun: list[Span] = []
    for span in sorted(spans):
        begun = [earlier for earlier in begun if earlier[1] > span[0]]
        yield from ((earlier[2], span[2]) for earlier in begun)
        begun.append(span)


def _phantom(footprint: Footprint) -> Any:
    """What numpy takes for an array at those addresses, which may be a GPU's. It must never be read."""
    address, itemsize, shape, strides, _ = footprint
    interface = {"version": 3, "data": (address, True), "shape": shape, "strides": strides, "typestr": f"|V{itemsize}"}
    return SimpleNamespace(__array_interface__=interface)


def is_same_view(a: Tensor, b: Tensor) -> bool:
    return a is b or (
        a.data_ptr() == b.data_ptr()
        and (a.dtype, a.shape, a.stride(), a.is_conj(), a.is_neg())
        == (b.dtype, b.shape, b.stride(), b.is_conj(), b.is_neg())
    )


def shield(sources: Sequence[Tensor], targets: Sequence[Tensor]) -> list[Tensor]:
    """`sources`, with a copy in place of each that writing the `targets` could change before it is read.

    A source that is its own target, and overlaps no other, is safe: each element is read before it is written.
    """
    if len(sources) == 1 and is_same_view(sources[0], targets[0]):
        return list(sources)
    spans = [span_of(target) for target in targets if target.numel()]
    starts = sorted(start for start, _ in spans)
    ends = sorted(end for _, end in spans)
    safe = []
    for source, target in zip(sources, targets, strict=True):
        start, end = span_of(source)
        overlaps = bisect.bisect_left(starts, end) - bisect.bisect_right(ends, start)
        if source.numel() and overlaps > is_same_view(source, target):
            safe.append(torch.empty_like(source))
            copy_tensor(source, safe[-1])
        else:
            safe.append(source)
    return safe


def mark_written(tensors: Sequence[Tensor | None]) -> None:
    """Tell autograd of writes that bypass torch, so that it refuses a backward through the old values."""
    _torch.increment_versions([tensor for tensor in tensors if tensor is not None])
