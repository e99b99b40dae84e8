"""Which samples each rank gets, and when."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash


class Position(NamedTuple):
    """The point that a loader has reached."""

    epoch: int = 0
    samples: int = 0  # in the finished global batches of this epoch
    micro_batches: int = 0  # handed out of the next one


@dataclass(frozen=True)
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
        """This rank's micro-batches of the global batch at `start`, as places in the order; empty for a stand-in."""
        count = self.shape(start)[-1]
        share = _part(self.span(start), self.rank, self.world_size)
        return [piece for number in range(count) if (piece := _part(share, number, count)) or self.pad]

    def tasks(self, position: Position) -> Iterator[Task]:
        epoch, first, skipped = position
        order = np.arange(self.size)
        if self.shuffle:  # RandomState, because numpy keeps its stream the same in every release
            np.random.RandomState(hash_words("order", self.seed, epoch)).shuffle(order)
        for start in self.steps(first):
            whole = self.span(start)
            pieces = self.cut(start)
            for done, piece in enumerate(pieces[skipped:], skipped + 1):
                places = piece or whole[:1]
                then = Position(epoch, whole.stop) if done == len(pieces) else Position(epoch, start, done)
                weight = len(piece) * self.world_size / len(whole)
                is_padded = self.pad and done > len(whole) // self.world_size
                yield Task(self.seed, order[places.start : places.stop].tolist(), weight, then, is_padded)
            skipped = 0


def _part(whole: range, number: int, count: int) -> range:
    """One of `count` consecutive parts, the larger ones first."""
    each, extra = divmod(len(whole), count)
    return whole[number * each + min(number, extra) :][: each + (number < extra)]


def hash_words(*key: object) -> tuple[int, ...]:
    return struct.unpack("<4I", xxhash.xxh3_128_digest(repr(key).encode()))
