"""One call of `run_elastic`, from the caller's thread: check, meet the other ranks, supervise, and hand back."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import dataclasses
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
from dualplane.launch import linux
from dualplane.launch.holding import MemoryHold
from dualplane.launch.keeper import ENDING_SIGNALS, LIMIT_SIGNALS, USER_SIGNALS
from dualplane.launch.links import Link
from dualplane.launch.meeting import Connections, meet
from dualplane.launch.pool import Pool
from dualplane.launch.program import Call, Program, loads
from dualplane.launch.referee import Referee
from dualplane.launch.supervisor import Ending, Supervisor
from dualplane.system import lifetime
from dualplane.world.launcher import Launcher, read_launcher

_LEAST_SILENCE_SECONDS = 5.0


@dataclasses.dataclass(frozen=True)
class _Session:
    program: Program
    max_retries: int
    timeout: float
    launcher: Launcher | None
    launch: str  # names the commit memory

    @property
    def agent(self) -> int | None:
        """The process id of torchrun's agent, after which the launch is named."""
        pid = int(self.launch.partition("-")[0])
        return pid if "TORCHELASTIC_RUN_ID" in os.environ and pid != os.getpid() else None


def run(fn: Callable[..., Any], args: tuple[Any, ...], max_retries: int, context_options: dict[str, Any]) -> Any:
    if isinstance(max_retries, bool) or not isinstance(max_retries, int) or max_retries < 0:
        raise UsageError(f"max_retries must be a whole number, 0 or more, not {max_retries!r}.")
    timeout = _check_options(context_options).timeout
    program = Program.capture(Call(fn, args, context_options))
    session = _Session(program, max_retries, timeout, read_launcher(), lifetime.current_launch())
    connections = meet(session.launcher, timeout, max_retries, _silence(timeout))
    numbers = _signals_to_take()
    with _putting_signals_off(numbers), contextlib.closing(MemoryHold(session.launch)) as hold:
        ending = _run_in_thread(functools.partial(_supervise, session, connections), numbers)
        hold.is_wanted = _may_come_back(session, ending)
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


async def _supervise(session: _Session, connections: Connections, signals: asyncio.Queue[int]) -> Ending:
    ours = await Link.open(connections.to_referee, connections.silence)
    referees = [await Link.open(connection, connections.silence) for connection in connections.to_ranks]
    pool = Pool(session.program, _worker_environment(session), session.timeout)
    rank = session.launcher.rank if session.launcher else 0
    jobs: list[Awaitable[Any]] = [Supervisor(rank, ours, pool, signals, session.launch, session.agent).run()]
    if referees:
        jobs.append(Referee(referees, session.max_retries, ProgressTracker(session.launch)).run())
    try:
        ending: Ending = (await asyncio.gather(*jobs))[0]
        return ending
    finally:
        for link in (ours, *referees):
            link.close()
        await pool.close()


def _worker_environment(session: _Session) -> dict[str, str]:
    environment = {**os.environ, "DUALPLANE_LAUNCH": session.launch}
    environment["DUALPLANE_SUPERVISED"] = "1"
    environment.pop(
        "TORCHELASTIC_ERROR_FILE", None
    )  # A failure that a restart has mended is none of torchrun's business.
    if session.launcher is not None and session.launcher.world_size > 1:
        environment["TORCHELASTIC_USE_AGENT_STORE"] = "True"  # The store outlives workers, so none of them hosts it.
    return environment


def _may_come_back(session: _Session, ending: Ending) -> bool:
    """Whether torchrun may start this rank again, and so find a use for the commits in memory."""
    if ending.is_finished or session.agent is None or linux.is_ending(session.agent):
        return False
    has_restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != os.environ.get("TORCHELASTIC_MAX_RESTARTS")
    return ending.was_terminated or (has_restarts and ending.signal is None)  # SIGTERM is also how it resizes.


def _run_in_thread(main: Callable[[asyncio.Queue[int]], Any], numbers: list[int]) -> Ending:
    """Run an event loop beside the caller, who may have one too, and queue this process's signals for it."""
    signals: asyncio.Queue[int] = asyncio.Queue()
    started: concurrent.futures.Future[asyncio.AbstractEventLoop] = concurrent.futures.Future()

    async def start() -> Ending:
        started.set_result(asyncio.get_running_loop())
        ending: Ending = await main(signals)
        return ending

    def queue(number: int, _: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has just ended.
            loop.call_soon_threadsafe(signals.put_nowait, number)

    with concurrent.futures.ThreadPoolExecutor(1, "dualplane-supervisor") as thread:
        ending = thread.submit(asyncio.run, start())
        loop = started.result()
        with _handling_signals(numbers, queue):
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
def _putting_signals_off(numbers: list[int]) -> Iterator[None]:
    """Once one supervisor has exited, torchrun ends the others, of which the last is writing the host's commits."""
    late: list[int] = []

    def put_off(number: int, _: object) -> None:
        if number == signal.SIGINT:
            raise KeyboardInterrupt
        late.append(number)

    with _handling_signals(numbers, put_off):
        yield
    for number in late:
        signal.raise_signal(number)


@contextlib.contextmanager
def _handling_signals(numbers: list[int], handler: Callable[[int, object], None]) -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        for number in numbers:
            restore.callback(signal.signal, number, signal.signal(number, handler))
        yield
