"""Finding the ranks of this host by attaching to them, and exchanging sockets and shared memory with each.

Nothing here has a name in any file system. Sockets are abstract and listen only while the context opens; a segment
is a memfd that peers are handed over a socket. So only this job can reach them, and they end with it.
"""

import contextlib
import functools
import logging
import mmap
import os
import secrets
import socket
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dualplane.config import SIZES
from dualplane.errors import ignoring, raise_if_interruption
from dualplane.system import sockets
from dualplane.system.lifetime import BOOT_ID

SOCKETS_PER_PAIR = 6  # messages and acknowledgements, for collectives and for each direction of send and recv
_log = logging.getLogger("dualplane")


class LocalPeer(NamedTuple):
    """Another rank of this host: the sockets that lead to it, and its shared memory."""

    sockets: list[socket.socket]
    segment: mmap.mmap


class Host:
    """This rank's shared memory and local peers. A segment has a ring for collectives, then one for each receiver."""

    def __init__(self, enabled: bool, world_size: int) -> None:
        self.ranks: Sequence[int] = ()  # those of the host, with this one
        self.peers: dict[int, LocalPeer] = {}
        self.segment: mmap.mmap | None = None
        self.address = ""  # where local peers connect. It stays empty without shared memory.
        self._setup = contextlib.ExitStack()
        if enabled:
            try:
                self._prepare(world_size)
            except (OSError, AttributeError) as error:  # AttributeError: this system has no memfd
                raise_if_interruption(error)
                self._setup.close()
                _warn_once(str(error))

    def _prepare(self, world_size: int) -> None:
        self._file = os.memfd_create("dualplane")
        self._setup.callback(os.close, self._file)
        os.fchmod(self._file, 0o600)
        os.ftruncate(self._file, SIZES.ring * (1 + world_size))  # the most it can need; untouched pages cost nothing
        os.posix_fallocate(self._file, 0, SIZES.ring)  # find out now, not by SIGBUS, that memory is short
        self._listener = self._setup.enter_context(_unix_socket())
        self._prefix = f"\0dualplane-{_machine_hint()}-"
        address = self._prefix + secrets.token_hex(12)
        self._listener.bind(address)
        self._listener.listen(socket.SOMAXCONN)
        self.address = address

    def find_leader(self, rank: int, addresses: Sequence[str]) -> int:
        """The lowest rank whose socket this one can reach."""
        for peer, address in enumerate(addresses[:rank]):
            if self.address and address.startswith(self._prefix):
                with _unix_socket() as probe:
                    if probe.connect_ex(address) == 0:
                        return peer
        return rank

    def attach(
        self, rank: int, ranks: Sequence[int], addresses: Sequence[str], secret: str, check: Callable[[], None]
    ) -> None:
        """Connect to every other one of `ranks`, and map its segment."""
        self.ranks = ranks
        with self._setup:
            if len(ranks) == 1:
                return
            os.ftruncate(self._file, SIZES.ring * (1 + len(ranks)))
            self.segment = mmap.mmap(self._file, 0)
            for peer in ranks[: ranks.index(rank)]:
                pair = [_unix_socket() for _ in range(SOCKETS_PER_PAIR)]
                for purpose, sock in enumerate(pair):
                    sock.connect(addresses[peer])
                    sockets.greet(sock, secret, rank, purpose)
                self._exchange_segments(peer, pair, check)
            pairs: dict[int, list[socket.socket]] = {}
            callers = sockets.callers(self._listener, secret, check)
            while len(self.peers) < len(ranks) - 1:
                peer, purpose, sock = next(callers)
                pairs.setdefault(peer, []).append(sock)
                if purpose == SOCKETS_PER_PAIR - 1:
                    self._exchange_segments(peer, pairs[peer], check)

    def _exchange_segments(self, peer: int, pair: list[socket.socket], check: Callable[[], None]) -> None:
        socket.send_fds(pair[0], [b"segment"], [self._file])
        sockets.await_readable(pair[0], check)
        _, files, _, _ = socket.recv_fds(pair[0], 16, 1)
        if not files:
            raise ConnectionError(f"rank {peer} handed over no segment")
        try:
            self.peers[peer] = LocalPeer(pair, mmap.mmap(files[0], 0))
        finally:
            os.close(files[0])
        for sock in pair:
            sock.setblocking(False)

    def close(self) -> None:
        """Segments are unmapped when the last tensor that views them goes."""
        self._setup.close()
        for peer in self.peers.values():
            for sock in peer.sockets:
                sock.close()
        self.peers = {}
        self.segment = None


@functools.cache
def _warn_once(reason: str) -> None:
    _log.warning("shared memory is not available (%s), so this rank uses gloo, which is slower", reason)


def _unix_socket() -> socket.socket:
    return sockets.private(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))


def _machine_hint() -> str:
    """Ranks whose hints differ need not try to attach. Equal hints prove nothing: cloned machines share a boot id."""
    boot = ""
    with ignoring(OSError):
        boot = BOOT_ID.read_text()[:8]
    return f"{boot}/{os.geteuid()}"
