"""`CommContext.split`: agreeing on subgroups."""

import numbers
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from dualplane.codec import Codec
from dualplane.collectives.communicator import Communicator
from dualplane.collectives.pending import PendingOp, complete
from dualplane.errors import MismatchError
from dualplane.values import deliveries
from dualplane.world.job_spec import JobSpec

_CALL = "split()"


def split(comm: Communicator, codec: Codec, color: Any, key: Any, join: Callable[[JobSpec], Any]) -> PendingOp | None:
    """`join` the ranks with this color, ordered by key and then by rank."""
    if key is not None and (not isinstance(key, numbers.Real) or key != key):
        raise comm.refuse(_CALL, MismatchError(f"key={key!r} is not a number, so ranks cannot be ordered by it."))
    if not (color is None or isinstance(color, str | numbers.Integral | tuple)):
        raise comm.refuse(_CALL, MismatchError(f"color={color!r:.80} is not an int, a string, a tuple or None."))
    choices = complete(deliveries.all_gather(comm, codec, (color, comm.rank if key is None else key), _CALL))
    if color is None:
        return None
    members = [rank for rank in range(comm.size) if choices[rank][0] == color]
    members.sort(key=lambda rank: choices[rank][1])
    store = dist.PrefixStore(f"split/{comm.executor.deadline.number}/{members[0]}", comm.world.store)
    global_ranks = [comm.world.global_ranks[rank] for rank in members]
    return _PendingJoin(join, JobSpec(store, members.index(comm.rank), global_ranks))


class _PendingJoin(PendingOp):
    """The opening of the new context, which is left for the thread that wants it."""

    def __init__(self, join: Callable[[JobSpec], Any], spec: JobSpec) -> None:
        self._join = join
        self._spec = spec

    def finish(self) -> Any:
        return self._join(self._spec)
