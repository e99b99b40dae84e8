"""Buckets: the flat tensors in which gradients travel, and which parameter goes into which."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Container, Mapping, Sequence

import torch
from torch import Tensor

from dualplane import _torch
from dualplane.config import SIZES
from dualplane.memory.chunks import copy_tensor, is_plain
from dualplane.memory.overlaps import mark_written, overlapping
from dualplane.memory.strides import ORDINARY, dense_order, lacks_memory

Named = Mapping[str, Tensor]
BucketPlan = list[list[str]]  # the names in each bucket


def make_plan(named: Named, sparse: Container[str], caps: Sequence[float]) -> BucketPlan:
    """Deal parameters, given in the order in which their gradients come, to buckets in the order of sending.

    A bucket holds one dtype on one device, and closes when it has its cap of bytes. The last cap repeats.
    """
    plan: BucketPlan = []
    filling: dict[object, tuple[list[str], int]] = {}
    for name, parameter in named.items():
        kind = name if name in sparse else (_gradient_dtype(parameter), parameter.device)
        names, nbytes = filling.pop(kind, ([], 0))
        names.append(name)
        nbytes += parameter.nbytes
        if name in sparse or nbytes >= caps[min(len(plan), len(caps) - 1)]:
            plan.append(names)
        else:
            filling[kind] = names, nbytes
    return plan + [names for names, _ in filling.values()]


def make_buckets(plan: BucketPlan, named: Named, sparse: Container[str], as_views: bool = False) -> list[Bucket]:
    """The plan's buckets, less the names that are gone, and split where a dtype or a device has changed since."""
    buckets = []
    for planned in plan:
        present = {name: named[name] for name in planned if name in named}
        for names in make_plan(present, sparse, [math.inf]):
            parameters = [named[name] for name in names]
            buckets.append(SparseBucket(parameters) if names[0] in sparse else Bucket(parameters, as_views))
    return buckets


class Bucket:
    """The gradients of some parameters, end to end. Each lies as its parameter does, or row-major if that has gaps.

    Args:
        as_views: The parameters' `.grad` become views of the bucket. They are None while it is being reduced, so that
            a gradient that comes late cannot be added to memory that is in flight.
    """

    def __init__(self, parameters: list[Tensor], as_views: bool) -> None:
        self.parameters = parameters
        self.as_views = as_views
        first = parameters[0]
        sizes = [parameter.numel() for parameter in self.parameters]
        # Its pages are not touched, and so take no memory, while the gradients are summed where they lie.
        storage = torch.empty(sum(sizes) + 1, dtype=_gradient_dtype(first), device=first.device)
        self._orders = list(map(dense_order, self.parameters))
        *self._spans, _ = storage.split_with_sizes([*sizes, 1])
        self._views = list(map(_laid_out_like, self._spans, self.parameters, self._orders))
        self.flat = _as_real(storage[:-1])
        # A CPU bucket can carry a flag in one more element, which saves a round between the ranks.
        self.flagged = _as_real(storage) if first.is_cpu else None
        self.flag = _as_real(storage[-1:].zero_())[-1:]
        # Treating the gradients one by one costs some Python for each, so it pays only if they are large on average.
        self.is_large = first.is_cpu and not first.is_complex() and storage.nbytes >= SIZES.write_back * len(sizes)
        # Halves would not be rounded after the scaling, as they are in `fill`.
        self.can_sum_in_place = self.is_large and not as_views and storage.dtype in (torch.float32, torch.float64)

    def fill(self, scale: float, gradients: Sequence[Tensor | None]) -> None:
        """Put in the `gradients` times `scale`, or zeros for None."""
        factor = _factor(scale, self.flat.dtype)
        views = []
        sources = []
        for parameter, view, gradient in zip(self.parameters, self._views, gradients, strict=True):
            if gradient is None:
                view.zero_()
                continue
            views.append(view)
            sources.append(_as_plain(gradient))
            if self.as_views:
                parameter.grad = None
        if self.is_large:  # in one pass over the memory
            for view, source in zip(views, sources, strict=True):
                torch.mul(source, factor, out=view)
        elif views:  # in few calls
            _torch.copy_values(views, sources)
            if scale != 1:
                self.flat.mul_(factor)

    def receive(self, total: Tensor) -> None:
        """Take what a communication hook has made of the bucket."""
        if total is not self.flat:
            self.flat.copy_(total)

    def shares(self, gradients: Sequence[Tensor | None]) -> tuple[list[Tensor], set[int]]:
        """In place of `fill`: each gradient itself if it can be summed where it lies, or else a copy in its place here.

        Returns those, unscaled, and the ids of the parameters whose own gradients are among them.
        """
        own = {}
        for index, gradient in enumerate(gradients):
            if (
                gradient is not None
                and (share := _as_share(gradient, self._views[index], self._orders[index])) is not None
            ):
                own[index] = share
        for index in set(itertools.chain.from_iterable(overlapping(own))):
            del own[index]
        for index, gradient in enumerate(gradients):
            if gradient is None:
                self._views[index].zero_()
            elif index not in own:
                self._views[index].copy_(_as_plain(gradient))
        shares = [own.get(index, span) for index, span in enumerate(self._spans)]
        return shares, {id(self.parameters[index]) for index in own}

    def write_back(self, skipped: Container[int]) -> None:
        """Make the bucket's contents the gradients, except for the parameters whose ids are `skipped`."""
        kept = [id(parameter) not in skipped for parameter in self.parameters]
        parameters = list(itertools.compress(self.parameters, kept))
        views = list(itertools.compress(self._views, kept))
        if self.as_views:
            for parameter, view in zip(parameters, views, strict=True):
                parameter.grad = view.detach()  # an object of its own, whose `.data` the program may assign
            return
        gradients = list(map(_writable_gradient, parameters))
        if self.is_large:
            for gradient, view in zip(gradients, views, strict=True):
                copy_tensor(view, gradient, cold=self.flat.nbytes >= SIZES.cold)
            mark_written(gradients)
        elif gradients:
            _torch.copy_values(gradients, views)

    def add_to_gradients(self, chosen: Container[int]) -> None:
        """Add the bucket's contents to the gradients of the parameters whose ids are `chosen`."""
        for index, parameter in enumerate(self.parameters):
            if id(parameter) in chosen:
                _writable_gradient(parameter).add_(self._views[index])


