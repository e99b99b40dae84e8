"""Steps that all ranks have loaded before any hands one out: to weigh them by tokens, and to fail together."""

import math
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

from dualplane.context import CommContext, communicator_of
from dualplane.data.plan import Loaded
from dualplane.errors import DualplaneError, UsageError, raise_if_interruption
from dualplane.formatting import name_ranks

Count = Callable[[Any], Any]


class Lockstep:
    """The gate through which a run of steps passes, a few at a time, with one small collective for each few."""

    def __init__(self, ctx: CommContext, count: Count | None) -> None:
        self._ctx = ctx
        self._count = count
        self._error: Exception | None = None  # that of the step after those which have passed
        self.seconds = 0.0  # that the slowest rank took over the latest steps

    def raise_if_failed(self) -> None:
        if self._error is not None:
            try:
                raise self._error
            finally:
                self._error = None  # Its traceback leads back here, and would keep the workers alive.

    def load(self, steps: Iterable[list[Loaded]]) -> list[Loaded]:
        """The batches of those steps that every rank could load. If that is none of them, every rank raises."""
        self.raise_if_failed()
        start = time.perf_counter()
        loaded = []
        tokens = []
        failure = ""
        try:
            for step in steps:
                if self._count is not None:
                    tokens.append(count_tokens(self._count, step))
                loaded.append(step)
        except Exception as error:
            raise_if_interruption(error)
            failure = traceback.format_exc()
            self._error = error
        report = [len(loaded), time.perf_counter() - start, list(map(sum, tokens)), failure]
        lengths, seconds, subtotals, failures = zip(*_tell_all(self._ctx, report), strict=True)
        self.seconds = max(seconds)
        passed = min(lengths)
        if any(failures):
            first = [text if length == passed else "" for length, text in zip(lengths, failures, strict=True)]
            if not first[self._ctx.rank]:
                self._error = _peer_failure("load a batch", first)
            if not passed:
                self.raise_if_failed()
        for step, own, total in zip(loaded, tokens, map(sum, zip(*subtotals, strict=False)), strict=False):
            for (task, _), number in zip(step, own, strict=True):
                task.weight = token_weight(number, total, len(lengths))
        return list(chain.from_iterable(loaded[:passed]))


def gather_or_raise(ctx: CommContext, function: Callable[[], Any], action: str) -> Sequence[Any]:
    """Every rank's result of `function`. If it raises on one, the others raise that it could not do `action`."""
    try:
        own = function()
    except Exception as error:
        raise_if_interruption(error)
        _tell_all(ctx, [None, traceback.format_exc()])
        raise
    results, failures = zip(*_tell_all(ctx, [own, ""]), strict=True)
    if any(failures):
        raise _peer_failure(action, failures)
    return list(results)


def count_tokens(count: Count, step: Iterable[Loaded]) -> list[float]:
    """The tokens of each batch. A stand-in has none."""
    try:
        return [0.0 if task.is_stand_in else _as_number(count(batch)) for task, batch in step]
    except StopIteration as error:  # the loop would take it for the end of the epoch
        raise RuntimeError("count raised StopIteration") from error


def token_weight(tokens: float, total: float, world_size: int) -> float:
    return tokens * world_size / total if total else 0.0


def _tell_all(ctx: CommContext, report: list[Any]) -> list[Any]:
    """An all_gather that matches none of the program's, on a rank that does not iterate."""
    with communicator_of(ctx).labelled("the next batches of a loader that all ranks iterate"):
        return ctx.all_gather(report)


def _peer_failure(action: str, tracebacks: Sequence[str]) -> DualplaneError:
    """The error for the ranks that have a traceback."""
    ranks = [rank for rank, text in enumerate(tracebacks) if text]
    return DualplaneError(
        f"{name_ranks(ranks)} could not {action}, so no rank goes on. Nothing is lost: remove the cause, and "
        f"try again or restart. Rank {ranks[0]} had:\n{tracebacks[ranks[0]]}",
        ranks,
    )


def _as_number(value: Any) -> float:
    is_scalar = hasattr(value, "__float__") and math.prod(getattr(value, "shape", ())) == 1
    number = float(value.item() if hasattr(value, "item") else value) if is_scalar else math.nan
    if not 0 <= number < math.inf:
        raise UsageError(
            f"count must return the batch's tokens as one number of at least 0, such as mask.sum(); got {value!r:.100}."
        )
    return number
