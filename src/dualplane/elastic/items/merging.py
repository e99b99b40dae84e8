"""Restoring in place: writing saved values into the objects that the program may hold."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from dualplane import _torch
from dualplane.codec.kinds import kind_of, tensors
from dualplane.elastic.items import containers
from dualplane.elastic.items.containers import Path, Sort, contents_of, is_parameter, sort_of
from dualplane.elastic.items.packing import Homes, address_of, memory_of
from dualplane.elastic.items.shards import is_dtensor
from dualplane.elastic.snapshot import raw_bytes
from dualplane.memory.strides import lacks_memory, overlaps_itself

_NO_HOMES = Homes()


class _Written:
    """The tensors of one storage that have been restored, in the order of their addresses."""

    def __init__(self) -> None:
        self._spans: list[tuple[int, int, int]] = []  # Start, stop, and the index of the tensor.
        self._tensors: list[Tensor] = []
        self._longest = 0

    def add(self, tensor: Tensor) -> None:
        start, stop = _span(tensor)
        bisect.insort(self._spans, (start, stop, len(self._tensors)))
        self._tensors.append(tensor)
        self._longest = max(self._longest, stop - start)

    def overlapping(self, tensor: Tensor) -> list[Tensor]:
        start, stop = _span(tensor)
        first, last = (bisect.bisect_left(self._spans, (at,)) for at in (start - self._longest, stop))
        return [self._tensors[index] for _, end, index in self._spans[first:last] if end > start]


class Merger:
    """The writer of one restore's values into their homes. A home takes one value, and a value has one home."""

    def __init__(self) -> None:
        self._homes: dict[int, tuple[Any, Any]] = {}  # By the saved value's id, which holding it keeps taken.
        self._taken: dict[int, Any] = {}
        self._kept: set[int] = set()
        self._views: dict[int, tuple[Tensor, Callable[[], Any]]] = {}
        self._done: dict[int, tuple[Any, Any]] = {}
        self._written: defaultdict[int, _Written] = defaultdict(_Written)

    def assign(self, saved: Any, home: Any) -> None:
        """Choose a saved value's home, if that is of its class and still free."""
        is_alike = type(home) is type(saved) and getattr(home, "maxlen", 0) == getattr(saved, "maxlen", 0)
        if is_alike and id(home) not in self._taken and id(saved) not in self._homes:
            self._homes[id(saved)] = saved, home
            self._taken[id(home)] = home

    def release(self, homes: Iterable[Any]) -> None:
        """Let these homes take other values, as those that a wrapper and its optimizer share must."""
        for home in homes:
            self._taken.pop(id(home), None)

    def keep(self, live: Iterable[Any]) -> None:
        """Name the objects that are to stay as they are, whichever other items hold them."""
        self._kept.update(map(id, live))

    def is_taken(self, home: Any) -> bool:
        return id(home) in self._taken

    def home_of(self, saved: Any) -> Any:
        """Its home, or the saved value itself."""
        return self._homes.get(id(saved), (None, saved))[1]

    def leave(self, live: Any) -> Any:
        """Mark a live object that a saved state refers to, so that it is not taken for a saved value."""
        self._done[id(live)] = live, live
        return live

    def stand_in(self, copy: Tensor, find_live: Callable[[], Any]) -> Tensor:
        """Mark a copy of a module's saved tensor, which gives way to the live one once the module is loaded."""
        self._views[id(copy)] = copy, find_live
        return copy

    def protect(self, restored: Iterable[Tensor]) -> None:
        """Note tensors that have been restored. A home that shares their memory is used only if it agrees with them."""
        for tensor in restored:
            if address_of(tensor):
                self._written[tensor.untyped_storage().data_ptr()].add(tensor)

    def merge(self, saved: Any, homes: Homes = _NO_HOMES, path: Path = ()) -> Any:
        """The object that now holds the saved value: its home, where it has one that can take it."""
        if id(saved) in self._done:
            return self._done[id(saved)][1]
        if id(saved) in self._views and can_overwrite(live := self._views[id(saved)][1](), saved):
            return homes.get(path) if memory_of(homes.get(path)) == memory_of(live) else live
        sort = sort_of(type(saved))
        if sort is Sort.LEAF or sort is Sort.MUTABLE:
            self.assign(saved, homes.get(path))
        elif sort is not Sort.FROZEN and id(saved) not in self._homes:
            return saved
        home = self.home_of(saved)
        if id(home) in self._kept:
            return home
        if sort is Sort.LEAF:
            final = home if home is not saved and self._overwrite(home, saved) else saved
            self._done[id(saved)] = saved, final
            return final
        if sort is not Sort.FROZEN:
            self._done[id(saved)] = saved, home
        contents = contents_of(saved)
        merged = contents.map(lambda child, step: self.merge(child, homes, (*path, step)))
        if merged is contents and home is saved:
            return saved
        return containers.made_like(saved, merged) if sort is Sort.FROZEN else containers.refill(home, merged)

    def _overwrite(self, home: Any, saved: Any) -> bool:
        if isinstance(home, Tensor):
            return self._overwrite_tensor(home, saved)
        if isinstance(home, np.ndarray):
            if not (home.flags.writeable and (home.shape, home.dtype) == (saved.shape, saved.dtype)):
                return False
            home[...] = saved
        elif isinstance(home, containers.GENERATORS):
            containers.set_generator_state(home, containers.generator_state(saved))
        elif isinstance(home, set):
            home.clear()
            home.update(saved)
        elif isinstance(home, bytearray):
            home[:] = saved
        else:
            containers.refill(home, contents_of(saved))
        return True

    def _overwrite_tensor(self, home: Tensor, saved: Tensor) -> bool:
        if kind_of(type(home)) is tensors.WRAPPER and not is_dtensor(home):
            return self._overwrite_inner(home, saved)
        if is_parameter(home):
            home.requires_grad_(saved.requires_grad or type(home) is Tensor)  # A plain tensor's flag is not saved.
        if can_overwrite(home, saved) and self._copy_unless_it_harms(home, saved):
            self.protect([home])
            return True
        if is_parameter(home) and address_of(home):
            home.grad = None
            home.data = saved.detach().to(home.device)
            return True
        return False

    def _overwrite_inner(self, home: Any, saved: Any) -> bool:
        """A subclass's own `copy_` may round what it is given, as a quantised one's does."""
        own_fields, own = tensors.WRAPPER.flatten(home)
        fields, inner = tensors.WRAPPER.flatten(saved)
        assert isinstance(own, dict) and isinstance(inner, dict)
        if repr(own_fields) != repr(fields) or own.keys() != inner.keys():
            return False
        for name, tensor in inner.items():
            if not self._overwrite_tensor(own[name], tensor):
                setattr(home, name, tensor)
        return True

    def _copy_unless_it_harms(self, home: Tensor, saved: Tensor) -> bool:
        """Memory that torch does not own may be read-only, so it is written only if it has to be."""
        storage = home.untyped_storage() if address_of(home) else None
        sharers = self._written[storage.data_ptr()].overlapping(home) if storage is not None else []
        is_foreign = storage is not None and not storage.resizable()
        if (sharers or is_foreign) and _digests([home]) == _digests([saved]):
            return True
        digests = _digests(sharers)
        former = home.clone() if sharers else home
        _torch.copy_across(home, saved)
        if _digests(sharers) == digests:
            return True
        home.copy_(former)
        return False


def can_overwrite(old: Any, new: Any) -> bool:
    """Whether `old.copy_(new)` would leave `old` equal to `new` in every way that is saved."""
    are_tensors = isinstance(old, Tensor) and isinstance(new, Tensor)
    if not are_tensors or old.grad_fn is not None or old.is_meta or old.is_inference():
        return False
    is_alike = old.layout == new.layout == torch.strided and (old.dtype, old.shape) == (new.dtype, new.shape)
    return is_alike and not overlaps_itself(old) and not lacks_memory(old)


def _span(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


def _digests(own: Iterable[Tensor]) -> list[bytes]:
    return [xxhash.xxh3_128_digest(raw_bytes(tensor)) for tensor in own]
