"""A job's ownership of its checkpoint directory: the lease, the run id, and what earlier launches have left for it."""

import contextlib
import functools
import os
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from dualplane.elastic.commit.group import StateGroup
from dualplane.elastic.commit.memory.slots import Destination
from dualplane.elastic.commit.saving import rescue
from dualplane.elastic.commit.saving.writer import explain, is_superseded
from dualplane.elastic.disk import directory as folders
from dualplane.elastic.disk import publishing
from dualplane.elastic.disk.lease import HeldError, Lease
from dualplane.elastic.snapshot import Commit
from dualplane.elastic.storage import files, url
from dualplane.elastic.storage.requests import StoreError
from dualplane.elastic.storage.thread import DiskThread, note_progress
from dualplane.elastic.storage.url import Location, Url
from dualplane.errors import StateError
from dualplane.system import lifetime

T = TypeVar("T")


class DirectoryOwnership:
    """One rank's part in its job's hold on a directory. Of the ranks that share that, the lowest has the lease.

    `take`, `establish_run` and `run_on_disk` are collective. The other calls are local, and run on the disk's thread.
    """

    def __init__(self, group: StateGroup, directory: Location, keep: int, thread: DiskThread) -> None:
        self.directory = directory
        self.run: folders.RunInfo | None = None
        self.destination: Destination | None = None  # What this job's commits say of where they belong.
        self.is_writable = False  # As all ranks know.
        self.is_released = False
        self._group = group
        self._keep = keep
        self._thread = thread
        self._lease = Lease(directory, group.attempt)

    def take(self) -> None:
        """Take the lease, and write what dead launches of the run have left in memory, for the election to find."""
        group = self._group
        group.find_sharers(self.directory)
        if isinstance(self.directory, Url):  # Every rank may have to write, with its own credentials.
            self.run_on_disk(self._try_listing)
        run = self.run_on_disk(self._try_to_acquire)[group.holder]
        orphans = self.run_on_disk(lambda: self._sort_out_memory(run) if group.leads else None)
        # Hosts take turns, since they would write the same file. The one that had the lowest rank goes first.
        for _, rank in sorted((orphan, rank) for rank, orphan in enumerate(orphans) if orphan is not None):
            adopt = functools.partial(
                rescue.adopt, self.directory, run or "", group.launches, self.require_no_successor
            )
            self.run_on_disk(adopt if rank == group.rank else lambda: None)

    def establish_run(self) -> None:
        """Give the directory a run id. If it cannot be written, that is no obstacle until the first commit."""
        group = self._group
        outcomes = self.run_on_disk(self._try_to_establish)
        self.is_writable = all(is_writable for _, is_writable in outcomes)
        run_json, _ = outcomes[group.holder]
        if run_json is None:
            return
        run = folders.RunInfo.model_validate_json(run_json)
        real = url.real(self.directory)  # A link may point elsewhere by the time that this is read.
        self.destination = Destination(
            directory=os.fsencode(str(real)),
            keep=self._keep,
            ranks=group.directory,
            job=group.attempt,
            host=socket.gethostname(),
            inode=run.inode,
            volume=files.volume_of(real),
        )
        self.run = run
        if group.leads:
            group.memory.bind(run.id, group.rank)

    def prepare_to_write(self) -> folders.RunInfo:
        """The job's run, if it is still the job's. A deleted directory is made again. Raises StateError or OSError."""
        note_progress(self.directory)
        found = self._establish() if self._group.is_holder else folders.read_run(self.directory)
        self.run = self.run or found
        if self.run is None:
            raise StateError("the job could not give the directory a run id")
        if found is not None:
            if found.id != self.run.id:
                raise HeldError("the directory was emptied, and another run has started in it")
            self._lease.require_no_successor()
        return self.run

    def require_no_successor(self) -> None:
        """Raises HeldError."""
        self._lease.require_no_successor()

    def is_overtaken(self, commit: Commit) -> bool:
        """Whether the job's claims are gone and a later commit is there, as when a successor has come and gone."""
        with contextlib.suppress(FileNotFoundError):
            return not self._lease.is_held_by_job() and is_superseded(self.directory, commit, by_itself=False)
        return False

    @contextlib.contextmanager
    def sharing_lease(self) -> Iterator[None]:
        """Keep a successor away while this rank writes, though the holder may be dead or done."""
        with contextlib.ExitStack() as stack:
            if not self._group.is_holder:
                self.prepare_to_write()
                lease = Lease(self.directory, self._group.attempt)
                lease.share()
                stack.callback(lease.release)
            yield

    def follow_rename(self) -> None:
        if self.run is not None and (found := folders.locate(self.directory, self.run.id, self.run.inode)) is not None:
            self.directory = found
            self._lease.follow(found)

    def is_deleted(self) -> bool:
        """Whether the directory has been deleted or emptied since the job took it."""
        return self.run is not None and not folders.has_run(self.directory, self.run.id)

    def release(self) -> None:
        self.is_released = True
        self._lease.release()

    def run_on_disk(self, work: Callable[[], T]) -> list[T]:
        return self._group.run_aside(work, self._group.timeout, self._thread)

    def _acquire(self) -> None:
        """Take the lease. Raises StateError or OSError."""
        note_progress(self.directory)
        if not self._lease.is_acquired and folders.is_checkpoint(self.directory):
            raise StateError(
                f"{self.directory} is one checkpoint, not a directory of them. To go on with its run, give Checkpoints "
                f"{self.directory.parent}. To start a new run from it, give another directory and sync(start_from=)."
            )
        if self.is_released:
            raise StateError("the job has let the directory go")
        try:
            files.make_folder(self.directory)
        except FileExistsError as error:
            raise OSError(error.errno, "it is a file, or a link to nothing", error.filename) from None
        if not self._lease.is_acquired:
            self._lease.acquire()
            publishing.abort_uploads(self.directory)

    def _try_listing(self) -> None:
        note_progress(self.directory)
        files.names(self.directory, folders.RUN_FILE)

    def _require_read_only(self, error: OSError | StoreError) -> None:
        """After a failed write. A store with nothing to read may be the wrong one, which must be no fresh start."""
        if isinstance(self.directory, Path):
            return
        if not (isinstance(error, StoreError) and error.is_denied and self.directory.is_dir()):
            why = "its bucket does not exist" if isinstance(error, FileNotFoundError) else explain(error)
            raise StateError(f"checkpoints cannot be written to {self.directory}: {why}.") from error

    def _try_to_acquire(self) -> str | None:
        """The id of the run that is there, if this rank is the holder."""
        if not self._group.is_holder:
            return None
        try:
            self._acquire()
        except (OSError, StoreError) as error:
            self._require_read_only(error)
        run = folders.read_run(self.directory)
        return run.id if run else None

    def _establish(self) -> folders.RunInfo:
        """Hold the directory, and give it a run id if it has none or is a copy. Raises StateError or OSError."""
        self._acquire()
        run = folders.read_run(self.directory)
        path = ascii(str(url.real(self.directory)))
        inode = files.inode_of(self.directory)
        is_copy = run is not None and self.run is None and run.path != path and run.inode != inode
        if run is None or is_copy:
            run = self.run or folders.RunInfo(id=self._group.attempt, created=time.time())
            run = run.model_copy(update={"path": path, "inode": inode})
            self._lease.put()
            files.replace(self.directory / folders.RUN_FILE, run.model_dump_json().encode(), durably=False)
        return run

    def _try_to_establish(self) -> tuple[str | None, bool]:
        """The directory's run if this rank holds it, and whether nothing is known against writing there."""
        is_writable = not self._group.memory.has_failed_write
        if not self._group.is_holder:
            return None, is_writable
        try:
            return self._establish().model_dump_json(), is_writable
        except (OSError, StoreError) as error:
            self._require_read_only(error)
            run = folders.read_run(self.directory)
            return run.model_dump_json() if run else None, False

    def _sort_out_memory(self, run: str | None) -> int | None:
        """Drop this launch's commits if they are not the run's. Returns the lowest rank of other launches' commits."""
        memory = self._group.memory
        if memory.run is not None and not lifetime.is_restart():
            for commit, slots in memory.sealed().items():
                if memory.run != run or is_superseded(self.directory, commit, by_itself=False):
                    for slot, _ in slots:
                        slot.unseal()
        elif run is not None and memory.run not in (None, run):
            raise StateError(f"{self.directory} has become another run's since this job started. Give each its own.")
        return next((rank for rank, _ in rescue.orphans_of(run, self._group.launches)), None) if run else None
