"""A drop-in worker's watch on its script's imports, which has three jobs.

It installs the backend as soon as something has loaded torch: loading torch for that would be too early for the
variables that the script sets first. It reports the libraries to preload. And it checks those that were preloaded.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import importlib
import importlib.util
import inspect
import logging
import math
import os
import random
import re
import sys
import threading
import time
import types
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from typing import Any

from dualplane.launch.common import files
from dualplane.launch.common.messages import Conditions, PreloadRequest, ScriptRequest, StalePreload, Statement
from dualplane.launch.worker.preloading import BACKEND, Preloaded, apply_conditions, read_conditions

_log = logging.getLogger("dualplane")

_TOP_SECONDS = 5.0  # A script that has run for so long, imports aside, is past its top.
# The compiler's import also makes `tempfile` choose its folder, once and for all.
_COMPILER_VARIABLE = re.compile("DYNAMO|INDUCTOR|TRITON|TORCH_(COMPILE|LOGS|TRACE)|^(TMPDIR|TEMP|TMP)$")


class ImportWatcher:
    """A wrapper of `__import__` and `import_module`. A finder would hear nothing of modules that are loaded already.

    It watches the script's top: the part before its process group, which can be run again with no peer noticing.
    After that, only torch's own lazy imports are preloaded.
    """

    def __init__(self, preloaded: Sequence[Preloaded], request: ScriptRequest, send: Callable[[object], None]) -> None:
        self._pid = os.getpid()
        self._is_installed = False
        self._hooks: list[tuple[types.ModuleType, str, Callable[..., Any], Callable[..., Any]]] = []
        self._pending = {one.request.statement: one for one in preloaded}
        self._libraries = request.libraries
        self._lazy = Statement(request.libraries.lazy, ())
        self._reports = request.wants_imports
        self._send = send
        self._environment = dict(os.environ)
        self._seen: set[Statement] = set()
        self._settled = read_conditions(self._environment)  # as the last import left them
        self._random = random.getstate()  # likewise
        self._has_used_random = False
        self._is_altered = False
        self._import_began: float | None = None
        self._top_ends = time.monotonic() + _TOP_SECONDS

    def start(self) -> None:
        for owner, name in ((builtins, "__import__"), (importlib, "import_module")):
            stock = getattr(owner, name)
            wrapper = self._wrap(stock)
            self._hooks.append((owner, name, stock, wrapper))
            setattr(owner, name, wrapper)
        self._install()

    def _stop(self) -> None:
        while self._hooks:
            owner, name, stock, wrapper = self._hooks.pop()
            if getattr(owner, name) is wrapper:
                setattr(owner, name, stock)

    def _wrap(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(name: str, *args: Any, **kwargs: Any) -> Any:
            if not self._hooks or os.getpid() != self._pid:
                return stock(name, *args, **kwargs)
            is_watched = self._begin(name, getattr(inspect.currentframe(), "f_back", None), args)
            try:
                return stock(name, *args, **kwargs)
            finally:
                self._install()
                if is_watched:
                    self._end()

        # `warnings` passes over the frames of this file name, and so still blames the line that imports.
        wrapper.__code__ = wrapper.__code__.replace(co_filename="<frozen importlib._bootstrap>")
        return functools.update_wrapper(wrapper, stock)

    def _install(self) -> None:
        if self._is_installed or "torch" not in sys.modules or _is_loading("torch"):
            return
        # The backend needs most of dualplane, so it must not be imported from within that.
        if not any(_is_loading(name) for name in list(sys.modules) if name.startswith("dualplane.")):
            self._is_installed = True
            importlib.import_module(BACKEND).install()

    def _begin(self, name: str, caller: types.FrameType | None, arguments: tuple[Any, ...]) -> bool:
        """An import begins. Returns whether it is one of a library's that `_end` must follow."""
        if self._import_began is not None or threading.get_ident() != threading.main_thread().ident:
            return False
        is_at_top = self._is_at_top()  # asked at every import, since a process group may be gone again by the next
        if self._lazy in self._seen and self._is_installed and not is_at_top:
            self._stop()
            return False
        statement = self._identify(name, caller, arguments)
        if statement is None or statement in self._seen:
            return False
        self._seen.add(statement)
        if not self._is_library(statement.module.partition(".")[0]):
            return False
        self._import_began = time.monotonic()
        self._has_used_random |= random.getstate() != self._random
        if statement in self._pending:
            if next(iter(self._pending)) == self._lazy != statement:  # It was reached as an attribute, unseen.
                self._check(self._lazy)
            self._check(statement)
        elif self._reports and not self._pending and not _is_loaded(statement):
            self._report(statement, is_at_top)
        return True

    def _identify(self, name: str, caller: types.FrameType | None, arguments: tuple[Any, ...]) -> Statement | None:
        """The statement behind a call, if it is the user's, or torch's lazy import in its turn."""
        if name.startswith(".") and len(arguments) == 1:  # `import_module(name, package)`
            name = f"{arguments[0]}{name}"
        is_lazy_s_turn = self._lazy not in self._seen and next(iter(self._pending), self._lazy) == self._lazy
        if name.startswith(self._lazy.module) and is_lazy_s_turn:
            return self._lazy
        if caller is None or not self._is_user_code(caller.f_globals) or any(arguments[3:]):  # That is a level.
            return None
        return Statement(name, tuple(arguments[2] or ()) if len(arguments) > 2 else ())

    def _report(self, statement: Statement, is_at_top: bool) -> None:
        conditions = read_conditions(self._environment)
        if statement == self._lazy:  # It may come too late to be done over, so nothing that it reads may be new.
            is_wanted = not any(map(_COMPILER_VARIABLE.search, _differences(conditions, self._settled)))
        else:
            self._is_altered = self._is_altered or self._has_altered_libraries()
            is_wanted = is_at_top and not self._is_altered
        if is_wanted:
            self._send(PreloadRequest(statement, conditions, self._libraries, self._has_used_random))

    def _end(self) -> None:
        assert self._import_began is not None
        self._top_ends += time.monotonic() - self._import_began
        self._import_began = None
        self._settled = read_conditions(self._environment)
        self._random = random.getstate()

    def _check(self, statement: Statement) -> None:
        """Go on as if the import had just been made, or make way for a worker that makes it itself."""
        request, after = self._pending.pop(statement)
        conditions = read_conditions(self._environment)
        differences = _differences(conditions, request.conditions)
        if statement == self._lazy:
            # Once it is loaded, the script may use it unseen for a while, and so have set other variables meanwhile.
            differences = set(filter(_COMPILER_VARIABLE.search, differences & _differences(conditions, after)))
            if not differences:
                written = {name: after.variables.get(name) for name in _differences(request.conditions, after)}
                return apply_conditions(
                    conditions._replace(variables=conditions.variables | written), self._environment
                )
        elif conditions == request.conditions:
            return apply_conditions(after, self._environment)
        what = ", ".join(sorted(differences)) or "sys.path, sys.argv, the working directory or the CPU affinity"
        is_at_top = self._is_at_top()
        outcome = "The script starts again, and imports it anew." if is_at_top else "It may miss that until a restart."
        _log.warning("%s was preloaded, but this start has changed %s. %s", statement.module, what, outcome)
        self._send(StalePreload(statement, is_exiting=is_at_top))
        if is_at_top:
            files.flush_all()
            os._exit(1)

    def _is_at_top(self) -> bool:
        is_initialized = getattr(sys.modules.get("torch.distributed"), "is_initialized", None)
        if is_initialized is not None and is_initialized():
            self._top_ends = -math.inf
        return time.monotonic() < self._top_ends

    def _is_user_code(self, names: dict[str, Any]) -> bool:
        module = names.get("__name__") or ""
        file = names.get("__file__")
        return module == "__main__" or (isinstance(file, str) and not self._libraries.hold(module, file))

    def _is_library(self, package: str) -> bool:
        if not package or package in sys.stdlib_module_names:
            return False
        with contextlib.suppress(ValueError):  # a module that has no spec
            spec = importlib.util.find_spec(package)
            return spec is not None and self._libraries.hold(package, _location(spec))
        return False

    def _has_altered_libraries(self) -> bool:
        """Whether the script has patched or blocked a module, replaced its output, or changed the default dtype."""
        if sys.stdout is not sys.__stdout__ or sys.stderr is not sys.__stderr__:  # A log handler would keep the old.
            return True
        torch = sys.modules.get("torch")
        if torch is not None and not _is_loading("torch") and torch.get_default_dtype() != torch.float32:
            return True
        for name, module in list(sys.modules.items()):
            if module is None:
                return True
            if type(module) is types.ModuleType and name.partition(".")[0] not in sys.stdlib_module_names:
                functions = (one for one in list(vars(module).values()) if type(one) is types.FunctionType)
                foreign = (one.__globals__ for one in functions if one.__globals__ is not vars(module))
                if not self._is_user_code(vars(module)) and any(map(self._is_user_code, foreign)):
                    return True
        return False


def _differences(one: Conditions, other: Conditions) -> set[str]:
    return {name for name, _ in one.variables.items() ^ other.variables.items()}


def _is_loaded(statement: Statement) -> bool:
    names = getattr(sys.modules.get(statement.module), "__dict__", None)
    return names is not None and not _is_loading(statement.module) and names.keys() >= set(statement.names)


def _is_loading(name: str) -> bool:
    return getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False)


def _location(spec: ModuleSpec) -> str:
    """A module's file, a namespace package's first folder, or nothing for a module that has neither."""
    return (spec.origin if spec.has_location else next(iter(spec.submodule_search_locations or ()), None)) or ""
