"""`group=` with one dimension of a DeviceMesh."""

from __future__ import annotations

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import dualplane as dp
from dualplane.testing._processes import run_ranks
from tests.support.models import check_training, mlp

pytestmark = pytest.mark.long


def _on_a_mesh():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))
    seen = {}
    if rank in (1, 3):  # ranks 0 and 2 make no call, and wait in the barrier below
        with dp.CommContext(group=mesh.get_group("data"), device="cpu") as ctx:
            seen["data"] = ctx.rank, ctx.all_gather(rank), ctx.broadcast(rank, src=1)
            check_training(ctx, dp.DDP(ctx, mlp(ctx, norm=True, seed=rank)))
    dist.barrier()
    with dp.CommContext(group=mesh["model"].get_group(), device="cpu") as ctx:
        seen["model"] = ctx.rank, ctx.all_gather(rank)
    total = torch.tensor(rank)
    for dimension in ("data", "model"):
        dist.all_reduce(total, group=mesh.get_group(dimension))
    dist.destroy_process_group()
    return seen, total.item()


def test_one_dimension_needs_no_call_from_the_other_ranks():
    outcomes = run_ranks(_on_a_mesh, 4)
    assert [outcome.error for outcome in outcomes] == [None] * 4
    assert [outcome.result for outcome in outcomes] == [
        ({"model": (0, [0, 1])}, 6),
        ({"data": (0, [1, 3], 3), "model": (1, [0, 1])}, 6),
        ({"model": (0, [2, 3])}, 6),
        ({"data": (1, [1, 3], 3), "model": (1, [2, 3])}, 6),
    ]
