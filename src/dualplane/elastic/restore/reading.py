"""Reading a checkpoint with no job running."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Collection, Iterable
from typing import Any

import torch

from dualplane import _torch
from dualplane.codec import Codec
from dualplane.codec.specs import dtype_named
from dualplane.elastic import probe
from dualplane.elastic.commit.saving import rescue
from dualplane.elastic.disk import directory as folders
from dualplane.elastic.disk import listings, tensorfile
from dualplane.elastic.disk.manifest import FileInfo, Manifest
from dualplane.elastic.items import shards
from dualplane.elastic.items.kinds.optimizers import join_shares
from dualplane.elastic.items.names import GLOBAL_GENERATORS, root_of
from dualplane.elastic.items.shards import Box, Key
from dualplane.elastic.restore.linking import OfflineLinker
from dualplane.elastic.restore.selection import by_name, of_rank
from dualplane.elastic.snapshot import HOST_CODEC, PARTITION, CommitPart, Record, Sharded, rebuild
from dualplane.elastic.storage import url
from dualplane.elastic.storage.url import Location
from dualplane.errors import StateError, UsageError, raise_if_interruption

_Shards = dict[Key, dict[Box, torch.Tensor]]

_log = logging.getLogger("dualplane")


@_torch.not_compiled
def load_checkpoint(
    path: str | os.PathLike[str], *, items: Iterable[str] | None = None, allow_pickle: bool = False
) -> dict[str, Any]:
    """The items' states in a checkpoint, or in a directory's newest sound one, with every tensor whole on the CPU.

    Args:
        path: The path or URL of a checkpoint, or of a directory of them.
        items: The names of the items to load. The others need neither memory nor their classes. By default, all.
        allow_pickle: Whether to load pickled values, which runs code from the file.

    Returns:
        Each item's state by name. A `PerRank` item gives a list by rank, and any other the lowest rank's.

    Raises:
        StateError: Nothing usable is there, or it lacks one of `items`.
        ValueError: `items` is not a list of names.
    """
    wanted = None if items is None else _check_items(items)
    folder, whole, pieces = read_newest(path, wanted)
    if wanted:
        _require_items(folder, whole, wanted)
    return _states(folder, Codec(HOST_CODEC.placement, allow_pickle=allow_pickle), whole, pieces, wanted)


def read_newest(
    path: str | os.PathLike[str], wanted: Collection[str] | None = None
) -> tuple[Location, CommitPart, _Shards]:
    """The folder of a checkpoint, or of a directory's newest sound one, and its `read_whole`. Raises StateError."""
    source = probe.redirect(url.parse(path))
    listing = listings.of_source(source)
    if newer := rescue.newest_left_for(source):
        _log.warning(
            "Commit %d of %s is only in memory. Run the job again on this host to have it written.", newer, source
        )
    found = _read_first_sound(listing, wanted)
    for _ in range(listings.READ_ATTEMPTS):
        if (found and not listing.damage) or (again := listings.of_source(source)).numbers == listing.numbers:
            break
        listing = again
        found = _read_first_sound(listing, wanted)
    damage = listing.damage
    if found:
        if damage:
            _log.warning("Loading %s, since other checkpoints are unusable: %s", found[0], "; ".join(damage))
        return found
    if damage:
        raise StateError(damage[0] if len(damage) == 1 else f"no checkpoint in {source} is usable: {'; '.join(damage)}")
    raise StateError(f"{source} holds no checkpoint" if source.is_dir() else f"{source} does not exist")


def read_whole(folder: Location, items: Collection[str] | None = None) -> tuple[CommitPart, _Shards]:
    """A verified checkpoint's unsharded part, and the pieces of each sharded tensor. Raises StateError.

    With `items`, only those and what they refer to have their tensors.
    """
    manifest = folders.read_manifest(folder)
    try:
        roots = _with_references(manifest, items)
        chosen = [item for item in manifest.state.items if root_of(item.name) in roots]
        others = [Record(item.entry(), [], []) for item in manifest.state.items if root_of(item.name) not in roots]
        left_out = {shards.label_of(entry) for entry, _, _ in others if entry.sharded}
        files = [(manifest.state.model_copy(update={"items": chosen}), set[str]())]
        if any(item.sharded for item in chosen):
            files += [(info, _keys_of_shards(info, left_out)) for info in manifest.shards]
    except Exception as error:
        raise_if_interruption(error)
        raise StateError(f"{folder / folders.MANIFEST} is damaged: {error!s:.300}") from error
    for info, _ in files:
        tensorfile.verify(folder, info)
    whole, *parts = (tensorfile.read(folder, info, manifest.commit, unneeded) for info, unneeded in files)
    try:
        pieces = {key: own for key, own in shards.by_tensor(shards.pieces_of(parts)).items() if key[0] not in left_out}
        for entry, _, _ in whole.records:
            for saved in entry.sharded:
                own = pieces.get((shards.label_of(entry), saved.path), {})
                _require_cover(tensorfile.dotted(entry.name, saved.path), saved, own)
    except Exception as error:
        raise_if_interruption(error)
        raise StateError(f"{folder} is incomplete: {error!s:.300}") from error
    whole.records.extend(others)
    return whole, pieces


