"""A quick look at a value: whether it is data, and a fingerprint that tells whether it has changed."""

import copy
import enum
import itertools
import random
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from dualplane import _torch, rng
from dualplane.codec import Placement
from dualplane.codec.names import find_class, name_of
from dualplane.codec.skeleton import is_plain, pack
from dualplane.elastic.items.references import containers
from dualplane.elastic.items.references.containers import SCALARS, Category, address_of, category_of
from dualplane.elastic.snapshot import raw_bytes
from dualplane.memory.strides import lacks_memory

UNSURE = object()
_LARGE_BYTES = 32 << 20  # No deep copy is kept of a larger tensor or array, nor of a container with over
_MANY = 4096  # this many items. They count as changed if their ends, their length or torch's version counter say so.
_MANY_RECORDS = 256  # The same, if its items are records, which are slow to look at.
_TOO_MANY: dict[type, int] = {list: 1 << 20, deque: 1 << 20, dict: 1 << 16}  # Not even a shallow copy of a longer one.
_HASHED_BYTES = 1 << 20  # A larger tensor is judged by its version and its first elements.
_SMALL_BYTES = 64 << 10  # A smaller one on a GPU is always saved, since looking at it would wait for the GPU.
_BUILTIN = (list, tuple, dict, set, deque)
_ATOMS = (np.generic, enum.Enum, torch.dtype, torch.Size)


class _NoData(Exception):
    """The error for a value that holds more than numbers, tensors, and the codec's containers and records."""


def is_large(value: Any) -> bool:
    if isinstance(value, _BUILTIN):
        first = next(iter(value.values() if isinstance(value, dict) else value), None)
        return len(value) > (_MANY if type(first).__module__ in ("builtins", "numpy", "torch") else _MANY_RECORDS)
    return (isinstance(value, np.ndarray) or address_of(value) != 0) and value.nbytes > _LARGE_BYTES


def shallow_copy(value: Any) -> Any:
    """Of a large container, which its fingerprint would not tell from one that has changed in the middle. Else None."""
    is_copied = type(value) in _TOO_MANY and len(value) <= _TOO_MANY[type(value)] and is_large(value)
    return copy.copy(value) if is_copied else None


def has_same_items(value: Any, former: Any) -> bool:
    """Python compares only those that are not the same objects, and two tensors refuse to say."""
    try:
        return bool(value == former)
    except (RuntimeError, ValueError):
        return False


def is_data(value: Any, placement: Placement) -> bool:
    """Unlike a fingerprint, this goes all through large containers."""
    if type(value) in _BUILTIN:
        return all(is_data(one, placement) for one in ((*value, *value.values()) if type(value) is dict else value))
    return type(value) in SCALARS or address_of(value) != 0 or bool(fingerprint_of(value, placement, may_wait=False))


def fingerprint_of(value: Any, placement: Placement, *, may_wait: bool) -> list[Any] | None:
    """None if it is no data. If the host may not wait, UNSURE stands for a small tensor on a GPU."""
    try:
        return list(_parts(value, placement, may_wait))
    except (_NoData, RecursionError):
        return None


def digest_of(fingerprint: list[Any] | None) -> int:
    return xxhash.xxh3_64_intdigest(repr(fingerprint).encode()) >> 1


def _parts(value: Any, placement: Placement, may_wait: bool) -> Iterator[Any]:
    """A fingerprint's parts, which are equal for two values only if those are. Raises _NoData."""
    cls = type(value)
    if cls in _BUILTIN and is_large(value):
        ends = itertools.islice(value.values() if cls is dict else value, 2)
        yield id(value), len(value), list(map(id, ends))
    elif is_plain((value,), 1):
        yield pack(value)
    elif cls in SCALARS or issubclass(cls, _ATOMS):
        yield repr(value)
    elif containers.is_parameter(value):
        yield id(value)
    elif isinstance(value, Tensor):
        yield from _tensor_parts(value, placement, may_wait)
    elif cls is np.ndarray and not value.dtype.hasobject:
        seen = np.concatenate([value.flat[:_MANY], value.flat[-_MANY:]]) if is_large(value) else value
        yield value.dtype.str, value.shape, xxhash.xxh3_64_digest(seen.tobytes())
    elif isinstance(value, rng.GENERATORS) and not isinstance(value, random.SystemRandom):
        yield from _parts(rng.get_state(value), placement, may_wait)
    elif cls is set:
        yield sorted(repr(list(_parts(one, placement, may_wait))) for one in value)
    elif category_of(cls) in (Category.MUTABLE, Category.FROZEN) and cls.__module__ in ("builtins", "collections"):
        if getattr(getattr(value, "default_factory", None), "__module__", "builtins") != "builtins":
            raise _NoData
        yield cls, len(value)
        for child in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from _parts(child, placement, may_wait)
    elif category_of(cls) in (Category.MUTABLE, Category.FROZEN) and find_class(name_of(cls)) is cls:
        yield cls
        yield from _parts(tuple(containers.contents_of(value)), placement, may_wait)
    else:
        raise _NoData


def _tensor_parts(tensor: Tensor, placement: Placement, may_wait: bool) -> Iterator[Any]:
    if type(tensor) is not Tensor or not (tensor.is_cpu or placement.holds(tensor)):
        raise _NoData
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized or lacks_memory(tensor):
        raise _NoData
    yield tensor.dtype, tensor.shape
    if tensor.nbytes > (_HASHED_BYTES if tensor.is_cpu else _SMALL_BYTES):
        yield id(tensor), tensor.data_ptr(), _torch.versions([tensor])
        if tensor.is_cpu and tensor.is_contiguous():  # A write through `.data` is not counted.
            yield xxhash.xxh3_64_digest(raw_bytes(tensor.view(-1)[:_MANY]))
    else:
        yield xxhash.xxh3_64_digest(raw_bytes(tensor)) if tensor.is_cpu or may_wait else UNSURE
