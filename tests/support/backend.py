"""Groups of the torch.distributed backend on warm ranks, and whole jobs on it."""

import os
import sys
import weakref
from datetime import timedelta
from unittest.mock import patch

import torch.distributed as dist

from dualplane.context import communicator_of
from dualplane.testing._processes import run_ranks

_groups = weakref.WeakKeyDictionary()


def group_on(ctx, ranks=None):
    """A group of the backend with the context's transports. All ranks call, and it lasts as long as the context."""
    import dualplane.backend  # noqa: F401

    known = _groups.setdefault(ctx, {})
    if ranks not in known:
        with patch.dict(os.environ, DUALPLANE_SHARED_MEMORY=str(communicator_of(ctx).options.shared_memory)):
            known[ranks] = dist.new_group(ranks, timedelta(seconds=30), "dualplane")
    return known[ranks]


def job(fn, size, *args, timeout=60, shared_memory=True):
    """Every rank's outcome of `fn(rank, *args)`, in new processes whose default group is the backend's."""
    return run_ranks(_on_the_backend, size, fn, args, timeout, shared_memory)


def next_line():
    """The line below the caller's, as errors give it."""
    frame = sys._getframe(1)
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno + 1}"


def _on_the_backend(fn, args, timeout, shared_memory):
    import dualplane.backend  # noqa: F401

    os.environ["DUALPLANE_SHARED_MEMORY"] = str(shared_memory)
    dist.init_process_group("dualplane", timeout=timedelta(seconds=timeout))
    try:
        return fn(dist.get_rank(), *args)
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
