"""Getting memory for large results quickly."""

from __future__ import annotations

import ctypes
import mmap
import os
from collections.abc import Sequence

from torch import Tensor

HUGE_PAGE = 2 << 20
_WORTHWHILE = 128 << 10  # smaller tensors come from pages that the process already has
_GAP = 2 * mmap.PAGESIZE
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

MEMORY = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE


def prefer_huge_pages(tensors: Sequence[Tensor]) -> None:
    """Ask for huge pages under fresh CPU tensors. Faulting in small pages takes several times as long as a copy."""
    runs: list[list[int]] = []
    for start, nbytes in sorted((t.data_ptr(), t.nbytes) for t in tensors if t.nbytes >= _WORTHWHILE and t.is_cpu):
        if runs and start - runs[-1][1] <= _GAP:
            runs[-1][1] = start + nbytes
        else:
            runs.append([start - start % mmap.PAGESIZE, start + nbytes])
    for start, end in runs:
        if end - start >= HUGE_PAGE:
            _madvise(start, end - start, mmap.MADV_HUGEPAGE)
