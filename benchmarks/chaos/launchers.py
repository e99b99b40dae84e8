"""The ways to start the job."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import tempfile
from pathlib import Path

from benchmarks import training_job
from benchmarks.chaos.plan import BARE
from benchmarks.watched_job import Processes
from tests.support.torchrun import TORCHRUN, Job, free_port, kill_all, read_processes

STALL_SECONDS = 2  # run_elastic's timeout, which each stopped worker costs
_COLD_SECONDS = 60  # Other launchers' workers spend the timeout on each other's imports.


def start(launcher: str, ranks: int, job: training_job.Job) -> Processes:
    mode = "warm" if launcher == "run_elastic" else "cold"
    words = [mode, str(job.directory), f"--timeout={STALL_SECONDS if mode == 'warm' else _COLD_SECONDS}"]
    for name in job._field_defaults:
        if (value := getattr(job, name)) is not None:
            words.append(f"--{name.replace('_', '-')}={value}")
    if launcher in BARE:
        return BareProcesses(launcher, ranks, words)
    agent = [sys.executable, "-m", "dualplane", "run"] if launcher == "dualplane run" else TORCHRUN
    flags = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    return Job([*agent, *flags, training_job.__file__, *words])


class BareProcesses:
    """Ranks with no launcher, which find each other by their variables. They are forked from a warm server."""

    def __init__(self, launcher: str, ranks: int, words: list[str]) -> None:
        forks = multiprocessing.get_context("forkserver")
        forks.set_forkserver_preload(["benchmarks.chaos.warm"])
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115 - closed by __exit__
        self._ranks = []
        port = free_port()
        for rank in range(ranks):
            variables = _variables(launcher, rank, ranks, port)
            self._ranks.append(forks.Process(target=_run_rank, args=(variables, words, self._log.name)))
            self._ranks[-1].start()

    @property
    def output(self) -> str:
        return Path(self._log.name).read_text(errors="replace")

    def pids(self) -> list[int]:
        sessions = {process.pid for process in self._ranks}
        return [pid for pid, fields in read_stats() if fields[0] != "Z" and {pid, int(fields[3])} & sessions]

    def poll(self) -> int | None:
        codes = [process.exitcode for process in self._ranks]
        return None if None in codes else max(codes, key=abs)

    def __enter__(self) -> BareProcesses:
        return self

    def __exit__(self, *_: object) -> None:
        kill_all(self.pids)
        for process in self._ranks:
            process.join()
        self._log.close()


def read_stats() -> list[tuple[int, list[str]]]:
    """Each process's id, and the fields of its /proc/<pid>/stat from the state on."""
    stats = [(pid, stat.rpartition(b")")[2].decode().split()) for pid, stat in read_processes("stat")]
    return [(pid, fields) for pid, fields in stats if fields]


def _variables(launcher: str, rank: int, ranks: int, port: int) -> dict[str, object]:
    meeting_point = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    if launcher == "python":
        return {**meeting_point, "RANK": rank, "WORLD_SIZE": ranks}
    step = {"SLURM_JOB_ID": port, "SLURM_STEP_ID": 0, "SLURM_NTASKS": ranks, "SLURM_STEP_NUM_TASKS": ranks}
    return {**meeting_point, **step, "SLURM_PROCID": rank, "SLURM_LOCALID": rank}


def _run_rank(variables: dict[str, object], words: list[str], log: str) -> None:
    os.setsid()
    os.environ.update({name: str(value) for name, value in variables.items()})
    signal.signal(signal.SIGINT, signal.default_int_handler)
    multiprocessing.set_start_method(None, force=True)  # The DataLoader's workers start as in any script.
    with open(log, "ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    training_job.main(words)
