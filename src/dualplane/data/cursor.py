"""A loader's position, and how loops, peeks and restores move it. It knows nothing of datasets."""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from dualplane import _torch
from dualplane.data.plan import Loaded, Position, StepPlan, Task
from dualplane.errors import UsageError

PlanT = TypeVar("PlanT", bound=StepPlan)


class Cursor(Generic[PlanT]):
    """A position in a plan, shared by a loader and its iterations.

    Args:
        fetch: Loads the rest of an epoch, from a position on.
        advice: What to tell a loop that would count a stand-in as a sample.
    """

    def __init__(self, plan: PlanT, fetch: Callable[[PlanT, Position], Iterator[Loaded]], advice: str) -> None:
        self.plan = plan
        self.fetch = fetch
        self.advice = advice
        self.position = Position()
        self.used = self.position  # up to here, batches are known to have been used and not just looked at
        self.task = Task(plan.seed, [], 0.0, 0, self.position, True, False)  # that of the batch last handed out
        self.is_weighed = True  # whether the program has read a weight or indices in the latest iteration
        self.passes = 0  # how many have ended, which unlike the epoch no load takes back
        self.owner: object = None  # the iteration that has the position, unless a state has been loaded since
        self.prefetching: object = None  # the iteration whose prefetched batches continue from the position
        self.peeks = 0  # how many of the latest iterations, in a row, were a `next(iter(loader))`
        self.before_peek = self.position
        self._path = 0  # where in the program the latest iteration began

    def iterate(self, path: int) -> Iteration:
        """Begin an iteration for the line of the program that `path` stands for."""
        # After two peeks in a row, or when one's line runs again, the program takes all of its batches in that way.
        if self.has_peek_to_take_back() and path != self._path:
            self.position = self.before_peek
        elif self.owner is not None and self.plan.is_at_end(self.position):
            self.end_pass()
        self._path = path
        return Iteration(self)

    def has_peek_to_take_back(self) -> bool:
        return self.peeks == 1 and self.used != self.position

    def end_pass(self) -> None:
        self.passes += 1
        self._move_to(Position(self.position.epoch + 1))

    def restore(self, plan: PlanT, position: Position) -> None:
        if plan != self.plan:
            self.prefetching = None
        self.plan = plan
        self._move_to(position)
        self.peeks = 0

    def begin_run(self) -> None:
        """Take back this epoch's batches that were only looked at. State calls it before it first reads the state."""
        if self.used != self.position:
            self._move_to(self.used)
        self.peeks = 0

    def partial_step(self) -> list[int] | None:
        """What `state_dict` leaves out in the middle of a step, for a State that keeps the step's gradients."""
        done = self.position.micro_batches
        return [done, *self.plan.shape(self.position)] if done else None

    def continue_step(self, partial_step: list[int]) -> bool:
        """After `restore`, skip the micro-batches that were done. False if the step is now cut otherwise."""
        done, *shape = partial_step
        if shape != self.plan.shape(self.position):
            return False
        self._move_to(self.position._replace(micro_batches=done))
        return True

    def _move_to(self, position: Position) -> None:
        if position != self.position:
            self.prefetching = None
        self.position = self.used = position
        self.owner = None


class Iteration:
    """One pass of a loop over a loader. The pass ends with its last batch, whether or not the loop asks for more."""

    def __init__(self, cursor: Cursor[Any]) -> None:
        self._cursor = cursor
        self._pass = cursor.passes
        self._start = cursor.position
        self._token = cursor.owner = object()  # A reference to the iteration itself would keep its workers alive.
        self._earlier_peeks = cursor.peeks
        cursor.peeks = 0
        cursor.is_weighed = False
        self._batches: Iterator[Loaded] = iter(())
        self._task: Task | None = None  # that of the batch last handed out
        self._only_call: tuple[int, int] | None = None  # where `next` was called, if that was just once

    @_torch.not_compiled
    def __iter__(self) -> Iteration:
        return self

    @_torch.not_compiled
    def __next__(self) -> Any:
        cursor = self._cursor
        self._only_call = None
        if self._pass != cursor.passes:
            raise StopIteration
        if cursor.has_peek_to_take_back():  # from the body of this loop
            cursor.position = cursor.before_peek
        cursor.peeks = 0
        cursor.owner = self._token
        self._check_weighed(self._task)
        if cursor.prefetching is not self._token:
            self._batches = cursor.fetch(cursor.plan, cursor.position)
        cursor.prefetching = None  # until the batch is out: after an error, the DataLoader would skip it
        task, batch = next(self._batches, (None, None))
        if task is None:
            cursor.end_pass()
            raise StopIteration
        self._check_weighed(task)
        cursor.prefetching = self._token
        if self._task is None and cursor.position == self._start:
            self._only_call = _instruction_of_caller()
        self._task = cursor.task = task
        cursor.position = task.then
        return batch

    @_torch.not_compiled
    def __del__(self) -> None:
        cursor = self._cursor
        if cursor.owner is not self._token:
            return
        # An iterator that dies in the very call that takes its first batch was never a loop's, nor a variable's.
        if self._only_call is not None and self._only_call == _instruction_of_caller():
            cursor.peeks = self._earlier_peeks + 1
            cursor.before_peek = self._start
        elif cursor.plan.is_at_end(cursor.position):
            cursor.end_pass()

    def _check_weighed(self, task: Task | None) -> None:
        """A loop that takes its batches as they come would count a stand-in as a sample. Every rank can tell."""
        if task is not None and task.is_padded and self._task is not None and not self._cursor.is_weighed:
            raise UsageError(
                f"In epoch {task.then.epoch}, there are too few samples to give each rank a batch at some step, so "
                f"one is repeated as a stand-in. This loop would count that sample twice: {self._cursor.advice}"
            )


def _instruction_of_caller() -> tuple[int, int] | None:
    """The frame that runs our caller, and the instruction that it is at. None if that is a `for`."""
    frame = sys._getframe(1).f_back  # noqa: SLF001
    if frame is None or dis.opname[frame.f_code.co_code[frame.f_lasti]] == "FOR_ITER":
        return None
    return id(frame), frame.f_lasti
