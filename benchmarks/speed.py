"""dualplane, stock torch.distributed and mpi4py on one host, with memcpy as the limit.

    python benchmarks/speed.py [--ranks 2] [--turns 9] [--only WORDS] [--small]

Prints each median with its quartiles, and each peer's time over dualplane's. The targets are for 2 ranks. With more,
the target is to be no slower than stock, and MPI sits out: it spins, so it crawls when ranks outnumber cores.
"""

from __future__ import annotations

import argparse
import ctypes
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from harness import Entry, contest, extra_megabytes, under_mpi

import dualplane as dp

FLOATS = 64_000_000  # 256 MB


class Row(NamedTuple):
    name: str
    entries: dict[str, Entry]
    targets: dict[str, float]  # the least that each peer's time over ours should be
    result_bytes: int | None = None  # if given, memory is measured too


def metrics(rank: int) -> dict[str, Any]:
    return {"step": 1200, "loss": 0.25 + rank, "lr": 3e-4, "phase": "train", "done": False}


def stock_all_gather(value: Any) -> list[Any]:
    dist.all_gather_object(gathered := [None] * dist.get_world_size(), value)
    return gathered


def stock_broadcast(value: Any) -> Any:
    dist.broadcast_object_list(box := [value], 0)
    return box[0]


def same_tensors(expected: dict[str, torch.Tensor]) -> Callable[[Any], bool]:
    return lambda got: got.keys() == expected.keys() and all(torch.equal(got[key], expected[key]) for key in got)


def small_rows(ctx: dp.CommContext, plain: dp.CommContext, mpi: Any) -> Iterator[Row]:
    mine, everyones = metrics(ctx.rank), [metrics(rank) for rank in range(ctx.world_size)]
    stock = Entry(lambda: stock_all_gather(mine), everyones.__eq__)
    entries = {"dualplane": stock._replace(run=lambda: ctx.all_gather(mine)), "stock": stock}
    entries["mpi4py"] = stock._replace(run=lambda: mpi.allgather(mine))
    yield Row("all_gather of a 5-key dict", entries, {"stock": 50, "mpi4py": 1 / 2})
    entries = {"dualplane": stock._replace(run=lambda: plain.all_gather(mine)), "stock": stock}
    yield Row("all_gather of it, without shared memory", entries, {"stock": 2})

    runs = {"dualplane": lambda: ctx.broadcast(mine), "stock": lambda: stock_broadcast(mine)}
    runs["mpi4py"] = lambda: mpi.bcast(mine)
    yield Row("broadcast of it", {name: Entry(run, metrics(0).__eq__) for name, run in runs.items()}, {"stock": 20})

    scalars = {f"metric{index}": torch.tensor(float(index)) for index in range(10)}

    def one_by_one() -> dict[str, torch.Tensor]:
        sums = {name: tensor.clone() for name, tensor in scalars.items()}
        for tensor in sums.values():
            dist.all_reduce(tensor)
        return sums

    check = same_tensors({name: tensor * ctx.world_size for name, tensor in scalars.items()})
    entries = {"dualplane": Entry(lambda: ctx.all_reduce(scalars), check), "stock": Entry(one_by_one, check)}
    yield Row("all_reduce of 10 scalar tensors", entries, {"stock": 10})


def state_dict(count: int, floats: int) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    return {f"layers.{index}.weight": torch.rand(floats, generator=generator) for index in range(count)}


def broadcasts(ctx: dp.CommContext, mpi: Any, state: dict[str, torch.Tensor]) -> dict[str, Entry]:
    from mpi4py.util import pkl5

    value, objects = state if ctx.rank == 0 else None, pkl5.Intracomm(mpi)
    runs = {"dualplane": ctx.broadcast, "stock": stock_broadcast, "mpi4py": objects.bcast}
    return {
        name: Entry(lambda run=run: run(value), same_tensors(state), release_memory, False)
        for name, run in runs.items()
    }


def release_memory() -> None:
    """Hand freed memory back to the system, so that every contender has to fault its result's pages in."""
    ctypes.CDLL(None).malloc_trim(0)


