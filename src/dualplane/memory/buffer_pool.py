"""Buffers that are used again, since malloc would often have the kernel fault new pages in for each."""

from torch import Tensor

from dualplane.memory.chunks import host_bytes

_MOST = 32  # buffers, so that the search stays short


class BufferPool:
    """A cache of the latest buffers that were given back, up to `capacity` bytes."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._kept: list[tuple[int, Tensor]] = []

    def take(self, nbytes: int) -> Tensor:
        """A byte tensor of at least that size, and at most twice. The latest is the likeliest to be in the cache."""
        for index in reversed(range(len(self._kept))):
            if nbytes <= self._kept[index][0] <= 2 * nbytes:
                return self._kept.pop(index)[1]
        return host_bytes(nbytes)

    def give_back(self, buffer: Tensor) -> None:
        self._kept.append((buffer.nbytes, buffer))
        while len(self._kept) > _MOST or sum([nbytes for nbytes, _ in self._kept]) > self._capacity:
            del self._kept[0]
