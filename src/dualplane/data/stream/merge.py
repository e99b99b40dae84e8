"""The order of a stream's samples: one of each split in turn. Saved positions refer to it."""

from dataclasses import dataclass
from itertools import chain, filterfalse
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
        return [self.world_size, self.global_batch_size, self.max_batch_size or 0]


class Stretch(NamedTuple):
    """Some consecutive steps: a sample of each of `splits` in turn, while it has any left of its `counts`.

    It holds no samples, so a position may refer to it.
    """

    splits: list[int]
    counts: list[int]
    given: list[int]  # by split, the samples before these steps
    starts: list[list[ShardStart]]  # by split

    def order(self) -> Places:
        """The split of each sample."""
        turns = np.arange(max(self.counts))[:, None] < self.counts
        order: Places = np.broadcast_to(self.splits, turns.shape)[turns]
        return order

    def first(self, samples: int) -> tuple["Stretch", int]:
        """The stretch of just so many samples, and the split whose turn it is then."""
        turns = 0
        live = len(self.counts)
        for count in sorted(self.counts):
            if (count - turns) * live >= samples:
                break
            samples -= (count - turns) * live
            turns = count
            live -= 1
        more, last = divmod(samples - 1, live)
        turns += more
        counts = [min(count, turns) for count in self.counts]
        in_last_turn = [at for at, count in enumerate(self.counts) if count > turns][: last + 1]
        for at in in_last_turn:
            counts[at] += 1
        return self._replace(counts=counts), (self.splits[in_last_turn[-1]] + 1) % len(self.given)

    def given_after(self) -> list[int]:
        given = self.given.copy()
        for split, count in zip(self.splits, self.counts, strict=True):
            given[split] += count
        return given

    def bookmark(self, samples: int) -> Bookmark:
        """The bookmark after so many of its samples."""
        first, turn = self.first(samples)
        places = [self.place(split, count) for split, count in enumerate(first.given_after())]
        return Bookmark(turn, [number for number, _ in places], [offset for _, offset in places])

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
        self._given = [0] * plan.splits
        self._ended = {split for split, count in enumerate(plan.shard_counts()) if bookmark.finished[split] == count}
        self._lengths = dict.fromkeys(self._ended, 0)  # of those that have ended or failed. The others are open.
        self.blocker: int | None = None  # the split that kept the latest stretch from being longer

    def open_splits(self) -> int:
        return len(self._given) - len(self._lengths)

    def quota(self) -> int:
        """The most that a step takes from one split, as long as no other runs dry."""
        return -(-self._batch_size // max(self.open_splits(), 1))

    def wanted(self) -> int:
        """How far the open splits must be read for one more step."""
        return max(self._given) + 2 * self.quota() + 1

    def last_shard(self, split: int) -> int:
        return self._starts[split][-1][1]

    def learn(self, news: SplitNews) -> None:
        split = news.split
        starts = self._starts[split] + news.starts
        passed = sum(start <= self._given[split] for start, _ in starts)
        self._starts[split] = starts[passed - 1 :]  # a new list, since earlier stretches hold the old one
        if news.length is not None:
            self._lengths[split] = news.length
            if not news.failure:
                self._ended.add(split)

    def advance(self, known: int) -> Stretch | None:
        """The next steps, if there are any once every open split has been read to `known` samples.

        One sample of each open split is held back, to know whether its shard has more. So is one step, so that a state
        which is saved just before a step fails already says which shard is unreadable.
        """
        ready = [self._lengths.get(split, known - 1) - given for split, given in enumerate(self._given)]
        in_turn = chain(range(self._turn, len(ready)), range(self._turn))
        splits = [split for split in in_turn if ready[split] or split not in self._ended]
        counts = [ready[split] for split in splits]
        self.blocker = min(filterfalse(self._ended.__contains__, splits), key=ready.__getitem__, default=None)
        if self.blocker is None:
            samples = sum(counts)
        else:
            column = splits.index(self.blocker)
            counts = [min(count, ready[self.blocker] + (at < column)) for at, count in enumerate(counts)]
            steps = sum(counts) // self._batch_size - (self.blocker not in self._lengths)
            samples = steps * self._batch_size
        if samples <= 0:
            return None
        stretch, self._turn = Stretch(splits, counts, self._given, list(self._starts)).first(samples)
        self._given = stretch.given_after()
        return stretch
