"""A job for `dualplane verify`: its ranks wait at every commit, and can be killed there and started again."""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import pickle
import shutil
import signal
import socket
from collections import defaultdict
from typing import NamedTuple

from dualplane.elastic import probe
from dualplane.elastic.commit.memory import host_memory
from dualplane.elastic.commit.saving import rescue
from dualplane.launch.common import linux
from dualplane.launch.common.messages import Raised, RunRequest
from dualplane.launch.coordinator.causes import Cause
from dualplane.launch.supervisor.children import ChildProcess
from dualplane.launch.supervisor.spares import SparePool
from dualplane.launch.supervisor.waiting import first_of
from dualplane.launch.worker.script import LoggedScript
from dualplane.system import lifetime

_TAIL_BYTES = 8000
_TAIL_LINES = 25


class ValueLocation(NamedTuple):
    """The place of a value in a commit."""

    item: str
    key: str
    rank: int


class CommitFingerprints(NamedTuple):
    """The fingerprints of one commit, from all its ranks."""

    state: tuple[str, int]  # The State's lowest rank, and its place among that rank's. Directories may change by run.
    number: int
    values: dict[ValueLocation, str]


class ScriptError(Exception):
    """The failure of a rank that was not killed on purpose. The message ends with the rank's last output."""


class _WaitingRank(NamedTuple):
    """A rank that has reported a commit, and waits until its connection closes."""

    report: probe.CommitReport
    connection: asyncio.StreamWriter


