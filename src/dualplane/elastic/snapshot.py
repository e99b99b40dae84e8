"""What a commit is made of, wherever it lies.

A commit has one *whole* part, which holds every replica and every rank's per-rank values, and, with DTensors, one
*shards* part for each rank.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import torch
import xxhash
from torch import Tensor

from dualplane.codec import Codec, Placement, Spec
from dualplane.codec.skeleton import is_outdated
from dualplane.memory import pages
from dualplane.memory.chunks import copy_across, is_plain

T = TypeVar("T")

ALIGNMENT = 64
VARIES = "varies"  # Ranks were found to have different values.
PARTITION = "partition"  # Each rank has a share of one optimizer's state.
HOST_CODEC = Codec(Placement(torch.device("cpu")))


class Commit(NamedTuple):
    """One point to return to. Newer commits sort higher."""

    number: int
    time: float  # Later than that of the commit which it follows, whatever the hosts' clocks say.
    id: str  # Numbers recur after a restart from older state; ids never do.
    world_size: int
    name: str | None = None  # The named checkpoint that `save` made it for.


@dataclass(frozen=True)
class SyncReport:
    """The result of `sync`: this rank's source, its commit, and the tensor bytes that it sent and received."""

    source: Literal["fresh", "peer", "memory", "disk"]
    commits: int
    bytes_moved: int


class Sharded(NamedTuple):
    """A DTensor that was taken out of an item's state, leaving None at `path`."""

    path: str
    dtype: str
    shape: tuple[int, ...]
    placements: tuple[int | None, ...]  # For each dimension of the mesh, the dimension that it cuts.


class Entry(NamedTuple):
    """One item's state, less its tensors."""

    name: str
    rank: int | None = None  # None for a replica.
    kind: str = "value"
    fit: str = ""  # What the item looked like, for kinds whose state does not tell.
    skeleton: bytes = b""
    sharded: tuple[Sharded, ...] = ()
    spread: str = ""  # Why it has a rank although it was not declared per rank: VARIES or PARTITION.
    common: str = ""  # If it varies: its digest when all ranks last had the same.
    stage: int | None = None  # If it is per rank and has DTensors: the lowest of the ranks that share them.
    moves: str = ""  # Where it holds other objects than it was declared with.

    @classmethod
    def of_row(cls, row: Sequence[Any]) -> Entry:
        """The inverse of `as_row`, whether its sequences have come back as lists or as tuples."""
        sharded = [Sharded(path, dtype, tuple(shape), tuple(cuts)) for path, dtype, shape, cuts in row[5]]
        return tuple.__new__(cls, (*row[:5], tuple(sharded), *row[6:]))

    def as_row(self) -> list[Any]:
        """Its fields as plain data, which travels several times faster."""
        return [*self[:5], [list(one) for one in self.sharded], *self[6:]]


class Record(NamedTuple):
    """One item's state, as the codec split it."""

    entry: Entry
    specs: list[Spec]
    tensors: list[Tensor]

    @classmethod
    def of(cls, entry: Entry, tensors: Iterable[Tensor]) -> Record:
        return cls(entry, HOST_CODEC.specs(entry.skeleton), list(tensors))

    def with_entry(self, **fields: Any) -> Record:
        return Record(self.entry._replace(**fields), self.specs, self.tensors)

    def digest(self, *, host_only: bool = False) -> str:
        """Equal for records of equal values."""
        if not self.specs:
            return xxhash.xxh3_128_hexdigest(self.entry.skeleton)
        pairs = (pair for pair in zip(self.specs, self.tensors, strict=True) if not (host_only and pair[0].on_device))
        return xxhash.xxh3_128_hexdigest(b"".join([self.entry.skeleton, *itertools.starmap(digest, pairs)]))


