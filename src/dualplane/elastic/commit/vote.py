"""The vote that opens a commit: what each rank says of its items, and what all ranks conclude from that."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import xxhash

from dualplane.elastic.commit.group import require_same
from dualplane.elastic.commit.memory import copier
from dualplane.elastic.commit.memory.copier import CopyMode
from dualplane.elastic.commit.replicas.check import ReplicaSummary
from dualplane.elastic.commit.saving.saver import DiskStatus
from dualplane.elastic.items.capture import Capture
from dualplane.elastic.items.memos import Rule
from dualplane.elastic.snapshot import Commit, Record
from dualplane.system.agent_board import PauseRequest


class Vote(NamedTuple):
    """One rank's proposal for a commit. Rank 0's id and time count."""

    last: str
    id: str
    time: float
    sharing_key: int  # Equal on ranks that can share the copying of their replicas; 0 if those are too small.
    sharded: str  # The names of the replicas that have DTensors.
    has_shards: bool
    on_device: bool
    can_stage: bool
    is_gathered: bool  # Its per-rank items are as they were when they were last gathered.
    has_suspects: bool = False  # A weight that it has left out as frozen may have changed.
    pause: str = ""  # Its agent's request to end the round at this commit.

    @classmethod
    def of(cls, capture: Capture, last: Commit | None, can_stage: Callable[[int], bool], *, is_gathered: bool) -> Vote:
        return cls(
            last=f"commit {last.number} ({last.id})" if last else "none",
            id=os.urandom(8).hex(),
            time=time_after(last),
            sharing_key=_sharing_key(capture) if capture.nbytes >= 2 * copier.BLOCK_BYTES else 0,
            sharded=", ".join([entry.name for entry in capture.sharded if entry.rank is None]) or "none",
            has_shards=bool(capture.sharded),
            on_device=capture.device_bytes > 0,
            can_stage=can_stage(capture.device_bytes),
            is_gathered=is_gathered,
        )


class Tally:
    """Every rank's Vote, ReplicaSummary and DiskStatus, which travel as plain lists in one call."""

    def __init__(self, messages: Sequence[Sequence[list[Any]]]) -> None:
        votes, summaries, statuses = zip(*messages, strict=True)
        self.summaries = list(map(ReplicaSummary._make, summaries))
        self.statuses = list(map(DiskStatus._make, filter(None, statuses)))  # Empty without checkpoints.
        lasts, ids, times, keys, sharded, has_shards, on_device, can_stage, are_gathered, suspects, pauses = zip(
            *votes, strict=True
        )
        self.has_suspects = any(suspects)
        self.pause = PauseRequest.parse(next(filter(None, pauses), None))
        self._lasts = lasts
        self._sharded = sharded
        self.is_gathered = all(are_gathered)
        self.id: str = ids[0]
        self.time: float = times[0]
        self.has_shards = any(has_shards)
        self.can_share_copy = keys[0] != 0 and len(set(keys)) == 1
        self.mode = CopyMode.HOST
        if any(on_device):
            self.mode = CopyMode.STAGED if all(can_stage) else CopyMode.BLOCKING

    def require_agreement(self) -> None:
        require_same(self._lasts, "their last commit", "Use each State in the same order.")
        require_same(self._sharded, "which items hold DTensors", "Shard the same items on every rank.")


def time_after(last: Commit | None) -> float:
    return max(time.time(), last.time + 1e-6 if last else 0)


def find_shareable(capture: Capture, replicas: list[Record]) -> dict[int, int]:
    """The sizes, by index, of the large tensors that any rank may copy. A module's buffers are the lowest rank's."""
    sizes = []
    for entry, specs, _ in replicas:
        captured = capture.captured[entry.name]
        for spec, is_checked in zip(specs, captured.checked, strict=True):
            sizes.append(spec.nbytes if is_checked or captured.rule is Rule.FREE else 0)
    return {index: nbytes for index, nbytes in enumerate(sizes) if nbytes >= copier.SMALL_BYTES}


def _sharing_key(capture: Capture) -> int:
    """Copiers go by a tensor's position, so their keys must be in the same order."""
    replicas = [record for record in capture.records if record.entry.rank is None]
    if sum(find_shareable(capture, replicas).values()) < 2 * copier.BLOCK_BYTES:
        return 0
    large = (entry for entry, specs, _ in replicas if any(spec.nbytes >= copier.SMALL_BYTES for spec in specs))
    return xxhash.xxh3_64_intdigest(b"".join(entry.name.encode() + entry.skeleton for entry in large)) >> 1
