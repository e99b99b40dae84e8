"""Where a rank listens for its liveness links, and whom they join."""

import pytest

import dualplane as dp
from dualplane.errors import UsageError
from dualplane.health import liveness
from tests.support.failures import assert_blames, caught


def test_an_unknown_interface_is_named(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "nowhere0")
    assert_blames(caught(dp.CommContext), UsageError, [], "'nowhere0'", "lo")


@pytest.mark.parametrize("size", [2, 5, 9, 10, 33, 1000])
def test_liveness_links_are_mutual_few_and_reach_everybody_past_a_dead_rank(size):
    graph = [liveness.neighbours(rank, size) for rank in range(size)]
    assert all(rank in graph[peer] and peer != rank for rank in range(size) for peer in graph[rank])
    assert len(graph[0]) <= 2 * size.bit_length() + 2
    reached = {0}
    for _ in range(size.bit_length()):
        reached |= {peer for rank in reached for peer in graph[rank] if peer != 1}
    assert len(reached) == size - 1
