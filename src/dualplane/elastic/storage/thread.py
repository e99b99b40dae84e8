"""Work on a disk, which runs on a thread of its own so that a disk that is stuck can be noticed and left behind."""

import logging
import threading
from typing import Any, TypeVar

from dualplane.errors import StateError
from dualplane.system.jobs import Job, JobThread
from dualplane.system.stopwatch import Stopwatch

T = TypeVar("T")

POLL_SECONDS = 0.1
_WARNING_SECONDS = 30.0
_log = logging.getLogger("dualplane")


class StallError(StateError):
    """The error for a job that has made no progress for too long. The job goes on in the background."""


class DiskThread(JobThread):
    """A job thread for work on a disk. Whoever waits for one of its jobs notices if the disk has stopped answering."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.note_progress("the disk")

    def note_progress(self, subject: object) -> None:
        self._subject = subject
        self._silence = Stopwatch()
        self._has_warned = False

    def poll(self, job: Job[Any], timeout: float) -> bool:
        """Whether a job is done, after a short wait. Raises StallError after `timeout` seconds of no progress."""
        if job.wait(POLL_SECONDS):
            return True
        seconds = self._silence.read()
        if seconds > min(_WARNING_SECONDS, timeout / 2) and not self._has_warned:
            self._has_warned = True
            _log.warning("Waiting for %s, which has not answered for %.1f s.", self._subject, seconds)
        if seconds > timeout:
            raise StallError(
                f"{self._subject} has not answered for {timeout:g} s. Check its disk, or raise the context's timeout."
            )
        return False

    def wait(self, job: Job[T], timeout: float) -> T:
        """A job's result. What signal handlers raise meanwhile is raised afterwards, but for a second Ctrl-C.

        A DataLoader's handler raises when its workers die, as they do of the signal that ends a job.
        """
        interruption: BaseException | None = None
        while not job.is_done:
            try:
                self.poll(job, timeout)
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

    def _run_job(self, job: Job[Any]) -> None:
        self.note_progress(self._subject)
        job.run()


def note_progress(subject: object) -> None:
    """Let whoever waits for the running job know that it has moved on, and to which file or directory."""
    thread = threading.current_thread()
    if isinstance(thread, DiskThread):
        thread.note_progress(subject)
