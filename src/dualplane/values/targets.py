"""Pairs the leaves of a reduction with those of its out=, which must fit by the codec's rules."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dualplane.codec import describe, fit, flatten, unwrapped
from dualplane.codec.errors import PathError
from dualplane.memory.overlaps import Footprint, overlapping
from dualplane.memory.strides import ORDINARY
from dualplane.values import sparse
from dualplane.values.operands import Operands

_SOURCE = "the result"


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
    if layout is not torch.strided and sparse.format_of(target) != sparse.format_of(leaf):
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
