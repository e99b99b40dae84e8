"""Opening a world: find the other ranks, connect to them, choose devices, make groups. And closing it again."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import socket
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist

from dualplane._version import __version__
from dualplane.config import SIZES, Options
from dualplane.errors import CommTimeoutError, DualplaneError, UsageError, is_interruption
from dualplane.formatting import name_ranks, ranks_by_value
from dualplane.health import faults, liveness
from dualplane.health.faults import Fault
from dualplane.health.monitor import Monitor
from dualplane.system import descriptors
from dualplane.system.descriptors import Budget
from dualplane.system.jobs import run_interruptibly
from dualplane.system.stopwatch import Stopwatch
from dualplane.world import devices, store_server
from dualplane.world.groups import Groups, count_descriptors
from dualplane.world.host import Host
from dualplane.world.job_spec import JobSpec
from dualplane.world.nccl_groups import NcclGroups
from dualplane.world.rendezvous import Rendezvous
from dualplane.world.topology import RankTree, Topology

_SETUP_SECONDS = 30.0  # once everybody has come, a short timeout is no reason to give up on connecting
_SPARE_DESCRIPTORS = 4  # for what is open only for a moment, and NCCL's connections to the store


class PeerInfo(NamedTuple):
    """One rank's addresses and limits, which it tells the others at the rendezvous."""

    hostname: str
    pid: int
    budget: Budget
    agent: str | None
    makes_default: bool
    lease: int | None  # its number on rank 0's store
    liveness_address: tuple[str, int] = ("", 0)
    local_address: str = ""  # for the ranks of its host


@dataclasses.dataclass(eq=False)
class World:
    """The ranks of one context, and every connection between them. `open_world` makes one."""

    topology: Topology
    peers: list[PeerInfo]
    local_rank: int
    options: Options
    device: torch.device
    backend: str  # of the data plane
    host: Host
    monitor: Monitor
    groups: Groups
    _resources: contextlib.ExitStack

    def __post_init__(self) -> None:
        self.rank = self.topology.rank
        self.size = self.topology.size
        self.spans_machines = len({peer.liveness_address[0] for peer in self.peers}) > 1
        self.global_ranks = self.groups.global_ranks
        self.is_backend = self.groups.is_backend
        self.store = self.groups.store
        self.nccl = self.groups.nccl

    def group(self, plane: str) -> dist.ProcessGroup:
        """The group that users are given for the "control" or the "data" plane."""
        if plane not in self.groups.public:
            self.monitor.check()
        if plane == "data" and self.backend == "nccl":
            self.nccl.expect_unseen_launches()
        return self.groups.public[plane]

    def connected_data_group(self) -> dist.ProcessGroup:
        """The data group, for a launch that every rank is about to make. A peer's death ends the wait to connect."""
        group = self.group("data")
        self.nccl.connect(group, _with_timeout(self.monitor.check, self.rank, self.options.timeout, "NCCL"))
        return group

    def close(self) -> None:
        self.monitor.close()  # first: it finishes aborting the groups, if there was a fault
        self._resources.close()
        del self.store


def open_world(spec: JobSpec, options: Options, device: torch.device | None) -> World:
    """Join the job's other ranks. All of them must call, and if one fails on the way, all raise."""
    with contextlib.ExitStack() as resources:
        resources.push(spec.lease)
        numbers = spec.global_ranks if spec.is_backend else None
        rendezvous = Rendezvous(spec.store, spec.rank, len(spec.global_ranks), options.timeout, spec.check, numbers)
        peers, host, monitor = _meet(rendezvous, spec, options, resources)

        # From here on, a death is noticed.
        rendezvous = dataclasses.replace(rendezvous, timeout=max(options.timeout, _SETUP_SECONDS), check=monitor.check)
        check_for_step = functools.partial(_with_timeout, monitor.check, spec.rank, options.timeout)
        try:
            local_rank = _find_local_rank(spec, peers)
            index = local_rank if spec.device_index is None else spec.device_index
            device = devices.choose_device(device, index, spec.adopted)
            backend, tree = _agree_on_backend_and_hosts(rendezvous, peers, host, device, options)

            local_ranks = tree.hosts[tree.host_of[spec.rank]]
            addresses = [peer.local_address for peer in peers]
            host.attach(spec.rank, local_ranks, addresses, rendezvous.prefix, check_for_step())

            groups = Groups(spec, rendezvous.prefix, options.timeout, NcclGroups(monitor, device, options.timeout))
            resources.callback(groups.close)
            monitor.on_fault.append(groups.abort)
            makes_default = all(peer.makes_default for peer in peers)
            run_interruptibly(lambda: groups.make_all(backend, makes_default, len(tree.hosts) > 1), check_for_step())

            monitor.wait_until_all_ready(check_for_step())  # a rank that left now would break the others' set-up
        except BaseException as error:
            _report_failure(error, monitor, rendezvous)
            raise
        topology = Topology(tree, spec.rank)
        return World(topology, peers, local_rank, options, device, backend, host, monitor, groups, resources.pop_all())


