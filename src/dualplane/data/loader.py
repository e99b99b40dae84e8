"""ElasticLoader, and how loops move its position."""

from __future__ import annotations

import dis
import logging
import operator
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch.utils.data import IterableDataset

from dualplane import _torch
from dualplane.data.batches import Sampler, make_dataloader
from dualplane.data.plan import BatchPlan, Position, Task
from dualplane.errors import StateError, UsageError
from dualplane.health.call_sites import call_path

if TYPE_CHECKING:
    from dualplane.context import CommContext

_log = logging.getLogger("dualplane")


class ElasticLoader:
    """This rank's share of each global batch of a map-style dataset, with a position that `State` can keep.

    Global batch k of epoch e holds the same samples at any world size and worker count, and `__getitem__` finds the
    random generators seeded by (seed, epoch, index). Iterating goes on from the position. Give every rank the same
    arguments: the loader itself never communicates. Other keywords go to `torch.utils.data.DataLoader`.

    Attributes:
        ends_step: Whether the batch last handed out is the last of the micro-batches into which `max_batch_size` cuts
            a share.
    """

    @_torch.not_compiled
    def __init__(
        self,
        ctx: CommContext,
        dataset: Any,
        *,
        global_batch_size: int,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        pad: bool = True,
        max_batch_size: int | None = None,
        **dataloader_kwargs: Any,
    ) -> None:
        self._dataset = dataset
        self._plan = BatchPlan(
            size=_map_style_size(dataset),
            global_batch_size=_integer("global_batch_size", global_batch_size, least=1),
            max_batch_size=None if max_batch_size is None else _integer("max_batch_size", max_batch_size, least=1),
            shuffle=bool(shuffle),
            seed=_integer("seed", seed),
            drop_last=drop_last,
            pad=pad,
            rank=ctx.rank,
            world_size=ctx.world_size,
        )
        if not self._plan.steps(0):
            _log.warning("ElasticLoader has no batch to give: the dataset holds %d samples", self._plan.size)
        self._sampler = Sampler()
        self._dataloader = make_dataloader(dataset, self._sampler, dataloader_kwargs)
        self._position = Position()
        self._used = self._position  # up to here, batches are known to have been used and not just looked at
        self._passes = 0  # how many have ended, which unlike the epoch no load takes back
        self._owner: object = None  # the iteration that has the position, unless a state has been loaded since
        self._prefetching: object = None  # the iteration whose prefetched batches continue from the position
        self._peeks = 0  # how many of the latest iterations, in a row, were a `next(iter(loader))`
        self._before_peek = self._position
        self._path = 0  # where in the program the latest iteration began
        self._indices: list[int] = []
        self._weight = 0.0
        self._is_weighed = True  # whether the program has read either in the latest iteration
        self.ends_step = True

    @property
    def epoch(self) -> int:
        """The number of finished passes. It rises when an iteration ends, not when its last batch is handed out."""
        return self._position.epoch

    @property
    def indices(self) -> list[int]:
        """The samples of the batch last handed out; empty for a stand-in, which a rank with no share gets."""
        self._is_weighed = True
        return self._indices

    @property
    def weight(self) -> float:
        """The factor for that batch's mean loss that makes DDP's average the mean over the global batch."""
        self._is_weighed = True
        self._used = self._position
        return self._weight

    def __len__(self) -> int:
        """The batches, micro-batches included, that this rank gets in a whole epoch."""
        steps = self._plan.steps(0)
        if not steps:
            return 0
        return (len(steps) - 1) * len(self._plan.cut(steps[0])) + len(self._plan.cut(steps[-1]))

    @_torch.not_compiled
    def __iter__(self) -> Iterator[Any]:
        """Go on from the position to the end of its epoch. A running iteration follows `load_state_dict`."""
        earlier_path = self._path
        self._path = call_path()
        # After two peeks in a row, or when one's line runs again, the program takes all of its batches in that way.
        if self._has_peek_to_take_back() and self._path != earlier_path:
            self._position = self._before_peek
        elif self._owner is not None and self._plan.is_at_end(self._position):
            self._end_pass()
        return _Iteration(self)

    def state_dict(self) -> dict[str, Any]:
        """The epoch, and as `position` the samples of its finished global batches. It fits any world size."""
        self._used = self._position
        order = {"size": self._plan.size, "shuffle": self._plan.shuffle, "seed": self._plan.seed}
        return {"epoch": self._position.epoch, "position": self._position.samples, **order}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Move to a saved position, in the saved seed's order. A state that does not fit changes nothing."""
        _check_state(state, self.state_dict())
        if state["seed"] != self._plan.seed:
            self._plan = replace(self._plan, seed=state["seed"])
            self._prefetching = None
        self._move_to(Position(state["epoch"], state["position"]))
        self._peeks = 0

    def _begin_run(self) -> None:
        """Take back this epoch's batches that were only looked at. State calls it before it first reads the state."""
        if self._used != self._position:
            self._move_to(self._used)
        self._peeks = 0

    def _half_step(self) -> Any:
        """What `state_dict` leaves out in the middle of a step, for a State that keeps the step's gradients."""
        _, samples, done = self._position
        return [done, *self._plan.shape(samples)] if done else None

    def _continue_step(self, saved: Any) -> bool:
        """After `load_state_dict`, skip the micro-batches of a `_half_step`, unless the step is now cut otherwise."""
        if saved is None:
            return True
        done, *shape = saved
        epoch, samples, _ = self._position
        if not self._plan.steps(samples) or shape != self._plan.shape(samples):
            return False
        self._move_to(Position(epoch, samples, done))
        return True

    def _has_peek_to_take_back(self) -> bool:
        return self._peeks == 1 and self._used != self._position

    def _move_to(self, position: Position) -> None:
        if position != self._position:
            self._prefetching = None
        self._position = self._used = position
        self._owner = None

    def _end_pass(self) -> None:
        self._passes += 1
        self._move_to(Position(self.epoch + 1))

    def _hand_out(self, task: Task) -> None:
        self._position = task.then
        self._indices = task.indices if task.weight else []
        self._weight = task.weight
        self.ends_step = task.then.micro_batches == 0

    def _prefetch(self) -> Iterator[tuple[Task, Any]]:
        if len(self._dataset) != self._plan.size:
            raise UsageError(
                f"ElasticLoader's dataset changed from {self._plan.size} to {len(self._dataset)} samples, "
                "so its position means nothing. Make a new loader for the new dataset."
            )
        self._sampler.tasks = self._plan.tasks(self._position)
        return iter(self._dataloader)


