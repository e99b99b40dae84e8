"""The life of a forked process: it imports and forks on request, until it is told to become the worker."""

from __future__ import annotations

import atexit
import contextlib
import gc
import importlib
import os
import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any

from dualplane.launch.common import files
from dualplane.launch.common.forking import find_hazard, flush_output, fork_for
from dualplane.launch.common.messages import (
    BlockingPipe,
    ForkRequest,
    ImportRequest,
    LoadRequest,
    Prepared,
    RunRequest,
    Started,
)
from dualplane.launch.worker import unwinding, worker
from dualplane.launch.worker.script import Script


def serve(descriptor: int, subreaper: int) -> None:
    """Answer requests. Returns only in a worker whose function has ended, so that it exits as any program does."""
    pipe = _announce(descriptor)
    seeds = None
    unwinding.ignore()
    atexit.register(files.flush_all)  # It runs after the handlers that the user's code registers.
    while True:
        request, descriptors = pipe.receive()
        if isinstance(request, ForkRequest):
            python_seed = random.getstate()  # `random` reseeds itself in a forked child.
            if fork_for(subreaper):
                random.setstate(python_seed)
                pipe.socket.close()
                pipe = _announce(descriptors[0])
            else:
                os.close(descriptors[0])
        elif isinstance(request, ImportRequest):
            with _preparing(pipe):
                for name in request.modules:
                    importlib.import_module(name)
                worker.warm_up()
        elif isinstance(request, LoadRequest):
            with _preparing(pipe):
                seeds = _Seeds()
                with files.reopening_as_inherited():
                    call = request.program.load()
                seeds.find_unused()
        elif isinstance(request, RunRequest) and seeds is not None:
            os.environ.update(request.environment)
            seeds.renew_unused()
            atexit.register(gc.unfreeze)  # Frozen cycles would never be finalised.
            return call.run() if isinstance(call, Script) else worker.work(call, request, pipe)
        else:
            os._exit(0)


class _Seeds:
    """Gives a worker the global generators of a fresh process: as the user's module left them, or else unseeded."""

    def __init__(self) -> None:
        import numpy as np
        import torch

        self._generators: list[tuple[Callable[[], Any], Callable[[], Any]]] = [
            (random.getstate, random.seed),
            (lambda: pickle.dumps(np.random.get_state()), np.random.seed),
            (lambda: torch.get_rng_state().tolist(), torch.default_generator.seed),
        ]
        self._before = [read() for read, _ in self._generators]

    def find_unused(self) -> None:
        pairs = zip(self._generators, self._before, strict=True)
        self._generators = [(read, renew) for (read, renew), before in pairs if read() == before]

    def renew_unused(self) -> None:
        for _, renew in self._generators:
            renew()


def _announce(descriptor: int) -> BlockingPipe:
    pipe = BlockingPipe(descriptor)
    try:
        pipe.send(Started(os.getpid()))
    except ConnectionError:
        os._exit(0)
    return pipe


@contextlib.contextmanager
def _preparing(pipe: BlockingPipe) -> Iterator[None]:
    """Report how a block of imports went."""
    try:
        with _driver_left_alone():
            yield
    except BaseException as error:
        flush_output()
        pipe.send(worker.describe(error, fatal=True))
        os._exit(1)
    files.flush_all()  # Each copy would write the buffers again.
    files.remember_all()
    gc.freeze()  # A collection in a copy would otherwise write to, and so copy, every page of these modules.
    pipe.send(Prepared(find_hazard(pipe.socket.fileno())))


@contextlib.contextmanager
def _driver_left_alone() -> Iterator[None]:
    """Let `torch.cuda.is_available()` answer without initialising CUDA, which would rule out forking."""
    name = "PYTORCH_NVML_BASED_CUDA_CHECK"
    was_set = name in os.environ
    os.environ.setdefault(name, "1")
    yield
    if not was_set:
        os.environ.pop(name, None)
