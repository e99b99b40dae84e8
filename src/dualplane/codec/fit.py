"""The rules for what a tensor or an array of `out=` can take, and their messages.

Receives and reductions both go by them. `source` names what is to be written: "the message" or "the result".
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from dualplane.codec.errors import PathError, Unsendable
from dualplane.codec.kinds.arrays import describe_dtype, view_array
from dualplane.codec.kinds.tensors import require_own_data
from dualplane.codec.paths import describe, describe_tensor
from dualplane.codec.specs import DTYPE_NAMES, Spec
from dualplane.errors import MismatchError
from dualplane.memory.overlaps import Footprint, overlap_alike
from dualplane.memory.strides import ORDINARY, lacks_memory, overlaps_itself

MISSING: Any = object()  # stands at a place that only the other side has


class Misfit(PathError):
    """A place in `out=` that cannot take what belongs there. Its reason goes on from the path: `is ...`, `has ...`."""


def as_mismatch(problem: PathError, root: str = "out") -> MismatchError:
    """The public error for a Misfit, or for an Unsendable that `out` itself gave."""
    reason = problem if isinstance(problem, Misfit) else f"cannot be filled: {problem}"
    return MismatchError(f"{problem.path(root)} {reason}".rstrip(".") + ".")


def differs(out: Any, expected: str, source: str) -> Misfit:
    return Misfit(f"is {'missing' if out is MISSING else describe(out)}, but {source} has {expected} there")


def misplaced(out: Tensor, here: object, there: object, source: str) -> Misfit:
    return Misfit(f"is {describe(out)} on {here}, but {source} has it on {there}")


def check_tensor(out: Any, dtype: torch.dtype, shape: tuple[int, ...], layout: torch.layout, source: str) -> None:
    """Raise a PathError unless `out` is such a tensor, with a place of its own for each element, on any device."""
    if isinstance(out, Tensor) and (type(out) not in ORDINARY or out.is_nested):
        require_own_data(out)
    if not isinstance(out, Tensor) or out.dtype is not dtype or out.layout is not layout or out.shape != shape:
        raise differs(out, describe_tensor(dtype, shape, layout), source)
    if layout is torch.strided and not out.is_meta:
        if lacks_memory(out):
            raise Misfit("cannot be filled: it has no memory. Pass torch.empty_like of it")
        if not out.is_contiguous() and overlaps_itself(out):
            raise Misfit("has elements that share memory, as after `expand` or `unfold`. Pass a .contiguous() one")


def check_array(out: NDArray[Any], dtype: torch.dtype, shape: tuple[int, ...], source: str) -> None:
    """Raise a Misfit unless numpy can copy such a tensor into `out`, which may have any byte order and strides."""
    if out.dtype.name != DTYPE_NAMES[dtype] or out.shape != shape:
        raise differs(out, f"numpy {describe_tensor(dtype, shape)}", source)
    if not out.flags.writeable:
        raise Misfit("cannot be filled: it is not writable")


def view_to_fill(out: NDArray[Any], dtype: Any, shape: list[int], fortran: bool, spec: Spec) -> Tensor | None:
    """A tensor over `out` that can receive the very bytes of the array whose node has these fields. Else None."""
    if not _is_fillable(out):
        return None
    try:
        is_alike = describe_dtype(out.dtype) == dtype and list(out.shape) == shape
    except Unsendable:
        return None
    view = view_array(out.T if fortran else out)
    fits = is_alike and view.dtype is spec.dtype and view.shape == spec.shape and not overlaps_itself(view)
    return view if fits else None


def view_of_alike(out: NDArray[Any], dtype: Any, shape: tuple[int, ...]) -> Tensor | None:
    """A tensor over `out`, if numpy can copy a pooled array of this form into it. Else None."""
    if not (_is_fillable(out) and out.dtype == dtype and out.dtype.char == dtype.char and out.shape == shape):
        return None
    view = view_array(out)
    return None if out.dtype.metadata is not None or overlaps_itself(view) else view


def _is_fillable(out: NDArray[Any]) -> bool:
    return out.flags.writeable and not out.dtype.hasobject and min(out.strides, default=0) >= 0


def check_overlap(targets: Sequence[Footprint], sources: Sequence[Footprint] | None, paths: Iterable[str]) -> None:
    """Raise MismatchError for two targets that share memory, unless what is written to them shares it alike."""
    if sources is None or not overlap_alike(targets, sources):
        raise MismatchError(
            f"{' and '.join(paths)} overlap in memory, so one would overwrite the other. Give each memory of its own."
        )
