"""Putting saved records into the live items: all of them on every rank, or none."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Collection, Iterator
from typing import Any

from dualplane.data import cursor_of
from dualplane.elastic.items import gradients
from dualplane.elastic.items.containers import has_state_dict
from dualplane.elastic.items.generators import GLOBAL_GENERATORS
from dualplane.elastic.items.inventory import Inventory, root_of
from dualplane.elastic.items.kinds import (
    ASSIGNED,
    FACETS_WITH_HOMES,
    Facet,
    Item,
    ObjectItem,
    Saved,
    ValueItem,
    item_of_record,
)
from dualplane.elastic.items.modules import ModuleItem
from dualplane.elastic.items.optimizers import OptimizerItem, PartitionedOptimizerItem, join_shares
from dualplane.elastic.items.packing import NO_MOVES, Homes, survey
from dualplane.elastic.restore.linking import DanglingLinkError, LiveLinker
from dualplane.elastic.restore.resharding import ShardPlanner
from dualplane.elastic.restore.selection import Selection, of_rank
from dualplane.elastic.snapshot import PARTITION, VARIES, Record, rebuild
from dualplane.errors import StateError, raise_if_interruption

_log = logging.getLogger("dualplane")


class Loader:
    """One rank's part in a restore: `decode`, fill `targets`, `check`, `load_doubtful`, then `load_rest` or `undo`.

    Args:
        origin: What errors call the saved state.
        owned: The ids of the saved tensors that an item may keep. Others are copied, unless it only borrows them.
    """

    def __init__(self, inventory: Inventory, selection: Selection, origin: str, owned: Collection[int]) -> None:
        self._inventory = inventory
        self._selection = selection
        self._origin = origin
        self._owned = set(owned)
        self._planner = ShardPlanner(inventory)
        self._chosen: dict[str, Record] = {}
        self._homes: dict[str, Homes] = {}
        self._saved: dict[str, Saved] = {}
        self._layouts: dict[str, Any] = {}
        self._backups: dict[str, Saved] = {}
        self._prepared: list[OptimizerItem] = []
        self.targets = self._planner.targets

    def decode(self, names: Collection[str], keep: Collection[str] = ()) -> None:
        self._kept_items = [self._inventory.items[name] for name in keep]
        self._kept = [item.value for item in self._kept_items]
        self._live = self._inventory.live_objects()
        self._require_unnested(keep, names)
        self._linker = self._new_linker(self._read, self._homes_of)
        self._linker.merger.keep(survey(self._kept).values())
        for name in names:
            with self._about(name):
                for key in (name, *(facet.of(name) for facet in Facet)):
                    if (record := self._selection.choose(key)) is not None:
                        self._chosen[key] = record
        for name in names:
            with self._about(name):
                if (function := self._selection.function_for(name)) is not None:
                    self._decode_with(name, function)
                elif name in self._chosen:
                    self._saved[name] = self._saved_of(name, self._chosen, self._linker)
                    self._saved[name].homes = {one: self._homes_of(one.of(name)) for one in FACETS_WITH_HOMES}
                    self._saved[name].homes[None] = self._homes_of(name)

    def check(self) -> None:
        for name, item, saved in self._in_order():
            with self._about(name):
                item.check(saved)
                if item.attributes is not None:
                    item.attributes.check(item.owners(), saved.facets.get(Facet.ATTRIBUTES) or {})

    def load_doubtful(self) -> None:
        """Load the items whose own code may yet refuse, having kept what they held."""
        backups = {}
        for name, item, _ in self._in_order():
            with self._about(name):
                if item.may_refuse():
                    backups[name] = item.backup()
        for name, item in self._inventory.items.items():
            with self._about(name):
                if name in self._saved or isinstance(item, OptimizerItem):
                    item.prepare(self._saved.get(name) or Saved(None, ""))
                    self._prepared += [item] if isinstance(item, OptimizerItem) else []
        for name, item, saved in self._in_order():
            with self._about(name):
                if name in backups:
                    self._backups[name] = backups[name]
                    with _deaf(self._kept):
                        item.load(saved)

    def undo(self) -> None:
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

    def load_rest(self, names: Collection[str]) -> None:
        """`names` are the items that forget their step in progress, loaded or not."""
        for name in names:
            self._drop_step(name)
        for item in self._kept_items:
            if isinstance(item, ObjectItem):
                item.drop_step()  # A scaler's half-done step has lost its gradients.
        for name, item, saved in self._in_order():
            with self._about(name):
                if name not in self._backups:
                    item.load(saved)
        for name, item in self._inventory.items.items():
            if name not in self._saved and isinstance(item, OptimizerItem):
                item.reseat(self._linker.merger)  # What holds it may have loaded it.
        for name, item, saved in self._in_order():
            with self._about(name):
                item.finish(saved)
        self._continue_step()
        if GLOBAL_GENERATORS in self._saved:  # Once more, since another item's loading may have drawn from them.
            self._inventory.items[GLOBAL_GENERATORS].load(self._saved[GLOBAL_GENERATORS])

    def remember(self, commit_id: str) -> None:
        """Leave what the next commit, and another rollback to this one, need to know."""
        inventory = self._inventory
        inventory.homes = (inventory.homes if inventory.commit == commit_id else {}) | self._homes
        inventory.commit = commit_id
        for name, record in self._chosen.items():
            if record.entry.spread == VARIES and not self._selection.is_resized:
                inventory.common[name] = record.entry.common
            elif record.entry.kind in ("value", "object") and (record.entry.rank is None or record.entry.spread):
                inventory.common[name] = record.digest()

    def _require_unnested(self, keep: Collection[str], names: Collection[str]) -> None:
        modules = {name: item.owners() for name, item in self._inventory.items.items() if item.kind == "module"}
        for pair in itertools.product(sorted(modules.keys() & keep), sorted(modules.keys() & names)):
            for part, whole in (pair, pair[::-1]):
                if id(modules[part][""]) in map(id, modules[whole].values()):
                    raise StateError(
                        f"item {part!r} is a part of {whole!r}, so one cannot be kept while the other is rolled back. "
                        "Keep both, or neither."
                    )

    def _in_order(self) -> list[tuple[str, Item, Saved]]:
        items = self._inventory.items
        return sorted(
            ((name, items[name], one) for name, one in self._saved.items()), key=lambda one: one[1].load_order
        )

    def _saved_of(self, name: str, records: dict[str, Record], linker: LiveLinker) -> Saved:
        entry = records[name].entry
        item = self._inventory.items[name]
        if entry.kind != item.kind:
            raise StateError(f"it was saved from {_a(entry.kind)}, and is now {_a(item.kind)}")
        saved = Saved(linker.state(name), entry.fit, merger=linker.merger, is_start=self._selection.is_start)
        saved.lacks_items = bool(self._selection.lacking) and not saved.is_start
        for facet in Facet:
            if facet is Facet.LAYOUT:
                saved.facets[facet] = self._layout_of(name)
            elif facet.of(name) in records:
                saved.facets[facet] = linker.state(facet.of(name))
        return saved

    def _decode_with(self, name: str, function: Callable[..., Any]) -> None:
        item = self._inventory.items[name]
        if not name.isidentifier():
            if isinstance(self._inventory.items[root_of(name)], ValueItem):
                raise StateError("an on_resize function cannot restore what lies inside a container. Make it an item")
            return
        old = [self._saved_by(name, rank) for rank in range(self._selection.commit.world_size)]
        state = function([item.to_user(saved) for saved in old], self._inventory.rank, self._selection.world_size)
        facets = {facet: old[0].facets.get(facet) for facet in (Facet.LAYOUT, Facet.ATTRIBUTES)}
        saved = Saved(state, old[0].fit, facets, {None: self._homes_of(name)}, self._linker.merger)
        item.from_user(saved)
        self._saved[name] = saved

    def _saved_by(self, name: str, rank: int) -> Saved:
        """The item as one of the old ranks saved it."""
        saved = self._selection.saved
        records = {key: of_rank(saved[key], rank) for key in (name, *(one.of(name) for one in Facet)) if key in saved}
        if records[name].entry.sharded:
            raise StateError("an on_resize function cannot be given shards. Without one, each stage gets its own")
        linker = self._new_linker(
            lambda key: rebuild(self._inventory.codec, self._selection.any_of(key, rank)),
            functools.cache(lambda key: self._inventory.declarations.homes(key, NO_MOVES)),
        )
        return self._saved_of(name, records, linker)

    def _new_linker(self, read: Callable[[str], Any], homes: Callable[[str], Homes]) -> LiveLinker:
        modules = {name: item for name, item in self._inventory.items.items() if isinstance(item, ModuleItem)}
        is_own = self._inventory.commit == self._selection.commit.id
        return LiveLinker(read, self._live, homes, modules, self._inventory.declarations, is_own=is_own)

    def _record(self, name: str) -> Record:
        return self._chosen.get(name) or self._selection.any_of(name, self._inventory.rank)

    def _read(self, name: str) -> Any:
        """A record's state, with its Links still in it. Its shards are still to be filled."""
        codec = self._inventory.codec
        record = self._record(name)
        owner, facet = item_of_record(name)
        item = self._inventory.items.get(owner)
        paths = item.borrowed() if item is not None and facet is None else set()
        outline = codec.outline(record.entry.skeleton) if paths else ()
        tensors = [(path, id(record.tensors[index])) for path, index in outline if index is not None]
        borrowed = {one for path, one in tensors if path in paths} - {one for path, one in tensors if path not in paths}
        records = self._selection.saved[name] if record.entry.spread == PARTITION else [record]
        states = [rebuild(codec, one, borrowed | self._owned) for one in records]
        state = join_shares(states) if record.entry.spread == PARTITION else states[0]
        layout = self._layout_of(name) if isinstance(item, OptimizerItem) and facet is None else None
        if isinstance(item, PartitionedOptimizerItem) and facet is None and record.entry.kind == item.kind:
            state = item.share_of(state, layout)

        def templates() -> Any:
            if item is None or item.kind != record.entry.kind or facet is not None:
                return (
                    item.trainables({}) if item is not None and facet in (Facet.GRADIENTS, Facet.PARAMETERS) else None
                )
            return item.templates(Saved(state, "", {Facet.LAYOUT: layout}))

        return self._planner.plan([one.entry for one in records], state, templates)

    def _layout_of(self, name: str) -> Any:
        """None if the parameters have other names now, and can only be told by their positions."""
        key = Facet.LAYOUT.of(name)
        if key not in self._layouts:
            self._layouts[key] = None
            if key in self._chosen or key in self._selection.saved:
                with contextlib.suppress(DanglingLinkError):
                    self._layouts[key] = self._linker.state(key)
        return self._layouts[key]

    def _homes_of(self, name: str) -> Homes:
        inventory = self._inventory
        if name not in self._homes:
            if inventory.commit == self._selection.commit.id and name in inventory.homes:
                self._homes[name] = inventory.homes[name]
            else:
                self._homes[name] = inventory.declarations.homes(name, _moves_of(self._chosen.get(name)))
        return self._homes[name]

    def _drop_step(self, name: str) -> None:
        item = self._inventory.items[name]
        with self._about(name):
            item.drop_step()
            for parameter in item.trainables(self._homes_of(name).places()).values():
                parameter.grad = None

    def _continue_step(self) -> None:
        """Bring back the gradients of a half-done step, unless a loader has to repeat that step."""
        steps = {name: one.facets[Facet.STEP] for name, one in self._saved.items() if one.facets.get(Facet.STEP)}
        saved = self._selection.saved
        has_gradients = any(item_of_record(name)[1] is Facet.GRADIENTS for name in saved)
        if steps and not has_gradients and any(one[0].entry.sharded for one in saved.values()):
            return  # FSDP keeps those that it has not reduced out of sight.
        was_in_step = any(item_of_record(name)[1] is Facet.STEP for name in saved)
        if was_in_step and any(getattr(kept, "ends_step", False) for kept in self._kept):
            return  # A loader that was kept has left that step behind.
        cursors = {name: cursor_of(self._inventory.items[name].value) for name in steps}
        if not all([cursor and cursor.continue_step(steps[name]) for name, cursor in cursors.items()]):  # noqa: C419
            return
        for name, item, one in self._in_order():
            with self._about(name):
                if pending := one.facets.get(Facet.GRADIENTS):
                    gradients.restore(item.trainables(one.homes_of().places()), pending)

    @contextlib.contextmanager
    def _about(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise_if_interruption(error)
            why = str(error) if isinstance(error, StateError) else f"{type(error).__name__}: {error}"
            raise StateError(f"item {name!r} does not fit {self._origin}: {why}") from error


@contextlib.contextmanager
def _deaf(kept: Collection[Any]) -> Iterator[None]:
    """An item's own `load_state_dict` may call that of one which is to stay as it is."""
    fields = [vars(one) for one in kept if has_state_dict(one) and hasattr(one, "__dict__")]
    fields = [own for own in fields if "load_state_dict" not in own]
    for own in fields:
        own["load_state_dict"] = lambda *_, **__: None
    try:
        yield
    finally:
        for own in fields:
            own.pop("load_state_dict", None)


def _moves_of(record: Record | None) -> str:
    if record is None:
        return NO_MOVES
    if record.entry.fit.endswith(ASSIGNED):
        return "[[[], null]]"
    return record.entry.moves or (NO_MOVES if record.entry.kind == "module" else "")


def _a(kind: str) -> str:
    return {
        "value": "a plain value or tensor",
        "object": "an object with a state dict",
        "optimizer": "an optimizer",
    }.get(kind, f"a {kind}")
