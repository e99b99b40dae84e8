"""The state that a state dict leaves out: attributes of modules and optimizers that the run has changed.

One that it has not changed is not saved, so a restart with other settings keeps those.
"""

from __future__ import annotations

import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dualplane import _torch
from dualplane.codec import Placement
from dualplane.elastic.items import containers, fields
from dualplane.elastic.items.containers import SCALARS, Sort, is_parameter, sort_of
from dualplane.elastic.items.fields import behaviour_of, delete_field, fields_of, find_function, is_record, set_field
from dualplane.elastic.items.merging import Merger
from dualplane.elastic.items.packing import Homes, Places, survey
from dualplane.elastic.items.tokens import UNSURE, digest_of, has_same_items, is_data, is_large, shallow_copy, tokens_of
from dualplane.errors import StateError

Changes = dict[str, dict[str, Any]]  # Values by their owner's path, and by name.

_DELETED = " (deleted)"
_FUNCTION = " (function)"  # Ends the name of an attribute that is saved as its function's name.

_log = logging.getLogger("dualplane")


class _Difference(NamedTuple):
    """How one object's attributes differ from its baseline."""

    changed: dict[str, Any]
    unsure: list[str]  # Those of them that only may have changed.
    foreign: list[str]  # Those that have been given something that cannot be saved.


class _Baseline:
    """One object's attributes, as they were at the State's first call."""

    def __init__(
        self, owner: Any, builtin: Collection[str], placement: Placement, buffers: Collection[str] = ()
    ) -> None:
        self.id = id(owner)
        self._buffers = buffers
        self.cls = type(owner)
        self._builtin = builtin
        self._placement = placement
        now = fields_of(owner, buffers)
        self._ids = list(map(id, now.values()))
        self.fields = {name: value for name, value in now.items() if name not in builtin}
        self.tokens: dict[str, list[Any]] = {}  # Of the attributes that are data.
        self.copies: dict[str, Any] = {}  # Of those that can change in place.
        self.parts: dict[str, list[Any]] = {}  # The objects in those.
        self.shallow_copies: dict[str, Any] = {}
        for name, value in self.fields.items():
            if not _has_fields(value) and (tokens := tokens_of(value, placement, may_wait=True)) is not None:
                self.tokens[name] = tokens
                if parts := [value] if is_large(value) else list(survey(value).values()):
                    self.copies[name] = _copy(value)
                    self.parts[name] = parts
                if (shallow := shallow_copy(value)) is not None:
                    self.shallow_copies[name] = shallow
        self.others = {name: value for name, value in self.fields.items() if name not in self.tokens}

    def compare(self, owner: Any, functions: Mapping[str, Any]) -> _Difference:
        now = fields_of(owner, self._buffers)
        found = _Difference({}, [], [])
        rebound: list[str] = []
        if list(map(id, now.values())) != self._ids:
            found.changed.update({name + _DELETED: True for name in self.tokens if name not in now})
            rebound = [name for name, value in now.items() if self.fields.get(name, UNSURE) is not value]
        for name in dict.fromkeys([*self.copies, *rebound]):
            if name not in now or name in self._builtin or _is_passing(value := now[name]):
                continue
            if type(value) is type(self.others.get(name, UNSURE)) and _has_fields(value):
                continue  # It has a baseline of its own.
            tokens = tokens_of(value, self._placement, may_wait=False)
            is_same_object = value is self.fields.get(name)
            is_alike = tokens and tokens == self.tokens.get(name) and (is_same_object or name not in self.copies)
            if is_alike and (name not in self.shallow_copies or has_same_items(value, self.shallow_copies[name])):
                continue
            if tokens and is_data(value, self._placement):
                found.changed[name] = value
                found.unsure.extend([name] * (is_same_object and UNSURE in tokens))
            elif (function := fields.name_function(owner, value, functions)) is not None:
                found.changed[name + _FUNCTION] = function
            elif callable(value) or type(value) is not type(self.others.get(name)):
                found.foreign.append(name)
        return found


