"""GPU tensors: dualplane beside broadcast_object_list and the bare NCCL calls.

    python benchmarks/gpu.py [--ranks 2] [--turns 9]

Ranks that have to share a GPU talk over loopback sockets, which is far slower than NVLink. Their ratios then show
that dualplane adds no copies or launches, but not what a real interconnect would give.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist
from harness import Entry, Result, contest, table_head, table_row
from workloads import FLOATS, same_tensors, state_dict, stock_broadcast

import dualplane as dp
import dualplane.backend

_SMALL_CALLS = 100


def rows(ctx: dp.CommContext) -> Iterator[tuple[str, dict[str, Entry], float]]:
    """Each row's name, its contenders, and the least for the stock time over ours."""
    state = state_dict(400, FLOATS // 400)
    state = {name: tensor.to(ctx.device if index % 10 else "cpu") for index, (name, tensor) in enumerate(state.items())}
    value = state if ctx.rank == 0 else None

    def check(got: dict[str, torch.Tensor]) -> bool:
        return same_tensors(state)({name: tensor.to(state[name].device) for name, tensor in got.items()})

    entries = {
        "dualplane": Entry(lambda: ctx.broadcast(value), check),
        "stock": Entry(lambda: stock_broadcast(value), check),
    }
    yield "broadcast of 256 MB in 360 GPU and 40 CPU tensors", entries, 20

    source = torch.arange(FLOATS, device=ctx.device).remainder_(1024).float()
    flat = torch.empty_like(source)
    stock = dist.new_group(backend="nccl")  # with torch's own options, and not those of the context's groups

    def pair(ours, bare, expected: torch.Tensor, reset) -> dict[str, Entry]:
        runs = {"dualplane": ours, "stock": bare}
        return {name: Entry(run, lambda _: torch.equal(flat, expected), reset, False) for name, run in runs.items()}

    entries = pair(
        lambda: ctx.broadcast(flat, out=flat),
        lambda: dist.broadcast(flat, 0, group=stock),
        source,
        lambda: flat.zero_() if ctx.rank else flat.copy_(source),
    )
    yield "broadcast of one 256 MB tensor, against bare NCCL", entries, 0.97
    entries = pair(
        lambda: ctx.all_reduce(flat, out=flat),
        lambda: dist.all_reduce(flat, group=stock),
        source * ctx.world_size,
        lambda: flat.copy_(source),
    )
    yield "all_reduce of one 256 MB tensor, against bare NCCL", entries, 0.97
    backend = dist.new_group(backend=dualplane.backend.NAME)
    entries = pair(
        lambda: dist.all_reduce(flat, group=backend),
        lambda: dist.all_reduce(flat, group=stock),
        source * ctx.world_size,
        lambda: flat.copy_(source),
    )
    yield "dist.all_reduce of one 256 MB tensor on the backend, against bare NCCL", entries, 0.97


def host_microseconds(ctx: dp.CommContext, backend: str, turns: int) -> float:
    """What a small `dist.all_reduce` costs the calling thread. So few are made at a time that no queue fills up."""
    group = dist.new_group(backend=backend)
    tensor = torch.zeros(2, device=ctx.device)
    times = []
    for _ in range(turns + 1):
        torch.cuda.synchronize()
        ctx.barrier()
        began = time.perf_counter()
        for _ in range(_SMALL_CALLS):
            dist.all_reduce(tensor, group=group)
        times.append((time.perf_counter() - began) / _SMALL_CALLS * 1e6)
    torch.cuda.synchronize()
    return statistics.median(times[1:])


def measure(ctx: dp.CommContext, turns: int) -> list[str]:
    cards = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    lines = [f"{ctx.world_size} ranks on {cards}, torch {torch.__version__}", "", table_head(["stock"])]
    for name, entries, target in rows(ctx):
        seconds = contest(ctx, entries, turns, settle=torch.cuda.synchronize)
        lines.append(table_row(Result(name, seconds, {"stock": target} if ctx.world_size == 2 else {}), ["stock"]))
    ours, stock = (host_microseconds(ctx, backend, turns) for backend in (dualplane.backend.NAME, "nccl"))
    return [*lines, "", f"Host time of dist.all_reduce: {ours:.1f} us on the backend, {stock:.1f} us on bare NCCL."]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--turns", type=int, default=9)
    args = parser.parse_args()
    if not torch.cuda.device_count():
        raise SystemExit("this benchmark needs a CUDA device, and torch sees none")
    print(*dp.testing.spawn(measure, args.ranks, args.turns, data_backend="nccl")[0], sep="\n")


if __name__ == "__main__":
    main()
