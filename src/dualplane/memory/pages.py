"""Keeping page faults out of the way: faulting in small pages takes several times as long as copying into them."""

import bisect
import ctypes
import mmap
import os
from collections.abc import Iterable, Sequence

from torch import Tensor, UntypedStorage

from dualplane.system.jobs import start_job

HUGE_PAGE = 2 << 20
_WORTHWHILE = 128 << 10  # smaller tensors come from pages that the process already has
_WORTH_A_THREAD = 32 << 20  # below this, malloc mostly hands out pages that it has used before
_STEP = 2 * HUGE_PAGE
_GAP = 2 * mmap.PAGESIZE
_MADV_POPULATE_WRITE = 23  # Linux 5.14
_libc = ctypes.CDLL(None)
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.sbrk.argtypes = [ctypes.c_ssize_t]
_libc.sbrk.restype = ctypes.c_size_t

MEMORY = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE


def prepare(tensors: Sequence[Tensor]) -> None:
    """Get fresh CPU tensors ready to be filled from first to last: with huge pages, which another core faults in."""
    runs: list[list[int]] = []
    for start, nbytes in sorted((t.data_ptr(), t.nbytes) for t in tensors if t.nbytes >= _WORTHWHILE and t.is_cpu):
        if runs and start - runs[-1][1] <= _GAP:
            runs[-1][1] = start + nbytes
        else:
            runs.append([start - start % mmap.PAGESIZE, start + nbytes])
    runs = [run for run in runs if run[1] - run[0] >= HUGE_PAGE]
    for start, end in runs:
        _libc.madvise(start, end - start, mmap.MADV_HUGEPAGE)
    if sum(end - start for start, end in runs) >= _WORTH_A_THREAD:
        start_job(lambda: _fault_in(runs))


def _fault_in(runs: list[list[int]]) -> None:
    """From the far end, so as to meet the copy only once. It changes no data, so the memory may be freed meanwhile."""
    for start, end in reversed(runs):
        for at in reversed(range(start, end, _STEP)):
            if _libc.madvise(at, min(_STEP, end - at), _MADV_POPULATE_WRITE):
                return


def highest_on_heap(storages: Iterable[UntypedStorage]) -> UntypedStorage | None:
    """malloc hands memory back from the top of its heap only, so while this one lives, the others' pages stay."""
    top = _libc.sbrk(0)
    return max((each for each in storages if each.data_ptr() < top), key=UntypedStorage.data_ptr, default=None)


class MappedFiles:
    """The files that some tensors are mapped from. The tensors must outlive it, and never be written to."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        addresses = sorted(tensor.data_ptr() for tensor in tensors)
        self._ranges = []
        with open("/proc/self/maps", "rb") as maps:
            for span, _, _, _, inode, *_ in map(bytes.split, maps):
                start, end = (int(address, 16) for address in span.split(b"-"))
                if int(inode) and bisect.bisect_left(addresses, start) < bisect.bisect_left(addresses, end):
                    self._ranges.append((start, end))

    def release(self) -> None:
        """Give back the pages that have been read. They are read again if they are needed."""
        for start, end in self._ranges:
            _libc.madvise(start, end - start, mmap.MADV_DONTNEED)
