"""Reducing CPU tensors in the native core, where all ranks share one host's memory."""

from collections.abc import Sequence

from dualplane.collectives.reduce.arithmetic import Recipe
from dualplane.collectives.reduce.host import HostReducer
from dualplane.collectives.reduce.reducer import Segment
from dualplane.memory.chunks import Chunk, host_bytes
from dualplane.memory.kernels import KERNELS
from dualplane.transport.router import Router
from dualplane.transport.shm import SharedMemoryTransport
from dualplane.world.topology import Topology

_EVERYONE = -1


def direct_kernel(recipe: Recipe) -> int | None:
    """The core's kernel that follows all of a recipe, from the shares' own bytes to the result's."""
    if recipe.dtype is not recipe.result or recipe.op in ("any", "all"):
        return None
    return KERNELS.get((recipe.dtype.to_real() if recipe.in_pairs else recipe.dtype, recipe.kernel))


class SharedMemoryReducer(HostReducer):
    """The Reducer of a single host. The core moves and combines each segment, in the order that HostReducer has.

    torch only widens and narrows the dtypes that the core lacks, and packs tensors that do not lie as they travel.
    """

    def __init__(self, router: Router, topology: Topology, transport: SharedMemoryTransport) -> None:
        super().__init__(router, topology)
        self._transport = transport

    def _reduce_segments(
        self, recipe: Recipe, segments: Sequence[Segment], scale: float | None, dst: int | None
    ) -> None:
        receiver = _EVERYONE if dst is None else dst
        if (kernel := direct_kernel(recipe)) is not None:
            divisor = self._topology.size if recipe.op == "mean" else 1
            for source, target in segments:
                self._reduce_directly(kernel, source, target, 1.0 if scale is None else scale, divisor, receiver)
        elif (kernel := KERNELS.get((recipe.wide, recipe.kernel))) is not None:
            for source, target in segments:
                share, total, unfilled, _ = self._open(recipe, source, target, scale)
                self._reduce_directly(kernel, Chunk.joining([share]), Chunk.joining([total]), 1.0, 1, receiver)
                if target is not None:
                    recipe.conclude(total, self._topology.size)
                if unfilled is not None:
                    self._store(recipe, total, unfilled)
        else:
            super()._reduce_segments(recipe, segments, scale, dst)

    def _reduce_directly(
        self, kernel: int, source: Chunk, target: Chunk | None, scale: float, divisor: int, receiver: int
    ) -> None:
        share = source.spans()
        total = [] if target is None else share if target is source else target.spans()
        is_cold = source.cold and total not in (None, share)  # in place, it has just been read
        if share is not None and total is not None:
            self._transport.ring.reduce(kernel, share, total, scale, divisor, receiver, is_cold)
            return
        staged = self._pack(source) if share is None else host_bytes(source.nbytes)
        span = [staged.data_ptr(), staged.nbytes]
        self._transport.ring.reduce(kernel, share or span, total or span, scale, divisor, receiver, is_cold)
        if target is not None and total is None:
            target.unpack(staged)
