"""Restoring in place: finding the object of the program's that each saved value came from, and writing it there."""

import bisect
import functools
import json
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import xxhash
from torch import Tensor

from dualplane.codec.kinds import tensors
from dualplane.codec.names import name_of, qualified_name
from dualplane.elastic.items.references import containers
from dualplane.elastic.items.references.containers import Category, ObjectsByPath, Path, is_parameter, memory_of
from dualplane.elastic.snapshot import raw_bytes
from dualplane.memory import in_place
from dualplane.memory.chunks import copy_across
from dualplane.memory.overlaps import span_of
from dualplane.memory.strides import can_hold

NO_MOVES = "[]"
_LARGE_BYTES = 1 << 20


class RestoreTargets:
    """The objects that a record's saved values go back into, by path. It keeps no large plain tensor alive."""

    def __init__(self, objects: Mapping[Path, Any] | None = None) -> None:
        self._held: dict[Path, Any] = {}
        if objects:
            self.update(objects)

    def get(self, path: Path) -> Any:
        held = self._held.get(path)
        return held() if type(held) is weakref.ref else held

    def update(self, objects: Mapping[Path, Any]) -> None:
        """Small tensors are held as they are, since torch cannot swap a tensor that has a weak reference."""
        for path, one in objects.items():
            is_large = type(one) is Tensor and one.numel() * one.itemsize > _LARGE_BYTES
            self._held[path] = weakref.ref(one) if is_large else one

    def copy(self) -> "RestoreTargets":
        made = RestoreTargets()
        made._held = self._held.copy()
        return made

    def by_path(self) -> ObjectsByPath:
        return {path: self.get(path) for path in self._held}


class Declarations:
    """The objects that a State's records held at its first call. A new process has their like at the same paths."""

    def __init__(self, records: Mapping[str, ObjectsByPath]) -> None:
        self._targets = {name: RestoreTargets(own) for name, own in records.items() if own}
        declared = [one for own in records.values() for one in own.values()]
        examples = [one for one in declared if containers.category_of(type(one)) is Category.INSTANCE]
        defaultdicts = [one for one in declared if type(one) is defaultdict]
        self._instances = {id(one): one for one in (*examples, *defaultdicts)}  # Only the program can make them.
        self._examples = {qualified_name(name_of(type(one))): one for one in examples}

    def can_restore(self, value: Any) -> bool:
        """Whether a new process will have this object, or one of its class."""
        return id(value) in self._instances or type(self.example_of(name_of(type(value)))) is type(value)

    def ids(self) -> set[int]:
        """Those of the declared objects that are still followed."""
        return {id(one) for targets in self._targets.values() for one in targets.by_path().values()}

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
        return {name: _as_json(tuple(moves[name].items())) for name in names}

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


_NO_TARGETS = RestoreTargets()


class _RestoredTensors:
    """The tensors of one storage that have been restored, in the order of their addresses."""

    def __init__(self) -> None:
        self._spans: list[tuple[int, int, Tensor]] = []  # With each one's start and stop.
        self._longest = 0

    def add(self, tensor: Tensor) -> None:
        start, stop = span_of(tensor)
        bisect.insort(self._spans, (start, stop, tensor), key=lambda span: span[0])
        self._longest = max(self._longest, stop - start)

    def overlapping(self, tensor: Tensor) -> list[Tensor]:
        start, stop = span_of(tensor)
        first = bisect.bisect_left(self._spans, start - self._longest, key=lambda span: span[0])
        last = bisect.bisect_left(self._spans, stop, key=lambda span: span[0])
        return [one for _, end, one in self._spans[first:last] if end > start]


