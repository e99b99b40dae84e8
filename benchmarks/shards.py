"""What `replicate_shards` adds to an FSDP2 step that commits, as a ratio to replicate_shards=False in the same run.

    python benchmarks/shards.py [--ranks 2] [--width 1024] [--batch 64 1024] [--turns 7]

Each rank stands for a host: it has commit memory of its own, and its copies go over loopback gloo. Here both ends of
a copy use the cores that train, so leave the machine idle. A turn ends once its last copy has arrived.
"""

from __future__ import annotations

import argparse
import os
import statistics
import time

import torch
from harness import format_seconds
from torch import nn

import dualplane as dp
from dualplane.elastic.commit.memory import segments
from dualplane.elastic.commit.saving import rescue
from dualplane.elastic.state import runtime_of
from dualplane.system import lifetime
from dualplane.testing._processes import run_ranks

LAYERS = 4
STEPS = 10  # in a turn
WARM_UP_TURNS = 1


class Training:
    """A sharded MLP with AdamW, and its State."""

    def __init__(self, ctx: dp.CommContext, width: int, *, replicate_shards: bool) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh("cpu", (ctx.world_size,))
        self.ctx = ctx
        self.model = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.ReLU()) for _ in range(LAYERS)))
        for module in (*self.model, self.model):
            fully_shard(module, mesh=mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        items = {"model" if replicate_shards else "plain": self.model, "optimizer": self.optimizer}
        self.state = dp.State(ctx, items, replicate_shards=replicate_shards)
        self.state.sync()
        self.mirror = runtime_of(self.state).committer.mirror
        self.lags: list[int] = []

    def turn(self, inputs: torch.Tensor) -> float:
        """Seconds a step, on the slowest rank."""
        self.ctx.barrier()
        start = time.perf_counter()
        for _ in range(STEPS):
            self.model(inputs).square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.state.commit()
            self.lags.append(self.mirror.lag() or 0)
        while not self.mirror.report():
            time.sleep(0.001)
        return self.ctx.all_reduce(time.perf_counter() - start, op="max") / STEPS

    def memory(self) -> int:
        self.ctx.barrier()
        return sum(segments.find(path).nbytes for path in runtime_of(self.state).home.glob("*.data"))


def measure(launch: str, width: int, batch: int, turns: int) -> str:
    os.environ["DUALPLANE_LAUNCH"] = f"{launch}-{os.environ['RANK']}"
    with dp.CommContext(device="cpu", shared_memory=False) as ctx:
        plain = Training(ctx, width, replicate_shards=False)
        copied = Training(ctx, width, replicate_shards=True)
        inputs = torch.randn(batch, width)
        seconds: dict[Training, list[float]] = {plain: [], copied: []}
        for turn in range(-WARM_UP_TURNS, turns):
            for training in (plain, copied) if turn % 2 else (copied, plain):
                seconds[training].append(training.turn(inputs))
        without, with_copies = (seconds[one][WARM_UP_TURNS:] for one in (plain, copied))
        ratios = [ours / theirs for ours, theirs in zip(with_copies, without, strict=True)]
        low, ratio, high = statistics.quantiles(ratios, n=4, method="inclusive")
        cells = [
            f"{batch:,}",
            f"{plain.memory() / 2e6:.0f} MB",
            format_seconds(statistics.median(without)),
            format_seconds(statistics.median(with_copies)),
            f"{ratio:.2f}x ({low:.2f}-{high:.2f})",
            str(ctx.all_reduce(max(copied.lags[WARM_UP_TURNS * STEPS :]), op="max")),
            f"{copied.memory() / plain.memory():.2f}x",
        ]
        return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--batch", type=int, nargs="+", default=[64, 1024], help="samples a rank; one row for each")
    parser.add_argument("--turns", type=int, default=7)
    args = parser.parse_args()
    print("| batch | shards a host | step without | step with | ratio (quartiles) | most lag | commit memory |")
    print(f"|{'--:|' * 7}")
    launch = lifetime.launch_name(os.getpid())
    for batch in args.batch:
        outcomes = run_ranks(measure, args.ranks, launch, args.width, batch, args.turns)
        for rank in range(args.ranks):
            rescue.release(f"{launch}-{rank}")
        for outcome in outcomes:
            if outcome.error:
                raise outcome.error
        print(outcomes[0].result, flush=True)


if __name__ == "__main__":
    main()
