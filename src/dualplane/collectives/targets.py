"""Checking the out= of a reduction against what is going to be written there."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dualplane.codec import describe, flatten, lacks_memory, overlaps_itself
from dualplane.collectives import sparse
from dualplane.collectives.aliasing import is_same_view
from dualplane.collectives.operands import ORDINARY, Operands
from dualplane.errors import MismatchError


def find_targets(operands: Operands, out: Any) -> dict[int, Any]:
    """The tensors and arrays of `out`, by the index of their leaf. Raises MismatchError unless they all fit."""
    targets = {}
    for index, target in enumerate(_line_up(operands, out)):
        if problem := _misfit(operands, index, target):
            raise MismatchError(f"out= does not fit at {operands.paths()[index]}: {problem}.")
        if isinstance(operands.leaves[index], Tensor) and isinstance(target, Tensor | np.ndarray):
            targets[index] = target
    if len(targets) > 1:
        _check_ties(operands, targets)
    return targets


def _check_ties(operands: Operands, targets: dict[int, Any]) -> None:
    """One tensor can hold two results only if they are the same."""
    first_at: dict[int, int] = {}
    for index, target in targets.items():
        if not (isinstance(target, Tensor) and target.layout is torch.strided and target.numel()):
            continue
        first = first_at.setdefault(target.data_ptr(), index)
        if first != index and is_same_view(targets[first], target):
            leaves = operands.leaves[first], operands.leaves[index]
            if not (all(leaf.layout is torch.strided for leaf in leaves) and is_same_view(*leaves)):
                places = " and ".join(operands.paths()[at] for at in (first, index))
                raise MismatchError(f"out= does not fit: it has one tensor at {places}, and the value has two.")


def _line_up(operands: Operands, out: Any) -> list[Any]:
    """What `out` has at the place of each leaf, if anything."""
    tree = flatten(out)
    if tree.key == operands.trees[0].key:
        return tree.leaves
    places = dict(zip(tree.paths(), tree.leaves, strict=True))
    found = [places.pop(path, None) for path in operands.paths()]
    for path, spare in places.items():
        if isinstance(spare, Tensor):
            raise MismatchError(f"out= does not fit at {path}: it has a tensor there, and the value has nothing.")
    return found


def _misfit(operands: Operands, index: int, target: Any) -> str | None:
    """A tensor needs a tensor as its target, an array may have an array, and a number has none."""
    original, leaf = operands.originals[index], operands.leaves[index]
    if isinstance(original, Tensor):
        return _tensor_misfit(operands, leaf, target)
    if isinstance(target, Tensor):
        return f"it has a tensor there, and the value has {describe(original)}"
    if isinstance(leaf, Tensor) and isinstance(target, np.ndarray):
        dtype = str(operands.recipe(leaf.dtype).result).removeprefix("torch.")
        if (target.dtype.name, target.shape) != (dtype, leaf.shape) or not target.flags.writeable:
            return f"it has {describe(target)} there, and the result needs a writable {dtype}{list(leaf.shape)}"
    return None


def _tensor_misfit(operands: Operands, leaf: Tensor, target: Any) -> str | None:
    dtype = operands.recipe(leaf.dtype).result
    is_ordinary = type(target) in ORDINARY and not (target.is_nested or target.is_mkldnn)
    if not is_ordinary or (target.dtype, target.shape, target.device) != (dtype, leaf.shape, leaf.device):
        found = describe(target) + (f" on {target.device}" if isinstance(target, Tensor) else "")
        wanted = f"{str(dtype).removeprefix('torch.')}{list(leaf.shape)} on {leaf.device}"
        return f"it has {found} there, and the result is {wanted}"
    if target.layout is not torch.strided:
        if leaf.layout is not target.layout or sparse.format_of(leaf) != sparse.format_of(target):
            return f"its {describe(target)} there is laid out unlike the value's {describe(leaf)}. Pass a dense tensor"
    elif lacks_memory(target):
        return "its tensor there has no memory. Pass torch.empty_like of it"
    elif not target.is_contiguous() and overlaps_itself(target):
        return "its tensor there is expanded or unfolded, so its elements share memory. Pass a .contiguous() one"
    return None
