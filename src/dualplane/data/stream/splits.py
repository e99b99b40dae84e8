"""The samples that a rank holds: those of its own splits, and those of others that it has to read itself."""

import itertools
import sys
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from dualplane.context import CommContext
from dualplane.data.fetcher import Fetcher
from dualplane.data.generators import Generators
from dualplane.data.lockstep import peer_failure
from dualplane.data.order import Places
from dualplane.data.stream.merge import Stretch
from dualplane.data.stream.packing import unpack
from dualplane.data.stream.reader import Opening, SplitReader
from dualplane.data.stream.shards import Shards

_SKIPPED_AT_ONCE = 64


class _Requests:
    """The endless tasks of a rank's workers. Each in turn is asked to read `stride` more samples of each split."""

    def __init__(self, opening: Opening, workers: int) -> None:
        self._opening = opening
        self._turns = itertools.cycle(range(workers))
        self.until: deque[int] = deque()  # for each round of requests whose chunks have not been taken
        self._latest = 0
        self.stride = 1

    def __iter__(self) -> "_Requests":
        return self

    def __next__(self) -> tuple[Opening, int]:
        if next(self._turns) == 0:
            self._latest += self.stride
            self.until.append(self._latest)
        return self._opening, self._latest


class OwnSplits:
    """The samples that this rank has read, and that no step has taken yet."""

    def __init__(self, fetcher: Fetcher, opening: Opening) -> None:
        self._fetcher = fetcher
        self._requests = _Requests(opening, fetcher.workers or 1)
        self._chunks: Iterator[Any] | None = None
        self._buffers: dict[int, list[Any]] = {split: [] for split in opening.places}
        self._open = set(opening.places)
        self._known = 0

    def read(self, wanted: int, stride: int) -> list[Any]:
        """Read until each open split has given `wanted` samples. Returns how many each has, the cost, and the news."""
        self._requests.stride = stride
        costs = [0.0]
        news = []
        while self._open and self._known < wanted:
            if self._chunks is None:
                self._chunks = self._fetcher.fetch(self._requests)
            for _ in range(self._fetcher.workers or 1):
                parts, cost = next(self._chunks)
                costs.append(cost)
                for samples, one in unpack(parts) if self._fetcher.workers else parts:
                    self._buffers[one.split].extend(samples)
                    if one.length is not None:
                        self._open.remove(one.split)
                    if one.starts or one.length is not None:
                        news.append(list(one))
            self._known = self._requests.until.popleft()
        if not self._open:
            self.close()
        return [self._known if self._open else sys.maxsize, max(costs), news]

    def take(self, stretch: Stretch) -> list[Any]:
        """This rank's samples of the stretch, in its order."""
        own = [(self._buffers.get(split), count) for split, count in zip(stretch.splits, stretch.counts, strict=True)]
        live = [(buffer, count) for buffer, count in own if buffer is not None]
        samples: list[Any] = [None] * sum(count for _, count in live)
        start = turns = 0
        for length in sorted({count for _, count in live}):  # The same splits take part in each turn up to there.
            end = start + (length - turns) * len(live)
            for at, (buffer, count) in enumerate(live, start):
                samples[at : end : len(live)] = buffer[turns:length]
                if count == length:
                    del buffer[:count]
            live = [(buffer, count) for buffer, count in live if count > length]
            start = end
            turns = length
        return samples

    def close(self) -> None:
        self._chunks = None


class OtherSplits:
    """Readers of other ranks' splits, for samples that cannot be sent."""

    def __init__(self, ctx: CommContext, shards: Shards, opening: Opening) -> None:
        self._ctx = ctx
        self._shards = shards
        self._opening = opening
        self._dealt = opening.plan.deal(opening.epoch)
        self._generators = Generators(opening.plan.seed, opening.epoch, shards.holders())
        self._readers: dict[int, tuple[int, int, SplitReader]] = {}  # each with its shard's number and its first offset

    def read(self, stretch: Stretch, order: Places, places: Places) -> list[list[Any]]:
        """The samples at these places, by the rank that would have sent them. It is collective."""
        parcels: list[list[Any]] = [[] for _ in range(self._ctx.world_size)]
        failure = ""
        with self._generators.restored():
            for place in places.tolist():
                split = int(order[place])
                count = stretch.given[split] + int(np.count_nonzero(order[:place] == split))
                number, offset = stretch.place(split, count)
                samples, failure = self._read_one(split, number, offset)
                if failure:
                    failure = f"{self._shards.name(self._dealt[split][number])}: {failure}"
                    break
                parcels[split % len(parcels)] += samples
        if any(failures := self._ctx.all_gather(failure)):
            raise peer_failure("read a shard", failures)
        return parcels

    def _read_one(self, split: int, number: int, offset: int) -> tuple[list[Any], str]:
        if split not in self._readers or self._readers[split][0] != number:
            opening = self._opening._replace(places={split: (number, offset)})
            reader = SplitReader(self._shards, self._dealt[split][: number + 1], opening, split)
            self._readers[split] = number, offset, reader
        _, first, reader = self._readers[split]
        while True:
            samples, news = reader.read(min(offset - first + 1, reader.count + _SKIPPED_AT_ONCE), self._generators)
            if news.length is not None:
                return [], news.failure or "It has fewer samples than another rank has read."
            if first + reader.count > offset:
                return samples[-1:], ""
