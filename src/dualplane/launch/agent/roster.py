"""The roster: the hosts of a job, and the rules by which one round of training follows another.

Any agent may change it, by compare-and-set, so there is no leader to lose. A round begins only once each host of the
last has stopped its workers or has been struck off, and so no two rounds ever train at once.
"""

from __future__ import annotations

import collections
import time
from typing import Literal

import pydantic

STRIKES = 3  # A host's failures, before it is kept out.
_FIRST_COOL_DOWN_SECONDS = 10.0
_LONGEST_COOL_DOWN_SECONDS = 3600.0
_REMEMBERED_HOSTS = 256


class HostEntry(pydantic.BaseModel):
    """One agent's line in the roster."""

    address: str
    workers: int
    port: int  # of the store that it serves for a round in which it comes first
    is_available: bool = False  # No worker of its trains, and it is ready for a round.
    is_leaving: bool = False
    is_dismissed: bool = False  # It has handed over, and is dropped once its workers have stopped.
    is_done: bool = False  # Its scripts have exited with 0, in the present round.
    strikes: int = 0
    is_cooling_down: bool = False
    last_strike: str = "it keeps failing or being lost"

    @property
    def cool_down_seconds(self) -> float:
        doublings = min(max(self.strikes - STRIKES, 0), 16)
        return float(min(_FIRST_COOL_DOWN_SECONDS * 2**doublings, _LONGEST_COOL_DOWN_SECONDS))


class Round(pydantic.BaseModel):
    """A set of hosts that train together. Those of the last round come first, so few ranks change."""

    number: int = -1
    members: dict[str, HostEntry] = {}  # by id, as they were at its start
    cause: str = ""  # of the last round's end
    time: float = 0  # of that

    @property
    def world_size(self) -> int:
        return sum(entry.workers for entry in self.members.values())

    def ranks_of(self, host: str) -> range:
        hosts = list(self.members)
        first = sum(self.members[other].workers for other in hosts[: hosts.index(host)])
        return range(first, first + self.members[host].workers)

    def host_of(self, rank: int) -> str:
        return next(host for host in self.members if rank in self.ranks_of(host))


class FailureReport(pydantic.BaseModel):
    """One agent's view of why a round has failed."""

    kind: Literal["killed", "exited", "unreachable"]  # Those further on are often the effect of those before.
    blamed: str
    summary: str
    exit_code: int = 1
    time: int = 0  # as in torchrun's error files, where a cause is dated before its effects


