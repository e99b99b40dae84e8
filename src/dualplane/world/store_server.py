"""The store that rank 0 serves where no torchrun does, and the count of its users, which decides when it ends.

Closing a context is no barrier, so peers may need the store after rank 0 has closed, or may already be back for
another context. Each therefore checks in and out on the store itself, and it ends once all have checked out.
"""

from __future__ import annotations

import atexit
import contextlib
import ipaddress
import os
import socket
import threading
import time
from collections.abc import Iterable
from datetime import timedelta
from functools import partial
from socket import AF_INET, AF_INET6

import torch.distributed as dist

from dualplane.errors import ignoring
from dualplane.system.jobs import start_job

_SIZE = "dualplane/world size"
_ARRIVALS = "dualplane/arrivals"  # a count, which gives each check-in its number
_DEPARTURES = "dualplane/departures"  # the numbers that were checked out, some of them twice
_ENDED = -(1 << 40)  # in place of the arrivals, and negative however many more come
_IDLE_SECONDS = 0.2  # so that contexts which follow each other at once keep their store

_servers: dict[int, StoreServer] = {}  # by port
_inherited: list[StoreServer] = []  # ending these would wait for threads that a forked child does not have


class StoreLease(contextlib.ExitStack):
    """One rank's hold on the job's store, which closing releases. It is empty if the store is not rank 0's to end."""

    number: int | None = None  # from `check_in`


class StoreServer:
    """A store in this process. It ends when this process has released it, and every rank has checked out."""

    def __init__(self, host: str, port: int, world_size: int, timeout: timedelta) -> None:
        self._port = port
        self.listener = _listen(host, port)
        self._store: dist.Store | None = dist.TCPStore(
            host,
            port,
            is_master=True,
            timeout=timeout,
            wait_for_workers=False,
            multi_tenant=True,
            master_listen_fd=self.listener,
        )
        if self._store.add(_ARRIVALS, 0) < 0:  # the program shares it, and has kept it up since an earlier end
            self._store.set(_DEPARTURES, "")
            self._store.set(_ARRIVALS, "0")
        self._store.set(_SIZE, str(world_size))
        self._store.append(_DEPARTURES, "")  # type: ignore[attr-defined]
        self._holders = 1
        self._change = threading.Condition()
        _servers[port] = self
        threading.Thread(target=self._end_when_unused, name="dualplane-store", daemon=True).start()

    def hold(self) -> bool:
        """Keep the store up until `release`. Returns False if it is too late."""
        with self._change:
            self._holders += 1
            return self._store is not None

    def release(self) -> None:
        with self._change:
            self._holders -= 1
            self._change.notify()

    def _end_when_unused(self) -> None:
        departures = -1
        while True:
            with self._change:
                self._change.wait_for(lambda: not self._holders)
                assert self._store is not None
                if self._store.add(_ARRIVALS, 0) == departures:  # as counted before the pause
                    if _has_other_users(self._store):
                        return
                    # If still no more have checked in, turn away all who come later, in one step.
                    if int(self._store.compare_set(_ARRIVALS, str(departures), str(_ENDED))) < 0:
                        self.listener = None
                        self._store = None
                        del _servers[self._port]
                        return
                departures = len(set(self._store.get(_DEPARTURES).split()))
            time.sleep(_IDLE_SECONDS)


def serve(host: str, port: int, world_size: int, timeout: timedelta) -> StoreServer:
    """This process's server on a port, held for the caller."""
    server = _servers.get(port)
    return server if server is not None and server.hold() else StoreServer(host, port, world_size, timeout)


def check_in(store: dist.Store) -> int | None:
    """Keep the store up until the number that this returns is checked out. Returns None if it is too late."""
    number = store.add(_ARRIVALS, 1)
    return number if number > 0 else None


def check_out(store: dist.Store, numbers: Iterable[int]) -> None:
    """It never waits long: the store may be gone, or a set-up that was given up may still be blocked in it."""
    text = "".join(f"{number} " for number in numbers)
    append = partial(store.append, _DEPARTURES, text)  # type: ignore[attr-defined]  # unlike `add`, it awaits no answer
    start_job(append).wait(_IDLE_SECONDS)


def is_short_of_ranks(store: dist.Store) -> bool:
    """Whether a store belongs to a job that is still starting."""
    return 0 <= store.add(_ARRIVALS, 0) < int(store.get(_SIZE))


def _has_other_users(store: dist.Store) -> bool:
    """Whether the program meets here too, as a peer does that is early for a plain `init_process_group`."""
    count = store.num_keys()  # with those that torch keeps for itself, and does not list
    return count > sum(key.startswith("dualplane/") for key in store.list_keys())


def _listen(host: str, port: int) -> int | None:
    """A listening socket's descriptor, or None if the port is taken: torch then shares its own server, or says why.

    It listens on `host` alone if that is an address of this machine. A name may mean another address to other hosts:
    Debian, for one, resolves a host's own name to loopback.
    """
    listen = partial(socket.create_server, backlog=socket.SOMAXCONN)
    with ignoring(ValueError, OSError):
        address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
        if not address.is_unspecified:
            return listen((str(address), port), family=AF_INET if address.version == 4 else AF_INET6).detach()
    with ignoring(OSError):
        takes_both = socket.has_dualstack_ipv6()
        return listen(("", port), family=AF_INET6 if takes_both else AF_INET, dualstack_ipv6=takes_both).detach()
    return None


@atexit.register
def _hold_until_exit() -> None:
    """A thread that came back from torch while Python shuts down would abort the process."""
    for server in list(_servers.values()):
        server.hold()


def _disown_in_child() -> None:
    """A DataLoader worker that kept the socket would keep the port open, and taken."""
    while _servers:
        _, server = _servers.popitem()
        _inherited.append(server)
        if server.listener is not None:
            os.close(server.listener)


os.register_at_fork(after_in_child=_disown_in_child)
