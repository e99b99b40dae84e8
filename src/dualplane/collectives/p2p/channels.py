"""The channels of one rank, each opened at its first use."""

import threading
from collections.abc import Callable, Iterator

from dualplane.collectives.executor import Executor
from dualplane.collectives.mismatch import CallReport
from dualplane.collectives.p2p.channel import Channel
from dualplane.collectives.p2p.deadlock import DeadlockDetector
from dualplane.errors import DualplaneError
from dualplane.transport.router import Routers
from dualplane.world.world import World


class Channels:
    """A rank's open channels. `collectives` and `refuse_with` are for their DeadlockDetector."""

    def __init__(
        self, world: World, routers: Routers, collectives: Executor, refuse_with: Callable[[CallReport], DualplaneError]
    ) -> None:
        self._world = world
        self._routers = routers
        self._open: dict[tuple[int, int], Channel] = {}
        self._lock = threading.Lock()
        self._home_thread = threading.get_ident()
        self.deadlocks = DeadlockDetector(world.monitor, collectives, refuse_with, self._open, self.open)
        self.deadlocks.is_backend = world.is_backend

    def __iter__(self) -> Iterator[Channel]:
        return iter(list(self._open.values()))

    def between(self, src: int, dst: int) -> Channel:
        """The channel for a send or recv of the program's."""
        if threading.get_ident() != self._home_thread:
            self.deadlocks.is_enabled = lambda: False
        return self._open.get((src, dst)) or self.open(src, dst)

    def clear(self) -> None:
        self._open.clear()

    def open(self, src: int, dst: int) -> Channel:
        self._world.monitor.check()
        with self._lock:
            if (src, dst) not in self._open:
                self._open[src, dst] = Channel(self._world, self._routers, src, dst, self.deadlocks)
            return self._open[src, dst]
