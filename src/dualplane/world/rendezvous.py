"""Rendezvous on a store that may hold the keys of earlier attempts.

Rank 0 posts an invitation with a new random prefix. The others leave a card under whichever prefix they see, and
again if it changes. Rank 0 then adds all cards to the invitation, and a rank believes it only if its own card, which
holds a random nonce, is among them. So a stale invitation can be answered, but never believed. A rank 0
whose invitation is replaced answers the new one like any other rank, so that all see the two claims.
"""

from __future__ import annotations

import contextlib
import itertools
import secrets
import time
from collections.abc import Callable, Iterator
from typing import Any

import msgpack
import torch.distributed as dist

from dualplane.errors import CommTimeoutError, DualplaneError, MismatchError, PeerLostError
from dualplane.formatting import disagreement, name_ranks
from dualplane.system.stopwatch import Stopwatch

_INVITATION = "dualplane/invitation"
_LONGEST_PAUSE = 0.4


class Rendezvous:
    """One rank's side of a meeting. `check` is called while it waits, and may raise."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float, check: Callable[[], None]) -> None:
        self._store, self._rank, self._size = store, rank, size
        self.timeout, self.check = timeout, check
        self.prefix = ""

    def open(self, terms: dict[str, Any], card: dict[str, Any]) -> list[dict[str, Any]]:
        """Agree on a fresh `prefix`, and return every rank's card. All ranks must bring the same `terms`."""
        entry = [self._rank, secrets.token_hex(8), {"world_size": self._size, **terms}, card]
        with self._store_errors():
            entries = self._invite(entry) if self._rank == 0 else self._answer(entry)
        try:
            _compare_terms(entries)
            self._require_all(entries)
        except DualplaneError:
            self.linger()
            raise
        return [entry[3] for entry in sorted(entries)]

    def share(self, name: str, value: Any) -> list[Any]:
        """After `open`: every rank's `value`, by rank."""
        key = f"{self.prefix}/{name}"
        with self._store_errors():
            self._leave(key, [self._rank, value])
            if self._rank == 0:
                self._store.set(f"{key}/all", msgpack.packb(self._collect(key)))
            found = next((data for _ in self._polls() if (data := self._peek(f"{key}/all"))), None)
            entries = msgpack.unpackb(found) if found else self._entries(key)
        self._require_all(entries)
        return [value for _, value in sorted(entries)]

    def linger(self) -> None:
        """Before rank 0 gives up, and perhaps takes the store with it, let the others read why."""
        if self._rank == 0 and self._size > 1:
            time.sleep(_LONGEST_PAUSE * 1.5)

    def _invite(self, entry: list[Any]) -> list[Any]:
        self.prefix = f"dualplane/{secrets.token_hex(12)}"
        self._leave(self.prefix, entry)
        invitation = msgpack.packb([self.prefix, None])
        self._store.set(_INVITATION, invitation)
        for _ in self._polls():
            entries = self._entries(self.prefix)
            if len(entries) >= min(other[2]["world_size"] for other in entries):
                break
            if (latest := self._store.get(_INVITATION)) != invitation:  # only another rank 0 writes there
                if msgpack.unpackb(latest)[1] is not None:
                    raise _claimed_twice({0})
                return self._answer(entry)
        self._store.set(_INVITATION, msgpack.packb([self.prefix, entries]))
        return entries

    def _answer(self, entry: list[Any]) -> list[Any]:
        is_open = False
        for _ in self._polls():
            if invitation := self._peek(_INVITATION):
                prefix, entries = msgpack.unpackb(invitation)
                is_open = entries is None
                if is_open and prefix != self.prefix:
                    self.prefix = prefix
                    self._leave(prefix, entry)
                elif entries and any(other[1] == entry[1] for other in entries):
                    return list(entries)
        if not is_open:
            raise self._absent([0])
        entries = self._entries(self.prefix)
        _compare_terms(entries)
        self._require_all(entries)
        raise self._absent([0])  # everybody answered an invitation whose author is gone

    def _collect(self, key: str) -> list[Any]:
        """The entries under `key`, once every rank has left one or the time is up."""
        for _ in self._polls():
            if len(entries := self._entries(key)) >= self._size:
                break
        return entries

    def _leave(self, key: str, entry: list[Any]) -> None:
        self._store.append(key, msgpack.packb(entry))  # type: ignore[attr-defined]

    def _entries(self, key: str) -> list[Any]:
        unpacker = msgpack.Unpacker()
        unpacker.feed(self._store.get(key))
        return list(unpacker)

    def _peek(self, key: str) -> bytes | None:
        return self._store.get(key) if self._store.check([key]) else None

    def _polls(self) -> Iterator[None]:
        """Poll, since the store's own wait is deaf to Ctrl-C. Pauses grow, so a long wait makes few calls."""
        stopwatch = Stopwatch()
        yield
        while (waited := stopwatch.read()) < self.timeout:
            time.sleep(min(0.001 + waited / 4, _LONGEST_PAUSE, self.timeout - waited))
            self.check()
            yield

    def _require_all(self, entries: list[Any]) -> None:
        ranks = sorted(entry[0] for entry in entries)
        if twice := {rank for rank, following in itertools.pairwise(ranks) if rank == following}:
            raise _claimed_twice(twice)
        if missing := set(range(self._size)).difference(ranks):
            raise self._absent(sorted(missing))

    def _absent(self, ranks: list[int]) -> CommTimeoutError:
        return CommTimeoutError(
            f"{name_ranks(ranks)} of {self._size} did not join within {self.timeout:g} s. "
            "Every rank must open a CommContext, with the same store and world size, and a rank of its own.",
            ranks,
        )

    @contextlib.contextmanager
    def _store_errors(self) -> Iterator[None]:
        try:
            yield
        except dist.DistError as error:
            raise PeerLostError(f"rank 0's store went away while the ranks were joining: {error}", [0]) from None


def _claimed_twice(ranks: set[int]) -> MismatchError:
    return MismatchError(f"several processes claim to be {name_ranks(ranks)}. Give each its own rank.", ranks)


def _compare_terms(entries: list[Any]) -> None:
    for term in entries[0][2]:
        sides: dict[str, list[int]] = {}
        for rank, _, terms, _ in entries:
            sides.setdefault(repr(terms.get(term)), []).append(rank)
        if len(sides) > 1:
            raise disagreement(term, sides, f"Every rank needs the same {term}.")
