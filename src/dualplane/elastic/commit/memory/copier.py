"""Filling a slot, alone or with the host's other ranks.

Sharing divides the traffic on each GPU's link to the host, and the staging buffer on each GPU, by the number of ranks.
Only tensors that the replica check covers are shared out. A helper sets its done flag when its share is in the slot.
GPU tensors are packed on the training stream, and go from there to pinned memory on a side stream.
"""

from __future__ import annotations

import enum
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dualplane import _torch, accelerator
from dualplane.codec import Placement, Spec
from dualplane.config import SIZES
from dualplane.elastic.commit.memory.slots import Destination, Seal, Slot
from dualplane.elastic.snapshot import CommitPart, aligned, batches, view
from dualplane.errors import StateError
from dualplane.memory import kernels
from dualplane.memory.addresses import plain_addresses
from dualplane.memory.chunks import copy_tensor

BLOCK_BYTES = 8 << 20
SMALL_BYTES = 64 << 10  # Not worth sharing.
_FLAG_BYTES = 16  # The slot's header has the place of the first copier's.
_POLL_SECONDS = 0.001


class CopyMode(enum.Enum):
    """The way that a commit's tensors take to their slots."""

    HOST = enum.auto()  # By plain copies, as when no rank has any on a GPU.
    STAGED = enum.auto()  # They are set aside on the GPU, and copied from there behind the next step.
    BLOCKING = enum.auto()  # The GPU has no room for that, so `commit` waits for it, and for the copy.


class CopyPlan(NamedTuple):
    """One rank's share in filling a slot. Copiers split the GPU's large tensors, or in HOST mode the host's."""

    mode: CopyMode
    copiers: int = 1
    position: int = 0  # This rank's among them. The first opens and seals the slot, and the others are its helpers.
    alike: Sequence[int] = ()  # The indices of the large tensors that are the same on all of them.


class Block(NamedTuple):
    """A run of tensors that one rank copies."""

    start: int
    stop: int
    indices: list[int]
    on_device: bool


