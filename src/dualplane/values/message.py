"""A value on its way: the head that rides in the agree round, and the tensors that follow it.

A head's first byte says what it is:

    BARE     the skeleton of a value with no tensors
    WHOLE    the skeleton's length, the skeleton, and the bytes of the CPU tensors
    LEADING  the skeleton; the CPU tensors follow
    STUB     only the skeleton's length; the skeleton follows, and then the CPU tensors

GPU tensors always follow.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dualplane.codec import Codec, Spec, Targets
from dualplane.collectives.handshake import BULK, DEVICE, LONG, TENSORS
from dualplane.errors import DecodeError
from dualplane.memory import pages
from dualplane.memory.aliasing import is_same_view, mark_written, shield
from dualplane.memory.chunks import copy_tensor, cut, host_bytes, view_bytes
from dualplane.memory.overlaps import Footprint
from dualplane.system.collector import uncollected

BARE, _WHOLE, _LEADING, _STUB = b"b", b"w", b"l", b"s"
_LENGTH = struct.Struct("<Q")
_NO_LIMIT = 1 << 62


class Message:
    """`host` and `device` are the tensors that still have to move, on each plane, in wire order."""

    def __init__(self, codec: Codec, has_nccl: bool) -> None:
        self._codec, self._has_nccl = codec, has_nccl
        self.skeleton = b""
        self.specs: Sequence[Spec] = ()
        self.tensors: list[Tensor] = []
        self.host: list[Tensor] = []
        self.device: list[Tensor] = []
        self.long: Tensor | None = None  # the skeleton, if it has to move too

    def to_self(self) -> Incoming:
        """The message as this rank would receive it. `Incoming.copy_from` then stands in for the move."""
        twin = Incoming(self._codec, self._has_nccl, _LEADING + self.skeleton)
        twin.specs = self.specs
        return twin

    def _sort_by_plane(self) -> None:
        for spec, tensor in zip(self.specs, self.tensors, strict=True):
            if spec.memory_format is not torch.contiguous_format:
                tensor = spec.row_major(tensor)
            (self.device if spec.on_device and self._has_nccl else self.host).append(tensor)
        self.device.sort(key=lambda tensor: str(tensor.dtype))  # so that few kernels pack them

    @uncollected
    def _allocate(self, given: Sequence[Tensor | None]) -> list[Tensor]:
        made = []
        models: dict[int, Tensor] = {}  # by the id of a spec that recurs: empty_like takes half as long as empty
        for spec, tensor in zip(self.specs, given, strict=True):
            if tensor is None and (model := models.get(id(spec))) is not None:
                tensor = torch.empty_like(model)
            elif tensor is None:
                tensor = models[id(spec)] = self._codec.placement.room_for(spec)
            made.append(tensor)
        if sum(spec.nbytes for spec in self.specs) >= pages.HUGE_PAGE:
            pages.prepare([tensor for tensor, old in zip(made, given, strict=True) if old is None])
        return made


class Outgoing(Message):
    def __init__(self, codec: Codec, has_nccl: bool, parts: tuple[bytes, list[Tensor], list[Spec]], room: int) -> None:
        """`parts` are a split value, and `room` is how many bytes may ride."""
        super().__init__(codec, has_nccl)
        self.skeleton, self.tensors, self.specs = parts
        self._sort_by_plane()
        self.flags = (TENSORS if self.tensors else 0) | (DEVICE if self.device else 0)
        length = _LENGTH.pack(len(self.skeleton))
        if len(self.skeleton) > room:
            self.head, self.long = _STUB + length, view_bytes(bytearray(self.skeleton))
            self.flags |= LONG | BULK
        elif not self.tensors:
            self.head = BARE + self.skeleton
        elif len(self.skeleton) + sum(tensor.nbytes for tensor in self.host) <= room:
            self.head = b"".join((_WHOLE, length, self.skeleton, to_bytes(self.host)))
            self.host = []
        else:
            self.head = _LEADING + self.skeleton
            self.flags |= BULK


class Incoming(Message):
    def __init__(self, codec: Codec, has_nccl: bool, head: bytes) -> None:
        super().__init__(codec, has_nccl)
        self._inline: bytes | None = None
        self._targets: Targets | None = None
        kind, start = head[:1], 1 + _LENGTH.size
        length = _LENGTH.unpack_from(head, 1)[0] if len(head) >= start else _NO_LIMIT
        if kind in (BARE, _LEADING):
            self.skeleton = head[1:]
        elif kind == _WHOLE and start + length <= len(head):
            self.skeleton, self._inline = head[start : start + length], head[start + length :]
        elif kind == _STUB and 0 < length < pages.MEMORY:
            self.long = host_bytes(length)
        else:
            raise DecodeError("a message is damaged: its head is not one that dualplane writes")

    def read_specs(self) -> None:
        """Call once the skeleton is here."""
        if self.long is not None:
            self.skeleton, self.long = self.long.numpy().tobytes(), None
        self.specs = self._codec.specs(self.skeleton)
        nbytes = sum([spec.nbytes for spec in self.specs if not (spec.on_device and self._has_nccl)])
        if nbytes > pages.MEMORY:
            raise DecodeError(f"a message is damaged or too large: its {nbytes} bytes exceed this host's memory")
        if self._inline is not None and nbytes > len(self._inline):
            raise DecodeError(f"a message is damaged: its tensors take {nbytes} bytes, but {len(self._inline)} came")

    def aim(self, out: Any) -> None:
        """Receive into the tensors of `out`. Raises MismatchError, having written nothing."""
        self.aim_loosely(out)
        self.check_overlaps(None)

    def aim_loosely(self, out: Any) -> bool:
        """The same, but tensors of `out` may share memory. If some do, `check_overlaps` must follow."""
        self._targets = self._codec.match(self.skeleton, out)
        return bool(self._targets.overlaps)

    def check_overlaps(self, sources: Sequence[Footprint] | None) -> None:
        if self._targets is not None:
            self._targets.check_overlaps(self.skeleton, sources)

    def prepare(self) -> None:
        """Make room for the tensors, and fill those that came with the head."""
        given = self._targets.tensors if self._targets else [None] * len(self.specs)
        self.tensors = self._allocate(given)
        self._sort_by_plane()
        if self._targets:
            mark_written(given)
        if self._inline is not None:
            from_bytes(self._inline, self.host)
            self.host = []

    def copy_from(self, sources: Sequence[Tensor]) -> None:
        """Fill the tensors from this rank's own, which an out= may overlap."""
        if self._targets:
            sources = shield(sources, self.tensors)
        for spec, source, target in zip(self.specs, sources, self.tensors, strict=True):
            if not is_same_view(source, target):
                copy_tensor(spec.row_major(source), spec.row_major(target))

    def join(self) -> Any:
        return self._codec.join(self.skeleton, self.tensors, self._targets)


def to_bytes(tensors: Sequence[Tensor]) -> bytearray:
    """Small tensors as one run of bytes."""
    data = bytearray()
    for chunk in cut(tensors, _NO_LIMIT, _NO_LIMIT, _NO_LIMIT):
        data = bytearray(chunk.nbytes)
        chunk.pack(view_bytes(data))
    return data


def from_bytes(data: bytes, tensors: Sequence[Tensor]) -> None:
    for chunk in cut(tensors, _NO_LIMIT, _NO_LIMIT, _NO_LIMIT):
        if chunk.nbytes != len(data):
            raise DecodeError(f"a message is damaged: its tensors take {chunk.nbytes} bytes, but {len(data)} came")
        chunk.unpack(view_bytes(bytearray(data)))
