"""`dp.ElasticLoader` and `dp.ElasticStream` in Lightning's loops.

Their `weight` and `ends_step` describe the batch that they last gave, so Lightning must not fetch ahead of them. It
does that to a loader with no length, to learn which batch is the last. A stream can tell.
"""

import contextlib
from typing import Any

from dualplane.data import cursor_of
from dualplane.data.cursor import Cursor
from dualplane.data.plan import Position
from dualplane.integrations.lightning import private
from dualplane.integrations.lightning.data import CountedLoader
from dualplane.integrations.run import refuse


def prepare_pass(trainer: Any, fetcher: Any, combined: Any, *, is_training: bool) -> None:
    """Lightning is about to give a new fetcher that CombinedLoader, and to iterate it."""
    cursors = _cursors_in(combined)
    if not cursors:
        return
    if not is_training:
        for cursor in cursors:
            cursor.restore(cursor.plan, Position())  # It would go on where the sanity check, or a limit, left it.
        private.stop_prefetching(fetcher, lambda: False)
        return
    if trainer.lightning_module.automatic_optimization and any(cursor.plan.max_batch_size for cursor in cursors):
        refuse(
            "automatic optimization does not follow the steps into which max_batch_size cuts a batch",
            "Use accumulate_grad_batches with a smaller global_batch_size, or step by hand where ends_step is true",
        )
    if max(combined.limits) < float("inf"):
        return
    if len(combined.flattened) > 1:
        refuse(
            "Lightning fetches ahead of combined loaders with no length, so a weight would be the next batch's",
            "Give the Trainer one training loader, or a number as limit_train_batches",
        )
    private.stop_prefetching(fetcher, lambda: cursors[0].plan.is_at_end(cursors[0].position))


def is_within_step(trainer: Any) -> bool:
    """Whether a training loader has given only some of a step's micro-batches."""
    return any(cursor.position.micro_batches for cursor in _cursors_in(private.combined_of(trainer.fit_loop)))


def keeping_gradients(trainer: Any) -> contextlib.AbstractContextManager[None]:
    """Lightning clears them before a validation, since it knows of no accumulation but its own."""
    if not is_within_step(trainer):
        return contextlib.nullcontext()
    return private.wrapped(trainer.lightning_module, "on_validation_model_zero_grad", lambda _: None)


def _cursors_in(combined: Any) -> list[Cursor[Any]]:
    loaders = (one.resumable.loader if isinstance(one, CountedLoader) else one for one in combined.flattened)
    return [cursor for cursor in map(cursor_of, loaders) if cursor is not None]