class SlotLayout:
    """The contents of a slot: its header, a done flag for each helper, the shared blocks, and then the other blocks.

    In that order, the places of the shared blocks depend only on the replicas, which every copier knows.
    """

    def __init__(self, specs: list[Spec], plan: CopyPlan) -> None:
        self.specs = specs
        self.plan = plan
        self.offsets = [0] * len(specs)
        self.blocks: list[list[Block]] = [[] for _ in range(plan.copiers)]  # By the position of their copier.
        self.nbytes = aligned(_FLAG_BYTES * plan.copiers)
        uses_device = plan.mode is not CopyMode.HOST
        shared = [index for index in plan.alike if specs[index].on_device == uses_device]
        blocks = list(self._place(shared, uses_device))
        for block in blocks:  # Each goes to the copier whose part of the slot has its middle.
            self.blocks[plan.copiers * (block.start + block.stop) // (2 * self.nbytes)].append(block)
        rest = sorted(set(range(len(specs))) - set(shared))
        self.blocks[0] += self._place([index for index in rest if specs[index].on_device], uses_device)
        self.blocks[0] += self._place([index for index in rest if not specs[index].on_device], on_device=False)

    def _place(self, indices: list[int], on_device: bool) -> Iterator[Block]:
        """Put these tensors at the end, cut into blocks."""
        for run in batches(indices, (self.specs[index].nbytes for index in indices), BLOCK_BYTES):
            start = self.nbytes
            for index in run:
                self.offsets[index] = self.nbytes
                self.nbytes += aligned(self.specs[index].nbytes)
            yield Block(start, self.nbytes, run, on_device)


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

    The rank that owns the slot calls `begin`, `copy` and `seal`, and its helpers the first two. In STAGED mode only
    `begin` reads the part's tensors, so the rest can run on another thread.
    """

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._stream: accelerator.Stream | None = None
        self._pinned: dict[Slot, Tensor] = {}
        self._layout = SlotLayout([], CopyPlan(CopyMode.HOST))
        self._views: dict[Slot, tuple[Tensor, dict[int, Tensor]]] = {}
        self._staging: StagingBuffer | None = None
        self._source: object = None
        self._runs: dict[int, list[tuple[int, int, int]]] = {}  # By a block's start: each offset, address and size.
        self._asked_bytes = 0
        self._has_room = True
        self._cancelled = threading.Event()

    def can_stage(self, nbytes: int) -> bool:
        if nbytes > self._asked_bytes:  # Asking the driver is slow, so leave room for a little growth.
            self._asked_bytes = nbytes + nbytes // 16
            self._has_room = has_room(self._placement.device, nbytes)
        return self._has_room

    def begin(
        self,
        part: CommitPart,
        slot: Slot,
        plan: CopyPlan,
        destination: Destination | None = None,
        source: object = None,
    ) -> None:
        """Lay the part out, and open the slot unless this rank is a helper.

        Args:
            source: Unless it is None, the same for parts that have the same tensors at the same addresses.
        """
        if source is None or source is not self._source or plan != self._layout.plan:
            self._source = None
            self._runs = {}
            if (specs := part.specs) != self._layout.specs or plan != self._layout.plan:
                self._layout = SlotLayout(specs, plan)
                self._views = {}
                self._staging = None
            self._source = source
        if plan.position == 0:
            entries = [record.entry for record in part.records]
            seal = Seal(part.commit, part.author, entries, self._layout.offsets, destination)
            slot.open(seal, self._layout.nbytes, has_helpers=plan.copiers > 1)
        self.slot = slot
        self._commit = part.commit
        self._tensors = part.tensors
        self._buffer = slot.buffer
        self._blocks = self._layout.blocks[plan.position]
        if slot not in self._views or self._views[slot][0] is not self._buffer:
            self._views[slot] = self._buffer, {}
        if plan.mode is CopyMode.STAGED:
            self._stage()

    def copy(self) -> None:
        """Copy this rank's share."""
        for block in self._blocks:
            self._copy_block(block)
        self._tensors = []
        if position := self._layout.plan.position:
            self.slot.write(position * _FLAG_BYTES, self._commit.id.encode())

    def seal(self) -> None:
        """Wait for the helpers' shares, and seal the slot."""
        for helper, blocks in enumerate(self._layout.blocks[1:], start=1):
            while blocks and self.slot.fetch(helper * _FLAG_BYTES, _FLAG_BYTES) != self._commit.id.encode():
                if self._cancelled.wait(_POLL_SECONDS):
                    raise StateError(f"commit {self._commit.number} was left unfinished by a rank of this host")
        self.slot.seal()

    @property
    def offsets(self) -> list[int]:
        return self._layout.offsets

    def can_repeat(self) -> bool:
        """Whether the last part was all this rank's to copy, and all runs of the host's memory."""
        return self._layout.plan.copiers == 1 and len(self._runs) == len(self._blocks)

    def repeat(self, slot: Slot, seal: Seal) -> None:
        """All three steps, for a part with the same `source` as the last."""
        slot.open(seal, self._layout.nbytes, has_helpers=False)
        for runs in self._runs.values():
            self._copy_runs(runs, slot.buffer)
        slot.seal()

    def drop(self, slot: Slot) -> None:
        """Between commits: free a slot that it has filled."""
        slot.await_reader()
        self._views.pop(slot, None)
        if slot in self._pinned:
            accelerator.unpin(self._pinned.pop(slot), self._placement.device)
        slot.drop()

    def close(self, *, may_unpin: bool) -> None:
        """Stop waiting for helpers. Unpinning waits for the device, so it must be left out if that may hang."""
        self._cancelled.set()
        while may_unpin and self._pinned:
            accelerator.unpin(self._pinned.popitem()[1], self._placement.device)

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
        layout = self._layout
        if runs := self._runs.get(block.start) or self._find_runs(block):
            self._copy_runs(runs, self._buffer)
            return
        _, views = self._views[self.slot]
        for index in block.indices:
            if index not in views:
                views[index] = view(self._buffer, layout.offsets[index], layout.specs[index])
            copy_tensor(self._tensors[index], views[index], cold=layout.nbytes >= SIZES.cold)

    def _copy_runs(self, runs: list[tuple[int, int, int]], buffer: Tensor) -> None:
        base = buffer.data_ptr()
        is_cold = self._layout.nbytes >= SIZES.cold
        for offset, address, nbytes in runs:
            kernels.copy(base + offset, address, nbytes, is_cold)

    def _find_runs(self, block: Block) -> list[tuple[int, int, int]]:
        """Empty unless each of the block's tensors is a run of bytes."""
        tensors = [self._tensors[index] for index in block.indices]
        addresses = plain_addresses(tensors)
        if addresses is None:
            return []
        offsets = [self._layout.offsets[index] for index in block.indices]
        sizes = [self._layout.specs[index].nbytes for index in block.indices]
        runs = self._runs[block.start] = list(zip(offsets, addresses, sizes, strict=True))
        return runs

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
        old = self._pinned.get(self.slot)
        if old is not self._buffer:
            if old is not None:
                accelerator.unpin(old, self._placement.device)
            self._pinned[self.slot] = self._buffer
            accelerator.pin(self._buffer, self._placement.device)