class Attributes:
    """The keeper of the changed attributes of an item's objects.

    A dict or a record in an attribute is such an object too, unless it is all data, which is saved whole.

    Args:
        owners: The objects by their path, which is empty for the item's own.
        builtin: The names that are torch's business.
        omitted: The keys of the persistent buffers that the item's state dict leaves out.
    """

    def __init__(
        self, owners: Mapping[str, Any], builtin: Collection[str], placement: Placement, omitted: Collection[str] = ()
    ) -> None:
        self._placement = placement
        buffers = defaultdict(list)
        for path, _, name in (key.rpartition(".") for key in sorted(omitted)):
            buffers[path].append(name)
        self._baselines = {
            path: _Baseline(owner, builtin, placement, buffers.get(path, ())) for path, owner in owners.items()
        }
        self._inner: dict[str, tuple[str, str]] = {}  # For the path of each object inside: its holder's, and its name.
        self._functions: dict[str, Any] = {}
        seen: set[int] = set()
        for path in owners:
            self._look_into(path, self._baselines[path].others, seen, fields.DEPTH)
        self._holders: defaultdict[int, list[tuple[str, str]]] = defaultdict(list)  # By a declared part's id.
        for path, baseline in self._baselines.items():
            for name, part in ((name, part) for name, parts in baseline.parts.items() for part in parts):
                self._holders[id(part)].append((path, name))
        self._hooks = self._count_hooks(owners)
        self._is_set_up = False
        self._dropped_flags: set[tuple[int, str]] = set()  # As of the last comparison, by their baseline's id.
        self._set_up_flags: set[tuple[int, str]] = set()  # As of the first commit.
        self._set_up: Changes = {}  # What a restart will put in the declared attributes that are no data.
        self._replaced: list[tuple[str, str]] = []  # Those of them that do something else, as of the last comparison.
        self._warned: set[str] = set()

    def end_set_up(self, owners: Mapping[str, Any]) -> None:
        self._is_set_up = True
        self._set_up_flags, self._hooks = self._dropped_flags, self._count_hooks(owners)
        for path, owner in self._with_inner(owners).items():
            if path in self._baselines and (others := self._baselines[path].others):
                self._set_up[path] = {name: value for name, value in fields_of(owner).items() if name in others}

    def places(self) -> Places:
        """Where the declared values would lie in what `read` gives."""
        values = {
            path: {name: one.fields[name] for name in one.copies if not is_large(one.fields[name])}
            for path, one in self._baselines.items()
        }
        return {path: one for path, one in survey({"changed": values}).items() if len(path) > 2}

    def read(self, owners: Mapping[str, Any]) -> dict[str, Any]:
        changed, unsure = self._compare(self._with_inner(owners))
        return {key: value for key, value in (("changed", changed), ("unsure", unsure)) if value}

    def require_restorable(self) -> None:
        """Raise StateError if the last `read` had to leave out what the program does."""
        for path, name in self._replaced:
            raise StateError(
                f"its attribute {_join(path, name)!r} has been given another function, or an object of another class, "
                "and a restart would have the former. Before sync(), put the functions in a list attribute and assign "
                "from that, or keep both objects and choose by a number."
            )

    def check(self, owners: Mapping[str, Any], state: Mapping[str, Any]) -> None:
        owners = self._with_inner(owners)
        for path, values in state.get("changed", {}).items():
            for name in (name for name in values if name.endswith(_FUNCTION) and path in owners):
                if find_function(owners[path], values[name], self._functions) is None:
                    raise StateError(f"its attribute {_join(path, name)} was {values[name]}, which this program lacks")

    def load(self, owners: Mapping[str, Any], state: Mapping[str, Any], merger: Merger, homes: Homes) -> None:
        """Set the saved attributes, and return the others to their declared values."""
        owners = self._with_inner(owners)
        saved: Changes = {path: dict(values) for path, values in state.get("changed", {}).items() if path in owners}
        for path, digests in state.get("unsure", {}).items():
            for name, digest in digests.items():
                tokens = tokens_of(saved.get(path, {}).get(name), self._placement, may_wait=True)
                if digest_of(tokens) == digest and name in saved.get(path, ()):
                    del saved[path][name]
        for path, values in self._compare(owners)[0].items():
            for name in values.keys() - saved.get(path, {}).keys():
                self._revert(owners[path], self._baselines[path], name, merger)
        for path, name in self._replaced:
            set_field(owners[path], name, self._set_up[path][name])
        for path, values in saved.items():
            for name, value in values.items():
                values[name] = merger.merge(value, homes, ("changed", path, name))
                self._set(owners[path], name, values[name])
        homes.update(survey({"changed": saved}))

    def _look_into(self, holder: str, values: Mapping[str, Any], seen: set[int], depth: int) -> None:
        """Find the functions, dicts and records among values that are no data."""
        for name, value in values.items():
            path = _join(holder, name)
            if sort_of(type(value)) is Sort.FUNCTION:
                self._functions[path] = value
            elif depth and id(value) not in seen and path not in self._baselines and type(value) not in SCALARS:
                seen.add(id(value))
                is_short = isinstance(value, dict | list | tuple) and len(value) <= fields.SHORT
                if is_short and not isinstance(value, dict):
                    self._inner[path] = holder, name
                    self._look_into(path, fields_of(value), seen, depth - 1)
                elif is_short or is_record(value):
                    self._inner[path] = holder, name
                    self._baselines[path] = _Baseline(value, (), self._placement)
                    self._look_into(path, self._baselines[path].others, seen, depth - 1)

    def _with_inner(self, owners: Mapping[str, Any]) -> Mapping[str, Any]:
        if not self._inner:
            return owners
        found = dict(owners)
        held_by = functools.cache(lambda holder: fields_of(found.get(holder)))
        for path, (holder, name) in self._inner.items():
            inner = held_by(holder).get(name)
            if path not in self._baselines or type(inner) is self._baselines[path].cls:
                found[path] = inner
        return found

    def _compare(self, owners: Mapping[str, Any]) -> tuple[Changes, Changes]:
        changes: Changes = {}
        digests: Changes = {}
        self._replaced = []
        self._dropped_flags = set()
        has_new_hooks = functools.cache(lambda: self._count_hooks(owners) > self._hooks)
        for path, baseline in self._baselines.items():
            owner = owners.get(path)
            if owner is None or (id(owner) != baseline.id and type(owner) is not baseline.cls):
                continue
            found = baseline.compare(owner, self._functions)
            self._replaced += [(path, name) for name in found.foreign if self._is_replaced(owner, path, name)]
            if changed := self._restorable(owner, baseline, found, has_new_hooks):
                changes[path] = changed
                if unsure := [name for name in found.unsure if name in changed]:
                    digests[path] = {name: digest_of(baseline.tokens[name]) for name in unsure}
        for path, name in self._find_sharers(changes):
            if path in owners and name in (now := fields_of(owners[path])):
                changes.setdefault(path, {})[name] = now[name]
                digests.get(path, {}).pop(name, None)
        return changes, digests

    def _find_sharers(self, changes: Changes) -> list[tuple[str, str]]:
        """The attributes whose declared objects another has come to hold. Saved together, they stay shared."""
        sharers: list[tuple[str, str]] = []
        for path, values in changes.items() if self._holders else ():
            for name, part in ((name, part) for name, value in values.items() for part in survey(value).values()):
                holders = self._holders.get(id(part), [])
                sharers += holders * ((path, name) not in holders)
        return sharers

    def _is_replaced(self, owner: Any, path: str, name: str) -> bool:
        if name not in self._set_up.get(path, ()):
            return False
        value = fields_of(owner)[name]
        return not isinstance(value, Tensor) and behaviour_of(value) != behaviour_of(self._set_up[path][name])

    def _count_hooks(self, owners: Mapping[str, Any]) -> int:
        return len(_torch.hooks_of(owner for path, owner in owners.items() if path not in self._inner))

    def _restorable(
        self, owner: Any, baseline: _Baseline, found: _Difference, has_new_hooks: Callable[[], bool]
    ) -> dict[str, Any]:
        """Leave out what may only say that something which cannot be saved, such as a hook, has been set up."""
        changed = found.changed
        for name in found.foreign:
            if changed or (name in baseline.copies and self._is_set_up and not name.startswith("_")):
                self._warn(owner, name, changed)
                return {}
        flags = [name for name, value in changed.items() if name.startswith("_") and type(value) is bool]
        for name in flags:
            if (baseline.id, name) in self._set_up_flags or has_new_hooks():
                self._dropped_flags.add((baseline.id, name))
                del changed[name]
        return changed

    def _set(self, owner: Any, name: str, value: Any) -> None:
        if name.endswith(_DELETED):
            delete_field(owner, name.removesuffix(_DELETED))
        elif name.endswith(_FUNCTION):
            set_field(owner, name.removesuffix(_FUNCTION), find_function(owner, value, self._functions))
        else:
            set_field(owner, name, value)

    def _revert(self, owner: Any, baseline: _Baseline, name: str, merger: Merger) -> None:
        name = name.removesuffix(_DELETED).removesuffix(_FUNCTION)
        if name not in baseline.fields:
            delete_field(owner, name)
        elif name in baseline.copies and not is_large(baseline.fields[name]):
            set_field(owner, name, merger.merge(_copy(baseline.copies[name]), Homes(survey(baseline.fields[name]))))
        else:
            if name in baseline.shallow_copies:
                containers.refill(baseline.fields[name], containers.contents_of(baseline.shallow_copies[name]))
            set_field(owner, name, baseline.fields[name])

    def _warn(self, owner: Any, foreign: str, changed: Collection[str]) -> None:
        if (key := f"{type(owner).__name__}.{foreign}") not in self._warned:
            self._warned.add(key)
            _log.warning(
                "The attribute %r of a %s was given something that cannot be saved, so a resume will lack %s. "
                "Set it before sync(), or keep what matters in buffers or in items.",
                *(foreign, type(owner).__name__, ", ".join([foreign, *sorted(changed)])),
            )


def _join(path: str, name: str) -> str:
    return path + name if name.startswith("[") or not path else f"{path}.{name}"


def _has_fields(value: Any) -> bool:
    """Whether it is kept field by field even if it is all data, so that a restart's other settings stay."""
    cls = type(value)
    if cls.__module__ in ("builtins", "collections"):
        return False
    return len(value) <= fields.SHORT if isinstance(value, dict) else not isinstance(value, list) and is_record(value)


def _copy(value: Any) -> Any:
    return containers.copy_of(value, lambda one: is_parameter(one) or is_large(one))


def _is_passing(value: Any) -> bool:
    """A device is the process's own. A small activation may be a recurrent state."""
    return type(value) is torch.device or (is_large(value) and getattr(value, "grad_fn", None) is not None)
