"""What the launcher needs from Linux beyond the standard library."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import time
from pathlib import Path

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
    own = str(os.getpid())
    return [int(name) for name in os.listdir("/proc") if name.isdigit() and _stat(int(name))[1:2] == [own]]


def is_ending(pid: int) -> bool:
    """Whether a process has begun to exit. Its sockets close well before its parent hears of it."""
    fields = _stat(pid)
    return not fields or fields[0] in "ZX" or bool(int(fields[6]) & _PF_EXITING)


def await_reaping(pid: int) -> None:
    """Wait until a killed process is gone, with all its threads, or for `KILL_SECONDS`."""
    deadline = time.monotonic() + KILL_SECONDS
    while _stat(pid) and time.monotonic() < deadline:
        time.sleep(0.001)


def is_stopped(pid: int) -> bool:
    """Whether a signal or a debugger has stopped a process."""
    return _stat(pid)[:1] in (["T"], ["t"])


def signal_group(leader: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)


def _stat(pid: int) -> list[str]:
    """The fields of /proc/<pid>/stat from the state on; none for a process that is gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except OSError:
        return []


def _prctl(option: int, value: int) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
