"""The supervisor of one rank of `dualplane run --drop-in`, whose workers run a whole script.

To the script it stands in for torchrun: the launch, and so the commits in memory, remain the agent's.
"""

import asyncio
import contextlib
import functools
import logging
import os
import signal
import site
import sysconfig
from pathlib import Path
from typing import NoReturn

import torch

from dualplane import _torch
from dualplane.config import Options, read_silence
from dualplane.errors import PeerLostError
from dualplane.launch.common import linux
from dualplane.launch.common.agent_messages import SEAT_VARIABLE
from dualplane.launch.common.messages import (
    Exited,
    Libraries,
    PreloadRequest,
    RunRequest,
    ScriptRequest,
    StalePreload,
    Statement,
)
from dualplane.launch.coordinator.causes import Cause, FailureKind
from dualplane.launch.coordinator.coordinator import ScriptCoordinator
from dualplane.launch.coordinator.links import CoordinatorMessage, connect
from dualplane.launch.supervisor.attempt import Attempt
from dualplane.launch.supervisor.children import ChildProcess
from dualplane.launch.supervisor.entry import signals_to_take, supervise
from dualplane.launch.supervisor.rounds import meet
from dualplane.launch.supervisor.spares import PreloadingPool
from dualplane.launch.supervisor.supervisor import FLUSH_SECONDS, Supervisor
from dualplane.launch.supervisor.waiting import first_of, sleep
from dualplane.launch.worker.script import Script
from dualplane.system import lifetime
from dualplane.system.agent_board import ROUND_VARIABLE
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
        meet(functools.partial(connect, timeout, max_restarts, read_silence(timeout), "start with --drop-in"), {}),
        signals_to_take(),
        lambda signals: ScriptSupervisor(launcher, script, Path(count_link), timeout, signals),
        lambda links: ScriptCoordinator(links, max_restarts, os.environ.get("MASTER_ADDR", launcher.master_addr)),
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

    async def stop(self, is_last: bool, has_state: bool = False) -> Cause | None:
        """The job has failed: end the worker and its children. Returns its failure, unless that is our doing.

        One that `has_state` in the host's memory, at the end of a round, has nothing to save first.
        """
        if not has_state:
            await first_of(self.ended, timeout=_LAST_NOTICE_SECONDS if is_last else _NOTICE_SECONDS)
        failure = await self.own_failure()
        may_signal = not self.ended.done() and not has_state
        if may_signal and self.worker is not None and linux.has_handler(self.worker.pid, signal.SIGTERM):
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
        signals: asyncio.Queue[int],
    ) -> None:
        environment = {name: value for name, value in os.environ.items() if name != SEAT_VARIABLE}
        if launcher.world_size > 1:
            environment["TORCHELASTIC_USE_AGENT_STORE"] = "True"  # Rank 0's supervisor serves it, if no agent does.
        super().__init__(lifetime.current_launch(), PreloadingPool(environment, timeout), signals)
        self._script = script
        self._timeout = timeout
        self._count_link = count_link
        self._libraries = _find_libraries(script)
        self._max_restarts = int(os.environ["TORCHELASTIC_MAX_RESTARTS"])

    async def stop_worker(self, *, at_once: bool) -> None:
        if isinstance(attempt := self._attempt, ScriptAttempt) and not at_once:
            has_state = self.board is not None and self.board.has_state(self.board.present_round()[1])
            await attempt.stop(is_last=False, has_state=has_state)
        await super().stop_worker(at_once=True)

    async def _prepare(self) -> object:
        # As rank 0, or with no peer to call, a rehearsal would write the job's files, and might even train.
        if not os.environ.get(ROUND_VARIABLE) and os.environ["GROUP_RANK"] != "0" and self._can_preload():
            await self._rehearse()
        return await self._pool.ready()

    async def _rehearse(self) -> None:
        """A newcomer's spares learn what to import from a run of the script, up to its first call to a peer."""
        has_called = asyncio.get_running_loop().create_future()

        def on_call(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            if not has_called.done():
                self._attempt.abandon()
                has_called.set_result(None)
            writer.close()

        server = await asyncio.start_server(on_call, "127.0.0.1", 0)
        with contextlib.closing(server):
            environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.sockets[0].getsockname()[1])}
            spare = await self._pool.ready()
            self._attempt = ScriptAttempt(self._rank, self._pool)
            self._attempt.start(spare, ScriptRequest(self._script, environment, self._libraries, wants_imports=True))
            self._pool.replace()
            await first_of(has_called, self._attempt.ended, timeout=self._timeout)
            await super().stop_worker(at_once=True)
        lazy = Statement(self._libraries.lazy, ())  # The rehearsal has ended before the first optimizer.
        self._pool.add_after_last(lazy)

    async def _run_attempts(self) -> None:
        ready = CoordinatorMessage(kind="ready", restarts=int(os.environ["TORCHELASTIC_RESTART_COUNT"]))
        while True:
            await self._pool.ready()
            self._link.send(ready)
            request = self._make_request(await self._commands.get())
            spare = await self._pool.ready()
            self._attempt = attempt = ScriptAttempt(self._rank, self._pool)
            attempt.start(spare, request)
            self._pool.replace()
            is_last = (await self._watch(attempt)).kind == "report"
            ready = CoordinatorMessage(kind="ready", cause=await attempt.stop(is_last))
            self._attempt = Attempt(self._rank)
            if is_last:
                return self._link.send(ready)

    def _make_request(self, start: CoordinatorMessage) -> ScriptRequest:
        lifetime.set_link(self._count_link, str(start.restarts))
        with contextlib.suppress(OSError):
            os.unlink(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))  # A failure that a restart mends is no failure.
        self._own_up(start.cause)
        environment = self.place | {"TORCHELASTIC_RESTART_COUNT": str(start.restarts)}
        if start.port is not None:
            environment |= {"MASTER_PORT": str(start.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
        if start.cause is not None:
            environment["DUALPLANE_RESTART_CAUSE"] = start.cause.summary
            environment["DUALPLANE_RESTART_TIME"] = str(start.cause.time)
            if start.cause.rank == self._rank:
                _log.warning(
                    "Starting again (restart %d of %d): %s", start.restarts, self._max_restarts, start.cause.summary
                )
        may_restart = start.restarts < self._max_restarts or self.board is not None
        return ScriptRequest(self._script, environment, self._libraries, may_restart and self._can_preload())

    def _can_preload(self) -> bool:
        return self._pool.is_open and os.environ.get("DUALPLANE_PRELOAD") != "0"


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
