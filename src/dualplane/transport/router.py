"""The control plane as one thing: shared memory to the ranks of this host, and gloo to all others."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch.distributed as dist
from torch import Tensor

from dualplane.config import SIZES
from dualplane.health.deadline import Deadline
from dualplane.memory.buffer_pool import BufferPool
from dualplane.memory.chunks import Chunk, view_bytes
from dualplane.transport.base import Transport
from dualplane.transport.gloo import Connections, GlooTransport
from dualplane.transport.shm import Link, SharedMemoryTransport
from dualplane.world.world import World


class Router(dict[int, Transport]):
    """Maps each peer to the plane that reaches it: those in `near` are listed, and all others take `far`."""

    def __init__(self, near: Transport | None, mates: Sequence[int], far: Transport | None) -> None:
        super().__init__({} if near is None else dict.fromkeys(mates, near))
        self._far = far
        self.planes = [plane for plane in (far, near) if plane is not None]

    def __missing__(self, peer: int) -> Transport:
        if self._far is None:
            raise KeyError(peer)
        return self._far

    def put(self, peers: Sequence[int], chunk: Chunk) -> None:
        for plane in self.planes:
            if reached := [peer for peer in peers if self[peer] is plane]:
                plane.put(reached, chunk)

    def stream_from(self, peer: int, chunks: Sequence[Chunk], at_once: int = 1) -> Iterator[Chunk]:
        """Fill the chunks one after another, with the next few already on their way.

        Wait for several `at_once` only if the peer sends them whatever this rank does meanwhile.
        """
        plane, ahead = self[peer], 0
        for index, chunk in enumerate(chunks):
            while ahead < len(chunks) and plane.has_room(peer):
                plane.expect(peer, chunks[ahead])
                ahead += 1
            if at_once > 1 and not index % at_once:
                plane.await_next([peer], at_once)
            plane.take(peer, chunk)
            yield chunk

    def await_each(self, peers: Sequence[int]) -> None:
        """Wait for the oldest expected chunk of each of these peers, which one plane reaches."""
        if peers:
            self[peers[0]].await_next(peers, 1)

    def flush(self, keep: int = 0) -> None:
        for plane in self.planes:
            plane.flush(keep)


class Routers:
    """Makes a world's wires: one for collectives, and one for each sender and receiver, so none holds up another."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._connections = None if world.wire_group is None else Connections(world.wire_group)
        self._planes: list[Transport] = []

    def for_collectives(self, watch: Deadline) -> Router:
        mates = list(self._world.host.mates)
        return Router(self._near(mates, 0, 0, watch), mates, self._far(0, watch))

    def for_pair(self, src: int, dst: int, watch: Deadline) -> Router:
        peer, lane = src + dst - self._world.rank, 1 if src < dst else 2
        if peer in self._world.host.mates:
            return Router(self._near([peer], lane, 1 + self._world.mates.index(dst), watch), [peer], None)
        return Router(None, [], self._far(lane, watch))

    def moved(self) -> int:
        return sum(plane.moved for plane in self._planes)

    def cut(self) -> None:
        """Stop gloo, whose own threads would go on filling tensors."""
        if connections := self._connections:
            connections.cut()

    def close(self) -> None:
        if self._connections:
            unfinished: dict[int, list[dist.Work]] = {}
            for plane in self._planes:
                for peer, frames in plane.unfinished().items() if isinstance(plane, GlooTransport) else ():
                    unfinished.setdefault(peer, []).extend(frames)
            self._connections.close(unfinished, self._world.monitor, self._world.options.timeout)
        for plane in self._planes:
            plane.close()
        self._connections, self._planes = None, []

    def _near(self, peers: list[int], lane: int, ring: int, watch: Deadline) -> Transport | None:
        host = self._world.host
        if not peers:
            return None

        def ring_in(segment: object) -> Tensor:
            return view_bytes(segment)[ring * SIZES.ring : (ring + 1) * SIZES.ring]

        mates = {peer: host.mates[peer] for peer in peers}
        links = {
            peer: Link(mate.sockets[2 * lane], mate.sockets[2 * lane + 1], ring_in(mate.segment))
            for peer, mate in mates.items()
        }
        self._planes.append(SharedMemoryTransport(ring_in(host.segment), links, watch))
        return self._planes[-1]

    def _far(self, lane: int, watch: Deadline) -> Transport | None:
        if self._connections is None:
            return None
        spares = BufferPool(0 if lane else 4 * SIZES.fan_out * SIZES.far_slice)  # lanes for pairs can be many
        self._planes.append(GlooTransport(self._connections, lane, watch, spares))
        return self._planes[-1]
