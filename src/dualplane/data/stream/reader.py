"""Reading a rank's splits, a chunk at a time, in its own process or in workers."""

import random
import sys
import time
import traceback
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from dualplane import _torch
from dualplane.data.generators import Generators
from dualplane.data.order import hash_words
from dualplane.data.stream.merge import ShardStart, SplitNews, StreamPlan
from dualplane.data.stream.packing import pack
from dualplane.data.stream.shards import Shards
from dualplane.errors import StateError, raise_if_interruption

# What one chunk should cost: enough to make its overheads small, and too little to stall a step or to fill memory.
_CHUNK_SECONDS = 0.005
_SPLIT_SECONDS = 0.0003  # more for each split, whose generators have to be swapped in
_CHUNK_BYTES = 16 << 20


class Opening(NamedTuple):
    """Where a rank begins to read."""

    number: int  # It tells a persistent worker that the reading has begun anew.
    plan: StreamPlan
    epoch: int
    places: dict[int, tuple[int, int]]  # each split's finished shards, and its offset in the next


class SplitReader:
    """One split's samples, from a place in it on.

    Each shard draws from generators that are seeded when it is opened, and that no other shard draws from in between.
    Its shuffle buffer is emptied before the next one is opened. So a shard's samples depend on nothing before it.
    """

    def __init__(self, shards: Shards, dealt: list[int], opening: Opening, split: int, generators: Generators) -> None:
        self._shards = shards
        self._dealt = dealt
        self._opening = opening
        self._split = split
        self._generators = generators
        self._finished, self._skipped = opening.places[split]
        self._samples: Iterator[Any] | None = None  # of the open shard
        self._states: list[Any] = []  # of the generators, as that shard has left them
        self.count = 0  # the samples read so far

    def read(self, until: int) -> tuple[list[Any], SplitNews]:
        """Read on until `count` has that value, or the split ends or fails. The caller restores the generators."""
        samples: list[Any] = []
        starts: list[ShardStart] = []
        failure = ""
        try:
            self._fill(samples, starts, until - self.count)
        except Exception as error:
            raise_if_interruption(error)
            failure = traceback.format_exc()
        self.count += len(samples)
        is_over = failure or self._finished == len(self._dealt)
        return samples, SplitNews(self._split, starts, self.count if is_over else None, failure)

    def _fill(self, samples: list[Any], starts: list[ShardStart], wanted: int) -> None:
        if self._samples is not None:
            self._generators.set_states(self._states)
        while self._finished < len(self._dealt):
            if self._samples is None:
                self._samples = self._open(self._dealt[self._finished])
            samples.extend(islice(self._samples, wanted - len(samples)))
            if len(samples) == wanted:
                self._states = self._generators.get_states()
                return
            self._samples = None
            self._finished += 1
            starts.append((self.count + len(samples), self._finished))

    def _open(self, index: int) -> Iterator[Any]:
        _, plan, epoch, _ = self._opening
        self._generators.seed(("shard", index))
        samples = self._shards.open(index, epoch)
        if plan.shuffle_buffer > 1:
            samples = _shuffled(samples, plan.split_buffer(), hash_words("buffer", plan.seed, epoch, index)[0])
        if self._skipped and not deque(islice(samples, self._skipped - 1, self._skipped), 1):
            raise StateError(f"It has changed: it had at least {self._skipped} samples, and now has fewer.")
        self._skipped = 0
        return samples


class Chunks:
    """A dataset of chunks. Given an opening and a count, a process reads each of its splits up to that count."""

    def __init__(self, shards: Shards) -> None:
        self.dataset = shards.read
        self._shards = shards
        self._number: int | None = None
        self._generators: Generators | None = None
        self._readers: list[SplitReader] = []

    def __getitem__(self, request: tuple[Opening, int]) -> tuple[Any, float]:
        """The samples and the news of each split, packed if in a worker; and the cost of one more sample of each."""
        opening, until = request
        worker = get_worker_info()
        with _torch.outside_worker():  # A reader that knew of the workers would read only a part of its shard.
            if opening.number == self._number:
                parts, cost = self._read(until)
            else:
                splits = list(opening.places)[worker.id :: worker.num_workers] if worker else list(opening.places)
                found = self._open(opening, splits)
                parts, cost = self._read(until)
                if len(self._find_generators(opening)) != len(found):  # The first samples have made some.
                    self._open(opening, splits)
                    parts, cost = self._read(until)
        return pack(parts) if worker else parts, cost

    def _find_generators(self, opening: Opening) -> Generators:
        return Generators(opening.plan.seed, opening.epoch, self._shards.holders())

    def _open(self, opening: Opening, splits: list[int]) -> Generators:
        dealt = opening.plan.deal(opening.epoch)
        generators = self._generators = self._find_generators(opening)
        self._readers = [SplitReader(self._shards, dealt[split], opening, split, generators) for split in splits]
        self._number = opening.number
        return generators

    def _read(self, until: int) -> tuple[list[tuple[list[Any], SplitNews]], float]:
        if not self._readers or self._generators is None:
            return [], 0.0
        start = time.perf_counter()
        with self._generators.restored():
            parts = [reader.read(until) for reader in self._readers]
        seconds = time.perf_counter() - start
        self._readers = [reader for reader, (_, news) in zip(self._readers, parts, strict=True) if news.length is None]
        longest = max((samples for samples, _ in parts), key=len)
        if not longest:
            return parts, 0.0
        time_cost = seconds / len(longest) / (_CHUNK_SECONDS + _SPLIT_SECONDS * len(parts))
        return parts, max(time_cost, _size_of(longest[-1]) * len(parts) / _CHUNK_BYTES)


def _shuffled(samples: Iterator[Any], size: int, seed: int) -> Iterator[Any]:
    """Each sample takes the place of a random one in a buffer. It uses only `random()`, which Python keeps the same."""
    draw = random.Random(seed).random
    buffer = list(islice(samples, size))

    def exchange(sample: Any) -> Any:
        at = int(draw() * size)
        taken = buffer[at]
        buffer[at] = sample
        return taken

    rest = map(lambda held: sorted(held, key=lambda _: draw()), [buffer])  # noqa: C417 (once the shard has ended)
    return chain(map(exchange, samples if len(buffer) == size else ()), chain.from_iterable(rest))


def _size_of(value: Any, depth: int = 4) -> int:
    """A quick guess at a sample's bytes."""
    if isinstance(value, list | tuple | Mapping) and depth:
        few = list(islice(value.values() if isinstance(value, Mapping) else value, 8))
        return sum(_size_of(item, depth - 1) for item in few) * len(value) // max(len(few), 1)
    if hasattr(type(value), "nbytes") and not getattr(value, "is_sparse", False):
        return int(value.nbytes)
    attributes = getattr(value, "__dict__", None)
    return _size_of(attributes, depth - 1) if attributes and depth else sys.getsizeof(value)
