"""Plain datasets and collate functions: those that run none of the program's code, and so draw no random numbers."""

from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset, default_collate, get_worker_info

from dualplane.errors import ignoring

# Exact types throughout, since a subclass may do anything.
_SEQUENCES = (list, tuple, range, torch.Tensor, np.ndarray, np.memmap)
_COLLATORS = (default_collate, list, tuple, torch.stack, torch.cat, torch.tensor, np.stack, np.array)


def is_plain(dataset: Any) -> bool:
    if type(dataset) is Subset:
        return type(dataset.indices) in _SEQUENCES and is_plain(dataset.dataset)
    if type(dataset) is TensorDataset:
        return set(map(type, dataset.tensors)) == {torch.Tensor}
    return type(dataset) in _SEQUENCES


def is_plain_collate(function: Any) -> bool:
    """Whether it is one of the libraries' own, or names nothing but its argument, as `lambda samples: samples` does."""
    if type(function) is not FunctionType or function is default_collate:
        return any(function is known for known in _COLLATORS)
    code = function.__code__
    has_reach = code.co_names or code.co_freevars or function.__defaults__ or function.__kwdefaults__
    return not has_reach and CodeType not in map(type, code.co_consts)


def gather(dataset: Any, indices: list[Any]) -> torch.Tensor | list[torch.Tensor] | None:
    """What `default_collate` makes of these samples of a plain dataset. None unless that is made of tensors."""
    if type(dataset) is Subset:
        return gather(dataset.dataset, [dataset.indices[index] for index in indices])
    if type(dataset) is TensorDataset:
        return [_rows(tensor, indices) for tensor in dataset.tensors]
    return _rows(dataset, indices) if type(dataset) is torch.Tensor else None


def _rows(tensor: torch.Tensor, indices: list[Any]) -> torch.Tensor:
    # Stacking keeps a channels-last layout, and in a worker it writes straight to shared memory.
    if tensor.is_cpu and not tensor.requires_grad and get_worker_info() is None:
        # What index_select refuses, such as a negative index or a rare dtype, plain indexing takes or explains.
        with ignoring(RuntimeError, IndexError, TypeError, ValueError):
            if tensor.is_contiguous():
                return tensor.index_select(0, torch.from_numpy(np.array(indices)))
    stacked: torch.Tensor = default_collate([tensor[index] for index in indices])
    return stacked
