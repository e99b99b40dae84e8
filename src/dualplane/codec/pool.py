"""Pooling: in a value with very many small arrays and tensors, one tensor of bytes carries them end to end.

A pooled leaf is the item `[POOLED, form, offset]`. Its form is its dtype and sizes, as in `<f4 2 3` for an array or
`float32 2 3` for a tensor. The pool is the skeleton's last tensor.
"""

import ctypes
import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dualplane import _torch
from dualplane.codec.skeleton import LARGE, POOLED
from dualplane.codec.specs import DTYPE_NAMES, checked_shape, dtype_named
from dualplane.memory.strides import lacks_memory

FEW_TENSORS = 4096  # So many keep a tensor of their own, and with it their name in a checkpoint.
POOLABLE = (np.ndarray, Tensor)
_NUMBERS = "biufc"


class PoolWriter:
    """The writer's side of a pool. It is false while it is empty."""

    def __init__(self) -> None:
        self._bytes = bytearray()
        self._items: dict[int, tuple[int, str, int]] = {}  # by the leaf's id
        self._leaves: list[Any] = []  # Holding them keeps their ids taken.

    def __bool__(self) -> bool:
        return bool(self._items)

    def add(self, leaf: Any) -> tuple[int, str, int] | None:
        """The item for an array, or for a tensor that `can_pool`. None if it needs a tensor of its own."""
        if (item := self._items.get(id(leaf))) is not None:
            return item
        form = _form_of(leaf.dtype, leaf.shape)
        if form is None or (type(leaf) is np.ndarray and (leaf.flags.fnc or leaf.dtype.metadata is not None)):
            return None
        item = self._items[id(leaf)] = POOLED, form, len(self._bytes)
        self._leaves.append(leaf)
        # `Tensor.numpy()` would stop the tensor's storage from ever being resized.
        self._bytes += leaf.tobytes() if type(leaf) is np.ndarray else ctypes.string_at(leaf.data_ptr(), leaf.nbytes)
        return item

    def as_tensor(self) -> Tensor:
        return torch.frombuffer(self._bytes, dtype=torch.uint8)


class PoolReader:
    """The reader's side of a pool. Each leaf gets memory of its own."""

    def __init__(self, pool: Tensor) -> None:
        self._bytes = pool.numpy().reshape(-1).view(np.uint8)
        self._leaves: dict[int, Any] = {}  # by offset

    def take(self, form: str, offset: int) -> Any:
        if (leaf := self._leaves.get(offset)) is None:
            dtype, shape, nbytes = _parse(form)
            if not 0 <= offset <= self._bytes.size - nbytes:
                raise ValueError("a leaf lies outside its pool")
            if isinstance(dtype, np.dtype):
                leaf = np.ndarray(shape, dtype, self._bytes, offset).copy()
            else:
                leaf = torch.empty(shape, dtype=dtype, device="cpu")
                ctypes.memmove(leaf.data_ptr(), self._bytes[offset : offset + nbytes].tobytes(), nbytes)
            self._leaves[offset] = leaf
        return leaf


def can_pool(tensor: Tensor) -> bool:
    """Whether a tensor is no more than its bytes in the host's memory."""
    is_dense = tensor.is_cpu and tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    if not is_dense or _torch.is_under_transform(tensor) or lacks_memory(tensor):
        return False
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()) and tensor.stride()[-1:] in ((), (1,))


@functools.lru_cache(maxsize=4096)
def _form_of(dtype: Any, shape: tuple[int, ...]) -> str | None:
    is_array = isinstance(dtype, np.dtype)
    if (is_array and dtype.kind not in _NUMBERS) or not 0 < math.prod(shape) * dtype.itemsize < LARGE:
        return None
    return " ".join([dtype.str if is_array else DTYPE_NAMES[dtype], *map(str, shape)])


@functools.lru_cache(maxsize=4096)
def _parse(form: str) -> tuple[Any, tuple[int, ...], int]:
    name, *sizes = form.split()
    is_array = name[0] in "<>|" and name[1] in _NUMBERS and name[2:].isdigit()
    dtype: Any = np.dtype(name) if is_array else dtype_named(name)
    shape = checked_shape(list(map(int, sizes)))
    return dtype, shape, math.prod(shape) * dtype.itemsize
