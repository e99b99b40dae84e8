"""A launch's commit memory, which the last of a host's supervisors to be done with it writes and frees."""

from __future__ import annotations

import contextlib
import fcntl
import os

from dualplane.elastic.commit.saving import rescue
from dualplane.system import lifetime


class MemoryHold:
    """A shared lock on the launch's folder. Until it is closed, this rank's worker may be writing a checkpoint."""

    def __init__(self, launch: str) -> None:
        self.is_wanted = False  # by a later start of this rank
        self.failures: list[str] = []  # why some commits are not on disk, after `close`
        self._launch = launch
        self._folder: int | None = None
        with contextlib.suppress(OSError):  # If there is no such memory, it is State that says so.
            self._folder = os.open(lifetime.claim(launch), os.O_RDONLY)
            fcntl.flock(self._folder, fcntl.LOCK_SH)

    def close(self) -> None:
        if self._folder is None:
            return
        with contextlib.suppress(OSError):
            fcntl.flock(self._folder, fcntl.LOCK_UN)
            fcntl.flock(self._folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.failures = rescue.release(self._launch, keep=self.is_wanted)
        os.close(self._folder)
