"""What a capture keeps of a module or an optimizer, so that the next one need not read and encode it again."""

from __future__ import annotations

import enum
import itertools
import struct
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from dualplane.codec import Codec
from dualplane.codec.kinds.links import Link
from dualplane.codec.skeleton import find_floats, with_floats
from dualplane.elastic.items.kinds.base import Item, Watched
from dualplane.elastic.items.references.containers import ObjectsByPath, address_of
from dualplane.elastic.items.references.deduplication import Mentions
from dualplane.elastic.items.references.merging import RestoreTargets
from dualplane.elastic.snapshot import Entry, Record

_MOST_BYTES = 64 << 20  # A memo keeps an item's tensors alive until the next commit, even if the program drops them.
_WORTHWHILE_USES = 2  # Making a memo costs about as much as one use saves.
_LONGEST_PAUSE = 64

_new = tuple.__new__


class Rule(enum.Enum):
    """The policy for a record that differs between ranks."""

    OWN = enum.auto()  # Nothing: it is each rank's own.
    FREE = enum.auto()  # It is kept for each rank. Only its parameters must be the same.
    MODULE = enum.auto()  # The lowest rank's counts. Only its parameters must be the same.
    SAME = enum.auto()  # All of it must be the same.


class TensorSummary(NamedTuple):
    """What every commit asks about a record's tensors."""

    nbytes: int
    device_bytes: int
    replicated: list[Tensor]  # Those that must be the same on every rank.
    replicated_bytes: int
    free_on_device: list[Tensor]  # The device's others.


_NO_TENSORS = TensorSummary(0, 0, [], 0, [])


class Captured(NamedTuple):
    """A record, with what the replica check needs to know of it."""

    record: Record
    rule: Rule
    state: Any  # As the codec took it.
    parameters: Collection[int]  # Their addresses.
    checked: list[bool]  # For each of the record's tensors, whether it must match.
    summary: TensorSummary

    @classmethod
    def of(cls, record: Record, rule: Rule, state: Any, parameters: Collection[int]) -> Captured:
        if not record.tensors:
            return cls(record, rule, state, parameters, [], _NO_TENSORS)
        checked = [rule is Rule.SAME or (tensor.data_ptr() or None) in parameters for tensor in record.tensors]
        replicated = [] if rule is Rule.OWN else list(itertools.compress(record.tensors, checked))
        pairs = zip(record.tensors, checked, strict=True)
        summary = TensorSummary(
            nbytes=sum(spec.nbytes for spec in record.specs),
            device_bytes=sum(spec.nbytes for spec in record.specs if spec.on_device),
            replicated=replicated,
            replicated_bytes=sum(tensor.nbytes for tensor in replicated),
            free_on_device=[tensor for tensor, is_checked in pairs if not (is_checked or tensor.is_cpu)],
        )
        return cls(record, rule, state, parameters, checked, summary)

    def must_match(self, leaf: Any) -> bool:
        return self.rule is Rule.SAME or (address_of(leaf) or None) in self.parameters

    def with_state(self, state: Any, skeleton: bytes) -> Captured:
        """For a state with the same tensors. A named tuple's own constructor would take twice as long."""
        entry, specs, tensors = self.record
        entry = _new(Entry, (*entry[:4], skeleton, *entry[5:]))
        return _new(Captured, (_new(Record, (entry, specs, tensors)), self.rule, state, *self[3:]))

    def with_record(self, record: Record) -> Captured:
        return Captured(record, *self[1:])