class _Iteration:
    """One pass of a loop over a loader. The pass ends with its last batch, whether or not the loop asks for more."""

    def __init__(self, loader: ElasticLoader) -> None:
        self._loader = loader
        self._pass = loader._passes
        self._start = loader._position
        self._token = loader._owner = object()  # A reference to the iteration itself would keep its workers alive.
        self._earlier_peeks = loader._peeks
        loader._peeks = 0
        loader._is_weighed = False
        self._batches: Iterator[tuple[Task, Any]] = iter(())
        self._task: Task | None = None  # that of the batch last handed out
        self._only_call: tuple[int, int] | None = None  # where `next` was called, if that was just once

    @_torch.not_compiled
    def __iter__(self) -> _Iteration:
        return self

    @_torch.not_compiled
    def __next__(self) -> Any:
        loader = self._loader
        self._only_call = None
        if self._pass != loader._passes:
            raise StopIteration
        if loader._has_peek_to_take_back():  # from the body of this loop
            loader._position = loader._before_peek
        loader._peeks = 0
        loader._owner = self._token
        self._check_weighed(self._task)
        if loader._prefetching is not self._token:
            self._batches = loader._prefetch()
            loader._prefetching = self._token
        loader._prefetching = None  # until the batch is out: after an error, the DataLoader would skip it
        task, batch = next(self._batches, (None, None))
        if task is None:
            loader._end_pass()
            raise StopIteration
        self._check_weighed(task)
        loader._prefetching = self._token
        if self._task is None and loader._position == self._start:
            self._only_call = _instruction_of_caller()
        self._task = task
        loader._hand_out(task)
        return batch

    @_torch.not_compiled
    def __del__(self) -> None:
        loader = self._loader
        if loader._owner is not self._token:
            return
        # An iterator that dies in the very call that takes its first batch was never a loop's, nor a variable's.
        if self._only_call is not None and self._only_call == _instruction_of_caller():
            loader._peeks = self._earlier_peeks + 1
            loader._before_peek = self._start
        elif loader._plan.is_at_end(loader._position):
            loader._end_pass()

    def _check_weighed(self, task: Task | None) -> None:
        """A loop that takes its batches as they come would count a stand-in as a sample. Every rank can tell."""
        if task is not None and task.is_padded and self._task is not None and not self._loader._is_weighed:
            raise UsageError(
                f"In epoch {task.then.epoch}, ElasticLoader has too few samples to give each rank a batch at some "
                "step, so it repeats one as a stand-in. This loop reads neither loader.weight nor loader.indices, "
                "and would count that sample twice. To evaluate, pass pad=False. To train, multiply the loss by "
                "loader.weight, or pass drop_last=True."
            )


def _instruction_of_caller() -> tuple[int, int] | None:
    """The frame that runs our caller, and the instruction that it is at. None if that is a `for`."""
    frame = sys._getframe(1).f_back
    if frame is None or dis.opname[frame.f_code.co_code[frame.f_lasti]] == "FOR_ITER":
        return None
    return id(frame), frame.f_lasti


def _map_style_size(dataset: Any) -> int:
    indexable = hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__")
    if isinstance(dataset, IterableDataset) or not indexable or not hasattr(dataset, "__len__"):
        raise UsageError(
            f"ElasticLoader needs a map-style dataset, with __getitem__ and __len__; {type(dataset).__name__} is not "
            "one. To resume a stream, put torchdata's StatefulDataLoader in the State as dp.PerRank(loader)."
        )
    return len(dataset)


def _integer(name: str, value: Any, least: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or (least is not None and value < least):
        rule = "an integer" if least is None else f"an integer of at least {least}"
        raise UsageError(f"ElasticLoader's {name} must be {rule}; got {value!r}.")
    return operator.index(value)


def _check_state(state: Any, own: dict[str, Any]) -> None:
    typed = isinstance(state, Mapping) and all(type(state.get(key)) is type(value) for key, value in own.items())
    if not typed or state["epoch"] < 0 or not 0 <= state["position"] <= state["size"]:
        raise StateError(f"This is not the state of an ElasticLoader, which looks like {own}: {state!r:.200}")
    if (state["size"], state["shuffle"]) != (own["size"], own["shuffle"]):
        raise StateError(
            f"The loader's state is for {state['size']} samples with shuffle={state['shuffle']}, but this loader has "
            f"{own['size']} samples with shuffle={own['shuffle']}. Give every rank and every restart the same "
            "dataset, or start a new run in another checkpoint directory."
        )
