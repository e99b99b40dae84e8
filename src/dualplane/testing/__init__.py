"""Help for testing programs that use dualplane."""

import math
import time
from collections.abc import Callable
from typing import Any, TypeVar

from dualplane.context import CommContext
from dualplane.errors import PeerLostError, RemoteError
from dualplane.testing import _processes

__all__ = ["spawn"]

_T = TypeVar("_T")


def spawn(fn: Callable[..., _T], world_size: int, *args: Any, **context_options: Any) -> list[_T]:
    """Run `fn(ctx, *args)` in `world_size` local processes, and return the results by rank.

    If ranks fail, this raises the error of the one that failed first, with its traceback as the cause. No process
    outlives the call.

    Args:
        fn: An importable function, with a picklable result.
        world_size: The number of ranks.
        *args: Picklable arguments for `fn`, after the context.
        **context_options: The options of each rank's `CommContext`.

    Returns:
        What `fn` returned on each rank.

    Raises:
        ValueError: `world_size` is not valid, or the call cannot be sent to another process.
        PeerLostError: A rank ended with neither a result nor an exception.
    """
    outcomes = _processes.run_ranks(_with_context, world_size, fn, args, context_options)
    errors = [outcome.error for outcome in outcomes if outcome.error is not None]
    errors.sort(key=lambda error: vars(error).pop("_raised_at", math.inf))
    for error in errors:
        if not isinstance(error, RemoteError | PeerLostError):
            raise error
    for rank, outcome in enumerate(outcomes):
        if outcome.error is None and outcome.exitcode != 0 and not any(rank in e.ranks for e in errors):  # type: ignore[attr-defined]
            raise PeerLostError(f"rank {rank} ended with exit code {outcome.exitcode}, and gave no result", [rank])
    if errors:
        raise errors[0]
    return [outcome.result for outcome in outcomes]


def _with_context(fn: Callable[..., _T], args: tuple[Any, ...], options: dict[str, Any]) -> _T:
    with CommContext(**options) as ctx:
        try:
            return fn(ctx, *args)
        except Exception as error:
            vars(error)["_raised_at"] = time.monotonic()  # a peer in a plain torch call fails later, and less clearly
            raise
