"""Thousands of samples from a worker in one message. torch would give each tensor a shared-memory file of its own."""

import copyreg
import io
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

_SHARED_BYTES = 256 << 10  # Less than this is quicker through the worker's pipe.

Packed = tuple[bytes, list[Any]]  # a pickle, and the arrays that it refers to, stacked by dtype and shape


def pack(value: Any) -> Packed:
    stacks: dict[tuple[Any, ...], tuple[int, list[Any]]] = {}

    def set_aside(array: Any) -> Any:
        key = array.dtype, array.shape
        if key not in stacks:
            stacks[key] = len(stacks), []
        number, rows = stacks[key]
        rows.append(array)
        return _row, (number, len(rows) - 1)

    def reduce_tensor(tensor: torch.Tensor) -> Any:
        is_dense = tensor.is_cpu and tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
        is_plain = is_dense and not tensor.requires_grad and not vars(tensor)
        return set_aside(tensor) if is_plain else tensor.__reduce_ex__(pickle.DEFAULT_PROTOCOL)

    def reduce_array(array: Any) -> Any:
        is_plain = array.ndim and array.dtype.kind in "biufc" and array.dtype.isnative
        return set_aside(array) if is_plain else array.__reduce__()

    reducers: dict[type, Any] = {torch.Tensor: reduce_tensor, np.ndarray: reduce_array, np.memmap: reduce_array}
    file = io.BytesIO()
    pickler = ForkingPickler(file)
    pickler.dispatch_table = {**copyreg.dispatch_table, **reducers}
    pickler.dump(value)
    return file.getvalue(), [_stack(rows) for _, rows in stacks.values()]


def unpack(packed: Packed) -> Any:
    data, stacks = packed
    return _RowUnpickler(data, list(map(_unstack, stacks))).load()


class _RowUnpickler(pickle.Unpickler):
    """The unpickler that puts the arrays back."""

    def __init__(self, data: bytes, rows: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._rows = rows

    def find_class(self, module: str, name: str) -> Any:
        rows = self._rows
        if (module, name) == (__name__, _row.__name__):
            return lambda stack, row: rows[stack][row]
        return super().find_class(module, name)


def _row(stack: int, row: int) -> Any:
    raise AssertionError("only a name in a pickle, which _RowUnpickler resolves")


def _stack(rows: list[Any]) -> Any:
    first = rows[0]
    if first.nbytes * len(rows) >= _SHARED_BYTES:
        if isinstance(first, torch.Tensor):
            return "shared tensors", default_collate(rows)  # in a worker, it stacks into shared memory
        shared = torch.empty(first.nbytes * len(rows), dtype=torch.uint8).share_memory_()
        np.stack(rows, out=shared.numpy().view(first.dtype).reshape(len(rows), *first.shape))
        return "shared arrays", shared, first.dtype, (len(rows), *first.shape)
    if isinstance(first, torch.Tensor):
        stacked = torch.stack(rows)
        return "tensors", stacked.reshape(-1).view(torch.uint8).numpy(), stacked.dtype, tuple(stacked.shape)
    return "arrays", np.array(rows)


def _unstack(stack: Any) -> Any:
    match stack:
        case "shared tensors", tensor:
            return tensor.unbind()
        case "shared arrays", shared, dtype, shape:
            return list(shared.numpy().view(dtype).reshape(shape))
        case "tensors", data, dtype, shape:
            flat = torch.from_numpy(data).view(dtype) if len(data) else torch.empty(0, dtype=dtype)
            return flat.reshape(shape).unbind()
    return list(stack[1])
