"""Buffers under dp.DDP: persistent ones follow rank 0, and the others stay as each rank has them."""

from __future__ import annotations

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import dualplane as dp
from tests.support.models import batch, check_equal_everywhere, check_training, descend, mlp, squares


class Rotary(nn.Module):
    """Turns pairs of features by an angle that grows with position. Its table grows with the longest input so far."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(4, 4)
        self.register_buffer("turns", self.table(1), persistent=False)

    @staticmethod
    def table(length):
        return torch.polar(torch.ones(length, 2), torch.outer(torch.arange(length), torch.tensor([1.0, 0.01])))

    def forward(self, x):
        if len(x) > len(self.turns):
            self.turns = self.table(len(x)).to(x.device)
        pairs = torch.view_as_complex(self.project(x).view(-1, 2, 2))
        return torch.view_as_real(pairs * self.turns[: len(x)]).flatten(1) + x


def rotary_encoder(ctx):
    """A founding case. The table is complex64, and grows to 3 rows on rank 0 and to 2 on rank 1."""
    model = Rotary().to(ctx.device)
    model.turns.mul_(ctx.rank + 1)
    ddp = dp.DDP(ctx, model)
    assert model.turns.tolist() == [[ctx.rank + 1] * 2]
    check_training(ctx, ddp, lambda model, x, rank: squares(model, x[: 3 - rank]), dtype=torch.float32)
    assert_close(model.turns.cpu(), Rotary.table(3 - ctx.rank), rtol=0, atol=0)


def test_a_non_persistent_buffer_is_left_alone():
    dp.testing.spawn(rotary_encoder, 2)


class Rescale(nn.Module):
    """Keeps a bool buffer, and gives the others a new shape in each training forward."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 2)
        self.register_buffer("trained", torch.tensor(False))
        self.register_buffer("last", torch.zeros(1))
        self.register_buffer("spread", None)

    def forward(self, x):
        if self.training:
            self.last, self.spread, self.trained = x, x.std(0, keepdim=True), torch.tensor(True, device=x.device)
        return self.linear(x) / self.spread[:, :2]


def reassigned_buffers(ctx):
    """A founding case."""
    model = Rescale().to(ctx.device, torch.float64)
    ddp = dp.DDP(ctx, model)
    check_training(ctx, ddp, lambda model, x, rank: squares(model, x[rank:]) + squares(model, 2 * x[rank:]))
    assert model.trained.item() is True
    assert_close(model.last, 2 * batch(ctx, 2, rank=0), rtol=0, atol=0)
    check_equal_everywhere(ctx, ddp.state_dict())

    x = batch(ctx, 7)
    squares(ddp, x).backward()
    assert_close(x, batch(ctx, 7), rtol=0, atol=0)  # the buffer was this very tensor
    assert_close(model.last, batch(ctx, 7, rank=0), rtol=0, atol=0)


def test_buffers_that_forward_reassigns():
    dp.testing.spawn(reassigned_buffers, 2)


class Standardized(nn.Module):
    def __init__(self, transform):
        super().__init__()
        self.linear, self.transform = nn.Linear(4, 4), transform

    def forward(self, x):
        return self.linear(self.transform(x)[0])


def _botorch(ctx):
    from botorch.models.transforms import Standardize

    ddp = dp.DDP(ctx, Standardized(Standardize(m=4)).to(ctx.device, torch.float64))
    check_training(ctx, ddp)
    transform = ddp.module.transform
    assert transform._is_trained.dtype == torch.bool
    assert_close(transform.means, batch(ctx, 2, rank=0).mean(0, keepdim=True))
    check_equal_everywhere(ctx, ddp.state_dict())


def test_botorch_standardize():
    pytest.importorskip("botorch")
    dp.testing.spawn(_botorch, 2)


def odd_buffers(ctx, seed):
    base = torch.arange(1.0, 7.0, device=ctx.device).view(2, 3) + seed
    tied = base.clone()
    dtypes = (torch.int16, torch.uint16, torch.uint32, torch.bfloat16, torch.float8_e4m3fn, torch.complex64)
    return {
        **{str(dtype).replace("torch.", "as_"): base.to(dtype) for dtype in dtypes},
        "flags": base % 2 == 0,
        "sparse": (base * (base % 2)).to_sparse(),
        "csr": (base * (base % 2)).to_sparse_csr(),
        "expanded": base[:1].clone().expand(4, 3),
        "expanded_on_some": base.clone() if seed % 2 == 0 else base[:1].clone().expand(2, 3),
        "conj": (base * (1 + 1j)).conj(),
        "neg": (base * (1 + 1j)).conj().imag,
        "transposed": base.clone().t(),
        "column": base.clone()[:, 0],
        "on_cpu": base.to("cpu", copy=True),
        "ragged": base.flatten()[: seed % 2].clone(),
        "retyped": base.to(torch.float64 if seed % 2 else torch.int32),
        "sometimes": base.clone() if seed % 2 else None,
        "tied_a": tied,
        "tied_b": tied if seed % 2 else -tied,
    }


