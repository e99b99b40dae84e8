"""What the ranks tell each other over the liveness links: faults, departures, roll calls and surveys."""

from __future__ import annotations

import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from queue import SimpleQueue
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from dualplane import _torch, errors
from dualplane.errors import DualplaneError, PeerLostError, raise_if_interruption
from dualplane.formatting import name_ranks
from dualplane.health import faults
from dualplane.health.faults import CLOSED, Fault
from dualplane.health.liveness import LivenessLink, LivenessThread
from dualplane.system.jobs import TICK

IN_FLIGHT_SECONDS = 0.5  # what a peer sent just before it left or failed may take this long to be seen
_ROLL_CALL_SECONDS = 0.4
_ROLL_CALL_SECONDS_A_RANK = 0.003  # the caller reads every answer
_BLAMED = "_culprits"  # an error's note of the processes behind its `ranks`, by which another context finds its own
_log = logging.getLogger("dualplane")


class Status(NamedTuple):
    """A rank's answer to a roll call."""

    calls: int  # collectives that it has begun
    in_collective: bool
    waits_for: int | None  # the peer of the send or recv that it is blocked in
    stalled_on: int | None  # the peer whose bytes its collective is waiting for
    stack: str


class RollCall(NamedTuple):
    """A request for every rank's status. The job holds one at a time: the latest, and in a tie the lowest rank's."""

    number: int
    caller: int

    def outranks(self, other: RollCall) -> bool:
        return (self.number, -self.caller) > (other.number, -other.caller)


