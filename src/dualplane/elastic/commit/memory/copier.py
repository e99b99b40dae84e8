"""Filling a slot, alone or with the host's other ranks.

Only tensors that the replica check covers are shared out. A helper sets its done flag when its share is in the slot.
GPU tensors are packed on the training stream, and go from there to pinned memory on a side stream.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from dualplane import _torch, accelerator
from dualplane.codec import Placement, Spec
from dualplane.config import SIZES
from dualplane.elastic.commit.memory.layout import DONE_FLAG_BYTES, Block, CopyMode, CopyPlan, SlotLayout
from dualplane.elastic.commit.memory.slots import Destination, Seal, Slot
from dualplane.elastic.snapshot import CommitPart, Record, view
from dualplane.errors import StateError
from dualplane.memory.chunks import copy_tensor

_POLL_SECONDS = 0.001


def has_room(device: torch.device, nbytes: int) -> bool:
    """Whether a lasting copy of `nbytes` is unlikely to starve training, which may not have peaked yet."""
    free, total = accelerator.memory_of(device)
    return nbytes <= min(total // 16, free // 2)


class StagingBuffer:
    """Flat copies of some blocks on the device, which stay as they are while training goes on."""

    def __init__(self, placement: Placement, layout: SlotLayout, blocks: Sequence[Block]) -> None:
        self._device = placement.device
        self.flat = {block.start: placement.empty((block.stop - block.start,), torch.uint8).zero_() for block in blocks}
        self._by_dtype: dict[torch.dtype, tuple[list[int], list[Tensor]]] = {}
        for block in blocks:
            for index in block.indices:
                spec = layout.specs[index]
                if spec.nbytes:
                    indices, views = self._by_dtype.setdefault(spec.dtype, ([], []))
                    indices.append(index)
                    views.append(view(self.flat[block.start], layout.offsets[index] - block.start, spec))

    def fill(self, tensors: Sequence[Tensor]) -> None:
        """Copy on the current stream. Another stream must follow `filled` before it reads."""
        for indices, views in self._by_dtype.values():
            _torch.copy_each(views, [tensors[index] for index in indices])
        self.filled = accelerator.record_event(self._device)


class Copier:
    """The copier of one part, commit after commit, which keeps whatever can be used again.

    The rank that owns the slot calls `open`, `copy` and `seal`, and its helpers `join` and `copy`. In STAGED mode only
    the first of these reads the part's tensors, so the rest can run on another thread.
    """

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._stream: accelerator.Stream | None = None
        self._pinned: dict[Slot, Tensor] = {}
        self._layout = SlotLayout([], CopyPlan(CopyMode.HOST))
        self._views: dict[Slot, tuple[Tensor, dict[int, Tensor]]] = {}
        self._staging: StagingBuffer | None = None
        self._asked_bytes = 0
        self._has_room = True
        self._cancelled = threading.Event()

    def can_stage(self, nbytes: int) -> bool:
        if nbytes > self._asked_bytes:  # Asking the driver is slow, so leave room for a little growth.
            self._asked_bytes = nbytes + nbytes // 16
            self._has_room = has_room(self._placement.device, nbytes)
        return self._has_room

    def open(self, part: CommitPart, slot: Slot, destination: Destination | None, plan: CopyPlan) -> None:
        self._lay_out(part.specs, plan)
        entries = [record.entry for record in part.records]
        slot.open(Seal(part.commit, part.author, entries, self._layout.offsets, destination), self._layout.nbytes)
        self._start(part, slot, position=0)

    def join(self, part: CommitPart, slot: Slot, plan: CopyPlan, rank: int) -> None:
        self._lay_out(part.specs, plan)
        self._start(part, slot, plan.ranks.index(rank))

    def copy(self) -> None:
        """Copy this rank's share."""
        for block in self._blocks:
            self._copy_block(block)
        self._tensors: list[Tensor] = []
        if self._position != 0:
            self._slot.write(self._position * DONE_FLAG_BYTES, self._commit.id.encode())

    def seal(self) -> None:
        """Wait for the helpers' shares, and seal the slot."""
        for helper in {block.copier for block in self._layout.blocks} - {0}:
            while self._slot.fetch(helper * DONE_FLAG_BYTES, DONE_FLAG_BYTES) != self._commit.id.encode():
                if self._cancelled.wait(_POLL_SECONDS):
                    raise StateError(f"commit {self._commit.number} was left unfinished by a rank of this host")
        self._slot.seal()

    def store(self, part: CommitPart, slot: Slot, destination: Destination | None) -> bool:
        """Fill and seal a slot alone, with plain copies from wherever the tensors are. Returns that it is sealed."""
        records = [
            Record(entry, [spec._replace(on_device=False) for spec in specs], [tensor.detach() for tensor in tensors])
            for entry, specs, tensors in part.records
        ]
        self.open(CommitPart(part.commit, part.author, records), slot, destination, CopyPlan(CopyMode.HOST))
        self.copy()
        self.seal()
        return True

    def cancel(self) -> None:
        """Stop waiting for helpers."""
        self._cancelled.set()

    def unpin(self) -> None:
        while self._pinned:
            accelerator.unpin(self._pinned.popitem()[1], self._placement.device)

    def _lay_out(self, specs: list[Spec], plan: CopyPlan) -> None:
        if (specs, plan) != (self._layout.specs, self._layout.plan):
            self._layout = SlotLayout(specs, plan)
            self._views = {}
            self._staging = None

    def _start(self, part: CommitPart, slot: Slot, position: int) -> None:
        self._position = position  # Among the ranks that share the copy.
        self._commit = part.commit
        self._tensors = part.tensors
        self._slot = slot
        self._buffer = slot.buffer
        self._blocks = [block for block in self._layout.blocks if block.copier == position]
        if slot not in self._views or self._views[slot][0] is not self._buffer:
            self._views[slot] = self._buffer, {}
        if self._layout.plan.mode is CopyMode.STAGED:
            self._stage()

    def _stage(self) -> None:
        """Set the device's tensors aside, and copy the host's, so that training may change both."""
        if on_device := [block for block in self._blocks if block.on_device]:
            self._staging = self._staging or StagingBuffer(self._placement, self._layout, on_device)
            self._staging.fill(self._tensors)
        for block in self._blocks:
            if not block.on_device:
                self._copy_block(block)
        self._blocks = on_device
        self._tensors = []

    def _copy_block(self, block: Block) -> None:
        if block.on_device:
            self._copy_from_device(block)
            return
        _, views = self._views[self._slot]
        for index in block.indices:
            if index not in views:
                views[index] = view(self._buffer, self._layout.offsets[index], self._layout.specs[index])
            copy_tensor(self._tensors[index], views[index], cold=self._layout.nbytes >= SIZES.cold)

    def _copy_from_device(self, block: Block) -> None:
        """From the staging buffer, or, where there is no room for one, from a copy of this block alone."""
        source = self._staging
        if source is None:
            source = StagingBuffer(self._placement, self._layout, [block])
            source.fill(self._tensors)
        device = self._placement.device
        if self._stream is None:
            self._stream = accelerator.new_stream(device)
        self._pin_slot()
        with accelerator.on_stream(self._stream):
            accelerator.follow(source.filled, device)
            self._buffer[block.start : block.stop].copy_(source.flat[block.start], non_blocking=True)
            accelerator.wait_for(accelerator.record_event(device, for_host=True))

    def _pin_slot(self) -> None:
        old = self._pinned.get(self._slot)
        if old is not self._buffer:
            if old is not None:
                accelerator.unpin(old, self._placement.device)
            self._pinned[self._slot] = self._buffer
            accelerator.pin(self._buffer, self._placement.device)
