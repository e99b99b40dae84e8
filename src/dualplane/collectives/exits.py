"""The process's open Communicators, which are closed when it exits, and disowned by its forked children."""

import atexit
import contextlib
import functools
import multiprocessing.util
import os
import sys
import traceback

from dualplane.collectives.communicator import Communicator
from dualplane.errors import DualplaneError, ignoring

_open: list[Communicator] = []


def as_failure(error: BaseException | None) -> BaseException | None:
    is_clean_exit = isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code)
    return None if is_clean_exit else error


def close_at_exit(comm: Communicator) -> None:
    _open.append(comm)
    comm.on_close(lambda error: _open.remove(comm))
    _watch_process_exit(os.getpid())


def close_in_order(comm: Communicator) -> None:
    """Leave with no fault. If an exception is being handled, the peers that still need this rank are told of it."""
    if (error := as_failure(sys.exc_info()[1])) is not None and not comm.is_closed:
        comm.monitor.give_reason(error)
    comm.close()


def close_failed() -> None:
    for comm in list(_open):
        if comm.monitor.fault:
            comm.close()


@atexit.register
def _close_all() -> None:
    """Close what the program left open, as its `with` block would have."""
    error = sys.exc_info()[1] or (None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
    is_checked_late = any(comm.world.nccl.await_checks for comm in _open)
    try:
        with contextlib.ExitStack() as steps:
            for comm in _open:
                steps.callback(comm.close, as_failure(error))
    except DualplaneError:
        if not is_checked_late:
            raise
        traceback.print_exc()  # The script's last results were garbage, and Python would still exit with 0.
        with ignoring(OSError, ValueError):
            sys.stderr.flush()
            sys.stdout.flush()
        os._exit(1)


@functools.cache
def _watch_process_exit(pid: int) -> None:
    """A child of `multiprocessing` may skip atexit, but runs these finalizers, while its exception is in flight."""
    if multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, _close_all, exitpriority=100)


def _disown_all() -> None:
    while _open:
        _open.pop().disown()


os.register_at_fork(after_in_child=_disown_all)
