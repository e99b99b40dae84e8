"""A rank's messages to itself, which a ring of one rank sends. They are copied at once, and wait in a queue."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

from dualplane import accelerator
from dualplane.codec import Codec
from dualplane.collectives.executor import Handle
from dualplane.collectives.streams import SideStreamWork
from dualplane.errors import DualplaneError, MismatchError, raise_if_interruption
from dualplane.values.message import Incoming, Message, Outgoing


class Receipt(Handle[Any]):
    """A call that needs no other rank. Nothing can happen to it during a wait, so `if_unmet` is its error then."""

    def __init__(self, operand: Any, detour: SideStreamWork, if_unmet: Callable[[Receipt], DualplaneError]) -> None:
        self.operand = operand  # the value to send, or the `out=`
        self._detour = detour
        self._if_unmet = if_unmet
        self._is_met = False
        self._outcome = self._error = None
        self._arrived: Incoming | None = None

    def meet(self, copy: Callable[[], Message]) -> None:
        """Do the call's copying, which returns the message that it has read or written."""
        self._is_met = True
        try:
            with self._detour.taken():
                message = copy()
                self._detour.hold(message.tensors)
        except DualplaneError as error:
            raise_if_interruption(error)
            self._error = error
        else:
            self._arrived = message if isinstance(message, Incoming) else None

    def done(self) -> bool:
        return self._is_met and self._detour.is_over()

    def wait(self) -> Any:
        if not self._is_met:
            self._is_met, self._error = True, self._if_unmet(self)
        if self._error is not None:
            raise self._error
        self._detour.rejoin(self._arrived.tensors if self._arrived else ())
        self.operand = None
        if self._arrived is not None:
            self._outcome = self._arrived.join()
            self._arrived = None
        return self._outcome


class Loopback:
    """The queues of a rank's sends to itself and of its receives. All GPU copies are made on one side stream."""

    def __init__(self, codec: Codec, rank: int, side_stream: Callable[[], accelerator.Stream | None]) -> None:
        self._codec, self._rank, self._side_stream = codec, rank, side_stream
        self._messages: deque[Incoming] = deque()
        self._receives: deque[Receipt] = deque()

    def send(self, value: Any) -> Receipt:
        def copy() -> Outgoing:
            message = Outgoing(self._codec, False, self._codec.split(value), 0)
            self._messages.append(_copy(message))
            return message

        receipt = Receipt(value, SideStreamWork(self._side_stream()), self._withdraw)
        receipt.meet(copy)
        self._match()
        return receipt

    def recv(self, out: Any) -> Receipt:
        receipt = Receipt(out, SideStreamWork(self._side_stream()), self._withdraw)
        self._receives.append(receipt)
        self._match()
        return receipt

    def _match(self) -> None:
        if self._messages and self._receives:
            message, receipt = self._messages.popleft(), self._receives.popleft()
            receipt.meet(lambda: message if receipt.operand is None else _copy(message, receipt.operand))

    def _withdraw(self, receipt: Receipt) -> DualplaneError:
        self._receives.remove(receipt)
        return MismatchError(f"rank {self._rank} waits for a message from itself. Send it first.", [self._rank])


def _copy(message: Message, out: Any = None) -> Incoming:
    twin = message.to_self()
    if out is not None:
        twin.aim(out)
    twin.prepare()
    twin.copy_from(message.tensors)
    return twin
