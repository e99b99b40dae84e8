"""Keeping a run's global batch, its epochs' order and its schedule on another number of ranks."""

import copy
import math
from typing import Any, NoReturn

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from dualplane.data import cursor_of
from dualplane.errors import StateError
from dualplane.integrations.layout import BatchLayout
from dualplane.integrations.lightning import private
from dualplane.integrations.lightning.data import LoopLoaders
from dualplane.integrations.replay import ResumableLoader
from dualplane.integrations.run import Progress, TrainerRun

_SETTINGS = "the loader's batch_size and accumulate_grad_batches"


class Resizer:
    """The keeper of a run's layout. The script's settings that count batches mean steps of its own accumulation."""

    _asked: BatchLayout

    def __init__(self, trainer: Any, run: TrainerRun) -> None:
        self._trainer = trainer
        self._run = run
        self._before = run.layout_before
        self._layout: BatchLayout | None = None
        self._borrowed: list[Any] | None = None  # This epoch's order, if that is not the present sampler's.

    @property
    def is_exact(self) -> bool:
        return self._before == self._layout and self._run.preview["world_size"] == self._run.ctx.world_size

    def recount(self, batches: int) -> int:
        """A number of the last commit's batches, in the present ones."""
        assert self._before is not None and self._layout is not None
        return -(-batches * self._layout.accumulation // self._before.accumulation)

    def cut(self, combined: Any) -> None:
        """Give the loaders that Lightning has just made their batch size, and their number of batches."""
        layout = self._layout or self._choose(combined.flattened)
        loader = combined.flattened[0]
        if layout.batch_size != self._asked.batch_size:
            size, rest = divmod(_batch_size(loader) * layout.batch_size, self._asked.batch_size)
            if rest or len(combined.flattened) > 1 or not _has_stock_batches(loader):
                self._refuse(f"its loaders cannot be given another batch size, for {layout}. Set {_SETTINGS} to that")
            loader = _with_batches(loader, size, loader.sampler)
            combined.flattened = [loader]
        limit = self._trainer.limit_train_batches
        if isinstance(limit, int) and layout != self._asked:
            limit = math.ceil(limit * layout.accumulation / self._asked.accumulation)
            combined.limits = [min(limit, _length(one)) for one in combined.flattened]
        elif isinstance(limit, float) and layout != self._first and len(combined.flattened) == 1:
            combined.limits = min(_length(loader), self._batches_for_first_steps(loader, limit))

    def pace_schedulers(self) -> None:
        """Lightning counts a scheduler's `frequency` in batches."""
        if self._layout is not None and self._layout.accumulation != self._asked.accumulation:
            for config in self._trainer.lr_scheduler_configs:
                if config.interval == "step":
                    steps = config.frequency // math.gcd(config.frequency, self._asked.accumulation)
                    config.frequency = steps * self._layout.accumulation if steps > 1 else 1

    def read(self, *, is_in_pass: bool) -> Progress:
        """What the next restart needs to know."""
        self._borrowed = self._borrowed if is_in_pass else None
        return {
            "first_layout": list(self._first),
            "world_size": self._run.ctx.world_size,
            "accumulation": self._trainer.accumulate_grad_batches,
            "batches": self._trainer.num_training_batches,
            "order": self._borrowed or self._order(),
            "is_borrowed": self._borrowed is not None,
        }

    def resume(self, loaders: LoopLoaders, positions: list[Any]) -> None:
        """Refuse a layout in which the epoch cannot go on, and give it its order if the sampler now has another."""
        trainer = self._trainer
        saved = self._run.shared
        assert self._before is not None and self._layout is not None
        if self._before == self._layout:
            trainer.accumulate_grad_batches = saved["accumulation"]
        if not self.is_exact and trainer.num_training_batches < math.inf:
            steps = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
            if steps != (steps_before := math.ceil(saved["batches"] / saved["accumulation"])):
                self._refuse(f"its epoch of {steps_before} steps would have {steps}. Start it as it was")
        if not saved["is_in_pass"] or (self._before == self._layout and not saved["is_borrowed"]):
            return
        order = saved["order"]
        now = self._order()
        if not (order and now) or (order != now and "wrapped" in order[0]):
            self._refuse(
                "the rest of this epoch would be other samples: only a single DataLoader with a DistributedSampler, "
                "dp.ElasticLoader and dp.ElasticStream keep their order. Start it as it was until the epoch is over"
            )
        if order != now or saved["is_borrowed"]:
            self._borrowed = ["drawn", positions[0]] if order == ["drawn"] else order
            loaders.substitute = self._in_order(loaders.as_given, *self._borrowed)

    def _choose(self, loaders: list[Any]) -> BatchLayout:
        trainer = self._trainer
        asked = BatchLayout(self._shard()[1], _batch_size(loaders[0]), trainer.accumulate_grad_batches)
        if all(cursor_of(loader) is not None for loader in loaders):  # They keep their global batch themselves.
            asked = BatchLayout(1, 1, asked.accumulation)
        layout = self._layout = self._run.choose_layout(asked, _SETTINGS)
        self._asked = asked
        self._first = BatchLayout(*self._run.preview.get("first_layout", layout))
        if layout.accumulation != asked.accumulation and not trainer.lightning_module.automatic_optimization:
            self._refuse(
                f"manual optimization cannot accumulate. Set the batch size to {layout.samples // layout.ranks}"
            )
        if self._before is not None and layout.accumulation != self._before.accumulation:
            has_schedule = any(private.is_a(one, "GradientAccumulationScheduler") for one in trainer.callbacks)
            if has_schedule or self._run.preview["accumulation"] != self._before.accumulation:
                self._refuse("it sets accumulate_grad_batches as it goes. Change the batch size instead")
        trainer.accumulate_grad_batches = layout.accumulation
        if isinstance(trainer.val_check_interval, int):
            trainer.val_check_interval = max(1, trainer.val_check_interval * layout.accumulation // asked.accumulation)
        return layout

    def _batches_for_first_steps(self, loader: Any, share: float) -> float:
        """Where batches are dropped, their size decides how many steps an epoch has. The first layout's holds."""
        assert self._layout is not None
        if not _is_indexed(loader):
            return _length(loader) if share == 1 else int(_length(loader) * share)
        sampler = loader.sampler
        samples = len(sampler.dataset if isinstance(sampler, DistributedSampler) else sampler)  # type: ignore[arg-type]
        size = _batch_size(loader) * self._first.batch_size / self._layout.batch_size
        own = (math.floor if getattr(sampler, "drop_last", False) else math.ceil)(samples / self._first.ranks)
        batches = (math.floor if loader.batch_sampler.drop_last else math.ceil)(own / size)
        return math.ceil(int(batches * share) * self._layout.accumulation / self._first.accumulation)

    def _order(self) -> list[Any]:
        """What decides the order of an epoch's samples over all ranks. Empty if that depends on the layout."""
        loaders = private.combined_of(self._trainer.fit_loop).flattened
        if len(loaders) > 1 or not _is_indexed(loaders[0]):
            return []
        sampler = loaders[0].sampler
        if isinstance(sampler, DistributedSampler):
            return ["distributed" if type(sampler) is DistributedSampler else "wrapped", sampler.shuffle, sampler.seed]
        return ["drawn"] if self._shard()[1] == 1 else []

    def _in_order(self, given: Any, kind: str, *facts: Any) -> Any:
        """The loader, with this rank's share of an order that another layout began."""
        combined = private.combined_of(self._trainer.fit_loop)
        loader = combined.flattened[0]
        if kind == "distributed":
            sampler: Any = DistributedSampler(loader.dataset, 1, 0, *facts)
            sampler.set_epoch(self._trainer.current_epoch)
            order = list(sampler)
        else:
            given = (given if isinstance(given, type(combined)) else type(combined)(given)).flattened[0]
            numbers: Any = range(len(given.dataset))
            indices = ResumableLoader(
                DataLoader(numbers, 1, sampler=given.sampler, generator=given.generator, collate_fn=list)
            )
            indices.resume(facts[0], 1, is_exact=False)
            order = [0, *(batch[0] for batch in indices)]  # The first has been used.
        rank, ranks = self._shard()
        padded = order + order[-ranks:] * ranks
        return _with_batches(loader, _batch_size(loader), padded[rank::ranks][: len(loader.sampler)])

    def _shard(self) -> tuple[int, int]:
        found = self._trainer.distributed_sampler_kwargs or {}
        return found.get("rank", 0), found.get("num_replicas", 1)

    def _refuse(self, why: str) -> NoReturn:
        raise StateError(
            f"this run has a global batch of {self._before}, and cannot go on with {self._shard()[1]} ranks, since "
            f"{why}. Nothing is lost."
        )


def _length(loader: Any) -> float:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return math.inf


def _batch_size(loader: Any) -> int:
    holders = getattr(loader, "batch_sampler", None), loader
    return next((size for one in holders if isinstance(size := getattr(one, "batch_size", None), int)), 1)


def _has_stock_batches(loader: Any) -> bool:
    sampler = getattr(loader, "batch_sampler", None)
    is_stock = isinstance(sampler, BatchSampler) and type(sampler).__module__.startswith(("torch.", "torchdata."))
    return isinstance(loader, DataLoader) and is_stock


def _is_indexed(loader: Any) -> bool:
    return _has_stock_batches(loader) and not isinstance(loader.dataset, IterableDataset)


def _with_batches(loader: Any, size: int, sampler: Any) -> Any:
    """A copy, since a DataLoader refuses these assignments."""
    batches = copy.copy(loader.batch_sampler)
    vars(batches).update(batch_size=size, sampler=sampler)
    twin = copy.copy(loader)
    vars(twin).update(batch_size=size, sampler=sampler, batch_sampler=batches)
    return twin
