"""Replicas are checked, not assumed: what differs between ranks is kept for each, repaired, or refused.

Each commit's vote carries fingerprints. Those of parameters and optimizer state cover one slice of every tensor, and
the next commit's the next slice. A GPU's are read one commit later, so that the host never waits for them.
"""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import xxhash
from torch import Tensor

from dualplane import accelerator
from dualplane.context import communicator_of
from dualplane.elastic.commit.group import StateGroup, require_same
from dualplane.elastic.commit.memory import staging
from dualplane.elastic.commit.replicas.repair import repair_or_raise
from dualplane.elastic.items.capture import Capture, Captured, Rule
from dualplane.elastic.items.inventory import Inventory
from dualplane.elastic.items.kinds import ObjectItem
from dualplane.elastic.snapshot import VARIES, Record, raw_bytes
from dualplane.memory.chunks import is_plain
from dualplane.memory.strides import is_dense

SLICES = 16
SMALL_BYTES = 1 << 20  # A State with no more than this to check is checked whole at every commit.
_SMALL_TENSOR_BYTES = 4096
_EARLY_COMMITS = 2  # Values that ranks keep apart mostly differ by then, so these commits wait to look at a GPU's.

Fingerprints = dict[str, int]  # By scope. The ranks that have a scope must agree on it.


class Marks(NamedTuple):
    """What a rank says of its records in its vote."""

    fingerprints: Fingerprints
    is_thorough: bool  # They cover all that must be the same, as it is now.
    digests: dict[str, str]  # Of each record that may differ.


class ReplicaCheck:
    """One rank's part in the check. `marks` and `reset` are local, and the other calls collective."""

    def __init__(self, group: StateGroup, inventory: Inventory) -> None:
        self._group = group
        self._inventory = inventory
        self._varying: set[str] = set()  # Records with large device tensors, which have been seen to differ.
        self._turn = 0
        self._count = 0  # Of this process's commits.
        self._has_warned = False
        self.reset()

    def reset(self) -> None:
        """The items are about to be restored."""
        self._pending: tuple[accelerator.Event, dict[str, Tensor]] | None = None
        self._was_thorough = True

    def marks(self, capture: Capture, number: int) -> Marks:
        if self._group.ctx.world_size == 1:
            return Marks({}, True, {})
        self._turn = number % SLICES
        digests = {name: self._digest(one, number) for name, one in _free(capture).items()}
        scopes = self._scopes(capture)
        tensors = [tensor for own in scopes.values() for tensor in own]
        is_small = sum(tensor.nbytes for tensor in tensors) <= SMALL_BYTES
        fingerprints = self._collect_pending()
        fingerprints |= self._fingerprint(scopes, None if is_small else self._turn)
        fingerprints["structure"] = _structure(capture)
        return Marks(fingerprints, is_small and self._pending is None, digests)

    def passes(self, capture: Capture, marks: Sequence[Marks], *, thoroughly: bool, may_wait: bool) -> bool:
        """If the host may not wait, what a thorough check finds on a GPU is in the next commit's marks."""
        is_thorough = all(one.is_thorough for one in marks)
        passes = _agree(one.fingerprints for one in marks)
        if passes and thoroughly and not is_thorough:
            passes = self._agree_now(capture, None, may_wait=may_wait)
        if passes:
            self._was_thorough = is_thorough or (thoroughly and may_wait)
        return passes

    def require_same_batches(self, marks: Sequence[Marks]) -> None:
        """A rank that has skipped a step would train on with the others' step before. Raises MismatchError."""
        for name in sorted(_differing([one.digests for one in marks]) & self._inventory.items.keys()):
            item = self._inventory.items[name]
            if isinstance(item, ObjectItem) and item.deals_to(len(marks)):
                require_same(
                    self._group.ctx.all_gather(repr(item.read())),
                    f"the position of {name!r}, so nothing was committed",
                    'Every rank must skip the same batches: decide with `ctx.all_reduce(skip, op="any")`.',
                )

    def reconcile(self, capture: Capture) -> None:
        """Compare everything, and repair what differs by rounding. Raises ReplicaError on every rank."""
        self._pending = None
        own = {name: one.record.digest() for name, one in _free(capture).items() if _is_large_on_device(one)}
        self._varying |= _differing(self._group.ctx.all_gather(own))
        self._has_warned |= repair_or_raise(self._group, self._inventory, capture, warn=not self._has_warned)
        self._was_thorough = True

    def clears_last_commit(self, capture: Capture) -> bool:
        """Whether a difference is newer than the last commit, as it is if it reaches into what that one checked."""
        is_late = any(not tensor.is_cpu for own in self._scopes(capture).values() for tensor in own)
        found = self._group.ctx.all_gather((is_late, _structure(capture)))
        if self._was_thorough or len({structure for _, structure in found}) > 1:
            return True
        return not any(late for late, _ in found) and not self._agree_now(capture, (self._turn - 1) % SLICES)

    def sort(self, capture: Capture, marks: Sequence[Marks]) -> tuple[list[Record], list[Record]]:
        """The records that are the same on every rank, and this rank's own."""
        self._count += 1
        common = self._inventory.common
        varying = _differing([one.digests for one in marks])
        common.update({name: digest for name, digest in marks[0].digests.items() if name not in varying})
        records = [record for record in capture.records if record.entry.name not in varying]
        replicas = [record for record in records if record.entry.rank is None]
        personal = [record for record in records if record.entry.rank is not None]
        for name in sorted(varying):
            record = capture.captured[name].record if name in capture.captured else capture.nothing(name)
            personal.append(record.with_entry(rank=self._group.rank, spread=VARIES, common=common.get(name, "")))
            if name in capture.captured and _is_large_on_device(capture.captured[name]):
                self._varying.add(name)
        return replicas, personal

    def _digest(self, one: Captured, number: int) -> str:
        """A few values on a GPU are kept for each rank unseen. Parameters, and many values, are fingerprinted."""
        record = one.record
        if number == 0:
            return record.digest()
        if record.entry.name not in self._varying and _is_large_on_device(one):
            return record.digest(host_only=self._count >= _EARLY_COMMITS)
        return f"rank {self._group.rank}'s" if _on_device(one) else record.digest(host_only=True)

    def _scopes(self, capture: Capture) -> dict[str, list[Tensor]]:
        whole: list[Tensor] = []
        for name, one in capture.captured.items():
            if one.rule is not Rule.OWN:
                whole += itertools.compress(one.record.tensors, one.checked)
            if one.rule is Rule.FREE and name not in self._varying and _is_large_on_device(one):
                whole += _on_device(one)
        pieces = capture.replicated_pieces
        return {"whole": whole, xxhash.xxh3_64_hexdigest(repr(list(pieces)).encode()): list(pieces.values())}

    def _fingerprint(self, scopes: dict[str, list[Tensor]], turn: int | None) -> Fingerprints:
        """Those of the host's tensors. The device's are left pending."""
        fingerprints = {}
        sums = {}
        for scope, tensors in scopes.items():
            hasher = xxhash.xxh3_64()
            for tensor in tensors:
                if tensor.is_cpu:
                    hasher.update(_host_slice(tensor, turn))
            fingerprints[scope] = hasher.intdigest() >> 1
            if parts := [_slice(tensor, turn) for tensor in tensors if not tensor.is_cpu and tensor.numel()]:
                sums[f"{scope} on the device"] = staging.sum_up(parts)
        if sums:
            self._pending = accelerator.record_event(self._inventory.codec.placement.device, for_host=True), sums
        return fingerprints

    def _collect_pending(self) -> Fingerprints:
        if self._pending is None:
            return {}
        event, sums = self._pending
        self._pending = None
        if not accelerator.has_happened(event):
            communicator_of(self._group.ctx).world.nccl.wait_for(event)
        return {scope: xxhash.xxh3_64_intdigest(raw_bytes(own)) >> 1 for scope, own in sums.items()}

    def _agree_now(self, capture: Capture, turn: int | None, *, may_wait: bool = True) -> bool:
        def fingerprint() -> Fingerprints:
            return self._fingerprint(self._scopes(capture), turn) | (self._collect_pending() if may_wait else {})

        return _agree(self._group.run_on_all_ranks(fingerprint))