@dataclass(frozen=True)
class CommitPart:
    """The records that one slot or one file holds: a commit's whole part, or one rank's shards."""

    commit: Commit
    author: int  # The rank whose replicas, or whose shards, these are.
    records: list[Record]
    is_shards: bool = False

    @property
    def specs(self) -> list[Spec]:
        return [spec for record in self.records for spec in record.specs]

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for record in self.records for tensor in record.tensors]

    @property
    def nbytes(self) -> int:
        return sum(spec.nbytes for spec in self.specs)

    @property
    def is_sharded(self) -> bool:
        """Whether the commit that this part belongs to has shards."""
        return self.is_shards or any(record.entry.sharded for record in self.records)

    def private_copy(self) -> CommitPart:
        """The same part in host memory of its own. numpy asks for huge pages, which fault in faster than torch's."""
        *starts, nbytes = itertools.accumulate((aligned(spec.nbytes) for spec in self.specs), initial=0)
        buffer = torch.from_numpy(np.empty(max(nbytes, 1), np.uint8))
        offsets = iter(starts)
        records = []
        for entry, specs, tensors in self.records:
            rooms = [view(buffer, next(offsets), spec) for spec in specs]
            copies = [copy_across(room, tensor.detach()) for room, tensor in zip(rooms, tensors, strict=True)]
            records.append(Record(entry, specs, copies))
        return replace(self, records=records)


def encode(codec: Codec, value: Any, like: Entry | None = None, *, pool: bool = False) -> Record:
    """A value's record. Its tensors are the value's own."""
    skeleton, tensors, specs = codec.split_canonical(value, pool=pool)
    return Record((like or Entry(""))._replace(skeleton=skeleton), specs, tensors)


def rebuild(codec: Codec, record: Record, as_they_are: Collection[int] = ()) -> Any:
    """A record's value, with tensors of its own on their planes, except those whose id is given."""
    tensors = list(record.tensors)
    copies = {
        at: codec.placement.room_for(spec) for at, spec in enumerate(record.specs) if id(tensors[at]) not in as_they_are
    }
    pages.prepare(list(copies.values()))
    for at, copy in copies.items():
        tensors[at] = copy_across(copy, tensors[at].detach())
    return codec.join(record.entry.skeleton, tensors)


def up_to_date(codec: Codec, record: Record) -> Record:
    """The record that this release makes of the same value, whose digest compares with those of later commits."""
    if not is_outdated(record.entry.skeleton):
        return record
    return encode(codec, rebuild(codec, record), record.entry, pool=not record.entry.sharded)


def batches(things: list[T], sizes: Iterable[int], nbytes: int) -> Iterator[list[T]]:
    """Consecutive runs, each of which ends with the thing that brings it to `nbytes`."""
    start = total = 0
    for stop, size in enumerate(sizes, start=1):
        total += size
        if total >= nbytes or stop == len(things):
            yield things[start:stop]
            start = stop
            total = 0


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def view(buffer: Tensor, offset: int, spec: Spec) -> Tensor:
    """The tensor that lies at an offset of a byte buffer."""
    if spec.nbytes == 0:
        return buffer.new_empty(spec.shape, dtype=spec.dtype)
    flat = buffer[offset : offset + spec.nbytes].view(spec.dtype)
    if spec.memory_format == torch.contiguous_format:
        return flat.view(spec.shape)
    return flat.view(spec.shape[0], *spec.shape[2:], spec.shape[1]).movedim(-1, 1)


def raw_bytes(tensor: Tensor) -> memoryview:
    """A tensor's elements in row-major order; a copy only if they do not already lie so on the host."""
    if not (tensor.is_cpu and is_plain(tensor)):
        tensor = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
    # `Tensor.numpy` would stop the storage from ever being resized.
    interface = {"data": (tensor.data_ptr(), False), "shape": (tensor.nbytes,), "typestr": "|u1", "version": 3}
    owner = SimpleNamespace(__array_interface__=interface, tensor=tensor)
    return np.asarray(owner).data if tensor.numel() else memoryview(b"")


def digest(spec: Spec, tensor: Tensor) -> bytes:
    return xxhash.xxh3_128_digest(raw_bytes(spec.row_major(tensor)))
