"""The agent's loop: keep this host's scripts in step with the roster."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.rendezvous import rendezvous_handler_registry

from dualplane import _torch
from dualplane.config import read_seconds, read_silence
from dualplane.elastic.commit.saving import rescue
from dualplane.errors import CommTimeoutError, PeerLostError
from dualplane.launch.agent.rendezvous import BACKEND, RosterRendezvous
from dualplane.launch.agent.roster import STRIKES, FailureReport, HostEntry, HostRoster, Round
from dualplane.launch.agent.scripts import HostScripts
from dualplane.launch.agent.watchdog import ScriptWatchdog
from dualplane.launch.common import linux
from dualplane.launch.common.agent_messages import RoundFailed
from dualplane.launch.coordinator.causes import Cause
from dualplane.system.agent_board import AgentBoard, PauseRequest
from dualplane.system.jobs import Job
from dualplane.system.stopwatch import Stopwatch

_log = logging.getLogger("dualplane")

_LEAVE_SECONDS = 20.0  # Kubernetes and Google's spot machines give 30 before SIGKILL, and the rest is for the disk.
_FENCE_SHARE = 0.8  # of the silence after which the other hosts go on without this one
_FORGIVING_SECONDS = 600.0  # of training, after which a host's strikes are forgotten
_IDLE_SECONDS = 2.0  # of waiting for hosts, after which that is logged and the commits are written
_REACH_AGAIN_SECONDS = 1.0
_NOTICE_SECONDS = 2.0  # for a script to meet a failure by itself, and to say why it exits
_POLL_SECONDS = 0.02
_SIGNALS_VARIABLE = "TORCHELASTIC_SIGNALS_TO_HANDLE"


class JobOverError(PeerLostError):
    """The error of a host whose own scripts have not failed, in a job that has."""

    def __init__(self, roster: HostRoster) -> None:
        super().__init__(f"the job is over, since {roster.cause}.")
        self.exit_code = roster.exit_code


@contextlib.contextmanager
def resizing(read_restarts: Callable[[], int]) -> Iterator[None]:
    """Have torchrun run a HostAgent in the block, for the rendezvous backend `BACKEND`."""
    rendezvous_handler_registry.register(BACKEND, RosterRendezvous)

    def run(workers: _torch.AgentWorkers) -> _torch.WorkersResult | None:
        with tempfile.TemporaryDirectory(prefix="dualplane-agent-") as folder:
            return HostAgent(workers, AgentBoard(Path(folder)), read_restarts).run()

    with _torch.driving_agent(run):
        yield


class HostAgent:
    """One host's part in a job that can resize. It is in a round and trains, or is outside and waits for one."""

    def __init__(self, workers: _torch.AgentWorkers, board: AgentBoard, read_restarts: Callable[[], int]) -> None:
        self._workers = workers
        self._board = board
        self._read_restarts = read_restarts  # those that the supervisors of a drop-in script make by themselves
        self._rendezvous: RosterRendezvous = workers.rendezvous
        self._host = self._rendezvous.host
        self._watchdog = ScriptWatchdog(board.folder, read_silence(0) * _FENCE_SHARE)
        self._scripts = HostScripts(workers, board, self._host, self._watchdog)
        self._leave_seconds = read_seconds("DUALPLANE_LEAVE_TIMEOUT") or _LEAVE_SECONDS
        self._round: Round | None = None  # the one that the scripts train in
        self._last_round = Round()
        self._told: set[str] = set()  # what has been logged since that
        self._reaching: Job[str | None] | None = None  # the last try, since the last round, to reach those that train
        self._strikes = 0
        self._failed_starts = 0
        self._leaving: Stopwatch | None = None  # from the SIGTERM on
        self._timers: dict[str, tuple[object, Stopwatch]] = {}

    def run(self) -> _torch.WorkersResult | None:
        """Returns how the scripts have ended, or None for a spare that the job has not needed."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._watchdog.close)
            stack.callback(self._rendezvous.shutdown)
            stack.callback(self._scripts.close)
            stack.enter_context(self._handling_signals())
            self._rendezvous.open(self._workers.max_restarts)
            self._board.name_job(self._rendezvous.roster.id)
            try:
                return self._follow_roster()
            except SignalException as error:
                self._end_scripts(error.sigval)
                raise
            finally:
                self._scripts.end()

    def _follow_roster(self) -> _torch.WorkersResult | None:
        while True:
            self._rendezvous.changed.wait(_POLL_SECONDS)
            self._rendezvous.changed.clear()
            self._scripts.poll()
            self._fence_if_cut_off()
            if self._leaving is not None:
                self._check_deadline(self._leaving)
            if (roster := self._rendezvous.view()) is None:
                continue
            if roster.is_closed:
                return self._conclude(roster)
            if self._round is not None:
                self._train(roster, self._round)
            elif self._host in roster.members and roster.phase == "running":
                self._enter(roster)
            elif self._leaving is not None:
                self._leave(roster)
            else:
                self._wait(roster)

    # In a round

    def _enter(self, roster: HostRoster) -> None:
        self._round = self._last_round = self._rendezvous.round = roster.round
        self._reaching = None
        self._told.clear()
        self._failed_starts = 0
        self._scripts.news.clear()
        self._scripts.enter(roster.round, roster.restarts)
        if self._leaving is not None:
            self._scripts.defer_sigterm()

    def _train(self, roster: HostRoster, round: Round) -> None:
        granted = self._board.granted(round.number)
        if self._host not in roster.hosts:
            _log.warning("The job has gone on without this host, whose workers are stopped until it has joined again.")
            self._stop_training(round, at_once=True)
        elif roster.resized_round == round.number:
            self._board.announce_resize(round.number)
            self._stop_training(round)
        elif not roster.is_running(round.number):
            self._stop_training(round, has_failed=not roster.cause)
        elif granted is not None:
            leavers = list(dict.fromkeys(map(round.host_of, granted.leaving)))
            self._rendezvous.edit(lambda roster: roster.resize(round.number, leavers))
        elif self._scripts.result is not None and self._scripts.result.is_failed():
            self._stop_training(round)
        elif self._scripts.news:
            self._pass_on_news(round)
        elif self._leaving is not None and self._scripts.result is not None:
            self._give_way("its scripts have ended")
        elif self._leaving is not None and not roster.can_hand_over():
            self._give_way("no other host can take over")
        else:
            self._share_progress(roster, round)
            leaving = roster.planned_resize()
            ranks = tuple(rank for host in leaving or () for rank in round.ranks_of(host))
            self._board.ask(None if leaving is None else PauseRequest(round.number, ranks))

    def _share_progress(self, roster: HostRoster, round: Round) -> None:
        entry = roster.hosts[self._host]
        self._strikes = entry.strikes
        if self._scripts.result is not None and not entry.is_done:
            self._rendezvous.edit_entry(is_done=True)
        if self._leaving is not None and not entry.is_leaving:
            self._rendezvous.edit_entry(is_leaving=True)
        if entry.strikes and self._seconds_in("good run", (entry.strikes, entry.is_cooling_down)) > _FORGIVING_SECONDS:
            self._rendezvous.edit_entry(strikes=0)
        if roster.state_round != round.number and self._board.has_state(round.number):
            self._rendezvous.edit(lambda roster: roster.note_state(round.number))
        is_warm = self._scripts.are_warm
        if is_warm is not None and is_warm != roster.is_warm and round.ranks_of(self._host).start == 0:
            self._rendezvous.edit(lambda roster: roster.note_warmth(round.number, is_warm))
        if self._read_restarts() > roster.restarts:
            self._share_restarts()

    def _share_restarts(self) -> None:
        restarts = self._read_restarts()
        self._rendezvous.edit(lambda roster: roster.note_restarts(restarts))

    def _pass_on_news(self, round: Round) -> None:
        while self._scripts.news:
            news = self._scripts.news.pop(0)
            if not isinstance(news, RoundFailed):
                self._rendezvous.edit(lambda roster: self._host in roster.hosts and roster.strike(self._host))
            elif news.rank is None:
                self._rendezvous.edit(lambda roster: roster.end_round(round.number, ""))
            else:
                blamed = round.host_of(news.rank)
                self._report(round, FailureReport(kind="unreachable", blamed=blamed, summary=news.summary))

    def _report(self, round: Round, report: FailureReport) -> None:
        self._rendezvous.edit(lambda roster: roster.report(round.number, report))

    def _stop_training(self, round: Round, *, at_once: bool = False, has_failed: bool = False) -> None:
        self._round = None
        self._scripts.stop_training(at_once=at_once, grace=_NOTICE_SECONDS if has_failed else 0)
        self._pass_on_news(round)
        self._share_restarts()
        if (result := self._scripts.result) is not None and result.is_failed():
            cause = Cause.of_scripts(result.failures)
            report = FailureReport(
                kind="killed" if result.failures[cause.rank].exitcode < 0 else "exited",
                blamed=self._host,
                summary=cause.summary,
                exit_code=cause.exit_code or 1,
                time=int(cause.time),
            )
            self._report(round, report)

    def _fence_if_cut_off(self) -> None:
        """The others are about to go on without this host, which must by then have stopped training and writing."""
        silence = self._rendezvous.roster.silence
        is_cut_off = self._seconds_in("beat", self._rendezvous.beats) > silence * _FENCE_SHARE
        if is_cut_off and self._scripts.are_started and (round := self._round):
            cause = f"{self._rendezvous.address} was cut off from the rendezvous"
            _log.warning("%s, so its workers are stopped until that answers again.", cause)
            self._rendezvous.edit(lambda roster: roster.end_round(round.number, cause))
            self._stop_training(round, at_once=True)

    # Outside

    def _wait(self, roster: HostRoster) -> None:
        """Get ready for a round, and say so."""
        if (entry := roster.hosts.get(self._host)) is None:
            port = self._rendezvous.serve_new_store()
            new = HostEntry(
                address=self._rendezvous.address, workers=self._workers.count, port=port, strikes=self._strikes
            )
            return self._rendezvous.edit(lambda roster: roster.enter(self._host, new))
        is_ready = self._host in roster.members or self._get_ready(roster)  # A member holds commits, and is awaited.
        if is_ready != entry.is_available:
            self._rendezvous.edit_entry(is_available=is_ready, port=self._rendezvous.serve_new_store())
        self._cool_down(entry)
        self._await_quorum(roster)
        if self._host in roster.waiting and roster.phase == "running" and len(roster.members) == roster.most:
            self._tell("The job has the most hosts that --nnodes allows, so this one waits as a spare.")

    def _get_ready(self, roster: HostRoster) -> bool:
        """Outside the round: whether this host could join without holding the others up."""
        if self._scripts.result is not None:
            self._note_failed_start()
        if roster.is_warm and not self._scripts.are_started:
            self._prepare(roster)
        return self._can_reach_members() and (self._scripts.are_ready or not self._scripts.are_started)

    def _can_reach_members(self) -> bool:
        """A host that only reaches the rendezvous would keep them all waiting, for their whole timeout."""
        if self._reaching is None:
            self._reaching = self._rendezvous.reach_members()
        if not self._reaching.is_done:
            return False
        if (obstacle := self._reaching.result()) is None:
            return True
        if self._seconds_in("reach again", self._reaching) > _REACH_AGAIN_SECONDS:
            self._reaching = None
        if self._seconds_in("unreachable", self._last_round.number) > _IDLE_SECONDS:
            self._tell(
                f"This host cannot reach {obstacle}, and stays out until it can. Check that host's --local-addr."
            )
        return False

    def _prepare(self, roster: HostRoster) -> None:
        """Start the scripts while the others train."""
        ahead = [*roster.members, *(host for host in roster.waiting if host != self._host)][: roster.most - 1]
        nowhere = {"address": "127.0.0.1", "port": 0}
        members = {host: roster.hosts[host].model_copy(update=nowhere) for host in [*ahead, self._host]}
        self._rendezvous.round = Round(members=members)
        self._scripts.prepare(self._rendezvous.round)

    def _note_failed_start(self) -> None:
        """The scripts have ended before they were ready. A host on which they never start must not try for ever."""
        self._failed_starts += self._rendezvous.round.number < 0  # A failure in a round has been counted there.
        if self._failed_starts >= STRIKES:
            self._workers.raise_for(self._scripts.result, "the script ended before this host could join the job.")
        self._scripts.result = None

    def _cool_down(self, entry: HostEntry) -> None:
        self._strikes = entry.strikes
        seconds = self._seconds_in("cool-down", (entry.is_cooling_down, entry.strikes))
        if entry.is_cooling_down:
            self._tell(f"This host stays out of the job for {entry.cool_down_seconds:g} s. Cause: {entry.last_strike}")
        if entry.is_cooling_down and seconds > entry.cool_down_seconds:
            self._rendezvous.edit_entry(is_cooling_down=False)

    def _await_quorum(self, roster: HostRoster) -> None:
        """A job that is short of hosts may never go on, so its commits are written meanwhile."""
        is_short = roster.phase == "gathering" and all(entry.is_available for entry in roster.members.values())
        seconds = self._seconds_in("quorum", (is_short, roster.round.number))
        if is_short and seconds > self._rendezvous.join_timeout:
            raise CommTimeoutError(
                f"the job needs {roster.least} hosts, and has had fewer for {self._rendezvous.join_timeout} s. Start "
                "more, lower --nnodes, or give --rdzv-conf a longer join_timeout."
            )
        if is_short and seconds > _IDLE_SECONDS and len(roster.hosts) < roster.least:
            is_new = self._tell(f"Waiting for hosts: the job needs {roster.least}, and has {len(roster.hosts)}.")
            if is_new and self._host in roster.members:
                rescue.release_own(keep=True)

    def _tell(self, news: str) -> bool:
        """Log why this host waits, and return True, unless that has been said."""
        if news in self._told:
            return False
        self._told.add(news)
        _log.warning("%s", news)
        return True

    # Ending

    def _check_deadline(self, leaving: Stopwatch) -> None:
        if self._rendezvous.serves_store:
            self._give_way("it serves the rendezvous, so the job ends with it")
        if self._last_round.number < 0:
            self._give_way("it has not trained")
        if leaving.read() > self._leave_seconds:
            self._give_way(f"no other host has taken over within DUALPLANE_LEAVE_TIMEOUT={self._leave_seconds:g} s")

    def _leave(self, roster: HostRoster) -> None:
        """After SIGTERM, with the workers stopped: stay until the commit has arrived, or cannot."""
        last = self._last_round
        entry = roster.members.get(self._host)
        if entry is not None and entry.is_dismissed:
            return self._rendezvous.edit_entry(is_available=True)
        is_spare = entry is None and self._host in roster.hosts
        if is_spare or roster.state_round is None or roster.resized_round < last.number:
            self._give_way("it has nothing to hand over" if is_spare or not roster.holders else "its round has failed")
        if roster.state_round > last.number and last.members.keys() & roster.holders:
            rescue.discard_own()
            self._give_way("it has handed over")
        if not roster.can_go_on():
            self._give_way("too few hosts are left to go on")
        if entry is not None and not entry.is_available:  # The pause came too early for it, or it alone has the commit.
            self._rendezvous.edit_entry(is_available=True, is_leaving=True, port=self._rendezvous.serve_new_store())

    def _give_way(self, why: str) -> NoReturn:
        _log.warning("This host leaves the job after SIGTERM: %s.", why)
        raise SignalException(f"Process {os.getpid()} got signal: {signal.SIGTERM}", signal.SIGTERM)

    def _end_scripts(self, number: signal.Signals) -> None:
        """Peers that notice meanwhile are to take this for a departure, and not for a failure."""
        self._rendezvous.edit_entry(is_leaving=True)
        if self._rendezvous.serves_store:
            self._rendezvous.set_closed()
        self._scripts.end(number)
        if self._host in self._rendezvous.roster.members:  # The next round waits, and may have only the disk to go by.
            rescue.release_own(keep=True)

    def _conclude(self, roster: HostRoster) -> _torch.WorkersResult | None:
        if roster.phase == "failed" and self._leaving is not None:
            self._give_way("the job is over")
        result = self._scripts.result if self._host in roster.round.members else None
        if roster.phase == "failed" and (result is None or not result.is_failed()):
            raise JobOverError(roster)
        return result

    @contextlib.contextmanager
    def _handling_signals(self) -> Iterator[None]:
        """SIGTERM asks this host to hand over and leave. The other signals end it at once, as they end torchrun."""

        def on_sigterm(number: int, _: object) -> None:
            if self._leaving is None:
                self._leaving = Stopwatch()
                self._scripts.defer_sigterm()

        names = os.environ.get(_SIGNALS_VARIABLE, "").replace(" ", "").split(",")
        os.environ[_SIGNALS_VARIABLE] = ",".join(name for name in names if name != "SIGTERM") or "SIGINT"
        with linux.handling_signals([signal.SIGTERM], on_sigterm):
            yield

    def _seconds_in(self, timer: str, state: object) -> float:
        """For how long `state` has been the same at each call for this timer."""
        if timer not in self._timers or self._timers[timer][0] != state:
            self._timers[timer] = state, Stopwatch()
        return self._timers[timer][1].read()
