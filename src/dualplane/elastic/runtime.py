"""A State's life: opening its memory and directory at the first call, and letting them go without losing a commit."""

from __future__ import annotations

import atexit
import contextlib
import functools
import logging
import math
import os
import secrets
import sys
import threading
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from dualplane import _torch
from dualplane.context import CommContext, communicator_of
from dualplane.elastic import probe, progress
from dualplane.elastic.commit.committer import Committer
from dualplane.elastic.commit.group import StateGroup, require_same, run_on_all_ranks, wait_on_all_ranks
from dualplane.elastic.commit.history import History
from dualplane.elastic.commit.memory.host_memory import HostMemory
from dualplane.elastic.commit.saving import rescue, signals
from dualplane.elastic.commit.saving.saver import Saver
from dualplane.elastic.disk.checkpoints import CheckpointSettings
from dualplane.elastic.identity import Identity
from dualplane.elastic.items.inventory import Inventory, ShareAttributes
from dualplane.elastic.restore.recovery import Recovery
from dualplane.elastic.snapshot import Commit, SyncReport
from dualplane.elastic.storage import url
from dualplane.elastic.storage.url import Location
from dualplane.errors import StateError, UsageError, ignoring
from dualplane.system import lifetime
from dualplane.world.nccl_groups import heed_deterministic_mode

_log = logging.getLogger("dualplane")

_DROPPED = "the last commit was dropped, since its GPU work failed or did not finish. The one before it is kept."

_open_runtimes: list[Runtime] = []
_known_folders: set[Path] = set()  # The memory of every State that this process has opened.
_abandoned: set[Path] = set()  # Memory that this process's next context may want, and that it releases at exit.
os.register_at_fork(after_in_child=_open_runtimes.clear)
os.register_at_fork(after_in_child=_abandoned.clear)


