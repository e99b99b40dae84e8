"""A supervisor's rounds. A job of a fixed size has one. In one that can resize, the host's agent starts each."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import NamedTuple

from dualplane.errors import CommTimeoutError, DualplaneError, PeerLostError
from dualplane.launch.common import agent_messages as messages
from dualplane.launch.coordinator.coordinator import Coordinator
from dualplane.launch.coordinator.links import CoordinatorLink, CoordinatorSockets
from dualplane.launch.supervisor.supervisor import Ending, Supervisor
from dualplane.launch.supervisor.waiting import first_of
from dualplane.system.agent_board import ROUND_VARIABLE, AgentBoard
from dualplane.system.jobs import start_job

Connect = Callable[[Callable[[], None]], CoordinatorSockets]  # Its argument raises once it is no use to wait.
MakeCoordinator = Callable[[list[CoordinatorLink]], Coordinator]


class AgentMeeting(NamedTuple):
    """What a supervisor needs to meet the others anew in each round."""

    board: AgentBoard
    connect: Connect
    kept: dict[str, str]  # the variables of this rank's place that the user's code has read in this process


def meet(connect: Connect, kept: dict[str, str]) -> CoordinatorSockets | AgentMeeting:
    """Connect to the other ranks now, unless it is for an agent to say who they are."""
    board = AgentBoard.find()
    if board is None or messages.SEAT_VARIABLE not in os.environ:  # One inside another's worker has no seat.
        return connect(lambda: None)
    return AgentMeeting(board, connect, kept)


class Rounds:
    """The rounds of one supervisor. Each has its own links and coordinator, and all have the same warm processes."""

    def __init__(self, supervisor: Supervisor, make_coordinator: MakeCoordinator) -> None:
        self._supervisor = supervisor
        self._make_coordinator = make_coordinator
        self._coordinators: set[asyncio.Task[None]] = set()

    async def run_one(self, sockets: CoordinatorSockets, stop: asyncio.Future[object] | None = None) -> Ending:
        ours = await CoordinatorLink.open(sockets.to_coordinator, sockets.silence)
        if to_ranks := [await CoordinatorLink.open(connection, sockets.silence) for connection in sockets.to_ranks]:
            self._coordinators = {task for task in self._coordinators if not task.done()}
            self._coordinators.add(asyncio.create_task(self._make_coordinator(to_ranks).run()))
        try:
            return await self._supervisor.run(ours, stop)
        finally:
            ours.close()

    async def follow(self, meeting: AgentMeeting) -> Ending:
        """Train in the rounds that the agent starts, until the job ends."""
        board, connect, kept = meeting
        supervisor = self._supervisor
        number = None
        with contextlib.closing(_AgentLink(board)) as agent:
            supervisor.board = board
            supervisor.on_own_failure = lambda: agent.send(messages.WorkerFailed())
            while (ending := await supervisor.get_ready()) is None:
                agent.send(messages.ReadyForRound(agent.seat, supervisor.read_by_imports | kept, number))
                await first_of(start := agent.expect(messages.StartRound), supervisor.signalled)
                if not start.done():
                    return await supervisor.leave()
                command = start.result()
                assert isinstance(command, messages.StartRound)
                os.environ.update(command.environment)
                supervisor.place = command.environment
                number = int(command.environment[ROUND_VARIABLE])
                stop = agent.expect(messages.StopRound)
                ending = await self._connect_and_run(connect, stop)
                if not ending.is_between_rounds:
                    break
                if (cause := ending.error) is not None:
                    agent.send(messages.RoundFailed(next(iter(getattr(cause, "ranks", ())), None), str(cause)))
                await supervisor.stop_worker(at_once=stop.done() and stop.result() == messages.StopRound(at_once=True))
        return ending

    async def close(self) -> None:
        try:
            await asyncio.gather(*self._coordinators)
        finally:
            await self._supervisor.close()

    async def _connect_and_run(self, connect: Connect, stop: asyncio.Future[object]) -> Ending:
        def check() -> None:
            if stop.done():
                raise PeerLostError("the round is over")

        connecting = start_job(lambda: connect(check))  # It may be stuck on a host that is gone, and is then left.
        while not connecting.is_done:
            if await first_of(stop, self._supervisor.signalled, timeout=0.002):
                return Ending(is_between_rounds=True)
        try:
            sockets = connecting.result()
        except (PeerLostError, CommTimeoutError) as error:
            return Ending(error=None if stop.done() else error, is_between_rounds=True)
        except DualplaneError as error:
            if await first_of(stop, timeout=1):  # The store may have gone with its round.
                return Ending(is_between_rounds=True)
            return Ending(error=error)
        return await self.run_one(sockets, stop)


class _AgentLink:
    """A supervisor's connection to its host's agent. An agent that is gone just says no more: a signal follows."""

    def __init__(self, board: AgentBoard) -> None:
        self.seat = int(os.environ[messages.SEAT_VARIABLE])
        self._expected: tuple[type, asyncio.Future[object]] | None = None
        with socket.socket(socket.AF_UNIX) as connection, messages.socket_path(board.folder) as path:
            connection.setblocking(True)  # whatever the script has given to socket.setdefaulttimeout
            connection.connect(path)
            self._pipe: Connection[object, object] = Connection(connection.detach())

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):
            self._pipe.send(message)

    def expect(self, kind: type) -> asyncio.Future[object]:
        """The next command of this kind. Others before it are out of date."""
        self._expected = kind, asyncio.get_running_loop().create_future()
        asyncio.get_running_loop().add_reader(self._pipe.fileno(), self._read)
        return self._expected[1]

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._pipe.fileno())
        self._pipe.close()

    def _read(self) -> None:
        try:
            command = self._pipe.recv()
        except (EOFError, OSError):
            asyncio.get_running_loop().remove_reader(self._pipe.fileno())
            return
        if self._expected is not None and isinstance(command, self._expected[0]):
            self._expected[1].set_result(command)
            asyncio.get_running_loop().remove_reader(self._pipe.fileno())  # The next must wait until it is expected.
