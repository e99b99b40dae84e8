"""The shared-memory ring's limits."""

import torch

import dualplane as dp
from dualplane.transport import shm


def sums_with_few_in_flight(ctx):
    shm._MOST_IN_FLIGHT = 2
    return [ctx.all_reduce(torch.ones(100_000)).unique().tolist() for _ in range(3)]


def test_a_host_may_have_more_ranks_than_one_reader_may_have_chunks_in_flight():
    assert dp.testing.spawn(sums_with_few_in_flight, 4, device="cpu", timeout=10) == [[[4.0]] * 3] * 4
