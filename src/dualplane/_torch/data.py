"""The insides of the DataLoader."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import _utils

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
