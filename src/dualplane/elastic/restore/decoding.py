"""Turning the records that a rank has selected into the states that its items will load."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any

from dualplane.elastic.items.inventory import Inventory
from dualplane.elastic.items.kinds import Item, PartitionedItem, SavedItem, ValueItem
from dualplane.elastic.items.kinds.optimizers import join_shares
from dualplane.elastic.items.kinds.values import ASSIGNED
from dualplane.elastic.items.names import Extra, item_of_record, records_of, root_of
from dualplane.elastic.items.references.deduplication import objects_in
from dualplane.elastic.items.references.targets import NO_MOVES, RestoreTargets
from dualplane.elastic.restore.linking import DanglingLinkError, LiveLinker
from dualplane.elastic.restore.resharding import ShardPlanner
from dualplane.elastic.restore.selection import Selection
from dualplane.elastic.snapshot import PARTITION, VARIES, Record, rebuild
from dualplane.errors import StateError, raise_if_interruption

_KINDS = {"value": "a plain value or tensor", "object": "an object with a state dict", "optimizer": "an optimizer"}


class ItemDecoder:
    """One rank's saved items, decoded without a change to the live ones. Their shards are still to be filled.

    Args:
        origin: What errors call the saved state.
        owned: The ids of the saved tensors that an item may keep. Others are copied, unless it only borrows them.
        keep: The items that are to stay as they are.
    """

    def __init__(
        self, inventory: Inventory, selection: Selection, origin: str, owned: set[int], keep: Collection[str] = ()
    ) -> None:
        self.selection = selection
        self.keep = keep
        self.saved: dict[str, SavedItem] = {}
        self.shards = ShardPlanner(inventory)
        self._inventory = inventory
        self._origin = origin
        self._owned = owned
        self._is_own = inventory.commit == selection.commit.id
        self._chosen: dict[str, Record] = {}
        self._targets: dict[str, RestoreTargets] = {}
        self._layouts: dict[str, Any] = {}

    def decode(self, names: Collection[str]) -> None:
        self._live = self._inventory.live_objects()
        self._require_unnested(names)
        self._linker = LiveLinker(self._read, self.targets_of, self._inventory, self._live, is_own=self._is_own)
        self.merger = self._linker.merger
        self.merger.keep(objects_in([self._inventory.items[name].value for name in self.keep]).values())
        for name in names:
            with self.blaming(name):
                chosen = {key: self.selection.choose(key) for key in records_of(name)}
                self._chosen.update({key: record for key, record in chosen.items() if record is not None})
        for name in names:
            with self.blaming(name):
                if (function := self.selection.function_for(name)) is not None:
                    self._resize_with(function, name)
                elif name in self._chosen:
                    saved = self.saved[name] = self._saved_item(name, self._chosen, self._linker)
                    saved.targets = self.targets_of(name)
                    saved.attribute_targets = self.targets_of(Extra.ATTRIBUTES.of(name))

    def targets_of(self, name: str) -> RestoreTargets:
        if name not in self._targets:
            known = self._inventory.targets.get(name) if self._is_own else None
            self._targets[name] = known or self._inventory.declarations.targets(name, _moves_of(self._chosen.get(name)))
        return self._targets[name]

    def remember(self) -> None:
        """After loading: leave what the next commit, and another rollback to this one, need to know."""
        inventory = self._inventory
        inventory.targets = (inventory.targets if self._is_own else {}) | self._targets
        inventory.commit = self.selection.commit.id
        for name, record in self._chosen.items():
            if record.entry.spread == VARIES and not self.selection.is_resized:
                inventory.common[name] = record.entry.common
            elif record.entry.kind in ("value", "object") and (record.entry.rank is None or record.entry.spread):
                inventory.common[name] = record.digest()

    @contextlib.contextmanager
    def blaming(self, name: str) -> Iterator[None]:
        """Turn any failure into a StateError that names the item."""
        try:
            yield
        except Exception as error:
            raise_if_interruption(error)
            why = str(error) if isinstance(error, StateError) else f"{type(error).__name__}: {error}"
            raise StateError(f"item {name!r} does not fit {self._origin}: {why}") from error

    def _require_unnested(self, names: Collection[str]) -> None:
        modules = {name: item.attribute_owners() for name, item in self._inventory.modules().items()}
        for pair in itertools.product(sorted(modules.keys() & self.keep), sorted(modules.keys() & names)):
            for part, whole in (pair, pair[::-1]):
                if id(modules[part][""]) in map(id, modules[whole].values()):
                    raise StateError(
                        f"item {part!r} is a part of {whole!r}, so one cannot be kept while the other is rolled back. "
                        "Keep both, or neither."
                    )

    def _saved_item(self, name: str, records: dict[str, Record], linker: LiveLinker) -> SavedItem:
        entry = records[name].entry
        kind = self._inventory.items[name].kind
        if entry.kind != kind:
            was, now = (_KINDS.get(one, f"a {one}") for one in (entry.kind, kind))
            raise StateError(f"it was saved from {was}, and is now {now}")
        saved = SavedItem(linker.state(name), entry.fit, merger=linker.merger, is_start=self.selection.is_start)
        saved.lacks_items = bool(self.selection.lacking) and not saved.is_start
        for extra in Extra:
            if extra is Extra.LAYOUT:
                saved.extras[extra] = self._layout_of(name)
            elif extra.of(name) in records:
                saved.extras[extra] = linker.state(extra.of(name))
        return saved

    def _resize_with(self, function: Callable[..., Any], name: str) -> None:
        item = self._inventory.items[name]
        if not name.isidentifier():
            if isinstance(self._inventory.items[root_of(name)], ValueItem):
                raise StateError("an on_resize function cannot restore what lies inside a container. Make it an item")
            return
        old = [self._saved_by(name, rank) for rank in range(self.selection.commit.world_size)]
        state = function([item.to_user(saved) for saved in old], self._inventory.rank, self.selection.world_size)
        extras = {extra: old[0].extras.get(extra) for extra in (Extra.LAYOUT, Extra.ATTRIBUTES)}
        self.saved[name] = SavedItem(state, old[0].signature, extras, self.merger, self.targets_of(name))
        item.from_user(self.saved[name])

    def _saved_by(self, name: str, rank: int) -> SavedItem:
        """The item as one of the old ranks saved it."""
        records = {key: self.selection.any_of(key, rank) for key in records_of(name) if key in self.selection.saved}
        if records[name].entry.sharded:
            raise StateError("an on_resize function cannot be given shards. Without one, each stage gets its own")
        linker = LiveLinker(
            lambda key: rebuild(self._inventory.codec, self.selection.any_of(key, rank)),
            functools.cache(lambda key: self._inventory.declarations.targets(key, NO_MOVES)),
            self._inventory,
            self._live,
            is_own=self._is_own,
        )
        return self._saved_item(name, records, linker)

    def _read(self, name: str) -> Any:
        """A record's state, with its Links still in it."""
        record = self._chosen.get(name) or self.selection.any_of(name, self._inventory.rank)
        owner, extra = item_of_record(name)
        item = self._inventory.items.get(owner)
        borrowed = self._borrowed(item, record) if item is not None and extra is None else set()
        records = self.selection.saved[name] if record.entry.spread == PARTITION else [record]
        entries = [one.entry for one in records]
        states = [rebuild(self._inventory.codec, one, borrowed | self._owned) for one in records]
        state = join_shares(states) if record.entry.spread == PARTITION else states[0]
        if item is not None and extra in (Extra.GRADIENTS, Extra.PARAMETERS):
            return self.shards.plan(entries, state, functools.partial(item.trainables, {}))
        if item is None or extra is not None or item.kind != record.entry.kind:
            return self.shards.plan(entries, state, lambda: None)
        layout = self._layout_of(name)
        if isinstance(item, PartitionedItem):
            state = item.share_of(state, layout)
        return self.shards.plan(entries, state, functools.partial(item.sharded_like, state, layout))

    def _borrowed(self, item: Item, record: Record) -> set[int]:
        """The ids of the record's tensors that the item only reads, under every name that they have."""
        paths = item.borrowed()
        outline = self._inventory.codec.outline(record.entry.skeleton) if paths else ()
        tensors = [(path, id(record.tensors[index])) for path, index in outline if index is not None]
        return {one for path, one in tensors if path in paths} - {one for path, one in tensors if path not in paths}

    def _layout_of(self, name: str) -> Any:
        """None if the parameters have other names now, and can only be told by their positions."""
        key = Extra.LAYOUT.of(name)
        if key not in self._layouts:
            self._layouts[key] = None
            if key in self._chosen or key in self.selection.saved:
                with contextlib.suppress(DanglingLinkError):
                    self._layouts[key] = self._linker.state(key)
        return self._layouts[key]


def _moves_of(record: Record | None) -> str:
    if record is None:
        return NO_MOVES
    if record.entry.fit.endswith(ASSIGNED):
        return "[[[], null]]"
    return record.entry.moves or (NO_MOVES if record.entry.kind == "module" else "")
