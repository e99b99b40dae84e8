"""The time that a wait has lasted, for timeouts that survive a suspension of the whole job."""

import time

_LONGEST_STEP = 0.5  # no wait sleeps longer between two readings


class Stopwatch:
    """A clock that stands still while this process is stopped.

    A scheduler may suspend every rank for longer than the timeout, which makes none of them late. The system's clocks
    run on meanwhile, but a wait reads this one several times a second, so a long gap is time that it did not run.
    """

    def __init__(self) -> None:
        self._seconds = 0.0
        self._last_reading = time.monotonic()

    def read(self) -> float:
        """The seconds since the start."""
        now = time.monotonic()
        self._seconds += min(now - self._last_reading, _LONGEST_STEP)
        self._last_reading = now
        return self._seconds
