"""The messages between a host's agent and its supervisors, in a job that can resize."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

SEAT_VARIABLE = "DUALPLANE_SEAT"  # The local rank, even where torchrun's is virtual. Workers do not get it.


class ReadyForRound(NamedTuple):
    """A supervisor's news that it has a spare, and no worker."""

    seat: int
    kept: dict[str, str]  # the variables of its place in the job that the script has read
    last_round: int | None


class WorkerFailed(NamedTuple):
    """A supervisor's news that the job restarts, within its round, for this rank's worker."""


class RoundFailed(NamedTuple):
    """A supervisor's news that it has lost touch with another rank's, if it knows which."""

    rank: int | None
    summary: str


class StartRound(NamedTuple):
    """The agent's command to train, with these variables in place of the old."""

    environment: dict[str, str]


class StopRound(NamedTuple):
    """The agent's command to end the worker: `at_once`, or after it has unwound."""

    at_once: bool


@contextlib.contextmanager
def socket_path(folder: Path) -> Iterator[str]:
    """The address of the socket in the agent's private folder, whose own path may be too long for one."""
    descriptor = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/socket"
    finally:
        os.close(descriptor)
