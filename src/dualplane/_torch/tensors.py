"""The insides of tensors, copies of many at once, and the classes that torch's pytree knows."""

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

_HALVES = (torch.float16, torch.bfloat16)
BATCHED_DTYPES = {*_HALVES, torch.float32, torch.float64, torch.uint8, torch.int16, torch.int32, torch.int64}
# The classes registered with torch's pytree, each with its `flatten_fn` and `unflatten_fn`.
PYTREE_NODES: Mapping[Any, Any] = torch.utils._pytree.SUPPORTED_NODES

implementation_id: Callable[[torch.Tensor], int] = operator.attrgetter("_cdata")  # `swap_tensors` changes it
# Some gradients, such as that of `sgn`, are zeros that take no memory.
is_symbolic_zero: Callable[[torch.Tensor], bool] = torch.Tensor._is_zerotensor
# A DTensor's `to_local` without its autograd node, which costs ten times as much.
local_shard: Callable[[Any], torch.Tensor] = operator.attrgetter("_local_tensor")
# Tells autograd of writes that bypass torch. It passes over inference tensors.
increment_versions: Callable[[Iterable[torch.Tensor]], None] = torch._C._increment_version
# Consecutive views of a flat tensor, shaped like the others.
views_like: Callable[[torch.Tensor, list[torch.Tensor]], Any] = torch._utils._unflatten_dense_tensors
# `torch.empty_strided(shape, strides, dtype)` on the CPU, without the dispatcher, which costs more than the rest.
empty_on_cpu: Callable[..., torch.Tensor] = vars(torch._C._dynamo.guards)["_empty_strided_cpu"]


def versions(tensors: Iterable[torch.Tensor | None]) -> list[int]:
    """How often each tensor has been written in place. Inference tensors keep no count."""
    return [0 if tensor is None or tensor.is_inference() else tensor._version for tensor in tensors]


def plain_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Dense tensors, with no conj or neg bit, that lie in a tensor's memory."""
    if tensor._is_zerotensor():
        return []
    if tensor.layout is torch.strided:
        plain = tensor.conj() if tensor.is_conj() else tensor
        return [torch._neg_view(plain) if plain.is_neg() else plain]
    *indices, values = coo_parts(tensor) if tensor.is_sparse else (*compressed_indices(tensor), tensor.values())
    return [*indices, *plain_parts(values)]


def awaited(tensor: Any) -> Any:
    """`tensor`, or if it is the pending result of a functional collective, the finished tensor inside it."""
    if type(tensor).__name__ == "AsyncCollectiveTensor":  # Its module differs between releases.
        tensor = tensor.trigger_wait()
    return tensor


def coo_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and the values of a COO tensor, coalesced or not."""
    return tensor._indices(), tensor._values()


def compressed_indices(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The offsets and the indices of a tensor in any of the other sparse layouts."""
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices()
    return tensor.ccol_indices(), tensor.row_indices()


def box_of(shape: Iterable[int], mesh: Any, placements: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Where this rank's shard of a DTensor would start, and its size, as torch's own checkpoints reckon them."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    size, offset = compute_local_shape_and_global_offset(torch.Size(shape), mesh, placements)
    return tuple(offset), tuple(size)


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """Copy many tensors of one dtype bit for bit, with few kernels where torch has them."""
    if targets[0].dtype not in BATCHED_DTYPES or any(tensor.is_neg() for tensor in (*targets, *sources)):
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
        return
    if targets[0].dtype in _HALVES:  # CUDA's kernel goes through float32, which alters NaNs
        targets, sources = ([tensor.view(torch.int16) for tensor in tensors] for tensors in (targets, sources))
    torch._foreach_copy_(targets, sources)


def copy_values(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """As `copy_each`, but a NaN may come out as another NaN, which saves a look at each tensor."""
    (copy_each if targets[0].is_complex() else torch._foreach_copy_)(targets, sources)


def copy_unnoticed(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """Copy in place, without autograd taking the targets that it has saved for changed."""
    kinds: dict[object, tuple[list[torch.Tensor], list[torch.Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        kind = kinds.setdefault((target.dtype, target.device), ([], []))
        kind[0].append(target)
        kind[1].append(source)
    with torch.no_grad(), torch.autograd._unsafe_preserve_version_counter(tuple(targets)):
        for into, values in kinds.values():
            copy_each(into, values)
