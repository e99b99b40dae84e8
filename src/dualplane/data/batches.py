"""The DataLoader that turns tasks into batches."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, Subset, default_collate, get_worker_info

from dualplane.data.generators import Generators
from dualplane.data.plain import gather, is_plain
from dualplane.data.plan import Task
from dualplane.errors import UsageError

_REFUSED_OPTIONS = {
    "batch_size": "Give global_batch_size, the samples of all ranks together; max_batch_size caps one rank's batch.",
    "sampler": "It orders and shares out the samples itself. To choose or repeat samples, pass a Subset.",
    "batch_sampler": "It orders and shares out the samples itself. To choose or repeat samples, pass a Subset.",
    "generator": "Give seed, which fixes the order and the augmentations.",
}


class Fetcher:
    """One DataLoader over `dataset` that serves any run of tasks, and so keeps its persistent workers."""

    def __init__(self, dataset: Any, options: dict[str, Any]) -> None:
        for name, remedy in _REFUSED_OPTIONS.items():
            if options.pop(name, None) is not None:
                raise UsageError(f"ElasticLoader takes no {name}. {remedy}")
        if not options.get("in_order", True):
            raise UsageError("ElasticLoader takes no in_order=False. Its position holds only if batches come in order.")
        self._dataset = dataset
        self._size = len(dataset)
        self._sampler = _TaskSampler()
        self._dataloader = DataLoader(
            _Batches(dataset, options.pop("collate_fn", None) or default_collate),
            batch_size=None,
            sampler=self._sampler,
            collate_fn=tuple,
            worker_init_fn=partial(_start_worker, options.pop("worker_init_fn", None)),
            generator=torch.Generator(),  # without one, each iteration draws from the global generator
            **options,
        )

    def fetch(self, tasks: Iterator[Task]) -> Iterator[tuple[Task, Any]]:
        if len(self._dataset) != self._size:
            raise UsageError(
                f"ElasticLoader's dataset changed from {self._size} to {len(self._dataset)} samples, "
                "so its position means nothing. Make a new loader for the new dataset."
            )
        self._sampler.tasks = tasks
        return iter(self._dataloader)


class _TaskSampler:
    """A sampler whose tasks can be exchanged, as a DataLoader's sampler itself cannot."""

    tasks: Iterable[Task] = ()

    def __iter__(self) -> Iterator[Task]:
        return iter(self.tasks)


class _Batches(Dataset[tuple[Task, Any]]):
    """A dataset of collated batches, each indexed by its task and loaded under that task's seeds."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any]) -> None:
        self.dataset = dataset
        self.collate = collate
        self.batched = _reads_in_batches(dataset)
        self.batch_draws = False
        self.generators: Generators | None = None

    def __getitem__(self, task: Task) -> tuple[Task, Any]:
        if self.collate is default_collate and is_plain(self.dataset):
            batch = gather(self.dataset, task.indices)
            if batch is not None:
                return task, batch
        if self.generators is not None and self.generators.key == (task.seed, task.then.epoch):
            return task, self.load(task, self.generators)
        found = self.find_generators(task)
        batch = self.load(task, found)
        self.generators = self.find_generators(task)  # The first samples may have made some.
        return task, batch if len(self.generators) == len(found) else self.load(task, self.generators)

    def find_generators(self, task: Task) -> Generators:
        return Generators(task.seed, task.then.epoch, {"dataset": self.dataset, "collate": self.collate})

    def load(self, task: Task, generators: Generators) -> Any:
        read = self.read_batch if self.batched else self.read_each
        try:
            with generators.restored():
                return self.collate(read(task, generators))
        except StopIteration as error:  # the DataLoader would take it for the end of the epoch
            raise RuntimeError(f"Loading samples {task.indices} raised StopIteration") from error

    def read_each(self, task: Task, generators: Generators) -> list[Any]:
        if is_plain(self.dataset):
            generators.seed(task.indices[-1])  # as `collate` would find them after seeding each sample
            return [self.dataset[index] for index in task.indices]
        samples: list[Any] = []
        for index in task.indices:
            generators.seed(index)
            samples.extend(self.dataset.__getitems__([index]) if self.batched else [self.dataset[index]])
        return samples

    def read_batch(self, task: Task, generators: Generators) -> Any:
        """Use one `__getitems__` call, unless it draws: then its samples would depend on how batches are cut."""
        if not self.batch_draws:
            generators.seed(task.indices[-1])
            undisturbed = generators.next_draws()
            generators.seed(task.indices[-1])
            samples = self.dataset.__getitems__(list(task.indices))
            separable = isinstance(samples, list) and len(samples) == len(task.indices) > 1
            self.batch_draws = separable and generators.next_draws() != undisturbed
            if not self.batch_draws:
                return samples
        return self.read_each(task, generators)


def _reads_in_batches(dataset: Any) -> bool:
    while type(dataset) is Subset:  # it always has __getitems__, if only as a loop
        dataset = dataset.dataset
    return callable(getattr(dataset, "__getitems__", None))


def _start_worker(worker_init_fn: Callable[[int], None] | None, worker_id: int) -> None:
    """Make `get_worker_info().dataset` the user's own dataset, as their `worker_init_fn` expects."""
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)
    if worker_init_fn is not None:
        worker_init_fn(worker_id)
