"""ElasticLoader: each sample once an epoch, whatever the world size, the worker count and the restarts."""

from __future__ import annotations

import logging
import operator
import random
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, default_collate, get_worker_info

from dualplane import _torch
from dualplane.errors import StateError, UsageError

if TYPE_CHECKING:
    from dualplane.context import CommContext

_log = logging.getLogger("dualplane")

_REFUSED_OPTIONS = {
    "batch_size": "Give global_batch_size, the samples of all ranks together; max_batch_size caps one rank's batch.",
    "sampler": "It orders and shares out the samples itself. To choose or repeat samples, pass a Subset.",
    "batch_sampler": "It orders and shares out the samples itself. To choose or repeat samples, pass a Subset.",
    "generator": "Give seed, which fixes the order and the augmentations.",
}


class ElasticLoader:
    """This rank's share of each global batch of a map-style dataset, with a position that `State` can keep.

    Global batch k of epoch e holds the same samples at any world size and worker count, and `__getitem__` finds the
    global generators seeded by (seed, epoch, index). Iterating goes on from the position. Give every rank the same
    arguments: the loader itself never communicates. Other keywords go to `torch.utils.data.DataLoader`.

    Attributes:
        indices: The samples of the batch last handed out; empty for a stand-in, which a rank with no share gets
            unless `pad` is false.
        weight: The factor for that batch's mean loss that makes DDP's average the mean over the global batch.
        ends_step: Whether it is the last of the micro-batches into which `max_batch_size` cuts a share.
    """

    @_torch.not_compiled
    def __init__(
        self,
        ctx: CommContext,
        dataset: Any,
        *,
        global_batch_size: int,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        pad: bool = True,
        max_batch_size: int | None = None,
        **dataloader_kwargs: Any,
    ) -> None:
        self._dataset = dataset
        self._plan = _Plan(
            size=_map_style_size(dataset),
            global_batch_size=_integer("global_batch_size", global_batch_size, least=1),
            max_batch_size=None if max_batch_size is None else _integer("max_batch_size", max_batch_size, least=1),
            shuffle=bool(shuffle),
            seed=_integer("seed", seed),
            drop_last=drop_last,
            pad=pad,
            rank=ctx.rank,
            world_size=ctx.world_size,
        )
        if not self._plan.steps(0):
            _log.warning("ElasticLoader has no batch to give: the dataset holds %d samples", self._plan.size)
        self._sampler = _Sampler()
        self._dataloader = _make_dataloader(dataset, self._sampler, dataloader_kwargs)
        self._position = _Position()
        self._prefetching: object = None  # the iteration whose prefetched batches continue from the position
        self.indices: list[int] = []
        self.weight = 0.0
        self.ends_step = True

    @property
    def epoch(self) -> int:
        """The number of finished passes. It rises when an iteration ends, not when its last batch is handed out."""
        return self._position.epoch

    def __len__(self) -> int:
        """The batches, micro-batches included, that this rank gets in a whole epoch."""
        steps = self._plan.steps(0)
        if not steps:
            return 0
        return (len(steps) - 1) * len(self._plan.cut(steps[0])) + len(self._plan.cut(steps[-1]))

    def __iter__(self) -> Iterator[Any]:
        """Go on from the position to the end of its epoch. A running iteration follows `load_state_dict`."""
        this = object()
        while True:
            if self._prefetching is not this:
                batches = self._prefetch()
                self._prefetching = this
            found = _next_batch(batches)
            if found is None:
                break
            task, batch = found
            self._position = task.then
            self.indices = task.indices if task.weight else []
            self.weight = task.weight
            self.ends_step = task.then.micro_batches == 0
            yield batch
        self._position = _Position(self.epoch + 1)

    def state_dict(self) -> dict[str, Any]:
        """The epoch, and as `position` the samples of its finished global batches. It fits any world size."""
        plan, position = self._plan, self._position
        order = {"size": plan.size, "shuffle": plan.shuffle, "seed": plan.seed}
        return {"epoch": position.epoch, "position": position.samples, **order}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Move to a saved position, in the saved seed's order. A state that does not fit changes nothing."""
        _check_state(state, self.state_dict())
        position, plan = _Position(state["epoch"], state["position"]), replace(self._plan, seed=state["seed"])
        if (position, plan) != (self._position, self._plan):
            self._position, self._plan, self._prefetching = position, plan, None

    @_torch.not_compiled
    def _prefetch(self) -> Iterator[tuple[_Task, Any]]:
        if len(self._dataset) != self._plan.size:
            raise UsageError(
                f"ElasticLoader's dataset changed from {self._plan.size} to {len(self._dataset)} samples, "
                "so its position means nothing. Make a new loader for the new dataset."
            )
        self._sampler.tasks = self._plan.tasks(self._position)
        return iter(self._dataloader)


