"""Tensors with no address: autograd's symbolic zeros are values like any other, and a freed storage is an error."""

import pytest
import torch
from torch import nn

import dualplane as dp
from dualplane.config import SIZES
from tests.support.setups import on
from tests.support.tensors import assert_same

SETUPS = on("alone", "shm-pair", "gloo-2")


def symbolic_zeros(count):
    x = torch.ones(count, requires_grad=True)
    [zeros] = torch.autograd.grad(x.sgn().sum(), x)
    assert zeros.data_ptr() == 0
    return zeros


def freed(count):
    whole = torch.ones(count + 10)
    view = whole[10:]
    whole.untyped_storage().resize_(0)
    return view


def zeros_travel(ctx):
    for count in (4, 2000):
        expected = torch.zeros(count)
        for zeros in (symbolic_zeros(count), symbolic_zeros(count + 10)[10:]):
            assert_same(ctx.all_gather(zeros)[0], expected)
            assert_same(ctx.all_reduce(zeros if ctx.rank else expected + 1), expected + 1)
            assert_same(ctx.all_reduce(zeros), expected)
        first, second = ctx.all_gather([symbolic_zeros(count), symbolic_zeros(count)])[-1]
        assert_same([first.add_(1), second], [expected + 1, expected])
        x = torch.ones(count, requires_grad=True)
        dp.autograd.all_reduce(ctx, x).sgn().sum().backward()
        assert_same(x.grad, expected)


@SETUPS
def test_symbolic_zeros_arrive_as_zeros_of_their_own(ranks):
    ranks(zeros_travel)


def refusals(ctx):
    ones, is_last = torch.ones(2000), ctx.rank == ctx.world_size - 1
    for call in (ctx.all_gather, ctx.all_reduce):
        for wrap in (lambda tensor: tensor, lambda tensor: {"w": tensor}):
            with pytest.raises(dp.EncodeError, match="storage has been freed"):
                call(wrap(freed(2000) if is_last else ones))
    for make in (freed, symbolic_zeros):
        for call in (ctx.broadcast, ctx.all_reduce):
            with pytest.raises(dp.MismatchError, match="no memory"):
                call(ones, out=make(2000) if is_last else torch.empty(2000))
    assert ctx.all_reduce(1) == ctx.world_size


@SETUPS
def test_a_freed_tensor_or_an_out_with_no_memory_is_refused_on_every_rank(ranks):
    ranks(refusals)


class Signs(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2000))

    def forward(self, only_signs):
        return (self.weight.sgn() if only_signs else self.weight).sum()


def zero_gradient_on_one_rank(ctx):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SIZES, "write_back", 0)
        ddp = dp.DDP(ctx, Signs())
        for step in range(3):
            ddp.zero_grad()
            ddp(step > 0 and ctx.rank == 0).backward()
            assert_same(ddp.module.weight.grad, torch.full((2000,), 0.5 if step else 1.0))


@on("shm-pair")
def test_ddp_writes_back_to_a_gradient_that_is_a_symbolic_zero_on_one_rank(ranks):
    ranks(zero_gradient_on_one_rank)
