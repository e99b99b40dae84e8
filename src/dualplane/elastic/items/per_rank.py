"""PerRank: the mark on an item that is no replica."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, Literal, TypeVar

from dualplane.errors import UsageError

T = TypeVar("T")
OnResize = Literal["reset", "error"] | Callable[[list[Any], int, int], Any] | None


class PerRank(Generic[T]):
    """A mark on a State's item that says that it is each rank's own, where others are replicas.

    After a restart, rank r gets what rank r committed.

    Args:
        item: Anything that can be an item.
        on_resize: What happens at another world size. `"error"` raises StateError, `"reset"` keeps the item's initial
            value, and a function is called as `fn(old_values, rank, world_size)` with the old ranks' states, and
            returns this rank's. The default is `"error"`, except that a generator goes on.

    Raises:
        ValueError: `on_resize` is none of these, or `item` is itself a PerRank.
    """

    __match_args__ = ("_item", "_on_resize")

    def __init__(self, item: T, on_resize: OnResize = None) -> None:
        if not callable(on_resize) and on_resize not in (None, "reset", "error"):
            raise UsageError(f"PerRank's on_resize must be 'reset', 'error' or a function, not {on_resize!r}")
        if isinstance(item, PerRank):
            raise UsageError("PerRank takes the item itself, not another PerRank")
        self._item = item
        self._on_resize = on_resize

    def __repr__(self) -> str:
        return f"PerRank({self._item!r}, on_resize={self._on_resize!r})"
