"""Five failures that people hit with NCCL. Each case passes, and fails on the simulated GPU if its fix is taken out."""

import contextlib
import os
import re
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import dualplane as dp
from dualplane import _torch
from dualplane.collectives import transfers
from dualplane.collectives.reduce import reducer
from dualplane.collectives.reduce.arithmetic import Recipe
from dualplane.config import SIZES
from dualplane.ddp.buffers import Buffers
from dualplane.elastic.commit.saving import rescue
from dualplane.testing._processes import run_ranks
from dualplane.values.message import Message
from tests.support.gpu import faults
from tests.support.models import batch, check_training
from tests.support.setups import SETUPS, on, simulated
from tests.support.tensors import assert_same


def untrained(ctx):
    model = nn.Linear(4, 20).to(ctx.device)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "seen": torch.arange(100), "note": b""}


def train_a_step(ctx, state):
    state.model(torch.ones(4, device=ctx.device)).sum().backward()
    state.optimizer.step()
    state.seen *= 2
    state.note += b"x"


def restores_from_the_newest_rank(ctx):
    """After the restart, every rank but the last is on a new host, with nothing in its memory."""
    is_newest, launch = ctx.rank == ctx.world_size - 1, os.environ["DUALPLANE_LAUNCH"]
    old_host, new_host = f"{launch}-old{ctx.rank}", f"{launch}-new{ctx.rank}"
    try:
        with (
            patch.dict(os.environ, DUALPLANE_LAUNCH=old_host),
            contextlib.suppress(InterruptedError),
            contextlib.closing(ctx.split(0)) as job,
        ):
            before = dp.State(job, untrained(ctx))
            before.sync()
            for _ in range(2):
                train_a_step(ctx, before)
            before.commit()
            raise InterruptedError
        with patch.dict(os.environ, DUALPLANE_LAUNCH=old_host if is_newest else new_host), ctx.split(0) as job:
            after = dp.State(job, untrained(ctx))
            report = after.sync()
    finally:
        rescue.release(old_host)
        rescue.release(new_host)
    assert (report.source, report.commits) == ("memory" if is_newest else "peer", 1)
    assert_same([after.model.state_dict(), after.seen, after.note], [before.model.state_dict(), before.seen, b"xx"])
    assert_close(after.optimizer.state_dict()["state"], before.optimizer.state_dict()["state"], rtol=0, atol=0)


class Rotary(nn.Linear):
    def __init__(self, phase):
        super().__init__(4, 4, dtype=torch.float64)
        self.register_buffer("turns", torch.polar(torch.ones(2), torch.tensor([phase, 1.0])), persistent=False)

    def forward(self, x):
        return torch.view_as_real(torch.view_as_complex(super().forward(x).view(-1, 2, 2)) * self.turns)


def trains_a_rotary_encoder(ctx):
    model = Rotary(float(ctx.rank)).to(ctx.device)
    check_training(ctx, dp.DDP(ctx, model), lambda model, x, rank: model(x).square().mean(), steps=2, atol=1e-6, rtol=0)
    assert_same(model.turns, Rotary(float(ctx.rank)).turns.to(ctx.device))


def trains_complex_parameters(ctx):
    model = nn.Linear(4, 2, dtype=torch.complex128).to(ctx.device)
    check_training(ctx, dp.DDP(ctx, model), steps=2, dtype=torch.complex128)
    total = ctx.all_reduce(torch.tensor([1 + 2j], device=ctx.device), scale=ctx.rank + 0.5)
    assert total.tolist() == [(1 + 2j) * ctx.world_size**2 / 2]


class Standardizing(nn.Linear):
    def __init__(self):
        super().__init__(4, 2, dtype=torch.float64)
        self.register_buffer("is_trained", torch.tensor(False))
        self.register_buffer("means", torch.zeros(1))

    def forward(self, x):
        self.means, self.is_trained = x.mean(1), x.new_ones((), dtype=torch.bool)
        return super().forward(x)


def follows_reassigned_buffers(ctx):
    ddp = dp.DDP(ctx, Standardizing().to(ctx.device))
    for step in range(2):
        ddp(batch(ctx, step)[: 1 + (step + ctx.rank) % 3]).sum().backward()
        assert_same(ddp.module.means, batch(ctx, step, rank=0)[: 1 + step].mean(1))
        assert ddp.module.is_trained.item() is True
    ddp.zero_grad()
    check_training(ctx, ddp, steps=1)


def differentiates_through_transposes(ctx):
    rank, size = ctx.rank, ctx.world_size
    xs = [(torch.arange(192.0, device=ctx.device).view(12, 16) + peer).requires_grad_() for peer in range(size)]
    weight = torch.arange(192.0, device=ctx.device).view(12, 16) % 7
    gathered = dp.autograd.all_gather(ctx, xs[rank].t())
    assert_same([x.detach() for x in gathered], [x.detach().t() for x in xs])
    assert_same(torch.autograd.grad((sum(gathered).t() * weight).sum(), xs[rank])[0], weight * size)
    total = dp.autograd.reduce_scatter(ctx, xs)
    assert_same(total.detach(), xs[rank].detach() * size)
    grads = torch.autograd.grad(total.t(), xs, weight.t().contiguous() + rank)
    assert_same(list(grads), [weight + peer for peer in range(size)])


def send_cpu_tensors_over_nccl():
    """As a job with a single, NCCL, group does."""
    sort_by_plane = Message._sort_by_plane

    def take_one_plane(self):
        sort_by_plane(self)
        self.on_gpu = [*self.on_gpu, *self.on_cpu]
        self.on_cpu = []

    Message._sort_by_plane = take_one_plane
    SIZES.inline = 0  # nor does it have a handshake to carry small tensors


def broadcast_buffers_as_they_are():
    def follow(self, src):
        for buffer in self.current().values():
            self._ctx.data_group.broadcast(buffer, src)

    Buffers.follow = follow


def broadcast_non_persistent_buffers_too():
    broadcast_buffers_as_they_are()
    _torch.persistent_buffers = lambda owners: dict(owners[""].named_buffers())


def reduce_complex_as_it_is():
    Recipe.in_pairs = False
    reducer.NcclReducer._combine = lambda self, recipe, share, total, dst: self._nccl.reduce(
        total.copy_(share), "sum", dst
    )


def send_views_as_they_are():
    transfers.NcclTransfer._packed = lambda self, chunk: chunk.pieces[0][0]


CASES = [
    (restores_from_the_newest_rank, send_cpu_tensors_over_nccl, "must be CUDA and dense"),
    (trains_a_rotary_encoder, broadcast_non_persistent_buffers_too, "not supported.*complex64"),
    (trains_complex_parameters, reduce_complex_as_it_is, "not supported.*complex"),
    (follows_reassigned_buffers, broadcast_buffers_as_they_are, "launches differ"),
    (differentiates_through_transposes, send_views_as_they_are, "must be contiguous"),
]


@on("alone", "shm-2", "nccl-3")
@pytest.mark.parametrize("case", [case for case, _, _ in CASES])
def test_the_case_passes(ranks, case):
    ranks(case)


def without_the_fix(case, take_out):
    with dp.CommContext(**SETUPS["nccl-3"].prepare()) as ctx:
        take_out()
        case(ctx)


@simulated("the mistakes would hang a real one")
@pytest.mark.parametrize(("case", "take_out", "complaint"), CASES)
def test_the_case_fails_without_its_fix(case, take_out, complaint):
    errors = [str(outcome.error) for outcome in run_ranks(without_the_fix, 3, case, take_out)]
    assert any(re.search(complaint, text) for text in (*errors, *faults.take())), errors
