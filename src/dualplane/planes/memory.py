"""Copying between addresses: with the C extension if it could be built, else with libc alone."""

from __future__ import annotations

from ctypes import memmove

__all__ = ["IS_NATIVE", "copy"]


def portable_copy(target: int, source: int, nbytes: int, past_cache: bool, /) -> None:
    """`past_cache` is only a hint, which libc has no way to take."""
    memmove(target, source, nbytes)


try:
    from dualplane.planes._native import copy
except ImportError:
    copy = portable_copy

IS_NATIVE = copy is not portable_copy
