"""What the collectives work with: the agree round, and a carrier for each plane."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import xxhash
from torch import Tensor

from dualplane.codec import Codec, Spec
from dualplane.collectives import conflicts
from dualplane.collectives.executor import Executor
from dualplane.collectives.handshake import CONFLICT, SIGNATURE_BYTES, Handshake
from dualplane.collectives.reduce.host import HostReducer
from dualplane.collectives.transfers import HostTransfer, NcclTransfer
from dualplane.config import SIZES
from dualplane.errors import DualplaneError, EncodeError, MismatchError
from dualplane.transport.nccl import NcclTransport
from dualplane.transport.router import Router
from dualplane.world.topology import Topology

_NO_CALL = bytes(SIGNATURE_BYTES)
_SMALLEST_ROOM = 256


class Team:
    """The ranks of a context, as a collective sees them. A `call` is a text such as `broadcast(src=0)`."""

    def __init__(
        self, topology: Topology, lane: Executor, wire: Router, nccl: NcclTransport | None, codec: Codec
    ) -> None:
        self.rank, self.size = topology.rank, topology.size
        self.topology, self.lane, self.wire, self.nccl, self.codec = topology, lane, wire, nccl, codec
        self.agreement = Handshake(wire, topology)
        self.host = HostTransfer(wire, topology)
        self.device = None if nccl is None else NcclTransfer(nccl)
        self.host_folder = HostReducer(wire, topology)
        # What may ride when every rank has something to say: less in a large world, since it adds up.
        self.room_each = max(SIZES.ride * 8 // max(self.size, 8), min(SIZES.ride, _SMALLEST_ROOM))

    def agree(
        self, call: str, flags: int = 0, shared: bytes = b"", addressed: Mapping[int, bytes] | None = None
    ) -> tuple[int, dict[int, bytes]]:
        """Run the agree round, and raise on every rank if they are not all making this call."""
        flags, mail = self.agreement.run(sign(self.lane.label, call), flags, shared, addressed)
        if flags & CONFLICT:
            raise self.settle(self.report(call))
        return flags, mail

    def report(self, call: str, leaves: tuple[tuple[str, str], ...] = ()) -> conflicts.Report:
        return conflicts.Report(self.lane.describe(call), self.lane.site(), leaves)

    def settle(self, report: conflicts.Report) -> DualplaneError:
        return self.explain(conflicts.trade(self.agreement, self.rank, report))

    def explain(self, sides: conflicts.Sides) -> DualplaneError:
        return conflicts.explain(sides, f"call {self.lane.watch.number}")

    def dissent(self, report: conflicts.Report) -> DualplaneError:
        """Take part in the round only to stop it. Returns the error that every rank raises."""
        self.agreement.run(_NO_CALL, CONFLICT)
        return self.settle(report)

    def refuse(self, call: str, problem: DualplaneError) -> DualplaneError:
        """Stop the call on every rank, because of something that only this one may know."""
        error = self.dissent(self.report(call).with_problem(problem))
        error.__cause__ = problem.__cause__
        return error

    def split(self, call: str, value: Any, name: str = "") -> tuple[bytes, list[Tensor], list[Spec]]:
        try:
            return self.codec.split(value)
        except EncodeError as error:
            problem = renamed(error, name)
        raise self.refuse(call, problem)

    def root(self, verb: str, argument: str, rank: Any) -> int:
        """`rank`, if it is one."""
        if type(rank) is int and 0 <= rank < self.size:
            return rank
        try:
            return checked_rank(argument, rank, self.size)
        except MismatchError as error:
            problem = error
        raise self.refuse(f"{verb}({argument}={rank!r})", problem)

    def one_each(self, call: str, values: Any) -> Sequence[Any]:
        """`values`, if there is one for each rank."""
        is_list = isinstance(values, Sequence) and not isinstance(values, str | bytes | bytearray)
        if is_list and len(values) == self.size:
            return list(values)
        got = f"{len(values)}" if is_list else f"a {type(values).__name__}"
        rule = f"values must be a list with one value for each of the {self.size} ranks, but got {got}."
        raise self.refuse(call, MismatchError(rule + (" Pass list(tensor)." if isinstance(values, Tensor) else "")))


def checked_rank(argument: str, rank: object, size: int) -> int:
    if hasattr(rank, "__index__") and not isinstance(rank, (bool, Tensor)) and 0 <= operator.index(rank) < size:
        return operator.index(rank)
    raise MismatchError(f"{argument}={rank!r} is not a rank of this context, whose ranks are 0 to {size - 1}.")


def renamed(error: EncodeError, name: str) -> EncodeError:
    """The error, with paths that start at `name` (such as `values[1]`) and not at `value`."""
    if name:
        error.args = (str(error).replace("value", name, 1),)
    return error


@functools.lru_cache(maxsize=1024)
def sign(label: str, call: str, detail: bytes = b"") -> bytes:
    return xxhash.xxh3_64_digest(f"{label}\0{call}\0".encode(errors="replace") + detail)
