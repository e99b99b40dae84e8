"""A call that is under way: what is left of it after its handshake, and the handle that an async call returns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from torch import Tensor

from dualplane import _torch, accelerator
from dualplane.errors import raise_if_interruption
from dualplane.health.monitor import Monitor
from dualplane.system.jobs import Job

T = TypeVar("T", covariant=True)


class Handle(Protocol[T]):
    """A call that was made with `async_op=True`."""

    def done(self) -> bool:
        """Whether the call has finished or failed."""

    def wait(self) -> T:
        """The call's result, or its error. GPU results are ordered on the current stream."""


class PendingOp:  # not an ABC, whose isinstance would slow every call down
    """The rest of a call, after its handshake and its NCCL launches.

    A call is a function that returns its result, or, if there is more to do, one of these.
    """

    def move(self) -> None:
        """Move what travels on the control plane. Any thread may do this, so it must not launch NCCL."""

    def finish(self) -> Any:
        """Build the result, on the thread and stream that want it."""

    def tensors(self) -> Sequence[Tensor]:
        """All that the call reads or writes."""
        return ()


def complete(outcome: Any) -> Any:
    """The result of a call that has returned `outcome`."""
    if isinstance(outcome, PendingOp):
        outcome.move()
        return outcome.finish()
    return outcome


class AsyncCall:
    """The Handle of an async call, whose GPU work runs on a side stream from the call until `wait`.

    Args:
        stream: The side stream, or None with no GPU.
        monitor: Tells whether GPU work may have been aborted.
        inputs: Kept alive: a registered type's `to_plain` may read, on the side stream, tensors that are not sent.
        block: Called by `wait` if the data has not moved yet. It returns once it has.
    """

    def __init__(
        self, stream: accelerator.Stream | None, monitor: Monitor, inputs: object, block: Callable[[AsyncCall], None]
    ) -> None:
        self.is_moved = False
        self.job: Job[None] | None = None  # that moves its data in the background
        self.outcome: Any = None  # the result, or a PendingOp
        self._error: BaseException | None = None
        self._stream = stream
        self._monitor = monitor
        self._inputs = inputs
        self._block = block
        self._start = None if stream is None else accelerator.record_event(stream.device)
        self._end: accelerator.Event | None = None

    @_torch.not_compiled
    def done(self) -> bool:
        if not self.is_moved:
            return False
        return self._error is not None or self._end is None or accelerator.has_happened(self._end)

    @_torch.not_compiled
    def wait(self) -> Any:
        self.await_move()
        if isinstance(self.outcome, PendingOp):
            self._finish(self.outcome)
        if self._error is not None:
            raise self._error
        return self.outcome

    def await_move(self) -> None:
        if not self.is_moved:
            self._block(self)

    def advance(self, step: Callable[[], Any], is_last: bool = True) -> None:
        """Take a step of the call on this thread, and keep its outcome or its error for `wait`."""
        try:
            self.outcome = step() if self._stream is None else self._on_side_stream(step, self._stream)
        except Exception as error:
            raise_if_interruption(error)
            self.fail(error)
        else:
            self.is_moved = is_last or not isinstance(self.outcome, PendingOp)

    def fail(self, error: BaseException) -> None:
        self._error = error
        self.outcome = None
        self.is_moved = True

    def _on_side_stream(self, step: Callable[[], Any], stream: accelerator.Stream) -> Any:
        """Run it behind all that the caller had enqueued, and keep the allocator from reusing its tensors."""
        assert self._start is not None
        with accelerator.on_stream(stream):
            accelerator.follow(self._start, stream.device)
            outcome = step()
            if isinstance(outcome, PendingOp):
                accelerator.keep_for_current_stream(outcome.tensors(), stream.device)
            self._end = accelerator.record_event(stream.device)
        return outcome

    def _finish(self, pending: PendingOp) -> None:
        if self._monitor.aborts:  # the call's kernels may be among those that were aborted
            self._monitor.check()
        if self._stream is not None and self._end is not None:
            accelerator.follow(self._end, self._stream.device)
            accelerator.keep_for_current_stream(pending.tensors(), self._stream.device)
        self._inputs = None
        try:
            self.outcome = pending.finish()
        except Exception as error:
            self.fail(error)
