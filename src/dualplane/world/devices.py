"""Choosing this rank's device, and the backend that the ranks' devices allow."""

import logging
import os
import socket

import torch
import torch.distributed as dist

from dualplane import accelerator
from dualplane.errors import UsageError, raise_if_interruption
from dualplane.formatting import name_ranks, ranks_by_value
from dualplane.system.lifetime import BOOT_ID

_KNOWS_SLICES = (2, 30)  # from this version, NCCL tells MIG slices apart, and has NCCL_MULTI_RANK_GPU_ENABLE
_log = logging.getLogger("dualplane")


def parse_device(device: torch.device | str | int | None) -> torch.device | None:
    if device is None:
        return None
    try:
        parsed = accelerator.gpu(device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise_if_interruption(error)
        raise UsageError(f"device={device!r} is not a device: {error}") from None
    if parsed.type == "cpu":
        return torch.device("cpu")
    if not accelerator.is_gpu(parsed):
        raise UsageError(f"device={device!r} is not supported. Pass a CUDA device, or 'cpu'.")
    count = accelerator.device_count()
    if (parsed.index or 0) >= count:
        raise UsageError(f"device={device!r} does not exist: this process sees {count} GPUs. Pass another, or 'cpu'.")
    return parsed


def choose_device(wanted: torch.device | None, local_rank: int, adopted: dist.ProcessGroup | None) -> torch.device:
    """Pick the GPU that a framework has already picked, else the local rank's, and make it current."""
    if (wanted is not None and wanted.type == "cpu") or not accelerator.is_available():
        return torch.device("cpu")
    if wanted is None or wanted.index is None:
        bound = adopted.bound_device_id if adopted is not None else None
        index = accelerator.current_device().index or local_rank % accelerator.device_count()
        wanted = bound if bound is not None and accelerator.is_gpu(bound) else accelerator.gpu(index)
    accelerator.set_device(wanted)
    return wanted


def nccl_identity(device: torch.device) -> str | None:
    """What NCCL takes this rank's GPU for, or None if the rank cannot use NCCL. No two ranks may have the same."""
    version = accelerator.nccl_version() if accelerator.is_gpu(device) else None
    if version is None:
        return None
    host = os.environ.get("NCCL_HOSTID") or f"{socket.gethostname()}/{BOOT_ID.read_text().strip()}"
    if version < _KNOWS_SLICES:
        return f"{host}/{accelerator.bus_of(device)}"
    if os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1":
        return f"{host}/{os.getpid()}"
    return f"{host}/{accelerator.uuid_of(device)}"


def choose_backend(wanted: str, identities: list[str | None], rank: int) -> str:
    """NCCL if every rank can use it, else gloo."""
    if wanted == "gloo" or (wanted == "auto" and not any(identities)):
        return "gloo"
    users = ranks_by_value(identities)
    if blamed := users.get(None):
        problem = f"NCCL needs a GPU and a CUDA build of torch on every rank, which is not so on {name_ranks(blamed)}"
    elif blamed := next((ranks for ranks in users.values() if len(ranks) > 1), None):
        problem = (
            f"NCCL needs a GPU for each rank, but {name_ranks(blamed)} share one (before NCCL 2.30, so do MIG slices)"
        )
    else:
        return "nccl"
    if wanted == "nccl":
        raise UsageError(f"{problem}. Pass data_backend='gloo' to stage GPU tensors through the CPU.", blamed)
    if rank == 0:
        _log.warning("%s. GPU tensors will be staged through the CPU and gloo, which is slower.", problem)
    return "gloo"
