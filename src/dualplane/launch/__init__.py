"""Start, watch and replace worker processes.

The process that calls `run_elastic` becomes its rank's supervisor, and runs none of the user's function:

    supervisor    takes the coordinator's orders; the coordinator lives in rank 0's supervisor
      subreaper      the parent of the processes below: reports their exits, and kills them when the supervisor is gone
        fork server  has imported torch and the user's module, and forks spares
        spare     waits to become the next worker
        worker    runs the function once
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

__all__ = ["run_elastic"]

_T = TypeVar("_T")


def run_elastic(fn: Callable[..., _T], *args: Any, max_retries: int = 3, **context_options: Any) -> _T:
    """Call `fn(ctx, *args)` in a worker process, and return its result. Every rank of the job calls this.

    When a worker dies, raises or stalls, `fn` starts again on every rank, in a process that has already paid for
    its imports. `fn` must be importable, `args` and the result picklable, and the call guarded by
    `if __name__ == "__main__":`. Globals do not survive: keep what matters in a `State`.

    `max_retries` counts restarts in a row with no new commit. After that the first cause is raised.
    `context_options` go to `CommContext`.
    """
    from dualplane.launch.supervisor.entry import (
        run,  # The subreaper imports this package, and must stay clear of torch.
    )

    result: _T = run(fn, args, max_retries, context_options)
    return result
