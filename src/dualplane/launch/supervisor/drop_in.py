"""The supervisor of one rank of `dualplane run --drop-in`, whose workers run a whole script.

To the script it stands in for torchrun: the launch, and so the commits in memory, remain the agent's.
"""

import asyncio
import contextlib
import logging
import os
import signal
import site
import sysconfig
from pathlib import Path
from typing import NoReturn

import torch

from dualplane import _torch
from dualplane.config import Options
from dualplane.errors import PeerLostError
from dualplane.launch.common import linux
from dualplane.launch.common.messages import Exited, Libraries, PreloadRequest, RunRequest, ScriptRequest, StalePreload
from dualplane.launch.coordinator.causes import Cause, FailureKind
from dualplane.launch.coordinator.coordinator import ScriptCoordinator
from dualplane.launch.coordinator.links import CoordinatorLink, CoordinatorMessage, connect
from dualplane.launch.supervisor.attempt import Attempt
from dualplane.launch.supervisor.children import ChildProcess
from dualplane.launch.supervisor.entry import read_silence, signals_to_take, supervise
from dualplane.launch.supervisor.spares import PreloadingPool
from dualplane.launch.supervisor.supervisor import FLUSH_SECONDS, Supervisor
from dualplane.launch.supervisor.waiting import first_of, sleep
from dualplane.launch.worker.script import Script
from dualplane.system import lifetime
from dualplane.system.stopwatch import Stopwatch
from dualplane.world.launcher import Launcher, read_launcher

_log = logging.getLogger("dualplane")

_NOTICE_SECONDS = 0.25  # for a survivor to meet the failure in a call of its own, while a restart waits for it
_LAST_NOTICE_SECONDS = 3.0  # for the same when none does
_TEARDOWN_SECONDS = 5.0  # for what Python does after the exit handlers


def main(words: list[str]) -> NoReturn:
    """Supervise a script, and end as it does.

    `words` are the path of a link that tells the agent the job's number of restarts, and the script's kind and argv.
    """
    count_link, kind, *argv = words
    launcher = read_launcher()
    assert launcher is not None
    timeout = Options.resolve().timeout
    max_restarts = int(os.environ["TORCHELASTIC_MAX_RESTARTS"])
    script = Script("module" if kind == "module" else "file", argv)
    ending = supervise(
        connect(launcher, timeout, max_restarts, read_silence(timeout), "start with --drop-in"),
        signals_to_take(),
        lambda link, signals: ScriptSupervisor(launcher, script, Path(count_link), timeout, link, signals),
        lambda links: ScriptCoordinator(links, max_restarts, launcher.master_addr),
    )
    if ending.signal is not None:
        signal.signal(ending.signal, signal.SIG_DFL)
        signal.raise_signal(ending.signal)
    if isinstance(ending.error, PeerLostError) and not isinstance(ending.error, SystemExit):
        _log.error("%s", str(ending.error).partition("\n")[0])  # such as a lost host, which no script may have noticed
    code = getattr(ending.error, "code", 1) if ending.error else 0
    os._exit(code)  # Nothing is left to tidy up, and torch takes a while to unload.


class ScriptAttempt(Attempt):
    """A worker's run of the script. It lasts until the worker has run its exit handlers, or has exited with 0."""

    def __init__(self, rank: int, pool: PreloadingPool) -> None:
        super().__init__(rank)
        self._pool = pool

    async def stop(self, is_last: bool) -> Cause | None:
        """The job has failed: end the worker and its children. Returns its failure, unless that is our doing."""
        await first_of(self.ended, timeout=_LAST_NOTICE_SECONDS if is_last else _NOTICE_SECONDS)
        failure = await self.own_failure()
        if not self.ended.done() and self.worker is not None and linux.has_handler(self.worker.pid, signal.SIGTERM):
            self.forward(signal.SIGTERM)  # as torchrun would, and a handler may well write a checkpoint
            await first_of(self.ended, timeout=FLUSH_SECONDS)
        await self.unwind()
        if self.raised is not None or (self.exit_code and not self.was_interrupted):
            failure = self.failure  # Its exit handlers took a while.
        has_time = self.ended.done() and (is_last or (failure is not None and failure.kind <= FailureKind.RAISED))
        await self.end(_TEARDOWN_SECONDS if has_time else 0)
        self.ended.cancel()
        stopwatch = Stopwatch()
        while self.worker and linux.signal_group(self.worker.pid, 0) and stopwatch.read() < linux.KILL_SECONDS:
            await sleep(0.002)  # A DataLoader worker holds the script's ports and locks too.
        return failure

    async def _run(self, worker: ChildProcess, request: RunRequest | ScriptRequest) -> object:
        report = await worker.ask(request)
        while isinstance(report, PreloadRequest | StalePreload):
            if isinstance(report, PreloadRequest):
                self._pool.add(report)
            else:
                await self._pool.drop(report.statement)
                if report.is_exiting:
                    await worker.end(_TEARDOWN_SECONDS)
                    if not isinstance(spare := await self._pool.ready(), ChildProcess):
                        return Exited(1)
                    self._pool.replace()
                    self.worker = spare
                    return await self._run(spare, request)
            report = await worker.receive()
        return report


