"""Waiting for threads, and scheduling them."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator

from dualplane.errors import ignoring


def is_over(thread: threading.Thread, seconds: float) -> bool:
    """Wait that long at most for a thread, which need not have been started."""
    if thread.is_alive():
        thread.join(seconds)
    return not thread.is_alive()


@contextlib.contextmanager
def without_preempting() -> Iterator[None]:
    """Threads that start in here keep their share of the CPU, but do not push a running thread aside when they wake.

    gloo's thread spins while another holds a connection's lock. If it has just taken that one's core, it spins for
    a whole time slice, which on a busy host doubles the cost of a message.
    """
    with contextlib.ExitStack() as restore:
        with ignoring(OSError):  # some sandboxes have one policy only
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                restore.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
