"""Keeping Python's cycle collector out of loops over a value's leaves."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")


def uncollected(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Pause the collector while `function` runs, which must not wait for long.

    Such a loop makes a few objects for each leaf. A collector that met thousands would take them for old objects, and
    soon walk the whole heap, which with torch loaded takes longer than the call.
    """

    @functools.wraps(function)
    def paused(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        if not gc.isenabled():
            return function(*args, **kwargs)
        try:
            gc.disable()
            return function(*args, **kwargs)
        finally:
            gc.enable()

    return paused
