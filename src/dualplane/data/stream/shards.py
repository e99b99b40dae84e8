"""What a stream's shards are, and how to open one."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch

from dualplane.data.generators import Generators, find_generators
from dualplane.data.stream import huggingface
from dualplane.data.stream.huggingface import DatasetShard
from dualplane.errors import UsageError

_NAMES = (str, bytes, os.PathLike)
_DATA = (*_NAMES, int, list, tuple, range, dict, np.ndarray, torch.Tensor, DatasetShard)  # shards that run no code


class Shards:
    """A stream's shards with the function that reads them, checked."""

    def __init__(self, shards: Any, read: Callable[[Any], Iterable[Any]] | None) -> None:
        self.read = read
        self._items = _list_shards(shards, has_read=read is not None)
        if not self._items:
            raise UsageError("ElasticStream was given no shards. If they come from a glob, check its pattern.")

    def __len__(self) -> int:
        return len(self._items)

    def open(self, index: int, epoch: int) -> Iterator[Any]:
        shard = self._items[index]
        if self.read is None:
            return iter(shard.open(epoch) if isinstance(shard, DatasetShard) else shard)
        samples = self.read(shard)
        if isinstance(samples, Mapping) or samples is None:
            raise UsageError(f"read must yield the shard's samples one by one; it returned {samples!r:.100}.")
        return iter(samples)

    @cached_property
    def holders(self) -> dict[str, Any]:
        """The program's code that gives the samples, which may have generators of its own."""
        functions = {id(one): one for shard in self._items if type(shard) is DatasetShard for one in shard.functions}
        return {"read": self.read, "functions": list(functions.values())}

    def generators_of(self, index: int, common: Generators) -> Generators | None:
        """The generators that the holders and this shard lead to. None if the shard adds none to the `common` ones."""
        holder = {"shard": self._items[index]}
        if isinstance(self._items[index], _DATA) or not list(find_generators(holder)):
            return None
        found = Generators(*common.key, self.holders | holder)
        return found if len(found) > len(common) else None

    def identity(self, index: int) -> Any:
        """A value that tells this shard from others."""
        shard = self._items[index]
        return [shard.sources, shard.settings] if isinstance(shard, DatasetShard) else shard

    def name(self, index: int) -> str:
        shard = self._items[index]
        if isinstance(shard, DatasetShard):
            files = {os.fsdecode(one): None for row in shard.sources for one in row if isinstance(one, _NAMES)}
            return f"shard {index} of the dataset" + (f" ({', '.join(files):.1000})" if files else "")
        text = os.fsdecode(shard) if isinstance(shard, _NAMES) else repr(shard)
        if text == object.__repr__(shard):
            text = f"{type(shard).__name__} with {getattr(shard, '__dict__', {})}"
        return f"shard {index} ({text:.1000})"


def _list_shards(shards: Any, *, has_read: bool) -> list[Any]:
    if huggingface.is_iterable_dataset(shards):
        if has_read:
            raise UsageError("ElasticStream takes no read with a Hugging Face IterableDataset. Use its map instead.")
        return huggingface.shards_of(shards)
    if isinstance(shards, (*_NAMES, Mapping)) or not (hasattr(shards, "__len__") and hasattr(shards, "__getitem__")):
        raise UsageError(
            "ElasticStream's shards must be a sequence, in the same order on every rank, or a Hugging Face "
            f"IterableDataset; got {shards!r:.100}. Pass sorted(paths), or [shard] for a single one."
        )
    if has_read:
        return list(shards)
    for shard in shards:
        if isinstance(shard, (*_NAMES, Mapping, Iterator)) or not isinstance(shard, Iterable):
            raise UsageError(
                "ElasticStream needs read, a function that yields one shard's samples, unless each shard is a "
                f"collection of samples that can be iterated again and again; got {shard!r:.100}."
            )
    return [huggingface.cut(one, 1)[0] if huggingface.is_iterable_dataset(one) else one for one in shards]
