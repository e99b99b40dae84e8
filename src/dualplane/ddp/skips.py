"""Finding a step that only some ranks have skipped, after which they would average the gradients of different steps."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from dualplane.errors import MismatchError
from dualplane.formatting import list_sides, minority, name_ranks, ranks_by_value
from dualplane.health.call_sites import call_path

_MOST_UNREACHED = 1024  # a teacher's forwards never get a backward
NO_STEP = -1  # in place of a count of skipped steps, for a backward that is no step itself


class Skips(NamedTuple):
    """A rank's training forwards since its last averaging. The defaults are those of a rank that has joined."""

    steps: int = 0  # those with no backward, from a place in the program whose other forwards do get one
    forwards: int | None = None  # all those with no backward, a metric's too
    candidates: int | None = None  # all those from such a place, with or without a backward
    is_through: bool = False  # this backward has gone through a forward of the wrapper


class ForwardLog:
    """A wrapper's forwards since the last averaging, each with a number and the call path that it came from."""

    def __init__(self) -> None:
        self.has_forwards = False  # in any mode
        self._numbers = itertools.count()
        self._unreached: dict[int, int] = {}  # the paths of training forwards that no backward has gone through
        self._counts: Counter[int] = Counter()  # of all training forwards, by path
        self._step_paths: set[int] = set()  # those from which a forward has ever got a backward

    def add(self, is_step: bool) -> int:
        """Note a forward, and return its number."""
        number = next(self._numbers)
        self.has_forwards = True
        if is_step:
            path = self._unreached[number] = call_path()
            self._counts[path] += 1
            if len(self._unreached) > _MOST_UNREACHED:
                del self._unreached[next(iter(self._unreached))]
        return number

    def reach(self, number: int) -> None:
        """Note that a backward goes through that forward."""
        if number in self._unreached:
            self._step_paths.add(self._unreached.pop(number))

    def count_skips(self, before: float, is_through: bool) -> Skips:
        """Only forwards with a number below `before` count as skipped, since later ones may yet get a backward."""
        skipped = [path for number, path in self._unreached.items() if number < before]
        steps = sum(path in self._step_paths for path in skipped)
        candidates = sum(count for path, count in self._counts.items() if path in self._step_paths)
        return Skips(steps, len(skipped), candidates, is_through)

    def clear(self) -> None:
        self.has_forwards = False
        self._unreached.clear()
        self._counts.clear()


def check_skips(label: str, by_rank: Sequence[tuple[object, ...]]) -> None:
    """Raise a MismatchError unless there is a harmless reason why the ranks' `Skips` differ in their `steps`."""
    steps, forwards, candidates, are_through = zip(*by_rank, strict=True)
    sides = ranks_by_value(steps)
    if NO_STEP in sides and any(are_through):
        raise MismatchError(
            f"{name_ranks(sides[NO_STEP])} made a backward around the wrapper {label}, while the others took a step "
            "through it. Put a backward that is no step under `model.no_sync()`, or use `torch.autograd.grad`.",
            sides[NO_STEP],
        )
    have_skipped_together = len(set(forwards) - {None}) == 1  # some in a branch that was new to them
    have_chosen_apart = len(set(candidates) - {None}) == 1  # among one step's forwards, as the worst of three
    if not (have_skipped_together or have_chosen_apart):
        lines = [
            f"ranks are in different steps of {label}. Training forwards that had no backward, since the last one:",
            *list_sides({str(count): ranks for count, ranks in sides.items()}),
            'Every rank must skip the same steps: decide with `ctx.all_reduce(skip, op="any")`. '
            "Run a forward that is no step under `torch.no_grad()` or in `eval()` mode.",
        ]
        raise MismatchError("\n".join(lines), minority(sides.values()))
