"""The state that a state dict leaves out: attributes of modules and optimizers that the run has changed.

One that it has not changed is not saved, so a restart with other settings keeps those.
"""

import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch

from dualplane import _torch
from dualplane.codec import Placement
from dualplane.elastic.items.extras import fields, fingerprints
from dualplane.elastic.items.extras.fields import behaviour_of, fields_of, find_function, set_field
from dualplane.elastic.items.extras.fingerprints import UNSURE, digest_of, fingerprint_of, is_large
from dualplane.elastic.items.references import containers
from dualplane.elastic.items.references.containers import SCALARS, Category, ObjectsByPath, category_of
from dualplane.elastic.items.references.deduplication import objects_in
from dualplane.elastic.items.references.merging import Merger, RestoreTargets
from dualplane.elastic.items.references.watch import Watch
from dualplane.errors import StateError

Changes = dict[str, dict[str, Any]]  # Values by their owner's path, and by name.

_DELETED = " (deleted)"
_FUNCTION = " (function)"  # Ends the name of an attribute that is saved as its function's name.

_log = logging.getLogger("dualplane")


class _Diff(NamedTuple):
    """The differences between one object's attributes and its baseline."""

    changed: dict[str, Any]
    unsure: list[str]  # Those of them that only may have changed.
    unsavable: list[str]  # Those that have been given something that cannot be saved.


class _Baseline:
    """One object's attributes, less the `builtin` names, as they were at the State's first call."""

    def __init__(
        self, owner: Any, builtin: Collection[str], placement: Placement, buffers: Collection[str] = ()
    ) -> None:
        self.id = id(owner)
        self.cls = type(owner)
        self._buffers = buffers
        self._builtin = builtin
        self._placement = placement
        now = fields_of(owner, buffers)
        self._ids = list(map(id, now.values()))
        self.fields = {name: value for name, value in now.items() if name not in builtin}
        self.fingerprints: dict[str, list[Any]] = {}  # Of the attributes that are data.
        self.copies: dict[str, Any] = {}  # Of those that can change in place.
        self.parts: dict[str, list[Any]] = {}  # The objects in those.
        self._shallow_copies: dict[str, Any] = {}
        for name, value in self.fields.items():
            if not _has_fields(value) and (fingerprint := fingerprint_of(value, placement, may_wait=True)) is not None:
                self.fingerprints[name] = fingerprint
                if parts := [value] if is_large(value) else list(objects_in(value).values()):
                    self.copies[name] = _copy(value)
                    self.parts[name] = parts
                if (shallow := fingerprints.shallow_copy(value)) is not None:
                    self._shallow_copies[name] = shallow
        self.others = {name: value for name, value in self.fields.items() if name not in self.fingerprints}

    def compare(self, owner: Any, declared_functions: Mapping[str, Any]) -> _Diff:
        now = fields_of(owner, self._buffers)
        diff = _Diff({}, [], [])
        rebound: list[str] = []
        if list(map(id, now.values())) != self._ids:
            diff.changed.update({name + _DELETED: True for name in self.fingerprints if name not in now})
            rebound = [name for name, value in now.items() if self.fields.get(name, UNSURE) is not value]
        for name in dict.fromkeys([*self.copies, *rebound]):
            if name not in now or name in self._builtin or _is_transient(now[name]):
                continue
            value = now[name]
            if type(value) is type(self.others.get(name, UNSURE)) and _has_fields(value):
                continue  # It has a baseline of its own.
            fingerprint = fingerprint_of(value, self._placement, may_wait=False)
            if fingerprint and fingerprint == self.fingerprints.get(name) and self._is_unchanged(name, value):
                continue
            if fingerprint and fingerprints.is_data(value, self._placement):
                diff.changed[name] = value
                if value is self.fields.get(name) and UNSURE in fingerprint:
                    diff.unsure.append(name)
            elif (function := fields.name_function(owner, value, declared_functions)) is not None:
                diff.changed[name + _FUNCTION] = function
            elif callable(value) or type(value) is not type(self.others.get(name)):
                diff.unsavable.append(name)
        return diff

    def watch(self, owner: Any, watch: Watch, known: Collection[int]) -> bool:
        """Add the values that `compare` looks into. False if one of them could change unseen."""
        fingerprint = functools.partial(fingerprint_of, placement=self._placement, may_wait=False)
        is_seen = True
        for name, value in fields_of(owner, self._buffers).items():
            is_declared = self.fields.get(name, UNSURE) is value
            if name in self._builtin or (is_declared and name not in self.copies):
                continue
            if name in self._shallow_copies:
                is_seen = False
            elif not watch.add_value(value, known):
                if is_declared and fingerprint(value) == self.fingerprints[name]:  # A constant, such as a mask.
                    watch.add_probe(fingerprint, [value])
                else:
                    is_seen = False
        return is_seen

    def revert(self, owner: Any, name: str, merger: Merger) -> None:
        name = name.removesuffix(_DELETED).removesuffix(_FUNCTION)
        if name not in self.fields:
            fields.delete_field(owner, name)
            return
        value = self.fields[name]
        if name in self.copies and not is_large(value):
            value = merger.merge(_copy(self.copies[name]), RestoreTargets(objects_in(value)))
        elif name in self._shallow_copies:
            containers.refill(value, containers.contents_of(self._shallow_copies[name]))
        set_field(owner, name, value)

    def _is_unchanged(self, name: str, value: Any) -> bool:
        """For a value with the declared fingerprint, which shows neither its identity nor a large one's middle."""
        if name in self.copies and value is not self.fields[name]:
            return False
        return name not in self._shallow_copies or fingerprints.has_same_items(value, self._shallow_copies[name])


