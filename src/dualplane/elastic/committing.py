"""The commit: ranks agree that all can take part, each host fills its spare slots, and they agree that all did.

With device tensors the filling goes on behind the next training step, and that last agreement opens the next call.
Slots are sealed only once the GPU has finished the step, and none of its results has been spoiled.
"""

from __future__ import annotations

import functools
import logging
import secrets
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

import xxhash

from dualplane.elastic import device, soundness
from dualplane.elastic.copying import Copier
from dualplane.elastic.filling import Filling, Plan
from dualplane.elastic.inventory import Inventory
from dualplane.elastic.layout import is_worth_sharing
from dualplane.elastic.resharding import catalog_of, elements_in, sharded_elements
from dualplane.elastic.saver import Saver
from dualplane.elastic.shards import Pieces
from dualplane.elastic.snapshot import Commit, Part, Record
from dualplane.elastic.team import Team, require_same
from dualplane.elastic.worker import Worker
from dualplane.errors import StateError, name_ranks
from dualplane.world.nccl_groups import GRACE_SECONDS

_WAIT_SECONDS = 0.2  # Between looks at whether the other ranks are alive.
_COPYING_SECONDS = 60.0  # For a commit to reach the host's memory, once the GPU has finished its step.
_LAST_CHANCE_SECONDS = 1.0
_log = logging.getLogger("dualplane")


class _Status(NamedTuple):
    """What each rank says at the start of a commit. Rank 0's id, time and `due` count."""

    last: str
    id: str
    time: float
    replicas: int  # A digest of their specs, or 0 if they are too small to share.
    sharded: tuple[str, ...]
    on_device: bool
    can_stage: bool
    due: bool
    busy: bool
    written: int
    failure: str | None


class _Capture(NamedTuple):
    replicas: list[Record]
    personal: list[Record]
    shards: Record | None
    pieces: Pieces


