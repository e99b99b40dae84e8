"""Timing several ways to do one job, turn about in the same processes, with every result checked."""

from __future__ import annotations

import os
import shutil
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import dualplane as dp

TURN_SECONDS = 0.03  # a quick call is repeated for about this long in each turn


class Entry(NamedTuple):
    """One contender. `reset` runs before each turn and `check` after it, both off the clock."""

    run: Callable[[], Any]
    check: Callable[[Any], bool]
    reset: Callable[[], Any] = lambda: None
    repeatable: bool = True  # false if each run needs its own reset


class Timing(NamedTuple):
    """Seconds a call, on the slowest rank."""

    median: float
    low: float
    high: float

    def __str__(self) -> str:
        unit, factor = ("us", 1e6) if self.median < 2e-3 else ("ms", 1e3)
        return f"{self.median * factor:,.1f} {unit} ({self.low * factor:,.1f}-{self.high * factor:,.1f})"


def contest(
    ctx: dp.CommContext, entries: Mapping[str, Entry], turns: int, settle: Callable[[], None] = lambda: None
) -> dict[str, Timing]:
    """The median and quartiles of `turns` turns each, after two to warm up. `settle` waits for a GPU."""

    def take_turn(name: str, repeats: int) -> float:
        entry = entries[name]
        entry.reset()
        settle()
        ctx.barrier()
        start = time.perf_counter()
        for _ in range(repeats):
            result = entry.run()
        settle()
        seconds = ctx.all_reduce(time.perf_counter() - start, op="max")
        if not entry.check(result):
            raise SystemExit(f"{name} gave a wrong result on rank {ctx.rank}")
        return seconds / repeats

    repeats = {}
    for name, entry in entries.items():
        once = min(take_turn(name, 1) for _ in range(2))
        repeats[name] = max(1, int(TURN_SECONDS / once)) if entry.repeatable else 1
    samples: dict[str, list[float]] = {name: [] for name in entries}
    for _ in range(turns):
        for name in entries:
            samples[name].append(take_turn(name, repeats[name]))
    quartiles = {name: statistics.quantiles(taken, n=4, method="inclusive") for name, taken in samples.items()}
    return {name: Timing(median, low, high) for name, (low, median, high) in quartiles.items()}


def extra_megabytes(run: Callable[[], Any], result_bytes: int) -> float:
    """How far this process's resident memory rises during `run`, beyond the result."""

    def read(field: str) -> int:
        status = Path("/proc/self/status").read_text()
        return int(status.split(f"{field}:")[1].split()[0]) * 1024

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = read("VmRSS")
    run()
    return max(read("VmHWM") - before - result_bytes, 0) / 1e6


def under_mpi(ranks: int) -> Any:
    """Start this script again under mpiexec; there, return MPI's world, with torchrun's variables set to match."""
    if "PMI_RANK" not in os.environ:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        mpiexec = shutil.which("mpiexec", path=os.path.dirname(sys.executable)) or "mpiexec"
        command = [mpiexec, "-n", str(ranks), sys.executable, *sys.argv]
        raise SystemExit(subprocess.run(command, env=os.environ | env).returncode)
    from mpi4py import MPI

    os.environ.update(RANK=str(MPI.COMM_WORLD.rank), WORLD_SIZE=str(MPI.COMM_WORLD.size))
    return MPI.COMM_WORLD
