"""Where each tensor lies in a slot, and which of the host's ranks copies it there."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from dualplane.codec import Spec
from dualplane.elastic.snapshot import aligned

BLOCK_BYTES = 8 << 20
SMALL_BYTES = 64 << 10  # Not worth sharing.
RECEIPT_BYTES = 16


class Block(NamedTuple):
    """A run of tensors that one rank copies."""

    start: int
    stop: int
    indices: tuple[int, ...]
    on_device: bool
    copier: int  # 0 is the host's lowest rank.


class SlotLayout:
    """Shared blocks come first, so their places depend only on the replicas, which every copier knows.

    The slot begins with a receipt for each copier. `alike` are the indices of the tensors that all copiers have alike.
    """

    def __init__(self, specs: Sequence[Spec], alike: Sequence[int], copiers: int, share_device: bool) -> None:
        self.key = (list(specs), alike, copiers, share_device)
        self.specs = specs
        self.offsets = [0] * len(specs)
        self.blocks: list[Block] = []
        shared = [index for index in alike if copiers > 1 and specs[index].on_device == share_device]
        runs = self._cut(shared)
        self.nbytes = aligned(RECEIPT_BYTES * copiers)
        total, done = sum(specs[index].nbytes for index in shared), 0
        for run in runs:
            size = sum(specs[index].nbytes for index in run)
            self._place(run, copier=int(copiers * (done + size / 2) / total))
            done += size
        rest = sorted(set(range(len(specs))) - set(shared))
        for on_device in (True, False):
            for run in self._cut([index for index in rest if specs[index].on_device == on_device]):
                self._place(run, copier=0)

    def _cut(self, indices: list[int]) -> list[list[int]]:
        runs: list[list[int]] = []
        size = BLOCK_BYTES
        for index in indices:
            if size >= BLOCK_BYTES:
                runs.append([])
                size = 0
            runs[-1].append(index)
            size += self.specs[index].nbytes
        return runs

    def _place(self, run: list[int], copier: int) -> None:
        start = self.nbytes
        for index in run:
            self.offsets[index] = self.nbytes
            self.nbytes += aligned(self.specs[index].nbytes)
        self.blocks.append(Block(start, self.nbytes, tuple(run), self.specs[run[0]].on_device, copier))


def is_worth_sharing(specs: Sequence[Spec]) -> bool:
    return sum(spec.nbytes for spec in specs) >= 2 * BLOCK_BYTES
