"""Where a reduction's totals are written, and how they become the value that the caller gets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dualplane.codec import unwrapped
from dualplane.collectives.reduce.plans import Run
from dualplane.memory import pages
from dualplane.memory.aliasing import mark_written, shield
from dualplane.system.collector import uncollected
from dualplane.values.operands import Operands
from dualplane.values.sparse import SparseLeaf, overwrite

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Results:
    """Everything here is by the index of its leaf. `targets` are the tensors and arrays of out=."""

    def __init__(self, rank: int, operands: Operands, targets: dict[int, Any]) -> None:
        self._rank, self._operands, self.targets = rank, operands, targets
        self.totals: dict[int, Any] = {}
        self.sparse: dict[int, SparseLeaf] = {}  # the totals that are rows of a sparse result
        self._fresh: list[Tensor] = []
        self._given: list[Tensor] = []

    def wrapping(self) -> tuple[int, ...]:
        """The integer leaves whose target is narrower than their result would be."""
        operands = self._operands
        return tuple(
            index
            for index, target in self.targets.items()
            if target.itemsize < operands.recipe(operands.leaves[index].dtype).result.itemsize
        )

    @uncollected
    def make_room(self, runs: Sequence[Run]) -> None:
        """Choose a tensor for each total that this rank gets."""
        for run in runs:
            for index in run.indices if run.is_for(self._rank) else ():
                target = self.targets.get(index)
                if isinstance(target, Tensor) and index not in self.sparse and target.dtype is run.recipe.result:
                    self._given.append(total := unwrapped(target).detach())
                else:
                    self._fresh.append(total := _empty_for(self._operands.leaves[index], run.recipe.result))
                self.totals[index] = total
        if self._given:
            mark_written(self._given)

    def prepare_to_stream(self, runs: Sequence[Run]) -> None:
        """A stream writes some totals before it has read every input, so inputs that an out= overlaps are copied."""
        if self._fresh:
            pages.prepare(self._fresh)
        if self._given:
            leaves, indices = self._operands.leaves, [index for run in runs for index in run.indices]
            safe = shield([leaves[index] for index in indices], [self.totals[index] for index in indices])
            for index, leaf in zip(indices, safe, strict=True):
                leaves[index] = leaf

    def inputs(self, run: Run) -> list[Tensor]:
        leaves = self._operands.leaves
        return [leaves[index] for index in run.indices]

    def outputs(self, run: Run) -> list[Tensor]:
        return [self.totals[index] for index in run.indices] if run.is_for(self._rank) else []

    def value(self) -> Any:
        """This rank's result, or None if it gets none."""
        start = 0
        for tree, dst in zip(self._operands.trees, self._operands.dsts, strict=True):
            if dst is None or dst == self._rank:
                return tree.rebuild([self._leaf(index) for index in range(start, start + len(tree.leaves))])
            start += len(tree.leaves)
        return None

    def _leaf(self, index: int) -> Any:
        total, target, original = self.totals.get(index), self.targets.get(index), self._operands.originals[index]
        if index in self.sparse:
            total = self.sparse[index].rebuild(self.totals[index])
            if target is not None:
                overwrite(target, total.to(target.dtype))
        elif isinstance(target, Tensor) and target.dtype is not self.totals[index].dtype:
            with torch.inference_mode(target.is_inference()):
                unwrapped(target).copy_(total)
        elif isinstance(total, Tensor) and not isinstance(original, Tensor):
            total = _as_numpy(total, original)
            if target is not None:
                target[...] = total
        return total if target is None else target


def _empty_for(leaf: Tensor, dtype: torch.dtype) -> Tensor:
    channels_last = None if leaf.is_contiguous() else _CHANNELS_LAST.get(leaf.dim())
    if channels_last is not None and leaf.is_contiguous(memory_format=channels_last):
        return torch.empty_like(leaf, dtype=dtype, memory_format=channels_last)
    return torch.empty_like(leaf, dtype=dtype, memory_format=torch.contiguous_format)


def _as_numpy(total: Tensor, original: Any) -> Any:
    """With the original's very dtype, byte order included, unless the op has changed it."""
    array = total.numpy()
    if array.dtype == original.dtype.newbyteorder("="):
        array = array.view(original.dtype) if original.dtype.isnative else array.astype(original.dtype)
    return array[()] if isinstance(original, np.generic) else array