class _Position(NamedTuple):
    epoch: int = 0
    samples: int = 0  # in the finished global batches of this epoch
    micro_batches: int = 0  # handed out of the next one; never saved, since their gradients are not either


@dataclass(frozen=True)
class _Task:
    """One batch for a worker to load, and what handing it out will mean."""

    seed: int
    indices: list[int]
    weight: float
    then: _Position

    def seed_generators(self, index: int) -> None:
        # One word each: numpy and torch share an algorithm, and would draw the same bits from the same seed.
        for_python, for_numpy, for_torch, _ = _hash_words("sample", self.seed, self.then.epoch, index)
        random.seed(for_python)
        np.random.seed(for_numpy)
        torch.default_generator.manual_seed(for_torch)  # torch.manual_seed is far slower, and reseeds the GPUs


@dataclass(frozen=True)
class _Plan:
    """Which samples this rank gets, and when: arithmetic alone."""

    size: int
    global_batch_size: int
    max_batch_size: int | None
    shuffle: bool
    seed: int
    drop_last: bool
    pad: bool
    rank: int
    world_size: int

    def steps(self, start: int) -> range:
        """Where each global batch from `start` on begins in the epoch's order."""
        fewest = self.global_batch_size if self.drop_last else 1
        return range(start, self.size - fewest + 1, self.global_batch_size)

    def span(self, start: int) -> range:
        return range(start, min(start + self.global_batch_size, self.size))

    def cut(self, start: int) -> list[range]:
        """This rank's micro-batches of the global batch at `start`, as places in the order; empty for a stand-in."""
        whole = self.span(start)
        largest_share = len(_part(whole, 0, self.world_size))
        count = -(-largest_share // (self.max_batch_size or largest_share))
        share = _part(whole, self.rank, self.world_size)
        return [piece for number in range(count) if (piece := _part(share, number, count)) or self.pad]

    def tasks(self, position: _Position) -> Iterator[_Task]:
        epoch, first, skipped = position
        order = np.arange(self.size)
        if self.shuffle:  # RandomState, because numpy keeps its stream the same in every release
            np.random.RandomState(_hash_words("order", self.seed, epoch)).shuffle(order)
        for start in self.steps(first):
            whole, pieces = self.span(start), self.cut(start)
            for done, piece in enumerate(pieces[skipped:], skipped + 1):
                places = piece or whole[:1]
                then = _Position(epoch, whole.stop) if done == len(pieces) else _Position(epoch, start, done)
                weight = len(piece) * self.world_size / len(whole)
                yield _Task(self.seed, order[places.start : places.stop].tolist(), weight, then)
            skipped = 0


@_torch.not_compiled
def _next_batch(batches: Iterator[tuple[_Task, Any]]) -> tuple[_Task, Any] | None:
    """Keeps the compiler out of the planning, seeding and loading of a batch, when a compiled function iterates."""
    return next(batches, None)


def _part(whole: range, number: int, count: int) -> range:
    """One of `count` consecutive parts, the larger ones first."""
    each, extra = divmod(len(whole), count)
    return whole[number * each + min(number, extra) :][: each + (number < extra)]


def _hash_words(*key: object) -> tuple[int, ...]:
    return struct.unpack("<4I", xxhash.xxh3_128_digest(repr(key).encode()))


class _Sampler:
    """Lets one DataLoader, and so its persistent workers, serve any run of tasks."""

    tasks: Iterable[_Task] = ()

    def __iter__(self) -> Iterator[_Task]:
        return iter(self.tasks)


class _Batches(Dataset[tuple[_Task, Any]]):
    """Turns a task into a collated batch under that task's seeds, in a worker or in the training process."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any]) -> None:
        self.dataset = dataset
        self.collate = collate
        self.batched = _reads_in_batches(dataset)
        self.batch_draws = False

    def __getitem__(self, task: _Task) -> tuple[_Task, Any]:
        try:
            with _generators_restored():
                return task, self.collate(self.read_batch(task) if self.batched else self.read_each(task))
        except StopIteration as error:  # the DataLoader would take it for the end of the epoch
            raise RuntimeError(f"Loading samples {task.indices} raised StopIteration") from error

    def read_each(self, task: _Task) -> list[Any]:
        samples: list[Any] = []
        for index in task.indices:
            task.seed_generators(index)
            samples.extend(self.dataset.__getitems__([index]) if self.batched else [self.dataset[index]])
        return samples

    def read_batch(self, task: _Task) -> Any:
        """Use one `__getitems__` call, unless it draws: then its samples would depend on how batches are cut."""
        if not self.batch_draws:
            task.seed_generators(task.indices[-1])
            undisturbed = _next_draws()
            task.seed_generators(task.indices[-1])
            samples = self.dataset.__getitems__(list(task.indices))
            separable = isinstance(samples, list) and len(samples) == len(task.indices) > 1
            self.batch_draws = separable and _next_draws() != undisturbed
            if not self.batch_draws:
                return samples
        return self.read_each(task)


def _reads_in_batches(dataset: Any) -> bool:
    while type(dataset) is Subset:  # it always has __getitems__, if only as a loop
        dataset = dataset.dataset
    return callable(getattr(dataset, "__getitems__", None))


def _next_draws() -> tuple[float, ...]:
    with _generators_restored():
        return random.random(), np.random.random(), torch.rand((), dtype=torch.float64, device="cpu").item()


@contextmanager
def _generators_restored() -> Iterator[None]:
    states = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def _make_dataloader(dataset: Any, sampler: _Sampler, options: dict[str, Any]) -> DataLoader[Any]:
    for name, remedy in _REFUSED_OPTIONS.items():
        if options.pop(name, None) is not None:
            raise UsageError(f"ElasticLoader takes no {name}. {remedy}")
    if not options.get("in_order", True):
        raise UsageError("ElasticLoader takes no in_order=False. Its position holds only if batches come in order.")
    return DataLoader(
        _Batches(dataset, options.pop("collate_fn", None) or default_collate),
        batch_size=None,
        sampler=sampler,
        collate_fn=tuple,
        worker_init_fn=partial(_start_worker, options.pop("worker_init_fn", None)),
        generator=torch.Generator(),  # without one, each iteration draws from the global generator
        **options,
    )


def _start_worker(worker_init_fn: Callable[[int], None] | None, worker_id: int) -> None:
    """Make `get_worker_info().dataset` the user's own dataset, as their `worker_init_fn` expects."""
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)
    if worker_init_fn is not None:
        worker_init_fn(worker_id)


