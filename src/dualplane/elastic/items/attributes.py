"""The state that a state dict leaves out: attributes of modules and optimizers that the run has changed.

One that it has not changed is not saved, so a restart with other settings keeps those.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import itertools
import logging
import random
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from dualplane import _torch
from dualplane.codec import Placement, lacks_memory
from dualplane.codec.skeleton import is_plain, pack
from dualplane.elastic.items import containers, gradients
from dualplane.elastic.items.containers import SCALARS, Sort, is_parameter, sort_of
from dualplane.elastic.items.merging import Merger
from dualplane.elastic.items.packing import Homes, Places, address_of, survey
from dualplane.elastic.snapshot import raw_bytes

Changes = dict[str, dict[str, Any]]  # Values by their owner's path, and by name.

LARGE_BYTES = 32 << 20  # No copy is kept of a larger tensor or array, nor of a container with over
_MANY = 4096  # this many items. They count as changed if their ends, their length or torch's version counter say so.
_HASHED_BYTES = 1 << 20  # So does a larger tensor.
_SMALL_BYTES = 64 << 10  # A smaller one on a GPU is always saved, since looking at it would wait for the GPU.
_BUFFER = " (buffer)"  # Ends the name of a buffer that is not persistent.
_DELETED = " (deleted)"
_MODE = "training"
_ATOMS = (np.generic, enum.Enum, torch.dtype, torch.Size)
_UNSURE = object()

_log = logging.getLogger("dualplane")


class _NoData(Exception):
    """An attribute holds something other than numbers, tensors and builtin containers."""


class _Baseline:
    """One object's attributes, as they were at the State's first call."""

    def __init__(self, owner: Any, builtin: Collection[str], placement: Placement) -> None:
        self.id = id(owner)
        self.cls = type(owner)
        self._builtin = builtin
        self._placement = placement
        fields = _fields(owner)
        self._ids = list(map(id, fields.values()))
        self.fields = {name: value for name, value in fields.items() if name not in builtin}
        self.tokens: dict[str, list[Any]] = {}  # Of the attributes that are data.
        self.copies: dict[str, Any] = {}  # Of those that can change in place.
        for name, value in self.fields.items():
            if (tokens := _tokens_of(value, placement, may_wait=True)) is not None:
                self.tokens[name] = tokens
                if _is_large(value) or survey(value):
                    self.copies[name] = _copy(value)

    def compare(self, owner: Any) -> tuple[dict[str, Any], list[str], str | None]:
        """The attributes that differ, those of them that only may, and one that has come to hold no data, if any."""
        fields = _fields(owner)
        suspects = list(self.copies)
        changed: dict[str, Any] = {}
        if list(map(id, fields.values())) != self._ids:
            changed = {name + _DELETED: True for name in self.tokens if name not in fields}
            rebound = [name for name, value in fields.items() if self.fields.get(name, _UNSURE) is not value]
            suspects = [name for name in dict.fromkeys(suspects + rebound) if name not in self._builtin]
        unsure = []
        foreign = None
        for name in suspects:
            if name not in fields or _is_passing(fields[name]):
                continue
            tokens = _tokens_of(fields[name], self._placement, may_wait=False)
            if tokens and tokens != self.tokens.get(name) and not _is_data(fields[name], self._placement):
                tokens = None
            if tokens is None:
                foreign = name
            elif tokens != self.tokens.get(name):
                changed[name] = fields[name]
                unsure += [name] * (name in self.tokens and _UNSURE in tokens)
        return changed, unsure, foreign


class Attributes:
    """The keeper of the changed attributes of an item's objects.

    Args:
        owners: The objects by their path, which is empty for the item's own.
        builtin: The names that are torch's business.
    """

    def __init__(self, owners: Mapping[str, Any], builtin: Collection[str], placement: Placement) -> None:
        self._placement = placement
        self._baselines = {path: _Baseline(owner, builtin, placement) for path, owner in owners.items()}
        held = {
            id(one): (path, name, one)
            for path in reversed(list(owners))
            for name, one in self._baselines[path].fields.items()
        }
        self._records = {
            f"{path}.{name}".lstrip("."): (path, name)
            for path, name, one in held.values()
            if _is_record(one, placement)
        }
        for path, record in self._with_records(owners).items():
            if path not in owners:
                self._baselines[path] = _Baseline(record, (), placement)
        self._root = weakref.ref(owners[""])
        self._hooks = _torch.count_hooks(owners.values())
        self._has_stepped_in_eval = False
        self._warned: set[str] = set()
        gradients.listeners.add(self)

    def note_step(self) -> None:
        self._has_stepped_in_eval = getattr(self._root(), _MODE, None) is False

    def places(self) -> Places:
        """Where the declared values would lie in what `read` gives."""
        values = {
            path: {name: one.fields[name] for name in one.copies if not _is_large(one.fields[name])}
            for path, one in self._baselines.items()
        }
        return {path: one for path, one in survey({"changed": values}).items() if len(path) > 2}

    def read(self, owners: Mapping[str, Any]) -> dict[str, Any]:
        self._root = weakref.ref(owners[""])
        changed, unsure = self._compare(self._with_records(owners))
        return {key: value for key, value in (("changed", changed), ("unsure", unsure)) if value}

    def load(self, owners: Mapping[str, Any], state: Mapping[str, Any], merger: Merger, homes: Homes) -> None:
        """Set the saved attributes, and return the others to their declared values."""
        owners = self._with_records(owners)
        saved: Changes = {path: dict(values) for path, values in state.get("changed", {}).items() if path in owners}
        for path, digests in state.get("unsure", {}).items():
            for name, digest in digests.items():
                tokens = _tokens_of(saved.get(path, {}).get(name), self._placement, may_wait=True)
                if _digest(tokens) == digest and name in saved.get(path, ()):
                    del saved[path][name]
        takes_modes = _MODE in saved.get("", ()) or self._is_mode_lasting(owners[""])
        for path, values in self._compare(owners)[0].items():
            for name in values.keys() - saved.get(path, {}).keys():
                self._revert(owners[path], self._baselines[path], name, merger)
        for path, values in saved.items():
            for name, value in values.items():
                if takes_modes or name != _MODE:
                    values[name] = merger.merge(value, homes, ("changed", path, name))
                    _set(owners[path], name, values[name])
        self._has_stepped_in_eval = saved.get("", {}).get(_MODE) is False
        homes.update(survey({"changed": saved}))

    def _with_records(self, owners: Mapping[str, Any]) -> Mapping[str, Any]:
        """An object that one of them holds, and that holds nothing but data, is an owner too."""
        held = {key: vars(owners[path]).get(name) for key, (path, name) in self._records.items() if path in owners}
        return {**owners, **{key: one for key, one in held.items() if hasattr(one, "__dict__")}} if held else owners

    def _compare(self, owners: Mapping[str, Any]) -> tuple[Changes, Changes]:
        changes: Changes = {}
        digests: Changes = {}
        has_new_hooks = functools.cache(lambda: _torch.count_hooks(owners.values()) > self._hooks)
        for path, baseline in self._baselines.items():
            owner = owners.get(path)
            if owner is None or (id(owner) != baseline.id and type(owner) is not baseline.cls):
                continue
            changed, unsure, foreign = baseline.compare(owner)
            if changed and (changed := self._restorable(owners, path, changed, foreign, has_new_hooks)):
                changes[path] = changed
                if unsure := [name for name in unsure if name in changed]:
                    digests[path] = {name: _digest(baseline.tokens[name]) for name in unsure}
        return changes, digests

    def _restorable(
        self,
        owners: Mapping[str, Any],
        path: str,
        changed: dict[str, Any],
        foreign: str | None,
        has_new_hooks: Callable[[], bool],
    ) -> dict[str, Any]:
        """Leave out what may only say that something which cannot be saved, such as a hook, has been set up."""
        if not self._is_mode_lasting(owners[""]):
            changed.pop(_MODE, None)
        if foreign is not None and changed.keys() - {_MODE}:
            self._warn(owners[path], path, foreign, changed)
            return {name: value for name, value in changed.items() if name == _MODE}
        flags = [name for name, value in changed.items() if name.startswith("_") and type(value) is bool]
        if flags and has_new_hooks():
            return {name: value for name, value in changed.items() if name not in flags}
        return changed

    def _is_mode_lasting(self, root: Any) -> bool:
        """A whole model's `eval()` or `train()` is a phase of the program, unless it trains in evaluation mode."""
        mode = getattr(root, _MODE, None)
        return mode == self._baselines[""].fields.get(_MODE) or (self._has_stepped_in_eval and not mode)

    def _revert(self, owner: Any, baseline: _Baseline, name: str, merger: Merger) -> None:
        name = name.removesuffix(_DELETED)
        if name not in baseline.fields:
            delattr(owner, name.removesuffix(_BUFFER))
        elif name in baseline.copies and not _is_large(baseline.fields[name]):
            _set(owner, name, merger.merge(_copy(baseline.copies[name]), Homes(survey(baseline.fields[name]))))
        else:
            _set(owner, name, baseline.fields[name])

    def _warn(self, owner: Any, path: str, foreign: str, changed: Collection[str]) -> None:
        if path not in self._warned:
            self._warned.add(path)
            _log.warning(
                "The attribute %r of a %s was given something that cannot be saved, so %s are not saved either. "
                "Set it before sync(), or keep what matters in buffers.",
                *(foreign, type(owner).__name__, ", ".join(sorted(changed))),
            )


