"""Waiting for a peer: for how long, what is logged meanwhile, and who is blamed in the end."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable

from dualplane.errors import DualplaneError
from dualplane.formatting import name_ranks
from dualplane.health.faults import Fault
from dualplane.health.monitor import LAST_WORDS_SECONDS, Monitor, Status
from dualplane.system.jobs import TICK
from dualplane.system.stopwatch import Stopwatch

_FIRST_LOG_SECONDS = 30.0
_STILL_WAITING_SECONDS = 0.7  # a roll call holds up the ticks
_MOST_STACKS = 3
_LAST_ROLL = 1 << 62  # the number of a timeout's roll call, which no warning's can displace
_log = logging.getLogger("dualplane")


class Deadline:
    """Keeps the time for one call after another. Planes call `tick` while they wait; until then no clock is read.

    `partner` is the peer of a send or recv, and None for collectives, where `number` says which one is running.
    """

    def __init__(self, monitor: Monitor, timeout: float, partner: int | None = None) -> None:
        self.monitor, self.timeout, self.partner = monitor, timeout, partner
        self.number = 0
        self.since: float | None = None  # when the wait began: reset by each call, and by progress in a transfer
        self.describe: Callable[[], str] = lambda: "a call"
        self.on_tick: Callable[[], None] = lambda: None
        self._stopwatch = Stopwatch()
        self._next_log = 0.0
        self._known_roll = 0  # the job's latest roll call, when the wait began or was last due to be logged
        self._partner_left = 0.0
        self._last_tick = -1, -math.inf

    def tick(self, peer: int) -> None:
        """Raise if there is no point in waiting for `peer` any longer."""
        if fault := self.monitor.fault:
            if self.partner is None and 0 < self.number <= fault.finished and not self.monitor.is_past_hope():
                return
            raise self.monitor.error(fault)
        now = time.monotonic()
        self._last_tick = peer, now
        if self.since is None:
            self.since = now - TICK
            self._stopwatch = Stopwatch()
            self._known_roll = self.monitor.roll.number
            self._next_log = min(_FIRST_LOG_SECONDS, self.timeout / 2)
        self._check_departures(now)
        self.on_tick()
        waited = self._stopwatch.read() + TICK
        if waited >= self.timeout:
            raise self._time_out(peer)
        if waited >= self._next_log and self.timeout - waited > 0.5:
            self._next_log *= 2
            self._warn(peer, waited)

    def stalled_on(self) -> int | None:
        """The peer that is being waited for, if one is."""
        peer, when = self._last_tick
        return peer if time.monotonic() - when < _STILL_WAITING_SECONDS else None

    def _check_departures(self, now: float) -> None:
        left = dict(self.monitor.left)
        if self.partner is None:
            if gone := [rank for rank, calls in left.items() if calls < self.number]:
                raise self.monitor.deserted(gone)
        elif self.partner in left:
            self._partner_left = self._partner_left or now
            if now - self._partner_left > LAST_WORDS_SECONDS:
                raise self.monitor.deserted([self.partner])

    def _warn(self, peer: int, waited: float) -> None:
        """Say who is being waited for, unless another rank has done so meanwhile."""
        answers = self.monitor.roll_call(self._known_roll + 1)
        self._known_roll = self.monitor.roll.number
        if answers is not None and not self.monitor.fault:
            late = name_ranks(self._find_late(peer, answers))
            _log.warning("rank %d has waited %.0f s for %s in %s", self.monitor.rank, waited, late, self.describe())

    def _time_out(self, peer: int) -> DualplaneError:
        number = _LAST_ROLL
        while (answers := self.monitor.roll_call(number)) is None:
            self.monitor.await_verdict()
            number += 1
        late = self._find_late(peer, answers)
        sides: dict[str, list[int]] = {}
        for rank in late:
            sides.setdefault(answers[rank].stack if rank in answers else "", []).append(rank)
        lines = [f"rank {self.monitor.rank} waited {self.timeout:g} s for {name_ranks(late)} in {self.describe()}"]
        for stack, ranks in list(sides.items())[:_MOST_STACKS]:
            who = f"{name_ranks(ranks)} ({self.monitor.names[ranks[0]]}{', ...' if ranks[1:] else ''})"
            silent = "no answer: stopped, cut off by the network, or holding the GIL"
            lines.append(f"{who} is at:\n{stack.rstrip()}" if stack else f"{who}: {silent}")
        lines.append("If that is only slow, raise timeout= or DUALPLANE_TIMEOUT.")
        return self.monitor.declare(Fault("CommTimeoutError", "\n".join(lines), late))

    def _find_late(self, peer: int, answers: dict[int, Status]) -> list[int]:
        """Follow who waits for whom, to the ranks that wait for nobody."""
        present = [rank for rank in range(self.monitor.size) if rank not in self.monitor.left]

        def absent_from(number: int) -> set[int]:
            return {rank for rank in present if rank not in answers or answers[rank].calls < number}

        suspects = (absent_from(self.number) if self.partner is None else set()) or {peer}
        late, seen, queue = [], {self.monitor.rank, *suspects}, list(suspects)
        while queue:
            status = answers.get(rank := queue.pop())
            causes = set()
            if status and status.waits_for is not None:
                causes = {status.waits_for}
            elif status and status.in_collective:
                causes = absent_from(status.calls) or ({status.stalled_on} if status.stalled_on is not None else set())
            if not causes:
                late.append(rank)
            queue += causes - seen
            seen |= causes
        return sorted(late or suspects)
