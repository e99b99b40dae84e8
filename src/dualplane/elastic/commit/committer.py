"""Making a commit: every rank captures its items and votes, and then a Transaction fills each host's slots."""

from __future__ import annotations

import functools
import secrets
import time
from typing import Any, NamedTuple

import xxhash

from dualplane.codec import Spec
from dualplane.context import communicator_of
from dualplane.elastic import probe
from dualplane.elastic.commit import abort_guard
from dualplane.elastic.commit.group import StateGroup, require_same, wait_on_all_ranks
from dualplane.elastic.commit.history import History
from dualplane.elastic.commit.memory import layout, staging
from dualplane.elastic.commit.memory.copier import Copier
from dualplane.elastic.commit.memory.slots import Destination
from dualplane.elastic.commit.replicas.check import Marks, ReplicaCheck
from dualplane.elastic.commit.saving import signals
from dualplane.elastic.commit.saving.saver import DiskStatus, Saver
from dualplane.elastic.commit.transaction import Plan, Share, Transaction
from dualplane.elastic.disk.thread import DiskThread
from dualplane.elastic.items.capture import Capture, Rule
from dualplane.elastic.items.inventory import Inventory
from dualplane.elastic.items.shards import catalog_of, elements_in, sharded_sizes
from dualplane.elastic.snapshot import Commit, CommitPart, Record
from dualplane.errors import ReplicaError, StateError
from dualplane.world.nccl_groups import GRACE_SECONDS

_COPYING_SECONDS = 60.0  # For a commit to reach the host's memory, once the GPU has finished its step.
_LAST_CHANCE_SECONDS = 1.0


class _Vote(NamedTuple):
    """What each rank says at the start of a commit. Rank 0's id and time count."""

    last: str
    id: str
    time: float
    replicas: int  # Equal on ranks that can share the copying of them; 0 if they are too small.
    sharded: tuple[str, ...]  # The replicas that have DTensors.
    has_shards: bool
    marks: tuple[Any, ...]  # Marks.
    on_device: bool
    can_stage: bool
    disk: tuple[object, ...]  # A DiskStatus.


