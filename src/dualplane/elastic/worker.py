"""A background thread that runs jobs in order, and waits for them that notice a stuck disk."""

from __future__ import annotations

import logging
import queue
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from dualplane.errors import StateError
from dualplane.world.stopwatch import Stopwatch

T = TypeVar("T")

LOOK_SECONDS = 0.1
_WARNING_SECONDS = 30.0
_log = logging.getLogger("dualplane")


class StallError(StateError):
    """A job has made no progress for too long. It goes on in the background."""


class Job(Generic[T]):
    """A call on a Worker, and its outcome.

    A Future would do, but for its lock: a signal handler that waits for the Worker may have interrupted its holder.
    """

    def __init__(self, work: Callable[[], T]) -> None:
        self.is_done = False
        self.error: Exception | None = None
        self._work: Callable[[], T] | None = work
        self._latch = threading.Lock()
        self._latch.acquire()

    def wait(self, seconds: float = LOOK_SECONDS) -> bool:
        """Whether it is done, after at most so long."""
        if not self.is_done and self._latch.acquire(timeout=seconds):
            self._latch.release()
        return self.is_done

    def join(self) -> None:
        while not self.wait():
            pass

    def result(self) -> T:
        self.join()
        if self.error is not None:
            raise self.error
        return self._result

    def run(self) -> None:
        work, self._work = self._work, None  # It may hold a whole snapshot.
        try:
            if work is not None:
                self._result = work()
        except Exception as error:
            self.error = error
        self.is_done = True
        self._latch.release()


class Worker(threading.Thread):
    """A job thread. Unlike an executor's, it takes jobs from a signal handler and at exit, and never delays that."""

    def __init__(self, name: str) -> None:
        super().__init__(name=f"dualplane-{name}", daemon=True)
        self._jobs: queue.SimpleQueue[Job[Any] | None] = queue.SimpleQueue()
        self._subject: object = "the disk"
        self._silence = Stopwatch()
        self._has_warned = False

    def start(self) -> None:
        if self.ident is None:
            super().start()

    def submit(self, work: Callable[[], T]) -> Job[T]:
        job = Job(work)
        self._jobs.put(job)
        self.start()
        return job

    def look(self, job: Job[Any], patience: float) -> bool:
        """Whether a job is done, after a short wait. Raises StallError after `patience` seconds of no progress."""
        if job.wait():
            return True
        seconds = self._silence.read()
        if seconds > min(_WARNING_SECONDS, patience / 2) and not self._has_warned:
            self._has_warned = True
            _log.warning("Waiting for %s, which has not answered for %.1f s.", self._subject, seconds)
        if seconds > patience:
            raise StallError(
                f"{self._subject} has not answered for {patience:g} s. Check its disk, or raise the context's timeout."
            )
        return False

    def wait(self, job: Job[T], patience: float) -> T:
        """A job's result. What signal handlers raise meanwhile is raised afterwards, but for a second Ctrl-C.

        A DataLoader's handler raises when its workers die, as they do of the signal that ends a job.
        """
        interruption: BaseException | None = None
        while not job.is_done:
            try:
                self.look(job, patience)
            except StallError:
                raise
            except KeyboardInterrupt as error:
                if isinstance(interruption, KeyboardInterrupt):
                    raise
                interruption = error
                _log.warning("Still writing %s. Another Ctrl-C leaves the commit in memory instead.", self._subject)
            except (Exception, SystemExit) as error:
                interruption = interruption or error
        if interruption is not None:
            raise interruption
        return job.result()

    def close(self, patience: float = 1.0) -> None:
        if self.ident is not None:
            self._jobs.put(None)
            self.join(patience)

    def run(self) -> None:
        while (job := self._jobs.get()) is not None:
            note_progress(self._subject)
            job.run()
            del job


def note_progress(subject: object) -> None:
    """Let whoever waits for the running job know that it has moved on, and to which file or directory."""
    if isinstance(thread := threading.current_thread(), Worker):
        thread._subject = subject
        thread._silence = Stopwatch()
        thread._has_warned = False
