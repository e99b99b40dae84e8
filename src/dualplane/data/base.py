"""What a loop and a State see of either loader, and the checks of their arguments."""

from __future__ import annotations

import copy
import operator
from collections.abc import Iterator, Mapping
from typing import Any, Generic, TypeVar

from dualplane import _torch
from dualplane.data.cursor import Cursor, PlanT
from dualplane.errors import StateError, UsageError
from dualplane.health.call_sites import call_path

_Loader = TypeVar("_Loader", bound="LoaderBase[Any]")


class LoaderBase(Generic[PlanT]):
    """The base of ElasticLoader and ElasticStream: an iterable with a position, which describes its last batch."""

    _cursor: Cursor[PlanT]

    @property
    def epoch(self) -> int:
        """The number of finished passes. It rises when an iteration ends, not when its last batch is handed out."""
        return self._cursor.position.epoch

    @property
    def weight(self) -> float:
        """The factor for the last batch's mean loss that makes DDP's average the mean over the global batch."""
        cursor = self._cursor
        cursor.is_weighed = True
        cursor.used = cursor.position
        return self._weigh()

    @property
    def ends_step(self) -> bool:
        """Whether that batch is the last of the micro-batches into which `max_batch_size` cuts a share."""
        return self._cursor.task.then.micro_batches == 0

    @_torch.not_compiled
    def __iter__(self) -> Iterator[Any]:
        """Go on from the position to the end of its epoch. A running iteration follows `load_state_dict`."""
        return self._cursor.iterate(call_path())

    def __copy__(self: _Loader) -> _Loader:
        """A loader over the same data, whose position is its own."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _cursor=copy.copy(self._cursor))
        return twin

    def _weigh(self) -> float:
        return self._cursor.task.weight


def cursor_of(value: Any) -> Cursor[Any] | None:
    """The cursor of one of dualplane's loaders, for a State. None for any other value."""
    return value._cursor if issubclass(type(value), LoaderBase) else None  # noqa: SLF001


def integer(argument: str, value: Any, least: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or (least is not None and value < least):
        rule = "an integer" if least is None else f"an integer of at least {least}"
        raise UsageError(f"{argument} must be {rule}; got {value!r}.")
    return operator.index(value)


def limit(argument: str, value: Any) -> int | None:
    return None if value is None else integer(argument, value, least=1)


def require_function(argument: str, value: Any) -> None:
    if value is not None and not callable(value):
        raise UsageError(f"{argument} must be a function; got {value!r:.100}.")


def require_like(state: Any, own: Mapping[str, Any], loader: str) -> None:
    """Raise StateError unless `state` has the keys and types of the loader's own, and a position."""
    typed = isinstance(state, Mapping) and all(type(state.get(key)) is type(value) for key, value in own.items())
    if not typed or state["epoch"] < 0 or state["position"] < 0:
        raise foreign_state(state, own, loader)


def foreign_state(state: Any, own: Mapping[str, Any], loader: str) -> StateError:
    return StateError(f"This is not the state of an {loader}, which looks like {own!r:.300}: {state!r:.200}")
