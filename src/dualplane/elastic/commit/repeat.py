"""A training loop's usual commit, which has nothing to decide that the last Transaction has not."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import xxhash

from dualplane.elastic.commit.abort_guard import require_clean
from dualplane.elastic.commit.memory.slots import Seal
from dualplane.elastic.commit.vote import time_after
from dualplane.elastic.items.capture import Capture
from dualplane.elastic.items.renewal import capture_for_commit
from dualplane.elastic.snapshot import Commit

if TYPE_CHECKING:
    from dualplane.elastic.commit.committer import Committer


class Repeat:
    """One rank's share in a commit of a renewed Capture, whose tensors are on the host and the same on every rank.

    Its vote is one digest of all that must be the same. Unless all ranks cast that vote, and no checkpoint is due,
    they all go on to a Transaction. A rank that begins with one answers a Repeat's vote with its own.
    """

    def __init__(self, committer: Committer, last: Commit, token: object) -> None:
        self.capture: Capture | None = None  # This commit's, for the Transaction.
        self._committer = committer
        self._last = last
        self._token = token

    def run(self) -> Commit | None:
        """Collective. None if a Transaction must make the commit."""
        committer = self._committer
        group = committer.group
        votes = group.run_on_all_ranks(self._cast)
        capture = self.capture
        if capture is None or not all(map(is_repeat, votes)):
            return None
        digests, times, are_gathered = zip(*votes, strict=True)
        if not digests[0] or digests.count(digests[0]) < group.size:
            return None
        self.capture = None
        committer.check.accept_digest()
        if not all(are_gathered):
            committer.gather(self._own)
        next_id = xxhash.xxh3_64_hexdigest(self._last.id.encode())  # Each chain starts from a Transaction's random one.
        self._commit = Commit(self._last.number + 1, times[0], next_id, group.size)
        self._entries = [record.entry for record in capture.records if record.entry.rank is None]
        group.run_on_all_ranks(self._fill_slot)
        capture.remember(next_id)
        committer.history.agree_on(self._commit)
        self._last = self._commit
        return self._commit

    def _cast(self) -> list[Any]:
        committer = self._committer
        number = self._last.number + 1
        require_clean(committer.guard.is_clean())
        capture = self.capture = capture_for_commit(committer.inventory, committer.group.host)
        is_same = (
            capture.token is self._token and not committer.inventory.has_suspects() and not committer.read_request()
        )
        if not is_same or not (committer.saver is None or committer.saver.is_quiet(number)):
            return [b"", 0.0, False]
        self._own = [record for record in capture.records if record.entry.rank is not None]
        digest = committer.check.digest(capture, number) + self._last.id.encode()
        return [digest, time_after(self._last), committer.is_gathered(self._own)]

    def _fill_slot(self) -> None:
        committer = self._committer
        group = committer.group
        if group.leads:
            assert committer.gathered is not None
            entries = self._entries + [record.entry for record in committer.gathered.everyone]
            destination = committer.saver.ownership.destination if committer.saver else None
            copier = committer.whole_copier
            copier.repeat(
                group.memory.whole.spare(self._last),
                Seal(self._commit, group.rank, entries, copier.offsets, destination),
            )
            committer.mark_progress(self._commit, [group.memory.whole])


def is_repeat(vote: list[Any]) -> bool:
    """Whether a rank's vote is a Repeat's, and not a Transaction's."""
    return type(vote[0]) is bytes
