"""Which of a commit's records each rank takes, at the world size that made it or at another."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dualplane.elastic.items.extras import steps
from dualplane.elastic.items.inventory import Inventory
from dualplane.elastic.items.kinds.generators import GeneratorItem
from dualplane.elastic.items.names import GLOBAL_GENERATORS, Extra, item_of_record, root_of
from dualplane.elastic.snapshot import PARTITION, CommitPart, Record, encode, rebuild
from dualplane.errors import StateError
from dualplane.formatting import name_ranks, ranks_by_value

_log = logging.getLogger("dualplane")


class RankSummary(NamedTuple):
    """One rank's description of itself at a resize."""

    stages: dict[str, int | None]
    streams: dict[str, dict[str, str]]  # The digests of its per-rank generators, as the script has seeded them.

    @classmethod
    def of(cls, inventory: Inventory) -> RankSummary:
        summary = cls({}, {})
        for name, item in inventory.items.items():
            if root_of(name) in inventory.on_resize:
                summary.stages[name] = inventory.stage_of(name)
                if isinstance(item, GeneratorItem):
                    streams = item.streams(item.read()).items()
                    summary.streams[name] = {key: encode(inventory.codec, one).digest() for key, one in streams}
        return summary


class Selection:
    """One rank's choice among a commit's records.

    Args:
        summaries: Every rank's, if the world size has changed, and otherwise none.
        local: Records that take the place of the commit's for their items, if it has been restored here before.
    """

    def __init__(
        self, inventory: Inventory, part: CommitPart, summaries: Sequence[RankSummary], local: Sequence[Record] | None
    ) -> None:
        self.commit = part.commit
        self.is_resized = bool(summaries)
        self.is_start = not part.records
        self.world_size = len(summaries) or part.commit.world_size
        self.saved = by_name(part.records)
        self._inventory = inventory
        self._summaries = summaries
        self._is_first = local is None
        self._local = {record.entry.name: record for record in local or ()}
        self._local_roots = set(map(root_of, self._local))
        self._saved_roots = set(map(root_of, self.saved)) - {GLOBAL_GENERATORS}
        self.lacking = [name for name in inventory.declared if name not in self._saved_roots]
        self.new_items = self.lacking if self._is_first else []

    def require_names(self, origin: str, *, strict: bool) -> None:
        dropped = sorted(self._saved_roots - set(self._inventory.declared))
        if not (self._is_first and (dropped or self.new_items)):
            return
        if strict:
            raise StateError(
                f"{origin} does not fit this State: it holds {', '.join(sorted(self._saved_roots)) or 'no items'}, and "
                f"the State has {', '.join(self._inventory.declared) or 'none'}. Use the same items or another "
                "directory, or call sync(strict=False) to go on with those that both have."
            )
        if self._inventory.rank == 0:
            new, left = (", ".join(names) or "none" for names in (self.new_items, dropped))
            _log.warning("Going on from %s. New items, as they were made: %s. Dropped items: %s.", origin, new, left)

    def undetermined(self) -> list[str]:
        """The items whose values after this restore do not follow from the commit alone."""
        return [*self.new_items, *(self._inventory.on_resize if self.is_resized else ())]

    def function_for(self, name: str) -> Callable[..., Any] | None:
        """The `on_resize` function that is to give this item its state."""
        on_resize = self._inventory.on_resize.get(root_of(name))
        is_due = self.is_resized and root_of(name) in self._saved_roots and root_of(name) not in self._local_roots
        return on_resize if callable(on_resize) and is_due else None

    def choose(self, name: str) -> Record | None:
        """None if there is no such record, or its item is to stay as it is. Raises StateError."""
        if root_of(name) in self._local_roots:
            return self._local.get(name)
        records = self.saved.get(name)
        if records is None:
            return None
        owner, extra = item_of_record(name)
        on_resize = self._inventory.on_resize.get(root_of(name))
        first = records[0].entry
        if self.is_resized and (on_resize == "reset" or callable(on_resize)):
            return None
        if self.is_resized and extra is Extra.ATTRIBUTES and owner in self._inventory.share_attributes:
            return self._shared_attributes(owner, records)
        if first.rank is None or first.spread == PARTITION:
            return records[0]
        if not first.spread and not self._inventory.is_per_rank(owner) and first.kind in ("module", "optimizer"):
            raise StateError("it was saved for each rank. Declare it with dp.PerRank again")
        if name.isidentifier() and [record.entry.rank for record in records] != list(range(self.commit.world_size)):
            raise StateError(f"it was not saved for each of {name_ranks(range(self.commit.world_size))}")
        if not self.is_resized:
            return of_rank(records, self._inventory.rank)
        return self._after_resize(owner, extra, records, is_refused=on_resize == "error")

    def any_of(self, name: str, rank: int) -> Record:
        """That rank's record or else the lowest one's, whatever becomes of its own item."""
        if name not in self.saved:
            raise StateError(f"it refers to {name}, which was not saved")
        return of_rank(self.saved[name], rank) or self.saved[name][0]

    def _after_resize(self, owner: str, extra: Extra | None, records: list[Record], is_refused: bool) -> Record | None:
        inventory = self._inventory
        item = inventory.items[owner]
        first = records[0].entry
        own = records[inventory.rank] if inventory.rank < len(records) else None  # Old ranks mostly keep theirs.
        if not is_refused:
            if isinstance(item, GeneratorItem) and extra is None:
                return own or self._new_streams(item, records)
            if (leader := self._old_leader(owner)) is not None:
                return of_rank(records, leader)
        if first.spread and extra is Extra.GRADIENTS:
            mean = steps.mean_gradients([rebuild(inventory.codec, one) for one in records])
            return encode(inventory.codec, mean, first)
        if first.spread and inventory.items[root_of(owner)].new_ranks_follow_rank_0:
            return own or records[0]
        is_metric = not item.trainables({}) and self.world_size < len(records)  # Its attributes are all that it has.
        if first.spread and extra is Extra.ATTRIBUTES and not is_metric:
            return own or self._common_attributes(records)
        if first.spread and item.is_rank_local:
            return own
        if first.spread and extra in (Extra.COMM, Extra.STEP):
            return records[0]
        if first.spread and not is_refused:
            digests = [record.digest() for record in records]
            if set(digests[1:]) in ({digests[0]}, {first.common}):
                return records[0]
        what = "has a value of its own on each of" if first.spread else "was saved by"
        raise StateError(
            f"it {what} {self.commit.world_size} ranks, and there are now {self.world_size}. Say how to carry it "
            f'over, with "{root_of(owner)}": dp.PerRank(item, on_resize=fn) or on_resize="reset", or start at the old '
            "size. Nothing is lost"
        )

    def _shared_attributes(self, owner: str, records: list[Record]) -> Record:
        inventory = self._inventory
        ranks = range(self.commit.world_size)
        old = [rebuild(inventory.codec, of_rank(records, rank) or records[0]) or {} for rank in ranks]
        share = inventory.share_attributes[owner]
        changed = share([one.get("changed", {}) for one in old], inventory.rank, self.world_size)
        return encode(inventory.codec, {**old[0], "changed": changed}, records[0].entry)

    def _common_attributes(self, records: list[Record]) -> Record:
        """A new rank takes those that all had alike, and starts the others afresh."""
        codec = self._inventory.codec
        first, *others = (rebuild(codec, record) or {} for record in records)

        def is_common(path: str, name: str) -> bool:
            values = (one.get("changed", {}).get(path, {}).get(name) for one in (first, *others))
            return len({encode(codec, value).digest() for value in values}) == 1

        changed = first.get("changed", {}).items()
        common = {path: {name: one for name, one in own.items() if is_common(path, name)} for path, own in changed}
        return encode(codec, {**first, "changed": common}, records[0].entry)

    def _old_leader(self, name: str) -> int | None:
        """If DTensors divided the ranks into as many stages as there are now: the lowest old rank of this one's."""
        entries = [record.entry for record in self.saved.get(name, ())]
        stages = [one.stages.get(name) for one in self._summaries]
        if not any(stage is not None for stage in (*stages, *(entry.stage for entry in entries))):
            return None
        old = _leaders([entry.stage for entry in entries])
        new = _leaders(stages)
        own = stages[self._inventory.rank]
        place = list(new).index(self._inventory.rank if own is None else own)
        return list(old.values())[place] if len(old) == len(new) else None

    def _new_streams(self, item: GeneratorItem, records: list[Record]) -> Record:
        """A new rank joins a stream that all share, or else starts one that nobody has drawn from."""
        inventory = self._inventory
        first = records[0].entry
        old = [item.streams(rebuild(inventory.codec, record)) for record in records]
        shared = {}
        for key, state in old[0].items():
            digests = {encode(inventory.codec, own.get(key)).digest() for own in old}
            seeds = {one.streams.get(first.name, {}).get(key) for one in self._summaries}
            if len(digests if len(old) > 1 else seeds) == 1:
                shared[key] = state
        seed = f"{records[0].digest()} {self.commit.number} {inventory.rank}".encode()
        return encode(inventory.codec, item.seeded(seed, shared), first)


def by_name(records: Sequence[Record]) -> dict[str, list[Record]]:
    """Each name's records, in the order of their ranks."""
    found: dict[str, list[Record]] = {}
    for record in records:
        found.setdefault(record.entry.name, []).append(record)
    return found


def of_rank(records: Sequence[Record], rank: int) -> Record | None:
    return next((record for record in records if record.entry.rank == rank), None)


def _leaders(stages: Sequence[int | None]) -> dict[int, int]:
    """The lowest rank of each stage. A rank with no DTensors is a stage by itself."""
    members = ranks_by_value(rank if stage is None else stage for rank, stage in enumerate(stages))
    return {stage: ranks[0] for stage, ranks in members.items()}
