"""Copying and adding with the C extension, if it could be built."""

from collections.abc import Sequence
from ctypes import memmove

import torch
from torch import Tensor

__all__ = ["IS_NATIVE", "add_natively", "copy"]

_MOST_TERMS = 64
_ADDED = (torch.float32, torch.float64)


def portable_copy(target: int, source: int, nbytes: int, past_cache: bool, /) -> None:
    """`past_cache` is only a hint, which libc has no way to take."""
    memmove(target, source, nbytes)


try:
    from dualplane._native.kernels import add_up, copy
except ImportError:
    copy = portable_copy

IS_NATIVE = copy is not portable_copy


def add_natively(terms: Sequence[Tensor], into: Tensor) -> bool:
    """Add contiguous tensors that are like `into`, left to right, in one pass. False if that is left to torch."""
    if not (IS_NATIVE and into.is_cpu and into.dtype in _ADDED and len(terms) <= _MOST_TERMS):
        return False
    add_up(into.data_ptr(), into.nbytes, into.dtype is torch.float64, *[term.data_ptr() for term in terms])
    return True
