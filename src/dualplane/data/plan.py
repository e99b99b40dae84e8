"""Which samples each rank gets, and when."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from dualplane.data.order import LARGEST_TABLE, LazyShuffle, Order, shuffled_table

_BLOCK_STEPS = 128
_BLOCK_SAMPLES = 8192


class Position(NamedTuple):
    """The point that a loader has reached."""

    epoch: int = 0
    samples: int = 0  # in the finished global batches of this epoch
    micro_batches: int = 0  # handed out of the next one


@dataclass
class Task:
    """One batch for a worker to load, and what handing it out will mean."""

    seed: int
    indices: list[int]
    weight: float
    then: Position
    is_padded: bool  # whether some rank gets a stand-in at this point


@dataclass(frozen=True)
class BatchPlan:
    """The arithmetic that says which samples this rank gets, and when."""

    size: int
    global_batch_size: int
    max_batch_size: int | None
    shuffle: bool
    seed: int
    drop_last: bool
    pad: bool
    rank: int
    world_size: int
    table_epoch: int | None = None  # one that a saved state began with a shuffled table, and that has to end with it

    def steps(self, start: int) -> range:
        """Where each global batch from `start` on begins in the epoch's order."""
        fewest = self.global_batch_size if self.drop_last else 1
        return range(start, self.size - fewest + 1, self.global_batch_size)

    def span(self, start: int) -> range:
        return range(start, min(start + self.global_batch_size, self.size))

    def shape(self, start: int) -> list[int]:
        """All that fixes how the global batch at `start` is cut: the ranks, the samples and the micro-batches."""
        whole = self.span(start)
        largest_share = len(_part(whole, 0, self.world_size))
        return [self.world_size, len(whole), -(-largest_share // (self.max_batch_size or largest_share))]

    def is_at_end(self, position: Position) -> bool:
        """Whether the epoch has no batch left for this rank. If the next step has none, no later one has."""
        return not self.steps(position.samples) or len(self.cut(position.samples)) <= position.micro_batches

    def cut(self, start: int) -> list[range]:
        """This rank's micro-batches of the global batch at `start`, as offsets in it; empty for a stand-in."""
        _, samples, count = self.shape(start)
        share = _part(range(samples), self.rank, self.world_size)
        return [piece for number in range(count) if (piece := _part(share, number, count)) or self.pad]

    def is_lazy(self, epoch: int) -> bool:
        """Whether that epoch's order is computed as it is needed, and not shuffled beforehand."""
        return self.shuffle and self.size > LARGEST_TABLE and epoch != self.table_epoch

    def order(self, epoch: int) -> Order:
        if not self.shuffle:
            return np.asarray
        return (LazyShuffle if self.is_lazy(epoch) else shuffled_table)(self.size, self.seed, epoch)

    def tasks(self, position: Position) -> Iterator[Task]:
        """The rest of the epoch, worked out a block of steps at a time to spread the cost of numpy's calls."""
        epoch, first, skipped = position
        steps = self.steps(first)
        if not steps:
            return iter(())
        order = self.order(epoch)
        length = max(1, min(_BLOCK_STEPS, _BLOCK_SAMPLES * self.world_size // self.global_batch_size))
        blocks = map(lambda at: self._block(order, epoch, steps[at : at + length]), range(0, len(steps), length))  # noqa: C417
        return islice(chain.from_iterable(blocks), min(skipped, len(self.cut(first))), None)

    def _block(self, order: Order, epoch: int, steps: range) -> list[Task]:
        samples = len(self.span(steps[0]))
        if len(self.span(steps[-1])) != samples:  # The epoch's last step is short, and so is cut otherwise.
            return self._block(order, epoch, steps[:-1]) + self._block(order, epoch, steps[-1:])
        pieces = self.cut(steps[0])
        offsets = [offset for piece in pieces for offset in piece or [0]]  # A stand-in is the step's first sample.
        places = np.add.outer(np.array(steps, np.int64), np.array(offsets, np.int64))
        tasks = []
        for start, indices in zip(steps, map(iter, order(places).tolist()), strict=True):
            for done, piece in enumerate(pieces, 1):
                then = Position(epoch, start + samples) if done == len(pieces) else Position(epoch, start, done)
                weight = len(piece) * self.world_size / samples
                is_padded = self.pad and done > samples // self.world_size
                tasks.append(Task(self.seed, list(islice(indices, len(piece) or 1)), weight, then, is_padded))
        return tasks


def _part(whole: range, number: int, count: int) -> range:
    """One of `count` consecutive parts, the larger ones first."""
    each, extra = divmod(len(whole), count)
    return whole[number * each + min(number, extra) :][: each + (number < extra)]
