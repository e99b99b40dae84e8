"""Pooling: in a value with very many small arrays and tensors, one tensor of bytes carries them end to end.

A pooled leaf is the item `[POOLED, form, offset]`. Its form is its dtype and sizes, as in `<f4 2 3` for an array or
`float32 2 3` for a tensor. The pool is the skeleton's last tensor.
"""

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dualplane import _torch
from dualplane.codec.kinds.arrays import decode_raw_dtype, describe_dtype, view_array
from dualplane.codec.skeleton import LARGE, POOLED
from dualplane.codec.specs import DTYPE_NAMES, checked_shape, spec_of_row
from dualplane.memory.overlaps import Footprint
from dualplane.memory.strides import lacks_memory

FEW_TENSORS = 4096  # In a State's item, so many keep a tensor of their own, and with it their name in a checkpoint.


class Pooling(NamedTuple):
    """A rule for which leaves are pooled."""

    types: tuple[type, ...]
    after: int  # tensors
    too_large: int  # bytes


NO_POOLING = Pooling((), 0, 0)
FOR_STORAGE = Pooling((np.ndarray, Tensor), FEW_TENSORS, LARGE)
# A tensor must stay apart, so that an `out=` can overlap as the sender's value does. It is also cheaper than an array.
FOR_SENDING = Pooling((np.ndarray,), 16, 8 << 10)

Node = list[Any]
_ORIGINALS = "pooled_arrays"  # the attribute in which a pool that is sent keeps the arrays that it copied, by offset


class PoolWriter:
    """The writer's side of a pool. It is false until it has a leaf."""

    def __init__(self, pooling: Pooling) -> None:
        self._too_large = pooling.too_large
        self._is_sent = pooling is FOR_SENDING
        self._arrays: dict[int, NDArray[Any]] = {}
        self._bytes = bytearray()
        self._is_used = False

    def __bool__(self) -> bool:
        return self._is_used

    def add_array(self, array: NDArray[Any]) -> Node | None:
        """Its node, or None if it needs a tensor of its own."""
        dtype = array.dtype
        if array.nbytes >= self._too_large or dtype.metadata is not None or (array.ndim > 1 and array.flags.fnc):
            return None
        form = _array_form(dtype, dtype.char, array.shape)
        if form is None:
            return None
        self._arrays[len(self._bytes)] = array
        return self._add(form, array.tobytes())

    def add_tensor(self, tensor: Tensor) -> Node | None:
        """The same, for a tensor that `can_pool`."""
        if not 0 < tensor.nbytes < self._too_large:
            return None
        # `Tensor.numpy()` would stop the tensor's storage from ever being resized.
        data = ctypes.string_at(tensor.data_ptr(), tensor.nbytes)
        return self._add(_form(DTYPE_NAMES[tensor.dtype], tensor.shape), data)

    def _add(self, form: str, data: bytes) -> Node:
        node = [POOLED, form, len(self._bytes)]
        self._bytes += data
        self._is_used = True
        return node

    def as_tensor(self) -> Tensor:
        pool = torch.frombuffer(self._bytes or bytearray(1), dtype=torch.uint8)
        if self._is_sent:
            setattr(pool, _ORIGINALS, self._arrays)
        return pool


class PoolReader:
    """The reader's side of a pool. Each leaf gets memory of its own."""

    def __init__(self, pool: Tensor) -> None:
        self._bytes = pool.numpy().reshape(-1).view(np.uint8).data
        self._untaken = len(self._bytes)

    def take(self, form: str, offset: int) -> Any:
        if type(form) is not str:
            raise ValueError("a pooled leaf has no form")
        dtype, shape, nbytes = parse_form(form)
        self._untaken -= nbytes
        if self._untaken < 0 or not 0 <= offset <= len(self._bytes) - nbytes:
            raise ValueError("a leaf lies outside its pool")
        if type(dtype) is not torch.dtype:
            return np.ndarray(shape, dtype, self._bytes, offset).copy()
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        ctypes.memmove(tensor.data_ptr(), self._bytes[offset : offset + nbytes].tobytes(), nbytes)
        return tensor


def pooled_index(offset: int) -> int:
    """What a pooled array goes by where a tensor goes by the index of its spec. It is negative."""
    return -1 - offset


def footprints_of(tensors: Sequence[Tensor]) -> dict[int, Footprint]:
    """Where the tensors of a `Codec.split`, and the arrays in its pool, lie in the sender's memory. By index."""
    footprints = dict(enumerate(map(Footprint.of, tensors)))
    arrays = getattr(tensors[-1], _ORIGINALS, {}) if tensors else {}
    for offset, array in arrays.items():
        has_view = min(array.strides, default=0) >= 0  # Targets are views too. No target lies like any other array.
        footprints[pooled_index(offset)] = Footprint.of(view_array(array) if has_view else array)
    return footprints


def can_pool(tensor: Tensor) -> bool:
    """Whether a tensor is no more than its bytes in the host's memory."""
    is_dense = tensor.is_cpu and tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    if not is_dense or _torch.is_under_transform(tensor) or lacks_memory(tensor):
        return False
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()) and tensor.stride()[-1:] in ((), (1,))


@functools.lru_cache(maxsize=4096)
def _form(dtype_name: str, shape: tuple[int, ...]) -> str:
    return " ".join([dtype_name, *map(str, shape)])


@functools.lru_cache(maxsize=4096)
def _array_form(dtype: np.dtype[Any], _char: str, shape: tuple[int, ...]) -> str | None:
    """The dtypes of long and of long long are equal, so the cache needs `_char` to tell them apart."""
    return _form(describe_dtype(dtype), shape) if dtype.kind in "biufcSUmM" and dtype.itemsize else None


@functools.lru_cache(maxsize=4096)
def parse_form(form: str) -> tuple[Any, tuple[int, ...], int]:
    """The dtype, numpy's or torch's, the shape and the bytes of a pooled leaf."""
    name, *words = form.split()
    sizes = list(map(int, words))
    if name[0] not in "<>|":
        spec = spec_of_row(name, False, 0, *sizes)
        return spec.dtype, spec.shape, spec.nbytes
    dtype = decode_raw_dtype(name)
    if not dtype.itemsize:
        raise ValueError("a pooled array's elements have no size")
    return dtype, checked_shape(sizes), math.prod(sizes) * dtype.itemsize
