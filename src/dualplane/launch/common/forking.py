"""Fork a warm process so that the copy behaves as a fresh one, and tell when it would not."""

import contextlib
import fcntl
import importlib
import os
import pickle
import random
import stat
import sys
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any

import psutil

from dualplane.launch.common import files, linux

# The thread of pyarrow's allocator, which copes with a fork; and NVML's, since initialised CUDA is ruled out first.
_HARMLESS_THREADS = ("jemalloc_bg_thd", "cuda")


def fork_for(subreaper: int, descriptor: int) -> bool:
    """Fork a child of the subreaper in a session of its own, so that no process but the subreaper matters to it.

    Returns True in the copy, which alone keeps `descriptor`.
    """
    files.flush_output()
    if middle := _fork():
        _reap(middle)
        os.close(descriptor)
        return False
    middle = os.getpid()
    if _fork():
        os._exit(0)
    os.setsid()
    while os.getppid() == middle:
        time.sleep(0.001)
    linux.die_with_parent()
    if os.getppid() != subreaper:
        os._exit(1)
    return True


def read_generators() -> dict[Callable[[], object], Any]:
    """The state of each global random generator, under the function that seeds it as a fresh process would."""
    states: dict[Callable[[], object], Any] = {random.seed: random.getstate()}
    torch = sys.modules.get("torch")
    if torch is not None or "numpy.random" in sys.modules:
        numpy_random = importlib.import_module("numpy.random")
        states[numpy_random.seed] = pickle.dumps(numpy_random.get_state())
    if torch is not None and hasattr(torch, "get_rng_state"):  # It may be loading still.
        states[torch.default_generator.seed] = torch.get_rng_state().tolist()
    return states


def find_hazard(own_descriptor: int) -> str | None:
    """Say why copies of this process would not behave as fresh processes do, or None if they would."""
    from dualplane import accelerator  # It imports torch, which the subreaper does without.

    if accelerator.is_driver_initialised():
        return "initialises CUDA"
    if threads := {thread.name for thread in threading.enumerate()[1:]} or _native_threads():
        return f"starts threads ({', '.join(sorted(threads))})"
    expected = {0, 1, 2, own_descriptor, *files.inherited}
    for descriptor in map(int, os.listdir("/proc/self/fd")):  # psutil lists no pipes
        if descriptor not in expected and _would_be_shared(descriptor):
            return f"keeps {os.readlink(f'/proc/self/fd/{descriptor}')} open"
    return None


def _native_threads() -> set[str]:
    """The threads that outlast a trial fork. Pools that can cope with one, as OpenBLAS's can, shut down for it."""
    if not _other_threads():
        return set()
    if not (trial := _fork()):
        os._exit(0)
    _reap(trial)
    time.sleep(0.01)  # A thread stays listed for an instant after it has been joined.
    return _other_threads()


def _other_threads() -> set[str]:
    names = set()
    for thread in psutil.Process().threads():
        if thread.id != os.getpid():
            with contextlib.suppress(psutil.Error):
                names.add(psutil.Process(thread.id).name())
    return {name for name in names if not name.startswith(_HARMLESS_THREADS)}


def _would_be_shared(descriptor: int) -> bool:
    """Whether one worker could disturb the next through a descriptor. Logs and devices are harmless."""
    try:
        mode = os.fstat(descriptor).st_mode
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    except OSError:
        return False  # the listing's own
    return not stat.S_ISCHR(mode) and flags & os.O_ACCMODE != os.O_WRONLY


def _fork() -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python 3.12 warns of any thread; `find_hazard` tells them apart.
        return os.fork()


def _reap(pid: int) -> None:
    with contextlib.suppress(ChildProcessError):  # The user's module may ignore or handle SIGCHLD.
        os.waitpid(pid, 0)