def large_rows(ctx: dp.CommContext, plain: dp.CommContext, mpi: Any) -> Iterator[Row]:
    yield Row("broadcast of 5,000 tiny tensors", broadcasts(ctx, mpi, state_dict(5000, 4)), {"stock": 20})
    state = state_dict(400, FLOATS // 400)
    received = 4 * FLOATS if ctx.rank else 0
    entries, targets = broadcasts(ctx, mpi, state), {"stock": 25, "mpi4py": 10}
    in_a_loop = {name: entry._replace(reset=entry.run) for name, entry in entries.items()}
    yield Row("broadcast of 256 MB in 400 tensors, in a loop", in_a_loop, targets)
    yield Row("the same into memory that has lain idle", entries, targets, received)

    source, flat = torch.cat(list(state.values())), torch.empty(FLOATS)
    out = state if ctx.rank == 0 else {name: torch.empty_like(tensor) for name, tensor in state.items()}

    def clear() -> None:
        for tensor in out.values() if ctx.rank else ():
            tensor.zero_()

    def on_flat(run: Callable[[], Any], expected: torch.Tensor, reset: Callable[[], Any]) -> Entry:
        return Entry(run, lambda _: torch.equal(flat, expected), reset, repeatable=False)

    def load() -> None:
        flat.zero_() if ctx.rank else flat.copy_(source)

    ours = Entry(lambda: ctx.broadcast(out, out=out), same_tensors(state), clear, repeatable=False)
    stock = on_flat(lambda: dist.broadcast(flat, 0), source, load)
    entries = {"dualplane": ours, "stock": stock, "mpi4py": on_flat(lambda: mpi.Bcast(flat.numpy()), source, load)}
    entries["memcpy"] = on_flat(
        lambda: ctx.rank and ctypes.memmove(flat.data_ptr(), source.data_ptr(), flat.nbytes), source, load
    )
    yield Row("the same with out=, against one flat tensor", entries, {"stock": 2.5, "memcpy": 1 / 1.3}, 0)
    entries = {"dualplane": ours._replace(run=lambda: plain.broadcast(out, out=out)), "stock": stock}
    entries["stock, 400"] = ours._replace(run=lambda: {k: dist.broadcast(t, 0) or t for k, t in out.items()})
    yield Row("the same with out=, without shared memory", entries, {"stock": 0.8}, 0)

    from mpi4py import MPI

    source.mul_(1024).floor_()  # whole numbers, so that the order of additions does not matter
    runs = {
        "dualplane": lambda: ctx.all_reduce(flat, out=flat),
        "stock": lambda: dist.all_reduce(flat),
        "mpi4py": lambda: mpi.Allreduce(MPI.IN_PLACE, flat.numpy()),
    }
    total = source * ctx.world_size
    entries = {name: on_flat(run, total, lambda: flat.copy_(source)) for name, run in runs.items()}
    yield Row("all_reduce of 256 MB, in place", entries, {"stock": 4, "mpi4py": 2}, 0)


def import_cost() -> str:
    """What dualplane adds to `import torch`: at once, and when a script first uses its classes, which load lazily."""
    program = (
        "import time, torch; start = time.perf_counter(); import dualplane as dp; print(time.perf_counter() - start);"
        "dp.CommContext, dp.DDP, dp.State; print(time.perf_counter() - start)"
    )
    runs = [map(float, subprocess.check_output([sys.executable, "-c", program]).split()) for _ in range(3)]
    bare, used = (1e3 * statistics.median(seconds) for seconds in zip(*runs, strict=True))
    return f"import dualplane adds {bare:.0f} ms to import torch (target 150 ms); {used:.0f} ms with its classes loaded"


def run_row(ctx: dp.CommContext, row: Row, turns: int, settle: Callable[[], None] = lambda: None) -> list[str]:
    entries, targets = row.entries, row.targets
    if ctx.world_size > 2:
        entries, targets = {name: entries[name] for name in entries if name not in ("mpi4py", "memcpy")}, {"stock": 1}
    timings = contest(ctx, entries, turns, settle)
    ours = timings.pop("dualplane")
    lines = [row.name, f"  dualplane  {ours}"]
    if row.result_bytes is not None:
        entries["dualplane"].reset()
        extra = ctx.all_reduce(extra_megabytes(entries["dualplane"].run, row.result_bytes), op="max")
        lines[-1] += f", {extra:.0f} MB beyond the result"
    for name, timing in timings.items():
        ratio = timing.median / ours.median
        verdict = (
            f"  target {targets[name]:.3g}x: {'met' if ratio >= targets[name] else 'MISSED'}" if name in targets else ""
        )
        lines.append(f"  {name:<10} {timing!s:<34} {ratio:6.2f}x{verdict}")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--only", default="", help="run only the rows whose name holds these words")
    parser.add_argument("--small", action="store_true", help="run only the rows with small values")
    args = parser.parse_args()
    mpi = under_mpi(args.ranks)
    with dp.CommContext(device="cpu") as ctx, dp.CommContext(device="cpu", shared_memory=False) as plain:
        for rows in (small_rows,) if args.small else (small_rows, large_rows):
            for row in rows(ctx, plain, mpi):
                lines = run_row(ctx, row, args.turns) if args.only in row.name else []
                if ctx.rank == 0 and lines:
                    print(*lines, sep="\n", flush=True)
        if ctx.rank == 0 and ctx.world_size == 2 and args.only in "import":
            print(import_cost())
        ctx.barrier()


if __name__ == "__main__":
    main()
