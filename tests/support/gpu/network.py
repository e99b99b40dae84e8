"""NCCL's kernels, the data that they exchange, and the check that all ranks launch alike.

"The guide" is NCCL's user guide.
"""

import ctypes
import functools
import os
from typing import NamedTuple

import torch

from tests.support.gpu import faults, memory
from tests.support.gpu.memory import Region
from tests.support.gpu.sockets import SocketMesh
from tests.support.gpu.streams import device

ALL = "all"  # the lane of collectives. That of a send or recv is its sender's rank.


class Leg(NamedTuple):
    """The part of a launch that concerns one peer. Legs meet in the order in which their lane gets them."""

    peer: int
    lane: object
    form: str  # which the other end must have too
    sends: list


class Kernel:
    """One launch, as two jobs: it sends on each leg, if only to say that it is there, and ends when all have answered.

    The guide, "Collective Operations": launches that differ give "hangs, crashes, or data corruption". Here they hang,
    or with SIMULATED_NCCL_MISMATCH=corrupts they end with garbage.
    """

    def __init__(self, backend, legs, numbers, outputs, combine):
        self._backend, self._combine = backend, combine
        self.keys = [(backend.name, leg.peer, leg.lane, number) for leg, number in zip(legs, numbers, strict=True)]
        self.legs = [leg._replace(sends=list(map(Region.of, leg.sends))) for leg in legs]
        self._outputs = list(map(Region.of, outputs))
        self._unsent = set(self.keys)

    def start(self):
        """A kernel that starts after an abort sends garbage, which its peers take for data."""
        backend = self._backend
        backend.kernels.append(self)
        for leg, key in zip(self.legs, self.keys, strict=True):
            data = b"".join(bytes_of(region.tensor()) for region in leg.sends)
            data = bytes([memory.GARBAGE]) * len(data) if backend.is_ended else data
            theirs = backend.name, backend.rank, *key[2:]
            network().send_data(backend.members[leg.peer], theirs, (leg.form, data), functools.partial(self._sent, key))

    def _sent(self, key):
        self._unsent.discard(key)
        device.stir()

    def is_ready(self):
        has_all = not self._unsent and all(key in network().received for key in self.keys)
        return self._backend.is_ended or (has_all and (self._matches() or expected_mismatch() == "corrupts"))

    def _matches(self):
        return all(network().received[key][0] == leg.form for leg, key in zip(self.legs, self.keys, strict=True))

    def waits_for_the_departed(self):
        return any(key not in network().received and network().has_left(self._backend, key[1]) for key in self.keys)

    def finish(self):
        self._backend.kernels.remove(self)
        outputs = [region.tensor() for region in self._outputs]
        is_right = not self._backend.is_ended and self._matches()
        received = [network().received.pop(key, ("", b""))[1] for key in self.keys]
        for tensor in outputs:
            memory.spoil(tensor)
        if outputs and is_right:
            data, at = self._combine(received), 0
            for tensor in outputs:
                ctypes.memmove(tensor.data_ptr(), data[at : at + tensor.nbytes], min(tensor.nbytes, len(data) - at))
                at += tensor.nbytes


def expected_mismatch():
    """Set to "hangs" or "corrupts" by a test whose ranks launch different things on purpose."""
    return os.environ.get("SIMULATED_NCCL_MISMATCH")


class Network:
    """This process's side of all its communicators."""

    def __init__(self):
        self.received = {}  # data that has come, by communicator, sender, lane and number
        self.latest = {}  # the end of each communicator's last launch
        self._sockets = SocketMesh(lambda kind, *body: getattr(self, kind)(*body))
        self.address = self._sockets.address
        self._is_ordered = os.environ.get("NCCL_LAUNCH_ORDER_IMPLICIT") == "1"  # NCCL reads it once
        self._previous = {}  # by a peer's address: the last collective that it was to take part in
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

    def note_launch(self, backend, stream, kernel):
        """The guide, "Using multiple NCCL communicators concurrently": all ranks must launch in one order, and their
        kernels keep to it only if streams or NCCL_LAUNCH_ORDER_IMPLICIT see to that."""
        others = [end for other, end in self.latest.items() if other is not backend and not other.is_ended]
        if not self._is_ordered and not all(stream.follows(end.stream, end.tick) for end in others):
            faults.report("two communicators may run at once, and NCCL_LAUNCH_ORDER_IMPLICIT is not set")
        self._live[backend.name] = backend
        for leg, key in zip(kernel.legs, kernel.keys, strict=True):
            if (address := backend.members[leg.peer]) != self.address and not expected_mismatch():
                claim = self._previous.get(address, ("nothing", 0)) if leg.lane == ALL else None, leg.form
                if leg.lane == ALL:
                    self._previous[address] = backend.name, key[-1]
                self._sockets.send(address, ("compare", (backend.name, backend.rank, *key[2:]), claim))
                self.compare(key, claim)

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
