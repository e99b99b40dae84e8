"""Import a script's libraries ahead of its restart, without running any of the script.

The first worker imports everything itself. It reports each statement by which the user's code imports a library, with
the conditions of that moment, and the fork server repeats the statement under those conditions. A restarted script
checks at each such statement that it has brought about the same ones again. `import_watcher` is the workers' side.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.machinery
import importlib.util
import logging
import os
import random
import sys
import types
from collections.abc import Callable, Iterator
from typing import NamedTuple

from dualplane.launch.common.forking import read_generators
from dualplane.launch.common.messages import (
    Conditions,
    Libraries,
    PreloadRequest,
)

BACKEND = "dualplane.backend.drop_in"


class Preloaded(NamedTuple):
    """A statement that has loaded modules in the fork server."""

    request: PreloadRequest
    after: Conditions


class _NotPreloadable(BaseException):
    """The reason why an import must be left to the script. A library's `except Exception` does not catch it."""


class Preloader:
    """The imports that this process, and those it was forked from, have made for a script."""

    def __init__(self) -> None:
        self.done: list[Preloaded] = []
        self._environment = dict(os.environ)

    def load(self, request: PreloadRequest) -> None:
        """Make one import, and go back to the conditions of before it."""
        own = read_conditions(self._environment)
        modules = len(sys.modules)
        random.seed()
        random.random()  # This renews its pool of numbers, which the next few hundred draws leave as it is.
        before = _read_globals(request)

        def note_new_generators(module: str) -> None:
            if module in ("torch", "numpy.random"):
                before.update(_read_globals(request) | before)

        apply_conditions(request.conditions, self._environment)
        with _silenced(), _watching_modules(request.libraries, note_new_generators), contextlib.suppress(ImportError):
            __import__(request.statement.module, fromlist=request.statement.names)
        if "torch" in sys.modules:
            importlib.import_module(BACKEND)
        # These would come before the script's own seeds and `logging.basicConfig`, and not after.
        if _read_globals(request) != before:
            raise _NotPreloadable("it changes a global generator or the root logger")
        if len(sys.modules) != modules:
            self.done.append(Preloaded(request, read_conditions(self._environment)))
        apply_conditions(own, self._environment)


def _read_globals(request: PreloadRequest) -> dict[object, object]:
    """The state of the root logger and of the global generators."""
    states: dict[object, object] = {logging.root: (logging.root.level, list(logging.root.handlers))}
    states.update(read_generators().items())
    if not request.has_used_random:
        # Many an import draws from it, which no one can tell while it has no seed. So leave out the place in the pool.
        states[random.seed] = random.getstate()[1][:-1]
    return states


def read_conditions(environment: dict[str, str]) -> Conditions:
    changed = {name for name, _ in environment.items() ^ dict(os.environ).items()}
    variables = {name: os.environ.get(name) for name in changed}
    directory = os.readlink("/proc/self/cwd")  # `getcwd` raises in one that has been deleted.
    return Conditions(variables, list(sys.path), list(sys.argv), directory, os.sched_getaffinity(0))


def apply_conditions(conditions: Conditions, environment: dict[str, str]) -> None:
    present = read_conditions(environment)
    for name in {*present.variables, *conditions.variables}:
        if (value := conditions.variables.get(name, environment.get(name))) is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    sys.path[:] = conditions.path
    if present.argv != conditions.argv:
        sys.argv = list(conditions.argv)
    if present.directory != conditions.directory:
        os.chdir(conditions.directory)
    if present.cpus != conditions.cpus:
        os.sched_setaffinity(0, conditions.cpus)


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """The first worker has already shown what the import prints."""
    with contextlib.ExitStack() as restore, open(os.devnull, "w") as nothing:
        for descriptor in (1, 2):
            saved = os.dup(descriptor)
            restore.callback(os.close, saved)
            restore.callback(os.dup2, saved, descriptor)
            os.dup2(nothing.fileno(), descriptor)
        yield


@contextlib.contextmanager
def _watching_modules(libraries: Libraries, on_loaded: Callable[[str], None]) -> Iterator[None]:
    """Report each module that has run, and refuse the user's: a library's plugin must run in each worker."""
    stock = importlib.machinery.SourceFileLoader.exec_module

    def exec_module(loader: importlib.machinery.SourceFileLoader, module: types.ModuleType) -> None:
        if not libraries.hold(loader.name, loader.path):
            raise _NotPreloadable(f"it imports {loader.path}")
        stock(loader, module)
        on_loaded(loader.name)

    importlib.machinery.SourceFileLoader.exec_module = exec_module  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        del importlib.machinery.SourceFileLoader.exec_module
