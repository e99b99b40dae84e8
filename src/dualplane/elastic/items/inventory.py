"""A State's items by name, and their capture as records."""

from __future__ import annotations

import contextlib
import keyword
from collections.abc import Collection, Mapping
from typing import Any

import torch

from dualplane.codec import Codec
from dualplane.elastic.items import shards
from dualplane.elastic.items.kinds import (
    GENERATORS,
    GLOBAL_GENERATORS,
    GeneratorItem,
    GlobalGenerators,
    Item,
    ObjectItem,
    OnResize,
    PerRank,
    ValueItem,
)
from dualplane.elastic.items.trainables import ModuleItem, OptimizerItem
from dualplane.elastic.snapshot import Entry, Record
from dualplane.errors import DualplaneError, EncodeError, StateError, UsageError, raise_if_interruption


class Inventory:
    """A State's items by name. `on_resize` has a key for each per-rank item, the global generators last."""

    def __init__(self, items: Mapping[str, Any], reserved: Collection[str], codec: Codec, rank: int) -> None:
        if not isinstance(items, Mapping):
            raise UsageError(f"State's items must be a dict of names to items, not a {type(items).__name__}")
        self.codec, self.rank = codec, rank
        self.items: dict[str, Item] = {}
        self.on_resize: dict[str, OnResize] = {}
        for name in items:
            _check_name(name, reserved)
        for name, value in sorted(items.items()):
            if isinstance(value, PerRank):
                self.on_resize[name], value = value._on_resize, value._item
            self.items[name] = _item_of(value)
        self.names = [f"PerRank({name})" if name in self.on_resize else name for name in self.items]
        self.items[GLOBAL_GENERATORS] = GlobalGenerators(codec.placement.device)
        self.on_resize[GLOBAL_GENERATORS] = "reset"
        self._sharded: set[str] = set()

    @property
    def replicas(self) -> list[str]:
        return [name for name in self.items if name not in self.on_resize]

    def assign(self, name: str, value: Any) -> None:
        old = self.items[name]
        if isinstance(value, PerRank):
            raise UsageError(f"assign the value itself to state.{name}: PerRank belongs in the items given to State")
        if value is not old.value:
            new = _item_of(value)
            self.items[name] = (
                ValueItem(value, old) if isinstance(new, ValueItem) and isinstance(old, ValueItem) else new
            )

    def capture(self, name: str, pieces: shards.Pieces, host: Collection[int] = ()) -> Record:
        """An item's live state. Its DTensors' shards go to `pieces`, unless a lower rank of `host` has the same."""
        item, rank = self.items[name], self.rank if name in self.on_resize else None
        try:
            state = item.read()
        except DualplaneError:
            raise
        except Exception as error:
            raise_if_interruption(error)
            raise StateError(f"item {name!r} could not give its state: {type(error).__name__}: {error}") from error
        try:
            if name not in self._sharded:
                try:
                    return self._record(Entry(name, rank, item.kind, item.fit(), b""), state)
                except EncodeError:
                    if rank is not None or not shards.holds_dtensors(state):
                        raise
                    self._sharded.add(name)
            state, sharded = shards.extract(name, state, pieces, self.rank, host)
            return self._record(Entry(name, rank, item.kind, item.fit(), b"", sharded), state)
        except EncodeError as error:
            raise EncodeError(f"item {name!r} cannot be committed: {error}") from error.__cause__

    def capture_pieces(self, pieces: shards.Pieces) -> Record:
        return self._record(Entry("shards", self.rank, "shards", "", b""), pieces)

    def capture_readable(self) -> list[Record]:
        """The replicas as they are now, as far as they can be read: a lazy module's cannot."""
        records = []
        for name in self.replicas:
            with contextlib.suppress(DualplaneError):
                records.append(self.capture(name, {}))
        return records

    def _record(self, entry: Entry, state: Any) -> Record:
        skeleton, tensors, specs = self.codec.split(state, pool=entry.kind in ("value", "object") and not entry.sharded)
        return Record(entry._replace(skeleton=skeleton), specs, tensors)


def _check_name(name: object, reserved: Collection[str]) -> None:
    if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name) or name.startswith("_"):
        raise UsageError(
            f"{name!r} cannot name an item of a State. Items are read as attributes, so a name must be an identifier "
            "that does not start with an underscore."
        )
    if name in reserved:
        raise UsageError(f"{name!r} cannot name an item of a State, which uses {', '.join(sorted(reserved))} itself")


def _item_of(value: Any) -> Item:
    if isinstance(value, torch.nn.Module):
        return ModuleItem(value)
    if isinstance(value, torch.optim.Optimizer):
        return OptimizerItem(value)
    if isinstance(value, GENERATORS):
        return GeneratorItem(value)
    if not isinstance(value, type) and all(
        callable(getattr(value, call, None)) for call in ("state_dict", "load_state_dict")
    ):
        return ObjectItem(value)
    return ValueItem(value)
