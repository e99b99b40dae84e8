"""Sockets between the ranks of one job, which no stranger can use and no forked child keeps open."""

import hmac
import os
import select
import socket
import struct
import weakref
from collections.abc import Callable, Iterator

from dualplane.errors import ignoring

_GREETING = struct.Struct("<64sI")  # the job's secret, and the caller's rank
_private: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_in_child() -> None:
    for sock in list(_private):
        sock.close()


# A DataLoader worker that kept its parent's sockets open would hide the parent's death.
os.register_at_fork(after_in_child=_close_in_child)


def private(sock: socket.socket) -> socket.socket:
    """Mark a socket to be closed in forked children."""
    _private.add(sock)
    return sock


def greet(sock: socket.socket, secret: str, rank: int) -> None:
    sock.sendall(_GREETING.pack(secret.encode(), rank))


def is_readable(sock: socket.socket, milliseconds: int = 0) -> bool:
    poller = select.poll()
    poller.register(sock, select.POLLIN)
    return bool(poller.poll(milliseconds))


def await_readable(sock: socket.socket, check: Callable[[], None]) -> None:
    while not is_readable(sock, 50):
        check()


def callers(listener: socket.socket, secret: str, check: Callable[[], None]) -> Iterator[tuple[int, socket.socket]]:
    """Yield the rank and the socket of each caller that knows the secret, and hang up on all others."""
    expected = secret.encode().ljust(64, b"\0")
    while True:
        await_readable(listener, check)
        sock = private(listener.accept()[0])
        sock.settimeout(5)
        greeting = b""
        with ignoring(OSError):
            greeting = sock.recv(_GREETING.size, socket.MSG_WAITALL) if is_own_user(sock) else b""
        if len(greeting) == _GREETING.size and hmac.compare_digest(greeting[:64], expected):
            yield _GREETING.unpack(greeting)[1], sock
        else:
            sock.close()


def is_own_user(sock: socket.socket) -> bool:
    if sock.family != socket.AF_UNIX:
        return True  # across hosts there is only the secret to go by
    _, user, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.geteuid())
