"""A directory's run: the id that ties commits in memory to it."""

from __future__ import annotations

import os
from pathlib import Path

import pydantic

from dualplane.errors import StateError, ignoring, raise_if_interruption

RUN_FILE = "DUALPLANE_RUN.json"  # Not hidden, so that `rm -r directory/*` ends the run.


class RunInfo(pydantic.BaseModel, frozen=True):
    """The contents of a directory's run file, which lasts until the directory is deleted or emptied."""

    id: str = pydantic.Field(pattern="^[0-9a-f]{16}$")
    created: float
    path: str = ""  # With the inode, this tells the directory from a copy of it.
    inode: int = 0


def read_run(directory: Path) -> RunInfo | None:
    """None if the directory has no run. Raises StateError."""
    path = directory / RUN_FILE
    try:
        text = path.read_bytes()
        # A power cut may empty it, and takes the memory too.
        return RunInfo.model_validate_json(text) if text else None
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