class LocalJob:
    """A stand-in for torchrun, on this host. Leaving it frees its processes, memory and checkpoints.

    The folder of the script's logs also serves as the probe's scratch folder.
    """

    def __init__(self, script: LoggedScript, world_size: int) -> None:
        self._script = script
        self.world_size = world_size
        self._scratch = script.logs
        self._launch = f"{lifetime.launch_name(os.getpid())}-verify"
        self._pools: list[SparePool] = []  # This run's, then the next one's. Each hashes strings differently.
        self._ranks: list[ChildProcess] = []
        self._launches = 0
        self._may_give_up = False  # Whether the script's own run_elastic has yet to recover from a kill.
        self._states: defaultdict[str, list[str]] = defaultdict(list)  # The names of their memory, by lowest rank.
        self._arriving: defaultdict[str, list[_WaitingRank]] = defaultdict(list)  # By commit id.
        self._arrived: asyncio.Queue[list[_WaitingRank]] = asyncio.Queue()
        self._waiting: list[_WaitingRank] = []  # At the commit that `next_commit` gave last.

    async def __aenter__(self) -> LocalJob:
        with probe.socket_address(self._scratch) as address:
            self._server = await asyncio.start_unix_server(self._receive, address, backlog=socket.SOMAXCONN)
        self._pools = [self._new_pool(), self._new_pool()]
        return self

    async def __aexit__(self, *_: object) -> None:
        for pool in self._pools:
            await pool.close()
        await self._discard_run()
        self._server.close()

    async def start_over(self) -> None:
        """End this run, and let the next begin with no trace of it."""
        await self._pools[0].close()
        await self._discard_run()
        self._pools = self._pools[1:] or [self._new_pool()]

    async def next_commit(self) -> CommitFingerprints | None:
        """Run until all ranks wait to make a commit. None if the script ends instead. Raises ScriptError."""
        self._release()
        arrival = asyncio.create_task(self._arrived.get())
        try:
            while not arrival.done():
                if not self._ranks:
                    await self._start()
                running = [rank.exit_code for rank in self._ranks if not rank.exit_code.done()]
                if (failure := self._failure()) is not None:
                    if not self._may_give_up:
                        raise failure
                    await self._stop()  # It had no retries left, so the restart is the launcher's job.
                elif running:
                    await first_of(arrival, *running)
                else:
                    return None
        finally:
            arrival.cancel()
        self._waiting = arrival.result()
        self._may_give_up = False
        return self._join_fingerprints()

    async def kill(self, *, to_disk: bool) -> bool:
        """SIGKILL the ranks before they make their commit, so that they go on from the one before.

        With `to_disk`, commits that have a directory are left only there, and the script's own supervisors die too.
        Returns whether there were any such commits.
        """
        states = lifetime.state_folders(lifetime.folder_of(self._launch)) if to_disk else []
        leaving = [state for state in states if host_memory.HostMemory(state).run is not None]
        reports = [waiter.report for waiter in self._waiting]
        self._may_give_up = reports[0].is_restarted_warm and not leaving
        for rank in () if self._may_give_up else self._ranks:
            rank.kill()
        for report in reports:
            with contextlib.suppress(ProcessLookupError):
                os.kill(report.pid, signal.SIGKILL)
        if not self._may_give_up:
            await self._stop()
            for report in reports:
                linux.await_reaping(report.pid)
        for state in leaving:
            rescue.rescue(state)
        return any(not state.exists() for state in leaving)

    def last_output(self, rank: int) -> str:
        lines = []
        with contextlib.suppress(FileNotFoundError), self._script.log_of(rank).open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - _TAIL_BYTES))
            lines = log.read().decode(errors="replace").splitlines()[-_TAIL_LINES:]
        return "\n  | ".join([f"The last output of rank {rank}:", *lines]) if lines else f"Rank {rank} printed nothing."

    def _new_pool(self) -> SparePool:
        """The script's temporary files go in the scratch folder too, since a killed process removes none."""
        environment = {**os.environ, probe.VARIABLE: str(self._scratch), "TMPDIR": str(self._scratch)}
        return SparePool(self._script, environment, math.inf)

    async def _start(self) -> None:
        shared = self._job_variables()
        self._launches += 1
        for rank in range(self.world_size):
            spare = await self._pools[0].ready()
            if not isinstance(spare, ChildProcess):
                raise ScriptError(spare.traceback if isinstance(spare, Raised) else "no worker could be started")
            self._pools[0].replace()
            self._ranks.append(spare)
            await spare.pipe.send(RunRequest(shared | dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank))))

    def _job_variables(self) -> dict[str, str]:
        """What torchrun tells all workers of a job on one host."""
        with socket.socket() as finder:
            finder.bind(("", 0))
            port = finder.getsockname()[1]
        return {
            **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(self.world_size)),
            "GROUP_RANK": "0",
            "GROUP_WORLD_SIZE": "1",
            "ROLE_NAME": "default",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
            "TORCHELASTIC_RUN_ID": "verify",
            "TORCHELASTIC_RESTART_COUNT": str(self._launches),
            "TORCHELASTIC_MAX_RESTARTS": str(self._launches + 1),
            "TORCHELASTIC_USE_AGENT_STORE": "False",
            "DUALPLANE_LAUNCH": self._launch,
        }

    async def _stop(self) -> None:
        for rank in self._ranks:
            rank.kill()
        for rank in self._ranks:
            await rank.end()
        self._ranks = []
        self._may_give_up = False
        while self._arriving:
            self._waiting += self._arriving.popitem()[1]
        while not self._arrived.empty():
            self._waiting += self._arrived.get_nowait()
        self._release()

    async def _discard_run(self) -> None:
        await self._stop()
        self._launches = 0
        self._states.clear()
        folder = lifetime.folder_of(self._launch)
        for state in lifetime.state_folders(folder):
            host_memory.free(state)
        shutil.rmtree(folder, ignore_errors=True)
        shutil.rmtree(self._scratch / probe.CHECKPOINTS, ignore_errors=True)

    def _release(self) -> None:
        while self._waiting:
            self._waiting.pop().connection.close()

    def _failure(self) -> ScriptError | None:
        for rank, process in enumerate(self._ranks):
            if process.exit_code.done() and (code := process.exit_code.result()):
                return ScriptError(f"{Cause.of_exit(rank, code).summary}. {self.last_output(rank)}")
        return None

    async def _receive(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            report: probe.CommitReport = pickle.loads(await reader.read())
        except (EOFError, ConnectionError, pickle.UnpicklingError):  # The rank was killed in mid-report.
            return writer.close()
        waiters = self._arriving[report.commit.id]
        waiters.append(_WaitingRank(report, writer))
        if len(waiters) == report.commit.world_size:
            del self._arriving[report.commit.id]
            self._arrived.put_nowait(sorted(waiters, key=lambda waiter: waiter.report.rank))

    def _join_fingerprints(self) -> CommitFingerprints:
        reports = [waiter.report for waiter in self._waiting]
        lowest = reports[0]
        known = self._states[lowest.job_rank]
        if lowest.memory not in known:
            known.append(lowest.memory)
        values = {ValueLocation(*where, one.rank): text for one in reports for where, text in one.fingerprints.items()}
        return CommitFingerprints((lowest.job_rank, known.index(lowest.memory)), lowest.commit.number, values)