def _free(capture: Capture) -> dict[str, Captured]:
    return {name: one for name, one in capture.captured.items() if one.rule is Rule.FREE}


def _structure(capture: Capture) -> int:
    """A digest of all that must be the same but the tensors' elements."""
    hasher = xxhash.xxh3_64()
    for name, one in capture.captured.items():
        if one.rule is Rule.SAME:
            hasher.update(name.encode() + one.record.entry.skeleton)
        elif one.rule is Rule.MODULE:
            hasher.update(name.encode())
    return hasher.intdigest() >> 1


def _on_device(one: Captured) -> list[Tensor]:
    """The device tensors that may differ."""
    pairs = zip(one.record.tensors, one.checked, strict=True)
    return [tensor for tensor, is_checked in pairs if not (is_checked or tensor.is_cpu)]


def _is_large_on_device(one: Captured) -> bool:
    return sum(tensor.nbytes for tensor in _on_device(one)) > SMALL_BYTES


def _agree(fingerprints: Iterable[Fingerprints]) -> bool:
    first: Fingerprints = {}
    return all(first.setdefault(scope, value) == value for own in fingerprints for scope, value in own.items())


def _differing(digests: Sequence[dict[str, str]]) -> set[str]:
    first = digests[0]
    return {
        name
        for own in digests
        if own != first
        for name in own.keys() | first.keys()
        if own.get(name) != first.get(name)
    }


def _span(length: int, nbytes: int, turn: int | None) -> tuple[int, int]:
    if turn is None or nbytes <= _SMALL_TENSOR_BYTES:
        return 0, length
    return length * turn // SLICES, length * (turn + 1) // SLICES


def _host_slice(tensor: Tensor, turn: int | None) -> Any:
    """A buffer, which holds for as long as the tensor does."""
    if not is_plain(tensor):
        return raw_bytes(_slice(tensor, turn))
    start, stop = _span(tensor.nbytes, tensor.nbytes, turn)
    return (ctypes.c_char * (stop - start)).from_address(tensor.data_ptr() + start)


def _slice(tensor: Tensor, turn: int | None) -> Tensor:
    """One turn's elements, in the order of memory."""
    if not is_dense(tensor) or tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg().contiguous()
    start, stop = _span(tensor.numel(), tensor.nbytes, turn)
    return tensor.as_strided((stop - start,), (1,), int(tensor.storage_offset()) + start)