class ScriptSupervisor(Supervisor):
    """A supervisor whose attempts are runs of a script, which never overlap."""

    _pool: PreloadingPool

    def __init__(
        self,
        launcher: Launcher,
        script: Script,
        count_link: Path,
        timeout: float,
        link: CoordinatorLink,
        signals: asyncio.Queue[int],
    ) -> None:
        environment = dict(os.environ)
        if launcher.world_size > 1:
            environment["TORCHELASTIC_USE_AGENT_STORE"] = "True"  # Rank 0's supervisor serves it, if no agent does.
        super().__init__(launcher.rank, lifetime.current_launch(), link, PreloadingPool(environment, timeout), signals)
        self._script = script
        self._count_link = count_link
        self._libraries = _find_libraries(script)
        self._max_restarts = int(os.environ["TORCHELASTIC_MAX_RESTARTS"])

    async def _run_attempts(self) -> None:
        ready = CoordinatorMessage(kind="ready", restarts=int(os.environ["TORCHELASTIC_RESTART_COUNT"]))
        while True:
            await self._pool.ready()
            self._link.send(ready)
            request = self._prepare(await self._commands.get())
            spare = await self._pool.ready()
            self._attempt = attempt = ScriptAttempt(self._rank, self._pool)
            attempt.start(spare, request)
            self._pool.replace()
            is_last = (await self._watch(attempt)).kind == "report"
            ready = CoordinatorMessage(kind="ready", cause=await attempt.stop(is_last))
            self._attempt = Attempt(self._rank)
            if is_last:
                return self._link.send(ready)

    def _prepare(self, start: CoordinatorMessage) -> ScriptRequest:
        lifetime.set_link(self._count_link, str(start.restarts))
        with contextlib.suppress(OSError):
            os.unlink(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))  # A failure that a restart mends is no failure.
        environment = {"TORCHELASTIC_RESTART_COUNT": str(start.restarts)}
        if start.port is not None:
            environment |= {"MASTER_PORT": str(start.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
        if start.cause is not None:
            environment["DUALPLANE_RESTART_CAUSE"] = start.cause.summary
            environment["DUALPLANE_RESTART_TIME"] = str(start.cause.time)
            if start.cause.rank == self._rank:
                _log.warning(
                    "Starting again (restart %d of %d): %s", start.restarts, self._max_restarts, start.cause.summary
                )
        wants_imports = start.restarts < self._max_restarts and os.environ.get("DUALPLANE_PRELOAD") != "0"
        return ScriptRequest(self._script, environment, self._libraries, wants_imports and self._pool.is_open)


def _find_libraries(script: Script) -> Libraries:
    folders = [
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
        str(Path(__file__).parents[2]),
    ]
    beside_torch = Path(torch.__file__).parents[1]  # which may be on PYTHONPATH
    if not any(Path(own).absolute().is_relative_to(beside_torch) for own in (".", script.argv[0])):
        folders.append(str(beside_torch))
    own_package = script.argv[0].partition(".")[0] if script.kind == "module" else ""
    (lazy,) = _torch.LAZY_MODULES
    return Libraries(tuple(os.path.join(folder, "") for folder in folders), own_package, lazy)
