"""The control plane between ranks of one host: frames over Unix sockets, chunks through a ring in shared memory.

A writer copies a chunk into its own ring once, for any number of readers, and sends each the offset. Readers
acknowledge when they are done. The sockets are the memory fences.
"""

from __future__ import annotations

import select
import socket
import struct
from collections import deque
from collections.abc import Sequence
from os import sched_yield

from torch import Tensor

from dualplane.config import SIZES
from dualplane.errors import raise_if_interruption
from dualplane.health.deadline import Deadline
from dualplane.memory.chunks import Chunk, view_bytes
from dualplane.system.jobs import TICK
from dualplane.world.host import Host

_OFFSET = struct.Struct("<Q")
_SPINS = range(200)  # about half a millisecond: waking a sleeper costs more than a small call does
_CACHE_LINE = 64
_MOST_IN_FLIGHT = 128  # to one reader, so that unread offsets and acknowledgements always fit in a socket's buffer


class SharedMemoryTransport:
    """A `Transport` to some of the host's ranks, over one channel's sockets and each rank's ring of that number."""

    def __init__(self, host: Host, peers: Sequence[int], channel: int, ring: int, deadline: Deadline) -> None:
        def ring_in(segment: object) -> Tensor:
            return view_bytes(segment).narrow(0, ring * SIZES.ring, SIZES.ring)

        self.moved = 0
        self._deadline = deadline
        self._ring = ring_in(host.segment)
        self._peer_rings = {peer: ring_in(host.peers[peer].segment) for peer in peers}
        self._frames = {peer: _SocketReader(host.peers[peer].sockets[2 * channel], peer, deadline) for peer in peers}
        self._acks = {peer: _SocketReader(host.peers[peer].sockets[2 * channel + 1], peer, deadline) for peer in peers}
        self._in_flight: deque[tuple[int, Sequence[int]]] = deque()  # each chunk's position and readers
        self._unanswered = dict.fromkeys(peers, 0)
        self._head = 0  # positions count on through the laps
        self._longest = SIZES.frame

    def send(self, peer: int, frame: bytes) -> None:
        """A part that is one byte longer than `SIZES.frame` says that more follows."""
        self.moved += len(frame)
        if len(frame) > self._longest:
            starts = range(0, len(frame), self._longest)
            for start in starts[:-1]:
                self._send_part(peer, frame[start : start + self._longest] + b"+")
            frame = frame[starts[-1] :]
        self._send_part(peer, frame)

    def recv(self, peer: int) -> bytes:
        frame = self._frames[peer].read()
        if len(frame) > self._longest:
            parts = []
            while len(frame) > self._longest:
                parts.append(frame[:-1])
                frame = self._frames[peer].read()
            frame = b"".join([*parts, frame])
        self.moved += len(frame)
        return frame

    def put(self, peers: Sequence[int], chunk: Chunk) -> None:
        start = self._reserve(chunk.nbytes, peers)
        chunk.pack(self._ring, start)
        for peer in peers:
            self._send_part(peer, _OFFSET.pack(start))
        self.moved += chunk.nbytes * len(peers)

    def expect(self, peer: int, chunk: Chunk | int) -> None:
        """Nothing to prepare: the writer does not wait to be asked."""

    def has_room(self, peer: int) -> bool:
        return True

    def await_next(self, peers: Sequence[int], count: int) -> None:
        """The ring might not hold them all."""

    def take(self, peer: int, chunk: Chunk) -> None:
        chunk.unpack(self._peer_rings[peer], self._await_chunk(peer, chunk.nbytes))
        self.release(peer)

    def borrow(self, peer: int, nbytes: int) -> Tensor:
        return self._peer_rings[peer].narrow(0, self._await_chunk(peer, nbytes), nbytes)

    def release(self, peer: int) -> None:
        try:  # noqa: SIM105 (this is a hot path)
            self._acks[peer].socket.send(b"k", socket.MSG_NOSIGNAL)
        except ConnectionError:
            pass  # the writer has finished and left; its ring lives on in our mapping

    def flush(self, keep: int = 0) -> None:
        """Nothing to wait for: chunks were copied."""

    def close(self) -> None:
        """Let go of the segments. The sockets belong to the host."""
        del self._ring, self._peer_rings, self._frames, self._acks

    def _await_chunk(self, peer: int, nbytes: int) -> int:
        """Where the peer's next chunk starts in its ring."""
        notice = self._frames[peer].read()
        start = int.from_bytes(notice, "little")
        if len(notice) != _OFFSET.size or start + nbytes > SIZES.ring:
            raise self._deadline.monitor.damaged(peer, "a chunk lies outside its ring")
        self.moved += nbytes
        self._deadline.since = None
        return start

    def _reserve(self, nbytes: int, readers: Sequence[int]) -> int:
        """Where the next chunk starts in the ring, once its readers are done with what lay there."""
        ring = SIZES.ring
        position = self._head
        if position % ring + nbytes > ring:
            position += -position % ring
        end = position + nbytes
        while self._in_flight and end - self._in_flight[0][0] > ring:
            self._retire()
        for reader in readers:
            while self._unanswered[reader] >= _MOST_IN_FLIGHT:
                self._retire()
            self._unanswered[reader] += 1
        self._in_flight.append((position, readers))
        self._head = end + -end % _CACHE_LINE
        return position % ring

    def _retire(self) -> None:
        for reader in self._in_flight.popleft()[1]:
            self._acks[reader].read()
            self._unanswered[reader] -= 1
        self._deadline.since = None

    def _send_part(self, peer: int, part: bytes) -> None:
        sock = self._frames[peer].socket
        while True:
            try:
                sock.send(part, socket.MSG_NOSIGNAL)
                return
            except BlockingIOError:
                self._await_room(sock, peer)
            except OSError as error:
                raise_if_interruption(error)
                raise self._deadline.monitor.lost(peer) from None

    def _await_room(self, sock: socket.socket, peer: int) -> None:
        """Read ahead meanwhile: the peer may itself be stuck sending a long frame."""
        poller = select.poll()
        poller.register(sock, select.POLLOUT)
        if not any([reader.read_ahead() for reader in self._frames.values()]) and not poller.poll(5):  # noqa: C419
            self._deadline.tick(peer)


class _SocketReader:
    """The reading end of one socket."""

    __slots__ = ("_ahead", "_deadline", "_longest", "_peer", "_poll", "socket")

    def __init__(self, sock: socket.socket, peer: int, deadline: Deadline) -> None:
        poller = select.poll()
        poller.register(sock, select.POLLIN)
        self.socket = sock
        self._poll = poller.poll
        self._longest = SIZES.frame + 1
        self._peer = peer
        self._deadline = deadline
        self._ahead: deque[bytes] = deque()

    def read(self) -> bytes:
        if self._ahead:
            return self._ahead.popleft()
        poll = self._poll
        for _ in _SPINS:
            if poll(0):
                break
            sched_yield()
        else:
            while not poll(TICK * 1000):
                self._deadline.tick(self._peer)
        if data := self._read_ready():
            return data
        raise self._deadline.monitor.lost(self._peer)

    def read_ahead(self) -> bool:
        if self._poll(0) and (data := self._read_ready()):
            self._ahead.append(data)
            return True
        return False

    def _read_ready(self) -> bytes:
        try:
            return self.socket.recv(self._longest)
        except ConnectionResetError:  # reported once, ahead of what the peer sent before it closed
            return self.socket.recv(self._longest)
