"""Replicas are checked, not assumed: what differs between ranks is kept for each, repaired, or refused.

Each commit's vote carries fingerprints. Those of parameters and optimizer state cover one slice of every tensor, and
the next commit's the next slice. A GPU's are read one commit later, so that the host never waits for them.
"""

from __future__ import annotations

import enum
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from dualplane import _torch, accelerator
from dualplane.data import cursor_of
from dualplane.elastic.commit.group import StateGroup, require_same
from dualplane.elastic.commit.replicas.repair import repair_or_raise
from dualplane.elastic.items.capture import Capture
from dualplane.elastic.items.inventory import Inventory
from dualplane.elastic.items.memos import Captured, Rule
from dualplane.elastic.items.shards import catalog_of, elements_in, sharded_sizes
from dualplane.elastic.snapshot import VARIES, Record, batches, raw_bytes
from dualplane.errors import StateError
from dualplane.memory.addresses import MEMORY, plain_addresses
from dualplane.memory.chunks import is_plain
from dualplane.memory.strides import is_dense

SLICES = 16  # A `turn` is the number of one of them, or None for all.
_SMALL_TENSOR_BYTES = 4096
_MANY = 4096  # No views are kept of more tensors than this.
_KEY_WORDS = 1 << 21
_BATCH_BYTES = 16 << 20
SMALL_BYTES = 1 << 20  # A State with no more than this to check is checked whole at every commit.
_EARLY_COMMITS = 2  # Values that ranks keep apart mostly differ by then, so these commits wait to look at a GPU's.

Fingerprints = dict[str, int]  # By scope. The ranks that have a scope must agree on it.


class CheckDepth(enum.Enum):
    """The extent to which a commit checks the replicas."""

    SLICE = enum.auto()  # What the votes cover.
    FULL = enum.auto()  # Everything.
    DEFERRED = enum.auto()  # Everything, but a GPU's result comes with the next commit's votes.


class ReplicaSummary(NamedTuple):
    """One rank's summary of its records, which travels with its vote."""

    fingerprints: Fingerprints
    is_full: bool  # They cover all that must be the same, as it is now.
    digests: dict[str, str]  # Of each record that may differ.


class _HostRuns:
    """The bytes that each turn covers, for a Capture whose tensors to compare are all runs of host memory."""

    def __init__(self, token: object, addresses: list[int], sizes: list[int]) -> None:
        self.token = token
        self.nbytes = sum(sizes)
        self._runs = list(zip(addresses, sizes, strict=True))
        self._views: dict[int | None, list[memoryview]] = {}

    @classmethod
    def of(cls, capture: Capture) -> _HostRuns | None:
        if capture.device_bytes or capture.replicated_pieces:
            return None
        tensors = [tensor for one in capture.captured.values() for tensor in one.summary.replicated]
        addresses = plain_addresses(tensors) if len(tensors) <= _MANY else None
        return None if addresses is None else cls(capture.token, addresses, [tensor.nbytes for tensor in tensors])

    def hash(self, turn: int | None) -> int:
        """As `_hash_on_host` would give it."""
        if turn not in self._views:
            self._views[turn] = [_view_of(address, nbytes, turn) for address, nbytes in self._runs]
        hasher = xxhash.xxh3_64()
        for view in self._views[turn]:
            hasher.update(view)
        return hasher.intdigest() >> 1


