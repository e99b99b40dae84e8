"""Reductions of plain tensors in place, as DDP makes for each bucket of gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dualplane import _torch
from dualplane.collectives.reduce import arithmetic
from dualplane.collectives.reduce.plans import ReducedValue, ReductionPlan, describe_form, plan_for
from dualplane.collectives.reduce.reduction import Reduction
from dualplane.errors import EncodeError, MismatchError, raise_if_interruption
from dualplane.memory.overlaps import mark_written
from dualplane.memory.strides import lacks_memory, overlaps_itself

if TYPE_CHECKING:
    from dualplane.collectives.communicator import Communicator

_ONE_TENSOR = (ReducedValue(b"", 1, None),)


def all_reduce(comm: Communicator, tensor: Tensor, op: Any) -> Reduction:
    """The steps of `Communicator.all_reduce`."""
    call = f"all_reduce(bucket, op={arithmetic.describe_op(op)})"  # no value's matches it: they are cut differently
    tensor = _torch.awaited(tensor)
    try:
        plan = _plan(tensor, arithmetic.check_op(op), comm.device)
    except (EncodeError, MismatchError) as error:
        raise comm.refuse(call, error) from None
    return _InPlace(comm, plan, [tensor.detach()], None).start(call)


def sum_scaled(comm: Communicator, tensors: Sequence[Tensor], scale: float) -> Reduction:
    """The steps of `Communicator.sum_scaled`."""
    forms = tuple((tensor.dtype, (tensor.numel(),), False) for tensor in tensors)
    plan = plan_for((ReducedValue(b"", len(tensors), None),), forms, "sum", True, ())
    return _InPlace(comm, plan, tensors, scale).start(f'all_reduce(bucket, op="sum", scale={scale})')


def _plan(tensor: Tensor, op: str, device: torch.device) -> ReductionPlan:
    is_dense = arithmetic.is_ordinary(tensor) and tensor.layout is torch.strided and not lacks_memory(tensor)
    if not is_dense or not (tensor.is_cpu or tensor.device == device):
        raise EncodeError(f"only a dense tensor on the CPU or on {device} is reduced in place. Use ctx.all_reduce.")
    if not tensor.is_contiguous() and overlaps_itself(tensor):
        raise MismatchError("the elements of an expanded tensor share memory. Reduce a .contiguous() one.")
    try:
        plan = plan_for(_ONE_TENSOR, ((tensor.dtype, tensor.shape, not tensor.is_cpu),), op, False, (0,))
    except ValueError as error:
        raise_if_interruption(error)
        raise EncodeError(f"the tensor cannot be reduced: {error}.") from None
    result = plan.groups[0].recipe.result
    if result is not tensor.dtype:
        raise MismatchError(f"the {op} of {tensor.dtype} is {result}, so it cannot be made in place. Convert it first.")
    return plan


class _InPlace(Reduction):
    """A reduction of tensors of one dtype and device into themselves, with a scale that all ranks have, or none."""

    def start(self, call: str) -> Reduction:
        tensors = self._leaves
        if self.handshake(call):
            forms = (describe_form((tensor.dtype, tensor.shape, not tensor.is_cpu)) for tensor in tensors)
            names = ["value"] if len(tensors) == 1 else [f"value[{index}]" for index in range(len(tensors))]
            report = self._comm.executor.report(call, tuple(zip(names, forms, strict=True)))
            raise self._comm.explain(self._comm.compare(report))
        mark_written(tensors)
        self.launch(dict(enumerate(tensors)))
        return self

    def move(self) -> None:
        if self.streamed:
            with torch.inference_mode():
                self._comm.host_reducer.reduce_in_place(self.streamed[0].recipe, self._leaves, self._scale)

    def finish(self) -> Any:
        return self._leaves[0]

    def tensors(self) -> Sequence[Tensor]:
        return self._leaves
