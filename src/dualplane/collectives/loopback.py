"""A rank's messages to itself, which a ring of one rank sends. They are copied at once, and wait in a queue."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

from dualplane.codec import Codec
from dualplane.collectives.lane import Handle
from dualplane.collectives.message import Incoming, Message, Outgoing
from dualplane.errors import DualplaneError, MismatchError


class Receipt(Handle[Any]):
    """A call that needs no other rank. Nothing can happen to it during a wait, so `if_unmet` is its error then."""

    def __init__(self, out: Any, if_unmet: Callable[[Receipt], DualplaneError]) -> None:
        self.out, self._if_unmet = out, if_unmet
        self._is_met, self._outcome, self._error = False, None, None

    def meet(self, work: Callable[[], Any]) -> None:
        self._is_met = True
        try:
            self._outcome = work()
        except DualplaneError as error:
            self._error = error

    def done(self) -> bool:
        return self._is_met

    def wait(self) -> Any:
        if not self._is_met:
            self._is_met, self._error = True, self._if_unmet(self)
        if self._error is not None:
            raise self._error
        return self._outcome


class Loopback:
    def __init__(self, codec: Codec, rank: int) -> None:
        self._codec, self._rank = codec, rank
        self._messages: deque[Incoming] = deque()
        self._receives: deque[Receipt] = deque()

    def send(self, value: Any) -> Receipt:
        receipt = Receipt(None, self._withdraw)
        receipt.meet(lambda: self._messages.append(_copy(Outgoing(self._codec, False, self._codec.split(value), 0))))
        self._match()
        return receipt

    def recv(self, out: Any) -> Receipt:
        self._receives.append(receipt := Receipt(out, self._withdraw))
        self._match()
        return receipt

    def _match(self) -> None:
        if self._messages and self._receives:
            message, receipt = self._messages.popleft(), self._receives.popleft()
            receipt.meet(lambda: (message if receipt.out is None else _copy(message, receipt.out)).join())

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
