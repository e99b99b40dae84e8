"""How a strided tensor lies in memory, and what that says about reading and writing it."""

from typing import Any

import torch
from torch import Tensor

ORDINARY = (Tensor, torch.nn.Parameter)


def lacks_memory(tensor: Tensor) -> bool:
    """Whether it has elements and no address for them: its storage was freed, or it is one of autograd's zeros."""
    return (
        tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize
        and tensor.numel() > 0
        and not wraps_others(type(tensor))
    )


def wraps_others(cls: Any) -> bool:
    """Whether this tensor subclass keeps its data in other tensors, as DTensor does."""
    return cls.__torch_dispatch__ is not Tensor.__torch_dispatch__


def overlaps_itself(tensor: Tensor) -> bool:
    """Whether some dimension steps into the span of the finer ones."""
    span = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < span:
            return tensor.numel() > 0
        span += stride * (size - 1)
    return False


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one run of memory, each in a place of its own, in whatever order."""
    return tensor.is_contiguous() or dense_order(tensor) is not None


def can_hold(old: Tensor, new: Tensor) -> bool:
    """Whether `old` has a writable place of its own for each element of `new`, on whatever device."""
    return (
        old.layout == new.layout == torch.strided
        and (old.dtype, old.shape) == (new.dtype, new.shape)
        and not old.is_inference()
        and (old.is_contiguous() or not overlaps_itself(old))
        and not lacks_memory(old)
    )


def dense_order(tensor: Tensor) -> list[int] | None:
    """The permutation that makes `tensor` contiguous. None if it needs none, or if there is none."""
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return order if not tensor.is_contiguous() and tensor.permute(order).is_contiguous() else None
