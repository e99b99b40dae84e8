"""What torchrun or SLURM's srun says about this process, and the store that its job meets on."""

from __future__ import annotations

import os
import re
import socket
import time
from datetime import timedelta
from functools import partial

import pydantic
import torch.distributed as dist

from dualplane.config import explain_invalid
from dualplane.errors import CommTimeoutError, UsageError, ignoring, raise_if_interruption
from dualplane.system import descriptors, placement
from dualplane.system.jobs import run_interruptibly, start_job
from dualplane.system.stopwatch import Stopwatch
from dualplane.world import store_server

_REMEDY = "Start the job with torchrun or srun, or set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT on every rank."
_TORCHRUN = {"rank": "RANK", "world_size": "WORLD_SIZE", "local_rank": "LOCAL_RANK"}
_SLURM = {"rank": "SLURM_PROCID", "world_size": "SLURM_NTASKS", "local_rank": "SLURM_LOCALID"}
_STORE_ADDRESS = {"master_addr": "MASTER_ADDR", "master_port": "MASTER_PORT"}
_OTHER_LAUNCHERS = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE")
_BATCH_STEPS = 0xFFFFFFF0  # SLURM numbers the batch script and an interactive shell from here up
_SERVER_DESCRIPTORS = 16  # for rank 0's store and its event loop, beside one for each rank
_CLIENT_DESCRIPTORS = 3
_TRY_SECONDS = 5.0  # a try to connect that has begun may outlast the timeout by this much
_RIVAL_SECONDS = 2.0  # for whatever has taken rank 0's port to show that it is this job's store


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
        names = _SLURM | _STORE_ADDRESS
        names |= {"world_size": "SLURM_STEP_NUM_TASKS"} if "SLURM_STEP_NUM_TASKS" in env else {}
        values = _slurm_store_address(env)
        tasks = env.get(names["world_size"])
        if tasks and env.get("WORLD_SIZE", tasks) != tasks:
            raise UsageError(
                f"WORLD_SIZE={env['WORLD_SIZE']}, but {names['world_size']}={tasks} and no RANK. {_REMEDY}"
            )
    elif any(name in env for name in _TORCHRUN.values()):
        names = _TORCHRUN | _STORE_ADDRESS
        values = {"agent": env["GROUP_RANK"]} if "GROUP_RANK" in env else {}
    else:
        return None
    values |= {field: env[name] for field, name in names.items() if name in env}
    needed = ["rank", "world_size", *(_STORE_ADDRESS if values.get("world_size") != "1" else ())]
    if missing := [names[field] for field in needed if field not in values]:
        present = ", ".join(f"{name}={env[name]}" for name in names.values() if name in env)
        raise UsageError(f"the launcher's variables are incomplete: {present}, but no {', '.join(missing)}. {_REMEDY}")
    try:
        return Launcher.model_validate({**values, "agent_store": env.get("TORCHELASTIC_USE_AGENT_STORE") == "True"})
    except pydantic.ValidationError as error:
        raise UsageError(f"bad launcher variables: {explain_invalid(error, names)}. {_REMEDY}") from None


def _started_by_srun(env: dict[str, str]) -> bool:
    """A batch script has SLURM_PROCID too, but it is one process, however many tasks were allocated."""
    if _was_typed_in_srun_s_terminal(env):
        return False
    step = env.get("SLURM_STEP_ID", env.get("SLURM_STEPID", ""))
    if step.lstrip("-").isdigit():
        return 0 <= int(step) < _BATCH_STEPS
    in_batch_script = env.get("ENVIRONMENT") == "BATCH" and env.get("SLURM_PROCID") == "0"
    return "SLURM_PROCID" in env and not in_batch_script


def _was_typed_in_srun_s_terminal(env: dict[str, str]) -> bool:
    """In `srun --pty bash`, only task 0 has a terminal, so no other task runs what is typed there.

    `srun --pty python` sets the same variables, but only a shell's prompt starts a command in a new process group.
    """
    if "SLURM_PTY_PORT" not in env or env.get("SLURM_PROCID") != "0":
        return False
    with ignoring(KeyError, ValueError, OSError):  # under tmux, say, the task may be gone
        task = int(env["SLURM_TASK_PID"])
        has_terminal = os.readlink(f"/proc/{task}/fd/0").startswith("/dev/pts/")  # not so in a step started from there
        return has_terminal and os.getpgid(task) != os.getpgrp()
    return True


