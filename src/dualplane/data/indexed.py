"""Where an ElasticLoader's batches come from, and what its ranks have to agree on first."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice, takewhile
from typing import Any

from torch.utils.data import default_collate

from dualplane.context import CommContext
from dualplane.data.batches import Batches
from dualplane.data.fetcher import Fetcher
from dualplane.data.listed import REMEDY, ListedPlan
from dualplane.data.lockstep import Count, Lockstep, count_tokens, gather_or_raise, token_weight
from dualplane.data.plan import IndexPlan, Loaded, Position, Task
from dualplane.errors import UsageError
from dualplane.formatting import disagreement, ranks_by_value

_OWN_ORDER = "It shares out the samples itself. To choose, repeat or group them, pass batches=fn or a Subset."


class IndexedSource:
    """The loader of a plan's tasks from a map-style dataset.

    It communicates only for `batches=` and `count=`, and never under `pad=False`, where ranks do not keep in step.
    """

    def __init__(self, ctx: CommContext, dataset: Any, count: Count | None, options: dict[str, Any]) -> None:
        self._ctx = ctx
        self._count = count
        self._size = len(dataset)
        self._batches = Batches(dataset, options.pop("collate_fn", None) or default_collate)
        refused = {"sampler": _OWN_ORDER, "batch_sampler": _OWN_ORDER}
        self._fetcher = Fetcher("ElasticLoader", self._batches, options, refused)
        self._compared: tuple[int, int] | None = None  # the seed and epoch whose listed batches all ranks share
        self._weights: dict[tuple[int, int, Position], float] = {}  # of one step, by seed, start and `then`

    def fetch(self, plan: IndexPlan, position: Position) -> Iterator[Loaded]:
        if len(self._batches.dataset) != self._size:
            raise UsageError(
                f"ElasticLoader's dataset changed from {self._size} to {len(self._batches.dataset)} samples, "
                "so its position means nothing. Make a new loader for the new dataset."
            )
        if isinstance(plan, ListedPlan) and plan.pad and self._compared != (plan.seed, position.epoch):
            self._compare_batches(plan, position.epoch)
        if self._count is None or not plan.pad:
            return self._fetcher.fetch(plan.tasks(position))
        # A half-done step is loaded whole, since all of its tokens count.
        batches = self._fetcher.fetch(plan.tasks(position._replace(micro_batches=0)))
        steps = iter(partial(_next_step, batches), [])
        lockstep = Lockstep(self._ctx, self._count)
        weighed = iter(lambda: lockstep.load(islice(steps, 1)), [])
        return islice(chain.from_iterable(weighed), position.micro_batches, None)

    def weigh(self, plan: IndexPlan, task: Task) -> float:
        """The weight of a batch that has been handed out."""
        if self._count is None or plan.pad or task.is_stand_in:
            return task.weight
        if (task.seed, task.start, task.then) not in self._weights:
            self._weigh_alone(plan, task, self._count)
        return self._weights[task.seed, task.start, task.then]

    def _weigh_alone(self, plan: IndexPlan, task: Task, count: Count) -> None:
        """Load every rank's share of the task's step, since no other rank may be there to ask."""
        batches = copy.copy(self._batches)  # Spawned workers must not get the generators that it finds.
        total = 0.0
        own: list[tuple[Task, float]] = []
        for rank in range(plan.world_size):
            rest = replace(plan, rank=rank, seed=task.seed).tasks(Position(task.then.epoch, task.start))
            tasks = list(takewhile(lambda other: other.start == task.start, rest))
            tokens = count_tokens(count, map(batches.__getitem__, tasks))
            total += sum(tokens)
            if rank == plan.rank:
                own = list(zip(tasks, tokens, strict=True))
        self._weights = {
            (one.seed, one.start, one.then): token_weight(number, total, plan.world_size) for one, number in own
        }

    def _compare_batches(self, plan: ListedPlan, epoch: int) -> None:
        def describe() -> str:
            indices, bounds, digest = plan.batches(epoch)
            return f"{len(bounds) - 1} batches of {len(indices)} samples in all, with digest {digest}"

        sides = gather_or_raise(self._ctx, describe, f"list the batches of epoch {epoch}")
        if len(set(sides)) > 1:
            plan.lister.forget(plan.seed, epoch)
            raise disagreement(f"what ElasticLoader's batches({epoch}) returns", ranks_by_value(sides), REMEDY)
        self._compared = plan.seed, epoch


def _next_step(batches: Iterator[Loaded]) -> list[Loaded]:
    step = []
    for task, batch in batches:
        step.append((task, batch))
        if not task.then.micro_batches:
            break
    return step
