"""The Communicator's whole calls, on plain tensors."""

import pytest
import torch

import dualplane as dp
from dualplane.collectives.reduce.plans import ReducedValue, plan_for
from dualplane.context import communicator_of
from tests.support.setups import on
from tests.support.tensors import assert_same

SETUPS = ("alone", "shm-3", "gloo-2", "nccl-2", "staged-2")


def reduces_in_place(ctx):
    comm, size = communicator_of(ctx), ctx.world_size
    for count in (0, 3, 400):  # in the handshake, and streamed
        for dtype in (torch.float32, torch.bfloat16, torch.int16, torch.complex64):
            share = (torch.arange(count * 2, device=ctx.device) % 7).to(dtype).view(count, 2)
            whole, columns = share.clone(), share.clone()
            comm.all_reduce(whole, "sum")
            comm.all_reduce(columns[:, 1], "sum", async_op=True).wait()
            assert_same(whole, share * size)
            assert_same(columns, torch.stack([share[:, 0], share[:, 1] * size], 1))


@on(*SETUPS)
def test_a_tensor_is_reduced_in_place_whatever_its_strides(ranks):
    ranks(reduces_in_place)


def test_a_plan_does_not_depend_on_which_of_two_equal_shapes_a_rank_met_first():
    def digest(shape):
        return plan_for.__wrapped__(
            (ReducedValue(b"", 1, None),), ((torch.float32, shape, False),), "sum", False, ()
        ).digest

    assert digest(torch.Size([3])) == digest((3,)) != digest((4,))


def refuses_on_every_rank(ctx):
    comm, last = communicator_of(ctx), ctx.world_size - 1
    for tensor, op, kind, complaint in [
        (torch.ones(1).expand(4), "sum", dp.MismatchError, "share memory"),
        (torch.ones(4).to_sparse(), "sum", dp.EncodeError, "only a dense tensor"),
        (torch.ones(4, device="meta"), "sum", dp.EncodeError, "only a dense tensor"),
        (torch.ones(4, dtype=torch.int32), "mean", dp.MismatchError, "cannot be made in place"),
        (torch.ones(4, dtype=torch.complex64), "max", dp.EncodeError, "no order"),
        (torch.ones(4), "xor", dp.MismatchError, "is not one of"),
        (torch.ones(5), "sum", dp.MismatchError, r"float32\[5\]"),
    ]:
        good = torch.ones(4)
        with pytest.raises(kind, match=complaint):
            comm.all_reduce(*((tensor, op) if ctx.rank == last else (good, "sum")))
        assert_same(good, torch.ones(4))


@on("shm-3")
def test_what_one_rank_cannot_reduce_in_place_is_refused_on_all(ranks):
    ranks(refuses_on_every_rank)


def carries_a_flag(ctx):
    comm = communicator_of(ctx)
    assert not comm.barrier()
    assert comm.barrier(flag=ctx.rank == 1)
    with pytest.raises(dp.MismatchError, match=r"barrier\(\) after 1"):
        comm.barrier(detail=f" after {ctx.rank}")


@on("shm-3", "three-levels")
def test_a_barrier_carries_a_flag_and_compares_its_detail(ranks):
    ranks(carries_a_flag)
