"""Waiting for a peer: for how long, what is logged meanwhile, and who is blamed in the end."""

from __future__ import annotations

import dataclasses
import logging
import math
import time
from collections.abc import Callable

from dualplane.errors import DualplaneError
from dualplane.health.faults import Fault
from dualplane.health.monitor import IN_FLIGHT_SECONDS, Monitor, Status
from dualplane.system.jobs import TICK
from dualplane.system.stopwatch import Stopwatch

_FIRST_WARNING_SECONDS = 30.0
_STILL_WAITING_SECONDS = 0.7  # a roll call holds up the ticks
_MOST_STACKS = 3
_FINAL_ROLL_CALL = 1 << 62  # the number of a timeout's roll call, which no warning's can displace
_SILENT = "no answer: stopped, cut off by the network, or holding the GIL"
_log = logging.getLogger("dualplane")


@dataclasses.dataclass(eq=False)
class Deadline:
    """The clock of one call after another, which raises their `CommTimeoutError`.

    A transport calls `tick` every `TICK` seconds while it is blocked. A call that never blocks reads no clock.
    """

    monitor: Monitor
    timeout: float
    partner: int | None  # the peer of a send or recv, and None for collectives
    describe: Callable[[], str]  # names the running call and its line
    on_tick: Callable[[], None]
    is_awaited: Callable[[], bool] = lambda: True  # the clock stands still while it is not

    def __post_init__(self) -> None:
        self.number = 0  # of the running call
        self.since: float | None = None  # when the wait began: reset by each call, and by progress in a transfer
        self._partner_left_at = 0.0
        self._last_tick = -1, -math.inf  # the awaited peer, and the time

    def tick(self, peer: int) -> None:
        """Raise if there is no point in waiting for `peer` any longer: after a fault, a departure or the timeout."""
        if fault := self.monitor.fault:
            failed_rank_did_its_part = self.partner is None and 0 < self.number <= fault.finished
            if failed_rank_did_its_part and not self.monitor.has_long_failed():
                return
            raise self.monitor.error(fault)
        now = time.monotonic()
        self._last_tick = peer, now
        self._check_departures(now)
        if not self.is_awaited():
            self.since = None
            return
        if self.since is None:
            self._begin_wait(now - TICK)
        self.monitor.check_adopters()
        self.on_tick()
        waited = self._stopwatch.read() + TICK
        if waited >= self.timeout:
            raise self._timeout_error(peer)
        if waited >= self._next_warning and self.timeout - waited > 0.5:
            self._warn(peer, waited)

    def stalled_on(self) -> int | None:
        """The peer that is being waited for, if one is."""
        peer, when = self._last_tick
        return peer if time.monotonic() - when < _STILL_WAITING_SECONDS else None

    def _begin_wait(self, since: float) -> None:
        self.since = since
        self._stopwatch = Stopwatch()
        self._next_warning = min(_FIRST_WARNING_SECONDS, self.timeout / 2)
        self._known_roll_call = self.monitor.last_roll_call.number

    def _check_departures(self, now: float) -> None:
        left = dict(self.monitor.left)
        if self.partner is None:
            if gone := [rank for rank, calls in left.items() if calls < self.number]:
                raise self.monitor.departed(gone)
        elif self.partner in left:
            self._partner_left_at = self._partner_left_at or now
            if now - self._partner_left_at > IN_FLIGHT_SECONDS:
                raise self.monitor.departed([self.partner])

    def _warn(self, peer: int, waited: float) -> None:
        """Log who is being waited for, unless another rank has held a roll call, and so has done it, meanwhile."""
        self._next_warning *= 2
        answers = self.monitor.roll_call(self._known_roll_call + 1)
        self._known_roll_call = self.monitor.last_roll_call.number
        if answers is not None and not self.monitor.fault:
            late = self.monitor.name(self._find_late(peer, answers))
            _log.warning("rank %d has waited %.0f s for %s in %s", self.monitor.number, waited, late, self.describe())

    def _timeout_error(self, peer: int) -> DualplaneError:
        """Ask who is late, and fail the context on every rank with their names and stacks."""
        number = _FINAL_ROLL_CALL
        while (answers := self.monitor.roll_call(number)) is None:
            # Another rank has timed out too. Its fault will do, unless it falls silent itself.
            if fault := self.monitor.await_fault(2 * self.monitor.roll_call_seconds):
                return self.monitor.error(fault)
            number += 1
        late = self._find_late(peer, answers)
        ranks_at: dict[str, list[int]] = {}
        for rank in late:
            ranks_at.setdefault(answers[rank].stack if rank in answers else "", []).append(rank)
        name = self.monitor.name
        lines = [f"rank {self.monitor.number} waited {self.timeout:g} s for {name(late)} in {self.describe()}"]
        for stack, ranks in list(ranks_at.items())[:_MOST_STACKS]:
            who = f"{name(ranks)} ({self.monitor.names[ranks[0]]}{', ...' if ranks[1:] else ''})"
            lines.append(f"{who} is at:\n{stack.rstrip()}" if stack else f"{who}: {_SILENT}")
        lines.append("If that is only slow, raise timeout= or DUALPLANE_TIMEOUT.")
        return self.monitor.declare(Fault("CommTimeoutError", "\n".join(lines), late))

    def _find_late(self, peer: int, answers: dict[int, Status]) -> list[int]:
        """Follow who waits for whom, to the ranks that wait for nobody."""
        present = [rank for rank in range(self.monitor.size) if rank not in self.monitor.left]

        def absent_from(number: int) -> set[int]:
            return {rank for rank in present if rank not in answers or answers[rank].calls < number}

        def awaited_by(status: Status | None) -> set[int]:
            if status and status.waits_for is not None:
                return {status.waits_for}
            if status and status.in_collective:
                return absent_from(status.calls) or (set() if status.stalled_on is None else {status.stalled_on})
            return set()

        suspects = absent_from(self.number) if self.partner is None else set()
        suspects = suspects or {peer}
        late = []
        reached = list(suspects)
        seen = {self.monitor.rank, *suspects}
        for rank in reached:  # which grows meanwhile
            awaited = awaited_by(answers.get(rank))
            if not awaited:
                late.append(rank)
            reached += awaited - seen
            seen |= awaited
        return sorted(late or suspects)
