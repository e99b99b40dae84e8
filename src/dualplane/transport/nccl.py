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
from dualplane.codec import Placement
from dualplane.errors import raise_if_interruption
from dualplane.health.deadline import Deadline
from dualplane.system.jobs import TICK
from dualplane.world.nccl_groups import NOTICE_SECONDS, NcclGroups

_OPS = {"sum": dist.ReduceOp.SUM, "prod": dist.ReduceOp.PRODUCT, "min": dist.ReduceOp.MIN, "max": dist.ReduceOp.MAX}


class NcclTransport:
    """One communicator. Each method is one launch, ordered on the current stream."""

    def __init__(self, group: dist.ProcessGroup, groups: NcclGroups, placement: Placement, watch: Deadline) -> None:
        self.rank, self.size, self.placement = group.rank(), group.size(), placement
        self.calls, self.moved, self.seconds = 0, 0, 0.0
        self._group, self._groups, self._watch = group, groups, watch

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        """Holds the launches of one call. Every rank must enter, also one with nothing to move."""
        start = time.perf_counter()
        monitor = self._watch.monitor
        peer = (self.rank + 1) % self.size if self._watch.partner is None else self._watch.partner
        try:
            self._groups.connect(self._group, lambda: self._watch.tick(peer))
            yield
        except RuntimeError as error:
            raise_if_interruption(error)
            deadline = time.monotonic() + NOTICE_SECONDS
            is_from_nccl = isinstance(error, dist.DistError) or "NCCL" in str(error)  # 2.16 gives it no class
            while is_from_nccl and not monitor.fault and time.monotonic() < deadline:
                time.sleep(TICK)
            monitor.check()  # if a peer has died or the group was aborted, say so
            raise
        self._groups.note_launches(self._group)
        if self._groups.is_aborted:  # the abort may not have known of these launches
            monitor.check()
        self.calls += 1
        self.seconds += time.perf_counter() - start

    def close(self) -> None:
        del self._group

    def empty(self, nbytes: int) -> Tensor:
        return self.placement.empty((nbytes,), torch.uint8)

    def broadcast(self, buffer: Tensor, src: int) -> None:
        self._order(self._group.broadcast(buffer, src), buffer.nbytes)

    def all_gather(self, part: Tensor) -> Tensor:
        """Every rank's `part`, one to a row."""
        whole = self.placement.empty((self.size * len(part),), part.dtype)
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
        self._order(_torch.launch_together(self._group, self.placement.device, enqueue), nbytes)

    def _order(self, work: dist.Work, nbytes: int) -> None:
        work.wait()  # the current stream waits, not the host
        self.moved += nbytes
