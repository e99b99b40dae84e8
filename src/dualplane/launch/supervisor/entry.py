"""One call of `run_elastic`, from the caller's thread: check, connect to the coordinator, supervise, and hand back."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import functools
import inspect
import logging
import math
import os
import signal
import threading
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from dualplane.config import Options
from dualplane.context import CommContext
from dualplane.elastic.progress import ProgressTracker
from dualplane.errors import StateError, UsageError
from dualplane.launch.common import linux
from dualplane.launch.common.signals import ENDING_SIGNALS, LIMIT_SIGNALS, USER_SIGNALS, handling_signals
from dualplane.launch.coordinator.connecting import CoordinatorSockets, connect
from dualplane.launch.coordinator.coordinator import Coordinator
from dualplane.launch.coordinator.links import CoordinatorLink
from dualplane.launch.supervisor.memory_hold import MemoryHold
from dualplane.launch.supervisor.spares import SparePool
from dualplane.launch.supervisor.supervisor import Ending, Supervisor
from dualplane.launch.worker.program import Program, UserCall, loads
from dualplane.system import lifetime
from dualplane.world.launcher import read_launcher

_LEAST_SILENCE_SECONDS = 5.0


def run(fn: Callable[..., Any], args: tuple[Any, ...], max_retries: int, context_options: dict[str, Any]) -> Any:
    if isinstance(max_retries, bool) or not isinstance(max_retries, int) or max_retries < 0:
        raise UsageError(f"max_retries must be a whole number, 0 or more, not {max_retries!r}.")
    timeout = _check_options(context_options).timeout
    program = Program.capture(UserCall(fn, args, context_options))
    local = _LocalRank(program, max_retries, timeout)
    sockets = connect(local.launcher, timeout, max_retries, _silence(timeout))
    numbers = _signals_to_take()
    with _deferring_signals(numbers), contextlib.closing(MemoryHold(local.launch)) as hold:
        ending = _run_in_thread(functools.partial(local.supervise, sockets), numbers)
        hold.is_wanted = local.may_come_back(ending)
    if hold.failures and ending.is_finished:
        raise StateError(hold.failures[0])
    for failure in hold.failures:
        logging.getLogger("dualplane").error("Memory is kept, since %s", failure)
    if ending.signal is not None:
        signal.raise_signal(ending.signal)
        raise SystemExit(128 + ending.signal)  # The caller's own handler has let it pass.
    if ending.result is not None:
        return loads(ending.result)
    raise ending.error or SystemExit(0)


class _LocalRank:
    """This rank's place in the job, from which its supervisor and its workers are set up."""

    def __init__(self, program: Program, max_retries: int, timeout: float) -> None:
        self.launcher = read_launcher()
        self.launch = lifetime.current_launch()  # names the commit memory
        self._program = program
        self._max_retries = max_retries
        self._timeout = timeout
        pid = int(self.launch.partition("-")[0])  # Under torchrun, a launch is named after the agent.
        self._agent = pid if "TORCHELASTIC_RUN_ID" in os.environ and pid != os.getpid() else None

    async def supervise(self, sockets: CoordinatorSockets, signals: asyncio.Queue[int]) -> Ending:
        ours = await CoordinatorLink.open(sockets.to_coordinator, sockets.silence)
        to_ranks = [await CoordinatorLink.open(connection, sockets.silence) for connection in sockets.to_ranks]
        pool = SparePool(self._program, self._worker_environment(), self._timeout)
        rank = self.launcher.rank if self.launcher else 0
        jobs: list[Awaitable[Any]] = [Supervisor(rank, ours, pool, signals, self._agent).run()]
        if to_ranks:
            jobs.append(Coordinator(to_ranks, self._max_retries, ProgressTracker(self.launch)).run())
        try:
            ending: Ending = (await asyncio.gather(*jobs))[0]
            return ending
        finally:
            for link in (ours, *to_ranks):
                link.close()
            await pool.close()

    def may_come_back(self, ending: Ending) -> bool:
        """Whether torchrun may start this rank again, and so find a use for the commits in memory."""
        if ending.is_finished or self._agent is None or linux.is_ending(self._agent):
            return False
        has_restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != os.environ.get("TORCHELASTIC_MAX_RESTARTS")
        return ending.was_terminated or (has_restarts and ending.signal is None)  # SIGTERM is also how it resizes.

    def _worker_environment(self) -> dict[str, str]:
        environment = {**os.environ, "DUALPLANE_LAUNCH": self.launch, "DUALPLANE_SUPERVISED": "1"}
        environment.pop("TORCHELASTIC_ERROR_FILE", None)  # A failure that a restart has mended is not torchrun's.
        if self.launcher is not None and self.launcher.world_size > 1:
            environment["TORCHELASTIC_USE_AGENT_STORE"] = "True"  # The store outlives workers, so none hosts it.
        return environment


