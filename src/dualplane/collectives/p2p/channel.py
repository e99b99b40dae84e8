"""One direction of send and recv between two ranks.

The sender offers a message's header, and the receiver answers. If either objects, they exchange reports and raise the
same error. Otherwise the tensors follow.

GPU tensors take NCCL only if both calls are blocking, and are otherwise staged through the control plane. An async
call would launch from its executor's thread, in no order with the rank's other launches, and a receive that spins on
the GPU can hold up the very send that its peer waits for.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import msgpack
from torch import Tensor

from dualplane.collectives import mismatch
from dualplane.collectives.executor import Executor
from dualplane.collectives.mismatch import CallReport
from dualplane.collectives.transfers import HostTransfer, NcclTransfer
from dualplane.errors import DualplaneError
from dualplane.transport.router import Routers
from dualplane.world.world import World

if TYPE_CHECKING:
    from dualplane.collectives.p2p.deadlock import DeadlockDetector

# An offer's first byte, and the whole of an answer. The answer is _DIRECT only if the offer was.
_DIRECT = b"d"
_STAGED = b"s"
_NO = b"!"


class Channel:
    """One rank's end of the connection from `src` to `dst`. It has its own executor, so no other call holds it up.

    The sender calls `offer`; the receiver `await_offer`, then `accept` or `reject`. Both then `launch` and `move`.
    """

    def __init__(self, world: World, routers: Routers, src: int, dst: int, deadlocks: DeadlockDetector) -> None:
        numbers = world.monitor.numbers
        self.ends = src, dst
        self.sends = src == world.rank
        self.peer = dst if self.sends else src
        self.call = f"send(dst={numbers[dst]})" if self.sends else f"recv(src={numbers[src]})"
        self.executor = Executor(world, routers, self.peer, lambda: deadlocks.check_channel(self))
        self.is_unanswered = False  # the peer has not come to the call that runs
        self.router = routers.for_pair(src, dst, self.executor.deadline)
        self._transport = self.router[self.peer]
        self._host_transfer = HostTransfer(self.router, world.topology)
        self._own_number = numbers[world.rank]
        self._peer_number = numbers[self.peer]
        self._deadlocks = deadlocks
        self._route = _STAGED  # of the latest message's GPU tensors

    def offer(self, header: bytes, is_async: bool) -> bool:
        """Send a message's header, and wait until the receiver has accepted it. Returns whether either is async."""
        self._route = self._meet((_STAGED if is_async else _DIRECT) + header)
        if self._route == _NO:
            raise self._explain(self.report())
        return self._route == _STAGED

    def await_offer(self) -> bytes:
        """The header of the next message."""
        offer = self._meet(None)
        if offer == _NO:
            raise self.reject(None)
        self._route = offer[:1]
        return offer[1:]

    def accept(self, is_async: bool) -> None:
        if is_async:
            self._route = _STAGED
        self._transport.send(self.peer, self._route)

    def reject(self, problem: DualplaneError | None) -> DualplaneError:
        """Turn down an offer. Returns the error, which both ranks raise."""
        self._transport.send(self.peer, _NO)
        return self._explain(self.report() if problem is None else self.report().with_problem(problem))

    def refuse(self, problem: DualplaneError) -> DualplaneError:
        """In place of `offer` or `await_offer`: meet the peer's call only to stop it."""
        self._object()
        return self._explain(self.report().with_problem(problem))

    def launch(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Enqueue the message's GPU tensors on NCCL. Returns those that must be staged with its CPU tensors instead."""
        if not tensors or self._route == _STAGED:
            return tensors
        nccl = self.executor.open_nccl("{}-{}".format(*self.ends), 0 if self.sends else 1, 2)
        NcclTransfer(nccl).share({0: tensors})
        return ()

    def move(self, tensors: Sequence[Tensor]) -> None:
        """Send or fill the message's CPU tensors."""
        loads = {self.peer: tensors} if tensors else {}
        if self.sends:
            self._host_transfer.exchange(loads, {})
        else:
            self._host_transfer.exchange({}, loads)

    def break_deadlock(self, deadlock: Any) -> None:
        """Answer a call of the peer's that this rank is never going to meet."""
        self._object()
        self._exchange_reports(self.report(), deadlock)

    def report(self) -> CallReport:
        return self.executor.report(self.call)

    def _meet(self, offer: bytes | None) -> bytes:
        """Send the offer, if there is one, and wait for the peer's frame."""
        self.is_unanswered = True
        if offer is not None:
            self._transport.send(self.peer, offer)
        frame = self._transport.recv(self.peer)
        self.is_unanswered = False
        return frame

    def _object(self) -> None:
        self._meet(_NO if self.sends else None)
        if not self.sends:
            self._transport.send(self.peer, _NO)

    def _exchange_reports(self, report: CallReport, deadlock: Any = None) -> tuple[CallReport, Any]:
        mine = msgpack.packb((report, deadlock), unicode_errors="backslashreplace")
        theirs, their_deadlock = msgpack.unpackb(self._transport.exchange({self.peer: mine})[self.peer], use_list=False)
        return CallReport(*theirs), their_deadlock

    def _explain(self, report: CallReport) -> DualplaneError:
        theirs, deadlock = self._exchange_reports(report)
        if deadlock is not None:
            return self._deadlocks.resolve(report, deadlock)
        sides = {side: [rank] for rank, side in sorted([(self._own_number, report), (self._peer_number, theirs)])}
        return mismatch.explain(sides, f"message {self.executor.deadline.number}")
