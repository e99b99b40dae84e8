"""Where a reduction's totals are written, and how they become the value that the caller gets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dualplane.codec import unwrapped
from dualplane.collectives.reduce.plans import DtypeGroup
from dualplane.memory import pages
from dualplane.memory.overlaps import mark_written, shield
from dualplane.system.collector import uncollected
from dualplane.values.operands import Operands
from dualplane.values.sparse import SparseLeaf, overwrite

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Results:
    """The totals of a reduction, by the index of their leaf. So are `targets`, the tensors and arrays of out=."""

    def __init__(self, rank: int, operands: Operands, targets: dict[int, Any]) -> None:
        self._rank = rank
        self._operands = operands
        self.targets = targets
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
    def allocate(self, groups: Sequence[DtypeGroup]) -> None:
        """Choose a tensor for each total that this rank gets."""
        for group in groups:
            for index in group.indices if group.is_for(self._rank) else ():
                target = self.targets.get(index)
                if isinstance(target, Tensor) and index not in self.sparse and target.dtype is group.recipe.result:
                    total = unwrapped(target).detach()
                    self._given.append(total)
                else:
                    total = _empty_for(self._operands.leaves[index], group.recipe.result)
                    self._fresh.append(total)
                self.totals[index] = total
        if self._given:
            mark_written(self._given)

    def prepare_to_stream(self, groups: Sequence[DtypeGroup]) -> None:
        """A stream writes some totals before it has read every input, so inputs that an out= overlaps are copied."""
        if self._fresh:
            pages.prepare(self._fresh)
        if self._given:
            leaves = self._operands.leaves
            indices = [index for group in groups for index in group.indices]
            safe = shield([leaves[index] for index in indices], [self.totals[index] for index in indices])
            for index, leaf in zip(indices, safe, strict=True):
                leaves[index] = leaf

    def value(self) -> Any:
        """This rank's result, or None if it gets none."""
        start = 0
        for tree, dst in zip(self._operands.trees, self._operands.dsts, strict=True):
            if dst is None or dst == self._rank:
                return tree.rebuild([self._leaf(index) for index in range(start, start + len(tree.leaves))])
            start += len(tree.leaves)
        return None

    def _leaf(self, index: int) -> Any:
        total = self.totals.get(index)
        target = self.targets.get(index)
        original = self._operands.originals[index]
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
