"""The items of which nothing more is known: plain values, and objects with a state dict, such as schedulers."""

import operator
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch

from dualplane import _torch
from dualplane.codec import describe
from dualplane.data import cursor_of
from dualplane.elastic.items.extras.attributes import Attributes
from dualplane.elastic.items.extras.fields import functions_in
from dualplane.elastic.items.kinds.base import Item, SavedItem
from dualplane.elastic.items.kinds.optimizers import OPTIMIZER_ATTRIBUTES, without_accelerate
from dualplane.elastic.items.names import Extra
from dualplane.elastic.items.references.containers import (
    SCALARS,
    Category,
    ObjectsByPath,
    category_of,
    is_parameter,
    memory_of,
)
from dualplane.elastic.items.references.deduplication import Deduplicator, objects_in
from dualplane.errors import StateError

# In format 1, ends the signature of an item that no longer held the tensor it was declared with.
ASSIGNED = ", then assigned"


class ValueItem(Item):
    """A plain value, a tensor or a container."""

    kind = "value"
    load_order = 5  # After the modules, since a tensor may share memory with one.
    _declared = ""  # The dtype and shape, if it was declared as a tensor.

    def declare(self, state: Any) -> None:
        self._declared = describe(state) if isinstance(state, torch.Tensor) else ""

    def targets(self, state: Any, found: ObjectsByPath, deduplicator: Deduplicator) -> ObjectsByPath:
        self._trained = [list(path) for path, one in found.items() if type(one) is torch.Tensor and is_parameter(one)]
        return found

    def read(self) -> Any:
        return self.value

    def extras(self) -> dict[Extra, Any]:
        """The codec keeps `requires_grad` only for a Parameter."""
        return {Extra.ATTRIBUTES: {"requires_grad": self._trained}} if self._trained else {}

    def signature(self) -> str:
        return self._declared

    def check(self, saved: SavedItem) -> None:
        """A tensor may have been assigned in a new shape, but must have been declared in the same one."""
        is_declared_alike = not self._declared or saved.signature.removesuffix(ASSIGNED) == self._declared
        if not is_declared_alike and describe(saved.state) not in (self._declared, describe(self.value)):
            raise StateError(f"it was saved as {describe(saved.state)}, and is declared as {self._declared}")

    def load_may_fail(self) -> bool:
        return False

    def load(self, saved: SavedItem) -> None:
        self.value = saved.merger.merge(saved.state, saved.targets)
        saved.targets.update(objects_in(self.value))
        for path in saved.extra(Extra.ATTRIBUTES).get("requires_grad", ()):
            saved.targets.get(tuple(path)).requires_grad_()