def _slurm_store_address(env: dict[str, str]) -> dict[str, str]:
    """Meet on the step's first node, at a port that follows from the job's and the step's numbers."""
    values = {}
    lists = ("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    if nodes := next((env[name] for name in lists if name in env), None):
        values["master_addr"] = re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).split(",")[0]  # gpu[07-09,12] is gpu07
    job = env.get("SLURM_JOB_ID", env.get("SLURM_JOBID", ""))
    step = env.get("SLURM_STEP_ID", "0")
    if job.isdigit() and step.isdigit():
        values["master_port"] = str(15000 + (int(job) * 31 + int(step)) % 15000)
    return values


def open_store(launcher: Launcher, timeout: float, lease: store_server.StoreLease | None = None) -> dist.Store:
    """Connect to the job's store. Rank 0 serves it, unless torchrun's agent does.

    Rank 0's store stays up until every rank has released its `lease`. With none, it stays until rank 0 exits.
    """
    placement.note("MASTER_PORT")
    if launcher.world_size == 1 and not (launcher.agent_store and launcher.master_port):
        return dist.HashStore()
    lease = lease or store_server.StoreLease()
    serves = launcher.rank == 0 and not launcher.agent_store
    needed = _SERVER_DESCRIPTORS + launcher.world_size if serves else _CLIENT_DESCRIPTORS
    descriptors.require([(launcher.rank, descriptors.measure(), needed)])
    opener = _StoreOpener(launcher, timeout, lease)
    if serves:
        opener.serve()
    return opener.connect()


class _StoreOpener:
    """One rank's attempt to serve or reach the job's store, within one timeout."""

    def __init__(self, launcher: Launcher, timeout: float, lease: store_server.StoreLease) -> None:
        self._launcher = launcher
        self._address = launcher.master_addr, launcher.master_port
        self._where = f"the job's store at {launcher.master_addr}:{launcher.master_port}"
        self._timeout = timeout
        self._torch_timeout = timedelta(seconds=max(timeout, 30))
        self._lease = lease
        self._last_failure = "no answer"
        self._stopwatch = Stopwatch()

    def serve(self) -> None:
        serve = partial(store_server.serve, *self._address, self._launcher.world_size, self._torch_timeout)
        try:
            server = run_interruptibly(serve, self._check)
        except CommTimeoutError:
            raise
        except RuntimeError as error:
            raise_if_interruption(error)
            rival = start_job(self._has_rival)
            if rival.wait(_RIVAL_SECONDS) and rival.result():
                return  # the ranks meet on its store, and all learn of the mistake there
            raise UsageError(
                f"rank 0 cannot serve {self._where}: {error}\nSet MASTER_ADDR to rank 0's host, and "
                "MASTER_PORT to a port that is free there, and give only one process RANK=0."
            ) from None
        self._lease.callback(server.release)

    def connect(self) -> dist.Store:
        pause = 0.002
        while (store := run_interruptibly(self._try_to_connect, self._check)) is None:
            self._check(grace=0)
            time.sleep(pause)
            pause = min(pause * 1.5, 0.25)
        if self._lease.number is not None:
            self._lease.callback(store_server.check_out, store, [self._lease.number])
        return store

    def _check(self, grace: float = _TRY_SECONDS) -> None:
        if self._stopwatch.read() > self._timeout + grace:
            server = "torchrun's agent" if self._launcher.agent_store else "rank 0"
            raise CommTimeoutError(
                f"{server} did not open {self._where} within {self._timeout:g} s ({self._last_failure}). "
                "Check that it was started, and MASTER_ADDR and MASTER_PORT.",
                [0],
            )

    def _has_rival(self) -> bool:
        """Whether another process serves the store of a job that is still starting, and so takes itself for rank 0."""
        with ignoring(OSError, RuntimeError, ValueError):
            return store_server.is_short_of_ranks(self._client(_RIVAL_SECONDS, timedelta(seconds=_RIVAL_SECONDS)))
        return False

    def _try_to_connect(self) -> dist.Store | None:
        """It gives None if there is no store yet, or only an earlier context's, which is ending."""
        try:
            store = self._client(_TRY_SECONDS, self._torch_timeout)
            if self._launcher.agent_store:
                return store
            self._lease.number = store_server.check_in(store)
            return None if self._lease.number is None else store
        except (OSError, dist.DistNetworkError) as error:
            self._last_failure = str(error)
            return None
        except RuntimeError as error:
            raise UsageError(
                f"rank {self._launcher.rank} cannot use {self._where}: {error}\n"
                "Set MASTER_ADDR to rank 0's host, and MASTER_PORT to a port that is free there."
            ) from None

    def _client(self, seconds_to_connect: float, timeout: timedelta) -> dist.Store:
        socket.create_connection(self._address, seconds_to_connect).close()  # torch's retries are noisy and far apart
        return dist.TCPStore(*self._address, timeout=timeout, wait_for_workers=False)
