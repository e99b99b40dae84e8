"""The insides of the DataLoader."""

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


def iterates_as_torch_does(loader: Any) -> bool:
    cls: Any = type(loader)
    stock = DataLoader.__iter__, DataLoader._get_iterator
    return issubclass(cls, DataLoader) and (cls.__iter__, cls._get_iterator) == stock


def forget_workers(loader: DataLoader[Any]) -> None:
    """Have a copy of a loader with persistent workers start its own."""
    loader._iterator = None
