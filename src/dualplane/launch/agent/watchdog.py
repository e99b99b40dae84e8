"""Ending a host's scripts, and a process that does so if their agent is killed: the job then goes on without them.

That process runs this file by its path, with nothing but the standard library.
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

_POLL_SECONDS = 0.02
_DYING_SECONDS = 5.0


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


def end_groups(groups: Sequence[int], number: int, grace: float) -> None:
    """Signal process groups, wait for all of their processes, and kill those that are left after `grace` seconds.

    torchrun waits only for the first of each, and a shell wrapper exits long before the script that it has started.
    """
    for next_signal, seconds in (number, grace), (signal.SIGKILL, _DYING_SECONDS):
        for group in groups:
            with contextlib.suppress(OSError):
                os.killpg(group, next_signal)
        deadline = time.monotonic() + seconds
        while (groups := _find_live(groups)) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)


def _find_live(groups: Sequence[int]) -> list[int]:
    """Zombies do not count: in a container, there may be no one to reap them."""
    live = set()
    for pid in filter(str.isdigit, os.listdir("/proc") if groups else ()):
        with contextlib.suppress(OSError):
            if (group := os.getpgid(int(pid))) in groups:
                is_zombie = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] == b"Z"
                if not is_zombie or len(os.listdir(f"/proc/{pid}/task")) > 1:
                    live.add(group)
    return list(live)


def _outlive_agent(folder: str, grace: float) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # SLURM sends it to every process.
    groups = []
    for line in sys.stdin:
        groups = [int(word) for word in line.split()]
    end_groups(groups, signal.SIGTERM, grace)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _outlive_agent(sys.argv[1], float(sys.argv[2]))
