"""The control plane between ranks of one host: frames and chunks through the native core's rings in shared memory.

A writer copies a chunk into its own ring once, for any number of readers. `_native/ring.h` has the mechanism.
"""

from collections.abc import Mapping, Sequence
from typing import NoReturn

from torch import Tensor

from dualplane._native import core
from dualplane.config import SIZES
from dualplane.errors import ignoring
from dualplane.health.deadline import Deadline
from dualplane.memory.chunks import Chunk


class SharedMemoryTransport:
    """A `Transport` among some ranks of a host. `regions` has the shared memory of each, this rank included."""

    def __init__(self, rank: int, regions: Mapping[int, Tensor], deadline: Deadline) -> None:
        ranks = sorted(regions)
        self._members = {peer: member for member, peer in enumerate(ranks)}
        self._regions = dict(regions)
        self._rank = rank
        self._monitor = deadline.monitor
        self._longest = min(SIZES.frame, SIZES.ring // (2 * len(ranks)))  # so that a part for every peer fits at once

        def tick(member: int, has_progressed: bool) -> None:
            if has_progressed:
                deadline.since = None
            deadline.tick(ranks[member])

        def raise_damaged(member: int) -> NoReturn:
            raise deadline.monitor.damaged(ranks[member], "a message in shared memory is not the one that is due")

        memory = tuple(regions[peer] for peer in ranks)
        self.ring = core.Ring(memory, self._members[rank], SIZES.ring, SIZES.piece, tick, raise_damaged)
        self._monitor.on_fault.append(self.ring.wake)

    @property
    def moved(self) -> int:
        return self.ring.moved

    def take_waits(self) -> dict[int, float]:
        return {peer: seconds for peer, seconds in zip(self._members, self.ring.take_waits(), strict=True) if seconds}

    def send(self, peer: int, frame: bytes) -> None:
        """A part of the greatest length says that another follows."""
        for start in range(0, len(frame) + 1, self._longest):
            self.ring.send(self._members[peer], frame[start : start + self._longest])

    def recv(self, peer: int) -> bytes:
        parts = [self.ring.recv(self._members[peer])]
        while len(parts[-1]) == self._longest:
            parts.append(self.ring.recv(self._members[peer]))
        return b"".join(parts)

    def exchange(self, frames: Mapping[int, bytes]) -> dict[int, bytes]:
        """Part by part, or ranks with more to say than their rings hold would all wait for room."""
        ring = self.ring
        longest = self._longest
        parts: dict[int, list[bytes]] = {}
        awaited = list(frames)
        start = 0
        end = max(map(len, frames.values()))
        while awaited or start <= end:
            for peer, frame in frames.items():
                if start <= len(frame):
                    ring.send(self._members[peer], frame[start : start + longest])
            for peer in awaited:
                parts.setdefault(peer, []).append(ring.recv(self._members[peer]))
            awaited = [peer for peer in awaited if len(parts[peer][-1]) == longest]
            start += longest
        return {peer: b"".join(each) for peer, each in parts.items()}

    def put(self, peers: Sequence[int], chunk: Chunk) -> None:
        chunk.pack(*self._locate(self._rank, self.ring.reserve(chunk.nbytes)))
        for peer in peers:
            self.ring.post(self._members[peer], chunk.nbytes)

    def expect(self, peer: int, chunk: Chunk | int) -> None:
        """Nothing to prepare: the writer does not wait to be asked."""

    def has_room(self, peer: int) -> bool:
        return True

    def await_next(self, counts: Mapping[int, int]) -> None:
        """The ring might not hold them all."""

    def take(self, peer: int, chunk: Chunk) -> None:
        chunk.unpack(*self._locate(peer, self.ring.peek(self._members[peer], chunk.nbytes)))
        self.release(peer)

    def borrow(self, peer: int, nbytes: int) -> Tensor:
        region, start = self._locate(peer, self.ring.peek(self._members[peer], nbytes))
        return region.narrow(0, start, nbytes)

    def release(self, peer: int) -> None:
        self.ring.release(self._members[peer])

    def flush(self, keep: int = 0) -> None:
        """Nothing to wait for: chunks were copied."""

    def close(self) -> None:
        """The segments are unmapped once the last call has left the ring."""
        with ignoring(ValueError):
            self._monitor.on_fault.remove(self.ring.wake)
        del self.ring, self._regions

    def _locate(self, peer: int, address: int) -> tuple[Tensor, int]:
        region = self._regions[peer]
        return region, address - region.data_ptr()
