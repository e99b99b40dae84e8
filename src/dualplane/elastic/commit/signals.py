"""Writing the last commit when a signal would end the process, and then letting the signal take its course."""

from __future__ import annotations

import abc
import atexit
import contextlib
import ctypes
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from signal import SIG_DFL, SIG_IGN, Signals
from types import FrameType
from typing import Any

from dualplane.elastic.disk import lease
from dualplane.world import sockets
from dualplane.world.threads import TICK

# These ask a job to end, whatever handler it has. The others end it only if it has none.
_REQUESTS = (Signals.SIGTERM, Signals.SIGHUP, Signals.SIGQUIT)
_OTHERS = (
    *(Signals.SIGINT, Signals.SIGUSR1, Signals.SIGUSR2, Signals.SIGALRM, Signals.SIGVTALRM, Signals.SIGPROF),
    *(Signals.SIGXCPU, Signals.SIGXFSZ, Signals.SIGPIPE, Signals.SIGIO, Signals.SIGPWR, Signals.SIGABRT),
)

# What the kernel does with a signal. The `signal` module cannot see libraries' handlers, nor work off the main thread.
_get_action = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_action = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int, ctypes.c_size_t)(("PyOS_setsig", ctypes.pythonapi))

Flush = Callable[[], Callable[[], None]]  # It starts a write, and returns the call that waits for it.


class _Watch(abc.ABC):
    """A thread that writes the last commits when a signal comes, even if the main thread is stuck in gloo."""

    def __init__(self) -> None:
        self.flushes: list[Flush] = []
        self._flushing: list[int] = []  # The threads that are answering a signal.
        self._heard, self._told = socket.socketpair()
        self._told.setblocking(False)
        self._install()
        self._thread = threading.Thread(target=self._listen, name="dualplane-signals", daemon=True)
        self._thread.start()

    def hold(self) -> None:
        """Wait while commits are being written for a signal."""
        while self._flushing and threading.get_ident() not in self._flushing:
            time.sleep(0.005)

    def close(self) -> None:
        self.hold()
        self._told.shutdown(socket.SHUT_WR)
        self._thread.join()
        self.forget()

    def forget(self) -> None:
        self._uninstall()
        self._told.close()
        self._heard.close()

    def _answer(self, number: int, is_fatal: bool) -> None:
        """The steps run last to first, and each runs whatever another signal's handler raises in the one before."""
        with contextlib.ExitStack() as steps:
            self._flushing.append(threading.get_ident())
            steps.callback(self._flushing.remove, threading.get_ident())
            if is_fatal:
                steps.callback(_die_of, number)
            steps.callback(self._flush)  # A commit that was under way may have been sealed during the first write.
            steps.callback(self._flush)

    def _flush(self) -> None:
        with contextlib.ExitStack() as waits:
            for flush in list(self.flushes):
                waits.callback(flush())

    @abc.abstractmethod
    def _install(self) -> None: ...

    @abc.abstractmethod
    def _uninstall(self) -> None: ...

    @abc.abstractmethod
    def _listen(self) -> None: ...


class _HandlerWatch(_Watch):
    """The watch that the main thread sets up, with Python's handlers and its wakeup descriptor."""

    def _install(self) -> None:
        self._previous: dict[int, Any] = {}
        for number in (*_REQUESTS, *_OTHERS):
            is_handled = number in _REQUESTS and callable(signal.getsignal(number))
            if is_handled or _get_action(number) == SIG_DFL:
                self._previous[number] = signal.signal(number, self._handle)
        taken = signal.set_wakeup_fd(self._told.fileno(), warn_on_full_buffer=False)
        if taken != -1:
            signal.set_wakeup_fd(taken)

    def _uninstall(self) -> None:
        for number, previous in self._previous.items():
            if signal.getsignal(number) == self._handle:
                signal.signal(number, SIG_DFL if previous is None else previous)
        taken = signal.set_wakeup_fd(-1)
        if taken != self._told.fileno():
            signal.set_wakeup_fd(taken)

    def _listen(self) -> None:
        while numbers := self._heard.recv(64):
            for number in numbers:
                if number in (*_REQUESTS, Signals.SIGINT) or self._is_fatal(number):
                    self._answer(number, self._is_fatal(number))

    def _handle(self, number: int, frame: FrameType | None) -> None:
        try:
            self._answer(number, self._is_fatal(number))
        finally:
            if callable(previous := self._previous[number]):
                previous(number, frame)

    def _is_fatal(self, number: int) -> bool:
        """It is not if the program has a handler, from before this one or in its place."""
        return signal.getsignal(number) == self._handle and not callable(self._previous[number])


class _TrapWatch(_Watch):
    """The watch that any other thread sets up, since Python lets only the main one set handlers.

    The handler is the C library's `sigignore`. It leaves the signal ignored, which is how its arrival is seen.
    """

    def hold(self) -> None:
        self._look()
        super().hold()

    def _install(self) -> None:
        self._trap = ctypes.cast(ctypes.CDLL(None).sigignore, ctypes.c_void_p).value
        self._numbers = [number for number in (*_REQUESTS, *_OTHERS) if _get_action(number) == SIG_DFL]
        for number in self._numbers:
            _set_action(number, self._trap)

    def _uninstall(self) -> None:
        for number in self._numbers:
            if _get_action(number) == self._trap:
                _set_action(number, SIG_DFL)

    def _listen(self) -> None:
        while not sockets.is_readable(self._heard, round(TICK * 1000)):
            self._look()

    def _look(self) -> None:
        for number in self._numbers:
            if _get_action(number) == SIG_IGN and signal.getsignal(number) != SIG_IGN:
                self._answer(number, is_fatal=True)


_watch: _Watch | None = None


def add(flush: Flush) -> None:
    """Call `flush` at each signal that would end the process, and wait for it for as long as it takes."""
    global _watch
    if _watch is None:
        _watch = _HandlerWatch() if _is_main_thread() else _TrapWatch()
    _watch.flushes.append(flush)


def remove(flush: Flush) -> None:
    global _watch
    if _watch is not None and flush in _watch.flushes:
        _watch.hold()
        _watch.flushes.remove(flush)
        if not _watch.flushes and (_is_main_thread() or isinstance(_watch, _TrapWatch)):
            _watch.close()
            _watch = None


@atexit.register
def hold() -> None:
    """Wait while a signal is being answered, so that no commit overwrites the one that is being written."""
    if (watch := _watch) is not None:
        watch.hold()


def _die_of(number: int) -> None:
    lease.release_all()
    _set_action(number, SIG_DFL)
    os.kill(os.getpid(), number)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _forget_in_child() -> None:
    """A forked DataLoader worker has no commit to write, and must not wake its parent."""
    global _watch
    if _watch is not None:
        _watch.flushes.clear()
        _watch.forget()
        _watch = None


os.register_at_fork(after_in_child=_forget_in_child)
