"""Rendezvous on a store that may hold the keys of earlier attempts.

Rank 0 posts an invitation with a new random prefix. The others append an entry under whichever prefix they see, and
again if it changes. Rank 0 then adds all entries to the invitation, and a rank believes it only if its own entry, which
holds a random nonce, is among them. So a stale invitation can be answered, but never believed. A rank 0
whose invitation is replaced answers the new one like any other rank, so that all see the two claims.
"""

import contextlib
import dataclasses
import itertools
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import msgpack
import torch.distributed as dist

from dualplane.errors import CommTimeoutError, DualplaneError, MismatchError, PeerLostError
from dualplane.formatting import disagreement, name_ranks
from dualplane.system.stopwatch import Stopwatch

_INVITATION = "dualplane/invitation"
_LONGEST_PAUSE = 0.4


class _StoreEntry(NamedTuple):
    """One rank's entry in the store."""

    rank: int
    nonce: str
    terms: dict[str, Any]
    value: Any


@dataclasses.dataclass
class Rendezvous:
    """One rank's side of an all-gather over a store, by which ranks find each other before they are connected."""

    store: dist.Store
    rank: int
    size: int
    timeout: float
    check: Callable[[], None]  # called while it waits, and may raise
    numbers: Sequence[int] | None = None  # what errors call the ranks of a process group
    prefix: str = ""  # of this job's keys, and so a secret that only its ranks know

    def open(self, terms: dict[str, Any], value: Any) -> list[Any]:
        """Agree on a fresh `prefix`, and return every rank's `value`. All ranks must bring the same `terms`."""
        mine = _StoreEntry(self.rank, secrets.token_hex(8), {"world_size": self.size, **terms}, value)
        with self._store_errors():
            entries = self._invite(mine) if self.rank == 0 else self._answer(mine)
        try:
            return self._values_by_rank(entries)
        except DualplaneError:
            self.linger()
            raise

    def share(self, name: str, value: Any) -> list[Any]:
        """After `open`: every rank's `value`, by rank."""
        key = f"{self.prefix}/{name}"
        with self._store_errors():
            self._append(key, _StoreEntry(self.rank, "", {}, value))
            if self.rank == 0:
                for _ in self._polls():
                    data = self.store.get(key)
                    if len(_unpack(data)) >= self.size:
                        break
                self.store.set(f"{key}/all", data)  # type: ignore[arg-type]
            found = next(filter(None, (self._peek(f"{key}/all") for _ in self._polls())), None)
            entries = _unpack(found or self.store.get(key))
        return self._values_by_rank(entries)

    def linger(self) -> None:
        """Before rank 0 gives up, and perhaps takes the store with it, let the others read why."""
        if self.rank == 0 and self.size > 1:
            time.sleep(_LONGEST_PAUSE * 1.5)

    def _invite(self, mine: _StoreEntry) -> list[_StoreEntry]:
        self.prefix = f"dualplane/{secrets.token_hex(12)}"
        self._append(self.prefix, mine)
        invitation = msgpack.packb([self.prefix, None])
        self.store.set(_INVITATION, invitation)
        for _ in self._polls():
            entries = _unpack(self.store.get(self.prefix))
            if len(entries) >= min(entry.terms["world_size"] for entry in entries):
                break
            if (latest := self.store.get(_INVITATION)) != invitation:  # only another rank 0 writes there
                if msgpack.unpackb(latest)[1] is not None:
                    raise _claimed_twice({0})
                return self._answer(mine)
        self.store.set(_INVITATION, msgpack.packb([self.prefix, entries]))
        return entries

    def _answer(self, mine: _StoreEntry) -> list[_StoreEntry]:
        is_open = False
        for _ in self._polls():
            if invitation := self._peek(_INVITATION):
                prefix, listed = msgpack.unpackb(invitation)
                is_open = listed is None
                entries = [_StoreEntry(*entry) for entry in listed or ()]
                if is_open and prefix != self.prefix:
                    self.prefix = prefix
                    self._append(prefix, mine)
                elif any(entry.nonce == mine.nonce for entry in entries):
                    return entries
        if is_open:
            self._values_by_rank(_unpack(self.store.get(self.prefix)))  # for its error
        raise self._absent([0])  # there was no invitation, or everybody answered one whose author is gone

    def _append(self, key: str, entry: _StoreEntry) -> None:
        self.store.append(key, msgpack.packb(entry))  # type: ignore[attr-defined]

    def _peek(self, key: str) -> bytes | None:
        return self.store.get(key) if self.store.check([key]) else None

    def _polls(self) -> Iterator[None]:
        """Poll, since the store's own wait is deaf to Ctrl-C. Pauses grow, so a long wait makes few calls."""
        stopwatch = Stopwatch()
        yield
        while (waited := stopwatch.read()) < self.timeout:
            time.sleep(min(0.001 + waited / 4, _LONGEST_PAUSE, self.timeout - waited))
            self.check()
            yield

    def _values_by_rank(self, entries: list[_StoreEntry]) -> list[Any]:
        """Raises unless there is one entry for each rank, and all have the same terms."""
        for term in entries[0].terms:
            sides: dict[str, list[int]] = {}
            for entry in entries:
                sides.setdefault(repr(entry.terms.get(term)), []).append(entry.rank)
            if len(sides) > 1:
                raise disagreement(term, sides, f"Every rank needs the same {term}.")
        ranks = sorted(entry.rank for entry in entries)
        if twice := {rank for rank, following in itertools.pairwise(ranks) if rank == following}:
            raise _claimed_twice(twice)
        if missing := set(range(self.size)).difference(ranks):
            raise self._absent(sorted(missing))
        return [entry.value for entry in sorted(entries)]

    def _absent(self, ranks: list[int]) -> CommTimeoutError:
        remedy = "Every rank must open a CommContext, with the same store and world size, and a rank of its own."
        if self.numbers is not None:
            ranks = [self.numbers[rank] for rank in ranks]
            remedy = "Every rank must call init_process_group, and then new_group for the same groups in one order."
        text = f"{name_ranks(ranks)} of {self.size} did not join within {self.timeout:g} s. {remedy}"
        return CommTimeoutError(text, ranks)

    @contextlib.contextmanager
    def _store_errors(self) -> Iterator[None]:
        try:
            yield
        except dist.DistError as error:
            raise PeerLostError(f"rank 0's store went away while the ranks were joining: {error}", [0]) from None


def _claimed_twice(ranks: set[int]) -> MismatchError:
    return MismatchError(f"several processes claim to be {name_ranks(ranks)}. Give each its own rank.", ranks)


def _unpack(data: bytes) -> list[_StoreEntry]:
    unpacker = msgpack.Unpacker()
    unpacker.feed(data)
    return [_StoreEntry(*entry) for entry in unpacker]
