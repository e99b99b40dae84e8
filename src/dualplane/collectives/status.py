"""What a Communicator shows to `dualplane status`."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from dualplane.health.status import Period
from dualplane.health.status_server import BlockingCall, StatusSource

if TYPE_CHECKING:
    from dualplane.collectives.communicator import Communicator


class CommunicatorStatus(StatusSource):
    """The present calls and the waits of one Communicator, read from the counters that its calls keep anyway."""

    def __init__(self, comm: Communicator) -> None:
        peers = comm.world.peers
        processes = [(peer.hostname, peer.pid) for peer in peers]
        super().__init__(comm.monitor, comm.world.global_ranks, processes, repr(peers[0]))
        self.other_calls: dict[object, tuple[float, str, str]] = {}  # in no executor: each one's start, name and line
        self._comm = comm
        self._counted = 0.0  # of the seconds in collectives

    def blocking_calls(self) -> list[BlockingCall]:
        executors = self._comm.executor, *(channel.executor for channel in self._comm.channels)
        calls = [call for executor in executors if (call := executor.blocking_call())]
        for began, name, site in list(self.other_calls.values()):
            calls.append(BlockingCall(time.monotonic() - began, name, site, None))
        return calls

    def add_figures_to(self, period: Period) -> None:
        comm = self._comm
        seconds = comm.executor.seconds + (comm.fast_calls.seconds if comm.fast_calls else 0)
        period.in_calls += seconds - self._counted
        self._counted = seconds
        for peer, waited in comm.router.take_waits():
            if peer != comm.world.topology.parent:  # which answers only once all have come
                period.add_wait(self.global_ranks[peer], waited)
        for channel in comm.channels:
            waited = sum(waited for _, waited in channel.router.take_waits())
            is_posted_ahead = channel.executor.running and not channel.executor.is_blocking()
            if waited and not is_posted_ahead:
                period.in_calls += waited
                period.add_wait(self.global_ranks[channel.peer], waited)
