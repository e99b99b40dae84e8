"""Sparse tensors travel as their dense components. Indices are checked on arrival, as torch's kernels trust them."""

from typing import Any

import torch

from dualplane import _torch
from dualplane.codec.kinds.kind import Parts, tensor_leaf
from dualplane.codec.kinds.tensors import require_own_data
from dualplane.codec.specs import checked_shape

LAYOUTS = {name: getattr(torch, f"sparse_{name}") for name in ("coo", "csr", "csc", "bsr", "bsc")}
_LAYOUT_NAMES = {layout: name for name, layout in LAYOUTS.items()}
_BY_ROW = ("csr", "bsr")
_BLOCKED = ("bsr", "bsc")


def _flatten(tensor: torch.Tensor) -> Parts:
    require_own_data(tensor)
    tensor = tensor.detach()
    layout = _LAYOUT_NAMES[tensor.layout]
    if layout == "coo":
        indices, values = _torch.coo_parts(tensor)
        return [layout, list(tensor.shape), tensor.is_coalesced()], {"indices": indices, "values": values}
    offsets, indices = _torch.compressed_indices(tensor)
    return [layout, list(tensor.shape), False], {"offsets": offsets, "indices": indices, "values": tensor.values()}


def _unflatten(_cls: type, parts: dict[str, Any], layout: str, sizes: list[int], coalesced: bool) -> torch.Tensor:
    shape = checked_shape(sizes)
    if not all(type(part) is torch.Tensor and part.layout is torch.strided for part in parts.values()):
        raise ValueError("its components are not dense tensors")
    indices = parts["indices"]
    values = parts["values"]
    if layout == "coo":
        dimensions, count = indices.shape
        if indices.dtype is not torch.int64 or (coalesced and count > 1 and not dimensions):
            raise ValueError("its indices are malformed")
        return torch.sparse_coo_tensor(
            indices, values, shape, device=values.device, is_coalesced=coalesced, check_invariants=True
        )
    _check_compressed(parts["offsets"], indices, values, shape, layout)
    return torch.sparse_compressed_tensor(
        parts["offsets"], indices, values, shape, layout=LAYOUTS[layout], device=values.device, check_invariants=False
    )


def _check_compressed(
    offsets: torch.Tensor, indices: torch.Tensor, values: torch.Tensor, shape: tuple[int, ...], layout: str
) -> None:
    """torch's own check is no use: on a GPU it fails by a fatal assertion, and it refuses unsorted indices."""
    *batch, count = indices.shape
    rows, columns, *dense = shape[len(batch) :]
    block = values.shape[len(batch) + 1 : len(batch) + 3] if layout in _BLOCKED else ()
    height, width = block or (1, 1)
    grid = (rows // height, columns // width)
    major, minor = grid if layout in _BY_ROW else reversed(grid)
    if (
        (rows % height, columns % width, shape[: len(batch)]) != (0, 0, tuple(batch))
        or offsets.shape != (*batch, major + 1)
        or values.shape != (*batch, count, *block, *dense)
        or {offsets.dtype, indices.dtype} not in ({torch.int32}, {torch.int64})
    ):
        raise ValueError(f"its components do not fit the shape {shape}")
    ordered = (offsets[..., 0] == 0).all() & (offsets[..., -1] == count).all()
    ordered &= (offsets[..., 1:] >= offsets[..., :-1]).all()
    if not ordered or (indices.numel() and not 0 <= int(indices.min()) <= int(indices.max()) < minor):
        raise ValueError(f"its indices lie outside the shape {shape}")


SPARSE = tensor_leaf(62, _flatten, _unflatten, (str, list, bool), types=(torch.Tensor,))

KINDS = (SPARSE,)
