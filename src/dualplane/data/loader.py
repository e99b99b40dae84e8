"""ElasticLoader: its arguments, what a loop reads from it, and its state dict."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from torch.utils.data import IterableDataset

from dualplane import _torch
from dualplane.context import CommContext
from dualplane.data.base import LoaderBase, foreign_state, integer, limit, require_function, require_like
from dualplane.data.cursor import Cursor
from dualplane.data.indexed import IndexedSource
from dualplane.data.listed import REMEDY, BatchLister, ListedPlan
from dualplane.data.plan import BatchPlan, Position
from dualplane.errors import StateError, UsageError

_log = logging.getLogger("dualplane")

_UNSET: Any = object()  # It counts as true.
_STAND_IN_ADVICE = (
    "it reads neither loader.weight nor loader.indices. To evaluate, pass pad=False. To train, multiply the loss by "
    "loader.weight, or pass drop_last=True."
)


class ElasticLoader(LoaderBase[BatchPlan | ListedPlan]):
    """A loader of this rank's share of each global batch of a map-style dataset, whose position `State` can keep.

    Global batch k of epoch e holds the same samples at any world size and worker count, and `__getitem__` finds the
    random generators seeded by (seed, epoch, index). Iterating goes on from the position. Give every rank the same
    arguments. Iterating is collective only with `batches` or `count`, and never with `pad=False`.

    Args:
        ctx: The context whose ranks share the batches.
        dataset: Has `__len__`, and `__getitem__` or `__getitems__`.
        global_batch_size: The samples of one step over all ranks. It need not divide by the world size.
        shuffle, seed: Each epoch's order depends on the seed and the epoch alone. It is shuffled by default.
        drop_last: Whether to leave out an epoch's last global batch if it is short.
        batches: In place of `global_batch_size` and `shuffle`, a function from an epoch to its global batches, as
            lists of indices. It must give the same on every rank and each time.
        pad: Whether a rank with no share gets a stand-in batch of weight 0, or none.
        max_batch_size: Cut each share into micro-batches of at most this size, equally many on every rank.
        count: A function from a batch to its number of tokens. `weight` then gives the mean over tokens.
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
        global_batch_size: int | None = None,
        shuffle: bool = _UNSET,
        seed: int = 0,
        drop_last: bool = False,
        batches: Callable[[int], Iterable[Iterable[int]]] | None = None,
        pad: bool = True,
        max_batch_size: int | None = None,
        count: Callable[[Any], Any] | None = None,
        **dataloader_kwargs: Any,
    ) -> None:
        require_function("ElasticLoader's batches", batches)
        require_function("ElasticLoader's count", count)
        common: dict[str, Any] = {
            "size": _map_style_size(dataset),
            "max_batch_size": limit("ElasticLoader's max_batch_size", max_batch_size),
            "seed": integer("ElasticLoader's seed", seed),
            "pad": pad,
            "rank": ctx.rank,
            "world_size": ctx.world_size,
        }
        self._source = IndexedSource(ctx, dataset, count, dataloader_kwargs)
        plan: BatchPlan | ListedPlan
        if batches is not None:
            _refuse_beside_batches(
                global_batch_size=global_batch_size,
                shuffle=None if shuffle is _UNSET else shuffle,
                drop_last=drop_last or None,
            )
            plan = ListedPlan(lister=BatchLister(batches, common["size"]), **common)
        elif global_batch_size is None:
            raise UsageError(
                "ElasticLoader needs global_batch_size, the samples of one step over all ranks, or else batches, "
                "a function that lists an epoch's global batches."
            )
        else:
            plan = BatchPlan(
                global_batch_size=integer("ElasticLoader's global_batch_size", global_batch_size, least=1),
                shuffle=bool(shuffle),
                drop_last=drop_last,
                **common,
            )
            if not plan.steps(0):
                _log.warning("ElasticLoader has no batch to give: the dataset holds %d samples", plan.size)
        self._cursor = Cursor(plan, self._source.fetch, _STAND_IN_ADVICE)

    @property
    def indices(self) -> list[int]:
        """The samples of the batch last handed out; empty for a stand-in, which a rank with no share gets."""
        cursor = self._cursor
        cursor.is_weighed = True
        return [] if cursor.task.is_stand_in else cursor.task.indices

    def __len__(self) -> int:
        """The batches, micro-batches included, that this rank gets in the whole of the present epoch."""
        return self._cursor.plan.length(self.epoch)

    def state_dict(self) -> dict[str, Any]:
        """The epoch, and as `position` the samples of its finished global batches. It fits any world size."""
        plan = self._cursor.plan
        epoch, samples, micro_batches, _ = self._cursor.used = self._cursor.position
        state = {"epoch": epoch, "position": samples, "size": plan.size}
        if isinstance(plan, BatchPlan):
            return state | {"shuffle": plan.shuffle, "seed": plan.seed, "lazy": plan.is_lazy(epoch)}
        begun = epoch if samples or micro_batches else epoch - 1  # The function need not know a later one.
        digest = plan.lister.digest(plan.seed, begun) if begun >= 0 else ""
        return state | {"seed": plan.seed, "digest": digest, "digest_epoch": begun}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Move to a saved position, in the saved seed's order.

        Args:
            state: What `state_dict` gave, at any world size.

        Raises:
            StateError: If `state` is no loader's, or is for another size, `shuffle` or `batches`. Then nothing has
                changed.
        """
        own = self.state_dict()
        if isinstance(state, Mapping):
            state = {"lazy": False, **state}  # Format version 1 has no such key, and shuffled a table at any size.
            if "size" in state and (state["size"], state.get("shuffle")) != (own["size"], own.get("shuffle")):
                raise StateError(
                    f"The loader's state is for {_describe(state)}, but this loader has {_describe(own)}. Give every "
                    "rank and every restart the same dataset, or start a new run in another checkpoint directory."
                )
        require_like(state, own, "ElasticLoader")
        position = Position(state["epoch"], state["position"])
        plan = replace(self._cursor.plan, seed=state["seed"])
        if isinstance(plan, ListedPlan):
            _require_same_batches(plan, state)
            is_valid = not position.samples or position.samples in plan.batches(position.epoch).bounds
        else:
            plan = replace(plan, table_epoch=None)
            if plan.is_lazy(position.epoch) and not state["lazy"]:
                plan = replace(plan, table_epoch=position.epoch)
            is_valid = position.samples <= plan.size
        if not is_valid:
            raise foreign_state(state, own, "ElasticLoader")
        self._cursor.restore(plan, position)

    def _weigh(self) -> float:
        return self._source.weigh(self._cursor.plan, self._cursor.task)


def _map_style_size(dataset: Any) -> int:
    indexable = hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__")
    if isinstance(dataset, IterableDataset) or not indexable or not hasattr(dataset, "__len__"):
        raise UsageError(
            f"ElasticLoader needs a map-style dataset, with __getitem__ and __len__; {type(dataset).__name__} is not "
            "one. For data with no index, use dp.ElasticStream."
        )
    return len(dataset)


def _refuse_beside_batches(**arguments: Any) -> None:
    for name in [name for name, value in arguments.items() if value is not None]:
        raise UsageError(
            f"ElasticLoader takes batches or {name}, and not both: the function alone decides what each global batch "
            f"holds. Leave out {name}."
        )


def _describe(state: Mapping[str, Any]) -> str:
    return f"{state['size']} samples with " + (f"shuffle={state['shuffle']}" if "shuffle" in state else "batches=")


def _require_same_batches(plan: ListedPlan, state: Mapping[str, Any]) -> None:
    epoch = state["digest_epoch"]
    if epoch >= 0 and plan.lister.digest(plan.seed, epoch) != state["digest"]:
        plan.lister.forget(plan.seed, epoch)
        raise StateError(
            f"ElasticLoader's batches({epoch}) returns other lists than when this state was saved, so its position "
            f"means nothing. {REMEDY} For other batches, start a new run in another checkpoint directory."
        )
