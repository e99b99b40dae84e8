"""Bringing each rank the regions of saved shards that it needs. No rank ever holds more than its own."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dualplane.codec import flatten
from dualplane.elastic.commit.group import StateGroup
from dualplane.elastic.items import shards
from dualplane.elastic.items.inventory import Inventory
from dualplane.elastic.items.shards import Box, Catalog, Geometry, Key, Pieces, paste
from dualplane.elastic.restore.transfer import fetch
from dualplane.elastic.snapshot import PARTITION, Entry, Sharded, dtype_named
from dualplane.errors import EncodeError

BATCH_BYTES = 64 << 20

_Region = tuple[Key, Box, Box]  # A tensor, one of its saved shards, and a part of that.


class ShardPlanner:
    """The local tensors of a restore's DTensors, which are made empty by `plan`, and then filled from saved shards."""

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

        return fetch(group.ctx, requests, supply, receive, BATCH_BYTES)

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


def _leaves(value: Any) -> dict[str, Any]:
    tree = flatten(value)
    return dict(zip(tree.paths(), tree.leaves, strict=True))
