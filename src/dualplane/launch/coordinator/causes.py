"""Why an attempt failed: which of the ranks' reports came first, and how it reaches the user."""

from __future__ import annotations

import enum
import signal
import time
from collections.abc import Mapping
from typing import Any

import pydantic

from dualplane.errors import CommTimeoutError, PeerLostError, RemoteError
from dualplane.formatting import name_ranks
from dualplane.health.faults import write_error_file
from dualplane.launch.common.messages import Raised


class FailureKind(enum.IntEnum):
    """Kinds of failure. Those further down are often the effect of those further up."""

    MOVED = enum.auto()  # a supervisor's agent has ended the round
    LEFT = enum.auto()  # a supervisor was told to end
    LOST = enum.auto()  # a supervisor vanished
    DIED = enum.auto()
    RAISED = enum.auto()
    STALLED = enum.auto()
    BLAMED = enum.auto()  # a worker says that a peer failed


class Cause(pydantic.BaseModel, frozen=True):
    """One rank's report of a failure."""

    kind: FailureKind
    rank: int  # where it was seen
    blamed: tuple[int, ...]
    summary: str  # one line
    traceback: str = ""
    exit_code: int | None = None
    fatal: bool = False  # no restart can help
    time: float = pydantic.Field(default_factory=time.time)

    @classmethod
    def of_rank(cls, kind: FailureKind, rank: int, what: str, exit_code: int | None = None) -> Cause:
        return cls(kind=kind, rank=rank, blamed=(rank,), summary=f"rank {rank} {what}", exit_code=exit_code)

    @classmethod
    def of_exit(cls, rank: int, code: int) -> Cause:
        """From an exit code, which is negative for a signal."""
        if code < 0:
            return cls.of_rank(FailureKind.DIED, rank, f"was killed by {name_signal(-code)}", 128 - code)
        return cls.of_rank(FailureKind.DIED, rank, f"exited with code {code}", code)

    @classmethod
    def of_error(cls, rank: int, report: Raised) -> Cause:
        kind = FailureKind.BLAMED if report.blamed else FailureKind.RAISED
        headline = report.text.strip().splitlines()[0].removesuffix(":")
        stalled = f"{name_ranks(report.blamed)} stalled: " if report.timed_out and report.blamed else ""
        return cls(
            kind=FailureKind.STALLED if report.timed_out else kind,
            rank=rank,
            blamed=report.blamed or (rank,),
            summary=_printable(f"{stalled}rank {rank} raised {headline}"[:300]),
            traceback=_printable(report.traceback[-30_000:]),
            fatal=report.fatal,
        )

    @classmethod
    def of_scripts(cls, failures: Mapping[int, Any]) -> Cause:
        """From torchrun's failures, by rank. It ends the other scripts with SIGTERM, and counts those too."""
        rank = min(failures, key=lambda rank: (failures[rank].exitcode == -signal.SIGTERM, failures[rank].timestamp))
        return cls.of_exit(rank, failures[rank].exitcode).model_copy(update={"time": failures[rank].timestamp})

    def __str__(self) -> str:
        return f"{self.summary}\n{self.traceback}".strip()


class WorkerExit(PeerLostError, SystemExit):
    """The error for a worker that has died for good. Left uncaught, it ends the process with the worker's code."""


def to_error(cause: Cause, note: str, raised: Raised | None) -> BaseException:
    """The exception for `run_elastic` to raise: on the rank that has `raised` one, that very exception."""
    text = f"{cause}\n{note}".strip()
    if raised is not None and (error := raised.rebuild(text)) is not None:
        return error
    if cause.exit_code is not None:
        error = WorkerExit(text, cause.blamed)
        error.code = cause.exit_code
        return error
    kind = {FailureKind.RAISED: RemoteError, FailureKind.STALLED: CommTimeoutError}.get(cause.kind, PeerLostError)
    return kind(text, cause.blamed)


def tell_torchrun(cause: Cause, note: str, rank: int) -> None:
    """Write the file that torchrun's error summary quotes. It takes the oldest, by whole seconds, as the root cause."""
    write_error_file(cause.summary, f"{cause}\n{note}".strip(), int(cause.time) - (rank in cause.blamed))


def name_signal(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def _printable(text: str) -> str:
    """Text that can stand in JSON and in an environment variable."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\0")
