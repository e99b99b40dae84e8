"""The real collectives on thousands of ranks in one thread, over a transport that counts what it carries."""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict, deque
from types import SimpleNamespace

import torch
from greenlet import getcurrent, greenlet

from dualplane.codec import Codec, Placement
from dualplane.collectives.communicator import Communicator
from dualplane.collectives.pending import complete
from dualplane.config import SIZES, Options
from dualplane.memory.chunks import host_bytes
from dualplane.transport.router import Router
from dualplane.world.topology import RankTree, Topology

CPU = torch.device("cpu")


@dataclasses.dataclass
class Traffic:
    """What one rank sent and received. `hops` is the longest chain of messages between hosts that led to it."""

    messages: int = 0
    network_messages: int = 0
    network_bytes: int = 0
    received_bytes: int = 0
    hops: int = 0


class Post:
    """Queues between pairs of ranks. A rank runs until it needs a message that has not been sent."""

    def __init__(self):
        self._queues, self._waiting, self._ready = defaultdict(deque), {}, deque()

    def put(self, pair, message):
        self._queues[pair].append(message)
        if pair in self._waiting:
            self._ready.append(self._waiting.pop(pair))

    def get(self, pair):
        if not self._queues[pair]:
            self._waiting[pair] = getcurrent()
            getcurrent().parent.switch()
        message = self._queues[pair].popleft()
        if not self._queues[pair]:
            del self._queues[pair]
        return message

    def run(self, programs):
        self._ready.extend(map(greenlet, programs))
        while self._ready:
            self._ready.popleft().switch()
        assert not self._waiting, f"deadlock: nothing was sent along {list(self._waiting)[:5]}"
        assert not self._queues, f"nobody read what was sent along {list(self._queues)[:5]}"


class CountingTransport:
    def __init__(self, rank, tree, post):
        self.traffic = Traffic()
        self._rank, self._host_of, self._post = rank, tree.host_of, post

    def send(self, peer, data):
        crosses = self._host_of[peer] != self._host_of[self._rank]
        self.traffic.messages += 1
        self.traffic.network_messages += crosses
        self.traffic.network_bytes += crosses * len(data)
        self._post.put((self._rank, peer), (self.traffic.hops + crosses, data))

    def recv(self, peer):
        hops, data = self._post.get((peer, self._rank))
        self.traffic.hops = max(self.traffic.hops, hops)
        self.traffic.received_bytes += len(data)
        return data

    def exchange(self, frames):
        for peer, frame in frames.items():
            self.send(peer, frame)
        return {peer: self.recv(peer) for peer in frames}

    def put(self, peers, chunk):
        chunk.pack(buffer := host_bytes(chunk.nbytes))
        for peer in peers:
            self.send(peer, buffer)

    def take(self, peer, chunk):
        chunk.unpack(self.recv(peer))

    def borrow(self, peer, nbytes):
        return self.recv(peer)

    def has_room(self, peer):
        return True

    def expect(self, peer, chunk):
        """Queues need no warning."""

    def await_next(self, counts):
        """Waiting costs nothing."""

    def release(self, peer):
        """Buffers are not reused."""

    def flush(self, keep=0):
        """Chunks were copied."""


def simulate(call, size, ranks_per_host=8):
    """Run `call(comm, codec)` on every rank. Returns the results, or errors, and the traffic, both by rank."""
    hosts = [range(start, min(start + ranks_per_host, size)) for start in range(0, size, ranks_per_host)]
    tree, post, codec = RankTree(hosts, SIZES.fan_out), Post(), Codec(Placement(CPU))
    transports = [CountingTransport(rank, tree, post) for rank in range(size)]
    shared = {"size": size, "device": CPU, "backend": "gloo", "options": Options()}
    results = [None] * size

    def run(rank):
        monitor = SimpleNamespace(attach=lambda status, on_message: None, number=rank)
        world = SimpleNamespace(rank=rank, topology=Topology(tree, rank), monitor=monitor, is_backend=False, **shared)
        routers = SimpleNamespace(for_collectives=lambda deadline: Router(None, [], transports[rank]))
        try:
            results[rank] = complete(call(Communicator(world, routers), codec))
        except Exception as error:
            results[rank] = error

    post.run(functools.partial(run, rank) for rank in range(size))
    return results, [transport.traffic for transport in transports]
