"""One object's attributes as they were declared, to find those that the run has changed and to change them back."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from dualplane.codec import Placement
from dualplane.elastic.items.extras import fields, fingerprints, functions
from dualplane.elastic.items.extras.fingerprints import UNSURE, fingerprint_of, is_large
from dualplane.elastic.items.references import containers
from dualplane.elastic.items.references.deduplication import objects_in
from dualplane.elastic.items.references.merging import Merger
from dualplane.elastic.items.references.targets import RestoreTargets

DELETED = " (deleted)"
FUNCTION = " (function)"  # Ends the name of an attribute that is saved as its function's name.


class AttributeDiff(NamedTuple):
    """How one object's attributes differ from its baseline."""

    changed: dict[str, Any]
    unsure: list[str]  # Those of them that only may have changed.
    unsavable: list[str]  # Those that have been given something that cannot be saved.


class Baseline:
    """One object's attributes, less the `builtin` names, as they were at the State's first call."""

    def __init__(
        self, owner: Any, builtin: Collection[str], placement: Placement, buffers: Collection[str] = ()
    ) -> None:
        self.id = id(owner)
        self.cls = type(owner)
        self._buffers = buffers
        self._builtin = builtin
        self._placement = placement
        now = fields.fields_of(owner, buffers)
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

    def compare(self, owner: Any, declared_functions: Mapping[str, Any]) -> AttributeDiff:
        now = fields.fields_of(owner, self._buffers)
        diff = AttributeDiff({}, [], [])
        rebound: list[str] = []
        if list(map(id, now.values())) != self._ids:
            diff.changed.update({name + DELETED: True for name in self.fingerprints if name not in now})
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
            elif (function := functions.name_function(owner, value, declared_functions)) is not None:
                diff.changed[name + FUNCTION] = function
            elif callable(value) or type(value) is not type(self.others.get(name)):
                diff.unsavable.append(name)
        return diff

    def revert(self, owner: Any, name: str, merger: Merger) -> None:
        name = name.removesuffix(DELETED).removesuffix(FUNCTION)
        if name not in self.fields:
            fields.delete_field(owner, name)
            return
        value = self.fields[name]
        if name in self.copies and not is_large(value):
            value = merger.merge(_copy(self.copies[name]), RestoreTargets(objects_in(value)))
        elif name in self._shallow_copies:
            containers.refill(value, containers.contents_of(self._shallow_copies[name]))
        fields.set_field(owner, name, value)

    def _is_unchanged(self, name: str, value: Any) -> bool:
        """For a value with the declared fingerprint, which shows neither its identity nor a large one's middle."""
        if name in self.copies and value is not self.fields[name]:
            return False
        return name not in self._shallow_copies or fingerprints.has_same_items(value, self._shallow_copies[name])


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
