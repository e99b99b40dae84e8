"""What is common to the loaders whose passes a restart goes through again: by their indices, or by their batches."""

import abc
import contextlib
import copy
import functools
import itertools
import logging
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgpack

from dualplane import _torch
from dualplane.integrations.replay.variables import DrawLog, LoaderVariables, Values, overwritten
from dualplane.integrations.replay.workers import WorkerHooks, WorkerReports

LOOK_AHEAD = 2  # How many batches a trainer may have fetched beyond those that it has trained on.

_log = logging.getLogger("dualplane")


class PassRecord(NamedTuple):
    """All that it takes to have a sampler, or an iterable dataset, give one pass again."""

    start: Values  # The loader's own variables when it began.
    opens: int  # How many of the steps, the first ones, were calls of `iter`. The others were calls of `next`.
    steps: int
    entries: dict[int, Values]


class LoaderRecord(NamedTuple):
    """A loader's position, as a commit holds it."""

    now: Values
    earlier: list[PassRecord]  # The finished passes, if each builds on the last.
    current: PassRecord | None  # None between passes.
    fetched: int
    workers: int
    worker_seeds: Values  # What the generator that seeded the workers held then.
    reports: dict[int, bytes]
    loads: dict[int, Values]  # What loading the last batches found in the variables that it changed.
    check: int | None  # A hash of what the last step gave.


def _without_shards(parts: dict[str, Any]) -> dict[str, Any]:
    """Accelerate wraps some parts only on several ranks. A variable's name must be the same at every world size."""
    shards = {name: one for name, one in parts.items() if type(one).__module__ == "accelerate.data_loader"}
    inner = {name: getattr(one, name) for name, one in shards.items() if hasattr(one, name)}
    return parts | inner | {f"{name}_shard": shards[name] for name in inner}


