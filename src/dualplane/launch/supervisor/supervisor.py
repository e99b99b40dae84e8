"""The supervisor: runs this rank's attempts as the coordinator orders, until there is a verdict or a signal."""

from __future__ import annotations

import asyncio
import dataclasses
import logging
import os
import signal

from dualplane import accelerator
from dualplane.launch.common import linux
from dualplane.launch.common.messages import RunRequest
from dualplane.launch.coordinator.causes import Cause, FailureKind, name_signal, tell_torchrun, to_error
from dualplane.launch.coordinator.links import CoordinatorLink, CoordinatorMessage
from dualplane.launch.subreaper import ENDING_SIGNALS, LIMIT_SIGNALS
from dualplane.launch.supervisor.attempt import Attempt
from dualplane.launch.supervisor.spares import SparePool
from dualplane.launch.supervisor.waiting import first_of, sleep

logger = logging.getLogger("dualplane")

_NOTICE_SECONDS = 0.5  # for a worker to see for itself that the job has failed
_FLUSH_SECONDS = 20.0  # for it to write its last commit then
_ORPHAN_SECONDS = 5.0  # for the same when torchrun is gone, and another job may already want the machine
_RESIZE_SECONDS = 2.5  # by how much one host's torchrun can lag behind another's when a host joins
_AGENT_POLL_SECONDS = 0.25


@dataclasses.dataclass(frozen=True)
class Ending:
    """What `run_elastic` is to do: return a result, raise an error, end as a signal would have, or else exit."""

    result: bytes | None = None
    error: BaseException | None = None
    signal: int | None = None
    is_finished: bool = False  # on every rank
    was_terminated: bool = False  # by SIGTERM, however the worker answered it


