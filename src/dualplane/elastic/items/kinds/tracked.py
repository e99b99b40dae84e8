"""Objects that were not written to be saved, such as a trainer's callbacks, as one item."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, Dataset

from dualplane.elastic.items.extras.attributes import Attributes
from dualplane.elastic.items.extras.fields import stateful_attributes
from dualplane.elastic.items.kinds.base import Item, SavedItem
from dualplane.elastic.items.kinds.optimizers import without_accelerate
from dualplane.elastic.items.references.containers import ObjectsByPath, copy_of, has_state_dict
from dualplane.elastic.items.references.deduplication import Deduplicator


@dataclass
class Tracked:
    """A set of named objects, of which a State keeps the state dicts and the attributes that the run has changed."""

    objects: Mapping[str, Any]
    skip: Mapping[str, Collection[str]]  # By object: the attributes to leave alone.
    model: nn.Module  # Another item, which is not to be saved again through a wrapper that they hold.


class TrackedItem(Item):
    """The adapter for a Tracked. An object that the commit lacks stays as it is, so a restart may add or drop some."""

    kind = "object"
    load_order = 1
    new_ranks_follow_rank_0 = True
    value: Tracked

    def declare(self, state: Any) -> None:
        self.attributes = Attributes(self.value.objects, (), self._placement, skip=self.value.skip)

    def held(self) -> dict[str, Any]:
        return {
            f".{name}{path}": without_accelerate(held)
            for name, one in self.value.objects.items()
            for path, held in stateful_attributes(one, self.value.skip.get(name, ())).items()
        }

    def inner_items(self, state: Any) -> dict[str, Any]:
        known = set(map(id, self.value.model.parameters()))

        def is_state(held: Any) -> bool:
            if isinstance(held, nn.Module):
                return known.isdisjoint(map(id, held.parameters()))
            return not isinstance(held, DataLoader | Dataset) and all(held is not one for one in owners)

        owners = self.value.objects.values()
        return {path: held for path, held in self.held().items() if is_state(held)}

    def holds_locally(self, inner: Any) -> bool:
        """A module with parameters is a replica, as an average of the weights is. A metric is each rank's own."""
        return not isinstance(inner, nn.Module) or next(inner.parameters(), None) is None

    def attribute_owners(self) -> Mapping[str, Any]:
        return self.value.objects

    def targets(self, state: Any, found: ObjectsByPath, deduplicator: Deduplicator) -> ObjectsByPath:
        return {}

    def read(self) -> dict[str, Any]:
        states = {name: one.state_dict() for name, one in self.value.objects.items() if has_state_dict(one)}
        return {name: state for name, state in states.items() if state}

    def load(self, saved: SavedItem) -> None:
        for name in saved.state.keys() & self.value.objects.keys():
            self.value.objects[name].load_state_dict(copy_of(saved.state[name]))
