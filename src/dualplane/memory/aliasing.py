"""Writing into an out= that may share memory with the input."""

from __future__ import annotations

import bisect
from collections.abc import Sequence

import torch
from torch import Tensor

from dualplane.memory.chunks import copy_tensor
from dualplane.memory.overlaps import span_of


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
    torch.autograd.graph.increment_version([t for t in tensors if t is not None and not t.is_inference()])
