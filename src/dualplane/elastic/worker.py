"""A background thread that runs jobs in order."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class Worker:
    """Unlike an executor, it takes jobs from a signal handler and at interpreter exit, and never delays that exit."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=f"dualplane-{name}", daemon=True)

    def start(self) -> None:
        if self._thread.ident is None:
            self._thread.start()

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((future, job))
        self.start()
        return future

    def close(self, patience: float = 1.0) -> None:
        if self._thread.ident is not None:
            self._jobs.put(None)
            self._thread.join(patience)

    def _run(self) -> None:
        while (task := self._jobs.get()) is not None:
            try:
                task[0].set_result(task[1]())
            except Exception as error:
                task[0].set_exception(error)
            del task  # A finished job may hold a whole snapshot.
