"""A context's options, and the sizes at which it changes how it moves data."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import numbers
import os
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, Literal

import pydantic

from dualplane.errors import UsageError

LONGEST_TIMEOUT = 2e6  # 23 days: stands for "for ever", and still fits clocks that count 32 bits of milliseconds
_LEAST_SILENCE_SECONDS = 5.0
_FROM_ENVIRONMENT = ("data_backend", "timeout", "shared_memory")


def to_seconds(timeout: object) -> float:
    """A timeout as seconds. Raises ValueError unless it is a positive number or timedelta."""
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real) or not float(seconds) > 0:
        raise ValueError("a timeout is a positive number of seconds, or a timedelta")
    return min(float(seconds), LONGEST_TIMEOUT)


def read_seconds(variable: str) -> float | None:
    """The seconds that an environment variable gives, if it is set."""
    if not (text := os.environ.get(variable)):
        return None
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise UsageError(f"{variable} must be a positive number of seconds, not {text!r}.")


def read_silence(timeout: float) -> float:
    """For how many seconds a host may be silent before it counts as lost."""
    return read_seconds("DUALPLANE_HOST_TIMEOUT") or max(timeout, _LEAST_SILENCE_SECONDS)


def explain_invalid(error: pydantic.ValidationError, names: Mapping[str, str]) -> str:
    """Pydantic's complaints in one line, with each field under the name that the user knows it by."""
    parts = []
    for problem in error.errors():
        rule = problem["msg"].removeprefix("Value error, ")
        field = str(problem["loc"][0]) if problem["loc"] else None
        parts.append(f"{names.get(field, field)}={problem['input']!r} is not valid: {rule}" if field else rule)
    return "; ".join(parts)


class Options(pydantic.BaseModel, frozen=True, defer_build=True):
    """The options that a context was opened with."""

    data_backend: Literal["auto", "nccl", "gloo"] = "auto"
    timeout: float = 600.0
    shared_memory: bool = True
    allow_pickle: bool = False

    @pydantic.field_validator("timeout", mode="before")
    @classmethod
    def _as_seconds(cls, value: object) -> float:
        with contextlib.suppress(ValueError):
            value = float(value) if isinstance(value, str) else value
        return to_seconds(value)

    @classmethod
    def resolve(cls, **given: Any) -> Options:
        """Take each option that is None from DUALPLANE_<NAME>, else from its default."""
        values = {name: value for name, value in given.items() if value is not None}
        variables = {name: f"DUALPLANE_{name.upper()}" for name in _FROM_ENVIRONMENT if name not in values}
        values.update({name: text for name, var in variables.items() if (text := os.environ.get(var, "").strip())})
        try:
            return cls(**values)
        except pydantic.ValidationError as error:
            raise UsageError(explain_invalid(error, variables)) from None


@dataclasses.dataclass
class Sizes:
    """Thresholds, in bytes unless noted, equal on all ranks. Tests shrink them so that tiny inputs cross them all."""

    inline: int = 32 << 10  # a payload up to this size travels in the handshake
    offer: int = 32 << 10  # ... or on the fast path with the signature: at most `piece`
    frame: int = 64 << 10  # a longer control message is sent in parts
    alone: int = 256 << 10  # larger CPU tensors cross between hosts from their own memory, and not coalesced
    chunk: int = 2 << 20  # CPU tensors are streamed in pieces of this size
    segment: int = 4 << 20  # ... and reduced in pieces of this size
    far_slice: int = 3 << 20  # ... or of about this much a rank, if no two ranks share memory
    ring: int = 8 << 20  # a rank's outbox in shared memory: at least twice `chunk` and `segment`
    piece: int = 256 << 10  # the native core streams through it in pieces of this size, a quarter of it at most
    cold: int = 4 << 20  # transfers from this size on are copied past the cache
    write_back: int = 64 << 10  # DDP sums CPU gradients where they lie if they are this large on average
    device_alone: int = 4 << 20  # smaller GPU tensors are coalesced
    device_bucket: int = 32 << 20  # ... into launches of this size
    device_chunk: int = 256 << 20  # the largest single launch
    fan_out: int = 8  # hosts that meet in one step of the handshake


SIZES = Sizes()
