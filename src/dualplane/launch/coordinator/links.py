"""The connections from every supervisor to the coordinator, and the messages on them. They carry no user data."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import socket
from collections.abc import Callable
from typing import Literal, NamedTuple

import pydantic
import torch.distributed as dist

from dualplane._version import __version__
from dualplane.errors import CommTimeoutError, PeerLostError
from dualplane.formatting import name_ranks
from dualplane.health import liveness
from dualplane.launch.coordinator.causes import Cause
from dualplane.system import sockets
from dualplane.system.stopwatch import Stopwatch
from dualplane.world.launcher import open_store, read_launcher
from dualplane.world.rendezvous import Rendezvous

_LONGEST_MESSAGE = 1 << 20
_HEARTBEATS_PER_SILENCE = 5
_SETUP_SECONDS = 30.0  # Ranks finish their imports at different times, however short the timeout is.
_REMEDY = "Set GLOO_SOCKET_IFNAME on every host to the interface that joins them; `dualplane doctor` helps."


class CoordinatorMessage(pydantic.BaseModel, frozen=True):
    """A supervisor's report to the coordinator, or the coordinator's command to all supervisors.

    Reports: `ready` (no worker runs and a spare waits; with why its worker ended, if it did so by itself), `done`,
    `failed`, or `leaving`. Commands: `start`, `restart` (kill the worker, then send `ready`), `report` (send `ready` at
    once, and leave the worker alone), `finish`, or `quit`.
    """

    kind: Literal["ready", "done", "failed", "leaving", "start", "restart", "report", "finish", "quit"]
    cause: Cause | None = None
    note: str = ""
    restarts: int = 0  # of a script: how many the job has had, as far as the sender knows
    port: int | None = None  # of the store for a script's next start, unless that is still the launcher's


class CoordinatorLink:
    """One end of a connection. The other end counts as lost when it closes, or is silent for `silence` seconds."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, silence: float) -> None:
        self._reader = reader
        self._writer = writer
        self._silence = silence
        self.loss = "has lost its supervisor"
        self._send_heartbeat()

    @classmethod
    async def open(cls, connection: socket.socket, silence: float) -> CoordinatorLink:
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return cls(*await asyncio.open_connection(sock=connection, limit=_LONGEST_MESSAGE), silence)

    def send(self, message: CoordinatorMessage) -> None:
        if not self._writer.is_closing():
            self._writer.write(message.model_dump_json().encode() + b"\n")

    async def receive(self) -> CoordinatorMessage | None:
        """The next message, or None once the other end is lost. `loss` then says how."""
        with contextlib.suppress(OSError, ValueError):
            while line := await self._read_line():
                if line != b"\n":
                    return CoordinatorMessage.model_validate_json(line)
        return None

    def close(self) -> None:
        self._writer.close()

    async def _read_line(self) -> bytes:
        # Silence is counted in heartbeats, so that time for which this process was itself suspended counts only once.
        for _ in range(_HEARTBEATS_PER_SILENCE):
            with contextlib.suppress(asyncio.TimeoutError):
                return await asyncio.wait_for(self._reader.readline(), self._silence / _HEARTBEATS_PER_SILENCE)
        self.loss = f"has been silent for {self._silence:g} s: its host is down, frozen or cut off"
        return b""

    def _send_heartbeat(self) -> None:
        if not self._writer.is_closing():
            self._writer.write(b"\n")
            asyncio.get_running_loop().call_later(self._silence / _HEARTBEATS_PER_SILENCE, self._send_heartbeat)


class CoordinatorSockets(NamedTuple):
    """One supervisor's sockets, before its event loop makes links of them."""

    to_coordinator: socket.socket
    to_ranks: list[socket.socket]  # the coordinator's own ends, by rank: only rank 0 has any
    silence: float  # the longest that any rank asks for


def connect(
    timeout: float, max_retries: int, silence: float, entry: str, check: Callable[[], None]
) -> CoordinatorSockets:
    """Connect this rank's supervisor to the coordinator. Every rank must `entry`, and so get here."""
    launcher = read_launcher()
    others = []
    if launcher is not None and launcher.world_size > 1:
        rank = launcher.rank
        size = launcher.world_size
        timeout = max(timeout, _SETUP_SECONDS)
        store = dist.PrefixStore(entry, open_store(launcher, timeout))
        rendezvous = Rendezvous(store, rank, size, timeout, check)
        with liveness.listen() as listener:
            info = {"address": listener.getsockname()[:2], "silence": silence}
            try:
                peers = rendezvous.open({"dualplane version": __version__, "max_retries": max_retries}, info)
            except CommTimeoutError as error:
                text = f"{name_ranks(error.ranks)} of {size} did not {entry} within {timeout:g} s."
                raise CommTimeoutError(f"{text} Every rank must.", error.ranks) from None
            silence = max(peer["silence"] for peer in peers)
            if rank != 0:
                return CoordinatorSockets(_dial(tuple(peers[0]["address"]), rendezvous.prefix, rank), [], silence)
            others = _accept_ranks(listener, rendezvous.prefix, size)
    ours, coordinators = socket.socketpair()
    return CoordinatorSockets(ours, [coordinators, *others], silence)


def _dial(address: tuple[str, int], secret: str, rank: int) -> socket.socket:
    try:
        connection = socket.create_connection(address, _SETUP_SECONDS)
        sockets.greet(connection, secret, rank)
    except OSError as error:
        raise PeerLostError(f"rank {rank} cannot reach rank 0 at {address[0]} ({error}). {_REMEDY}", [0]) from None
    return connection


def _accept_ranks(listener: socket.socket, secret: str, size: int) -> list[socket.socket]:
    arrived: dict[int, socket.socket] = {}
    stopwatch = Stopwatch()

    def check() -> None:
        if stopwatch.read() > _SETUP_SECONDS:
            missing = set(range(1, size)) - set(arrived)
            raise CommTimeoutError(f"{name_ranks(missing)} joined, but could not reach rank 0. {_REMEDY}", missing)

    listener.listen(size)
    with contextlib.ExitStack() as on_failure:
        for rank, connection in itertools.islice(sockets.callers(listener, secret, check), size - 1):
            arrived[rank] = on_failure.enter_context(connection)
        on_failure.pop_all()
    return [arrived[rank] for rank in sorted(arrived)]