class Memo:
    """One item's records, which hold for as long as its Watch sees no change. Their tensors are the live ones."""

    def __init__(self, item: Item, watched: Watched, links: Mapping[int, Link], captured: Captured) -> None:
        self.value = item.value
        self.links = links
        self.skeleton = captured.record.entry.skeleton  # With the settings of the last `refresh`.
        self._captured = captured
        self.sees_attributes = watched.sees_attributes
        self.targets: ObjectsByPath = {}
        self.restore_targets = RestoreTargets()
        self.mentions: Mentions = {}
        self.glance: Any = None  # The item's, when `extras` were taken. None if they cannot be used again.
        self.extras: dict[str, Captured] = {}
        self.extra_targets: dict[str, ObjectsByPath] = {}
        self.uses = 0
        self._watch = watched.watch
        self._settings = watched.settings
        self._values = self._read_settings()
        self._places = [(saved, key) for live, saved in watched.settings for key in live]
        self._offsets: dict[int, list[int]] | None = None  # Of each setting's floats in the skeleton.

    @classmethod
    def of(cls, item: Item, links: Mapping[int, Link], captured: Captured) -> Memo | None:
        """None if the item could change unseen, or is too large."""
        record = captured.record
        if record.entry.sharded or captured.summary.nbytes > _MOST_BYTES:
            return None
        watched = item.watch(captured.state)
        if watched is None or not set(map(address_of, watched.watch.tensors)) >= set(map(address_of, record.tensors)):
            return None
        # A storage may move or be freed, and its parameter then get a new one at the old address.
        watched.watch.add_probe(Tensor.data_ptr, record.tensors)
        watched.watch.start()
        return cls(item, watched, links, captured)

    @property
    def captured(self) -> Captured:
        return self._captured.with_state(self._captured.state, self.skeleton)

    def refresh(self, item: Item, codec: Codec) -> bool:
        """Bring the item's record up to date, unless more has changed than its tensors' elements and its settings."""
        if item.value is not self.value or not self._watch.is_unchanged():
            return False
        if not self._settings:
            return True
        values = self._read_settings()
        changed = [at for at, old in enumerate(self._values) if old is not values[at]]
        return not changed or self._patch(changed, values, codec)

    def _read_settings(self) -> list[Any]:
        return [value for live, _ in self._settings for value in live.values()]

    def _patch(self, changed: list[int], values: list[Any], codec: Codec) -> bool:
        """A scheduler changes a few floats at every step, and each takes the same room in the skeleton."""
        if self._offsets is None:
            self._offsets = self._find_offsets(codec)
        floats: dict[int, float] = {}
        for at in changed:
            numbers = _floats_of(values[at])
            if not numbers or type(values[at]) is not type(self._values[at]):
                return False
            if len(offsets := self._offsets.get(at, ())) != len(numbers):
                return False
            floats.update(zip(offsets, numbers, strict=True))
            saved, key = self._places[at]
            saved[key] = values[at]
        self._values = values
        self.skeleton = with_floats(self.skeleton, floats)
        return True

    def _find_offsets(self, codec: Codec) -> dict[int, list[int]]:
        """Encode the state with a mark in place of each float. Gives none unless that changes nothing else."""
        marks = {}
        for at, value in enumerate(self._values):
            if own := [_mark(at, index) for index in range(len(_floats_of(value)))]:
                marks[at] = own
                saved, key = self._places[at]
                saved[key] = tuple(own) if type(value) is tuple else own[0]
        marked = codec.split_canonical(self._captured.state)[0]
        for at in marks:
            saved, key = self._places[at]
            saved[key] = self._values[at]
        offsets = {at: found for at in marks if (found := find_floats(marked, marks[at]))}
        floats = {
            one: value for at in offsets for one, value in zip(offsets[at], _floats_of(self._values[at]), strict=True)
        }
        return offsets if with_floats(marked, floats) == self.skeleton else {}


class Memos:
    """The memos of a State's items. An item that changes at every commit is watched less and less often."""

    def __init__(self) -> None:
        self.renewal: Any = None  # The Renewal of the last Capture, if that has one.
        self._memos: dict[str, Memo] = {}
        self._pauses: dict[str, int] = {}  # The length of each item's last pause, in captures,
        self._left: dict[str, int] = {}  # and what is left of it.

    def find(self, name: str, item: Item, codec: Codec) -> Memo | None:
        """The item's memo, if that holds."""
        memo = self._memos.pop(name, None)  # An interruption must not leave one that is half refreshed.
        if memo is None:
            return None
        if memo.refresh(item, codec):
            self._memos[name] = memo
            return memo
        self.pause(name, memo.uses)
        return None

    def make(self, name: str, item: Item, links: Mapping[int, Link], captured: Captured) -> Memo | None:
        """A memo for the caller to fill in and `keep`, if it is time to try."""
        if (stale := self._memos.pop(name, None)) is not None:
            self.pause(name, stale.uses)
        if self.is_paused(name):
            return None
        memo = Memo.of(item, links, captured)
        if memo is None:
            self.pause(name, 0)
        return memo

    def keep(self, name: str, memo: Memo) -> None:
        self._memos[name] = memo

    def discard(self, name: str) -> None:
        self._memos.pop(name, None)

    def clear(self) -> None:
        self._memos.clear()
        self.renewal = None

    def is_paused(self, name: str) -> bool:
        """Whether this capture is to make no memo under that name."""
        if not self._left.get(name):
            return False
        self._left[name] -= 1
        return True

    def pause(self, name: str, uses: int) -> None:
        """After a memo that was used that often."""
        is_futile = uses < _WORTHWHILE_USES
        pause = min(2 * self._pauses.get(name, 0) + 1, _LONGEST_PAUSE) if is_futile else 0
        self._pauses[name] = self._left[name] = pause


def _floats_of(value: Any) -> tuple[float, ...]:
    """A float, or a tuple of them, as a tuple. Anything else gives an empty one."""
    if type(value) is float:
        return (value,)
    return value if type(value) is tuple and {float}.issuperset(map(type, value)) else ()


def _mark(at: int, index: int) -> float:
    """A float whose bytes are unlikely to stand anywhere else."""
    mark: float = struct.unpack(">d", struct.pack(">HIH", 0x5D7B, at, index))[0]
    return mark
