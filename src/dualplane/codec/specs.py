"""What a receiver must know of each tensor before its bytes arrive."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch

_QUANTIZED = {torch.qint8, torch.qint32, torch.quint8, torch.quint4x2, torch.quint2x4}
DTYPE_NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in vars(torch).values() if type(dtype) is torch.dtype}
DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}

# By their number in a skeleton: each memory format, and the order in which it lays out the dimensions.
MEMORY_FORMATS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
_DIMENSION_ORDER = {torch.channels_last: (0, 2, 3, 1), torch.channels_last_3d: (0, 2, 3, 4, 1)}


class Spec(NamedTuple):
    """One dense tensor on the wire."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    on_device: bool
    memory_format: torch.memory_format
    nbytes: int

    def row_major(self, tensor: torch.Tensor) -> torch.Tensor:
        """A view of `tensor` whose row-major order is the order on the wire."""
        if self.memory_format is torch.contiguous_format:
            return tensor
        return tensor.permute(_DIMENSION_ORDER[self.memory_format])


def memory_format_of(tensor: torch.Tensor) -> int:
    """The number of the memory format in which a tensor that is not contiguous arrives."""
    if tensor.is_contiguous(memory_format=torch.channels_last):
        return 1
    return 2 if tensor.is_contiguous(memory_format=torch.channels_last_3d) else 0


def checked_shape(shape: Any) -> tuple[int, ...]:
    """`shape` as a tuple, if a tensor or an array could have it."""
    if not isinstance(shape, list | tuple) or not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError("a shape holds something other than sizes")
    if len(shape) > 1024 or math.prod(filter(None, shape)) >= 2**63:
        raise ValueError("a shape is too large for any tensor")
    return tuple(shape)


@functools.lru_cache(maxsize=8192, typed=True)
def spec_of_row(dtype_name: str, on_device: bool, format_number: int, *sizes: int) -> Spec:
    """The spec that a row of a skeleton's table stands for. Raises ValueError if there can be none."""
    dtype = DTYPES.get(dtype_name)
    if dtype is None or dtype in _QUANTIZED:
        raise ValueError(f"torch {torch.__version__} has no ordinary tensors of dtype {dtype_name!r:.40}")
    shape = checked_shape(sizes)
    if (format_number, len(shape)) not in ((0, len(shape)), (1, 4), (2, 5)) or type(on_device) is not bool:
        raise ValueError("a tensor has an impossible memory format or plane")
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes >= 2**63:
        raise ValueError("a tensor is larger than any memory")
    return Spec(dtype, shape, on_device, MEMORY_FORMATS[format_number], nbytes)
