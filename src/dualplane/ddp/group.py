"""A torch process group that runs on a context, for `Join` and communication hooks."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from dualplane import _torch
from dualplane.ddp.traffic import GradientTraffic


class ContextGroup(dist.ProcessGroup):
    """A group with the collectives that `Join` and torch's hooks use. Any other goes to the context's data group."""

    def __init__(self, traffic: GradientTraffic) -> None:
        super().__init__(traffic.comm.rank, traffic.comm.size)
        self._traffic = traffic

    def getBackendName(self) -> str:
        return "dualplane"

    @_torch.not_compiled
    def allreduce(self, tensors: Any, opts: Any = dist.ReduceOp.SUM) -> dist.Work:  # type: ignore[override]
        tensor = _only(tensors)
        with self._traffic.comm.labelled(self._traffic.label):
            work = self._traffic.reduce_for_group(tensor, getattr(opts, "reduceOp", opts)) if self.size() > 1 else None
        return work or _torch.finished_work([tensor])

    @_torch.not_compiled
    def broadcast(self, tensors: Any, opts: Any = 0) -> dist.Work:  # type: ignore[override]
        tensor = _only(tensors)
        with self._traffic.comm.labelled(self._traffic.label):
            self._traffic.ctx.broadcast(tensor, src=getattr(opts, "rootRank", opts), out=tensor)
        return _torch.finished_work([tensor])


def _only(tensors: torch.Tensor | list[torch.Tensor]) -> torch.Tensor:
    """A group's methods take a tensor with an op or a root, or else a list of one tensor with options."""
    [tensor] = [tensors] if isinstance(tensors, torch.Tensor) else tensors
    return tensor