class Runtime:
    """All that a State holds besides its items. It outlives a State that the program drops, until that is written."""

    def __init__(
        self,
        ctx: CommContext,
        inventory: Inventory,
        title: str,
        settings: CheckpointSettings | None,
        *,
        replicate_shards: bool,
    ) -> None:
        self.history = History()
        self.title = title
        self.directory = str(url.real(settings.directory)) if settings else ""
        self.is_finished = False
        self._ctx = ctx
        self._monitor = communicator_of(ctx).monitor
        self._inventory = inventory
        self._settings = settings
        self._replicate_shards = replicate_shards
        self._identity = Identity(title, self.directory, ctx.world_size)
        self._pid = os.getpid()
        self._committer: Committer | None = None  # While it is open.
        self._group: StateGroup | None = None  # For as long as this rank has a share in the memory.
        self._is_ready = False
        self._is_replaced = False
        self._is_syncing = False
        self._previewed: Recovery | None = None  # The next sync's, which has already found its commit.
        self._may_rename = False  # Whether it may take the directory over from a State with other items.

    @property
    def committer(self) -> Committer | None:
        """None unless the State is open."""
        return self._committer

    @property
    def saver(self) -> Saver | None:
        """None unless the State is open and has checkpoints."""
        return self._committer.saver if self._committer else None

    @property
    def home(self) -> Path | None:
        """Where a small file lasts as long as the commits do: their directory on a disk, or else this host's memory."""
        if self._settings and isinstance(self._settings.directory, Path):
            return Path(self.directory)
        return self._group.memory.folder if self._group else None

    def commit(self, name: str | None = None, *, save: bool = False) -> Commit:
        committer = self._open()
        if self.history.last is None:
            Recovery(committer).begin_without_sync()
            self._announce(committer)
        if committer.saver is not None:
            committer.saver.require_writable()
        commit = committer.commit(name, save=save)
        self._inventory.end_set_up()
        if committer.pause is not None and committer.board is not None and not save:
            committer.hand_over(committer.pause.leaving)
            committer.board.pause(committer.pause)
        return commit

    def save(self, name: str | None) -> Location:
        committer = self._open()
        if committer.saver is None:
            raise UsageError("save() needs somewhere to write: give State checkpoints=dp.Checkpoints(directory)")
        if name is not None and not url.can_name(committer.saver.directory / name):
            raise UsageError(f"{name!r} cannot name a checkpoint in a URL. Leave out '?', '@' and '::'.")
        commit = self.commit(name, save=True)
        committer.await_last_commit()
        return committer.saver.wait_for_checkpoint(commit)

    def preview(self, name: str) -> Any:
        """Read a plain item ahead of the first sync. Until then, the others may be stand-ins for what it shapes."""
        self._is_syncing = True
        self._previewed = Recovery(self._open())
        self._inventory.reopen()
        return self._previewed.preview(name)

    def share_attributes(self, name: str, share: ShareAttributes) -> None:
        """Say what becomes of an item's changed attributes at another world size."""
        self._inventory.share_attributes[name] = share

    def sync(self, start_from: Location | None, *, strict: bool) -> SyncReport:
        start = time.perf_counter()
        self._is_syncing = True
        self._may_rename = not strict
        committer = self._open()
        is_first = self.history.last is None
        if start_from is not None:
            start_from = probe.redirect(start_from)
            self._write_source(str(url.real(start_from)))
        recovery = self._previewed or Recovery(committer)
        if self._previewed is not None:
            self._previewed = None
            run_on_all_ranks(self._ctx, lambda: self._inventory.begin(is_sync=True))
        report = recovery.sync(start_from, strict=strict)
        self._announce(committer)
        if is_first and self._ctx.rank == 0:
            self._log_recovery(committer.group, report, recovery.origin, time.perf_counter() - start)
        return report

    def rollback(self, keep: Collection[str]) -> None:
        Recovery(self._open()).rollback(keep)

    @_torch.not_compiled
    def mark_finished(self) -> None:
        """The program has dropped the State. This may run anywhere, so the writing is left to the next one to open."""
        self.is_finished = True
        self._inventory.clear()

    def close(self, error: BaseException | None) -> None:
        """At the context's close: write the last commit, and free the memory unless a restart may want it."""
        if os.getpid() != self._pid:
            return
        has_failed = error is not None or _is_failing() or self._monitor.was_raised
        board = self._committer.board if self._committer else None
        is_cut_short = has_failed or (board is not None and board.is_ending_scripts())  # A handler may exit with 0.
        may_return = is_cut_short and not self._is_alone()
        if may_return:
            self._identity.hand_on(self._group.memory.folder.name if self._group and self.history.last else None)
        failure = self._shut_down(is_healthy=error is None, has_failed=has_failed)
        if failure is None and not may_return and not lifetime.is_supervised():
            if self._leave():
                failure = self._rescue_leftovers()
        elif not (failure and self.directory) and self._group is not None and lifetime.is_unlaunched():
            _abandon(self._group.memory.folder)
        if failure is not None and error is None:
            raise StateError(failure, [self._ctx.rank])
        if failure is not None:
            _log.error("%s", failure[0].upper() + failure[1:])

    # Opening

    def _open(self) -> Committer:
        if self._is_replaced:
            raise UsageError(
                f"a later {self.title} has taken {self.directory} over, and the two would replace each other's "
                "checkpoints. To use both, give each a directory of its own."
            )
        if self._committer is None:
            heed_deterministic_mode()  # Training may go on to connect torch's default group, as FSDP does.
            self._retire_others()
            self._group = self._form_group()
            saver = Saver(self._settings, self._group, self.history) if self._settings else None
            if saver is not None:
                saver.start()
            self._committer = Committer(
                self._group, self._inventory, self.history, saver, replicate_shards=self._replicate_shards
            )
            if self._committer.board is not None:
                signals.add(_flush_nothing)
            _open_runtimes.append(self)
        if (status := communicator_of(self._ctx).status) is not None:
            status.count_commits = functools.partial(getattr, self.history, "number")
            status.count_lag = self._committer.mirror.lag
        if not self._is_ready:
            if self.saver is not None:
                self.saver.ownership.take()
            group = self._committer.group
            sweep = functools.partial(rescue.sweep, url.of_text(self.directory) if self.directory else None)
            group.run_aside(sweep if group.leads else lambda: None, math.inf)
            self._is_ready = True
        return self._committer

    def _announce(self, committer: Committer) -> None:
        """Tell the agent of a job that can resize that there are commits to wait for."""
        if committer.board is not None and committer.group.leads:
            committer.board.announce_state()

    def _retire_others(self) -> None:
        """Write and release the States that the program has dropped, and the one that this is a remake of."""
        retiring: list[Runtime] = []

        def begin() -> None:
            for other in _open_runtimes:
                if other.is_finished or self._replaces(other):
                    other.begin_retiring()
                    retiring.append(other)

        def are_written() -> bool:
            return all(other.saver.has_closed_writing() for other in retiring if other.saver)

        def finish() -> None:
            for other in retiring:
                other.finish_retiring()

        self._protect_finished()
        run_on_all_ranks(self._ctx, begin)
        wait_on_all_ranks(self._ctx, are_written, lambda: None)
        run_on_all_ranks(self._ctx, finish)

    def _protect_finished(self) -> None:
        """The last commit of a dropped State with no directory stays in memory, so it must outlive a host too."""
        dropped = [one.committer for one in _open_runtimes if one.is_finished and not one.directory]
        mirrors = {one.group.attempt: one.mirror for one in dropped if one and one.group.ctx is self._ctx}
        everywhere = self._ctx.all_gather(list(mirrors))  # Ranks may collect their garbage at different times.
        for attempt, mirror in mirrors.items():
            if all(attempt in own for own in everywhere):
                mirror.catch_up()

    def _write_source(self, path: str) -> None:
        """The run that this one starts from may be an earlier stage's, whose State is still open."""
        sources = [other for other in _open_runtimes if other is not self and other.directory == path]
        polls = [source.saver.write_last() for source in sources if source.saver]
        wait_on_all_ranks(self._ctx, lambda: all(is_over() for is_over in polls), lambda: None)

    def _replaces(self, other: Runtime) -> bool:
        if not self.directory or other.directory != self.directory:
            return False
        if other.title != self.title and other.history.last is not None and not self._may_rename:
            raise UsageError(
                f"{other.title} already writes to {self.directory}, and the two would replace each other's "
                f"checkpoints. Give {self.title} a directory of its own."
            )
        return True

    def _form_group(self) -> StateGroup:
        ctx = self._ctx
        settings = self._settings
        launch = lifetime.current_launch()
        summary = f"every={settings.every}, keep={settings.keep}" if settings else "no checkpoints"
        if not self._replicate_shards:
            summary += ", replicate_shards=False"

        def introduce() -> tuple[str, str, str, str | None]:
            self._inventory.begin(is_sync=self._is_syncing)
            inherited = None if self._is_alone() else self._identity.inherited_name(self._inventory)
            return summary, secrets.token_hex(8), launch, inherited

        summaries, attempts, launches, inherited = zip(*run_on_all_ranks(ctx, introduce), strict=True)
        require_same(summaries, "State's checkpoints and options", "Give every rank the same settings.")
        name = inherited[ctx.rank] or next(filter(None, inherited), self._identity.own_name())
        group = StateGroup(ctx, attempts[0], set(launches), HostMemory(lifetime.folder_of(launch) / name))
        group.join_memory(launch)
        _abandoned.discard(group.memory.folder)
        _known_folders.add(group.memory.folder)
        if self._identity.serial == 1 and group.rank == 0 and not lifetime.is_unlaunched():
            _log.warning(
                "This is the job's second %s without checkpoints, so only their order tells them apart: a restart "
                "that skips a finished one hands its commit to the next. Give each a checkpoint directory of its own, "
                "or make all of them again after a restart.",
                self.title,
            )
        return group

    def _log_recovery(self, group: StateGroup, report: SyncReport, origin: str, seconds: float) -> None:
        cause = os.environ.get("DUALPLANE_RESTART_CAUSE")
        if not cause and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0":
            cause = "torchrun restarted the workers"
        folders = lifetime.state_folders(group.memory.folder.parent)
        if cause and report.source == "fresh" and len(folders) > len(_known_folders) == 1:
            _log.warning("This start is fresh, though an earlier one made commits. %s", progress.KEEP_THE_DIRECTORY)
        last = self.history.last
        if last is not None and last.world_size != self._ctx.world_size:
            resize = f"the job went from {last.world_size} to {self._ctx.world_size} ranks"
            cause = f"{cause}; {resize}" if cause else resize
        with ignoring(KeyError, ValueError):  # The time counts from the failure, where that is known.
            seconds = max(seconds, time.time() - float(os.environ["DUALPLANE_RESTART_TIME"]))
        if cause or report.source != "fresh":
            _log.log(
                logging.WARNING if cause else logging.INFO,
                "Recovered commit %d from %s in %.3f s. Cause: %s",
                *(report.commits, origin, seconds, cause or "a new launch"),
            )

    # Closing

    def begin_retiring(self) -> None:
        """Make way for a later State: take no more calls, and start to write the last commit."""
        if self._committer is None or self._is_replaced:
            return
        self._committer.close(is_healthy=True)
        self._is_replaced = True
        if self.saver is not None:
            self.saver.begin_closing(respects_deletion=True)
        elif self.history.agreed is not None:
            self._committer.group.memory.drop_older(min((self.history.agreed, *self._committer.mirror.kept)))

    def finish_retiring(self) -> None:
        """Without a directory, the last commit stays in memory, for a restart that makes this State again."""
        if (failure := self._shut_down(is_healthy=True, has_failed=False)) is not None:
            self._group = None
            raise StateError(failure)
        if self.directory or self._is_alone():
            self._leave()

    def _shut_down(self, *, is_healthy: bool, has_failed: bool) -> str | None:
        """Write the last commit, and end the threads and mappings. Returns why the commit is not safe."""
        committer = self._committer
        if committer is None:
            return None
        self._committer = None
        _open_runtimes.remove(self)
        signals.remove(_flush_nothing)
        if (status := communicator_of(self._ctx).status) is not None and status.count_lag == committer.mirror.lag:
            status.count_lag = None
        with contextlib.closing(committer.group.memory):
            if not self._is_replaced:  # Otherwise `begin_retiring` has closed it.
                committer.close(is_healthy=is_healthy)
            has_heard = not is_healthy or self._monitor.was_raised  # The program has met the fault that dropped it.
            dropped = None if has_heard or self.history.is_sealed_here else _DROPPED
            if (saver := committer.saver) is None:
                return dropped
            is_awaited = lifetime.is_restarted_warm() or committer.pause is not None
            if is_healthy or not is_awaited:  # A write would only hold the restart up.
                saver.begin_closing(has_failed=has_failed or self._monitor.fault is not None)
            return saver.close() or dropped

    def _leave(self) -> bool:
        """Give up this rank's share in the memory. The host's last rank to do so frees it, and returns True."""
        group = self._group
        self._group = None
        if group is None or not group.memory.leave(group.attempt, group.rank, len(group.host)):
            return False
        if not rescue.free_if_written(group.memory.folder):
            _abandon(group.memory.folder)  # Another host is still to write it, and may yet be lost.
        return True

    def _rescue_leftovers(self) -> str | None:
        """Write the States that an earlier start had finished, and that this one has had no cause to open."""
        for folder in lifetime.state_folders(lifetime.folder_of(lifetime.current_launch())):
            if folder not in _known_folders and HostMemory(folder).run is not None:
                try:
                    rescue.rescue(folder)
                except StateError as error:
                    return str(error)
        return None

    def _is_alone(self) -> bool:
        """A lone process that fails has no one to restart it, and its next context is a new job."""
        return self._ctx.world_size == 1 and lifetime.is_unlaunched()


def _flush_nothing() -> Callable[[], None]:
    """Even with no checkpoint to write, a SIGTERM to the whole host must leave the worker time to hand over."""
    return lambda: None


def _is_failing() -> bool:
    """A `finally` may close the context with no word of the exception that led there."""
    error = sys.exc_info()[1]
    return error is not None and not (isinstance(error, SystemExit) and not error.code)


def _abandon(folder: Path) -> None:
    _abandoned.add(folder)
    if not threading.main_thread().is_alive():
        _release_abandoned()


@atexit.register
def _release_abandoned() -> None:
    """Ranks with no launcher each have their own memory, so the sweep brings in the shards of those that died."""
    if not _abandoned:
        return
    while _abandoned:
        try:
            rescue.rescue(_abandoned.pop())
        except StateError as error:
            _log.error("Memory is kept, since %s", error)
    with ignoring(RuntimeError):  # Early Python 3.12 starts no thread at exit.
        rescue.sweep()
