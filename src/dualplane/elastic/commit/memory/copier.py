"""Filling a slot, alone or with the host's other ranks.

Only tensors that the replica check covers are shared out. A helper leaves a receipt when its share is in the slot.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence

from torch import Tensor

from dualplane.codec import Placement, Spec
from dualplane.config import SIZES
from dualplane.elastic.commit.memory.layout import RECEIPT_BYTES, Block, SlotLayout
from dualplane.elastic.commit.memory.slots import Destination, Seal, Slot
from dualplane.elastic.commit.memory.staging import CopyStream, StagingBuffer
from dualplane.elastic.snapshot import CommitPart, view
from dualplane.errors import StateError
from dualplane.memory.chunks import copy_tensor

_POLL_SECONDS = 0.001


class Copier:
    """The copier of one part, commit after commit, which keeps whatever can be used again.

    A commit calls `plan`, `start` and `copy`. The rank that seals the slot also calls `open` before `start`, and
    `finish` last. After a staged `start` the part's tensors are no longer read, so the rest can run on another thread.
    """

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._stream: CopyStream | None = None
        self._layout = SlotLayout([], (), 1, False)
        self._views: dict[Slot, tuple[Tensor, dict[int, Tensor]]] = {}
        self._stage: StagingBuffer | None = None
        self._tensors: Sequence[Tensor] = ()
        self._me = 0
        self.cancelled = threading.Event()

    def plan(self, specs: list[Spec], alike: Sequence[int] = (), copiers: int = 1, share_device: bool = False) -> None:
        if self._layout.key != (specs, alike, copiers, share_device):
            self._layout = SlotLayout(specs, alike, copiers, share_device)
            self._views, self._stage = {}, None

    def open(self, part: CommitPart, slot: Slot, destination: Destination | None) -> None:
        entries = [record.entry for record in part.records]
        slot.open(Seal(part.commit, part.author, entries, self._layout.offsets, destination), self._layout.nbytes)

    def start(self, part: CommitPart, slot: Slot, me: int = 0, *, staged: bool = False) -> None:
        if me != self._me or not staged:
            self._stage = None
        self._me, self._slot, self._buffer, self._tensors = me, slot, slot.buffer, part.tensors
        self._commit = part.commit
        self._blocks = [block for block in self._layout.blocks if block.copier == me]
        if slot not in self._views or self._views[slot][0] is not self._buffer:
            self._views[slot] = self._buffer, {}
        self._slot_views = self._views[slot][1]
        if staged:
            if on_device := [block for block in self._blocks if block.on_device]:
                self._stage = self._stage or StagingBuffer(self._placement, self._layout, on_device)
                self._stage.fill(self._tensors)
            for block in self._blocks:
                if not block.on_device:
                    self._copy_block(block)
            self._blocks = on_device
            self._tensors = ()

    def copy(self) -> None:
        """Copy this rank's share."""
        for block in self._blocks:
            self._copy_block(block)
        self._tensors = ()
        if self._me != 0:
            self._slot.write(self._me * RECEIPT_BYTES, self._commit.id.encode())

    def finish(self) -> None:
        for helper in {block.copier for block in self._layout.blocks} - {0}:
            while self._slot.fetch(helper * RECEIPT_BYTES, RECEIPT_BYTES) != self._commit.id.encode():
                if self.cancelled.wait(_POLL_SECONDS):
                    raise StateError(f"commit {self._commit.number} was left unfinished by a rank of this host")
        self._slot.seal()

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()

    def _copy_block(self, block: Block) -> None:
        if block.on_device:
            self._copy_from_device(block)
            return
        for index in block.indices:
            copy_tensor(self._tensors[index], self._view(index), cold=self._layout.nbytes >= SIZES.cold)

    def _view(self, index: int) -> Tensor:
        if index not in self._slot_views:
            self._slot_views[index] = view(self._buffer, self._layout.offsets[index], self._layout.specs[index])
        return self._slot_views[index]

    def _copy_from_device(self, block: Block) -> None:
        """From the stage, or, where there is no room for one, from a copy of this block alone."""
        stage = self._stage
        if stage is None:
            stage = StagingBuffer(self._placement, self._layout, [block])
            stage.fill(self._tensors)
        self._stream = self._stream or CopyStream(self._placement.device)
        self._stream.pin(self._slot, self._buffer)
        self._stream.empty(stage, block, self._buffer[block.start : block.stop])
