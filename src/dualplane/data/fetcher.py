"""The DataLoader behind a loader, which is there for its workers."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from dualplane import _torch
from dualplane.errors import UsageError

_REFUSED_OPTIONS = {
    "batch_size": "Give global_batch_size, the samples of all ranks together; max_batch_size caps one rank's batch.",
    "generator": "Give seed, which fixes the order and the augmentations.",
}


class Fetcher:
    """One DataLoader that serves any run of tasks, and so keeps its persistent workers.

    Args:
        loader: The name of the class that the user has called.
        results: Gives a tuple for each task that it is indexed with. Its `dataset` is the user's.
        options: The user's arguments for the DataLoader.
        refused: More options that make no sense for this loader, each with its remedy.
    """

    def __init__(self, loader: str, results: Any, options: Mapping[str, Any], refused: Mapping[str, str]) -> None:
        options = dict(options)
        for name, remedy in {**_REFUSED_OPTIONS, **refused}.items():
            if options.pop(name, None) is not None:
                raise UsageError(f"{loader} takes no {name}. {remedy}")
        if not options.get("in_order", True):
            raise UsageError(f"{loader} takes no in_order=False. Its position holds only if batches come in order.")
        self._sampler = _TaskSampler()
        self._dataloader = DataLoader(
            results,
            batch_size=None,
            sampler=self._sampler,
            collate_fn=tuple,
            worker_init_fn=partial(_start_worker, options.pop("worker_init_fn", None)),
            generator=torch.Generator(),  # without one, each iteration draws from the global generator
            **options,
        )
        self.workers = self._dataloader.num_workers

    def fetch(self, tasks: Iterable[Any]) -> Iterator[Any]:
        """The results in the order of the tasks, which the workers take in turn."""
        self._sampler.tasks = tasks
        return _torch.iterate_loader(self._dataloader)


class _TaskSampler:
    """A sampler whose tasks can be exchanged, as a DataLoader's sampler itself cannot."""

    tasks: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tasks)


def _start_worker(worker_init_fn: Callable[[int], None] | None, worker_id: int) -> None:
    """Make `get_worker_info().dataset` the user's own dataset, as their `worker_init_fn` expects."""
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)
    if worker_init_fn is not None:
        worker_init_fn(worker_id)
