"""A State's items at one moment, as records."""

import functools
from collections.abc import Collection
from typing import Any

from dualplane import rng
from dualplane.elastic.items import shards
from dualplane.elastic.items.extras import steps
from dualplane.elastic.items.inventory import Inventory, reading
from dualplane.elastic.items.kinds.base import Item
from dualplane.elastic.items.kinds.generators import GeneratorItem
from dualplane.elastic.items.kinds.modules import ModuleItem
from dualplane.elastic.items.kinds.optimizers import OptimizerItem, PartitionedItem
from dualplane.elastic.items.memos import Captured, Memo, Rule
from dualplane.elastic.items.names import Extra
from dualplane.elastic.items.references.containers import SCALARS, ObjectsByPath, address_of, format_path
from dualplane.elastic.items.references.deduplication import Deduplicator, refuse_undeclared
from dualplane.elastic.items.references.merging import RestoreTargets
from dualplane.elastic.snapshot import PARTITION, Entry, Record, encode
from dualplane.errors import EncodeError, StateError
from dualplane.system.collector import uncollected

_RULES = {"module": Rule.MODULE, "optimizer": Rule.SAME}


class Capture:
    """The live state of all of a State's items. Its tensors are the live ones.

    A module or an optimizer whose Memo still holds is neither read nor encoded again.

    Args:
        host: The ranks that share this one's memory. Shards that a lower one of them has too are left out.
        states: Those of the items that have just been read, since a `state_dict` may communicate.
    """

    @uncollected
    def __init__(self, inventory: Inventory, host: Collection[int] = (), states: dict[str, Any] | None = None) -> None:
        self.captured: dict[str, Captured] = {}
        self.pieces: shards.Pieces = {}
        self.replicated_pieces: shards.Pieces = {}  # The replicas' shards that this rank has, whoever has them too.
        self._inventory = inventory
        self._host = host
        self.targets: dict[str, ObjectsByPath] = {}
        self.memos: dict[str, Memo] = {}
        self.token = object()  # Stands for where its tensors lie, without keeping them alive.
        inventory.memos.renewal = None
        inventory.follow_changes()
        steps.notice_hidden_writes()
        items = inventory.in_saving_order()
        states = self._read(items, states or {})
        refuse = functools.partial(refuse_undeclared, allow_pickle=inventory.codec.allow_pickle)
        self.deduplicator = Deduplicator(inventory.links(), inventory.declarations.can_restore, refuse)
        for name, item in items:
            if name in states:
                self._add_state(name, item, states[name])
            elif not self._reuse_state(name, item):
                self._add_state(name, item, inventory.read(name))
        for name, item in items:
            if name in self.memos:
                self._reuse_extras(name, item, self.memos[name])
            else:
                self._add_extras(name, item)
        self._require_gradients_in_sight(items)
        for name, moves in inventory.declarations.moves(self.targets).items():
            one = self.captured[name]
            self.captured[name] = one.with_record(one.record.with_entry(moves=moves))
        self.records = [one.record for one in self.captured.values()]
        self.nbytes = sum(one.summary.nbytes for one in self.captured.values())
        self.device_bytes = sum(one.summary.device_bytes for one in self.captured.values())
        self.device_bytes += sum(piece.nbytes for piece in self.pieces.values() if not piece.is_cpu)
        self.sharded = [record.entry for record in self.records if record.entry.sharded]
        self.states = states  # Of the items that were read, as they gave them.
        self.restore_targets: dict[str, RestoreTargets] | None = None

    def generators(self, name: str) -> dict[str, Any]:
        """The generators in an item, by their path."""
        item = self._inventory.items[name]
        found = {(): item.value} if isinstance(item, GeneratorItem) else self.targets.get(name, {})
        return {format_path(name, path): one for path, one in found.items() if isinstance(one, rng.GENERATORS)}

    def shards(self) -> Record:
        return self._encode(Entry("shards", self._inventory.rank, "shards"), self.pieces)

    def nothing(self, name: str) -> Record:
        """The record of an extra that other ranks have, and this one does not."""
        return self._encode(Entry(name), None)

    def remember(self, commit_id: str) -> None:
        """Let a rollback to this commit write into the objects that the items hold now."""
        if self.restore_targets is None:
            self.restore_targets = {
                name: self.memos[name].restore_targets.copy() if name in self.memos else RestoreTargets(own)
                for name, own in self.targets.items()
            }
        self._inventory.commit = commit_id
        self._inventory.targets = self.restore_targets

    def _read(self, items: list[tuple[str, Item]], known: dict[str, Any]) -> dict[str, Any]:
        """The states of the items that have no memo that holds."""
        inventory = self._inventory
        states = {}
        ignored: set[int] = set()
        for name, item in items:
            if isinstance(item, OptimizerItem):
                item.ignored = ignored
                if ignored:
                    inventory.memos.discard(name)
            if item.kind in _RULES and (memo := inventory.memos.find(name, item, inventory.codec)):
                self.memos[name] = memo
                continue
            states[name] = known[name] if name in known else inventory.read(name)
            if isinstance(item, ModuleItem):
                ignored.update(map(id, item.ignored_parameters()))
        return states

    def _reuse_state(self, name: str, item: Item) -> bool:
        """False if other items have changed in a way that bears on this one's record."""
        memo = self.memos[name]
        if memo.links is not self.deduplicator.links or not self.deduplicator.add_again(memo.mentions):
            del self.memos[name]
            return False
        if isinstance(item, ModuleItem):
            self.deduplicator.modules[name] = memo.captured.state
        self.captured[name] = memo.captured
        self.targets[name] = memo.targets
        memo.uses += 1
        return True

    def _reuse_extras(self, name: str, item: Item, memo: Memo) -> None:
        glance = item.glance() if memo.sees_attributes else None
        if glance is not None and glance == memo.glance:
            self.captured.update(memo.extras)
            self.targets.update(memo.extra_targets)
            return
        memo.glance = None
        count = len(self.captured)
        is_self_contained = self._add_extras(name, item)
        if is_self_contained:
            memo.extras = dict(list(self.captured.items())[count:])
            memo.extra_targets = {key: self.targets[key] for key in memo.extras if key in self.targets}
            memo.glance = glance

    def _add_state(self, name: str, item: Item, state: Any) -> None:
        linked = state
        if isinstance(item, ModuleItem):
            self.targets[name] = item.targets(state, {}, self.deduplicator)
            self.deduplicator.modules[name] = state
        elif not isinstance(item, GeneratorItem):
            linked, found = self.deduplicator.add(name, state, may_view_modules=item.kind in ("value", "object"))
            self.targets[name] = item.targets(state, found, self.deduplicator)
        entry = Entry(name, None, item.kind, item.signature())
        if item.is_rank_local:
            self._add(entry, name, Rule.FREE, linked, ())
        else:
            trainables = item.trainables(self.targets.get(name, {}))
            entries = state if isinstance(item, ModuleItem) else {}  # A hook may put copies there.
            addresses = {address_of(entries.get(key, one)) for key, one in trainables.items()} if trainables else ()
            self._add(entry, name, _RULES.get(item.kind, Rule.FREE), linked, addresses)
        if item.kind in _RULES:
            self._memorize(name, item, has_links=linked is not state)

    def _memorize(self, name: str, item: Item, *, has_links: bool) -> None:
        """The end of the set-up changes what is checked, and a Link depends on the record that it leads to."""
        memos = self._inventory.memos
        if has_links or not self._inventory.is_set_up:
            memos.discard(name)
        elif memo := memos.make(name, item, self.deduplicator.links, self.captured[name]):
            memo.targets = self.targets[name]
            memo.restore_targets = RestoreTargets(memo.targets)
            memo.mentions = self.deduplicator.mentions_in(name)
            memos.keep(name, memo)
            self.memos[name] = memo

    def _add_extras(self, name: str, item: Item) -> bool:
        """Returns whether they hold only scalars, and Links to what is never saved by value."""
        with reading(name):
            extras = item.extras()
            extras[Extra.GRADIENTS] = steps.unused_gradients(item.trainables(self.targets.get(name, {})))
        try:
            item.require_restorable(self.deduplicator)
            if item.attributes is not None:
                item.attributes.require_restorable()
        except StateError as error:
            raise StateError(f"item {name!r} cannot be committed: {error}") from None
        for extra, value in extras.items():
            if value is not None:
                self._add_extra(name, item, extra, value)
        return name in self.memos and all(self._is_self_contained(*one) for one in extras.items())

    def _is_self_contained(self, extra: Extra, value: Any) -> bool:
        if extra is Extra.LAYOUT:
            return all(id(one) in self.deduplicator.links for group in value["groups"] for one in group)
        if extra is Extra.ATTRIBUTES and value is not None:
            return all(type(one) in SCALARS for own in value.get("changed", {}).values() for one in own.values())
        return value is None or extra is Extra.FROZEN  # Whatever changes that one discards the memo.

    def _add_extra(self, owner: str, item: Item, extra: Extra, value: Any) -> None:
        name = extra.of(owner)
        state, found = self.deduplicator.add(name, value, may_view_modules=extra is Extra.ATTRIBUTES)
        if extra in (Extra.ATTRIBUTES, Extra.IGNORED):  # They hold objects of the program's, to restore in place.
            self.targets[name] = found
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
            entry = Entry(entry.name, inventory.rank, entry.kind, entry.fit, stage=inventory.stage_of(owner))
            rule = Rule.OWN
        try:
            record = None if entry.spread or entry.name in inventory.sharded else self._encode_whole(entry, state)
            if record is None:
                entry, state = self._take_shards(entry, state, is_checked=entry.name == owner)
                record = self._encode(entry, state)
        except EncodeError as error:
            raise EncodeError(f"item {owner!r} cannot be committed: {error}") from error.__cause__
        self.captured[entry.name] = Captured.of(record, rule, state, parameters)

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
        unwatched = [(name, item) for name, item in items if isinstance(item, ModuleItem) and name not in self.memos]
        if unwatched and not any(Extra.STEP.of(name) in self.captured for name, _ in items):
            for name in [name for name, item in unwatched if item.hides_gradients()]:
                raise StateError(
                    f"item {name!r} cannot be committed: FSDP holds gradients of a half-done step that it has not "
                    "reduced. Commit after the step, leave gradient sync on, or keep an ElasticLoader or "
                    "ElasticStream in the State, which will repeat the step."
                )
