"""The private socket between a supervisor and each of its processes, and the messages on it."""

from __future__ import annotations

import asyncio
import contextlib
import pickle
import socket
import struct
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

_LENGTH = struct.Struct("!Q")


class ForkRequest(NamedTuple):
    """Request: fork, and let the copy answer on the socket that comes with this message."""


class ImportRequest(NamedTuple):
    """Request: import these modules."""

    modules: tuple[str, ...]


class LoadRequest(NamedTuple):
    """Request: load this `Program` or `Script`."""

    program: Any


class RunRequest(NamedTuple):
    """Request: become the worker, with these variables added to the environment."""

    environment: dict[str, str]
    is_restart: bool = False
    predecessor: int | None = None  # the pid of this rank's last worker, if it is killed but may not be gone yet


class Started(NamedTuple):
    """The first message of a new process."""

    pid: int


class Prepared(NamedTuple):
    """An `ImportRequest` or a `LoadRequest` is done. `hazard` is why the process can no longer fork safely, if it cannot."""

    hazard: str | None


class StatusChange(NamedTuple):
    """From the subreaper: a process has stopped, continued or ended. `status` is as `os.waitpid` gives it."""

    pid: int
    status: int


class Returned(NamedTuple):
    """The function's result, serialised."""

    result: bytes


class Exited(NamedTuple):
    """The function called `sys.exit`."""

    code: int


class Raised(NamedTuple):
    """An exception. `error` is its pickle, if it has one."""

    summary: str
    traceback: str
    error: bytes | None
    blamed: tuple[int, ...]  # the other ranks that it holds responsible
    timed_out: bool
    fatal: bool  # no restart can help


class BlockingPipe:
    """The process's end, which blocks."""

    def __init__(self, descriptor: int) -> None:
        self.socket = socket.socket(fileno=descriptor)
        self.socket.set_inheritable(False)
        self._sending = threading.RLock()

    def send(self, message: object) -> None:
        with self._sending:
            self.socket.sendall(_frame(message))

    def receive(self) -> tuple[object, list[int]]:
        """The next request and the descriptors that came with it; None once the supervisor is gone."""
        with contextlib.suppress(ConnectionError, EOFError):
            header, descriptors, _, _ = socket.recv_fds(self.socket, _LENGTH.size, 1)
            (length,) = _LENGTH.unpack(header + self._read(_LENGTH.size - len(header)))
            return pickle.loads(self._read(length)), descriptors
        return None, []

    def _read(self, length: int) -> bytearray:
        data = bytearray(length)
        view = memoryview(data)
        while view:
            if not (count := self.socket.recv_into(view)):
                raise EOFError
            view = view[count:]
        return data


class AsyncPipe:
    """The supervisor's end, which a stopped or dead process can never block."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        connection.setblocking(False)

    async def send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        """Send a request. If the process is dead, it is `receive` that says so."""
        frame = memoryview(_frame(message))
        with contextlib.suppress(OSError):
            sent = socket.send_fds(self.socket, [frame], descriptors) if descriptors else 0
            await asyncio.get_running_loop().sock_sendall(self.socket, frame[sent:])

    def hang_up(self) -> None:
        """Tell the process that no more requests will come, upon which it exits. It can still be heard."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)

    async def receive(self) -> object:
        """The next message; None once the process has closed its end."""
        with contextlib.suppress(ConnectionError, EOFError):
            (length,) = _LENGTH.unpack(await self._read(_LENGTH.size))
            return pickle.loads(await self._read(length))
        return None

    async def _read(self, length: int) -> bytearray:
        data = bytearray(length)
        view = memoryview(data)
        while view:
            if not (count := await asyncio.get_running_loop().sock_recv_into(self.socket, view)):
                raise EOFError
            view = view[count:]
        return data


def _frame(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(data)) + data
