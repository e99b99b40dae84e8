"""The program's output files, which the supervisor and all its workers write as one process would.

Each process that imports the main module runs its `open("log", "w")` again. That would empty the file under a running
worker, repeat the header, and give each process an offset of its own. So the supervisor's descriptors are handed down,
and an import that opens one of those files again gets the supervisor's.
"""

from __future__ import annotations

import builtins
import contextlib
import gc
import io
import math
import os
import stat
import sys
import time
import weakref
from collections.abc import Iterator
from typing import IO, Any

_WRITERS = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO)
_UNUSABLE = (OSError, ValueError, RuntimeError, AttributeError)  # closed, detached, in mid-write, or with no descriptor

inherited: list[int] = []  # the supervisor's descriptors, in the subreaper and its copies
_frozen: weakref.WeakSet[IO[Any]] = weakref.WeakSet()
_next_flush = 0.0


def flush_all() -> None:
    """Flush every file that is open for writing. Python's own exit misses those that a thread or a cycle holds."""
    _flush(*_open_files())


def flush_now_and_then() -> None:
    """For a signal that repeats: a flush can outlast the pause between two, and leave time for nothing else."""
    global _next_flush
    if (start := time.monotonic()) >= _next_flush:
        _next_flush = math.inf
        flush_all()
        _next_flush = start + 4 * (time.monotonic() - start)


def flush_output() -> None:
    _flush(sys.stdout, sys.stderr)


def freeze() -> None:
    """Before forking: flush, or each copy would write the buffers again, and `gc.freeze` without losing the files."""
    _frozen.update(_open_files())
    flush_all()
    gc.freeze()  # A collection in a copy would otherwise write to, and so copy, every page of the imported modules.


def hand_down() -> list[int]:
    """In the supervisor: the descriptors of its output files, with all that it has written so far in them."""
    flush_all()
    descriptors = set()
    for file in _open_files():
        with contextlib.suppress(*_UNUSABLE):  # Another thread may close it.
            descriptors.add(file.fileno())
    return sorted(descriptors - {0, 1, 2})


def inherit(descriptors: list[int]) -> None:
    """In the subreaper: take what `hand_down` gave."""
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    inherited.extend(descriptors)


@contextlib.contextmanager
def reopening_as_inherited() -> Iterator[None]:
    """Import the user's code. What it writes to the supervisor's files meanwhile is dropped: they have it already."""
    stock_open = io.open
    originals = {_identity(descriptor): descriptor for descriptor in inherited}
    reopened: list[tuple[IO[Any], int]] = []

    def open_again(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        only_adds = "w" in mode or "x" in mode or ("a" in mode and "+" not in mode)
        original = originals.get(_identity(file)) if only_adds and not isinstance(file, int) else None
        if original is None:
            return stock_open(file, mode, *args, **kwargs)
        kwargs["opener"] = lambda *_: os.memfd_create("dropped")  # /dev/null would refuse an fsync.
        opened: IO[Any] = stock_open(file, mode, *args, **kwargs)
        reopened.append((opened, original))
        return opened

    builtins.open = io.open = open_again
    try:
        yield
    finally:
        builtins.open = io.open = stock_open
        originals.clear()  # A module may have kept `open_again`.
        for opened, original in reopened:
            if not opened.closed:
                opened.flush()
                os.dup2(original, opened.fileno(), inheritable=False)
        while inherited:
            os.close(inherited.pop())


def _flush(*streams: IO[Any]) -> None:
    for stream in streams:
        with contextlib.suppress(*_UNUSABLE):
            stream.flush()


def _open_files() -> list[IO[Any]]:
    """The regular files that are open for writing. Pipes and sockets are left out, since a flush could block."""
    found = [*_frozen, *(candidate for candidate in gc.get_objects() if type(candidate) in _WRITERS)]
    return [file for file in found if _is_output(file)]


def _is_output(file: IO[Any]) -> bool:
    try:
        return file.writable() and stat.S_ISREG(os.fstat(file.fileno()).st_mode)
    except _UNUSABLE:
        return False


def _identity(file: Any) -> tuple[int, int] | None:
    try:
        status = os.stat(file)
    except (OSError, TypeError, ValueError):
        return None
    return status.st_dev, status.st_ino
