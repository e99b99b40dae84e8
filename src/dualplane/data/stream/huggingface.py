"""A Hugging Face IterableDataset as shards. All that is known of its insides is here, and it is never imported."""

import logging
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from dualplane import rng
from dualplane.errors import UsageError

_log = logging.getLogger("dualplane")

_SETTINGS = ("n", "buffer_size", "num_times", "probabilities", "stopping_strategy")
_COUNTING = ("SkipExamplesIterable", "TakeExamplesIterable")


@dataclass(frozen=True)
class DatasetShard:
    """One of a dataset's `count` shards."""

    dataset: Any
    count: int
    index: int
    sources: list[Any]  # the arguments that say what it reads, such as its files
    settings: list[Any]  # what else decides its samples
    functions: list[Any]  # those of `map` and `filter`
    reshuffles: bool

    def open(self, epoch: int) -> Iterable[Any]:
        shard = self.dataset.shard(self.count, self.index)
        for stage in _stages_of(shard):
            # `shuffle` interleaves even a single source, on a thread, and after a Parquet file it then sleeps for 5 s.
            if hasattr(stage, "max_input_shards") and stage.num_shards == 1:
                stage.max_input_shards = 0
        if self.reshuffles:
            shard.set_epoch(epoch)
        samples: Iterable[Any] = shard
        return samples


def is_iterable_dataset(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def shards_of(dataset: Any) -> list[DatasetShard]:
    """Its own shards, if together they have the samples that it has."""
    count = dataset.num_shards
    if count > 1 and (operation := next(filter(None, map(_unshardable, _stages_of(dataset))), None)):
        _log.warning(
            "ElasticStream reads this dataset as one shard, since its %s gives other samples shard by shard. So one "
            "process reads it all, and a resume reads from its start. If those samples will do, pass "
            "[dataset.shard(%d, i) for i in range(%d)].",
            operation,
            count,
            count,
        )
        count = 1
    return cut(dataset, count)


def cut(dataset: Any, count: int) -> list[DatasetShard]:
    if getattr(dataset, "_distributed", None) is not None:
        raise UsageError("ElasticStream shares out the samples itself. Pass the dataset without split_dataset_by_node.")
    stages = _stages_of(dataset)
    sources = [source for stage in stages for source in _sources_of(stage)]
    settings = [getattr(stage, name) for stage in stages for name in _SETTINGS if hasattr(stage, name)]
    generators = [rng.get_state(stage.generator) for stage in stages if hasattr(stage, "generator")]
    functions = [getattr(stage, name, None) for stage in stages for name in ("function", "mask_function", "fn_kwargs")]
    # After a shuffle, `take` and `skip` would choose other samples in each epoch, and so mix a train and a test set.
    chosen_from = [inner for stage in stages if type(stage).__name__ in _COUNTING for inner in _below(stage)]
    reshuffles = bool(generators) and not any(hasattr(stage, "generator") for stage in chosen_from)
    return [
        DatasetShard(dataset, count, index, sources[index::count], settings + generators, functions, reshuffles)
        for index in range(count)
    ]


def _stages_of(dataset: Any) -> list[Any]:
    return _below(dataset._ex_iterable)  # noqa: SLF001 (it has no public way to its files)


def _below(stage: Any) -> list[Any]:
    inputs = [stage.ex_iterable] if hasattr(stage, "ex_iterable") else getattr(stage, "ex_iterables", [])
    return [stage, *(inner for one in inputs for inner in _below(one))]


def _unshardable(stage: Any) -> str | None:
    if type(stage).__name__ in _COUNTING:
        return "take or skip"
    if getattr(stage, "stopping_strategy", None) in ("first_exhausted", "all_exhausted"):
        return f"interleaving until {stage.stopping_strategy!r}"
    return "with_indices" if getattr(stage, "with_indices", False) else None


def _sources_of(stage: Any) -> list[Any]:
    """The arguments for each shard of a stage that reads. A list has one for each, and any other value is for all."""
    if not hasattr(stage, "kwargs"):
        return []
    values = [value for _, value in sorted(stage.kwargs.items())]
    rows = [[one[at] if isinstance(one, list) and one else one for one in values] for at in range(stage.num_shards)]
    # What has a `last_item` is a lazy list of the files that another argument names.
    return [[value for value in row if not hasattr(value, "last_item")] for row in rows]
