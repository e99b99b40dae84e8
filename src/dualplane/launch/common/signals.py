"""The signals that a supervisor passes on to its worker, and that its subreaper outlives."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Callable, Iterable, Iterator

ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
# These end a process too, but the caller may have a use of its own for them.
LIMIT_SIGNALS = (signal.SIGXCPU, signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF, signal.SIGPWR, signal.SIGIO)
USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)


@contextlib.contextmanager
def handling_signals(numbers: Iterable[int], handler: Callable[[int, object], None]) -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        for number in numbers:
            restore.callback(signal.signal, number, signal.signal(number, handler))
        yield
