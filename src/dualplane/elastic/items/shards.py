"""DTensors: taking their shards out of a state, and making new ones from whichever shards were saved."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dualplane import _torch
from dualplane.codec import flatten
from dualplane.codec.specs import DTYPE_NAMES
from dualplane.elastic.snapshot import HOST_CODEC, CommitPart, Entry, Record, Sharded
from dualplane.errors import EncodeError
from dualplane.memory.chunks import copy_across
from dualplane.memory.strides import wraps_others

Index = tuple[int, ...]
Key = tuple[str, str]  # A sharded tensor's item and path.
Pieces = dict[tuple[str, str, Index], Tensor]  # By item, path, and where in the whole tensor the piece starts.
Held = dict[tuple[str, str, Index], tuple[Tensor, list[int]]]  # Each with the ranks that have it too.


class Box(NamedTuple):
    """A rectangular region of a tensor."""

    offset: Index
    size: Index

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Box:
        return cls((0,) * len(shape), tuple(shape))

    @property
    def volume(self) -> int:
        return math.prod(self.size)

    def overlap(self, other: Box) -> Box | None:
        starts = tuple(map(max, self.offset, other.offset))
        stops = (min(a + m, b + n) for a, m, b, n in zip(*self, *other, strict=True))
        size = tuple(stop - start for start, stop in zip(starts, stops, strict=True))
        return Box(starts, size) if all(length > 0 for length in size) else None

    def within(self, tensor: Tensor, origin: Index) -> Tensor:
        """This region of a tensor that itself starts at `origin`."""
        return tensor[tuple(slice(a - b, a - b + n) for a, b, n in zip(self.offset, origin, self.size, strict=True))]


Catalog = dict[Key, list[Box]]  # The regions of each sharded tensor that a rank holds.


class Geometry(NamedTuple):
    """The spread of a DTensor over its mesh. Without a mesh, the tensor is an ordinary whole one."""

    shape: Index
    mesh: Any = None
    placements: tuple[Any, ...] = ()

    @classmethod
    def of(cls, tensor: Any) -> Geometry:
        return cls(tuple(tensor.shape), tensor.device_mesh, tuple(tensor.placements))

    @classmethod
    def as_saved(cls, mesh: Any, saved: Sharded) -> Geometry:
        from torch.distributed.tensor import Replicate, Shard

        cuts = saved.placements if len(saved.placements) == mesh.ndim else (None,) * mesh.ndim
        return cls(saved.shape, mesh, tuple(Replicate() if dim is None else Shard(dim) for dim in cuts))

    @property
    @functools.lru_cache(maxsize=4096)  # noqa: B019 (keyed by value, and bounded)
    def box(self) -> Box:
        if self.mesh is None:
            return Box.whole(self.shape)
        return Box.whole((0,) * len(self.shape)) if self.mesh.get_coordinate() is None else Box(*_torch.box_of(*self))

    def wrap(self, local: Tensor) -> Tensor:
        if self.mesh is None:
            return local
        from torch.distributed.tensor import DTensor

        stride = torch.empty(self.shape, device="meta").stride()
        return DTensor.from_local(
            local, self.mesh, self.placements, run_check=False, shape=torch.Size(self.shape), stride=stride
        )


def are_in_use() -> bool:
    """Whether this process can have a DTensor. Their module is too slow to import just to look."""
    return "torch.distributed.tensor" in sys.modules


def is_dtensor(value: Any) -> bool:
    return are_in_use() and isinstance(value, sys.modules["torch.distributed.tensor"].DTensor)


def dtensors_in(state: Any) -> list[Any]:
    return list(filter(is_dtensor, flatten(state).leaves))


def label_of(entry: Entry) -> str:
    """The name under which a record's shards are kept."""
    return entry.name if entry.stage is None else f"{entry.name}@{entry.stage}"


def lowest_rank(tensors: Iterable[Any]) -> int | None:
    """The lowest rank in the meshes of the DTensors, if there are any."""
    return min(map(_lowest_in, {one.device_mesh for one in tensors if is_dtensor(one)}), default=None)


