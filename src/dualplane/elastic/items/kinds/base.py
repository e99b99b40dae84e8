"""The interface that every kind of item has."""

import abc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from dualplane.codec import Placement
from dualplane.elastic.items.extras.attributes import Attributes
from dualplane.elastic.items.extras.fields import stateful_attributes
from dualplane.elastic.items.names import Extra
from dualplane.elastic.items.references.containers import ObjectsByPath, copy_of, format_path, is_parameter
from dualplane.elastic.items.references.deduplication import Deduplicator
from dualplane.elastic.items.references.merging import Merger, RestoreTargets
from dualplane.elastic.items.references.watch import Watch
from dualplane.errors import StateError

_NO_MEMBERS: Mapping[str, Any] = {}


@dataclass
class SavedItem:
    """All that one item is to be restored from. Its tensors, the borrowed ones aside, are the item's to keep."""

    state: Any
    signature: str
    extras: dict[Extra, Any] = field(default_factory=dict)
    merger: Merger = field(default_factory=Merger)
    targets: RestoreTargets = field(default_factory=RestoreTargets)
    attribute_targets: RestoreTargets = field(default_factory=RestoreTargets)
    lacks_items: bool = False  # The commit lacks some of the State's items.
    is_start: bool = False  # It is rank 0's state, for the ranks of a fresh start that lack it.

    def extra(self, which: Extra) -> Any:
        """Each is a dict, which is empty if it was not saved."""
        return self.extras.get(which) or {}


class Watched(NamedTuple):
    """A Watch over all that an item's state is made from, less its tensors' elements and its settings' values."""

    watch: Watch
    sees_attributes: bool  # Whether its attributes cannot change unseen either.
    settings: Sequence[tuple[dict[Any, Any], dict[Any, Any]]] = ()  # Each live dict of those, and the state's copy.


class Item:
    """The adapter for one of the program's objects.

    Declaring calls `read` and `declare`. A commit calls `read`, `extras` and `require_restorable`, unless `watch` and
    `glance` show that those would give what they last did. A restore calls `check`, which changes nothing, `prepare`,
    `load`, and when all items are loaded, `finish`.
    """

    kind: ClassVar[str]
    load_order: int
    is_rank_local = False  # It is an inner item that each rank has for itself, as it has any attribute.
    new_ranks_follow_rank_0 = False  # At a resize, where the old ranks' states differ.

    def __init__(self, value: Any, placement: Placement) -> None:
        self.value = value
        self.attributes: Attributes | None = None
        self._placement = placement

    # Declaring

    def declare(self, state: Any) -> None:
        """Note how the item is at the State's first call, which is how a restart will find it."""

    def end_set_up(self) -> None:
        """The first commit is made. A restart runs again what came before it, and not what comes after."""
        if self.attributes is not None:
            self.attributes.end_set_up(self.attribute_owners())

    def rebind(self, value: Any) -> None:
        """Take another object of the same kind in this one's place."""
        self.value = value

    # What it holds

    def held(self) -> dict[str, Any]:
        """The objects with a state dict among its attributes, by path."""
        return stateful_attributes(self.value)

    def inner_items(self, state: Any) -> dict[str, Any]:
        """Those that it has `held` at the State's first call and that must be items too."""
        return {}

    def holds_locally(self, inner: Any) -> bool:
        """Whether one of those is each rank's own, and no replica."""
        return False

    def members(self) -> Mapping[str, Any]:
        """The parts that other items may refer to, by name. The same mapping always has the same ones."""
        return _NO_MEMBERS

    def attribute_owners(self) -> Mapping[str, Any]:
        """The objects whose attributes are kept, by path."""
        return {"": self.value}

    def targets(self, state: Any, found: ObjectsByPath, deduplicator: Deduplicator) -> ObjectsByPath:
        """The objects that a rollback should write into, given those that were `found` in its state."""
        return found

    def trainables(self, targets: ObjectsByPath) -> Mapping[str, Tensor]:
        """The parameters that it owns, by a name that a restart knows too."""
        found = {id(one): (format_path("", path), one) for path, one in targets.items() if is_parameter(one)}
        return dict(found.values())

    # Committing

    @abc.abstractmethod
    def read(self) -> Any:
        """The item's state. Its tensors are the live ones."""

    def extras(self) -> dict[Extra, Any]:
        """What its state leaves out. One that is None is not saved."""
        return {Extra.ATTRIBUTES: self.attributes.read(self.attribute_owners()) or None} if self.attributes else {}

    def signature(self) -> str:
        """What to save beside the state, as the entry's `fit`, for `check` to compare with."""
        return ""

    def require_restorable(self, deduplicator: Deduplicator) -> None:
        """Raise StateError if a restart could not take the state that was last read."""

    def watch(self, state: Any) -> Watched | None:
        """For the state that was last read. None if only another `read` can tell what has changed."""
        return None

    def glance(self) -> Any:
        """What its extras depend on, besides all that `watch` covers. None if only `extras` can tell."""
        return None

    # Restoring

    def borrowed(self) -> set[str]:
        """The paths of the tensors that `load` only reads."""
        return set()

    def sharded_like(self, state: Any, layout: Any) -> Any:
        """A value shaped like the saved state, whose tensors show how the saved tensors should be sharded."""
        return self.read()

    def to_user(self, saved: SavedItem) -> Any:
        """The saved item as one value, for an `on_resize` function."""
        return saved.state

    def from_user(self, saved: SavedItem) -> None:
        """The inverse of `to_user`, for the value that `saved.state` now is."""

    def check(self, saved: SavedItem) -> None:
        """Raise StateError if the saved state does not fit."""
        if saved.signature != self.signature():
            raise StateError(f"it was saved from {saved.signature}, and is now {self.signature()}")

    def load_may_fail(self) -> bool:
        """Whether `load` runs code that may fail after `check` has passed."""
        return True

    def backup(self) -> SavedItem:
        """A copy from which `load` can undo a restore."""
        return SavedItem(copy_of(self.read()), self.signature(), copy_of(self.extras()))

    def prepare(self, saved: SavedItem) -> None:
        """Get ready, before any item's own code has run."""

    def drop_step(self) -> None:
        """Forget a step in progress."""

    @abc.abstractmethod
    def load(self, saved: SavedItem) -> None: ...

    def finish(self, saved: SavedItem) -> None:
        """Restore what its own code leaves out or spoils."""
        if self.attributes is not None and not saved.is_start:
            state = saved.extra(Extra.ATTRIBUTES)
            self.attributes.load(self.attribute_owners(), state, saved.merger, saved.attribute_targets)