class Committer:
    def __init__(self, team: Team, inventory: Inventory, saver: Saver | None) -> None:
        self._team, self._inventory, self._saver = team, inventory, saver
        self._whole, self._shards = Copier(inventory.codec.placement), Copier(inventory.codec.placement)
        self._finisher, self._snapshots = Worker("commits"), Worker("snapshots")
        self._soundness = soundness.Soundness(team.ctx._world)
        self._pending: Future[bool] | None = None  # Whether the last commit has been sealed.
        self._unsettled = self._shards_checked = False
        self._staged_bytes, self._can_stage = 0, True
        self._replica_specs: tuple[object, int] = ([], 0)
        self._agreed: Commit | None = None
        self._writing: Future[None] | None = None
        self.last: Commit | None = None

    def commit(self, name: str | None = None, *, save: bool = False, number: int | None = None) -> Commit:
        soundness.require(self.settle())
        if number is None:
            number = self.last.number + 1 if self.last else 1
        captures: list[_Capture] = []

        def begin() -> tuple[object, ...]:
            soundness.require(self._soundness.holds())
            captures.append(self._capture())
            return tuple(self._status(captures[0], number))

        statuses = [_Status(*status) for status in self._team.gather(begin)]  # type: ignore[arg-type]
        self._require_agreement(statuses)
        commit = Commit(number, statuses[0].time, statuses[0].id, len(statuses), name)
        self._require_whole_shards(captures[0])
        plan, filling = self._prepare(commit, captures[0], statuses)
        shared = any(len(host) > 1 and statuses[host[0]].replicas for host in self._team.hosts)
        self._fill(commit, filling, plan, shared)
        if self._saver is not None:
            self._schedule(self._saver, commit, statuses, filling, save)
        self._raise_failures([status.failure for status in statuses])
        return commit

    def wait_for_disk(self) -> None:
        """Wait for every rank's latest write, and raise on all if any has failed."""
        soundness.require(self.settle())
        if self._saver is not None:
            self._wait_together(self._writing)
            self._raise_failures(self._team.ctx.all_gather(self._saver.failure))

    def settle(self) -> bool:
        """Wait until the last commit is sealed on every host. If it was spoiled, the one before is the last again."""
        if not self._unsettled:
            return True
        pending, self._pending, self._unsettled = self._pending, None, False
        last, self.last = self.last, self._agreed
        is_sealed = False not in self._wait_together(pending)
        if is_sealed:
            self._agree_on(last)
        return is_sealed

    def prepare_to_restore(self) -> None:
        self.settle()
        self._soundness.reset()

    def retire(self, keep: Commit | None) -> None:
        """Unseal every commit but the elected one."""
        for shelf in self._team.shard_shelves() + ([self._team.memory.whole] if self._team.leads else []):
            shelf.keep_only(keep)

    def adopt(self, part: Part, *, at_once: bool) -> None:
        """Go on from a restored commit, and put it in this host's memory if it came from elsewhere."""
        memory, commit = self._team.memory, part.commit
        self.last = self._agreed = commit
        self.retire(commit)
        self._unsettled = True
        if self._team.leads and commit not in (slot.commit for slot in memory.whole.slots):
            if at_once:
                self._store(part)
            else:
                self._pending = self._finisher.submit(functools.partial(self._store, part))

    def close(self, healthy: bool) -> str | None:
        """Give the last commit time to be sealed. Returns why it was not, unless the program has met a fault."""
        world, pending = self._team.ctx._world, self._pending
        if pending is not None:
            if healthy:
                self._team.wait_while_healthy(pending, world.options.timeout + GRACE_SECONDS + _COPYING_SECONDS)
            wait([pending], _LAST_CHANCE_SECONDS)
        self._soundness.close()
        is_sealed = pending is None or (pending.done() and not pending.exception() and pending.result())
        for copier in (self._whole, self._shards):
            copier.cancelled.set()
            if healthy and is_sealed:  # Otherwise the device may hang, and unpinning waits for it.
                copier.close()
        self._finisher.close(patience=1 if healthy else 0.1)
        self._snapshots.close()
        self._writing = self._pending = None
        if is_sealed or not healthy or world.monitor.was_raised:
            return None
        return "the last commit was dropped, since its GPU work failed or did not finish. The one before it is kept."

    def _capture(self) -> _Capture:
        inventory = self._inventory
        pieces: Pieces = {}
        replicas = [inventory.capture(name, pieces, self._team.host) for name in inventory.replicas]
        personal = [inventory.capture(name, pieces) for name in inventory.on_resize]
        sharded = any(record.entry.sharded for record in replicas)
        return _Capture(replicas, personal, inventory.capture_pieces(pieces) if sharded else None, pieces)

    def _status(self, capture: _Capture, number: int) -> _Status:
        specs = [spec for record in capture.replicas for spec in record.specs]
        if specs != self._replica_specs[0]:
            self._replica_specs = specs, xxhash.xxh3_64_intdigest(repr(specs).encode()) * is_worth_sharing(specs)
        records = (*capture.replicas, *capture.personal, *filter(None, [capture.shards]))
        on_device = sum(spec.nbytes for record in records for spec in record.specs if spec.on_device)
        if on_device > self._staged_bytes:  # Asking the driver is slow, so leave room for a little growth.
            self._staged_bytes = on_device + on_device // 16
            self._can_stage = device.has_room(self._inventory.codec.placement.device, on_device)
        saver = self._saver
        return _Status(
            last=f"commit {self.last.number} ({self.last.id})" if self.last else "none",
            id=secrets.token_hex(8),
            time=time.time(),
            replicas=self._replica_specs[1],
            sharded=tuple(record.entry.name for record in capture.replicas if record.entry.sharded),
            on_device=on_device > 0,
            can_stage=self._can_stage,
            due=saver is not None and number > 0 and saver.is_due(number),
            busy=saver is not None and saver.is_busy(),
            written=saver.written if saver else 0,
            failure=saver.failure if saver else None,
        )

    def _require_agreement(self, statuses: list[_Status]) -> None:
        if len({(status.last, status.sharded) for status in statuses}) > 1:
            require_same([one.last for one in statuses], "their last commit", "Use each State in the same order.")
            sharded = [", ".join(one.sharded) or "none" for one in statuses]
            require_same(sharded, "which items hold DTensors", "Shard the same items on every rank.")

    def _require_whole_shards(self, capture: _Capture) -> None:
        """Shards on ranks outside the context would be missed only at the restart."""
        if self._shards_checked or capture.shards is None:
            return
        catalogs = self._team.ctx.all_gather(catalog_of(capture.pieces))
        if elements_in(catalogs) != sharded_elements(capture.replicas):
            raise StateError("some DTensors have shards on ranks outside this context. Give State the whole job's.")
        self._shards_checked = True

    def _prepare(self, commit: Commit, capture: _Capture, statuses: list[_Status]) -> tuple[Plan, Filling]:
        team, lowest = self._team, statuses[self._team.host[0]]
        on_device = any(status.on_device for status in statuses)
        plan = Plan(
            copiers=[rank for rank in team.host if statuses[rank].replicas == lowest.replicas != 0] or [team.host[0]],
            on_device=on_device,
            staged=on_device and all(status.can_stage for status in statuses),
            keep=self._agreed,
        )
        whole = Part(commit, team.rank, capture.replicas + self._collect(capture.personal))
        shards = capture.shards and (self._shards, Part(commit, team.rank, [capture.shards], is_shards=True))
        return plan, Filling(team, plan, (self._whole, whole), shards)

    def _fill(self, commit: Commit, filling: Filling, plan: Plan, shared: bool) -> None:
        """Ranks meet between the steps only if some share the copying."""
        team = self._team
        is_sound = self._soundness.verdict()
        if plan.on_device and not plan.staged:
            team.gather(lambda: soundness.require(is_sound()))
        begin: Callable[[], object] = filling.open_slots
        if shared:
            begin = functools.partial(filling.join_in, team.gather(filling.open_slots)[team.host[0]])
        if plan.staged:
            team.gather(_chain(begin))
            self.last, self._unsettled = commit, True
            self._pending = self._finisher.submit(functools.partial(_finish, commit, filling, is_sound))
            if self._saver is not None:
                self._saver.sealing, self._saver.agreed = self._pending, self._agreed or commit
            return
        if shared:
            team.gather(_chain(begin, filling.copy))
        team.gather(filling.seal if shared else _chain(begin, filling.copy, filling.seal))
        self._agree_on(commit)

    def _collect(self, personal: list[Record]) -> list[Record]:
        """Every rank's per-rank records, on the lowest rank of every host, so that no host is needed to recover."""
        team, mine = self._team, [(record.entry, record.tensors) for record in personal]
        if team.ctx.world_size == 1:
            return personal
        if len(team.hosts) == 1:
            received = team.ctx.gather(mine, dst=0)
        else:
            leaders = {host[0] for host in team.hosts}
            received = team.ctx.all_to_all([mine if rank in leaders else [] for rank in range(team.ctx.world_size)])
        return [Record.of(entry, tensors) for records in received or () for entry, tensors in records]

    def _schedule(self, saver: Saver, commit: Commit, statuses: list[_Status], filling: Filling, save: bool) -> None:
        saver.written_everywhere = min(
            max(statuses[rank].written for rank in ranks) for ranks in self._team.directories
        )
        rotate = statuses[0].due or (save and commit.name is None)
        if rotate and not save and any(status.busy for status in statuses):
            saver.postpone()
        elif rotate or save:
            slots = [slot for slot in (filling.shards_slot, filling.whole_slot if saver.writes_whole else None) if slot]
            pending = self._pending

            def snapshot() -> list[Part]:
                if pending is not None:
                    pending.result()
                return [slot.read(seal).private_copy() for slot in slots if (seal := slot.read_seal())]

            parts = self._snapshots.submit(snapshot)
            for slot in slots:
                slot.reader = parts
            self._writing = saver.submit(commit, parts, sum(len(slot.buffer) for slot in slots), rotate)

    def _store(self, part: Part) -> bool:
        copier, slot = Copier(self._inventory.codec.placement), self._team.memory.whole.spare(None)
        specs = [spec._replace(on_device=False) for spec in part.specs]
        slot.open(copier.plan(specs))
        copier.start(part.with_tensors(tensor.detach() for tensor in part.tensors), slot)
        copier.copy()
        copier.finish()
        return True

    def _raise_failures(self, failures: list[str | None]) -> None:
        if self._saver is not None and failures[self._team.rank] is not None:
            self._saver.failure = None
        if ranks := [rank for rank, failure in enumerate(failures) if failure is not None]:
            raise StateError(f"on {name_ranks(ranks)}: {failures[ranks[0]]}", ranks)

    def _agree_on(self, commit: Commit | None) -> None:
        self.last = self._agreed = commit
        if self._saver is not None:
            self._saver.agreed = commit

    def _wait_together(self, future: Future[Any] | None) -> list[Any]:
        """Every rank's result of its future, or None for a rank that has none."""

        def look() -> tuple[bool, Any]:
            if future is None:
                return True, None
            return (True, future.result()) if wait([future], _WAIT_SECONDS).done else (False, None)

        while True:
            are_done, results = zip(*self._team.gather(look), strict=True)
            if all(are_done):
                return list(results)


def _finish(commit: Commit, filling: Filling, is_sound: Callable[[], bool]) -> bool:
    """Judge first, before a later step can spoil anything. Copy either way: the host's other ranks wait for it."""
    may_seal = is_sound()
    filling.copy()
    if may_seal:
        filling.seal()
    else:
        _log.warning("Commit %d is dropped: NCCL work was aborted before the GPU had finished its step.", commit.number)
    return may_seal


def _chain(*steps: Callable[[], object]) -> Callable[[], None]:
    def run() -> None:
        for step in steps:
            step()

    return run
