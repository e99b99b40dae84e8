"""Which of the variables that give a process its place in the job it has read, and so may have kept.

A resize changes them. A process that has kept an old rank or world size must not go on in the new job.
"""

import os
from collections.abc import Iterator

NAMES = ("RANK", "WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_RANK", "ROLE_WORLD_SIZE", "MASTER_PORT")

_read: dict[str, str] = {}


class _ListedName(str):
    """A name that has come from a listing of the whole environment. Many libraries copy that, for no use of a rank."""


class _WatchedEnvironment(type(os.environ)):  # type: ignore[misc]
    """The class of `os.environ` that notes each of `NAMES` that is asked for by name."""

    def __getitem__(self, name: str) -> str:
        value: str = super().__getitem__(name)
        if type(name) is str and name in NAMES:
            _read.setdefault(name, value)
        return value

    def __contains__(self, name: str) -> bool:
        return bool(super().__contains__(_ListedName(name) if name in NAMES else name))

    def __iter__(self) -> Iterator[str]:
        return iter([_ListedName(name) if name in NAMES else name for name in super().__iter__()])


def watch() -> None:
    os.environ.__class__ = _WatchedEnvironment


def note(name: str) -> None:
    """Count a variable as read, though it was taken from a copy."""
    os.environ.get(name)


def read_so_far() -> dict[str, str]:
    """The variables that have been read since `watch`, each with the value that it had the first time."""
    return dict(_read)
