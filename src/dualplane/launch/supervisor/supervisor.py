"""The supervisor: runs this rank's attempts as the coordinator commands, until the job ends or a signal comes."""

import asyncio
import dataclasses
import logging
import os
import signal
from collections.abc import Callable

from dualplane import accelerator
from dualplane.launch.common import linux
from dualplane.launch.common.messages import Raised, RunRequest
from dualplane.launch.coordinator.causes import Cause, FailureKind, name_signal, tell_torchrun, to_error
from dualplane.launch.coordinator.links import CoordinatorLink, CoordinatorMessage
from dualplane.launch.supervisor.attempt import Attempt
from dualplane.launch.supervisor.spares import SparePool
from dualplane.launch.supervisor.waiting import first_of, sleep
from dualplane.system.agent_board import ROUND_VARIABLE, AgentBoard
from dualplane.world.launcher import read_launcher

_log = logging.getLogger("dualplane")

_NOTICE_SECONDS = 0.5  # for a worker to see for itself that the job has failed
FLUSH_SECONDS = 20.0  # for it to write its last commit then
_ORPHAN_SECONDS = 5.0  # for the same when torchrun is gone, and another job may already want the machine
_RESIZE_SECONDS = 2.5  # by how much one host's torchrun can lag behind another's when a host joins
_AGENT_POLL_SECONDS = 0.25


@dataclasses.dataclass(frozen=True)
class Ending:
    """The outcome of `run_elastic`: a result to return, an error to raise, a signal to end by, or else an exit."""

    result: bytes | None = None
    error: BaseException | None = None
    signal: int | None = None
    is_finished: bool = False  # on every rank
    is_between_rounds: bool = False  # Only the round has ended, and `error` names the rank that was lost, if any.
    may_come_back: bool = False  # torchrun may start this rank again, and so find a use for the commits in memory


