"""The collectives that move values unchanged: broadcast, gather, scatter and their kin."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from dualplane.collectives.executor import PendingOp, complete
from dualplane.collectives.handshake import BULK, DEVICE, LONG, OUT, OVERLAP
from dualplane.collectives.team import Team
from dualplane.collectives.transfers import Transfer
from dualplane.config import SIZES
from dualplane.errors import DecodeError, MismatchError
from dualplane.memory.overlaps import Footprint
from dualplane.values.message import BARE, Incoming, Message, Outgoing

_ALL_TO_ALL = "all_to_all()"


def barrier(team: Team) -> None:
    team.agree("barrier()")


def broadcast(team: Team, value: Any, src: int, out: Any) -> Any:
    src = team.root("broadcast", "src", src)
    call = f"broadcast(src={src})"
    if team.rank != src:
        flags, mail = team.agree(call, 0 if out is None else OUT)
        if not flags:
            return team.codec.join(mail[src][1:], ())
        return _Delivery(team, call, flags, mail, {}, lambda values: values[src], shared=True, out=out)
    out = None if out is value else out
    parts = team.split(call, value)
    if out is None and not parts[1] and len(parts[0]) <= SIZES.ride:
        flags, _ = team.agree(call, 0, BARE + parts[0])
        if not flags:
            return value
        mine = _outgoing(team, parts, SIZES.ride)
    else:
        mine = _outgoing(team, parts, SIZES.ride)
        flags, _ = team.agree(call, mine.flags | (0 if out is None else OUT), mine.head)
    keep = None if out is None else mine
    return _Delivery(team, call, flags, {}, {src: mine}, lambda values: values.get(src, value), True, keep, out)


def all_gather(team: Team, value: Any) -> Any:
    call = "all_gather()"
    parts = team.split(call, value)
    if not parts[1] and len(parts[0]) <= team.room_each:
        flags, mail = team.agree(call, 0, head := BARE + parts[0])
        if not flags:
            mail[team.rank], join = head, team.codec.join
            return [join(mail[src][1:], ()) for src in range(team.size)]
        mine = _outgoing(team, parts, team.room_each)
    else:
        mine = _outgoing(team, parts, team.room_each)
        flags, mail = team.agree(call, mine.flags, mine.head)
    return _Delivery(team, call, flags, mail, {team.rank: mine}, _by_rank, shared=True, keep=mine)


def gather(team: Team, value: Any, dst: int) -> Any:
    dst = team.root("gather", "dst", dst)
    return _address(team, f"gather(dst={dst})", {dst: value}, "", _by_rank if team.rank == dst else lambda _: None)


def scatter(team: Team, values: Any, src: int) -> Any:
    src = team.root("scatter", "src", src)
    call = f"scatter(src={src})"
    by_dst = dict(enumerate(team.one_each(call, values))) if team.rank == src else {}
    return _address(team, call, by_dst, "values[{}]", lambda values: values[src])


def all_to_all(team: Team, values: Any) -> Any:
    return _address(team, _ALL_TO_ALL, dict(enumerate(team.one_each(_ALL_TO_ALL, values))), "values[{}]", _by_rank)


def _address(
    team: Team, call: str, values: dict[int, Any], name: str, arrange: Callable[[dict[int, Any]], Any]
) -> PendingOp:
    """Send each value to its own rank."""
    sent = {
        dst: _outgoing(team, team.split(call, value, name.format(dst)), team.room_each) for dst, value in values.items()
    }
    keep, flags = sent.pop(team.rank, None), 0
    for message in sent.values():
        flags |= message.flags
    heads = {dst: message.head for dst, message in sent.items()}
    if call == _ALL_TO_ALL and team.size > SIZES.fan_out**2:  # its heads would swamp the top of the tree
        flags, _ = team.agree(call, flags)
        for dst, head in heads.items():
            team.wire[dst].send(dst, head)
        mail = {src: team.wire[src].recv(src) for src in heads}
    else:
        flags, mail = team.agree(call, flags, addressed=heads)
    return _Delivery(team, call, flags, mail, sent, arrange, shared=False, keep=keep)


def _outgoing(team: Team, parts: Any, room: int) -> Outgoing:
    return Outgoing(team.codec, team.nccl is not None, parts, room)


def _by_rank(values: dict[int, Any]) -> list[Any]:
    return [values[src] for src in range(len(values))]


class _Delivery(PendingOp):
    """Everything after the agree round. `sent` is by destination, or under this rank if it is `shared` by all.

    `keep` is a message that this rank also delivers to itself, and `arrange` makes the result of the values by sender.
    """

    def __init__(
        self,
        team: Team,
        call: str,
        flags: int,
        mail: Mapping[int, bytes],
        sent: Mapping[int, Outgoing],
        arrange: Callable[[dict[int, Any]], Any],
        shared: bool,
        keep: Outgoing | None = None,
        out: Any = None,
    ) -> None:
        self._team, self._flags, self._sent, self._arrange, self._shared = team, flags, sent, arrange, shared
        self._keep = keep
        try:
            self._received = {src: Incoming(team.codec, team.nccl is not None, head) for src, head in mail.items()}
            if flags & LONG:
                self._carry(team.host, lambda message: [] if message.long is None else [message.long])
            for message in self._received.values():
                message.read_specs()
        except DecodeError as error:
            if flags & (BULK | DEVICE | OUT):
                raise team.lane.watch.monitor.damaged(None, error) from None  # there is no telling how much is coming
            raise
        self._all = self._received if keep is None else {**self._received, team.rank: keep.to_self()}
        if flags & OUT:
            self._check_out(call, out)
        for message in self._all.values():
            message.prepare()
        if flags & DEVICE and team.device:
            self._carry(team.device, lambda message: message.device)

    def move(self) -> None:
        if self._flags & BULK:
            self._carry(self._team.host, lambda message: message.host)
        if self._keep is not None:  # last, since it may write into what was being sent
            self._all[self._team.rank].copy_from(self._keep.tensors)

    def finish(self) -> Any:
        return self._arrange({src: message.join() for src, message in self._all.items()})

    def tensors(self) -> Sequence[Tensor]:
        messages = [*self._sent.values(), *self._all.values(), *([self._keep] if self._keep else [])]
        return [tensor for message in messages for tensor in message.tensors]

    def _check_out(self, call: str, out: Any) -> None:
        """A second round, so that nothing is delivered anywhere unless every out= fits.

        Tensors of an out= may overlap if the sender's do, as a flat buffer and its views. That takes two more rounds.
        """
        messages = [] if out is None else list(self._all.values())
        if self._agree_on(call, lambda: any(message.aim_loosely(out) for message in messages)) & OVERLAP:
            mine = [tuple(Footprint.of(tensor)) for message in self._sent.values() for tensor in message.tensors]
            sources = [Footprint(*fields) for theirs in complete(all_gather(self._team, mine)) for fields in theirs]
            self._agree_on(call, lambda: messages[0].check_overlaps(sources) if messages else None)

    def _agree_on(self, call: str, check: Callable[[], object]) -> int:
        """A round that fails everywhere if `check` fails anywhere. `check` says whether this rank has an overlap."""
        try:
            flags = OVERLAP if check() else 0
        except (MismatchError, DecodeError) as error:
            problem = error
        else:
            return self._team.agree(call, flags)[0]
        raise self._team.refuse(call, problem)

    def _carry(self, carrier: Transfer, tensors_of: Callable[[Message], Sequence[Tensor]]) -> None:
        sends = {dst: tensors for dst, message in self._sent.items() if (tensors := tensors_of(message))}
        recvs = {src: tensors for src, message in self._received.items() if (tensors := tensors_of(message))}
        if self._shared:
            carrier.share(sends | recvs)
        else:
            carrier.exchange(sends, recvs)
