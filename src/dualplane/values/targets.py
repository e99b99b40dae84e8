"""Checking the out= of a reduction against what is going to be written there."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dualplane.codec import describe, flatten, unwrapped
from dualplane.collectives.reduce.arithmetic import ORDINARY
from dualplane.errors import MismatchError
from dualplane.memory.overlaps import Footprint, overlap_alike, overlapping
from dualplane.memory.strides import lacks_memory, overlaps_itself
from dualplane.values import sparse
from dualplane.values.operands import Operands


def find_targets(operands: Operands, out: Any) -> dict[int, Any]:
    """The tensors and arrays of `out`, by the index of their leaf. Raises MismatchError unless they all fit."""
    targets = {}
    for index, target in enumerate(_line_up(operands, out)):
        if problem := _misfit(operands, index, unwrapped(target)):
            raise MismatchError(f"out= does not fit at {operands.paths()[index]}: {problem}.")
        if isinstance(operands.leaves[index], Tensor) and isinstance(target, Tensor | np.ndarray):
            targets[index] = target
    if len(targets) > 1:
        _check_overlaps(operands, targets)
    return targets


def _check_overlaps(operands: Operands, targets: dict[int, Any]) -> None:
    """Memory can hold two results only if they are the same there."""
    dense = {index: unwrapped(target) for index, target in targets.items() if _is_dense(target)}
    for pair in overlapping(dense):
        sources = [unwrapped(operands.originals[index]) for index in pair]
        if not (
            all(map(_is_dense, sources))
            and sources[0].dtype == sources[1].dtype
            and overlap_alike([Footprint.of(dense[index]) for index in pair], list(map(Footprint.of, sources)))
        ):
            places = " and ".join(operands.paths()[index] for index in pair)
            raise MismatchError(
                f"out= does not fit: its tensors at {places} overlap in memory, and the value's do not in the same "
                "way, so one result would overwrite the other. Give each memory of its own."
            )


def _is_dense(leaf: Any) -> bool:
    return leaf.layout is torch.strided if isinstance(leaf, Tensor) else isinstance(leaf, np.ndarray)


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
        dtype = str(_dtype_for(operands, leaf, target.dtype.name == original.dtype.name)).removeprefix("torch.")
        if (target.dtype.name, target.shape) != (dtype, leaf.shape) or not target.flags.writeable:
            return f"it has {describe(target)} there, and the result needs a writable {dtype}{list(leaf.shape)}"
    return None


def _dtype_for(operands: Operands, leaf: Tensor, is_like_leaf: bool) -> torch.dtype:
    """The dtype that a target needs. Integers go into int64, or wrap around in their own."""
    return operands.recipe(leaf.dtype, wraps=is_like_leaf).result


def _tensor_misfit(operands: Operands, leaf: Tensor, target: Any) -> str | None:
    dtype = _dtype_for(operands, leaf, isinstance(target, Tensor) and target.dtype == leaf.dtype)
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
