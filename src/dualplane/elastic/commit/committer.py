"""Making commits. A Transaction's `run` lists the phases from the vote to the sealed slots, and a Repeat skips most.

With GPU tensors, the copy and the seal go on behind the next training step, and the ranks agree on them at the next
call. Slots are sealed only once the GPU has finished the step, and no aborted NCCL work has gone into its results.
"""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from dualplane.codec.skeleton import pack, unpack
from dualplane.collectives.fast_path import MISSED
from dualplane.config import SIZES
from dualplane.elastic import probe, progress
from dualplane.elastic.commit.abort_guard import AbortGuard, require_clean
from dualplane.elastic.commit.group import StateGroup, wait_on_all_ranks
from dualplane.elastic.commit.history import History
from dualplane.elastic.commit.memory.copier import Copier, CopyMode, CopyPlan
from dualplane.elastic.commit.memory.segments import Segment
from dualplane.elastic.commit.memory.slots import DoubleBuffer, Slot
from dualplane.elastic.commit.mirror.mirror import Mirror
from dualplane.elastic.commit.mirror.placement import key_of
from dualplane.elastic.commit.repeat import Repeat, is_repeat
from dualplane.elastic.commit.replicas import bases
from dualplane.elastic.commit.replicas.check import CheckDepth, ReplicaCheck
from dualplane.elastic.commit.saving import signals
from dualplane.elastic.commit.saving.saver import Saver
from dualplane.elastic.commit.vote import Tally, Vote, find_shareable
from dualplane.elastic.items.capture import Capture
from dualplane.elastic.items.inventory import Inventory
from dualplane.elastic.items.renewal import capture_for_commit
from dualplane.elastic.snapshot import VARIES, Commit, CommitPart, Entry, Record
from dualplane.errors import ReplicaError, StateError
from dualplane.formatting import name_ranks
from dualplane.system import lifetime
from dualplane.system.agent_board import AgentBoard, PauseRequest
from dualplane.system.jobs import JobThread
from dualplane.world import nccl_groups
from dualplane.world.nccl_groups import GRACE_SECONDS

_COPYING_SECONDS = 60.0  # For a commit to reach the host's memory, once the GPU has finished its step.
_LAST_CHANCE_SECONDS = 1.0
_CALM_COMMITS = 4  # A mirror that has kept pace for so long is not likely to need its extra slots again.
_DROPPED = "Commit %d is dropped: NCCL work was aborted before the GPU had finished its step."

_log = logging.getLogger("dualplane")


class Gathered(NamedTuple):
    """The per-rank records of an earlier commit, none of which has tensors."""

    own: list[Entry]
    everyone: list[Record]  # Empty unless this is the lowest rank of its host.