class ReplicaCheck:
    """One rank's part in the check. `passes`, `reconcile`, `clears_last_commit` and `require_*` are collective."""

    def __init__(self, group: StateGroup, inventory: Inventory) -> None:
        self._group = group
        self._inventory = inventory
        self._varying: set[str] = set()  # Records with large device tensors, which have been seen to differ.
        self._turn = 0
        self._count = 0  # Of this process's commits.
        self._has_warned = False
        self._are_shards_checked = False
        self._runs: _HostRuns | None = None
        self._digests: dict[str, str] = {}  # Of the records that may differ, as of the last `digest`.
        self.reset()

    def reset(self) -> None:
        """The items are about to be restored."""
        self._pending: tuple[accelerator.Event, dict[str, Tensor]] | None = None
        self._was_full = True

    def summarize(self, capture: Capture, number: int) -> ReplicaSummary:
        if self._group.size == 1:
            return ReplicaSummary({}, True, {})
        self._turn = number % SLICES
        digests = {name: self._digest(one, number) for name, one in capture.captured.items() if one.rule is Rule.FREE}
        fingerprints = self._collect_pending()
        if self._runs is None or self._runs.token is not capture.token:
            self._runs = _HostRuns.of(capture)
        if self._runs is not None:
            is_small = self._runs.nbytes <= SMALL_BYTES
            fingerprints["whole"] = self._runs.hash(None if is_small else self._turn)
        else:
            scopes, nbytes = self._scopes(capture)
            is_small = nbytes <= SMALL_BYTES
            fingerprints |= self._fingerprint(scopes, None if is_small else self._turn)
        fingerprints["structure"] = _structure(capture)
        return ReplicaSummary(fingerprints, is_small and self._pending is None, digests)

    def can_digest(self, capture: Capture) -> bool:
        """Whether `digest` covers all that `summarize` does, for the Capture that it was last given."""
        has_free_tensors = any(one.rule is Rule.FREE and one.record.specs for one in capture.captured.values())
        return self._group.size == 1 or (self._runs is not None and not has_free_tensors)

    def digest(self, capture: Capture, number: int) -> bytes:
        """The summary of that Capture once it is renewed. It is the same on all ranks if nothing differs."""
        if self._runs is None:
            return b""
        self._turn = number % SLICES
        self._digests = {}
        parts = [self._runs.hash(None if self._runs.nbytes <= SMALL_BYTES else self._turn).to_bytes(8, "little")]
        for name, one in capture.captured.items():
            if one.rule is Rule.FREE:
                self._digests[name] = digest = xxhash.xxh3_128_hexdigest(one.record.entry.skeleton)
                parts.append(digest.encode())
            elif one.rule is Rule.SAME:
                parts.append(one.record.entry.skeleton)
        return xxhash.xxh3_128_digest(b"".join(parts))

    def accept_digest(self) -> None:
        """All ranks had the same `digest`. This takes the place of `passes` and `partition`."""
        self._count += 1
        self._was_full = self._runs is None or self._runs.nbytes <= SMALL_BYTES
        self._inventory.common.update(self._digests)

    def passes(self, capture: Capture, summaries: Sequence[ReplicaSummary], depth: CheckDepth) -> bool:
        is_full = all(one.is_full for one in summaries)
        passes = _agree([one.fingerprints for one in summaries])
        if passes and depth is not CheckDepth.SLICE and not is_full:
            passes = self._agree_now(capture, None, depth)
        if passes:
            self._was_full = is_full or depth is CheckDepth.FULL
        return passes

    def require_same_batches(self, summaries: Sequence[ReplicaSummary]) -> None:
        """A rank that has skipped a step would train on with the others' step before. Raises MismatchError."""
        for name in sorted(_differing([one.digests for one in summaries]) & self._inventory.items.keys()):
            item = self._inventory.items[name]
            if (cursor := cursor_of(item.value)) and cursor.plan.world_size == len(summaries):
                require_same(
                    self._group.ctx.all_gather(repr(item.read())),
                    f"the position of {name!r}, so nothing was committed",
                    'Every rank must skip the same batches: decide with `ctx.all_reduce(skip, op="any")`.',
                )

    def require_whole_shards(self, capture: Capture) -> None:
        """Shards on ranks outside the context would be missed only at the restart."""
        if self._are_shards_checked:
            return
        found = self._group.ctx.all_gather((catalog_of(capture.pieces), sharded_sizes(capture.records)))
        sizes = {key: size for _, own in found for key, size in own.items()}
        if elements_in([catalog for catalog, _ in found]) != sum(sizes.values()):
            raise StateError("some DTensors have shards on ranks outside this context. Give State the whole job's.")
        self._are_shards_checked = True

    def reconcile(self, capture: Capture) -> None:
        """Compare everything, and repair what differs by rounding. Raises ReplicaError on every rank."""
        self._pending = None
        own = {name: one.record.digest() for name, one in _free(capture).items() if _is_large_on_device(one)}
        self._varying |= _differing(self._group.ctx.all_gather(own))
        self._has_warned |= repair_or_raise(self._group, self._inventory, capture, warn=not self._has_warned)
        self._was_full = True

    def clears_last_commit(self, capture: Capture) -> bool:
        """Whether a difference is newer than the last commit, as it is if it reaches into what that one checked."""
        is_late = any(not tensor.is_cpu for own in self._scopes(capture)[0].values() for tensor in own)
        found = self._group.ctx.all_gather((is_late, _structure(capture)))
        if self._was_full or len({structure for _, structure in found}) > 1:
            return True
        return not any(late for late, _ in found) and not self._agree_now(capture, (self._turn - 1) % SLICES)

    def partition(self, capture: Capture, summaries: Sequence[ReplicaSummary]) -> tuple[list[Record], list[Record]]:
        """The records that are the same on every rank, and this rank's own."""
        self._count += 1
        common = self._inventory.common
        varying = _differing([one.digests for one in summaries])
        common.update({name: digest for name, digest in summaries[0].digests.items() if name not in varying})
        replicas: list[Record] = []
        personal: list[Record] = []
        for record in capture.records:
            if record.entry.name not in varying:
                (replicas if record.entry.rank is None else personal).append(record)
        for name in sorted(varying):
            record = capture.captured[name].record if name in capture.captured else capture.nothing(name)
            personal.append(record.with_entry(rank=self._group.rank, spread=VARIES, common=common.get(name, "")))
            if name in capture.captured and _is_large_on_device(capture.captured[name]):
                self._varying.add(name)
        return replicas, personal

    def _digest(self, one: Captured, number: int) -> str:
        """A few values on a GPU are kept for each rank unseen. Parameters, and many values, are fingerprinted."""
        record = one.record
        if number == 0 or not one.summary.free_on_device:
            return record.digest(host_only=number > 0)
        if record.entry.name not in self._varying and _is_large_on_device(one):
            return record.digest(host_only=self._count >= _EARLY_COMMITS)
        return f"rank {self._group.rank}'s"

    def _scopes(self, capture: Capture) -> tuple[dict[str, list[Tensor]], int]:
        """The tensors to compare, by scope, and their size."""
        whole: list[Tensor] = []
        nbytes = 0
        for name, one in capture.captured.items():
            whole += one.summary.replicated
            nbytes += one.summary.replicated_bytes
            if one.rule is Rule.FREE and name not in self._varying and _is_large_on_device(one):
                whole += one.summary.free_on_device
                nbytes += sum(tensor.nbytes for tensor in one.summary.free_on_device)
        scopes = {"whole": whole}
        if pieces := capture.replicated_pieces:
            scopes[xxhash.xxh3_64_hexdigest(repr(list(pieces)).encode())] = list(pieces.values())
            nbytes += sum(piece.nbytes for piece in pieces.values())
        return scopes, nbytes

    def _fingerprint(self, scopes: dict[str, list[Tensor]], turn: int | None) -> Fingerprints:
        """Those of the host's tensors. The device's are left pending."""
        fingerprints = {}
        sums = {}
        for scope, tensors in scopes.items():
            on_host = [tensor for tensor in tensors if tensor.is_cpu]
            fingerprints[scope] = _hash_on_host(on_host, turn)
            if len(on_host) < len(tensors) and (
                on_device := [one for one in tensors if not one.is_cpu and one.numel()]
            ):
                sums[f"{scope} on the device"] = _hash_on_device(on_device, turn)
        if sums:
            self._pending = accelerator.record_event(self._inventory.codec.placement.device, for_host=True), sums
        return fingerprints

    def _collect_pending(self) -> Fingerprints:
        if self._pending is None:
            return {}
        event, sums = self._pending
        self._pending = None
        if not accelerator.has_happened(event):
            self._group.comm.world.nccl.wait_for(event)
        return {scope: xxhash.xxh3_64_intdigest(raw_bytes(own)) >> 1 for scope, own in sums.items()}

    def _agree_now(self, capture: Capture, turn: int | None, depth: CheckDepth = CheckDepth.FULL) -> bool:
        def fingerprint() -> Fingerprints:
            on_host = self._fingerprint(self._scopes(capture)[0], turn)
            return on_host if depth is CheckDepth.DEFERRED else on_host | self._collect_pending()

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


