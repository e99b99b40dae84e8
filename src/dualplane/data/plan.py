"""Which samples each rank gets, and when."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

import numpy as np

from dualplane.data.order import LARGEST_TABLE, LazyShuffle, Order, shuffled_table

_BLOCK_STEPS = 128
_BLOCK_SAMPLES = 8192

_Whole = TypeVar("_Whole", range, list[Any])


class Position(NamedTuple):
    """The point that a loader has reached."""

    epoch: int = 0
    samples: int = 0  # in the finished global batches of this epoch
    micro_batches: int = 0  # handed out of the next one
    locate: Any = None  # a stream's function that says where `samples` lies in its shards; None at an epoch's start


@dataclass
class Task:
    """One batch to load, and what handing it out will mean."""

    seed: int
    indices: list[Any]  # A stream's are the samples themselves, until they are collated.
    weight: float
    start: int  # where its global batch begins in the epoch
    then: Position
    is_stand_in: bool
    is_padded: bool  # whether some rank gets a stand-in at this point


Loaded = tuple[Task, Any]  # a task and its batch


@dataclass(frozen=True, kw_only=True)
class StepPlan(ABC):
    """What the plans of all loaders have in common: how a rank's share of a step is cut into batches."""

    seed: int
    max_batch_size: int | None
    rank: int
    world_size: int
    pad: bool = True

    @abstractmethod
    def is_at_end(self, position: Position) -> bool:
        """Whether the epoch is known to have no batch left for this rank."""

    @abstractmethod
    def shape(self, position: Position) -> list[int]:
        """All that fixes how the step at `position` is cut. Empty if there is none."""

    def micro_batches(self, samples: int) -> int:
        """Into how many every rank cuts its share of a global batch of this size."""
        return -(-samples // (self.world_size * self.max_batch_size)) if self.max_batch_size else 1

    def cut(self, share: _Whole, samples: int) -> list[_Whole]:
        """This rank's micro-batches of a global batch of this size. A stand-in's is empty."""
        count = self.micro_batches(samples)
        pieces = [share] if count == 1 else [part_of(share, number, count) for number in range(count)]
        return pieces if self.pad else [piece for piece in pieces if piece]

    def step(self, start: Position, end: Position, pieces: list[list[Any]], stand_in: Any) -> list[Task]:
        """The tasks for the micro-batches of the step that leads from `start` to `end`."""
        samples = end.samples - start.samples
        tasks = []
        for done, piece in enumerate(pieces, 1):
            then = end if done == len(pieces) else Position(start.epoch, start.samples, done, start.locate)
            weight = len(piece) * self.world_size / samples
            is_padded = self.pad and done > samples // self.world_size
            tasks.append(Task(self.seed, piece or [stand_in], weight, start.samples, then, not piece, is_padded))
        return tasks


@dataclass(frozen=True, kw_only=True)
class IndexPlan(StepPlan):
    """A plan over a map-style dataset, in which a rank's share is a consecutive part of each global batch."""

    size: int

    @abstractmethod
    def length(self, epoch: int) -> int:
        """The batches that this rank gets in that epoch."""

    @abstractmethod
    def tasks(self, position: Position) -> Iterator[Task]:
        """The rest of the epoch."""

    def offsets(self, samples: int) -> list[range]:
        """This rank's micro-batches, as places in a global batch of this size."""
        return self.cut(part_of(range(samples), self.rank, self.world_size), samples)


@dataclass(frozen=True, kw_only=True)
class BatchPlan(IndexPlan):
    """The plan that cuts a permutation of the dataset into global batches of one size."""

    global_batch_size: int
    shuffle: bool
    drop_last: bool
    table_epoch: int | None = None  # one that a saved state began with a shuffled table, and that has to end with it

    def steps(self, start: int) -> range:
        """Where each global batch from `start` on begins in the epoch's order."""
        fewest = self.global_batch_size if self.drop_last else 1
        return range(start, self.size - fewest + 1, self.global_batch_size)

    def samples_at(self, start: int) -> int:
        return min(self.global_batch_size, self.size - start)

    def shape(self, position: Position) -> list[int]:
        samples = self.samples_at(position.samples)
        return [self.world_size, samples, self.micro_batches(samples)] if self.steps(position.samples) else []

    def is_at_end(self, position: Position) -> bool:
        """If the next step has no batch for this rank, no later one has."""
        return not self.steps(position.samples) or self._batches_at(position.samples) <= position.micro_batches

    def length(self, epoch: int) -> int:
        steps = self.steps(0)
        return (len(steps) - 1) * self._batches_at(steps[0]) + self._batches_at(steps[-1]) if steps else 0

    def is_lazy(self, epoch: int) -> bool:
        """Whether that epoch's order is computed as it is needed, and not shuffled beforehand."""
        return self.shuffle and self.size > LARGEST_TABLE and epoch != self.table_epoch

    def order(self, epoch: int) -> Order:
        if not self.shuffle:
            return np.asarray
        return (LazyShuffle if self.is_lazy(epoch) else shuffled_table)(self.size, self.seed, epoch)

    def tasks(self, position: Position) -> Iterator[Task]:
        """The rest of the epoch, worked out a block of steps at a time to spread the cost of numpy's calls."""
        epoch, first, skipped, _ = position
        steps = self.steps(first)
        if not steps:
            return iter(())
        order = self.order(epoch)
        length = max(1, min(_BLOCK_STEPS, _BLOCK_SAMPLES * self.world_size // self.global_batch_size))
        blocks = map(lambda at: self._block(order, epoch, steps[at : at + length]), range(0, len(steps), length))  # noqa: C417
        return islice(chain.from_iterable(blocks), min(skipped, self._batches_at(first)), None)

    def _batches_at(self, start: int) -> int:
        return len(self.offsets(self.samples_at(start)))

    def _block(self, order: Order, epoch: int, steps: range) -> list[Task]:
        samples = self.samples_at(steps[0])
        if self.samples_at(steps[-1]) != samples:  # The epoch's last step is short, and so is cut otherwise.
            return self._block(order, epoch, steps[:-1]) + self._block(order, epoch, steps[-1:])
        pieces = self.offsets(samples)
        offsets = [0, *chain.from_iterable(pieces)]  # A stand-in is the step's first sample.
        places = np.add.outer(np.array(steps, np.int64), np.array(offsets, np.int64))
        tasks = []
        then = Position(epoch, steps[0])
        for indices in map(iter, order(places).tolist()):
            start = then
            then = Position(epoch, start.samples + samples)
            stand_in = next(indices)
            tasks += self.step(start, then, [list(islice(indices, len(piece))) for piece in pieces], stand_in)
        return tasks


def part_of(whole: _Whole, number: int, count: int) -> _Whole:
    """One of `count` consecutive parts, the larger ones first."""
    each, extra = divmod(len(whole), count)
    start = number * each + min(number, extra)
    return whole[start : start + each + (number < extra)]