class Merger:
    """The writer of one restore's values into live objects, their targets. Each value has one, and each target one."""

    def __init__(self) -> None:
        self._targets: dict[int, tuple[Any, Any]] = {}  # By the saved value's id, which holding it keeps taken.
        self._taken: dict[int, Any] = {}
        self._kept: set[int] = set()
        self._views: dict[int, tuple[Tensor, Callable[[], Any]]] = {}
        self._done: dict[int, tuple[Any, Any]] = {}
        self._restored: defaultdict[int, _RestoredTensors] = defaultdict(_RestoredTensors)

    def assign(self, saved: Any, target: Any) -> None:
        """Choose a saved value's target, if that is of its class and still free."""
        is_alike = type(target) is type(saved) and getattr(target, "maxlen", 0) == getattr(saved, "maxlen", 0)
        if is_alike and id(target) not in self._taken and id(saved) not in self._targets:
            self._targets[id(saved)] = saved, target
            self._taken[id(target)] = target

    def release(self, targets: Iterable[Any]) -> None:
        """Let these targets take other values, as those that a wrapper and its optimizer share must."""
        for target in targets:
            self._taken.pop(id(target), None)

    def keep(self, live: Iterable[Any]) -> None:
        """Name the objects that are to stay as they are, whichever other items hold them."""
        self._kept.update(map(id, live))

    def is_taken(self, target: Any) -> bool:
        return id(target) in self._taken

    def target_of(self, saved: Any) -> Any:
        """Its target, or the saved value itself."""
        return self._targets.get(id(saved), (None, saved))[1]

    def mark_live(self, live: Any) -> Any:
        """Mark a live object that a saved state refers to, so that it is not taken for a saved value."""
        self._done[id(live)] = live, live
        return live

    def mark_view(self, copy: Tensor, find_live: Callable[[], Any]) -> Tensor:
        """Mark a copy of a module's saved tensor, which gives way to the live one once the module is loaded."""
        self._views[id(copy)] = copy, find_live
        return copy

    def protect(self, restored: Iterable[Tensor]) -> None:
        """Note tensors that have been restored. A target in their memory is used only if it agrees with them."""
        for tensor in restored:
            if containers.address_of(tensor):
                self._restored[tensor.untyped_storage().data_ptr()].add(tensor)

    def merge(self, saved: Any, targets: RestoreTargets = _NO_TARGETS, path: Path = ()) -> Any:
        """The object that now holds the saved value: its target, where it has one that can take it."""
        if id(saved) in self._done:
            return self._done[id(saved)][1]
        if id(saved) in self._views:
            live = self._views[id(saved)][1]()
            if can_overwrite(live, saved):
                return targets.get(path) if memory_of(targets.get(path)) == memory_of(live) else live
        category = containers.category_of(type(saved))
        if category is Category.LEAF or category is Category.MUTABLE:
            self.assign(saved, targets.get(path))
        elif category is not Category.FROZEN and id(saved) not in self._targets:
            return saved
        target = self.target_of(saved)
        if id(target) in self._kept:
            return target
        if category is Category.LEAF:
            final = target if target is not saved and self._overwrite(target, saved) else saved
            self._done[id(saved)] = saved, final
            return final
        if category is not Category.FROZEN:
            self._done[id(saved)] = saved, target
        contents = containers.contents_of(saved)
        merged = contents.map(lambda child, step: self.merge(child, targets, (*path, step)))
        if merged is contents and target is saved:
            return saved
        return containers.made_like(saved, merged) if category is Category.FROZEN else containers.refill(target, merged)

    def _overwrite(self, target: Any, saved: Any) -> bool:
        if isinstance(target, Tensor):
            return self._overwrite_tensor(target, saved)
        if isinstance(target, in_place.TYPES):
            return in_place.overwrite(target, saved)
        containers.refill(target, containers.contents_of(saved))
        return True

    def _overwrite_tensor(self, target: Tensor, saved: Tensor) -> bool:
        if containers.is_wrapper(target):
            return self._overwrite_inner(target, saved)
        if is_parameter(target):
            target.requires_grad_(saved.requires_grad or type(target) is Tensor)  # A plain tensor's flag is not saved.
        if can_overwrite(target, saved) and self._copy_unless_it_harms(target, saved):
            self.protect([target])
            return True
        if is_parameter(target) and containers.address_of(target):
            target.grad = None
            target.data = saved.detach().to(target.device)
            return True
        return False

    def _overwrite_inner(self, target: Any, saved: Any) -> bool:
        """A subclass's own `copy_` may round what it is given, as a quantised one's does."""
        own_fields, own = tensors.WRAPPER.flatten(target)
        fields, inner = tensors.WRAPPER.flatten(saved)
        assert isinstance(own, dict) and isinstance(inner, dict)
        if repr(own_fields) != repr(fields) or own.keys() != inner.keys():
            return False
        for name, tensor in inner.items():
            if not self._overwrite_tensor(own[name], tensor):
                setattr(target, name, tensor)
        return True

    def _copy_unless_it_harms(self, target: Tensor, saved: Tensor) -> bool:
        """Memory that torch does not own may be read-only, so it is written only if it has to be."""
        storage = target.untyped_storage() if containers.address_of(target) else None
        sharers = self._restored[storage.data_ptr()].overlapping(target) if storage is not None else []
        is_foreign = storage is not None and not storage.resizable()
        if (sharers or is_foreign) and _digests([target]) == _digests([saved]):
            return True
        digests = _digests(sharers)
        former = target.clone() if sharers else target
        copy_across(target, saved)
        if _digests(sharers) == digests:
            return True
        target.copy_(former)
        return False


def can_overwrite(old: Any, new: Any) -> bool:
    """Whether `old.copy_(new)` would leave `old` equal to `new` in every way that is saved."""
    are_tensors = isinstance(old, Tensor) and isinstance(new, Tensor)
    return are_tensors and old.grad_fn is None and not old.is_meta and can_hold(old, new)


@functools.lru_cache(maxsize=256)
def _as_json(moves: tuple[tuple[Path, Any], ...]) -> str:
    """One commit's are mostly the last one's."""
    return json.dumps(moves)


def _digests(own: Iterable[Tensor]) -> list[bytes]:
    return [xxhash.xxh3_128_digest(raw_bytes(tensor)) for tensor in own]
