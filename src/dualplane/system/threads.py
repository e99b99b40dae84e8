"""Helper threads, for work that blocks inside torch where no signal or deadline can reach it."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

from dualplane.errors import ignoring, raise_if_interruption
from dualplane.system.jobs import TICK

T = TypeVar("T")


def set_going(work: Callable[[], object], instead: Callable[[], object] | None = None) -> threading.Thread:
    """Start a daemon thread. Early Python 3.12 starts none in an atexit handler: then `instead` or `work` runs here."""
    thread = threading.Thread(target=work, name="dualplane-aside", daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        raise_if_interruption(error)
        (instead or work)()
    return thread


def is_over(thread: threading.Thread, seconds: float) -> bool:
    """Wait that long at most for a thread from `set_going`."""
    if thread.is_alive():
        thread.join(seconds)
    return not thread.is_alive()


def run_aside(work: Callable[[], T], tick: Callable[[], None]) -> T:
    """Run a call that blocks inside torch on a thread of its own, so that Ctrl-C and `tick` can end the wait."""
    results: list[T] = []
    failures: list[Exception] = []

    def run() -> None:
        try:
            results.append(work())
        except Exception as error:
            failures.append(error)

    thread = set_going(run)
    while not is_over(thread, TICK):
        tick()
    if failures:
        raise failures.pop()
    return results.pop()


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
