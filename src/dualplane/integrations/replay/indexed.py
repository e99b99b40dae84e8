"""A DataLoader over a map-style dataset. A restart draws its indices again, and loads only a few batches."""

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import xxhash

from dualplane.integrations.replay.passes import LOOK_AHEAD, PassRecord, ReplayedPasses
from dualplane.integrations.replay.variables import Values, overwritten


class _IndexFeed:
    """The sampler of the loader's copy."""

    def __init__(self, sampler: Any, open_pass: Callable[[], Iterator[Any]]) -> None:
        self._sampler = sampler
        self._open_pass = open_pass

    def __iter__(self) -> Iterator[Any]:
        return self._open_pass()

    def __len__(self) -> int:
        return len(self._sampler)


class IndexedPasses(ReplayedPasses):
    """The recorder for such a loader, whose logged steps are its sampler's."""

    _prepared: Iterator[Any] | None = None  # The indices for a copy that is being started in mid-run.
    _is_ending = False
    _first_open: Values | None = None

    def end(self) -> None:
        """Workers that stay load what they were asked for in any case, so their next pass begins after that."""
        if self._is_persistent and self._iterator is not None:
            self._is_ending = True
            for fetched in self._iterator:
                self._unpack(fetched)
            self._is_ending = False
        super().end()

    def _source(self) -> Any:
        return self._loader.sampler if self._loader.batch_sampler is None else self._loader.batch_sampler

    def _open(self) -> None:
        if self._inner is not None:
            self._iterator = iter(self._inner)
        elif self._worker_seeds:  # Workers that stay were lost to a restart between two passes.
            indices = self._open_sampler()
            prefetched = list(itertools.islice(indices, self._workers * self._prefetch()))
            with self._variables.preserved():
                self._restart_workers(prefetched, itertools.chain(prefetched, indices))
        else:
            self._inner = self._copy_loader()
            self._first_open = None
            self._iterator = iter(self._inner)
            self._note_worker_seeds(self._first_open or {})

    def _fetch(self) -> Any:
        assert self._iterator is not None
        batch = self._unpack(next(self._iterator))
        if self._workers:
            self._reports.settle(self._first_to_load(self._fetched))
        else:
            self._loads.pop(self._fetched - 1 - LOOK_AHEAD, None)
            if found := overwritten(self._log.after, self._variables.read()):
                self._loads[self._fetched - 1] = found
        return batch

    def _replay_pass(self, record: PassRecord, fetched: int, used: int) -> list[Any]:
        first = self._first_to_load(fetched) if self._workers else used
        replayed, rest = self._replay_source(record, self._source())
        kept = max(0, min(first, record.steps - record.opens - 2))  # The last one is hashed, though it may be used.
        drawn = list(map(copy.copy, itertools.islice(replayed, kept, None)))  # A sampler may refill one list.
        if drawn:
            self._note(drawn[-1])
        batches = self._restart_workers(drawn, itertools.chain(drawn[first - kept :], self._logged(rest)))
        self._fetched = first
        loaded: list[Any] = []
        for number in range(first, fetched):
            self._variables.write(self._loads.get(number, {}))
            loaded += map(self._unpack, itertools.islice(batches, 1))
        return loaded[used - first :]

    def _first_to_load(self, fetched: int) -> int:
        """The workers take turns, so a restart begins with a batch that was the first one's."""
        return max(0, fetched - LOOK_AHEAD) // self._workers * self._workers

    def _restart_workers(self, examples: list[Any], indices: Iterator[Any]) -> Iterator[Any]:
        warm_up = list(itertools.islice(itertools.cycle(examples), self._workers if self._reports.settled else 0))
        self._inner = self._copy_loader(warms_up=bool(warm_up))
        self._prepared = itertools.chain(warm_up, indices)
        self._variables.write(self._worker_seeds)
        batches: Iterator[Any] = iter(self._inner)
        self._iterator = batches
        self._prepared = None
        for _ in warm_up:
            next(batches)
        return batches

    def _copy_loader(self, *, warms_up: bool = False) -> Any:
        inner = super()._copy_loader(warms_up=warms_up)
        name = "sampler" if inner.batch_sampler is None else "batch_sampler"
        vars(inner)[name] = _IndexFeed(self._source(), self._open_sampler)  # DataLoader refuses an assignment.
        return inner

    def _open_sampler(self) -> Iterator[Any]:
        if self._prepared is not None:
            return self._prepared
        indices = self._log.run(self._source().__iter__)
        self._opens += 1
        self._first_open = self._first_open or self._log.after  # The workers' seed is drawn next.
        return self._logged(indices)

    def _logged(self, indices: Iterator[Any]) -> Iterator[Any]:
        def step(_: None) -> Any:
            if self._is_ending:
                raise StopIteration
            return self._note(self._log.run(indices.__next__))

        return map(step, itertools.repeat(None))

    def _note(self, indices: Any) -> Any:
        self._check = xxhash.xxh3_64_intdigest(repr(indices).encode())
        return indices
