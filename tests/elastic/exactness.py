"""One check for any training set-up: a resume or a rollback at any step changes no bit of what follows."""

import random

import numpy as np
import torch
from torch import nn

import dualplane as dp
from dualplane.elastic.snapshot import raw_bytes

STEPS = 6


def mlp(width=8):
    return nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.2), nn.Linear(width, 2))


def trainer(model, optimizer, *after, batch=(6, 4), **items):
    """A set-up's items and its step. After the optimizer's, each of `after` is called with the step's number."""

    def step(number):
        inputs = torch.randn(batch).to(next(model.parameters()).dtype)

        def closure():
            optimizer.zero_grad()
            loss = (model(inputs).float() - 1).square().mean()
            loss.backward()
            return loss

        if isinstance(optimizer, torch.optim.LBFGS):
            loss = optimizer.step(closure)
        else:
            loss = closure()
            optimizer.step()
        seen = [call(number) for call in after]
        return [loss, *model.parameters(), *model.buffers(), [group["lr"] for group in optimizer.param_groups], seen]

    return {"model": model, "optimizer": optimizer, **items}, step


def bits(value):
    if isinstance(value, torch.Tensor):
        dense = value.dequantize() if type(value) not in (torch.Tensor, nn.Parameter) else value
        return value.dtype, value.shape, bytes(raw_bytes(dense))
    if isinstance(value, dict):
        return bits(list(value.values()))
    return [bits(one) for one in value] if isinstance(value, list | tuple) else value


def start(ctx, make, seed, directory=None):
    for reseed in (torch.manual_seed, random.seed, np.random.seed):
        reseed(seed)
    items, step = make()
    checkpoints = directory and dp.Checkpoints(directory, every=None)
    return dp.State(ctx, items, checkpoints=checkpoints), lambda number: bits(step(number))


def assert_exact(ctx, make, directory):
    """`make()` gives a State's items, and a function that takes one step and returns what shows of it."""
    _, step = start(ctx, make, 0)
    expected = [step(number) for number in range(STEPS)]
    assert expected[-1] != expected[-2]

    state, step = start(ctx, make, 0, directory)
    state.sync()
    paths = []
    for number in range(STEPS):
        assert step(number) == expected[number], f"step {number} under a State"
        step(number + 1)
        state.rollback()
        assert step(number) == expected[number], f"step {number} after a rollback"
        paths.append(state.save(f"step-{number}"))

    for done, path in enumerate(paths[:-1], start=1):
        state, step = start(ctx, make, done)  # Nothing that the new objects start with may matter.
        state.sync(start_from=path)
        for number in range(done, STEPS):
            assert step(number) == expected[number], f"step {number} after a resume at {done}"
