"""Make a healthy worker leave its function when another rank has failed, so that its `finally` blocks run."""

from __future__ import annotations

import contextlib
import signal
import sys
import traceback
from collections.abc import Iterator
from types import FrameType

from dualplane.launch.common import files

SIGNAL = signal.SIGRTMIN + 7  # It means nothing to State, to a scheduler or to a training script.


class JobFailed(BaseException):
    """What a worker's function gets when the job has failed elsewhere. `except Exception` does not catch it."""


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Let `SIGNAL` raise `JobFailed` in the block. The supervisor repeats the signal until the block has ended."""
    signal.signal(SIGNAL, _interrupt)
    try:
        yield
    finally:
        ignore()


def ignore() -> None:
    """Let `SIGNAL` interrupt nothing. A kill follows it, so files are still flushed."""
    signal.signal(SIGNAL, lambda *_: files.flush_all())


def _interrupt(number: int, frame: FrameType | None) -> None:
    if sys.exc_info()[1] is None and not _is_in_finalizer(frame):
        raise JobFailed("another rank has failed")
    # The function is cleaning up already, as after a PeerLostError, and may not finish before it is killed.
    files.flush_all()


def _is_in_finalizer(frame: FrameType | None) -> bool:
    """Whether a `__del__` is running, where Python would print an exception and drop it."""
    return any(caller.f_code.co_name == "__del__" for caller, _ in traceback.walk_stack(frame))
