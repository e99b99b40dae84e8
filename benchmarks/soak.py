"""Long runs and huge values: what leaks, what liveness costs, and whether there is a cliff at 2 or 4 GB.

python benchmarks/soak.py leaks [--calls 100000] [--contexts 200]
python benchmarks/soak.py idle
python benchmarks/soak.py huge          # needs about 13 GB of memory
"""

import argparse
import ctypes
import gc
import os
import time
from pathlib import Path
from typing import NamedTuple

import torch
import xxhash

import dualplane as dp
from dualplane.config import SIZES
from dualplane.testing._processes import run_ranks


class Usage(NamedTuple):
    memory: int  # resident bytes
    descriptors: int
    threads: int
    segments: int


def usage() -> Usage:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    time.sleep(0.1)  # a joined thread is listed for a moment longer
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
    segments = Path("/proc/self/maps").read_text().count("memfd:dualplane")
    return Usage(resident, len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), segments)


def mixed_calls(ctx: dp.CommContext, count: int) -> None:
    """Make `count` calls of every kind, mistakes among them, and check what they give."""
    rank, size = ctx.rank, ctx.world_size
    after, before = (rank + 1) % size, (rank - 1) % size
    large = torch.ones(100_000)

    def ring(step):
        sent = ctx.send({"step": step}, dst=after, async_op=True)
        return ctx.recv(src=before) == {"step": step} and sent.wait() is None

    def mistake(step):
        try:
            ctx.broadcast(step, src=rank)
        except dp.MismatchError:
            return True

    kinds = [
        lambda step: ctx.barrier() is None,
        lambda step: ctx.broadcast({f"key {step}": step}, src=step % size) == {f"key {step}": step},
        lambda step: ctx.all_gather((rank, step)) == [(peer, step) for peer in range(size)],
        lambda step: ctx.all_reduce(torch.ones(step % 50 + 1), async_op=True).wait()[0] == size,
        lambda step: ctx.all_reduce({"large": large, "n": 1})["large"][-1] == size,
        lambda step: ctx.all_to_all([torch.full((3,), rank)] * size)[before][0] == before,
        lambda step: ctx.scatter([step] * size) == step,
        lambda step: ctx.gather(step) == (None if rank else [step] * size),
        lambda step: ctx.reduce_scatter([step] * size) == step * size,
        ring,
        mistake,
    ]
    for step in range(count):
        if not kinds[step % len(kinds)](step):
            raise RuntimeError(f"call {step} gave a wrong result")


def leaks(calls: int, contexts: int, shared_memory: bool) -> tuple[Usage, Usage]:
    """How much this rank grows, once warm, by making calls in one context, and by contexts that stay referenced."""
    closed = []

    def growth(work, count):
        work(max(count // 20, 2))
        before = usage()
        work(count)
        return Usage(*(now - then for now, then in zip(usage(), before, strict=True)))

    def open_and_close(count):
        for _ in range(count // 2):
            with dp.CommContext(shared_memory=shared_memory) as ctx:
                closed.extend([ctx, ctx.split(0)])
                mixed_calls(ctx, 11)
                closed[-1].barrier()

    with dp.CommContext(shared_memory=shared_memory) as ctx:
        ctx.all_gather(torch.ones(2 * SIZES.ring, dtype=torch.uint8))  # touches every page of the rings
        mixed_calls(ctx, 150)
        by_calls = growth(lambda count: mixed_calls(ctx, count), calls)
        ctx.barrier()  # or a peer's leaving would close sockets while they are counted
    return by_calls, growth(open_and_close, contexts)


def idle(ctx: dp.CommContext, seconds: float) -> tuple[float, float]:
    """The share of a core that rank 0 takes while it does nothing, and while it waits for rank 1."""

    def share(work):
        began = time.process_time()
        work()
        return (time.process_time() - began) / seconds

    ctx.barrier()
    resting = share(lambda: time.sleep(seconds))
    if ctx.rank == 1:
        time.sleep(seconds)
    return resting, share(ctx.barrier)


def huge(ctx: dp.CommContext, kind: str) -> tuple[int, bool, float]:
    """The value's size, whether it arrived with the sender's checksum, and the seconds that it took."""
    value = None
    if ctx.rank == 0:
        value = torch.arange(5 * 10**9 // 8) if kind == "tensor" else os.urandom(10**6 + 3) * 3000
    ctx.barrier()
    began = time.perf_counter()
    value = ctx.broadcast(value)
    seconds = time.perf_counter() - began
    data = memoryview(value.numpy() if kind == "tensor" else value)
    return data.nbytes, len(set(ctx.all_gather((type(value).__name__, xxhash.xxh3_64_digest(data))))) == 1, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["leaks", "idle", "huge"])
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--contexts", type=int, default=200)
    parser.add_argument("--plane", choices=["shm", "gloo"], action="append", help="by default, both")
    args = parser.parse_args()
    for plane in args.plane or ["shm", "gloo"]:
        shared_memory = plane == "shm"
        if args.what == "leaks":
            for rank, outcome in enumerate(run_ranks(leaks, 2, args.calls, args.contexts, shared_memory)):
                if outcome.error:
                    raise outcome.error
                print(f"{plane}, rank {rank}: {args.calls} calls added {outcome.result[0]}")
                print(f"{plane}, rank {rank}: {args.contexts} contexts added {outcome.result[1]}")
        elif args.what == "idle":
            resting, waiting = dp.testing.spawn(idle, 2, 5.0, shared_memory=shared_memory)[0]
            print(f"{plane}: {resting:.2%} of a core while idle, {waiting:.2%} while waiting")
        else:
            for kind in ("tensor", "bytes"):
                size, is_intact, seconds = dp.testing.spawn(huge, 2, kind, shared_memory=shared_memory)[1]
                print(f"{plane}: {size / 1e9:.1f} GB {kind} {'arrived' if is_intact else 'DIFFERS'} in {seconds:.1f} s")


if __name__ == "__main__":
    main()
