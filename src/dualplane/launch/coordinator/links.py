"""The connections from every supervisor to the coordinator, and the messages on them. They carry no user data."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from typing import Literal

import pydantic

from dualplane.launch.coordinator.causes import Cause

_LONGEST_MESSAGE = 1 << 20
_HEARTBEATS_PER_SILENCE = 5


class CoordinatorMessage(pydantic.BaseModel, frozen=True):
    """A supervisor's report to the coordinator, or the coordinator's command to all supervisors.

    Reports: `ready` (no worker runs and a spare waits; with why its worker ended, if it did so by itself), `done`,
    `failed`, or `leaving`. Commands: `start`, `restart` (kill the worker, then send `ready`), `report` (send `ready` at
    once, and leave the worker alone), `finish`, or `quit`.
    """

    kind: Literal["ready", "done", "failed", "leaving", "start", "restart", "report", "finish", "quit"]
    cause: Cause | None = None
    note: str = ""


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
        self._write(message.model_dump_json().encode())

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
            self._write(b"")
            asyncio.get_running_loop().call_later(self._silence / _HEARTBEATS_PER_SILENCE, self._send_heartbeat)

    def _write(self, line: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(line + b"\n")
