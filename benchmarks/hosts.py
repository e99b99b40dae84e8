"""4 hosts of 2 ranks in network namespaces, beside stock torch, with and without link delay. Needs root.

    python benchmarks/hosts.py [--turns 5]

The delay is 1 ms on each host's link, so 2 ms from host to host. It needs vde-switch and vde-wirefilter.
"""

from __future__ import annotations

import argparse
import copy
import os
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from ddp import mlp
from harness import Entry, Result, contest, table_head, table_row
from workloads import metrics, same_tensors, state_dict, stock_all_gather, stock_broadcast

import dualplane as dp
from dualplane.testing._processes import run_ranks

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.support.hosts import Host, Network


def backward(model: torch.nn.Module) -> Callable[[], torch.Tensor]:
    """Every rank has the same batch, so the mean gradient is one process's."""

    def run() -> torch.Tensor:
        model.zero_grad()
        model(torch.ones(1, 512)).square().mean().backward()
        return next(model.parameters()).grad

    return run


def measure(hosts: list[Host], turns: int) -> list[str]:
    host = hosts[int(os.environ["RANK"]) // 2]
    host.enter()
    os.environ.update(MASTER_ADDR=hosts[0].address, MASTER_PORT="29500", TORCHELASTIC_USE_AGENT_STORE="False")
    with dp.CommContext(device="cpu") as ctx:
        mine, everyones = metrics(ctx.rank), [metrics(rank) for rank in range(ctx.world_size)]
        state, ones = state_dict(16, 65536), torch.ones(1 << 20)

        def stock_max() -> torch.Tensor:
            dist.all_reduce(ones, dist.ReduceOp.MAX)
            return ones

        torch.manual_seed(0)
        module = mlp(512, 4)()
        steps = [
            backward(dp.DDP(ctx, copy.deepcopy(module))),
            backward(torch.nn.parallel.DistributedDataParallel(copy.deepcopy(module))),
        ]
        gradient = backward(module)()
        for step in steps * 2:  # buckets are laid out anew after the first
            step()
        work = {
            "all_gather of a 5-key dict": (
                lambda: ctx.all_gather(mine),
                lambda: stock_all_gather(mine),
                everyones.__eq__,
            ),
            "broadcast of it": (lambda: ctx.broadcast(mine), lambda: stock_broadcast(mine), metrics(0).__eq__),
            "broadcast of 4 MB in 16 tensors": (
                lambda: ctx.broadcast(state),
                lambda: stock_broadcast(state),
                same_tensors(state),
            ),
            "all_reduce of 4 MB": (
                lambda: ctx.all_reduce(ones, op="max", out=ones),
                stock_max,
                lambda got: bool((got == 1).all()),
            ),
            "DDP's forward and backward, 4 MB MLP": (*steps, lambda got: torch.allclose(got, gradient, rtol=1e-4)),
        }
        lines = [table_head(["stock"])]
        for name, (ours, stock, check) in work.items():
            seconds = contest(ctx, {"dualplane": Entry(ours, check), "stock": Entry(stock, check)}, turns)
            lines.append(table_row(Result(name, seconds, {"stock": 1}), ["stock"]))
        lines.append("")
        for name, broadcast in {"dualplane": ctx.broadcast, "stock": stock_broadcast}.items():
            ctx.barrier()
            before = sum(host.traffic().received for host in hosts)
            ctx.barrier()
            broadcast(state)
            ctx.barrier()
            crossed = sum(host.traffic().received for host in hosts) - before
            lines.append(f"{name}: the 4 MB broadcast crosses the network {crossed / (4 << 20):.1f} times")
        return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()
    for delay in (0, 1):
        with Network(4, delay_ms=delay) as network:
            outcomes = run_ranks(measure, 8, network.hosts, args.turns)
        for outcome in outcomes:
            if outcome.error:
                raise outcome.error
        print(f"With {delay} ms of link delay\n", *outcomes[0].result, "", sep="\n")


if __name__ == "__main__":
    main()
