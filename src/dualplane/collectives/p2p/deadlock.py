"""Finding a send or recv that will never be met, and turning it into a MismatchError.

A rank that has been blocked in one for a moment writes to its peer, over the liveness lines. If the peer is itself
blocked in a collective that the writer has not begun, neither can ever go on. If it is blocked in a send or recv, it
passes the letter on, and one that comes back to its author has gone round a cycle. Either way the blocked call is
answered with a refusal, so the ranks stay in step.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from dualplane.collectives import conflicts
from dualplane.collectives.conflicts import Report
from dualplane.collectives.executor import Handle
from dualplane.collectives.p2p.channel import Channel
from dualplane.collectives.team import Team
from dualplane.errors import DualplaneError, MismatchError

_PATIENCE = 0.2
_IN_A_COLLECTIVE = ()


class _Wait(NamedTuple):
    """One rank's blocked call."""

    rank: int
    src: int
    dst: int
    number: int  # among the channel's messages
    collectives: int  # that the rank has begun
    call: str
    site: str


class DeadlockDetector:
    """A chain lists waits, each blocked on the next one's rank, and the last on this rank."""

    def __init__(
        self, team: Team, channels: Mapping[tuple[int, int], Channel], open_channel: Callable[[int, int], Channel]
    ) -> None:
        self.enabled = True  # only while one thread makes all sends and receives is a blocked rank really stuck
        self._team, self._channels, self._open_channel = team, channels, open_channel
        self._monitor = team.lane.watch.monitor
        self._chains: list[list[_Wait]] = []
        self._written: tuple[_Wait | None, set[_Wait]] = None, set()  # for the current wait, the chains passed on
        self._lock = threading.Lock()

    def in_collective(self) -> None:
        """Called on each tick of a collective."""
        lane = self._team.lane
        for chain in self._live_chains() if self.enabled and lane.is_blocking() else ():
            if chain[-1].collectives < lane.watch.number and self._is_unmet(chain[-1]):
                self._answer(chain[-1], _IN_A_COLLECTIVE)

    def in_channel(self, channel: Channel) -> None:
        """Called on each tick of a send or recv."""
        watch, rank = channel.lane.watch, self._team.rank
        is_stuck = channel.is_unanswered and channel.lane.is_blocking()
        if not (self.enabled and is_stuck and watch.since and time.monotonic() - watch.since > _PATIENCE):
            return
        mine = _Wait(rank, *channel.ends, watch.number, self._team.lane.issued, *channel.report()[:2])
        if self._written[0] != mine:
            self._written = mine, set()
        for chain in ([], *self._live_chains()):
            first = chain[0] if chain else mine
            if chain and first == mine and self._is_unmet(chain[-1]):
                self._answer(chain[-1], chain)
            elif (not chain or first.rank < rank) and first not in self._written[1]:  # a cycle's lowest rank finds it
                self._written[1].add(first)
                self._monitor.send_to(channel.peer, [*chain, mine])

    def untangle(self, report: Report, deadlock: Any) -> DualplaneError:
        """This rank's call was refused. Release whoever waits for it in turn, and return the error."""
        team = self._team
        if deadlock == _IN_A_COLLECTIVE:
            error: DualplaneError = team.lane.run(report.call, "", None, team.dissent, (report,))
            return error
        cycle = [_Wait(*wait) for wait in deadlock]
        if place := [wait.rank for wait in cycle].index(team.rank):
            self._answer(cycle[place - 1], cycle).wait()
        table = conflicts.table(_by_report(cycle))
        remedy = "A send and its recv wait for each other. Let one rank receive first, or pass async_op=True."
        return MismatchError("\n".join(["ranks wait for each other", *table, remedy]), [wait.rank for wait in cycle])

    def _file(self, letter: Any) -> None:
        self._live_chains()
        with self._lock:
            self._chains.append([_Wait(*wait) for wait in letter])

    def _live_chains(self) -> list[list[_Wait]]:
        with self._lock:
            self._chains = [chain for chain in self._chains if self._is_unmet(chain[-1])]
            return list(self._chains)

    def _is_unmet(self, wait: _Wait) -> bool:
        channel = self._channels.get((wait.src, wait.dst))
        return channel is None or channel.lane.issued < wait.number

    def _answer(self, wait: _Wait, deadlock: Any) -> Handle[None]:
        channel = self._open_channel(wait.src, wait.dst)
        return channel.lane.start(channel.call, "", None, channel.break_deadlock, (deadlock,), here=False)


def _by_report(cycle: list[_Wait]) -> conflicts.Sides:
    sides: conflicts.Sides = {}
    for wait in cycle:
        sides.setdefault(Report(wait.call, wait.site), []).append(wait.rank)
    return sides
