"""Commits that their workers have left in memory: whoever frees one writes it to its run's directory first."""

import contextlib
import dataclasses
import functools
import logging
import os
import shutil
import socket
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from dualplane.elastic import probe
from dualplane.elastic.commit.memory import segments
from dualplane.elastic.commit.memory.host_memory import HostMemory, free_if
from dualplane.elastic.commit.memory.slots import Destination, Sealed, destination_of
from dualplane.elastic.commit.saving.writer import CheckpointWriter, explain, is_superseded
from dualplane.elastic.disk.directory import locate, read_run
from dualplane.elastic.disk.lease import HeldError, Lease
from dualplane.elastic.storage import files, url
from dualplane.elastic.storage.requests import StoreError
from dualplane.elastic.storage.thread import POLL_SECONDS, DiskThread, note_progress
from dualplane.elastic.storage.url import Location, Url
from dualplane.errors import StateError, ignoring
from dualplane.system import lifetime

_log = logging.getLogger("dualplane")

_SWEEP_TIMEOUT = 5.0  # Another job's directory may be on a dead server, which is no reason for this job to wait.
_RELEASE_TIMEOUT = 60.0
_UNSEEN_SECONDS = 24 * 3600  # For how long a commit is kept whose directory is on a volume that is not mounted here.


class _KeptError(StateError):
    """The error for a commit that stays in memory, since it could not be written."""


def release(launch: str, *, keep: bool = False) -> list[str]:
    """Write a launch's commits, and free its memory on this host unless it is to `keep` it. Returns the failures."""
    folder = lifetime.folder_of(launch)
    jobs = [functools.partial(rescue, state, keep=keep) for state in lifetime.state_folders(folder)]
    failures = _run_on_disk_thread(jobs, _RELEASE_TIMEOUT)
    _remove_if_unused(folder)
    return failures


def release_own(*, keep: bool = False) -> list[str]:
    """`release` the launches of which this process is the agent."""
    return [failure for launch in lifetime.own_launches() for failure in release(launch.name, keep=keep)]


def discard_own() -> None:
    """Free them unwritten: the job has gone on from their commits on other hosts."""
    for launch in lifetime.own_launches():
        for folder in lifetime.state_folders(launch.folder):
            free_if(folder, lambda: True)


def sweep(directory: Location | None = None) -> None:
    """Release this user's launches that are over. `directory` is that of the State that is starting, if any."""
    if probe.is_on():  # That would write to real jobs' directories.
        return
    over = [launch for launch in lifetime.launches() if launch.is_over()]
    states = [state for launch in over for state in lifetime.state_folders(launch.folder)]
    states.sort(key=lambda state: HostMemory(state).binding[1])  # The lowest rank's replicas win.
    jobs = [functools.partial(rescue, state, beside=directory) for state in states]
    for failure in _run_on_disk_thread(jobs, _SWEEP_TIMEOUT):
        _log.warning("An earlier job's memory is kept: %s", failure)
    for launch in over:
        _remove_if_unused(launch.folder)
    segments.remove_orphans()


def orphans_of(run: str, members: Collection[str]) -> list[tuple[int, Path]]:
    """The memory that a run has on this host outside the `members` launches, by the lowest rank that used each."""
    others = (launch for launch in lifetime.launches() if launch.name not in members)
    bindings = {folder: HostMemory(folder).binding for one in others for folder in lifetime.state_folders(one.folder)}
    return sorted((rank, folder) for folder, (found, rank) in bindings.items() if found == run)


def newest_left_for(directory: Location) -> int:
    """The number of the newest commit that a dead job has left unwritten on this host for a directory, or 0."""
    numbers = [0]
    with ignoring(OSError, StateError):
        run = read_run(directory)
        alive = [launch.name for launch in lifetime.launches() if not launch.is_over()]
        for _, folder in orphans_of(run.id, alive) if run else ():
            unwritten = HostMemory(folder).unwritten()
            numbers += [commit.number for commit in unwritten if not is_superseded(directory, commit)]
    return max(numbers)


def adopt(directory: Location, run: str, members: Collection[str], require_owner: Callable[[], None]) -> None:
    """For the job that holds a directory: write the run's orphaned commits, for a sweep to free. Raises StateError.

    Their holder is gone, so they can no longer change, even if some of its ranks linger.
    """
    for _, folder in orphans_of(run, members):
        with _explaining_failure(folder, directory):
            memory = HostMemory(folder)
            sealed = memory.unwritten(with_mirrors=True)
            destination = _destination_of(sealed)
            original = _original_of(destination, run, directory) if destination else None
            if original is None or _is_same(original, directory):  # Otherwise this is a copy, and they are not its own.
                _write_unless_superseded(CheckpointWriter(memory, directory, run, require_owner), sealed)
            if original is None and sealed:  # It has been moved here, and no sweep could tell that they are written.
                free_if(folder, lambda: True)


