"""What the launcher needs from Linux beyond the standard library and psutil."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Iterator

import psutil

from dualplane.system.lifetime import read_stat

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


def signal_group(leader: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)


@contextlib.contextmanager
def setting_variable(name: str, value: str) -> Iterator[None]:
    """Set an environment variable for a block."""
    old = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if old is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = old


def _prctl(option: int, value: int) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
