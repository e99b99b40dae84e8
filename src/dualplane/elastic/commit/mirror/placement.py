"""Which shards are copied, and to which ranks. Every rank works the same answer out from the same facts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import xxhash

from dualplane.elastic.snapshot import Entry

Stock = Sequence[Sequence[str]]  # By rank: the keys of the parts that it holds of one commit.
Hosts = Sequence[Sequence[int]]


class Shipment(NamedTuple):
    """One part of a commit that one rank sends to another."""

    source: int
    target: int
    key: str


def key_of(entries: Sequence[Entry]) -> str:
    """Equal for a commit's parts that hold the same shards, as those of HSDP's replicas do."""
    return xxhash.xxh3_64_hexdigest(b"".join(entry.skeleton for entry in entries))


def holders_of(stock: Stock, hosts: Hosts) -> dict[str, list[int]]:
    """For each part, one rank on each host that has it."""
    holders: dict[str, list[int]] = {}
    for host in hosts:
        here = {key: rank for rank in host for key in stock[rank]}
        for key, rank in here.items():
            holders.setdefault(key, []).append(rank)
    return holders


def to_other_hosts(stock: Stock, hosts: Hosts) -> list[Shipment]:
    """A second host for each part that has one. A rank gets as many as it sends, unless one host has most ranks."""
    ring = [rank for host in hosts for rank in host]
    places = {rank: place for place, rank in enumerate(ring)}
    host_of = {rank: host for host in hosts for rank in host}
    stride = max(map(len, hosts))  # So far along the ring lies another host.
    load: Counter[int] = Counter()
    shipments = []
    for key, (source, *others) in holders_of(stock, hosts).items():
        if others:
            continue
        target = ring[(places[source] + stride) % len(ring)]
        if load[target] or target in host_of[source]:
            target = min((rank for rank in ring if rank not in host_of[source]), key=load.__getitem__)
        load[target] += 1
        shipments.append(Shipment(source, target, key))
    return shipments


def to_staying_hosts(stock: Stock, hosts: Hosts, leaving: Collection[int]) -> list[Shipment]:
    """A rank that stays for each part that only leaving ranks have."""
    load = {rank: len(keys) for rank, keys in enumerate(stock) if rank not in leaving}
    shipments = []
    for key, holders in holders_of(stock, hosts).items():
        if all(rank in leaving for rank in holders):
            target = min(load, key=load.__getitem__)
            load[target] += 1
            shipments.append(Shipment(holders[0], target, key))
    return shipments
