"""The supervisor's handles on its subreaper, and on the subreaper's children."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from subprocess import _args_from_interpreter_flags  # type: ignore[attr-defined]  # It has no public name.

from dualplane.launch.common import files, linux
from dualplane.launch.common.messages import Exited, ForkRequest, Started, StatusChange
from dualplane.launch.common.pipes import AsyncPipe
from dualplane.launch.supervisor.waiting import first_of, sleep

_log = logging.getLogger("dualplane")

_SUBREAPER_POLL_SECONDS = 0.2


class ChildProcess:
    """A fork server, a spare or a worker. One that stays stopped for `timeout` seconds is killed."""

    def __init__(self, pid: int, pipe: AsyncPipe, timeout: float) -> None:
        self.pid = pid
        self.pipe = pipe
        self.exit_code: asyncio.Future[int] = asyncio.get_running_loop().create_future()  # negative for a signal
        self.stalled = False
        self._timeout = timeout
        self._stall_timer: asyncio.Task[None] | None = None
        self._replies: asyncio.Queue[object] = asyncio.Queue()
        self._reader = asyncio.create_task(self._read())

    async def ask(self, request: object) -> object:
        """Send a request, and wait for the reply. That is `Exited` if the process ends instead."""
        await self.pipe.send(request)
        return await self.receive()

    async def receive(self) -> object:
        return await self._replies.get()

    def send_signal(self, number: int) -> None:
        if not self.exit_code.done():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        """Kill it, and its DataLoader workers and other children."""
        if not self.exit_code.done():
            linux.signal_group(self.pid, signal.SIGKILL)

    async def end(self, grace: float | None = 0) -> None:
        """Give it `grace` seconds to exit (None: as long as it takes), then kill it, and wait until it is gone."""
        if grace != 0:
            self.pipe.hang_up()
            await first_of(self.exit_code, timeout=grace)
        self.kill()
        await first_of(self.exit_code, timeout=linux.KILL_SECONDS)
        await first_of(self._reader, timeout=0.1)

    def note(self, status: int) -> None:
        """Take in a change that the subreaper has seen."""
        if self._stall_timer is not None:
            self._stall_timer.cancel()
        if os.WIFSTOPPED(status):
            self._stall_timer = asyncio.create_task(self._end_stall())
        elif not os.WIFCONTINUED(status):
            self.kill()
            self.exit_code.set_result(os.waitstatus_to_exitcode(status))
            with contextlib.suppress(OSError):  # What it sent can still be read; a child may hold its end open.
                self.pipe.socket.shutdown(socket.SHUT_RD)

    async def _end_stall(self) -> None:
        await sleep(self._timeout)
        self.stalled = True
        self.kill()

    async def _read(self) -> None:
        with self.pipe.socket:
            while (message := await self.pipe.receive()) is not None:
                if isinstance(message, logging.LogRecord):
                    logging.getLogger(message.name).handle(message)
                else:
                    self._replies.put_nowait(message)
            await first_of(self.exit_code)
        self._replies.put_nowait(Exited(self.exit_code.result()))


class Subreaper:
    """A subreaper, and what it says of its processes. One that stays stopped for `timeout` seconds is ended."""

    def __init__(self, environment: dict[str, str], timeout: float, flags: Sequence[str]) -> None:
        ours, theirs = socket.socketpair()
        code = f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; from dualplane.launch import subreaper"
        flags = [*_args_from_interpreter_flags(), *flags]
        outputs = files.hand_down()
        # The script's own arguments come last, so that `ps` shows which job these processes belong to.
        command = [sys.executable, *flags, "-c", f"{code}; subreaper.main({theirs.fileno()}, {outputs})", *sys.argv]
        with theirs:
            passed = [theirs.fileno(), *outputs]
            self._child = subprocess.Popen(command, env=environment, pass_fds=passed, start_new_session=True)
        self._pipe = AsyncPipe(ours)
        self._timeout = timeout
        self._is_closing = False
        self._processes: dict[int, ChildProcess] = {}
        self._unclaimed: list[StatusChange] | None = None  # news of processes that may be about to introduce themselves
        self._reader = asyncio.create_task(self._read())
        self._watcher = asyncio.create_task(self._end_if_stopped())

    @property
    def is_alive(self) -> bool:
        return not self._is_closing and not self._reader.done()

    async def fork(self, parent: ChildProcess | None) -> ChildProcess | None:
        """A copy of `parent`, or of the subreaper itself. None if that has died."""
        ours, theirs = socket.socketpair()
        pipe = AsyncPipe(ours)
        self._unclaimed = []
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(ours)
            with theirs:
                await (parent.pipe if parent else self._pipe).send(ForkRequest(), [theirs.fileno()])
            started = await pipe.receive()
            if not isinstance(started, Started) or not self.is_alive:
                return None
            on_failure.pop_all()
        process = self._processes[started.pid] = ChildProcess(started.pid, pipe, self._timeout)
        changes = self._unclaimed
        self._unclaimed = None
        for change in changes:
            self._note(change)
        return process

    async def close(self) -> None:
        """End the subreaper, which ends all the rest."""
        self._is_closing = True
        self._pipe.hang_up()
        self._child.send_signal(signal.SIGCONT)
        await first_of(self._reader, timeout=linux.KILL_SECONDS)
        self._child.kill()
        self._child.wait()

    async def _end_if_stopped(self) -> None:
        """A stopped subreaper reports no exit. It is polled, since SIGCHLD belongs to the caller's program."""
        stopped_for = 0.0
        while stopped_for <= self._timeout:
            if await first_of(self._reader, timeout=_SUBREAPER_POLL_SECONDS):
                return
            stopped_for = stopped_for + _SUBREAPER_POLL_SECONDS if linux.is_stopped(self._child.pid) else 0.0
        _log.warning("The subreaper (pid %d) was stopped beyond the timeout: its worker ends too.", self._child.pid)
        await self.close()

    async def _read(self) -> None:
        with self._pipe.socket:
            while isinstance(change := await self._pipe.receive(), StatusChange):
                if not self._is_closing:  # News of one exit would start a restart, with a spare that is about to die.
                    self._note(change)
        for pid in list(self._processes):  # They die with their subreaper.
            self._note(StatusChange(pid, signal.SIGKILL))

    def _note(self, change: StatusChange) -> None:
        if (process := self._processes.get(change.pid)) is not None:
            process.note(change.status)
            if process.exit_code.done():
                del self._processes[change.pid]
        elif self._unclaimed is not None:
            self._unclaimed.append(change)
