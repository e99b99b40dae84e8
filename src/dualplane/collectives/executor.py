"""Running calls one after another: on the caller's thread, or on a background thread if they are async."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from time import monotonic, perf_counter
from typing import Any

import torch

from dualplane import _torch, accelerator
from dualplane.collectives.mismatch import CallReport
from dualplane.collectives.pending import AsyncCall, PendingOp, complete
from dualplane.config import to_seconds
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
from dualplane.health.call_sites import call_site, site_of_thread
from dualplane.health.deadline import Deadline
from dualplane.health.status_server import BlockingCall
from dualplane.system.jobs import JobThread
from dualplane.transport.nccl import NcclTransport
from dualplane.transport.router import Routers
from dualplane.world.world import World

# Calls raise these only between messages, so the ranks are still in step.
_HARMLESS = (EncodeError, DecodeError, MismatchError)
_CLOSE_SECONDS = 5.0


class Executor:
    """An ordered queue of calls, numbered from 1: a context's collectives, or one direction of send and recv.

    Args:
        world: The ranks that the calls are made among.
        routers: Their transfers are cut when a call is given up, so that nothing more is written into its tensors.
        partner: The peer of the sends or receives, or None for collectives.
        on_tick: Called about every 50 ms while a call waits.
    """

    def __init__(self, world: World, routers: Routers, partner: int | None, on_tick: Callable[[], None]) -> None:
        self.deadline = Deadline(world.monitor, world.options.timeout, partner, self._describe, on_tick)
        self.nccl: NcclTransport | None = None
        self.issued = 0  # the number of the latest call. That of the one that runs is `deadline.number`.
        self.seconds = 0.0
        self.running: str | None = None  # the name of the call that runs, if one does
        self.label = ""  # the higher-level operation that it is a part of
        self.turn = threading.Lock()  # held by the thread that is making a call
        self.last_async: AsyncCall | None = None  # the latest call that the background thread was given
        self.queued_at: str | None = None  # the user's line, while a queue above this one runs a call for it
        self._site: str | None = None  # the user's line, unless that is on this thread's stack
        self._awaited = 0  # the number of the call that the caller is blocked on
        self._began = 0.0  # when the call that runs did
        self._runner = 0  # the thread that runs it
        self._world = world
        self._monitor = world.monitor
        self._routers = routers
        self._default_timeout = world.options.timeout
        self._stream: accelerator.Stream | None = None
        self.thread = JobThread("async")

    def dispatch(
        self,
        label: str,
        call: Callable[..., Any],
        args: tuple[Any, ...],
        timeout: Any,
        async_op: bool,
        start_here: bool,
        refuse: Callable[[DualplaneError], DualplaneError],
    ) -> Any:
        """`run` or `start` a call as the user made it. If `timeout` is not valid, `refuse` takes its place."""
        name = call.__name__
        seconds = None
        try:
            if timeout is not None:
                seconds = to_seconds(timeout)
        except ValueError as error:
            raise_if_interruption(error)
            call = _raise
            args = (refuse, MismatchError(f"timeout={timeout!r} is not valid: {error}."))
        is_profiling = _torch.is_profiling()
        with torch.profiler.record_function(f"dualplane.{name}") if is_profiling else contextlib.nullcontext():
            if async_op:
                return self.start(name, label, seconds, call, args, start_here)
            return self.run(name, label, seconds, call, args)

    def run(self, name: str, label: str, timeout: float | None, call: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """Make a call on this thread, behind the async ones, and return its result."""
        if self.turn.locked():  # a signal handler that raised right after an `acquire` would leave it locked
            raise _busy(name)
        with self.turn:
            try:
                if self.last_async is not None:
                    self.drain()
                self.issued = self._awaited = self.issued + 1
                return self._execute(self.issued, name, label, None, timeout, call, args, True)
            except BaseException as error:
                if is_interruption(error):
                    self.abandon(error)
                raise

    def start(
        self, name: str, label: str, timeout: float | None, call: Callable[..., Any], args: tuple[Any, ...], here: bool
    ) -> AsyncCall:
        """Make an async call. With `here`, this thread makes its handshake and launches, which keeps those in order."""
        if self.turn.locked():
            raise _busy(name)
        with self.turn:
            try:
                if here:
                    self.drain()
                    self._awaited = self.issued + 1
                self.issued += 1
                handle = AsyncCall(self.side_stream(), self._monitor, args, functools.partial(self._await, self.issued))
                execute = functools.partial(self._execute, self.issued, name, label, call_site(), timeout)
                if here:
                    handle.advance(lambda: execute(call, args, False), is_last=False)
                    self._awaited = 0
                    if not handle.is_moved:
                        self._submit(handle, lambda: execute(_move, (handle.outcome,), False))
                else:
                    self._submit(handle, lambda: execute(lambda: _move(call(*args)), (), False))
                return handle
            except BaseException as error:  # the call's own errors are in the handle
                self.abandon(error)
                raise

    def begin_fast_call(self, name: str, label: str, timeout: float | None) -> None:
        """Start the clock of a call on the fast path, which has taken its turn and its number, and now has to wait."""
        self._awaited = self.issued
        self._begin(self.issued, name, label, None, timeout and to_seconds(timeout))

    def drain(self) -> None:
        """Wait until every async call has moved its data."""
        if self.last_async is not None:
            self.last_async.await_move()
            self.last_async = None

    def abandon(self, error: BaseException) -> None:
        """Give up in the middle of a call. The ranks are out of step from here on, so all must hear of it."""
        if self._monitor.fault is not faults.CLOSED:
            self._monitor.catch_up()
            self._monitor.declare(self._monitor.fault_of(error))
            self._monitor.was_raised = True
            self._routers.cut()

    def report(self, call: str, leaves: tuple[tuple[str, str], ...] = ()) -> CallReport:
        """What the running call is and where the user made it, for an error message."""
        site = self.queued_at or self._site or call_site()
        return CallReport(f"{self.label} ({call})" if self.label else call, site, leaves)

    def is_blocking(self) -> bool:
        """Whether the caller can do nothing until the call that runs is over."""
        return bool(self.running) and self._awaited >= self.deadline.number and self.deadline.is_awaited()

    def blocking_call(self) -> BlockingCall | None:
        """From any thread: the call that runs, if the caller is waiting for it."""
        name = self.running
        if not (name and self.is_blocking()):
            return None
        peer = self.deadline.stalled_on()
        since = self.deadline.since
        stall = None if peer is None or since is None else (peer, monotonic() - since)
        site = self.queued_at or self._site or site_of_thread(self._runner)
        return BlockingCall(perf_counter() - self._began, self.report(name).call, site, stall)

    def count_finished(self) -> int:
        return self.deadline.number - bool(self.running)

    def open_nccl(self, name: str, rank: int, size: int) -> NcclTransport:
        """This queue's own NCCL communicator, which connects at its first launch."""
        if self.nccl is None:
            group = self._world.groups.make_private_nccl(name, rank, size)
            self.nccl = NcclTransport(group, self._world.nccl, self._world.device, self.deadline)
        return self.nccl

    def side_stream(self) -> accelerator.Stream | None:
        if self._stream is None and accelerator.is_gpu(self._world.device):
            self._stream = accelerator.new_stream(self._world.device)
        return self._stream

    def close(self) -> None:
        self.thread.close(_CLOSE_SECONDS)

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
        if self._monitor.fault:
            self._monitor.check()
        self._begin(number, name, label, site, timeout)
        try:
            return complete(call(*args)) if to_the_end else call(*args)
        except _HARMLESS:
            fault = self._monitor.fault
            if fault and fault.kind == "DecodeError":  # damage beyond one message
                self._routers.cut()
            raise
        except BaseException as error:
            self.abandon(error)
            if self._monitor.fault is faults.CLOSED and not is_interruption(error):  # its transports are gone
                raise self._monitor.error(faults.CLOSED) from None
            raise
        finally:
            self.running = None
            self.seconds += perf_counter() - self._began

    def _begin(self, number: int, name: str, label: str, site: str | None, timeout: float | None) -> None:
        deadline = self.deadline
        deadline.number = number
        deadline.since = None
        deadline.timeout = timeout or self._default_timeout
        self._began = perf_counter()
        self._runner = threading.get_ident()
        self.running = name
        self.label = label
        self._site = site

    def _submit(self, handle: AsyncCall, step: Callable[[], Any]) -> None:
        handle.job = self.thread.submit(lambda: handle.advance(step))
        self.last_async = handle  # only now, or an interruption would leave `drain` a call that never runs

    def _await(self, number: int, handle: AsyncCall) -> None:
        assert handle.job is not None
        self._awaited = number
        try:
            handle.job.result()  # the background thread keeps the time
        except BaseException as error:
            self.abandon(error)
            raise

    def _describe(self) -> str:
        report = self.report(self.running or "")
        return f"{report.call} at {report.site}"


def _move(outcome: Any) -> Any:
    if isinstance(outcome, PendingOp):
        outcome.move()
    return outcome


def _raise(refuse: Callable[[DualplaneError], DualplaneError], problem: DualplaneError) -> None:
    raise refuse(problem)


def _busy(name: str) -> DualplaneError:
    return UsageError(
        f"{name} was called while another thread or a signal handler is inside a call on the same context. "
        "Ranks match calls by their order, so give each thread a context of its own, with ctx.split(0)."
    )
