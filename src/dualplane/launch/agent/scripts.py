"""A host's scripts, as their agent sees them. Those that have a supervisor can move from round to round, warm."""

import contextlib
import dataclasses
import logging
import signal
import socket
from multiprocessing import connection
from typing import Any

from dualplane import _torch
from dualplane.launch.agent.roster import Round
from dualplane.launch.agent.watchdog import ScriptWatchdog, end_groups
from dualplane.launch.common import agent_messages as messages
from dualplane.system.agent_board import FOLDER_VARIABLE, ROUND_VARIABLE, AgentBoard
from dualplane.system.stopwatch import Stopwatch

_log = logging.getLogger("dualplane")

_STOPPING_SECONDS = 30.0
_POLL_SECONDS = 0.01


@dataclasses.dataclass
class _Seat:
    """One script's supervisor, as far as it has made itself known."""

    pipe: "connection.Connection[Any, Any] | None" = None
    calls: int = 0  # of `run_elastic`. Other hosts' scripts would be at their first.
    is_ready: bool = False  # It has no worker, and waits for a round.
    kept: dict[str, str] = dataclasses.field(default_factory=dict)  # the variables of its place that it has read


class HostScripts:
    """The processes that torchelastic starts on this host, and the connections to their supervisors."""

    def __init__(self, workers: _torch.AgentWorkers, board: AgentBoard, host: str, watchdog: ScriptWatchdog) -> None:
        self.result: _torch.WorkersResult | None = None  # once they have ended by themselves
        self.news: list[object] = []  # from the supervisors, for the agent to take
        self._workers = workers
        self._board = board
        self._host = host
        self._watchdog = watchdog
        self._seats: list[_Seat] = []  # by local rank; none while no script runs
        self._callers: list[connection.Connection[Any, Any]] = []
        self._round: Round | None = None  # the one that they are to train in
        self._restarts = 0
        self._is_ending = False
        self._listener = socket.socket(socket.AF_UNIX)
        with messages.socket_path(board.folder) as path:
            self._listener.bind(path)
        self._listener.listen(workers.count)

    @property
    def are_started(self) -> bool:
        return bool(self._seats)

    @property
    def are_ready(self) -> bool:
        return self.are_started and all(seat.is_ready for seat in self._seats)

    @property
    def are_warm(self) -> bool | None:
        """Whether such scripts can get ready with no peer. None until they have shown it."""
        if not self.are_started or any(seat.calls == 0 for seat in self._seats):
            return None
        return all(seat.calls == 1 and "MASTER_PORT" not in seat.kept for seat in self._seats)

    def prepare(self, expected: Round) -> None:
        """Start the scripts with the place that they are likely to get. Their supervisors wait for the real one."""
        self._start(expected, {ROUND_VARIABLE: ""})

    def enter(self, round: Round, restarts: int) -> None:
        """Have the scripts train in a round: those that wait for one if they can, and otherwise new ones."""
        self._restarts = restarts
        stale = {
            name
            for local_rank, seat in enumerate(self._seats)
            for name, value in self._place(round, local_rank).items()
            if seat.kept.get(name, value) != value
        }
        if stale and self.are_warm:
            _log.warning(
                "The script starts again from its top, since it has read %s, which has changed. To stay warm, use "
                "ctx.rank and ctx.world_size, or read the variable inside the function.",
                " and ".join(sorted(stale)),
            )
        if stale or not self.are_ready or not self.are_warm:
            self.end()
            self._start(round, self._about(round))
        self._round = round
        self._send_places()

    def defer_sigterm(self) -> None:
        """Have a SIGTERM to the whole host leave the scripts time to hand over, unless it is ours that they get."""
        if not self._is_ending:
            self._board.set_sigterm("hand over")

    def poll(self) -> None:
        """Take in what the supervisors have said, and see whether the scripts have ended."""
        if connection.wait([self._listener], 0):
            self._callers.append(connection.Connection(self._listener.accept()[0].detach()))
        while pipes := connection.wait(self._callers, 0):
            for pipe in [pipe for pipe in self._callers if pipe in pipes]:
                self._receive(pipe)
        self._send_places()
        if self.are_started and (result := self._workers.poll()) is not None:
            self.result = result
            if result.is_failed():
                self.end()
            self._hang_up()

    def stop_training(self, *, at_once: bool, grace: float) -> None:
        """Stop the workers. Scripts stay up if each has a supervisor, and otherwise have `grace` seconds to exit.

        `at_once` lets no worker write any more.
        """
        self._round = None
        for seat in self._seats:
            if not seat.is_ready:
                self._send(seat, messages.StopRound(at_once))
        stopwatch = Stopwatch()
        while self.are_started and not self.are_ready:
            if stopwatch.read() >= (_STOPPING_SECONDS if all(seat.pipe for seat in self._seats) else grace):
                return self.end(signal.SIGKILL if at_once else signal.SIGTERM)
            connection.wait([self._listener, *self._callers], _POLL_SECONDS)
            self.poll()

    def end(self, number: signal.Signals = signal.SIGTERM) -> None:
        """End the scripts, and whatever else is in their process groups."""
        if self.are_started:
            self._is_ending = True
            self._board.set_sigterm("end")
            end_groups(self._workers.pids, number, self._workers.shutdown_seconds)
            self._workers.stop(number)
            self._hang_up()

    def close(self) -> None:
        self._hang_up()
        self._listener.close()

    def _start(self, round: Round, variables: dict[str, str]) -> None:
        self._board.set_sigterm("unknown")
        self._is_ending = False
        self.result = None
        self._seats = [_Seat() for _ in range(self._workers.count)]
        shared = {FOLDER_VARIABLE: str(self._board.folder), **variables}
        own = [{messages.SEAT_VARIABLE: str(index), **shared} for index in range(self._workers.count)]
        self._workers.start(round.ranks_of(self._host).start, round.world_size, self._restarts, own)
        self._watchdog.watch(self._workers.pids)

    def _hang_up(self) -> None:
        self._round = None
        self._seats = []
        self._watchdog.watch([])
        while self._callers:
            self._callers.pop().close()

    def _receive(self, pipe: "connection.Connection[Any, Any]") -> None:
        try:
            message = pipe.recv()
        except (EOFError, OSError):
            self._callers.remove(pipe)
            pipe.close()
            for seat in self._seats:
                if seat.pipe is pipe:
                    seat.pipe = None
                    seat.is_ready = False
            return
        if not isinstance(message, messages.ReadyForRound):
            self.news.append(message)
        elif self.are_started:
            seat = self._seats[message.seat]
            seat.calls += seat.pipe is not pipe
            seat.pipe = pipe
            seat.kept = message.kept
            seat.is_ready = True
            if self._round is not None and message.last_round == self._round.number:
                self.news.append(messages.RoundFailed(None, "a supervisor has left the round"))
                self._round = None

    def _send_places(self) -> None:
        for local_rank, seat in enumerate(self._seats):
            if seat.is_ready and self._round is not None:
                seat.is_ready = False
                self._send(seat, messages.StartRound(self._place(self._round, local_rank) | self._about(self._round)))

    def _send(self, seat: _Seat, message: object) -> None:
        """If the supervisor is dead, it is `_receive` that says so."""
        if seat.pipe is not None:
            with contextlib.suppress(OSError):
                seat.pipe.send(message)

    def _place(self, round: Round, local_rank: int) -> dict[str, str]:
        """torchrun's variables, as far as they differ from round to round."""
        first = next(iter(round.members.values()))
        rank = round.ranks_of(self._host)[local_rank]
        values = {
            "RANK": rank,
            "ROLE_RANK": rank,
            "WORLD_SIZE": round.world_size,
            "ROLE_WORLD_SIZE": round.world_size,
            "GROUP_RANK": list(round.members).index(self._host),
            "GROUP_WORLD_SIZE": len(round.members),
            "MASTER_ADDR": first.address,
            "MASTER_PORT": first.port,
            "TORCHELASTIC_RESTART_COUNT": self._restarts,
        }
        return {name: str(value) for name, value in values.items()}

    def _about(self, round: Round) -> dict[str, str]:
        variables = {ROUND_VARIABLE: str(round.number)}
        if round.cause:
            variables |= {"DUALPLANE_RESTART_CAUSE": round.cause, "DUALPLANE_RESTART_TIME": str(round.time)}
        return variables
