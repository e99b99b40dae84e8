"""Run a whole script or `-m` module in this process, as `python` would."""

from __future__ import annotations

import dataclasses
import importlib.machinery
import os
import pkgutil
import runpy
import sys
import types
from pathlib import Path
from typing import Literal

from dualplane.launch.worker.preloading import BACKEND

_FOLDER = os.path.dirname(__file__)


@dataclasses.dataclass(frozen=True)
class Script:
    """A rank's command line."""

    kind: Literal["file", "module", "executable"]
    argv: list[str]

    def enter(self) -> None:
        """Give this process the script's arguments and module path."""
        target = self.argv[0]
        flag = ["-m"] if self.kind == "module" else []
        sys.orig_argv = [sys.executable, "-u", *flag, *self.argv]
        sys.argv = [*(flag or [target]), *self.argv[1:]]
        first = 0 if getattr(sys.flags, "safe_path", False) else 1
        if self._is_archive:
            sys.path[:first] = [os.path.abspath(target)]
        elif first:
            sys.path[0] = os.getcwd() if self.kind == "module" else os.path.dirname(os.path.realpath(target))

    def execute(self) -> None:
        """Run the script in the `__main__` that there is: libraries such as multiprocessing may hold it already."""
        target = self.argv[0]
        if self.kind == "executable":
            os.execvp(target, self.argv)
        names = vars(sys.modules["__main__"])
        for name in [name for name in names if not name.startswith("__")]:
            del names[name]
        run_module = vars(runpy)["_run_module_as_main"]  # what `python -m` calls; `run_module` makes a new module
        if self.kind == "module":
            run_module(target)
        elif self._is_archive:
            run_module("__main__", alter_argv=False)
        else:
            file = os.path.join(os.getcwd(), target)
            machinery = importlib.machinery
            is_compiled = file.endswith(".pyc")
            loader = (machinery.SourcelessFileLoader if is_compiled else machinery.SourceFileLoader)("__main__", file)
            names.update(__file__=file, __cached__=None, __loader__=loader)
            code = loader.get_code("__main__") if is_compiled else None
            exec(code or compile(loader.get_data(file), file, "exec", dont_inherit=True), names)

    @property
    def _is_archive(self) -> bool:
        """Whether it is a folder or a zip file, with a `__main__.py` inside."""
        return self.kind == "file" and pkgutil.get_importer(os.path.abspath(self.argv[0])) is not None


@dataclasses.dataclass(frozen=True)
class LoggedScript:
    """A script as `dualplane verify` runs it, with its output in a file in the folder `logs`."""

    script: Script
    logs: Path
    is_drop_in: bool

    def log_of(self, rank: int) -> Path:
        return self.logs / f"rank-{rank}.log"

    def load(self) -> LoggedScript:
        """None of the script is imported ahead: a restart must not inherit what it did at import time."""
        return self

    def run(self) -> None:
        """Become the rank that the environment names."""
        with open(os.devnull) as nothing, open(self.log_of(int(os.environ["RANK"])), "w") as log:
            os.dup2(nothing.fileno(), 0)
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        if self.is_drop_in:
            importlib.import_module(BACKEND).install()
        self.script.enter()
        self.script.execute()


def print_uncaught(error: BaseException) -> None:
    """Do what Python does with an exception that ends a program, less the frames of this folder."""
    seen = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        link.__traceback__ = _without_our_frames(link.__traceback__)
        link = link.__cause__ or link.__context__
    vars(sys).update(last_type=type(error), last_value=error, last_exc=error, last_traceback=error.__traceback__)
    sys.excepthook(type(error), error, error.__traceback__)


def _without_our_frames(entry: types.TracebackType | None) -> types.TracebackType | None:
    kept = []
    while entry is not None:
        if os.path.dirname(entry.tb_frame.f_globals.get("__file__") or "") != _FOLDER:
            kept.append(entry)
        entry = entry.tb_next
    for earlier in reversed(kept):
        earlier.tb_next = entry
        entry = earlier
    return entry