class ReplayedPasses(abc.ABC):
    """The recorder of a loader's passes."""

    _loads: dict[int, Values]

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._is_stock = _torch.iterates_as_torch_does(loader)
        self._workers: int = loader.num_workers if self._is_stock else 0
        self._is_persistent = bool(self._workers and loader.persistent_workers)
        names = ("dataset", "batch_sampler", "sampler", "collate_fn", "generator")
        parts = _without_shards({name: getattr(loader, name, None) for name in names})
        self._variables = LoaderVariables(parts if self._is_stock else {"loader": loader, **parts})
        self._makes_generators = True
        self._earlier: list[PassRecord] = []
        self._inner: Any = None  # The copy of the loader that has the workers.
        self._worker_seeds: Values = {}
        self._reports = WorkerReports({})
        self._iterator: Iterator[Any] | None = None
        self._begin_record()

    def begin(self) -> None:
        self.end()
        self._begin_record()
        self._open()

    def fetch(self) -> Any:
        batch = self._fetch()
        if self._fetched == 1 and self._makes_generators:
            self._makes_generators = self._variables.search()
        return batch

    def end(self) -> None:
        if self._iterator is None:
            return
        if self._variables.have_lists_changed():
            self._earlier.append(self._record())
        self._reports.settle(math.inf)
        self._iterator = None
        if not self._is_persistent:
            self._inner = None
            self._worker_seeds = {}
            self._reports = WorkerReports({})

    def close(self) -> None:
        """End the workers."""
        self._iterator = None
        self._inner = None

    def position(self) -> bytes:
        current = None if self._iterator is None else self._record()
        record = LoaderRecord(
            self._variables.read_own(),
            self._earlier,
            current,
            self._fetched,
            self._workers,
            self._worker_seeds,
            self._reports.settled,
            self._loads,
            self._check,
        )
        packed: bytes = msgpack.packb(record)
        return packed

    def resume(self, position: bytes | None, used: int, *, is_exact: bool) -> list[Any] | None:
        """See ResumableLoader. Returns the batches that were fetched and not used, or None between passes."""
        if position is None:
            saved = LoaderRecord({}, [], PassRecord(self._variables.read_own(), 1, 1, {}), 0, -1, {}, {}, {}, None)
        else:
            saved = LoaderRecord(*msgpack.unpackb(position, strict_map_key=False))
        is_exact = is_exact and saved.workers == self._workers
        self.close()
        self._earlier = [PassRecord(*one) for one in saved.earlier]
        self._worker_seeds = saved.worker_seeds
        self._reports = WorkerReports(saved.reports if is_exact else {})
        with self._variables.preserved():
            for record in self._earlier:
                self._variables.write_own(record.start)
                for _ in self._replay_source(record, self._source())[0]:
                    pass
            if self._variables.lacks_generators(saved.now) and not self._earlier:
                self._make_generators(saved.now)
            ready = None if saved.current is None else self._resume_pass(saved, used, is_exact)
            now = saved.now if is_exact or ready is None else self._variables.read_own()
        self._variables.search()
        self._variables.write_own(now)
        return ready

    def _resume_pass(self, saved: LoaderRecord, used: int, is_exact: bool) -> list[Any]:
        record = PassRecord(*saved.current or ())
        if not is_exact:
            entries = {step: one for step, one in record.entries.items() if step <= record.opens}
            record = record._replace(steps=record.opens + used, entries=entries)
            saved = saved._replace(fetched=used, loads={}, check=None)
        self._begin_record()
        self._variables.write_own(record.start)
        self._start = record.start
        self._opens = record.opens
        self._log.entries = record.entries
        self._log.steps = record.steps
        self._loads = saved.loads
        ready = self._replay_pass(record, saved.fetched, used)
        if saved.check not in (None, self._check):
            _log.warning(
                "The training data is not what it was before the restart: its samples or their order have changed, "
                "or it draws from a source that has no seed. Some samples of this epoch may come twice, or not at all."
            )
        return ready

    def _begin_record(self) -> None:
        self._start = self._variables.read_own()
        self._log = DrawLog(self._variables, 8 + self._workers * (1 + self._prefetch()))
        self._opens = 0
        self._fetched = 0
        self._loads = {}
        self._check: int | None = None

    def _record(self) -> PassRecord:
        return PassRecord(self._start, self._opens, self._log.steps, self._log.entries)

    def _prefetch(self) -> int:
        return int(self._loader.prefetch_factor) if self._workers else 0

    def _replay_source(self, record: PassRecord, source: Any) -> tuple[Iterator[Any], Iterator[Any]]:
        """What a pass's steps gave, as they are taken again, and the rest of the pass."""
        log = DrawLog(self._variables, 0)
        log.entries = record.entries
        for step in range(record.opens):
            rest = log.replay(step, functools.partial(iter, source))
        return map(log.replay, range(record.opens, record.steps), itertools.repeat(rest.__next__)), rest

    def _copy_loader(self, *, warms_up: bool = False) -> Any:
        """One whose workers report. The program's own stays as it is."""
        inner = copy.copy(self._loader) if self._is_stock else self._loader
        if self._workers:
            hooks = WorkerHooks(inner, self._reports.settled, warms_up=warms_up)
            inner.worker_init_fn = hooks.start
            inner.collate_fn = hooks.collate
            _torch.forget_workers(inner)
        return inner

    def _unpack(self, fetched: Any) -> Any:
        if self._workers:
            fetched, worker, report = fetched
            self._reports.add(self._fetched, worker, report)
        self._fetched += 1
        return fetched

    def _note_worker_seeds(self, before: Values) -> None:
        if self._workers:
            self._worker_seeds = overwritten(before, self._variables.read())

    def _make_generators(self, wanted: Values) -> None:
        """Have the loader's code make those that it makes on demand, so that they can be restored."""
        for source in (self._source(), self._loader):
            if self._variables.lacks_generators(wanted) and not (source is self._loader and self._workers):
                with contextlib.suppress(StopIteration):
                    next(iter(source))
                self._variables.search()

    @abc.abstractmethod
    def _source(self) -> Any:
        """The iterable whose steps are logged."""

    @abc.abstractmethod
    def _open(self) -> None:
        """Start a pass, and set `_iterator`."""

    @abc.abstractmethod
    def _fetch(self) -> Any: ...

    @abc.abstractmethod
    def _replay_pass(self, record: PassRecord, fetched: int, used: int) -> list[Any]:
        """Bring `_iterator` to where it was, and return the batches from `used` on."""
