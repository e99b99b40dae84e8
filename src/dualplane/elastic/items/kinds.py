"""The kinds of item that a State holds: how each gives its state, checks a saved one, and takes it."""

from __future__ import annotations

import abc
import enum
import operator
from collections import deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Literal, TypeVar

import torch
from torch import Tensor

from dualplane import _torch
from dualplane.codec import Placement, describe
from dualplane.data import cursor_of
from dualplane.elastic.items.attributes import Attributes
from dualplane.elastic.items.containers import SCALARS, Sort, copy_of, is_parameter, sort_of
from dualplane.elastic.items.fields import SHORT, functions_in
from dualplane.elastic.items.merging import Merger
from dualplane.elastic.items.packing import Homes, Packer, Places, memory_of, spelled, survey
from dualplane.errors import StateError, UsageError

T = TypeVar("T")
OnResize = Literal["reset", "error"] | Callable[[list[Any], int, int], Any] | None

ASSIGNED = (
    ", then assigned"  # In format 1, ends the fit of an item that no longer held the tensor it was declared with.
)
STEPPERS = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
OPTIMIZER_ATTRIBUTES = _torch.OPTIMIZER_BOOKKEEPING | {"state", "param_groups", "step"}  # Not to keep.


class PerRank(Generic[T]):
    """A mark on a State's item that says that it is each rank's own, where others are replicas.

    After a restart, rank r gets what rank r committed.

    Args:
        item: Anything that can be an item.
        on_resize: What happens at another world size. `"error"` raises StateError, `"reset"` keeps the item's initial
            value, and a function is called as `fn(old_values, rank, world_size)` with the old ranks' states, and
            returns this rank's. The default is `"error"`, except that a generator goes on.
    """

    def __init__(self, item: T, on_resize: OnResize = None) -> None:
        if not callable(on_resize) and on_resize not in (None, "reset", "error"):
            raise UsageError(f"PerRank's on_resize must be 'reset', 'error' or a function, not {on_resize!r}")
        if isinstance(item, PerRank):
            raise UsageError("PerRank takes the item itself, not another PerRank")
        self._item = item
        self._on_resize = on_resize

    def __repr__(self) -> str:
        return f"PerRank({self._item!r}, on_resize={self._on_resize!r})"


class Facet(str, enum.Enum):
    """A part of an item's state that its state dict lacks. It is saved as a record of its own, `item:facet`."""

    LAYOUT = "layout"  # Which parameters an optimizer's groups hold.
    PARAMETERS = "parameters"  # Those of an optimizer that no other item holds.
    IGNORED = "ignored"  # What belongs to the parameters and buffers that DDP ignores.
    ATTRIBUTES = "attributes"
    COMM = "comm"  # What a dp.DDP and its hook carry from step to step.
    GRADIENTS = "gradients"
    STEP = "step"  # How far a loader is into a step of several micro-batches.

    def of(self, item: str) -> str:
        return f"{item}:{self.value}"


def item_of_record(name: str) -> tuple[str, Facet | None]:
    item, _, facet = name.rpartition(":")
    return (item, Facet(facet)) if item and facet in _FACETS else (name, None)


FACETS_WITH_HOMES = (Facet.ATTRIBUTES, Facet.IGNORED)
_FACETS = {facet.value for facet in Facet}


@dataclass
class Saved:
    """All that one item is to be restored from. Its tensors, the borrowed ones aside, are the item's to keep."""

    state: Any
    fit: str
    facets: dict[Facet, Any] = field(default_factory=dict)
    homes: dict[Facet | None, Homes] = field(default_factory=dict)
    merger: Merger = field(default_factory=Merger)
    lacks_items: bool = False  # The commit lacks some of the State's items.
    is_start: bool = False  # It is rank 0's state, for the ranks of a fresh start that lack it.

    def homes_of(self, facet: Facet | None = None) -> Homes:
        return self.homes.setdefault(facet, Homes())


