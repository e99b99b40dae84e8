"""The exceptions that dualplane raises, and those that it must let through."""

import contextlib
import functools
import inspect
import itertools
import signal
import traceback
from collections.abc import Iterable
from types import CodeType, FrameType, TracebackType


class DualplaneError(RuntimeError):
    """The base of every dualplane error.

    Args:
        message: What went wrong, and what to do about it.
        ranks: The ranks to blame, if there are any. The attribute `ranks` holds them, sorted.
    """

    def __init__(self, message: str = "", ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks: tuple[int, ...] = tuple(sorted(ranks))


class EncodeError(DualplaneError):
    """The error for a value that cannot be sent. Every rank of the call raises it, and the context stays usable."""


class DecodeError(DualplaneError):
    """The error for a received value that this rank cannot rebuild. The context stays usable."""


class MismatchError(DualplaneError):
    """The error for ranks that disagree on what to do. All of them raise it, and the context stays usable."""


class RemoteError(DualplaneError):
    """The error for a peer that failed with an exception, with its traceback. The context is closed."""


class PeerLostError(DualplaneError):
    """The error for a peer that died or left. The context is closed."""


class CommTimeoutError(DualplaneError, TimeoutError):
    """The error for ranks that did not come in time. The context is closed."""


class StateError(DualplaneError):
    """The error for saved state that is unusable or does not fit. Nothing was loaded, and the context stays usable."""


class ReplicaError(StateError, MismatchError):
    """The error for a State whose replicas differ between ranks. Every rank raises it."""


class UsageError(DualplaneError, ValueError):
    """The error for an argument, an option or a launcher variable that one process can see alone to be wrong."""


def is_interruption(error: BaseException) -> bool:
    """Whether a caught exception came from outside the code that it ended: from Ctrl-C, an exit or a signal handler.

    A handler runs between any two bytecodes of the main thread, and may raise any type: an alarm's TimeoutError is an
    OSError, and a DataLoader's report of a dead worker is a RuntimeError. So only the traceback can tell.
    """
    if not isinstance(error, Exception):
        return True
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if len(frames) < 2:
        return False
    installed = [_code_of(signal.getsignal(number)) for number in signal.valid_signals()]
    # Each sign covers the other's gap: a handler may uninstall itself, or delete its arguments.
    return any(frame.f_code in installed or _was_given(frame, caller) for caller, frame in itertools.pairwise(frames))


def raise_if_interruption(error: BaseException) -> None:
    """The first step of an `except` clause that wraps, holds back or drops what it has caught."""
    if is_interruption(error):
        raise error


class ignoring(contextlib.suppress):
    """A `contextlib.suppress` that lets out what a signal handler raises."""

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        return error is not None and not is_interruption(error) and super().__exit__(kind, error, trace)


def _code_of(handler: object) -> CodeType | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    if callable(handler) and not inspect.isroutine(handler):
        handler = type(handler).__call__
    return getattr(handler, "__code__", None)


def _was_given(frame: FrameType, caller: FrameType) -> bool:
    """Whether a function has its caller's frame as an argument, as a signal handler has."""
    names, rest, _, values = inspect.getargvalues(frame)
    arguments = [values.get(name) for name in names]
    if rest is not None and isinstance(values.get(rest), tuple):
        arguments += values[rest]
    return any(argument is caller for argument in arguments)
