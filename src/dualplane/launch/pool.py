"""Keep a spare process ready, by the cheapest way that is safe."""

from __future__ import annotations

import asyncio
import logging

from dualplane import _torch
from dualplane.launch.channel import Exited, Import, Load, Prepared, Raised
from dualplane.launch.process import Keeper, Process
from dualplane.launch.program import Program
from dualplane.launch.script import Script
from dualplane.launch.waiting import first_of

logger = logging.getLogger("dualplane")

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


class Pool:
    """Makes spares in steps: first the libraries are imported, then the user's code.

    After each step a process that can still fork stays behind as a template, and later spares skip that step.
    """

    def __init__(self, program: Program | Script, environment: dict[str, str], patience: float) -> None:
        self._steps = (Import(WARM_IMPORTS), Load(program))
        self._environment = environment
        self._patience = patience
        self._keeper = Keeper(environment, patience)
        self._templates: dict[int, Process] = {}  # by the number of steps behind them
        self._hazards: set[str] = set()
        self._wanted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._making = asyncio.create_task(self._make_now())

    async def ready(self) -> Process | Raised | Exited:
        """Wait for a live spare, or for the reason why there can be none."""
        while True:
            if not self._wanted.done():
                self._wanted.set_result(None)
            spare = await asyncio.shield(self._making)
            if not isinstance(spare, Process) or not spare.exit_code.done():
                return spare
            self._making = asyncio.create_task(self._make_now())

    def replace(self) -> None:
        """The spare has been put to work: make the next."""
        self._wanted = asyncio.get_running_loop().create_future()
        self._making = asyncio.create_task(self._make_ahead())

    async def close(self) -> None:
        self._making.cancel()
        await first_of(self._making)
        await self._keeper.close()

    async def _make_ahead(self) -> Process | Raised | Exited:
        await first_of(self._wanted, timeout=_QUIET_SECONDS)
        if isinstance(made := await self._make(), Process):
            return made
        await first_of(self._wanted)  # The running worker may hold what the import needs, such as GPU memory.
        return await self._make_now()

    async def _make_now(self) -> Process | Raised | Exited:
        for _ in range(_TRIES):
            if not isinstance(made := await self._make(), Exited):
                break
        return made

    async def _make(self) -> Process | Raised | Exited:
        process, done = await self._fork_best()
        while process is not None and done < len(self._steps):
            reply = await process.ask(self._steps[done])
            if isinstance(reply, Raised):
                return reply
            if not isinstance(reply, Prepared):
                return Exited(process.exit_code.result() or 1)
            done += 1
            if reply.hazard is None:
                self._templates[done] = process
                process, done = await self._fork_best()
            elif reply.hazard not in self._hazards:
                self._hazards.add(reply.hazard)
                logger.info("Importing the program %s, so each spare worker imports it anew.", reply.hazard)
        return process or Exited(1)

    async def _fork_best(self) -> tuple[Process | None, int]:
        """Fork the live process that has the most steps behind it."""
        for done in sorted(self._templates, reverse=True):
            if process := await self._keeper.fork(self._templates[done]):
                return process, done
            self._templates.pop(done).kill()
        if not self._keeper.is_alive:
            await self._keeper.close()
            self._keeper = Keeper(self._environment, self._patience)
        return await self._keeper.fork(None), 0
