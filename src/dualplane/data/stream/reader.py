"""Reading a rank's splits, a chunk at a time, in its own process or in workers."""

import random
import resource
import sys
import time
import traceback
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import get_worker_info

from dualplane import _torch
from dualplane.data.generators import Generators
from dualplane.data.order import hash_words
from dualplane.data.stream.merge import ShardStart, SplitNews, StreamPlan
from dualplane.data.stream.pickling import pack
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
_FILES_A_SHARD = 4  # with room for the program's other files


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
        self._generators: Generators | None = None  # with the open shard's own, if it is an object that has some
        self._states: list[Any] | None = None  # of the generators, as the open shard has left them if it has drawn
        self.rewind((*opening.places[split], 0))

    def place(self) -> tuple[int, int, int]:
        """The finished shards, the offset in the next, and the count, at the latest `take`."""
        return self._finished, self._offset, self.count

    def rewind(self, place: tuple[int, int, int]) -> None:
        """Go back to an earlier `place`, whose shard will be opened again."""
        self._finished, self._offset, self.count = place
        self._samples: Iterator[Any] | None = None  # of the open shard
        self._chunk: list[Any] = []
        self._starts: list[ShardStart] = []
        self._failure = ""

    def read(self, until: int, generators: Generators) -> None:
        """Read on until `count` would have that value, or the split ends or fails. The caller restores `generators`."""
        while self._lacks(until) and self._finished < len(self._dealt):
            if self._samples is None:
                self._generators = self._shards.generators_of(self._dealt[self._finished], generators)
                self._states = None
            with self._generators.restored() if self._generators else nullcontext():
                self._read_seeded(until, self._generators or generators)

    def read_unseeded(self, until: int) -> None:
        """As `read`, but only in an open shard that has not drawn so far. The caller checks that it still does not."""
        if self._samples is not None and self._states is None and self._generators is None:
            self._read_shard(until)

    def take(self) -> tuple[list[Any], SplitNews]:
        """What has been read since the last call."""
        chunk, starts = self._chunk, self._starts
        self._chunk, self._starts = [], []
        self._offset += len(chunk)
        self.count += len(chunk)
        is_over = self._failure or self._finished == len(self._dealt)
        return chunk, SplitNews(self._split, starts, self.count if is_over else None, self._failure)

    def _lacks(self, until: int) -> int:
        return 0 if self._failure else until - self.count - len(self._chunk)

    def _read_seeded(self, until: int, generators: Generators) -> None:
        key = "shard", self._dealt[self._finished]
        if self._states is None:
            generators.seed(key)
        else:
            generators.set_states(self._states)
        self._read_shard(until)
        if self._samples is not None:
            states = generators.get_states()
            self._states = states if self._states is not None or generators.have_drawn(key) else None

    def _read_shard(self, until: int) -> None:
        try:
            if self._samples is None:
                self._samples = self._open(self._dealt[self._finished])
            self._chunk.extend(islice(self._samples, self._lacks(until)))
        except Exception as error:
            raise_if_interruption(error)
            self._failure = traceback.format_exc()
        if self._lacks(until):
            self._samples = None
            self._finished += 1
            self._offset = -len(self._chunk)  # `take` adds all of them
            self._starts.append((self.count + len(self._chunk), self._finished))

    def _open(self, index: int) -> Iterator[Any]:
        _, plan, epoch, _ = self._opening
        samples = self._shards.open(index, epoch)
        if plan.shuffle_buffer > 1:
            samples = _shuffled(samples, plan.split_buffer(), hash_words("buffer", plan.seed, epoch, index)[0])
        if self._offset > 0 and not deque(islice(samples, self._offset - 1, self._offset), 1):
            raise StateError(f"It has changed: it had at least {self._offset} samples, and now has fewer.")
        return samples


class Chunks:
    """A dataset of chunks. Given an opening and a count, a process reads each of its splits up to that count.

    To give a shard its generators costs as much as hundreds of cheap samples. So that is left out for one whose first
    samples have drawn nothing. If one draws after all, the chunk is read again, and it is never left out from then on.
    """

    def __init__(self, shards: Shards) -> None:
        self.dataset = shards.read
        self._shards = shards
        self._number: int | None = None
        self._generators: Generators  # found by the process that reads
        self._readers: list[SplitReader] = []
        self._draws_late = False

    def __getitem__(self, request: tuple[Opening, int]) -> tuple[Any, float]:
        """The samples and the news of each split, packed if in a worker; and the cost of one more sample of each."""
        opening, until = request
        worker = get_worker_info()
        is_first = opening.number != self._number
        if is_first:
            splits = list(opening.places)[worker.id :: worker.num_workers] if worker else list(opening.places)
            _allow_open_shards(len(splits))
            dealt = opening.plan.deal(opening.epoch)
            self._readers = [SplitReader(self._shards, dealt[split], opening, split) for split in splits]
            self._generators = self._find_generators(opening)
            self._number = opening.number
        start = time.perf_counter()
        places = [reader.place() for reader in self._readers]
        with _torch.outside_worker():  # A reader that knew of the workers would read only a part of its shard.
            is_seeded = self._read(until)
            if is_first and len(found := self._find_generators(opening)) != len(self._generators):
                self._generators = found  # The first samples have made some.
                is_seeded = False
            if not is_seeded:
                for reader, place in zip(self._readers, places, strict=True):
                    reader.rewind(place)
                self._read(until)
        parts = [reader.take() for reader in self._readers]
        cost = _cost_of([samples for samples, _ in parts], time.perf_counter() - start)
        self._readers = [reader for reader, (_, news) in zip(self._readers, parts, strict=True) if news.length is None]
        return pack(parts) if worker else parts, cost

    def _find_generators(self, opening: Opening) -> Generators:
        return Generators(opening.plan.seed, opening.epoch, self._shards.holders)

    def _read(self, until: int) -> bool:
        """False if a shard has drawn from generators that were not its own."""
        generators = self._generators
        with generators.restored():
            if not self._draws_late:
                generators.seed("no shard")
                for reader in self._readers:
                    reader.read_unseeded(until)
                if generators.have_drawn("no shard"):
                    self._draws_late = True
                    return False
            for reader in self._readers:
                reader.read(until, generators)
        return True


def _allow_open_shards(count: int) -> None:
    """Raise the soft limit on open files if need be. It is often 1,024, and a large batch opens as many shards."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < (needed := _FILES_A_SHARD * count):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft + needed, hard) if hard >= 0 else soft + needed, hard))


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