class Committer:
    """The parts of an open State that outlast one call, which each Transaction and each Recovery works on.

    `commit`, `gather`, `await_last_commit`, `hand_over` and `prepare_to_restore` are collective.
    """

    def __init__(
        self, group: StateGroup, inventory: Inventory, history: History, saver: Saver | None, *, replicate_shards: bool
    ) -> None:
        self.group = group
        self.history = history
        self.saver = saver
        self.inventory = inventory
        self.guard = AbortGuard(group.comm.world)
        self.check = ReplicaCheck(group, inventory)
        self.mirror = Mirror(group, history, is_wanted=replicate_shards)
        self.whole_copier = Copier(inventory.codec.placement)
        self.shards_copier = Copier(inventory.codec.placement)
        self.sealer = JobThread("commits")  # Finishes the commits that go on in the background.
        # For the last restored commit, this rank's items that it does not determine, for a rollback to it.
        self.local_records: dict[Commit, list[Record]] = {}
        self.gathered: Gathered | None = None
        # In a job that can resize, a State of all its ranks is where that happens.
        self.board = AgentBoard.find() if os.environ.get("WORLD_SIZE") == str(group.size) else None
        self.pause: PauseRequest | None = None  # What the ranks have agreed on at the last vote.
        self._repeat: Repeat | None = None
        self._has_moved = False  # Whether any commit has held something new since the last restore.
        self._marked: list[Segment | None] = []  # The segments in use when it last said so.

    def commit(self, name: str | None = None, *, save: bool = False, number: int | None = None) -> Commit:
        nccl_groups.await_checks()  # before the ranks meet, so that none goes on with another's garbage
        signals.hold()
        self.await_last_commit()
        for item in self.inventory.with_frozen().values() if save else ():  # No later commit may come to see a change.
            item.frozen.wait_at_next_look()
        repeat = None if save or number is not None else self._repeat
        self._repeat = None  # So it stays, if this commit fails.
        commit = repeat.run() if repeat is not None else None
        if commit is None:
            transaction = Transaction(self, self.history.number + 1 if number is None else number, name, save=save)
            commit = transaction.run(repeat.capture if repeat is not None else None)
            repeat = transaction.repeat()
        self._repeat = repeat
        if self.local_records and self.history.agreed not in self.local_records:
            self.local_records = {}
        return commit

    def read_request(self) -> str:
        return "" if self.board is None else self.board.pending_request()

    def is_gathered(self, own: list[Record]) -> bool:
        """Whether this rank's per-rank records are as they were at the last `gather`."""
        return self.gathered is not None and [record.entry for record in own] == self.gathered.own

    def gather(self, personal: list[Record]) -> list[Record]:
        """Every rank's per-rank records, on the lowest rank of every host, so that no host is needed to recover."""
        group = self.group
        self.gathered = None
        everyone = personal
        if group.size > 1 and (rows := self._exchange_rows(personal)) is not MISSED:
            everyone = [Record(Entry.of_row(row), [], []) for own in rows for row in unpack(own)] if group.leads else []
        elif group.size > 1:
            mine = [[record.entry.as_row(), record.tensors] for record in personal]
            if len(group.hosts) == 1:
                received = group.ctx.gather(mine, dst=0)
            else:
                leaders = {host[0] for host in group.hosts}
                received = group.ctx.all_to_all([mine if rank in leaders else [] for rank in range(group.size)])
            everyone = [Record.of(Entry.of_row(row), tensors) for own in received or () for row, tensors in own]
        if not any(record.specs for record in personal + everyone):
            self.gathered = Gathered([record.entry for record in personal], everyone)
        return everyone

    def _exchange_rows(self, personal: list[Record]) -> Any:
        """The entries of all ranks in one native call, if they share a host and have only a few scalars each."""
        calls = self.group.comm.fast_calls
        if calls is None or len(self.group.hosts) > 1 or any(record.specs for record in personal):
            return MISSED
        packed = pack([record.entry for record in personal])
        return calls.all_gather("gather", "", packed, False, None) if len(packed) <= SIZES.offer else MISSED

    def await_last_commit(self) -> None:
        """Wait until every host has sealed it. Raises StateError if one may not."""
        require_clean(self.history.settle(self.group))

    def hand_over(self, leaving_ranks: Collection[int]) -> None:
        """Right after a commit, and before these ranks' hosts leave: see that the others can restore it without them.

        Raises StateError on every rank if they have no memory for it, and it cannot go to a directory of theirs.
        """
        self.await_last_commit()
        commit = self.history.agreed
        leaving = set(leaving_ranks)
        if commit is None or not leaving:
            return
        try:
            self.mirror.hand_over(commit, leaving)
        except StateError as error:
            is_shared = not any(leaving.issuperset(ranks) for ranks in self.group.directories)
            if self.saver is None or not is_shared:
                raise StateError(
                    f"{name_ranks(sorted(leaving))} cannot hand the shards of commit {commit.number} over ({error}). "
                    "Free memory on the hosts that stay, or give State checkpoints in a directory that all hosts share."
                ) from error
            wait_on_all_ranks(self.group.ctx, self.saver.write_last(), lambda: None)
            self.saver.wait_for_checkpoint(commit)

    def free_surplus(self, keep: Collection[Commit]) -> None:
        """Between commits: free the slots of this rank's shards that a lagging mirror has needed."""
        for slot in self.group.memory.shards(self.group.host.index(self.group.rank)).surplus(*keep):
            self.shards_copier.drop(slot)

    def prepare_to_restore(self) -> None:
        self.history.settle(self.group)
        self.guard.reset()
        self.check.reset()
        self._repeat = None
        self.inventory.memos.renewal = None  # A restore writes into its targets.
        if self.inventory.trainable_only:
            bases.review(self.group, self.inventory, hash_all=True)
        if self.saver is not None:
            self.saver.postpone_scheduled()

    def adopt(self, part: CommitPart, *, at_once: bool, is_on_disk: bool) -> None:
        """Go on from a restored commit, and put it in this host's memory if it came from elsewhere."""
        self.history.restore_to(part.commit)
        self._has_moved = False
        self._marked = []
        self.group.unseal_all_but(part.commit, *self.mirror.kept)
        if self.group.leads and part.commit not in (slot.commit for slot in self.group.memory.whole.slots):
            # If it has shards, they are elsewhere, and only the hosts that made them know how they were dealt.
            is_owed = not (is_on_disk or part.is_sharded)
            destination = self.saver.ownership.destination if self.saver and is_owed else None
            copier = Copier(self.inventory.codec.placement)
            slot = self.group.memory.whole.spare(*self.mirror.kept)

            def store() -> bool:
                copier.begin(part, slot, CopyPlan(CopyMode.HOST), destination)
                copier.copy()
                copier.seal()
                return True

            if at_once:
                store()
            else:
                self.history.begin_sealing(part.commit, self.sealer.submit(store))

    def mark_progress(self, commit: Commit, buffers: Collection[DoubleBuffer]) -> None:
        """A script that fails right after a last `save` makes a commit at every restart, and gets nowhere.

        One mark is enough for a start, unless the folder has been deleted, which new segments show.
        """
        segments = [slot.segment for buffer in buffers for slot in buffer.slots]
        if segments == self._marked or not lifetime.is_supervised():
            return
        if self._has_moved or any(buffer.has_news() for buffer in buffers):
            self._has_moved = True
            self._marked = segments
            progress.mark(self.group.memory.folder, progress.COMMITTED, commit.id)

    def close(self, *, is_healthy: bool) -> None:
        """Give the last commit time to be sealed, and end the thread that seals."""
        if (pending := self.history.pending) is not None:
            if is_healthy:
                self.group.wait_while_healthy(pending, self.group.timeout + GRACE_SECONDS + _COPYING_SECONDS)
            pending.wait(_LAST_CHANCE_SECONDS)
        self.guard.close()
        self.mirror.close(is_healthy=is_healthy)
        for copier in (self.whole_copier, self.shards_copier):
            copier.close(may_unpin=is_healthy and self.history.is_sealed_here)
        self.sealer.close(1 if is_healthy else 0.1)