class Item:
    """The adapter for one of the user's objects.

    A commit calls `read`, then `facets`. A restore calls `check`, which changes nothing, `prepare`, `load`, and
    when all items are loaded, `finish`.
    """

    kind: ClassVar[str]
    load_order: int
    is_apart = False  # It is an inner item that each rank has for itself, as it has any attribute.

    def __init__(self, value: Any, placement: Placement) -> None:
        self.value = value
        self.attributes: Attributes | None = None
        self._placement = placement

    @abc.abstractmethod
    def read(self) -> Any:
        """The item's state. Its tensors are the live ones."""

    @abc.abstractmethod
    def load(self, saved: Saved) -> None: ...

    def begin(self) -> None:
        """Get ready to be read for the first time."""

    def declare(self, state: Any) -> None:
        """Note how the item is at the State's first call, which is how a restart will find it."""

    def end_set_up(self) -> None:
        """The first commit is made. A restart runs again what came before it, and not what comes after."""
        if self.attributes is not None:
            self.attributes.end_set_up(self.owners())

    def rebind(self, value: Any) -> None:
        """Take another object of the same kind in this one's place."""
        self.value = value

    def inner(self, state: Any) -> dict[str, Any]:
        """Those that it has `held` at the State's first call and that must be items too."""
        return {}

    def keeps_apart(self, inner: Any) -> bool:
        """Whether one of those is each rank's own, and no replica."""
        return False

    def held(self) -> dict[str, Any]:
        """The objects with a state dict among its attributes, by path."""
        return stateful_attributes(self.value)

    def members(self) -> Mapping[str, Any]:
        """The parts that other items may refer to, by name."""
        return {}

    def trainables(self, places: Places) -> Mapping[str, Tensor]:
        """The parameters that it owns, by a name that a restart knows too."""
        found = {id(one): (spelled("", path), one) for path, one in places.items() if is_parameter(one)}
        return dict(found.values())

    def facets(self) -> dict[Facet, Any]:
        return {Facet.ATTRIBUTES: self.attributes.read(self.owners()) or None} if self.attributes else {}

    def owners(self) -> Mapping[str, Any]:
        """The objects whose attributes are kept, by path."""
        return {"": self.value}

    def places(self, state: Any, found: Places, packer: Packer) -> Places:
        """The objects that a rollback should write into, given those that were `found` in its state."""
        return found

    def fit(self) -> str:
        """What to save beside the state, for `check` to compare with."""
        return ""

    def require_restorable(self, state: Any, packer: Packer) -> None:
        """Raise StateError if a restart could not take this state."""

    def check(self, saved: Saved) -> None:
        """Raise StateError if the saved state does not fit."""
        if saved.fit != self.fit():
            raise StateError(f"it was saved from {saved.fit}, and is now {self.fit()}")

    def prepare(self, saved: Saved) -> None:
        """Get ready, before any item's own code has run."""

    def finish(self, saved: Saved) -> None:
        """Restore what its own code leaves out or spoils."""
        if self.attributes is not None and not saved.is_start:
            state = saved.facets.get(Facet.ATTRIBUTES) or {}
            self.attributes.load(self.owners(), state, saved.merger, saved.homes_of(Facet.ATTRIBUTES))

    def may_refuse(self) -> bool:
        """Whether `load` runs code that may fail after `check` has passed."""
        return False

    def backup(self) -> Saved:
        """A copy from which `load` can undo a restore."""
        return Saved(copy_of(self.read()), self.fit(), copy_of(self.facets()))

    def borrowed(self) -> set[str]:
        """The paths of the tensors that `load` only reads."""
        return set()

    def templates(self, saved: Saved) -> Any:
        """A value shaped like the saved state, whose tensors show how the saved tensors should be sharded."""
        return self.read()

    def drop_step(self) -> None:
        """Forget a step in progress."""

    def to_user(self, saved: Saved) -> Any:
        """The saved item as one value, for an `on_resize` function."""
        return saved.state

    def from_user(self, saved: Saved) -> None:
        """The inverse of `to_user`, for the value that `saved.state` now is."""


class ValueItem(Item):
    """A plain value, a tensor or a container."""

    kind = "value"
    load_order = 5  # After the modules, since a tensor may share memory with one.
    _fit = ""

    def read(self) -> Any:
        return self.value

    def declare(self, state: Any) -> None:
        self._fit = describe(state) if isinstance(state, Tensor) else ""

    def fit(self) -> str:
        return self._fit

    def check(self, saved: Saved) -> None:
        """A tensor may have been assigned in a new shape, but must have been declared in the same one."""
        was_declared = saved.fit.removesuffix(ASSIGNED)
        if self._fit and was_declared != self._fit and describe(saved.state) not in (self._fit, describe(self.value)):
            raise StateError(f"it was saved as {describe(saved.state)}, and is declared as {self._fit}")

    def load(self, saved: Saved) -> None:
        self.value = saved.merger.merge(saved.state, saved.homes_of())
        saved.homes_of().update(survey(self.value))
        for path in (saved.facets.get(Facet.ATTRIBUTES) or {}).get("requires_grad", ()):
            saved.homes_of().get(tuple(path)).requires_grad_()

    def places(self, state: Any, found: Places, packer: Packer) -> Places:
        self._trained = [list(path) for path, one in found.items() if type(one) is Tensor and is_parameter(one)]
        return found

    def facets(self) -> dict[Facet, Any]:
        """The codec keeps that flag only for a Parameter."""
        return {Facet.ATTRIBUTES: {"requires_grad": self._trained}} if self._trained else {}


