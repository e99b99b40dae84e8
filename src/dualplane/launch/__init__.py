"""Start, watch and replace worker processes.

The process that calls `run_elastic` becomes its rank's supervisor, and runs none of the user's function:

    supervisor       supervisor/   starts this rank's workers, and passes signals on to them
     |               coordinator/  in rank 0's supervisor only: decides for all ranks when to restart
     subreaper       subreaper.py  the parent of those below: reports their exits, and kills them at the end
      +- fork server worker/       has imported torch and the user's module, and forks spares
      +- spare       worker/       waits to become the next worker
      +- worker      worker/       runs the function once

Under `dualplane run --drop-in`, torchrun starts this package as each rank's supervisor, and a worker runs a script.

common/ has what several of them use, such as the messages between a supervisor and its processes.
"""

from collections.abc import Callable
from typing import Any, TypeVar

__all__ = ["run_elastic"]

_T = TypeVar("_T")


def run_elastic(fn: Callable[..., _T], *args: Any, max_retries: int = 3, **context_options: Any) -> _T:
    """Call `fn(ctx, *args)` in a worker process, and return its result. Every rank of the job calls this.

    When a worker dies, raises or stalls, `fn` starts again on every rank, in a process that has already paid for
    its imports. `fn` must be importable, `args` and the result picklable, and the call guarded by
    `if __name__ == "__main__":`. Globals do not survive: keep what matters in a `State`.

    Args:
        fn: The function to run.
        *args: Its arguments after the context.
        max_retries: How many restarts in a row may make no new commit. After that the first cause is raised.
        **context_options: The options of each worker's `CommContext`.

    Returns:
        What `fn` returned on this rank.

    Raises:
        ValueError: The arguments are not valid, or cannot be sent to a worker.
        RemoteError: `fn` kept raising on another rank. That rank raises `fn`'s own exception.
        PeerLostError: A worker kept dying, or a supervisor is gone.
        CommTimeoutError: A rank kept stalling, or never called this.
        StateError: The last commit could not be written.
    """
    from dualplane.launch.supervisor import entry  # The subreaper imports this package, and must not load torch.

    result: _T = entry.run(fn, args, max_retries, context_options)
    return result
