"""Keeping the steps that a restart repeats out of the logs that already have them."""

import json
import os
import weakref
from pathlib import Path

from dualplane.context import CommContext
from dualplane.errors import ignoring

_FILE = ".logged"


class LogMarks:
    """For each log, the last entry that it was given. A log outlives a rollback, so its mark is kept out of commits.

    An entry's key is its step, and its number among that step's entries. Rank 0's marks hold for all ranks, since
    logging may be collective.
    """

    def __init__(self, ctx: CommContext, folder: Path, *, is_fresh: bool) -> None:
        self._marks: dict[str, list[int]] = {}
        self._file: int | None = None
        self._length = 0
        found: dict[str, list[int]] = {}
        if ctx.local_rank == 0 and not is_fresh:
            with ignoring(OSError, ValueError):
                found = json.loads((folder / _FILE).read_bytes())
        for marks in ctx.all_gather(found):
            for log, key in marks.items():
                self._marks[log] = max(key, self._marks.get(log, key))
        self._inherited = dict(self._marks)
        if ctx.rank == 0:
            with ignoring(OSError):  # A directory that cannot be written is the commit's to report.
                self._file = os.open(folder / _FILE, os.O_WRONLY | os.O_CREAT, 0o666)
                weakref.finalize(self, os.close, self._file)
                self._length = os.fstat(self._file).st_size
        self._write()

    def has(self, log: str, step: int, number: int) -> bool:
        """Whether an earlier start gave that entry to the log."""
        return log in self._inherited and [step, number] <= self._inherited[log]

    def note(self, log: str, step: int, number: int) -> None:
        self._marks[log] = [step, number]
        self._write()

    def forget(self, log: str) -> None:
        """Have a restart give it every entry after the commit."""
        if self._marks.pop(log, None) is not None:
            self._write()

    def _write(self) -> None:
        """One write, which a kill cannot tear. Blanks cover the rest of a longer text."""
        if self._file is not None:
            text = json.dumps(self._marks).encode().ljust(self._length)
            self._length = len(text)
            with ignoring(OSError):
                os.pwrite(self._file, text, 0)