class HostRoster(pydantic.BaseModel):
    """All that the agents of a job share. The first of them sets the terms."""

    id: str
    least: int
    most: int
    max_restarts: int
    silence: float  # in seconds, after which a host counts as lost

    hosts: dict[str, HostEntry] = {}  # by id, in the order of arrival
    round: Round = Round()
    phase: Literal["gathering", "running", "finished", "failed"] = "gathering"
    restarts: int = 0
    is_warm: bool = False  # Whether the script can wait for a round with its imports done.
    state_round: int | None = None  # The last round in which a State had the job's newest commit.
    holders: list[str] = []  # the hosts of that round
    resized_round: int = -1  # The last that was ended on purpose, with nothing lost.
    past_strikes: dict[str, int] = {}  # of hosts that are gone, by address

    # Of the round that has ended, until the next begins:
    ended_at: float = 0
    cause: str = ""
    reports: list[FailureReport] = []
    exit_code: int = 1  # of a job that has failed

    @property
    def is_closed(self) -> bool:
        return self.phase in ("finished", "failed")

    @property
    def members(self) -> dict[str, HostEntry]:
        """The hosts of the present or the last round that are still here."""
        return {host: self.hosts[host] for host in self.round.members if host in self.hosts}

    @property
    def waiting(self) -> list[str]:
        """The hosts outside the round that could join one now."""
        outside = {host: entry for host, entry in self.hosts.items() if host not in self.round.members}
        return [host for host, entry in outside.items() if entry.is_available and not entry.is_cooling_down]

    def is_running(self, number: int) -> bool:
        return self.phase == "running" and self.round.number == number

    def note_state(self, number: int) -> None:
        if self.round.number == number:
            self.state_round = number
            self.holders = list(self.round.members)

    def note_warmth(self, number: int, is_warm: bool) -> None:
        if self.round.number == number:
            self.is_warm = is_warm

    def note_restarts(self, restarts: int) -> None:
        self.restarts = max(self.restarts, restarts)

    # Hosts

    def enter(self, host: str, entry: HostEntry) -> None:
        strikes = max(entry.strikes, self.past_strikes.pop(entry.address, 0))
        self.hosts[host] = entry.model_copy(update={"strikes": strikes, "is_cooling_down": strikes >= STRIKES})

    def leave(self, host: str) -> None:
        if self._has_done_its_part(host):
            return
        if host in self.members:
            self.end_round(self.round.number, f"{self.hosts[host].address} left")
        self.hosts.pop(host, None)

    def strike_off(self, host: str, why: str) -> None:
        """Drop a host that is lost. It is known again by its address, unless several agents have that."""
        if self._has_done_its_part(host):
            return
        if host in self.members:
            self.end_round(self.round.number, "")
            self.cause = f"{self.hosts[host].address} {why}"
        entry = self.hosts.pop(host, None)
        if entry and not entry.is_leaving and all(other.address != entry.address for other in self.hosts.values()):
            self.past_strikes[entry.address] = entry.strikes + 1
            self.past_strikes = dict(list(self.past_strikes.items())[-_REMEMBERED_HOSTS:])

    def strike(self, host: str, least: int = 0, why: str = "its workers keep failing") -> bool:
        """Count a failure against a host. Returns whether that keeps it out, for which it must be dispensable."""
        entry = self.hosts[host]
        entry.strikes = max(entry.strikes + 1, least)
        entry.last_strike = why
        entry.is_cooling_down = entry.strikes >= STRIKES and self._can_be_spared(host)
        if entry.is_cooling_down and host in self.members:
            self.end_round(self.round.number, f"{entry.address} keeps failing")
        return entry.is_cooling_down

    def _can_be_spared(self, host: str) -> bool:
        """Not if the others are too few, or are all newcomers that have yet to get its commit."""
        if host not in self.members:
            return True
        others = {other for other, entry in self.members.items() if other != host and not entry.is_cooling_down}
        has_heir = bool(others.intersection(self.holders) if host in self.holders else others)
        return has_heir and len(others) + len(self.waiting) >= self.least

    def _has_done_its_part(self, host: str) -> bool:
        """The others may still be at their last lines, such as an export, and need it for nothing."""
        return self.phase == "running" and host in self.members and self.hosts[host].is_done

    # Resizes

    def can_go_on(self) -> bool:
        """Whether there are enough hosts for another round, and not all of them are about to leave."""
        rest = [entry for entry in self.hosts.values() if not entry.is_dismissed]
        return len(rest) >= self.least and any(not entry.is_leaving for entry in rest)

    def can_hand_over(self) -> bool:
        """Whether a host that leaves has another to give its commit to."""
        has_stayer = any(not entry.is_leaving for entry in self.members.values())
        return has_stayer or (self.most > 1 and bool(self.waiting))

    def planned_resize(self) -> list[str] | None:
        """The hosts that are to leave at the next commit, if the round is to end there."""
        members = self.members
        if self.phase != "running" or not self.can_hand_over() or any(entry.is_done for entry in members.values()):
            return None
        leaving = [host for host, entry in members.items() if entry.is_leaving]
        if len(leaving) == len(members):
            leaving = leaving[1:]  # One stays for a round more, to bring the commit to the newcomers.
        return leaving if leaving or (self.waiting and len(members) < self.most) else None

    def resize(self, number: int, leaving: list[str]) -> None:
        """End a round on purpose, and dismiss the hosts that have handed over."""
        if self.round.number == number and self.resized_round != number and not self.is_closed:
            self.resized_round = number
            gone = [self.hosts[host] for host in leaving if host in self.hosts]
            for entry in gone:
                entry.is_dismissed = True
            new = [self.hosts[host] for host in self.waiting[: self.most - len(self.members) + len(gone)]]
            changes = [*(f"{entry.address} left" for entry in gone), *(f"{entry.address} joined" for entry in new)]
            self.end_round(number, ", ".join(changes) or "a host came and went")

    # Rounds

    def end_round(self, number: int, cause: str) -> None:
        """A round that has a `cause` of its end costs no restart."""
        if self.is_running(number):
            self.phase = "gathering"
            self.ended_at = time.time()
        if self.phase == "gathering" and self.round.number == number:
            self.cause = self.cause or cause

    def report(self, number: int, report: FailureReport) -> None:
        self.end_round(number, "")
        if self.phase == "gathering" and self.round.number == number:
            self.reports.append(report)

    def fail(self, why: str, exit_code: int = 1) -> None:
        if not self.is_closed:
            self.phase = "failed"
            self.cause = why
            self.exit_code = exit_code

    def advance(self, is_last_call_over: bool) -> None:
        """Take each step that is due."""
        self.hosts = {host: one for host, one in self.hosts.items() if not (one.is_dismissed and one.is_available)}
        if self.phase == "running" and all(entry.is_done for entry in self.members.values()):
            self.phase = "finished"
        if self.state_round is None and (leaving := self.planned_resize()) is not None:
            self.resize(self.round.number, leaving)  # There is no commit to wait for.
        if self.phase == "gathering" and all(entry.is_available for entry in self.members.values()):
            self._judge_failure()
            chosen = self._choose_hosts()
            enough = self.least if is_last_call_over or self.round.number >= 0 else self.most
            if self.phase == "gathering" and len(chosen) >= enough:
                self._begin_round(chosen)

    def _judge_failure(self) -> None:
        """A failure costs a restart, unless it is a host's that the job now goes on without."""
        reports = [report for report in self.reports if report.blamed in self.hosts]
        self.reports = []
        if self.cause or not reports:
            return
        kind = next(kind for kind in ("killed", "exited", "unreachable") if any(one.kind == kind for one in reports))
        reports = sorted((report for report in reports if report.kind == kind), key=lambda report: report.time)
        votes = collections.Counter(report.blamed for report in reports)
        if kind == "unreachable":  # Of two that blame each other, the later host goes.
            reports.sort(key=lambda report: (-votes[report.blamed], -self.round.ranks_of(report.blamed).start))
        self.cause = reports[0].summary
        if self.strike(reports[0].blamed, STRIKES if kind == "unreachable" else 0, self.cause):
            return
        if self.restarts < self.max_restarts:
            self.restarts += 1
        else:
            self.fail(f"no restart is left after this failure: {self.cause}", reports[0].exit_code)

    def _choose_hosts(self) -> list[str]:
        """A host that is cooling down is taken all the same, if the job would otherwise stand still."""
        chosen = [host for host, entry in self.members.items() if not entry.is_cooling_down] + self.waiting
        cooling = [host for host, entry in self.hosts.items() if entry.is_cooling_down and entry.is_available]
        return (chosen + cooling[: max(self.least - len(chosen), 0)])[: self.most]

    def _begin_round(self, chosen: list[str]) -> None:
        for host in chosen:
            entry = self.hosts[host]
            entry.is_available = entry.is_done = entry.is_cooling_down = False
        members = {host: self.hosts[host].model_copy() for host in chosen}
        self.round = Round(number=self.round.number + 1, members=members, cause=self.cause, time=self.ended_at)
        self.phase = "running"
        self.cause = ""
