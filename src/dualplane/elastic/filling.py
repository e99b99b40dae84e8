"""One rank's share in filling its host's slots with one commit, as steps between which the ranks can meet."""

from __future__ import annotations

from typing import NamedTuple

from dualplane.elastic.copying import Copier
from dualplane.elastic.memory import Slot
from dualplane.elastic.snapshot import Commit, Part
from dualplane.elastic.team import Team


class Plan(NamedTuple):
    """What the ranks of a host work out alike."""

    copiers: list[int]  # The lowest rank, and those whose replicas have the same dtypes and shapes as its own.
    on_device: bool
    staged: bool
    keep: Commit | None  # The commit whose slots must be left alone.


class Filling:
    """The steps are `open_slots`, `join_in`, `copy` and `seal`."""

    def __init__(self, team: Team, plan: Plan, whole: tuple[Copier, Part], shards: tuple[Copier, Part] | None) -> None:
        self._team, self._plan, self._whole, self._shards = team, plan, whole, shards
        self._commit = whole[1].commit
        self._replicas = sum(len(record.specs) for record in whole[1].records if record.entry.rank is None)
        self._copiers: list[Copier] = []
        self._sealers: list[Copier] = []
        self.whole_slot: Slot | None = None
        self.shards_slot: Slot | None = None

    def open_slots(self) -> int | None:
        """Open the slots that this rank seals. The lowest returns the one that others can help with, if any."""
        team, plan = self._team, self._plan
        if self._shards is not None:
            copier, part = self._shards
            self.shards_slot = slot = team.memory.shards(team.host.index(team.rank)).spare(plan.keep)
            slot.open(copier.plan(part.specs))
            copier.start(part, slot, staged=plan.staged)
            self._sealers.append(copier)
        if not team.leads:
            return None
        self.whole_slot = slot = team.memory.whole.spare(plan.keep)
        slot.open(self._lay_out(shared=team.memory.has_room))
        self._lay_out(shared=slot.is_shared)
        self._whole[0].start(self._whole[1], slot, staged=plan.staged)
        self._sealers.append(self._whole[0])
        return team.memory.whole.slots.index(slot) if slot.is_shared else None

    def join_in(self, index: int | None) -> None:
        """Take a share of the slot that the host's lowest rank has opened."""
        team, plan, (copier, part) = self._team, self._plan, self._whole
        if index is not None and team.rank in plan.copiers[1:]:
            self._lay_out(shared=True)
            copier.start(part, team.memory.whole.slots[index], plan.copiers.index(team.rank), staged=plan.staged)
            self._copiers.append(copier)

    def copy(self) -> None:
        for copier in self._copiers + self._sealers:
            copier.copy()

    def seal(self) -> None:
        memory = self._team.memory
        for copier in self._sealers:
            copier.finish()
        if self._team.leads and memory.has_room:
            memory.announce(self._commit)
        memory.drop_shards_from(len(self._team.host), self._plan.keep)

    def _lay_out(self, shared: bool) -> int:
        copier, part = self._whole
        return copier.plan(part.specs, self._replicas, len(self._plan.copiers) if shared else 1, self._plan.on_device)
