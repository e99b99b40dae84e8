"""The latency and bandwidth that `dualplane doctor` reports."""

import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable

import pydantic
import torch
import torch.distributed as dist

from dualplane import accelerator
from dualplane.context import CommContext
from dualplane.errors import DualplaneError

_ELEMENTS = 8 << 20  # 32 MiB of float32


class Speeds(pydantic.BaseModel):
    """The measurements of one job."""

    ranks: int
    latency_us: float  # of a small all_gather
    bandwidth_gb_s: dict[str, float]  # by device and call: a tensor's size over the slowest rank's time


def measure(ctx: CommContext) -> Speeds:
    """Collective. Each result is checked, so that a link which garbles data does not pass for a fast one."""
    latency = _time(ctx, lambda: ctx.all_gather(ctx.rank), repeats=100)
    devices = {"cpu": torch.device("cpu")}
    if all(ctx.all_gather(accelerator.is_gpu(ctx.device))):
        devices["gpu"] = ctx.device
    bandwidths = {}
    for name, device in devices.items():
        for call, seconds in _time_transfers(ctx, device).items():
            bandwidths[f"{name} {call}"] = round(4 * _ELEMENTS / seconds / 1e9, 3)
    return Speeds(ranks=ctx.world_size, latency_us=round(latency * 1e6, 1), bandwidth_gb_s=bandwidths)


def measure_with_a_partner(timeout: float) -> Speeds:
    """A rank that is alone has no link, so measure the one to a second process on this host."""
    with tempfile.TemporaryDirectory() as directory:
        path = f"{directory}/store"
        partner = multiprocessing.get_context("spawn").Process(target=_measure_pair, args=(path, 1, timeout))
        partner.start()
        try:
            return _measure_pair(path, 0, timeout)
        finally:
            partner.join(5)
            partner.kill()


def _measure_pair(path: str, rank: int, timeout: float) -> Speeds:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as under torchrun
    try:
        with CommContext(
            store=dist.FileStore(path), rank=rank, world_size=2, device="cpu", data_backend="gloo", timeout=timeout
        ) as ctx:
            return measure(ctx)
    finally:
        torch.set_num_threads(threads)


def _time_transfers(ctx: CommContext, device: torch.device) -> dict[str, float]:
    own = torch.full((_ELEMENTS,), ctx.rank + 1.0, device=device)
    copy = own.clone()
    largest = torch.zeros_like(own)
    seconds = {
        "broadcast": _time(ctx, lambda: ctx.broadcast(copy, out=copy)[0].item(), repeats=3),
        "all_reduce": _time(ctx, lambda: ctx.all_reduce(own, op="max", out=largest)[0].item(), repeats=3),
    }
    is_right = ctx.all_gather(bool((copy == 1).all() and (largest == ctx.world_size).all()))
    if wrong := [rank for rank, right in enumerate(is_right) if not right]:
        raise DualplaneError(f"tensors on {device.type} arrive changed. Suspect the hardware or its drivers.", wrong)
    return seconds


def _time(ctx: CommContext, call: Callable[[], object], repeats: int) -> float:
    """The slowest rank's median, after one call to warm up."""
    seconds = []
    for _ in range(1 + repeats):
        ctx.barrier()
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return float(ctx.all_reduce(statistics.median(seconds[1:]), op="max"))
