"""The handshake, with which every collective starts: ranks compare their calls, and small payloads travel along.

A frame is a signature of the call, a byte of flags, and payloads. Frames go up the tree of ranks, across its top
level, and down again. Signatures are compared and flags are or-ed at each hop, so neither grows with the world.
"""

import functools
from collections.abc import Callable, Mapping, Sequence

import msgpack
import xxhash

from dualplane.transport.router import Router
from dualplane.world.topology import Topology

CONFLICT = 1  # the flag that says that signatures differ. The other seven mean what the call says.
NO_CALL = bytes(8)  # a signature that matches none

_SIGNATURE_BYTES = len(NO_CALL)
_HEADER_BYTES = _SIGNATURE_BYTES + 1
_FLAG_BYTES = [bytes([flags]) for flags in range(256)]
_EVERYONE = -1

Merge = Callable[[Sequence[bytes]], bytes]
Payload = tuple[int, int, bytes]  # from, to, contents


@functools.lru_cache(maxsize=1024)
def sign(label: str, call: str, detail: bytes = b"") -> bytes:
    """The signature of a call, which is equal on two ranks just if all three arguments are."""
    return xxhash.xxh3_64_digest(f"{label}\0{call}\0".encode(errors="replace") + detail)


class Handshake:
    """One rank's part in a context's handshakes. In a tree of one level, every rank writes to every other."""

    def __init__(self, router: Router, topology: Topology) -> None:
        self._router = router
        self._topology = topology

    def exchange(
        self, signature: bytes, flags: int, shared: bytes = b"", addressed: Mapping[int, bytes] | None = None
    ) -> tuple[int, dict[int, bytes]]:
        """Send `shared` to all ranks, or each of `addressed` to one. Returns all flags, and the payloads by sender."""
        if not self._topology.is_flat:
            return _TreeRound(self._router, self._topology, signature, flags, None).run(shared, addressed or {})
        if not (peers := self._topology.equals):
            return flags, {}
        header = signature + _FLAG_BYTES[flags]
        if addressed:
            frames = {peer: header + addressed.get(peer, b"") for peer in peers}
        else:
            frames = dict.fromkeys(peers, header + shared)
        payloads = {}
        for peer, frame in self._router[peers[0]].exchange(frames).items():  # one transport reaches them all
            if not frame.startswith(header):
                flags |= _flags_in(frame, signature)
            if contents := frame[_HEADER_BYTES:]:
                payloads[peer] = contents
        return flags, payloads

    def reduce(self, signature: bytes, flags: int, share: bytes, merge: Merge) -> tuple[int, list[bytes]]:
        """Like `exchange`, but shares are merged on their way up, unless a flag is set.

        Returns all flags, and the shares of the top level, in the same order on every rank.
        """
        if not self._topology.is_flat:
            flags, shares = _TreeRound(self._router, self._topology, signature, flags, merge).run(share, {})
        else:
            flags, shares = self.exchange(signature, flags, share)
            shares[self._topology.rank] = share
        return flags, [shares[sender] for sender in sorted(shares, key=self._topology.tree.place.__getitem__)]


def _flags_in(frame: bytes, signature: bytes) -> int:
    return frame[_SIGNATURE_BYTES] if len(frame) >= _HEADER_BYTES and frame.startswith(signature) else CONFLICT


class _TreeRound:
    """One handshake on a tree of several levels."""

    def __init__(self, router: Router, topology: Topology, signature: bytes, flags: int, merge: Merge | None) -> None:
        self._router = router
        self._topology = topology
        self._signature = signature
        self._flags = flags
        self._merge = merge
        self._held: dict[int, list[Payload]] = {}  # by the neighbour that brought them

    def run(self, shared: bytes, addressed: Mapping[int, bytes]) -> tuple[int, dict[int, bytes]]:
        topology = self._topology
        rank = topology.rank
        own = {_EVERYONE: shared} if shared else addressed
        self._held[rank] = [(rank, dst, data) for dst, data in own.items()]
        for level in topology.led:
            self._collect(level.members[1:])
            self._merge_all()
        above = topology.equals if topology.parent is None else [topology.parent]
        self._pass_on(above)
        self._collect(above)
        if self._merge and topology.parent is not None:
            del self._held[rank]  # it is part of what came back
        self._pass_on([member for level in reversed(topology.led) for member in level.members[1:]])
        mine = {src: data for held in self._held.values() for src, dst, data in held if dst in (rank, _EVERYONE)}
        if not self._merge:
            mine.pop(rank, None)
        return self._flags, mine

    def _collect(self, peers: Sequence[int]) -> None:
        for peer in peers:
            frame = self._router[peer].recv(peer)
            self._flags |= _flags_in(frame, self._signature)
            if not self._flags & CONFLICT and len(frame) > _HEADER_BYTES:
                self._held[peer] = list(msgpack.unpackb(frame[_HEADER_BYTES:], use_list=False))

    def _merge_all(self) -> None:
        if self._merge:
            rank = self._topology.rank
            shares = [data for held in self._held.values() for _, _, data in held]
            self._held = {rank: [(rank, _EVERYONE, self._merge(shares))] if shares and not self._flags else []}

    def _pass_on(self, peers: Sequence[int]) -> None:
        """Give each peer the payloads whose way leads through it, but none that it has brought."""
        header = self._signature + _FLAG_BYTES[self._flags]
        held = {} if self._flags & CONFLICT else self._held
        shared = {source: [p for p in payloads if p[1] == _EVERYONE] for source, payloads in held.items()}
        routed: dict[int, list[Payload]] = {}
        for payload in (p for payloads in held.values() for p in payloads if p[1] != _EVERYONE):
            routed.setdefault(self._topology.toward(payload[1]), []).append(payload)
        for peer in peers:
            load = routed.get(peer, []) + [p for source, payloads in shared.items() if source != peer for p in payloads]
            self._router[peer].send(peer, header + msgpack.packb(load) if load else header)
