"""send and recv. Each sender and receiver have a channel of their own, so no other call holds them up.

The sender offers a message's head, and the receiver answers. If either objects, they trade reports and raise the
same error; otherwise the tensors follow.

GPU tensors take NCCL only if both calls are blocking, and are otherwise staged through the control plane. An async
call would launch from its lane's thread, in no order with the rank's other launches, and a receive that spins on the
GPU can hold up the very send that its peer waits for.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import msgpack
from torch import Tensor

from dualplane.codec import Codec
from dualplane.collectives import conflicts
from dualplane.collectives.conflicts import Report
from dualplane.collectives.executor import Executor, PendingOp
from dualplane.collectives.transfers import HostTransfer, NcclTransfer
from dualplane.config import SIZES
from dualplane.errors import DecodeError, DualplaneError, EncodeError, MismatchError
from dualplane.transport.nccl import NcclTransport
from dualplane.transport.router import Router
from dualplane.values.message import Incoming, Message, Outgoing
from dualplane.world.topology import Topology

# An offer's first byte, and the whole of an answer. The answer is _DIRECT only if the offer was.
_DIRECT, _STAGED, _NO = b"d", b"s", b"!"


class Channel:
    """One direction between two ranks. `untangle` makes the error when the peer reports a deadlock."""

    def __init__(
        self,
        ends: tuple[int, int],
        topology: Topology,
        lane: Executor,
        wire: Router,
        codec: Codec,
        open_nccl: Callable[[], NcclTransport] | None,
        untangle: Callable[[Report, Any], DualplaneError],
    ) -> None:
        self.ends, self.lane = ends, lane
        self.sends = ends[0] == topology.rank
        self.peer = ends[1] if self.sends else ends[0]
        self.call = f"send(dst={self.peer})" if self.sends else f"recv(src={self.peer})"
        self.is_unanswered = False  # the peer has not come to the call that runs
        self.nccl: NcclTransport | None = None
        self._rank, self._codec, self._open_nccl, self._untangle = topology.rank, codec, open_nccl, untangle
        self._plane, self._host = wire[self.peer], HostTransfer(wire, topology)

    def send(self, value: Any, is_async: bool) -> PendingOp:
        try:
            parts = self._codec.split(value)
        except EncodeError as error:
            problem = error
        else:
            message = Outgoing(self._codec, self._open_nccl is not None, parts, max(SIZES.ride, len(parts[0])))
            answer = self._offer((_STAGED if is_async else _DIRECT) + message.head)
            if answer == _NO:
                raise self._quarrel(self.report())
            return self._transfer(message, answer)
        raise self.refuse(problem)

    def recv(self, out: Any, is_async: bool) -> PendingOp:
        offer = self._offer(None)
        answer, report = _NO, None
        try:
            if offer != _NO:
                message = Incoming(self._codec, self._open_nccl is not None, offer[1:])
                message.read_specs()
                if out is not None:
                    message.aim(out)
                message.prepare()
                answer = _STAGED if is_async else offer[:1]
        except (DecodeError, MismatchError) as error:
            report = self.report().with_problem(error)
        self._plane.send(self.peer, answer)
        if answer == _NO:
            raise self._quarrel(report or self.report())
        return self._transfer(message, answer)

    def refuse(self, problem: DualplaneError) -> DualplaneError:
        """Meet the peer's call only to stop it."""
        self._object()
        error = self._quarrel(self.report().with_problem(problem))
        error.__cause__ = problem.__cause__
        return error

    def break_deadlock(self, deadlock: Any) -> None:
        """Answer a call of the peer's that this rank is never going to meet."""
        self._object()
        self._trade(self.report(), deadlock)

    def report(self) -> Report:
        return Report(self.lane.describe(self.call), self.lane.site())

    def _offer(self, offer: bytes | None) -> bytes:
        self.is_unanswered = True
        if offer is not None:
            self._plane.send(self.peer, offer)
        frame = self._plane.recv(self.peer)
        self.is_unanswered = False
        return frame

    def _object(self) -> None:
        self._offer(_NO if self.sends else None)
        if not self.sends:
            self._plane.send(self.peer, _NO)

    def _trade(self, report: Report, deadlock: Any = None) -> tuple[Report, Any]:
        self._plane.send(self.peer, msgpack.packb((report, deadlock), unicode_errors="backslashreplace"))
        theirs, their_deadlock = msgpack.unpackb(self._plane.recv(self.peer), use_list=False)
        return Report(*theirs), their_deadlock

    def _quarrel(self, report: Report) -> DualplaneError:
        theirs, deadlock = self._trade(report)
        if deadlock is not None:
            return self._untangle(report, deadlock)
        sides = sorted([(self._rank, report), (self.peer, theirs)])
        return conflicts.explain({report: [rank] for rank, report in sides}, f"message {self.lane.watch.number}")

    def _transfer(self, message: Message, route: bytes) -> PendingOp:
        if route == _STAGED:
            message.host += message.device
        elif message.device and self._open_nccl:
            self.nccl = self.nccl or self._open_nccl()
            NcclTransfer(self.nccl).share({0: message.device})  # the sender is rank 0 of the pair's communicator
        loads = {self.peer: message.host} if message.host else {}
        return _Transfer(message, lambda: self._host.exchange(*((loads, {}) if self.sends else ({}, loads))))


class _Transfer(PendingOp):
    def __init__(self, message: Message, move: Callable[[], None]) -> None:
        self._message, self._move = message, move

    def move(self) -> None:
        self._move()

    def finish(self) -> Any:
        return self._message.join() if isinstance(self._message, Incoming) else None

    def tensors(self) -> Sequence[Tensor]:
        return self._message.tensors