def _map_style_size(dataset: Any) -> int:
    indexable = hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__")
    if isinstance(dataset, IterableDataset) or not indexable or not hasattr(dataset, "__len__"):
        raise UsageError(
            f"ElasticLoader needs a map-style dataset, with __getitem__ and __len__; {type(dataset).__name__} is not "
            "one. To resume a stream, put torchdata's StatefulDataLoader in the State as dp.PerRank(loader)."
        )
    return len(dataset)


def _integer(name: str, value: Any, least: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or (least is not None and value < least):
        rule = "an integer" if least is None else f"an integer of at least {least}"
        raise UsageError(f"ElasticLoader's {name} must be {rule}; got {value!r}.")
    return operator.index(value)


def _check_state(state: Any, own: dict[str, Any]) -> None:
    typed = isinstance(state, Mapping) and all(type(state.get(key)) is type(value) for key, value in own.items())
    if not typed or state["epoch"] < 0 or not 0 <= state["position"] <= state["size"]:
        raise StateError(f"This is not the state of an ElasticLoader, which looks like {own}: {state!r:.200}")
    if (state["size"], state["shuffle"]) != (own["size"], own["shuffle"]):
        raise StateError(
            f"The loader's state is for {state['size']} samples with shuffle={state['shuffle']}, but this loader has "
            f"{own['size']} samples with shuffle={own['shuffle']}. Give every rank and every restart the same "
            "dataset, or start a new run in another checkpoint directory."
        )
