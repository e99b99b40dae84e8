"""ElasticLoader: its arguments, what a loop reads from it, and its state dict."""

from __future__ import annotations

import copy
import logging
import operator
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch.utils.data import IterableDataset

from dualplane import _torch
from dualplane.context import CommContext
from dualplane.data.batches import Fetcher
from dualplane.data.cursor import Cursor
from dualplane.data.plan import BatchPlan, Position
from dualplane.errors import StateError, UsageError
from dualplane.health.call_sites import call_path

_log = logging.getLogger("dualplane")


class ElasticLoader:
    """A loader of this rank's share of each global batch of a map-style dataset, whose position `State` can keep.

    Global batch k of epoch e holds the same samples at any world size and worker count, and `__getitem__` finds the
    random generators seeded by (seed, epoch, index). Iterating goes on from the position. Give every rank the same
    arguments: the loader itself never communicates.

    Args:
        ctx: The context whose ranks share the batches.
        dataset: Has `__len__`, and `__getitem__` or `__getitems__`.
        global_batch_size: The samples of one step over all ranks. It need not divide by the world size.
        shuffle, seed: Each epoch's order depends on the seed and the epoch alone.
        drop_last: Whether to leave out an epoch's last global batch if it is short.
        pad: Whether a rank with no share gets a stand-in batch of weight 0, or none.
        max_batch_size: Cut each share into micro-batches of at most this size, equally many on every rank.
        **dataloader_kwargs: For `torch.utils.data.DataLoader`, except those that choose or order the samples.

    Raises:
        ValueError: If the dataset is not map-style, or an argument is not valid.
    """

    @_torch.not_compiled
    def __init__(
        self,
        ctx: CommContext,
        dataset: Any,
        *,
        global_batch_size: int,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        pad: bool = True,
        max_batch_size: int | None = None,
        **dataloader_kwargs: Any,
    ) -> None:
        plan = BatchPlan(
            size=_map_style_size(dataset),
            global_batch_size=_integer("global_batch_size", global_batch_size, least=1),
            max_batch_size=None if max_batch_size is None else _integer("max_batch_size", max_batch_size, least=1),
            shuffle=bool(shuffle),
            seed=_integer("seed", seed),
            drop_last=drop_last,
            pad=pad,
            rank=ctx.rank,
            world_size=ctx.world_size,
        )
        if not plan.steps(0):
            _log.warning("ElasticLoader has no batch to give: the dataset holds %d samples", plan.size)
        self._cursor = Cursor(plan, Fetcher(dataset, dataloader_kwargs).fetch)

    @property
    def epoch(self) -> int:
        """The number of finished passes. It rises when an iteration ends, not when its last batch is handed out."""
        return self._cursor.position.epoch

    @property
    def indices(self) -> list[int]:
        """The samples of the batch last handed out; empty for a stand-in, which a rank with no share gets."""
        cursor = self._cursor
        cursor.is_weighed = True
        return cursor.task.indices if cursor.task.weight else []

    @property
    def weight(self) -> float:
        """The factor for that batch's mean loss that makes DDP's average the mean over the global batch."""
        cursor = self._cursor
        cursor.is_weighed = True
        cursor.used = cursor.position
        return cursor.task.weight

    @property
    def ends_step(self) -> bool:
        """Whether that batch is the last of the micro-batches into which `max_batch_size` cuts a share."""
        return self._cursor.task.then.micro_batches == 0

    def __len__(self) -> int:
        """The batches, micro-batches included, that this rank gets in a whole epoch."""
        plan = self._cursor.plan
        steps = plan.steps(0)
        if not steps:
            return 0
        return (len(steps) - 1) * len(plan.cut(steps[0])) + len(plan.cut(steps[-1]))

    @_torch.not_compiled
    def __iter__(self) -> Iterator[Any]:
        """Go on from the position to the end of its epoch. A running iteration follows `load_state_dict`."""
        return self._cursor.iterate(call_path())

    def __copy__(self) -> ElasticLoader:
        """A loader over the same dataset, whose position is its own."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _cursor=copy.copy(self._cursor))
        return twin

    def state_dict(self) -> dict[str, Any]:
        """The epoch, and as `position` the samples of its finished global batches. It fits any world size."""
        plan = self._cursor.plan
        epoch, samples, _ = self._cursor.position
        self._cursor.used = self._cursor.position
        order = {"size": plan.size, "shuffle": plan.shuffle, "seed": plan.seed, "lazy": plan.is_lazy(epoch)}
        return {"epoch": epoch, "position": samples, **order}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Move to a saved position, in the saved seed's order.

        Args:
            state: What `state_dict` gave, at any world size.

        Raises:
            StateError: If `state` is no loader's, or is for another size or `shuffle`. Then nothing has changed.
        """
        own = self.state_dict()
        if isinstance(state, Mapping):
            state = {"lazy": False, **state}  # Format version 1 has no such key, and shuffled a table at any size.
        typed = isinstance(state, Mapping) and all(type(state.get(key)) is type(value) for key, value in own.items())
        if not typed or state["epoch"] < 0 or not 0 <= state["position"] <= state["size"]:
            raise StateError(f"This is not the state of an ElasticLoader, which looks like {own}: {state!r:.200}")
        if (state["size"], state["shuffle"]) != (own["size"], own["shuffle"]):
            raise StateError(
                f"The loader's state is for {state['size']} samples with shuffle={state['shuffle']}, but this loader "
                f"has {own['size']} samples with shuffle={own['shuffle']}. Give every rank and every restart the same "
                "dataset, or start a new run in another checkpoint directory."
            )
        plan = replace(self._cursor.plan, seed=state["seed"], table_epoch=None)
        if plan.is_lazy(state["epoch"]) and not state["lazy"]:
            plan = replace(plan, table_epoch=state["epoch"])
        self._cursor.restore(plan, Position(state["epoch"], state["position"]))


def cursor_of(value: Any) -> Cursor | None:
    """The cursor of one of dualplane's loaders, for a State. None for any other value."""
    return value._cursor if issubclass(type(value), ElasticLoader) else None  # noqa: SLF001


def _map_style_size(dataset: Any) -> int:
    indexable = hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__")
    if isinstance(dataset, IterableDataset) or not indexable or not hasattr(dataset, "__len__"):
        raise UsageError(
            f"ElasticLoader needs a map-style dataset, with __getitem__ and __len__; {type(dataset).__name__} is not "
            "one. To resume a stream, put torchdata's StatefulDataLoader in the State as dp.PerRank(loader)."
        )
    return len(dataset)


def _integer(name: str, value: Any, least: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or (least is not None and value < least):
        rule = "an integer" if least is None else f"an integer of at least {least}"
        raise UsageError(f"ElasticLoader's {name} must be {rule}; got {value!r}.")
    return operator.index(value)
