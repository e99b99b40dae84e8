"""NCCL's kernels, the data that they exchange, and the check that all ranks launch alike.

"The guide" is NCCL's user guide.
"""

import ctypes
import functools
import os

import torch

from tests.support.gpu import faults, memory
from tests.support.gpu.memory import Region
from tests.support.gpu.sockets import SocketMesh
from tests.support.gpu.streams import device


class Kernel:
    """One launch, as two jobs: it sends this rank's share, and ends when all of its peers' have come."""

    def __init__(self, backend, numbers, sends, outputs, combine):
        self._backend, self.numbers, self._combine = backend, numbers, combine
        self._sends = {peer: list(map(Region.of, tensors)) for peer, tensors in sends.items()}
        self._outputs = list(map(Region.of, outputs))
        self._unsent = set(sends)
        self._keys = {peer: (backend.name, peer, number) for peer, number in numbers.items()}

    def start(self):
        """A kernel that starts after an abort sends garbage, which its peers take for data."""
        backend = self._backend
        backend.kernels.append(self)
        for peer, regions in self._sends.items():
            data = b"".join(bytes_of(region.tensor()) for region in regions)
            data = bytes([memory.GARBAGE]) * len(data) if backend.is_ended else data
            key = backend.name, backend.rank, self.numbers[peer]
            network().send_data(backend.members[peer], key, data, functools.partial(self._sent, peer))

    def _sent(self, peer):
        self._unsent.discard(peer)
        device.stir()

    def is_ready(self):
        received = network().received
        return self._backend.is_ended or (not self._unsent and all(key in received for key in self._keys.values()))

    def waits_for_the_departed(self):
        gone = {peer for peer in self._keys if network().has_left(self._backend, peer)}
        return any(self._keys[peer] not in network().received for peer in gone)

    def finish(self):
        self._backend.kernels.remove(self)
        outputs = [region.tensor() for region in self._outputs]
        received = {peer: network().received.pop(key, None) for peer, key in self._keys.items()}
        for tensor in outputs:
            memory.spoil(tensor)
        if outputs and not self._backend.is_ended:
            data, at = self._combine(received), 0
            for tensor in outputs:
                ctypes.memmove(tensor.data_ptr(), data[at : at + tensor.nbytes], min(tensor.nbytes, len(data) - at))
                at += tensor.nbytes


class Network:
    """This process's side of all its communicators."""

    def __init__(self):
        self.received = {}  # data that has come, by communicator, sender and launch
        self.latest = {}  # the end of each communicator's last launch
        self._sockets = SocketMesh(lambda kind, *body: getattr(self, kind)(*body))
        self.address = self._sockets.address
        self._is_ordered = os.environ.get("NCCL_LAUNCH_ORDER_IMPLICIT") == "1"  # NCCL reads it once
        self._previous = {}  # by a peer's address: the last launch that it was to take part in
        self._claims = {}
        self._live = {}
        self._aborted = set()  # communicators, each with the rank that has aborted it

    def send_data(self, address, key, data, when_sent):
        if address == self.address:
            self.received[key] = data
            when_sent()
        else:
            self._sockets.send(address, ("receive_data", key, data), when_sent)

    def receive_data(self, key, data):
        self.received[key] = data
        device.stir()

    def note_launch(self, backend, stream, numbers, forms):
        """The guide, "Using multiple NCCL communicators concurrently": all ranks must launch in one order, and their
        kernels keep to it only if streams or NCCL_LAUNCH_ORDER_IMPLICIT see to that."""
        others = [end for other, end in self.latest.items() if other is not backend and not other.is_ended]
        if not self._is_ordered and not all(stream.follows(end.stream, end.tick) for end in others):
            faults.report("two communicators may run at once, and NCCL_LAUNCH_ORDER_IMPLICIT is not set")
        self._live[backend.name] = backend
        for peer, number in numbers.items():
            if (address := backend.members[peer]) != self.address:
                claim = self._previous.get(address, ("nothing", 0)), forms[peer]
                self._previous[address] = backend.name, number
                self._sockets.send(address, ("compare", (backend.name, backend.rank, number), claim))
                self.compare((backend.name, peer, number), claim)

    def compare(self, key, claim):
        """Each launch is described by both of its ends, whichever comes first."""
        first = self._claims.setdefault(key, claim)
        if first is claim:
            return
        del self._claims[key]
        if first[1] != claim[1]:
            faults.report(f"launches differ: {' and '.join(sorted([first[1], claim[1]]))}")
        elif None not in (first[0], claim[0]) and first[0] != claim[0]:
            faults.report("ranks launch in different orders")
        else:
            return
        self._live[key[0]].abort()  # a real one would hang

    def forget(self, backend):
        """The peers may have launched more or less on a communicator than this rank had when it aborted it."""
        self._previous.update(dict.fromkeys(backend.members))
        for address in set(backend.members) - {self.address}:
            self._sockets.send(address, ("hear_of_abort", backend.name, backend.rank))

    def hear_of_abort(self, name, rank):
        self._aborted.add((name, rank))

    def has_left(self, backend, peer):
        return backend.members[peer] in self._sockets.departed or (backend.name, peer) in self._aborted


network = functools.cache(Network)


def bytes_of(tensor):
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def from_bytes(data, dtype):
    return torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)
