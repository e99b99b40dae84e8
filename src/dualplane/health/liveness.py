"""Liveness lines: idle TCP connections to a few peers, whose closing is the news of a death.

They carry short notices and never values. gloo cannot do this job: its sockets stay open in forked workers, and it
reports a death only to a rank that happens to wait on the dead one.
"""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import os
import socket
import struct
import time
from collections.abc import Callable
from typing import Any

import msgpack

from dualplane.errors import PeerLostError, UsageError, ignoring, raise_if_interruption
from dualplane.system import sockets

_SIOCGIFADDR = 0x8915
_LINGER_SECONDS = 0.6  # longer than a rank sleeps between two looks at the store


def neighbours(rank: int, size: int) -> set[int]:
    """The ranks 1, 2, 3, 4, 8, 16... places away: O(log size) of them, and no few deaths split the graph."""
    steps = {3} | {1 << power for power in range(size.bit_length())}
    return {(rank + sign * step) % size for step in steps if step < size for sign in (1, -1)}


def listen() -> socket.socket:
    """Listen where gloo does: on GLOO_SOCKET_IFNAME, else at the hostname's address, else on loopback."""
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]:
        addresses = [_address_of(interface)]
    else:
        addresses = []
        with ignoring(OSError):
            addresses = [str(info[4][0]) for info in socket.getaddrinfo(socket.gethostname(), 0, 0, socket.SOCK_STREAM)]
    for address in addresses:
        with ignoring(OSError):
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            return sockets.private(socket.create_server((address, 0), family=family))
    return sockets.private(socket.create_server(("127.0.0.1", 0)))


def _address_of(interface: str) -> str:
    with ignoring(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        return socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", interface.encode()[:15]))[20:24])
    with ignoring(OSError), open("/proc/net/if_inet6") as table:
        for address, _, _, scope, _, name in map(str.split, table):
            if name == interface and scope != "20":  # not link-local
                return socket.inet_ntop(socket.AF_INET6, bytes.fromhex(address))
    known = ", ".join(name for _, name in socket.if_nameindex())
    raise UsageError(f"GLOO_SOCKET_IFNAME={interface!r} is not an interface with an address. This host has: {known}.")


class LivenessLink:
    """Notices to and from one neighbour. Nothing here blocks, even if the neighbour is stopped."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = sock
        self.unsent = bytearray()
        self._unpacker = msgpack.Unpacker(unicode_errors="replace")

    def send(self, data: bytes = b"") -> None:
        self.unsent += data
        try:
            del self.unsent[: self.socket.send(self.unsent, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError as error:
            raise_if_interruption(error)
            self.unsent.clear()  # only `receive` judges: the neighbour's last notice may still be unread

    def receive(self) -> list[Any] | None:
        """The notices that have arrived, or None once the line is dead."""
        try:
            data = self.socket.recv(1 << 16)
            self._unpacker.feed(data)
            return list(self._unpacker) if data else None
        except BlockingIOError:
            return []
        except (OSError, ValueError, msgpack.UnpackException) as error:
            raise_if_interruption(error)
            return None


def connect(
    listener: socket.socket, rank: int, cards: list[dict[str, Any]], secret: str, check: Callable[[], None]
) -> dict[int, LivenessLink]:
    """Call every neighbour and take its call. The higher rank's is kept; the other shows whether a peer is alive."""
    wanted = sorted(neighbours(rank, len(cards)))
    taken: dict[int, socket.socket] = {}

    def check_callees() -> None:
        check()
        hung_up = [peer for peer in wanted if peer not in taken and sockets.is_readable(made[peer])]
        if hung_up and not sockets.is_readable(listener):
            raise _unreachable(rank, hung_up[0], cards, "it hung up")

    with contextlib.ExitStack() as spares:
        made: dict[int, socket.socket] = {}
        failures = []
        for peer in wanted:  # all of them, so that the live ones do not take this rank for the dead one
            try:
                made[peer] = spares.enter_context(_call(cards[peer]["address"], secret, rank))
            except OSError as error:
                raise_if_interruption(error)
                failures.append(_unreachable(rank, peer, cards, error))
        if failures:
            time.sleep(_LINGER_SECONDS)
            raise failures[0]
        for peer, _, sock in itertools.islice(sockets.callers(listener, secret, check_callees), len(wanted)):
            taken[peer] = spares.enter_context(sock)
        return {peer: LivenessLink(sockets.private((made if peer < rank else taken)[peer].dup())) for peer in wanted}


def _call(address: tuple[str, int], secret: str, rank: int) -> socket.socket:
    sock = sockets.private(socket.create_connection((address[0], address[1]), timeout=10))
    sockets.greet(sock, secret, rank)
    return sock


def _unreachable(rank: int, peer: int, cards: list[dict[str, Any]], reason: object) -> PeerLostError:
    host, port = cards[peer]["address"]
    return PeerLostError(
        f"rank {rank} cannot reach rank {peer} at {host}:{port} on {cards[peer]['host']} ({reason}). If that "
        "rank is alive, set GLOO_SOCKET_IFNAME on every host to the interface that joins them.",
        [peer],
    )
