"""Bringing the elected commit to every rank: the tensors of its records that a rank lacks, and its shards."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dualplane.codec import Codec, Spec, flatten
from dualplane.codec.specs import dtype_named
from dualplane.context import CommContext
from dualplane.elastic.commit.group import StateGroup
from dualplane.elastic.items import shards
from dualplane.elastic.items.inventory import Inventory
from dualplane.elastic.items.shards import Box, Catalog, Geometry, Key, Pieces, paste
from dualplane.elastic.snapshot import PARTITION, Entry, Record, Sharded, batches, digest
from dualplane.errors import EncodeError, StateError
from dualplane.memory.chunks import copy_across

BATCH_BYTES = 32 << 20
SHARD_BATCH_BYTES = 64 << 20

_Request = tuple[int, Any, int]  # A rank, the key that `supply` and `receive` are given, and a size.
_Region = tuple[Key, Box, Box]  # A tensor, one of its saved shards, and a part of that.


class _TensorId(NamedTuple):
    """One tensor of one record, by its place and its content."""

    name: str
    rank: int | None
    position: int
    spec: Spec
    digest: bytes


class RecordTransfer:
    """One rank's side of a transfer, after which `records` are the source's. Each tensor that arrives is checked."""

    def __init__(self, group: StateGroup, codec: Codec, held: list[Record]) -> None:
        self.records = held
        self.moved = 0
        self._group = group
        self._codec = codec
        self._live: dict[str, Record] = {}  # The items' own records, if they were looked at.
        self._have: dict[_TensorId, Tensor] = {}
        self._received: list[_TensorId] = []

    def run(self, source: int, complete: Collection[int], capture: Callable[[], list[Record]]) -> None:
        """Ranks in `complete` are known to hold the source's very records. One that holds none uses its live ones."""
        group = self._group
        if len(complete) == group.size:
            return
        entries, digests = group.run_on_all_ranks(lambda: self._take_stock(source, complete, capture))[source]
        records = [Record.of(entry, ()) for entry in entries]
        wanted = _identify(records, digests)
        if group.rank in complete:
            self._have = dict(zip(wanted, _tensors_of(self.records), strict=True))
        self._copy_reordered(set(entries), wanted)
        for pairs in routes(group.hosts, complete):
            self._exchange(pairs, wanted)
        group.run_on_all_ranks(self._require_intact)
        tensors = (self._have[one] for one in wanted)
        self.records = [Record(entry, specs, [next(tensors) for _ in specs]) for entry, specs, _ in records]

    def owned(self) -> set[int]:
        """The ids of the received tensors that an item may keep as they are."""
        arrived = [(one.spec, self._have[one]) for one in self._received]
        counts = Counter(id(tensor) for _, tensor in arrived)
        return {id(one) for spec, one in arrived if counts[id(one)] == 1 and spec.row_major(one).is_contiguous()}

    def is_unchanged(self, record: Record) -> bool:
        """Whether the live item was found to equal this record."""
        live = self._live.get(record.entry.name)
        return live is not None and live.entry == record.entry and all(map(operator.is_, live.tensors, record.tensors))

    def has_live_tensors(self) -> bool:
        """Whether `records` has tensors that training will change, or that take up room on the device."""
        live = set(map(id, _tensors_of(self._live.values())))
        return any(id(tensor) in live or self._codec.placement.holds(tensor) for tensor in _tensors_of(self.records))

    def _take_stock(
        self, source: int, complete: Collection[int], capture: Callable[[], list[Record]]
    ) -> tuple[list[Entry], list[bytes]]:
        """Find what this rank has. The source returns its entries, and its tensors' digests."""
        rank = self._group.rank
        if rank in complete and rank != source:
            return [], []
        if not self.records and rank != source:
            self._live = {record.entry.name: record for record in capture()}
        held = self.records or list(self._live.values())
        digests = [digest(*pair) for record in held for pair in zip(record.specs, record.tensors, strict=True)]
        self._have = dict(zip(_identify(held, digests), _tensors_of(held), strict=True))
        return ([record.entry for record in held], digests) if rank == source else ([], [])

    def _copy_reordered(self, entries: set[Entry], wanted: list[_TensorId]) -> None:
        """A live tensor that belongs under another key could be overwritten before it is read."""
        reordered = {name for name, record in self._live.items() if record.entry not in entries}
        for one in wanted:
            if one.name in reordered and one in self._have:
                self._have[one] = self._have[one].detach().clone()

    def _exchange(self, pairs: list[tuple[int, int]], wanted: list[_TensorId]) -> None:
        def receive(index: int, tensor: Tensor) -> None:
            self._have[wanted[index]] = tensor
            self._received.append(wanted[index])

        suppliers = [supplier for supplier, receiver in pairs if receiver == self._group.rank]
        lacking = [(index, one) for index, one in enumerate(wanted) if one not in self._have]
        requests = [(supplier, index, one.spec.nbytes) for supplier in suppliers for index, one in lacking]
        self.moved += _fetch(self._group.ctx, requests, lambda at: self._on_its_plane(wanted[at]), receive, BATCH_BYTES)

    def _on_its_plane(self, wanted: _TensorId) -> Tensor:
        tensor = self._have[wanted]
        if wanted.spec.on_device and not self._codec.placement.holds(tensor):
            return copy_across(self._codec.placement.room_for(wanted.spec), tensor)
        return tensor.detach() if tensor.requires_grad or type(tensor) is not Tensor else tensor

    def _require_intact(self) -> None:
        for one in self._received:
            if digest(one.spec, self._have[one]) != one.digest:
                raise StateError(f"a tensor of item {one.name!r} arrived damaged. Nothing was loaded.")


