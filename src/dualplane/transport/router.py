"""The control plane as one thing: shared memory to the ranks of this host, and gloo to all others."""

from collections.abc import Iterator, Mapping, Sequence

from dualplane.config import SIZES
from dualplane.health.deadline import Deadline
from dualplane.memory.buffer_pool import BufferPool
from dualplane.memory.chunks import Chunk
from dualplane.transport.base import Transport
from dualplane.transport.gloo import GlooTransport, SharedGlooGroup
from dualplane.transport.shm import SharedMemoryTransport
from dualplane.world.groups import break_gloo
from dualplane.world.world import World

_COLLECTIVES, _TO_HIGHER_RANK, _TO_LOWER_RANK = range(3)  # the channels between two ranks


class Router(dict[int, Transport]):
    """A map from each peer to the transport that reaches it: `local` for the local peers, `remote` for all others."""

    def __init__(
        self, local: SharedMemoryTransport | None, local_peers: Sequence[int], remote: Transport | None
    ) -> None:
        super().__init__({} if local is None else dict.fromkeys(local_peers, local))
        self._remote = remote
        self.transports: list[Transport] = [transport for transport in (remote, local) if transport is not None]
        self.one_host = local if remote is None else None  # shared memory, if it reaches every peer

    def __missing__(self, peer: int) -> Transport:
        if self._remote is None:
            raise KeyError(peer)
        return self._remote

    def put(self, peers: Sequence[int], chunk: Chunk) -> None:
        for transport in self.transports:
            if reached := [peer for peer in peers if self[peer] is transport]:
                transport.put(reached, chunk)

    def stream_from(self, peer: int, chunks: Sequence[Chunk], at_once: int = 1) -> Iterator[Chunk]:
        """Fill the chunks one after another, with the next few already on their way.

        Wait for several `at_once` only if the peer sends them whatever this rank does meanwhile.
        """
        transport = self[peer]
        ahead = 0
        for index, chunk in enumerate(chunks):
            while ahead < len(chunks) and transport.has_room(peer):
                transport.expect(peer, chunks[ahead])
                ahead += 1
            if at_once > 1 and not index % at_once:
                transport.await_next({peer: at_once})
            transport.take(peer, chunk)
            yield chunk

    def await_next(self, counts: Mapping[int, int]) -> None:
        """`Transport.await_next`, for peers that one transport reaches."""
        if counts:
            self[next(iter(counts))].await_next(counts)

    def take_waits(self) -> list[tuple[int, float]]:
        return [wait for transport in self.transports for wait in transport.take_waits().items()]

    def flush(self, keep: int = 0) -> None:
        for transport in self.transports:
            transport.flush(keep)


class Routers:
    """A world's routers: one for collectives, and one for each sender and receiver, so that none holds up another."""

    def __init__(self, world: World) -> None:
        group = world.groups.private_gloo
        self._world = world
        self._gloo = None if group is None else SharedGlooGroup(group, world.monitor)
        self._transports: list[Transport] = []

    def for_collectives(self, deadline: Deadline) -> Router:
        host = self._world.host
        peers = [peer for peer in host.segments if peer != self._world.rank]
        local = SharedMemoryTransport(self._world.rank, host.common_regions(), deadline) if peers else None
        pool = BufferPool(4 * SIZES.fan_out * SIZES.far_slice)
        remote = GlooTransport(self._gloo, _COLLECTIVES, deadline, pool) if self._gloo else None
        return self._keep(Router(local, peers, remote))

    def for_pair(self, src: int, dst: int, deadline: Deadline) -> Router:
        host = self._world.host
        peer = dst if src == self._world.rank else src
        if peer in host.segments:
            local = SharedMemoryTransport(self._world.rank, host.pair_regions(src, dst), deadline)
            return self._keep(Router(local, [peer], None))
        channel = _TO_HIGHER_RANK if src < dst else _TO_LOWER_RANK
        pool = BufferPool(0)  # there can be many pairs
        remote = GlooTransport(self._gloo, channel, deadline, pool) if self._gloo else None
        return self._keep(Router(None, [], remote))

    def moved(self) -> int:
        return sum(transport.moved for transport in self._transports)

    def cut(self) -> None:
        """Stop gloo, whose own threads would go on filling tensors."""
        if gloo := self._gloo:
            break_gloo(gloo.group)

    def close(self) -> None:
        if self._gloo:
            self._gloo.close(self._world.options.timeout)
        for transport in self._transports:
            transport.close()
        self._gloo = None
        self._transports = []

    def _keep(self, router: Router) -> Router:
        self._transports += router.transports
        return router
