"""The coordinator, in rank 0's supervisor: decides for all ranks when to start, to start again and to give up."""

import abc
import asyncio
from collections.abc import Sequence

import torch.distributed as dist

from dualplane.elastic.progress import ProgressTracker
from dualplane.launch.coordinator.causes import Cause, FailureKind
from dualplane.launch.coordinator.links import CoordinatorLink, CoordinatorMessage

_HANG_UP_SECONDS = 2.0


class _SupervisorGoneError(Exception):
    """The loss of a supervisor, which only the launcher can bring back. Its argument is the `Cause`."""


class Coordinator(abc.ABC):
    """A job's restart policy. `links` lead to the supervisors, by rank."""

    def __init__(self, links: Sequence[CoordinatorLink]) -> None:
        self._links = links
        self._inbox: asyncio.Queue[tuple[int, CoordinatorMessage]] = asyncio.Queue()

    async def run(self) -> None:
        listeners = [asyncio.create_task(self._listen(rank, link)) for rank, link in enumerate(self._links)]
        try:
            self._tell_all(await self._run_attempts())
        except _SupervisorGoneError as error:
            self._tell_all(CoordinatorMessage(kind="quit", cause=error.args[0]))
        # Supervisors hang up first: closing a socket with unread bytes in it would reset it, and lose that command.
        await asyncio.wait(listeners, timeout=_HANG_UP_SECONDS)
        for link in self._links:
            link.close()

    @abc.abstractmethod
    async def _run_attempts(self) -> CoordinatorMessage:
        """Start and restart the ranks, and return the last command: `finish` or `quit`."""

    async def _watch_attempt(self) -> Cause | None:
        """Wait until every rank is done, or one has failed."""
        for _ in self._links:
            _, message = await self._receive()
            if message.kind == "failed":
                return message.cause
        return None

    async def _gather(self) -> list[CoordinatorMessage]:
        """Wait until every rank is ready, and return all that they have said meanwhile."""
        messages = []
        waiting = set(range(len(self._links)))
        while waiting:
            rank, message = await self._receive()
            messages.append(message)
            if message.kind == "ready":
                waiting.discard(rank)
        return messages

    async def _find_cause(self, failure: Cause) -> Cause:
        """Wait until every rank is ready, and return the failure that has led to the others."""
        causes = [failure, *(message.cause for message in await self._gather() if message.cause is not None)]
        return min(causes, key=lambda cause: (cause.kind, cause.time))

    async def _receive(self) -> tuple[int, CoordinatorMessage]:
        rank, message = await self._inbox.get()
        if message.kind == "leaving" and message.cause is not None:
            raise _SupervisorGoneError(message.cause)
        return rank, message

    async def _listen(self, rank: int, link: CoordinatorLink) -> None:
        while (message := await link.receive()) is not None:
            self._inbox.put_nowait((rank, message))
        cause = Cause.of_rank(FailureKind.LOST, rank, link.loss)
        self._inbox.put_nowait((rank, CoordinatorMessage(kind="leaving", cause=cause)))

    def _tell_all(self, message: CoordinatorMessage) -> None:
        for link in self._links:
            link.send(message)


class FunctionCoordinator(Coordinator):
    """The policy of `run_elastic`: give up after `max_retries` restarts in a row with no progress."""

    def __init__(self, links: Sequence[CoordinatorLink], max_retries: int, progress: ProgressTracker) -> None:
        super().__init__(links)
        self._max_retries = max_retries
        self._progress = progress

    async def _run_attempts(self) -> CoordinatorMessage:
        streak: list[Cause] = []  # the failures since the last new commit
        start = CoordinatorMessage(kind="start")
        await self._gather()
        while True:
            self._tell_all(start)
            if (failure := await self._watch_attempt()) is None:
                return CoordinatorMessage(kind="finish")
            if self._progress.has_advanced():
                streak.clear()
            is_last = failure.fatal or len(streak) >= self._max_retries
            self._tell_all(CoordinatorMessage(kind="report" if is_last else "restart"))
            streak.append(await self._find_cause(failure))
            if failure.fatal:
                return CoordinatorMessage(kind="quit", cause=failure)
            if is_last:
                return CoordinatorMessage(kind="quit", cause=streak[0], note=_explain(streak) + self._progress.advice)
            note = f"restart {len(streak)} of {self._max_retries}"
            start = CoordinatorMessage(kind="start", cause=streak[-1], note=note)


class ScriptCoordinator(Coordinator):
    """The policy of torchrun: give up after `max_restarts` in all. Each restart meets on a new store, on `host`."""

    def __init__(self, links: Sequence[CoordinatorLink], max_restarts: int, host: str) -> None:
        super().__init__(links)
        self._max_restarts = max_restarts
        self._host = host

    async def _run_attempts(self) -> CoordinatorMessage:
        restarts = max(message.restarts for message in await self._gather())  # A new host has seen none.
        cause = None
        while True:
            store = dist.TCPStore(self._host, 0, is_master=True, wait_for_workers=False) if restarts else None
            port = None if store is None else store.port
            self._tell_all(CoordinatorMessage(kind="start", cause=cause, restarts=restarts, port=port))
            if (failure := await self._watch_attempt()) is None:
                return CoordinatorMessage(kind="finish")
            is_last = restarts >= self._max_restarts
            self._tell_all(CoordinatorMessage(kind="report" if is_last else "restart"))
            cause = await self._find_cause(failure)
            if is_last:
                return CoordinatorMessage(kind="quit", cause=cause)
            restarts += 1


def _explain(streak: list[Cause]) -> str:
    if len(streak) == 1:
        return "run_elastic did not restart, since max_retries is 0."
    restarts = "1 restart" if len(streak) == 2 else f"{len(streak) - 1} restarts"
    return f"run_elastic gave up after {restarts} with no new commit. The last failure: {streak[-1].summary}"
