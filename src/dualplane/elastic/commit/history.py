"""Where a State is in its line of commits."""

from dualplane.elastic.commit.group import StateGroup, wait_on_all_ranks
from dualplane.elastic.snapshot import Commit
from dualplane.system.jobs import Job


class History:
    """The latest commits, as one rank knows them."""

    def __init__(self) -> None:
        self.last: Commit | None = None
        self.agreed: Commit | None = None  # The newest commit that is known to be sealed on every host.
        self.sealing: Job[bool] | None = None  # Whether `last` has been sealed here, if that goes on in the background.
        self.was_dropped = False  # Whether the replica check has dropped the commits in memory.
        self._is_settled = True  # False while some host may still be sealing the last commit.

    @property
    def number(self) -> int:
        return self.last.number if self.last else 0

    @property
    def pending(self) -> Job[bool] | None:
        """This rank's sealing of the last commit, unless the ranks have already waited for it."""
        return None if self._is_settled else self.sealing

    @property
    def is_sealed_here(self) -> bool:
        job = self.pending
        return job is None or (job.is_done and not job.error and job.result())

    def includes(self, commit: Commit) -> bool:
        """Whether a commit in memory is one to go on from. Before a first sync, any may yet lose the election."""
        oldest = self.agreed or self.last
        return oldest is not None and commit >= oldest

    def agree_on(self, commit: Commit | None) -> None:
        self.last = self.agreed = commit
        self.sealing = None

    def begin_sealing(self, commit: Commit, sealing: Job[bool]) -> None:
        self.sealing = sealing
        self.last = commit
        self._is_settled = False

    def settle(self, group: StateGroup) -> bool:
        """Collective. Wait until every host has sealed the last commit. If one may not, the one before is the last."""
        if self._is_settled:
            return True
        self._is_settled = True
        candidate = self.last
        self.last = self.agreed  # So it stays, if the wait fails.
        job = self.sealing
        outcomes = wait_on_all_ranks(group.ctx, lambda: job is None or job.wait(), lambda: job is None or job.result())
        self.agree_on(candidate if all(outcomes) else self.agreed)
        return all(outcomes)

    def restore_to(self, commit: Commit) -> None:
        """Other hosts may still have to store it, in the background."""
        self.agree_on(commit)
        self._is_settled = False

    def drop(self) -> None:
        self.agree_on(None)
        self.was_dropped = True
