"""Keep a spare process ready, by the cheapest way that is safe."""

import asyncio
import logging

from dualplane import _torch
from dualplane.launch.common.messages import (
    Exited,
    ImportRequest,
    LoadRequest,
    PreloadRequest,
    Prepared,
    Raised,
    Statement,
)
from dualplane.launch.supervisor.children import ChildProcess, Subreaper
from dualplane.launch.supervisor.waiting import first_of
from dualplane.launch.worker.program import Program
from dualplane.launch.worker.script import LoggedScript

_log = logging.getLogger("dualplane")

# What a training function needs, and what torch would import on the way to the first step.
WARM_IMPORTS = (
    "dualplane.context",
    "dualplane.autograd",
    "dualplane.ddp",
    "dualplane.elastic.state",
    "dualplane.data",
    "encodings.idna",
    "multiprocessing.queues",
    "multiprocessing.synchronize",
    *_torch.LAZY_MODULES,
)
_TRIES = 3
_QUIET_SECONDS = 0.5  # After a start, the new worker has the CPU to itself for so long.


class SparePool:
    """The source of spares, which it makes in steps: first the libraries are imported, then the user's code.

    After each step a process that can still fork stays behind as a fork server, and later spares skip that step.
    """

    _FLAGS: tuple[str, ...] = ()  # Python's

    def __init__(self, program: Program | LoggedScript | None, environment: dict[str, str], timeout: float) -> None:
        self._steps: list[object] = [ImportRequest(WARM_IMPORTS), LoadRequest(program)] if program else []
        self.kept: dict[str, str] = {}  # the variables of a rank's place that the imports have read
        self._present_step = 0
        self._environment = environment
        self._timeout = timeout
        self._subreaper = Subreaper(environment, timeout, self._FLAGS)
        self._fork_servers: dict[int, ChildProcess] = {}  # by the number of steps behind them
        self._hazards: set[str] = set()
        self._wanted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._making = asyncio.create_task(self._make_now())

    async def ready(self) -> ChildProcess | Raised | Exited:
        """Wait for a live spare, or for the reason why there can be none."""
        while True:
            if not self._wanted.done():
                self._wanted.set_result(None)
            spare = await asyncio.shield(self._making)
            if not isinstance(spare, ChildProcess) or not spare.exit_code.done():
                return spare
            self._making = asyncio.create_task(self._make_now())

    def replace(self) -> None:
        """The spare has been put to work: make the next."""
        self._wanted = asyncio.get_running_loop().create_future()
        self._making = asyncio.create_task(self._make_ahead())

    async def close(self) -> None:
        self._making.cancel()
        await first_of(self._making)
        await self._subreaper.close()

    async def _make_ahead(self) -> ChildProcess | Raised | Exited:
        await first_of(self._wanted, timeout=_QUIET_SECONDS)
        if isinstance(made := await self._make(), ChildProcess):
            return made
        await first_of(self._wanted)  # The running worker may hold what the import needs, such as GPU memory.
        return await self._make_now()

    async def _make_now(self) -> ChildProcess | Raised | Exited:
        for _ in range(_TRIES):
            if not isinstance(made := await self._make(), Exited):
                break
        return made

    async def _make(self) -> ChildProcess | Raised | Exited:
        process, done = await self._fork_best()
        while process is not None and done < len(self._steps):
            self._present_step = done
            reply = await process.ask(self._steps[done])
            if isinstance(reply, Raised):
                return reply
            if not isinstance(reply, Prepared):
                return Exited(process.exit_code.result() or 1)
            done += 1
            self.kept = reply.kept | self.kept
            if reply.hazard is None:
                self._fork_servers[done] = process
                process, done = await self._fork_best()
            elif reply.hazard not in self._hazards:
                self._hazards.add(reply.hazard)
                _log.info("Importing the program %s, so each spare worker imports it anew.", reply.hazard)
        return process or Exited(1)

    async def _fork_best(self) -> tuple[ChildProcess | None, int]:
        """Fork the live process that has the most steps behind it."""
        for done in sorted(self._fork_servers, reverse=True):
            if process := await self._subreaper.fork(self._fork_servers[done]):
                return process, done
            self._fork_servers.pop(done).kill()
        if not self._subreaper.is_alive:
            await self._subreaper.close()
            self._subreaper = Subreaper(self._environment, self._timeout, self._FLAGS)
        return await self._subreaper.fork(None), 0


class PreloadingPool(SparePool):
    """The source of spares for a script. Its steps are the imports that the workers report, so at first none."""

    _FLAGS = ("-u",)  # as torchrun gives

    def __init__(self, environment: dict[str, str], timeout: float) -> None:
        super().__init__(None, environment, timeout)
        self.is_open = True  # to more steps
        self._statements: list[Statement] = []

    def add(self, request: PreloadRequest) -> None:
        if self.is_open and request.statement not in self._statements:
            self._statements.append(request.statement)
            self._steps.append(request)
            self._remake()

    def add_after_last(self, statement: Statement) -> None:
        """Add an import that no worker has reported, under the conditions of the last that one has."""
        if self._steps and isinstance(last := self._steps[-1], PreloadRequest):
            self.add(last._replace(statement=statement))

    async def drop(self, statement: Statement) -> None:
        """Leave an import, and all after it, to the script from now on."""
        await self.ready()  # so that no step is under way
        if statement in self._statements:
            self._cut(self._statements.index(statement))
            self._remake()

    def _remake(self) -> None:
        """A spare that is still being made takes the present steps. One that is finished is out of date."""
        if not self._wanted.done():
            self._wanted.set_result(None)
        if self._making.done():
            if isinstance(spare := self._making.result(), ChildProcess):
                spare.kill()
            self._making = asyncio.create_task(self._make_now())

    def _cut(self, steps: int) -> None:
        self.is_open = False
        del self._steps[steps:], self._statements[steps:]
        for done in [done for done in self._fork_servers if done > steps]:
            self._fork_servers.pop(done).kill()

    async def _make(self) -> ChildProcess | Raised | Exited:
        """Whatever goes wrong with an import, it is the script that must meet it."""
        while not isinstance(made := await super()._make(), ChildProcess) and self._present_step < len(self._steps):
            reason = made.text if isinstance(made, Raised) else "its process has ended"
            _log.info("%s is not preloaded (%s).", self._statements[self._present_step].module, reason)
            self._cut(self._present_step)
        return made

    async def _fork_best(self) -> tuple[ChildProcess | None, int]:
        for done in sorted(self._fork_servers)[:-1]:
            self._fork_servers.pop(done).kill()
        return await super()._fork_best()