def _is_large_on_device(one: Captured) -> bool:
    return sum(tensor.nbytes for tensor in one.summary.free_on_device) > SMALL_BYTES


def _agree(fingerprints: Sequence[Fingerprints]) -> bool:
    if fingerprints.count(fingerprints[0]) == len(fingerprints):
        return True
    first: Fingerprints = {}
    return all(first.setdefault(scope, value) == value for own in fingerprints for scope, value in own.items())


def _differing(digests: Sequence[dict[str, str]]) -> set[str]:
    if digests.count(digests[0]) == len(digests):
        return set()
    return {name for own in digests if own != digests[0] for name, _ in own.items() ^ digests[0].items()}


def _hash_on_host(tensors: Sequence[Tensor], turn: int | None) -> int:
    hasher = xxhash.xxh3_64()
    for tensor in tensors:
        is_run = is_plain(tensor)  # Making a view of each would take longer than hashing it.
        hasher.update(_view_of(tensor.data_ptr(), tensor.nbytes, turn) if is_run else raw_bytes(_slice(tensor, turn)))
    return hasher.intdigest() >> 1


def _view_of(address: int, nbytes: int, turn: int | None) -> memoryview:
    start, stop = _span(nbytes, nbytes, turn)
    return MEMORY[address + start : address + stop]


