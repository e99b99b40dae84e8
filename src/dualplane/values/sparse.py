"""Turning a sparse tensor into dense rows that can be reduced, and the reduced rows back into its layout.

A position is an index into the flattened sparse dimensions, and a row is the dense part that lies there. torch's
sparse kernels lack many dtypes, so layouts are converted on proxies that hold integers, and rows are moved as bytes.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dualplane import _torch
from dualplane.collectives.reduce.arithmetic import recipe_for

Pattern = tuple[int, NDArray[np.int64]]  # the number of sparse dimensions, and the positions


class SparseLeaf:
    """One rank's sparse tensor. Its positions may repeat."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self.union: Tensor | None = None  # the positions that are reduced, if not all
        sparse_dims = tensor.dim() - tensor.dense_dim()
        self._grid = tensor.shape[:sparse_dims]
        self._row_shape = tensor.shape[sparse_dims:]
        indices, self._rows = _torch.coo_parts(tensor) if tensor.is_sparse else self._decompress()
        self._positions = (indices * _strides_of(self._grid, indices)).sum(0)

    def pattern(self) -> Pattern:
        return len(self._grid), self._positions.cpu().numpy()

    def densify(self, patterns: Sequence[Pattern | None]) -> Tensor:
        """The rows that any rank has, since every op makes zero of zeros. If one is dense (None), the whole tensor."""
        alike = [pattern[1] for pattern in patterns if pattern is not None and pattern[0] == len(self._grid)]
        if len(alike) < len(patterns):
            return self._add_up(self._positions, math.prod(self._grid)).view(self._tensor.shape)
        self.union = union = torch.from_numpy(np.unique(np.concatenate(alike))).to(self._positions.device)
        return self._add_up(torch.searchsorted(union, self._positions), len(union))

    def rebuild(self, rows: Tensor) -> Tensor:
        """The inverse of `densify`."""
        positions = self.union
        if positions is None:
            rows = rows.reshape(math.prod(self._grid), *self._row_shape)
            positions = _bytes_of(rows).any(1).nonzero()[:, 0]
            rows = _take(rows, positions)
        return _coo(positions, rows, self._grid) if self._tensor.is_sparse else self._compress(positions, rows)

    def _add_up(self, places: Tensor, count: int) -> Tensor:
        """`count` rows, each the sum of this tensor's rows at that place."""
        recipe = recipe_for(self._rows.dtype, "sum", False, wraps=True)
        width = math.prod(self._row_shape) * (2 if recipe.in_pairs else 1)
        wide = recipe.widen(_bytes_of(self._rows).view(-1).view(recipe.dtype), None).view(len(places), width)
        total = wide.new_zeros((count, width)).index_add_(0, places, wide)
        return recipe.narrow(total.view(-1)).to(recipe.dtype).view(count, *self._row_shape)

    def _decompress(self) -> tuple[Tensor, Tensor]:
        """The indices and rows of a tensor in a compressed layout."""
        tensor = self._tensor
        values = tensor.values()
        stored = values.shape[: values.dim() - len(self._row_shape)]
        numbers = torch.arange(math.prod(stored), device=tensor.device).view(stored)
        proxy = _compressed(_torch.compressed_indices(tensor), numbers, self._grid, tensor.layout)
        indices, order = _torch.coo_parts(proxy.to_sparse_coo())
        return indices, _take(values.reshape(numbers.numel(), *self._row_shape), order)

    def _compress(self, positions: Tensor, rows: Tensor) -> Tensor:
        """The matrices of a batch must store equally many rows, so each stores all the cells that any of them has."""
        like = self._tensor
        batch = self._grid[:-2]
        matrix = self._grid[-2:]
        cells = (positions % max(math.prod(matrix), 1)).unique()
        proxy = _coo(cells, cells + 1, matrix).to_sparse(layout=like.layout, blocksize=format_of(like)[1])
        stored = proxy.values().reshape(-1) - 1  # the cell of each stored row, or -1 where it only fills a block
        firsts = torch.arange(math.prod(batch), device=like.device)[:, None] * math.prod(matrix)
        wanted = torch.where(stored < 0, -1, firsts + stored).view(-1)
        values = _look_up(wanted, positions, rows).view(*batch, *proxy.values().shape, *self._row_shape)
        index_dtype = _torch.compressed_indices(like)[0].dtype
        indices = [index.to(index_dtype).repeat(*batch, 1) for index in _torch.compressed_indices(proxy)]
        return _compressed(indices, values, like.shape, like.layout)


def format_of(tensor: Tensor) -> tuple[int, tuple[int, ...] | None]:
    """What two tensors of one sparse layout and shape can differ in: the dense dimensions, and the block size."""
    if tensor.layout not in (torch.sparse_bsr, torch.sparse_bsc):
        return tensor.dense_dim(), None
    stored = tensor.values().shape[: tensor.values().dim() - tensor.dense_dim()]
    return tensor.dense_dim(), tuple(stored[-2:])


@torch.no_grad()
def overwrite(target: Tensor, result: Tensor) -> None:
    if not target.is_sparse:
        target.resize_as_sparse_(result)
    target.copy_(result)


def _strides_of(grid: Sequence[int], like: Tensor) -> Tensor:
    """As a column."""
    strides = [max(math.prod(grid[dim + 1 :]), 1) for dim in range(len(grid))]
    return torch.tensor(strides, dtype=torch.int64, device=like.device)[:, None]


def _coo(positions: Tensor, rows: Tensor, grid: Sequence[int]) -> Tensor:
    """`positions` are sorted and distinct."""
    sizes = torch.tensor([max(size, 1) for size in grid], dtype=torch.int64, device=rows.device)[:, None]
    indices = positions // _strides_of(grid, positions) % sizes
    return torch.sparse_coo_tensor(indices, rows, (*grid, *rows.shape[1:]), is_coalesced=True, check_invariants=False)


def _compressed(indices: Sequence[Tensor], values: Tensor, shape: torch.Size, layout: torch.layout) -> Tensor:
    major, minor = indices
    return torch.sparse_compressed_tensor(
        major, minor, values, shape, layout=layout, device=values.device, check_invariants=False
    )


def _look_up(wanted: Tensor, positions: Tensor, rows: Tensor) -> Tensor:
    """The row at each wanted position, or zeros where the sorted `positions` lack it."""
    padded = rows.new_empty((len(rows) + 1, *rows.shape[1:]))
    _bytes_of(padded)[:-1] = _bytes_of(rows)
    _bytes_of(padded)[-1] = 0
    slots = torch.where(torch.isin(wanted, positions), torch.searchsorted(positions, wanted), len(rows))
    return _take(padded, slots)


def _take(rows: Tensor, order: Tensor) -> Tensor:
    taken = rows.new_empty((len(order), *rows.shape[1:]))
    torch.index_select(_bytes_of(rows), 0, order, out=_bytes_of(taken))
    return taken


def _bytes_of(rows: Tensor) -> Tensor:
    """Each row's bytes. It is a view if the rows are contiguous."""
    flat = rows.resolve_conj().resolve_neg().contiguous()
    width = math.prod(rows.shape[1:]) * rows.itemsize
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).view(len(rows), width)