def _fields(owner: Any) -> dict[str, Any]:
    fields = dict(vars(owner))
    if isinstance(owner, nn.Module):
        for name, buffer in _torch.other_buffers(owner).items():
            fields[name + _BUFFER] = buffer
    return fields


def _set(owner: Any, name: str, value: Any) -> None:
    if name.endswith(_DELETED):
        with contextlib.suppress(AttributeError):
            delattr(owner, name.removesuffix(_DELETED).removesuffix(_BUFFER))
    elif name.endswith(_BUFFER):
        owner.register_buffer(name.removesuffix(_BUFFER), value, persistent=False)
    else:
        vars(owner)[name] = value


def _copy(value: Any) -> Any:
    return containers.copy_of(value, lambda one: is_parameter(one) or _is_large(one))


def _is_large(value: Any) -> bool:
    if isinstance(value, list | tuple | dict | set | deque):
        return len(value) > _MANY
    return (isinstance(value, np.ndarray) or address_of(value) != 0) and value.nbytes > LARGE_BYTES


def _is_passing(value: Any) -> bool:
    """A device is the process's own. A small activation may be a recurrent state."""
    return type(value) is torch.device or (_is_large(value) and getattr(value, "grad_fn", None) is not None)


def _is_record(value: Any, placement: Placement) -> bool:
    """Whether it is an object that holds nothing but data, as running statistics or settings do."""
    if sort_of(type(value)) not in (Sort.INSTANCE, Sort.MUTABLE):
        return False
    fields = getattr(value, "__dict__", None)
    return bool(fields) and _tokens_of(list(vars(value).values()), placement, may_wait=False) is not None


