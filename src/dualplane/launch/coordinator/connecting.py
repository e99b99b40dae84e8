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
    """One supervisor's sockets, before its event loop makes links of them."""

    to_coordinator: socket.socket
    to_ranks: list[socket.socket]  # the coordinator's own ends, by rank: only rank 0 has any
    silence: float  # the longest that any rank asks for


def connect(launcher: Launcher | None, timeout: float, max_retries: int, silence: float) -> CoordinatorSockets:
    others = []
    if launcher is not None and launcher.world_size > 1:
        rank = launcher.rank
        size = launcher.world_size
        timeout = max(timeout, _SETUP_SECONDS)
        store = dist.PrefixStore("run_elastic", open_store(launcher, timeout))
        rendezvous = Rendezvous(store, rank, size, timeout, lambda: None)
        with liveness.listen() as listener:
            info = {"address": listener.getsockname()[:2], "silence": silence}
            try:
                peers = rendezvous.open({"dualplane version": __version__, "max_retries": max_retries}, info)
            except CommTimeoutError as error:
                text = f"{name_ranks(error.ranks)} of {size} did not call run_elastic within {timeout:g} s."
                raise CommTimeoutError(f"{text} Every rank must.", error.ranks) from None
            silence = max(peer["silence"] for peer in peers)
            if rank != 0:
                return CoordinatorSockets(
                    _connect_to_rank_zero(tuple(peers[0]["address"]), rendezvous.prefix, rank), [], silence
                )
            others = _accept_ranks(listener, rendezvous.prefix, size)
    ours, coordinators = socket.socketpair()
    return CoordinatorSockets(ours, [coordinators, *others], silence)


def _connect_to_rank_zero(address: tuple[str, int], secret: str, rank: int) -> socket.socket:
    try:
        connection = socket.create_connection(address, _SETUP_SECONDS)
        sockets.greet(connection, secret, rank)
    except OSError as error:
        raise PeerLostError(f"rank {rank} cannot reach rank 0 at {address[0]} ({error}). {_REMEDY}", [0]) from None
    return connection


def _accept_ranks(listener: socket.socket, secret: str, size: int) -> list[socket.socket]:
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
