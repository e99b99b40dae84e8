"""A simulated GPU with NCCL, on which the `gpu` tests run where there is no real one.

It stands in for what lies below dualplane: `torch.cuda`, a tensor's device, and `ProcessGroupNCCL`. Work is
asynchronous, and finishes in an order that SIMULATED_GPU_SEED picks. Each rule that it enforces names its source.

    streams.py     streams and events: what is ordered after what, and when it runs
    memory.py      races, early frees, and copies to and from pinned memory
    kernels.py     torch's operators, as launches on the current stream
    batch_norm.py  the kernels of SyncBatchNorm, which torch has for GPUs only
    tensors.py     tensors that say they are on the GPU
    runtime.py     the functions of `torch.cuda`, and CUDA graphs
    nccl.py        ProcessGroupNCCL, which c10d.py puts behind torch's groups
    watchdog.py    its watchdog
    network.py     its kernels, and the data that they exchange through sockets.py
    faults.py      the log through which any process fails the test that is running

It patches torch for good, so it is installed only in processes that a test starts.
"""

import contextlib
import functools
import os
import sys
from pathlib import Path

import torch

from dualplane.testing import _processes

STARTUP = Path(__file__).with_name("startup")  # on PYTHONPATH, it installs the simulation in every new interpreter
# Arguments of torchrun, ahead of Python's own, with which NCCL takes ranks that may share a GPU for different hosts.
SHARING_A_GPU = [
    "--no-python",
    "sh",
    "-c",
    'NCCL_HOSTID=rank$RANK NCCL_SOCKET_IFNAME=lo exec "$@"',
    "sh",
    sys.executable,
]
CYCLES_A_SECOND = 1.5e9
_run_rank = _processes._run_rank


@functools.cache
def is_real():
    """Setting SIMULATED_GPU_SEED asks for the simulation even where there is a GPU."""
    return "SIMULATED_GPU_SEED" not in os.environ and torch.cuda.device_count() > 0


def seed():
    return int(os.environ.get("SIMULATED_GPU_SEED", "0"))


def simulated_count():
    return int(os.environ.get("SIMULATED_GPU_COUNT", "4"))


def describe():
    if is_real():
        return f"{torch.cuda.device_count()} real GPU(s): {torch.cuda.get_device_name(0)}"
    return f"the simulated GPU, with SIMULATED_GPU_SEED={seed()}"


def own_gpu():
    """Make this rank's GPU current, as a script does, and return it."""
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ["RANK"]) % torch.cuda.device_count()))
    return device


def keep_busy(seconds):
    """Put a kernel that takes about that long on the current stream."""
    torch.cuda._sleep(int(seconds * CYCLES_A_SECOND))


def short_timeout():
    """Seconds that a test can wait out, but that are enough for NCCL to connect."""
    return 10 if is_real() else 4


@contextlib.contextmanager
def no_host_wait():
    """Fail at a wait for the GPU in the block: any on this thread if simulated, or an implicit one on any if real."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@functools.cache
def simulate():
    from tests.support.gpu import batch_norm, c10d, kernels, runtime, tensors

    runtime.install()
    tensors.install()
    batch_norm.install()
    c10d.install()
    kernels.install()


def run_rank_with_a_gpu(*args):
    """Takes the place of the function with which a forked rank starts."""
    simulate()
    _run_rank(*args)