def _hash_on_device(tensors: Sequence[Tensor], turn: int | None) -> Tensor:
    """Sums that are on their way to the host, behind the current stream's work."""
    sums = []
    for batch in _batches([_slice(tensor, turn) for tensor in tensors]):
        flat = torch.cat(batch).view(torch.uint8)
        if padding := -len(flat) % 4:
            flat = torch.cat([flat, flat.new_zeros(padding)])
        sums.append(_word_sums(flat))
    return torch.cat(sums).to("cpu", non_blocking=True)


def _span(length: int, nbytes: int, turn: int | None) -> tuple[int, int]:
    if turn is None or nbytes <= _SMALL_TENSOR_BYTES:
        return 0, length
    return length * turn // SLICES, length * (turn + 1) // SLICES


def _slice(tensor: Tensor, turn: int | None) -> Tensor:
    """One turn's elements, in the order of memory."""
    if not is_dense(tensor) or tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg().contiguous()
    start, stop = _span(tensor.numel(), tensor.nbytes, turn)
    return tensor.as_strided((stop - start,), (1,), int(tensor.storage_offset()) + start)


def _batches(parts: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Runs of one dtype, which are small enough to copy."""
    by_dtype: defaultdict[torch.dtype, list[Tensor]] = defaultdict(list)
    for part in parts:
        for piece in part.split(_BATCH_BYTES // part.itemsize) if part.nbytes > _BATCH_BYTES else (part,):
            by_dtype[piece.dtype].append(piece if piece.dtype in _torch.BATCHED_DTYPES else piece.view(torch.uint8))
    for pieces in by_dtype.values():
        yield from batches(pieces, (piece.nbytes for piece in pieces), _BATCH_BYTES)


def _word_sums(flat: Tensor) -> Tensor:
    """Hash bytes where they lie: sums of 32-bit words times random 64-bit keys. A change escapes 1 time in 2**32."""
    keys = _keys(flat.device)
    return torch.stack([(words * keys[: len(words)]).sum() for words in flat.view(torch.int32).split(_KEY_WORDS)])


@functools.cache
def _keys(device: torch.device) -> Tensor:
    return torch.from_numpy(np.random.PCG64(0).random_raw(_KEY_WORDS).view(np.int64)).to(device)
