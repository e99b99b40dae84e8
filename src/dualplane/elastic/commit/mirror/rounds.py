"""A round: the copies of one commit, as one rank sees them. And the links that rounds run on."""

from __future__ import annotations

import itertools
import time
from collections.abc import Collection, Mapping, Sequence

import torch.distributed as dist

from dualplane.elastic.commit.group import StateGroup
from dualplane.elastic.commit.memory.slots import Slot
from dualplane.elastic.commit.mirror.link import MirrorLink
from dualplane.elastic.commit.mirror.placement import Shipment
from dualplane.elastic.snapshot import Commit
from dualplane.errors import StateError
from dualplane.system.jobs import TICK, Job
from dualplane.world.group_settings import eager_gloo

Outcome = bool | str  # Whether a rank's jobs are done, or why one has failed.

_LEAST_PATIENCE = 30.0  # For a link that is silent, however short the timeout is.


class MirrorRound:
    """One rank's jobs in copying one commit."""

    def __init__(self, commit: Commit, sends: Sequence[Job[None]], receives: Sequence[Job[None]]) -> None:
        self.commit = commit
        self.jobs = [*sends, *receives]
        self.began = time.monotonic()
        self._sends = sends

    @property
    def is_sent(self) -> bool:
        """Whether this rank's parts are sealed on their other hosts."""
        return outcome_of(self._sends) is True


class MirrorLinks:
    """One rank's links, each made when a round first needs it. All ranks make the same calls, but for `close`."""

    def __init__(self, group: StateGroup) -> None:
        self._group = group
        self._pairs: set[tuple[int, int]] = set()  # The whole job's.
        self._links: dict[tuple[int, int], MirrorLink] = {}
        self._serials = itertools.count()

    def start(
        self,
        commit: Commit,
        shipments: Sequence[Shipment],
        parts: Mapping[str, Slot],
        keep: Collection[Commit | None],
        sealing: Job[bool] | None = None,
    ) -> MirrorRound:
        """Send from `parts`, and receive into mirror slots that hold none of `keep`. Raises StateError on all ranks."""
        rank = self._group.rank
        self._connect({(source, target) for source, target, _ in shipments})
        outgoing = [one for one in shipments if one.source == rank]
        incoming = [one for one in shipments if one.target == rank]
        slots = self._group.reserve_mirrors(len(incoming), keep)
        sends = [self._links[rank, target].send(parts[key], commit, sealing) for _, target, key in outgoing]
        receives = [
            self._links[one.source, rank].receive(slot, commit, len(self._group.host))
            for one, slot in zip(incoming, slots, strict=True)
        ]
        return MirrorRound(commit, sends, receives)

    def finish(self, jobs: Sequence[Job[None]]) -> None:
        """Wait for every rank's jobs. Ranks meet after each poll, so a death is noticed. Raises StateError on all."""
        while not are_done(self._group.ctx.all_gather(outcome_of(jobs, TICK))):
            pass

    def close(self) -> None:
        """Break off whatever is under way. Slots that were being filled stay unsealed."""
        self._pairs.clear()
        while self._links:
            self._links.popitem()[1].close()
        self._group.memory.receiving.clear()

    def _connect(self, pairs: set[tuple[int, int]]) -> None:
        group = self._group
        if not (new := pairs - self._pairs):
            return
        self._pairs |= new
        prefix = f"mirror/{group.attempt}/{next(self._serials)}"
        jobs = []
        with eager_gloo:
            for source, target in (pair for pair in new if group.rank in pair):
                link = MirrorLink(is_sender=source == group.rank, timeout=max(group.timeout, _LEAST_PATIENCE))
                self._links[source, target] = link
                jobs.append(link.connect(dist.PrefixStore(f"{prefix}/{source}-{target}", group.comm.world.store)))
            self.finish(jobs)


def outcome_of(jobs: Sequence[Job[None]], seconds: float = 0) -> Outcome:
    """After at most so long."""
    end = time.monotonic() + seconds
    for job in jobs:
        if not job.wait(max(end - time.monotonic(), 0)) or job.error:
            break
    errors = (str(job.error) or type(job.error).__name__ for job in jobs if job.is_done and job.error)
    return all(job.is_done and not job.error for job in jobs) or next(errors, False)


def are_done(outcomes: Sequence[Outcome]) -> bool:
    """Whether all ranks are. Raises StateError if one has failed."""
    for rank, outcome in enumerate(outcomes):
        if isinstance(outcome, str):
            raise StateError(f"on rank {rank}: {outcome.partition(chr(10))[0].removesuffix('.')}", [rank])
    return all(outcomes)
