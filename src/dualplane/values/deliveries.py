"""The collectives that move values unchanged: broadcast, all_gather, gather, scatter and all_to_all.

Each splits its values into messages and sends their headers in the handshake. For small plain values that is all.
Otherwise a `_Delivery` takes the remaining steps.
"""

from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any

from torch import Tensor

from dualplane.codec import Codec, footprints_of
from dualplane.collectives.communicator import Communicator
from dualplane.collectives.pending import PendingOp, complete
from dualplane.collectives.transfers import Transfer
from dualplane.config import SIZES
from dualplane.errors import DecodeError, EncodeError, MismatchError
from dualplane.memory.overlaps import Footprint
from dualplane.values.message import CPU_FOLLOWS, GPU_FOLLOWS, LONG, OUT, OVERLAP, Incoming, Message, Outgoing
from dualplane.values.operands import rename_paths

Arrange = Callable[[dict[int, Any]], Any]  # makes a call's result of the values by sender

_ALL_TO_ALL = "all_to_all()"
_LEAST_INLINE_BYTES = 256


def barrier(comm: Communicator) -> None:
    comm.handshake("barrier()")


def broadcast(comm: Communicator, codec: Codec, value: Any, src: int, out: Any) -> Any:
    src = comm.check_root("broadcast", "src", src)
    call = f"broadcast(src={src})"
    if comm.rank != src:
        flags, headers = comm.handshake(call, 0 if out is None else OUT)
        if not flags:
            return codec.join(headers[src][1:], ())
        return _Delivery(comm, codec, flags, itemgetter(src), shared={}).start(call, headers, out)
    message = _split(comm, codec, call, value, SIZES.inline)
    if out is None or out is value:
        flags, _ = comm.handshake(call, message.flags, message.header)
        if not flags:
            return value
        return _Delivery(comm, codec, flags, lambda _: value, shared={src: message}).start(call, {})
    flags, _ = comm.handshake(call, message.flags | OUT, message.header)
    return _Delivery(comm, codec, flags, itemgetter(src), shared={src: message}, own=message).start(call, {}, out)


def all_gather(comm: Communicator, codec: Codec, value: Any, call: str = "all_gather()") -> Any:
    message = _split(comm, codec, call, value, _inline_bytes_each(comm.size))
    flags, headers = comm.handshake(call, message.flags, message.header)
    if not flags:
        headers[comm.rank] = message.header
        return [codec.join(headers[src][1:], ()) for src in range(comm.size)]
    return _Delivery(comm, codec, flags, _by_rank, shared={comm.rank: message}, own=message).start(call, headers)


def gather(comm: Communicator, codec: Codec, value: Any, dst: int) -> PendingOp:
    dst = comm.check_root("gather", "dst", dst)
    arrange = _by_rank if comm.rank == dst else lambda _: None
    return _send_each(comm, codec, f"gather(dst={dst})", {dst: value}, "value", arrange)


def scatter(comm: Communicator, codec: Codec, values: Any, src: int) -> PendingOp:
    src = comm.check_root("scatter", "src", src)
    call = f"scatter(src={src})"
    values = one_for_each_rank(comm, call, values) if comm.rank == src else []
    return _send_each(comm, codec, call, dict(enumerate(values)), "values[{}]", itemgetter(src))


def all_to_all(comm: Communicator, codec: Codec, values: Any) -> PendingOp:
    values = one_for_each_rank(comm, _ALL_TO_ALL, values)
    return _send_each(comm, codec, _ALL_TO_ALL, dict(enumerate(values)), "values[{}]", _by_rank)


def one_for_each_rank(comm: Communicator, call: str, values: Any) -> list[Any]:
    """`values`, if there is one for each rank. Otherwise the call is refused."""
    is_list = isinstance(values, Sequence) and not isinstance(values, str | bytes | bytearray)
    if is_list and len(values) == comm.size:
        return list(values)
    got = f"{len(values)}" if is_list else f"a {type(values).__name__}"
    rule = f"values must be a list with one value for each of the {comm.size} ranks, but got {got}."
    raise comm.refuse(call, MismatchError(rule + (" Pass list(tensor)." if isinstance(values, Tensor) else "")))


def _send_each(
    comm: Communicator, codec: Codec, call: str, values: dict[int, Any], name: str, arrange: Arrange
) -> PendingOp:
    """Send each value to its own rank. `name` is what errors call it."""
    room = _inline_bytes_each(comm.size)
    messages = {dst: _split(comm, codec, call, value, room, name.format(dst)) for dst, value in values.items()}
    own = messages.pop(comm.rank, None)
    headers = {dst: message.header for dst, message in messages.items()}
    flags = 0
    for message in messages.values():
        flags |= message.flags
    if call == _ALL_TO_ALL and comm.size > SIZES.fan_out**2:  # its headers would swamp the top of the tree
        flags, _ = comm.handshake(call, flags)
        headers = comm.host_transfer.exchange_bytes(headers)
    else:
        flags, headers = comm.handshake(call, flags, addressed=headers)
    return _Delivery(comm, codec, flags, arrange, addressed=messages, own=own).start(call, headers)


