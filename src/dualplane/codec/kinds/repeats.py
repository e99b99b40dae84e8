"""Telling when a value is too repetitive to hash, compare or print.

Python does those once for each place of a shared part, so `v = (v, v)`, sixty times over, would take for ever.
"""

import functools
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np

from dualplane.codec.kinds.kind import NoneType
from dualplane.codec.kinds.objects import ATTRS, KINDS, get_attributes

SCALARS = frozenset({NoneType, bool, int, float, str, bytes})
TOO_REPETITIVE = "a key or a member of a set repeats its own parts too often to be hashed"
_MOST_REPEATS = 1 << 20
_MOST_LEVELS = 300


class Repeats:
    """A measure of values, which looks at each object once however many of them hold it.

    Args:
        printing: Whether to look inside objects that are hashed by identity, as `repr` does.
    """

    def __init__(self, *, printing: bool) -> None:
        self._printing = printing
        self._distinct = 0
        self._known: dict[int, tuple[int, int, Any]] = {}  # by id: size, height, and the object, to keep its id taken

    def are_excessive(self, values: Iterable[Any]) -> bool:
        """Whether any of `values`, written out in full, would be far larger or deeper than all that they hold."""
        for value in values:
            if type(value) not in SCALARS:
                size, height, _ = self._measure(value, 0)
                if size > self._distinct + _MOST_REPEATS or height > _MOST_LEVELS:
                    return True
        return False

    def _measure(self, value: Any, depth: int) -> tuple[int, int, Any]:
        if id(value) not in self._known:
            self._known[id(value)] = (0, 0, value)  # which ends a cycle
            cls: Any = type(value)
            is_opened = self._printing or cls.__hash__ is not object.__hash__
            parts = _parts_of(value) if is_opened and depth <= _MOST_LEVELS else []
            self._distinct += len(parts)
            size = len(parts)
            height = 0
            for part in parts:
                if type(part) not in SCALARS:
                    own_size, own_height, _ = self._measure(part, depth + 1)
                    size += own_size
                    height = max(height, own_height)
            self._known[id(value)] = (size, height + 1, value)
        return self._known[id(value)]


def _parts_of(value: Any) -> list[Any]:
    """What hashing, comparing or printing a value may look at."""
    cls: Any = type(value)
    parts = []
    if issubclass(cls, dict):
        parts = [*dict.keys(value), *dict.values(value)]
    elif issubclass(cls, list | tuple | set | frozenset | deque):
        parts = list(value)
    elif cls is slice:
        parts = [value.start, value.stop, value.step]
    elif issubclass(cls, BaseException):
        parts = list(value.args)
    elif cls is np.ndarray and value.dtype.hasobject:
        parts = list(value.flat)
    if _is_record(cls):
        parts += get_attributes(value).values()
    return parts


@functools.lru_cache(maxsize=1024)
def _is_record(cls: type) -> bool:
    return any(kind.accepts and kind.accepts(cls) for kind in (*KINDS, ATTRS))
