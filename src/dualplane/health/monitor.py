"""A thread that listens on the liveness lines, and spreads what it hears: faults, departures and roll calls."""

from __future__ import annotations

import logging
import secrets
import select
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import msgpack

from dualplane import errors
from dualplane.errors import ignoring, raise_if_interruption
from dualplane.formatting import name_ranks
from dualplane.health import faults
from dualplane.health.faults import Fault
from dualplane.health.liveness import LivenessLink
from dualplane.system import sockets

LAST_WORDS_SECONDS = 0.5  # what a peer sent just before it left or failed may take this long to be seen
_MUSTER_TICK = 0.05
_ROLL_CALL_SECONDS = 0.4
_ROLL_CALL_SECONDS_A_RANK = 0.003  # the caller reads every answer
_log = logging.getLogger("dualplane")


class Status(NamedTuple):
    """A rank's answer to a roll call."""

    calls: int  # collectives that it has begun
    in_collective: bool
    waits_for: int | None  # the peer of the send or recv that it is blocked in
    stalled_on: int | None  # the peer whose bytes its collective is waiting for
    stack: str


class Roll(NamedTuple):
    """A roll call. The job holds one at a time: the latest, and of several at once the lowest rank's."""

    number: int
    caller: int

    def outranks(self, other: Roll) -> bool:
        return (self.number, -self.caller) > (other.number, -other.caller)


