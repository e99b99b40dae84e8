"""torchrun's agent."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

__all__ = ["counting_restarts"]


@contextlib.contextmanager
def counting_restarts(read_count: Callable[[], int]) -> Iterator[None]:
    """Make the agents that the block starts take the job's restart count from `read_count`, where that is higher.

    So restarts that an agent never saw use up its `--max-restarts`, and show in its TORCHELASTIC_RESTART_COUNT.
    """
    from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
    from torch.distributed.launcher import api

    class CountingAgent(LocalElasticAgent):
        """An agent that corrects its count each time before it decides on a restart."""

        def _monitor_workers(self, worker_group: Any) -> Any:
            result = super()._monitor_workers(worker_group)
            left = worker_group.spec.max_restarts - read_count()
            self._remaining_restarts: int = min(self._remaining_restarts, left)
            return result

    vars(api)["LocalElasticAgent"] = CountingAgent
    try:
        yield
    finally:
        vars(api)["LocalElasticAgent"] = LocalElasticAgent
