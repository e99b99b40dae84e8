"""NCCL groups: making them, launching on them, and what their watchdog has found."""

import datetime
import functools
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from dualplane._torch.groups import backend_of

_DUMP_SIGNAL = "exception_dump"


def make_nccl_group(store: dist.Store, rank: int, size: int, seconds: float, device: torch.device) -> dist.ProcessGroup:
    """Build a group straight on `store`, as `make_gloo_group` does. It connects at its first launch."""
    group = dist.ProcessGroup(store, rank, size)
    group.bound_device_id = device  # or newer releases take the rank for the GPU's index
    backend = dist.ProcessGroupNCCL(store, rank, size, _nccl_options(seconds))
    group._set_default_backend(dist.ProcessGroup.BackendType.NCCL)
    group._register_backend(torch.device("cuda"), dist.ProcessGroup.BackendType.NCCL, backend)
    return group


def default_nccl_arguments(device: torch.device, seconds: float) -> dict[str, Any]:
    """For `init_process_group`. Releases with `lazy_init` need the device; the others would connect if given it."""
    options = _nccl_options(seconds)
    device_id = device if hasattr(options, "lazy_init") else None
    return {"backend": "cpu:gloo,cuda:nccl", "pg_options": options, "device_id": device_id}


def _nccl_options(seconds: float) -> Any:
    options: Any = dist.ProcessGroupNCCL.Options()
    options._timeout = datetime.timedelta(seconds=seconds)
    if "TORCH_NCCL_USE_COMM_NONBLOCKING" not in os.environ:
        options.config.blocking = 0  # NCCL promises a safe abort only for such a communicator
    if hasattr(options, "lazy_init"):  # those releases otherwise connect as the group is made
        options.lazy_init = True
    return options


def count_launches(group: dist.ProcessGroup) -> int:
    """How many collectives an NCCL group has launched."""
    return int(backend_of(group, "cuda")._get_sequence_number_for_group())


def launch_together(group: dist.ProcessGroup, device: torch.device, enqueue: Callable[[], None]) -> dist.Work:
    """Turn the sends and receives that `enqueue` makes into one NCCL launch."""
    group._start_coalescing(device)
    try:
        enqueue()
    finally:  # NCCL would hold back every later launch of this thread, on any communicator, in an open batch
        work = group._end_coalescing(device)
    return work


def all_gather_flat(group: dist.ProcessGroup, output: torch.Tensor, part: torch.Tensor) -> dist.Work:
    return group._allgather_base(output, part)


def nccl_failure(group: dist.ProcessGroup) -> str | None:
    """What the group's watchdog has found, if anything: "TIMEOUT", "COMM_ERROR" or "REMOTE_ERROR"."""
    name: str = backend_of(group, "cuda").get_error().name
    return None if name == "SUCCESS" else name


def withdraw_dump_signal(store: dist.Store) -> None:
    """A failed NCCL group leaves a key outside every prefix, which the next worker would take for its own failure."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if store.check([_DUMP_SIGNAL]):
        store.delete_key(_DUMP_SIGNAL)


def registered_nccl_groups() -> list[dist.ProcessGroup]:
    """Those that `torch.distributed` calls take, whoever made them. A subclass, as DDP's is, only borrows a backend."""
    configs = list(dist.distributed_c10d._world.pg_backend_config.items())
    return [group for group, config in configs if "cuda:nccl" in config and type(group) is dist.ProcessGroup]


@functools.cache
def call_before_any_abort(callback: Callable[[dist.ProcessGroup], None]) -> None:
    """torch has no hook for this, and its older NCCL backend keeps no trace of an abort. So the method is wrapped."""
    unwrapped = dist.ProcessGroup.abort

    def abort(self: dist.ProcessGroup) -> None:  # under any other name, pybind would call it again as an override
        callback(self)
        unwrapped(self)

    dist.ProcessGroup.abort = abort  # type: ignore[method-assign]