def _check_options(options: dict[str, Any]) -> Options:
    """Refuse here what every worker would refuse."""
    known = set(inspect.signature(CommContext).parameters)
    if unknown := sorted(set(options) - known):
        raise UsageError(
            f"run_elastic got {unknown[0]}=, which CommContext does not take. Pass fn's arguments by position."
        )
    if bound := [name for name in ("group", "store", "rank", "world_size") if options.get(name) is not None]:
        raise UsageError(
            f"run_elastic cannot take {bound[0]}=, since its workers are new processes that find their own job. "
            "Start the script with torchrun, or set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT."
        )
    return Options.resolve(**{name: value for name, value in options.items() if name in Options.model_fields})


def _silence(timeout: float) -> float:
    """For how many seconds a host may be silent before it counts as lost."""
    if not (text := os.environ.get("DUALPLANE_HOST_TIMEOUT")):
        return max(timeout, _LEAST_SILENCE_SECONDS)
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise UsageError(f"DUALPLANE_HOST_TIMEOUT must be a positive number of seconds, not {text!r}.")


def _run_in_thread(main: Callable[[asyncio.Queue[int]], Awaitable[Ending]], numbers: list[int]) -> Ending:
    """Run an event loop beside the caller, who may have one too, and queue this process's signals for it."""
    signals: asyncio.Queue[int] = asyncio.Queue()
    started: concurrent.futures.Future[asyncio.AbstractEventLoop] = concurrent.futures.Future()

    async def start() -> Ending:
        started.set_result(asyncio.get_running_loop())
        return await main(signals)

    def queue(number: int, _: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has just ended.
            loop.call_soon_threadsafe(signals.put_nowait, number)

    with concurrent.futures.ThreadPoolExecutor(1, "dualplane-supervisor") as thread:
        ending = thread.submit(asyncio.run, start())
        loop = started.result()
        with handling_signals(numbers, queue):
            while not concurrent.futures.wait([ending], timeout=0.25).done:
                pass  # A handler runs only when this thread wakes, and the kernel may give a signal to another.
    return ending.result()


def _signals_to_take() -> list[int]:
    """None that are ignored, as under nohup, and none at all off the main thread."""
    if threading.current_thread() is not threading.main_thread():
        return []
    unclaimed = [number for number in LIMIT_SIGNALS if signal.getsignal(number) == signal.SIG_DFL]
    numbers = (*ENDING_SIGNALS, *unclaimed, *USER_SIGNALS, signal.SIGTSTP)
    return [number for number in numbers if signal.getsignal(number) not in (signal.SIG_IGN, None)]


@contextlib.contextmanager
def _deferring_signals(numbers: list[int]) -> Iterator[None]:
    """Once one supervisor has exited, torchrun ends the others, of which the last is writing the host's commits."""
    late: list[int] = []

    def defer(number: int, _: object) -> None:
        if number == signal.SIGINT:
            raise KeyboardInterrupt
        late.append(number)

    with handling_signals(numbers, defer):
        yield
    for number in late:
        signal.raise_signal(number)
