"""The life of a forked process: it imports and forks on request, until it is told to become the worker.

One that is asked to fork is a fork server. One that has loaded the program and waits to run it is a spare.
"""

import atexit
import contextlib
import gc
import importlib
import os
import random
import sys
from collections.abc import Iterator

from dualplane.launch.common import files, messages
from dualplane.launch.common.forking import find_hazard, fork_for, read_generators
from dualplane.launch.common.pipes import BlockingPipe
from dualplane.launch.worker import worker
from dualplane.launch.worker.preloading import Preloader
from dualplane.launch.worker.script import LoggedScript
from dualplane.system import placement
from dualplane.system.environment import EnvironmentOverride

# This lets `torch.cuda.is_available()` answer without initialising CUDA, which would rule out forking.
_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
_checking_by_nvml = EnvironmentOverride(lambda: {} if _NVML_CHECK in os.environ else {_NVML_CHECK: "1"})


def serve(descriptor: int, subreaper: int) -> None:
    """Answer requests. Returns only in a worker whose function has ended, so that it exits as any program does."""
    pipe = _announce(descriptor)
    unseeded = None  # the generators that the user's module has neither seeded nor used, once it is loaded
    worker.stop_unwinding()
    preloader = Preloader()
    at_exit = contextlib.ExitStack()
    # These run from the bottom up, and after the handlers that the user's code and its libraries register.
    atexit.register(gc.unfreeze)  # Frozen cycles would never be finalised.
    atexit.register(at_exit.close)
    atexit.register(files.flush_all)
    while True:
        request, descriptors = pipe.receive()
        if isinstance(request, messages.ForkRequest):
            python_seed = random.getstate()  # `random` reseeds itself in a forked child.
            if fork_for(subreaper, descriptors[0]):
                random.setstate(python_seed)
                pipe.socket.close()
                pipe = _announce(descriptors[0])
        elif isinstance(request, messages.ImportRequest):
            with _preparing(pipe), _checking_by_nvml:
                _warm_up(request.modules)
        elif isinstance(request, messages.LoadRequest):
            with _preparing(pipe), _checking_by_nvml:
                before = read_generators()
                with files.reopening_as_inherited():
                    call = request.program.load()
                unseeded = [reseed for reseed, state in read_generators().items() if state == before[reseed]]
        elif isinstance(request, messages.RunRequest) and unseeded is not None:
            os.environ.update(request.environment)
            for reseed in unseeded:  # or every worker would draw the same numbers
                reseed()
            return call.run() if isinstance(call, LoggedScript) else worker.work(call, request, pipe)
        elif isinstance(request, messages.PreloadRequest):
            with _preparing(pipe):
                preloader.load(request)
        elif isinstance(request, messages.ScriptRequest):
            return worker.work_on_script(request, preloader.done, pipe, at_exit)
        else:
            os._exit(0)


def _warm_up(modules: tuple[str, ...]) -> None:
    """Once for all workers: import the modules, and build the validators that opening a context would build."""
    for name in modules:
        importlib.import_module(name)
    from dualplane.config import Options
    from dualplane.world.launcher import Launcher

    Options.model_rebuild()
    Launcher.model_rebuild()


def _announce(descriptor: int) -> BlockingPipe:
    pipe = BlockingPipe(descriptor)
    try:
        pipe.send(messages.Started(os.getpid()))
    except ConnectionError:
        os._exit(0)
    return pipe


@contextlib.contextmanager
def _preparing(pipe: BlockingPipe) -> Iterator[None]:
    """Report how a block of imports went."""
    try:
        yield
    except BaseException as error:
        files.flush_output()
        pipe.send(messages.Raised.capture(error, fatal=True))
        os._exit(1)
    files.freeze()
    # The search for hazards would load torch, before a script has set the variables that torch reads.
    hazard = find_hazard(pipe.socket.fileno()) if "torch" in sys.modules else "has yet to load torch"
    pipe.send(messages.Prepared(hazard, placement.read_so_far()))