def _is_data(value: Any, placement: Placement) -> bool:
    """Unlike the tokens, this goes all through large containers."""
    if type(value) not in (list, tuple, dict, set, deque):
        return type(value) in SCALARS or address_of(value) != 0 or bool(_tokens_of(value, placement, may_wait=False))
    return all(_is_data(one, placement) for one in ((*value, *value.values()) if type(value) is dict else value))


def _tokens_of(value: Any, placement: Placement, *, may_wait: bool) -> list[Any] | None:
    try:
        return list(_tokens(value, placement, may_wait))
    except (_NoData, RecursionError):
        return None


def _digest(tokens: list[Any] | None) -> int:
    return xxhash.xxh3_64_intdigest(repr(tokens).encode()) >> 1


def _tokens(value: Any, placement: Placement, may_wait: bool) -> Iterator[Any]:
    """Things that are equal for two values only if those are. Raises _NoData."""
    cls = type(value)
    if cls in (list, tuple, dict, set, deque) and _is_large(value):
        ends = itertools.islice(value.values() if cls is dict else value, 2)
        yield id(value), len(value), list(map(id, ends))
    elif is_plain((value,), 1):
        yield pack(value)
    elif cls in SCALARS or issubclass(cls, _ATOMS):
        yield repr(value)
    elif is_parameter(value):
        yield id(value)
    elif isinstance(value, Tensor):
        yield from _tensor_tokens(value, placement, may_wait)
    elif cls is np.ndarray and not value.dtype.hasobject:
        seen = np.concatenate([value.flat[:_MANY], value.flat[-_MANY:]]) if _is_large(value) else value
        yield value.dtype.str, value.shape, xxhash.xxh3_64_digest(seen.tobytes())
    elif isinstance(value, containers.GENERATORS) and not isinstance(value, random.SystemRandom):
        yield from _tokens(containers.generator_state(value), placement, may_wait)
    elif cls is set:
        yield sorted(repr(list(_tokens(one, placement, may_wait))) for one in value)
    elif sort_of(cls) in (Sort.MUTABLE, Sort.FROZEN) and cls.__module__ in ("builtins", "collections"):
        if getattr(getattr(value, "default_factory", None), "__module__", "builtins") != "builtins":
            raise _NoData
        yield cls, len(value)
        for child in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from _tokens(child, placement, may_wait)
    else:
        raise _NoData


def _tensor_tokens(tensor: Tensor, placement: Placement, may_wait: bool) -> Iterator[Any]:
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
        yield xxhash.xxh3_64_digest(raw_bytes(tensor)) if tensor.is_cpu or may_wait else _UNSURE
