"""What a way of moving CPU bytes between ranks must offer."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from torch import Tensor

from dualplane.memory.chunks import Chunk


class Transport(Protocol):
    """An ordered, reliable way to deliver frames (short messages) and chunks. Every wait ticks a `Deadline`.

    A rank may send one ring's worth of frames or chunks before its peer asks for them.
    """

    @property
    def moved(self) -> int:
        """The bytes sent and received so far."""

    def take_waits(self) -> Mapping[int, float]:
        """From any thread: the seconds spent waiting for each peer's frames, since this was last called.

        A call starts with a frame, so those say who comes late. Waits for chunks would say only how fast bytes move.
        """

    def send(self, peer: int, frame: bytes) -> None: ...

    def recv(self, peer: int) -> bytes: ...

    def exchange(self, frames: Mapping[int, bytes]) -> dict[int, bytes]:
        """Send each of these peers a frame of any length, and return theirs."""

    def put(self, peers: Sequence[int], chunk: Chunk) -> None:
        """Start sending a chunk. Its tensors must stay as they are until `flush`, or until the peers have replied."""

    def expect(self, peer: int, chunk: Chunk | int) -> None:
        """Announce a later `take` of this chunk, or a `borrow` of this many bytes, so that it can start to arrive."""

    def has_room(self, peer: int) -> bool:
        """Whether one more chunk of a stream may be expected. It may if none is."""

    def await_next(self, counts: Mapping[int, int]) -> None:
        """Wait for up to that many expected chunks of each peer at once, if that is cheaper than one by one."""

    def take(self, peer: int, chunk: Chunk) -> None:
        """Fill the oldest expected chunk."""

    def borrow(self, peer: int, nbytes: int) -> Tensor:
        """The oldest expected bytes, where they lie. They can be read until `release`."""

    def release(self, peer: int) -> None: ...

    def flush(self, keep: int = 0) -> None:
        """Wait until the tensors of every chunk that was put, but for the latest `keep`, are free again."""

    def close(self) -> None: ...
