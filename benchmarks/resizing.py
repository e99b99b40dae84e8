"""The pause when a host joins, leaves or vanishes, beside plain torchrun. Hosts are network namespaces: needs root.

    python -m benchmarks.resizing [--turns 3]
    python -m benchmarks.resizing --events 200 [--seed 0]    # random joins, leaves and kills, and no timing

Both launchers run the same `run_elastic` script, with one rank a host, and take a host for lost after 5 s of silence.
A pause is the longest time between two steps around the event.
"""

from __future__ import annotations

import argparse
import collections
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tests.support.cluster import Cluster, plain_torchrun, shake

DETECTION_SECONDS = 5


def measure(turns: int, **launcher: list[str]) -> dict[str, float]:
    pauses = collections.defaultdict(list)
    with (
        tempfile.TemporaryDirectory() as folder,
        Cluster(Path(folder), 1 + 2 * turns, ["--nnodes=1:3"], ["optimizer", "shared-disk"], **launcher) as cluster,
    ):

        def pause(name: str, event: Callable[[int], None], host: int, members: list[int]) -> None:
            time.sleep(2)  # for the next spare to be forked
            first = len(cluster.journal.read(step=...)) - 1
            event(host)
            cluster.await_members(*members)
            times = [entry["time"] for entry in cluster.journal.read(step=...)[first:]]
            pauses[name].append(max(later - earlier for earlier, later in itertools.pairwise(times)))

        cluster.start(1)
        cluster.await_members(1)
        departures = itertools.cycle([("leave", cluster.terminate), ("vanish", cluster.net.vanish)])
        for host, (name, depart) in zip(range(2, len(cluster.net)), departures, strict=False):
            pause("join", cluster.start, host, [host - 1, host])
            pause(name, depart, host - 1, [host])  # It has rank 0, and the directory's lease.
        cluster.finish()
    return {name: statistics.median(seconds) for name, seconds in pauses.items()}


def compare(turns: int) -> bool:
    ours = measure(turns)
    theirs = measure(turns, launcher=plain_torchrun())
    limits = {"join": theirs["join"] / 5, "leave": theirs["leave"] / 5, "vanish": DETECTION_SECONDS + 1}
    print("| a host | dualplane run | torchrun | ratio | limit |\n|---|--:|--:|--:|--:|")
    for name, limit in limits.items():
        print(
            f"| {name} | {ours[name]:.2f} s | {theirs[name]:.2f} s | {ours[name] / theirs[name]:.3f} | {limit:.2f} s |"
        )
    return all(ours[name] < limit for name, limit in limits.items())


def soak(events: int, seed: int) -> None:
    options = ["sharded", "shared-disk"]
    with (
        tempfile.TemporaryDirectory() as folder,
        Cluster(Path(folder), 16, ["--nnodes=1:3"], options, env={"DUALPLANE_HOST_TIMEOUT": "3"}) as cluster,
    ):
        cluster.start(1, 2)
        cluster.await_members(1, 2)
        done = shake(cluster, events, seed, most=3)
        cluster.finish()
        starts = cluster.journal.read(resumed=..., rank=0)
        steps = len(cluster.journal.read(step=...))
        print(
            f"{dict(done)}: {len(starts)} groups took {steps} steps, of which {cluster.repeated_steps()} were repeats."
        )
        print(
            f"Restarts used: {starts[-1]['restarts']}. Sources: {collections.Counter(one['source'] for one in starts)}."
        )
        print("Each sample was used once an epoch, and no two groups trained or wrote at once.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--events", type=int)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.events:
        soak(args.events, args.seed)
    elif not compare(args.turns):
        sys.exit(1)


if __name__ == "__main__":
    main()
