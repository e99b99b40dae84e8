"""The supervisor: runs this rank's attempts as the coordinator commands, until the job ends or a signal comes."""

import asyncio
import dataclasses
import logging
import os
import signal

from dualplane import accelerator
from dualplane.launch.common import linux
from dualplane.launch.common.messages import Raised, RunRequest
from dualplane.launch.coordinator.causes import Cause, FailureKind, name_signal, tell_torchrun, to_error
from dualplane.launch.coordinator.links import CoordinatorLink, CoordinatorMessage
from dualplane.launch.supervisor.attempt import Attempt
from dualplane.launch.supervisor.spares import SparePool
from dualplane.launch.supervisor.waiting import first_of, sleep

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
    may_come_back: bool = False  # torchrun may start this rank again, and so find a use for the commits in memory


class Supervisor:
    """One rank's side of a job. It starts a worker for each attempt, reports how that ends, and passes on signals."""

    def __init__(
        self, rank: int, launch: str, link: CoordinatorLink, pool: SparePool, signals: asyncio.Queue[int]
    ) -> None:
        self._rank = rank
        self._link = link
        self._pool = pool
        self._signals = signals
        pid = int(launch.partition("-")[0])  # Under torchrun, a launch is named after the agent.
        self._agent = pid if "TORCHELASTIC_RUN_ID" in os.environ and pid != os.getpid() else None
        self._attempt = Attempt(rank)
        self._has_gpu = accelerator.device_count() > 0
        self._errors: dict[Cause, Raised | None] = {}  # what this rank's workers have raised
        self._commands: asyncio.Queue[CoordinatorMessage] = asyncio.Queue()
        self._signalled: asyncio.Future[int] = asyncio.get_running_loop().create_future()

    async def run(self) -> Ending:
        decision = asyncio.create_task(self._listen())
        attempts = asyncio.create_task(self._run_attempts())
        watchers = [asyncio.create_task(self._pass_signals()), asyncio.create_task(self._watch_agent())]
        await first_of(decision, attempts, self._signalled)
        if attempts.done():
            attempts.result()
            await first_of(decision, self._signalled)
        attempts.cancel()
        decision.add_done_callback(lambda _: self._link.close())
        if not decision.done() or (self._signalled.done() and _is_departure(decision.result())):
            ending = await self._leave()
        else:
            ending = await self._conclude(decision.result())
        for watcher in watchers:
            watcher.cancel()
        return dataclasses.replace(ending, may_come_back=self._may_come_back(ending))

    async def close(self) -> None:
        await self._pool.close()

    async def _listen(self) -> CoordinatorMessage:
        """Queue the coordinator's commands, and return its last: `finish` or `quit`."""
        while (message := await self._link.receive()) is not None:
            if message.kind in ("finish", "quit"):
                return message
            self._commands.put_nowait(message)
        return CoordinatorMessage(kind="quit", cause=Cause.of_rank(FailureKind.LOST, 0, self._link.loss))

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
        environment = {}
        if command.cause is not None:
            environment["DUALPLANE_RESTART_CAUSE"] = command.cause.summary
            environment["DUALPLANE_RESTART_TIME"] = str(command.cause.time)
        request = RunRequest(environment, is_restart=command.cause is not None, predecessor=predecessor)
        self._attempt.start(await self._pool.ready(), request)
        self._pool.replace()
        if command.cause is not None and command.cause.rank == self._rank:
            _log.warning("Starting again (%s): %s", command.note, command.cause)

    async def _watch(self, attempt: Attempt) -> CoordinatorMessage:
        """Tell the coordinator how the attempt ends, and return the next command, which may come sooner."""
        command = asyncio.create_task(self._commands.get())
        await first_of(attempt.ended, command)
        if not command.done():
            self._link.send(CoordinatorMessage(kind="failed" if attempt.failure else "done", cause=attempt.failure))
        return await command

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
        if await first_of(self._signalled, timeout=_RESIZE_SECONDS if resizes else _NOTICE_SECONDS):
            return Ending(signal=self._signalled.result())
        return Ending(error=to_error(cause, "", None))

    async def _wind_down(self) -> None:
        """End the worker gently, so that its last commit reaches the disk."""
        if not await first_of(self._attempt.ended, self._signalled, timeout=_NOTICE_SECONDS):
            self._attempt.forward(signal.SIGTERM)
        await self._attempt.end(FLUSH_SECONDS)

    async def _leave(self) -> Ending:
        """A signal has been passed on: wait for the worker as a shell would, and end as it does."""
        number = self._signalled.result()
        cause = Cause.of_rank(FailureKind.LEFT, self._rank, f"was told to end by {name_signal(number)}")
        self._link.send(CoordinatorMessage(kind="leaving", cause=cause))
        attempt = self._attempt
        await attempt.end(grace=None)
        if attempt.was_interrupted:
            if attempt.result is not None:
                return Ending(result=attempt.result)
            if attempt.exit_code is not None:
                return Ending(error=SystemExit(attempt.exit_code))
            if attempt.failure is not None and attempt.failure.kind is FailureKind.RAISED:
                _log.warning("%s", attempt.failure)  # After Ctrl-C, this shows where the function was.
        return Ending(signal=number)

    def _may_come_back(self, ending: Ending) -> bool:
        if ending.is_finished or self._agent is None or linux.is_ending(self._agent):
            return False
        was_terminated = self._signalled.done() and self._signalled.result() == signal.SIGTERM
        has_restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != os.environ.get("TORCHELASTIC_MAX_RESTARTS")
        return was_terminated or (has_restarts and ending.signal is None)  # SIGTERM is also how torchrun resizes.

    async def _pass_signals(self) -> None:
        while True:
            number = await self._signals.get()
            worker = self._attempt.worker
            if number == signal.SIGTSTP:
                _suspend(worker.pid if worker else None)
            elif worker is not None and number == signal.SIGINT and self._signalled.done():
                worker.kill()  # The second Ctrl-C.
            else:
                self._attempt.forward(number)
            if number in (*linux.ENDING_SIGNALS, *linux.LIMIT_SIGNALS) and not self._signalled.done():
                self._signalled.set_result(number)

    async def _watch_agent(self) -> None:
        if self._agent is None:
            return
        while not linux.is_ending(self._agent):
            await asyncio.sleep(_AGENT_POLL_SECONDS)
        self._signals.put_nowait(signal.SIGTERM)
        await sleep(_ORPHAN_SECONDS)
        await self._attempt.end()


def _is_departure(decision: CoordinatorMessage) -> bool:
    return decision.cause is not None and decision.cause.kind is FailureKind.LEFT


def _suspend(worker: int | None) -> None:
    """Ctrl-Z: the worker has a session of its own, which the terminal does not reach."""
    if worker is not None:
        linux.signal_group(worker, signal.SIGSTOP)
    signal.raise_signal(signal.SIGSTOP)
    if worker is not None:
        linux.signal_group(worker, signal.SIGCONT)