def _split(comm: Communicator, codec: Codec, call: str, value: Any, room: int, name: str = "value") -> Outgoing:
    try:
        parts = codec.split(value)
    except EncodeError as error:
        raise comm.refuse(call, rename_paths(error, name)) from error.__cause__
    return Outgoing(codec, comm.nccl is not None, parts, room)


def _inline_bytes_each(size: int) -> int:
    """What may go in the handshake when every rank has something to say: less in a large world, since it adds up."""
    if size <= 8:
        return SIZES.inline
    return max(SIZES.inline * 8 // size, min(SIZES.inline, _LEAST_INLINE_BYTES))


def _by_rank(values: dict[int, Any]) -> list[Any]:
    return [values[src] for src in range(len(values))]


class _Delivery(PendingOp):
    """The steps of a delivery after its handshake.

    Args:
        flags: The handshake's, which say what follows it.
        arrange: Makes the result of the values that arrive.
        shared: In a call whose messages go to all ranks, this rank's own, if it has one, under its rank.
        addressed: In the other calls, this rank's messages by destination.
        own: A message that this rank also delivers to itself.
    """

    def __init__(
        self,
        comm: Communicator,
        codec: Codec,
        flags: int,
        arrange: Arrange,
        *,
        shared: Mapping[int, Outgoing] | None = None,
        addressed: Mapping[int, Outgoing] | None = None,
        own: Outgoing | None = None,
    ) -> None:
        self._comm = comm
        self._codec = codec
        self._flags = flags
        self._arrange = arrange
        self._is_shared = shared is not None
        self._sent = shared or addressed or {}
        self._own = own
        self._received: dict[int, Incoming] = {}  # from the other ranks
        self._arriving: dict[int, Incoming] = {}  # those, and the copy of `own`

    def start(self, call: str, headers: Mapping[int, bytes], out: Any = None) -> PendingOp:
        """All steps up to the launch."""
        self._read_skeletons(headers)
        if self._flags & OUT:
            self._check_out(call, out)
        for message in self._arriving.values():
            message.allocate()
        if self._flags & GPU_FOLLOWS and self._comm.nccl_transfer:
            self._transfer(self._comm.nccl_transfer, lambda message: message.on_gpu)
        return self

    def move(self) -> None:
        for outgoing in self._sent.values():
            outgoing.bundle()
        if self._flags & CPU_FOLLOWS:
            self._transfer(self._comm.host_transfer, lambda message: message.on_cpu)
        for message in self._received.values():
            message.unbundle()
        if self._own is not None:  # last, since it may write into what was being sent
            self._arriving[self._comm.rank].copy_from(self._own.tensors)

    def finish(self) -> Any:
        return self._arrange({src: message.join() for src, message in self._arriving.items()})

    def tensors(self) -> Sequence[Tensor]:
        messages = [*self._sent.values(), *self._arriving.values(), self._own]
        return [tensor for message in messages if message is not None for tensor in message.tensors]

    def _read_skeletons(self, headers: Mapping[int, bytes]) -> None:
        comm = self._comm
        try:
            self._received = {src: Incoming(self._codec, comm.nccl is not None, each) for src, each in headers.items()}
            if self._flags & LONG:
                self._transfer(comm.host_transfer, lambda message: message.long_skeleton)
            for message in self._received.values():
                message.read_specs()
        except DecodeError as error:
            if self._flags & (CPU_FOLLOWS | GPU_FOLLOWS | OUT):
                raise comm.monitor.damaged(None, error) from None  # there is no telling how much is coming
            raise
        self._arriving = dict(self._received)
        if self._own is not None:
            self._arriving[comm.rank] = self._own.to_self()

    def _check_out(self, call: str, out: Any) -> None:
        """A second handshake, so that nothing is delivered anywhere unless every out= fits.

        Tensors of an out= may overlap if the sender's do, as a flat buffer and its views. That takes two more rounds.
        """
        messages = [] if out is None else list(self._arriving.values())
        if self._confirm(call, lambda: any(message.match_out(out) for message in messages)):
            sent = [tensor for message in self._sent.values() for tensor in message.tensors]
            mine = {index: tuple(footprint) for index, footprint in footprints_of(sent).items()}
            everyones = complete(all_gather(self._comm, self._codec, mine))
            sources = {index: Footprint(*fields) for theirs in everyones for index, fields in theirs.items()}
            self._confirm(call, lambda: messages[0].check_overlaps(sources) if messages else None)

    def _confirm(self, call: str, has_overlap: Callable[[], object]) -> bool:
        """Whether any rank `has_overlap`. If that raises on one rank, all raise."""
        try:
            flags = OVERLAP if has_overlap() else 0
        except (MismatchError, DecodeError) as error:
            raise self._comm.refuse(call, error) from error.__cause__
        flags, _ = self._comm.handshake(call, flags)
        return bool(flags & OVERLAP)

    def _transfer(self, transfer: Transfer, tensors_of: Callable[[Message], Sequence[Tensor]]) -> None:
        sends = {dst: tensors for dst, message in self._sent.items() if (tensors := tensors_of(message))}
        recvs = {src: tensors for src, message in self._received.items() if (tensors := tensors_of(message))}
        if self._is_shared:
            transfer.share(sends | recvs)
        else:
            transfer.exchange(sends, recvs)
