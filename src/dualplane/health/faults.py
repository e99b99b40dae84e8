"""Faults: why a context stopped working, in words that every rank can raise, and torchrun can print."""

import json
import os
import time
import traceback
from collections.abc import Sequence
from typing import NamedTuple

from dualplane.errors import ignoring

_LONGEST_TRACE = 20_000


class Fault(NamedTuple):
    """The reason why a context stopped working. Every rank raises the first one that it learns of."""

    kind: str  # the name of a class in dualplane.errors
    text: str
    ranks: Sequence[int] = ()
    finished: int = 0  # the failed rank did its part in this many collectives, so others may still finish those


CLOSED = Fault("UsageError", "this CommContext is closed. Make the call inside its `with` block, or open a new one.")
FORKED = Fault(
    "UsageError", "this CommContext belongs to the process that this one was forked from. Make the call there."
)


def exception(error: BaseException, rank: int) -> Fault:
    lines = traceback.format_exception(error)
    if error.__traceback__ is None:  # it was raised in C, and has not come to a Python frame yet
        lines[:0] = "Traceback (most recent call last):\n", *traceback.format_stack()
    trace = "".join(lines)[-_LONGEST_TRACE:].rstrip()
    return Fault("RemoteError", f"rank {rank} failed with {_headline(error)}\n\nOn rank {rank}:\n{trace}", [rank])


def tell_torchrun(error: BaseException, is_cause: bool) -> None:
    """Put the traceback where torchrun's error summary looks for it.

    The summary's root cause is the earliest failure, by whole seconds, and a rank that wrote nothing counts from when
    torchrun saw it exit. So a cause is dated a little early, and a consequence a little late.
    """
    details = "".join(traceback.format_exception(error))
    write_error_file(_headline(error), details, int(time.time()) + (-1 if is_cause else 2))


def write_error_file(headline: str, details: str, timestamp: int) -> None:
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        extra = {"py_callstack": details, "timestamp": str(timestamp)}
        with ignoring(OSError):
            with open(f"{path}.part", "w") as file:
                json.dump({"message": {"message": headline, "extraInfo": extra}}, file)
            os.replace(f"{path}.part", path)  # torchrun itself fails on half a file


def _headline(error: BaseException) -> str:
    lines = "".join(traceback.format_exception_only(error)).splitlines()
    return next((line for line in lines if not line.startswith(" ")), "")[:300]  # a SyntaxError's source comes first
