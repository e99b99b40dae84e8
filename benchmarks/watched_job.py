"""Follow what the workers of training_job.py announce."""

from __future__ import annotations

import contextlib
import json
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

from benchmarks import training_job
from benchmarks.training_job import Event
from tests.support.torchrun import start_torchrun

PATIENCE = 90.0  # seconds


class JobError(Exception):
    """The job did not do what it was awaited for."""


class Processes(Protocol):
    """A launch's processes. Leaving the `with` block kills what is left of them."""

    @property
    def output(self) -> str:
        """What they have printed so far."""

    def pids(self) -> list[int]:
        """The live ones, with all that they have started."""

    def poll(self) -> int | None:
        """The exit code that the user sees, once there is one."""

    def __enter__(self) -> Processes: ...

    def __exit__(self, *_: object) -> None: ...


class WatchedJob:
    """One launch of the job, and its announcements in the order in which they were made."""

    def __init__(self, directory: Path, processes: Processes) -> None:
        self.directory = directory
        self.processes = processes
        self.events: list[Event] = []
        self._news = threading.Condition()

    def next_event(self, wanted: Callable[[Event], bool], since: int | None = None) -> Event:
        """Wait for an event, among those from index `since` on, or else among those still to come."""
        deadline = time.monotonic() + PATIENCE
        index = len(self.events) if since is None else since
        while True:
            with self._news:
                if index == len(self.events):
                    self._news.wait(0.2)
            for event in (news := self.events[index:]):
                if wanted(event):
                    return event
            index += len(news)
            if (code := self.processes.poll()) is not None:
                raise self.error(f"the job ended with code {code}")
            if time.monotonic() > deadline:
                raise self.error(f"the job did not go on within {PATIENCE:g} s")

    def until(self, condition: Callable[[], bool], what: str) -> None:
        """Wait for `condition()`, even if the job ends. `what` says what the job is awaited for."""
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if time.monotonic() > deadline:
                raise self.error(f"the job did not {what} within {PATIENCE:g} s")
            time.sleep(0.02)

    def workers(self) -> dict[int, int]:
        """The process id that each rank has last had."""
        return {event.rank: event.pid for event in self.events}

    def finish(self) -> dict[str, object]:
        """Ask the job to stop, and return its result."""
        stop = self.directory / "stop"
        stop.touch()
        try:
            return self.result()
        finally:
            stop.unlink()

    def result(self) -> dict[str, object]:
        self.until(lambda: self.processes.poll() is not None, "end")
        if code := self.processes.poll():
            raise self.error(f"the job ended with code {code}")
        return json.loads((self.directory / "result.json").read_text())

    def error(self, text: str) -> JobError:
        return JobError(f"{text}. Its output ends:\n{self.processes.output[-3000:]}")

    def listen(self, inbox: socket.socket) -> None:
        while message := inbox.recv(1 << 16):
            with self._news:
                self.events.append(Event(*json.loads(message)))
                self._news.notify_all()


@contextlib.contextmanager
def follow(directory: Path, start: Callable[[], Processes]) -> Iterator[WatchedJob]:
    """Start a launch. After the block its processes are gone, and its events complete."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as inbox, contextlib.ExitStack() as stack:
        inbox.bind(str(directory / "events"))
        stack.callback((directory / "events").unlink)
        job = WatchedJob(directory, start())
        listener = threading.Thread(target=job.listen, args=[inbox])
        listener.start()
        stack.callback(listener.join)
        stack.callback(inbox.shutdown, socket.SHUT_RD)
        with job.processes:
            yield job


@contextlib.contextmanager
def watch(mode: str, ranks: int, *flags: str, max_restarts: int = 0) -> Iterator[WatchedJob]:
    """Run the job under torchrun, in a temporary directory."""
    # Without this variable, stock torch often fails to reconnect after a restart.
    env = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"} if mode == "stock" else {}
    with tempfile.TemporaryDirectory() as directory:

        def start() -> Processes:
            arguments = [training_job.__file__, mode, directory, *flags]
            return start_torchrun(*arguments, nproc=ranks, max_restarts=max_restarts, env=env)

        with follow(Path(directory), start) as job:
            yield job
            if mode != "stock":
                job.finish()  # A killed job would leave its commits in /dev/shm.