class Monitor:
    """One rank's view of whether the context still works.

    `names` say which process each rank is, and `numbers` what errors call it: by default its own number.
    """

    told = 0  # grows whenever the main thread raises a fault, of any context

    def __init__(
        self, rank: int, names: list[str], links: dict[int, LivenessLink], numbers: Sequence[int] | None = None
    ) -> None:
        self.rank = rank
        self.size = len(names)
        self.names = names
        self.numbers = numbers or range(self.size)
        self.number = self.numbers[rank]
        self.fault: Fault | None = None
        self.was_raised = False  # the program knows of the fault
        self.adopters: list[Monitor] = []  # of the open contexts that have adopted this one's process group
        self.on_fault: list[Callable[[], None]] = []
        self.left: dict[int, int] = {}  # ranks that closed their context, and the collectives that each had made
        self.aborts: dict[str, None] = {}  # a token for each time that a rank's GPU results may have become garbage
        self._shared: dict[str, dict[Any, Any]] = {"left": self.left, "why": {}, "abort": self.aborts, "ready": {}}
        self._failed_at: float | None = None
        self.last_roll_call = RollCall(0, rank)
        self.roll_call_seconds = _ROLL_CALL_SECONDS + self.size * _ROLL_CALL_SECONDS_A_RANK
        self._toward_caller = rank  # the neighbour that answers to the roll call are passed to
        self._answers: dict[int, Status] = {}  # on the caller
        self.report: Callable[[bool], bytes] | None = None  # this rank's answer to a survey, with or without its stack
        self._last_surveys: dict[int, int] = {}  # by caller. Links keep their order, so no survey overtakes another.
        self._own_surveys: WeakValueDictionary[int, SimpleQueue[bytes]] = WeakValueDictionary()
        self.attach(lambda: Status(0, False, None, None, ""), lambda message: None)
        self._thread = LivenessThread(links, self._on_notice, self._on_hangup, self._run_fault_callbacks)
        self._lock = self._thread.lock
        self._thread.start()

    def attach(self, status: Callable[[], Status], on_message: Callable[[Any], None]) -> None:
        """Say how to answer a roll call, and who takes `send_to`'s messages. The monitor runs before either exists."""
        self._status = status
        self._on_message = on_message

    # Faults

    def check(self) -> None:
        """Raise the fault, if there is one."""
        if self.fault:
            self.was_raised = True
            raise self.error(self.fault)

    def check_adopters(self) -> None:
        """A wait on a process group ends when a context on it has failed. Once that is closed, the group goes on."""
        for adopter in list(self.adopters):
            if adopter.fault and adopter.fault is not CLOSED:
                raise self.declare(self.translate(adopter.error(adopter.fault), ""))

    def note_raising(self) -> None:
        """An error is about to be raised on this thread. From one of autograd's, it reaches the main thread too."""
        is_programs = threading.current_thread() is threading.main_thread() or _torch.backward_id() >= 0
        if is_programs and self.fault not in (None, CLOSED):
            Monitor.told += 1

    def error(self, fault: Fault) -> DualplaneError:
        self.note_raising()
        error: DualplaneError = getattr(errors, fault.kind)(fault.text, [self.numbers[rank] for rank in fault.ranks])
        setattr(error, _BLAMED, tuple(self.names[rank] for rank in fault.ranks))
        return error

    def name(self, ranks: Iterable[int]) -> str:
        return name_ranks(self.numbers[rank] for rank in ranks)

    def fault_of(self, error: BaseException) -> Fault:
        """The fault for an error that has ended this rank's part in a call."""
        if isinstance(error, PeerLostError) and (departure := self.translate(error, "")).ranks:
            return departure
        return faults.exception(error, self.number)._replace(ranks=[self.rank])

    def translate(self, error: DualplaneError, where: str) -> Fault:
        """The fault behind an error, with the blame in this context's ranks. `where` is the context that raised it."""
        blamed = set(getattr(error, _BLAMED, ()))
        ranks = [rank for rank, name in enumerate(self.names) if name in blamed]
        is_renumbered = ranks and {self.numbers[rank] for rank in ranks} != set(error.ranks)
        renumbered = f" (here {self.name(ranks)})" if is_renumbered else ""
        headline, newline, rest = str(error).partition("\n")
        return Fault(type(error).__name__, f"{where and f'in {where}, '}{headline}{renumbered}{newline}{rest}", ranks)

    def declare(self, fault: Fault) -> DualplaneError:
        """Record a fault, unless there is an earlier one, and tell everybody. Returns the error to raise."""
        with self._lock:
            self._failed_at = self._failed_at or time.monotonic()
            if self.fault is None:
                self.fault = fault
                self._flood("fault", fault)
                self._thread.wake()
            return self.error(self.fault)

    def await_fault(self, seconds: float) -> Fault | None:
        with self._lock:
            return self._lock.wait_for(lambda: self.fault, seconds)

    def has_long_failed(self) -> bool:
        """Whether there has been a fault, so long ago that nothing can still be in flight."""
        return self._failed_at is not None and time.monotonic() - self._failed_at > IN_FLIGHT_SECONDS

    def catch_up(self) -> None:
        """Read what has arrived, in case the liveness thread has not had its turn yet."""
        with self._lock:
            self._thread.read(list(self._thread.links))

    def lost(self, peer: int) -> DualplaneError:
        """The error for a broken connection. The peer may be only a victim, so give the cause a moment to arrive."""
        with self._lock:
            self._lock.wait_for(lambda: self.fault or peer in self.left, timeout=1)
        return self.departed([peer]) if peer in self.left else self._died(peer)

    def departed(self, ranks: list[int]) -> DualplaneError:
        """The error for a call that needs ranks which have left. It becomes the fault if that call is abandoned."""
        text = (
            f"{self.name(ranks)} left (closed the context or exited) while rank {self.number} still needed "
            f"{'it' if len(ranks) == 1 else 'them'}. Every rank must make the same calls before it leaves."
        )
        if reason := self._shared["why"].get(ranks[0]):
            text += f"\nAs it left, {reason}"
        return self.error(self.fault or Fault("PeerLostError", text, ranks))

    def damaged(self, peer: int | None, detail: object) -> DualplaneError:
        """The error for bytes so wrong that there is no telling where the next message starts."""
        text = (
            f"rank {self.number} got damaged bytes{'' if peer is None else f' from {self.name([peer])}'} ({detail}). "
            "The ranks are out of step, so the context is closed. Check the hosts' network and memory."
        )
        return self.declare(Fault("DecodeError", text, [] if peer is None else [peer]))

    def _died(self, peer: int) -> DualplaneError:
        text = (
            f"{self.name([peer])} ({self.names[peer]}) died: it was killed, crashed, or exited without closing its "
            "context. Look at that rank's output, and at its host's log for an out-of-memory kill."
        )
        return self.declare(Fault("PeerLostError", text, [peer]))

    # Telling and asking the other ranks

    def wait_until_all_ready(self, check: Callable[[], None]) -> None:
        """A barrier. Notices keep their order, so whatever a rank does after it is heard after it."""
        with self._lock:
            self._share("ready", self.rank)
            while not self._lock.wait_for(lambda: len(self._shared["ready"]) == self.size, TICK):
                check()

    def announce_abort(self) -> None:
        """Tell everybody that this rank's GPU results may be garbage from now on."""
        with self._lock:
            self._share("abort", secrets.token_hex(8))

    def send_to(self, rank: int, message: Any) -> None:
        """Pass a message to one rank's `on_message`, each hop over the link that ends closest to it."""

        def distance(other: int) -> int:
            return min((rank - other) % self.size, (other - rank) % self.size)

        with self._lock:
            hop = min(self._thread.links, key=distance, default=self.rank)
            if distance(hop) < distance(self.rank):
                self._thread.send([hop], "message", rank, message)

    def roll_call(self, number: int) -> dict[int, Status] | None:
        """Ask every rank what it is doing. Those that are stopped, cut off or holding the GIL do not answer.

        Returns None if another rank, or thread, holds the roll call of that number or a later one.
        """
        mine = RollCall(number, self.rank)

        def is_over() -> bool:
            has_all = len(self._answers.keys() | self.left.keys()) >= self.size
            return has_all or bool(self.fault) or self.last_roll_call != mine

        with self._lock:
            if number <= self.last_roll_call.number:
                return None
            self._answer(mine, self.rank)
            self._lock.wait_for(is_over, self.roll_call_seconds)
            return dict(self._answers) if self.last_roll_call == mine else None

    def give_reason(self, error: BaseException) -> None:
        """Before `leave`: the exception that this rank is handling, for those that turn out to need it."""
        with self._lock:
            self._share("why", self.rank, self.fault_of(error).text)

    def leave(self, calls: int) -> None:
        """Tell everybody that this rank is going in good order, after that many collectives."""
        with self._lock:
            if self.fault is None:
                self.fault = CLOSED
                self.on_fault.clear()
                self._share("left", self.rank, calls)

    def survey(self, with_stacks: bool) -> SimpleQueue[bytes]:
        """Ask every rank for its `report`, and return the queue where those arrive. It has no bearing on roll calls."""
        reports: SimpleQueue[bytes] = SimpleQueue()
        with self._lock:
            number = self._last_surveys.get(self.rank, 0) + 1
            self._own_surveys[number] = reports
            self._take_survey(number, with_stacks, [self.rank])
        return reports

    def close(self) -> None:
        self._thread.close()
        self.on_fault.clear()

    # What the liveness thread calls

    def _on_notice(self, sender: int, notice: list[Any]) -> None:
        match notice:
            case "fault", fault:
                self.declare(Fault(*fault))
            case kind, key, value if kind in self._shared:
                self._share(kind, key, value)
            case "roll call", number, caller if RollCall(number, caller).outranks(self.last_roll_call):
                self._answer(RollCall(number, caller), sender)
            case "status", roll_call, rank, status if RollCall(*roll_call) == self.last_roll_call:
                self._pass_to_caller(rank, Status(*status))
            case "survey", number, with_stacks, path if number > self._last_surveys.get(path[0], 0):
                self._take_survey(number, with_stacks, [*path, self.rank])
            case "report", number, path, report:
                self._pass_back(number, path, report)
            case "message", self.rank, message:
                self._on_message(message)
            case "message", rank, message:
                self.send_to(rank, message)

    def _on_hangup(self, peer: int) -> None:
        if peer not in self.left:
            self._died(peer)

    def _run_fault_callbacks(self) -> None:
        """They release threads that are blocked inside gloo or NCCL."""
        while self.fault and self.on_fault:
            try:
                self.on_fault.pop()()
            except Exception as error:
                raise_if_interruption(error)
                _log.exception("could not abort pending work")

    def _share(self, kind: str, key: object, value: object = None) -> None:
        """Add an entry to one of the tables that every rank keeps a copy of, and pass it on if it is new."""
        if key not in self._shared[kind]:
            self._shared[kind][key] = value
            self._flood(kind, key, value)

    def _answer(self, roll_call: RollCall, sender: int) -> None:
        """Answers go to the caller alone, back the way that its call came, which leads past stopped ranks."""
        self.last_roll_call = roll_call
        self._toward_caller = roll_call.caller if roll_call.caller in self._thread.links else sender
        self._answers = {}
        self._flood("roll call", *roll_call)
        self._pass_to_caller(self.rank, self._status())

    def _pass_to_caller(self, rank: int, status: Status) -> None:
        if self.last_roll_call.caller == self.rank:
            self._answers[rank] = status
        else:
            self._thread.send([self._toward_caller], "status", self.last_roll_call, rank, status)

    def _take_survey(self, number: int, with_stacks: bool, path: list[int]) -> None:
        """`path` is the way that it has come, from its caller to this rank."""
        self._last_surveys[path[0]] = number
        self._thread.send(self._thread.links, "survey", number, with_stacks, path)
        if report := self.report:
            self._pass_back(number, path[:-1], report(with_stacks))

    def _pass_back(self, number: int, path: list[int], report: bytes) -> None:
        if path:
            self._thread.send(path[-1:], "report", number, path[:-1], report)
        elif (reports := self._own_surveys.get(number)) is not None:
            reports.put(report)

    def _flood(self, *notice: Any) -> None:
        """Tell every neighbour, and this process's waiting threads."""
        self._thread.send(self._thread.links, *notice)
        self._lock.notify_all()
