"""The all_reduce of one tensor in place, as DDP makes for each bucket of gradients."""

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
from dualplane.memory.chunks import Chunk
from dualplane.memory.overlaps import mark_written
from dualplane.memory.strides import lacks_memory, overlaps_itself

if TYPE_CHECKING:
    from dualplane.collectives.communicator import Communicator

_ONE_TENSOR = (ReducedValue(b"", 1, None),)


def all_reduce(comm: Communicator, tensor: Tensor, op: Any, into: Sequence[Tensor]) -> Reduction:
    """The steps of `Communicator.all_reduce`."""
    call = f"all_reduce(bucket, op={arithmetic.describe_op(op)})"  # no value's matches it: they are cut differently
    tensor = _torch.awaited(tensor)
    try:
        plan = _plan(tensor, arithmetic.check_op(op), comm.device)
    except (EncodeError, MismatchError) as error:
        raise comm.refuse(call, error) from None
    reduction = _BucketReduction(comm, plan, tensor.detach(), into)
    if reduction.handshake(call):
        leaves = (("value", describe_form((tensor.dtype, tensor.shape, not tensor.is_cpu))),)
        raise comm.explain(comm.compare(comm.executor.report(call, leaves)))
    mark_written([tensor, *into])
    reduction.launch({0: reduction.bucket})
    return reduction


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


class _BucketReduction(Reduction):
    """A reduction of one tensor, whose total may go straight `into` others, end to end."""

    def __init__(self, comm: Communicator, plan: ReductionPlan, bucket: Tensor, into: Sequence[Tensor]) -> None:
        super().__init__(comm, plan, [bucket], None)
        self.bucket = bucket
        self._into = into

    def move(self) -> None:
        if not self.bucket.is_cpu:
            super().move()
        elif self.streamed:
            with torch.inference_mode():
                self._comm.host_reducer.reduce_into(self.streamed[0].recipe, self.bucket, self._into or [self.bucket])
        elif self._into:
            Chunk.joining(self._into).unpack(self.bucket.view(torch.uint8))

    def finish(self) -> Tensor:
        return self.bucket

    def tensors(self) -> Sequence[Tensor]:
        return [self.bucket]