class ObjectItem(Item):
    """Anything with `state_dict` and `load_state_dict`. Attributes that hold its state stay the same objects."""

    kind = "object"
    load_order = 1
    _functions: list[Any] | None = None  # Those that it held at the first commit.
    _is_replaced = False  # Since then.

    def end_set_up(self) -> None:
        super().end_set_up()
        self._functions = functions_in(self.value)

    def rebind(self, value: Any) -> None:
        self._is_replaced |= value is not self.value and self._functions is not None
        super().rebind(value)

    def read(self) -> Any:
        return self.value.state_dict()

    def begin(self) -> None:
        if cursor := cursor_of(self.value):
            cursor.begin_run()

    def declare(self, state: Any) -> None:
        """A wrapper that passes for an optimizer tends to give the inner one's state dict, and none of its own."""
        if hasattr(self.value, "__dict__") and any(hasattr(self.value, name) for name in ("param_groups", "zero_grad")):
            self.attributes = Attributes({"": self.value}, OPTIMIZER_ATTRIBUTES, self._placement)

    def inner(self, state: Any) -> dict[str, Any]:
        """Optimizers, and the modules whose tensors are in its state."""
        memories = {memory_of(one) for one in survey(state).values()} - {None}
        return {
            name: one
            for name, one in self.held().items()
            if isinstance(one, torch.optim.Optimizer)
            or (isinstance(one, torch.nn.Module) and not memories.isdisjoint(map(memory_of, one.parameters())))
        }

    def facets(self) -> dict[Facet, Any]:
        cursor = cursor_of(self.value)
        return {Facet.STEP: cursor.partial_step()} if cursor else super().facets()

    def places(self, state: Any, found: Places, packer: Packer) -> Places:
        """A state dict's containers may be made for the occasion, so its attributes are what counts."""
        places = {path: one for path, one in found.items() if is_parameter(one) or sort_of(type(one)) is Sort.INSTANCE}
        entries = state if isinstance(state, Mapping) else {}
        memories = {memory_of(one) for one in entries.values()} - {None}
        for name, attribute in self._attributes().items():
            is_named = name in entries or name.lstrip("_") in entries
            is_given = packer.has_seen(attribute) or memory_of(attribute) in memories
            if is_named or is_given or any(_is_shallow_copy(one, attribute) for one in entries.values()):
                places.update(survey(attribute, packer.anchors, (f".{name}",)))
        return places

    def fit(self) -> str:
        return type(self.value).__name__

    def require_restorable(self, state: Any, packer: Packer) -> None:
        if self._is_replaced and functions_in(self.value) != self._functions:
            raise StateError(
                f"it has been replaced by a {self.fit()} with other functions, and a restart would load its state into "
                "one with the former. Make both before sync(), as two items."
            )

    def check(self, saved: Saved) -> None:
        """Another class may take the state if its own has the same keys. Schedulers would take anything."""
        if saved.fit != self.fit():
            own = self.read()
            if not (isinstance(own, Mapping) and isinstance(saved.state, Mapping) and own.keys() == saved.state.keys()):
                super().check(saved)

    def may_refuse(self) -> bool:
        return True

    def backup(self) -> Saved:
        backup = super().backup()
        backup.homes_of().update(self.places(backup.state, {}, Packer({})))
        return backup

    def prepare(self, saved: Saved) -> None:
        self._before = self._attributes()

    def load(self, saved: Saved) -> None:
        self.value.load_state_dict(saved.state)

    def finish(self, saved: Saved) -> None:
        """Move what `load` has put in its attributes into the objects that the program knows."""
        before, self._before = self._before, {}
        homes = saved.homes_of()
        for name, attribute in self._attributes().items():
            path = (f".{name}",)
            home = homes.get(path)
            if saved.merger.is_taken(home) and type(home) is type(attribute) and not is_parameter(home):
                vars(self.value)[name] = home  # Another item holds it too, and restores it.
            elif before.get(name) is not attribute or home is attribute:
                vars(self.value)[name] = saved.merger.merge(attribute, homes, path)
                homes.update(survey(vars(self.value)[name], None, path))
        super().finish(saved)

    def drop_step(self) -> None:
        if isinstance(self.value, torch.amp.GradScaler):
            _torch.forget_step(self.value)

    def deals_to(self, ranks: int) -> bool:
        """Whether it is an ElasticLoader that shares its batches out among that many ranks."""
        cursor = cursor_of(self.value)
        return cursor is not None and cursor.plan.world_size == ranks

    def _attributes(self) -> dict[str, Any]:
        return dict(getattr(self.value, "__dict__", {}))


def _is_shallow_copy(copy: Any, original: Any) -> bool:
    if not isinstance(original, list | dict | deque) or not isinstance(copy, list | dict | tuple):
        return False
    children = [one.values() if isinstance(one, dict) else one for one in (copy, original)]
    return len(copy) == len(original) and all(map(operator.is_, *children))


def stateful_attributes(holder: Any, skip: Collection[str] = ()) -> dict[str, Any]:
    """The objects with a state dict among an object's attributes and in their short lists and dicts, by path."""
    candidates = {}
    for name, attribute in getattr(holder, "__dict__", {}).items():
        if name not in skip and type(attribute) not in SCALARS:
            candidates[f".{name}"] = attribute
            if isinstance(attribute, list | tuple | dict) and len(attribute) <= SHORT:
                children = attribute.items() if isinstance(attribute, dict) else enumerate(attribute)
                candidates |= {f".{name}[{key!r}]": one for key, one in children if type(key) in (str, int)}
    return {path: one for path, one in candidates.items() if sort_of(type(one)) is Sort.STATEFUL}
