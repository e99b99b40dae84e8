"""Keeping one commit that would outlive any one host, as recent as the link allows.

That commit is the *protected* one. One round at a time copies a newer one, and the ranks hear in each vote whether it
has ended. Until then every host keeps its own parts of both, since shards are only whole together. A link that keeps up
ends each round before the next commit, so those two are the last two, and take no more slots than without mirrors.
"""

from __future__ import annotations

import logging
import time
from collections import deque
from collections.abc import Collection, Mapping, Sequence

from dualplane import accelerator
from dualplane.elastic.commit.group import StateGroup
from dualplane.elastic.commit.history import History
from dualplane.elastic.commit.memory.slots import WHOLE, Slot
from dualplane.elastic.commit.mirror import placement
from dualplane.elastic.commit.mirror.placement import Stock
from dualplane.elastic.commit.mirror.rounds import MirrorLinks, MirrorRound, Outcome, are_done, outcome_of
from dualplane.elastic.snapshot import Commit
from dualplane.errors import StateError
from dualplane.system.jobs import TICK

WAIT_SECONDS = 0.5  # The longest that a commit, or a close, waits for the last one's copy.
WAIT_SHARE = 0.1  # Of the training's time: what those waits may add up to.
_POLL_SECONDS = 0.001
_LONGEST_PAUSE = 256  # In commits, after copies that keep failing.

_log = logging.getLogger("dualplane")


class WaitBudget:
    """The time that commits may spend waiting for copies. It rides out a late thread, but not a slow link."""

    def __init__(self, timeout: float) -> None:
        self._most = self._seconds = min(WAIT_SECONDS, timeout / 4)
        self._counted_at = time.monotonic()
        self._durations: deque[float] = deque(maxlen=3)  # The least that the latest rounds are known to have taken.

    def wait(self, group: StateGroup, current: MirrorRound) -> None:
        """Not at all, if the latest rounds have all taken too long for that to help."""
        start = time.monotonic()
        self._seconds = min(self._seconds + WAIT_SHARE * (start - self._counted_at), self._most)
        end = start + self._seconds
        if current.began + min(self._durations, default=0) < end:
            while (left := end - time.monotonic()) > 0 and not group.comm.monitor.fault:
                if outcome_of(current.jobs, min(left, TICK)):
                    break
        self._counted_at = time.monotonic()
        self._seconds -= self._counted_at - start

    def note_round(self, seconds: float) -> None:
        self._durations.append(seconds)


