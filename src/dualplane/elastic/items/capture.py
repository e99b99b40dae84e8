"""A State's items at one moment, as records."""

from __future__ import annotations

import enum
import functools
from collections.abc import Collection
from typing import Any, NamedTuple

from torch import Tensor

from dualplane.elastic.items import gradients, shards
from dualplane.elastic.items.containers import GENERATORS
from dualplane.elastic.items.generators import GeneratorItem
from dualplane.elastic.items.inventory import Inventory, reading
from dualplane.elastic.items.kinds import FACETS_WITH_HOMES, Facet, Item
from dualplane.elastic.items.modules import ModuleItem
from dualplane.elastic.items.optimizers import OptimizerItem, PartitionedOptimizerItem
from dualplane.elastic.items.packing import Homes, Packer, Places, address_of, refuse_newcomer, spelled, survey
from dualplane.elastic.snapshot import PARTITION, Entry, Record, encode
from dualplane.errors import EncodeError, StateError
from dualplane.system.collector import uncollected


class Rule(enum.Enum):
    """What it means if a record differs between ranks."""

    OWN = enum.auto()  # Nothing: it is each rank's own.
    FREE = enum.auto()  # It is kept for each rank. Only its parameters must be the same.
    MODULE = enum.auto()  # The lowest rank's counts. Only its parameters must be the same.
    SAME = enum.auto()  # All of it must be the same.


class Captured(NamedTuple):
    """A record, with what the replica check needs to know of it."""

    record: Record
    rule: Rule
    state: Any  # As the codec took it.
    parameters: Collection[int]  # Their addresses.
    checked: list[bool]  # For each of the record's tensors, whether it must match.

    def must_match(self, leaf: Any) -> bool:
        return self.rule is Rule.SAME or (address_of(leaf) or None) in self.parameters


