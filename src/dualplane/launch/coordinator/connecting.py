"""Connect every rank's supervisor to the coordinator."""

from __future__ import annotations

import contextlib
import socket
from typing import NamedTuple

import torch.distributed as dist

from dualplane._version import __version__
from dualplane.errors import CommTimeoutError, PeerLostError
from dualplane.formatting import name_ranks
from dualplane.health import liveness
from dualplane.system import sockets
from dualplane.system.stopwatch import Stopwatch
from dualplane.world.launcher import Launcher, open_store
from dualplane.world.rendezvous import Rendezvous

_SETUP_SECONDS = 30.0  # Ranks finish their imports at different times, however short the timeout is.
_REMEDY = "Set GLOO_SOCKET_IFNAME on every host to the interface that joins them; `dualplane doctor` helps."


class CoordinatorSockets(NamedTuple):
    to_coordinator: socket.socket
    to_ranks: list[socket.socket]  # the coordinator's own ends, by rank: only rank 0 has any
    silence: float  # the longest that any rank asks for


def meet(launcher: Launcher | None, timeout: float, max_retries: int, silence: float) -> CoordinatorSockets:
    if launcher is None or launcher.world_size == 1:
        ours, coordinators = socket.socketpair()
        return CoordinatorSockets(ours, [coordinators], silence)
    rank, size, timeout = launcher.rank, launcher.world_size, max(timeout, _SETUP_SECONDS)
    store = dist.PrefixStore("run_elastic", open_store(launcher, timeout))
    meeting = Rendezvous(store, rank, size, timeout, lambda: None)
    with liveness.listen() as listener:
        card = {"address": listener.getsockname()[:2], "silence": silence}
        try:
            cards = meeting.open({"dualplane version": __version__, "max_retries": max_retries}, card)
        except CommTimeoutError as error:
            text = (
                f"{name_ranks(error.ranks)} of {size} did not call run_elastic within {timeout:g} s. Every rank must."
            )
            raise CommTimeoutError(text, error.ranks) from None
        silence = max(card["silence"] for card in cards)
        if rank != 0:
            return CoordinatorSockets(_call(tuple(cards[0]["address"]), meeting.prefix, rank), [], silence)
        others = _take_calls(listener, meeting.prefix, size)
    ours, coordinators = socket.socketpair()
    return CoordinatorSockets(ours, [coordinators, *others], silence)


def _call(address: tuple[str, int], secret: str, rank: int) -> socket.socket:
    try:
        connection = socket.create_connection(address, _SETUP_SECONDS)
        sockets.greet(connection, secret, rank)
    except OSError as error:
        raise PeerLostError(f"rank {rank} cannot reach rank 0 at {address[0]} ({error}). {_REMEDY}", [0]) from None
    return connection


def _take_calls(listener: socket.socket, secret: str, size: int) -> list[socket.socket]:
    arrived: dict[int, socket.socket] = {}
    stopwatch = Stopwatch()

    def check() -> None:
        if stopwatch.read() > _SETUP_SECONDS:
            missing = set(range(1, size)) - set(arrived)
            raise CommTimeoutError(f"{name_ranks(missing)} joined, but could not reach rank 0. {_REMEDY}", missing)

    listener.listen(size)
    callers = sockets.callers(listener, secret, check)
    with contextlib.ExitStack() as on_failure:
        while len(arrived) < size - 1:
            rank, _, connection = next(callers)
            arrived[rank] = on_failure.enter_context(connection)
        on_failure.pop_all()
    return [arrived[rank] for rank in sorted(arrived)]
