"""A State's items at one moment, as records."""

import enum
import functools
from collections.abc import Collection
from typing import Any, NamedTuple

from dualplane import rng
from dualplane.elastic.items import shards
from dualplane.elastic.items.extras import steps
from dualplane.elastic.items.inventory import Inventory, reading
from dualplane.elastic.items.kinds.base import Item
from dualplane.elastic.items.kinds.generators import GeneratorItem
from dualplane.elastic.items.kinds.modules import ModuleItem
from dualplane.elastic.items.kinds.optimizers import OptimizerItem, PartitionedItem
from dualplane.elastic.items.names import Extra
from dualplane.elastic.items.references.containers import ObjectsByPath, address_of, format_path
from dualplane.elastic.items.references.deduplication import Deduplicator, refuse_undeclared
from dualplane.elastic.items.references.merging import RestoreTargets
from dualplane.elastic.snapshot import PARTITION, Entry, Record, encode
from dualplane.errors import EncodeError, StateError
from dualplane.system.collector import uncollected


class Rule(enum.Enum):
    """The policy for a record that differs between ranks."""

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
        self.replicated_pieces: shards.Pieces = {}  # The replicas' shards that this rank has, whoever has them too.
        self._inventory = inventory
        self._host = host
        self._targets: dict[str, ObjectsByPath] = {}
        inventory.follow_changes()
        steps.notice_hidden_writes()
        items = inventory.in_saving_order()
        states = self._read(items)
        refuse = functools.partial(refuse_undeclared, allow_pickle=inventory.codec.allow_pickle)
        self._deduplicator = Deduplicator(inventory.links(), inventory.declarations.can_restore, refuse)
        for name, item in items:
            self._add_state(name, item, states[name])
        for name, item in items:
            self._add_extras(name, item)
        self._require_gradients_in_sight(items)
        for name, moves in inventory.declarations.moves(self._targets).items():
            one = self.captured[name]
            self.captured[name] = one._replace(record=one.record.with_entry(moves=moves))

    @property
    def records(self) -> list[Record]:
        return [one.record for one in self.captured.values()]

    def generators(self, name: str) -> dict[str, Any]:
        """The generators in an item, by their path."""
        item = self._inventory.items[name]
        found = {(): item.value} if isinstance(item, GeneratorItem) else self._targets.get(name, {})
        return {format_path(name, path): one for path, one in found.items() if isinstance(one, rng.GENERATORS)}

    def shards(self) -> Record:
        return self._encode(Entry("shards", self._inventory.rank, "shards"), self.pieces)

    def nothing(self, name: str) -> Record:
        """The record of an extra that other ranks have, and this one does not."""
        return self._encode(Entry(name), None)

    def remember(self, commit_id: str) -> None:
        """Let a rollback to this commit write into the objects that the items hold now."""
        self._inventory.commit = commit_id
        self._inventory.targets = {name: RestoreTargets(own) for name, own in self._targets.items()}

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
            self._targets[name] = item.targets(state, {}, self._deduplicator)
            self._deduplicator.modules[name] = state
        elif not isinstance(item, GeneratorItem):
            linked, found = self._deduplicator.add(name, state, may_view_modules=item.kind in ("value", "object"))
            self._targets[name] = item.targets(state, found, self._deduplicator)
            state = linked
        entry = Entry(name, kind=item.kind, fit=item.signature())
        if item.is_rank_local:
            self._add(entry, name, Rule.FREE, state, set())
            return
        rule = {"module": Rule.MODULE, "optimizer": Rule.SAME}.get(item.kind, Rule.FREE)
        trainables = item.trainables(self._targets.get(name, {}))
        entries = state if isinstance(item, ModuleItem) else {}  # A hook may put copies there.
        self._add(entry, name, rule, state, {address_of(entries.get(key, one)) for key, one in trainables.items()})

    def _add_extras(self, name: str, item: Item) -> None:
        with reading(name):
            extras = item.extras()
            extras[Extra.GRADIENTS] = steps.unused_gradients(item.trainables(self._targets.get(name, {})))
        try:
            item.require_restorable(self._deduplicator)
            if item.attributes is not None:
                item.attributes.require_restorable()
        except StateError as error:
            raise StateError(f"item {name!r} cannot be committed: {error}") from None
        for extra, value in extras.items():
            if value is not None:
                self._add_extra(name, item, extra, value)

    def _add_extra(self, owner: str, item: Item, extra: Extra, value: Any) -> None:
        name = extra.of(owner)
        state, found = self._deduplicator.add(name, value, may_view_modules=extra is Extra.ATTRIBUTES)
        if extra in (Extra.ATTRIBUTES, Extra.IGNORED):  # They hold objects of the program's, to restore in place.
            self._targets[name] = found
        entry = Entry(name)
        layouts = self._inventory.layouts
        if extra is not Extra.LAYOUT:
            trained = item.trainables({}).values() if extra is Extra.PARAMETERS else ()
            self._add(entry, owner, Rule.FREE, state, set(map(address_of, trained)))
        elif name in layouts and layouts[name].state == state:  # It seldom changes, and its Links are slow to encode.
            self.captured[name] = layouts[name]
        else:
            self._add(entry, owner, Rule.SAME, state, set())
            layouts[name] = self.captured[name]

    def _add(self, entry: Entry, owner: str, rule: Rule, state: Any, parameters: Collection[int]) -> None:
        inventory = self._inventory
        is_partition = isinstance(inventory.items[owner], PartitionedItem)
        if is_partition and entry.name == owner:
            entry = entry._replace(rank=inventory.rank, spread=PARTITION)
            rule = Rule.OWN
        elif inventory.is_per_rank(owner) and not is_partition:
            entry = entry._replace(rank=inventory.rank, stage=inventory.stage_of(owner))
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
            if not shards.dtensors_in(state):
                raise
        self._inventory.sharded.add(entry.name)
        return None

    def _take_shards(self, entry: Entry, state: Any, *, is_checked: bool) -> tuple[Entry, Any]:
        device = self._inventory.codec.placement.device if entry.spread else None
        state, sharded, pieces = shards.extract(shards.label_of(entry), state, self._inventory.rank, device)
        for key, (piece, holders) in pieces.items():
            if not any(holder < self._inventory.rank and holder in self._host for holder in holders):
                self.pieces[key] = piece
            if entry.rank is None and is_checked:
                self.replicated_pieces[key] = piece
        return entry._replace(sharded=sharded), state

    def _encode(self, entry: Entry, state: Any) -> Record:
        may_pool = entry.kind in ("value", "object") and not entry.sharded
        return encode(self._inventory.codec, state, entry, pool=may_pool)

    def _require_gradients_in_sight(self, items: list[tuple[str, Item]]) -> None:
        if not any(Extra.STEP.of(name) in self.captured for name, _ in items):
            for name in (name for name, item in items if isinstance(item, ModuleItem) and item.hides_gradients()):
                raise StateError(
                    f"item {name!r} cannot be committed: FSDP holds gradients of a half-done step that it has not "
                    "reduced. Commit after the step, leave gradient sync on, or keep an ElasticLoader in the State, "
                    "which will repeat the step."
                )
