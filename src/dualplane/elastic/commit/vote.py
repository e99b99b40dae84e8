"""The vote that opens a commit: what each rank says of its items, and what all ranks conclude from that."""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import xxhash

from dualplane.elastic.commit.group import require_same
from dualplane.elastic.commit.memory import copier
from dualplane.elastic.commit.memory.copier import CopyMode
from dualplane.elastic.commit.replicas.check import ReplicaSummary
from dualplane.elastic.commit.saving.saver import DiskStatus
from dualplane.elastic.items.capture import Capture, Rule
from dualplane.elastic.snapshot import Commit, Record


class Vote(NamedTuple):
    """One rank's proposal for a commit. Rank 0's id and time count."""

    last: str
    id: str
    time: float
    sharing_key: int  # Equal on ranks that can share the copying of their replicas; 0 if those are too small.
    sharded: tuple[str, ...]  # The replicas that have DTensors.
    has_shards: bool
    on_device: bool
    can_stage: bool

    @classmethod
    def of(cls, capture: Capture, last: Commit | None, can_stage: Callable[[int], bool]) -> Vote:
        replicas = [record for record in capture.records if record.entry.rank is None]
        device_bytes = sum(spec.nbytes for record in capture.records for spec in record.specs if spec.on_device)
        device_bytes += sum(piece.nbytes for piece in capture.pieces.values() if not piece.is_cpu)
        return cls(
            last=f"commit {last.number} ({last.id})" if last else "none",
            id=secrets.token_hex(8),
            time=max(time.time(), last.time + 1e-6 if last else 0),
            sharing_key=_sharing_key(capture, replicas),
            sharded=tuple(record.entry.name for record in replicas if record.entry.sharded),
            has_shards=any(record.entry.sharded for record in capture.records),
            on_device=device_bytes > 0,
            can_stage=can_stage(device_bytes),
        )


class Tally:
    """Every rank's Vote, ReplicaSummary and DiskStatus, which travel as plain tuples in one call."""

    def __init__(self, messages: Sequence[Sequence[tuple[Any, ...]]]) -> None:
        self.votes = [Vote(*vote) for vote, _, _ in messages]
        self.summaries = [ReplicaSummary(*summary) for _, summary, _ in messages]
        self.statuses = [DiskStatus(*status) for _, _, status in messages if status]  # Empty without checkpoints.
        self.has_shards = any(vote.has_shards for vote in self.votes)
        self.can_share_copy = all(vote.sharing_key == self.votes[0].sharing_key != 0 for vote in self.votes)
        self.mode = CopyMode.HOST
        if any(vote.on_device for vote in self.votes):
            self.mode = CopyMode.STAGED if all(vote.can_stage for vote in self.votes) else CopyMode.BLOCKING

    def require_agreement(self) -> None:
        require_same([vote.last for vote in self.votes], "their last commit", "Use each State in the same order.")
        sharded = [", ".join(vote.sharded) or "none" for vote in self.votes]
        require_same(sharded, "which items hold DTensors", "Shard the same items on every rank.")


def find_shareable(capture: Capture, replicas: list[Record]) -> dict[int, int]:
    """The sizes, by index, of the large tensors that any rank may copy. A module's buffers are the lowest rank's."""
    sizes = []
    for entry, specs, _ in replicas:
        captured = capture.captured[entry.name]
        for spec, is_checked in zip(specs, captured.checked, strict=True):
            sizes.append(spec.nbytes if is_checked or captured.rule is Rule.FREE else 0)
    return {index: nbytes for index, nbytes in enumerate(sizes) if nbytes >= copier.SMALL_BYTES}


def _sharing_key(capture: Capture, replicas: list[Record]) -> int:
    """Copiers go by a tensor's position, so their keys must be in the same order."""
    if sum(find_shareable(capture, replicas).values()) < 2 * copier.BLOCK_BYTES:
        return 0
    large = (entry for entry, specs, _ in replicas if any(spec.nbytes >= copier.SMALL_BYTES for spec in specs))
    return xxhash.xxh3_64_intdigest(b"".join(entry.name.encode() + entry.skeleton for entry in large)) >> 1