class Monitor:
    """Knows whether the context still works. It sleeps until a line has something to say, so it costs nothing."""

    def __init__(self, rank: int, names: list[str], lines: dict[int, LivenessLink]) -> None:
        self.rank, self.size, self.names = rank, len(names), names
        self.fault: Fault | None = None
        self.was_raised = False  # the program knows of the fault
        self.spoilings: set[str] = set()  # a token for each time that a rank's GPU results may have become garbage
        self.left: dict[int, int] = {}  # ranks that closed their context, and the collectives that each had made
        self.status: Callable[[], Status] = lambda: Status(0, False, None, None, "")
        self.on_letter: Callable[[Any], None] = lambda letter: None
        self.on_fault: list[Callable[[], None]] = []
        self.roll = Roll(0, rank)  # the latest that this rank has heard of
        self._lines = lines
        self._news = threading.Condition()
        self._first_trouble: float | None = None
        self._toward_caller = rank  # the neighbour that answers to `roll` are passed to
        self._answers: dict[int, Status] = {}  # on the caller
        self._ready: set[int] = set()
        self._closing = False
        self._alarm, self._alarm_button = map(sockets.private, socket.socketpair())
        self._thread = threading.Thread(target=self._listen, name="dualplane-monitor", daemon=True)
        self._thread.start()

    def check(self) -> None:
        if self.fault:
            self.was_raised = True
            raise self.error(self.fault)

    def error(self, fault: Fault) -> errors.DualplaneError:
        error: errors.DualplaneError = getattr(errors, fault.kind)(fault.text, fault.ranks)
        error._culprits = tuple(self.names[rank] for rank in fault.ranks)
        return error

    def translate(self, error: errors.DualplaneError, where: str) -> Fault:
        """Another context's fault, with the blame in this one's ranks."""
        culprits = set(error._culprits)
        ranks = [rank for rank, name in enumerate(self.names) if name in culprits]
        renumbered = f" (here {name_ranks(ranks)})" if ranks and tuple(ranks) != error.ranks else ""
        headline, newline, rest = str(error).partition("\n")
        return Fault(type(error).__name__, f"in {where}, {headline}{renumbered}{newline}{rest}", ranks)

    def declare(self, fault: Fault) -> errors.DualplaneError:
        """Record a fault, unless there is an earlier one, and tell everybody. Returns the error to raise."""
        with self._news:
            self._first_trouble = self._first_trouble or time.monotonic()
            if self.fault is None:
                self.fault = fault
                self._flood("fault", fault)
                self._news.notify_all()
                self._wake()
            return self.error(self.fault)

    def spoil(self) -> None:
        """Tell everybody that this rank's GPU results may be garbage from now on."""
        with self._news:
            self._hear(self.rank, "spoiled", [secrets.token_hex(8)])

    def is_past_hope(self) -> bool:
        """Whether there has been a fault, so long ago that nothing can still be on its way."""
        return self._first_trouble is not None and time.monotonic() - self._first_trouble > LAST_WORDS_SECONDS

    def catch_up(self) -> None:
        """Hear what has arrived, in case the monitor's thread has not had its turn yet."""
        with self._news:
            self._read(list(self._lines))

    def lost(self, peer: int) -> errors.DualplaneError:
        """The error for a broken connection. The peer may be only a victim, so give the cause a moment to arrive."""
        with self._news:
            self._news.wait_for(lambda: self.fault or peer in self.left, timeout=1)
        return self.deserted([peer]) if peer in self.left else self.declare(faults.death(peer, self.names[peer]))

    def deserted(self, ranks: list[int]) -> errors.DualplaneError:
        """The error for a call that needs ranks which have closed their context."""
        return self.error(self.fault) if self.fault else self.declare(faults.departure(ranks, self.rank))

    def damaged(self, peer: int | None, detail: object) -> errors.DualplaneError:
        """The error for bytes so wrong that there is no telling where the next message starts."""
        return self.declare(faults.damage(peer, self.rank, detail))

    def muster(self, tick: Callable[[], None]) -> None:
        """Wait until every rank is ready. Notices keep their order, so whatever a rank does next is heard later."""
        with self._news:
            self._hear(self.rank, "ready", [self.rank])
            while not self._news.wait_for(lambda: len(self._ready) == self.size, _MUSTER_TICK):
                tick()

    def roll_call(self, number: int) -> dict[int, Status] | None:
        """Ask every rank what it is doing. Those that are stopped, cut off or holding the GIL do not answer.

        Returns None if another rank, or thread, holds the roll call of that number or a later one.
        """
        roll = Roll(number, self.rank)

        def is_over() -> bool:
            return bool(self.fault) or self.roll != roll or len(self._answers.keys() | self.left.keys()) >= self.size

        with self._news:
            if number <= self.roll.number:
                return None
            self._answer(roll, self.rank)
            self._news.wait_for(is_over, self._roll_call_seconds())
            return dict(self._answers) if self.roll == roll else None

    def await_verdict(self) -> None:
        """Raise the fault that another rank's roll call ends in, unless that rank falls silent itself."""
        with self._news:
            if fault := self._news.wait_for(lambda: self.fault, 2 * self._roll_call_seconds()):
                raise self.error(fault)

    def write_to(self, rank: int, letter: Any) -> None:
        """Pass a letter to one rank's `on_letter`, each hop over the line that ends closest to it."""

        def distance(other: int) -> int:
            return min((rank - other) % self.size, (other - rank) % self.size)

        with self._news:
            hop = min(self._lines, key=distance, default=self.rank)
            if distance(hop) < distance(self.rank):
                self._lines[hop].send(_pack("letter", rank, letter))

    def leave(self, calls: int) -> None:
        """Tell everybody that this rank is going in good order, after that many collectives."""
        with self._news:
            if self.fault is None:
                self.fault, self.left[self.rank] = faults.CLOSED, calls
                self.on_fault.clear()
                self._flood("left", self.rank, calls)
                self._news.notify_all()

    def close(self) -> None:
        self._closing = True
        self._wake()
        self._thread.join(10)
        self._react()
        with self._news:
            for line in self._lines.values():
                line.receive()  # closing with unread bytes would reset the line, and could drop the last notice
                line.socket.close()
            self._lines = {}
        self._alarm.close()
        self._alarm_button.close()
        self.on_fault.clear()

    def _listen(self) -> None:
        while not self._closing:
            with self._news:
                peers = {line.socket.fileno(): peer for peer, line in self._lines.items()}
                backlog = any(line.unsent for line in self._lines.values())
            poller = select.poll()
            for descriptor in (self._alarm.fileno(), *peers):
                poller.register(descriptor, select.POLLIN)
            ready = poller.poll(50 if backlog else None)
            with self._news:
                self._read([peers[descriptor] for descriptor, _ in ready if descriptor in peers])
            if any(descriptor not in peers for descriptor, _ in ready):
                self._alarm.recv(4096)
            self._react()

    def _read(self, peers: list[int]) -> None:
        arrived = {peer: self._lines[peer].receive() for peer in peers if peer in self._lines}
        for peer, notices in arrived.items():
            for kind, *body in notices or ():
                self._hear(peer, kind, body)
        for peer, notices in arrived.items():
            if notices is None:
                self._lines.pop(peer).socket.close()
                if peer not in self.left:
                    self.declare(faults.death(peer, self.names[peer]))
        for line in self._lines.values():
            if line.unsent:
                line.send()
        self._news.notify_all()

    def _hear(self, sender: int, kind: str, body: list[Any]) -> None:
        if kind == "fault":
            self.declare(Fault(*body[0]))
        elif kind == "left" and body[0] not in self.left:
            self.left[body[0]] = body[1]
            self._flood(kind, *body)
        elif kind == "ready" and body[0] not in self._ready:
            self._ready.add(body[0])
            self._flood(kind, *body)
        elif kind == "spoiled" and body[0] not in self.spoilings:
            self.spoilings.add(body[0])
            self._flood(kind, *body)
        elif kind == "roll" and Roll(*body[0]).outranks(self.roll):
            self._answer(Roll(*body[0]), sender)
        elif kind == "status" and Roll(*body[0]) == self.roll:
            self._pass_on(body[1], Status(*body[2]))
        elif kind == "letter" and body[0] == self.rank:
            self.on_letter(body[1])
        elif kind == "letter":
            self.write_to(*body)

    def _react(self) -> None:
        """Run the fault's callbacks, which release threads that are blocked inside gloo or NCCL."""
        while self.fault and self.on_fault:
            try:
                self.on_fault.pop()()
            except Exception as error:
                raise_if_interruption(error)
                _log.exception("could not abort pending work")

    def _roll_call_seconds(self) -> float:
        return _ROLL_CALL_SECONDS + self.size * _ROLL_CALL_SECONDS_A_RANK

    def _answer(self, roll: Roll, sender: int) -> None:
        """Answers go to the caller alone, back the way that its call came, which leads past stopped ranks."""
        self.roll = roll
        self._toward_caller = roll.caller if roll.caller in self._lines else sender
        self._answers = {}
        self._flood("roll", roll)
        self._pass_on(self.rank, self.status())

    def _pass_on(self, rank: int, status: Status) -> None:
        if self.roll.caller == self.rank:
            self._answers[rank] = status
        elif line := self._lines.get(self._toward_caller):
            line.send(_pack("status", self.roll, rank, status))

    def _flood(self, *notice: Any) -> None:
        data = _pack(*notice)
        for line in self._lines.values():
            line.send(data)

    def _wake(self) -> None:
        with ignoring(OSError):
            self._alarm_button.send(b"!")


def _pack(*notice: Any) -> bytes:
    return bytes(msgpack.packb(notice, unicode_errors="backslashreplace"))
