"""Plain values, tensors and containers as items."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from dualplane.codec import describe
from dualplane.elastic.items.kinds.base import Item, SavedItem
from dualplane.elastic.items.names import Extra
from dualplane.elastic.items.references.containers import ObjectsByPath, is_parameter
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
        self._declared = describe(state) if isinstance(state, Tensor) else ""

    def targets(self, state: Any, found: ObjectsByPath, deduplicator: Deduplicator) -> ObjectsByPath:
        self._trained = [list(path) for path, one in found.items() if type(one) is Tensor and is_parameter(one)]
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

    def load(self, saved: SavedItem) -> None:
        self.value = saved.merger.merge(saved.state, saved.targets)
        saved.targets.update(objects_in(self.value))
        for path in saved.extra(Extra.ATTRIBUTES).get("requires_grad", ()):
            saved.targets.get(tuple(path)).requires_grad_()
