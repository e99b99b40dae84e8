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

from dualplane.elastic.commit import traps
from dualplane.elastic.disk import lease
from dualplane.world import sockets
from dualplane.world.threads import TICK

# These ask a job to end, whatever handler it has. The others end it only if it has none.
_REQUESTS = (Signals.SIGTERM, Signals.SIGHUP, Signals.SIGQUIT)
_OTHERS = (
    *(Signals.SIGINT, Signals.SIGUSR1, Signals.SIGUSR2, Signals.SIGALRM, Signals.SIGVTALRM, Signals.SIGPROF),
    *(Signals.SIGXCPU, Signals.SIGXFSZ, Signals.SIGPIPE, Signals.SIGIO, Signals.SIGPWR, Signals.SIGABRT),
)

Flush = Callable[[], Callable[[], None]]  # It starts a write, and returns the call that waits for it.


class _Watch:
    """A thread that writes the last commits when a signal comes, even if the main thread is stuck in gloo.

    Requests get a Python handler, if this is made on the main thread. Signals with no handler at all get a trap.
    """

    def __init__(self) -> None:
        self.flushes: list[Flush] = []
        self.previous: dict[int, Any] = {}  # The handlers that this one has replaced.
        self._flushing: list[int] = []  # The threads that are answering a signal.
        self._heard, self._told = socket.socketpair()
        self._told.setblocking(False)
        if _is_main_thread():
            self._install_handlers()
        self._look()
        self._thread = threading.Thread(target=self._listen, name="dualplane-signals", daemon=True)
        self._thread.start()

    def hold(self) -> None:
        """Wait while commits are being written for a signal."""
        self._look()
        while self._flushing and threading.get_ident() not in self._flushing:
            time.sleep(0.005)

    def close(self) -> None:
        self._told.shutdown(socket.SHUT_WR)
        self._thread.join()
        self.forget()

    def forget(self) -> None:
        for number in (*_REQUESTS, *_OTHERS):
            traps.disarm(number)
        for request, previous in self.previous.items():
            if signal.getsignal(request) == self._handle:
                signal.signal(request, previous)
        if _is_main_thread() and (taken := signal.set_wakeup_fd(-1)) != self._told.fileno():
            signal.set_wakeup_fd(taken)
        self._told.close()
        self._heard.close()

    def _install_handlers(self) -> None:
        for number in _REQUESTS:
            if callable(signal.getsignal(number)) or traps.is_default(number):
                self.previous[number] = signal.signal(number, self._handle) or SIG_DFL
        if (taken := signal.set_wakeup_fd(self._told.fileno(), warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(taken)

    def _listen(self) -> None:
        while True:
            if not sockets.is_readable(self._heard, round(TICK * 1000)):
                self._look()
            elif not (numbers := self._heard.recv(64)):
                return
            else:
                for number in set(numbers) & {*_REQUESTS, Signals.SIGINT}:
                    self._hear(number)

    def _hear(self, number: int) -> None:
        if self._is_fatal(number):
            self._answer(number, is_fatal=True)
        else:  # The program's own handler decides what follows, but a SIGKILL may come before it can run.
            for flush in list(self.flushes):
                flush()

    def _look(self) -> None:
        """Answer a trap that has sprung, and trap the signals whose handlers the program has taken off."""
        for number in (*_REQUESTS, *_OTHERS):
            if traps.watch(number):
                self._answer(number, is_fatal=True)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        try:
            self._answer(number, self._is_fatal(number))
        finally:
            if callable(previous := self.previous[number]):
                previous(number, frame)

    def _is_fatal(self, number: int) -> bool:
        """It is not if the program has a handler, from before this one or in its place."""
        return signal.getsignal(number) == self._handle and not callable(self.previous[number])

    def _answer(self, number: int, is_fatal: bool) -> None:
        """The steps run last to first, and each runs whatever another signal's handler raises in the one before."""
        with contextlib.ExitStack() as steps:
            self._flushing.append(threading.get_ident())
            steps.callback(self._flushing.remove, threading.get_ident())
            if is_fatal:
                steps.callback(traps.die_of, number)
                steps.callback(lease.release_all)
            steps.callback(self._flush)  # A commit that was under way may have been sealed during the first write.
            steps.callback(self._flush)

    def _flush(self) -> None:
        with contextlib.ExitStack() as waits:
            for flush in list(self.flushes):
                waits.callback(flush())


_watch: _Watch | None = None


def add(flush: Flush) -> None:
    """Call `flush` at each signal that would end the process, and wait for it for as long as it takes."""
    global _watch
    if _watch is None:
        _watch = _Watch()
    _watch.flushes.append(flush)


def remove(flush: Flush) -> None:
    global _watch
    if _watch is not None and flush in _watch.flushes:
        _watch.hold()
        _watch.flushes.remove(flush)
        if not _watch.flushes and (_is_main_thread() or not _watch.previous):
            _watch.close()
            _watch = None


@atexit.register
def hold() -> None:
    """Wait while a signal is being answered, so that no commit overwrites the one that is being written."""
    if (watch := _watch) is not None:
        watch.hold()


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
