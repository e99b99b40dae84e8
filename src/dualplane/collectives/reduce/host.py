"""Reducing CPU tensors along the tree of ranks."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor

from dualplane.collectives.reduce.arithmetic import Recipe
from dualplane.collectives.reduce.reducer import Reducer, Segment
from dualplane.config import SIZES
from dualplane.memory.chunks import Chunk, host_bytes
from dualplane.transport.router import Router
from dualplane.world.topology import Topology, TreeLevel

Stages = Iterator[None]  # the work on one batch, which yields wherever it would wait for the network
Run = tuple[int, int, int]  # which of a batch's segments, the first byte taken from it, and how many


class HostReducer(Reducer):
    """The Reducer of the control plane: a reduce-scatter and an all-gather on each level of the tree.

    Each member of a level combines one slice of every share, in the members' order. So the order of additions follows
    from the topology alone, and is the one that the handshake uses.

    Segments go in batches. Between hosts, three are under way on the top level at once: one's slices leave, the one
    before is combined, and the one before that arrives. Every rank takes the same steps, so each pair's chunks stay in
    order. Lower levels are reduced in one go, since a ring in shared memory holds only one segment's traffic.
    """

    def __init__(self, router: Router, topology: Topology) -> None:
        self._router = router
        self._topology = topology
        self._rank = topology.rank
        self._overlaps = len(topology.tree.hosts) > 1
        self._has_rings = len(topology.tree.hosts) < topology.size

    def reduce_in_place(self, recipe: Recipe, tensors: Sequence[Tensor], scale: float | None) -> None:
        """`reduce` for all, where all ranks are known to have the same `scale`. Only float32 and float64 take one.

        On one level the owners can then widen and scale floats as they add them, with the same bits. So shares leave
        from where they lie, and halves cross the network in half the bytes.
        """
        if recipe.op == "sum" and recipe.dtype.is_floating_point and self._topology.is_flat and not self._has_rings:
            recipe = recipe._replace(working=recipe.dtype, weight=1.0 if scale is None else scale)
            scale = None
        self.reduce(recipe, tensors, tensors, scale, None)

    def _reduce_segments(
        self, recipe: Recipe, segments: Sequence[Segment], scale: float | None, dst: int | None
    ) -> None:
        def stages(batch: Sequence[Segment]) -> Stages:
            opened = [self._open(recipe, source, target, scale) for source, target in batch]
            shares, totals, targets, have_scratch = zip(*opened, strict=True)
            yield from self._combine(recipe, shares, totals, dst, batch[0][0].cold)
            if any(have_scratch):  # keep about one step's puts: older ones would hold on to it
                self._router.flush(keep=len(self._topology.highest.members) + len(batch) - 1)
            for total, target in zip(totals, targets, strict=True):
                if target is not None:
                    self._store(recipe, total, target)

        # At each step one batch starts, and then each older one goes a stage further, newest first.
        under_way: list[Stages] = []
        for batch in self._batches(recipe, segments):
            under_way = _advanced([stages(batch), *under_way])
        while under_way:
            under_way = _advanced(under_way)
        self._router.flush()

    def _batches(self, recipe: Recipe, segments: Sequence[Segment]) -> list[list[Segment]]:
        """Over gloo each message and each wait costs much, so short segments go together unless there is a ring."""
        if self._has_rings:
            return [[segment] for segment in segments]
        _, _, longest = self._sizes(recipe)
        batches: list[list[Segment]] = []
        room = 0
        for segment in segments:
            if segment[0].nbytes > room:
                batches.append([])
                room = longest
            batches[-1].append(segment)
            room -= segment[0].nbytes
        return batches

    def _sizes(self, recipe: Recipe) -> tuple[int, int, int]:
        """Segments can be longer if neither a ring nor a wide copy has to hold them."""
        longest = max(SIZES.segment // recipe.growth, recipe.dtype.itemsize)
        if not self._has_rings and recipe.working is recipe.dtype:
            longest = SIZES.far_slice * len(self._topology.tree.top.members)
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
        self, recipe: Recipe, shares: Sequence[Tensor], totals: Sequence[Tensor], dst: int | None, cold: bool
    ) -> Stages:
        """Combine all ranks' shares, and conclude."""
        topology = self._topology
        router = self._router
        top = topology.highest
        for level in topology.led:
            list(self._combine_level(recipe, level, shares, totals, [self._rank], cold))
            shares = totals
        wholes = [Chunk.within(total, 0, total.nbytes, cold) for total in totals]
        if topology.parent is None:
            for _ in self._combine_level(recipe, top, shares, totals, self._toward(top, dst), cold):
                if self._overlaps:
                    yield
        else:
            pauses = list(self._combine_level(recipe, top, shares, totals, [topology.parent], cold))
            if self._overlaps:
                yield from pauses  # to keep step with the top level
            if self._rank in self._toward(top, dst):
                list(router.stream_from(topology.parent, wholes))
        if below := [rank for level in topology.led for rank in self._toward(level, dst) if rank != self._rank]:
            for whole in wholes:
                router.put(below, whole)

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
        shares: Sequence[Tensor],
        totals: Sequence[Tensor],
        receivers: Sequence[int],
        cold: bool,
    ) -> Stages:
        """Three stages: send each owner its slice, combine this rank's own, and as a receiver collect the others."""
        router = self._router
        rank = self._rank
        members = level.members
        dtype = shares[0].dtype
        slices = _slices(members, tuple(share.nbytes for share in shares), dtype.itemsize)
        peers = [member for member in members if member != rank]
        for peer in peers:
            for _, _, nbytes in slices[rank]:
                router[peer].expect(peer, nbytes)
        for peer in peers:
            for index, start, nbytes in slices[peer]:
                router[peer].put([peer], Chunk.within(shares[index], start, nbytes, cold))
        yield
        answers = [
            (peer, Chunk.within(totals[index], start, nbytes, cold))
            for peer in (peers if rank in receivers else ())
            for index, start, nbytes in slices[peer]
        ]
        for peer, chunk in answers:  # it cannot come before the owner has the share that it may overwrite
            router[peer].expect(peer, chunk)
        router.await_next({peer: len(slices[rank]) for peer in peers})
        for index, start, nbytes in slices[rank]:
            mine = slice(start // dtype.itemsize, (start + nbytes) // dtype.itemsize)
            terms = [shares[index][mine] if m == rank else router[m].borrow(m, nbytes).view(dtype) for m in members]
            total = totals[index][mine]
            recipe.combine(terms, total)
            for peer in peers:
                router[peer].release(peer)
            if level is self._topology.tree.top:
                recipe.conclude(total, self._topology.size)
            router.put([receiver for receiver in receivers if receiver != rank], Chunk.within(total, 0, nbytes, cold))
        yield
        router.await_next({peer: len(slices[peer]) for peer, _ in answers})
        for peer, chunk in answers:
            router[peer].take(peer, chunk)


def _advanced(batches: Sequence[Stages]) -> list[Stages]:
    """Take each a stage further. Returns those that are not over."""
    return [stages for stages in batches if next(stages, True) is None]


@functools.lru_cache(maxsize=256)
def _slices(members: tuple[int, ...], lengths: tuple[int, ...], itemsize: int) -> Mapping[int, Sequence[Run]]:
    """Each member's slice of segments of these many bytes, end to end. The last members' may be empty."""
    *starts, nbytes = itertools.accumulate(lengths, initial=0)
    width = -(-nbytes // (itemsize * len(members))) * itemsize
    slices: dict[int, list[Run]] = {member: [] for member in members}
    for index, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        for owner in range(start // width, -(-(start + length) // width)):
            first = max(owner * width - start, 0)
            end = min((owner + 1) * width - start, length)
            slices[members[owner]].append((index, first, end - first))
    return slices
