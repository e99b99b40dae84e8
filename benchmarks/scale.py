"""Messages and bytes of the real algorithms in large worlds of 8 ranks a host, over an in-process transport.

    python benchmarks/scale.py [SIZE ...]

all_gather and all_to_all give every rank a value from every other, so one process holds only so many ranks of them.
"""

from __future__ import annotations

import sys
from pathlib import Path

import torch

from dualplane.values import deliveries, reductions

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.support.simulation import simulate

SMALL = {"step": 1200, "loss": 0.25, "lr": 3e-4, "phase": "train", "done": False}
TENSOR = torch.ones(16384)  # 64 KiB, which is too much for the handshake

# Each call, what rank 0 must get in a world of n, and the largest world to try.
CALLS = {
    "barrier": (lambda comm, codec: deliveries.barrier(comm), lambda got, n: got is None, None),
    "broadcast, 5-key dict": (
        lambda comm, codec: deliveries.broadcast(comm, codec, SMALL, 1, None),
        lambda got, n: got == SMALL,
        None,
    ),
    "broadcast, 64 KiB": (
        lambda comm, codec: deliveries.broadcast(comm, codec, TENSOR, 1, None),
        lambda got, n: got.equal(TENSOR),
        None,
    ),
    "all_reduce, a number": (
        lambda comm, codec: reductions.all_reduce(comm, codec, 1, "sum", None, None),
        lambda got, n: got == n,
        None,
    ),
    "all_reduce, 64 KiB": (
        lambda comm, codec: reductions.all_reduce(comm, codec, TENSOR, "sum", None, None),
        lambda got, n: got.equal(TENSOR * n),
        None,
    ),
    "gather, 5-key dict": (
        lambda comm, codec: deliveries.gather(comm, codec, SMALL, 0),
        lambda got, n: got == [SMALL] * n,
        None,
    ),
    "all_gather, a number": (
        lambda comm, codec: deliveries.all_gather(comm, codec, 1),
        lambda got, n: got == [1] * n,
        1024,
    ),
    "all_to_all, a number": (
        lambda comm, codec: deliveries.all_to_all(comm, codec, [1] * comm.size),
        lambda got, n: got == [1] * n,
        256,
    ),
}


def main() -> None:
    print(
        "| call | ranks | network hops | network messages | network bytes | "
        "most messages from a rank | most bytes to a rank |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, (call, is_right, largest) in CALLS.items():
        for size in map(int, sys.argv[1:] or (64, 1024, 16384)):
            if largest and size > largest:
                continue
            results, traffic = simulate(call, size)
            if any(isinstance(result, Exception) for result in results) or not is_right(results[0], size):
                raise SystemExit(f"{name} failed at {size} ranks")
            figures = (
                size,
                max(rank.hops for rank in traffic),
                sum(rank.network_messages for rank in traffic),
                sum(rank.network_bytes for rank in traffic),
                max(rank.messages for rank in traffic),
                max(rank.received_bytes for rank in traffic),
            )
            print(f"| {name} | " + " | ".join(f"{figure:,}" for figure in figures) + " |", flush=True)


if __name__ == "__main__":
    main()
