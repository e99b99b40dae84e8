"""Opening a world: meet, connect, choose devices, make groups. And closing it again."""

from __future__ import annotations

import contextlib
import os
import socket
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from dualplane import _torch, accelerator
from dualplane._version import __version__
from dualplane.config import SIZES, Options
from dualplane.errors import CommTimeoutError, DualplaneError, UsageError, is_interruption
from dualplane.health import faults, liveness
from dualplane.health.faults import Fault
from dualplane.health.monitor import Monitor
from dualplane.system import descriptors
from dualplane.system.descriptors import Budget
from dualplane.system.stopwatch import Stopwatch
from dualplane.system.threads import run_aside
from dualplane.world import devices, store_server
from dualplane.world.groups import Groups, count_descriptors
from dualplane.world.host import SOCKETS_PER_PAIR, Host
from dualplane.world.job_spec import JobSpec
from dualplane.world.nccl_groups import NcclGroups
from dualplane.world.rendezvous import Rendezvous
from dualplane.world.topology import RankTree, Topology

_SETUP_SECONDS = 30.0  # once everybody has come, a short timeout is no reason to give up on connecting
_SPARE_DESCRIPTORS = 4  # for what is open only for a moment, and NCCL's connections to the store


class World:
    """The ranks of one context, and every connection between them."""

    def __init__(self, ticket: JobSpec, options: Options, device: torch.device | None) -> None:
        self.rank, self.size, self.global_ranks = ticket.rank, len(ticket.global_ranks), ticket.global_ranks
        self.options = options
        with contextlib.ExitStack() as self._resources:
            self._resources.push(ticket.lease.release)
            meeting = Rendezvous(ticket.store, self.rank, self.size, options.timeout, ticket.check)
            cards = self._meet(meeting, ticket)
            try:
                self._survey(meeting, cards, ticket, device)
                self._make_groups(meeting.prefix, ticket)
            except BaseException as error:
                if is_interruption(error):
                    self.monitor.declare(faults.exception(error, self.rank))
                elif isinstance(error, DualplaneError):
                    self.monitor.leave(0)  # every rank comes to the same error: do not pass for dead meanwhile
                    meeting.linger()
                elif isinstance(error, OSError | RuntimeError):
                    raise self._explain_failed_setup(error) from error
                raise
            self._resources = self._resources.pop_all()

    def _meet(self, meeting: Rendezvous, ticket: JobSpec) -> list[dict[str, Any]]:
        """Trade addresses and start the monitor. From here on, a death is noticed."""
        terms = {"dualplane version": __version__, **self.options.model_dump(exclude={"timeout"})}
        budget = descriptors.measure()
        card: dict[str, Any] = {"host": socket.gethostname(), "pid": os.getpid(), "descriptors": budget}
        if budget.spare < self._descriptors_to_meet():
            self._introduce(meeting, terms, card)  # only to tell the others: it raises
        self.host = Host(self.options.shared_memory and self.size > 1, self.size)
        self._resources.callback(self.host.close)
        with liveness.listen() as listener:
            card |= {"address": listener.getsockname()[:2], "memory": self.host.card}
            card |= {"agent": ticket.agent, "makes_default": ticket.makes_default, "lease": ticket.lease.number}
            cards = self._introduce(meeting, terms, card)
            meeting.timeout = max(meeting.timeout, _SETUP_SECONDS)
            connected = liveness.connect(listener, self.rank, cards, meeting.prefix, self._patience(meeting.check))
        self.monitor = Monitor(self.rank, [f"pid {card['pid']} on {card['host']}" for card in cards], connected)
        self._resources.callback(self.monitor.close)
        if self.rank == 0 and ticket.lease.number is not None:
            self._resources.callback(self._void_leases, ticket.store, [card["lease"] for card in cards])
        self._makes_default = all(card["makes_default"] for card in cards)
        meeting.check = self.monitor.check
        return cards

    def _void_leases(self, store: dist.Store, numbers: list[int | None]) -> None:
        """After a fault no rank needs the store for this context, and a dead one would keep it up for ever."""
        if self.monitor.fault is not faults.CLOSED:
            store_server.check_out(store, filter(None, numbers))

    def _introduce(self, meeting: Rendezvous, terms: dict[str, Any], card: dict[str, Any]) -> list[dict[str, Any]]:
        """Every rank's card, if all have the descriptors to go on."""
        cards = meeting.open(terms, card)
        budgets = {rank: Budget(*card["descriptors"]) for rank, card in enumerate(cards)}
        try:
            descriptors.require(budgets, dict.fromkeys(budgets, self._descriptors_to_meet()))
        except UsageError:
            meeting.linger()
            raise
        return cards

    def _descriptors_to_meet(self) -> int:
        """For a moment, a liveness line takes three. The host's socket and segment, and the monitor, take the rest."""
        return 3 * len(liveness.neighbours(self.rank, self.size)) + 5

    def _descriptors_to_connect(self, mates: int) -> int:
        """What shared memory and the groups take, on a rank whose host has `mates` ranks."""
        gloo_groups = 1 + self._makes_default + (mates < self.size)
        return (mates - 1) * (SOCKETS_PER_PAIR + 1) + count_descriptors(gloo_groups, self.size) + _SPARE_DESCRIPTORS

    def _survey(
        self, meeting: Rendezvous, cards: list[dict[str, Any]], ticket: JobSpec, device: torch.device | None
    ) -> None:
        """Settle who shares a host, and which device and backend to use."""
        places = [(card["host"], card["agent"]) for card in cards]
        before_me = places[: self.rank].count(places[self.rank])
        self.spans_machines = len({card["address"][0] for card in cards}) > 1
        self.local_rank = before_me if ticket.local_rank is None else ticket.local_rank
        index = self.local_rank if ticket.device_index is None else ticket.device_index
        self.device = devices.choose_device(device, index, ticket.adopted)
        memories = [card["memory"] for card in cards]
        mine = [self.host.find_leader(self.rank, memories), devices.nccl_identity(self.device), descriptors.measure()]
        leaders, identities, budgets = zip(*meeting.share("survey", mine), strict=True)
        self.backend = devices.choose_backend(self.options.data_backend, list(identities), self.rank)
        hosts: dict[int, list[int]] = {}
        for rank, leader in enumerate(leaders):
            hosts.setdefault(leader, []).append(rank)
        needs = {rank: self._descriptors_to_connect(len(hosts[leader])) for rank, leader in enumerate(leaders)}
        descriptors.require({rank: Budget(*budget) for rank, budget in enumerate(budgets)}, needs)
        self.topology = Topology(RankTree(list(hosts.values()), SIZES.fan_out), self.rank)
        self.mates = tuple(hosts[leaders[self.rank]])
        self.host.attach(self.rank, self.mates, memories, meeting.prefix, self._patience(self.monitor.check))

    def _make_groups(self, prefix: str, ticket: JobSpec) -> None:
        self.store = dist.PrefixStore(prefix, ticket.store)
        self.nccl = NcclGroups(self.monitor, self.device, self.options.timeout)
        if accelerator.is_gpu(self.device) and ticket.adopted in _torch.registered_nccl_groups():
            self.nccl.expect_unseen_launches()
        name = prefix.replace("/", "-")
        self.groups = Groups(self.store, name, self.rank, self.global_ranks, self.options.timeout, self.nccl)
        self._resources.callback(self.groups.close)
        self.monitor.on_fault.append(self.groups.abort)
        self.wire_group: dist.ProcessGroup | None = None
        self._public: dict[str, dist.ProcessGroup] = {}

        def make() -> None:
            if self.backend == "nccl":
                self.groups.prepare_for_nccl()
            if self._makes_default:
                self.groups.make_default(self.backend, ticket.lease.release)
            else:
                self.groups.share_default()
            self._public["control"] = self._public["data"] = self.groups.make_public("gloo")
            if self.backend == "nccl":
                self._public["data"] = self.groups.make_public("nccl")
            if len(self.mates) < self.size:
                self.wire_group = self.groups.make_private_gloo()

        run_aside(make, self._patience(self.monitor.check))
        self.monitor.muster(self._patience(self.monitor.check))  # a rank that left now would break the others' set-up

    def _patience(self, check: Callable[[], None], backend: str = "GLOO") -> Callable[[], None]:
        """`check`, with a deadline for one step of connecting."""
        seconds = max(self.options.timeout, _SETUP_SECONDS)
        stopwatch = Stopwatch()

        def tick() -> None:
            check()
            if stopwatch.read() > seconds:
                raise CommTimeoutError(
                    f"all ranks joined, but rank {self.rank} could not connect to them within {seconds:g} s. Check "
                    f"that the hosts reach each other on any port, and {backend}_SOCKET_IFNAME; `dualplane doctor` "
                    "helps."
                )

        return tick

    def _explain_failed_setup(self, error: Exception) -> DualplaneError:
        time.sleep(0.2)  # if a peer's death is the cause, the monitor is about to say so
        text = f"rank {self.rank} could not connect to its peers: {error}"
        return self.monitor.declare(Fault("RemoteError", text, [self.rank]))

    def group(self, plane: str) -> dist.ProcessGroup:
        """The group that users are given for the "control" or the "data" plane."""
        if plane not in self._public:
            self.monitor.check()
        if plane == "data" and self.backend == "nccl":
            self.nccl.expect_unseen_launches()
        return self._public[plane]

    def connected_data_group(self) -> dist.ProcessGroup:
        """The data group, for a launch that every rank is about to make. A peer's death ends the wait to connect."""
        group = self.group("data")
        self.nccl.connect(group, self._patience(self.monitor.check, "NCCL"))
        return group

    def close(self) -> None:
        self.monitor.close()  # first: it finishes aborting the groups, if there was a fault
        self._resources.close()
        self.wire_group, self._public = None, {}
        del self.store
