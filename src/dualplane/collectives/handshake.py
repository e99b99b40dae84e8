"""The agree round: ranks compare what they are about to do, while small payloads ride along.

Frames go up the topology's tree, across its top tier, and down again. A frame is a signature of the call, a byte
of flags, and parcels. Signatures are compared and flags are or-ed at each hop, so neither grows with the world.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import msgpack

from dualplane.transport.base import Transport
from dualplane.world.topology import Topology

SIGNATURE_BYTES = 8

CONFLICT = 1  # the ranks do not agree
LONG = 2  # a skeleton was too long to ride
BULK = 4  # CPU tensors follow
DEVICE = 8  # GPU tensors follow
OUT = 16  # a rank has an out= to check
SPARSE = 32  # a rank reduces a sparse tensor
TENSORS = 64  # a value holds tensors
OVERLAP = 128  # tensors of a rank's out= share memory

_FLAG_BYTES = [bytes([flags]) for flags in range(256)]
_EVERYONE = -1

Merge = Callable[[Sequence[bytes]], bytes]
Parcel = tuple[int, int, bytes]  # from, to, contents


class Handshake:
    def __init__(self, wire: Mapping[int, Transport], topology: Topology) -> None:
        self._wire, self._topology, self._rank = wire, topology, topology.rank
        self._direct = [(peer, wire[peer]) for peer in topology.equals] if topology.is_flat else None

    def run(
        self, signature: bytes, flags: int, shared: bytes = b"", addressed: Mapping[int, bytes] | None = None
    ) -> tuple[int, dict[int, bytes]]:
        """Send `shared` to every rank, or each of `addressed` to one. Returns all ranks' flags, and mail by sender."""
        if self._direct is None:
            return _Climb(self._wire, self._topology, signature, flags, None).run(shared, addressed or {})
        header = signature + _FLAG_BYTES[flags]
        for peer, plane in self._direct:
            plane.send(peer, header + (addressed.get(peer, b"") if addressed else shared))
        mail = {}
        for peer, plane in self._direct:
            frame = plane.recv(peer)
            if not frame.startswith(header):
                flags |= _flags_in(frame, signature)
            if contents := frame[SIGNATURE_BYTES + 1 :]:
                mail[peer] = contents
        return flags, mail

    def fold(self, signature: bytes, flags: int, share: bytes, merge: Merge) -> tuple[int, list[bytes]]:
        """Like `run`, but shares are merged on their way up. Returns those of the top tier, in order, on every rank.

        Nothing is merged after a conflict, or if a rank has sparse tensors.
        """
        if self._direct is None:
            flags, mail = _Climb(self._wire, self._topology, signature, flags, merge).run(share, {})
        else:
            flags, mail = self.run(signature, flags, share)
            mail[self._rank] = share
        return flags, [mail[sender] for sender in sorted(mail, key=self._topology.tree.place.__getitem__)]


def _flags_in(frame: bytes, signature: bytes) -> int:
    return frame[SIGNATURE_BYTES] if len(frame) > SIGNATURE_BYTES and frame.startswith(signature) else CONFLICT


class _Climb:
    """One round on a tree with more than one tier."""

    def __init__(
        self, wire: Mapping[int, Transport], topology: Topology, signature: bytes, flags: int, merge: Merge | None
    ) -> None:
        self._wire, self._topology, self._rank = wire, topology, topology.rank
        self._signature, self._flags, self._merge = signature, flags, merge
        self._parcels: dict[int, list[Parcel]] = {}  # those that this rank holds, by the neighbour that brought them

    def run(self, shared: bytes, addressed: Mapping[int, bytes]) -> tuple[int, dict[int, bytes]]:
        rank, topology = self._rank, self._topology
        own = [(rank, _EVERYONE, shared)] if shared else [(rank, dst, data) for dst, data in addressed.items()]
        self._parcels[rank] = own
        for tier in topology.led:
            self._collect(tier.members[1:])
            self._merge_all()
        above = topology.equals if topology.parent is None else [topology.parent]
        self._hand_on(above)
        self._collect(above)
        if self._merge and topology.parent is not None:
            del self._parcels[rank]  # it is part of what came back
        self._hand_on([member for tier in reversed(topology.led) for member in tier.members[1:]])
        mail = {src: data for held in self._parcels.values() for src, dst, data in held if dst in (rank, _EVERYONE)}
        if not self._merge:
            mail.pop(rank, None)
        return self._flags, mail

    def _collect(self, peers: Sequence[int]) -> None:
        for peer in peers:
            frame = self._wire[peer].recv(peer)
            self._flags |= _flags_in(frame, self._signature)
            if not self._flags & CONFLICT and len(frame) > SIGNATURE_BYTES + 1:
                self._parcels[peer] = list(msgpack.unpackb(frame[SIGNATURE_BYTES + 1 :], use_list=False))

    def _merge_all(self) -> None:
        if self._merge:
            shares = [data for held in self._parcels.values() for _, _, data in held]
            is_whole = shares and not self._flags & (CONFLICT | SPARSE)
            self._parcels = {self._rank: [(self._rank, _EVERYONE, self._merge(shares))] if is_whole else []}

    def _hand_on(self, peers: Sequence[int]) -> None:
        """Give each peer the parcels whose way leads through it, but none that it has brought."""
        header = self._signature + _FLAG_BYTES[self._flags]
        held = {} if self._flags & CONFLICT else self._parcels
        shared = {source: [p for p in parcels if p[1] == _EVERYONE] for source, parcels in held.items()}
        routed: dict[int, list[Parcel]] = {}
        for parcel in (p for parcels in held.values() for p in parcels if p[1] != _EVERYONE):
            routed.setdefault(self._topology.toward(parcel[1]), []).append(parcel)
        for peer in peers:
            load = routed.get(peer, []) + [p for source, parcels in shared.items() if source != peer for p in parcels]
            self._wire[peer].send(peer, header + msgpack.packb(load) if load else header)