class Capture:
    """The live state of all of a State's items. Its tensors are the live ones.

    Args:
        host: The ranks that share this one's memory. Shards that a lower one of them has too are left out.
    """

    @uncollected
    def __init__(self, inventory: Inventory, host: Collection[int] = ()) -> None:
        self.captured: dict[str, Captured] = {}
        self.pieces: shards.Pieces = {}
        self.replicated_pieces: shards.Pieces = {}  # The replicas' shards that this rank has, twins too.
        self._inventory = inventory
        self._host = host
        self._places: dict[str, Places] = {}
        inventory.follow_changes()
        gradients.notice_hidden_writes()
        items = inventory.in_packing_order()
        states = self._read(items)
        refuse = functools.partial(refuse_newcomer, allow_pickle=inventory.codec.allow_pickle)
        self._packer = Packer(inventory.anchors(), inventory.declarations.can_restore, refuse)
        for name, item in items:
            self._add_state(name, item, states[name])
        for name, item in items:
            self._add_facets(name, item, states[name])
        self._require_gradients_in_sight(items)
        for name, moves in inventory.declarations.moves(self._places).items():
            one = self.captured[name]
            self.captured[name] = one._replace(record=one.record.with_entry(moves=moves))

    @property
    def records(self) -> list[Record]:
        return [one.record for one in self.captured.values()]

    def generators(self, name: str) -> dict[str, Any]:
        """The generators in an item, by their place."""
        item = self._inventory.items[name]
        places = {(): item.value} if isinstance(item, GeneratorItem) else self._places.get(name, {})
        return {spelled(name, path): one for path, one in places.items() if isinstance(one, GENERATORS)}

    def shards(self) -> Record:
        return self._encode(Entry("shards", self._inventory.rank, "shards", "", b""), self.pieces)

    def nothing(self, name: str) -> Record:
        """The record of a facet that other ranks have, and this one does not."""
        return self._encode(Entry(name, None, "value", "", b""), None)

    def remember(self, commit_id: str) -> None:
        """Let a rollback to this commit write into the objects that the items hold now."""
        self._inventory.commit = commit_id
        self._inventory.homes = {name: Homes(places) for name, places in self._places.items()}

    def _require_gradients_in_sight(self, items: list[tuple[str, Item]]) -> None:
        if not any(Facet.STEP.of(name) in self.captured for name, _ in items):
            for name in (name for name, item in items if isinstance(item, ModuleItem) and item.hides_gradients()):
                raise StateError(
                    f"item {name!r} cannot be committed: FSDP holds gradients of a half-done step that it has not "
                    "reduced. Commit after the step, leave gradient sync on, or keep an ElasticLoader in the State, "
                    "which will repeat the step."
                )

    def _read(self, items: list[tuple[str, Item]]) -> dict[str, Any]:
        states = {}
        ignored: set[int] = set()
        for name, item in items:
            if isinstance(item, OptimizerItem):
                item.ignored = ignored
            states[name] = self._inventory.read(name)
            if isinstance(item, ModuleItem):
                ignored.update(map(id, item.ignored_parameters()))
        return states

    def _add_state(self, name: str, item: Item, state: Any) -> None:
        if isinstance(item, ModuleItem):
            self._places[name] = item.places(state, {}, self._packer)
            self._packer.offer(name, state)
        elif not isinstance(item, GeneratorItem):
            packed, found = self._packer.pack(name, state, may_view_modules=item.kind in ("value", "object"))
            self._places[name] = item.places(state, found, self._packer)
            state = packed
        rule = {"module": Rule.MODULE, "optimizer": Rule.SAME}.get(item.kind, Rule.FREE)
        trainables = item.trainables(self._places.get(name, {}))
        entries = state if isinstance(item, ModuleItem) else {}  # A hook may put copies there.
        parameters = {address_of(entries.get(key, one)) for key, one in trainables.items()}
        if item.is_apart:
            rule, parameters = Rule.FREE, set()
        self._add(Entry(name, None, item.kind, item.fit(), b""), name, rule, state, parameters)

    def _add_facets(self, name: str, item: Item, state: Any) -> None:
        with reading(name):
            facets = item.facets()
            facets[Facet.GRADIENTS] = gradients.pending(item.trainables(self._places.get(name, {})))
        try:
            item.require_restorable(state, self._packer)
            if item.attributes is not None:
                item.attributes.require_restorable()
        except StateError as error:
            raise StateError(f"item {name!r} cannot be committed: {error}") from None
        for facet, value in facets.items():
            if value is not None:
                packed, places = self._packer.pack(facet.of(name), value, may_view_modules=facet is Facet.ATTRIBUTES)
                if facet in FACETS_WITH_HOMES:
                    self._places[facet.of(name)] = places
                trained = item.trainables({}).values() if facet is Facet.PARAMETERS else ()
                self._add_facet(name, facet, packed, set(map(address_of, trained)))

    def _add_facet(self, owner: str, facet: Facet, state: Any, parameters: Collection[int]) -> None:
        """A layout seldom changes, and its Links are slow to encode."""
        name = facet.of(owner)
        layouts = self._inventory.layouts
        if name in layouts and layouts[name].state == state:
            self.captured[name] = layouts[name]
            return
        rule = Rule.SAME if facet is Facet.LAYOUT else Rule.FREE
        self._add(Entry(name, None, "value", "", b""), owner, rule, state, parameters)
        if facet is Facet.LAYOUT:
            layouts[name] = self.captured[name]

    def _add(self, entry: Entry, owner: str, rule: Rule, state: Any, parameters: Collection[int]) -> None:
        inventory = self._inventory
        is_partition = isinstance(inventory.items[owner], PartitionedOptimizerItem)
        if is_partition and entry.name == owner:
            entry = entry._replace(rank=inventory.rank, spread=PARTITION)
            rule = Rule.OWN
        elif inventory.is_per_rank(owner) and not is_partition:
            entry = entry._replace(rank=inventory.rank, stage=stage_of(inventory, owner))
            rule = Rule.OWN
        try:
            record = None if entry.spread or entry.name in inventory.sharded else self._encode_whole(entry, state)
            if record is None:
                entry, state = self._take_shards(entry, state, is_checked=entry.name == owner)
                record = self._encode(entry, state)
        except EncodeError as error:
            raise EncodeError(f"item {owner!r} cannot be committed: {error}") from error.__cause__
        checked = [rule is Rule.SAME or (tensor.data_ptr() or None) in parameters for tensor in record.tensors]
        self.captured[entry.name] = Captured(record, rule, state, parameters, checked)

    def _encode_whole(self, entry: Entry, state: Any) -> Record | None:
        """None if it has DTensors."""
        try:
            return self._encode(entry, state)
        except EncodeError:
            if not shards.holds_dtensors(state):
                raise
        self._inventory.sharded.add(entry.name)
        return None

    def _take_shards(self, entry: Entry, state: Any, *, is_checked: bool) -> tuple[Entry, Any]:
        device = self._inventory.codec.placement.device if entry.spread else None
        state, sharded, pieces = shards.extract(shards.label_of(entry), state, self._inventory.rank, device)
        for key, (piece, twins) in pieces.items():
            if not any(twin < self._inventory.rank and twin in self._host for twin in twins):
                self.pieces[key] = piece
            if entry.rank is None and is_checked:
                self.replicated_pieces[key] = piece
        return entry._replace(sharded=sharded), state

    def _encode(self, entry: Entry, state: Any) -> Record:
        may_pool = entry.kind in ("value", "object") and not entry.sharded
        return encode(self._inventory.codec, state, entry, pool=may_pool)


def stage_of(inventory: Inventory, name: str) -> int | None:
    """The lowest of the ranks that share a per-rank item through its DTensors, as a pipeline's stage is shared."""
    item = inventory.items[name]
    if not shards.are_in_use():
        return None
    tensors: Collection[Tensor]
    if isinstance(item, OptimizerItem):
        tensors = item.parameters()
    else:
        tensors = (item.trainables({}) if isinstance(item, ModuleItem) else survey(inventory.read(name))).values()
    return shards.lowest_rank(tensors)
