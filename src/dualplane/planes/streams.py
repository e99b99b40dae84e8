"""Running an async call's GPU work beside the caller's stream."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor


class Detour:
    """Leaves the current stream for `side` when it is made, and comes back at `rejoin`. With no GPU it does nothing."""

    def __init__(self, side: torch.cuda.Stream | None) -> None:
        self._side = side
        self._start = None if side is None else torch.cuda.current_stream(side.device).record_event()
        self._end: torch.cuda.Event | None = None

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        """Make the side stream current, on any thread, behind all that the caller had enqueued."""
        if self._side is None or self._start is None:
            yield
            return
        with torch.cuda.device(self._side.device), torch.cuda.stream(self._side):
            self._side.wait_event(self._start)
            yield
            self._end = self._side.record_event()

    def is_over(self) -> bool:
        return self._end is None or bool(self._end.query())

    def hold(self, tensors: Iterable[Tensor]) -> None:
        """Keep the allocator from reusing the tensors' memory before the current stream is done with it."""
        if self._side is not None:
            current = torch.cuda.current_stream(self._side.device)
            for tensor in tensors:
                if tensor.is_cuda:
                    tensor.record_stream(current)

    def rejoin(self, tensors: Iterable[Tensor]) -> None:
        """Order the current stream behind the detour, and hand it the tensors."""
        if self._side is not None and self._end is not None:
            torch.cuda.current_stream(self._side.device).wait_event(self._end)
            self.hold(tensors)