class ShardTransfer:
    """One rank's side of a resharding. `plan` makes its DTensors empty, and `fill` fetches only their own regions."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._targets: dict[Key, tuple[Box, Tensor]] = {}

    def plan(self, entries: Sequence[Entry], state: Any, sharded_like: Callable[[], Any]) -> Any:
        """The state with a tensor for each sharded one, and with whole tensors cut if they have become DTensors."""
        sharded = {(shards.label_of(entry), one.path): one for entry in entries for one in entry.sharded}
        if not sharded and not shards.are_in_use():
            return state
        live: dict[str, Any] = {}
        with contextlib.suppress(EncodeError):  # What it holds now may be the very reason for a rollback.
            live = _leaves(sharded_like())
        if not sharded and not any(map(shards.is_dtensor, live.values())):
            return state
        leaves = _leaves(state)
        made = {}
        for key, saved in sharded.items():
            if saved.path not in leaves and entries[0].spread == PARTITION:
                continue
            geometry = self._geometry_of(saved, live.get(saved.path))
            local = self._empty(geometry, dtype_named(saved.dtype))
            self._targets[key] = geometry.box, local
            made[saved.path] = geometry.wrap(local)
        for path, whole in leaves.items():
            like: Any = live.get(path)
            if isinstance(whole, Tensor) and whole.dim() and shards.is_dtensor(like) and like.shape == whole.shape:
                geometry = Geometry.of(like)
                local = self._empty(geometry, whole.dtype)
                made[path] = geometry.wrap(paste(local, geometry.box, [(Box.whole(whole.shape), whole)]))
        return shards.replace(state, made)

    def fill(self, group: StateGroup, pieces: Pieces, catalogs: Sequence[Catalog]) -> int:
        """Collective. Fill the tensors from this rank's pieces and from other ranks'. Returns the bytes moved."""
        if not any(catalogs):
            return 0
        held = shards.by_tensor(pieces)
        nearest_first = [group.rank, *group.host, *range(group.rank + 1, len(catalogs)), *range(group.rank)]
        requests = []
        for key, (box, target) in self._targets.items():
            paste(target, box, held.get(key, {}).items())
            holders = {source: rank for rank in reversed(nearest_first) for source in catalogs[rank].get(key, ())}
            for source, rank in holders.items():
                if rank != group.rank and (common := box.overlap(source)) is not None:
                    requests.append((rank, (key, source, common), common.volume * target.itemsize))

        def supply(region: _Region) -> Tensor:
            key, source, common = region
            return common.within(held[key][source], source.offset)

        def receive(region: _Region, tensor: Tensor) -> None:
            key, _, common = region
            box, target = self._targets[key]
            paste(target, box, [(common, tensor)])

        return _fetch(group.ctx, requests, supply, receive, SHARD_BATCH_BYTES)

    def _geometry_of(self, saved: Sharded, live: Any) -> Geometry:
        """Follow the live tensor if there is one of this shape. Else spread it as it was, on its mesh or on any."""
        if shards.is_dtensor(live):
            return Geometry.of(live) if live.shape == saved.shape else Geometry.as_saved(live.device_mesh, saved)
        mesh = None if isinstance(live, Tensor) else self._any_mesh()
        return Geometry(saved.shape) if mesh is None else Geometry.as_saved(mesh, saved)

    def _empty(self, geometry: Geometry, dtype: torch.dtype) -> Tensor:
        if geometry.mesh is not None and geometry.mesh.device_type == "cpu":
            return torch.empty(geometry.box.size, dtype=dtype, device="cpu")
        return self._inventory.codec.placement.empty(geometry.box.size, dtype)

    def _any_mesh(self) -> Any:
        for item in self._inventory.items.values():
            with contextlib.suppress(EncodeError):
                if item.kind in ("module", "value") and (found := shards.dtensors_in(item.read())):
                    return found[0].device_mesh
        return None


def _fetch(
    ctx: CommContext, requests: list[_Request], supply: Callable[..., Tensor], receive: Callable[..., None], limit: int
) -> int:
    """Fetch tensors from other ranks, `limit` bytes at a time, and supply those that they ask for.

    Returns the bytes moved. This is collective, since the program's own `recv` may be pending.
    """
    rounds = list(batches(requests, (nbytes for _, _, nbytes in requests), limit))
    moved = 0
    for number in range(ctx.all_reduce(len(rounds), op="max")):
        keys: list[list[Any]] = [[] for _ in range(ctx.world_size)]
        for rank, key, _ in rounds[number] if number < len(rounds) else ():
            keys[rank].append(key)
        asked = ctx.all_to_all(keys)
        tensors = {key: supply(key) for key in set().union(*asked)}
        outgoing = [[tensors[key] for key in theirs] for theirs in asked]
        incoming = ctx.all_to_all(outgoing)
        for key, tensor in zip(itertools.chain(*keys), itertools.chain(*incoming), strict=True):
            receive(key, tensor)
        moved += sum(tensor.nbytes for tensor in itertools.chain(*outgoing, *incoming))
    return moved


def routes(hosts: Sequence[Sequence[int]], complete: Collection[int]) -> list[list[tuple[int, int]]]:
    """Who supplies whom, in rounds. Each host is supplied once, and the supplying hosts double in each round."""
    heads = {host[0]: next((rank for rank in host if rank in complete), host[0]) for host in hosts}
    ready = [head for head in heads.values() if head in complete]
    waiting = [head for head in heads.values() if head not in complete]
    rounds: list[list[tuple[int, int]]] = []
    while waiting:
        served = waiting[: len(ready)]
        del waiting[: len(ready)]
        rounds.append(list(zip(ready, served, strict=False)))
        ready += served
    local = [(heads[host[0]], rank) for host in hosts for rank in host if rank not in complete and rank not in ready]
    return [*rounds, local] if local else rounds


def _identify(records: Sequence[Record], digests: Sequence[bytes]) -> list[_TensorId]:
    places = ((entry.name, entry.rank, at, spec) for entry, specs, _ in records for at, spec in enumerate(specs))
    return [_TensorId(*place, one) for place, one in zip(places, digests, strict=True)]


def _tensors_of(records: Iterable[Record]) -> list[Tensor]:
    return [tensor for record in records for tensor in record.tensors]


def _leaves(value: Any) -> dict[str, Any]:
    tree = flatten(value)
    return dict(zip(tree.paths(), tree.leaves, strict=True))
