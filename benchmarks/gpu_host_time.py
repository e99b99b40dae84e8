"""The host time that the backend adds to a call on GPU tensors. It needs no GPU.

    python benchmarks/gpu_host_time.py

CPU tensors pass for GPU ones, and NCCL is a group whose methods do nothing. Each call is timed through the backend, and
straight on that group. The differences are in CPU time: of the calling thread, and of the whole process.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import time
import types
from collections.abc import Callable

import torch
import torch.distributed as dist

import dualplane.backend
from dualplane import _torch, accelerator
from dualplane.testing._processes import run_ranks
from dualplane.world import devices, groups, nccl_groups

CALLS = 2000
TURNS = 9
DONE = types.SimpleNamespace(wait=lambda: True)


class NullNccl(dist.ProcessGroup):
    """A group that launches nothing."""

    def nothing(self, *args: object) -> object:
        return DONE

    allreduce = allgather = broadcast = alltoall_base = all_to_all_single = send = recv = nothing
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


def cpu_us(call: Callable[[dist.ProcessGroup], object], group: dist.ProcessGroup) -> torch.Tensor:
    """A call's time on the calling thread, and in the whole process."""
    dist.monitored_barrier()
    began = time.thread_time(), time.process_time()
    for _ in range(CALLS):
        call(group)
    on_thread = time.thread_time() - began[0]
    nccl_groups.await_checks()
    dist.monitored_barrier()
    return torch.tensor([on_thread, time.process_time() - began[1]]) / CALLS * 1e6


def measure() -> dict[str, list[float]]:
    dist.init_process_group(dualplane.backend.NAME)
    stand_in_for_the_gpu()
    rank = dist.get_rank()
    null = NullNccl(rank, 2)
    _torch.register_group(null, "gloo", dist.HashStore(), "null", [0, 1])
    whole = torch.zeros(1024)
    other = torch.zeros(1024)
    part = whole.chunk(2)[rank]
    parts = list(other.chunk(2))
    rows = torch.zeros(2, 4096).unbind()
    sizes = itertools.count()

    def exchange_anew(group: dist.ProcessGroup) -> None:
        kept = next(sizes) % 4096
        dist.all_to_all_single(rows[0], rows[1], *[[kept, 4096 - kept][:: 1 - 2 * rank]] * 2, group)

    calls: dict[str, Callable[[dist.ProcessGroup], object]] = {
        "all_reduce": lambda group: dist.all_reduce(whole, group=group),
        "all_reduce, async": lambda group: dist.all_reduce(whole, group=group, async_op=True).wait(),
        "broadcast": lambda group: dist.broadcast(whole, 0, group),
        "all_gather_into_tensor": lambda group: dist.all_gather_into_tensor(whole, part, group),
        "reduce_scatter_tensor": lambda group: dist.reduce_scatter_tensor(part, other, group=group),
        "all_to_all_single": lambda group: dist.all_to_all_single(whole, other, group=group),
        "all_to_all_single, with new sizes each time": exchange_anew,
        "all_gather into a list": lambda group: dist.all_gather(parts, part, group),
        "send and recv": lambda group: (dist.recv if rank else dist.send)(whole, 1 - rank, group),
    }
    added = {}
    for name, call in calls.items():
        call(dist.group.WORLD)
        turns = [cpu_us(call, dist.group.WORLD) - cpu_us(call, null) for _ in range(TURNS)]
        added[name] = torch.stack(turns).median(0).values.tolist()
    return added


def main() -> None:
    os.environ["PYTHONWARNINGS"] = "ignore::FutureWarning"  # newer releases have other names for some calls
    outcomes = run_ranks(measure, 2)
    for outcome in outcomes:
        if outcome.error is not None:
            raise outcome.error
    print("| call | added on its thread, us | with the checks, us |\n|---|--:|--:|")
    for name in outcomes[0].result:
        on_thread, in_all = map(max, zip(*(outcome.result[name] for outcome in outcomes), strict=True))
        print(f"| {name} | {on_thread:.1f} | {in_all:.1f} |")


if __name__ == "__main__":
    main()
