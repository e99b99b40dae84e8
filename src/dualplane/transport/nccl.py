"""The data plane: NCCL. Every operand is a flat, contiguous device tensor.

A communicator's first launch blocks the host while it connects, as does the first of each new kind, or to a new peer.
Later ones only enqueue. Launches come from the thread that made the call.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from dualplane import _torch
from dualplane.errors import DualplaneError, is_interruption
from dualplane.health.deadline import Deadline
from dualplane.health.monitor import Monitor
from dualplane.world.nccl_groups import NOTICE_SECONDS, NcclGroups

_OPS = {"sum": dist.ReduceOp.SUM, "prod": dist.ReduceOp.PRODUCT, "min": dist.ReduceOp.MIN, "max": dist.ReduceOp.MAX}


class NcclTransport:
    """One NCCL communicator. Each method is one launch, ordered on the current stream."""

    def __init__(self, group: dist.ProcessGroup, groups: NcclGroups, device: torch.device, deadline: Deadline) -> None:
        self.rank = group.rank()
        self.size = group.size()
        self.device = device
        self.calls = 0
        self.moved = 0
        self.seconds = 0.0
        self._group = group
        self._groups = groups
        self._deadline = deadline

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        """Holds the launches of one call. Every rank must enter, also one with nothing to move."""
        start = time.perf_counter()
        monitor = self._deadline.monitor
        peer = (self.rank + 1) % self.size if self._deadline.partner is None else self._deadline.partner
        try:
            self._groups.connect(self._group, lambda: self._deadline.tick(peer))
            yield
        except RuntimeError as error:
            blame(error, monitor)
            raise
        self._groups.note_launches(self._group)
        if self._groups.is_aborted:  # the abort may not have known of these launches
            monitor.check()
        self.calls += 1
        self.seconds += time.perf_counter() - start

    def close(self) -> None:
        del self._group

    def empty(self, nbytes: int) -> Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def broadcast(self, buffer: Tensor, src: int) -> None:
        self._order(self._group.broadcast(buffer, src), buffer.nbytes)

    def all_gather(self, part: Tensor) -> Tensor:
        """Every rank's `part`, one to a row."""
        whole = torch.empty(self.size * len(part), dtype=part.dtype, device=self.device)
        self._order(_torch.all_gather_flat(self._group, whole, part), whole.nbytes)
        return whole.view(self.size, -1)

    def reduce(self, buffer: Tensor, op: str, dst: int | None) -> None:
        """Reduce in place, on `dst` or on every rank."""
        if dst is None:
            self._order(self._group.allreduce(buffer, _OPS[op]), buffer.nbytes)
        else:
            self._order(self._group.reduce(buffer, dst, _OPS[op]), buffer.nbytes)

    def exchange(self, sends: Sequence[tuple[int, Tensor]], recvs: Sequence[tuple[int, Tensor]]) -> None:
        def enqueue() -> None:
            for peer, buffer in sends:
                self._group.send([buffer], peer, 0)
            for peer, buffer in recvs:
                self._group.recv([buffer], peer, 0)

        nbytes = sum(buffer.nbytes for _, buffer in (*sends, *recvs))
        self._order(_torch.launch_together(self._group, self.device, enqueue), nbytes)

    def _order(self, work: dist.Work, nbytes: int) -> None:
        work.wait()  # the current stream waits, not the host
        self.moved += nbytes


def blame(error: BaseException, monitor: Monitor) -> None:
    """After a launch has failed: if a peer has died or the group was aborted, raise that instead."""
    if isinstance(error, RuntimeError) and not (isinstance(error, DualplaneError) or is_interruption(error)):
        if isinstance(error, dist.DistError) or "NCCL" in str(error):  # 2.16 gives it no class
            monitor.await_fault(NOTICE_SECONDS)
        monitor.check()
