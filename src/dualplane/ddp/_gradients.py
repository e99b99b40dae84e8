"""Reducing gradients: one agreed pass for each backward, which fails with dualplane's errors and never hangs."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.futures import Future

from dualplane import _torch
from dualplane.ddp._landing import Landing
from dualplane.errors import DualplaneError, raise_if_interruption

if TYPE_CHECKING:
    from dualplane.context import CommContext


@dataclass
class _Pass:
    """The reductions of one backward pass."""

    has_met: bool = False  # all ranks are known to be in this pass
    is_plain: bool = True  # only the reducer has called, and only with dense buckets
    calls: int = 0
    launches: int = 0  # the calls that went straight to NCCL
    last_launch: dist.Work | None = None
    pending: list[Any] = field(default_factory=list)
    error: DualplaneError | None = None


class Gradients:
    """Runs the all-reduces of one DDP module.

    A pass opens with a barrier or its first reduction's agree round, which finds a rank that is doing something else
    before data moves. An error is held back until the reducer has finished: that leaves the reducer ready for the next
    step, and keeps the error out of torch's futures, which would turn it into a plain RuntimeError. `after_pass` is
    told whether each worked.
    """

    def __init__(self, ctx: CommContext, label: str, after_pass: Callable[[bool], None]) -> None:
        self.landing: Landing | None = None
        self.was_plain = False  # of the last pass that worked
        self.overlaps = _overlap_pays(ctx)
        self._is_async = self.overlaps or len(ctx._hosts) > 1  # over gloo, that at least hides each bucket's latency
        self._ctx, self._label, self._after_pass = ctx, label, after_pass
        self._pass: _Pass | None = None
        self._usual_calls = 0

    def all_reduce(self, tensor: torch.Tensor, op: dist.ReduceOp, for_reducer: bool) -> dist.Work | None:
        """Reduce `tensor` in place. Returns NCCL's work, or None if the result is there.

        For the reducer, None means only that the result will be in the gradients when the backward ends.
        """
        current = self._enter()
        if current is None:
            self._reduce_now(tensor, op)
        elif current.error is None:
            current.is_plain &= for_reducer and not tensor.is_sparse
            parts = self.landing.room_for(tensor) if self.landing and for_reducer and _torch.in_backward() else ()
            with self._holding_errors(current):
                return self._reduce_in_pass(current, tensor, op, parts, for_reducer and self._is_async and not parts)
        return None

    def run_hook(self, hook: Callable[[], Future[torch.Tensor]], bucket: dist.GradBucket) -> Future[torch.Tensor]:
        """A hook may use any group, so it runs only once all ranks have come, and not after a failure."""
        current = self._enter()
        if current is None:
            return hook()
        current.is_plain = False
        if current.error is None:
            with self._holding_errors(current):
                self._meet(current)
        future = hook() if current.error is None else _torch.finished_future(bucket.buffer())
        if self.landing and _torch.in_backward():  # the hook was registered late
            self.landing.postpone(future.wait)
        return future

    def open(self) -> None:
        self._pass = _Pass()
        if self.landing:
            self.landing.forget()

    @_torch.not_compiled
    def finish(self) -> None:
        current, self._pass = self._pass, None
        if current is None:
            return
        if current.error is not None:
            self._after_pass(False)
            raise current.error
        self._usual_calls, self.was_plain = current.calls, current.is_plain
        if self.landing:
            self.landing.keep_pages()
        if current.last_launch is not None:  # under `join`, torch never waits for the last one
            current.last_launch.wait()
        if current.launches > 1:  # a rank that stalled between two launches would hang the GPU, where nobody watches
            with self._ctx._labelled(self._label):
                self._ctx.barrier()
        self._after_pass(True)

    def forget(self) -> None:
        """Drop a pass whose backward ended in someone else's exception."""
        if not _torch.in_backward():
            self._pass = None

    def _enter(self) -> _Pass | None:
        """The pass in progress, opened now if this is a backward's first reduction. None outside a backward."""
        if self._pass is None and _torch.in_backward():
            self.open()
            _torch.after_backward(self.finish)
        return self._pass

    def _meet(self, current: _Pass) -> None:
        if not current.has_met:
            self._ctx.barrier()
            current.has_met = True

    def _reduce_in_pass(
        self, current: _Pass, tensor: torch.Tensor, op: dist.ReduceOp, parts: Sequence[torch.Tensor], overlap: bool
    ) -> dist.Work | None:
        ctx = self._ctx
        current.calls += 1
        if not tensor.is_sparse and ctx._codec.placement.holds(tensor) and ctx._world.backend == "nccl":
            self._meet(current)
            current.launches += 1
            current.last_launch = self._launch(tensor, op)
            return current.last_launch
        if overlap and not tensor.is_sparse and current.calls != self._usual_calls and _torch.in_autograd_node():
            current.pending.append(handle := ctx._reduce_bucket(tensor, op, (), True, agree_now=not current.has_met))
            _torch.queue_backward_callback(lambda: self._wait(current))  # ahead of the one that the reducer queues
            if not current.has_met and handle.done():  # if the ranks disagree, no other bucket may follow
                self._wait(current)
        else:  # the last bucket has nothing to overlap with
            self._reduce_now(tensor, op, parts)
        current.has_met = True
        return None

    def _reduce_now(self, tensor: torch.Tensor, op: dist.ReduceOp, parts: Sequence[torch.Tensor] = ()) -> None:
        with self._ctx._labelled(self._label):
            if tensor.is_sparse:
                tensor.copy_(self._ctx.all_reduce(tensor, op=op))
            else:
                self._ctx._reduce_bucket(tensor, op, parts)

    def _launch(self, tensor: torch.Tensor, op: dist.ReduceOp) -> dist.Work:
        options = dist.AllreduceOptions()
        options.reduceOp = op
        try:
            return self._ctx._world.connected_data_group().allreduce([tensor], options)
        except RuntimeError as error:
            raise_if_interruption(error)
            self._ctx._raise_if_closed()  # the context aborts NCCL when a peer fails, and knows which peer it was
            raise

    @_torch.not_compiled
    def _wait(self, current: _Pass) -> None:
        while current.pending:
            with self._holding_errors(current):
                current.pending.pop(0).wait()

    @contextlib.contextmanager
    def _holding_errors(self, current: _Pass) -> Iterator[None]:
        try:
            with self._ctx._labelled(self._label):
                yield
        except DualplaneError as error:
            raise_if_interruption(error)
            current.error = current.error or error


def _overlap_pays(ctx: CommContext) -> bool:
    """Within a machine a reduction is CPU work, which can only run beside the backward pass on a spare core."""
    return ctx._world.spans_machines or len(os.sched_getaffinity(0)) > ctx.world_size * torch.get_num_threads()