class Transaction:
    """One rank's share in one commit. One that is for `save` goes to disk, as the checkpoint `name` if it has one."""

    def __init__(self, committer: Committer, number: int, name: str | None, *, save: bool) -> None:
        self._committer = committer
        self._group = committer.group
        self._history = committer.history
        self._saver = committer.saver
        self._number = number
        self._name = name
        self._is_save = save
        self._mirror = committer.mirror
        self._opened: dict[DoubleBuffer, Copier] = {}  # The copiers whose slots this rank seals.

    def run(self, capture: Capture | None) -> Commit:
        """Collective. An error in any phase is raised on every rank. `capture` is one that a Repeat has just made."""
        self._vote(capture)
        self._tally.require_agreement()
        if self._tally.has_suspects:
            bases.review(self._group, self._committer.inventory)
            self._vote()
        statuses = self._tally.statuses
        depth = self._choose_depth()
        self._check_replicas(depth)
        self._plan()
        previous = self._history.agreed
        if self._tally.mode is CopyMode.STAGED:
            self._with_room(self._stage)
            self._capture.remember(self._commit.id)
            self._history.begin_sealing(self._commit, self._committer.sealer.submit(self._finish_staged))
        else:
            self._with_room(self._fill_slots)
            self._capture.remember(self._commit.id)
            self._history.agree_on(self._commit)
        keys = self._stock[self._group.rank]
        parts = {keys[0]: self._committer.shards_copier.slot} if keys else {}
        self._mirror.begin(self._commit, previous, self._stock, parts)
        if (saver := self._saver) is not None:
            saver.schedule(self._commit, statuses, [one.slot for one in self._opened.values()], save=self._is_save)
            if depth is CheckDepth.FULL:  # Otherwise the next commit starts it, once it has read the check's result.
                saver.start_scheduled()
            saver.raise_failures([status.failure for status in statuses])
        return self._commit

    def repeat(self) -> Repeat | None:
        """After `run`: what the next commit may try first."""
        committer = self._committer
        if self._source is None or committer.inventory.memos.renewal is None or probe.is_on() or self._mirror.kept:
            return None
        is_simple = self._tally.mode is CopyMode.HOST and not (self._is_shared or self._tally.has_shards)
        can_copy = not self._group.leads or committer.whole_copier.can_repeat()
        if is_simple and can_copy and not self._has_varying and committer.check.can_digest(self._capture):
            return Repeat(committer, self._commit, self._source)
        return None

    # Vote: every rank captures its items, and hears of the others'.

    def _vote(self, capture: Capture | None = None) -> None:
        committer = self._committer
        group = self._group

        def cast() -> list[list[Any]]:
            require_clean(committer.guard.is_clean())
            self._capture = capture or capture_for_commit(committer.inventory, group.host)
            is_gathered = committer.is_gathered([one for one in self._capture.records if one.entry.rank is not None])
            vote = Vote.of(self._capture, self._history.last, committer.whole_copier.can_stage, is_gathered=is_gathered)
            vote = vote._replace(has_suspects=committer.inventory.has_suspects(), pause=committer.read_request())
            summary = committer.check.summarize(self._capture, self._number)
            status = self._saver.status(self._number) if self._saver else ()
            self._own_shards = self._capture.shards() if self._capture.sharded else None
            keys = [key_of([self._own_shards.entry])] if self._own_shards and self._own_shards.specs else []
            return [list(vote), list(summary), list(status), [self._mirror.report(), keys]]

        messages = group.run_on_all_ranks(cast)
        if any(map(is_repeat, messages)):  # Those ranks now begin their Transactions.
            own = messages[group.rank]
            messages = group.run_on_all_ranks(lambda: own)
        self._tally = Tally([message[:-1] for message in messages])
        outcomes, self._stock = zip(*(message[-1] for message in messages), strict=True)
        self._mirror.review(outcomes)
        committer.pause = self._tally.pause

    # Check: replicas that differ are repaired or refused.

    def _choose_depth(self) -> CheckDepth:
        """A checkpoint holds only what has been checked in full, but a staged commit must not wait for the GPU."""
        if self._is_save:
            return CheckDepth.FULL
        if not (self._tally.statuses and self._tally.statuses[0].is_due):
            return CheckDepth.SLICE
        if self._tally.mode is CopyMode.STAGED and self._group.size > 1:
            return CheckDepth.DEFERRED
        return CheckDepth.FULL

    def _check_replicas(self, depth: CheckDepth) -> None:
        check = self._committer.check
        check.require_same_batches(self._tally.summaries)
        if not check.passes(self._capture, self._tally.summaries, depth):
            self._repair_replicas()
            self._vote()
        if self._saver is not None:
            self._saver.start_scheduled()  # The last commit's deferred check has now passed too.
        if self._tally.has_shards:
            check.require_whole_shards(self._capture)

    def _repair_replicas(self) -> None:
        """Or raise. A last commit that may already hold the difference must not reach the disk."""
        try:
            self._committer.check.reconcile(self._capture)
        except ReplicaError as error:
            if self._saver is None or self._committer.check.clears_last_commit(self._capture):
                raise
            self._mirror.forget()
            self._group.run_on_all_ranks(self._group.unseal_all_but)
            self._history.drop()
            dropped = "The last commit may hold the difference, and is dropped: only checkpoints are left."
            raise ReplicaError(f"{error} {dropped}", error.ranks) from None

    # Plan: what goes into each host's slots, and who copies it there.

    def _plan(self) -> None:
        group = self._group
        tally = self._tally
        self._commit = Commit(self._number, tally.time, tally.id, group.size, self._name)
        probe.report(self._commit, self._capture, self._committer.inventory.codec, group.rank, group.memory.folder)
        replicas, personal = self._committer.check.partition(self._capture, tally.summaries)
        self._has_varying = any(record.entry.spread == VARIES for record in personal)
        gathered = self._committer.gathered
        is_gathered = tally.is_gathered and not self._has_varying
        everyone = gathered.everyone if gathered and is_gathered else self._committer.gather(personal)
        self._whole = CommitPart(self._commit, group.rank, replicas + everyone)
        self._source = self._capture.token if self._committer.gathered else None  # Or other tensors come in too.
        self._is_shared = tally.can_share_copy and group.size > len(group.hosts)
        self._copy_plan = CopyPlan(tally.mode)
        if self._is_shared:
            alike = list(find_shareable(self._capture, replicas))
            self._copy_plan = CopyPlan(tally.mode, len(group.host), group.host.index(group.rank), alike)
        self._shards = None
        if tally.has_shards:
            self._shards = CommitPart(
                self._commit, group.rank, [self._own_shards or self._capture.shards()], is_shards=True
            )
        self._await_clean_step = self._committer.guard.mark_step()

    # Fill: open, join, copy and seal. The ranks meet after each `run_on_all_ranks`, and as seldom as they can.

    def _with_room(self, fill: Callable[[], None]) -> None:
        """Where memory does not suffice for both, the commit comes before the mirrors."""
        self._choose_kept()
        try:
            fill()
        except StateError:
            if not self._mirror.make_room():
                raise
            self._choose_kept()
            self._run_then_meet(lambda: self._committer.free_surplus(self._keep))
            fill()

    def _choose_kept(self) -> None:
        """The commits whose slots must be left alone."""
        self._keep = tuple(filter(None, (self._history.agreed, *self._mirror.kept)))

    def _fill_slots(self) -> None:
        if self._tally.mode is CopyMode.BLOCKING:
            self._run_then_meet(lambda: require_clean(self._await_clean_step()))
        if self._is_shared:
            addresses = self._group.run_on_all_ranks(self._open)
            self._run_then_meet(functools.partial(self._join, addresses), self._copy)
            self._run_then_meet(self._seal)
        else:
            self._run_then_meet(self._open, self._copy, self._seal)

    def _stage(self) -> None:
        """In this mode, opening or joining a slot also sets the tensors aside, so that training may go on."""
        addresses = self._group.run_on_all_ranks(self._open)
        if self._is_shared:
            self._run_then_meet(functools.partial(self._join, addresses))

    def _finish_staged(self) -> bool:
        """Judge first, before a later step can be aborted. Copy either way: the host's other ranks wait for it."""
        may_seal = self._await_clean_step()
        self._copy()
        if may_seal:
            self._seal()
        else:
            _log.warning(_DROPPED, self._number)
        return may_seal

    def _run_then_meet(self, *steps: Callable[[], object]) -> None:
        def run_steps() -> None:
            for step in steps:
                step()

        self._group.run_on_all_ranks(run_steps)

    def _open(self) -> tuple[Any, ...]:
        """Unseal the spare slots, and make room in them. A host's lowest rank returns where its slot is."""
        group = self._group
        if self._shards is not None:
            if self._mirror.kept_pace >= _CALM_COMMITS:
                self._committer.free_surplus(self._keep)
            buffer = group.memory.shards(group.host.index(group.rank))
            self._open_slot(buffer, self._committer.shards_copier, self._shards, CopyPlan(self._tally.mode))
        if not group.leads:
            return ()
        slot = self._open_slot(group.memory.whole, self._committer.whole_copier, self._whole, self._copy_plan)
        return group.memory.whole.slots.index(slot), *(slot.segment or ())

    def _open_slot(self, buffer: DoubleBuffer, copier: Copier, part: CommitPart, plan: CopyPlan) -> Slot:
        destination = self._saver.ownership.destination if self._saver else None
        slot = buffer.spare(*self._keep)
        if len(set(self._keep)) > 1:
            slot.require_spare_memory(part.nbytes, len(self._group.host) if part.is_shards else 1)
        copier.begin(part, slot, plan, destination, source=None if part.is_shards else self._source)
        self._opened[buffer] = copier
        return slot

    def _join(self, addresses: list[tuple[Any, ...]]) -> None:
        """Take a share of the slot that the host's lowest rank has opened."""
        if not self._group.leads:
            index, *segment = addresses[self._group.host[0]]
            slot = self._group.memory.whole.slots[index]
            slot.attach(Segment(*segment))
            self._committer.whole_copier.begin(self._whole, slot, self._copy_plan)

    def _copy(self) -> None:
        if self._is_shared and not self._group.leads:
            self._committer.whole_copier.copy()
        for copier in self._opened.values():
            copier.copy()

    def _seal(self) -> None:
        for copier in self._opened.values():
            copier.seal()
        if self._group.leads and self._number > 0:
            self._committer.mark_progress(self._commit, self._opened)
        self._group.memory.drop_shards_from(len(self._group.host), self._keep)