class Attributes:
    """The tracker of the changed attributes of an item's objects.

    A dict or a struct in an attribute is such an object too, unless it is all data, which is saved whole.

    Args:
        owners: The objects by their path, which is empty for the item's own.
        builtin: The names that are torch's business.
        omitted: The keys of the persistent buffers that the item's state dict leaves out.
        skip: By an owner's path, other names than `builtin` to leave alone.
    """

    def __init__(
        self,
        owners: Mapping[str, Any],
        builtin: Collection[str],
        placement: Placement,
        omitted: Collection[str] = (),
        skip: Mapping[str, Collection[str]] | None = None,
    ) -> None:
        self._placement = placement
        buffers = defaultdict(list)
        for path, _, name in (key.rpartition(".") for key in sorted(omitted)):
            buffers[path].append(name)
        self._baselines = {
            path: _Baseline(owner, (skip or {}).get(path, builtin), placement, buffers.get(path, ()))
            for path, owner in owners.items()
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
        self._set_up_flags = self._dropped_flags
        self._hooks = self._count_hooks(owners)
        for path, owner in self._with_inner(owners).items():
            if path in self._baselines and (others := self._baselines[path].others):
                self._set_up[path] = {name: value for name, value in fields_of(owner).items() if name in others}

    def targets(self) -> ObjectsByPath:
        """The declared values, where they would lie in what `read` gives."""
        values = {
            path: {name: one.fields[name] for name in one.copies if not is_large(one.fields[name])}
            for path, one in self._baselines.items()
        }
        return {path: one for path, one in objects_in({"changed": values}).items() if len(path) > 2}

    def read(self, owners: Mapping[str, Any]) -> dict[str, Any]:
        changed, unsure = self._compare(self._with_inner(owners))
        return {key: value for key, value in (("changed", changed), ("unsure", unsure)) if value}

    def watch(self, owners: Mapping[str, Any], watch: Watch, known: Collection[int]) -> bool:
        """Add all that `read` depends on to a Watch that has the owners. False if some of it could change unseen."""
        is_seen = True
        for path, owner in self._with_inner(owners).items():
            if path in self._inner:
                is_seen &= watch.add_holder(owner)
            if path in self._baselines:
                is_seen &= self._baselines[path].watch(owner, watch, known)
        return is_seen

    def has_lost_code(self) -> bool:
        """Whether `require_restorable` would raise."""
        return bool(self._replaced)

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

    def load(
        self, owners: Mapping[str, Any], state: Mapping[str, Any], merger: Merger, targets: RestoreTargets
    ) -> None:
        """Set the saved attributes, and return the others to their declared values."""
        owners = self._with_inner(owners)
        saved: Changes = {path: dict(values) for path, values in state.get("changed", {}).items() if path in owners}
        for path, values in saved.items():
            for name, digest in state.get("unsure", {}).get(path, {}).items():
                if name in values and digest_of(fingerprint_of(values[name], self._placement, may_wait=True)) == digest:
                    del values[name]  # It had not changed after all.
        for path, values in self._compare(owners)[0].items():
            for name in values.keys() - saved.get(path, {}).keys():
                self._baselines[path].revert(owners[path], name, merger)
        for path, name in self._replaced:
            set_field(owners[path], name, self._set_up[path][name])
        for path, values in saved.items():
            for name, value in values.items():
                values[name] = merger.merge(value, targets, ("changed", path, name))
                self._set(owners[path], name, values[name])
        targets.update(objects_in({"changed": saved}))

    def _look_into(self, holder: str, values: Mapping[str, Any], seen: set[int], depth: int) -> None:
        """Find the functions, dicts and structs among values that are no data."""
        for name, value in values.items():
            path = _join(holder, name)
            if category_of(type(value)) is Category.FUNCTION:
                self._functions[path] = value
            elif depth and id(value) not in seen and path not in self._baselines and type(value) not in SCALARS:
                seen.add(id(value))
                if fields.is_short(value) and not isinstance(value, dict):
                    self._inner[path] = holder, name
                    self._look_into(path, fields_of(value), seen, depth - 1)
                elif fields.is_short(value) or fields.is_struct(value):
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
            diff = baseline.compare(owner, self._functions)
            self._replaced += [(path, name) for name in diff.unsavable if self._is_replaced(owner, path, name)]
            if changed := self._restorable(owner, baseline, diff, has_new_hooks):
                changes[path] = changed
                if unsure := [name for name in diff.unsure if name in changed]:
                    digests[path] = {name: digest_of(baseline.fingerprints[name]) for name in unsure}
        for path, name in self._find_sharers(changes):
            now = fields_of(owners[path]) if path in owners else {}
            if name in now:
                changes.setdefault(path, {})[name] = now[name]
                digests.get(path, {}).pop(name, None)
        return changes, digests

    def _find_sharers(self, changes: Changes) -> list[tuple[str, str]]:
        """The attributes whose declared objects another has come to hold. Saved together, they stay shared."""
        sharers: list[tuple[str, str]] = []
        for path, values in changes.items() if self._holders else ():
            for name, part in ((name, part) for name, value in values.items() for part in objects_in(value).values()):
                holders = self._holders.get(id(part), [])
                if (path, name) not in holders:
                    sharers += holders
        return sharers

    def _is_replaced(self, owner: Any, path: str, name: str) -> bool:
        if name not in self._set_up.get(path, ()):
            return False
        value = fields_of(owner)[name]
        return not isinstance(value, torch.Tensor) and behaviour_of(value) != behaviour_of(self._set_up[path][name])

    def _count_hooks(self, owners: Mapping[str, Any]) -> int:
        return len(_torch.hooks_of(owner for path, owner in owners.items() if path not in self._inner))

    def _restorable(
        self, owner: Any, baseline: _Baseline, diff: _Diff, has_new_hooks: Callable[[], bool]
    ) -> dict[str, Any]:
        """Leave out what may only say that something which cannot be saved, such as a hook, has been set up."""
        changed = diff.changed
        for name in diff.unsavable:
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
            fields.delete_field(owner, name.removesuffix(_DELETED))
        elif name.endswith(_FUNCTION):
            set_field(owner, name.removesuffix(_FUNCTION), find_function(owner, value, self._functions))
        else:
            set_field(owner, name, value)

    def _warn(self, owner: Any, unsavable: str, changed: Collection[str]) -> None:
        if (key := f"{type(owner).__name__}.{unsavable}") not in self._warned:
            self._warned.add(key)
            _log.warning(
                "The attribute %r of a %s was given something that cannot be saved, so a resume will lack %s. "
                "Set it before sync(), or keep what matters in buffers or in items.",
                *(unsavable, type(owner).__name__, ", ".join([unsavable, *sorted(changed)])),
            )


def _join(path: str, name: str) -> str:
    return path + name if name.startswith("[") or not path else f"{path}.{name}"


def _has_fields(value: Any) -> bool:
    """Whether it is kept field by field even if it is all data, so that a restart's other settings stay."""
    if type(value).__module__ in ("builtins", "collections") or isinstance(value, list):
        return False
    return len(value) <= fields.SHORT if isinstance(value, dict) else fields.is_struct(value)


def _copy(value: Any) -> Any:
    return containers.copy_of(value, lambda one: containers.is_parameter(one) or is_large(one))


def _is_transient(value: Any) -> bool:
    """A device is the process's own. A small activation may be a recurrent state."""
    return type(value) is torch.device or (is_large(value) and getattr(value, "grad_fn", None) is not None)
