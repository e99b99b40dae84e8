"""Reducing CPU tensors along the tree of ranks."""

from __future__ import annotations

import functools
import itertools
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
    """The Reducer of the control plane: a reduce-scatter and an all-gather on each level of the tree.

    Each member of a level combines one slice of every share, in the members' order. So the order of additions follows
    from the topology alone, and is the one that the handshake uses.

    Between hosts, three segments are under way on the top level at once: one's slices leave, the one before is
    combined, and the one before that arrives. Every rank takes the same steps, so each pair's chunks stay in order.
    Lower levels are reduced in one go, since a ring in shared memory holds only one segment's traffic.
    """

    def __init__(self, router: Router, topology: Topology) -> None:
        self._router = router
        self._topology = topology
        self._rank = topology.rank
        self._overlaps = len(topology.tree.hosts) > 1

    def reduce_into(self, recipe: Recipe, whole: Tensor, parts: Sequence[Tensor]) -> None:
        """Reduce for all ranks, and lay the total out over `parts`. `whole` is used up. The recipe keeps the dtype."""
        # Over gloo a segment costs much Python. It can be longer if neither a ring nor a wide copy has to hold it.
        if len(self._topology.tree.hosts) == self._topology.size and recipe.working == recipe.dtype:
            count = max(round(whole.nbytes / (SIZES.far_slice * len(self._topology.tree.top.members))), 1)
            longest = max(-(-whole.numel() // count), 1) * whole.itemsize
            sources = cut([whole], 0, longest, longest)
        else:
            sources = [source for source, _ in self._segments(recipe, [whole], ())]
        room = Chunk.joining(parts)
        segments = [(source, room.part(source.pieces[0][1], source.nbytes, source.cold)) for source in sources]
        self._reduce_into_segments(recipe, segments)

    def _reduce_into_segments(self, recipe: Recipe, segments: Sequence[tuple[Chunk, Chunk]]) -> None:
        def stages(source: Chunk, target: Chunk) -> Stages:
            share = self._load(recipe, source, None)
            is_narrow = share.dtype == recipe.dtype
            yield from self._combine(recipe, share, share, None, source.cold, target if is_narrow else None)
            if not is_narrow:
                self._store(recipe, share, target)

        self._run(itertools.starmap(stages, segments))

    def _run(self, segments: Iterable[Stages]) -> None:
        super()._run(segments)
        self._router.flush()

    def _sizes(self, recipe: Recipe, growth: int) -> tuple[int, int, int]:
        longest = max(SIZES.segment // growth, recipe.dtype.itemsize)
        return min(SIZES.alone, longest), longest, longest

    def _direct(self, chunk: Chunk) -> Tensor | None:
        return chunk.elements() if chunk.pieces[0][0].is_cpu else None

    def _pack(self, chunk: Chunk) -> Tensor:
        raw = host_bytes(chunk.nbytes)
        chunk.pack(raw)
        return raw

    def _unpack(self, chunk: Chunk, raw: Tensor) -> None:
        chunk.unpack(raw)

    def _combine(
        self,
        recipe: Recipe,
        share: Tensor,
        total: Tensor,
        dst: int | None,
        cold: bool,
        destination: Chunk | None = None,
    ) -> Stages:
        """With `destination`, the result goes there, and `total` is only scratch space."""
        topology = self._topology
        router = self._router
        top = topology.highest
        for level in topology.led:
            list(self._combine_level(recipe, level, share, total, None, [self._rank], cold))
            share = total
        whole = destination or Chunk.within(total, 0, total.nbytes, cold)
        if topology.parent is None:
            for _ in self._combine_level(recipe, top, share, total, destination, self._toward(top, dst), cold):
                if self._overlaps:
                    yield
        else:
            pauses = list(self._combine_level(recipe, top, share, total, None, [topology.parent], cold))
            if self._overlaps:
                yield from pauses  # to keep step with the top level
            if self._rank in self._toward(top, dst):
                list(router.stream_from(topology.parent, [whole]))
        if below := [rank for level in topology.led for rank in self._toward(level, dst) if rank != self._rank]:
            router.put(below, whole)
        router.flush(keep=len(top.members))  # one step's puts: older ones would hold on to this segment's memory

    def _toward(self, level: TreeLevel, dst: int | None) -> Sequence[int]:
        """The members through which the result must pass."""
        if dst is None:
            return level.members
        speaker = level.speaker_for(self._topology.tree.place[dst])
        return [] if speaker is None else [speaker]

    def _combine_level(
        self,
        recipe: Recipe,
        level: TreeLevel,
        share: Tensor,
        total: Tensor,
        destination: Chunk | None,
        receivers: Sequence[int],
        cold: bool,
    ) -> Stages:
        """Three stages: send each owner its slice, combine this rank's own, and as a receiver collect the others."""
        router = self._router
        rank = self._rank
        members = level.members
        spans = _spans(members, share.numel(), share.itemsize)
        owners = [member for member in spans if member != rank]
        peers = [member for member in members if member != rank]
        for peer in peers if rank in spans else ():
            router[peer].expect(peer, spans[rank][1])
        for owner in owners:
            router[owner].put([owner], Chunk.within(share, *spans[owner], cold))
        yield
        room_for = destination.part if destination else functools.partial(Chunk.within, total)
        answers = {owner: room_for(*spans[owner], cold) for owner in owners if rank in receivers}
        for owner, chunk in answers.items():  # it cannot come before the owner has the share that it may overwrite
            router[owner].expect(owner, chunk)
        if rank in spans:
            start, nbytes = spans[rank]
            mine = slice(start // share.itemsize, (start + nbytes) // share.itemsize)
            router.await_each(peers)
            slices = [share[mine] if m == rank else router[m].borrow(m, nbytes).view(share.dtype) for m in members]
            room = destination.part(start, nbytes, cold) if destination else None
            direct = room.direct() if room else None
            into = total[mine] if direct is None else direct.view(share.dtype)
            recipe.combine(slices, into)
            for peer in peers:
                router[peer].release(peer)
            if level is self._topology.tree.top:
                recipe.conclude(into, self._topology.size)
            router.put([receiver for receiver in receivers if receiver != rank], Chunk.within(into, 0, nbytes, cold))
            if room and direct is None:
                room.unpack(into.view(torch.uint8))
        yield
        router.await_each(list(answers))
        for owner, chunk in answers.items():
            router[owner].take(owner, chunk)


@functools.lru_cache(maxsize=256)
def _spans(members: tuple[int, ...], count: int, itemsize: int) -> Mapping[int, tuple[int, int]]:
    """The first byte and the length of each member's slice of `count` elements. The last members may have none."""
    nbytes = count * itemsize
    width = -(-count // len(members)) * itemsize
    return {member: (at, min(width, nbytes - at)) for member, at in zip(members, range(0, nbytes, width), strict=False)}
