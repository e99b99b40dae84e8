"""Collectives on one host: dualplane beside MPI (mpi4py) and torch.distributed on gloo, as Markdown tables.

    python benchmarks/speed.py [--plot docs/latency.png]
    python benchmarks/speed.py --only "barrier, all_reduce place 1 MB" [--load crowded]

A time is the median of the turns, on the slowest rank, with calls made back to back. A peer's cell also has its time
over dualplane's. The exit status is 1 if a target is missed. There are three loads:

    quiet    2 ranks, and nothing else
    crowded  4 ranks on 2 cores
    busy     2 ranks on 2 cores, beside a process that spins

The last two run the rows that have a target, which there is to be no slower than gloo. MPI sits them out and is not
even loaded: it spins while it waits, so it crawls when cores are short.
"""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import os
import pickle
import re
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from backend_workloads import BACKEND_TABLES
from harness import OURS, Result, contest, peak_megabytes, table_head, table_row
from workloads import SIZES, TABLES, Libraries, Row, in_place_name

import dualplane as dp

LOADS = {"quiet": "2 ranks", "crowded": "{ranks} ranks on 2 cores", "busy": "2 ranks beside a busy process"}
Results = dict[str, list[Result]]  # by table


def words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


def chosen_tables(only: str | None, load: str) -> dict[str, list[Row]]:
    def is_chosen(title: str, row: Row) -> bool:
        if only:
            return any(words(choice) <= words(f"{title} {row.name}") for choice in only.split(", "))
        return load == "quiet" or bool(row.targets)

    tables = {
        title: [row for row in rows if is_chosen(title, row)] for title, rows in (TABLES | BACKEND_TABLES).items()
    }
    return {title: rows for title, rows in tables.items() if rows}


def measure(libraries: Libraries, row: Row, args: argparse.Namespace) -> Result:
    ctx = libraries.ctx
    entries = row.build(libraries)
    if not libraries.mpi:
        entries.pop("MPI", None)
        return Result(row.name, contest(ctx, entries, args.turns, args.seconds), {"gloo": 1} if row.targets else {})
    seconds = contest(ctx, entries, args.turns, args.seconds)
    rounds = [{name: peak_megabytes(ctx, entries[name]) for name in row.peaks} for _ in range(min(3, args.turns))]
    peaks = {name: statistics.median(peaks[name] for peaks in rounds) for name in row.peaks}
    return Result(row.name, seconds, dict(row.targets), peaks, next((name for name in peaks if name != OURS), None))


def run_rank(args: argparse.Namespace) -> None:
    """What each process under mpiexec does. Rank 0 prints, and leaves the results in a file."""
    os.environ.update(RANK=os.environ["PMI_RANK"], WORLD_SIZE=os.environ["PMI_SIZE"])
    mpi = None
    if args.load == "quiet":
        from mpi4py import MPI as mpi
    peers = ["MPI", "gloo"] if mpi else ["gloo"]
    results: Results = {}
    with dp.CommContext(device="cpu") as ctx, dp.CommContext(device="cpu", shared_memory=False) as plain:
        for title, rows in chosen_tables(args.only, args.load).items():
            if ctx.rank == 0:
                print(f"\n### {title}, {LOADS[args.load].format(ranks=args.ranks)}\n\n{table_head(peers)}", flush=True)
            for row in rows:
                result = measure(Libraries(ctx, plain, mpi), row, args)
                results.setdefault(title, []).append(result)
                if ctx.rank == 0:
                    print(table_row(result, peers, args.quartiles), flush=True)
        if ctx.rank == 0:
            args.results.write_bytes(pickle.dumps(results))
        ctx.barrier()


def spin() -> None:
    while multiprocessing.parent_process().is_alive():
        sum(range(1_000_000))


