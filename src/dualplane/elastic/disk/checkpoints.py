"""Checkpoints: the settings that send a State's commits to disk."""

import numbers
import os
from datetime import timedelta
from typing import NamedTuple

from dualplane import _torch
from dualplane.elastic import probe
from dualplane.elastic.storage import url
from dualplane.elastic.storage.url import Location
from dualplane.errors import UsageError


class CheckpointSettings(NamedTuple):
    """The arguments of a `Checkpoints`, once checked."""

    directory: Location
    every: int | timedelta | None
    keep: int | None


class Checkpoints:
    """The directory that a State's commits are written to, and how often.

    Args:
        directory: This State's own directory, as a path or an fsspec URL such as `s3://bucket/run`. One live job
            holds it at a time.
        every: A number of commits or a timedelta. With None, only `save` and the end of the job write.
        keep: How many of the newest stay, or None for all. Named ones always do.

    Raises:
        ValueError: `directory` is no path or URL, or has credentials in it, or `every` or `keep` is not positive.
    """

    @_torch.not_compiled
    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        every: int | timedelta | None = timedelta(minutes=10),
        keep: int | None = 3,
    ) -> None:
        if not isinstance(directory, str | os.PathLike) or not os.fspath(directory):
            raise UsageError(f"Checkpoints' directory must be a path or a URL, not {url.show(directory)}")
        if not (every is None or _is_count(every) or (isinstance(every, timedelta) and every > timedelta(0))):
            raise UsageError(f"Checkpoints' every must be a positive int, a positive timedelta or None, not {every!r}")
        if not (keep is None or _is_count(keep)):
            raise UsageError(f"Checkpoints' keep must be a positive int or None, not {keep!r}")
        self._settings = CheckpointSettings(
            directory=probe.redirect(url.parse(directory).absolute(), claim=True),
            every=every if every is None or isinstance(every, timedelta) else int(every),
            keep=None if keep is None else int(keep),
        )

    def __repr__(self) -> str:
        directory, every, keep = self._settings
        return f"Checkpoints({str(directory)!r}, every={every!r}, keep={keep!r})"


def settings_of(checkpoints: Checkpoints | None) -> CheckpointSettings | None:
    if not (checkpoints is None or isinstance(checkpoints, Checkpoints)):
        raise UsageError(
            f"State's checkpoints must be a dp.Checkpoints(directory) or None, not {url.show(checkpoints)}"
        )
    return checkpoints._settings if checkpoints else None  # noqa: SLF001


def _is_count(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) > 0