class Mirror:
    """One rank's share in copying a State's shards to other hosts. Calls are collective, unless they say otherwise."""

    def __init__(self, group: StateGroup, history: History, *, is_wanted: bool) -> None:
        self.is_on = is_wanted and len(group.hosts) > 1
        self.kept_pace = 0  # For how many commits in a row no earlier one has had to be kept.
        self._group = group
        self._history = history
        self._links = MirrorLinks(group)
        self._budget = WaitBudget(group.timeout)
        self._protected: Commit | None = None
        self._round: MirrorRound | None = None
        self._is_late = False  # Whether a vote has found the round unfinished.
        self._running_at = 0.0  # When one last did.
        self._restored: Commit | None = None  # Mirror slots may have the only copies of its shards.
        self._copied: int | None = None  # The number that the lag counts from. None while there are no shards.
        self._failures = 0
        self._paused_until = 0

    @property
    def kept(self) -> tuple[Commit, ...]:
        """Local. The commits whose slots must be left alone, besides the last."""
        return tuple(filter(None, (self._protected, self._round.commit if self._round else None)))

    def lag(self) -> int | None:
        """Local, from any thread. By how many commits the copy of this rank's shards is behind, if it has any."""
        copied = self._copied
        if copied is not None and (current := self._round) is not None and current.is_sent:
            copied = current.commit.number
        return None if copied is None else max(self._history.number - copied, 0)

    # In a commit

    def report(self) -> Outcome:
        """Local. This rank's word on the round, for the vote."""
        if self._round is None:
            return True
        if not self._is_late:
            self._wait_while_gpu_works(self._round)
            self._budget.wait(self._group, self._round)
        return outcome_of(self._round.jobs)

    def review(self, outcomes: Sequence[Outcome]) -> None:
        """With every rank's `report`. Once a round has ended everywhere, the commit before it may be overwritten."""
        if self._round is not None:
            try:
                if are_done(outcomes):
                    self._conclude(self._round)
                else:
                    self._is_late = True
                    self._running_at = time.monotonic()
            except StateError as error:
                self._pause(error)
        self.kept_pace = self.kept_pace + 1 if set(self.kept) <= {self._history.agreed} else 0

    def begin(self, commit: Commit, previous: Commit | None, stock: Stock, parts: Mapping[str, Slot]) -> None:
        """Start to copy a new commit, unless an earlier one is still on its way. `parts` are this rank's in `stock`."""
        if self._round is not None:
            return
        if not (self.is_on and any(stock)):
            self._protected = self._copied = None
            self._group.reserve_mirrors(0, [self._history.agreed])
            return
        if self._copied is None:  # The commit before has no shards, or has them on disk, so it needs no copy.
            self._protected = previous
            self._copied = commit.number - 1
        if commit.number >= self._paused_until:
            self._start(commit, stock, parts)

    def make_room(self) -> bool:
        """After a commit has failed: if that was for want of memory, free what mirrors take, and return True."""
        memory = self._group.memory
        if not self.is_on or not any(self._group.ctx.all_gather(memory.was_short())):
            return False
        self._pause(StateError("a host has no memory for both the commits and their copies"))
        self._protected = None
        self._group.reserve_mirrors(0, [self._restored] if self._restored == self._history.agreed else [])
        return True

    def forget(self) -> None:
        """Local. The commits in memory are about to be dropped."""
        self._cancel()
        self._protected = None

    # In a recovery

    def survey(self, commit: Commit, *, is_sharded: bool) -> Stock | None:
        """Before a restore unseals all else: keep the newest earlier commit that is protected, if there is one.

        Returns what the ranks hold of `commit`, or None if no copy of it is to be started.
        """
        if commit == self._history.last:
            if self._round is not None and self._round.commit > commit:
                self._cancel()
            return None
        self.forget()
        self._restored = commit
        self._copied = None
        self._paused_until = 0
        if not (self.is_on and is_sharded):
            return None
        held = self._group.run_on_all_ranks(
            lambda: {one: list(own) for one, own in self._parts(with_whole=True).items()}
        )
        stocks = {one: [own.get(one, []) for own in held] for one in set().union(*held)}
        holders = {one: placement.holders_of(stock, self._group.hosts) for one, stock in stocks.items()}
        alike = (one for one in holders if one < commit and holders[one].keys() == holders.get(commit, {}).keys())
        doubled = (one for one in alike if all(len(ranks) > 1 for ranks in holders[one].values()))
        self._protected = max(doubled, default=None)
        return [[key for key in keys if key != WHOLE] for keys in stocks.get(commit, ())]

    def resume(self, commit: Commit, stock: Stock, *, is_on_disk: bool) -> None:
        """After a restore: copy the shards that a lost host has left with one holder, since another loss may follow."""
        if is_on_disk or not any(stock):
            self._protected = None
            return
        self._copied = self._protected.number if self._protected else commit.number - 1
        self._start(commit, stock, self._parts().get(commit, {}))
        self.await_protection()

    def await_protection(self) -> None:
        """Wait for the round, if no commit is protected until it ends."""
        if self._protected is None:
            self._await_round()

    # When no later commit follows

    def catch_up(self) -> None:
        """Wait until the last commit is the protected one, or its copy has failed."""
        if self._copied is None:
            return
        self._history.settle(self._group)
        if (commit := self._history.agreed) is not None:
            self._start(commit, *self._take_stock(commit))
            self._await_round()

    def hand_over(self, commit: Commit, leaving: Collection[int]) -> None:
        """Copy to ranks that stay whatever shards of the last commit none of them has. Raises StateError."""
        stock, parts = self._take_stock(commit)
        if shipments := placement.to_staying_hosts(stock, self._group.hosts, leaving):
            try:
                self._links.finish(self._links.start(commit, shipments, parts, (commit, *self.kept)).jobs)
            except StateError:
                self._cancel()
                raise
            self._group.memory.receiving.clear()

    def close(self, *, is_healthy: bool) -> None:
        """Local. A copy that is nearly done may finish."""
        try:
            if is_healthy and self._round is not None and not self._is_late:
                WaitBudget(self._group.timeout).wait(self._group, self._round)
        finally:
            self._cancel()

    def _wait_while_gpu_works(self, current: MirrorRound) -> None:
        """The host runs a step ahead of the GPU, so the copy has not had that step's time yet, and this costs none."""
        device = self._group.comm.world.device
        if accelerator.is_gpu(device) and not outcome_of(current.jobs):
            step = accelerator.record_event(device)
            end = time.monotonic() + self._group.timeout / 4
            while not (outcome_of(current.jobs, _POLL_SECONDS) or accelerator.has_happened(step)):
                if self._group.comm.monitor.fault or time.monotonic() > end:
                    return

    def _take_stock(self, commit: Commit) -> tuple[Stock, dict[str, Slot]]:
        """Who has which of its shards, and this rank's, once its round has ended or an earlier one is broken off."""
        if self._round is not None and self._round.commit == commit:
            self._await_round()
        elif self._round is not None:
            self._cancel()
        parts = self._group.attempt_everywhere(lambda: self._parts().get(commit, {}))
        return self._group.ctx.all_gather(list(parts)), parts

    def _parts(self, *, with_whole: bool = False) -> dict[Commit, dict[str, Slot]]:
        """The sealed slots that this rank looks after, by commit and key. Those without a shard are left out."""
        found: dict[Commit, dict[str, Slot]] = {}
        for slot in self._group.slots_in_care():
            if not (slot.is_shards or with_whole):  # After a restore, another thread may be filling it.
                continue
            if (seal := slot.read_seal()) is not None and (seal.offsets or not slot.is_shards):
                found.setdefault(seal.commit, {})[placement.key_of(seal.entries) if slot.is_shards else WHOLE] = slot
        return found

    def _start(self, commit: Commit, stock: Stock, parts: Mapping[str, Slot]) -> None:
        shipments = placement.to_other_hosts(stock, self._group.hosts)
        keep = (self._history.agreed, self._protected)
        sealing = None if commit == self._history.agreed else self._history.sealing
        try:
            self._round = self._links.start(commit, shipments, parts, keep, sealing)
        except StateError as error:
            self._pause(error)
        self._is_late = False

    def _await_round(self) -> None:
        if (current := self._round) is not None:
            try:
                self._links.finish(current.jobs)
                self._history.settle(self._group)
                self._conclude(current)
            except StateError as error:
                self._pause(error)

    def _conclude(self, current: MirrorRound) -> None:
        agreed = self._history.agreed
        if agreed is not None and current.commit <= agreed:  # Otherwise a host has failed to seal it.
            self._protected = current.commit
            self._copied = current.commit.number
        self._budget.note_round(self._running_at - current.began if self._is_late else 0)
        self._group.memory.receiving.clear()
        self._round = None
        self._failures = 0

    def _pause(self, error: StateError) -> None:
        """Training goes on without copies, for twice as many commits after each failure."""
        self._cancel()
        self._paused_until = self._history.number + min(2**self._failures, _LONGEST_PAUSE) + 1
        if not self._failures and self._group.rank == 0:
            _log.warning(
                "Shards could not be copied to another host (%s). Training goes on, and later commits try again. "
                "Until one succeeds, a lost host takes the job back to the last copy that is kept, or to a checkpoint.",
                error,
            )
        self._failures += 1

    def _cancel(self) -> None:
        self._round = None
        self._links.close()