class Committer:
    """One rank's maker of commits. Its public calls are collective, but for `retire`, `adopt` and `close`."""

    def __init__(self, group: StateGroup, inventory: Inventory, history: History, saver: Saver | None) -> None:
        self._group = group
        self._inventory = inventory
        self._history = history
        self._saver = saver
        self._whole = Copier(inventory.codec.placement)
        self._shards = Copier(inventory.codec.placement)
        self._finisher = DiskThread("commits")
        self._soundness = abort_guard.AbortGuard(communicator_of(group.ctx).world)
        self._check = ReplicaCheck(group, inventory)
        self._is_unsettled = False  # Whether some host may still be sealing the last commit.
        self._are_shards_checked = False
        self._staged_bytes = 0
        self._can_stage = True

    def commit(self, name: str | None = None, *, save: bool = False, number: int | None = None) -> Commit:
        signals.hold()
        abort_guard.require(self.settle())
        last = self._history.last
        if number is None:
            number = last.number + 1 if last else 1
        capture, votes = self._vote(number)
        self._require_agreement(votes)
        statuses = [DiskStatus(*vote.disk) for vote in votes] if self._saver else []  # type: ignore[arg-type]
        is_for_disk = save or any(status.is_due for status in statuses[:1])
        may_wait = save or len(votes) == 1 or not _is_staged(votes)
        marks = [Marks(*vote.marks) for vote in votes]
        self._check.require_same_batches(marks)
        if not self._check.passes(capture, marks, thoroughly=is_for_disk, may_wait=may_wait):
            self._reconcile(capture)
            capture, votes = self._vote(number)
        if self._saver is not None:
            self._saver.release()
        self._require_whole_shards(capture, votes)
        commit = Commit(number, votes[0].time, votes[0].id, len(votes), name)
        probe.report(commit, capture, self._inventory.codec, self._group.rank, self._group.memory.folder)
        transaction = self._plan(commit, capture, votes)
        transaction.run()
        capture.remember(commit.id)
        if transaction.plan.staged:
            self._history.begin_sealing(commit, self._finisher.submit(transaction.finish))
            self._is_unsettled = True
        else:
            self._history.agree_on(commit)
        if self._saver is not None:
            self._saver.schedule(commit, statuses, transaction.slots, save=save, is_checked=may_wait)
        return commit

    def settle(self) -> bool:
        """Wait until the last commit is sealed on every host. If it was spoiled, the one before is the last again."""
        if not self._is_unsettled:
            return True
        self._is_unsettled = False
        history = self._history
        last, sealing = history.last, history.sealing
        history.last = history.agreed
        outcomes = wait_on_all_ranks(
            self._group.ctx, lambda: sealing is None or sealing.wait(), lambda: sealing is None or sealing.result()
        )
        history.agree_on(last if all(outcomes) else history.agreed)
        return all(outcomes)

    def prepare_to_restore(self) -> None:
        self.settle()
        self._soundness.reset()
        self._check.reset()
        if self._saver is not None:
            self._saver.postpone_held()

    def retire(self, keep: Commit | None) -> None:
        """Unseal every commit but the elected one."""
        for buffer in self._group.shard_buffers() + ([self._group.memory.whole] if self._group.leads else []):
            buffer.keep_only(keep)

    def adopt(self, part: CommitPart, *, at_once: bool, is_on_disk: bool) -> None:
        """Go on from a restored commit, and put it in this host's memory if it came from elsewhere."""
        commit = part.commit
        self._history.agree_on(commit)
        self._history.has_moved = False
        self.retire(commit)
        self._is_unsettled = True
        if self._group.leads and commit not in (slot.commit for slot in self._group.memory.whole.slots):
            # If it has shards, they are elsewhere, and only the hosts that made them know how they were dealt.
            is_owed = not (is_on_disk or part.is_sharded)
            store = functools.partial(
                self._store, part, self._saver.claimant.destination if self._saver and is_owed else None
            )
            if at_once:
                store()
            else:
                self._history.begin_sealing(commit, self._finisher.submit(store))

    def close(self, healthy: bool) -> str | None:
        """Give the last commit time to be sealed. Returns why it was not, unless the program has met a fault."""
        world = communicator_of(self._group.ctx).world
        pending = self._history.sealing if self._is_unsettled else None
        if pending is not None:
            if healthy:
                self._group.wait_while_healthy(pending, world.options.timeout + GRACE_SECONDS + _COPYING_SECONDS)
            pending.wait(_LAST_CHANCE_SECONDS)
        self._soundness.close()
        is_sealed = pending is None or (pending.is_done and not pending.error and pending.result())
        for copier in (self._whole, self._shards):
            copier.cancelled.set()
            if healthy and is_sealed:  # Otherwise the device may hang, and unpinning waits for it.
                copier.close()
        self._finisher.close(patience=1 if healthy else 0.1)
        if is_sealed or not healthy or world.monitor.was_raised:
            return None
        return "the last commit was dropped, since its GPU work failed or did not finish. The one before it is kept."

    def _vote(self, number: int) -> tuple[Capture, list[_Vote]]:
        captures: list[Capture] = []

        def vote() -> tuple[object, ...]:
            abort_guard.require(self._soundness.holds())
            captures.append(Capture(self._inventory, self._group.host))
            return tuple(self._own_vote(captures[0], number))

        votes = [_Vote(*one) for one in self._group.run_on_all_ranks(vote)]  # type: ignore[arg-type]
        return captures[0], votes

    def _reconcile(self, capture: Capture) -> None:
        """Repair the replicas or raise. A last commit that may already hold the difference must not reach the disk."""
        try:
            self._check.reconcile(capture)
        except ReplicaError as error:
            if self._saver is None or self._check.clears_last_commit(capture):
                raise
            self._group.run_on_all_ranks(lambda: self.retire(None))
            self._history.agree_on(None)
            self._history.was_dropped = True
            dropped = "The last commit may hold the difference, and is dropped: only checkpoints are left."
            raise ReplicaError(f"{error} {dropped}", error.ranks) from None

    def _own_vote(self, capture: Capture, number: int) -> _Vote:
        replicas = [record for record in capture.records if record.entry.rank is None]
        on_device = sum(spec.nbytes for record in capture.records for spec in record.specs if spec.on_device)
        on_device += sum(piece.nbytes for piece in capture.pieces.values() if not piece.is_cpu)
        if on_device > self._staged_bytes:  # Asking the driver is slow, so leave room for a little growth.
            self._staged_bytes = on_device + on_device // 16
            self._can_stage = staging.has_room(self._inventory.codec.placement.device, on_device)
        last = self._history.last
        return _Vote(
            last=f"commit {last.number} ({last.id})" if last else "none",
            id=secrets.token_hex(8),
            time=max(time.time(), last.time + 1e-6 if last else 0),
            replicas=_sharing_digest(capture, replicas),
            sharded=tuple(record.entry.name for record in replicas if record.entry.sharded),
            has_shards=any(record.entry.sharded for record in capture.records),
            marks=tuple(self._check.marks(capture, number)),
            on_device=on_device > 0,
            can_stage=self._can_stage,
            disk=tuple(self._saver.status(number)) if self._saver else (),
        )

    def _require_agreement(self, votes: list[_Vote]) -> None:
        if len({(vote.last, vote.sharded) for vote in votes}) > 1:
            require_same([vote.last for vote in votes], "their last commit", "Use each State in the same order.")
            sharded = [", ".join(vote.sharded) or "none" for vote in votes]
            require_same(sharded, "which items hold DTensors", "Shard the same items on every rank.")

    def _require_whole_shards(self, capture: Capture, votes: list[_Vote]) -> None:
        """Shards on ranks outside the context would be missed only at the restart."""
        if self._are_shards_checked or not any(vote.has_shards for vote in votes):
            return
        found = self._group.ctx.all_gather((catalog_of(capture.pieces), sharded_sizes(capture.records)))
        sizes = {key: size for _, own in found for key, size in own.items()}
        if elements_in([catalog for catalog, _ in found]) != sum(sizes.values()):
            raise StateError("some DTensors have shards on ranks outside this context. Give State the whole job's.")
        self._are_shards_checked = True

    def _plan(self, commit: Commit, capture: Capture, votes: list[_Vote]) -> Transaction:
        group = self._group
        lowest = votes[group.host[0]]
        replicas, personal = self._check.sort(capture, [Marks(*vote.marks) for vote in votes])
        plan = Plan(
            copiers=[rank for rank in group.host if votes[rank].replicas == lowest.replicas != 0] or [group.host[0]],
            alike=list(_shareable(capture, replicas)),
            shared=any(len(host) > 1 and votes[host[0]].replicas for host in group.hosts),
            on_device=any(vote.on_device for vote in votes),
            staged=_is_staged(votes),
            destination=self._saver.claimant.destination if self._saver else None,
        )
        whole = Share(self._whole, CommitPart(commit, group.rank, replicas + self._collect(personal)))
        shards = None
        if any(vote.has_shards for vote in votes):
            shards = Share(self._shards, CommitPart(commit, group.rank, [capture.shards()], is_shards=True))
        return Transaction(group, self._history, plan, whole, shards, self._soundness.verdict())

    def _collect(self, personal: list[Record]) -> list[Record]:
        """Every rank's per-rank records, on the lowest rank of every host, so that no host is needed to recover."""
        group, mine = self._group, [(record.entry, record.tensors) for record in personal]
        if group.ctx.world_size == 1:
            return personal
        if len(group.hosts) == 1:
            received = group.ctx.gather(mine, dst=0)
        else:
            leaders = {host[0] for host in group.hosts}
            received = group.ctx.all_to_all([mine if rank in leaders else [] for rank in range(group.ctx.world_size)])
        return [Record.of(entry, tensors) for records in received or () for entry, tensors in records]

    def _store(self, part: CommitPart, destination: Destination | None) -> bool:
        copier = Copier(self._inventory.codec.placement)
        slot = self._group.memory.whole.spare(None)
        copier.plan([spec._replace(on_device=False) for spec in part.specs])
        copier.open(part, slot, destination)
        copier.start(part.with_tensors(tensor.detach() for tensor in part.tensors), slot)
        copier.copy()
        copier.finish()
        return True


def _sharing_digest(capture: Capture, replicas: list[Record]) -> int:
    """Copiers go by a tensor's position, so their keys must be in the same order."""
    if not layout.is_worth_sharing(list(_shareable(capture, replicas).values())):
        return 0
    large = (entry for entry, specs, _ in replicas if any(spec.nbytes >= layout.SMALL_BYTES for spec in specs))
    return xxhash.xxh3_64_intdigest(b"".join(entry.name.encode() + entry.skeleton for entry in large)) >> 1


def _shareable(capture: Capture, replicas: list[Record]) -> dict[int, Spec]:
    """The tensors that any rank may copy, by their index. A module's buffers must come from the lowest."""
    specs: list[Spec] = []
    are_alike: list[bool] = []
    for record in replicas:
        one = capture.captured[record.entry.name]
        specs += record.specs
        are_alike += [True] * len(record.specs) if one.rule is Rule.FREE else one.checked
    return {at: spec for at, spec in enumerate(specs) if are_alike[at] and spec.nbytes >= layout.SMALL_BYTES}


def _is_staged(votes: list[_Vote]) -> bool:
    return any(vote.on_device for vote in votes) and all(vote.can_stage for vote in votes)