def extract(label: str, state: Any, rank: int, device: torch.device | None) -> tuple[Any, tuple[Sharded, ...], Held]:
    """The state with None for each DTensor, what those were, and this rank's shards.

    A plain tensor that is on `device`, and no scalar, is taken for one shard.
    """
    tree = flatten(state)
    leaves = list(tree.leaves)
    found = []
    held: Held = {}
    for index, path in enumerate(tree.paths()):
        tensor = leaves[index]
        if is_dtensor(tensor):
            geometry = Geometry.of(tensor)
            local = _torch.local_shard(tensor)
        elif type(tensor) is Tensor and tensor.device == device and tensor.dim() and tensor.layout is torch.strided:
            geometry = Geometry(tuple(tensor.shape))
            local = tensor
        else:
            continue
        _require_plain_shard(path, geometry, local)
        cuts = tuple(getattr(placement, "dim", None) for placement in geometry.placements)
        found.append(Sharded(path, DTYPE_NAMES[tensor.dtype], geometry.shape, cuts))
        leaves[index] = None
        if local.numel():
            held[label, path, geometry.box.offset] = local, _holders_of(geometry.mesh, cuts, rank) if cuts else []
    return tree.rebuild(leaves), tuple(found), held


def _require_plain_shard(path: str, geometry: Geometry, local: Tensor) -> None:
    if any(placement.is_partial() for placement in geometry.placements):
        raise EncodeError(f"{path} is a DTensor with a pending reduction. Redistribute it to Shard or Replicate.")
    if local.numel() and local.shape != geometry.box.size:
        raise EncodeError(f"{path} is a DTensor whose shard is not one box. Redistribute it to plain Shards.")
    if wraps_others(type(local)):
        raise EncodeError(f"{path} is a DTensor of {type(local).__name__}s, which cannot be cut. Keep plain tensors.")


def pieces_of(parts: Iterable[CommitPart]) -> Pieces:
    pieces: Pieces = {}
    for part in parts:
        for record in part.records:
            pieces.update(HOST_CODEC.join(record.entry.skeleton, record.tensors))
    return pieces


def by_tensor(pieces: Pieces) -> dict[Key, dict[Box, Tensor]]:
    tensors: dict[Key, dict[Box, Tensor]] = {}
    for (name, path, offset), piece in pieces.items():
        tensors.setdefault((name, path), {})[Box(offset, tuple(piece.shape))] = piece
    return tensors


def catalog_of(pieces: Pieces) -> Catalog:
    return {key: list(boxes) for key, boxes in by_tensor(pieces).items()}


def elements_in(catalogs: Sequence[Catalog]) -> int:
    """How many elements the catalogs cover together. One commit's boxes are either the same or disjoint."""
    return sum(box.volume for _, box in {(key, box) for one in catalogs for key in one for box in one[key]})


def sharded_sizes(records: Sequence[Record]) -> dict[Key, int]:
    """How many elements the shards of each of these records' tensors should cover."""
    return {(label_of(entry), saved.path): math.prod(saved.shape) for entry, _, _ in records for saved in entry.sharded}


def paste(target: Tensor, box: Box, pieces: Iterable[tuple[Box, Tensor]]) -> Tensor:
    """Fill `target`, which stands for `box`, from the pieces that overlap it."""
    for source, piece in pieces:
        if (common := box.overlap(source)) is not None:
            copy_across(common.within(target, box.offset), common.within(piece, source.offset))
    return target


def replace(state: Any, tensors: dict[str, Tensor]) -> Any:
    """The state with these tensors at their paths."""
    if not tensors:
        return state
    tree = flatten(state)
    paths = tree.paths()
    if not tensors.keys() <= set(paths):
        raise ValueError(f"it has no place for the shards of {min(tensors.keys() - set(paths))}")
    return tree.rebuild([tensors.get(path, leaf) for path, leaf in zip(paths, tree.leaves, strict=True)])


@functools.lru_cache(maxsize=64)
def _lowest_in(mesh: Any) -> int:
    return int(mesh.mesh.min())


@functools.lru_cache(maxsize=64)
def _holders_of(mesh: Any, cuts: tuple[int | None, ...], rank: int) -> list[int]:
    """The ranks that hold the same shard as this one, where the mesh numbers ranks as the context does."""
    coordinate = mesh.get_coordinate()
    if int(mesh.mesh[tuple(coordinate)]) != rank or mesh.size() != torch.distributed.get_world_size():
        return []
    place = tuple(slice(None) if dim is None else at for at, dim in zip(coordinate, cuts, strict=True))
    return list(mesh.mesh[place].flatten().tolist())
