"""The roster's home: a torchelastic rendezvous handler on the c10d backend, which is the store that torchrun serves.

torch's own handler polls once a second, and tells a host nothing until every worker of the job has been stopped.
"""

from __future__ import annotations

import collections
import functools
import secrets
import socket
import threading
from collections.abc import Callable
from typing import Any

import psutil
import torch.distributed as dist
from torch.distributed.elastic import rendezvous
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import create_backend
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

from dualplane.config import read_silence
from dualplane.errors import PeerLostError, UsageError
from dualplane.launch.agent.roster import HostEntry, HostRoster, Round
from dualplane.system.jobs import Job, start_job
from dualplane.system.stopwatch import Stopwatch

BACKEND = "dualplane"

_BEATS_PER_SILENCE = 10
_RUNNING_POLL_SECONDS = 0.05
_GATHERING_POLL_SECONDS = 0.01
_PROBE_SECONDS = 0.25
_REACH_SECONDS = 2.0
_FAREWELL_SECONDS = 3.0

Edit = Callable[[HostRoster], object]


class RosterRendezvous(rendezvous.RendezvousHandler):
    """One agent's copy of the roster, which a thread keeps up to date. So a silent store never blocks the agent."""

    roster: HostRoster  # from `open` on

    def __init__(self, parameters: rendezvous.RendezvousParameters) -> None:
        self.host = secrets.token_hex(6)
        self.address = parameters.local_addr or socket.getfqdn()
        self.endpoint = parameters.endpoint
        self.join_timeout = parameters.get_as_int("join_timeout", 600) or 600
        self.round = Round()  # the one that this host's scripts are in, or are getting ready for
        self.beats = 0  # that the store has confirmed
        self.changed = threading.Event()
        self._parameters = parameters
        self._prefix = f"dualplane/{parameters.run_id}"
        try:
            self._backend, self._store = create_backend(parameters)
        except rendezvous.RendezvousConnectionError as error:
            raise PeerLostError(
                f"there is no rendezvous at {self.endpoint}: its job is over, or its host is not up or cannot be "
                "reached. To wait longer for it, give --rdzv-conf a longer read_timeout."
            ) from error
        self.serves_store = _is_listening(parse_rendezvous_endpoint(self.endpoint, 29400)[1])  # It ends with us then.
        self._servers: collections.deque[dist.TCPStore] = collections.deque(maxlen=2)
        self._edits: collections.deque[Edit] = collections.deque()
        self._wake = threading.Event()
        self._is_ending = False
        self._job: Job[None] | None = None
        self._clock = Stopwatch()
        self._heard: dict[str, tuple[bytes, float]] = {}  # each host's last beat, and when it was first seen
        self._heard_at = 0.0
        self._token: object = None
        self._probes: dict[str, tuple[int, Job[bool]]] = {}
        self._quorum_since: float | None = None

    # torchelastic's interface

    def get_backend(self) -> str:
        return BACKEND

    def get_run_id(self) -> str:
        return self._parameters.run_id

    @property
    def use_agent_store(self) -> bool:
        return True

    def next_rendezvous(self) -> rendezvous.RendezvousInfo:
        """This host's place in `self.round`. The agent has waited for that round already."""
        hosts = list(self.round.members)
        first = self.round.members[hosts[0]]
        address = rendezvous.RendezvousStoreInfo(first.address, first.port)
        return rendezvous.RendezvousInfo(self._store, hosts.index(self.host), len(hosts), address)

    def num_nodes_waiting(self) -> int:
        return len(self.roster.waiting)

    def is_closed(self) -> bool:
        return self.roster.is_closed

    def set_closed(self) -> None:
        self.edit(lambda roster: roster.fail(f"{self.address}, which serves its rendezvous, has ended"))

    def shutdown(self) -> bool:
        """Leave the roster. The agent that serves the store keeps it up until the others know how the job ends."""
        if self._job is None or self._is_ending:
            return True
        if self.serves_store:
            self.set_closed()
        self.edit(lambda roster: roster.leave(self.host))
        stopwatch = Stopwatch()
        while stopwatch.read() < _FAREWELL_SECONDS and not self._job.wait(_GATHERING_POLL_SECONDS):
            if not self._edits and not (self.serves_store and self.roster.hosts):
                break
        self._is_ending = True
        self._wake.set()
        return self._job.wait(_PROBE_SECONDS)

    # The agent's interface

    def open(self, max_restarts: int) -> None:
        """Read the roster, or begin it. Raises UsageError if it is another job's."""
        least, most = self._parameters.min_nodes, self._parameters.max_nodes
        first = HostRoster(id=self.host, least=least, most=most, max_restarts=max_restarts, silence=read_silence(0))
        self._store.add(self._beat_key(self.host), 0)
        self._take(self._backend.set_state(first.model_dump_json().encode()))
        if self.roster.is_closed:
            raise UsageError(f"the job {self.get_run_id()!r} at {self.endpoint} is over. Give a new --rdzv-id.")
        if (self.roster.least, self.roster.most) != (least, most):
            raise UsageError(
                f"--nnodes={least}:{most}, but the job at {self.endpoint} has {self.roster.least}:{self.roster.most}. "
                "Give each host the same, or another job its own --rdzv-id."
            )
        self._job = start_job(self._keep_in_touch)

    def view(self) -> HostRoster | None:
        """The roster, unless an edit of this host's is yet to show in it. Raises PeerLostError if the store is gone."""
        if self._job is not None and self._job.is_done and not self.roster.is_closed:
            raise PeerLostError(
                f"the rendezvous at {self.endpoint} is gone, or has been silent for its read_timeout. Start the job "
                "again: it resumes from the newest checkpoint."
            ) from self._job.error
        return None if self._edits and not self.roster.is_closed else self.roster

    def edit(self, change: Edit) -> None:
        """Have `change` applied to the newest roster. It may be called several times, each time on a fresh copy."""
        self._edits.append(change)
        self._wake.set()

    def edit_entry(self, **values: object) -> None:
        def change(roster: HostRoster) -> None:
            if self.host in roster.hosts:
                roster.hosts[self.host] = roster.hosts[self.host].model_copy(update=values)

        self.edit(change)

    def serve_new_store(self) -> int:
        """Serve an empty store for a round's workers, and return its port. The last one stays up, for `_probe`."""
        self._servers.append(dist.TCPStore(self.address, 0, is_master=True, wait_for_workers=False))
        return int(self._servers[-1].port)

    def reach_members(self) -> Job[str | None]:
        """Try the way to each host that trains. The result says which cannot be reached, and why, if one cannot."""
        others = [entry for host, entry in self.roster.members.items() if host != self.host]
        return start_job(functools.partial(_find_unreachable, others))

    # The thread

    def _keep_in_touch(self) -> None:
        version = -1
        last_beat = -float("inf")
        while not self._is_ending:
            self._wake.clear()
            is_beat_due = self._clock.read() - last_beat >= self.roster.silence / _BEATS_PER_SILENCE
            if (newest := self._store.add(f"{self._prefix}/version", 0)) != version or is_beat_due:
                version = newest
                self._take(self._backend.get_state())
            if is_beat_due:
                last_beat = self._clock.read()
                self._exchange_beats()
                self._probe()
            self._write_edits()
            self._wake.wait(_GATHERING_POLL_SECONDS if self.roster.phase == "gathering" else _RUNNING_POLL_SECONDS)

    def _take(self, state: tuple[Any, ...] | None) -> None:
        """Take in the backend's answer, which is the roster and the token for the next compare-and-set."""
        assert state is not None
        if state[1] != self._token:
            if not state[0].startswith(b"{"):
                raise UsageError(
                    f"plain torchrun has a job {self.get_run_id()!r} at {self.endpoint}. Give a new --rdzv-id."
                )
            self.roster = HostRoster.model_validate_json(state[0])
            self._token = state[1]
            self.changed.set()

    def _write_edits(self) -> None:
        edits = list(self._edits)
        while True:
            roster = self.roster.model_copy(deep=True)
            for change in edits:
                change(roster)
            self._strike_off_lost_hosts(roster)
            roster.advance(self._is_last_call_over(roster))
            if roster == self.roster:
                break
            answer = self._backend.set_state(roster.model_dump_json().encode(), self._token)
            self._take(answer)
            if answer is not None and answer[2]:
                self._store.add(f"{self._prefix}/version", 1)
                break
        for _ in edits:
            self._edits.popleft()
            self.changed.set()

    def _is_last_call_over(self, roster: HostRoster) -> bool:
        if roster.round.number >= 0 or len(roster.waiting) < roster.least:
            self._quorum_since = None
            return False
        if self._quorum_since is None:
            self._quorum_since = self._clock.read()
        return self._clock.read() - self._quorum_since >= (self._parameters.get_as_int("last_call_timeout", 3) or 0)

    def _exchange_beats(self) -> None:
        """Each host times the others' beats on its own clock, so the clocks need not agree."""
        self._store.add(self._beat_key(self.host), 1)
        self.beats += 1
        hosts = list(self.roster.hosts)
        beats = self._store.multi_get(list(map(self._beat_key, hosts))) if hosts else []
        self._heard_at = now = self._clock.read()
        heard = {host: self._heard.get(host, (b"", now)) for host in hosts}
        self._heard = {
            host: heard[host] if heard[host][0] == beat else (beat, now)
            for host, beat in zip(hosts, beats, strict=True)
        }

    def _probe(self) -> None:
        """Knock at the hosts that a round waits for. One that refuses has lost its agent, with no need to wait."""
        awaited = {host: entry for host, entry in self.roster.members.items() if not entry.is_available}
        for host, entry in awaited.items() if self.roster.phase == "gathering" else ():
            if host != self.host and (host not in self._probes or self._probes[host][1].is_done):
                self._probes[host] = entry.port, start_job(functools.partial(_is_refused, entry))

    def _strike_off_lost_hosts(self, roster: HostRoster) -> None:
        for host, (_, since) in self._heard.items():
            if host != self.host and self._heard_at - since >= roster.silence:
                roster.strike_off(host, f"has been silent for {roster.silence:g} s")
        for host, (port, probe) in self._probes.items():
            if probe.is_done and probe.result() and host in roster.hosts and roster.hosts[host].port == port:
                roster.strike_off(host, "has lost its agent")

    def _beat_key(self, host: str) -> str:
        return f"{self._prefix}/beats/{host}"


def _is_listening(port: int) -> bool:
    return any(one.status == "LISTEN" and one.laddr.port == port for one in psutil.Process().net_connections())


def _find_unreachable(entries: list[HostEntry]) -> str | None:
    for entry in entries:
        try:
            socket.create_connection((entry.address, entry.port), _REACH_SECONDS).close()
        except OSError as error:
            return f"{entry.address} ({error})"
    return None


def _is_refused(entry: HostEntry) -> bool:
    try:
        socket.create_connection((entry.address, entry.port), _PROBE_SECONDS).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False
