"""Processes and signals: what the launcher needs from Linux beyond the standard library and psutil."""

import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator

import psutil

from dualplane.system.lifetime import read_stat

# A supervisor passes these on to its worker, and its subreaper outlives them.
ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
# These end a process too, but the caller may have a use of its own for them.
LIMIT_SIGNALS = (signal.SIGXCPU, signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF, signal.SIGPWR, signal.SIGIO)
USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)

# It tells a worker that the job has failed, and means nothing to State, to a scheduler or to a training script.
UNWIND_SIGNAL = signal.SIGRTMIN + 7
UNWINDING_MARK = signal.SIGURG  # It is never sent. A worker catches it once it has heard the other.
KILL_SECONDS = 10.0  # A process can be stuck in a driver beyond the reach of SIGKILL.

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PF_EXITING = 0x4


def adopt_orphans() -> None:
    """Become the parent of every descendant whose own parent ends."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def children() -> list[int]:
    """This process's children, adopted and dead ones included."""
    # psutil's own children() raises where /proc hides other users' processes.
    return [process.pid for process in psutil.process_iter(["ppid"]) if process.info["ppid"] == os.getpid()]


def is_ending(pid: int) -> bool:
    """Whether a process has begun to exit. Its sockets close well before its parent hears of it."""
    with contextlib.suppress(OSError):
        status = read_stat(pid)
        return status.state in "ZX" or bool(status.flags & _PF_EXITING)
    return True


def await_reaping(pid: int) -> None:
    """Wait until a killed process is gone, with all its threads, or for `KILL_SECONDS`."""
    deadline = time.monotonic() + KILL_SECONDS
    while psutil.pid_exists(pid) and time.monotonic() < deadline:
        time.sleep(0.001)


def is_stopped(pid: int) -> bool:
    """Whether a signal or a debugger has stopped a process."""
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False


def has_handler(pid: int, number: int) -> bool:
    with contextlib.suppress(OSError):
        return bool(read_stat(pid).caught_signals >> (number - 1) & 1)
    return False


def signal_group(leader: int, number: int) -> bool:
    """Returns whether the group still has a process."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)
        return True
    return False


@contextlib.contextmanager
def handling_signals(numbers: Iterable[int], handler: Callable[[int, object], None]) -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        for number in numbers:
            restore.callback(signal.signal, number, signal.signal(number, handler))
        yield


def _prctl(option: int, value: int) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