class SparseBucket(Bucket):
    """The sparse gradient of one parameter."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        self.as_views = self.is_large = self.can_sum_in_place = False
        self.flagged = None

    def fill(self, scale: float, gradients: Sequence[Tensor | None]) -> None:
        [parameter] = self.parameters
        [gradient] = gradients
        if gradient is None:
            rows = torch.empty(1, 0, dtype=torch.int64, device=parameter.device)
            values = parameter.new_empty(0, *parameter.shape[1:])
            self.flat = torch.sparse_coo_tensor(rows, values, parameter.shape, check_invariants=False)
        else:
            self.flat = scale * (gradient if gradient.is_sparse else gradient.to_sparse(1)).detach()

    def receive(self, total: Tensor) -> None:
        self.flat = total

    def write_back(self, skipped: Container[int]) -> None:
        [parameter] = self.parameters
        if id(parameter) not in skipped:
            was_dense = parameter.grad is not None and not parameter.grad.is_sparse  # it is tied to a dense layer
            parameter.grad = self.flat.to_dense() if was_dense else self.flat


class GradBucket:
    """A bucket as a communication hook sees it, with the methods of torch's class, which Python cannot instantiate."""

    def __init__(self, bucket: Bucket, index: int, is_last: bool) -> None:
        self._buffer = bucket.flat
        self._parameters = bucket.parameters
        self._index = index
        self._is_last = is_last

    def index(self) -> int:
        return self._index

    def is_last(self) -> bool:
        return self._is_last

    def buffer(self) -> Tensor:
        return self._buffer

    def set_buffer(self, buffer: Tensor) -> None:
        self._buffer = buffer

    def parameters(self) -> list[Tensor]:
        return list(self._parameters)

    def gradients(self) -> list[Tensor]:
        if self._buffer.is_sparse:
            return [self._buffer]
        shapes = [torch.Size([*each.shape, 2]) if each.is_complex() else each.shape for each in self._parameters]
        parts = self._buffer.split_with_sizes([shape.numel() for shape in shapes])
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


@functools.cache
def _factor(scale: float, dtype: torch.dtype) -> Tensor:
    """torch takes microseconds to wrap and cast a Python number. Halves are multiplied in float32."""
    return torch.tensor(scale, dtype=torch.promote_types(dtype, torch.float32), device="cpu")


def _gradient_dtype(parameter: Tensor) -> torch.dtype:
    return parameter.grad_dtype or parameter.dtype


def _as_real(flat: Tensor) -> Tensor:
    return torch.view_as_real(flat).flatten() if flat.is_complex() else flat


def _laid_out_like(span: Tensor, parameter: Tensor, order: list[int] | None) -> Tensor:
    return span.view(parameter.shape) if order is None else span.as_strided(parameter.shape, parameter.stride())


def _as_plain(gradient: Tensor) -> Tensor:
    if _torch.is_symbolic_zero(gradient):
        return torch.zeros_like(gradient)
    return gradient.detach().to_dense() if gradient.requires_grad or gradient.is_sparse else gradient


def _as_share(gradient: Tensor, view: Tensor, order: list[int] | None) -> Tensor | None:
    """The gradient's memory with the elements in order, if that holds what a copy in `view` would."""
    if type(gradient) not in ORDINARY or gradient.layout is not torch.strided or not gradient.is_cpu:
        return None
    if gradient.dtype is not view.dtype or gradient.shape != view.shape or lacks_memory(gradient):
        return None
    share = gradient.detach() if gradient.requires_grad else gradient
    share = share if order is None else share.permute(order)
    return share if is_plain(share) else None


def _writable_gradient(parameter: Tensor) -> Tensor:
    gradient = parameter.grad
    if gradient is None or gradient.is_sparse or _torch.is_symbolic_zero(gradient):
        gradient = parameter.grad = torch.empty_like(parameter, dtype=_gradient_dtype(parameter))
    return gradient.detach() if gradient.requires_grad else gradient
