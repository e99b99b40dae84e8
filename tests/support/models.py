"""Small modules and one-process references for the DDP tests."""

from __future__ import annotations

import copy

import torch
from torch import nn
from torch.testing import assert_close


def mlp(ctx, *, norm=False, seed=0, dtype=torch.float64):
    torch.manual_seed(seed)
    middle = nn.BatchNorm1d(8) if norm else nn.Identity()
    return nn.Sequential(nn.Linear(4, 8), middle, nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)).to(
        ctx.device, dtype
    )


def batch(ctx, step=0, rank=None, dtype=torch.float64):
    """A batch that any rank can make for any other."""
    generator = torch.Generator().manual_seed(100 * step + (ctx.rank if rank is None else rank))
    return torch.randn(3, 4, dtype=dtype, generator=generator).to(ctx.device)


def squares(model, x, rank=None):
    return model(x).abs().square().mean()


def gradients(model):
    return [None if p.grad is None else p.grad.to_dense() for p in model.parameters()]


def descend(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter -= 0.1 * parameter.grad
    model.zero_grad()


def check_training(ctx, ddp, loss=squares, *, steps=3, dtype=torch.float64, run=None, **tolerances):
    """Train `ddp`, through `run` if given, and compare each step's gradients with one process's on the whole batch."""
    alone, ranks = copy.deepcopy(ddp.module), range(ctx.world_size)
    for step in range(steps):
        (sum(loss(alone, batch(ctx, step, rank, dtype), rank) for rank in ranks) / len(ranks)).backward()
        loss(ddp if run is None else run, batch(ctx, step, dtype=dtype), ctx.rank).backward()
        assert_close(gradients(ddp), gradients(alone), **tolerances)
        descend(ddp)
        descend(alone)


def check_equal_everywhere(ctx, value):
    first, *others = ctx.all_gather(value)
    for other in others:
        assert_close(other, first, rtol=0, atol=0)
