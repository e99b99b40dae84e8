"""Traps: signal handlers that only note that a signal has come, below Python's `signal` module.

Any thread can set one, and a library that asks whether the signal is free, as Lightning does of SIGUSR1, is told yes.
The handler is the C library's `siginterrupt`, which clears the SA_RESTART flag of its own signal: that is the note.
"""

from __future__ import annotations

import ctypes
import os

_SA_SIGINFO = 0x4  # It makes the handler's second argument a pointer, which `siginterrupt` takes for "yes".
_SA_RESTART = 0x10000000

_libc = ctypes.PyDLL(None)
_TRAP = ctypes.cast(_libc.siginterrupt, ctypes.c_void_p).value


class _Action(ctypes.Structure):
    """C's `struct sigaction`. One with no handler is the default action."""

    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_byte * 128),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


def is_armed(number: int) -> bool:
    return bool(_swap(number, None).handler == _TRAP)


def watch(number: int) -> bool:
    """Trap a signal unless it is handled or ignored, and say whether its trap has sprung."""
    action = _swap(number, None)
    if action.handler is None:
        action = _swap(number, _Action(handler=_TRAP, flags=_SA_SIGINFO | _SA_RESTART))
        if action.handler is not None:  # Another thread has just set it.
            _swap(number, action)
    return bool(action.handler == _TRAP and not action.flags & _SA_RESTART)


def disarm(number: int) -> None:
    if is_armed(number):
        _swap(number, _Action())


def die_of(number: int) -> None:
    _swap(number, _Action())
    os.kill(os.getpid(), number)


def _swap(number: int, action: _Action | None) -> _Action:
    replaced = _Action()
    _libc.sigaction(number, action and ctypes.byref(action), ctypes.byref(replaced))
    return replaced
