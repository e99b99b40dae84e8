"""A background thread that runs jobs in order, and waits for them that notice a stuck disk."""

from __future__ import annotations

import contextlib
import logging
import queue
import threading
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from typing import Any, TypeVar

from dualplane.errors import StateError

T = TypeVar("T")

LOOK_SECONDS = 0.1
_WARNING_SECONDS = 30.0
_log = logging.getLogger("dualplane")


class StallError(StateError):
    """A job has made no progress for too long. It goes on in the background."""


class Worker(threading.Thread):
    """A job thread. Unlike an executor's, it takes jobs from a signal handler and at exit, and never delays that."""

    def __init__(self, name: str) -> None:
        super().__init__(name=f"dualplane-{name}", daemon=True)
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._subject: object = "the disk"
        self._stalled_seconds = 0.0  # Counted in looks, so that time for which the process is suspended is left out.

    def start(self) -> None:
        if self.ident is None:
            super().start()

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((future, job))
        self.start()
        return future

    def look(self, future: Future[Any], patience: float) -> bool:
        """Whether a job is done, after a short wait. Raises StallError after `patience` seconds of no progress."""
        if is_done(future):
            return True
        before = self._stalled_seconds
        self._stalled_seconds += LOOK_SECONDS
        if before < min(_WARNING_SECONDS, patience / 2) <= self._stalled_seconds:
            _log.warning("Waiting for %s, which has not answered for %.1f s.", self._subject, self._stalled_seconds)
        if self._stalled_seconds > patience:
            raise StallError(
                f"{self._subject} has not answered for {patience:g} s. Check its disk, or raise the context's timeout."
            )
        return False

    def wait(self, future: Future[T], patience: float) -> T:
        """A job's result. What signal handlers raise meanwhile is raised afterwards, but for Ctrl-C.

        A DataLoader's handler raises when its workers die, as they do of the signal that ends a job.
        """
        interruption: BaseException | None = None
        while not future.done():
            try:
                self.look(future, patience)
            except StallError:
                raise
            except (Exception, SystemExit) as error:
                interruption = interruption or error
        if interruption is not None:
            raise interruption
        return future.result()

    def close(self, patience: float = 1.0) -> None:
        if self.ident is not None:
            self._jobs.put(None)
            self.join(patience)

    def run(self) -> None:
        while (task := self._jobs.get()) is not None:
            self._stalled_seconds = 0
            try:
                task[0].set_result(task[1]())
            except Exception as error:
                task[0].set_exception(error)
            del task  # A finished job may hold a whole snapshot.


def note_progress(subject: object) -> None:
    """Let whoever waits for the running job know that it has moved on, and to which file or directory."""
    if isinstance(thread := threading.current_thread(), Worker):
        thread._subject = subject
        thread._stalled_seconds = 0


def is_done(future: Future[Any]) -> bool:
    """Whether a job is done, after a short wait."""
    with contextlib.suppress(futures.TimeoutError):
        future.exception(LOOK_SECONDS)
    return future.done()