class Supervisor:
    """One rank's side of a job. It starts a worker for each attempt, reports how that ends, and passes on signals."""

    _link: CoordinatorLink  # of the present round
    _commands: asyncio.Queue[CoordinatorMessage]

    def __init__(self, launch: str, pool: SparePool, signals: asyncio.Queue[int]) -> None:
        self.signalled: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        # In a job that can resize:
        self.board: AgentBoard | None = None
        self.place: dict[str, str] = {}  # the round's variables, which the spares are too old to have
        self.on_own_failure: Callable[[], None] = lambda: None
        self._rank = _read_rank()
        self._pool = pool
        self._signals = signals
        pid = int(launch.partition("-")[0])  # Under torchrun, a launch is named after the agent.
        self._agent = pid if "TORCHELASTIC_RUN_ID" in os.environ and pid != os.getpid() else None
        self._attempt = Attempt(self._rank)
        self._has_gpu = accelerator.device_count() > 0
        self._errors: dict[Cause, Raised | None] = {}  # what this rank's workers have raised
        self._watchers = [asyncio.create_task(self._pass_signals()), asyncio.create_task(self._watch_agent())]

    @property
    def read_by_imports(self) -> dict[str, str]:
        return self._pool.kept

    async def get_ready(self) -> Ending | None:
        """Before a round: have a spare. Returns how this rank ends, if it cannot or must not take part."""
        await first_of(preparing := asyncio.create_task(self._prepare()), self.signalled)
        if self.signalled.done():
            preparing.cancel()
            return await self.leave()
        if isinstance(spare := preparing.result(), Raised) and not os.environ.get(ROUND_VARIABLE):
            # This host is in no round yet, so the others need not hear of it.
            return Ending(error=to_error(Cause.of_error(self._rank, spare), "", spare))
        return None

    async def run(self, link: CoordinatorLink, stop: asyncio.Future[object] | None) -> Ending:
        """Take part in one round. `stop` is the agent's command to end it, if there can be another."""
        self._rank = _read_rank()
        self._link = link
        self._commands = asyncio.Queue()
        interruptions = [self.signalled] if stop is None else [self.signalled, stop]
        decision = asyncio.create_task(self._listen())
        attempts = asyncio.create_task(self._run_attempts())
        await first_of(decision, attempts, *interruptions)
        if attempts.done():
            attempts.result()
            await first_of(decision, *interruptions)
        attempts.cancel()
        decision.add_done_callback(lambda _: link.close())
        if stop is not None and (ending := await self._find_round_end(decision, stop)):
            return ending
        if not decision.done() or (self.signalled.done() and _is_departure(decision.result())):
            what = f"was told to end by {name_signal(self.signalled.result())}"
            link.send(CoordinatorMessage(kind="leaving", cause=Cause.of_rank(FailureKind.LEFT, self._rank, what)))
            return await self.leave()
        return self._note_return(await self._conclude(decision.result()))

    async def stop_worker(self, *, at_once: bool) -> None:
        """After a round. A worker may be stuck in a call to a host that is gone, and so never begin to unwind."""
        if not at_once:
            await self._attempt.unwind(to_begin=_NOTICE_SECONDS)
        await self._attempt.end()
        self._attempt = Attempt(self._rank)

    async def leave(self) -> Ending:
        """A signal has been passed on: wait for the worker as a shell would, and end as it does."""
        attempt = self._attempt
        await attempt.end(grace=None)
        ending = Ending(signal=self.signalled.result())
        if attempt.was_interrupted and attempt.result is not None:
            ending = Ending(result=attempt.result)
        elif attempt.was_interrupted and attempt.exit_code is not None:
            ending = Ending(error=SystemExit(attempt.exit_code))
        elif attempt.was_interrupted and attempt.failure is not None and attempt.failure.kind is FailureKind.RAISED:
            _log.warning("%s", attempt.failure)  # After Ctrl-C, this shows where the function was.
        return self._note_return(ending)

    async def close(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        await self._pool.close()

    async def _prepare(self) -> object:
        return await self._pool.ready()

    async def _find_round_end(
        self, decision: asyncio.Task[CoordinatorMessage], stop: asyncio.Future[object]
    ) -> Ending | None:
        """The job outlives a host that is lost or leaves. It is the agents that find out who goes on."""
        if decision.done() and _is_departure(decision.result()):
            await first_of(self.signalled, stop, timeout=_NOTICE_SECONDS)  # The whole job may have been told to end.
        if self.signalled.done():
            return None
        if not decision.done():
            moved = Cause.of_rank(FailureKind.MOVED, self._rank, "has gone on to the next round")
            self._link.send(CoordinatorMessage(kind="leaving", cause=moved))
            return Ending(is_between_rounds=True)
        if (cause := decision.result().cause) is None or cause.kind > FailureKind.LOST:
            return None
        return Ending(
            error=to_error(cause, "", None) if cause.kind is FailureKind.LOST else None, is_between_rounds=True
        )

    async def _listen(self) -> CoordinatorMessage:
        """Queue the coordinator's commands, and return its last: `finish` or `quit`."""
        link = self._link
        commands = self._commands
        while (message := await link.receive()) is not None:
            if message.kind in ("finish", "quit"):
                return message
            commands.put_nowait(message)
        return CoordinatorMessage(kind="quit", cause=Cause.of_rank(FailureKind.LOST, 0, link.loss))

    async def _run_attempts(self) -> None:
        failure = None
        predecessor = None
        while True:
            await self._pool.ready()
            self._link.send(CoordinatorMessage(kind="ready", cause=failure))
            await self._start(await self._commands.get(), predecessor)
            attempt = self._attempt
            command = await self._watch(attempt)
            if (failure := await attempt.own_failure()) is not None:
                self._errors[failure] = attempt.raised
            if command.kind == "report":
                return self._link.send(CoordinatorMessage(kind="ready", cause=failure))
            await attempt.unwind()
            self._attempt = Attempt(self._rank)
            if self._has_gpu:
                await attempt.end()  # The next worker needs the GPU even to open its context.
            predecessor = attempt.abandon()

    async def _start(self, command: CoordinatorMessage, predecessor: int | None) -> None:
        environment = dict(self.place)
        if command.cause is not None:
            environment["DUALPLANE_RESTART_CAUSE"] = command.cause.summary
            environment["DUALPLANE_RESTART_TIME"] = str(command.cause.time)
        request = RunRequest(environment, is_restart=command.cause is not None, predecessor=predecessor)
        self._attempt.start(await self._pool.ready(), request)
        self._pool.replace()
        if command.cause is not None and command.cause.rank == self._rank:
            _log.warning("Starting again (%s): %s", command.note, command.cause)
        self._own_up(command.cause)

    def _own_up(self, cause: Cause | None) -> None:
        if cause is not None and cause.blamed[0] == self._rank:
            self.on_own_failure()

    async def _watch(self, attempt: Attempt) -> CoordinatorMessage:
        """Tell the coordinator how the attempt ends, and return the next command, which may come sooner."""
        command = asyncio.create_task(self._commands.get())
        try:
            await first_of(attempt.ended, command)
            if not command.done():
                self._link.send(CoordinatorMessage(kind="failed" if attempt.failure else "done", cause=attempt.failure))
            return await command
        finally:
            command.cancel()

    async def _conclude(self, decision: CoordinatorMessage) -> Ending:
        if decision.cause is None:
            await self._attempt.end(grace=None)
            return Ending(result=self._attempt.result, is_finished=True)
        tell_torchrun(decision.cause, decision.note, self._rank)
        if decision.cause.kind is FailureKind.LEFT:
            return await self._follow_departure(decision.cause)
        await self._attempt.unwind()
        await self._wind_down()
        error = to_error(decision.cause, decision.note, self._errors.get(decision.cause))
        if isinstance(error, SystemExit) and decision.cause.rank == self._rank:
            _log.error("%s", error)  # Python prints nothing for it.
        return Ending(error=error)

    async def _follow_departure(self, cause: Cause) -> Ending:
        """A peer was told to end. The same signal is most likely on its way here."""
        was_working = not self._attempt.ended.done()
        await self._wind_down()
        if was_working and self._attempt.result is not None:
            return Ending(result=self._attempt.result)
        # A failure now would cost one of torchrun's restarts, whereas its own answer to a join costs none.
        resizes = self._agent is not None and os.environ.get("GROUP_WORLD_SIZE", "1") != "1"
        if await first_of(self.signalled, timeout=_RESIZE_SECONDS if resizes else _NOTICE_SECONDS):
            return Ending(signal=self.signalled.result())
        return Ending(error=to_error(cause, "", None))

    async def _wind_down(self) -> None:
        """End the worker gently, so that its last commit reaches the disk."""
        if not await first_of(self._attempt.ended, self.signalled, timeout=_NOTICE_SECONDS):
            self._attempt.forward(signal.SIGTERM)
        await self._attempt.end(FLUSH_SECONDS)

    def _note_return(self, ending: Ending) -> Ending:
        return dataclasses.replace(ending, may_come_back=self._may_come_back(ending))

    def _may_come_back(self, ending: Ending) -> bool:
        if ending.is_finished or self._agent is None or linux.is_ending(self._agent):
            return False
        was_terminated = self.signalled.done() and self.signalled.result() == signal.SIGTERM
        has_restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != os.environ.get("TORCHELASTIC_MAX_RESTARTS")
        return was_terminated or (has_restarts and ending.signal is None)  # SIGTERM is also how torchrun resizes.

    async def _pass_signals(self) -> None:
        while True:
            number = await self._signals.get()
            if (
                number == signal.SIGTERM
                and self.board is not None
                and await asyncio.to_thread(self.board.is_handing_over)
            ):
                continue
            worker = self._attempt.worker
            if number == signal.SIGTSTP:
                _suspend(worker.pid if worker else None)
            elif worker is not None and number == signal.SIGINT and self.signalled.done():
                worker.kill()  # The second Ctrl-C.
            else:
                self._attempt.forward(number)
            if number in (*linux.ENDING_SIGNALS, *linux.LIMIT_SIGNALS) and not self.signalled.done():
                self.signalled.set_result(number)

    async def _watch_agent(self) -> None:
        if self._agent is None:
            return
        while not linux.is_ending(self._agent):
            await asyncio.sleep(_AGENT_POLL_SECONDS)
        self._signals.put_nowait(signal.SIGTERM)
        await sleep(_ORPHAN_SECONDS)
        await self._attempt.end()


def _read_rank() -> int:
    launcher = read_launcher()
    return launcher.rank if launcher else 0


def _is_departure(decision: CoordinatorMessage) -> bool:
    return decision.cause is not None and decision.cause.kind is FailureKind.LEFT


def _suspend(worker: int | None) -> None:
    """Ctrl-Z: the worker has a session of its own, which the terminal does not reach."""
    if worker is not None:
        linux.signal_group(worker, signal.SIGSTOP)
    signal.raise_signal(signal.SIGSTOP)
    if worker is not None:
        linux.signal_group(worker, signal.SIGCONT)
