"""Finding the ranks of this host by attaching to them, and trading sockets and shared memory with each.

Nothing here has a name in any file system. Sockets are abstract and listen only while the context opens; a segment
is a memfd that peers are handed over a socket. So only this job can reach them, and they end with it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import mmap
import os
import secrets
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dualplane.config import SIZES
from dualplane.errors import ignoring, raise_if_interruption
from dualplane.system import sockets

SOCKETS_PER_PAIR = 6  # messages and acknowledgements, for collectives and for each direction of send and recv
_log = logging.getLogger("dualplane")
_warned: set[str] = set()


@dataclasses.dataclass
class Mate:
    """A rank on the same host."""

    sockets: list[socket.socket]
    segment: mmap.mmap


class Host:
    """This rank's presence on its host. A segment has a ring for collectives, then one for each mate's `recv`."""

    def __init__(self, enabled: bool, world_size: int) -> None:
        self.mates: dict[int, Mate] = {}
        self.segment: mmap.mmap | None = None
        self.card: list[str] | None = None
        self._setup = contextlib.ExitStack()
        if enabled:
            try:
                self._prepare(world_size)
            except (OSError, AttributeError) as error:  # AttributeError: this system has no memfd
                raise_if_interruption(error)
                self._setup.close()
                if str(error) not in _warned:
                    _warned.add(str(error))
                    _log.warning("shared memory is not available (%s), so this rank uses gloo, which is slower", error)

    def _prepare(self, world_size: int) -> None:
        self._file = os.memfd_create("dualplane")
        self._setup.callback(os.close, self._file)
        os.fchmod(self._file, 0o600)
        os.ftruncate(self._file, SIZES.ring * (1 + world_size))  # the most it can need; untouched pages cost nothing
        os.posix_fallocate(self._file, 0, SIZES.ring)  # find out now, not by SIGBUS, that memory is short
        self._listener = self._setup.enter_context(_unix_socket())
        address = f"\0dualplane-{secrets.token_hex(12)}"
        self._listener.bind(address)
        self._listener.listen(socket.SOMAXCONN)
        self.card = [_machine_hint(), address]

    def find_leader(self, rank: int, cards: list[Any]) -> int:
        """The lowest rank whose socket this one can reach."""
        for peer, card in enumerate(cards[:rank]):
            if self.card and card and card[0] == self.card[0]:
                with _unix_socket() as probe:
                    if probe.connect_ex(card[1]) == 0:
                        return peer
        return rank

    def attach(
        self, rank: int, ranks: tuple[int, ...], cards: list[Any], secret: str, check: Callable[[], None]
    ) -> None:
        """Connect to every other one of `ranks`, and map its segment."""
        with self._setup:
            if len(ranks) == 1:
                return
            os.ftruncate(self._file, SIZES.ring * (1 + len(ranks)))
            self.segment = _map(self._file)
            for peer in ranks[: ranks.index(rank)]:
                pair = [_unix_socket() for _ in range(SOCKETS_PER_PAIR)]
                for purpose, sock in enumerate(pair):
                    sock.connect(cards[peer][1])
                    sockets.greet(sock, secret, rank, purpose)
                self._trade(peer, pair, check)
            pairs: dict[int, list[socket.socket]] = {}
            callers = sockets.callers(self._listener, secret, check)
            while len(self.mates) < len(ranks) - 1:
                peer, purpose, sock = next(callers)
                pairs.setdefault(peer, []).append(sock)
                if purpose == SOCKETS_PER_PAIR - 1:
                    self._trade(peer, pairs[peer], check)

    def _trade(self, peer: int, pair: list[socket.socket], check: Callable[[], None]) -> None:
        socket.send_fds(pair[0], [b"segment"], [self._file])
        sockets.await_readable(pair[0], check)
        _, files, _, _ = socket.recv_fds(pair[0], 16, 1)
        if not files:
            raise ConnectionError(f"rank {peer} handed over no segment")
        try:
            self.mates[peer] = Mate(pair, _map(files[0]))
        finally:
            os.close(files[0])
        for sock in pair:
            sock.setblocking(False)

    def close(self) -> None:
        """Segments are unmapped when the last tensor that views them goes."""
        self._setup.close()
        for mate in self.mates.values():
            for sock in mate.sockets:
                sock.close()
        self.mates, self.segment = {}, None


def _unix_socket() -> socket.socket:
    return sockets.private(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))


def _map(file: int) -> mmap.mmap:
    return mmap.mmap(file, 0)


def _machine_hint() -> str:
    """Ranks whose hints differ need not try to attach. Equal hints prove nothing: cloned machines share a boot id."""
    boot = ""
    with ignoring(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
    return f"{boot}/{os.geteuid()}"
