"""Reducing a run of tensors of one dtype, segment by segment: one folder for each plane."""

from __future__ import annotations

import abc
import functools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from dualplane.codec import uncollected
from dualplane.collectives.arithmetic import Recipe
from dualplane.config import SIZES
from dualplane.planes.chunks import Chunk, cut, host_bytes
from dualplane.planes.nccl import NcclPlane
from dualplane.planes.wire import Wire
from dualplane.world.topology import Tier, Topology

_KEY_DTYPES = {torch.float32: torch.int32, torch.float64: torch.int64}


class Folder(abc.ABC):
    """`dst` is the rank that gets the result, or None for all; the others pass no `outputs`."""

    def reduce(
        self, recipe: Recipe, inputs: Sequence[Tensor], outputs: Sequence[Tensor], scale: float | None, dst: int | None
    ) -> None:
        for source, target in self._segments(recipe, inputs, outputs):
            share = self._load(recipe, source, scale)
            direct = self._direct(target) if target is not None and recipe.working == recipe.result else None
            if direct is not None:
                total = direct.view(recipe.wide) if recipe.in_pairs else direct
            elif (own := self._direct(source)) is not None and own.data_ptr() == share.data_ptr():
                total = torch.empty_like(share)
            else:
                total = share
            self._fold(recipe, share, total, dst, source.cold)
            if target is not None and direct is None:
                self._store(recipe, total, target)

    def _load(self, recipe: Recipe, source: Chunk, scale: float | None) -> Tensor:
        elements = self._direct(source)
        return recipe.widen(self._pack(source).view(recipe.dtype) if elements is None else elements, scale)

    def _store(self, recipe: Recipe, total: Tensor, target: Chunk) -> None:
        self._unpack(target, recipe.narrow(total).view(torch.uint8))

    @uncollected
    def _segments(
        self, recipe: Recipe, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> list[tuple[Chunk, Chunk | None]]:
        """Each chunk of the inputs, and the same elements of the outputs."""
        given, made = recipe.dtype.itemsize, recipe.result.itemsize
        output_of = dict(zip(map(id, inputs), outputs, strict=False))

        def counterpart(source: Chunk) -> Chunk:
            pieces = [
                (output_of[id(tensor)], start * made // given, nbytes * made // given, offset * made // given)
                for tensor, start, nbytes, offset in source.pieces
            ]
            return Chunk(pieces, source.nbytes * made // given, source.cold)

        sources = cut(inputs, *self._sizes(recipe, max(recipe.working.itemsize // given, 1)))
        return [(source, counterpart(source) if outputs else None) for source in sources]

    @abc.abstractmethod
    def _sizes(self, recipe: Recipe, growth: int) -> tuple[int, int, int]:
        """The arguments of `cut`, for elements that grow that many times when they are widened."""

    @abc.abstractmethod
    def _direct(self, chunk: Chunk) -> Tensor | None: ...

    @abc.abstractmethod
    def _pack(self, chunk: Chunk) -> Tensor: ...

    @abc.abstractmethod
    def _unpack(self, chunk: Chunk, raw: Tensor) -> None: ...

    @abc.abstractmethod
    def _fold(self, recipe: Recipe, share: Tensor, total: Tensor, dst: int | None, cold: bool) -> None:
        """Combine all ranks' shares and conclude. `total` may be `share`, and is scratch space off `dst`."""


class HostFolder(Folder):
    """Folds tier by tier. In a tier, each member combines one slice of every share, in the members' order.

    So the order of additions follows from the topology alone, and is the one that the agree round uses.
    """

    def __init__(self, wire: Wire, topology: Topology) -> None:
        self._wire, self._topology, self._rank = wire, topology, topology.rank

    def reduce_into(self, recipe: Recipe, whole: Tensor, parts: Sequence[Tensor]) -> None:
        """Reduce for all ranks, and lay the total out over `parts`. `whole` is used up. The recipe keeps the dtype."""
        room = Chunk.joining(parts)
        for source, _ in self._segments(recipe, [whole], ()):
            share, target = self._load(recipe, source, None), room.part(source.pieces[0][1], source.nbytes, source.cold)
            is_narrow = share.dtype == whole.dtype
            self._fold(recipe, share, share, None, source.cold, target if is_narrow else None)
            if not is_narrow:
                self._store(recipe, share, target)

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
    ) -> None:
        """With `landing`, the result goes there, and `total` is only scratch space."""
        topology, wire, top = self._topology, self._wire, self._topology.highest
        for tier in topology.led:
            self._fold_tier(recipe, tier, share, total, None, [self._rank], cold)
            share = total
        whole = landing or Chunk.within(total, 0, total.nbytes, cold)
        if topology.parent is None:
            self._fold_tier(recipe, top, share, total, landing, self._toward(top, dst), cold)
        else:
            self._fold_tier(recipe, top, share, total, None, [topology.parent], cold)
            if self._rank in self._toward(top, dst):
                list(wire.stream_from(topology.parent, [whole]))
        if below := [rank for tier in topology.led for rank in self._toward(tier, dst) if rank != self._rank]:
            wire.put(below, whole)
        wire.flush()

    def _toward(self, tier: Tier, dst: int | None) -> Sequence[int]:
        """The members through which the result must pass."""
        if dst is None:
            return tier.members
        speaker = tier.speaker_for(self._topology.layout.place[dst])
        return [] if speaker is None else [speaker]

    def _fold_tier(
        self,
        recipe: Recipe,
        tier: Tier,
        share: Tensor,
        total: Tensor,
        landing: Chunk | None,
        takers: Sequence[int],
        cold: bool,
    ) -> None:
        wire, rank, members = self._wire, self._rank, tier.members
        spans = _spans(members, share.numel(), share.itemsize)
        owners = [member for member in spans if member != rank]
        peers = [member for member in members if member != rank]
        room_for = landing.part if landing else functools.partial(Chunk.within, total)
        answers = {owner: room_for(*spans[owner], cold) for owner in owners if rank in takers}
        for peer in peers if rank in spans else ():
            wire[peer].expect(peer, spans[rank][1])
        for owner, chunk in answers.items():  # it cannot come before the owner has the share that it may overwrite
            wire[owner].expect(owner, chunk)
        for owner in owners:
            wire[owner].put([owner], Chunk.within(share, *spans[owner], cold))
        if rank in spans:
            start, nbytes = spans[rank]
            mine = slice(start // share.itemsize, (start + nbytes) // share.itemsize)
            slices = [share[mine] if m == rank else wire[m].borrow(m, nbytes).view(share.dtype) for m in members]
            recipe.combine(slices, into := total[mine])
            for peer in peers:
                wire[peer].release(peer)
            if tier is self._topology.layout.top:
                recipe.conclude(into, self._topology.size)
            wire.put([taker for taker in takers if taker != rank], Chunk.within(total, start, nbytes, cold))
            if landing:
                landing.part(start, nbytes, cold).unpack(into.view(torch.uint8))
        for owner, chunk in answers.items():
            wire[owner].take(owner, chunk)


@functools.lru_cache(maxsize=256)
def _spans(members: tuple[int, ...], count: int, itemsize: int) -> Mapping[int, tuple[int, int]]:
    """The first byte and the length of each member's slice of `count` elements. The last members may have none."""
    nbytes, width = count * itemsize, -(-count // len(members)) * itemsize
    return {member: (at, min(width, nbytes - at)) for member, at in zip(members, range(0, nbytes, width), strict=False)}


class DeviceFolder(Folder):
    """Folds with NCCL's own reductions, except for the complex product, which it lacks."""

    def __init__(self, plane: NcclPlane) -> None:
        self._plane = plane

    def _sizes(self, recipe: Recipe, growth: int) -> tuple[int, int, int]:
        """Only tensors that are reduced as they are go in the longest pieces, since they need no scratch space."""
        if recipe.wide.is_complex:
            growth <<= (self._plane.size - 1).bit_length()
        bucket = max(SIZES.device_bucket // growth, recipe.dtype.itemsize)
        as_it_is = growth == 1 and recipe.working == recipe.dtype and recipe.kernel == "sum"
        return min(SIZES.device_alone, bucket), bucket, SIZES.device_chunk if as_it_is else bucket

    def _direct(self, chunk: Chunk) -> Tensor | None:
        return chunk.elements()

    def _pack(self, chunk: Chunk) -> Tensor:
        chunk.copy_on_device(raw := self._plane.empty(chunk.nbytes), outward=True)
        return raw

    def _unpack(self, chunk: Chunk, raw: Tensor) -> None:
        chunk.copy_on_device(raw, outward=False)

    def _fold(self, recipe: Recipe, share: Tensor, total: Tensor, dst: int | None, cold: bool) -> None:
        if share.is_complex():
            recipe.combine(self._plane.all_gather(share.view(torch.uint8)).view(share.dtype).unbind(), total)
        elif share.is_floating_point() and recipe.kernel in ("min", "max"):
            keys = _flip(share.view(_KEY_DTYPES[share.dtype]))
            limits = torch.iinfo(keys.dtype)  # both are the keys of a NaN
            keys.masked_fill_(share.isnan(), limits.min if recipe.kernel == "min" else limits.max)
            self._plane.reduce(keys, recipe.kernel, dst)
            total.copy_(_flip(keys).view(share.dtype))
        else:
            if total.data_ptr() != share.data_ptr():
                total.copy_(share)
            self._plane.reduce(total, recipe.kernel, dst)
        recipe.conclude(total, self._plane.size)


def _flip(bits: Tensor) -> Tensor:
    """Between a float's bits and an integer key with the same order. NCCL's min and max on floats drop NaN."""
    return torch.where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits)
