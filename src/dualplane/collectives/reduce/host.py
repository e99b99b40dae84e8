"""Reducing CPU tensors along the tree of ranks."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from dualplane.collectives.reduce.arithmetic import Recipe
from dualplane.collectives.reduce.reducer import Reducer, Stages
from dualplane.config import SIZES
from dualplane.memory.chunks import Chunk, cut, host_bytes
from dualplane.transport.router import Router
from dualplane.world.topology import Topology, TreeLevel


class HostReducer(Reducer):
    """Folds tier by tier. In a tier, each member combines one slice of every share, in the members' order.

    So the order of additions follows from the topology alone, and is the one that the agree round uses.

    Between hosts, three segments are under way in the top tier at once: one's slices leave, the one before is combined,
    and the one before that arrives. Every rank takes the same steps, so each pair's chunks stay in order. Lower tiers
    are folded in one go, since a ring in shared memory holds only one segment's traffic.
    """

    def __init__(self, wire: Router, topology: Topology) -> None:
        self._wire, self._topology, self._rank = wire, topology, topology.rank
        self._overlaps = len(topology.tree.hosts) > 1

    def reduce_into(self, recipe: Recipe, whole: Tensor, parts: Sequence[Tensor]) -> None:
        """Reduce for all ranks, and lay the total out over `parts`. `whole` is used up. The recipe keeps the dtype."""
        room = Chunk.joining(parts)

        def stages(source: Chunk) -> Stages:
            share, target = self._load(recipe, source, None), room.part(source.pieces[0][1], source.nbytes, source.cold)
            is_narrow = share.dtype == whole.dtype
            yield from self._fold(recipe, share, share, None, source.cold, target if is_narrow else None)
            if not is_narrow:
                self._store(recipe, share, target)

        # Over gloo a segment costs much Python. It can be longer if neither a ring nor a wide copy has to hold it.
        if len(self._topology.tree.hosts) == self._topology.size and recipe.working == recipe.dtype:
            count = max(round(whole.nbytes / (SIZES.far_slice * len(self._topology.tree.top.members))), 1)
            longest = max(-(-whole.numel() // count), 1) * whole.itemsize
            sources = cut([whole], 0, longest, longest)
        else:
            sources = [source for source, _ in self._segments(recipe, [whole], ())]
        self._run(map(stages, sources))

    def _run(self, segments: Iterable[Stages]) -> None:
        super()._run(segments)
        self._wire.flush()

    def _sizes(self, recipe: Recipe, growth: int) -> tuple[int, int, int]:
        longest = max(SIZES.segment // growth, recipe.dtype.itemsize)
        return min(SIZES.alone, longest), longest, longest

    def _direct(self, chunk: Chunk) -> Tensor | None:
        return chunk.elements() if chunk.pieces[0][0].is_cpu else None

    def _pack(self, chunk: Chunk) -> Tensor:
        chunk.pack(raw := host_bytes(chunk.nbytes))
        return raw

    def _unpack(self, chunk: Chunk, raw: Tensor) -> None:
        chunk.unpack(raw)

    def _fold(
        self, recipe: Recipe, share: Tensor, total: Tensor, dst: int | None, cold: bool, landing: Chunk | None = None
    ) -> Stages:
        """With `landing`, the result goes there, and `total` is only scratch space."""
        topology, wire, top = self._topology, self._wire, self._topology.highest
        for tier in topology.led:
            list(self._fold_tier(recipe, tier, share, total, None, [self._rank], cold))
            share = total
        whole = landing or Chunk.within(total, 0, total.nbytes, cold)
        if topology.parent is None:
            for _ in self._fold_tier(recipe, top, share, total, landing, self._toward(top, dst), cold):
                if self._overlaps:
                    yield
        else:
            pauses = list(self._fold_tier(recipe, top, share, total, None, [topology.parent], cold))
            if self._overlaps:
                yield from pauses  # to keep step with the top tier
            if self._rank in self._toward(top, dst):
                list(wire.stream_from(topology.parent, [whole]))
        if below := [rank for tier in topology.led for rank in self._toward(tier, dst) if rank != self._rank]:
            wire.put(below, whole)
        wire.flush(keep=len(top.members))  # one step's puts: older ones would hold on to this segment's memory

    def _toward(self, tier: TreeLevel, dst: int | None) -> Sequence[int]:
        """The members through which the result must pass."""
        if dst is None:
            return tier.members
        speaker = tier.speaker_for(self._topology.tree.place[dst])
        return [] if speaker is None else [speaker]

    def _fold_tier(
        self,
        recipe: Recipe,
        tier: TreeLevel,
        share: Tensor,
        total: Tensor,
        landing: Chunk | None,
        takers: Sequence[int],
        cold: bool,
    ) -> Stages:
        wire, rank, members = self._wire, self._rank, tier.members
        spans = _spans(members, share.numel(), share.itemsize)
        owners = [member for member in spans if member != rank]
        peers = [member for member in members if member != rank]
        for peer in peers if rank in spans else ():
            wire[peer].expect(peer, spans[rank][1])
        for owner in owners:
            wire[owner].put([owner], Chunk.within(share, *spans[owner], cold))
        yield
        room_for = landing.part if landing else functools.partial(Chunk.within, total)
        answers = {owner: room_for(*spans[owner], cold) for owner in owners if rank in takers}
        for owner, chunk in answers.items():  # it cannot come before the owner has the share that it may overwrite
            wire[owner].expect(owner, chunk)
        if rank in spans:
            start, nbytes = spans[rank]
            mine = slice(start // share.itemsize, (start + nbytes) // share.itemsize)
            wire.await_each(peers)
            slices = [share[mine] if m == rank else wire[m].borrow(m, nbytes).view(share.dtype) for m in members]
            room = landing.part(start, nbytes, cold) if landing else None
            direct = room.direct() if room else None
            recipe.combine(slices, into := total[mine] if direct is None else direct.view(share.dtype))
            for peer in peers:
                wire[peer].release(peer)
            if tier is self._topology.tree.top:
                recipe.conclude(into, self._topology.size)
            wire.put([taker for taker in takers if taker != rank], Chunk.within(into, 0, nbytes, cold))
            if room and direct is None:
                room.unpack(into.view(torch.uint8))
        yield
        wire.await_each(list(answers))
        for owner, chunk in answers.items():
            wire[owner].take(owner, chunk)


@functools.lru_cache(maxsize=256)
def _spans(members: tuple[int, ...], count: int, itemsize: int) -> Mapping[int, tuple[int, int]]:
    """The first byte and the length of each member's slice of `count` elements. The last members may have none."""
    nbytes, width = count * itemsize, -(-count // len(members)) * itemsize
    return {member: (at, min(width, nbytes - at)) for member, at in zip(members, range(0, nbytes, width), strict=False)}
