"""Supervisors forked from the warm test server, and a journal that workers write across restarts."""

import json
import os
import sys
import time
from pathlib import Path

import dualplane as dp
from dualplane.launch.common import linux
from dualplane.launch.supervisor import spares
from dualplane.testing._processes import run_ranks
from tests.support.torchrun import Job


def skip_warm_imports() -> None:
    """Halves a launch's start-up, for functions that need no optimizer."""
    spares.WARM_IMPORTS = tuple(name for name in spares.WARM_IMPORTS if name.startswith("dualplane"))


def supervise(fn, world_size, *args, **options):
    """Each rank's outcome of `run_elastic(fn, *args, **options)`."""
    return run_ranks(_supervise, world_size, fn, args, options)


def _supervise(fn, args, options):
    skip_warm_imports()
    os.environ["SUPERVISOR"] = str(os.getpid())
    return dp.run_elastic(fn, *args, **options)


class Journal:
    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def write(self, **entry) -> None:
        with open(self.directory / "journal", "a") as file:
            file.write(json.dumps({"pid": os.getpid(), "time": time.monotonic(), **entry}) + "\n")

    def read(self, **wanted) -> list[dict]:
        """The entries that have these values; `...` stands for any."""
        path = self.directory / "journal"
        entries = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else [])
        return [e for e in entries if all(key in e and value in (..., e[key]) for key, value in wanted.items())]

    def begin(self, ctx) -> int:
        """Note that an attempt has begun on every rank, and return its number."""
        attempt = ctx.broadcast(len(self.read(attempt=..., rank=0)))
        self.write(attempt=attempt, rank=ctx.rank, cause=os.environ.get("DUALPLANE_RESTART_CAUSE"))
        ctx.barrier()
        return attempt

    def survivors(self, patience: float = 0) -> list[int]:
        """The processes that have written here, or been named here, and still run after `patience` seconds."""
        pids, deadline = {entry["pid"] for entry in self.read()}, time.monotonic() + patience
        while (alive := [pid for pid in pids if not linux.is_ending(pid)]) and time.monotonic() < deadline:
            time.sleep(0.02)
        return alive


def start_drop_in(*arguments, nproc=2, max_restarts=0, meeting=("--standalone",), env=None, cwd=None) -> Job:
    """Start `dualplane run --drop-in` on loopback. `arguments` are further flags, then the script and its own."""
    flags = [*meeting, "--local-addr=127.0.0.1", f"--nproc-per-node={nproc}", f"--max-restarts={max_restarts}"]
    environment = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONUNBUFFERED": "", **(env or {})}
    return Job([sys.executable, "-m", "dualplane", "run", "--drop-in", *flags, *arguments], env=environment, cwd=cwd)
