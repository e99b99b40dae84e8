"""A lane runs calls one after another on one wire: on the caller's thread, or on its own for async calls."""

from __future__ import annotations

import abc
import queue
import threading
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from dualplane import _torch, accelerator
from dualplane.collectives.streams import SideStreamWork
from dualplane.errors import (
    DecodeError,
    DualplaneError,
    EncodeError,
    MismatchError,
    UsageError,
    is_interruption,
    raise_if_interruption,
)
from dualplane.health import faults
from dualplane.health.call_sites import call_site
from dualplane.health.deadline import Deadline
from dualplane.system.threads import is_over

T = TypeVar("T", covariant=True)

# Calls raise these only between messages, so the ranks are still in step.
_HARMLESS = (EncodeError, DecodeError, MismatchError)


class PendingOp:  # not an ABC, whose isinstance would slow every call down
    """What is left of a call once the ranks have agreed and its NCCL work is enqueued.

    A call is a function that returns its result, or, if there is more to do, one of these.
    """

    @abc.abstractmethod
    def move(self) -> None:
        """Move what travels on the control plane. Any thread may do this, so it must not launch NCCL."""

    @abc.abstractmethod
    def finish(self) -> Any:
        """Build the result, on the thread and stream that want it."""

    @abc.abstractmethod
    def tensors(self) -> Sequence[Tensor]:
        """All that the call reads or writes."""


def complete(outcome: Any) -> Any:
    if isinstance(outcome, PendingOp):
        outcome.move()
        return outcome.finish()
    return outcome


class Handle(Generic[T]):
    """A call that was made with `async_op=True`."""

    def __init__(self, lane: Executor, number: int, args: tuple[Any, ...]) -> None:
        self._lane, self._number = lane, number
        self._args = args  # a registered type's `to_plain` may read, on the side stream, tensors that are not sent
        self._detour = SideStreamWork(lane.side_stream())
        self._moved = threading.Event()
        self._outcome: Any = None
        self._error: BaseException | None = None

    @_torch.not_compiled
    def done(self) -> bool:
        """Whether the call has finished or failed."""
        return self._moved.is_set() and (self._error is not None or self._detour.is_over())

    @_torch.not_compiled
    def wait(self) -> T:
        """The call's result, or its error. GPU results are ordered on the current stream."""
        self._await_move()
        if self._error is None and isinstance(rest := self._outcome, PendingOp):
            if self._lane.watch.monitor.spoilings:  # the call's kernels may be among those that were aborted
                self._lane.watch.monitor.check()
            self._detour.rejoin(rest.tensors())
            self._args = ()
            try:
                self._outcome = rest.finish()
            except Exception as error:
                self._error, self._outcome = error, None
        if self._error is not None:
            raise self._error
        result: T = self._outcome
        return result

    def _await_move(self) -> None:
        if not self._moved.is_set():
            self._lane.awaited = self._number
            try:
                self._moved.wait()  # the lane's thread keeps the time
            except BaseException as error:
                self._lane.abandon(error)
                raise

    def _advance(self, step: Callable[[], Any]) -> None:
        try:
            with self._detour.taken():
                self._outcome = step()
                if isinstance(self._outcome, PendingOp):
                    self._detour.hold(self._outcome.tensors())
        except Exception as error:
            raise_if_interruption(error)
            self._error = error


class Later(PendingOp):
    """Work that is left for the thread that wants the result."""

    def __init__(self, work: Callable[[], Any]) -> None:
        self._work = work

    def move(self) -> None:
        """Nothing moves."""

    def finish(self) -> Any:
        return self._work()

    def tensors(self) -> Sequence[Tensor]:
        return ()


