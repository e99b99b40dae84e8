"""The host time that the backend adds to a call on GPU tensors. It needs no GPU.

    python benchmarks/gpu_host_time.py

CPU tensors pass for GPU ones, and NCCL is a group whose methods do nothing. Each call is timed through the backend, and
straight on that group. The difference is in CPU time of the whole process, so it includes the checks behind the launch.
"""

from __future__ import annotations

import contextlib
import os
import statistics
import time
import types
from collections.abc import Callable

import torch
import torch.distributed as dist

import dualplane.backend
from dualplane import _torch, accelerator
from dualplane.testing._processes import run_ranks
from dualplane.world import devices, groups, nccl_groups

TARGET_US = 20
CALLS = 2000
TURNS = 9
DONE = types.SimpleNamespace(wait=lambda: True)


class NullNccl(dist.ProcessGroup):
    """A group that launches nothing."""

    def nothing(self, *args: object) -> object:
        return DONE

    allreduce = broadcast = alltoall_base = all_to_all_single = send = recv = nothing
    _allgather_base = all_gather_single = _reduce_scatter_base = reduce_scatter_single = nothing
    _start_coalescing = _end_coalescing = nothing


def stand_in_for_the_gpu() -> None:
    torch.Tensor.is_cuda = True
    torch.cuda.get_device_capability = lambda device: (9, 0)
    devices.nccl_identity = lambda device: str(os.getpid())
    groups.Groups.make_private_nccl = lambda self, name, rank, size, options: NullNccl(rank, size)
    nccl_groups.NcclGroups.connect = nccl_groups.NcclGroups.note_launches = lambda *args: None
    accelerator.current_stream = accelerator.wait_for_all_streams = lambda device: None
    accelerator.on_stream = contextlib.nullcontext


def cpu_us(call: Callable[[dist.ProcessGroup], object], group: dist.ProcessGroup) -> float:
    dist.monitored_barrier()
    began = time.process_time()
    for _ in range(CALLS):
        call(group)
    nccl_groups.await_checks()
    return (time.process_time() - began) / CALLS * 1e6


def measure() -> dict[str, float]:
    dist.init_process_group(dualplane.backend.NAME)
    stand_in_for_the_gpu()
    rank = dist.get_rank()
    null = NullNccl(rank, 2)
    _torch.register_group(null, "gloo", dist.HashStore(), "null", [0, 1])
    whole = torch.zeros(1024)
    other = torch.zeros(1024)
    part = whole.chunk(2)[rank]
    calls: dict[str, Callable[[dist.ProcessGroup], object]] = {
        "all_reduce": lambda group: dist.all_reduce(whole, group=group),
        "all_reduce, async": lambda group: dist.all_reduce(whole, group=group, async_op=True).wait(),
        "broadcast": lambda group: dist.broadcast(whole, 0, group),
        "all_gather_into_tensor": lambda group: dist.all_gather_into_tensor(whole, part, group),
        "reduce_scatter_tensor": lambda group: dist.reduce_scatter_tensor(part, other, group=group),
        "all_to_all_single": lambda group: dist.all_to_all_single(whole, other, group=group),
        "send and recv": lambda group: (dist.recv if rank else dist.send)(whole, 1 - rank, group),
    }
    added = {}
    for name, call in calls.items():
        call(dist.group.WORLD)
        added[name] = statistics.median(cpu_us(call, dist.group.WORLD) - cpu_us(call, null) for _ in range(TURNS))
    return added


def main() -> None:
    outcomes = run_ranks(measure, 2)
    for outcome in outcomes:
        if outcome.error is not None:
            raise outcome.error
    print(f"| call | added, in us (target {TARGET_US}) |\n|---|--:|")
    for name in outcomes[0].result:
        print(f"| {name} | {max(outcome.result[name] for outcome in outcomes):.1f} |")


if __name__ == "__main__":
    main()
