"""Finding the ranks of this host by attaching to them, and exchanging shared memory with each.

Nothing here has a name in any file system. Sockets are abstract and last only while the context opens; a segment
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

from torch import Tensor

from dualplane._native import HAS_CORE, core
from dualplane.config import SIZES
from dualplane.errors import ignoring, raise_if_interruption
from dualplane.memory.chunks import view_bytes
from dualplane.system import sockets
from dualplane.system.lifetime import BOOT_ID

_log = logging.getLogger("dualplane")


class Host:
    """The shared memory of this host's ranks, which is one segment each.

    A segment has a region for collectives, and then for each rank one for sending to it and one for receiving from it.
    """

    def __init__(self, enabled: bool, world_size: int) -> None:
        self.segments: dict[int, Tensor] = {}  # by rank, with this one's. It stays empty for a rank with no local peer.
        self.address = ""  # where local peers connect. It stays empty without shared memory.
        self._setup = contextlib.ExitStack()
        if enabled and not HAS_CORE:
            _warn_once("dualplane's C extension is not built: `dualplane doctor` has the remedy")
        elif enabled:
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
        os.ftruncate(self._file, _segment_bytes(world_size))  # the most it can need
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
        """Map the segment of every one of `ranks`, which are those of the host."""
        with self._setup:
            if len(ranks) == 1:
                return
            os.ftruncate(self._file, _segment_bytes(len(ranks)))
            self.segments[rank] = view_bytes(mmap.mmap(self._file, 0))
            for peer in ranks[: ranks.index(rank)]:
                with _unix_socket() as sock:
                    sock.connect(addresses[peer])
                    sockets.greet(sock, secret, rank)
                    self._exchange_segments(peer, sock, check)
            callers = sockets.callers(self._listener, secret, check)
            while len(self.segments) < len(ranks):
                peer, sock = next(callers)
                with sock:
                    self._exchange_segments(peer, sock, check)

    def common_regions(self) -> dict[int, Tensor]:
        """Each rank's memory for collectives."""
        nbytes = core.region_bytes(len(self.segments), SIZES.ring)
        return {rank: segment[:nbytes] for rank, segment in self.segments.items()}

    def pair_regions(self, src: int, dst: int) -> dict[int, Tensor]:
        """The memory of both ranks for the messages from `src` to `dst`."""
        ranks = sorted(self.segments)
        start = core.region_bytes(len(ranks), SIZES.ring)
        nbytes = core.region_bytes(2, SIZES.ring)
        numbers = {src: 2 * ranks.index(dst), dst: 2 * ranks.index(src) + 1}
        return {rank: self.segments[rank].narrow(0, start + each * nbytes, nbytes) for rank, each in numbers.items()}

    def _exchange_segments(self, peer: int, sock: socket.socket, check: Callable[[], None]) -> None:
        socket.send_fds(sock, [b"segment"], [self._file])
        sockets.await_readable(sock, check)
        _, files, _, _ = socket.recv_fds(sock, 16, 1)
        if not files:
            raise ConnectionError(f"rank {peer} handed over no segment")
        try:
            self.segments[peer] = view_bytes(mmap.mmap(files[0], 0))
        finally:
            os.close(files[0])

    def close(self) -> None:
        """Segments are unmapped when the last tensor that views them goes."""
        self._setup.close()
        self.segments = {}


def _segment_bytes(ranks: int) -> int:
    """Pages that are never touched cost nothing."""
    return core.region_bytes(ranks, SIZES.ring) + 2 * ranks * core.region_bytes(2, SIZES.ring)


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