def rescue(folder: Path, *, keep: bool = False, beside: Location | None = None) -> None:
    """Write the commit in a State's folder, and free that unless told to `keep` it. Raises StateError, and keeps it."""
    with _explaining_failure(folder, "its directory"):
        free_if(folder, lambda: _may_free(HostMemory(folder), beside, may_write=True) and not keep)


def free_if_written(folder: Path) -> bool:
    """Free a State's folder if no commit in it is still to be written. Returns whether it is gone."""
    with ignoring(OSError, StateError):
        free_if(folder, lambda: _may_free(HostMemory(folder), None, may_write=False))
    return not folder.exists()


def write_under_own_lease(writer: CheckpointWriter, sealed: Sealed, job: str) -> None:
    """Write commits under a lease of one's own. Raises HeldError if another job than `job` is alive to hold that."""
    if is_superseded(writer.directory, next(iter(sealed))):
        return
    lease = Lease(writer.directory, job, is_rescue=True)
    lease.acquire()
    try:
        _write_unless_superseded(dataclasses.replace(writer, require_owner=lease.require_no_successor), sealed)
    finally:
        lease.release()


def _may_free(memory: HostMemory, beside: Location | None, may_write: bool) -> bool:
    """The one test of whether memory may be freed: it is on disk, has been overtaken, or has no run to go to."""
    run = memory.run
    sealed = memory.unwritten(with_mirrors=True) if run is not None else {}
    destination = _destination_of(sealed)
    if run is None or destination is None:
        return True
    recorded = url.of_text(os.fsdecode(destination.directory))
    note_progress(recorded)
    with _explaining_failure(memory.folder, recorded):
        is_expired = lifetime.idle_seconds(memory.folder) > _UNSEEN_SECONDS
        if (directory := _find(recorded, run, destination, is_expired)) is None:
            is_here = recorded == beside and destination.host == socket.gethostname()
            is_dropped = is_here or is_expired or files.volume_of(recorded) == destination.volume
            if is_dropped and may_write:
                _log.warning("Commit %d is dropped, since its run in %s is gone.", next(iter(sealed)).number, recorded)
            return is_dropped
        if not may_write:
            return is_superseded(directory, next(iter(sealed)))
        try:
            write_under_own_lease(CheckpointWriter(memory, directory, run, lambda: None), sealed, destination.job)
        except HeldError:
            return False  # Its successor's first checkpoint will supersede it.
    return True


def _find(recorded: Location, run: str, destination: Destination, is_expired: bool) -> Location | None:
    """A commit's directory. Raises StateError if its store is out of sight, unless the wait for that `is_expired`."""
    try:
        if _is_on_another_server(recorded, destination):
            raise StoreError("this process has another endpoint or profile for that URL than the job had")
        return locate(recorded, run, destination.inode)
    except StoreError:
        if not is_expired:
            raise
    return None


def _original_of(destination: Destination, run: str, directory: Location) -> Location | None:
    """Where the run of a commit is, which has also been found in `directory`. None if it has been moved from there."""
    recorded = url.of_text(os.fsdecode(destination.directory))
    if _is_on_another_server(recorded, destination):
        return None if recorded == directory else recorded
    return locate(recorded, run, destination.inode)


def _is_on_another_server(recorded: Location, destination: Destination) -> bool:
    return isinstance(recorded, Url) and files.volume_of(recorded) != destination.volume


def _is_same(one: Location, other: Location) -> bool:
    return one.samefile(other) if isinstance(one, Path) and isinstance(other, Path) else one == other


def _write_unless_superseded(writer: CheckpointWriter, sealed: Sealed) -> None:
    """Shards are only whole together, and other hosts may lack the newest commit's. Then the one before is needed."""
    for commit, slots in sealed.items():
        try:
            if is_superseded(writer.directory, commit) or writer.write_sealed(slots):
                return
        except (OSError, StateError) as error:
            if isinstance(error, StoreError) or not is_superseded(writer.directory, commit):
                raise
            return _log.warning("Commit %d is on disk, but not as %r: %s", commit.number, commit.name, explain(error))


def _destination_of(sealed: Sealed) -> Destination | None:
    return next(map(destination_of, sealed.values()), None)


@contextlib.contextmanager
def _explaining_failure(folder: Path, directory: Location | str) -> Iterator[None]:
    try:
        yield
    except _KeptError:
        raise
    except (OSError, StateError) as error:
        raise _KeptError(
            f"the last commit could not be written to {directory}: {explain(error)}. It is still in {folder}: "
            f"mend that, and run the job again on {socket.gethostname()} to go on from it."
        ) from error


def _run_on_disk_thread(jobs: Sequence[Callable[[], None]], timeout: float) -> list[str]:
    """Run jobs in turn, each on a thread that may get stuck on a disk. Returns their failures."""
    failures = []
    for job in jobs:
        thread = DiskThread("rescue")
        try:
            thread.wait(thread.submit(job), timeout)
        except StateError as error:
            failures.append(str(error))
        thread.close(POLL_SECONDS)
    return failures


def _remove_if_unused(launch_folder: Path) -> None:
    if not lifetime.state_folders(launch_folder):
        shutil.rmtree(launch_folder, ignore_errors=True)
