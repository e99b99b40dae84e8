"""The vote that opens a commit: what each rank says of its items, and what all ranks conclude from that."""

from __future__ import annotations

import itertools
import secrets
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import xxhash

from dualplane.elastic.commit.group import require_same
from dualplane.elastic.commit.memory import layout
from dualplane.elastic.commit.memory.layout import CopyMode
from dualplane.elastic.commit.replicas.check import ReplicaSummary
from dualplane.elastic.commit.saving.saver import DiskStatus
from dualplane.elastic.items.capture import Capture, Rule
from dualplane.elastic.snapshot import Commit, Record

Shareable = dict[str, list[bool]]  # For each replica, which of its tensors any rank of a host may copy.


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
    def of(cls, capture: Capture, shareable: Shareable, last: Commit | None, on_device: bool, can_stage: bool) -> Vote:
        replicas = [record for record in capture.records if record.entry.rank is None]
        return cls(
            last=f"commit {last.number} ({last.id})" if last else "none",
            id=secrets.token_hex(8),
            time=max(time.time(), last.time + 1e-6 if last else 0),
            sharing_key=_sharing_key(replicas, shareable),
            sharded=tuple(record.entry.name for record in replicas if record.entry.sharded),
            has_shards=any(record.entry.sharded for record in capture.records),
            on_device=on_device,
            can_stage=can_stage,
        )


class Tally:
    """Every rank's Vote, ReplicaSummary and DiskStatus, which travel as plain tuples in one call."""

    def __init__(self, messages: Sequence[Sequence[tuple[Any, ...]]]) -> None:
        self.votes = [Vote(*vote) for vote, _, _ in messages]
        self.summaries = [ReplicaSummary(*summary) for _, summary, _ in messages]
        self.statuses = [DiskStatus(*status) for _, _, status in messages if status]  # Empty without checkpoints.
        self.has_shards = any(vote.has_shards for vote in self.votes)
        self.mode = CopyMode.HOST
        if any(vote.on_device for vote in self.votes):
            self.mode = CopyMode.STAGED if all(vote.can_stage for vote in self.votes) else CopyMode.BLOCKING

    def require_agreement(self) -> None:
        require_same([vote.last for vote in self.votes], "their last commit", "Use each State in the same order.")
        sharded = [", ".join(vote.sharded) or "none" for vote in self.votes]
        require_same(sharded, "which items hold DTensors", "Shard the same items on every rank.")

    def copiers(self, host: Sequence[int]) -> list[int]:
        """A host's lowest rank, and those that have the same large tensors in the same order."""
        key = self.votes[host[0]].sharing_key
        return [rank for rank in host if self.votes[rank].sharing_key == key] if key else [host[0]]

    def is_copy_shared(self, hosts: Sequence[Sequence[int]]) -> bool:
        return any(len(host) > 1 and self.votes[host[0]].sharing_key for host in hosts)


def find_shareable(capture: Capture) -> Shareable:
    """The large tensors that are the same on every rank. A module's buffers must come from the lowest."""
    shareable = {}
    for entry, specs, _ in capture.records:
        if entry.rank is None:
            captured = capture.captured[entry.name]
            shareable[entry.name] = [
                (is_checked or captured.rule is Rule.FREE) and spec.nbytes >= layout.SMALL_BYTES
                for spec, is_checked in zip(specs, captured.checked, strict=True)
            ]
    return shareable


def _sharing_key(replicas: list[Record], shareable: Shareable) -> int:
    """Copiers go by a tensor's position, so their keys must be in the same order."""
    specs = (spec for entry, specs, _ in replicas for spec in itertools.compress(specs, shareable[entry.name]))
    if sum(spec.nbytes for spec in specs) < 2 * layout.BLOCK_BYTES:
        return 0
    large = (entry for entry, specs, _ in replicas if any(spec.nbytes >= layout.SMALL_BYTES for spec in specs))
    return xxhash.xxh3_64_intdigest(b"".join(entry.name.encode() + entry.skeleton for entry in large)) >> 1
