"""Moving lists of tensors whose sizes every party already knows, with the same two calls on either plane."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Protocol

from torch import Tensor

from dualplane.config import SIZES
from dualplane.errors import DecodeError
from dualplane.memory.chunks import Chunk, cut, view_bytes
from dualplane.transport.nccl import NcclTransport
from dualplane.transport.router import Router
from dualplane.world.topology import Topology

Loads = Mapping[int, Sequence[Tensor]]

_NO_LIMIT = 1 << 62


class Transfer(Protocol):
    """A way to move tensors between ranks. `Loads` are lists of tensors, by rank."""

    def share(self, loads: Loads) -> None:
        """Each rank in `loads` sends its tensors to all others, who receive them into theirs."""

    def exchange(self, sends: Loads, recvs: Loads) -> None:
        """Send each peer in `sends` its own tensors, and fill those of each peer in `recvs`."""


class HostTransfer:
    """The Transfer of the control plane. It streams CPU tensors by chunks, so it needs little memory."""

    def __init__(self, router: Router, topology: Topology) -> None:
        self._router = router
        self._topology = topology

    def share(self, loads: Loads) -> None:
        for src in sorted(loads):
            chunks = self._cut(loads[src])
            upstream, downstream = self._topology.relay(src, len(chunks))
            # Each wait costs much. A relay must pass chunks on, so that a chain still fills in a quarter of its time.
            at_once = min(len(chunks) // (4 * len(self._topology.tree.hosts) if downstream else 1), 16)
            for chunk in chunks if upstream is None else self._router.stream_from(upstream, chunks, at_once):
                self._router.put(downstream, chunk)
        self._router.flush()

    def exchange(self, sends: Loads, recvs: Loads) -> None:
        """In step k a rank writes to the one k places on, and reads from the one k places back."""
        rank = self._topology.rank
        size = self._topology.size
        for step in sorted({(dst - rank) % size for dst in sends} | {(rank - src) % size for src in recvs}):
            dst = (rank + step) % size
            src = (rank - step) % size
            incoming = self._router.stream_from(src, self._cut(recvs[src])) if src in recvs else iter(())
            for chunk in self._cut(sends.get(dst, ())):
                self._router.put([dst], chunk)
                next(incoming, None)
            for _ in incoming:
                pass
        self._router.flush()

    def exchange_bytes(self, sends: Mapping[int, bytes]) -> dict[int, bytes]:
        """Send each of these peers a short message, and return theirs."""
        for peer, data in sends.items():
            self._router[peer].send(peer, data)
        return {peer: self._router[peer].recv(peer) for peer in sends}

    def _cut(self, tensors: Sequence[Tensor]) -> list[Chunk]:
        """On one host every chunk is copied anyway, so all are filled to the brim."""
        alone = SIZES.chunk if len(self._topology.tree.hosts) == 1 else SIZES.alone
        return cut(tensors, alone, SIZES.chunk, SIZES.chunk)


class NcclTransfer:
    """The Transfer of the data plane. Small GPU tensors share a launch, and large contiguous ones go in place."""

    def __init__(self, nccl: NcclTransport) -> None:
        self._nccl = nccl

    def share(self, loads: Loads) -> None:
        nccl = self._nccl
        with nccl.call():
            for chunks in self._rounds(loads):
                widest = max(chunk.nbytes for chunk in chunks.values())
                if len(chunks) > 1 and widest * nccl.size <= SIZES.device_bucket:
                    self._gather_padded(chunks, widest + -widest % 16)
                    continue
                for src, chunk in chunks.items():
                    if src == nccl.rank:
                        nccl.broadcast(self._packed(chunk), src)
                    else:
                        buffer = self._room_for(chunk)
                        nccl.broadcast(buffer, src)
                        self._unpack(chunk, buffer)

    def exchange(self, sends: Loads, recvs: Loads) -> None:
        with self._nccl.call():
            nothing: dict[int, Chunk] = {}
            for outgoing, incoming in itertools.zip_longest(
                self._rounds(sends), self._rounds(recvs), fillvalue=nothing
            ):
                buffers = {peer: self._room_for(chunk) for peer, chunk in incoming.items()}
                packed = [(peer, self._packed(chunk)) for peer, chunk in outgoing.items()]
                self._nccl.exchange(packed, list(buffers.items()))
                for peer, chunk in incoming.items():
                    self._unpack(chunk, buffers[peer])

    def _gather_padded(self, chunks: dict[int, Chunk], width: int) -> None:
        """Many senders of little: one launch, with every share padded to the same size."""
        rank = self._nccl.rank
        part = self._nccl.empty(width)
        if rank in chunks:
            chunks[rank].copy_on_device(part, outward=True)
        rows = self._nccl.all_gather(part)
        for src, chunk in chunks.items():
            if src != rank:
                chunk.copy_on_device(rows[src], outward=False)

    @staticmethod
    def _rounds(loads: Loads) -> list[dict[int, Chunk]]:
        """Every load's first chunk, then every load's second, and so on."""
        peers = sorted(loads)
        columns = (cut(loads[peer], SIZES.device_alone, SIZES.device_bucket, SIZES.device_chunk) for peer in peers)
        rows = itertools.zip_longest(*columns)
        return [{peer: chunk for peer, chunk in zip(peers, row, strict=True) if chunk} for row in rows]

    def _room_for(self, chunk: Chunk) -> Tensor:
        direct = chunk.direct()
        return self._nccl.empty(chunk.nbytes) if direct is None else direct

    def _packed(self, chunk: Chunk) -> Tensor:
        buffer = self._room_for(chunk)
        if not chunk.is_direct():
            chunk.copy_on_device(buffer, outward=True)
        return buffer

    @staticmethod
    def _unpack(chunk: Chunk, buffer: Tensor) -> None:
        if not chunk.is_direct():
            chunk.copy_on_device(buffer, outward=False)


def to_bytes(tensors: Sequence[Tensor]) -> bytearray:
    """Small tensors as one run of bytes, for a handshake."""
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
