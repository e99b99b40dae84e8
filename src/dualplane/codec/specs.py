"""What a receiver must know of each tensor before its bytes arrive, and where it makes room for them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from dualplane import _torch, accelerator

_QUANTIZED = {torch.qint8, torch.qint32, torch.quint8, torch.quint4x2, torch.quint2x4}
DTYPE_NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in vars(torch).values() if type(dtype) is torch.dtype}
_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}

# By their number in a skeleton: each memory format, and the order in which it lays out the dimensions.
MEMORY_FORMATS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
_DIMENSION_ORDER = {torch.channels_last: (0, 2, 3, 1), torch.channels_last_3d: (0, 2, 3, 4, 1)}


class Spec(NamedTuple):
    """The description of one dense tensor in a message."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    on_device: bool
    memory_format: torch.memory_format
    nbytes: int

    def row_major(self, tensor: torch.Tensor) -> torch.Tensor:
        """A view of `tensor` whose row-major order is the order in which its elements are sent."""
        if self.memory_format is torch.contiguous_format:
            return tensor
        return tensor.permute(_DIMENSION_ORDER[self.memory_format])


def row_key(tensor: torch.Tensor, on_device: bool) -> tuple[Any, ...] | None:
    """What the spec of a strided tensor depends on. None if no plane carries the tensor."""
    if not (on_device or tensor.is_cpu) or tensor.is_nested or tensor.is_quantized:
        return None
    if tensor.is_contiguous():
        format_number = 0
    elif tensor.is_contiguous(memory_format=torch.channels_last):
        format_number = 1
    else:
        format_number = 2 if tensor.is_contiguous(memory_format=torch.channels_last_3d) else 0
    return tensor.dtype, tensor.shape, on_device, format_number


@functools.lru_cache(maxsize=8192)
def spec_and_row(key: tuple[Any, ...]) -> tuple[Spec, tuple[Any, ...]]:
    """The spec, and the row of a skeleton's table, for a `row_key`."""
    dtype, shape, on_device, format_number = key
    row = (DTYPE_NAMES[dtype], bool(on_device), format_number, *shape)
    return spec_of_row(*row), row


def dtype_named(name: str) -> torch.dtype:
    if name not in _DTYPES:
        raise ValueError(f"torch {torch.__version__} has no dtype {name!r:.40}")
    return _DTYPES[name]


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
    dtype = dtype_named(dtype_name)
    if dtype in _QUANTIZED:
        raise ValueError(f"torch {torch.__version__} has no ordinary tensors of dtype {dtype_name!r:.40}")
    shape = checked_shape(sizes)
    if (format_number, len(shape)) not in ((0, len(shape)), (1, 4), (2, 5)) or type(on_device) is not bool:
        raise ValueError("a tensor has an impossible memory format or plane")
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes >= 2**63:
        raise ValueError("a tensor is larger than any memory")
    return Spec(dtype, shape, on_device, MEMORY_FORMATS[format_number], nbytes)


class Placement:
    """The home of this rank's device tensors. A rank whose device is the CPU has none."""

    def __init__(self, device: torch.device) -> None:
        if accelerator.is_gpu(device) and device.index is None:
            device = accelerator.current_device()
        self.device = device

    def holds(self, tensor: torch.Tensor) -> bool:
        """Whether `tensor` is a device tensor, which travels on the data plane."""
        return not tensor.is_cpu and tensor.device == self.device

    def empty(
        self, shape: Sequence[int], dtype: torch.dtype, memory_format: torch.memory_format = torch.contiguous_format
    ) -> torch.Tensor:
        """An uninitialised tensor on the device."""
        return torch.empty(shape, dtype=dtype, device=self.device, memory_format=memory_format)

    def room_for(self, spec: Spec) -> torch.Tensor:
        """An uninitialised tensor that fits `spec`, on its plane."""
        return self.allocator(spec)()

    def allocator(self, spec: Spec) -> Callable[[], torch.Tensor]:
        """`room_for`, for many tensors of one spec."""
        if spec.on_device:
            return functools.partial(self.empty, spec.shape, spec.dtype, spec.memory_format)
        return _cpu_allocator(spec)


@functools.lru_cache(maxsize=8192)
def _cpu_allocator(spec: Spec) -> Callable[[], torch.Tensor]:
    strides = [0] * len(spec.shape)
    stride = 1
    for dimension in reversed(_DIMENSION_ORDER.get(spec.memory_format, range(len(strides)))):
        strides[dimension] = stride
        stride *= max(spec.shape[dimension], 1)
    return functools.partial(_torch.empty_on_cpu, spec.shape, tuple(strides), spec.dtype)
