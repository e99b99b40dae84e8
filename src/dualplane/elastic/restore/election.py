"""Finding the newest whole commit among every rank's memory and disk."""

from __future__ import annotations

import functools
import logging
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from dualplane.elastic.commit.group import StateGroup
from dualplane.elastic.commit.memory.slots import Seal, Slot
from dualplane.elastic.disk import directory as folders
from dualplane.elastic.disk import tensorfile
from dualplane.elastic.disk.listings import READ_ATTEMPTS, Candidates, Listing
from dualplane.elastic.items.shards import Catalog, Pieces, catalog_of, elements_in, pieces_of, sharded_sizes
from dualplane.elastic.snapshot import Commit, CommitPart
from dualplane.elastic.storage import url
from dualplane.elastic.storage.url import Location, Url
from dualplane.errors import StateError, raise_if_interruption
from dualplane.formatting import first_few

_LEAST_PATIENCE = 30.0  # For a disk that does not answer, however short the timeout is.
_log = logging.getLogger("dualplane")


@dataclass
class Holding:
    """The parts of one commit that this rank has."""

    whole: CommitPart | None = None
    pieces: Pieces = field(default_factory=dict)
    folder: Location | None = None  # Set if any of it is from disk.

    def add(self, part: CommitPart) -> None:
        if part.is_shards:
            self.pieces.update(pieces_of([part]))
        elif self.whole is None or part.author < self.whole.author:
            self.whole = part

    def offer(self) -> Offer:
        elements = sum(sharded_sizes(self.whole.records if self.whole else ()).values())
        author = self.whole.author if self.whole else None
        return Offer(author, elements, catalog_of(self.pieces), str(self.folder or ""))


class Offer(NamedTuple):
    """A holding, as other ranks hear of it."""

    author: int | None  # Of the whole part, if the rank has that.
    sharded_elements: int  # How many the whole part says there are.
    catalog: Catalog
    folder: str


_Holdings = defaultdict[Commit, Holding]
_Ballot = dict[Commit, Offer]


class Winner(NamedTuple):
    """The elected commit, and who has what of it."""

    commit: Commit
    holding: Holding
    offers: list[Offer]
    source: int  # The rank whose replicas win: it has those of the lowest rank that made the commit.

    @property
    def folder(self) -> str | None:
        """Its checkpoint, if any rank has read some of it from disk."""
        return next((offer.folder for offer in self.offers if offer.folder), None)


