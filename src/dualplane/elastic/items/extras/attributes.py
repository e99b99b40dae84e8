"""The state that a state dict leaves out: attributes of modules and optimizers that the run has changed.

One that it has not changed is not saved, so a restart with other settings keeps those.
"""

from __future__ import annotations

import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import Tensor

from dualplane import _torch
from dualplane.codec import Placement
from dualplane.elastic.items.extras import fields
from dualplane.elastic.items.extras.baseline import DELETED, FUNCTION, AttributeDiff, Baseline
from dualplane.elastic.items.extras.fields import fields_of, set_field
from dualplane.elastic.items.extras.fingerprints import digest_of, fingerprint_of, is_large
from dualplane.elastic.items.extras.functions import behaviour_of, find_function
from dualplane.elastic.items.references.containers import SCALARS, Category, ObjectsByPath, category_of
from dualplane.elastic.items.references.deduplication import objects_in
from dualplane.elastic.items.references.merging import Merger
from dualplane.elastic.items.references.targets import RestoreTargets
from dualplane.errors import StateError

Changes = dict[str, dict[str, Any]]  # Values by their owner's path, and by name.

_log = logging.getLogger("dualplane")


class Attributes:
    """The tracker of the changed attributes of an item's objects.

    A dict or a struct in an attribute is such an object too, unless it is all data, which is saved whole.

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
            path: Baseline(owner, builtin, placement, buffers.get(path, ())) for path, owner in owners.items()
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
            for name in (name for name in values if name.endswith(FUNCTION) and path in owners):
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
                    self._baselines[path] = Baseline(value, (), self._placement)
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
        """The attributes whose declared objects another has come to hold. SavedItem together, they stay shared."""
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
        return not isinstance(value, Tensor) and behaviour_of(value) != behaviour_of(self._set_up[path][name])

    def _count_hooks(self, owners: Mapping[str, Any]) -> int:
        return len(_torch.hooks_of(owner for path, owner in owners.items() if path not in self._inner))

    def _restorable(
        self, owner: Any, baseline: Baseline, diff: AttributeDiff, has_new_hooks: Callable[[], bool]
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
        if name.endswith(DELETED):
            fields.delete_field(owner, name.removesuffix(DELETED))
        elif name.endswith(FUNCTION):
            set_field(owner, name.removesuffix(FUNCTION), find_function(owner, value, self._functions))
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