def _odd(ctx):
    def check(buffers, seed):
        for name, expected in odd_buffers(ctx, seed).items():
            got = buffers[name]
            assert (got is None) == (expected is None), name
            if got is not None:
                assert (got.dtype, got.layout, got.device) == (expected.dtype, expected.layout, expected.device), name
                assert got.to_dense().cpu().tolist() == expected.to_dense().cpu().tolist(), name

    model, seen = mlp(ctx), {}
    for name, buffer in odd_buffers(ctx, ctx.rank).items():
        model.register_buffer(name, buffer)
    model.register_forward_pre_hook(lambda module, _: seen.update(module._buffers))
    kept = model.as_int16, model.transposed, model.conj
    ddp = dp.DDP(ctx, model)
    check(model._buffers, 0)
    assert all(a is b for a, b in zip(kept, (model.as_int16, model.transposed, model.conj), strict=True))

    for name, buffer in odd_buffers(ctx, 3 + ctx.rank).items():
        setattr(model, name, buffer)
    loss = squares(ddp, batch(ctx))
    check(seen, 3)
    loss.backward()
    check(model._buffers, 3)


def test_buffers_of_any_dtype_layout_or_shape():
    dp.testing.spawn(_odd, 2)


def _written_between_steps(ctx):
    model, seen = mlp(ctx), []
    model.register_buffer("level", torch.zeros(1, device=ctx.device))
    model.register_forward_pre_hook(lambda module, _: seen.append(module.level.item()))
    ddp = dp.DDP(ctx, model)
    for writer in (0, 1, None):
        if ctx.rank == writer:
            model.level.add_(5)
        squares(ddp, batch(ctx)).backward()
    assert seen == [5, 5, 5]

    if ctx.rank == 0:
        model[0].register_buffer("late", torch.ones(2, device=ctx.device))
    squares(ddp, batch(ctx)).backward()
    assert model.state_dict()["0.late"].tolist() == [1, 1]


def test_forward_sees_what_rank_0_wrote_between_steps():
    dp.testing.spawn(_written_between_steps, 2)


def _batch_norm(ctx):
    ddp, alone = dp.DDP(ctx, mlp(ctx, norm=True)), mlp(ctx, norm=True)
    mean = ddp.module[1].running_mean
    check_training(ctx, ddp, lambda model, x, rank: (model(x) + model(2 * x)).square().mean(), steps=1)
    alone(batch(ctx, rank=0))
    alone(2 * batch(ctx, rank=0))
    assert ddp.module[1].running_mean is mean
    assert_close(list(ddp.buffers()), list(alone.buffers()))

    ddp.module[1].eval()  # its backward now needs the running statistics
    check_training(ctx, ddp, lambda model, x, rank: (model(x) + model(2 * x)).square().mean())


def test_two_forwards_with_batch_norm():
    dp.testing.spawn(_batch_norm, 2)


def _uneven_evaluation(ctx):
    ddp = dp.DDP(ctx, mlp(ctx, norm=True))
    for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        check_training(ctx, ddp.train(), steps=2)
        ddp.eval()
        with mode():
            for step in range(2 * ctx.rank):
                ddp(batch(ctx, step))
        check_equal_everywhere(ctx, ddp.state_dict())

    with torch.no_grad():
        for step in range(ctx.rank):  # eval() was forgotten, so the statistics drift apart
            ddp.train()(batch(ctx, step))
    check_training(ctx, ddp.train(), steps=1)
    check_equal_everywhere(ctx, ddp.state_dict())

    ddp(batch(ctx))  # a training forward with no backward
    with torch.no_grad():
        check_equal_everywhere(ctx, ddp.eval()(batch(ctx, rank=0)))


def test_evaluation_with_uneven_batches_uses_rank_0s_buffers():
    dp.testing.spawn(_uneven_evaluation, 3)


def _opting_out(ctx):
    def build():
        model = mlp(ctx, norm=True, seed=ctx.rank)
        model[1].running_var.fill_(ctx.rank + 1)
        return model

    local = dp.DDP(ctx, build(), broadcast_buffers=False)
    assert local.module[1].running_var[0] == ctx.rank + 1

    model = build()
    dp.DDP._set_params_and_buffers_to_ignore_for_model(model, ["1.running_mean", "0.bias"])
    ignoring = dp.DDP(ctx, model)
    assert model[1].running_var[0] == 1
    assert_close(model[0].bias, build()[0].bias)

    for ddp in (local, ignoring):
        squares(ddp, batch(ctx)).backward()
        descend(ddp)
        assert not torch.equal(*ctx.all_gather(ddp.module[1].running_mean))


def test_buffers_can_be_kept_local():
    dp.testing.spawn(_opting_out, 2)


def _restored(ctx):
    def build():
        ddp = dp.DDP(ctx, Rescale().to(ctx.device, torch.float64))
        return ddp, dp.State(ctx, {"model": ddp})

    ddp, state = build()
    state.sync()
    squares(ddp, batch(ctx)).backward()
    ddp.zero_grad()  # or the commit would keep them
    state.commit()
    squares(ddp, batch(ctx, 1)[:2]).backward()
    state.rollback()
    assert_close(ddp.module.last, batch(ctx, rank=0), rtol=0, atol=0)
    check_training(ctx, ddp)


def test_state_restores_resized_buffers():
    dp.testing.spawn(_restored, 2)
