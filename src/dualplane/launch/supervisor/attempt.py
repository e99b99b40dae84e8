"""One run of the user's function on this rank, as its supervisor sees it."""

import asyncio
import signal

from dualplane.launch.common import linux
from dualplane.launch.common.messages import Exited, Raised, Returned, RunRequest, ScriptRequest
from dualplane.launch.coordinator.causes import Cause, FailureKind
from dualplane.launch.supervisor.children import ChildProcess
from dualplane.launch.supervisor.waiting import first_of
from dualplane.system.stopwatch import Stopwatch

_DYING_SECONDS = 5.0  # A process with much memory takes a while to go.
_UNWINDING_SECONDS = 2.0
_INTERRUPT_SECONDS = 0.05  # A signal can come too early, reach another thread, or have its exception swallowed.


class Attempt:
    """A worker's run of the function, and its outcome. Until `start` it has no worker, and counts as ended."""

    def __init__(self, rank: int) -> None:
        self.worker: ChildProcess | None = None
        self.result: bytes | None = None
        self.raised: Raised | None = None
        self.failure: Cause | None = None
        self.exit_code: int | None = None  # if the worker chose one
        self.was_interrupted = False  # by a signal, while the function still ran
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.ended.set_result(None)
        self._rank = rank
        self._is_terminated = False

    def start(self, spare: ChildProcess | Raised | Exited, request: RunRequest | ScriptRequest) -> None:
        """Put a spare to work. Where there is none, the reason for that is the outcome."""
        self.worker = spare if isinstance(spare, ChildProcess) else None
        self.ended = asyncio.create_task(self._watch(spare, request))

    async def own_failure(self) -> Cause | None:
        """How the worker has failed, if it has. Peers hear of a death sooner than its own supervisor does."""
        if self.worker is not None and linux.is_ending(self.worker.pid):
            await first_of(self.ended, timeout=_DYING_SECONDS)
        return self.failure

    def forward(self, number: int) -> None:
        """Pass on a signal. SIGTERM goes only once, so that a second cannot cut short what the first has begun."""
        if self.worker is not None and not (number == signal.SIGTERM and self._is_terminated):
            self.was_interrupted |= number in (*linux.ENDING_SIGNALS, *linux.LIMIT_SIGNALS) and not self.ended.done()
            self._is_terminated |= number == signal.SIGTERM
            self.worker.send_signal(number)
            self.worker.send_signal(signal.SIGCONT)

    async def unwind(self, to_begin: float = _UNWINDING_SECONDS) -> None:
        """Interrupt the function, and give it a short grace to run its `finally` blocks and flush its files."""
        stopwatch = Stopwatch()
        while self.worker is not None and not self.ended.done() and stopwatch.read() < _UNWINDING_SECONDS:
            is_late = stopwatch.read() > to_begin and not linux.has_handler(self.worker.pid, linux.UNWINDING_MARK)
            if is_late or linux.is_stopped(self.worker.pid):
                return
            self.worker.send_signal(linux.UNWIND_SIGNAL)
            await first_of(self.ended, timeout=_INTERRUPT_SECONDS)

    def abandon(self) -> int | None:
        """Kill the worker without waiting for the kernel to free it. Returns its pid, unless it is gone already."""
        if self.worker is None or self.worker.exit_code.done():
            return None
        self.worker.kill()
        return self.worker.pid

    async def end(self, grace: float | None = 0) -> None:
        """Give the worker `grace` seconds to exit, then kill it."""
        if self.worker is not None:
            await self.worker.end(grace)
        await first_of(self.ended, timeout=0.1)

    async def _run(self, worker: ChildProcess, request: RunRequest | ScriptRequest) -> object:
        return await worker.ask(request)

    async def _watch(self, spare: ChildProcess | Raised | Exited, request: RunRequest | ScriptRequest) -> None:
        report = await self._run(spare, request) if isinstance(spare, ChildProcess) else spare
        if isinstance(report, Returned):
            self.result = report.result
        elif isinstance(report, Raised):
            self.raised = report
            self.failure = Cause.of_error(self._rank, report)
        elif self.worker is not None and self.worker.stalled:
            what = "stalled: its process was stopped beyond the timeout"
            self.failure = Cause.of_rank(FailureKind.STALLED, self._rank, what)
        elif isinstance(report, Exited):
            self.exit_code = report.code if report.code >= 0 else None
            self.failure = Cause.of_exit(self._rank, report.code) if report.code else None
