"""Which of the program's objects a saved value is written into: in the process that saved it, and in a new one."""

from __future__ import annotations

import json
import weakref
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from dualplane.codec.names import name_of, qualified_name
from dualplane.elastic.items.references.containers import Category, ObjectsByPath, Path, category_of, is_parameter

NO_MOVES = "[]"
_LARGE_BYTES = 1 << 20


class RestoreTargets:
    """The objects that a record's saved values go back into, by path. It keeps no large plain tensor alive."""

    def __init__(self, objects: Mapping[Path, Any] | None = None) -> None:
        self._held: dict[Path, Any] = {}
        self.update(objects or {})

    def get(self, path: Path) -> Any:
        held = self._held.get(path)
        return held() if type(held) is weakref.ref else held

    def update(self, objects: Mapping[Path, Any]) -> None:
        """Small tensors are held as they are, since torch cannot swap a tensor that has a weak reference."""
        for path, one in objects.items():
            is_large = type(one) is Tensor and one.numel() * one.itemsize > _LARGE_BYTES
            self._held[path] = weakref.ref(one) if is_large else one

    def by_path(self) -> ObjectsByPath:
        return {path: self.get(path) for path in self._held}


class Declarations:
    """The objects that a State's records held at its first call. A new process has their like at the same paths."""

    def __init__(self, records: Mapping[str, ObjectsByPath]) -> None:
        self._targets = {name: RestoreTargets(own) for name, own in records.items() if own}
        self._instances = {id(one): one for own in records.values() for one in own.values() if _needs_target(one)}
        examples = [one for one in self._instances.values() if type(one) is not defaultdict]
        self._examples = {qualified_name(name_of(type(one))): one for one in examples}

    def can_restore(self, value: Any) -> bool:
        """Whether a new process will have this object, or one of its class."""
        return id(value) in self._instances or type(self.example_of(name_of(type(value)))) is type(value)

    def example_of(self, cls: str) -> Any:
        return self._examples.get(qualified_name(cls))

    def moves(self, records: Mapping[str, ObjectsByPath]) -> dict[str, str]:
        """For each record, as JSON, the paths that hold another object than they did, and where that one began."""
        moves: defaultdict[str, dict[Path, Any]] = defaultdict(dict)
        locations: dict[int, tuple[str, Path]] = {}
        for name, targets in self._targets.items():
            now = records.get(name, {})
            for path, declared in targets.by_path().items():
                if declared is not None and now.get(path) is declared:
                    continue
                locations = locations or {id(one): (key, at) for key in records for at, one in records[key].items()}
                found = locations.get(id(declared))
                if found is not None and self._at(*found) is not declared:
                    moves[found[0]][found[1]] = (name, path)
                if path in now:
                    moves[name].setdefault(path, None)
                    if found is None and id(declared) not in self._instances:
                        targets.update({path: None})  # Or it would hold what the program has let go.
        names = [name for name in records if name in self._targets or name in moves]
        return {name: json.dumps(list(moves[name].items())) for name in names}

    def targets(self, name: str, moves: str) -> RestoreTargets:
        """The targets for a record that another process saved with these `moves`."""
        objects = self._targets[name].by_path() if name in self._targets else {}
        if not moves:  # Format 1 has none, so what was declared may have been replaced, and be the program's data.
            objects = {
                at: one for at, one in objects.items() if is_parameter(one) or (isinstance(one, Tensor) and not at)
            }
        for path, origin in json.loads(moves or NO_MOVES):
            objects[tuple(path)] = origin and self._at(origin[0], tuple(origin[1]))
        return RestoreTargets(objects)

    def _at(self, name: str, path: Path) -> Any:
        return self._targets[name].get(path) if name in self._targets else None


def _needs_target(value: Any) -> bool:
    """Whether only the program can make it."""
    return category_of(type(value)) is Category.INSTANCE or type(value) is defaultdict