def _meet(
    rendezvous: Rendezvous, spec: JobSpec, options: Options, resources: contextlib.ExitStack
) -> tuple[list[PeerInfo], Host, Monitor]:
    """Exchange addresses, connect the liveness links, and start the monitor."""
    rank = spec.rank
    budget = descriptors.measure()
    me = PeerInfo(socket.gethostname(), os.getpid(), budget, spec.agent, spec.makes_default, spec.lease.number)
    # For a moment, a liveness link takes three. The host's socket and segment, and the monitor, take the rest.
    needed = 3 * len(liveness.neighbours(rank, rendezvous.size)) + 5
    if budget.spare < needed:
        _exchange_info(rendezvous, options, me, needed)  # only to tell the others: it raises
    host = Host(options.shared_memory and rendezvous.size > 1, rendezvous.size)
    resources.callback(host.close)
    with liveness.listen() as listener:
        me = me._replace(liveness_address=listener.getsockname()[:2], local_address=host.address)
        peers = _exchange_info(rendezvous, options, me, needed)
        endpoints = [(peer.hostname, *peer.liveness_address) for peer in peers]
        check = _with_timeout(spec.check, rank, options.timeout)
        links = liveness.connect(listener, rank, endpoints, rendezvous.prefix, check)
    monitor = Monitor(rank, [f"pid {peer.pid} on {peer.hostname}" for peer in peers], links, rendezvous.numbers)
    resources.callback(monitor.close)
    if rank == 0 and spec.lease.number is not None:
        resources.callback(_void_leases, spec.store, peers, monitor)
    return peers, host, monitor


def _exchange_info(rendezvous: Rendezvous, options: Options, me: PeerInfo, needed: int) -> list[PeerInfo]:
    """Every rank's, if all have the same options, and the `needed` descriptors to go on."""
    terms = {"dualplane version": __version__, **options.model_dump(exclude={"timeout"})}
    terms["list of ranks"] = rendezvous.numbers and name_ranks(rendezvous.numbers)
    peers = [PeerInfo(*fields) for fields in rendezvous.open(terms, me)]
    try:
        descriptors.require((rank, peer.budget, needed) for rank, peer in enumerate(peers))
    except UsageError:
        rendezvous.linger()
        raise
    return peers


def _void_leases(store: dist.Store, peers: list[PeerInfo], monitor: Monitor) -> None:
    """After a fault no rank needs the store for this context, and a dead one would keep it up for ever."""
    if monitor.fault is not faults.CLOSED:
        store_server.check_out(store, [peer.lease for peer in peers if peer.lease])


def _find_local_rank(spec: JobSpec, peers: list[PeerInfo]) -> int:
    places = [(peer.hostname, peer.agent) for peer in peers]
    return places[: spec.rank].count(places[spec.rank]) if spec.local_rank is None else spec.local_rank


def _agree_on_backend_and_hosts(
    rendezvous: Rendezvous, peers: list[PeerInfo], host: Host, device: torch.device, options: Options
) -> tuple[str, RankTree]:
    """Ranks share a host if they can reach the same leader. Raises unless all have the descriptors to connect."""
    leader = host.find_leader(rendezvous.rank, [peer.local_address for peer in peers])
    mine = [leader, devices.nccl_identity(device), descriptors.measure()]
    leaders, identities, budgets = zip(*rendezvous.share("survey", mine), strict=True)
    backend = devices.choose_backend(options.data_backend, list(identities), rendezvous.rank)
    hosts = ranks_by_value(leaders)
    for_groups = count_descriptors(len(peers), all(peer.makes_default for peer in peers), len(hosts) > 1)
    needs = [_SPARE_DESCRIPTORS + for_groups + len(hosts[leader]) - 1 for leader in leaders]
    descriptors.require(zip(range(len(peers)), budgets, needs, strict=True))
    return backend, RankTree(list(hosts.values()), SIZES.fan_out)


def _report_failure(error: BaseException, monitor: Monitor, rendezvous: Rendezvous) -> None:
    """Let the others know why this rank stops joining. An error of torch or the system is raised as its cause."""
    if is_interruption(error):
        monitor.declare(monitor.fault_of(error))
    elif isinstance(error, DualplaneError):
        monitor.leave(0)  # every rank comes to the same error: do not pass for dead meanwhile
        rendezvous.linger()
    elif isinstance(error, OSError | RuntimeError):
        monitor.await_fault(0.2)  # if a peer's death is the cause, the monitor is about to say so
        text = f"rank {monitor.number} could not connect to its peers: {error}"
        raise monitor.declare(Fault("RemoteError", text, [monitor.rank])) from error


def _with_timeout(check: Callable[[], None], rank: int, timeout: float, backend: str = "GLOO") -> Callable[[], None]:
    """`check`, which also raises once a step of connecting that begins now has taken too long."""
    seconds = max(timeout, _SETUP_SECONDS)
    stopwatch = Stopwatch()

    def check_in_time() -> None:
        check()
        if stopwatch.read() > seconds:
            raise CommTimeoutError(
                f"all ranks joined, but rank {rank} could not connect to them within {seconds:g} s. Check that the "
                f"hosts reach each other on any port, and {backend}_SOCKET_IFNAME; `dualplane doctor` helps."
            )

    return check_in_time
