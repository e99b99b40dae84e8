"""Writing the last commit when a signal would end the process, and then letting the signal take its course."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from signal import SIG_DFL, Signals
from types import FrameType
from typing import Any

from dualplane.elastic.commit.saving import sigaction
from dualplane.elastic.disk import lease
from dualplane.system import sockets
from dualplane.system.jobs import TICK

# These ask a job to end, whatever handler it has. The others end it only if it has none.
_REQUESTS = (Signals.SIGTERM, Signals.SIGHUP, Signals.SIGQUIT)
_OTHERS = (
    *(Signals.SIGINT, Signals.SIGUSR1, Signals.SIGUSR2, Signals.SIGALRM, Signals.SIGVTALRM, Signals.SIGPROF),
    *(Signals.SIGXCPU, Signals.SIGXFSZ, Signals.SIGPIPE, Signals.SIGIO, Signals.SIGPWR, Signals.SIGABRT),
)
# SIGSTKFLT and the real-time signals, which are too many to look at in each commit.
_RARE = (16, *range(signal.SIGRTMIN, signal.SIGRTMAX + 1))
_COMMON = _REQUESTS + _OTHERS
_ALL = _COMMON + _RARE

Flush = Callable[[], Callable[[], None]]  # It starts a write, and returns the call that waits for it.


class _Handler:
    """A Python handler that writes the last commits, and then does what the one before it did."""

    def __init__(self, previous: Any) -> None:
        self.previous = previous or SIG_DFL

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            if _listener is not None:
                _listener.answer(number, _is_fatal(number))
            elif _is_fatal(number):
                sigaction.die_of(number)
        finally:
            if callable(self.previous):
                self.previous(number, frame)


class _SignalListener:
    """A thread that writes the last commits when a signal comes, even if the main thread is stuck in gloo.

    Requests get a Python handler, once the main thread has come by. Signals with no handler at all get a trap.
    """

    def __init__(self) -> None:
        self.flushes: list[Flush] = []
        self.has_handlers = False
        self._flushing: list[int] = []  # The threads that are answering a signal.
        self._heard, self._told = socket.socketpair()
        self._told.setblocking(False)
        self._look(_RARE)
        self.hold()
        self._thread = threading.Thread(target=self._listen, name="dualplane-signals", daemon=True)
        self._thread.start()

    def hold(self) -> None:
        """Wait while commits are being written for a signal, and get in front of the program's new handlers."""
        self._look(_COMMON)
        if _is_main_thread():
            self._install_handlers()
        while self._flushing and threading.get_ident() not in self._flushing:
            time.sleep(0.005)

    def close(self) -> None:
        self._told.shutdown(socket.SHUT_WR)
        self._thread.join()
        self._look(_RARE)
        self.forget()

    def forget(self) -> None:
        for number in _ALL:
            sigaction.disarm(number)
        if self.has_handlers:
            for request in _REQUESTS:
                if isinstance(handler := signal.getsignal(request), _Handler):
                    signal.signal(request, handler.previous)
            if (taken := signal.set_wakeup_fd(-1)) != self._told.fileno():
                signal.set_wakeup_fd(taken)
        self._told.close()
        self._heard.close()

    def _install_handlers(self) -> None:
        for number in _REQUESTS:
            handler = signal.getsignal(number)
            if not isinstance(handler, _Handler) and (callable(handler) or sigaction.is_armed(number)):
                signal.signal(number, _Handler(handler))
        if not self.has_handlers:
            self.has_handlers = True
            if (taken := signal.set_wakeup_fd(self._told.fileno(), warn_on_full_buffer=False)) != -1:
                signal.set_wakeup_fd(taken)

    def _listen(self) -> None:
        while True:
            if not sockets.is_readable(self._heard, round(TICK * 1000)):
                self._look(_ALL)
            elif not (numbers := self._heard.recv(64)):
                return
            else:
                for number in set(numbers) & {*_REQUESTS, Signals.SIGINT}:
                    self._hear(number)

    def _hear(self, number: int) -> None:
        if _is_fatal(number):
            self.answer(number, is_fatal=True)
        else:  # The program's own handler decides what follows, but a SIGKILL may come before it can run.
            for flush in list(self.flushes):
                flush()

    def _look(self, numbers: tuple[int, ...]) -> None:
        """Answer a trap that has sprung, and trap the signals whose handlers the program has taken off."""
        for number in numbers:
            if sigaction.watch(number):
                self.answer(number, is_fatal=True)

    def answer(self, number: int, is_fatal: bool) -> None:
        """The steps run last to first, and each runs whatever another signal's handler raises in the one before."""
        with contextlib.ExitStack() as steps:
            self._flushing.append(threading.get_ident())
            steps.callback(self._flushing.remove, threading.get_ident())
            if is_fatal:
                steps.callback(sigaction.die_of, number)
                steps.callback(lease.release_all)
            steps.callback(self._flush)  # A commit that was under way may have been sealed during the first write.
            steps.callback(self._flush)

    def _flush(self) -> None:
        with contextlib.ExitStack() as waits:
            for flush in list(self.flushes):
                waits.callback(flush())


_listener: _SignalListener | None = None


def add(flush: Flush) -> None:
    """Call `flush` at each signal that would end the process, and wait for it for as long as it takes."""
    global _listener
    if _listener is None:
        _listener = _SignalListener()
    _listener.flushes.append(flush)


def remove(flush: Flush) -> None:
    global _listener
    if _listener is not None and flush in _listener.flushes:
        _listener.hold()
        _listener.flushes.remove(flush)
        if not _listener.flushes and (_is_main_thread() or not _listener.has_handlers):
            _listener.close()
            _listener = None


@atexit.register
def hold() -> None:
    """Wait while a signal is being answered, so that no commit overwrites the one that is being written."""
    if (watch := _listener) is not None:
        watch.hold()


def _is_fatal(number: int) -> bool:
    """It is not if the program has a handler, behind ours or in its place."""
    return isinstance(handler := signal.getsignal(number), _Handler) and not callable(handler.previous)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _forget_in_child() -> None:
    """A forked DataLoader worker has no commit to write, and must not wake its parent."""
    global _listener
    if _listener is not None:
        _listener.flushes.clear()
        _listener.forget()
        _listener = None


os.register_at_fork(after_in_child=_forget_in_child)
