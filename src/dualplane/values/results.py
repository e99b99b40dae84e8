"""Where a reduction's totals are written, in its out= or in new tensors, and how they become the caller's value."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dualplane.codec import describe, fit, flatten, unwrapped
from dualplane.codec.errors import PathError
from dualplane.collectives.reduce.plans import DtypeGroup
from dualplane.memory import pages
from dualplane.memory.overlaps import Footprint, mark_written, overlapping, shield
from dualplane.memory.strides import ORDINARY
from dualplane.system.collector import uncollected
from dualplane.values.operands import Operands
from dualplane.values.sparse import SparseLeaf, format_of, overwrite

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_SOURCE = "the result"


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


def find_targets(operands: Operands, out: Any) -> dict[int, Any]:
    """The tensors and arrays of `out`, by the index of their leaf. Raises MismatchError unless they all fit."""
    targets = {}
    for index, target in enumerate(_line_up(operands, out)):
        original = operands.originals[index]
        leaf = operands.leaves[index]
        try:
            if isinstance(original, Tensor):
                _check_tensor(operands, leaf, unwrapped(target))
            elif isinstance(target, Tensor):
                raise fit.differs(target, describe(original), _SOURCE)
            elif isinstance(leaf, Tensor) and isinstance(target, np.ndarray):
                dtype = operands.recipe(leaf.dtype, wraps=target.dtype.name == original.dtype.name).result
                fit.check_array(target, dtype, leaf.shape, _SOURCE)
            else:
                continue  # An array need not have a target, and a number has none.
        except PathError as problem:
            raise fit.as_mismatch(problem, operands.trees[0].paths("out")[index]) from None
        targets[index] = target
    if len(targets) > 1:
        _check_overlaps(operands, targets)
    return targets


def _line_up(operands: Operands, out: Any) -> list[Any]:
    """What `out` has at the place of each leaf, if anything."""
    tree = flatten(out)
    if tree.key == operands.trees[0].key:
        return tree.leaves
    places = dict(zip(tree.paths("out"), tree.leaves, strict=True))
    found = [places.pop(path, fit.MISSING) for path in operands.trees[0].paths("out")]
    for path, spare in places.items():
        if isinstance(spare, Tensor):
            raise fit.as_mismatch(fit.differs(spare, "nothing", _SOURCE), path)
    return found


def _check_tensor(operands: Operands, leaf: Tensor, target: Any) -> None:
    """Integers go into int64, or wrap around in their own dtype. A sparse result may go into a dense tensor."""
    wraps = isinstance(target, Tensor) and target.dtype is leaf.dtype
    layout = torch.strided if _is_dense(target) else leaf.layout
    fit.check_tensor(target, operands.recipe(leaf.dtype, wraps).result, leaf.shape, layout, _SOURCE)
    if type(target) not in ORDINARY:
        raise fit.Misfit(f"is of the subclass {type(target).__qualname__}. Pass an ordinary tensor")
    if target.device != leaf.device:
        raise fit.misplaced(target, target.device, leaf.device, _SOURCE)
    if layout is not torch.strided and format_of(target) != format_of(leaf):
        raise fit.Misfit("has other blocks or dense dimensions than the result. Pass a dense tensor")


def _check_overlaps(operands: Operands, targets: dict[int, Any]) -> None:
    dense = {index: unwrapped(target) for index, target in targets.items() if _is_dense(target)}
    for pair in overlapping(dense):
        first, second = (unwrapped(operands.originals[index]) for index in pair)
        reduce_alike = _is_dense(first) and _is_dense(second) and first.dtype == second.dtype
        sources = [Footprint.of(first), Footprint.of(second)] if reduce_alike else None
        paths = (operands.trees[0].paths("out")[index] for index in pair)
        fit.check_overlap([Footprint.of(dense[index]) for index in pair], sources, paths)


def _is_dense(leaf: Any) -> bool:
    return leaf.layout is torch.strided if isinstance(leaf, Tensor) else isinstance(leaf, np.ndarray)