class Supervisor:
    """`launch` names the commit memory. `agent` is the process id of torchrun's agent, if there is one."""

    def __init__(
        self,
        rank: int,
        link: CoordinatorLink,
        pool: SparePool,
        signals: asyncio.Queue[int],
        launch: str,
        agent: int | None,
    ) -> None:
        self._rank, self._link, self._pool, self._signals = rank, link, pool, signals
        self._launch, self._agent = launch, agent
        self._attempt: Attempt | None = None
        self._has_gpu = accelerator.device_count() > 0
        self._errors: dict[Cause, bytes | None] = {}  # what this rank's workers have raised
        self._orders: asyncio.Queue[CoordinatorMessage] = asyncio.Queue()
        self._signalled: asyncio.Future[int] = asyncio.get_running_loop().create_future()

    async def run(self) -> Ending:
        verdict = asyncio.create_task(self._listen())
        attempts = asyncio.create_task(self._run_attempts())
        watchers = [asyncio.create_task(self._pass_signals()), asyncio.create_task(self._watch_agent())]
        await first_of(verdict, attempts, self._signalled)
        if attempts.done():
            attempts.result()
            await first_of(verdict, self._signalled)
        attempts.cancel()
        verdict.add_done_callback(lambda _: self._link.close())
        if not verdict.done() or (self._signalled.done() and _is_departure(verdict.result())):
            ending = await self._leave()
        else:
            ending = await self._conclude(verdict.result())
        for watcher in watchers:
            watcher.cancel()
        was_terminated = self._signalled.done() and self._signalled.result() == signal.SIGTERM
        return dataclasses.replace(ending, was_terminated=was_terminated)

    async def _listen(self) -> CoordinatorMessage:
        """Queue the coordinator's orders, and return its verdict."""
        while (message := await self._link.receive()) is not None:
            if message.kind in ("finish", "quit"):
                return message
            self._orders.put_nowait(message)
        return CoordinatorMessage(kind="quit", cause=Cause.of_rank(FailureKind.LOST, 0, self._link.loss))

    async def _run_attempts(self) -> None:
        failure = None
        predecessor = None
        while True:
            await self._pool.ready()
            self._link.send(CoordinatorMessage(kind="ready", cause=failure))
            attempt = await self._start(await self._orders.get(), predecessor)
            order = await self._watch(attempt)
            if (failure := await attempt.own_failure()) is not None:
                self._errors[failure] = attempt.error
            if order.kind == "report":
                return self._link.send(CoordinatorMessage(kind="ready", cause=failure))
            await attempt.unwind()
            self._attempt = None
            if self._has_gpu:
                await attempt.end()  # The next worker needs the GPU even to open its context.
            predecessor = attempt.abandon()

    async def _start(self, order: CoordinatorMessage, predecessor: int | None) -> Attempt:
        environment = {}
        if order.cause is not None:
            environment = {
                "DUALPLANE_RESTART_CAUSE": order.cause.summary,
                "DUALPLANE_RESTART_TIME": str(order.cause.time),
            }
        run = RunRequest(environment, is_restart=order.cause is not None, predecessor=predecessor)
        self._attempt = Attempt(await self._pool.ready(), self._rank, run)
        self._pool.replace()
        if order.cause is not None and order.cause.rank == self._rank:
            logger.warning("Starting again (%s): %s", order.note, order.cause)
        return self._attempt

    async def _watch(self, attempt: Attempt) -> CoordinatorMessage:
        """Tell the coordinator how the attempt ends, and return the next order, which may come sooner."""
        order = asyncio.create_task(self._orders.get())
        await first_of(attempt.ended, order)
        if not order.done():
            self._link.send(CoordinatorMessage(kind="failed" if attempt.failure else "done", cause=attempt.failure))
        return await order

    async def _conclude(self, verdict: CoordinatorMessage) -> Ending:
        if verdict.cause is None:
            await self._end_worker(grace=None)
            return Ending(result=self._attempt.result if self._attempt else None, is_finished=True)
        tell_torchrun(verdict.cause, verdict.note, self._rank)
        if verdict.cause.kind is FailureKind.LEFT:
            return await self._follow_departure(verdict.cause)
        if self._attempt is not None:
            await self._attempt.unwind()
        await self._wind_down()
        error = to_error(verdict.cause, verdict.note, self._errors.get(verdict.cause))
        if isinstance(error, SystemExit) and verdict.cause.rank == self._rank:
            logger.error("%s", error)  # Python prints nothing for it.
        return Ending(error=error)

    async def _follow_departure(self, cause: Cause) -> Ending:
        """A peer was told to end. The same signal is most likely on its way here."""
        working = self._attempt if self._attempt is not None and not self._attempt.ended.done() else None
        await self._wind_down()
        if working is not None and working.result is not None:
            return Ending(result=working.result)
        # A failure now would cost one of torchrun's restarts, whereas its own answer to a join costs none.
        resizes = self._agent is not None and os.environ.get("GROUP_WORLD_SIZE", "1") != "1"
        if await first_of(self._signalled, timeout=_RESIZE_SECONDS if resizes else _NOTICE_SECONDS):
            return Ending(signal=self._signalled.result())
        return Ending(error=to_error(cause, "", None))

    async def _wind_down(self) -> None:
        """End the worker gently, so that its last commit reaches the disk."""
        if (attempt := self._attempt) is not None:
            has_ended = await first_of(attempt.ended, self._signalled, timeout=_NOTICE_SECONDS)
            if not has_ended:
                attempt.forward(signal.SIGTERM)
            await attempt.end(_FLUSH_SECONDS)

    async def _leave(self) -> Ending:
        """A signal has been passed on: wait for the worker as a shell would, and end as it does."""
        number = self._signalled.result()
        cause = Cause.of_rank(FailureKind.LEFT, self._rank, f"was told to end by {name_signal(number)}")
        self._link.send(CoordinatorMessage(kind="leaving", cause=cause))
        await self._end_worker(grace=None)
        if (attempt := self._attempt) is not None and attempt.was_interrupted:
            if attempt.result is not None:
                return Ending(result=attempt.result)
            if attempt.exit_code is not None:
                return Ending(error=SystemExit(attempt.exit_code))
            if attempt.failure is not None and attempt.failure.kind is FailureKind.RAISED:
                logger.warning("%s", attempt.failure)  # After Ctrl-C, this shows where the function was.
        return Ending(signal=number)

    async def _end_worker(self, grace: float | None) -> None:
        if self._attempt is not None:
            await self._attempt.end(grace)

    async def _pass_signals(self) -> None:
        while True:
            number = await self._signals.get()
            worker = self._attempt.worker if self._attempt is not None else None
            if number == signal.SIGTSTP:
                _suspend(worker.pid if worker else None)
            elif worker is not None and number == signal.SIGINT and self._signalled.done():
                worker.kill()  # The second Ctrl-C.
            elif self._attempt is not None:
                self._attempt.forward(number)
            if number in (*ENDING_SIGNALS, *LIMIT_SIGNALS) and not self._signalled.done():
                self._signalled.set_result(number)

    async def _watch_agent(self) -> None:
        if self._agent is None:
            return
        while not linux.is_ending(self._agent):
            await asyncio.sleep(_AGENT_POLL_SECONDS)
        self._signals.put_nowait(signal.SIGTERM)
        await sleep(_ORPHAN_SECONDS)
        await self._end_worker(grace=0)


def _is_departure(verdict: CoordinatorMessage) -> bool:
    return verdict.cause is not None and verdict.cause.kind is FailureKind.LEFT


def _suspend(worker: int | None) -> None:
    """Ctrl-Z: the worker has a session of its own, which the terminal does not reach."""
    if worker is not None:
        linux.signal_group(worker, signal.SIGSTOP)
    signal.raise_signal(signal.SIGSTOP)
    if worker is not None:
        linux.signal_group(worker, signal.SIGCONT)
