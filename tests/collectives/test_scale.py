"""What the algorithms cost in worlds too large to start, counted over an in-process transport."""

import pytest
import torch

import dualplane as dp
from dualplane.config import SIZES
from dualplane.values import deliveries, reductions
from tests.support.simulation import simulate

LARGE = 100_000  # bytes: too many for the handshake


def part(seed):
    return torch.full((LARGE,), seed, dtype=torch.uint8)


@pytest.mark.parametrize(("size", "hops"), [(8, 0), (64, 1), (65, 3), (512, 3), (1024, 5)])
def test_a_handshake_takes_logarithmic_hops_and_frames_of_one_size(size, hops):
    results, traffic = simulate(lambda comm, codec: deliveries.barrier(comm), size)
    assert results == [None] * size
    assert max(rank.hops for rank in traffic) <= hops
    assert sum(rank.received_bytes for rank in traffic) == 9 * sum(rank.messages for rank in traffic)
    assert max(rank.messages for rank in traffic) <= 7 * (hops // 2 + 2)


def test_a_small_reduction_is_merged_on_its_way():
    results, traffic = simulate(
        lambda comm, codec: reductions.all_reduce(comm, codec, {"n": comm.rank}, "sum", None, None), 600
    )
    assert results == [{"n": sum(range(600))}] * 600
    assert all(rank.network_bytes <= 64 * rank.network_messages for rank in traffic)


@pytest.mark.parametrize("nbytes", [10_000, LARGE])
@pytest.mark.parametrize("src", [0, 77])
def test_a_broadcast_enters_each_host_once(src, nbytes):
    value = torch.arange(nbytes, dtype=torch.uint8)
    results, traffic = simulate(lambda comm, codec: deliveries.broadcast(comm, codec, value, src, None), 100)
    assert all(torch.equal(result, value) for result in results)
    assert sum(rank.network_bytes for rank in traffic) // nbytes == 12


def test_gather_scatter_and_all_to_all_send_each_rank_only_its_part():
    size = 20
    results, traffic = simulate(lambda comm, codec: deliveries.gather(comm, codec, part(comm.rank), 9), size, 2)
    assert [int(tensor[-1]) for tensor in results[9]] == list(range(size))
    assert [rank.received_bytes // LARGE for rank in traffic] == [19 * (rank == 9) for rank in range(size)]

    results, traffic = simulate(
        lambda comm, codec: deliveries.scatter(comm, codec, [part(rank) for rank in range(size)], 9), size, 2
    )
    assert [int(tensor[-1]) for tensor in results] == list(range(size))
    assert [rank.received_bytes // LARGE for rank in traffic] == [rank != 9 for rank in range(size)]

    results, traffic = simulate(
        lambda comm, codec: deliveries.all_to_all(comm, codec, [part(comm.rank)] * size), size, 2
    )
    assert all([int(tensor[-1]) for tensor in result] == list(range(size)) for result in results)
    assert [rank.received_bytes // LARGE for rank in traffic] == [19] * size


def test_a_large_all_to_all_goes_round_the_tree():
    size = SIZES.fan_out**2 + 6
    results, traffic = simulate(
        lambda comm, codec: deliveries.all_to_all(comm, codec, [[comm.rank, to] for to in range(size)]), size
    )
    assert results == [[[src, rank] for src in range(size)] for rank in range(size)]
    assert max(rank.received_bytes for rank in traffic) < 10 * size


def test_one_dissenter_among_a_thousand_is_named_in_a_short_message():
    def call(comm, codec):
        return reductions.all_reduce(comm, codec, {"loss": torch.ones(6 if comm.rank == 613 else 8)}, "sum", None, None)

    errors, _ = simulate(call, 1000)
    assert {(type(error), error.ranks, str(error)) for error in errors} == {(dp.MismatchError, (613,), str(errors[0]))}
    assert "ranks 0-612, 614-999" in str(errors[0]) and len(str(errors[0])) < 400
