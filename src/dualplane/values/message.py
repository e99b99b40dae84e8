"""A value on its way: the header that travels in the handshake, and the tensors that follow it.

A header's first byte says what it holds:

    BARE     the skeleton of a value with no tensors
    WHOLE    the skeleton's length, the skeleton, and the bytes of the CPU tensors
    LEADING  the skeleton; the CPU tensors follow
    STUB     only the skeleton's length; the skeleton follows, and then the CPU tensors

GPU tensors always follow.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dualplane.codec import Codec, Spec, Targets
from dualplane.codec.kinds.arrays import view_array
from dualplane.codec.skeleton import Groups
from dualplane.collectives.transfers import from_bytes, to_bytes
from dualplane.errors import DecodeError
from dualplane.memory import pages
from dualplane.memory.chunks import copy_tensor, host_bytes
from dualplane.memory.overlaps import Footprint, is_same_view, mark_written, shield
from dualplane.system.collector import uncollected
from dualplane.values.bundles import FEWEST, Bundle, is_bundled

# Flags in the handshake. With none, every header is BARE.
LONG = 2  # a skeleton follows
CPU_FOLLOWS = 4
GPU_FOLLOWS = 8
TENSORS = 16  # a value holds tensors
OUT = 32  # a rank has an out= to check
OVERLAP = 64  # tensors of a rank's out= share memory

_BARE = b"b"
_WHOLE = b"w"
_LEADING = b"l"
_STUB = b"s"
_LENGTH = struct.Struct("<Q")
_BODY = 1 + _LENGTH.size  # where the skeleton starts in a WHOLE header


class Message:
    """A split value: its skeleton and its tensors."""

    skeleton = b""
    specs: Sequence[Spec] = ()
    tensors: Sequence[Tensor] = ()
    # What has to move after the handshake, in the order in which it travels.
    long_skeleton: Sequence[Tensor] = ()
    on_cpu: Sequence[Tensor] = ()  # with the GPU tensors, if there is no NCCL
    on_gpu: Sequence[Tensor] = ()

    _codec: Codec
    _has_nccl: bool
    _bundles: Sequence[Bundle] = ()
    _known_groups: Groups | None = None

    def to_self(self) -> Incoming:
        """The message as this rank would receive it. `Incoming.copy_from` then stands in for the move."""
        twin = Incoming(self._codec, self._has_nccl, _LEADING + self.skeleton)
        twin.specs = self.specs
        return twin

    def _groups(self) -> Groups:
        if self._known_groups is None:
            self._known_groups = self._codec.groups(self.skeleton)
        return self._known_groups

    def _sort_by_plane(self) -> None:
        pairs: Iterable[tuple[Spec, Tensor]] = zip(self.specs, self.tensors, strict=True)
        if len(self.specs) >= FEWEST:
            pairs = self._make_bundles()
        on_cpu = [bundle.carrier for bundle in self._bundles]
        on_gpu: list[Tensor] = []
        for spec, tensor in pairs:
            if spec.memory_format is not torch.contiguous_format:
                tensor = spec.row_major(tensor)
            (on_gpu if spec.on_device and self._has_nccl else on_cpu).append(tensor)
        self.on_cpu = on_cpu
        self.on_gpu = sorted(on_gpu, key=lambda tensor: str(tensor.dtype))  # so that few kernels pack them

    def _make_bundles(self) -> list[tuple[Spec, Tensor]]:
        """Returns the tensors that are in none, with their specs."""
        bundles = []
        others: list[int] = []
        for spec, indices in self._groups():
            if is_bundled(spec, len(indices)):
                bundles.append(Bundle(spec, itemgetter(*indices)(self.tensors)))
            else:
                others += indices
        self._bundles = bundles
        return [(self.specs[index], self.tensors[index]) for index in sorted(others)]


class Outgoing(Message):
    """A message at its sender. `parts` come from `Codec.split`, and the header may hold `room` bytes of them."""

    def __init__(self, codec: Codec, has_nccl: bool, parts: tuple[bytes, list[Tensor], list[Spec]], room: int) -> None:
        self._codec = codec
        self._has_nccl = has_nccl
        self.skeleton, self.tensors, self.specs = parts
        self.flags = 0
        if self.tensors:
            self._sort_by_plane()
            self.flags = TENSORS | (GPU_FOLLOWS if self.on_gpu else 0)
        length = len(self.skeleton)
        if length > room:
            self.header = _STUB + _LENGTH.pack(length)
            self.long_skeleton = [view_array(np.frombuffer(self.skeleton, np.uint8))]
            self.flags |= LONG | CPU_FOLLOWS
        elif not self.tensors:
            self.header = _BARE + self.skeleton
        elif length + sum(tensor.nbytes for tensor in self.on_cpu) <= room:
            self.bundle()
            self.header = b"".join((_WHOLE, _LENGTH.pack(length), self.skeleton, to_bytes(self.on_cpu)))
            self.on_cpu = ()
        else:
            self.header = _LEADING + self.skeleton
            self.flags |= CPU_FOLLOWS

    def bundle(self) -> None:
        """Call before the CPU tensors move. By then the receiver is busy making room for them."""
        for bundle in self._bundles:
            bundle.pack()
        self._bundles = ()


class Incoming(Message):
    """A message at its receiver, who calls `read_specs`, `match_out` for an out=, `allocate`, `unbundle` and `join`."""

    def __init__(self, codec: Codec, has_nccl: bool, header: bytes) -> None:
        self._codec = codec
        self._has_nccl = has_nccl
        self._inline: bytes | None = None
        self._targets: Targets | None = None
        kind = header[:1]
        length = _LENGTH.unpack_from(header, 1)[0] if len(header) >= _BODY else pages.MEMORY
        if kind in (_BARE, _LEADING):
            self.skeleton = header[1:]
        elif kind == _WHOLE and _BODY + length <= len(header):
            self.skeleton = header[_BODY : _BODY + length]
            self._inline = header[_BODY + length :]
        elif kind == _STUB and 0 < length < pages.MEMORY:
            self.long_skeleton = [host_bytes(length)]
        else:
            raise DecodeError("a message is damaged: its header is not one that dualplane writes")

    def read_specs(self) -> None:
        """Call once the skeleton is here."""
        if self.long_skeleton:
            self.skeleton = self.long_skeleton[0].numpy().tobytes()
            self.long_skeleton = ()
        self.specs = self._codec.specs(self.skeleton)
        groups = self._groups()
        nbytes = sum([spec.nbytes * len(own) for spec, own in groups if not (spec.on_device and self._has_nccl)])
        if nbytes > pages.MEMORY:
            raise DecodeError(f"a message is damaged or too large: its {nbytes} bytes exceed this host's memory")
        if self._inline is not None and nbytes > len(self._inline):
            raise DecodeError(f"a message is damaged: its tensors take {nbytes} bytes, but {len(self._inline)} came")

    def match_out(self, out: Any) -> bool:
        """Receive into the tensors of `out`, or raise MismatchError. If they overlap, `check_overlaps` must follow."""
        self._targets = self._codec.match(self.skeleton, out)
        return bool(self._targets.overlaps)

    def check_overlaps(self, sources: Mapping[int, Footprint] | None) -> None:
        """Raise MismatchError unless the tensors of `out` overlap just as the sender's do, or not at all."""
        if self._targets is not None:
            self._targets.check_overlaps(self.skeleton, sources)

    def allocate(self) -> None:
        """Make room for the tensors, and fill those that came with the header."""
        given = self._targets.tensors if self._targets else [None] * len(self.specs)
        self.tensors = self._make_missing(given)
        self._sort_by_plane()
        if self._targets:
            mark_written(given)
        if self._inline is not None:
            from_bytes(self._inline, self.on_cpu)
            self.on_cpu = ()

    def unbundle(self) -> None:
        """Call once the CPU tensors are here."""
        for bundle in self._bundles:
            bundle.unpack(are_fresh=self._targets is None)
        self._bundles = ()

    def copy_from(self, sources: Sequence[Tensor]) -> None:
        """Fill the tensors from this rank's own, which an out= may overlap."""
        self._bundles = ()
        if self._targets:
            sources = shield(sources, self.tensors)
        for spec, source, target in zip(self.specs, sources, self.tensors, strict=True):
            if not is_same_view(source, target):
                copy_tensor(spec.row_major(source), spec.row_major(target))

    def join(self) -> Any:
        return self._codec.join(self.skeleton, self.tensors, self._targets)

    @uncollected
    def _make_missing(self, given: Sequence[Tensor | None]) -> list[Tensor]:
        made: list[Any] = list(given)
        nbytes = 0
        for spec, indices in self._groups():
            allocate = self._codec.placement.allocator(spec)
            nbytes += spec.nbytes * len(indices)
            for index in indices:
                if made[index] is None:
                    made[index] = allocate()
        if nbytes >= pages.HUGE_PAGE:
            pages.prepare([tensor for tensor, old in zip(made, given, strict=True) if old is None])
        return made
