"""Where each tensor lies in a slot, and which of the host's ranks copies it there."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dualplane.codec import Spec
from dualplane.elastic.snapshot import aligned, batches

BLOCK_BYTES = 8 << 20
SMALL_BYTES = 64 << 10  # Not worth sharing.
DONE_FLAG_BYTES = 16


class CopyMode(enum.Enum):
    """The way that a commit's tensors take to their slots."""

    HOST = enum.auto()  # No rank has any on a GPU.
    STAGED = enum.auto()  # They are set aside on the GPU, and copied from there behind the next step.
    BLOCKING = enum.auto()  # The GPU has no room for that, so `commit` waits for it, and for the copy.


class CopyPlan(NamedTuple):
    """The way that one slot is filled. Its `ranks` split the GPU's large tensors, or in HOST mode the host's."""

    mode: CopyMode
    ranks: Sequence[int] = ()  # The first opens and seals the slot. With none, it copies everything.
    alike: Sequence[int] = ()  # The indices of the large tensors that are the same on all of them.


class Block(NamedTuple):
    """A run of tensors that one rank copies."""

    start: int
    stop: int
    indices: list[int]
    on_device: bool
    copier: int  # A position in `CopyPlan.ranks`.


class SlotLayout:
    """The contents of a slot: a done flag for each copier, the shared blocks, and then the other blocks.

    In that order, the places of the shared blocks depend only on the replicas, which every copier knows.
    """

    def __init__(self, specs: list[Spec], plan: CopyPlan) -> None:
        self.specs = specs
        self.plan = plan
        self.offsets = [0] * len(specs)
        self.blocks: list[Block] = []
        copiers = len(plan.ranks) or 1
        self.nbytes = aligned(DONE_FLAG_BYTES * copiers)
        shares_device = plan.mode is not CopyMode.HOST
        shared = [index for index in plan.alike if copiers > 1 and specs[index].on_device == shares_device]
        total = sum(specs[index].nbytes for index in shared)
        done = 0
        for run in self._cut(shared):
            size = sum(specs[index].nbytes for index in run)
            self._place(run, copier=int(copiers * (done + size / 2) / total))
            done += size
        rest = sorted(set(range(len(specs))) - set(shared))
        for on_device in (True, False):
            for run in self._cut([index for index in rest if specs[index].on_device == on_device]):
                self._place(run, copier=0)

    def _cut(self, indices: list[int]) -> Iterator[list[int]]:
        return batches(indices, (self.specs[index].nbytes for index in indices), BLOCK_BYTES)

    def _place(self, run: list[int], copier: int) -> None:
        start = self.nbytes
        for index in run:
            self.offsets[index] = self.nbytes
            self.nbytes += aligned(self.specs[index].nbytes)
        self.blocks.append(Block(start, self.nbytes, run, self.specs[run[0]].on_device, copier))
