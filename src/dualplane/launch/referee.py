"""The referee, in rank 0's supervisor: decides for all ranks when to start, to start again and to give up."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

from dualplane.elastic.progress import ProgressTracker
from dualplane.launch.causes import Cause, Kind, first_cause
from dualplane.launch.links import Link, Message

_FAREWELL_SECONDS = 2.0


class _Departure(Exception):
    """A supervisor is gone, and only the launcher can bring it back."""

    def __init__(self, cause: Cause) -> None:
        self.cause = cause


class Referee:
    """`links` lead to the supervisors, by rank. `progress` tells whether an attempt has got anywhere."""

    def __init__(self, links: Sequence[Link], max_retries: int, progress: ProgressTracker) -> None:
        self._links = links
        self._max_retries = max_retries
        self._progress = progress
        self._inbox: asyncio.Queue[tuple[int, Message]] = asyncio.Queue()

    async def run(self) -> None:
        listeners = [asyncio.create_task(self._listen(rank, link)) for rank, link in enumerate(self._links)]
        try:
            self._tell_all(await self._judge())
        except _Departure as departure:
            self._tell_all(Message(word="quit", cause=departure.cause))
        # Supervisors hang up first: closing a socket with unread bytes in it would reset it, verdict and all.
        await asyncio.wait(listeners, timeout=_FAREWELL_SECONDS)
        for link in self._links:
            link.close()

    async def _judge(self) -> Message:
        """Run attempts until there is a verdict."""
        streak: list[Cause] = []  # the failures since the last new commit
        start = Message(word="start")
        await self._gather_causes()
        while True:
            self._tell_all(start)
            if (failure := await self._watch_attempt()) is None:
                return Message(word="finish")
            if self._progress.has_advanced():
                streak.clear()
            is_last = failure.fatal or len(streak) >= self._max_retries
            self._tell_all(Message(word="report" if is_last else "restart"))
            streak.append(first_cause([failure, *await self._gather_causes()]))
            if failure.fatal:
                return Message(word="quit", cause=failure)
            if is_last:
                return Message(word="quit", cause=streak[0], note=_explain(streak) + self._progress.advice)
            start = Message(word="start", cause=streak[-1], note=f"restart {len(streak)} of {self._max_retries}")

    async def _watch_attempt(self) -> Cause | None:
        """Wait until every rank is done, or one has failed."""
        for _ in self._links:
            _, message = await self._receive()
            if message.word == "failed":
                return message.cause
        return None

    async def _gather_causes(self) -> list[Cause]:
        """Wait until every rank is ready."""
        causes, waiting = [], set(range(len(self._links)))
        while waiting:
            rank, message = await self._receive()
            if message.cause is not None:
                causes.append(message.cause)
            if message.word == "ready":
                waiting.discard(rank)
        return causes

    async def _receive(self) -> tuple[int, Message]:
        rank, message = await self._inbox.get()
        if message.word == "leaving" and message.cause is not None:
            raise _Departure(message.cause)
        return rank, message

    async def _listen(self, rank: int, link: Link) -> None:
        while (message := await link.receive()) is not None:
            self._inbox.put_nowait((rank, message))
        self._inbox.put_nowait((rank, Message(word="leaving", cause=Cause.of_rank(Kind.LOST, rank, link.loss))))

    def _tell_all(self, message: Message) -> None:
        for link in self._links:
            link.send(message)


def _explain(streak: list[Cause]) -> str:
    if len(streak) == 1:
        return "run_elastic did not restart, since max_retries is 0."
    restarts = "1 restart" if len(streak) == 2 else f"{len(streak) - 1} restarts"
    return f"run_elastic gave up after {restarts} with no new commit. The last failure: {streak[-1].summary}"
