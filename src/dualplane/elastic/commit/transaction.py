"""One commit's way into each host's memory, in phases between which the ranks can meet.

With device tensors, COPY and SEAL go on behind the next training step, and the ranks agree on them at the next call.
Slots are sealed only once the GPU has finished the step, and none of its results has been spoiled.
"""

from __future__ import annotations

import enum
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from dualplane.elastic import progress
from dualplane.elastic.commit import abort_guard
from dualplane.elastic.commit.group import StateGroup
from dualplane.elastic.commit.history import History
from dualplane.elastic.commit.memory.copier import Copier
from dualplane.elastic.commit.memory.segments import Segment
from dualplane.elastic.commit.memory.slots import Destination, DoubleBuffer, Slot
from dualplane.elastic.snapshot import CommitPart
from dualplane.system import lifetime

_log = logging.getLogger("dualplane")


class Phase(enum.Enum):
    """The steps of a commit, in order."""

    VERIFY = enum.auto()  # Wait for the GPU, and refuse a spoiled step.
    OPEN = enum.auto()  # Unseal the spare slots, and make room in them.
    JOIN = enum.auto()  # A host's other ranks take a share of its lowest rank's slot.
    COPY = enum.auto()
    SEAL = enum.auto()


class Plan(NamedTuple):
    """What the ranks of a host work out alike from the votes."""

    copiers: list[int]  # The lowest rank, and those that have the tensors `alike` in the same order.
    alike: list[int]  # The indices of the whole part's large tensors that are the same on every rank.
    shared: bool  # Some host's ranks share the copying.
    on_device: bool
    staged: bool  # Device tensors are set aside on the device, so that `commit` need not wait for it.
    destination: Destination | None

    def rounds(self) -> Iterator[list[Phase]]:
        """The phases that `commit` waits for. The ranks meet after each round."""
        if self.on_device and not self.staged:
            yield [Phase.VERIFY]
        if self.shared:
            yield [Phase.OPEN]
            yield [Phase.JOIN] if self.staged else [Phase.JOIN, Phase.COPY]
            if not self.staged:
                yield [Phase.SEAL]
        else:
            yield [Phase.OPEN] if self.staged else [Phase.OPEN, Phase.COPY, Phase.SEAL]


class Share(NamedTuple):
    """A part, and the copier that keeps its layout from one commit to the next."""

    copier: Copier
    part: CommitPart


class Transaction:
    """One rank's share in one commit. `is_sound` waits for the GPU, and says whether its step may be committed."""

    def __init__(
        self,
        group: StateGroup,
        history: History,
        plan: Plan,
        whole: Share,
        shards: Share | None,
        is_sound: Callable[[], bool],
    ) -> None:
        self.plan = plan
        self.slots: list[Slot] = []  # Those that this rank seals.
        self._group = group
        self._history = history
        self._whole = whole
        self._shards = shards
        self._is_sound = is_sound
        self._keep = history.agreed  # The commit whose slots must be left alone.
        self._buffers: list[DoubleBuffer] = []
        self._sealers: list[Copier] = []
        self._helpers: list[Copier] = []
        self._invitation: tuple[Any, ...] | None = None  # The slot that the host's lowest rank has opened.

    def run(self) -> None:
        """Collective. A staged commit then needs `finish`."""
        for phases in self.plan.rounds():
            invitations = self._group.run_on_all_ranks(functools.partial(self._run_round, phases))
            self._invitation = invitations[self._group.host[0]]

    def finish(self) -> bool:
        """Judge first, before a later step can spoil anything. Copy either way: the host's other ranks wait for it."""
        may_seal = self._is_sound()
        self._copy()
        if may_seal:
            self._seal()
        else:
            number = self._whole.part.commit.number
            _log.warning("Commit %d is dropped: NCCL work was aborted before the GPU had finished its step.", number)
        return may_seal

    def _run_round(self, phases: list[Phase]) -> tuple[Any, ...] | None:
        steps = {
            Phase.VERIFY: self._verify,
            Phase.OPEN: self._open,
            Phase.JOIN: self._join,
            Phase.COPY: self._copy,
            Phase.SEAL: self._seal,
        }
        for phase in phases:
            steps[phase]()
        return self._invitation if phases == [Phase.OPEN] else None

    def _verify(self) -> None:
        abort_guard.require(self._is_sound())

    def _open(self) -> None:
        group = self._group
        if self._shards is not None:
            self._shards.copier.plan(self._shards.part.specs)
            self._open_slot(group.memory.shards(group.host.index(group.rank)), self._shards)
        if group.leads:
            self._lay_out_whole()
            slot = self._open_slot(group.memory.whole, self._whole)
            self._invitation = (group.memory.whole.slots.index(slot), *(slot.segment or ()))

    def _open_slot(self, buffer: DoubleBuffer, share: Share) -> Slot:
        slot = buffer.spare(self._keep)
        share.copier.open(share.part, slot, self.plan.destination)
        share.copier.start(share.part, slot, staged=self.plan.staged)
        self.slots.append(slot)
        self._buffers.append(buffer)
        self._sealers.append(share.copier)
        return slot

    def _join(self) -> None:
        rank = self._group.rank
        if self._invitation is not None and rank in self.plan.copiers[1:]:
            index, *segment = self._invitation
            slot = self._group.memory.whole.slots[index]
            slot.attach(Segment(*segment))
            self._lay_out_whole()
            self._whole.copier.start(self._whole.part, slot, self.plan.copiers.index(rank), staged=self.plan.staged)
            self._helpers.append(self._whole.copier)

    def _copy(self) -> None:
        for copier in self._helpers + self._sealers:
            copier.copy()

    def _seal(self) -> None:
        for copier in self._sealers:
            copier.finish()
        if self._group.leads and lifetime.is_supervised():
            self._mark_progress()
        self._group.memory.drop_shards_from(len(self._group.host), self._keep)

    def _mark_progress(self) -> None:
        """A script that fails right after a last `save` makes a commit at every restart, and gets nowhere."""
        commit, history = self._whole.part.commit, self._history
        if commit.number > 0 and (history.has_moved or any(buffer.has_news() for buffer in self._buffers)):
            history.has_moved = True
            progress.mark(self._group.memory.folder, progress.COMMITTED, commit.id)

    def _lay_out_whole(self) -> None:
        copier, part = self._whole
        copier.plan(part.specs, self.plan.alike, len(self.plan.copiers), self.plan.on_device)
