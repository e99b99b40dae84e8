"""What torchrun or SLURM's srun says about this process, and the store that its job meets on."""

from __future__ import annotations

import os
import re
import socket
import time
from collections.abc import Callable
from datetime import timedelta

import pydantic
import torch.distributed as dist

from dualplane.config import explain_invalid
from dualplane.errors import CommTimeoutError, UsageError, raise_if_interruption
from dualplane.world.threads import run_aside

_REMEDY = "Start the job with torchrun or srun, or set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT on every rank."
_TORCHRUN = {"rank": "RANK", "world_size": "WORLD_SIZE", "local_rank": "LOCAL_RANK"}
_SLURM = {"rank": "SLURM_PROCID", "world_size": "SLURM_NTASKS", "local_rank": "SLURM_LOCALID"}
_MEETING_POINT = {"master_addr": "MASTER_ADDR", "master_port": "MASTER_PORT"}
_OTHER_LAUNCHERS = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE")
_BATCH_STEPS = 0xFFFFFFF0  # SLURM numbers the batch script and an interactive shell from here up

# A store that this process serves stays up until it exits: peers may still be reading it when a context closes.
_served: dict[int, dist.Store] = {}


class Launcher(pydantic.BaseModel, frozen=True, defer_build=True):
    """This process's place in a launched job."""

    rank: int = pydantic.Field(ge=0)
    world_size: int = pydantic.Field(ge=1)
    local_rank: int | None = pydantic.Field(default=None, ge=0)
    agent: str | None = None  # which of torchrun's agents started this process
    master_addr: str = "127.0.0.1"
    master_port: int = pydantic.Field(default=0, ge=0, le=65535)
    agent_store: bool = False

    @pydantic.model_validator(mode="after")
    def _rank_is_inside(self) -> Launcher:
        if self.rank >= self.world_size:
            raise ValueError(f"rank {self.rank} is outside a world of {self.world_size}")
        return self


def read_launcher() -> Launcher | None:
    """Describe this process's job, or return None if it was started alone. Half a description is an error."""
    env = {name: value.strip() for name, value in os.environ.items() if value.strip()}
    launcher = _describe(env)
    size = launcher.world_size if launcher else 1
    for name in _OTHER_LAUNCHERS:
        if "RANK" not in env and env.get(name, "1") not in ("1", str(size)):
            raise UsageError(f"{name}={env[name]} says that MPI started this job, but RANK is not set. {_REMEDY}")
    return launcher


def _describe(env: dict[str, str]) -> Launcher | None:
    if "RANK" not in env and _started_by_srun(env):  # batch scripts often export WORLD_SIZE, and leave RANK to SLURM
        names = _SLURM | _MEETING_POINT
        names |= {"world_size": "SLURM_STEP_NUM_TASKS"} if "SLURM_STEP_NUM_TASKS" in env else {}
        values = _slurm_meeting_point(env)
        if env.get("WORLD_SIZE", tasks := env.get(names["world_size"])) != tasks and tasks:
            raise UsageError(
                f"WORLD_SIZE={env['WORLD_SIZE']}, but {names['world_size']}={tasks} and no RANK. {_REMEDY}"
            )
    elif any(name in env for name in _TORCHRUN.values()):
        names = _TORCHRUN | _MEETING_POINT
        values = {"agent": env["GROUP_RANK"]} if "GROUP_RANK" in env else {}
    else:
        return None
    values |= {field: env[name] for field, name in names.items() if name in env}
    needed = ["rank", "world_size", *(_MEETING_POINT if values.get("world_size") != "1" else ())]
    if missing := [names[field] for field in needed if field not in values]:
        present = ", ".join(f"{name}={env[name]}" for name in names.values() if name in env)
        raise UsageError(f"the launcher's variables are incomplete: {present}, but no {', '.join(missing)}. {_REMEDY}")
    try:
        return Launcher.model_validate({**values, "agent_store": env.get("TORCHELASTIC_USE_AGENT_STORE") == "True"})
    except pydantic.ValidationError as error:
        raise UsageError(f"bad launcher variables: {explain_invalid(error, names)}. {_REMEDY}") from None


def _started_by_srun(env: dict[str, str]) -> bool:
    """A batch script has SLURM_PROCID too, but it is one process, however many tasks were allocated."""
    step = env.get("SLURM_STEP_ID", env.get("SLURM_STEPID", ""))
    if step.lstrip("-").isdigit():
        return 0 <= int(step) < _BATCH_STEPS
    in_batch_script = env.get("ENVIRONMENT") == "BATCH" and env.get("SLURM_PROCID") == "0"
    return "SLURM_PROCID" in env and not in_batch_script


def _slurm_meeting_point(env: dict[str, str]) -> dict[str, str]:
    """Meet on the step's first node, at a port that follows from the job's and the step's numbers."""
    values = {}
    lists = ("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    if nodes := next((env[name] for name in lists if name in env), None):
        values["master_addr"] = re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).split(",")[0]  # gpu[07-09,12] is gpu07
    job, step = env.get("SLURM_JOB_ID", env.get("SLURM_JOBID", "")), env.get("SLURM_STEP_ID", "0")
    if job.isdigit() and step.isdigit():
        values["master_port"] = str(15000 + (int(job) * 31 + int(step)) % 15000)
    return values


def open_store(launcher: Launcher, timeout: float) -> dist.Store:
    """Connect to the job's store. Rank 0 serves it, unless torchrun's agent does."""
    host, port = launcher.master_addr, launcher.master_port
    if launcher.world_size == 1 and not (launcher.agent_store and port):
        return dist.HashStore()
    serves = launcher.rank == 0 and not launcher.agent_store
    deadline, limit = time.monotonic() + timeout, timedelta(seconds=max(timeout, 30))

    def connect() -> dist.Store:
        return dist.TCPStore(host, port, is_master=serves, timeout=limit, wait_for_workers=False, multi_tenant=True)

    def check(reason: object = "no answer") -> None:
        if time.monotonic() > deadline:
            server = "torchrun's agent" if launcher.agent_store else "rank 0"
            raise CommTimeoutError(
                f"{server} did not open the job's store at {host}:{port} within {timeout:g} s ({reason}). "
                "Check that it was started, and MASTER_ADDR and MASTER_PORT.",
                [0],
            ) from None

    if not serves:
        _await_listener(host, port, min(timeout, 5), check)
    deadline = max(deadline, time.monotonic() + 5)
    try:
        store = run_aside(connect, check)
    except CommTimeoutError:
        raise
    except RuntimeError as error:
        raise_if_interruption(error)
        raise UsageError(
            f"rank {launcher.rank} cannot {'serve' if serves else 'use'} the job's store at {host}:{port}: {error}\n"
            "Set MASTER_ADDR to rank 0's host, and MASTER_PORT to a port that is free there."
        ) from None
    if serves:
        _served.setdefault(port, store)
    return store


def _await_listener(host: str, port: int, seconds_a_try: float, check: Callable[[OSError], None]) -> None:
    """Wait here and not in torch, whose own retries are noisy and far apart."""
    pause = 0.002
    while True:
        try:
            socket.create_connection((host, port), seconds_a_try).close()
            return
        except OSError as error:
            raise_if_interruption(error)
            check(error)
        time.sleep(pause)
        pause = min(pause * 1.5, 0.25)
