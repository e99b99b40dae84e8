"""The insides of the DataLoader."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader, _utils

# What a DataLoader does to a batch under `pin_memory=True`.
pin_batch: Callable[[Any], Any] = _utils.pin_memory.pin_memory


@contextmanager
def outside_worker() -> Iterator[None]:
    """Make `get_worker_info()` give None, as it does in the main process."""
    info = _utils.worker._worker_info
    _utils.worker._worker_info = None
    try:
        yield
    finally:
        _utils.worker._worker_info = info


def iterate_loader(loader: DataLoader[Any]) -> Iterator[Any]:
    """`iter(loader)`, whose workers end at once even if the cycle collector frees it.

    The collector would close the workers' queues before the iterator could tell them to end, and the iterator would
    then wait 5 s for each. So the queues are held from outside the cycle.
    """
    is_new = loader._iterator is None
    iterator = iter(loader)
    if is_new and loader.num_workers:
        weakref.finalize(iterator, id, vars(iterator).get("_index_queues"))
    return iterator


def iterates_as_torch_does(loader: Any) -> bool:
    cls: Any = type(loader)
    stock = DataLoader.__iter__, DataLoader._get_iterator
    return issubclass(cls, DataLoader) and (cls.__iter__, cls._get_iterator) == stock


def forget_workers(loader: DataLoader[Any]) -> None:
    """Have a copy of a loader with persistent workers start its own."""
    loader._iterator = None
