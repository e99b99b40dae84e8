"""`sync` and `rollback`: elect a commit, bring it to every rank, check it, and load it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from dualplane.context import codec_of
from dualplane.elastic import progress
from dualplane.elastic.commit.committer import Committer
from dualplane.elastic.commit.group import StateGroup
from dualplane.elastic.commit.history import History
from dualplane.elastic.commit.saving.saver import Saver
from dualplane.elastic.disk import listings
from dualplane.elastic.disk.listings import Listing
from dualplane.elastic.items.capture import Capture
from dualplane.elastic.items.containers import generator_state
from dualplane.elastic.items.inventory import Inventory, root_of
from dualplane.elastic.items.kinds import Facet, item_of_record
from dualplane.elastic.items.shards import Catalog, Pieces, catalog_of
from dualplane.elastic.restore import resharding
from dualplane.elastic.restore.election import Election, Winner
from dualplane.elastic.restore.loading import Loader
from dualplane.elastic.restore.selection import Newcomer, Selection, introduce
from dualplane.elastic.restore.transfer import Transfer
from dualplane.elastic.snapshot import Commit, CommitPart, Record, encode
from dualplane.errors import DualplaneError, ReplicaError, StateError
from dualplane.formatting import name_ranks

INLINE_BYTES = 16 << 20  # A restored commit larger than this is copied to the host's memory in the background.
_KEPT_AT_START = (None, Facet.IGNORED)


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
        self._local: CommitPart | None = None  # This rank's items that the last restored commit does not determine.
        self.origin = ""

    def sync(self, start_from: Path | None, *, strict: bool) -> SyncReport:
        self._committer.prepare_to_restore()
        election = self._election()
        winner = election.run()
        if winner is None:
            if self._history.was_dropped:
                raise StateError("the last commit was dropped, and no checkpoint is older. Start the script again.")
            self._require_no_trace()
            return self._start_fresh() if start_from is None else self._start_from(start_from, strict)
        self._establish_run()
        report = self._restore(winner, strict)
        if self._group.leads:
            progress.mark(self._group.memory.folder, progress.RESUMED, self._group.attempt)
        if self._saver is not None:
            self._saver.rewind(winner.commit, _folder(winner) is not None, election.damaged)
        return report

    def rollback(self, keep: Collection[str]) -> None:
        self._committer.prepare_to_restore()
        last = self._history.last
        if last is None:
            raise StateError("there is no commit to roll back to. Call sync() first.")
        winner = self._election().find(last)
        if winner is None:
            raise StateError(f"commit {last.number} is no longer whole in memory or on disk. Call sync().")
        self._restore(winner, strict=False, keep=keep)

    def release(self) -> None:
        """Free what only a rollback to an earlier commit would need."""
        if self._local is not None and self._local.commit != self._history.agreed:
            self._local = None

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
            self._saver.ownership.establish_run()

    def _start_from(self, path: Path, strict: bool) -> SyncReport:
        """The checkpoint is committed again as this run's own, so nothing depends on it afterwards."""
        try:
            winner = Election(self._group, functools.partial(listings.of_source, path), is_own=False).run()
        except StateError as error:
            raise StateError(f"sync(start_from={str(path)!r}) cannot start: {error}", error.ranks) from error
        if winner is None:
            what = "holds no checkpoint" if path.exists() else "does not exist"
            raise StateError(f"start_from={str(path)!r} {what}. Give a checkpoint's folder, or a directory of them.")
        self._establish_run()
        report = self._load_winner(winner, strict, ())[0]
        self._group.run_on_all_ranks(lambda: self._group.unseal_all_but(None))
        self._committer.commit(number=winner.commit.number)
        return report

    def _start_fresh(self) -> SyncReport:
        moved = self._follow_rank_0(self._inventory.declared)
        self._establish_run()
        self._group.run_on_all_ranks(lambda: self._group.unseal_all_but(None))
        self._committer.commit(number=0)
        return SyncReport("fresh", 0, moved)

    def _follow_rank_0(self, roots: Collection[str]) -> int:
        """Give every rank rank 0's value of these items, but for what is its own. Returns the bytes moved."""
        group = self._group
        inventory = self._inventory
        capture = group.attempt_everywhere(lambda: Capture(inventory, range(group.ctx.world_size)))
        names = [name for name in inventory.items if root_of(name) in roots and not inventory.is_per_rank(name)]
        names = [name for name in names if not inventory.items[name].is_apart]
        _require_same_generators(group, capture, names)
        records = {name: one.record for name, one in capture.captured.items()}
        own = [
            records[key]
            for name in names
            for key in (name, Facet.LAYOUT.of(name), Facet.PARAMETERS.of(name))
            if key in records
        ]
        transfer = Transfer(group, inventory.codec, own if group.rank == 0 else [])
        transfer.run(0, [0], lambda: own)
        records = {name: record for name, record in records.items() if item_of_record(name)[1] in _KEPT_AT_START}
        records |= {record.entry.name: record for record in transfer.records}
        changed = {
            item_of_record(record.entry.name)[0]
            for record in transfer.records
            if record.entry.sharded or not (group.rank == 0 or transfer.is_unchanged(record))
        }
        nothing = CommitPart(Commit(0, 0, "none", group.ctx.world_size), 0, [])
        selection = Selection(inventory, nothing, None, list(records.values()))
        loader = Loader(inventory, selection, "rank 0's state", transfer.owned())
        group.run_on_all_ranks(lambda: loader.decode([name for name in names if name in changed]))
        others = [name for name in inventory.items if root_of(name) in roots]
        return transfer.moved + self._load(
            loader, capture.pieces, group.ctx.all_gather(catalog_of(capture.pieces)), others
        )

    def _restore(self, winner: Winner, strict: bool, keep: Collection[str] = ()) -> SyncReport:
        report, part, at_once, undetermined = self._load_winner(winner, strict, keep)

        def settle_in() -> None:
            self._committer.adopt(part, at_once=at_once, is_on_disk=winner.holding.folder is not None)
            if self._local is None or self._local.commit != part.commit:
                self._local = self._copy_of(undetermined, part.commit)

        self._group.run_on_all_ranks(settle_in)
        return report

    def _load_winner(
        self, winner: Winner, strict: bool, keep: Collection[str]
    ) -> tuple[SyncReport, CommitPart, bool, list[str]]:
        """Returns also the whole part, whether it must be stored at once, and the items that it does not determine."""
        group, (commit, holding, offers, source) = self._group, winner
        author = offers[source].author
        transfer = Transfer(group, self._inventory.codec, holding.whole.records if holding.whole else [])
        complete = [rank for rank, offer in enumerate(offers) if offer.author == author]
        transfer.run(source, complete, self._capture_readable)
        part = CommitPart(commit, author or 0, transfer.records)
        self.origin = (
            f"disk ({_folder(winner)})"
            if _folder(winner)
            else ("memory" if all(one.author is not None for one in offers) else "peers")
        )
        # A background copy to this host's memory needs the tensors to stay as they are.
        stores = group.leads and (holding.whole is None or holding.folder is not None)
        at_once = part.nbytes <= INLINE_BYTES or commit.name is not None or transfer.leans_on_items()
        owned = () if stores and not at_once else transfer.owned()
        origin = _folder(winner) or f"commit {commit.number}"
        group.run_on_all_ranks(self._inventory.follow_changes)
        selection = self._select(part)
        loader = Loader(self._inventory, selection, origin, owned)
        names = [name for name in self._inventory.items if root_of(name) not in keep]

        def decode() -> None:
            selection.require_names(origin, strict=strict)
            loader.decode(names, keep)

        group.run_on_all_ranks(decode)
        moved = transfer.moved + self._load(loader, holding.pieces, [offer.catalog for offer in offers], names)
        loader.remember(commit.id)
        if selection.new_items:
            moved += self._follow_rank_0(selection.new_items)
        kind: Literal["peer", "memory", "disk"] = "disk" if holding.folder else "memory" if holding.whole else "peer"
        return SyncReport(kind, commit.number, moved), part, at_once, selection.undetermined()

    def _select(self, part: CommitPart) -> Selection:
        ctx = self._group.ctx
        local = self._local.records if self._local is not None and self._local.commit == part.commit else None
        newcomers = None
        if part.commit.world_size != ctx.world_size:
            newcomers = [Newcomer(*one) for one in self._group.run_on_all_ranks(lambda: introduce(self._inventory))]
        return Selection(self._inventory, part, newcomers, local)

    def _capture_readable(self) -> list[Record]:
        """What the items hold now may be the very reason for a rollback."""
        with contextlib.suppress(DualplaneError):
            return [record for record in Capture(self._inventory).records if record.entry.rank is None]
        return []

    def _load(self, loader: Loader, pieces: Pieces, catalogs: Sequence[Catalog], names: Collection[str]) -> int:
        group = self._group
        moved = resharding.fill(group, loader.targets, pieces, catalogs) if any(catalogs) else 0
        group.run_on_all_ranks(loader.check)
        try:
            group.run_on_all_ranks(loader.load_doubtful)
        except StateError:
            loader.undo()
            raise
        group.run_on_all_ranks(lambda: loader.load_rest(names))
        return moved

    def _copy_of(self, roots: Collection[str], commit: Commit) -> CommitPart:
        """What a rollback to this commit gives these items, which it lacks or has for another world size."""
        records = Capture(self._inventory).records if roots else []
        sharded = {root_of(record.entry.name) for record in records if record.entry.sharded}
        wanted = [record for record in records if root_of(record.entry.name) in set(roots) - sharded]
        return CommitPart(commit, self._group.rank, wanted).private_copy()


def _require_same_generators(group: StateGroup, capture: Capture, names: Collection[str]) -> None:
    generators = {place: one for name in names for place, one in capture.generators(name).items()}
    own = {place: _digest_of(group, one) for place, one in generators.items()}
    found = group.ctx.all_gather(own)
    for place in found[0]:
        if odd := [rank for rank, theirs in enumerate(found) if theirs.get(place) != found[0][place]]:
            raise ReplicaError(
                f"{place!r} is a generator whose state on {name_ranks(odd)} is not rank 0's. If all ranks are to "
                "draw the same numbers, give it one seed. If each is to draw its own, wrap its item in dp.PerRank.",
                odd,
            )


def _digest_of(group: StateGroup, generator: Any) -> str:
    return encode(codec_of(group.ctx), generator_state(generator)).digest()


def _folder(winner: Winner) -> str | None:
    return next((offer.folder for offer in winner.offers if offer.folder), None)