class Election:
    """The search for the commit to go on from. It goes down the numbers that anyone knows of, memory before disk.

    A host's lowest rank lists and verifies the checkpoints for all of its ranks. Every public call is collective.
    """

    def __init__(self, group: StateGroup, list_checkpoints: Callable[[], Listing], *, is_own: bool = True) -> None:
        """Unless the checkpoints are the State's own, its memory is left out, and hosts may not share them."""
        self._group = group
        self._list_checkpoints = list_checkpoints
        self._is_own = is_own
        self._patience = max(group.timeout, _LEAST_PATIENCE)
        self._sealed: list[tuple[Slot, Seal]] = []
        self.listing = Listing()
        self._candidates: Candidates = {}

    def numbers(self) -> list[int]:
        """The commits that any rank has a trace of, newest first."""
        own, guests = zip(*self._group.run_aside(self._look, self._patience), strict=True)
        self._candidates = self.listing.own if any(own) else self.listing.guests
        return sorted(set().union(*(own if any(own) else guests)), reverse=True)

    def run(self) -> Winner | None:
        """None if nothing was ever saved. Raises StateError if something was, and none of it is usable."""
        numbers = self.numbers()
        winner, damage = self._elect_newest(numbers)
        for _ in range(0 if self._is_own else READ_ATTEMPTS):
            if winner and not damage:
                break
            self.listing = Listing()
            if (again := self.numbers()) == numbers:
                break
            numbers = again
            winner, damage = self._elect_newest(numbers)
        reasons = first_few(damage, 5) or f"shards of commit {max(numbers, default=0)} were lost with a host"
        if winner is None:
            if damage or any(numbers):
                raise StateError(
                    f"saved state exists, but none of it is usable: {reasons}. If it is being "
                    "copied, wait until that is done. To start afresh, move it away or give another directory."
                )
            return None
        # In memory, the newest commit may just have been cut short, which is no loss.
        has_new_hosts = winner.commit.world_size != self._group.size or any(one.author is None for one in winner.offers)
        is_loss = winner.folder or (has_new_hosts and winner.offers[winner.source].sharded_elements)
        if self._group.rank == 0 and (damage or (is_loss and winner.commit.number < numbers[0])):
            where = "the checkpoint of commit" if winner.folder else "commit"
            _log.warning("Going back to %s %d: %s.", where, winner.commit.number, reasons)
        return winner

    def find(self, commit: Commit) -> Winner | None:
        """This very commit, though one that failed half way may have left a newer trace."""
        self._group.run_on_all_ranks(self._look_in_memory)
        if (winner := self._elect(commit.number, only=commit)) is None:
            self.numbers()
            self._candidates = self.listing.guests | self.listing.own
            winner = self._elect(commit.number, only=commit)
        return winner

    def _elect_newest(self, numbers: list[int]) -> tuple[Winner | None, list[str]]:
        """Also returns the damage that any rank has come across."""
        winner = next(filter(None, map(self._elect, numbers)), None)
        return winner, sorted(set().union(*self._group.ctx.all_gather(self.listing.damage)), reverse=True)

    def _elect(self, number: int, only: Commit | None = None) -> Winner | None:
        holdings: _Holdings = defaultdict(Holding)
        winner = _count(self._group.run_on_all_ranks(lambda: self._offer_memory(number, holdings)), holdings, only)
        while winner is None:
            verified = self._group.run_aside(lambda: self._verify_next(number), self._patience)
            if not any(verified):
                break
            offer = functools.partial(self._offer_disk, verified[self._group.host[0]], holdings)
            winner = _count(self._group.run_aside(offer, self._patience), holdings, only)
        return winner

    def _look(self) -> tuple[list[int], list[int]]:
        """The numbers of this run's commits, and of other runs' checkpoints in its directory."""
        self._look_in_memory()
        if self._group.leads:
            self.listing = self._list_checkpoints()
        return [*(seal.commit.number for _, seal in self._sealed), *self.listing.own], list(self.listing.guests)

    def _look_in_memory(self) -> None:
        if self._is_own:
            slots = dict.fromkeys((*self._group.memory.whole.slots, *self._group.slots_in_care()))
            self._sealed = [(slot, seal) for slot in slots if (seal := slot.read_seal()) is not None]

    def _offer_memory(self, number: int, holdings: _Holdings) -> _Ballot:
        for slot, seal in self._sealed:
            if seal.commit.number == number:
                try:
                    part = slot.read(seal)
                    holdings[part.commit].add(part)
                except (OSError, RuntimeError, ValueError) as error:
                    raise_if_interruption(error)
                    where = f"rank {self._group.rank}'s memory"
                    self.listing.damage.append(f"commit {number} in {where} is damaged: {error}")
        return _ballot(holdings)

    def _verify_next(self, number: int) -> str | None:
        """The next checkpoint of that number whose unsharded part is sound, if this rank has listed one."""
        while self._candidates.get(number):
            folder = self._candidates[number].pop(0)
            with self.listing.noting_damage(folder):
                manifest = folders.read_manifest(folder)
                if manifest.commits != number:
                    raise StateError(f"{folder} holds commit {manifest.commits}, so it was renamed")
                tensorfile.verify(folder, manifest.state)
                return str(folder)
        return None

    def _offer_disk(self, path: str | None, holdings: _Holdings) -> _Ballot:
        """Each rank maps the whole part. The ranks that share the directory deal its shards out among them.

        From a store, only a host's lowest rank downloads the whole part, and the others get it from there.
        """
        if path is None:
            return _ballot(holdings)
        folder = url.of_text(path)
        ranks = self._group.directory if self._is_own else self._group.host
        with self.listing.noting_damage(folder):
            manifest = folders.read_manifest(folder)
            shards = manifest.shards[ranks.index(self._group.rank) :: len(ranks)]
            for info in shards:
                tensorfile.verify(folder, info)
            whole = [manifest.state] if self._group.leads or not isinstance(folder, Url) else []
            for info in (*whole, *shards):
                holdings[manifest.commit].add(tensorfile.read(folder, info, manifest.commit))
            holdings[manifest.commit].folder = folder
        return _ballot(holdings)


def _ballot(holdings: _Holdings) -> _Ballot:
    return {commit: holding.offer() for commit, holding in holdings.items()}


def _count(ballots: list[_Ballot], holdings: _Holdings, only: Commit | None) -> Winner | None:
    """The newest commit that the ranks' offers make whole together."""
    for commit in sorted({commit for ballot in ballots for commit in ballot if only in (None, commit)}, reverse=True):
        offers = [ballot.get(commit, Holding().offer()) for ballot in ballots]
        holders = [(offer.author, rank) for rank, offer in enumerate(offers) if offer.author is not None]
        if holders:
            source = min(holders)[1]
            if elements_in([offer.catalog for offer in offers]) == offers[source].sharded_elements:
                return Winner(commit, holdings[commit], offers, source)
    return None
