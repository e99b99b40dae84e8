"""The Trainer's loaders, which Accelerate has wrapped."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard, IterableDatasetShard
from torch.utils.data import DataLoader, IterableDataset
from transformers.trainer_pt_utils import LengthGroupedSampler
from transformers.trainer_utils import has_length

from dualplane.errors import StateError
from dualplane.integrations.hugging_face import private
from dualplane.integrations.layout import BatchLayout
from dualplane.integrations.replay import ResumableLoader


class TrainerLoader:
    """One of those loaders, made resumable. `used` counts the batches of its pass that the Trainer has taken.

    Accelerate either gives each rank a loader of its own, or has rank 0 load for all ranks and dispatch the batches.
    """

    def __init__(self, loader: Any) -> None:
        self.used = 0
        self.has_length = has_length(loader)
        self.is_exhausted = False  # Whether the Trainer has asked for more than the pass had.
        self._is_dispatched = type(loader) is DataLoaderDispatcher
        self._loads = 1  # How many batches rank 0 loads for each that the Trainer takes.
        self._repeats_first = False
        if self._is_dispatched and not loader.split_batches:
            self._loads = loader.state.num_processes
        if type(loader) in (DataLoaderShard, DataLoaderDispatcher):
            # The dispatcher fills an epoch's last batch up from its first.
            self.resumable = ResumableLoader(loader.base_dataloader, again=self._loads if self._is_dispatched else 0)
            loader.base_dataloader = self.resumable
            self.outer = loader
        else:
            self.resumable = self.outer = ResumableLoader(loader)

    def take(self, batches: Iterator[Any]) -> Iterator[Any]:
        if self._repeats_first:
            self._repeats_first = False
            next(batches, None)
        return map(self._count, batches)

    def resume(self, position: Any, used: int, epoch: int, *, is_exact: bool) -> None:
        self.used = used
        self._repeats_first = self._is_dispatched and used > 0
        for holder in (self.outer, *self._samplers()[1:2]):
            if hasattr(holder, "set_epoch"):
                holder.set_epoch(epoch)
        is_idle = self._is_dispatched and self.outer.state.process_index != 0
        self.resumable.resume(position, 0 if is_idle else used * self._loads, is_exact=is_exact)

    def batch_size(self) -> int | None:
        """This rank's, if the loader tells."""
        holders = (self.resumable.loader, *self._samplers()[:1])
        return next(filter(None, (getattr(holder, "batch_size", None) for holder in holders)), None)

    def keep_order(self, grouping: int | None) -> int | None:
        """Grouping by length depends on a rank's share of a step. Sets the run's first share, and returns it."""
        for sampler in self._samplers():
            if isinstance(sampler, LengthGroupedSampler):
                sampler.batch_size = grouping or sampler.batch_size
                return int(sampler.batch_size)
        return None

    def require_same_order(self, before: BatchLayout, now: BatchLayout) -> None:
        """Raise StateError if the rest of an epoch would be other samples in the new layout."""
        loader = self.resumable.loader
        if not isinstance(loader, DataLoader) or not isinstance(loader.dataset, IterableDataset):
            return
        remedy = f"Start the run as it was, with a global batch of {before}, until the epoch is over. Nothing is lost."
        if not self._is_dispatched and type(loader.dataset) is not IterableDatasetShard and before.ranks != now.ranks:
            raise StateError(
                f"each rank reads a part of its own of this stream, so {now.ranks} ranks cannot go on where "
                f"{before.ranks} were. {remedy} A stream that Accelerate dispatches can be resized at any step."
            )
        turns = {one.batch_size * (1 if self._is_dispatched else one.ranks) for one in (before, now)}
        if loader.num_workers > 1 and len(turns) > 1:
            raise StateError(
                f"this stream's {loader.num_workers} workers take turns by the batch, so its order would change with "
                f"the batch size. {remedy} With dataloader_num_workers=1 it can be resized at any step."
            )

    def _count(self, batch: Any) -> Any:
        self.used += 1
        return batch

    def _samplers(self) -> list[Any]:
        """From the loader's own, inwards."""
        found = [self.resumable.loader]
        while (inner := _first_of(found[-1], "batch_sampler", "sampler")) is not None and len(found) < 8:
            found.append(inner)
        return found[1:]


class _Length:
    """A loader, as far as the Trainer's count of its steps looks at it."""

    def __init__(self, batches: int, dataset: Any) -> None:
        self.dataset = dataset
        self._batches = batches

    def __len__(self) -> int:
        return self._batches


class EvalLoaders:
    """The evaluation loaders with persistent workers. Starting those draws a seed, which a restart must not repeat."""

    def __init__(self, trainer: Any) -> None:
        self.saved: dict[str, bytes] = {}  # The positions of those that have not been asked for since a restart.
        self._trainer = trainer
        self._loaders: dict[str, TrainerLoader] = {}

    def get(self, get_loader: Callable[..., Any], eval_dataset: Any = None, *args: Any, **kwargs: Any) -> Any:
        kept = private.kept_eval_loaders(self._trainer)
        loader = get_loader(eval_dataset, *args, **kwargs)
        name = eval_dataset if isinstance(eval_dataset, str) else ""
        if len(private.kept_eval_loaders(self._trainer)) > len(kept):
            self._loaders[name] = TrainerLoader(loader)
        if name in self._loaders and name in self.saved:
            self._loaders[name].resumable.resume(self.saved.pop(name), 0)
        return loader

    def positions(self) -> dict[str, bytes]:
        for loader in self._loaders.values():
            loader.resumable.end_pass()
        return {name: loader.resumable.position() for name, loader in self._loaders.items()} | self.saved


def cut_as_before(loader: Any, samples: int, before: BatchLayout, now: BatchLayout) -> Any:
    """A `drop_last` loader's length, less what `before` dropped. Raises StateError if it is a step short."""
    kept = samples - samples % (before.ranks * before.batch_size)
    batches = min(len(loader), math.ceil(kept / (now.ranks * now.batch_size)))
    if math.ceil(batches / now.accumulation) < math.ceil(kept / before.samples):
        raise StateError(
            f"with a global batch of {now}, dataloader_drop_last would drop each epoch's last step, and so change the "
            f"schedule. Start the run as it began, with {before}, or with a per_device_train_batch_size that, times "
            f"the number of ranks, divides {before.ranks * before.batch_size}. Nothing is lost."
        )
    return _Length(batches, getattr(loader, "dataset", None))


def _first_of(holder: Any, *names: str) -> Any:
    return next((one for one in (getattr(holder, name, None) for name in names) if one is not None), None)