def launch(load: str, crowd: int) -> Results:
    """Run this script again under mpiexec, with that load."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    mpiexec = shutil.which("mpiexec", path=os.path.dirname(sys.executable)) or "mpiexec"
    with contextlib.ExitStack() as stack:
        results = Path(stack.enter_context(tempfile.TemporaryDirectory()), "results")
        if load != "quiet":
            cores = os.sched_getaffinity(0)
            stack.callback(os.sched_setaffinity, 0, cores)
            os.sched_setaffinity(0, sorted(cores)[:2])
        if load == "busy":
            spinner = multiprocessing.get_context("fork").Process(target=spin)
            spinner.start()
            stack.callback(spinner.join)
            stack.callback(spinner.kill)
        ranks = crowd if load == "crowded" else 2
        command = [mpiexec, "-n", str(ranks), sys.executable, *sys.argv, f"--load={load}", f"--results={results}"]
        if subprocess.run(command, env=os.environ | env).returncode:
            raise SystemExit(f"a rank failed under the {load} load")
        return pickle.loads(results.read_bytes())


def plot(results: list[Result], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    by_name = {result.name: result for result in results}
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, call in zip(panels, ("broadcast", "all_reduce"), strict=True):
        for name, marker in {OURS: "o", "MPI": "s", "gloo": "^"}.items():
            seconds = [by_name[in_place_name(call, nbytes)].median(name) for nbytes in SIZES]
            axes.loglog(SIZES, seconds, marker=marker, markersize=4, label=name)
        axes.set(title=f"{call} in place, 2 ranks", xlabel="size of the tensor")
        axes.set_xticks([10**power for power in range(2, 9, 2)])
        axes.xaxis.set_major_formatter(EngFormatter("B"))
        axes.yaxis.set_major_formatter(EngFormatter("s"))
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("time a call (lower is better)")
    panels[0].legend()
    figure.savefig(path, dpi=100)


def import_cost() -> str:
    """What dualplane adds to `import torch`: at once, and when a script first uses its classes, which load lazily."""
    program = (
        "import time, torch; start = time.perf_counter(); import dualplane as dp; print(time.perf_counter() - start);"
        "dp.CommContext, dp.DDP, dp.State; print(time.perf_counter() - start)"
    )
    runs = [map(float, subprocess.check_output([sys.executable, "-c", program]).split()) for _ in range(3)]
    bare, used = (1e3 * statistics.median(seconds) for seconds in zip(*runs, strict=True))
    return f"`import dualplane` adds {bare:.0f} ms to `import torch`, and {used:.0f} ms with its classes loaded."


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--only", metavar="WORDS", help="the rows whose name and title hold all these words; ', ' parts alternatives"
    )
    parser.add_argument("--load", choices=LOADS, help="by default all three, or quiet with --only")
    parser.add_argument("--ranks", type=int, default=4, help="how many make the crowded load")
    parser.add_argument("--turns", type=int, default=11)
    parser.add_argument("--seconds", type=float, default=2, help="a row stops after this long, once it has had 3 turns")
    parser.add_argument("--quartiles", action="store_true", help="show how the ratios spread")
    parser.add_argument("--plot", type=Path, help="where to draw latency against size")
    parser.add_argument("--results", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.turns < 1 or args.ranks < 2:
        parser.error("it takes at least 1 turn and 2 ranks")
    tables = chosen_tables(args.only, "quiet")
    if not tables:
        parser.error(f"no row has the words {args.only!r}")
    plotted = tables.get("One tensor") == TABLES["One tensor"] and args.load in (None, "quiet")
    if args.plot and not plotted and not args.results:
        parser.error("--plot needs the whole table 'One tensor', under the quiet load")
    return args


def main() -> int:
    args = parse_arguments()
    if args.results:
        run_rank(args)
        return 0
    verdicts = {}
    for load in [args.load] if args.load else ["quiet"] if args.only else LOADS:
        results = launch(load, args.ranks)
        if args.plot and load == "quiet":
            plot(results["One tensor"], args.plot)
        for rows in results.values():
            verdicts |= {f"{load}: {r.name}: {target}": met for r in rows for target, met in r.verdicts().items()}
    if not args.only and not args.load:
        print(f"\n{import_cost()}")
    missed = [f"- {target}" for target, met in verdicts.items() if not met]
    print(
        f"\n{len(verdicts) - len(missed)} of {len(verdicts)} targets met.{' Missed:' * bool(missed)}", *missed, sep="\n"
    )
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
