"""Copying and combining with the native core, if it could be built."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from dualplane._native import HAS_CORE, core

_MOST_TERMS = 64
# The number of the core's loop for each dtype, and each of "sum", "prod", "min" and "max".
KERNELS: dict[tuple[torch.dtype, str], int] = {
    (getattr(torch, dtype), op): number
    for number, (dtype, op) in enumerate(map(str.split, core.kernel_names() if HAS_CORE else ()))
}


def portable_copy(target: int, source: int, nbytes: int, past_cache: bool, /) -> None:
    """`past_cache` is only a hint, which libc has no way to take."""
    ctypes.memmove(target, source, nbytes)


copy = core.copy if HAS_CORE else portable_copy


def combine_natively(op: str, terms: Sequence[Tensor], into: Tensor, scale: float = 1.0) -> bool:
    """Combine contiguous tensors that are like `into`, left to right, in one pass. False if that is left to torch.

    Floats are each multiplied by `scale` first.
    """
    kernel = KERNELS.get((into.dtype, op))
    if kernel is None or not into.is_cpu or len(terms) > _MOST_TERMS:
        return False
    core.combine(kernel, into.data_ptr(), into.nbytes, scale, *[term.data_ptr() for term in terms])
    return True
