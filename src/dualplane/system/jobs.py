"""Work on background threads: async calls, writes to disk, and calls that block inside torch, deaf to signals."""

import contextlib
import os
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from dualplane.errors import ignoring, raise_if_interruption

T = TypeVar("T")

TICK = 0.05  # a blocked wait checks for signals, faults and its timeout this often


class Job(Generic[T]):
    """A call that another thread makes, and its result or error.

    `concurrent.futures.Future` would do, but for its lock: a signal handler that waits for a job, as the one that
    writes the last commit does, may have interrupted the holder of that lock.
    """

    def __init__(self, work: Callable[[], T]) -> None:
        self.is_done = False
        self.error: Exception | None = None
        self._work: Callable[[], T] | None = work
        self._latch = threading.Lock()
        self._latch.acquire()

    def wait(self, seconds: float = TICK) -> bool:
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
        work = self._work
        self._work = None  # It may hold many tensors.
        try:
            if work is not None:
                self._result = work()
        except Exception as error:
            self.error = error
        del work  # A daemon thread that frees a process group while Python shuts down aborts the process.
        self.is_done = True
        self._latch.release()


class JobThread(threading.Thread):
    """A daemon thread that runs jobs in order, and starts with the first.

    Unlike a `ThreadPoolExecutor`, it takes jobs from a signal handler and at exit, and a stuck job never delays that.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name=f"dualplane-{name}", daemon=True)
        self._jobs: queue.SimpleQueue[Job[Any] | None] = queue.SimpleQueue()
        self._starting = threading.RLock()

    def start(self) -> None:
        with self._starting:  # several threads may each bring a first job
            if self.ident is None:
                super().start()

    def submit(self, work: Callable[[], T]) -> Job[T]:
        job = Job(work)
        self._jobs.put(job)
        self.start()
        return job

    def close(self, patience: float = 1.0) -> None:
        """Let the thread end after the jobs that it has, and wait that long at most."""
        if self.is_alive():
            self._jobs.put(None)
            self.join(patience)

    def run(self) -> None:
        while (job := self._jobs.get()) is not None:
            self._run_job(job)
            del job

    def _run_job(self, job: Job[Any]) -> None:
        job.run()


def start_job(work: Callable[[], T], instead: Callable[[], T] | None = None) -> Job[T]:
    """Run `work` on a thread of its own. Early Python 3.12 starts none at exit: then `instead` or `work` runs here."""
    job = Job(work)
    try:
        threading.Thread(target=job.run, name="dualplane-job", daemon=True).start()
    except RuntimeError as error:
        raise_if_interruption(error)
        job = Job(instead or work)
        job.run()
    return job


def run_interruptibly(work: Callable[[], T], check: Callable[[], None]) -> T:
    """Run a call that blocks inside torch on a thread of its own, so that Ctrl-C and `check` can end the wait."""
    job = start_job(work)
    while not job.wait():
        check()
    try:
        return job.result()
    finally:
        job.error = None  # Its traceback leads back to the job, and that cycle would keep sockets open.


@contextlib.contextmanager
def without_preempting() -> Iterator[None]:
    """Threads that start in here keep their share of the CPU, but do not push a running thread aside when they wake.

    gloo's thread spins while another holds a connection's lock. If it has just taken that one's core, it spins for
    a whole time slice, which on a busy host doubles the cost of a message.
    """
    with contextlib.ExitStack() as restore:
        with ignoring(OSError):  # some sandboxes have one policy only
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                restore.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
