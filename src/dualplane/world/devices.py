"""Choosing this rank's device, and the backend that the ranks' devices allow."""

from __future__ import annotations

import logging
import os
import socket

import torch
import torch.distributed as dist

from dualplane.errors import UsageError, name_ranks

_log = logging.getLogger("dualplane")


def parse_device(device: torch.device | str | int | None) -> torch.device | None:
    if device is None:
        return None
    try:
        parsed = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f"device={device!r} is not a device: {error}") from None
    if parsed.type == "cpu":
        return torch.device("cpu")
    if parsed.type != "cuda":
        raise UsageError(f"device={device!r} is not supported. Pass a CUDA device, or 'cpu'.")
    if (parsed.index or 0) >= (count := torch.cuda.device_count()):
        raise UsageError(f"device={device!r} does not exist: this process sees {count} GPUs. Pass another, or 'cpu'.")
    return parsed


def choose_device(wanted: torch.device | None, local_rank: int, adopted: dist.ProcessGroup | None) -> torch.device:
    """Pick the GPU that a framework has already picked, else the local rank's, and make it current."""
    if (wanted is not None and wanted.type == "cpu") or not torch.cuda.is_available():
        return torch.device("cpu")
    if wanted is None or wanted.index is None:
        bound = adopted.bound_device_id if adopted is not None else None
        current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
        index = current or local_rank % torch.cuda.device_count()
        wanted = bound if bound is not None and bound.type == "cuda" else torch.device("cuda", index)
    torch.cuda.set_device(wanted)
    return wanted


def nccl_identity(device: torch.device) -> str | None:
    """What NCCL takes this rank's GPU for, or None if the rank cannot use NCCL. No two ranks may have the same."""
    if device.type != "cuda" or not dist.is_nccl_available():
        return None
    if os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1":
        return f"{socket.gethostname()}/{os.getpid()}"
    return f"{os.environ.get('NCCL_HOSTID', '')}/{torch.cuda.get_device_properties(device).uuid}"


def choose_backend(wanted: str, identities: list[str | None], rank: int) -> str:
    """NCCL if every rank can use it, else gloo."""
    if wanted == "gloo" or (wanted == "auto" and not any(identities)):
        return "gloo"
    users: dict[str | None, list[int]] = {}
    for peer, identity in enumerate(identities):
        users.setdefault(identity, []).append(peer)
    if blamed := users.get(None):
        problem = f"NCCL needs a GPU and a CUDA build of torch on every rank, which is not so on {name_ranks(blamed)}"
    elif blamed := next((ranks for ranks in users.values() if len(ranks) > 1), None):
        problem = f"NCCL needs a GPU for each rank, but {name_ranks(blamed)} share one"
    else:
        return "nccl"
    if wanted == "nccl":
        raise UsageError(f"{problem}. Pass data_backend='gloo' to stage GPU tensors through the CPU.", blamed)
    if rank == 0:
        _log.warning("%s. GPU tensors will be staged through the CPU and gloo, which is slower.", problem)
    return "gloo"
