"""Finding the newest whole commit among every rank's memory and disk."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from dualplane.elastic import directory as folders
from dualplane.elastic import resharding, tensorfile
from dualplane.elastic.manifest import NewerFormatError
from dualplane.elastic.memory import Seal, Slot
from dualplane.elastic.resharding import Catalog
from dualplane.elastic.shards import Pieces, pieces_of
from dualplane.elastic.snapshot import Commit, Part
from dualplane.elastic.team import Team
from dualplane.errors import StateError

_log = logging.getLogger("dualplane")


@dataclass
class Holding:
    """What this rank has of one commit."""

    whole: Part | None = None
    pieces: Pieces = field(default_factory=dict)
    folder: Path | None = None  # Set if any of it is from disk.


class Offer(NamedTuple):
    """A holding, as other ranks hear of it."""

    author: int | None  # Of the whole part, if the rank has that.
    sharded_elements: int  # How many the whole part says there are.
    catalog: Catalog
    folder: str


class Winner(NamedTuple):
    commit: Commit
    holding: Holding
    offers: list[Offer]
    source: int  # The rank whose replicas win: it has those of the lowest rank that made the commit.


class Election:
    """Goes down the commit numbers that anyone knows of, trying memory before disk."""

    def __init__(self, team: Team, directory: Path | None) -> None:
        self._team, self._directory = team, directory
        self._sealed: list[tuple[Slot, Seal]] = []
        self._folders: dict[int, Path] = {}
        self._damage: list[str] = []
        self.damaged: set[Path] = set()

    def numbers(self) -> list[int]:
        """The commits that any rank has a trace of, newest first."""
        return sorted({number for numbers in self._team.gather(self._look) for number in numbers}, reverse=True)

    def run(self) -> Winner | None:
        """None if nothing was ever saved. Raises StateError if something was, and none of it is usable."""
        numbers, winner = self.numbers(), None
        for number in numbers:
            if (winner := self._elect(number)) is not None:
                break
        damage = sorted({line for lines in self._team.ctx.all_gather(self._damage) for line in lines}, reverse=True)
        reasons = "; ".join(damage[:5]) + (f"; and {len(damage) - 5} more" if len(damage) > 5 else "")
        if winner is None:
            if damage or any(numbers):
                raise StateError(
                    f"saved state exists, but none of it is usable: {reasons or _lost(numbers[0])}. To start afresh, "
                    "move the checkpoints away or give another directory."
                )
            return None
        from_disk = any(offer.folder for offer in winner.offers)
        if self._team.rank == 0 and (damage or (from_disk and winner.commit.number < numbers[0])):
            where = "the checkpoint of commit" if from_disk else "commit"
            _log.warning("Going back to %s %d: %s.", where, winner.commit.number, reasons or _lost(numbers[0]))
        return winner

    def find(self, commit: Commit) -> Winner | None:
        """This very commit, though one that failed half way may have left a newer trace."""
        self._team.gather(self._look)
        return self._elect(commit.number, only=commit)

    def _elect(self, number: int, only: Commit | None = None) -> Winner | None:
        holdings: dict[Commit, Holding] = {}
        return self._ballot(number, holdings, only, disk=False) or self._ballot(number, holdings, only, disk=True)

    def _look(self) -> list[int]:
        shelves = (self._team.memory.whole, *self._team.shard_shelves())
        self._sealed = [sealed for shelf in shelves for sealed in shelf.sealed()]
        self._folders = folders.rotating(self._directory) if self._directory else {}
        return [*(seal.commit.number for _, seal in self._sealed), *self._folders]

    def _ballot(self, number: int, holdings: dict[Commit, Holding], only: Commit | None, disk: bool) -> Winner | None:
        def offer() -> dict[Commit, Offer]:
            (self._read_disk if disk else self._read_memory)(number, holdings)
            return {commit: _offer(holding) for commit, holding in holdings.items() if only in (None, commit)}

        ballots = self._team.gather(offer)
        for commit in sorted({commit for ballot in ballots for commit in ballot}, reverse=True):
            offers = [ballot.get(commit, _offer(Holding())) for ballot in ballots]
            holders = [(offer.author, rank) for rank, offer in enumerate(offers) if offer.author is not None]
            if holders:
                source = min(holders)[1]
                if resharding.elements_in([offer.catalog for offer in offers]) == offers[source].sharded_elements:
                    return Winner(commit, holdings.get(commit, Holding()), offers, source)
        return None

    def _read_memory(self, number: int, holdings: dict[Commit, Holding]) -> None:
        for slot, seal in self._sealed:
            if seal.commit.number == number:
                try:
                    _add(holdings, slot.read(seal))
                except (OSError, RuntimeError, ValueError) as error:
                    self._damage.append(f"commit {number} in rank {self._team.rank}'s memory is damaged: {error}")

    def _read_disk(self, number: int, holdings: dict[Commit, Holding]) -> None:
        """Each rank reads the whole part. The ranks that share the directory deal its shards out among them."""
        folder, ranks = self._folders.get(number), self._team.directory
        if folder is None:
            return
        try:
            manifest = folders.read_manifest(folder)
            if manifest.commits != number:
                raise StateError(f"{folder} holds commit {manifest.commits}, so it was renamed")
            for info in (manifest.state, *manifest.shards[ranks.index(self._team.rank) :: len(ranks)]):
                _add(holdings, tensorfile.read(folder, info, manifest.commit)).folder = folder
        except NewerFormatError:
            raise
        except StateError as error:
            self._damage.append(str(error))
            self.damaged.add(folder)


def _add(holdings: dict[Commit, Holding], part: Part) -> Holding:
    holding = holdings.setdefault(part.commit, Holding())
    if part.is_shards:
        holding.pieces.update(pieces_of([part]))
    elif holding.whole is None or part.author < holding.whole.author:
        holding.whole = part
    return holding


def _offer(holding: Holding) -> Offer:
    elements = resharding.sharded_elements(holding.whole.records if holding.whole else ())
    author = holding.whole.author if holding.whole else None
    return Offer(author, elements, resharding.catalog_of(holding.pieces), str(holding.folder or ""))


def _lost(number: int) -> str:
    return f"shards of commit {number} were lost with a host"