class ObjectItem(Item):
    """An item with `state_dict` and `load_state_dict`. Attributes that hold its state stay the same objects."""

    kind = "object"
    load_order = 1
    _functions: list[Any] | None = None  # Those that it held at the first commit.
    _is_replaced = False  # Since then.

    def declare(self, state: Any) -> None:
        """A wrapper that passes for an optimizer tends to give the inner one's state dict, and none of its own."""
        if hasattr(self.value, "__dict__") and any(hasattr(self.value, name) for name in ("param_groups", "zero_grad")):
            self.attributes = Attributes({"": self.value}, OPTIMIZER_ATTRIBUTES, self._placement)

    def end_set_up(self) -> None:
        super().end_set_up()
        self._functions = functions_in(self.value)

    def rebind(self, value: Any) -> None:
        self._is_replaced |= value is not self.value and self._functions is not None
        super().rebind(value)

    def held(self) -> dict[str, Any]:
        return {path: without_accelerate(one) for path, one in super().held().items()}

    def inner_items(self, state: Any) -> dict[str, Any]:
        """Optimizers, and the modules whose tensors are in its state."""
        memories = {memory_of(one) for one in objects_in(state).values()} - {None}
        return {
            name: one
            for name, one in self.held().items()
            if isinstance(one, torch.optim.Optimizer)
            or (isinstance(one, torch.nn.Module) and not memories.isdisjoint(map(memory_of, one.parameters())))
        }

    def targets(self, state: Any, found: ObjectsByPath, deduplicator: Deduplicator) -> ObjectsByPath:
        """A state dict's containers may be made for the occasion, so its attributes are what counts."""
        targets = {at: one for at, one in found.items() if type(one) not in (dict, list) and _is_kept_whole(one)}
        entries = state if type(state) is dict or isinstance(state, Mapping) else {}
        parts = [one for one in entries.values() if type(one) not in SCALARS]
        memories = {memory_of(one) for one in parts if type(one) is not list} - {None}
        for name, attribute in getattr(self.value, "__dict__", {}).copy().items():
            if type(attribute) in SCALARS or id(attribute) in deduplicator.links:
                continue
            is_given = name in entries or name.lstrip("_") in entries or deduplicator.has_seen(attribute)
            is_given = is_given or bool(memories and memory_of(attribute) in memories)
            if is_given or (parts and any(_is_shallow_copy(one, attribute) for one in parts)):
                targets.update(objects_in(attribute, deduplicator.links, (f".{name}",)))
        return targets

    def read(self) -> Any:
        return self.value.state_dict()

    def extras(self) -> dict[Extra, Any]:
        cursor = cursor_of(self.value)
        return {Extra.STEP: cursor.partial_step()} if cursor else super().extras()

    def signature(self) -> str:
        return type(self.value).__name__

    def require_restorable(self, deduplicator: Deduplicator) -> None:
        if self._is_replaced and functions_in(self.value) != self._functions:
            raise StateError(
                f"it has been replaced by a {self.signature()} with other functions, and a restart would load its "
                "state into one with the former. Make both before sync(), as two items."
            )

    def check(self, saved: SavedItem) -> None:
        """Another class may take the state if its own has the same keys. Schedulers would take anything."""
        if saved.signature != self.signature():
            own = self.read()
            if not (isinstance(own, Mapping) and isinstance(saved.state, Mapping) and own.keys() == saved.state.keys()):
                super().check(saved)

    def backup(self) -> SavedItem:
        backup = super().backup()
        backup.targets.update(self.targets(backup.state, {}, Deduplicator({})))
        return backup

    def prepare(self, saved: SavedItem) -> None:
        self._before = self._attributes()

    def drop_step(self) -> None:
        if isinstance(self.value, torch.amp.GradScaler):
            _torch.forget_step(self.value)

    def load(self, saved: SavedItem) -> None:
        self.value.load_state_dict(saved.state)

    def finish(self, saved: SavedItem) -> None:
        """Move what `load` has put in its attributes into the objects that the program knows."""
        before = self._before
        self._before = {}
        for name, attribute in self._attributes().items():
            path = (f".{name}",)
            target = saved.targets.get(path)
            if saved.merger.is_taken(target) and type(target) is type(attribute) and not is_parameter(target):
                vars(self.value)[name] = target  # Another item holds it too, and restores it.
            elif before.get(name) is not attribute or target is attribute:
                vars(self.value)[name] = saved.merger.merge(attribute, saved.targets, path)
                saved.targets.update(objects_in(vars(self.value)[name], None, path))
        super().finish(saved)

    def _attributes(self) -> dict[str, Any]:
        return dict(getattr(self.value, "__dict__", {}))


def _is_kept_whole(value: Any) -> bool:
    return is_parameter(value) or category_of(type(value)) is Category.INSTANCE


def _is_shallow_copy(copy: Any, original: Any) -> bool:
    if not isinstance(original, list | dict | deque) or not isinstance(copy, list | dict | tuple):
        return False
    children = [one.values() if isinstance(one, dict) else one for one in (copy, original)]
    return len(copy) == len(original) and all(map(operator.is_, *children))
