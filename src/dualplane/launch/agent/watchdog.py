"""A process that ends a host's scripts if their agent is killed, since the job then goes on without them.

It runs this file by its path, with nothing but the standard library.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

_POLL_SECONDS = 0.05


class ScriptWatchdog:
    """The agent's end of that process. Scripts get SIGTERM, and SIGKILL after `grace` seconds. `folder` is removed."""

    def __init__(self, folder: Path, grace: float) -> None:
        command = [sys.executable, "-I", "-S", __file__, str(folder), str(grace)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)

    def watch(self, groups: Sequence[int]) -> None:
        """Name the scripts' process groups, in place of the last ones."""
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(f"{' '.join(map(str, groups))}\n".encode())

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


def _outlive_agent(folder: str, grace: float) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # SLURM sends it to every process.
    groups = []
    for line in sys.stdin:
        groups = [int(word) for word in line.split()]
    deadline = time.monotonic() + grace
    groups = _signal(groups, signal.SIGTERM)
    while (groups := _signal(groups, 0)) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    _signal(groups, signal.SIGKILL)
    shutil.rmtree(folder, ignore_errors=True)


def _signal(groups: list[int], number: int) -> list[int]:
    """Returns those that still exist."""
    alive = []
    for group in groups:
        with contextlib.suppress(OSError):
            os.killpg(group, number)
            alive.append(group)
    return alive


if __name__ == "__main__":
    _outlive_agent(sys.argv[1], float(sys.argv[2]))
