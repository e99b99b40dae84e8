"""ElasticStream: its arguments and its state dict."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from dualplane import _torch
from dualplane.context import CommContext
from dualplane.data.base import LoaderBase, foreign_state, integer, limit, require_function, require_like
from dualplane.data.cursor import Cursor
from dualplane.data.lockstep import gather_or_raise
from dualplane.data.plan import Position
from dualplane.data.stream.feed import StreamSource
from dualplane.data.stream.fingerprints import Fingerprints, digest_of_list
from dualplane.data.stream.merge import Bookmark, StreamPlan
from dualplane.data.stream.shards import Shards
from dualplane.errors import StateError
from dualplane.formatting import disagreement, ranks_by_value

_STAND_IN_ADVICE = "it does not read stream.weight. Multiply the loss by it, or skip the batches of weight 0."


class ElasticStream(LoaderBase[StreamPlan]):
    """A loader of this rank's share of each global batch of data that has no index, whose position `State` can keep.

    Global batch k of epoch e holds the same samples at any world size and worker count, and each sample comes once an
    epoch. Only an epoch's last global batch is short. Making a stream and iterating it are collective.

    Args:
        ctx: The context whose ranks share the batches.
        shards: A sequence, of paths or URLs for instance; or a Hugging Face `IterableDataset`.
        global_batch_size: The samples of one step over all ranks. It need not divide by the world size.
        read: A function that yields one shard's samples, the same ones each time. By default a shard is iterated.
        splits: How many shards are read side by side, over all ranks. By default all, up to `global_batch_size`.
        shuffle_buffer: The samples to shuffle among, over all splits. Above 0, the shards are shuffled too.
        seed: Fixes each epoch's order, and the draws of `read` and `collate_fn`.
        max_batch_size: Cut each share into micro-batches of at most this size, equally many on every rank.
        count: A function from a batch to its number of tokens. `weight` then gives the mean over tokens.
        **dataloader_kwargs: For `torch.utils.data.DataLoader`, except those that choose or order the samples. Workers
            run `read`, and the rank's own process runs `collate_fn`.

    Raises:
        ValueError: If an argument is not valid.
        MismatchError: If the ranks have different shards or arguments.
    """

    @_torch.not_compiled
    def __init__(
        self,
        ctx: CommContext,
        shards: Any,
        *,
        global_batch_size: int,
        read: Callable[[Any], Iterable[Any]] | None = None,
        splits: int | None = None,
        shuffle_buffer: int = 0,
        seed: int = 0,
        max_batch_size: int | None = None,
        count: Callable[[Any], Any] | None = None,
        **dataloader_kwargs: Any,
    ) -> None:
        plan: StreamPlan

        def check_arguments() -> dict[str, Any]:
            nonlocal plan
            require_function("ElasticStream's read", read)
            require_function("ElasticStream's count", count)
            require_function("ElasticStream's collate_fn", dataloader_kwargs.get("collate_fn"))
            checked = Shards(shards, read)
            batch_size = integer("ElasticStream's global_batch_size", global_batch_size, least=1)
            plan = StreamPlan(
                shards=len(checked),
                splits=min(limit("ElasticStream's splits", splits) or batch_size, len(checked)),
                global_batch_size=batch_size,
                shuffle_buffer=integer("ElasticStream's shuffle_buffer", shuffle_buffer, least=0),
                seed=integer("ElasticStream's seed", seed),
                max_batch_size=limit("ElasticStream's max_batch_size", max_batch_size),
                rank=ctx.rank,
                world_size=ctx.world_size,
            )
            self._source = StreamSource(ctx, checked, count, dataloader_kwargs)
            return _shared_arguments(plan, checked, has_count=count is not None)

        _require_same(gather_or_raise(ctx, check_arguments, "make an ElasticStream"))
        self._fingerprints = Fingerprints(ctx, self._source.shards)
        self._cursor = Cursor(plan, partial(self._source.fetch, self._fingerprints), _STAND_IN_ADVICE)

    def __copy__(self) -> ElasticStream:
        """A stream over the same shards, whose position and workers are its own."""
        twin = super().__copy__()
        twin._source = source = copy.copy(self._source)  # noqa: SLF001
        twin._cursor.fetch = partial(source.fetch, self._fingerprints)  # noqa: SLF001
        return twin

    def state_dict(self) -> dict[str, Any]:
        """The epoch, as `position` the samples of its finished global batches, and each split's place in its shards.

        It is the same on every rank, needs no communication, and fits any world size.
        """
        plan = self._cursor.plan
        position = self._cursor.used = self._cursor.position
        bookmark = plan.bookmark(position)
        return {
            "epoch": position.epoch,
            "position": position.samples,
            "seed": plan.seed,
            "shuffle_buffer": plan.shuffle_buffer,
            "splits": plan.splits,
            "turn": bookmark.turn,
            "finished": list(bookmark.finished),
            "offsets": list(bookmark.offsets),
            "names": self._fingerprints.names,
            "files": self._fingerprints.files,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Move to a saved position, with the saved seed and splits. Every rank must load the same state.

        Args:
            state: What `state_dict` gave, at any world size.

        Raises:
            StateError: If `state` is no stream's, or is for other shards or another `shuffle_buffer`. Then nothing has
                changed.
        """
        own = self.state_dict()
        require_like(state, own, "ElasticStream")
        if state["shuffle_buffer"] != own["shuffle_buffer"]:
            raise StateError(
                f"The stream's state is for shuffle_buffer={state['shuffle_buffer']}, but this stream has "
                f"{own['shuffle_buffer']}. Give every restart the same, or start a new run in another directory."
            )
        self._fingerprints.require_same(state["names"], state["files"])
        plan = replace(self._cursor.plan, seed=state["seed"], splits=state["splits"])
        bookmark = Bookmark(state["turn"], list(state["finished"]), list(state["offsets"]))
        if not _is_valid(bookmark, plan):
            raise foreign_state(state, own, "ElasticStream")
        self._cursor.restore(plan, Position(state["epoch"], state["position"], 0, partial(Bookmark, *bookmark)))


def _shared_arguments(plan: StreamPlan, shards: Shards, *, has_count: bool) -> dict[str, Any]:
    arguments = {name: value for name, value in asdict(plan).items() if name not in ("rank", "world_size", "pad")}
    arguments["shards"] = f"<{len(shards)} with digest {digest_of_list(shards)}>"
    arguments["count"] = "<a function>" if has_count else None
    return arguments


def _require_same(everyones: Sequence[dict[str, Any]]) -> None:
    if names := [name for name in everyones[0] if len({one[name] for one in everyones}) > 1]:
        raise disagreement(
            "ElasticStream's arguments",
            ranks_by_value(", ".join(f"{name}={one[name]}" for name in names) for one in everyones),
            "Give every rank the same arguments and all of the shards, in one order: sort a glob, and seed a shuffle.",
        )


def _is_valid(bookmark: Bookmark, plan: StreamPlan) -> bool:
    turn, finished, offsets = bookmark
    return (
        0 <= turn < plan.splits == len(finished) == len(offsets) <= plan.shards
        and all(type(number) is int and number >= 0 for number in finished + offsets)
        and all(number <= count for number, count in zip(finished, plan.shard_counts(), strict=True))
    )
