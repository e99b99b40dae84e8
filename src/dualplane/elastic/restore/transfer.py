"""Bringing the winning records to every rank. Only tensors that a rank lacks are sent, and each is checked."""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from dualplane import _torch
from dualplane.codec import Codec, Spec
from dualplane.elastic import snapshot
from dualplane.elastic.snapshot import HOST_CODEC, Entry, Record, digest
from dualplane.errors import StateError

if TYPE_CHECKING:
    from dualplane.elastic.commit.group import StateGroup

BATCH_BYTES = 32 << 20


class _Wanted(NamedTuple):
    """One tensor of one record, by its place and its content."""

    name: str
    rank: int | None
    position: int
    spec: Spec
    digest: bytes


class Transfer:
    """One rank's side of a transfer. Afterwards `records` are the source's, on every rank."""

    def __init__(self, group: StateGroup, codec: Codec, held: list[Record]) -> None:
        self._group, self._codec = group, codec
        self._have: dict[_Wanted, Tensor] = {}
        self._received: list[_Wanted] = []
        self._corrupt: list[_Wanted] = []
        self.records = held
        self.live: list[Record] = []  # The items' own records, if they were looked at.
        self.moved = 0

    def run(self, source: int, complete: Collection[int], capture: Callable[[], list[Record]]) -> None:
        """Ranks in `complete` are known to hold the source's very records. One that holds none uses its live ones."""
        group = self._group
        if len(complete) == group.ctx.world_size:
            return

        def look() -> tuple[list[Entry], list[bytes]] | None:
            if not self.records and group.rank not in complete:
                self.live = capture()
            if group.rank == source or group.rank not in complete:
                self._have = dict(_index(self.records or self.live))
            return (
                ([one.entry for one in self.records], [one.digest for one in self._have])
                if group.rank == source
                else None
            )

        entries, digests = group.run_on_all_ranks(look)[source] or ([], [])
        specs, supply = [HOST_CODEC.specs(entry.skeleton) for entry in entries], iter(digests)
        wanted = [
            [_Wanted(entry.name, entry.rank, position, spec, next(supply)) for position, spec in enumerate(own)]
            for entry, own in zip(entries, specs, strict=True)
        ]
        everything = [one for record in wanted for one in record]
        if group.rank in complete:
            self._have = dict(zip(everything, (one for record in self.records for one in record.tensors), strict=True))
        self._detach_reordered(entries, everything)
        for pairs in routes(group.hosts, complete):
            self._exchange(pairs, everything)
        group.run_on_all_ranks(self._require_intact)
        self.records = [
            Record(entry, own, [self._have[one] for one in record])
            for entry, own, record in zip(entries, specs, wanted, strict=True)
        ]

    def owned(self) -> set[int]:
        """The ids of the received tensors that an item may keep as they are."""
        arrived = [(one.spec, self._have[one]) for one in self._received]
        counts = Counter(id(tensor) for _, tensor in arrived)
        return {id(one) for spec, one in arrived if counts[id(one)] == 1 and spec.row_major(one).is_contiguous()}

    def is_unchanged(self, record: Record) -> bool:
        """Whether the live item was found to equal this record."""
        live = self._live_by_name.get(record.entry.name)
        is_alike = live is not None and live.entry == record.entry
        return live is not None and is_alike and all(map(operator.is_, live.tensors, record.tensors))

    @functools.cached_property
    def _live_by_name(self) -> dict[str, Record]:
        return {record.entry.name: record for record in self.live}

    def leans_on_items(self) -> bool:
        """Whether `records` has tensors that training will change, or that take up room on the device."""
        live = {id(tensor) for record in self.live for tensor in record.tensors}
        tensors = (tensor for record in self.records for tensor in record.tensors)
        return any(id(tensor) in live or self._codec.placement.holds(tensor) for tensor in tensors)

    def _detach_reordered(self, entries: Sequence[Entry], everything: list[_Wanted]) -> None:
        """A live tensor that belongs under another key could be overwritten before it is read."""
        saved = set(entries)
        reordered = {record.entry.name for record in self.live if record.entry not in saved}
        for one in everything:
            if one.name in reordered and one in self._have:
                self._have[one] = self._have[one].detach().clone()

    def _exchange(self, pairs: list[tuple[int, int]], everything: list[_Wanted]) -> None:
        """One round of supplying. It is collective, since the program's own `recv` may be pending between any pair."""
        ctx = self._group.ctx
        requests: list[list[int]] = [[] for _ in range(ctx.world_size)]
        for supplier in (supplier for supplier, receiver in pairs if receiver == ctx.rank):
            requests[supplier] = [index for index, one in enumerate(everything) if one not in self._have]
        to_receive = [list(_batches([everything[index] for index in indices])) for indices in requests]
        to_send = [list(_batches([everything[index] for index in indices])) for indices in ctx.all_to_all(requests)]
        for turn in range(ctx.all_reduce(max(map(len, to_send)), op="max")):
            outgoing = [batches[turn] if turn < len(batches) else [] for batches in to_send]
            tensors = {one: self._on_its_plane(one) for one in set().union(*outgoing)}
            incoming = ctx.all_to_all([[tensors[one] for one in batch] for batch in outgoing])
            self.moved += sum(one.spec.nbytes for batch in outgoing for one in batch)
            for batches, arrived in zip(to_receive, incoming, strict=True):
                self._take(batches[turn] if arrived else [], arrived)

    def _take(self, batch: list[_Wanted], tensors: list[Tensor]) -> None:
        for one, tensor in zip(batch, tensors, strict=True):
            self._have[one] = tensor
            self._received.append(one)
            self.moved += one.spec.nbytes
            if digest(one.spec, tensor) != one.digest:
                self._corrupt.append(one)

    def _on_its_plane(self, wanted: _Wanted) -> Tensor:
        tensor = self._have[wanted]
        if wanted.spec.on_device and not self._codec.placement.holds(tensor):
            return _torch.copy_across(self._codec.placement.room_for(wanted.spec), tensor)
        return tensor.detach() if tensor.requires_grad or type(tensor) is not Tensor else tensor

    def _require_intact(self) -> None:
        if self._corrupt:
            raise StateError(f"a tensor of item {self._corrupt[0].name!r} arrived damaged. Nothing was loaded.")


def routes(hosts: Sequence[Sequence[int]], complete: Collection[int]) -> list[list[tuple[int, int]]]:
    """Who supplies whom, in rounds. Each host is supplied once, and the supplying hosts double in each round."""
    heads = {host[0]: next((rank for rank in host if rank in complete), host[0]) for host in hosts}
    ready = [head for head in heads.values() if head in complete]
    waiting = [head for head in heads.values() if head not in complete]
    rounds: list[list[tuple[int, int]]] = []
    while waiting:
        served, waiting = waiting[: len(ready)], waiting[len(ready) :]
        rounds.append(list(zip(ready, served, strict=False)))
        ready += served
    local = [(heads[host[0]], rank) for host in hosts for rank in host if rank not in complete and rank not in ready]
    return [*rounds, local] if local else rounds


def _index(records: Sequence[Record]) -> Iterator[tuple[_Wanted, Tensor]]:
    for entry, specs, tensors in records:
        for position, (spec, tensor) in enumerate(zip(specs, tensors, strict=True)):
            yield _Wanted(entry.name, entry.rank, position, spec, digest(spec, tensor)), tensor


def _batches(wanted: list[_Wanted]) -> Iterator[list[_Wanted]]:
    return snapshot.batches(wanted, (one.spec.nbytes for one in wanted), BATCH_BYTES)
