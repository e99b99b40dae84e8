"""Putting a rank's selected records into the live items: all of them on every rank, or none."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from dualplane.data import cursor_of
from dualplane.elastic.commit.group import StateGroup
from dualplane.elastic.commit.replicas import bases
from dualplane.elastic.items.extras import steps
from dualplane.elastic.items.inventory import Inventory
from dualplane.elastic.items.kinds.base import Item, SavedItem
from dualplane.elastic.items.kinds.frozen import require_same_weights
from dualplane.elastic.items.kinds.objects import ASSIGNED, ObjectItem, ValueItem
from dualplane.elastic.items.kinds.optimizers import OptimizerItem, PartitionedItem, join_shares
from dualplane.elastic.items.names import GLOBAL_GENERATORS, Extra, item_of_record, records_of, root_of
from dualplane.elastic.items.references.containers import has_state_dict
from dualplane.elastic.items.references.deduplication import objects_in
from dualplane.elastic.items.references.merging import NO_MOVES, RestoreTargets
from dualplane.elastic.items.shards import Catalog, Pieces
from dualplane.elastic.restore.linking import DanglingLinkError, LiveLinker
from dualplane.elastic.restore.selection import Selection
from dualplane.elastic.restore.transfer import ShardTransfer
from dualplane.elastic.snapshot import PARTITION, VARIES, Record, rebuild, up_to_date
from dualplane.errors import StateError, raise_if_interruption

_KINDS = {"value": "a plain value or tensor", "object": "an object with a state dict", "optimizer": "an optimizer"}

_log = logging.getLogger("dualplane")


@dataclass
class ItemLoader:
    """One rank's restore of its items, in two steps: `decode`, which changes none, and the collective `load`."""

    _inventory: Inventory
    _selection: Selection
    _origin: str  # What errors call the saved state.
    _owned: set[int]  # The ids of the saved tensors that an item may keep. Others are copied, unless only borrowed.
    _keep: Collection[str] = ()  # The items that are to stay as they are.

    def __post_init__(self) -> None:
        self._kept = [self._inventory.items[name].value for name in self._keep]
        self._is_own = self._inventory.commit == self._selection.commit.id
        self._shards = ShardTransfer(self._inventory)
        self._chosen: dict[str, Record] = {}
        self._saved: dict[str, SavedItem] = {}
        self._targets: dict[str, RestoreTargets] = {}
        self._layouts: dict[str, Any] = {}
        self._backups: dict[str, SavedItem] = {}
        self._prepared: list[OptimizerItem] = []

    def decode(self, names: Collection[str], *, strict: bool = False) -> None:
        """Turn the records of these items into states, whose shards are still to be filled."""
        self._selection.require_names(self._origin, strict=strict)
        live = self._inventory.live_objects()
        self._require_unnested(names)
        self._new_linker = functools.partial(LiveLinker, inventory=self._inventory, live=live, is_own=self._is_own)
        self._linker = self._new_linker(self._read, self._targets_of)
        self._linker.merger.keep(objects_in(self._kept).values())
        for name in names:
            with self._blaming(name):
                chosen = {key: self._selection.choose(key) for key in records_of(name)}
                self._chosen.update({key: record for key, record in chosen.items() if record is not None})
        for name in names:
            with self._blaming(name):
                if (function := self._selection.function_for(name)) is not None:
                    self._resize_with(function, name)
                elif name in self._chosen:
                    saved = self._saved[name] = self._saved_item(name, self._chosen, self._linker)
                    saved.targets = self._targets_of(name)
                    saved.attribute_targets = self._targets_of(Extra.ATTRIBUTES.of(name))

    def load(self, group: StateGroup, names: Collection[str], pieces: Pieces, catalogs: Sequence[Catalog]) -> int:
        """The items of these `names` forget their step in progress, decoded or not. Returns the shards' bytes moved."""
        self._check_frozen(group)
        moved = self._shards.fill(group, pieces, catalogs)
        group.run_on_all_ranks(self._check)
        try:
            group.run_on_all_ranks(self._load_fallible)
        except StateError:
            self._undo()
            raise
        group.run_on_all_ranks(lambda: self._load_rest(names))
        return moved

    def remember(self) -> None:
        """After loading: leave what the next commit, and another rollback to this one, need to know."""
        inventory = self._inventory
        inventory.targets = (inventory.targets if self._is_own else {}) | self._targets
        inventory.commit = self._selection.commit.id
        for name, record in self._chosen.items():
            if record.entry.spread == VARIES and not self._selection.is_resized:
                inventory.common[name] = record.entry.common
            elif record.entry.kind in ("value", "object") and (record.entry.rank is None or record.entry.spread):
                inventory.common[name] = up_to_date(inventory.codec, record).digest()

    @contextlib.contextmanager
    def _blaming(self, name: str) -> Iterator[None]:
        """Turn any failure into a StateError that names the item."""
        try:
            yield
        except Exception as error:
            raise_if_interruption(error)
            why = str(error) if isinstance(error, StateError) else f"{type(error).__name__}: {error}"
            raise StateError(f"item {name!r} does not fit {self._origin}: {why}") from error

    def _targets_of(self, name: str) -> RestoreTargets:
        if name not in self._targets:
            known = self._inventory.targets.get(name) if self._is_own else None
            self._targets[name] = known or self._inventory.declarations.targets(name, _moves_of(self._chosen.get(name)))
        return self._targets[name]

    # Decoding

    def _require_unnested(self, names: Collection[str]) -> None:
        modules = {name: item.attribute_owners() for name, item in self._inventory.modules().items()}
        for pair in itertools.product(sorted(modules.keys() & self._keep), sorted(modules.keys() & names)):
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
        saved = SavedItem(linker.state(name), entry.fit, merger=linker.merger, is_start=self._selection.is_start)
        saved.lacks_items = bool(self._selection.lacking) and not saved.is_start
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
        old = [self._saved_by(name, rank) for rank in range(self._selection.commit.world_size)]
        state = function([item.to_user(saved) for saved in old], self._inventory.rank, self._selection.world_size)
        extras = {extra: old[0].extras.get(extra) for extra in (Extra.LAYOUT, Extra.ATTRIBUTES)}
        first, *others = (saved.extra(Extra.FROZEN) for saved in old)
        shared = {key: one for key, one in first.items() if all(own.get(key) == one for own in others)}
        extras[Extra.FROZEN] = {key: shared.get(key, "") for key in first if key not in state}
        self._saved[name] = SavedItem(state, old[0].signature, extras, self._linker.merger, self._targets_of(name))
        item.from_user(self._saved[name])

    def _saved_by(self, name: str, rank: int) -> SavedItem:
        """The item as one of the old ranks saved it."""
        records = {key: self._selection.any_of(key, rank) for key in records_of(name) if key in self._selection.saved}
        if records[name].entry.sharded:
            raise StateError("an on_resize function cannot be given shards. Without one, each stage gets its own")
        linker = self._new_linker(
            lambda key: rebuild(self._inventory.codec, self._selection.any_of(key, rank)),
            functools.cache(lambda key: self._inventory.declarations.targets(key, NO_MOVES)),
        )
        return self._saved_item(name, records, linker)

    def _read(self, name: str) -> Any:
        """A record's state, with its Links still in it."""
        record = self._chosen.get(name) or self._selection.any_of(name, self._inventory.rank)
        owner, extra = item_of_record(name)
        item = self._inventory.items.get(owner)
        borrowed = self._borrowed(item, record) if item is not None and extra is None else set()
        records = self._selection.saved[name] if record.entry.spread == PARTITION else [record]
        entries = [one.entry for one in records]
        states = [rebuild(self._inventory.codec, one, borrowed | self._owned) for one in records]
        state = join_shares(states) if record.entry.spread == PARTITION else states[0]
        if item is not None and extra in (Extra.GRADIENTS, Extra.PARAMETERS):
            return self._shards.plan(entries, state, functools.partial(item.trainables, {}))
        if item is None or extra is not None or item.kind != record.entry.kind:
            return self._shards.plan(entries, state, lambda: None)
        layout = self._layout_of(name)
        if isinstance(item, PartitionedItem):
            state = item.share_of(state, layout)
        return self._shards.plan(entries, state, functools.partial(item.sharded_like, state, layout))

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
            if key in self._chosen or key in self._selection.saved:
                with contextlib.suppress(DanglingLinkError):
                    self._layouts[key] = self._linker.state(key)
        return self._layouts[key]

    # Loading

    def _in_order(self) -> list[tuple[str, Item, SavedItem]]:
        found = [(name, self._inventory.items[name], saved) for name, saved in self._saved.items()]
        return sorted(found, key=lambda one: one[1].load_order)

    def _check_frozen(self, group: StateGroup) -> None:
        """Collective. The modules must have the weights that the commit left out, be they TrainableOnly now or not."""
        has_frozen = any(item_of_record(name)[1] is Extra.FROZEN for name in self._selection.saved)
        if self._selection.is_start or not (has_frozen or self._inventory.trainable_only):
            return
        wanted = {name: saved.extra(Extra.FROZEN) for name, saved in self._saved.items() if saved.extra(Extra.FROZEN)}
        found = bases.fingerprint(group, self._inventory, wanted)

        def compare() -> None:
            for name, (fingerprints, _) in found.items():
                with self._blaming(name):
                    require_same_weights(wanted[name], fingerprints, is_own=self._is_own)
                self._saved[name].extras[Extra.FROZEN] = fingerprints

        group.run_on_all_ranks(compare)

    def _check(self) -> None:
        for name, item, saved in self._in_order():
            with self._blaming(name):
                item.check(saved)
                if item.attributes is not None:
                    item.attributes.check(item.attribute_owners(), saved.extra(Extra.ATTRIBUTES))

    def _load_fallible(self) -> None:
        """Load the items whose own code may yet fail, having kept what they held."""
        backups = {}
        for name, item, _ in self._in_order():
            with self._blaming(name):
                if item.load_may_fail():
                    backups[name] = item.backup()
        for name, item in self._inventory.items.items():
            with self._blaming(name):
                if isinstance(item, OptimizerItem):  # Even one that is not to be loaded may be, by what holds it.
                    item.prepare(self._saved.get(name) or SavedItem(None, ""))
                    self._prepared.append(item)
                elif name in self._saved:
                    item.prepare(self._saved[name])
        for name, item, saved in self._in_order():
            if name in backups:
                self._backups[name] = backups[name]
                with self._blaming(name), _without_loading(self._kept):
                    item.load(saved)

    def _undo(self) -> None:
        for optimizer in self._prepared:
            optimizer.unprepare()
        for name, backup in reversed(self._backups.items()):
            item = self._inventory.items[name]
            try:
                item.load(backup)
                if isinstance(item, ObjectItem):
                    item.finish(backup)
            except Exception as error:
                raise_if_interruption(error)
                _log.warning("Item %r refused its own former state too, and may be half loaded: %s", name, error)
        for optimizer in self._prepared:
            optimizer.unprepare()

    def _load_rest(self, names: Collection[str]) -> None:
        self._drop_step(names)
        for name, item, saved in self._in_order():
            if name not in self._backups:
                with self._blaming(name):
                    item.load(saved)
        for name, item in self._inventory.items.items():
            if name not in self._saved and isinstance(item, OptimizerItem):
                item.restore_containers(self._linker.merger)
        for name, item, saved in self._in_order():
            with self._blaming(name):
                item.finish(saved)
        self._continue_step()
        if GLOBAL_GENERATORS in self._saved:  # Once more, since another item's loading may have drawn from them.
            self._inventory.items[GLOBAL_GENERATORS].load(self._saved[GLOBAL_GENERATORS])

    def _drop_step(self, names: Collection[str]) -> None:
        items = self._inventory.items
        for name in names:
            with self._blaming(name):
                items[name].drop_step()
                for parameter in items[name].trainables(self._targets_of(name).by_path()).values():
                    parameter.grad = None
        for name in self._keep:
            if isinstance(items[name], ObjectItem):
                items[name].drop_step()  # A scaler's half-done step has lost its gradients.

    def _continue_step(self) -> None:
        """Bring back the gradients of a half-done step, unless a loader has to repeat that step."""
        partial = {name: one.extras[Extra.STEP] for name, one in self._saved.items() if one.extras.get(Extra.STEP)}
        saved = self._selection.saved
        extras = {item_of_record(name)[1] for name in saved}
        if partial and Extra.GRADIENTS not in extras and any(one[0].entry.sharded for one in saved.values()):
            return  # FSDP keeps those that it has not reduced out of sight.
        if Extra.STEP in extras and any(getattr(kept, "ends_step", False) for kept in self._kept):
            return  # A loader that was kept has left that step behind.
        cursors = {name: cursor_of(self._inventory.items[name].value) for name in partial}
        if not all([cursor and cursor.continue_step(partial[name]) for name, cursor in cursors.items()]):  # noqa: C419
            return
        for name, item, one in self._in_order():
            with self._blaming(name):
                if pending := one.extra(Extra.GRADIENTS):
                    steps.restore_gradients(item.trainables(one.targets.by_path()), pending)


def _moves_of(record: Record | None) -> str:
    if record is None:
        return NO_MOVES
    if record.entry.fit.endswith(ASSIGNED):
        return "[[[], null]]"
    return record.entry.moves or (NO_MOVES if record.entry.kind == "module" else "")


@contextlib.contextmanager
def _without_loading(kept: Collection[Any]) -> Iterator[None]:
    """An item's own `load_state_dict` may call that of one which is to stay as it is."""
    with contextlib.ExitStack() as stack:
        for one in kept:
            if has_state_dict(one) and hasattr(one, "__dict__") and "load_state_dict" not in vars(one):
                vars(one)["load_state_dict"] = lambda *_, **__: None
                stack.callback(vars(one).pop, "load_state_dict", None)
        yield
