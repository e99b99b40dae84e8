"""Who gets whose shards, on hosts of any sizes."""

import itertools
from collections import Counter

from dualplane.elastic.commit.mirror.placement import to_other_hosts, to_staying_hosts


def _layouts():
    """Up to four hosts of up to four ranks, numbered host by host and in turns."""
    for count in (2, 3, 4):
        for sizes in itertools.product((1, 2, 4), repeat=count):
            blocks = [host for host, size in enumerate(sizes) for _ in range(size)]
            turns = [host for turn in range(4) for host, size in enumerate(sizes) if turn < size]
            for places in (blocks, turns):
                yield places, [[rank for rank, at in enumerate(places) if at == host] for host in range(count)]


def test_every_part_goes_to_another_host_and_a_rank_gets_one_where_that_can_be():
    for places, hosts in _layouts():
        shipments = to_other_hosts([[str(rank)] for rank in range(len(places))], hosts)
        assert sorted((one.source, one.key) for one in shipments) == [(rank, str(rank)) for rank in range(len(places))]
        assert all(places[one.source] != places[one.target] for one in shipments)
        largest = max(map(len, hosts))
        assert max(Counter(one.target for one in shipments).values()) == -(-largest // (len(places) - largest)), hosts


def test_a_part_that_two_hosts_have_stays_where_it_is():
    assert to_other_hosts([["x"], ["y"], ["x"], ["y"]], [[0, 1], [2, 3]]) == []
    assert to_other_hosts([["x"], ["x"], []], [[0, 1], [2]]) == [(1, 2, "x")]


def test_leaving_hosts_send_only_what_no_other_has():
    stock = [["a", "d"], ["b", "a"], ["c", "b"], ["d", "c"]]
    hosts = [[0], [1], [2], [3]]
    assert to_staying_hosts(stock, hosts, {1}) == []
    assert to_staying_hosts(stock, hosts, {1, 2}) == [(1, 0, "b")]
    assert {(one.target, one.key) for one in to_staying_hosts(stock, hosts, {0, 1, 2})} == {(3, "a"), (3, "b")}
