"""Start training_job.py under torchrun, and follow what its workers announce."""

from __future__ import annotations

import contextlib
import json
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks import training_job
from benchmarks.training_job import Event
from dualplane.elastic.commit import rescue
from tests.support.torchrun import Job, start_torchrun


class WatchedJob:
    def __init__(self, directory: Path, process: Job) -> None:
        self.directory = directory
        self.process = process
        self.events: list[Event] = []
        self._news = threading.Condition()

    def next_event(self, wanted: Callable[[Event], bool], since: int | None = None, timeout: float = 90) -> Event:
        """Wait for an event, among those from index `since` on, or else among those still to come."""
        deadline, index = time.monotonic() + timeout, len(self.events) if since is None else since
        while True:
            with self._news:
                if index == len(self.events):
                    self._news.wait(0.2)
            for event in (news := self.events[index:]):
                if wanted(event):
                    return event
            index += len(news)
            if self.process.process.poll() is not None or time.monotonic() > deadline:
                last = "\n".join(f"{time.monotonic() - e.time:.2f} s ago: {e}" for e in self.events[-6:])
                raise TimeoutError(f"the event did not come:\n{self.process.output[-4000:]}\n{last}")

    def workers(self) -> dict[int, int]:
        """The process id that each rank has last had."""
        return {event.rank: event.pid for event in self.events}

    def finish(self) -> dict[str, object]:
        (self.directory / "stop").touch()
        if self.process.wait().returncode:
            raise RuntimeError(f"the job has failed:\n{self.process.output[-8000:]}")
        return json.loads((self.directory / "result.json").read_text())

    def listen(self, inbox: socket.socket) -> None:
        while message := inbox.recv(1024):
            with self._news:
                self.events.append(Event(*json.loads(message)))
                self._news.notify_all()


@contextlib.contextmanager
def watch(mode: str, ranks: int, *flags: str, max_restarts: int = 0) -> Iterator[WatchedJob]:
    # Without this variable, stock torch often fails to reconnect after a restart.
    env = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"} if mode == "stock" else {}
    with contextlib.ExitStack() as stack:
        stack.callback(rescue.sweep)
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        inbox = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        inbox.bind(str(directory / "events"))
        arguments = [training_job.__file__, mode, directory, *flags]
        process = stack.enter_context(start_torchrun(*arguments, nproc=ranks, max_restarts=max_restarts, env=env))
        job = WatchedJob(directory, process)
        listener = threading.Thread(target=job.listen, args=[inbox])
        listener.start()
        stack.callback(listener.join)
        stack.callback(inbox.shutdown, socket.SHUT_RD)
        yield job
