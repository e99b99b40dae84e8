"""A training step under dp.DDP and under torch's DistributedDataParallel, turn about in one run.

    python benchmarks/ddp.py [--ranks 2] [--seconds 4] [--no-shared-memory] [--only "table, tiny"]
    python benchmarks/ddp.py --gpu

A step is zero_grad, forward, backward and a plain SGD update. The targets: dp.DDP is never more than 3% slower, and
on one host at least 1.5x faster on a CPU model whose step is mostly communication. The exit status is 1 if one is
missed.
"""

from __future__ import annotations

import argparse
import copy
import statistics
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

import dualplane as dp

NO_SLOWER = 0.97
ROUND_SECONDS = 0.1


class Case(NamedTuple):
    name: str
    build: Callable[[], nn.Module]
    input_shape: tuple[int, ...]
    target: float = NO_SLOWER


class Table(nn.Embedding):
    """Its gradient is dense, and costs next to nothing to compute."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward((100 * x.abs()).long())


def mlp(width: int, depth: int) -> Callable[[], nn.Module]:
    return lambda: nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.Tanh())))


def convnet(channels: int, depth: int) -> Callable[[], nn.Module]:
    def block() -> nn.Module:
        return nn.Sequential(nn.Conv2d(channels, channels, 3, padding=1), nn.BatchNorm2d(channels), nn.ReLU())

    return lambda: nn.Sequential(*(block() for _ in range(depth)))


CPU_CASES = [
    Case("mostly communication: 16 MB table, 8 rows used", lambda: Table(8192, 512), (8,), target=1.5),
    Case("mostly communication: 16 MB MLP, batch 1", mlp(512, 16), (1, 512), target=1.5),
    Case("mostly communication: 64 MB MLP, batch 1", mlp(1024, 16), (1, 1024), target=1.5),
    Case("mostly compute: 4 MB MLP, batch 512", mlp(512, 4), (512, 512)),
    Case("many buffers: 50 conv and BatchNorm layers", convnet(16, 50), (8, 16, 16, 16)),
    Case("tiny: one 8x8 layer", mlp(8, 1), (1, 8)),
]
GPU_CASES = [
    Case("mostly communication: 64 MB MLP, batch 1", mlp(1024, 16), (1, 1024)),
    Case("mostly compute: 64 MB MLP, batch 65536", mlp(1024, 16), (65536, 1024)),
    Case("many buffers: 50 conv and BatchNorm layers", convnet(64, 50), (64, 64, 56, 56)),
    Case("tiny: one 8x8 layer", mlp(8, 1), (1, 8)),
]


def timer(ctx: dp.CommContext, model: nn.Module, x: torch.Tensor) -> Callable[[int], float]:
    """A function that takes some steps, and returns the slowest rank's seconds for each."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def run(steps: int) -> float:
        ctx.barrier()
        start = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        if x.is_cuda:
            torch.cuda.synchronize()
        return ctx.all_reduce((time.perf_counter() - start) / steps, op="max")

    return run


def measure(ctx: dp.CommContext, case: Case, seconds: float) -> list[list[float]]:
    """For each round, the seconds that a step takes with no DDP, under torch's, and under ours."""
    torch.manual_seed(ctx.rank)
    module, x = case.build().to(ctx.device), torch.randn(case.input_shape, device=ctx.device)
    stock = nn.parallel.DistributedDataParallel(copy.deepcopy(module), process_group=ctx.data_group)
    ours = dp.DDP(ctx, copy.deepcopy(module))
    for _ in range(3):  # with no update, since a deep net would magnify the last bits of sums in another order
        for model in (stock, ours):
            model.zero_grad()
            model(x).square().mean().backward()
        mine, theirs = (torch.cat([p.grad.flatten() for p in model.parameters()]) for model in (ours, stock))
        torch.testing.assert_close(mine, theirs, rtol=0, atol=1e-4 * float(theirs.abs().max()))
    del mine, theirs
    timers = [timer(ctx, model, x) for model in (module, stock, ours)]
    for run in timers:
        run(3)
    pace = max(run(2) for run in timers)
    steps = max(1, round(ROUND_SECONDS / pace))
    rounds = []
    for index in range(max(6, round(seconds / (3 * steps * pace)))):
        order = 1 if index % 2 else -1
        rounds.append([run(steps) for run in timers[::order]][::order])
    return rounds


def report(ctx: dp.CommContext, names: list[str], gpu: bool, over_gloo: bool, seconds: float) -> bool:
    torch.set_num_threads(1)
    torch.backends.cudnn.deterministic = True  # or the gradients could not be compared
    say = print if ctx.rank == 0 else lambda *_: None
    where = torch.cuda.get_device_name() if gpu else "the CPU, over gloo" if over_gloo else "the CPU"
    say(f"\n### DDP, {ctx.world_size} ranks on {where}, torch {torch.__version__}\n")
    say("| model | no DDP | torch | dualplane | speed-up (quartiles) | target |\n|---|---|---|---|---|---|")
    met = True
    for case in GPU_CASES if gpu else CPU_CASES:
        if case.name not in names:
            continue
        rounds = measure(ctx, case, seconds)
        medians = " | ".join(f"{statistics.median(times) * 1e3:.2f} ms" for times in zip(*rounds, strict=True))
        low, ratio, high = statistics.quantiles([theirs / mine for _, theirs, mine in rounds], n=4)
        target = case.target if ctx.world_size > 1 and not over_gloo else NO_SLOWER
        met &= ratio >= target
        verdict = f"{target:.2f}x" if ratio >= target else f"**{target:.2f}x: MISSED**"
        say(f"| {case.name} | {medians} | {ratio:.2f}x ({low:.2f}-{high:.2f}) | {verdict} |")
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpu", action="store_true", help="put the models on CUDA devices, and reduce with NCCL")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=4, help="measuring time for each model")
    parser.add_argument("--no-shared-memory", action="store_true", help="use gloo, as between hosts")
    parser.add_argument("--only", default="", help="only the models whose names hold one of these, between commas")
    args = parser.parse_args()
    if args.gpu and not torch.cuda.is_available():
        parser.error("--gpu needs a CUDA device")
    options = {"device": None if args.gpu else "cpu", "shared_memory": not args.no_shared_memory}
    cases = GPU_CASES if args.gpu else CPU_CASES
    names = [case.name for case in cases if any(part.strip() in case.name for part in args.only.split(","))]
    if not names:
        parser.error(f"no model's name holds {args.only!r}")
    met = dp.testing.spawn(report, args.ranks, names, args.gpu, args.no_shared_memory, args.seconds, **options)
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
