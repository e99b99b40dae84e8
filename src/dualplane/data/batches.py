"""Turning the tasks of a map-style dataset into batches."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import Subset, default_collate

from dualplane.data.generators import Generators
from dualplane.data.plain import gather, is_plain
from dualplane.data.plan import Loaded, Task


class Batches:
    """A dataset of collated batches, each indexed by its task and loaded under that task's seeds."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any]) -> None:
        self.dataset = dataset
        self.collate = collate
        self.batched = _reads_in_batches(dataset)
        self.batch_draws = False
        self.generators: Generators | None = None

    def __getitem__(self, task: Task) -> Loaded:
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
            samples = self.dataset.__getitems__(list(task.indices))
            separable = isinstance(samples, list) and len(samples) == len(task.indices) > 1
            self.batch_draws = separable and generators.have_drawn(task.indices[-1])
            if not self.batch_draws:
                return samples
        return self.read_each(task, generators)


def _reads_in_batches(dataset: Any) -> bool:
    while type(dataset) is Subset:  # it always has __getitems__, if only as a loop
        dataset = dataset.dataset
    return callable(getattr(dataset, "__getitems__", None))
