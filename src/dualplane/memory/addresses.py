"""Host memory by its address, for loops in which a view of each tensor would cost more than its bytes."""

import ctypes
import operator
import sys
from collections.abc import Sequence

from torch import Tensor

# The whole address space. A slice of it is valid for as long as whatever owns those bytes is kept alive.
MEMORY = memoryview((ctypes.c_char * sys.maxsize).from_address(0)).cast("B")

_is_cpu = operator.attrgetter("is_cpu")


def plain_addresses(tensors: Sequence[Tensor]) -> list[int] | None:
    """Where each tensor starts. None unless each has host memory that, read in order, is its value."""
    are_plain = all(map(_is_cpu, tensors)) and all(map(Tensor.is_contiguous, tensors))
    if not are_plain or any(map(Tensor.is_conj, tensors)) or any(map(Tensor.is_neg, tensors)):
        return None
    addresses = list(map(Tensor.data_ptr, tensors))
    return addresses if all(addresses) else None
