"""send and recv of values: over a channel to another rank, or through a queue to this rank itself."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from dualplane import _torch
from dualplane.codec import Codec
from dualplane.collectives.communicator import Communicator
from dualplane.collectives.p2p.channel import Channel
from dualplane.collectives.pending import AsyncCall, PendingOp
from dualplane.config import SIZES
from dualplane.errors import DecodeError, EncodeError, MismatchError
from dualplane.values.message import Incoming, Message, Outgoing


class PointToPoint:
    """A context's `send` and `recv`. A message to this rank itself, as in a ring of one, is copied at once."""

    def __init__(self, comm: Communicator, codec: Codec) -> None:
        self._comm = comm
        self._codec = codec
        self._own_messages: deque[Incoming] = deque()
        self._own_receives: dict[AsyncCall, Any] = {}  # each with its out=, the oldest first

    @_torch.not_compiled
    def send(self, value: Any, dst: Any, timeout: Any, async_op: bool) -> Any:
        comm = self._comm
        dst = comm.check_rank("dst", dst)
        if dst == comm.rank:
            handle = self._new_handle(value)
            handle.advance(lambda: self._queue_copy(value))
            return self._match_own(handle, async_op)
        return self._run(comm.channels.between(comm.rank, dst), send, value, timeout, async_op)

    @_torch.not_compiled
    def recv(self, src: Any, out: Any, timeout: Any, async_op: bool) -> Any:
        comm = self._comm
        src = comm.check_rank("src", src)
        if src == comm.rank:
            handle = self._new_handle(out)
            self._own_receives[handle] = out
            return self._match_own(handle, async_op)
        return self._run(comm.channels.between(src, comm.rank), recv, out, timeout, async_op)

    def _run(self, channel: Channel, call: Callable[..., PendingOp], operand: Any, timeout: Any, async_op: bool) -> Any:
        args = (channel, self._codec, self._comm.nccl is not None, operand, async_op)
        return channel.executor.dispatch(self._comm.label, call, args, timeout, async_op, False, channel.refuse)

    def _new_handle(self, operand: Any) -> AsyncCall:
        """For a call that needs no other rank. All such copies are made on one side stream."""
        comm = self._comm
        comm.monitor.check()
        return AsyncCall(comm.executor.side_stream(), comm.monitor, operand, self._withdraw)

    def _queue_copy(self, value: Any) -> PendingOp:
        message = Outgoing(self._codec, False, self._codec.split(value), 0)
        self._own_messages.append(_copy(message, None))
        return _PendingMessage(message)

    def _match_own(self, handle: AsyncCall, async_op: bool) -> Any:
        """Give the oldest message to the oldest receive, if there are both. Returns what `handle`'s call does."""
        if self._own_messages and self._own_receives:
            message = self._own_messages.popleft()
            receive = next(iter(self._own_receives))
            out = self._own_receives.pop(receive)
            receive.advance(lambda: _PendingMessage(message if out is None else _copy(message, out)))
        return handle if async_op else handle.wait()

    def _withdraw(self, receive: AsyncCall) -> None:
        """Nothing can be sent while this rank waits."""
        del self._own_receives[receive]
        rank = self._comm.rank
        receive.fail(MismatchError(f"rank {rank} waits for a message from itself. Send it first.", [rank]))


def send(channel: Channel, codec: Codec, has_nccl: bool, value: Any, is_async: bool) -> PendingOp:
    try:
        parts = codec.split(value)
    except EncodeError as error:
        raise channel.refuse(error) from error.__cause__
    message = Outgoing(codec, has_nccl, parts, max(SIZES.inline, len(parts[0])))
    channel.offer(message.header, is_async)
    staged = channel.launch(message.on_gpu)
    return _PendingMessage(message, channel, staged)


def recv(channel: Channel, codec: Codec, has_nccl: bool, out: Any, is_async: bool) -> PendingOp:
    header = channel.await_offer()
    try:
        message = Incoming(codec, has_nccl, header)
        message.read_specs()
        _allocate(message, out)
    except (DecodeError, MismatchError) as error:
        raise channel.reject(error) from None
    channel.accept(is_async)
    staged = channel.launch(message.on_gpu)
    return _PendingMessage(message, channel, staged)


def _copy(message: Message, out: Any) -> Incoming:
    twin = message.to_self()
    _allocate(twin, out)
    twin.copy_from(message.tensors)
    return twin


def _allocate(message: Incoming, out: Any) -> None:
    if out is not None:
        message.match_out(out)
        message.check_overlaps(None)
    message.allocate()


class _PendingMessage(PendingOp):
    """A message whose CPU tensors, and `staged` GPU tensors, have yet to cross its channel, if it has one."""

    def __init__(self, message: Message, channel: Channel | None = None, staged: Sequence[Tensor] = ()) -> None:
        self._message = message
        self._channel = channel
        self._staged = staged

    def move(self) -> None:
        if self._channel is not None:
            if isinstance(self._message, Outgoing):
                self._message.bundle()
            self._channel.move([*self._message.on_cpu, *self._staged])
        if isinstance(self._message, Incoming):
            self._message.unbundle()

    def finish(self) -> Any:
        return self._message.join() if isinstance(self._message, Incoming) else None

    def tensors(self) -> Sequence[Tensor]:
        return self._message.tensors