def _read_first_sound(
    listing: listings.Listing, wanted: Collection[str] | None
) -> tuple[Location, CommitPart, _Shards] | None:
    for folder in listing.in_order():
        with listing.noting_damage(folder):
            return folder, *read_whole(folder, wanted)
    return None


def _with_references(manifest: Manifest, items: Collection[str] | None) -> set[str]:
    """The items, and all that they may refer to. A reference spells its item's name out in the skeleton."""
    saved = {root_of(item.name) for item in manifest.state.items}
    roots = saved if items is None else saved & set(items)
    added = roots
    while added and roots != saved:
        skeletons = [item.entry().skeleton for item in manifest.state.items if root_of(item.name) in added]
        added = {root for root in saved - roots if any(root.encode() in skeleton for skeleton in skeletons)}
        roots = roots | added
    return roots


def _keys_of_shards(info: FileInfo, labels: Collection[str]) -> set[str]:
    """The tensors of a shards file that only the items with these labels have."""
    starts = tuple(f"value[({label!r}," for label in labels)
    theirs: set[str] = set()
    needed: set[str] = set()
    for item in info.items if labels else ():
        for path, index in HOST_CODEC.outline(item.entry().skeleton):
            if index is not None:
                (theirs if path.startswith(starts) else needed).add(item.tensors[index])
    return theirs - needed


def _check_items(items: object) -> list[str]:
    names: list[Any] = list(items) if isinstance(items, Iterable) and not isinstance(items, str) else [None]
    if not all(isinstance(name, str) for name in names):
        raise UsageError(f'load_checkpoint\'s items must be a list of names, such as ["model"], not {items!r}')
    return names


def _require_items(folder: Location, whole: CommitPart, wanted: Collection[str]) -> None:
    saved = {root_of(record.entry.name) for record in whole.records} - {GLOBAL_GENERATORS}
    if missing := sorted(set(wanted) - saved):
        raise StateError(f"{folder} has no item {missing[0]!r}. It holds {', '.join(sorted(saved)) or 'none'}.")


def _require_cover(name: str, saved: Sharded, pieces: dict[Box, torch.Tensor]) -> None:
    whole = Box.whole(saved.shape)
    dtype = dtype_named(saved.dtype)
    if any(whole.overlap(box) != box or piece.dtype != dtype for box, piece in pieces.items()):
        raise ValueError(f"a shard of {name} does not belong to it")
    if sum(box.volume for box in pieces) != whole.volume:
        raise ValueError(f"it lacks shards of {name}. If hosts do not share the directory, each has only its own.")


def _states(
    folder: Location, codec: Codec, whole: CommitPart, pieces: _Shards, wanted: list[str] | None
) -> dict[str, Any]:
    saved = by_name(whole.records)

    def assemble(record: Record) -> Any:
        joined = {}
        for one in record.entry.sharded:
            tensor = torch.zeros(one.shape, dtype=dtype_named(one.dtype), device="cpu")
            own = pieces.get((shards.label_of(record.entry), one.path), {})
            joined[one.path] = shards.paste(tensor, Box.whole(one.shape), own.items())
        return shards.replace(rebuild(codec, record), joined)

    def read(name: str, rank: int) -> Any:
        if saved[name][0].entry.spread == PARTITION:
            return join_shares([assemble(record) for record in saved[name]])
        return assemble(of_rank(saved[name], rank) or saved[name][0])

    @functools.cache
    def linker_of(rank: int) -> OfflineLinker:
        return OfflineLinker(functools.partial(read, rank=rank), saved, allow_pickle=codec.allow_pickle)

    states: dict[str, Any] = {}
    for name, records in saved.items():
        if name.isidentifier() and name != GLOBAL_GENERATORS and (wanted is None or name in wanted):
            try:
                if records[0].entry.rank is None or records[0].entry.spread:
                    states[name] = linker_of(0).whole_state(name)
                else:
                    states[name] = [linker_of(record.entry.rank).whole_state(name) for record in records]
            except Exception as error:
                raise_if_interruption(error)
                raise StateError(f"item {name!r} of {folder} cannot be loaded: {error!s:.500}") from error
    return states
