"""Asking for checkpoints, and reading one with no job running."""

from __future__ import annotations

import logging
import math
import numbers
import os
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from dualplane import _torch
from dualplane.codec import Codec
from dualplane.elastic import directory as folders
from dualplane.elastic import shards, tensorfile
from dualplane.elastic.items import GLOBAL_GENERATORS
from dualplane.elastic.loading import rebuild
from dualplane.elastic.manifest import NewerFormatError
from dualplane.elastic.shards import Box
from dualplane.elastic.snapshot import HOST_CODEC, Part, Sharded, dtype_named
from dualplane.errors import StateError, UsageError

_log = logging.getLogger("dualplane")


class Checkpoints:
    """Where a State's commits go on disk, and how often.

    `every` is a number of commits or a timedelta. With None, only `save`, SIGTERM and the context's close write.
    The newest `keep` are kept, or all of them with None; named ones always are.
    """

    @_torch.not_compiled
    def __init__(
        self, directory: str | os.PathLike[str], *, every: int | timedelta | None = None, keep: int | None = 3
    ) -> None:
        if not isinstance(directory, str | os.PathLike) or "://" in os.fspath(directory) or not os.fspath(directory):
            raise UsageError(f"Checkpoints' directory must be a path in the file system, not {directory!r}")
        if not (every is None or _is_count(every) or (isinstance(every, timedelta) and every > timedelta(0))):
            raise UsageError(f"Checkpoints' every must be a positive int, a positive timedelta or None, not {every!r}")
        if not (keep is None or _is_count(keep)):
            raise UsageError(f"Checkpoints' keep must be a positive int or None, not {keep!r}")
        self._directory = Path(directory).expanduser().absolute()
        self._every = every if every is None or isinstance(every, timedelta) else int(every)
        self._keep = None if keep is None else int(keep)

    def __repr__(self) -> str:
        return f"Checkpoints({str(self._directory)!r}, every={self._every!r}, keep={self._keep!r})"


@_torch.not_compiled
def load_checkpoint(path: str | os.PathLike[str], *, allow_pickle: bool = False) -> dict[str, Any]:
    """The items' states in a checkpoint, or in a directory's newest sound one, with every tensor whole on the CPU.

    A per-rank item gives a list by rank. Raises StateError.
    """
    path = Path(path).expanduser()
    codec = Codec(HOST_CODEC.placement, allow_pickle=allow_pickle)
    if folders.is_checkpoint(path):
        return _states(path, codec, *read_whole(path))
    damage: list[str] = []
    for folder in folders.rotating(path).values():
        try:
            found = read_whole(folder)
        except NewerFormatError:
            raise
        except StateError as error:
            damage.append(str(error))
            continue
        if damage:
            _log.warning("Loading %s, since newer checkpoints are unusable: %s", folder, "; ".join(damage))
        return _states(folder, codec, *found)
    if damage:
        raise StateError(f"no checkpoint in {path} is usable: {'; '.join(damage)}")
    if not path.is_dir():
        raise StateError(f"{path} does not exist")
    named = [folder.name for folder in folders.named(path)]
    raise StateError(
        f"{path} holds no checkpoint" + (f" but named ones; add one of {named} to the path" if named else "")
    )


def read_whole(folder: Path) -> tuple[Part, dict[tuple[str, str], dict[Box, torch.Tensor]]]:
    """A verified checkpoint's unsharded part, and the pieces of each sharded tensor. Raises StateError."""
    manifest = folders.read_manifest(folder)
    whole = tensorfile.read(folder, manifest.state, manifest.commit)
    parts = [tensorfile.read(folder, info, manifest.commit) for info in manifest.shards]
    try:
        pieces = shards.by_tensor(shards.pieces_of(parts))
        for entry, _, _ in whole.records:
            for saved in entry.sharded:
                _require_cover(
                    tensorfile.dotted(entry.name, saved.path), saved, pieces.get((entry.name, saved.path), {})
                )
    except Exception as error:
        raise StateError(f"{folder} is incomplete: {error!s:.300}") from error
    return whole, pieces


def _require_cover(name: str, saved: Sharded, pieces: dict[Box, torch.Tensor]) -> None:
    whole, dtype = Box.whole(saved.shape), dtype_named(saved.dtype)
    if any(whole.overlap(box) != box or piece.dtype != dtype for box, piece in pieces.items()):
        raise ValueError(f"a shard of {name} does not belong to it")
    if sum(box.volume for box in pieces) != math.prod(saved.shape):
        raise ValueError(f"it lacks shards of {name}. If hosts do not share the directory, each has only its own.")


def _states(
    folder: Path, codec: Codec, whole: Part, pieces: dict[tuple[str, str], dict[Box, torch.Tensor]]
) -> dict[str, Any]:
    states: dict[str, Any] = {}
    for record in whole.records:
        name = record.entry.name
        if name == GLOBAL_GENERATORS:
            continue
        try:
            state = rebuild(codec, record)
            if record.entry.sharded:
                joined = {
                    one.path: shards.assemble(one, pieces.get((name, one.path), {})) for one in record.entry.sharded
                }
                state = shards.replace(state, joined)
            if record.entry.rank is None:
                states[name] = state
            else:
                states.setdefault(name, []).append(state)
        except Exception as error:
            raise StateError(f"item {name!r} of {folder} cannot be loaded: {error!s:.500}") from error
    return states


def _is_count(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) > 0
