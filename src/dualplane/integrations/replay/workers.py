"""Reading the variables of a DataLoader's workers, and giving them back after a restart."""

from collections import deque
from collections.abc import Callable
from typing import Any

import msgpack
from torch.utils.data import get_worker_info

from dualplane.integrations.replay.variables import LoaderVariables, changes


class WorkerHooks:
    """A DataLoader's `worker_init_fn` and `collate_fn`, which run the user's and send a report with each batch.

    Args:
        reports: By worker, the variables to start from.
        warms_up: Whether each worker's first batch is only for making the generators that it makes on demand.
    """

    def __init__(self, loader: Any, reports: dict[int, bytes], *, warms_up: bool) -> None:
        self._init: Callable[[int], None] | None = loader.worker_init_fn
        self._collate: Callable[[Any], Any] = loader.collate_fn
        self._reports = dict(reports)
        self._warms_up = warms_up
        self._batches = 0

    def start(self, worker: int) -> None:
        if self._init is not None:
            self._init(worker)
        info: Any = get_worker_info()
        self._worker = worker
        self._variables = LoaderVariables({"dataset": info.dataset, "collate": self._collate})
        self._restore()

    def collate(self, samples: Any) -> tuple[Any, int, bytes]:
        batch = self._collate(samples)
        self._batches += 1
        if self._batches == 1:
            self._variables.search()
            if self._warms_up:
                self._restore()
        changed = changes(self._variables.initial, self._variables.read())
        return batch, self._worker, msgpack.packb(changed) if changed else b""

    def _restore(self) -> None:
        report = self._reports.get(self._worker)
        self._variables.write(self._variables.initial | (msgpack.unpackb(report) if report else {}))


class WorkerReports:
    """The workers' reports, as the main process has had them. `settled` are each one's latest before some batch."""

    def __init__(self, settled: dict[int, bytes]) -> None:
        self.settled = settled
        self._later: deque[tuple[int, int, bytes]] = deque()

    def add(self, number: int, worker: int, report: bytes) -> None:
        if report:
            self._later.append((number, worker, report))

    def settle(self, before: float) -> None:
        while self._later and self._later[0][0] < before:
            _, worker, report = self._later.popleft()
            self.settled[worker] = report
