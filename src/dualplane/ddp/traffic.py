"""The traffic of a DDP's gradients and of its hooks, which fails with dualplane's errors and never hangs."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from dualplane import _torch
from dualplane.collectives.communicator import Communicator
from dualplane.context import CommContext, communicator_of
from dualplane.errors import DualplaneError, raise_if_interruption


class GradientTraffic:
    """The all-reduces of one DDP, each on its plane. The caller labels them, after the DDP's own `label`.

    A backward's traffic opens with a handshake, which finds a rank that is doing something else before data moves.
    """

    def __init__(self, ctx: CommContext, label: str) -> None:
        self.ctx = ctx
        self.label = label
        self.comm = communicator_of(ctx)
        self.overlaps = _overlap_pays(self.comm)
        self._is_async = self.overlaps or len(self.comm.hosts) > 1  # over gloo, that at least hides the latency
        self._all_have_come = False  # all ranks are known to be in this backward
        self._pending: list[Any] = []
        self._launches: list[dist.Work] = []
        self._unconfirmed = 0  # launches that no later barrier has shown every rank to have made
        self._in_hook = False
        self._hook_error: DualplaneError | None = None

    def begin_backward(self) -> None:
        """The launches of an earlier one that failed may never finish, so nothing waits for them."""
        self._all_have_come = False
        while self._pending:
            try:
                self._pending.pop(0).wait()
            except DualplaneError as error:  # it belongs to that backward; a fault is raised by the next call too
                raise_if_interruption(error)
        self._launches.clear()

    def barrier(self, flag: bool = False) -> bool:
        """Wait for all ranks, and say whether any has set `flag`. Nothing waits for the GPU."""
        self._wait_for_pending()
        # NCCL pairs launches by their order alone, so ranks that have made different numbers must never launch again.
        is_set = self.comm.barrier(flag, f" after {self._unconfirmed} launches" if self._unconfirmed else "")
        self._all_have_come = True
        self._unconfirmed = 0
        return is_set

    def start(self, flat: Tensor) -> None:
        """Begin to sum a bucket in place, beside the rest of the backward pass where that pays."""
        if self._is_async and not flat.is_sparse and not self._takes_nccl(flat):
            handle = self.comm.all_reduce(flat, "sum", async_op=True, handshake_now=not self._all_have_come)
            self._pending.append(handle)
            if not self._all_have_come and handle.done():  # if the ranks disagree, no other bucket may follow
                self._wait_for_pending()
            self._all_have_come = True
        else:
            self.reduce(flat)

    def reduce(self, flat: Tensor, op: Any = dist.ReduceOp.SUM) -> dist.Work | None:
        """Reduce in place. Returns NCCL's work, or None if the result is there."""
        if not self._takes_nccl(flat):
            self._wait_for_pending()
            self._reduce_now(flat, op)
            self._all_have_come = True
            return None
        if not self._all_have_come:
            self.barrier()
        self._unconfirmed += 1
        self._launches.append(self._launch(flat, op))
        return self._launches[-1]

    def sum_scaled(self, shares: Sequence[Tensor], scale: float) -> None:
        self._wait_for_pending()
        self.comm.sum_scaled(shares, scale)
        self._all_have_come = True

    def run_hook(self, hook: Callable[[], Future[Any]]) -> Future[Any]:
        """A hook may use any group, so it runs only once all ranks have come.

        An error is held back until it returns, since torch's futures would turn that into a plain RuntimeError.
        """
        if not self._all_have_come:
            self.barrier()
        self._in_hook = True
        try:
            future = hook()
        finally:
            self._in_hook = False
            error = self._hook_error
            self._hook_error = None
        if error is not None:
            raise error
        return future

    def reduce_for_group(self, tensor: Tensor, op: Any) -> dist.Work | None:
        """An all-reduce on the module's process group, from a hook or from anywhere else."""
        if not self._in_hook:
            self._reduce_now(tensor, op)
        elif self._hook_error is None:
            try:
                return self.reduce(tensor, op)
            except DualplaneError as error:
                raise_if_interruption(error)
                self._hook_error = error
        return None

    def wait(self) -> None:
        """Order what follows after this backward's reductions."""
        if self._unconfirmed > 1:  # a rank that stalled between two launches would hang the GPU, where nobody watches
            self.barrier()
        self._unconfirmed = 0
        self._wait_for_pending()
        while self._launches:
            self._launches.pop(0).wait()  # only the current stream waits

    def _takes_nccl(self, tensor: Tensor) -> bool:
        return not tensor.is_sparse and self.comm.takes_nccl(tensor)

    def _reduce_now(self, tensor: Tensor, op: Any) -> None:
        if tensor.is_sparse:  # the Communicator moves dense tensors only
            tensor.copy_(self.ctx.all_reduce(tensor, op=op))
        else:
            self.comm.all_reduce(tensor, op)

    def _launch(self, tensor: Tensor, op: Any) -> dist.Work:
        options = dist.AllreduceOptions()
        options.reduceOp = op
        try:
            return self.comm.world.connected_data_group().allreduce([tensor], options)
        except RuntimeError as error:
            raise_if_interruption(error)
            self.comm.monitor.check()  # the context aborts NCCL when a peer fails, and knows which peer it was
            raise

    def _wait_for_pending(self) -> None:
        while self._pending:
            self._pending.pop(0).wait()


class ContextGroup(dist.ProcessGroup):
    """A process group with the collectives that `Join` and hooks use. Any other goes to the context's data group."""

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


def _overlap_pays(comm: Communicator) -> bool:
    """Within a machine a reduction is CPU work, which can only run beside the backward pass on a spare core."""
    return comm.world.spans_machines or len(os.sched_getaffinity(0)) > comm.size * torch.get_num_threads()
