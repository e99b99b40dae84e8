"""A loader with no indices. A restart loads the pass's batches again, and drops those that were used."""

from collections.abc import Mapping
from typing import Any

import torch
import xxhash

from dualplane.integrations.replay.passes import PassRecord, ReplayedPasses

_CHECKED_ELEMENTS = 256


class StreamedPasses(ReplayedPasses):
    """The recorder for such a loader, whose logged steps are its own.

    Args:
        again: How many of a pass's first batches a resume gives once more, before the unused ones.
    """

    def __init__(self, loader: Any, again: int) -> None:
        super().__init__(loader)
        self._again = again

    def _source(self) -> Any:
        return self._loader

    def _open(self) -> None:
        is_restart = self._inner is None and self._worker_seeds  # Workers that stay were lost between two passes.
        before = self._variables.read()
        if is_restart:
            self._variables.write(self._worker_seeds)
        is_new = self._inner is None
        self._inner = self._copy_loader() if is_new else self._inner
        self._iterator = self._log.run(self._inner.__iter__)
        self._opens = 1
        if is_restart:
            self._variables.write(before)
        elif is_new:
            self._note_worker_seeds(before)

    def _fetch(self) -> Any:
        assert self._iterator is not None
        return self._take(self._log.run(self._iterator.__next__))

    def _replay_pass(self, record: PassRecord, fetched: int, used: int) -> list[Any]:
        self._inner = self._copy_loader()
        self._variables.write(self._worker_seeds)
        replayed, self._iterator = self._replay_source(record, self._inner)
        return [
            batch for number, batch in enumerate(map(self._take, replayed)) if number >= used or number < self._again
        ]

    def _take(self, fetched: Any) -> Any:
        batch = self._unpack(fetched)
        self._check = _hash_of(batch)
        return batch


def _hash_of(batch: Any) -> int | None:
    """Of the start of its first tensor."""
    while isinstance(batch, Mapping | list | tuple) and batch:
        batch = next(iter(batch.values() if isinstance(batch, Mapping) else batch))
    if type(batch) is not torch.Tensor or not batch.is_cpu or batch.layout is not torch.strided or batch.is_nested:
        return None
    return xxhash.xxh3_64_intdigest(repr(batch.flatten()[:_CHECKED_ELEMENTS].tolist()).encode())
