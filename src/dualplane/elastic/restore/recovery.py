"""`sync` and `rollback`: elect a commit, bring it to every rank, check it, and load it."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from dualplane.elastic import progress
from dualplane.elastic.commit.committer import Committer
from dualplane.elastic.commit.group import StateGroup
from dualplane.elastic.commit.history import History
from dualplane.elastic.commit.saver import Saver
from dualplane.elastic.disk import listings
from dualplane.elastic.disk.listings import Listing
from dualplane.elastic.items.inventory import Inventory
from dualplane.elastic.items.shards import Catalog, Pieces, catalog_of
from dualplane.elastic.restore import resharding
from dualplane.elastic.restore.election import Election, Winner
from dualplane.elastic.restore.loading import Loader
from dualplane.elastic.restore.transfer import Transfer
from dualplane.elastic.snapshot import Commit, Part
from dualplane.errors import StateError

INLINE_BYTES = 16 << 20  # A restored commit larger than this is copied to the host's memory in the background.


@dataclass(frozen=True)
class SyncReport:
    """Where this rank got its state, the commit that it is at, and the tensor bytes that it sent and received."""

    source: Literal["fresh", "peer", "memory", "disk"]
    commits: int
    bytes_moved: int


class Recovery:
    """One rank's restorer of a State's items. Its calls are collective."""

    def __init__(
        self, group: StateGroup, inventory: Inventory, history: History, committer: Committer, saver: Saver | None
    ) -> None:
        self._group = group
        self._inventory = inventory
        self._history = history
        self._committer = committer
        self._saver = saver
        self._resized: Part | None = None  # This rank's per-rank items, as a resize left them.
        self.origin = ""

    def sync(self, start_from: Path | None) -> SyncReport:
        self._committer.prepare_to_restore()
        election = self._election()
        winner = election.run()
        if winner is None:
            self._require_no_trace()
            return self._start_fresh() if start_from is None else self._start_from(start_from)
        self._establish_run()
        report = self._restore(winner)
        if self._group.leads:
            progress.mark(self._group.memory.folder, progress.RESUMED, self._group.attempt)
        if self._saver is not None:
            self._saver.rewind(winner.commit, _folder(winner) is not None, election.damaged)
        return report

    def rollback(self) -> None:
        self._committer.prepare_to_restore()
        last = self._history.last
        if last is None:
            raise StateError("there is no commit to roll back to. Call sync() first.")
        winner = self._election().find(last)
        if winner is None:
            raise StateError(f"commit {last.number} is no longer whole in memory or on disk. Call sync().")
        self._restore(winner)

    def begin_without_sync(self) -> None:
        """For a State whose first call is a commit: make sure that it buries no saved work."""
        newest = max(self._election().numbers(), default=0)
        if newest > 0:
            raise StateError(
                f"commit {newest} of an earlier run is in memory or on disk, and a commit now would bury it. "
                "Call sync() first to go on from it, or give Checkpoints another directory."
            )
        self._require_no_trace()
        self._establish_run()

    def _election(self) -> Election:
        saver = self._saver
        return Election(self._group, functools.partial(listings.of_directory, saver.directory) if saver else Listing)

    def _require_no_trace(self) -> None:
        if (saver := self._saver) is not None:
            is_holder = self._group.rank == self._group.holder
            self._group.run_on_all_ranks(lambda: listings.require_no_trace(saver.directory) if is_holder else None)

    def _establish_run(self) -> None:
        if self._saver is not None:
            self._saver.claimant.establish_run()

    def _start_from(self, path: Path) -> SyncReport:
        """The checkpoint is committed again as this run's own, so nothing depends on it afterwards."""
        try:
            winner = Election(self._group, functools.partial(listings.of_source, path), is_own=False).run()
        except StateError as error:
            raise StateError(f"sync(start_from={str(path)!r}) cannot start: {error}", error.ranks) from error
        if winner is None:
            what = "holds no checkpoint" if path.exists() else "does not exist"
            raise StateError(f"start_from={str(path)!r} {what}. Give a checkpoint's folder, or a directory of them.")
        self._establish_run()
        report, _, _ = self._load_winner(winner)
        self._group.run_on_all_ranks(lambda: self._committer.retire(None))
        self._committer.commit(number=winner.commit.number)
        return report

    def _start_fresh(self) -> SyncReport:
        group, inventory, everyone = self._group, self._inventory, range(self._group.ctx.world_size)
        pieces: Pieces = {}
        own = group.attempt_everywhere(
            lambda: [inventory.capture(name, pieces, everyone) for name in inventory.replicas]
        )
        transfer = Transfer(group, inventory.codec, own if group.rank == 0 else [])
        transfer.run(0, [0], lambda: own)
        loader = Loader(inventory, "rank 0's state")

        def decode() -> None:
            owned = transfer.owned()
            for record in transfer.records:
                if record.entry.sharded or not (group.rank == 0 or transfer.is_unchanged(record)):
                    loader.decode(record, owned)

        group.run_on_all_ranks(decode)
        moved = self._load(loader, pieces, group.ctx.all_gather(catalog_of(pieces)))
        self._establish_run()
        group.run_on_all_ranks(lambda: self._committer.retire(None))
        self._committer.commit(number=0)
        return SyncReport("fresh", 0, transfer.moved + moved)

    def _restore(self, winner: Winner) -> SyncReport:
        report, part, at_once = self._load_winner(winner)
        self._group.run_on_all_ranks(lambda: self._settle_in(part, at_once, winner.holding.folder is not None))
        return report

    def _load_winner(self, winner: Winner) -> tuple[SyncReport, Part, bool]:
        """Returns also the whole part, and whether it must be stored before the program goes on."""
        group, (commit, holding, offers, source) = self._group, winner
        author = offers[source].author
        transfer = Transfer(group, self._inventory.codec, holding.whole.records if holding.whole else [])
        complete = [rank for rank, offer in enumerate(offers) if offer.author == author]
        transfer.run(source, complete, self._inventory.capture_readable)
        part = Part(commit, author or 0, transfer.records)
        self.origin = (
            f"disk ({_folder(winner)})"
            if _folder(winner)
            else ("memory" if all(one.author is not None for one in offers) else "peers")
        )
        loader = Loader(self._inventory, _folder(winner) or f"commit {commit.number}")
        # A background copy to this host's memory needs the tensors to stay as they are.
        stores = group.leads and (holding.whole is None or holding.folder is not None)
        at_once = part.nbytes <= INLINE_BYTES or commit.name is not None or transfer.leans_on_items()
        group.run_on_all_ranks(lambda: self._decode(loader, part, () if stores and not at_once else transfer.owned()))
        moved = self._load(loader, holding.pieces, [offer.catalog for offer in offers])
        kind: Literal["peer", "memory", "disk"] = "disk" if holding.folder else "memory" if holding.whole else "peer"
        return SyncReport(kind, commit.number, transfer.moved + moved), part, at_once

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
            loader.decode_per_rank(name, saved, part.commit.world_size, self._group.ctx.world_size)

    def _load(self, loader: Loader, pieces: Pieces, catalogs: Sequence[Catalog]) -> int:
        group = self._group
        moved = resharding.fill(group, loader.targets, pieces, catalogs) if any(catalogs) else 0
        group.run_on_all_ranks(loader.check)
        try:
            group.run_on_all_ranks(loader.load_doubtful)
        except StateError:
            loader.undo()
            raise
        group.run_on_all_ranks(loader.load_rest)
        return moved

    def _settle_in(self, part: Part, at_once: bool, is_on_disk: bool) -> None:
        self._committer.adopt(part, at_once=at_once, is_on_disk=is_on_disk)
        self._resized = self._remember_per_rank(part.commit)

    def _remember_per_rank(self, commit: Commit) -> Part | None:
        """A commit of another world size has no per-rank values for this rank to roll back to, so keep some."""
        if commit.world_size == self._group.ctx.world_size:
            return None
        records = [self._inventory.capture(name, {}) for name in self._inventory.on_resize]
        return Part(commit, self._group.rank, records).private_copy()


def _folder(winner: Winner) -> str | None:
    return next((offer.folder for offer in winner.offers if offer.folder), None)
