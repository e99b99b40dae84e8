"""Fingerprints of weights that depend on neither their device nor their sharding, and samples that show most writes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import xxhash
from torch import Tensor
from torch.nn.parameter import is_lazy

from dualplane import _torch, accelerator
from dualplane.codec import describe
from dualplane.elastic.items import shards
from dualplane.elastic.snapshot import raw_bytes
from dualplane.memory.addresses import MEMORY
from dualplane.memory.strides import ORDINARY, is_dense, lacks_memory, wraps_others

ShardHash = tuple[str, str, int]  # The whole tensor's dtype and shape, the region that a rank has, and that one's sum.

_INTEGERS = {1: torch.uint8, 2: torch.int16}  # By an element's size. Larger ones are read as int32.
_HOST_ELEMENTS = 1 << 18  # Hashed at a time, each of which takes 16 bytes meanwhile.
_DEVICE_ELEMENTS = 1 << 22
_RUN_BYTES = 64  # A sample is three such runs: at a tensor's start, middle and end.
_MULTIPLIERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D)


def parts_of(value: Any) -> list[Tensor]:
    """The strided tensors that hold this rank's elements of a tensor. Empty if there is no telling."""
    if not isinstance(value, Tensor) or (type(value) not in ORDINARY and is_lazy(value)):
        return []
    if shards.is_dtensor(value):
        return parts_of(_torch.local_shard(value))
    if type(value) not in ORDINARY and wraps_others(type(value)):
        names = value.__tensor_flatten__()[0] if hasattr(value, "__tensor_flatten__") else ()
        return [part for name in names for part in parts_of(getattr(value, name))]
    if value.is_meta or value.is_nested or value.is_mkldnn:
        return []
    return [value] if value.layout is torch.strided else _torch.plain_parts(value)


def hash_of(value: Any) -> ShardHash | None:
    """The hash of what this rank has of a tensor, or None. The sums of a tensor's shards add up to the whole one's."""
    parts = parts_of(value)
    if not parts or any(map(lacks_memory, parts)):
        return None
    local = value
    box = shards.Box.whole(value.shape)
    if shards.is_dtensor(value):
        local = _torch.local_shard(value)
        box = shards.Geometry.of(value).box
        if any(one.is_partial() for one in value.placements) or (local.numel() and local.shape != box.size):
            return None
    if parts[0] is local:
        total = int(_weighted_sum(local, box.offset))
    else:  # How its parts follow from the elements is its own business.
        sums = [int(_weighted_sum(part, (0,) * part.dim())) for part in parts]
        total = xxhash.xxh3_64_intdigest(repr((box.offset, sums, _scales_of(local))).encode())
    return describe(value), repr(tuple(box)), total


def join_hashes(own: Mapping[str, Any], everyone: Sequence[Mapping[str, Any]]) -> tuple[dict[str, str], set[str]]:
    """The fingerprints of the whole tensors as this rank has them, and the keys of those that ranks disagree on."""
    fingerprints = {}
    differing = set()
    for key, mine in own.items():
        hashes = {theirs.get(key) for theirs in everyone}
        sums = {one[1]: one[2] for one in (*hashes, mine) if one and mine and one[0] == mine[0]}
        if len(sums) < len(hashes):
            differing.add(key)
        if mine:
            fingerprints[key] = f"{mine[0]} #{sum(sums.values()) % 2**64:016x}"
    return fingerprints, differing


def host_runs(tensor: Tensor) -> list[memoryview]:
    """Where a sample of a tensor lies, for as long as the tensor stays in place."""
    if not _can_sample(tensor):
        return []
    start = tensor.data_ptr()
    run = min(_RUN_BYTES, tensor.nbytes)
    last = start + tensor.nbytes - run
    middle = (start + last) // 2
    return [MEMORY[start : start + run], MEMORY[middle : middle + run], MEMORY[last : last + run]]


class DeviceSample:
    """A few elements of each of some tensors, on their way to the host. A group has one device and one dtype."""

    def __init__(self, groups: Iterable[Sequence[Tensor]]) -> None:
        self._copies = []
        for group in groups:
            if runs := [_runs_of(tensor) for tensor in group if _can_sample(tensor)]:
                copy = torch.cat(runs, dim=1).to("cpu", non_blocking=True)
                self._copies.append((copy, accelerator.record_event(group[0].device, for_host=True)))

    def read(self) -> bytes:
        for _, event in self._copies:
            if not accelerator.has_happened(event):
                accelerator.wait_for(event)
        return b"".join([raw_bytes(copy) for copy, _ in self._copies])


def _can_sample(tensor: Tensor) -> bool:
    return is_dense(tensor) and not (tensor.is_quantized or lacks_memory(tensor))


def _runs_of(tensor: Tensor) -> Tensor:
    run = min(_RUN_BYTES // tensor.itemsize, tensor.numel())
    return _plain(tensor).as_strided((3, run), ((tensor.numel() - run) // 2, 1))


def _plain(tensor: Tensor) -> Tensor:
    return tensor if type(tensor) in ORDINARY else tensor.as_subclass(Tensor)


def _scales_of(tensor: Any) -> list[float]:
    """The floats that a subclass keeps beside its tensors. Its other notes may be about this process."""
    notes = tensor.__tensor_flatten__()[1] if hasattr(tensor, "__tensor_flatten__") else None
    values = notes.values() if isinstance(notes, dict) else notes if isinstance(notes, list | tuple) else [notes]
    return [one for one in values if type(one) is float]


def _weighted_sum(tensor: Tensor, offset: Sequence[int]) -> Tensor:
    """The sum, modulo 2**64, of each element's bits times a key for each of its indices in the whole tensor.

    Checkpoints hold these sums, so this function's results must never change.
    """
    tensor = _plain(tensor.dequantize() if tensor.is_quantized else tensor)
    if tensor.numel() > (_HOST_ELEMENTS if tensor.is_cpu else _DEVICE_ELEMENTS):
        dim = tensor.shape.index(max(tensor.shape))
        first, second = tensor.chunk(2, dim)
        further = [start + first.shape[dim] * (at == dim) for at, start in enumerate(offset)]
        return _weighted_sum(first, offset) + _weighted_sum(second, further)
    words = tensor.detach().resolve_conj().resolve_neg()
    if words.itemsize > 4:
        words = words.unsqueeze(-1)
    sums = words.view(_INTEGERS.get(words.itemsize, torch.int32)).long()
    for dim in reversed(range(sums.dim())):
        start = ((dim + 1) << 48) + (offset[dim] if dim < len(offset) else 0)
        keys = torch.arange(sums.shape[dim], device=sums.device) + start
        for multiplier in _MULTIPLIERS:
            keys = keys * multiplier
            keys = keys ^ (keys >> 29)
        sums = (sums * (keys | 1)).sum(-1)
    return sums
