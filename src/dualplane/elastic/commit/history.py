"""Where a State is in its line of commits."""

from __future__ import annotations

from dataclasses import dataclass

from dualplane.elastic.snapshot import Commit
from dualplane.system.jobs import Job


@dataclass
class History:
    """The latest commits, as one rank knows them. The Committer moves it on, and the others read it."""

    last: Commit | None = None
    agreed: Commit | None = None  # The newest commit that is known to be sealed on every host.
    sealing: Job[bool] | None = None  # Whether `last` has been sealed here, if that goes on in the background.
    has_moved: bool = False  # Whether any commit has held something new since the last restore.
    was_dropped: bool = False  # Whether the replica check has dropped the commits in memory.

    def begin_sealing(self, commit: Commit, sealing: Job[bool]) -> None:
        self.sealing = sealing
        self.last = commit

    def agree_on(self, commit: Commit | None) -> None:
        self.last = self.agreed = commit
        self.sealing = None

    def includes(self, commit: Commit) -> bool:
        """Whether a commit in memory is one to go on from. Before a first sync, any may yet lose the election."""
        oldest = self.agreed or self.last
        return oldest is not None and commit >= oldest
