"""torchrun's agent."""

import contextlib
import itertools
import signal
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

from dualplane.errors import UsageError

if TYPE_CHECKING:
    from torch.distributed.elastic.agent.server.api import RunResult

__all__ = ["AgentWorkers", "WorkersResult", "counting_restarts", "driving_agent"]

WorkersResult: TypeAlias = "RunResult"


class AgentWorkers:
    """The steps of torchrun's agent, for a loop other than its own. Logs, bindings and error files stay torchrun's."""

    def __init__(self, agent: Any) -> None:
        self._agent = agent
        self._group = agent.get_worker_group()
        self.rendezvous = self._group.spec.rdzv_handler
        self.count: int = self._group.spec.local_world_size
        self.max_restarts: int = self._group.spec.max_restarts
        self.shutdown_seconds: float = getattr(agent, "_shutdown_timeout", None) or 30

    @property
    def pids(self) -> list[int]:
        """Each is a process group's too."""
        return [worker.id for worker in self._group.workers]

    def start(self, first_rank: int, world_size: int, restarts: int, variables: list[dict[str, str]]) -> None:
        """Start the workers at the rendezvous's present place, each with its `variables` added."""
        from torch.distributed.elastic.agent.server.api import Worker

        ranks = range(first_rank, first_rank + self.count)
        self._agent.workers = [Worker(rank - first_rank, rank, rank, world_size, world_size) for rank in ranks]
        self._agent.variables = variables
        self._agent._remaining_restarts = self.max_restarts - restarts
        self._keep_logs(restarts)
        self._agent._initialize_workers(self._group)

    def poll(self) -> "RunResult | None":
        """None while they run. Once one has failed, the others are ended first."""
        result: RunResult = self._agent._monitor_workers(self._group)
        if result.state.name == "HEALTHY":
            return None
        self._group.state = result.state
        return result

    def stop(self, number: signal.Signals) -> None:
        self._agent._shutdown(number)

    def raise_for(self, result: "RunResult | None", otherwise: str) -> NoReturn:
        """Raise torchrun's error for failed workers, or a UsageError if none has failed."""
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

        if result is None or not result.failures:
            raise UsageError(otherwise)
        raise ChildFailedError(self._group.spec.get_entrypoint_name(), result.failures)

    def _keep_logs(self, restarts: int) -> None:
        """torchrun empties the folder that is named after the restart count, which a resize leaves as it is."""
        logs = getattr(self._agent._logs_specs, "_run_log_dir", None)
        if logs and (folder := Path(logs, f"attempt_{restarts}")).exists():
            names = (folder.with_suffix(f".{number}") for number in itertools.count(1))
            folder.rename(next(name for name in names if not name.exists()))


@contextlib.contextmanager
def driving_agent(run: Callable[[AgentWorkers], "RunResult | None"]) -> Iterator[None]:
    """Make the agents that the block starts leave their loop to `run`. Its None is a success with no workers."""
    from torch.distributed.elastic.agent.server.api import RunResult, WorkerState
    from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent

    class DrivenAgent(LocalElasticAgent):
        """An agent that is told its workers' ranks, and when to start and stop them."""

        workers: list[Any]
        variables: list[dict[str, str]]

        def _invoke_run(self, role: str = "") -> RunResult:
            result = run(AgentWorkers(self))
            if result is None:
                self.get_worker_group().workers = []
            return result or RunResult(WorkerState.SUCCEEDED)

        def _assign_worker_ranks(self, *_: Any) -> list[Any]:
            return self.workers

        def _set_local_rank_env(self, worker_env: Any, local_rank: int, spec: Any) -> None:
            super()._set_local_rank_env(worker_env, local_rank, spec)
            worker_env.update(self.variables[local_rank])

    with _using_agent(DrivenAgent):
        yield


@contextlib.contextmanager
def counting_restarts(read_count: Callable[[], int]) -> Iterator[None]:
    """Make the agents that the block starts take the job's restart count from `read_count`, where that is higher.

    So restarts that an agent never saw use up its `--max-restarts`, and show in its TORCHELASTIC_RESTART_COUNT.
    """
    from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent

    class CountingAgent(LocalElasticAgent):
        """An agent that corrects its count each time before it decides on a restart."""

        def _monitor_workers(self, worker_group: Any) -> Any:
            result = super()._monitor_workers(worker_group)
            left = worker_group.spec.max_restarts - read_count()
            self._remaining_restarts: int = min(self._remaining_restarts, left)
            return result

    with _using_agent(CountingAgent):
        yield


@contextlib.contextmanager
def _using_agent(kind: type) -> Iterator[None]:
    from torch.distributed.launcher import api

    stock = vars(api)["LocalElasticAgent"]
    vars(api)["LocalElasticAgent"] = kind
    try:
        yield
    finally:
        vars(api)["LocalElasticAgent"] = stock
