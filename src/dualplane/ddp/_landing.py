"""Writing reduced CPU buckets straight into the gradients.

torch's reducer reduces a bucket in place and then copies it back, which takes half as long as the reduction does in
shared memory. That copy can be turned off, though only for good: from then on every bucket has to land through here.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dualplane import _torch
from dualplane.codec import dense_order
from dualplane.collectives.aliasing import mark_written
from dualplane.config import SIZES
from dualplane.planes import pages
from dualplane.planes.chunks import copy_tensor


class _Place(NamedTuple):
    """Where a gradient lies in its bucket: as its parameter does in memory, or row-major if that has gaps."""

    parameter: Tensor
    order: list[int] | None
    span: slice

    def gradient(self) -> Tensor:
        """With its elements in the bucket's order."""
        gradient = self.parameter.grad
        if gradient is None or _torch.is_symbolic_zero(gradient):  # its function gave none on this rank
            gradient = self.parameter.grad = torch.empty_like(self.parameter)
        return gradient if self.order is None else gradient.permute(self.order)


class Landing:
    """`buckets` are the parameters of each bucket, in the order in which the reducer sends them."""

    def __init__(self, buckets: Sequence[Sequence[Tensor]]) -> None:
        self._buckets = [list(_places(parameters)) for parameters in buckets]
        self._late: list[tuple[Sequence[_Place], Callable[[], Tensor]]] = []
        self._next = 0
        self._anchor: torch.UntypedStorage | None = None

    @staticmethod
    def pays_for(parameters: Sequence[Tensor]) -> bool:
        """Each parameter costs some Python, so they must be large on average."""
        is_usual = all(parameter.is_cpu and not parameter.is_complex() for parameter in parameters)
        return is_usual and sum(parameter.nbytes for parameter in parameters) >= SIZES.landed * len(parameters)

    def room_for(self, flat: Tensor) -> list[Tensor]:
        """The tensors that take the next bucket's total, end to end, before this node of backward returns.

        With none, it stays in `flat` until backward ends. That is so for all buckets but the last, since hooks that run
        meanwhile expect local gradients, and for a gradient whose memory the rest of backward may still read.
        """
        places = self._advance()
        if self._next:
            self._late.append((places, lambda: flat))
            return []
        is_free = [_torch.owns_gradient_alone(place.parameter) for place in places]
        self._late.append(([place for place, free in zip(places, is_free, strict=True) if not free], lambda: flat))
        return [place.gradient() if free else flat[place.span] for place, free in zip(places, is_free, strict=True)]

    def postpone(self, total: Callable[[], Tensor]) -> None:
        """Take the whole of the next bucket from `total` when backward ends."""
        self._late.append((self._advance(), total))

    def keep_pages(self) -> None:
        """Or `zero_grad` would hand the gradients' pages to the system, and each backward fault them in again."""
        gradients = (place.parameter.grad for places in self._buckets for place in places)
        storages = [gradient.untyped_storage() for gradient in gradients if gradient is not None]
        self._anchor = pages.highest_on_heap(storages if self._anchor is None else [self._anchor, *storages])

    def forget(self) -> None:
        self._late, self._next = [], 0

    def _advance(self) -> Sequence[_Place]:
        """Under reentrant checkpointing the reducer can go round more than once in a backward."""
        places, self._next = self._buckets[self._next], (self._next + 1) % len(self._buckets)
        if not self._next:
            _torch.queue_backward_callback(self._catch_up)  # just ahead of the reducer's own
        return places

    @_torch.not_compiled
    def _catch_up(self) -> None:
        late, self._late = self._late, []
        for places, total in late:
            flat = total()
            for place in places:
                gradient = place.gradient()
                reduced = flat[place.span].view(gradient.shape)
                if gradient.requires_grad or gradient.dtype != reduced.dtype:
                    gradient.copy_(reduced)
                else:
                    copy_tensor(reduced, gradient, cold=flat.nbytes >= SIZES.cold)
                    mark_written([gradient])


def _places(parameters: Sequence[Tensor]) -> Iterator[_Place]:
    bounds = itertools.accumulate([parameter.numel() for parameter in parameters], initial=0)
    for parameter, span in zip(parameters, itertools.pairwise(bounds), strict=True):
        yield _Place(parameter, dense_order(parameter), slice(*span))
