"""A training loop's next Capture is mostly the last one, with a few other scalars in its skeletons."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from dualplane.codec.plain import pack_plain
from dualplane.elastic.items.capture import Capture
from dualplane.elastic.items.extras import steps
from dualplane.elastic.items.inventory import Inventory
from dualplane.elastic.items.kinds.base import Item
from dualplane.elastic.items.kinds.generators import GlobalGenerators
from dualplane.elastic.items.names import Extra
from dualplane.elastic.items.references.containers import SCALARS
from dualplane.elastic.items.references.merging import RestoreTargets
from dualplane.elastic.items.scalars import ScalarShape
from dualplane.errors import EncodeError

_NAME = ""  # Under which Memos counts the pauses between renewals. No item has it.


def capture_for_commit(inventory: Inventory, host: Collection[int]) -> Capture:
    """A new Capture, or the last one renewed. That has the same records, with the same tensors in the same places."""
    capture = _renewed_or_new(inventory, host)
    for item in inventory.with_frozen().values():
        item.look_at_frozen()
    return capture


def _renewed_or_new(inventory: Inventory, host: Collection[int]) -> Capture:
    memos = inventory.memos
    states: dict[str, Any] = {}
    inventory.follow_changes()
    renewal: Renewal | None = memos.renewal
    if renewal is not None:
        memos.renewal = None  # An error must not leave one that is half done.
        if renewal.run(states):
            memos.renewal = renewal
            return renewal.capture
        memos.pause(_NAME, renewal.uses)
    capture = Capture(inventory, host, states)
    if inventory.is_set_up and not memos.is_paused(_NAME):
        memos.renewal = Renewal.of(inventory, capture)
        if memos.renewal is None:
            memos.pause(_NAME, 0)
    return capture


class Renewal:
    """The updater of a Capture in which each item has a Memo that covers its extras, or else only scalars."""

    def __init__(self, inventory: Inventory, capture: Capture, shapes: dict[str, ScalarShape], known: set[int]) -> None:
        self.capture = capture
        self.uses = 0
        self._inventory = inventory
        self._items = inventory.in_saving_order()
        self._shapes = shapes
        self._known = known

    @classmethod
    def of(cls, inventory: Inventory, capture: Capture) -> Renewal | None:
        """None if the Capture is not of that kind."""
        declared = inventory.declarations.ids()
        known = declared | capture.deduplicator.ids()
        names = set(inventory.items)
        shapes = {}
        for name, item in inventory.items.items():
            if memo := capture.memos.get(name):
                names.update(memo.extras)
                if memo.glance is None:
                    return None
                continue
            record, _, state, *_ = capture.captured[name]
            if item.kind in ("module", "optimizer") or record.specs or record.entry.sharded:
                return None
            if attributes := capture.captured.get(Extra.ATTRIBUTES.of(name)):
                names.add(attributes.record.entry.name)
                if item.attributes is None or not _has_only_scalars(attributes.state):
                    return None
            if item.kind == "generator" or (item.kind == "value" and type(state) in SCALARS):
                continue
            has_links = state is not capture.states[name]
            shape = None if has_links else ScalarShape.of(item, state, capture.targets[name], declared)
            if shape is None:
                return None
            shapes[name] = shape
            known |= shape.held()
        return cls(inventory, capture, shapes, known) if names == capture.captured.keys() else None

    def run(self, states: dict[str, Any]) -> bool:
        """Bring the records up to date, or give up. Puts the states that it reads on the way in `states`."""
        capture = self.capture
        inventory = self._inventory
        new: set[int] = set()
        steps.notice_hidden_writes()
        for name, item in self._items:
            captured = capture.captured[name]
            if memo := capture.memos.get(name):
                if inventory.memos.find(name, item, inventory.codec) is not memo or item.glance() != memo.glance:
                    return False
                memo.uses += 1
                state = captured.state
                skeleton = memo.skeleton
            else:
                states[name] = state = inventory.read(name)
                if state is captured.state and type(item) is GlobalGenerators:
                    continue
                skeleton = self._encode_scalars(name, item, state, new)
                if not skeleton or (item.kind == "object" and not self._renew_extras(name, item)):
                    return False
            if skeleton is not captured.record.entry.skeleton:
                capture.captured[name] = captured.with_state(state, skeleton)
        capture.records = [one.record for one in capture.captured.values()]
        if capture.restore_targets is not None:  # The last commit's must stay as they are, in case this one fails.
            moved = {name: RestoreTargets(shape.targets) for name, shape in self._shapes.items() if shape.targets}
            capture.restore_targets = capture.restore_targets | moved
        self.uses += 1
        return True

    def _renew_extras(self, name: str, item: Item) -> bool:
        """False unless the object's only extra, now as before, is changed attributes that are scalars."""
        extras = item.extras()
        attributes = extras.pop(Extra.ATTRIBUTES, None)
        captured = self.capture.captured.get(Extra.ATTRIBUTES.of(name))
        if any(extras.values()) or (item.attributes is not None and item.attributes.has_lost_code()):
            return False
        if attributes is None or captured is None:
            return attributes is captured
        if not _has_only_scalars(attributes) or not (skeleton := pack_plain(attributes)):
            return False
        self.capture.captured[captured.record.entry.name] = captured.with_state(attributes, skeleton)
        return True

    def _encode_scalars(self, name: str, item: Item, state: Any, new: set[int]) -> bytes:
        """Empty unless the state has the same shape as before."""
        if shape := self._shapes.get(name):
            if not shape.fits(state, self._known, new):
                return b""
        elif item.kind != "generator" and type(state) not in SCALARS:
            return b""
        if skeleton := pack_plain(state):
            return skeleton
        try:
            skeleton, tensors, _ = self._inventory.codec.split_canonical(state)
        except EncodeError:  # A new Capture will name the item.
            return b""
        return b"" if tensors else skeleton


def _has_only_scalars(attributes: dict[str, Any]) -> bool:
    changed = attributes.get("changed", {})
    return len(attributes) == 1 and all(type(one) in SCALARS for own in changed.values() for one in own.values())
