"""Bringing each rank the regions of saved shards that it needs. No rank ever holds more than its own."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dualplane.codec import flatten
from dualplane.elastic.items import shards
from dualplane.elastic.items.inventory import Inventory
from dualplane.elastic.items.shards import Box, Catalog, Geometry, Key, Pieces, by_tensor, paste
from dualplane.elastic.snapshot import PARTITION, Entry, dtype_named
from dualplane.errors import EncodeError

if TYPE_CHECKING:
    from dualplane.elastic.commit.group import StateGroup

BATCH_BYTES = 64 << 20


class ShardPlanner:
    """The maker of the tensors that saved shards will be copied into. `targets` lists them, for `fill`."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self.targets: dict[Key, tuple[Box, Tensor]] = {}

    def plan(self, entries: Sequence[Entry], state: Any, read_templates: Callable[[], Any]) -> Any:
        """The state with a tensor for each sharded one, and with whole tensors cut if they have become DTensors."""
        sharded = {(shards.label_of(entry), one.path): one for entry in entries for one in entry.sharded}
        if not sharded and not shards.are_in_use():
            return state
        templates: dict[str, Any] = {}
        with contextlib.suppress(EncodeError):  # What it holds now may be the very reason for a rollback.
            templates = _leaves(read_templates())
        if not sharded and not any(map(shards.is_dtensor, templates.values())):
            return state
        leaves = _leaves(state)
        made = {}
        for key, saved in sharded.items():
            if saved.path not in leaves and entries[0].spread == PARTITION:
                continue
            if isinstance(templates.get(saved.path), Tensor) or (mesh := self._any_mesh()) is None:
                geometry = Geometry.like(templates.get(saved.path), saved)
            else:
                geometry = Geometry.as_saved(mesh, saved)
            self.targets[key] = geometry.box, self._empty(geometry, dtype_named(saved.dtype))
            made[saved.path] = geometry.wrap(self.targets[key][1])
        for path, whole in leaves.items():
            like: Any = templates.get(path)
            if isinstance(whole, Tensor) and whole.dim() and shards.is_dtensor(like) and like.shape == whole.shape:
                geometry = Geometry(tuple(whole.shape), like.device_mesh, tuple(like.placements))
                local = self._empty(geometry, whole.dtype)
                made[path] = geometry.wrap(paste(local, geometry.box, [(Box.whole(whole.shape), whole)]))
        return shards.replace(state, made) if made else state

    def _empty(self, geometry: Geometry, dtype: torch.dtype) -> Tensor:
        if geometry.mesh is not None and geometry.mesh.device_type == "cpu":
            return torch.empty(geometry.box.size, dtype=dtype, device="cpu")
        return self._inventory.codec.placement.empty(geometry.box.size, dtype)

    def _any_mesh(self) -> Any:
        for item in self._inventory.items.values():
            if item.kind in ("module", "value"):
                with contextlib.suppress(EncodeError):
                    for leaf in flatten(item.read()).leaves:
                        if shards.is_dtensor(leaf):
                            return leaf.device_mesh
        return None


def _leaves(value: Any) -> dict[str, Any]:
    tree = flatten(value)
    return dict(zip(tree.paths(), tree.leaves, strict=True))


def fill(group: StateGroup, targets: dict[Key, tuple[Box, Tensor]], pieces: Pieces, catalogs: Sequence[Catalog]) -> int:
    """Fill each target from this rank's pieces and from other ranks'. Returns the bytes sent and received."""
    ctx, held = group.ctx, by_tensor(pieces)
    nearest_first = [group.rank, *group.host, *range(group.rank + 1, ctx.world_size), *range(group.rank)]
    rounds: list[list[list[tuple[Key, Box, Box]]]] = []
    size = BATCH_BYTES
    for key, (box, target) in targets.items():
        paste(target, box, held.get(key, {}).items())
        holders = {source: rank for rank in reversed(nearest_first) for source in catalogs[rank].get(key, ())}
        for source, rank in holders.items():
            if rank != group.rank and (common := box.overlap(source)) is not None:
                if size >= BATCH_BYTES:
                    rounds.append([[] for _ in catalogs])
                    size = 0
                rounds[-1][rank].append((key, source, common))
                size += common.volume * target.element_size()
    moved = 0
    for number in range(max(ctx.all_gather(len(rounds)))):
        wanted = rounds[number] if number < len(rounds) else [[] for _ in catalogs]
        outgoing = [
            [common.within(held[key][source], source.offset) for key, source, common in requests]
            for requests in ctx.all_to_all(wanted)
        ]
        incoming = ctx.all_to_all(outgoing)
        for requests, regions in zip(wanted, incoming, strict=True):
            for (key, _, common), region in zip(requests, regions, strict=True):
                paste(targets[key][1], targets[key][0], [(common, region)])
        moved += sum(region.nbytes for regions in (*outgoing, *incoming) for region in regions)
    return moved
