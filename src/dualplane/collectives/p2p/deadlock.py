"""Finding a send or recv that will never be met, and turning it into a MismatchError.

A rank that has been blocked in one for a moment tells its peer, over the liveness links. If the peer is itself blocked
in a collective that the sender has not begun, neither can ever go on. If it is blocked in a send or recv, it adds its
own call and passes the chain on, and a chain that comes back to its first rank has gone round a cycle. Either way the
blocked call is answered with a refusal, so the ranks stay in step.
"""

import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from dualplane.collectives import mismatch
from dualplane.collectives.executor import Executor
from dualplane.collectives.mismatch import CallReport
from dualplane.collectives.p2p.channel import Channel
from dualplane.collectives.pending import Handle
from dualplane.errors import DualplaneError, MismatchError
from dualplane.formatting import list_sides
from dualplane.health.monitor import Monitor

_SUSPECT_SECONDS = 0.2
_IN_A_COLLECTIVE = ()  # in place of a cycle


class _BlockedCall(NamedTuple):
    """One rank's send or recv that has not been met."""

    rank: int
    src: int
    dst: int
    number: int  # among the channel's messages
    collectives: int  # that the rank has begun
    call: str
    site: str


_Chain = list[_BlockedCall]  # each blocked on the next one's rank, and the last on this rank


class DeadlockDetector:
    """One rank's part in finding sends and receives that wait for each other, or for a rank in a collective.

    Args:
        monitor: Carries the chains.
        collectives: The executor of the context's collectives.
        refuse_with: Stops a collective on every rank, and returns their error.
        channels: The open channels, by sender and receiver.
        open_channel: Gives one of them, or opens it.
    """

    def __init__(
        self,
        monitor: Monitor,
        collectives: Executor,
        refuse_with: Callable[[CallReport], DualplaneError],
        channels: Mapping[tuple[int, int], Channel],
        open_channel: Callable[[int, int], Channel],
    ) -> None:
        self.is_enabled: Callable[[], bool] = lambda: True  # a blocked rank is stuck only if no other thread may call
        self.is_backend = False
        self._monitor = monitor
        self._collectives = collectives
        self._refuse_with = refuse_with
        self._channels = channels
        self._open_channel = open_channel
        self._chains: list[_Chain] = []
        self._own: _BlockedCall | None = None
        self._passed_on: set[_BlockedCall] = set()  # while `_own` has lasted: the first call of each chain
        self._lock = threading.Lock()

    def on_message(self, chain: Any) -> None:
        """Called on the monitor's thread, with a peer's chain."""
        self._live_chains()
        with self._lock:
            self._chains.append([_BlockedCall(*call) for call in chain])

    def check_collective(self) -> None:
        """Called on each tick of a collective."""
        if self.is_enabled() and self._collectives.is_blocking():
            for *_, last in self._live_chains():
                if last.collectives < self._collectives.deadline.number and self._is_unmet(last):
                    self._answer(last, _IN_A_COLLECTIVE)

    def check_channel(self, channel: Channel) -> None:
        """Called on each tick of a send or recv."""
        deadline = channel.executor.deadline
        is_stuck = channel.is_unanswered and channel.executor.is_blocking() and self.is_enabled()
        if not (is_stuck and deadline.since and time.monotonic() - deadline.since > _SUSPECT_SECONDS):
            return
        rank = self._monitor.rank
        report = channel.report()
        own = _BlockedCall(rank, *channel.ends, deadline.number, self._collectives.issued, report.call, report.site)
        if own != self._own:
            self._own = own
            self._passed_on = set()
        for chain in ([], *self._live_chains()):
            first = chain[0] if chain else own
            if chain and first == own and self._is_unmet(chain[-1]):
                self._answer(chain[-1], chain)
            elif (not chain or first.rank < rank) and first not in self._passed_on:  # a cycle's lowest rank finds it
                self._passed_on.add(first)
                self._monitor.send_to(channel.peer, [*chain, own])

    def resolve(self, report: CallReport, deadlock: Any) -> DualplaneError:
        """This rank's call was refused. Release whoever waits for it in turn, and return the error."""
        if deadlock == _IN_A_COLLECTIVE:
            error: DualplaneError = self._collectives.run(report.call, "", None, self._refuse_with, (report,))
            return error
        cycle = [_BlockedCall(*call) for call in deadlock]
        ranks = [call.rank for call in cycle]
        if place := ranks.index(self._monitor.rank):
            self._answer(cycle[place - 1], cycle).wait()
        sides: mismatch.Sides = {}
        for call in cycle:
            sides.setdefault(CallReport(call.call, call.site), []).append(self._monitor.numbers[call.rank])
        lines = ["ranks wait for each other", *list_sides(mismatch.describe_sides(sides))]
        remedy = "use isend and irecv" if self.is_backend else "pass async_op=True"
        lines.append(f"A send and its recv wait for each other. Let one rank receive first, or {remedy}.")
        return MismatchError("\n".join(lines), [self._monitor.numbers[rank] for rank in ranks])

    def _live_chains(self) -> list[_Chain]:
        with self._lock:
            self._chains = [chain for chain in self._chains if self._is_unmet(chain[-1])]
            return list(self._chains)

    def _is_unmet(self, call: _BlockedCall) -> bool:
        channel = self._channels.get((call.src, call.dst))
        return channel is None or channel.executor.issued < call.number

    def _answer(self, call: _BlockedCall, deadlock: Any) -> Handle[None]:
        channel = self._open_channel(call.src, call.dst)
        return channel.executor.start(channel.call, "", None, channel.break_deadlock, (deadlock,), here=False)
