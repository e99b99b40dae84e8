"""Putting decoded states into the live items: all of them on every rank, or none."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Collection, Iterator
from typing import Any

from dualplane.data import cursor_of
from dualplane.elastic.commit.group import StateGroup
from dualplane.elastic.items.extras import gradients
from dualplane.elastic.items.inventory import Inventory
from dualplane.elastic.items.kinds import ObjectItem, OptimizerItem, SavedItem
from dualplane.elastic.items.names import GLOBAL_GENERATORS, Extra, item_of_record
from dualplane.elastic.items.references.containers import has_state_dict
from dualplane.elastic.restore.decoding import ItemDecoder
from dualplane.errors import StateError, raise_if_interruption

_log = logging.getLogger("dualplane")


class ItemLoader:
    """One rank's loading of the items that have been decoded, and whose shards have been filled."""

    def __init__(self, inventory: Inventory, decoder: ItemDecoder) -> None:
        self._inventory = inventory
        self._decoder = decoder
        self._blaming = decoder.blaming
        self._saved = decoder.saved
        self._kept = [inventory.items[name].value for name in decoder.keep]
        self._in_order = [(name, inventory.items[name], saved) for name, saved in decoder.saved.items()]
        self._in_order.sort(key=lambda one: one[1].load_order)
        self._backups: dict[str, SavedItem] = {}
        self._prepared: list[OptimizerItem] = []

    def run(self, group: StateGroup, names: Collection[str]) -> None:
        """Collective. The items of these `names` forget their step in progress, loaded or not."""
        group.run_on_all_ranks(self._check)
        try:
            group.run_on_all_ranks(self._load_fallible)
        except StateError:
            self._undo()
            raise
        group.run_on_all_ranks(lambda: self._load_rest(names))

    def _check(self) -> None:
        for name, item, saved in self._in_order:
            with self._blaming(name):
                item.check(saved)
                if item.attributes is not None:
                    item.attributes.check(item.attribute_owners(), saved.extra(Extra.ATTRIBUTES))

    def _load_fallible(self) -> None:
        """Load the items whose own code may yet fail, having kept what they held."""
        backups = {}
        for name, item, _ in self._in_order:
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
        for name, item, saved in self._in_order:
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
        for name, item, saved in self._in_order:
            if name not in self._backups:
                with self._blaming(name):
                    item.load(saved)
        for name, item in self._inventory.items.items():
            if name not in self._saved and isinstance(item, OptimizerItem):
                item.restore_containers(self._decoder.merger)
        for name, item, saved in self._in_order:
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
                for parameter in items[name].trainables(self._decoder.targets_of(name).by_path()).values():
                    parameter.grad = None
        for name in self._decoder.keep:
            if isinstance(items[name], ObjectItem):
                items[name].drop_step()  # A scaler's half-done step has lost its gradients.

    def _continue_step(self) -> None:
        """Bring back the gradients of a half-done step, unless a loader has to repeat that step."""
        steps = {name: one.extras[Extra.STEP] for name, one in self._saved.items() if one.extras.get(Extra.STEP)}
        saved = self._decoder.selection.saved
        extras = {item_of_record(name)[1] for name in saved}
        if steps and Extra.GRADIENTS not in extras and any(one[0].entry.sharded for one in saved.values()):
            return  # FSDP keeps those that it has not reduced out of sight.
        if Extra.STEP in extras and any(getattr(kept, "ends_step", False) for kept in self._kept):
            return  # A loader that was kept has left that step behind.
        cursors = {name: cursor_of(self._inventory.items[name].value) for name in steps}
        if not all([cursor and cursor.continue_step(steps[name]) for name, cursor in cursors.items()]):  # noqa: C419
            return
        for name, item, one in self._in_order:
            with self._blaming(name):
                if pending := one.extra(Extra.GRADIENTS):
                    gradients.restore(item.trainables(one.targets.by_path()), pending)


@contextlib.contextmanager
def _without_loading(kept: Collection[Any]) -> Iterator[None]:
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
