"""The tensors of a torch.distributed call: which are fit for it, how they are cut, and how errors describe them."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from dualplane import _torch
from dualplane.collectives.reduce.arithmetic import is_ordinary
from dualplane.errors import EncodeError, MismatchError
from dualplane.memory.chunks import copy_tensor
from dualplane.memory.overlaps import is_same_view, overlapping
from dualplane.memory.strides import ORDINARY, lacks_memory, overlaps_itself, wraps_others

Parts = Tensor | list[Tensor]  # one tensor for each rank, or one that holds them all along its first dimension


def alias(operand: Any) -> Any:
    """A tensor's memory, or those of a list, without autograd's count of writes. torch's backends add none to it."""
    if type(operand) not in ORDINARY:
        if not isinstance(operand, Tensor):
            return list(map(alias, operand))
        operand = _torch.awaited(operand)
        if wraps_others(type(operand)):
            return operand
        operand = operand.as_subclass(Tensor)
    return operand if operand.is_sparse else operand.data


def flatten(operands: Iterable[Parts]) -> list[Tensor]:
    return [tensor for parts in operands for tensor in ([parts] if isinstance(parts, Tensor) else parts)]


def check_readable(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if not is_ordinary(tensor) or tensor.layout is not torch.strided:
            raise EncodeError(
                f"this call takes dense tensors, and not a {type(tensor).__name__} of {tensor.dtype} with the layout "
                f"{tensor.layout}. Pass its to_local(), to_dense() or dequantize(), or use an object collective."
            )
        if tensor.is_meta or lacks_memory(tensor):
            raise EncodeError("a tensor has no memory: it is on the meta device, or its storage was freed.")


def check_writable(tensors: Sequence[Tensor]) -> None:
    check_readable(tensors)
    if any(not tensor.is_contiguous() and overlaps_itself(tensor) for tensor in tensors):
        raise MismatchError("the result cannot be written to an expanded tensor. Pass a .contiguous() one.")


def form(tensor: Tensor, count: object = None) -> str:
    """All that ranks must agree on, as `6 x float32`. Shapes may differ: elements go in row-major order."""
    return f"{tensor.numel() if count is None else count} x {str(tensor.dtype).removeprefix('torch.')}"


def form_of_parts(parts: Parts, own: Tensor, rank: int, size: int, is_even: bool = False) -> str:
    """The form of each rank's part, once it is checked that there is one each, and that `own` is like this rank's."""
    if isinstance(parts, Tensor):
        if parts.dtype is not own.dtype or parts.numel() != size * own.numel():
            raise MismatchError(f"{size} parts of {form(own)} do not make a tensor of {form(parts)}.")
        if not parts.is_contiguous() and len(parts) % size:
            raise MismatchError(f"a strided tensor of {len(parts)} rows has no {size} parts. Pass a .contiguous() one.")
        return form(own)
    check_one_each(parts, own.dtype, size)
    counts = [part.numel() for part in parts]
    if any(count != own.numel() for count in (counts if is_even else [counts[rank]])):
        raise MismatchError(f"the list's tensors have {counts} elements, but this rank's own has {own.numel()}.")
    return form(own) if len(set(counts)) == 1 else form(own, counts)


def check_one_each(parts: Sequence[Tensor], dtype: torch.dtype, size: int) -> None:
    if len(parts) != size:
        raise MismatchError(f"the list has {len(parts)} tensors. It needs one for each of the group's {size} ranks.")
    if odd := next((part.dtype for part in parts if part.dtype is not dtype), None):
        raise MismatchError(f"the call's tensors need one dtype, but it has {dtype} and {odd}.")


def cut(parts: Parts, size: int) -> Sequence[Tensor]:
    if not isinstance(parts, Tensor):
        return parts
    return parts.view(size, parts.numel() // size).unbind() if parts.is_contiguous() else parts.tensor_split(size)


def set_apart(inputs: Sequence[Tensor], outputs: Sequence[Tensor], kept: Iterable[tuple[int, int]]) -> list[Tensor]:
    """`inputs`, with a copy of each that an output lies on. `kept` pairs inputs with the outputs that they may be."""
    safe = list(inputs)
    harmless = {(source, target) for source, target in kept if is_same_view(inputs[source], outputs[target])}
    for first, second in overlapping(dict(enumerate([*inputs, *outputs]))):
        if first >= len(inputs):
            raise MismatchError(
                "two of the output tensors share memory, as in `[tensor] * n`, so one result would overwrite another. "
                "Give each its own, as in `[torch.empty_like(tensor) for _ in range(n)]`."
            )
        if second >= len(inputs) and (first, second - len(inputs)) not in harmless and safe[first] is inputs[first]:
            safe[first] = inputs[first].clone()
    return safe


def copy_elements(source: Tensor, target: Tensor) -> None:
    """Between tensors with as many elements, which are the same view or lie apart."""
    if source.numel() and not is_same_view(source, target):
        copy_tensor(source.reshape(target.shape), target)
