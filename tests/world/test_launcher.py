"""Reading a launcher's variables."""

import os
import subprocess
import sys

import pytest

from dualplane.errors import UsageError
from dualplane.world.launcher import read_launcher

TORCHRUN = "RANK=1 WORLD_SIZE=4 LOCAL_RANK=1 MASTER_ADDR=head MASTER_PORT=29500"
SRUN = (
    "SLURM_PROCID=1 SLURM_NTASKS=4 SLURM_LOCALID=1 SLURM_STEP_ID=2 SLURM_JOB_ID=10 SLURM_STEP_NODELIST=gpu[07-09,12],x"
)


@pytest.fixture
def read(monkeypatch):
    def read(variables):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", dict(pair.split("=") for pair in variables.split()))
            return read_launcher()

    return read


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (TORCHRUN, (1, 4, 1, "head", 29500)),
        (f"{SRUN} {TORCHRUN} SLURM_PROCID=0 SLURM_NTASKS=1", (1, 4, 1, "head", 29500)),
        ("RANK=0 WORLD_SIZE=1", (0, 1, None, "127.0.0.1", 0)),
        (SRUN, (1, 4, 1, "gpu07", 15312)),
        (f"{SRUN} SLURM_PTY_PORT=4000", (1, 4, 1, "gpu07", 15312)),
        (f"{SRUN} MASTER_ADDR=head MASTER_PORT=1", (1, 4, 1, "head", 1)),
        (f"{SRUN} WORLD_SIZE=4 LOCAL_RANK=1 PMI_SIZE=4", (1, 4, 1, "gpu07", 15312)),
        (f"{SRUN} SLURM_STEP_NUM_TASKS=2", (1, 2, 1, "gpu07", 15312)),
        (f"{SRUN} SLURM_STEP_NODELIST=a1,b[2-3]", (1, 4, 1, "a1", 15312)),
        (f"{SRUN} SLURM_STEP_NODELIST=r[1-2]n[3,5]", (1, 4, 1, "r1n3", 15312)),
        (f"{TORCHRUN} OMPI_COMM_WORLD_SIZE=2", (1, 4, 1, "head", 29500)),
    ],
)
def test_a_job_is_found(read, variables, expected):
    job = read(variables)
    assert (job.rank, job.world_size, job.local_rank, job.master_addr, job.master_port) == expected


@pytest.mark.parametrize(
    "variables",
    [
        "",
        "RANK= WORLD_SIZE=",
        "MASTER_ADDR=head MASTER_PORT=1",
        "SLURM_JOB_ID=10 SLURM_NTASKS=4",  # salloc's shell
        "SLURM_JOB_ID=10 SLURM_NTASKS=4 SLURM_PROCID=0 ENVIRONMENT=BATCH",
        f"{SRUN} SLURM_PROCID=0 SLURM_STEP_ID=4294967290",  # an interactive step
        f"{SRUN} SLURM_PROCID=0 SLURM_PTY_PORT=4000",  # the shell of `srun --pty`
    ],
)
def test_a_lone_process_has_no_job(read, variables):
    assert read(variables) is None


@pytest.mark.parametrize(
    ("variables", "text"),
    [
        ("RANK=1", "no WORLD_SIZE, MASTER_ADDR, MASTER_PORT"),
        ("WORLD_SIZE=2 MASTER_ADDR=head MASTER_PORT=1", "no RANK"),
        ("LOCAL_RANK=0", "no RANK, WORLD_SIZE"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=head", "no MASTER_PORT"),
        (f"{TORCHRUN} RANK=one", "RANK='one' is not valid"),
        (f"{TORCHRUN} RANK=4", "rank 4 is outside a world of 4"),
        (f"{TORCHRUN} MASTER_PORT=70000", "MASTER_PORT='70000'"),
        ("SLURM_PROCID=1", "no SLURM_NTASKS"),
        ("SLURM_PROCID=0 SLURM_NTASKS=2", "no MASTER_ADDR, MASTER_PORT"),
        ("SLURM_STEP_ID=0 SLURM_NTASKS=2 MASTER_ADDR=head MASTER_PORT=1", "no SLURM_PROCID"),
        (f"{SRUN} WORLD_SIZE=8", "WORLD_SIZE=8, but SLURM_NTASKS=4"),
        ("OMPI_COMM_WORLD_SIZE=2", "MPI started this job"),
        (f"{SRUN} SLURM_PROCID=0 SLURM_NTASKS=1 OMPI_COMM_WORLD_SIZE=8", "MPI started this job"),
    ],
)
def test_half_a_job_says_what_is_wrong(read, variables, text):
    with pytest.raises(UsageError, match=text):
        read(variables)


def _read_in_a_terminal(command):
    """Whether a Python that `command` starts has a job, as task 0 of `srun -n 2 --pty`."""
    program = "from dualplane.world.launcher import read_launcher as read; print('has', 'a' if read() else 'no', 'job')"
    env = dict(pair.split("=") for pair in f"{SRUN} SLURM_PROCID=0 SLURM_NTASKS=2 SLURM_PTY_PORT=4000".split())
    env = {**os.environ, **env, "PYTHON": sys.executable, "PROGRAM": program, "HISTFILE": os.devnull}
    ours, terminal = os.openpty()
    os.write(ours, b'"$PYTHON" -c "$PROGRAM"; exit\n')
    task = ["setsid", "--ctty", "--wait", "sh", "-c", 'SLURM_TASK_PID=$$ exec "$@"', "sh", *command]
    try:
        return subprocess.run(task, stdin=terminal, capture_output=True, text=True, env=env, timeout=90).stdout
    finally:
        os.close(ours)
        os.close(terminal)


@pytest.mark.long
@pytest.mark.parametrize(
    ("command", "expected"),
    [(["sh", "-i"], "has no job"), (["sh", "-c", '"$PYTHON" -c "$PROGRAM"; exit'], "has a job")],
    ids=["typed at a prompt", "run by every task"],
)
def test_only_what_is_typed_in_srun_s_terminal_is_alone(command, expected):
    assert expected in _read_in_a_terminal(command)
