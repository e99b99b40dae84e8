"""One call of `run_elastic`, from the caller's thread: check, connect to the coordinator, supervise, and hand back."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import fcntl
import functools
import inspect
import logging
import os
import signal
import threading
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from dualplane.config import Options, read_silence
from dualplane.context import CommContext
from dualplane.elastic.commit.saving import rescue
from dualplane.elastic.progress import ProgressTracker
from dualplane.errors import StateError, UsageError
from dualplane.launch.common import linux
from dualplane.launch.common.agent_messages import SEAT_VARIABLE
from dualplane.launch.coordinator.coordinator import Coordinator, FunctionCoordinator
from dualplane.launch.coordinator.links import CoordinatorLink, CoordinatorSockets, connect
from dualplane.launch.supervisor.rounds import AgentMeeting, MakeCoordinator, Rounds, meet
from dualplane.launch.supervisor.spares import SparePool
from dualplane.launch.supervisor.supervisor import Ending, Supervisor
from dualplane.launch.worker.program import Program, UserCall, loads
from dualplane.system import lifetime, placement
from dualplane.world.launcher import Launcher, read_launcher


def run(fn: Callable[..., Any], args: tuple[Any, ...], max_retries: int, context_options: dict[str, Any]) -> Any:
    if isinstance(max_retries, bool) or not isinstance(max_retries, int) or max_retries < 0:
        raise UsageError(f"max_retries must be a whole number, 0 or more, not {max_retries!r}.")
    timeout = _check_options(context_options).timeout
    program = Program.capture(UserCall(fn, args, context_options))
    kept = placement.read_so_far()
    launcher = read_launcher()
    launch = lifetime.current_launch()  # names the commit memory
    meeting = meet(functools.partial(connect, timeout, max_retries, read_silence(timeout), "call run_elastic"), kept)

    def make_supervisor(signals: asyncio.Queue[int]) -> Supervisor:
        return Supervisor(launch, SparePool(program, _worker_environment(launcher, launch), timeout), signals)

    def make_coordinator(links: list[CoordinatorLink]) -> Coordinator:
        return FunctionCoordinator(links, max_retries, ProgressTracker(launch))

    numbers = signals_to_take()
    with _deferring_signals(numbers), contextlib.closing(_MemoryHold(launch)) as hold:
        ending = supervise(meeting, numbers, make_supervisor, make_coordinator)
        hold.is_wanted = ending.may_come_back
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


def supervise(
    meeting: CoordinatorSockets | AgentMeeting,
    signal_numbers: list[int],
    make_supervisor: Callable[[asyncio.Queue[int]], Supervisor],
    make_coordinator: MakeCoordinator,
) -> Ending:
    """Run this rank's supervisor, and on rank 0 the coordinator, until the job ends and no worker is left."""

    async def main(signals: asyncio.Queue[int]) -> Ending:
        rounds = Rounds(make_supervisor(signals), make_coordinator)
        try:
            return await (rounds.follow(meeting) if isinstance(meeting, AgentMeeting) else rounds.run_one(meeting))
        finally:
            await rounds.close()

    return _run_in_thread(main, signal_numbers)


class _MemoryHold:
    """A shared lock on a launch's commit memory, which the last of a host's supervisors to let go writes and frees.

    Until it is closed, this rank's worker may be writing a checkpoint.
    """

    def __init__(self, launch: str) -> None:
        self.is_wanted = False  # by a later start of this rank
        self.failures: list[str] = []  # why some commits are not on disk, after `close`
        self._launch = launch
        self._folder: int | None = None
        with contextlib.suppress(OSError):  # If there is no such memory, it is State that says so.
            self._folder = os.open(lifetime.claim(launch), os.O_RDONLY)
            fcntl.flock(self._folder, fcntl.LOCK_SH)

    def close(self) -> None:
        if self._folder is None:
            return
        with contextlib.suppress(OSError):
            fcntl.flock(self._folder, fcntl.LOCK_UN)
            fcntl.flock(self._folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.failures = rescue.release(self._launch, keep=self.is_wanted)
        os.close(self._folder)


def _worker_environment(launcher: Launcher | None, launch: str) -> dict[str, str]:
    environment = {**os.environ, "DUALPLANE_LAUNCH": launch, "DUALPLANE_SUPERVISED": "1"}
    environment.pop("TORCHELASTIC_ERROR_FILE", None)  # A failure that a restart has mended is not torchrun's.
    environment.pop(SEAT_VARIABLE, None)
    if launcher is not None and launcher.world_size > 1:
        environment["TORCHELASTIC_USE_AGENT_STORE"] = "True"  # The store outlives workers, so none hosts it.
    return environment


def _check_options(options: dict[str, Any]) -> Options:
    """Refuse here what every worker would refuse."""
    if unknown := sorted(options.keys() - inspect.signature(CommContext).parameters):
        raise UsageError(
            f"run_elastic got {unknown[0]}=, which CommContext does not take. Pass fn's arguments by position."
        )
    if bound := [name for name in ("group", "store", "rank", "world_size") if options.get(name) is not None]:
        raise UsageError(
            f"run_elastic cannot take {bound[0]}=, since its workers are new processes that find their own job. "
            "Start the script with torchrun, or set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT."
        )
    return Options.resolve(**{name: value for name, value in options.items() if name in Options.model_fields})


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
        with linux.handling_signals(numbers, queue):
            while not concurrent.futures.wait([ending], timeout=0.25).done:
                pass  # A handler runs only when this thread wakes, and the kernel may give a signal to another.
    return ending.result()


def signals_to_take() -> list[int]:
    """None that are ignored, as under nohup, and none at all off the main thread."""
    if threading.current_thread() is not threading.main_thread():
        return []
    unclaimed = [number for number in linux.LIMIT_SIGNALS if signal.getsignal(number) == signal.SIG_DFL]
    numbers = (*linux.ENDING_SIGNALS, *unclaimed, *linux.USER_SIGNALS, signal.SIGTSTP)
    return [number for number in numbers if signal.getsignal(number) not in (signal.SIG_IGN, None)]


@contextlib.contextmanager
def _deferring_signals(numbers: list[int]) -> Iterator[None]:
    """Once one supervisor has exited, torchrun ends the others, of which the last is writing the host's commits."""
    late: list[int] = []

    def defer(number: int, _: object) -> None:
        if number == signal.SIGINT:
            raise KeyboardInterrupt
        late.append(number)

    with linux.handling_signals(numbers, defer):
        yield
    for number in late:
        signal.raise_signal(number)