class Executor:
    """Calls are numbered from 1. `watch.number` is the one that runs, and the caller is blocked on `awaited`.

    `cut` stops all transfers, so that nothing more is written into the tensors of a call that was given up.
    """

    def __init__(self, watch: Deadline, device: torch.device, cut: Callable[[], None]) -> None:
        self.watch, self._cut = watch, cut
        self.issued = self.awaited = 0
        self.seconds = 0.0
        self.name = ""  # of the call that runs, if one does
        self.label = ""  # the higher-level operation that it is a part of
        self._site: str | None = None
        self._default_timeout, self._device = watch.timeout, device
        self._stream: accelerator.Stream | None = None
        self._turn = threading.Lock()
        self._last: Handle[Any] | None = None
        self._jobs: queue.SimpleQueue[tuple[Handle[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        watch.describe = lambda: f"{self.describe(self.name)} at {self.site()}"

    def site(self) -> str:
        return self._site or call_site()

    def describe(self, call: str) -> str:
        return f"{self.label} ({call})" if self.label else call

    def is_blocking(self) -> bool:
        """Whether the caller can do nothing until the call that runs is over."""
        return bool(self.name) and self.awaited >= self.watch.number

    def finished(self) -> int:
        """How many calls are over."""
        return self.watch.number - bool(self.name)

    def run(self, name: str, label: str, timeout: float | None, call: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """Make a call on this thread, behind the async ones."""
        if self._turn.locked():  # a signal handler that raised right after an `acquire` would leave it locked
            raise _busy(name)
        with self._turn:
            try:
                if self._last is not None:
                    self.drain()
                self.issued = self.awaited = number = self.issued + 1
                return self._execute(number, name, label, None, timeout, call, args, True)
            except BaseException as error:
                if is_interruption(error):
                    self.abandon(error)
                raise

    def start(
        self, name: str, label: str, timeout: float | None, call: Callable[..., Any], args: tuple[Any, ...], here: bool
    ) -> Handle[Any]:
        """Make an async call. With `here`, this thread agrees and launches, since NCCL needs one order of launches."""
        if self._turn.locked():
            raise _busy(name)
        with self._turn:
            try:
                if here:
                    self.drain()
                    self.awaited = self.issued + 1
                self.issued += 1
                handle: Handle[Any] = Handle(self, self.issued, args)
                context = (self.issued, name, label, call_site(), timeout)
                if not here:
                    self._submit(handle, lambda: self._execute(*context, _then_move, (call, args), False))
                    return handle
                handle._advance(lambda: self._execute(*context, call, args, False))
                self.awaited = 0
                if isinstance(rest := handle._outcome, PendingOp):
                    self._submit(handle, lambda: self._execute(*context, _then_move, (lambda: rest, ()), False))
                else:
                    handle._moved.set()
                return handle
            except BaseException as error:  # the call's own errors are in the handle
                self.abandon(error)
                raise

    def drain(self) -> None:
        if self._last is not None:
            self._last._await_move()
            self._last = None

    def abandon(self, error: BaseException) -> None:
        """Give up in the middle of a call. The ranks are out of step from here on, so all must hear of it."""
        monitor = self.watch.monitor
        if monitor.fault is not faults.CLOSED:
            monitor.catch_up()
            monitor.declare(faults.exception(error, monitor.rank))
            monitor.was_raised = True
            self._cut()

    def side_stream(self) -> accelerator.Stream | None:
        if self._stream is None and accelerator.is_gpu(self._device):
            self._stream = accelerator.new_stream(self._device)
        return self._stream

    def close(self) -> None:
        if self._thread is not None:
            self._jobs.put(None)
            is_over(self._thread, 5)

    def _execute(
        self,
        number: int,
        name: str,
        label: str,
        site: str | None,
        timeout: float | None,
        call: Callable[..., Any],
        args: tuple[Any, ...],
        to_the_end: bool,
    ) -> Any:
        watch = self.watch
        if watch.monitor.fault:
            watch.monitor.check()
        watch.number, watch.since, watch.timeout = number, None, timeout or self._default_timeout
        self.name, self.label, self._site = name, label, site
        began = perf_counter()
        try:
            return complete(call(*args)) if to_the_end else call(*args)
        except _HARMLESS:
            if watch.monitor.fault and watch.monitor.fault.kind == "DecodeError":  # damage beyond one message
                self._cut()
            raise
        except BaseException as error:
            self.abandon(error)
            raise
        finally:
            self.name = ""
            self.seconds += perf_counter() - began

    def _submit(self, handle: Handle[Any], step: Callable[[], Any]) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, name="dualplane-async", daemon=True)
            self._thread.start()
        self._jobs.put((handle, step))
        self._last = handle  # only now, or an interruption would leave `drain` a call that never runs

    def _work(self) -> None:
        while job := self._jobs.get():
            job[0]._advance(job[1])
            job[0]._moved.set()
            del job  # it holds the call's tensors


def _then_move(call: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    outcome = call(*args)
    if isinstance(outcome, PendingOp):
        outcome.move()
    return outcome


def _busy(name: str) -> DualplaneError:
    return UsageError(
        f"{name} was called while another thread or a signal handler is inside a call on the same context. "
        "Ranks match calls by their order, so give each thread a context of its own, with ctx.split(0)."
    )
