"""Items that hold only scalars, as counters, schedulers and loaders do, need no walk while they keep their shape."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from typing import Any

from torch.optim.lr_scheduler import LambdaLR

from dualplane.elastic.items.kinds.base import Item
from dualplane.elastic.items.references.containers import SCALARS, ObjectsByPath
from dualplane.elastic.items.references.watch import Watch

_SEQUENCES = (list, tuple)
_MAPPINGS = (dict, Counter)


class ScalarShape:
    """The shape of a state that is a list or dict of scalars and of its *parts*: flat containers of more scalars.

    While a state keeps that shape, and shares no container with another, it has no Link, and the same targets for a
    rollback. An object may put a new part in an attribute's place, as a scheduler does at every step.

    Args:
        declared: The ids of the objects that a restart makes again. A record must say where each has gone.
    """

    def __init__(self, item: Item, state: Any, targets: ObjectsByPath, declared: Collection[int]) -> None:
        self.targets = targets
        self._owner = item.value if item.kind == "object" else None
        self._state = state
        self._keys = list(state) if self._owner is not None else []
        self._parts = _parts_of(state)
        self._attributes = {} if self._owner is None else _parts_of(vars(self._owner))
        self._held = {id(one) for one in self._attributes.values()}
        self._replaceable = {
            name for name, one in self._attributes.items() if one is self._parts.get(name) and id(one) not in declared
        }
        self._watch: Watch | None = None  # Over the targets that the state does not show.

    @classmethod
    def of(cls, item: Item, state: Any, targets: ObjectsByPath, declared: Collection[int]) -> ScalarShape | None:
        """None unless the state has such a shape."""
        is_container = type(state) in (dict, list)
        if item.kind == "object":
            is_container = type(state) is dict and hasattr(item.value, "__dict__")
        if not is_container or not _is_two_deep(state, _parts_of(state), _blanks_of(item.value, state)):
            return None
        shape = cls(item, state, targets, declared)
        shown = {id(state), *map(id, shape._parts.values())}
        if others := [one for one in targets.values() if id(one) not in shown]:
            shape._watch = Watch()
            if not all(map(shape._watch.add_value, others)):
                return None
            shape._watch.start()
        return shape

    def held(self) -> set[int]:
        """The ids of the objects that it knows, and keeps alive."""
        return self._held | {id(self._state), *map(id, self._parts.values()), *map(id, self.targets.values())}

    def fits(self, state: Any, known: Collection[int], new: set[int]) -> bool:
        """Whether a later state has this shape. If so, `targets` are brought up to date.

        Args:
            known: The ids of the objects that any item held when the shape was noted.
            new: Those of the other containers that have turned up in this capture. This state's are added.
        """
        if type(state) is not type(self._state):
            return False
        parts = _parts_of(state)
        blanks = _blanks_of(self._owner, state)
        if parts.keys() != self._parts.keys() or not _is_two_deep(state, parts, blanks):
            return False
        for blank in blanks:
            if id(blank) in known or id(blank) in new:
                return False
            new.add(id(blank))
        replaced = [key for key, one in parts.items() if one is not self._parts[key]]
        if self._owner is None:
            return state is self._state and not replaced
        if list(state) != self._keys or (self._watch is not None and not self._watch.is_unchanged()):
            return False
        if state is not self._state:
            if id(self._state) in self._held or id(state) in known or id(state) in new:
                return False
            new.add(id(state))
        expected = self._attributes.copy()
        for key in replaced:
            part = parts[key]
            former = self._parts[key]
            if type(part) is not type(former) or id(part) in known or id(part) in new:
                return False
            new.add(id(part))
            if key in self._replaceable:
                expected[key] = part
            elif id(former) in self._held:
                return False
        return self._follow_attributes(expected)

    def _follow_attributes(self, expected: dict[str, Any]) -> bool:
        attributes = _parts_of(vars(self._owner))
        if len(attributes) != len(expected):
            return False
        for name, attribute in attributes.items():
            if attribute is not expected.get(name):
                return False
        for name in self._replaceable:
            if (path := (f".{name}",)) in self.targets:
                self.targets[path] = attributes[name]
        return True


def _parts_of(container: Any) -> dict[Any, Any]:
    """Its children that are no scalars, by key or position."""
    if type(container) is not list:
        return {key: one for key, one in container.items() if type(one) not in SCALARS}
    if SCALARS.issuperset(map(type, container)):
        return {}
    return {at: one for at, one in enumerate(container) if type(one) not in SCALARS}


def _blanks_of(owner: Any, state: Any) -> list[Any]:
    """The empty dicts that a LambdaLR makes anew for each state dict, one for each `functools.partial`."""
    notes = state.get("lr_lambdas", ()) if isinstance(owner, LambdaLR) else ()
    return notes if type(notes) is list and all(type(one) is dict and not one for one in notes) else []


def _is_two_deep(state: Any, parts: dict[Any, Any], blanks: list[Any]) -> bool:
    for part in parts.values():
        if part is blanks:
            continue
        is_flat = type(part) in _SEQUENCES or (type(part) in _MAPPINGS and SCALARS.issuperset(map(type, part.values())))
        if not (is_flat and SCALARS.issuperset(map(type, part))):
            return False
    return type(state) is list or SCALARS.issuperset(map(type, state))
