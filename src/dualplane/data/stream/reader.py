"""Reading a rank's splits, a chunk at a time, in its own process or in workers."""

import random
import sys
import time
import traceback
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import get_worker_info

from dualplane import _torch
from dualplane.data.generators import Generators
from dualplane.data.order import hash_words
from dualplane.data.stream.merge import ShardStart, SplitNews, StreamPlan
from dualplane.data.stream.packing import pack
from dualplane.data.stream.shards import Shards
from dualplane.errors import StateError, raise_if_interruption

# What one chunk should cost: enough to make its overheads small, and too little to stall a step or to fill memory.
_CHUNK_SECONDS = 0.02
_SPLIT_SECONDS = 0.0003  # more for each split, whose generators may have to be swapped in
_CHUNK_BYTES = 16 << 20
# A chunk that leaves the cache is slower to collate, which matters more than its overheads once it takes this long.
_CACHE_SECONDS = 0.002
_CACHE_BYTES = 1 << 20
_ARRAY_BYTES = 400  # beside an array's or a tensor's elements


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

    def __init__(self, shards: Shards, dealt: list[int], opening: Opening, split: int) -> None:
        self._shards = shards
        self._dealt = dealt
        self._opening = opening
        self._split = split
        self._finished, self._offset = opening.places[split]
        self._samples: Iterator[Any] | None = None  # of the open shard
        self._states: list[Any] = []  # of the generators, as that shard has left them
        self.count = 0  # the samples read so far

    def place(self) -> tuple[int, int, int]:
        return self._finished, self._offset, self.count

    def rewind(self, place: tuple[int, int, int]) -> None:
        """Go back to an earlier `place`, whose shard will be opened again."""
        self._finished, self._offset, self.count = place
        self._samples = None

    def read(self, until: int, generators: Generators | None) -> tuple[list[Any], SplitNews]:
        """Read on until `count` has that value, or the split ends or fails.

        The caller restores the generators. With none, it must also see to it that the shard has not drawn.
        """
        samples: list[Any] = []
        starts: list[ShardStart] = []
        failure = ""
        try:
            self._fill(samples, starts, until - self.count, generators)
        except Exception as error:
            raise_if_interruption(error)
            failure = traceback.format_exc()
        self._offset += len(samples)
        self.count += len(samples)
        is_over = failure or self._finished == len(self._dealt)
        return samples, SplitNews(self._split, starts, self.count if is_over else None, failure)

    def _fill(self, samples: list[Any], starts: list[ShardStart], wanted: int, generators: Generators | None) -> None:
        if generators is not None and self._samples is not None:
            generators.set_states(self._states)
        while self._finished < len(self._dealt):
            if self._samples is None:
                index = self._dealt[self._finished]
                if generators is not None:
                    generators.seed(("shard", index))
                self._samples = self._open(index)
            samples.extend(islice(self._samples, wanted - len(samples)))
            if len(samples) == wanted:
                self._states = generators.get_states() if generators is not None else []
                return
            self._samples = None
            self._finished += 1
            self._offset = -len(samples)  # `read` adds all of them
            starts.append((self.count + len(samples), self._finished))

    def _open(self, index: int) -> Iterator[Any]:
        _, plan, epoch, _ = self._opening
        samples = self._shards.open(index, epoch)
        if plan.shuffle_buffer > 1:
            samples = _shuffled(samples, plan.split_buffer(), hash_words("buffer", plan.seed, epoch, index)[0])
        if self._offset > 0 and not deque(islice(samples, self._offset - 1, self._offset), 1):
            raise StateError(f"It has changed: it had at least {self._offset} samples, and now has fewer.")
        return samples

    def has_drawn(self, generators: Generators) -> bool:
        """Whether the open shard has drawn from the generators that `read` was given. It seeds them."""
        if self._samples is None:
            return False
        generators.seed(("shard", self._dealt[self._finished]))
        return generators.have_moved(self._states)


class Chunks:
    """A dataset of chunks. Given an opening and a count, a process reads each of its splits up to that count.

    To give each split its generators costs as much as hundreds of cheap samples. So once a chunk has drawn nothing,
    that is left out. If a later one draws after all, it is read again, and it is never left out from then on.
    """

    def __init__(self, shards: Shards) -> None:
        self.dataset = shards.read
        self._shards = shards
        self._number: int | None = None
        self._generators: Generators  # found by the process that reads
        self._readers: list[SplitReader] = []
        self._draws: bool | None = None  # None until a chunk has told

    def __getitem__(self, request: tuple[Opening, int]) -> tuple[Any, float]:
        """The samples and the news of each split, packed if in a worker; and the cost of one more sample of each."""
        opening, until = request
        worker = get_worker_info()
        is_first = opening.number != self._number
        if is_first:
            splits = list(opening.places)[worker.id :: worker.num_workers] if worker else list(opening.places)
            dealt = opening.plan.deal(opening.epoch)
            self._readers = [SplitReader(self._shards, dealt[split], opening, split) for split in splits]
            self._generators = self._find_generators(opening)
            self._number = opening.number
        start = time.perf_counter()
        places = [reader.place() for reader in self._readers]
        with _torch.outside_worker():  # A reader that knew of the workers would read only a part of its shard.
            parts = self._read(until)
            if is_first and len(found := self._find_generators(opening)) != len(self._generators):
                self._generators = found  # The first samples have made some.
                parts = None
            if parts is None:
                self._draws = True
                for reader, place in zip(self._readers, places, strict=True):
                    reader.rewind(place)
                parts = self._read(until) or []
        cost = _cost_of([samples for samples, _ in parts], time.perf_counter() - start)
        self._readers = [reader for reader, (_, news) in zip(self._readers, parts, strict=True) if news.length is None]
        return pack(parts) if worker else parts, cost

    def _find_generators(self, opening: Opening) -> Generators:
        return Generators(opening.plan.seed, opening.epoch, self._shards.holders())

    def _read(self, until: int) -> list[tuple[list[Any], SplitNews]] | None:
        """None if it has drawn from generators that were not the shard's."""
        generators = self._generators
        if self._draws is False:
            with generators.restored() as states:
                parts = [reader.read(until, None) for reader in self._readers]
                return None if generators.have_moved(states) else parts
        with generators.restored():
            parts = [reader.read(until, generators) for reader in self._readers]
            if self._draws is None and any(samples for samples, _ in parts):
                self._draws = any(reader.has_drawn(generators) for reader in self._readers)
        return parts


def _cost_of(chunk: list[list[Any]], seconds: float) -> float:
    """The part of a chunk's budget that one sample of each split takes."""
    longest = max(chunk, key=len, default=[])
    if not longest:
        return 0.0
    seconds /= len(longest)
    nbytes = _size_of(longest[-1]) * len(chunk)
    cache_cost = min(seconds / _CACHE_SECONDS, nbytes / _CACHE_BYTES)
    return max(seconds / (_CHUNK_SECONDS + _SPLIT_SECONDS * len(chunk)), nbytes / _CHUNK_BYTES, cache_cost)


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
        return sys.getsizeof(value) + sum(_size_of(item, depth - 1) for item in few) * len(value) // max(len(few), 1)
    if isinstance(value, np.ndarray) or (isinstance(value, torch.Tensor) and value.layout is torch.strided):
        return _ARRAY_BYTES + value.nbytes
    attributes = getattr(value, "__dict__", None)
    return _size_of(attributes, depth - 1) if attributes and depth else sys.getsizeof(value)
