"""Commits that their workers have left in memory: whoever frees one writes it to its run's directory first."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import shutil
import socket
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from dualplane.elastic import lifetime
from dualplane.elastic.commit import segments
from dualplane.elastic.commit.memory import HostMemory, free, seized
from dualplane.elastic.commit.slots import Destination, Seal, Slot, destination_of
from dualplane.elastic.commit.writing import Writer, explain, volume_of
from dualplane.elastic.disk import directory as folders
from dualplane.elastic.disk.lease import HeldError, Lease
from dualplane.elastic.disk.runs import has_run
from dualplane.elastic.snapshot import Commit
from dualplane.elastic.worker import StallError, Worker, note_progress
from dualplane.errors import StateError

_log = logging.getLogger("dualplane")

SWEEP_PATIENCE = 5.0  # Another job's directory may be on a dead server, which is no reason for this job to wait.
RELEASE_PATIENCE = 60.0
_UNSEEN_SECONDS = 24 * 3600  # For how long a commit is kept whose directory is on a volume that is not mounted here.

_Sealed = dict[Commit, list[tuple[Slot, Seal]]]


def release(launch: str, *, keep: bool = False) -> list[str]:
    """Write a launch's commits, and free its memory on this host unless it is to `keep` it. Returns the failures."""
    failures: list[str] = []
    folder = lifetime.folder_of(launch)
    if states := lifetime.state_folders(folder):
        failures += _aside([functools.partial(rescue, state, keep=keep) for state in states], RELEASE_PATIENCE)
    _remove_if_unused(folder)
    return failures


def sweep(directory: Path | None = None) -> None:
    """Release this user's launches that are over. `directory` is that of the State that is starting, if any."""
    over = [launch for launch in lifetime.launches() if launch.is_over()]
    states = [state for launch in over for state in lifetime.state_folders(launch.folder)]
    jobs = [functools.partial(rescue, state, beside=directory) for state in states]
    for failure in _aside(jobs, SWEEP_PATIENCE) if jobs else ():
        _log.warning("An earlier job's memory is kept: %s", failure)
    for launch in over:
        _remove_if_unused(launch.folder)
    segments.remove_orphans()


def adopt(directory: Path, run: str, members: Collection[str]) -> None:
    """For the job that holds a directory: write what other launches of its run have left on this host.

    `members` are the job's own launches, whose commits stay in memory for the election. Raises StateError.
    """
    for launch in lifetime.launches():
        for folder in lifetime.state_folders(launch.folder) if launch.name not in members else ():
            memory = HostMemory(folder)
            if memory.run == run:
                with seized(folder, wait=True) as is_seized, _naming(memory, directory):
                    sealed = memory.unwritten() if is_seized else {}
                    _write_unless_superseded(Writer(memory, directory, run), sealed)
                    # Unless it is a copy of this directory that is still to get them.
                    original = _directory_of(sealed)
                    is_owed = original is not None and original != directory and has_run(original, run)
                    if is_seized and not is_owed and (not launch.is_local or launch.is_over()):
                        free(folder)


def rescue(folder: Path, *, keep: bool = False, beside: Path | None = None) -> None:
    """Write the commit in a State's folder, and free that unless told to `keep` it. Raises StateError, and keeps it."""
    with seized(folder, wait=False) as is_seized:
        memory = HostMemory(folder)
        if is_seized and _write_to_own_directory(memory, beside) and not keep:
            free(folder)


def stand_in(writer: Writer, sealed: _Sealed, job: str) -> None:
    """Write commits under a lease of one's own. Raises HeldError if another job than `job` is alive to hold that."""
    if not sealed or _is_superseded(writer.directory, next(iter(sealed))):
        return
    with contextlib.ExitStack() as stack:
        lease = Lease(writer.directory, job, is_rescue=True)
        lease.acquire()
        stack.callback(lease.release)
        _write_unless_superseded(writer, sealed)


def _write_to_own_directory(memory: HostMemory, beside: Path | None) -> bool:
    """Returns whether the memory is no longer needed."""
    run = memory.run
    sealed = memory.unwritten() if run is not None else {}
    destination = _destination_of(sealed)
    if run is None or destination is None:
        return True
    directory = Path(os.fsdecode(destination.directory))
    note_progress(directory)
    with _naming(memory, directory):
        if not has_run(directory, run):
            is_here = directory == beside and destination.host == socket.gethostname()
            was_deleted = is_here or volume_of(directory) == destination.volume
            return was_deleted or lifetime.idle_seconds(memory.folder) > _UNSEEN_SECONDS
        try:
            stand_in(Writer(memory, directory, run), sealed, destination.job)
        except HeldError:
            return False  # Its successor's first checkpoint will supersede it.
    return True


def _write_unless_superseded(writer: Writer, sealed: _Sealed) -> None:
    """Shards are only whole together, and other hosts may lack the newest commit's. Then the one before is needed."""
    for commit, slots in sealed.items():
        if _is_superseded(writer.directory, commit) or writer.write_sealed(slots):
            return


def _is_superseded(directory: Path, commit: Commit) -> bool:
    """Numbers do not tell: the run may since have gone on elsewhere from an older checkpoint."""
    saved = map(folders.commit_in, folders.rotating(directory).values())
    return any(found is not None and found.time >= commit.time for found in saved)


def _destination_of(sealed: _Sealed) -> Destination | None:
    return next(map(destination_of, sealed.values()), None)


def _directory_of(sealed: _Sealed) -> Path | None:
    destination = _destination_of(sealed)
    return Path(os.fsdecode(destination.directory)) if destination else None


@contextlib.contextmanager
def _naming(memory: HostMemory, directory: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, StateError) as error:
        number = max((commit.number for commit in memory.sealed()), default=0)
        raise StateError(
            f"commit {number} could not be written to {directory}: {explain(error)}. It is still in {memory.folder}: "
            f"mend that, and run the job again on {socket.gethostname()} to go on from it."
        ) from error


def _aside(jobs: Sequence[Callable[[], None]], patience: float) -> list[str]:
    """Run jobs in turn on a thread that may get stuck on a disk. Returns their failures."""
    failures = []
    worker = Worker("rescue")
    for job in jobs:
        try:
            worker.wait(worker.submit(job), patience)
        except StateError as error:
            failures.append(str(error))
            if isinstance(error, StallError):
                worker.close(patience=0)
                worker = Worker("rescue")
    worker.close()
    return failures


def _remove_if_unused(launch_folder: Path) -> None:
    if not lifetime.state_folders(launch_folder):
        shutil.rmtree(launch_folder, ignore_errors=True)
