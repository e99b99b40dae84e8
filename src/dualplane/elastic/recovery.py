"""`sync` and `rollback`: elect a commit, bring it to every rank, check it, and load it."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from dualplane.elastic import resharding
from dualplane.elastic.committing import Committer
from dualplane.elastic.election import Election, Winner
from dualplane.elastic.inventory import Inventory
from dualplane.elastic.loading import Loader
from dualplane.elastic.resharding import Catalog
from dualplane.elastic.saver import Saver
from dualplane.elastic.shards import Pieces
from dualplane.elastic.snapshot import Commit, Part, Record
from dualplane.elastic.team import Team
from dualplane.elastic.transfer import Transfer
from dualplane.errors import DualplaneError, StateError

INLINE_BYTES = 16 << 20  # A restored commit larger than this is copied to the host's memory in the background.


@dataclass(frozen=True)
class SyncReport:
    """Where this rank got its state, the commit that it is at, and the tensor bytes that it sent and received."""

    source: Literal["fresh", "peer", "memory", "disk"]
    commits: int
    bytes_moved: int


class Recovery:
    def __init__(self, team: Team, inventory: Inventory, committer: Committer, saver: Saver | None) -> None:
        self._team, self._inventory, self._committer, self._saver = team, inventory, committer, saver
        self._resized: Part | None = None  # This rank's per-rank items, as a resize left them.
        self.origin = ""

    def election(self) -> Election:
        return Election(self._team, self._saver.directory if self._saver else None)

    def sync(self) -> SyncReport:
        self._committer.prepare_to_restore()
        election = self.election()
        winner = election.run()
        if winner is None:
            return self._start_fresh()
        report, folder = self._restore(winner), _folder(winner)
        if self._saver is not None:
            self._saver.rewind(winner.commit, folder is not None, election.damaged)
        return report

    def rollback(self) -> None:
        self._committer.prepare_to_restore()
        last = self._committer.last
        if last is None:
            raise StateError("there is no commit to roll back to. Call sync() first.")
        winner = self.election().find(last)
        if winner is None:
            raise StateError(f"commit {last.number} is no longer whole in memory or on disk. Call sync().")
        self._restore(winner)

    def _start_fresh(self) -> SyncReport:
        team, inventory, everyone = self._team, self._inventory, range(self._team.ctx.world_size)
        pieces: Pieces = {}
        own = team.attempt_everywhere(
            lambda: [inventory.capture(name, pieces, everyone) for name in inventory.replicas]
        )
        transfer = Transfer(team, inventory.codec, own if team.rank == 0 else [])
        transfer.run(0, [0], lambda: own)
        loader = Loader(inventory, "rank 0's state")

        def decode() -> None:
            owned = transfer.owned()
            for record in transfer.records:
                if record.entry.sharded or not (team.rank == 0 or transfer.is_unchanged(record)):
                    loader.decode(record, owned)

        team.gather(decode)
        moved = self._load(loader, pieces, team.ctx.all_gather(resharding.catalog_of(pieces)))
        team.gather(lambda: self._committer.retire(None))
        self._committer.commit(number=0)
        return SyncReport("fresh", 0, transfer.moved + moved)

    def _restore(self, winner: Winner) -> SyncReport:
        team, (commit, holding, offers, source) = self._team, winner
        author = offers[source].author
        transfer = Transfer(team, self._inventory.codec, holding.whole.records if holding.whole else [])
        transfer.run(source, [rank for rank, offer in enumerate(offers) if offer.author == author], self._live)
        part = Part(commit, author or 0, transfer.records)
        self.origin = (
            f"disk ({_folder(winner)})"
            if _folder(winner)
            else ("memory" if all(one.author is not None for one in offers) else "peers")
        )
        loader = Loader(self._inventory, _folder(winner) or f"commit {commit.number}")
        # A background copy to this host's memory needs the tensors to stay as they are.
        stores = team.leads and (holding.whole is None or holding.folder is not None)
        at_once = part.nbytes <= INLINE_BYTES or commit.name is not None or transfer.leans_on_items()
        team.gather(lambda: self._decode(loader, part, () if stores and not at_once else transfer.owned()))
        moved = self._load(loader, holding.pieces, [offer.catalog for offer in offers])
        team.gather(lambda: self._settle_in(part, at_once))
        kind: Literal["peer", "memory", "disk"] = "disk" if holding.folder else "memory" if holding.whole else "peer"
        return SyncReport(kind, commit.number, transfer.moved + moved)

    def _decode(self, loader: Loader, part: Part, owned: Collection[int]) -> None:
        loader.require_names(part.records)
        for record in part.records:
            if record.entry.rank is None:
                loader.decode(record, owned)
        if self._resized is not None and self._resized.commit == part.commit:
            for record in self._resized.records:
                loader.decode(record)
            return
        for name in self._inventory.on_resize:
            saved = [record for record in part.records if record.entry.name == name]
            loader.decode_per_rank(name, saved, part.commit.world_size, self._team.ctx.world_size)

    def _load(self, loader: Loader, pieces: Pieces, catalogs: Sequence[Catalog]) -> int:
        team = self._team
        moved = resharding.fill(team, loader.targets, pieces, catalogs) if any(catalogs) else 0
        team.gather(loader.check)
        try:
            team.gather(loader.load_doubtful)
        except StateError:
            loader.undo()
            raise
        team.gather(loader.load_rest)
        return moved

    def _settle_in(self, part: Part, at_once: bool) -> None:
        self._committer.adopt(part, at_once=at_once)
        self._resized = self._remember_per_rank(part.commit)

    def _remember_per_rank(self, commit: Commit) -> Part | None:
        """A commit of another world size has no per-rank values for this rank to roll back to, so keep some."""
        if commit.world_size == self._team.ctx.world_size:
            return None
        records = [self._inventory.capture(name, {}) for name in self._inventory.on_resize]
        return Part(commit, self._team.rank, records).private_copy()

    def _live(self) -> list[Record]:
        """The replicas as they are now, as far as they can be read: a lazy module's cannot."""
        records = []
        for name in self._inventory.replicas:
            with contextlib.suppress(DualplaneError):
                records.append(self._inventory.capture(name, {}))
        return records


def _folder(winner: Winner) -> str | None:
    return next((offer.folder for offer in winner.offers if offer.folder), None)
