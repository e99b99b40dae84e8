"""The order of a stream's samples: one of each split in turn. Saved positions refer to it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dualplane.data.order import Places, shuffled_table
from dualplane.data.plan import Position, StepPlan

_SMALLEST_BUFFER = 16

# A split's count of samples, since reading began, at which a shard begins; and that shard's number in the split.
ShardStart = tuple[int, int]


class Bookmark(NamedTuple):
    """Where the next sample of each split lies."""

    turn: int  # the split that gives the next sample, unless it is dry
    finished: list[int]  # each split's finished shards
    offsets: list[int]  # the samples that it has given of its next one


class SplitNews(NamedTuple):
    """What a rank has found in one of its splits, and tells the others."""

    split: int
    starts: list[ShardStart]
    length: int | None = None  # its samples since reading began, once it has ended or failed
    failure: str = ""  # a traceback


@dataclass(frozen=True, kw_only=True)
class StreamPlan(StepPlan):
    """The plan that deals shards to splits, and cuts their merged samples into global batches."""

    shards: int
    splits: int
    global_batch_size: int
    shuffle_buffer: int

    def deal(self, epoch: int) -> list[list[int]]:
        """Each split's shards."""
        order = np.arange(self.shards)
        if self.shuffle_buffer:
            order = shuffled_table(self.shards, self.seed, epoch)(order)
        return [order[split :: self.splits].tolist() for split in range(self.splits)]

    def shard_counts(self) -> list[int]:
        return [len(range(split, self.shards, self.splits)) for split in range(self.splits)]

    def split_buffer(self) -> int:
        """One split's part of the shuffle buffer."""
        return max(-(-self.shuffle_buffer // self.splits), min(self.shuffle_buffer, _SMALLEST_BUFFER))

    def bookmark(self, position: Position) -> Bookmark:
        return position.locate() if position.locate else Bookmark(0, [0] * self.splits, [0] * self.splits)

    def is_at_end(self, position: Position) -> bool:
        return self.bookmark(position).finished == self.shard_counts()

    def shape(self, position: Position) -> list[int]:
        return [self.world_size, self.global_batch_size, self.micro_batches(self.global_batch_size)]


class Stretch(NamedTuple):
    """Some consecutive steps. It holds no samples, so a position may refer to it."""

    order: Places  # the split of each sample
    given: Places  # each split's samples before these steps
    starts: list[list[ShardStart]]

    def bookmark(self, samples: int) -> Bookmark:
        """The bookmark after so many of its samples."""
        given = self.given + np.bincount(self.order[:samples], minlength=len(self.given))
        bookmark = Bookmark(int(self.order[samples - 1] + 1) % len(given), [], [])
        for split, count in enumerate(given.tolist()):
            finished, offset = self.place(split, count)
            bookmark.finished.append(finished)
            bookmark.offsets.append(offset)
        return bookmark

    def place(self, split: int, count: int) -> tuple[int, int]:
        """The number of the shard that has the split's sample after `count` others, and that sample's offset."""
        for start, number in reversed(self.starts[split]):
            if start <= count:
                return number, count - start
        raise AssertionError("a split's first start is never ahead")


class Merge:
    """What all ranks know of the splits, from a bookmark on, and the steps that follow from it."""

    def __init__(self, plan: StreamPlan, bookmark: Bookmark) -> None:
        self._batch_size = plan.global_batch_size
        self._turn = bookmark.turn
        self._starts = [[(-offset, number)] for number, offset in zip(*bookmark[1:], strict=True)]
        self._given = np.zeros(plan.splits, np.int64)
        self._lengths = np.zeros(plan.splits, np.int64)  # of those that have ended or failed
        self._ended = np.equal(bookmark.finished, plan.shard_counts())
        self._open = ~self._ended
        self.blocker: int | None = None  # the split that kept the latest stretch from being longer

    def open_splits(self) -> int:
        return int(self._open.sum())

    def quota(self) -> int:
        """The most that a step takes from one split, as long as no other runs dry."""
        return -(-self._batch_size // max(self.open_splits(), 1))

    def wanted(self) -> int:
        """How far the open splits must be read for one more step."""
        return int(self._given.max()) + 2 * self.quota() + 1

    def last_shard(self, split: int) -> int:
        return self._starts[split][-1][1]

    def learn(self, news: SplitNews) -> None:
        split = news.split
        starts = self._starts[split] + news.starts
        passed = sum(start <= self._given[split] for start, _ in starts)
        self._starts[split] = starts[passed - 1 :]  # a new list, since earlier stretches hold the old one
        if news.length is not None:
            self._lengths[split] = news.length
            self._open[split] = False
            self._ended[split] = not news.failure

    def advance(self, known: int) -> Stretch:
        """The next steps, if every open split has been read to `known` samples. There may be none.

        One sample of each open split is held back, to know whether its shard has more. So is one step, so that a state
        which is saved just before a step fails already says which shard is unreadable.
        """
        ready = np.where(self._open, known - 1, self._lengths) - self._given
        splits = np.roll(np.arange(len(ready)), -self._turn)
        splits = splits[(ready[splits] > 0) | ~self._ended[splits]]
        ready = ready[splits]
        unfinished = np.flatnonzero(~self._ended[splits])
        if len(unfinished):
            column = unfinished[ready[unfinished].argmin()]
            self.blocker = int(splits[column])
            ready = np.minimum(ready, ready[column] + (np.arange(len(splits)) < column))
            steps = int(ready.sum()) // self._batch_size - int(self._open[self.blocker])
            samples = max(steps, 0) * self._batch_size
        else:
            self.blocker = None
            samples = int(ready.sum())
        turns = np.arange(ready.max(initial=0))[:, None] < ready
        order = np.broadcast_to(splits, turns.shape)[turns][:samples]
        stretch = Stretch(order, self._given, list(self._starts))
        if samples:
            self._given = self._given + np.bincount(order, minlength=len(self._given))
            self._turn = int(order[-1] + 1) % len(self._given)
        return stretch
