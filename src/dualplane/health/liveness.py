"""Liveness links: idle TCP connections to a few peers, whose closing is the news of a death.

They carry short notices and never values. gloo cannot do this job: its sockets stay open in forked workers, and it
reports a death only to a rank that happens to wait on the dead one.
"""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import os
import select
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgpack

from dualplane.errors import PeerLostError, UsageError, ignoring, raise_if_interruption
from dualplane.system import sockets

_SIOCGIFADDR = 0x8915
_LINGER_SECONDS = 0.6  # longer than a rank sleeps between two looks at the store

Endpoint = tuple[str, str, int]  # a host's name, and the address and port at which a rank listens there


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


def connect(
    listener: socket.socket, rank: int, endpoints: Sequence[Endpoint], secret: str, check: Callable[[], None]
) -> dict[int, LivenessLink]:
    """Dial every neighbour, and accept its call. The higher rank's is kept; the other shows whether a peer is alive."""
    wanted = sorted(neighbours(rank, len(endpoints)))
    dialled: dict[int, socket.socket] = {}
    accepted: dict[int, socket.socket] = {}

    def unreachable(peer: int, reason: object) -> PeerLostError:
        hostname, address, port = endpoints[peer]
        return PeerLostError(
            f"rank {rank} cannot reach rank {peer} at {address}:{port} on {hostname} ({reason}). If that "
            "rank is alive, set GLOO_SOCKET_IFNAME on every host to the interface that joins them.",
            [peer],
        )

    def check_dialled() -> None:
        check()
        hung_up = [peer for peer in wanted if peer not in accepted and sockets.is_readable(dialled[peer])]
        if hung_up and not sockets.is_readable(listener):
            raise unreachable(hung_up[0], "it hung up")

    with contextlib.ExitStack() as opened:
        failures = []
        for peer in wanted:  # all of them, so that the live ones do not take this rank for the dead one
            try:
                sock = sockets.private(socket.create_connection(endpoints[peer][1:], timeout=10))
                dialled[peer] = opened.enter_context(sock)
                sockets.greet(sock, secret, rank)
            except OSError as error:
                raise_if_interruption(error)
                failures.append(unreachable(peer, error))
        if failures:
            time.sleep(_LINGER_SECONDS)
            raise failures[0]
        for peer, sock in itertools.islice(sockets.callers(listener, secret, check_dialled), len(wanted)):
            accepted[peer] = opened.enter_context(sock)
        kept = {peer: dialled[peer] if peer < rank else accepted[peer] for peer in wanted}
        return {peer: LivenessLink(sockets.private(sock.dup())) for peer, sock in kept.items()}


class LivenessLink:
    """The connection to one neighbour. Nothing here blocks, even if the neighbour is stopped."""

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
        """The notices that have arrived, or None once the link is dead."""
        try:
            data = self.socket.recv(1 << 16)
            self._unpacker.feed(data)
            return list(self._unpacker) if data else None
        except BlockingIOError:
            return []
        except (OSError, ValueError, msgpack.UnpackException) as error:
            raise_if_interruption(error)
            return None


class LivenessThread(threading.Thread):
    """The thread that reads a rank's links. It sleeps until one has something to say, so it costs nothing.

    Under `lock`, it passes each notice to `on_notice(peer, notice)`, and each dead link's peer to `on_hangup`. Then it
    calls `after_reading` without the lock. Whoever calls `send` or `read` holds the lock too.
    """

    def __init__(
        self,
        links: dict[int, LivenessLink],
        on_notice: Callable[[int, list[Any]], None],
        on_hangup: Callable[[int], None],
        after_reading: Callable[[], None],
    ) -> None:
        super().__init__(name="dualplane-monitor", daemon=True)
        self.links = links
        self.lock = threading.Condition()
        self._on_notice = on_notice
        self._on_hangup = on_hangup
        self._after_reading = after_reading
        self._is_closing = False
        self._wakeups, self._waker = map(sockets.private, socket.socketpair())

    def run(self) -> None:
        while not self._is_closing:
            with self.lock:
                peers = {link.socket.fileno(): peer for peer, link in self.links.items()}
                has_backlog = any(link.unsent for link in self.links.values())
            poller = select.poll()
            for descriptor in (self._wakeups.fileno(), *peers):
                poller.register(descriptor, select.POLLIN)
            ready = poller.poll(50 if has_backlog else None)
            with self.lock:
                self.read([peers[descriptor] for descriptor, _ in ready if descriptor in peers])
            if any(descriptor not in peers for descriptor, _ in ready):
                self._wakeups.recv(4096)
            self._after_reading()

    def send(self, peers: Iterable[int], *notice: Any) -> None:
        """Send a notice to those of the peers whose links are alive."""
        data = msgpack.packb(notice, unicode_errors="backslashreplace")
        for link in filter(None, map(self.links.get, peers)):
            link.send(data)

    def read(self, peers: Iterable[int]) -> None:
        """Notices come first, since one may explain why another link has died."""
        arrived = {peer: self.links[peer].receive() for peer in peers if peer in self.links}
        for peer, notices in arrived.items():
            for notice in notices or ():
                self._on_notice(peer, notice)
        for peer, notices in arrived.items():
            if notices is None:
                self.links.pop(peer).socket.close()
                self._on_hangup(peer)
        for link in self.links.values():
            if link.unsent:
                link.send()
        self.lock.notify_all()

    def wake(self) -> None:
        with ignoring(OSError):
            self._waker.send(b"!")

    def close(self) -> None:
        self._is_closing = True
        self.wake()
        self.join(10)
        self._after_reading()
        with self.lock:
            for link in self.links.values():
                link.receive()  # closing with unread bytes would reset the link, and could drop the last notice
                link.socket.close()
            self.links.clear()
        self._wakeups.close()
        self._waker.close()
