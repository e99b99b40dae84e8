"""Getting samples to the ranks that take them: by sending them, or else by reading their shards there too."""

import logging
from itertools import chain
from typing import Any

import numpy as np

from dualplane.context import CommContext
from dualplane.data.generators import Generators
from dualplane.data.lockstep import gather_or_raise
from dualplane.data.order import Places
from dualplane.data.stream.merge import Stretch
from dualplane.data.stream.reader import Opening, SplitReader
from dualplane.data.stream.shards import Shards
from dualplane.data.stream.sharing import Shares
from dualplane.errors import DecodeError, DualplaneError, EncodeError, raise_if_interruption

_log = logging.getLogger("dualplane")

_READ_AT_ONCE = 256


class Exchange:
    """The mover of one feed's samples between ranks."""

    def __init__(self, ctx: CommContext, shards: Shards, opening: Opening) -> None:
        self._ctx = ctx
        self._shards = shards
        self._opening = opening
        self._converts_memmaps = False  # once sending has failed without that
        self._rereading: OtherSplits | None = None

    def move(self, stretch: Stretch, order: Places, shares: Shares, own: list[Any]) -> list[Any]:
        """The samples that this rank takes, given those that it has read. It is collective."""
        rank, world_size = self._ctx.rank, self._ctx.world_size
        _, places, takers, _ = shares
        readers = order % world_size
        givers = readers[places]
        is_given = givers == rank
        is_taken = takers == rank

        in_own = np.cumsum(readers == rank)[places[is_given]] - 1
        parcels = [_pick(own, in_own[at]) for at in _group(takers[is_given], world_size)]
        kept, parcels[rank] = parcels[rank], []
        if self._rereading is None:
            parcels = self._send(parcels)
        if self._rereading is not None:
            parcels = self._rereading.read(stretch, order, places[is_taken & ~is_given])
        parcels[rank] = kept

        by_giver = np.argsort(givers[is_taken], kind="stable")
        return _pick(list(chain(*parcels)), np.argsort(by_giver, kind="stable"))

    def _send(self, parcels: list[list[Any]]) -> list[list[Any]]:
        """What the others have sent. If that fails on any rank, all turn to reading the shards again."""
        problem = ""
        try:
            parcels = self._ctx.all_to_all(_without_memmaps(parcels) if self._converts_memmaps else parcels)
        except EncodeError as error:  # on every rank
            raise_if_interruption(error)
            if not self._converts_memmaps:
                self._converts_memmaps = True
                return self._send(parcels)
            problem = str(error)
        except DecodeError as error:  # on a rank that has not imported a sample's class
            raise_if_interruption(error)
            problem = str(error)
        if problem := max(self._ctx.all_gather(problem)):
            _log.warning("ElasticStream cannot send its samples, so some shards are read twice. %s", problem)
            self._rereading = OtherSplits(self._ctx, self._shards, self._opening)
        return parcels


class OtherSplits:
    """Readers of other ranks' splits, for samples that cannot be sent."""

    def __init__(self, ctx: CommContext, shards: Shards, opening: Opening) -> None:
        self._ctx = ctx
        self._shards = shards
        self._opening = opening
        self._dealt = opening.plan.deal(opening.epoch)
        self._generators = Generators(opening.plan.seed, opening.epoch, shards.holders)
        self._readers: dict[int, tuple[int, SplitReader]] = {}  # each with the split's count at which it began

    def read(self, stretch: Stretch, order: Places, places: Places) -> list[list[Any]]:
        """The samples at these places, by the rank that would have sent them. It is collective."""
        samples: dict[int, Any] = {}

        def read_all() -> None:
            for split in np.unique(order[places]).tolist():
                wanted = places[order[places] == split]
                counts = stretch.given[split] + np.searchsorted(np.flatnonzero(order == split), wanted)
                samples.update(zip(wanted.tolist(), self._read_split(stretch, split, counts.tolist()), strict=True))

        with self._generators.restored():
            gather_or_raise(self._ctx, read_all, "read a shard")
        by_rank = _group(order[places] % self._ctx.world_size, self._ctx.world_size)
        return [_pick(samples, places[at]) for at in by_rank]

    def _read_split(self, stretch: Stretch, split: int, counts: list[int]) -> list[Any]:
        """The samples that have so many of the split's before them. No shard before the first of them is opened."""
        number, offset = stretch.place(split, counts[0])
        if split not in self._readers or self._readers[split][1].place()[0] < number:
            opening = self._opening._replace(places={split: (number, offset)})
            self._readers[split] = counts[0], SplitReader(self._shards, self._dealt[split], opening, split)
        start, reader = self._readers[split]
        until = counts[-1] + 1 - start
        wanted = set(counts)
        samples: list[Any] = []
        while (first := reader.count) < until:
            reader.read(min(until, first + _READ_AT_ONCE), self._generators)
            chunk, news = reader.take()
            if news.length is not None:
                name = self._shards.name(self._dealt[split][stretch.place(split, start + news.length)[0]])
                raise DualplaneError(f"ElasticStream cannot read {name}. {news.failure or 'It has lost samples.'}")
            samples += [sample for count, sample in enumerate(chunk, start + first) if count in wanted]
        return samples


def _pick(samples: list[Any] | dict[int, Any], places: Places) -> list[Any]:
    return list(map(samples.__getitem__, places.tolist()))


def _group(ranks: Places, world_size: int) -> list[Places]:
    """For each rank, where it stands in `ranks`."""
    return np.split(np.argsort(ranks, kind="stable"), np.bincount(ranks, minlength=world_size).cumsum()[:-1])


def _without_memmaps(value: Any) -> Any:
    """The value with plain arrays for slices of a memory-mapped one, whose type cannot be sent."""
    if type(value) is dict:
        return {key: _without_memmaps(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_without_memmaps, value))
    return np.asarray(value) if type(value) is np.memmap else value
