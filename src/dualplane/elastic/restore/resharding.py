"""Bringing each rank the regions of saved shards that it needs. No rank ever holds more than its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from dualplane.elastic.items.shards import Box, Catalog, Key, Pieces, by_tensor, paste

if TYPE_CHECKING:
    from dualplane.elastic.commit.group import StateGroup

BATCH_BYTES = 64 << 20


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
