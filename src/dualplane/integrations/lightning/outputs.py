"""What a run writes outside its commits, and must not write twice: its logs, and ModelCheckpoint's files."""

import contextlib
import functools
from collections import deque
from typing import Any

from dualplane.integrations.lightning import private
from dualplane.integrations.lightning.private import Method, is_a
from dualplane.integrations.logs import LogMarks
from dualplane.integrations.run import by_name

_KEPT_CLAIMS = 64


class RunOutputs:
    """The gate before the Trainer's loggers and ModelCheckpoints.

    Args:
        versions: What `versions()` gave in the run's first start. None if this is that start.
    """

    def __init__(self, trainer: Any, patches: contextlib.ExitStack, versions: dict[str, Any] | None) -> None:
        self.marks: LogMarks | None = None
        self.is_muted = versions is not None  # While hooks are run whose entries an earlier start has logged.
        self.is_ending = False  # After the last commit. A longer run would log other entries there.
        self.has_saved = False  # Whether a ModelCheckpoint has chosen a file since the last commit.
        self.last_entries: dict[str, list[int]] = {}  # Each logger's: its step, and its number in that step.
        self._trainer = trainer
        self._claims: deque[str] = deque()
        for name, logger in by_name(trainer.loggers):
            patches.enter_context(private.wrapped(logger, "log_metrics", functools.partial(self._log, name, logger)))
            if versions and name in versions and trainer.is_global_zero and versions[name][0] == logger.root_dir:
                private.reopen_logger(logger, versions[name][1])
        for name, callback in by_name(trainer.callbacks):
            if is_a(callback, "ModelCheckpoint"):
                patches.enter_context(private.wrapped(callback, "file_exists", functools.partial(self._exists, name)))
            elif is_a(callback, "SaveConfigCallback") and versions is not None:
                callback.already_saved = True  # It refuses a folder that has its file.

    def versions(self) -> dict[str, Any]:
        """Where the loggers that have a folder write, as rank 0 knows it."""
        found = ((name, logger, private.folder_version(logger)) for name, logger in by_name(self._trainer.loggers))
        return {name: [logger.root_dir, version] for name, logger, version in found if version is not None}

    def _log(self, name: str, logger: Any, log: Method, /, *args: Any, **kwargs: Any) -> None:
        if self.is_muted:
            return
        if self.marks is None:
            log(*args, **kwargs)
            private.flush_logger(logger)
            return
        name += " at the end" if self.is_ending else ""
        step, number = self.last_entries.get(name, (-1, 0))
        key = self.last_entries[name] = [self._trainer.global_step, 0]
        key[1] = number + 1 if step == key[0] else 0
        if not self.marks.has(name, *key):
            log(*args, **kwargs)
            private.flush_logger(logger)
            self.marks.note(name, *key)

    def _exists(self, name: str, exists: Method, filepath: Any, trainer: Any) -> bool:
        """A file that an earlier start wrote after its last commit is written over, and gets no "-v1" beside it."""
        self.has_saved = True
        if self.marks is None:
            return bool(exists(filepath, trainer))
        claim = f"{name} {filepath}"
        if self.marks.has(claim, trainer.global_step, 0):
            return False
        if exists(filepath, trainer):
            return True
        self.marks.note(claim, trainer.global_step, 0)
        self._claims.append(claim)
        if len(self._claims) > _KEPT_CLAIMS:
            self.marks.forget(self._claims.popleft())
        return False
