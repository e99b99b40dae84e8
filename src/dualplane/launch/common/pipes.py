"""The two ends of the private socket between a supervisor and each of its processes.

`multiprocessing.connection` can only block, and a process that is stopped in mid-message must not hang its supervisor.
"""

import asyncio
import contextlib
import pickle
import socket
import struct
import threading
from collections.abc import Sequence

_LENGTH = struct.Struct("!Q")
_CUT_OFF = (ConnectionError, EOFError, pickle.UnpicklingError)


class BlockingPipe:
    """The process's end, which blocks."""

    def __init__(self, descriptor: int) -> None:
        self.socket = socket.socket(fileno=descriptor)
        self.socket.set_inheritable(False)
        self.socket.setblocking(True)  # whatever the user's module has given to socket.setdefaulttimeout
        self._sending = threading.RLock()

    def send(self, message: object) -> None:
        with self._sending:
            self.socket.sendall(_frame(message))

    def receive(self) -> tuple[object, list[int]]:
        """The next request and the descriptors that came with it; None once the supervisor is gone."""
        # No request is sent before the last is answered, so the buffered stream cannot read ahead.
        with contextlib.suppress(*_CUT_OFF), self.socket.makefile("rb") as stream:
            header, descriptors, _, _ = socket.recv_fds(self.socket, _LENGTH.size, 1)
            stream.read(_LENGTH.size - len(header))
            return pickle.load(stream), descriptors
        return None, []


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
        with contextlib.suppress(*_CUT_OFF):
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
