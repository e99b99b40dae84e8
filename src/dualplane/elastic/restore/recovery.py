"""`sync` and `rollback`: elect a commit, bring it to every rank, check it, and load it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection
from typing import Any

from dualplane import rng
from dualplane.codec import Codec
from dualplane.elastic import progress
from dualplane.elastic.commit.committer import Committer
from dualplane.elastic.commit.group import StateGroup
from dualplane.elastic.disk import listings
from dualplane.elastic.disk.listings import Listing
from dualplane.elastic.items.capture import Capture
from dualplane.elastic.items.names import Extra, item_of_record, root_of
from dualplane.elastic.items.shards import catalog_of
from dualplane.elastic.restore.election import Election, Winner
from dualplane.elastic.restore.loading import ItemLoader
from dualplane.elastic.restore.selection import RankSummary, Selection
from dualplane.elastic.restore.transfer import RecordTransfer
from dualplane.elastic.snapshot import Commit, CommitPart, Record, SyncReport, encode, rebuild
from dualplane.elastic.storage.url import Location
from dualplane.errors import DualplaneError, ReplicaError, StateError
from dualplane.formatting import name_ranks

INLINE_BYTES = 16 << 20  # A restored commit larger than this is copied to the host's memory in the background.
_KEPT_AT_START = (None, Extra.IGNORED, Extra.FROZEN)


class Recovery:
    """One rank's share in one `sync` or `rollback`, as a Transaction is in one commit. Its calls are collective."""

    def __init__(self, committer: Committer) -> None:
        self.origin = "a fresh start"  # Where the items' state has come from, in words.
        self._committer = committer
        self._group = committer.group
        self._inventory = committer.inventory
        self._saver = committer.saver

    def preview(self, name: str) -> Any:
        """A plain item's state in the commit that `sync` will go on from. None if there is no such commit."""
        _, winner = self._elected
        if winner is None:
            return None
        whole = winner.holding.whole
        records = [one for one in whole.records if one.entry.name == name] if whole else []
        state = rebuild(self._inventory.codec, records[0]) if records else None
        return self._group.ctx.broadcast(state, src=winner.source)

    def sync(self, start_from: Location | None, *, strict: bool) -> SyncReport:
        election, winner = self._elected
        if winner is None:
            if self._committer.history.was_dropped:
                raise StateError("the last commit was dropped, and no checkpoint is older. Start the script again.")
            self._require_no_trace()
            if start_from is None:
                report = SyncReport("fresh", 0, self._follow_rank_0(self._inventory.declared))
                self._establish_run()
            else:
                report = self._start_from(start_from, strict)
            self._committer.mirror.forget()
            self._group.run_on_all_ranks(self._group.unseal_all_but)
            self._committer.commit(number=report.commits)  # As this run's own, so nothing depends on `start_from`.
            self._committer.mirror.await_protection()
            return report
        self._establish_run()
        report = self._restore(winner, strict)
        if self._group.leads:
            progress.mark(self._group.memory.folder, progress.RESUMED, self._group.attempt)
        if self._saver is not None:
            self._saver.rewind(winner.commit, winner.folder is not None, election.listing.damaged)
        return report

    def rollback(self, keep: Collection[str]) -> None:
        self._committer.prepare_to_restore()
        last = self._committer.history.last
        if last is None:
            raise StateError("there is no commit to roll back to. Call sync() first.")
        winner = self._election().find(last)
        if winner is None:
            raise StateError(f"commit {last.number} is no longer whole in memory or on disk. Call sync().")
        self._restore(winner, strict=False, keep=keep)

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

    @functools.cached_property
    def _elected(self) -> tuple[Election, Winner | None]:
        self._committer.prepare_to_restore()
        election = self._election()
        return election, election.run()

    def _election(self) -> Election:
        saver = self._saver
        return Election(self._group, functools.partial(listings.of_directory, saver.directory) if saver else Listing)

    def _require_no_trace(self) -> None:
        if (saver := self._saver) is not None:
            group = self._group
            saver.ownership.run_on_disk(lambda: listings.require_no_trace(saver.directory) if group.is_holder else None)

    def _establish_run(self) -> None:
        if self._saver is not None:
            self._saver.ownership.establish_run()

    def _start_from(self, path: Location, strict: bool) -> SyncReport:
        try:
            winner = Election(self._group, functools.partial(listings.of_source, path), is_own=False).run()
        except StateError as error:
            raise StateError(f"sync(start_from={str(path)!r}) cannot start: {error}", error.ranks) from error
        if winner is None:
            what = "holds no checkpoint" if any(self._group.run_on_all_ranks(path.exists)) else "does not exist"
            raise StateError(f"start_from={str(path)!r} {what}. Give a checkpoint's folder, or a directory of them.")
        self._establish_run()
        return self._restore(winner, strict, adopt=False)

    def _follow_rank_0(self, roots: Collection[str]) -> int:
        """Give every rank rank 0's value of these items, but for what is its own. Returns the bytes moved."""
        group = self._group
        inventory = self._inventory
        capture = group.attempt_everywhere(lambda: Capture(inventory, range(group.size)))
        names = [name for name in inventory.items if root_of(name) in roots]
        replicas = [name for name in names if not (inventory.is_per_rank(name) or inventory.items[name].is_rank_local)]
        _require_same_generators(group, inventory.codec, capture, replicas)

        keys = [key for name in replicas for key in (name, Extra.LAYOUT.of(name), Extra.PARAMETERS.of(name))]
        own = [capture.captured[key].record for key in keys if key in capture.captured]
        transfer = RecordTransfer(group, inventory.codec, own if group.rank == 0 else [])
        transfer.run(0, [0], lambda: own)
        changed = {
            item_of_record(record.entry.name)[0]
            for record in transfer.records
            if record.entry.sharded or not (group.rank == 0 or transfer.is_unchanged(record))
        }

        kept = [record for record in capture.records if item_of_record(record.entry.name)[1] in _KEPT_AT_START]
        nothing = CommitPart(Commit(0, 0, "none", group.size), 0, [])
        selection = Selection(inventory, nothing, [], [*kept, *transfer.records])
        loader = ItemLoader(inventory, selection, "rank 0's state", transfer.owned())
        group.run_on_all_ranks(lambda: loader.decode([name for name in replicas if name in changed]))
        catalogs = group.ctx.all_gather(catalog_of(capture.pieces))
        return transfer.moved + loader.load(group, names, capture.pieces, catalogs)

    def _restore(self, winner: Winner, strict: bool, keep: Collection[str] = (), *, adopt: bool = True) -> SyncReport:
        """Load the winner into the items. To `adopt` it is to make it the commit that a rollback returns to."""
        group = self._group
        inventory = self._inventory
        commit, holding, offers, source = winner
        author = offers[source].author
        transfer = RecordTransfer(group, inventory.codec, holding.whole.records if holding.whole else [])
        complete = [rank for rank, offer in enumerate(offers) if offer.author == author]
        transfer.run(source, complete, self._capture_readable)
        part = CommitPart(commit, author or 0, transfer.records)
        self.origin = "memory" if all(offer.author is not None for offer in offers) else "peers"
        if winner.folder:
            self.origin = f"disk ({winner.folder})"

        # A background copy to this host's memory needs the tensors to stay as they are.
        stores = group.leads and (holding.whole is None or holding.folder is not None)
        at_once = part.nbytes <= INLINE_BYTES or commit.name is not None or transfer.has_live_tensors()
        owned = set() if stores and not at_once else transfer.owned()
        origin = winner.folder or f"commit {commit.number}"
        group.run_on_all_ranks(inventory.follow_changes)
        is_resized = commit.world_size != group.size
        summaries = group.run_on_all_ranks(lambda: RankSummary.of(inventory)) if is_resized else []
        local = self._committer.local_records.get(commit)
        selection = Selection(inventory, part, summaries, local)
        loader = ItemLoader(inventory, selection, origin, owned, keep)
        names = [name for name in inventory.items if root_of(name) not in keep]
        group.run_on_all_ranks(lambda: loader.decode(names, strict=strict))
        moved = transfer.moved + loader.load(group, names, holding.pieces, [offer.catalog for offer in offers])
        loader.remember()
        if selection.new_items:
            moved += self._follow_rank_0(selection.new_items)

        def settle_in() -> None:
            self._committer.adopt(part, at_once=at_once, is_on_disk=holding.folder is not None)
            if local is None:
                self._committer.local_records = {commit: self._copy_of(selection.undetermined(), commit)}

        if adopt:
            mirror = self._committer.mirror
            stock = mirror.survey(commit, is_sharded=part.is_sharded)
            group.run_on_all_ranks(settle_in)
            if stock is not None:
                mirror.resume(commit, stock, is_on_disk=winner.folder is not None)
        return SyncReport("disk" if holding.folder else "memory" if holding.whole else "peer", commit.number, moved)

    def _capture_readable(self) -> list[Record]:
        """What the items hold now may be the very reason for a rollback."""
        with contextlib.suppress(DualplaneError):
            return [record for record in Capture(self._inventory).records if record.entry.rank is None]
        return []

    def _copy_of(self, roots: Collection[str], commit: Commit) -> list[Record]:
        """What a rollback to this commit gives these items, which it lacks or has for another world size."""
        records = Capture(self._inventory).records if roots else []
        sharded = {root_of(record.entry.name) for record in records if record.entry.sharded}
        wanted = [record for record in records if root_of(record.entry.name) in set(roots) - sharded]
        return CommitPart(commit, self._group.rank, wanted).private_copy().records


def _require_same_generators(group: StateGroup, codec: Codec, capture: Capture, names: Collection[str]) -> None:
    states = {path: rng.get_state(one) for name in names for path, one in capture.generators(name).items()}
    own = {path: encode(codec, state).digest() for path, state in states.items()}
    found = group.ctx.all_gather(own)
    for path in found[0]:
        if odd := [rank for rank, theirs in enumerate(found) if theirs.get(path) != found[0][path]]:
            raise ReplicaError(
                f"{path!r} is a generator whose state on {name_ranks(odd)} is not rank 0's. If all ranks are to "
                "draw the same numbers, give it one seed. If each is to draw its own, wrap its item in dp.PerRank.",
                odd,
            )
