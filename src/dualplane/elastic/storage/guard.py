"""The check that a writer still owns its directory, which is repeated before every change that it makes there."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

_check: contextvars.ContextVar[Callable[[], None] | None] = contextvars.ContextVar("guard", default=None)


@contextlib.contextmanager
def guarded(check: Callable[[], None]) -> Iterator[None]:
    """Have this thread call `check`, which may raise, before it completes a file or deletes any."""
    token = _check.set(check)
    try:
        yield
    finally:
        _check.reset(token)


def confirm() -> None:
    """A long upload, or a wait between two tries of a request, gives a successor the time to take over."""
    if (check := _check.get()) is not None:
        check()
