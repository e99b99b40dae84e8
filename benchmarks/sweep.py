"""Every collective from 8 B to 1 GB, and from 10 leaves to 100,000, beside stock gloo and MPI on one host.

    python benchmarks/sweep.py [--ranks 2] [--largest 1e9] [--plot docs/bandwidth.png]

The size is what one rank puts in. A result is a new tensor for every contender, except in broadcast and all_reduce,
which work in place. "growth" is dualplane's time over that of the row before, which is a tenth of the size.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from harness import Entry, contest, extra_megabytes, under_mpi

import dualplane as dp

Run = Callable[[], Any]


def contenders(ctx: dp.CommContext, mpi: Any, x: torch.Tensor) -> dict[str, dict[str, Run]]:
    """For each call, runs that return the tensors that they received. `x` is all ones, and stays so under "max"."""
    from mpi4py import MPI

    rank, size, parts = ctx.rank, ctx.world_size, list(x.chunk(ctx.world_size))

    def fresh(like: torch.Tensor, count: int, fill: Callable[[torch.Tensor], Any]) -> list[torch.Tensor]:
        fill(result := like.new_empty(count, len(like)))
        return list(result)

    def reduce_copy(result: torch.Tensor) -> list[torch.Tensor]:
        dist.reduce(result, 0, dist.ReduceOp.MAX)
        return [result]

    def only(wanted: int) -> int:
        return int(rank == wanted)

    return {
        "broadcast": {
            "dualplane": lambda: [ctx.broadcast(x, out=x)],
            "stock": lambda: dist.broadcast(x, 0) or [x],
            "mpi4py": lambda: mpi.Bcast(x.numpy()) or [x],
        },
        "all_reduce": {
            "dualplane": lambda: [ctx.all_reduce(x, op="max", out=x)],
            "stock": lambda: dist.all_reduce(x, dist.ReduceOp.MAX) or [x],
            "mpi4py": lambda: mpi.Allreduce(MPI.IN_PLACE, x.numpy(), MPI.MAX) or [x],
        },
        "all_gather": {
            "dualplane": lambda: ctx.all_gather(x),
            "stock": lambda: fresh(x, size, lambda out: dist.all_gather(list(out), x)),
            "mpi4py": lambda: fresh(x, size, lambda out: mpi.Allgather(x.numpy(), out.numpy())),
        },
        "all_to_all": {
            "dualplane": lambda: ctx.all_to_all(parts),
            "stock": lambda: fresh(x, 1, lambda out: dist.all_to_all_single(out[0], x)),
            "mpi4py": lambda: fresh(x, 1, lambda out: mpi.Alltoall(x.numpy(), out.numpy())),
        },
        "gather": {
            "dualplane": lambda: ctx.gather(x) or [],
            "stock": lambda: fresh(x, size * only(0), lambda out: dist.gather(x, list(out) or None)),
        },
        "scatter": {
            "dualplane": lambda: [ctx.scatter(parts)],
            "stock": lambda: fresh(parts[0], 1, lambda out: dist.scatter(out[0], None if rank else parts)),
        },
        "reduce": {
            "dualplane": lambda: [ctx.reduce(x, op="max")] * only(0),
            "stock": lambda: reduce_copy(x.clone()) * only(0),
        },
        "reduce_scatter": {
            "dualplane": lambda: [ctx.reduce_scatter(parts, op="max")],
            "stock": lambda: fresh(parts[0], 1, lambda out: dist.reduce_scatter(out[0], parts, dist.ReduceOp.MAX)),
        },
        "send, recv": {
            "dualplane": lambda: ctx.send(x, dst=1) or [] if rank == 0 else [ctx.recv(src=0) for _ in range(only(1))],
            "stock": lambda: (
                dist.send(x, 1) or []
                if rank == 0
                else fresh(x, only(1), lambda out: [dist.recv(row, 0) for row in out])
            ),
        },
    }


def all_ones(tensors: list[torch.Tensor]) -> bool:
    return all(tensor.min() == tensor.max() == 1 for tensor in tensors)


def sweep_bytes(ctx: dp.CommContext, mpi: Any, largest: float, turns: int) -> dict[str, dict[int, dict[str, float]]]:
    table: dict[str, dict[int, dict[str, float]]] = {}
    for nbytes in (size for size in (8, *(10**power for power in range(2, 10))) if size <= largest):
        x = torch.ones(max(nbytes // 4 // ctx.world_size, 1) * ctx.world_size)
        for call, runs in contenders(ctx, mpi, x).items():
            entries = {
                name: Entry(run, all_ones) for name, run in runs.items() if name != "mpi4py" or ctx.world_size == 2
            }
            timings = contest(ctx, entries, turns if nbytes < 1e9 else 2)
            row = table.setdefault(call, {})[nbytes] = {name: timing.median for name, timing in timings.items()}
            if nbytes == largest:
                result = sum(tensor.nbytes for tensor in runs["dualplane"]() if tensor is not x)
                row["extra MB"] = ctx.all_reduce(extra_megabytes(runs["dualplane"], result), op="max")
    return table


def sweep_leaves(ctx: dp.CommContext, turns: int) -> dict[str, dict[int, dict[str, float]]]:
    table: dict[str, dict[int, dict[str, float]]] = {}
    for count in (10, 100, 1000, 10_000, 100_000):
        value = {f"leaf{index}": torch.ones(4) for index in range(count)}
        for call, run in {"broadcast": ctx.broadcast, "all_reduce": lambda v: ctx.all_reduce(v, op="max")}.items():
            entry = Entry(
                lambda run=run, value=value: run(value), lambda got: all_ones([torch.cat(list(got.values()))])
            )
            table.setdefault(f"{call}, by leaves", {})[count] = {
                "dualplane": contest(ctx, {"": entry}, turns)[""].median
            }
    return table


def show(table: dict[str, dict[int, dict[str, float]]]) -> None:
    for call, rows in table.items():
        print(call)
        before = None
        for size, row in rows.items():
            ours = row["dualplane"]
            cells = [f"{size:>14,}", f"{ours * 1e6:>12,.0f} us", f"growth {ours / before:5.1f}" if before else " " * 12]
            cells += [f"{name} {row[name] / ours:6.2f}x" for name in ("stock", "mpi4py") if name in row]
            cells += [f"{row['extra MB']:.0f} MB beyond the result"] if "extra MB" in row else []
            print(*cells, sep="  ")
            before = ours


def plot(table: dict[str, dict[int, dict[str, float]]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3), layout="constrained")
    calls = ("broadcast", "all_reduce", "all_gather", "all_to_all")
    for axes, call in zip(figure.subplots(1, len(calls), sharey=True), calls, strict=True):
        for name, label in {"dualplane": "dualplane", "stock": "torch gloo", "mpi4py": "mpi4py"}.items():
            axes.loglog(
                list(table[call]), [size / row[name] / 1e9 for size, row in table[call].items()], ".-", label=label
            )
        axes.set(title=call, xlabel="bytes a rank")
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("GB/s")
    figure.axes[0].legend()
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--largest", type=float, default=1e9)
    parser.add_argument("--plot", help="where to write a plot of bandwidth against size (2 ranks only)")
    args = parser.parse_args()
    mpi = under_mpi(args.ranks)
    with dp.CommContext(device="cpu") as ctx:
        table = sweep_bytes(ctx, mpi, args.largest, args.turns)
        table |= sweep_leaves(ctx, args.turns) if ctx.world_size == 2 else {}
        if ctx.rank == 0:
            show(table)
            if args.plot:
                plot(table, args.plot)


if __name__ == "__main__":
    main()
