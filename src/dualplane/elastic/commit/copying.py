"""Filling a slot, alone or with the host's other ranks.

Replicas may differ, and the lowest rank's must win whole. So a helper leaves a receipt with the fingerprint of each
block that it copied. The lowest rank fingerprints its own version, which is cheaper than copying it, and copies again
only the blocks that differ.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence

import xxhash
from torch import Tensor

from dualplane.codec import Placement, Spec
from dualplane.config import SIZES
from dualplane.elastic.commit.device import CopyStream, Stage
from dualplane.elastic.commit.layout import RECEIPT_BYTES, Block, Layout
from dualplane.elastic.commit.slots import Destination, Seal, Slot
from dualplane.elastic.snapshot import Part, digest, raw_bytes, view
from dualplane.errors import StateError
from dualplane.planes.chunks import copy_tensor

_POLL_SECONDS = 0.001


class Copier:
    """The copier of one part, commit after commit, which keeps whatever can be used again.

    A commit calls `plan`, `start` and `copy`. The rank that seals the slot also calls `open` before `start`, and
    `finish` last. After a staged `start` the part's tensors are no longer read, so the rest can run on another thread.
    """

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._stream: CopyStream | None = None
        self._layout = Layout([], 0, 1, False)
        self._views: dict[Slot, tuple[Tensor, dict[int, Tensor]]] = {}
        self._stage: Stage | None = None
        self._tensors: Sequence[Tensor] = ()
        self._expected: dict[int, bytes] = {}
        self._me = 0
        self.cancelled = threading.Event()

    def plan(self, specs: list[Spec], replicas: int = 0, copiers: int = 1, share_device: bool = False) -> None:
        if self._layout.key != (specs, replicas, copiers, share_device):
            self._layout = Layout(specs, replicas, copiers, share_device)
            self._views, self._stage = {}, None

    def open(self, part: Part, slot: Slot, destination: Destination | None) -> None:
        entries = [record.entry for record in part.records]
        slot.open(Seal(part.commit, part.author, entries, self._layout.offsets, destination), self._layout.nbytes)

    def start(self, part: Part, slot: Slot, me: int = 0, *, staged: bool = False) -> None:
        if me != self._me or not staged:
            self._stage = None
        self._me, self._slot, self._buffer, self._tensors = me, slot, slot.buffer, part.tensors
        self._commit = part.commit
        self._blocks = [(number, block) for number, block in enumerate(self._layout.blocks) if me in (0, block.copier)]
        if slot not in self._views or self._views[slot][0] is not self._buffer:
            self._views[slot] = self._buffer, {}
        self._slot_views = self._views[slot][1]
        if staged:
            if on_device := [block for _, block in self._blocks if block.on_device]:
                self._stage = self._stage or Stage(self._placement, self._layout, on_device)
                self._stage.fill(self._tensors)
            for _, block in self._blocks:
                if not block.on_device:
                    self._pass(block, write=True)
            self._blocks = [(number, block) for number, block in self._blocks if block.on_device]
            self._tensors = ()

    def copy(self) -> None:
        """Copy this rank's share. Helpers post receipts, and the lowest rank works out what they should say."""
        self._expected = {}
        for number, block in self._blocks:
            found = self._pass(block, write=block.copier == self._me, fingerprint=block.copier != 0)
            if block.copier != 0:
                self._expected[number] = found
        if self._me != 0:
            for number, found in self._expected.items():
                self._slot.write(number * RECEIPT_BYTES, found + self._commit.id.encode())
            self._tensors = ()

    def finish(self) -> None:
        for number, expected in self._expected.items():
            if self._receipt(number) != expected:
                self._pass(self._layout.blocks[number], write=True)
        self._tensors = ()
        self._slot.seal()

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()

    def _receipt(self, number: int) -> bytes:
        """A fingerprint that is read half written only costs a second copy."""
        commit = self._commit.id.encode()
        offset = number * RECEIPT_BYTES
        while self._slot.fetch(offset + RECEIPT_BYTES - len(commit), len(commit)) != commit:
            if self.cancelled.wait(_POLL_SECONDS):
                raise StateError(f"commit {self._commit.number} was left unfinished by a rank of this host")
        return self._slot.fetch(offset, RECEIPT_BYTES - len(commit))

    def _pass(self, block: Block, *, write: bool, fingerprint: bool = False) -> bytes:
        """Go over a block once, to copy it, to fingerprint it, or both."""
        if block.on_device:
            return self._pass_on_device(block, write, fingerprint)
        digests = []
        for index in block.indices:
            if fingerprint:  # First, since it leaves the tensor in the cache for the copy.
                digests.append(digest(self._layout.specs[index], self._tensors[index]))
            if write:
                copy_tensor(self._tensors[index], self._view(index), cold=self._layout.nbytes >= SIZES.cold)
        return xxhash.xxh3_128_digest(b"".join(digests))

    def _view(self, index: int) -> Tensor:
        if index not in self._slot_views:
            self._slot_views[index] = view(self._buffer, self._layout.offsets[index], self._layout.specs[index])
        return self._slot_views[index]

    def _pass_on_device(self, block: Block, write: bool, fingerprint: bool) -> bytes:
        """From the stage, or, where there is no room for one, from a copy of this block alone."""
        stage = self._stage
        if stage is None:
            stage = Stage(self._placement, self._layout, [block])
            stage.fill(self._tensors)
        self._stream = self._stream or CopyStream(self._placement.device)
        self._stream.pin(self._slot, self._buffer)
        sums = self._stream.pass_over(
            stage, block, self._buffer[block.start : block.stop] if write else None, fingerprint
        )
        return b"" if sums is None else xxhash.xxh3_128_digest(raw_bytes(sums))
