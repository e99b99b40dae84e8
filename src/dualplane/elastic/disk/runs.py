"""A directory's run: its id, and one job's ownership of it."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

import pydantic

from dualplane.elastic.disk import directory as folders
from dualplane.elastic.disk import thread
from dualplane.elastic.disk.lease import HeldError, Lease
from dualplane.errors import StateError, ignoring, raise_if_interruption

RUN_FILE = "DUALPLANE_RUN.json"  # Not hidden, so that `rm -r directory/*` ends the run.


class RunInfo(pydantic.BaseModel, frozen=True):
    """What ties commits in memory to a directory, for as long as that is not deleted or emptied."""

    id: str = pydantic.Field(pattern="^[0-9a-f]{16}$")
    created: float
    path: str = ""  # With the inode, this tells the directory from a copy of it.
    inode: int = 0


def read_run(directory: Path) -> RunInfo | None:
    """None if the directory has no run. Raises StateError."""
    path = directory / RUN_FILE
    try:
        text = path.read_bytes()
        return (
            RunInfo.model_validate_json(text) if text else None
        )  # A power cut may empty it, and takes the memory too.
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise_if_interruption(error)
        raise StateError(f"{path} cannot be read: {error.strerror}") from error
    except pydantic.ValidationError:
        raise StateError(f"{path} is damaged. Delete it to go on from the checkpoints beside it.") from None


def has_run(directory: Path, run: str) -> bool:
    found = read_run(directory)
    return found is not None and found.id == run


def locate(directory: Path, run: str, inode: int) -> Path | None:
    """A run's directory: where it was, or beside that under another name. Raises StateError."""
    if has_run(directory, run):
        return directory
    with ignoring(OSError), os.scandir(directory.parent) as entries:
        return next((Path(entry) for entry in entries if entry.inode() == inode and has_run(Path(entry), run)), None)
    return None


class Ownership:
    """One rank's part in its job's hold on a directory. Of the ranks that share that, the lowest is the holder."""

    def __init__(self, directory: Path, job: str) -> None:
        self.directory = directory
        self.is_holder = False
        self._job = job
        self.is_released = False
        self.run: RunInfo | None = None
        self._lease = Lease(directory, job)

    def acquire(self) -> RunInfo | None:
        """Take the lease, and return the run that was there. Raises StateError or OSError."""
        thread.note_progress(self.directory)
        if folders.is_checkpoint(self.directory):
            raise StateError(
                f"{self.directory} is one checkpoint, not a directory of them. To go on with its run, give Checkpoints "
                f"{self.directory.parent}. To start a new run from it, give another directory and sync(start_from=)."
            )
        if self.is_released:
            raise StateError("the job has let the directory go")
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
        except FileExistsError as error:
            raise OSError(error.errno, "it is a file, or a link to nothing", error.filename) from None
        if not self._lease.is_acquired:
            self._lease.acquire()
        return read_run(self.directory)

    def establish(self) -> RunInfo:
        """Hold the directory, and give it a run id if it has none or is a copy. Raises StateError or OSError."""
        run = self.acquire()
        path = ascii(os.path.realpath(self.directory))
        inode = self.directory.stat().st_ino
        is_copy = run is not None and self.run is None and run.path != path and run.inode != inode
        if run is None or is_copy:
            run = (self.run or RunInfo(id=self._job, created=time.time())).model_copy(
                update={"path": path, "inode": inode}
            )
            self._lease.put()
            folders.write_atomically(self.directory / RUN_FILE, run.model_dump_json().encode(), flush=False)
        return run

    def follow_rename(self) -> None:
        if self.run is not None and (found := locate(self.directory, self.run.id, self.run.inode)) is not None:
            self.directory = found
            self._lease.follow(found)

    def is_deleted(self) -> bool:
        """Whether the directory has been deleted or emptied since the job took it."""
        return self.run is not None and not has_run(self.directory, self.run.id)

    def prepare_to_write(self) -> RunInfo:
        """The job's run, if it is still the job's. A deleted directory is made again. Raises StateError or OSError."""
        thread.note_progress(self.directory)
        found = self.establish() if self.is_holder else read_run(self.directory)
        self.run = self.run or found
        if self.run is None:
            raise StateError("the job could not give the directory a run id")
        if found is not None:
            if found.id != self.run.id:
                raise HeldError("the directory was emptied, and another run has started in it")
            self._lease.require_no_successor()
        return self.run

    @contextlib.contextmanager
    def covering(self) -> Iterator[None]:
        """Keep a successor away while this rank writes, though the holder may be dead or done."""
        with contextlib.ExitStack() as stack:
            if not self.is_holder:
                self.prepare_to_write()
                lease = Lease(self.directory, self._job)
                lease.share()
                stack.callback(lease.release)
            yield

    def release(self) -> None:
        self.is_released = True
        self._lease.release()
