"""The tree along which ranks agree and reduce: the ranks of a host first, then groups of hosts."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import NamedTuple


class TreeLevel(NamedTuple):
    """The ranks that exchange data in one step. The first leads, and goes on to the next level for all of them."""

    members: tuple[int, ...]
    bounds: tuple[int, ...]  # member i speaks for the places bounds[i] <= place < bounds[i + 1]

    def speaker_for(self, place: int) -> int | None:
        index = bisect.bisect_right(self.bounds, place) - 1
        return self.members[index] if 0 <= index < len(self.members) else None


class RankTree:
    """The whole tree. A rank's place is its index when ranks are listed host by host."""

    def __init__(self, hosts: Sequence[Sequence[int]], fan_out: int) -> None:
        self.hosts = tuple(map(tuple, hosts))
        order = [rank for host in self.hosts for rank in host]
        self.place = {rank: place for place, rank in enumerate(order)}
        self.host_of = {rank: index for index, host in enumerate(self.hosts) for rank in host}
        self.levels_of: dict[int, list[TreeLevel]] = {rank: [] for rank in order}
        groups = list(self.hosts)
        while True:
            ends = [self.place[group[0]] for group in groups[1:]] + [len(order)]
            for group, end in zip(groups, ends, strict=True):
                level = TreeLevel(group, (*(self.place[rank] for rank in group), end))
                if len(group) > 1 or len(groups) == 1:
                    for rank in group:
                        self.levels_of[rank].append(level)
            if len(groups) == 1:
                self.top = level
                return
            leaders = tuple(group[0] for group in groups)
            groups = [leaders[start : start + fan_out] for start in range(0, len(leaders), fan_out)]


class Topology:
    """The tree as one rank sees it."""

    def __init__(self, tree: RankTree, rank: int) -> None:
        self.tree = tree
        self.rank = rank
        self.size = len(tree.place)
        *self.led, self.highest = tree.levels_of[rank]  # the levels that this rank leads, and the one where it stops
        self.parent = None if self.highest is tree.top else self.highest.members[0]
        self.equals = [] if self.parent is not None else [peer for peer in self.highest.members if peer != rank]
        self.is_flat = len(tree.top.members) == self.size

    def toward(self, rank: int) -> int:
        """The neighbour in the tree that is closest to `rank`; this rank if it is `rank`."""
        place = self.tree.place[rank]
        for level in self.led:
            if (speaker := level.speaker_for(place)) is not None:
                return speaker
        if self.parent is not None:
            return self.rank if rank == self.rank else self.parent
        return self.highest.members[bisect.bisect_right(self.highest.bounds, place) - 1]

    def relay(self, src: int, chunks: int) -> tuple[int | None, list[int]]:
        """Whom this rank gets a stream from `src` from, and passes it on to. It enters each host once.

        A long stream goes down a chain of hosts, so that no link carries it twice; a short one down a binary tree.
        """
        hosts = self.tree.hosts
        host_of = self.tree.host_of
        count = len(hosts)
        arity = 1 if chunks >= count else 2

        def gateway(step: int) -> int:
            return hosts[(host_of[src] + step) % count][0] if step else src

        step = (host_of[self.rank] - host_of[src]) % count
        if self.rank != gateway(step):
            return gateway(step), []
        remote = [gateway(child) for child in range(step * arity + 1, min((step + 1) * arity + 1, count))]
        local = [rank for rank in hosts[host_of[self.rank]] if rank != self.rank]
        return (gateway((step - 1) // arity) if step else None), remote + local
