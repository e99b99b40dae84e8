"""The global batches that the user's own function lists: `ElasticLoader(batches=fn)`."""

import operator
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import xxhash

from dualplane.data.generators import Generators
from dualplane.data.order import Places
from dualplane.data.plan import IndexPlan, Position, Task
from dualplane.errors import UsageError, raise_if_interruption

REMEDY = (
    "batches(epoch) must return the same lists on every rank and in every run: let them depend only on the epoch, "
    "and not on the time, the rank, the model or the order of a set of strings."
)


class EpochBatches(NamedTuple):
    """One epoch's global batches, end to end. Empty ones are left out."""

    indices: Places
    bounds: Places  # where each begins, and where the last ends
    digest: str

    def step_at(self, samples: int) -> int:
        return int(np.searchsorted(self.bounds, samples))


class BatchLister:
    """The caller of the user's function, which keeps the latest epoch's batches, and the digests of all."""

    def __init__(self, function: Callable[[int], Iterable[Any]], size: int) -> None:
        self._function = function
        self._size = size
        self._digests: dict[tuple[int, int], str] = {}
        self.latest: dict[tuple[int, int], EpochBatches] = {}  # one at most, by seed and epoch

    def batches(self, seed: int, epoch: int) -> EpochBatches:
        if (seed, epoch) not in self.latest:
            self.latest = {}
            generators = Generators(seed, epoch, {"batches": self._function})
            with generators.restored():
                generators.seed("batches")
                listed = self._call(epoch)
            if self._digests.setdefault((seed, epoch), listed.digest) != listed.digest:
                raise UsageError(f"ElasticLoader's batches({epoch}) has returned other lists than before. {REMEDY}")
            self.latest = {(seed, epoch): listed}
        return self.latest[seed, epoch]

    def digest(self, seed: int, epoch: int) -> str:
        return self._digests.get((seed, epoch)) or self.batches(seed, epoch).digest

    def forget(self, seed: int, epoch: int) -> None:
        self.latest = {}
        self._digests.pop((seed, epoch), None)

    def _call(self, epoch: int) -> EpochBatches:
        try:
            batches = self._function(epoch)
        except StopIteration as error:  # the loop would take it for the end of the epoch
            raise RuntimeError(f"batches({epoch}) raised StopIteration") from error
        if not isinstance(batches, Iterable):
            raise UsageError(f"ElasticLoader's batches({epoch}) must return lists of indices; got {batches!r:.100}.")
        indices = array("q")
        bounds = array("q", [0])
        for number, batch in enumerate(batches):
            indices.extend(self._checked(batch, f"batches({epoch})[{number}]"))
            if len(indices) > bounds[-1]:
                bounds.append(len(indices))
        digest = xxhash.xxh3_64(indices.tobytes())
        digest.update(bounds.tobytes())
        return EpochBatches(np.frombuffer(indices, np.int64), np.frombuffer(bounds, np.int64), digest.hexdigest())

    def _checked(self, batch: Any, name: str) -> list[int]:
        try:
            given = batch.tolist() if hasattr(batch, "tolist") else list(batch)
            indices = list(map(operator.index, given))
        except TypeError as error:
            raise_if_interruption(error)
            raise UsageError(f"ElasticLoader's {name} must be a list of integers; got {batch!r:.100}.") from error
        if bool in map(type, given):
            raise UsageError(f"ElasticLoader's {name} must be a list of integers, and not a mask; got {batch!r:.100}.")
        if indices and not 0 <= min(indices) <= max(indices) < self._size:
            index = next(index for index in indices if not 0 <= index < self._size)
            raise UsageError(
                f"ElasticLoader's {name} holds the index {index}, but the dataset has {self._size} samples. "
                "Each index must be at least 0, and less than that."
            )
        return indices


@dataclass(frozen=True, kw_only=True)
class ListedPlan(IndexPlan):
    """The plan whose global batches a function lists."""

    lister: BatchLister

    def batches(self, epoch: int) -> EpochBatches:
        return self.lister.batches(self.seed, epoch)

    def shape(self, position: Position) -> list[int]:
        listed = self.batches(position.epoch)
        sizes = np.diff(listed.bounds[listed.step_at(position.samples) :][:2]).tolist()
        return [self.world_size, sizes[0], self.micro_batches(sizes[0])] if sizes else []

    def is_at_end(self, position: Position) -> bool:
        """It never calls the function, which need not know the epoch after the last."""
        listed = self.lister.latest.get((self.seed, position.epoch))
        if listed is None or position.micro_batches:
            return False
        sizes = np.diff(listed.bounds[listed.step_at(position.samples) :])
        return not (sizes > (0 if self.pad else self.rank)).any()

    def length(self, epoch: int) -> int:
        sizes, counts = np.unique(np.diff(self.batches(epoch).bounds), return_counts=True)
        return sum(len(self.offsets(size)) * count for size, count in zip(sizes.tolist(), counts.tolist(), strict=True))

    def tasks(self, position: Position) -> Iterator[Task]:
        listed = self.batches(position.epoch)

        def step(number: int) -> list[Task]:
            start, end = listed.bounds[number : number + 2].tolist()
            indices = listed.indices[start:end]
            pieces = [indices[piece.start : piece.stop].tolist() for piece in self.offsets(end - start)]
            return self.step(Position(position.epoch, start), Position(position.epoch, end), pieces, int(indices[0]))

        steps = map(step, range(listed.step_at(position.samples), len(listed.bounds) - 1))
        return islice(chain.from_iterable(steps), position.micro_batches, None)
