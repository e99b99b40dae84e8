"""Writing the last commit when a signal would end the process, and then letting the signal take its course.

A signal with no handler gets a C-level one, which only notes that it has come. Any thread can install that, and a
library that asks Python whether the signal is free, as Lightning does of SIGUSR1, is told yes. The handler is the C
library's `siginterrupt`, which clears the SA_RESTART flag of its own signal: that is the note.
"""

import _signal  # type: ignore[import-not-found]
import atexit
import contextlib
import ctypes
import itertools
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from signal import SIG_DFL, Signals
from types import FrameType
from typing import Any

from dualplane.elastic.disk import lease
from dualplane.system import sockets
from dualplane.system.agent_board import AgentBoard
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

_SA_SIGINFO = 0x4  # It makes the handler's second argument a pointer, which `siginterrupt` takes for "yes".
_SA_RESTART = 0x10000000

_libc = ctypes.PyDLL(None)
_C_HANDLER = ctypes.cast(_libc.siginterrupt, ctypes.c_void_p).value


Flush = Callable[[], Callable[[], None]]  # It starts a write, and returns the call that waits for it.


class _SigAction(ctypes.Structure):
    """C's `struct sigaction`. One with no handler is the default action."""

    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_byte * 128),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


class _ActionTable:
    """A reader of all that the common signals would do, with no Python in its loops, since each commit asks."""

    def __init__(self) -> None:
        actions = (_SigAction * len(_COMMON))()
        self._numbers = list(map(int, _COMMON))
        self._pointers = [ctypes.byref(action) for action in actions]
        raw = memoryview(actions).cast("B")
        size = ctypes.sizeof(_SigAction)
        self._handlers = raw.cast("P")[:: size // _SigAction.handler.size]
        self._flags = raw.cast("i")[_SigAction.flags.offset // _SigAction.flags.size :: size // _SigAction.flags.size]

    def read(self) -> tuple[Any, ...]:
        """`signal.getsignal` would take longer than all the rest, to look for an enum member."""
        list(map(_libc.sigaction, self._numbers, itertools.repeat(None), self._pointers))
        return self._handlers.tolist(), self._flags.tolist(), list(map(_signal.getsignal, _REQUESTS))


class _FlushingHandler:
    """A Python handler that writes the last commits, and then does what the one before it did."""

    def __init__(self, previous: Any) -> None:
        self.previous = previous or SIG_DFL

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            if _listener is not None:
                _listener.answer(number, _is_fatal(number))
            elif _is_fatal(number):
                _die_of(number)
        finally:
            if callable(self.previous):
                self.previous(number, frame)


class _SignalListener:
    """A thread that writes the last commits when a signal comes, even if the main thread is stuck in gloo.

    Requests get a Python handler, once the main thread has come by. Signals with no handler get a C-level one.
    """

    def __init__(self) -> None:
        self.has_handlers = False
        self._table = _ActionTable()
        self._actions: tuple[Any, ...] = ()  # As they were when `hold` last found nothing to do.
        self._flushing: list[int] = []  # The threads that are answering a signal.
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        self._thread = threading.Thread(target=self._listen, name="dualplane-signals", daemon=True)

    def start(self) -> None:
        self._poll(_RARE)
        self.hold()
        self._thread.start()

    def hold(self) -> None:
        """Wait while commits are being written for a signal, and get in front of the program's new handlers."""
        if _is_main_thread():
            if (actions := self._table.read()) != self._actions:
                self._poll(_COMMON)
                self._install_handlers()
                self._actions = actions if self._table.read() == actions else ()
        else:
            self._poll(_COMMON)
        while self._flushing and threading.get_ident() not in self._flushing:
            time.sleep(0.005)

    def close(self) -> None:
        self._wakeup_writer.shutdown(socket.SHUT_WR)
        self._thread.join()
        self._poll(_RARE)
        self.forget()

    def forget(self) -> None:
        for number in _ALL:
            if _has_c_handler(number):
                _sigaction(number, _SigAction())
        if self.has_handlers:
            for request in _REQUESTS:
                if isinstance(handler := signal.getsignal(request), _FlushingHandler):
                    signal.signal(request, handler.previous)
            if (taken := signal.set_wakeup_fd(-1)) != self._wakeup_writer.fileno():
                signal.set_wakeup_fd(taken)
        self._wakeup_writer.close()
        self._wakeup_reader.close()

    def _install_handlers(self) -> None:
        for number in _REQUESTS:
            handler = signal.getsignal(number)
            if not isinstance(handler, _FlushingHandler) and (callable(handler) or _has_c_handler(number)):
                signal.signal(number, _FlushingHandler(handler))
        if not self.has_handlers:
            self.has_handlers = True
            if (taken := signal.set_wakeup_fd(self._wakeup_writer.fileno(), warn_on_full_buffer=False)) != -1:
                signal.set_wakeup_fd(taken)

    def _listen(self) -> None:
        while True:
            if not sockets.is_readable(self._wakeup_reader, round(TICK * 1000)):
                self._poll(_ALL)
            elif not (numbers := self._wakeup_reader.recv(64)):
                return
            else:
                for number in set(numbers) & {*_REQUESTS, Signals.SIGINT}:
                    self._on_wakeup(number)

    def _on_wakeup(self, number: int) -> None:
        if _is_fatal(number):
            self.answer(number, is_fatal=True)
        else:  # The program's own handler decides what follows, but a SIGKILL may come before it can run.
            for flush in list(_flushes):
                flush()

    def _poll(self, numbers: tuple[int, ...]) -> None:
        """Answer a signal that a C-level handler has noted, and install one where the program has taken its own off."""
        for number in numbers:
            if _poll_c_handler(number):
                self.answer(number, is_fatal=True)

    def answer(self, number: int, is_fatal: bool) -> None:
        """The steps run last to first, and each runs whatever another signal's handler raises in the one before."""
        if is_fatal and number == Signals.SIGTERM and (board := AgentBoard.find()) and board.is_handing_over():
            return
        with contextlib.ExitStack() as steps:
            self._flushing.append(threading.get_ident())
            steps.callback(self._flushing.remove, threading.get_ident())
            if is_fatal:
                steps.callback(_die_of, number)
                steps.callback(lease.release_all)
            steps.callback(self._flush)  # A commit that was under way may have been sealed during the first write.
            steps.callback(self._flush)

    def _flush(self) -> None:
        with contextlib.ExitStack() as waits:
            for flush in list(_flushes):
                waits.callback(flush())


_listener: _SignalListener | None = None
_flushes: list[Flush] = []


def add(flush: Flush) -> None:
    """Call `flush` at each signal that would end the process, and wait for it for as long as it takes."""
    global _listener
    if _listener is None:
        listener = _SignalListener()
        listener.start()
        _listener = listener
    _flushes.append(flush)


def remove(flush: Flush) -> None:
    global _listener
    if _listener is not None and flush in _flushes:
        _listener.hold()
        _flushes.remove(flush)
        if not _flushes and (_is_main_thread() or not _listener.has_handlers):
            _listener.close()
            _listener = None


@atexit.register
def hold() -> None:
    """Wait while a signal is being answered, so that no commit overwrites the one that is being written."""
    if (listener := _listener) is not None:
        listener.hold()


def _has_c_handler(number: int) -> bool:
    return bool(_sigaction(number, None).handler == _C_HANDLER)


def _poll_c_handler(number: int) -> bool:
    """Install the C-level handler unless the signal is handled or ignored, and say whether the signal has come."""
    action = _sigaction(number, None)
    if action.handler is None:
        action = _sigaction(number, _SigAction(handler=_C_HANDLER, flags=_SA_SIGINFO | _SA_RESTART))
        if action.handler is not None:  # Another thread has just set it.
            _sigaction(number, action)
    return bool(action.handler == _C_HANDLER and not action.flags & _SA_RESTART)


def _die_of(number: int) -> None:
    _sigaction(number, _SigAction())
    os.kill(os.getpid(), number)


def _sigaction(number: int, action: _SigAction | None) -> _SigAction:
    replaced = _SigAction()
    _libc.sigaction(number, action and ctypes.byref(action), ctypes.byref(replaced))
    return replaced


def _is_fatal(number: int) -> bool:
    """It is not if the program has a handler, behind ours or in its place."""
    return isinstance(handler := signal.getsignal(number), _FlushingHandler) and not callable(handler.previous)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _forget_in_child() -> None:
    """A forked DataLoader worker has no commit to write, and must not wake its parent."""
    global _listener
    if _listener is not None:
        _flushes.clear()
        _listener.forget()
        _listener = None


os.register_at_fork(after_in_child=_forget_in_child)
