"""Running an async call's GPU work beside the caller's stream."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

from torch import Tensor

from dualplane import accelerator


class SideStreamWork:
    """One async call's stay on a side stream: it leaves the current stream when it is made, and is back at `rejoin`.

    With no GPU there is no side stream, and it does nothing.
    """

    def __init__(self, side: accelerator.Stream | None) -> None:
        self._side = side
        self._start = None if side is None else accelerator.record_event(side.device)
        self._end: accelerator.Event | None = None

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        """Make the side stream current, on any thread, behind all that the caller had enqueued."""
        if self._side is None or self._start is None:
            yield
            return
        with accelerator.on_stream(self._side):
            accelerator.follow(self._start, self._side.device)
            yield
            self._end = accelerator.record_event(self._side.device)

    def is_over(self) -> bool:
        return self._end is None or accelerator.has_happened(self._end)

    def hold(self, tensors: Iterable[Tensor]) -> None:
        """Keep the allocator from reusing the tensors' memory before the current stream is done with it."""
        if self._side is not None:
            accelerator.keep_for_current_stream(tensors, self._side.device)

    def rejoin(self, tensors: Iterable[Tensor]) -> None:
        """Order the current stream behind the detour, and hand it the tensors."""
        if self._side is not None and self._end is not None:
            accelerator.follow(self._end, self._side.device)
            self.hold(tensors)
