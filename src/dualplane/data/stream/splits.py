"""The samples that a rank has read of its own splits, and holds until a step takes them."""

import itertools
import sys
from collections import deque
from collections.abc import Iterator
from typing import Any

from dualplane.data.fetcher import Fetcher
from dualplane.data.stream.merge import Stretch
from dualplane.data.stream.pickling import unpack
from dualplane.data.stream.reader import Opening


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
