"""Making sure that a context has enough file descriptors, before it sets out to use them.

Running out halfway cannot be reported: the rank hangs up on its peers, who take it for dead, and gloo may abort.
"""

import errno
import os
import resource
from collections.abc import Iterable
from typing import NamedTuple

from dualplane.errors import UsageError, raise_if_interruption
from dualplane.formatting import name_ranks


class Budget(NamedTuple):
    """The number of descriptors that a process may still open, and its limit."""

    spare: int
    limit: int


def measure() -> Budget:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        used = sum(int(name) < limit for name in os.listdir("/proc/self/fd")) - 1  # the listing takes one
    except OSError as error:
        raise_if_interruption(error)
        used = limit if error.errno == errno.EMFILE else 0
    return Budget(limit - used, limit)


def require(needs: Iterable[tuple[int, Budget, int]]) -> None:
    """Raise unless each of these ranks has, in its budget, as many as it needs."""
    if short := [(rank, spare, limit, needed) for rank, (spare, limit), needed in needs if spare < needed]:
        ranks = [rank for rank, *_ in short]
        rank, spare, limit, needed = short[0]
        raise UsageError(
            f"too few file descriptors are left on {name_ranks(ranks)} to open a context: rank {rank} has {spare} "
            f"under its limit of {limit} open files, and the next step takes {needed}. Raise the limit with "
            "`ulimit -n`, or close the contexts and files that are no longer used.",
            ranks,
        )
