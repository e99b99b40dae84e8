"""Flushing the last commit when the process is told to stop, and then letting the signal take its course."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from types import FrameType
from typing import Any

PATIENCE_SECONDS = 28.0  # torchrun sends SIGKILL after 30.

Flush = Callable[[], "Future[Any]"]


class _Watch:
    """Python runs a handler only between bytecodes, so a thread starts the flush for a process stuck in gloo."""

    def __init__(self) -> None:
        self.flushes: list[Flush] = []
        self._previous = signal.signal(signal.SIGTERM, self._handle)
        self._heard, self._told = socket.socketpair()
        self._told.setblocking(False)
        taken = signal.set_wakeup_fd(self._told.fileno(), warn_on_full_buffer=False)
        if taken != -1:
            signal.set_wakeup_fd(taken)
        self._thread = threading.Thread(target=self._listen, name="dualplane-sigterm", daemon=True)
        self._thread.start()

    def uninstall(self) -> None:
        if signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, signal.SIG_DFL if self._previous is None else self._previous)
        taken = signal.set_wakeup_fd(-1)
        if taken != self._told.fileno():
            signal.set_wakeup_fd(taken)
        self._told.close()

    def close(self) -> None:
        self._told.shutdown(socket.SHUT_WR)
        self.uninstall()
        self._thread.join()
        self._heard.close()

    def _listen(self) -> None:
        while signals := self._heard.recv(64):
            if signal.SIGTERM in signals:
                for flush in list(self.flushes):
                    flush()

    def _handle(self, number: int, frame: FrameType | None) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        for future in [flush() for flush in list(self.flushes)]:
            with contextlib.suppress(Exception):
                future.result(max(deadline - time.monotonic(), 0))
        if callable(self._previous):
            self._previous(number, frame)
        elif self._previous != signal.SIG_IGN and signal.getsignal(number) == self._handle:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)


_watch: _Watch | None = None


def add(flush: Flush) -> None:
    """Call `flush` at SIGTERM, and wait for its future. Only the main thread can ask for signals."""
    global _watch
    if _watch is None and threading.current_thread() is threading.main_thread():
        _watch = _Watch()
    if _watch is not None:
        _watch.flushes.append(flush)


def remove(flush: Flush) -> None:
    global _watch
    if _watch is not None and flush in _watch.flushes:
        _watch.flushes.remove(flush)
        if not _watch.flushes and threading.current_thread() is threading.main_thread():
            _watch.close()
            _watch = None


def _forget_in_child() -> None:
    """A forked DataLoader worker has no commit to flush, and must not wake its parent."""
    global _watch
    if _watch is not None:
        _watch.flushes.clear()
        _watch.uninstall()
        _watch = None


os.register_at_fork(after_in_child=_forget_in_child)
