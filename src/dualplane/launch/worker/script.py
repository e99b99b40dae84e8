"""Run a whole script from its top in a warm process, as its command line would in a new one."""

from __future__ import annotations

import dataclasses
import os
import runpy
import sys
from pathlib import Path
from typing import Literal


@dataclasses.dataclass(frozen=True)
class Script:
    """A rank's command line. Its output goes to a file in the folder `logs`."""

    kind: Literal["file", "module", "executable"]
    argv: list[str]
    logs: Path

    def log_of(self, rank: int) -> Path:
        return self.logs / f"rank-{rank}.log"

    def load(self) -> Script:
        """None of the script is imported ahead: a restart must not inherit what it did at import time."""
        return self

    def run(self) -> None:
        """Become the rank that the environment names."""
        with open(os.devnull) as nothing, open(self.log_of(int(os.environ["RANK"])), "w") as log:
            os.dup2(nothing.fileno(), 0)
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        target = self.argv[0]
        if self.kind == "executable":
            os.execvp(target, self.argv)
        sys.argv = list(self.argv)
        if not getattr(sys.flags, "safe_path", False):
            sys.path[0] = os.getcwd() if self.kind == "module" else os.path.dirname(os.path.realpath(target))
        if self.kind == "module":
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(target), run_name="__main__")
