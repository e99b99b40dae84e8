"""State: the front of this package."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import xxhash

from dualplane import _torch
from dualplane.elastic import lifetime
from dualplane.elastic.checkpoints import Checkpoints
from dualplane.elastic.committing import Committer
from dualplane.elastic.directory import ROTATING
from dualplane.elastic.inventory import Inventory
from dualplane.elastic.recovery import Recovery, SyncReport
from dualplane.elastic.saver import Saver
from dualplane.elastic.snapshot import Commit
from dualplane.elastic.team import Team
from dualplane.errors import PeerLostError, StateError, UsageError
from dualplane.world.nccl_groups import heed_deterministic_mode

if TYPE_CHECKING:
    from dualplane.context import CommContext

_log = logging.getLogger("dualplane")

_RESERVED = ("commit", "commits", "rollback", "save", "sync")

# A State is known by its items' names and its directory. Only their order tells apart those alike in both.
_serials_in_use: defaultdict[str, set[int]] = defaultdict(set)
_directory_users: dict[str, State] = {}


class _Machinery(NamedTuple):
    team: Team
    committer: Committer
    recovery: Recovery
    saver: Saver | None


class State:
    """Training state that survives a restart.

    `items` maps names to objects with `state_dict` and `load_state_dict`, tensors, generators or plain values, which
    are read and assigned as attributes. They are replicas unless wrapped in `PerRank`. Every method is collective.
    """

    @_torch.not_compiled
    def __init__(self, ctx: CommContext, items: Mapping[str, Any], *, checkpoints: Checkpoints | None = None) -> None:
        if checkpoints is not None and not isinstance(checkpoints, Checkpoints):
            raise UsageError(f"State's checkpoints must be a dp.Checkpoints(directory) or None, not {checkpoints!r}")
        self._ctx, self._checkpoints = ctx, checkpoints
        self._inventory = Inventory(items, _RESERVED, ctx._codec, ctx.rank)
        self._title = f"State({', '.join(self._inventory.names)})"
        self._directory = os.path.realpath(checkpoints._directory) if checkpoints else ""
        self._key = xxhash.xxh3_64_hexdigest(self._title.encode() + os.fsencode(self._directory))
        self._serial = next(serial for serial in itertools.count() if serial not in _serials_in_use[self._key])
        self._machinery: _Machinery | None = None
        self._pid, self._commits_at_close, self._is_replaced = os.getpid(), 0, False
        ctx._on_close(self._close)
        _serials_in_use[self._key].add(self._serial)

    @property
    def commits(self) -> int:
        """The number of the last commit."""
        last = self._machinery.committer.last if self._machinery else None
        return last.number if last else self._commits_at_close

    @_torch.not_compiled
    def commit(self) -> None:
        """Make now the point to return to. Call it between optimizer steps."""
        with self._calling("commit") as machinery:
            self._commit(machinery)

    @_torch.not_compiled
    def sync(self) -> SyncReport:
        """Bring every rank to the newest whole commit. With none, rank 0's items become commit 0."""
        start = time.perf_counter()
        with self._calling("sync") as machinery:
            is_first = machinery.committer.last is None
            report = machinery.recovery.sync()
            self._claim_directory(machinery)
        if is_first and self._ctx.rank == 0:
            self._log_recovery(machinery, report, time.perf_counter() - start)
        return report

    @_torch.not_compiled
    def rollback(self) -> None:
        """Return to the last commit, and clear gradients."""
        with self._calling("rollback") as machinery:
            machinery.recovery.rollback()

    @_torch.not_compiled
    def save(self, name: str | None = None) -> Path:
        """Commit, and return the checkpoint's path once it is on disk. A named one is never rotated or resumed from."""
        with self._calling("save" if name is None else f"save({name!r:.80})") as machinery:
            if machinery.saver is None:
                raise UsageError("save() needs somewhere to write: give State checkpoints=dp.Checkpoints(directory)")
            _check_name(name)
            commit = self._commit(machinery, name, save=True)
            machinery.committer.wait_for_disk()
            return machinery.saver.path_of(commit)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in self._inventory.items:
            raise AttributeError(f"{self._title} has no item {name!r}")
        return self._inventory.items[name].value

    def __setattr__(self, name: str, value: Any) -> None:
        if name in State._FIELDS:
            super().__setattr__(name, value)
        elif name in _RESERVED:
            raise AttributeError(f"state.{name} is State's own, and cannot be assigned")
        elif name.startswith("_") or name not in self._inventory.items:
            raise AttributeError(f"{self._title} has no item {name!r}, so it would not be saved. Declare it in items.")
        else:
            self._inventory.assign(name, value)

    def __dir__(self) -> list[str]:
        return [*_RESERVED, *(name for name in self._inventory.items if not name.startswith("_"))]

    def __repr__(self) -> str:
        return f"<{self._title} at commit {self.commits}>"

    _FIELDS = (
        *("_ctx", "_checkpoints", "_inventory", "_title", "_directory", "_key", "_serial"),
        *("_machinery", "_pid", "_commits_at_close", "_is_replaced"),
    )

    @contextlib.contextmanager
    def _calling(self, call: str) -> Iterator[_Machinery]:
        """The label names the items, so that ranks with other items, or in another call, get a MismatchError."""
        with self._ctx._labelled(f"{self._title}.{call}"), torch.inference_mode(False), torch.no_grad():
            if self._is_replaced:
                raise UsageError(
                    f"a later {self._title} has taken {self._directory} over, and the two would replace each other's "
                    "checkpoints. To use both, give each a directory of its own."
                )
            if self._machinery is None:
                self._machinery = self._set_up()
            yield self._machinery

    def _set_up(self) -> _Machinery:
        heed_deterministic_mode()  # Training may go on to connect torch's default group, as FSDP does.
        settings = self._checkpoints
        summary = f"every={settings._every}, keep={settings._keep}" if settings else "no checkpoints"
        team = Team(self._ctx, f"{self._key}-{self._serial}", settings._directory if settings else None, summary)
        if settings:
            team.gather(self._take_over)
        elif self._serial == 1 and team.rank == 0 and not lifetime.is_unlaunched():
            _log.warning(
                "This is the job's second %s without checkpoints, so only their order tells them apart: a restart "
                "that skips a finished one hands its commit to the next. Give each a checkpoint directory of its own, "
                "or make all of them again after a restart.",
                self._title,
            )
        saver = Saver(settings, team) if settings else None
        committer = Committer(team, self._inventory, saver)
        return _Machinery(team, committer, Recovery(team, self._inventory, committer, saver), saver)

    def _take_over(self) -> None:
        """End the State that this one is a remake of, so that its last commit is on disk to go on from."""
        earlier = _directory_users.get(self._directory)
        if earlier is not None and earlier._key == self._key and earlier._pid == self._pid:
            earlier._is_replaced = True
            if earlier._machinery and earlier._machinery.saver:
                earlier._machinery.saver.respect_deletion()
            earlier._close(None)

    def _commit(self, machinery: _Machinery, name: str | None = None, *, save: bool = False) -> Commit:
        if machinery.committer.last is None:
            newest = max(machinery.recovery.election().numbers(), default=0)
            if newest > 0:
                raise StateError(
                    f"commit {newest} of an earlier run is in memory or on disk, and a commit now would bury it. "
                    "Call sync() first to go on from it, or give Checkpoints another directory."
                )
            self._claim_directory(machinery)
        return machinery.committer.commit(name, save=save)

    def _claim_directory(self, machinery: _Machinery) -> None:
        if machinery.saver is not None:
            user = _directory_users.setdefault(self._directory, self)
            if user._title != self._title:
                raise UsageError(
                    f"{user._title} already writes to {machinery.saver.directory}, and the two would replace each "
                    f"other's checkpoints. Give {self._title} a directory of its own."
                )

    def _log_recovery(self, machinery: _Machinery, report: SyncReport, seconds: float) -> None:
        cause = os.environ.get("DUALPLANE_RESTART_CAUSE")
        if not cause and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0":
            cause = "torchrun restarted the workers"
        last = machinery.committer.last
        if last is not None and last.world_size != self._ctx.world_size:
            cause = "; ".join(
                filter(None, [cause, f"the job went from {last.world_size} to {self._ctx.world_size} ranks"])
            )
        with contextlib.suppress(KeyError, ValueError):  # The time counts from the failure, where that is known.
            seconds = max(seconds, time.time() - float(os.environ["DUALPLANE_RESTART_TIME"]))
        if cause or report.source != "fresh":
            origin = "a fresh start" if report.source == "fresh" else machinery.recovery.origin
            _log.log(
                logging.WARNING if cause else logging.INFO,
                "Recovered commit %d from %s in %.3f s. Cause: %s",
                *(report.commits, origin, seconds, cause or "a new launch"),
            )

    def _close(self, error: BaseException | None) -> None:
        if os.getpid() != self._pid:
            return
        # A lone process that fails has no one to restart it, and its next context is a new job.
        is_over = (error is None and not _is_failing()) or (self._ctx.world_size == 1 and lifetime.is_unlaunched())
        if not is_over:
            _serials_in_use[self._key].discard(self._serial)
        if self._machinery is None:
            return
        team, committer, _, saver = self._machinery
        self._commits_at_close, self._machinery = self.commits, None  # It maps the slots, which would keep their pages.
        if _directory_users.get(self._directory) is self:
            del _directory_users[self._directory]
        dropped = committer.close(healthy=error is None)
        failure = saver.close(error.ranks if isinstance(error, PeerLostError) else ()) if saver else None
        failure = failure or dropped
        if is_over and failure is None and not lifetime.is_supervised():
            team.memory.leave(team.attempt, team.rank, len(team.host))
        elif lifetime.is_unlaunched():
            team.memory.abandon()
        team.memory.close()
        if failure is not None and error is None:
            raise StateError(failure, [team.rank])
        if failure is not None:
            _log.error("The last commit is not on disk: %s", failure)


def _is_failing() -> bool:
    """A `finally` may close the context with no word of the exception that led there."""
    error = sys.exc_info()[1]
    return error is not None and not (isinstance(error, SystemExit) and not error.code)


def _check_name(name: object) -> None:
    if name is None:
        return
    if (
        not isinstance(name, str)
        or not name
        or name.startswith(".")
        or {"/", "\0"} & set(name)
        or ROTATING.fullmatch(name)
    ):
        raise UsageError(
            f"{name!r} cannot name a checkpoint. Give a folder's name with no '/', no leading '.', "
            "and unlike the rotating ones' commit-<8 digits>."
        )
