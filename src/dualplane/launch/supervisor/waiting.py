"""The one way in which the supervisor waits.

Time for which this process is stopped does not count. A scheduler suspends all of a job's processes together, and
none of them is late when they go on.
"""

import asyncio
from typing import Any

from dualplane.system.stopwatch import Stopwatch

_TICK_SECONDS = 0.1


async def first_of(*futures: asyncio.Future[Any], timeout: float | None = None) -> bool:
    """Wait until one of `futures` is done, and say whether any is. Neither a timeout nor a cancellation ends them."""
    stopwatch = Stopwatch()
    while True:
        tick = None if timeout is None else min(timeout - stopwatch.read(), _TICK_SECONDS)
        done, _ = await asyncio.wait(futures, timeout=tick, return_when=asyncio.FIRST_COMPLETED)
        if done or (timeout is not None and stopwatch.read() >= timeout):
            return bool(done)


async def sleep(seconds: float) -> None:
    await first_of(asyncio.get_running_loop().create_future(), timeout=seconds)
