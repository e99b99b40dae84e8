"""One saved module's tensors by their state dict's keys, found with none of the program's classes, and with no copy."""

from __future__ import annotations

import ast
import logging
import math
import re
import shlex
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from dualplane.codec.specs import dtype_named
from dualplane.elastic.items import shards
from dualplane.elastic.items.names import GLOBAL_GENERATORS, Extra, item_of_record
from dualplane.elastic.items.shards import Box, Key
from dualplane.elastic.restore.adapters import adapter_keys
from dualplane.elastic.restore.selection import by_name, of_rank
from dualplane.elastic.snapshot import HOST_CODEC, CommitPart, Record
from dualplane.errors import StateError
from dualplane.formatting import first_few, name_ranks

# The path of a leaf in a state dict: its key, as a literal, and its place inside that key's value.
_ENTRY = re.compile(r"""value\[('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")\](.*)""", re.DOTALL)
_EXTRA_STATE = "_extra_state"  # torch's key for what `get_extra_state` returns.

_log = logging.getLogger("dualplane")


class SavedWeight(NamedTuple):
    """A tensor of a checkpoint, in the pieces that it was saved in."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    pieces: Mapping[Box, Tensor]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def blocks(self, nbytes: int) -> list[Box]:
        """Regions of at most `nbytes`, whose elements, end to end, are the tensor's in row-major order."""
        return list(_cut(Box.whole(self.shape), max(nbytes // self.dtype.itemsize, 1))) if self.nbytes else []

    def read(self, box: Box, buffer: Tensor) -> Tensor:
        """One region, at the start of a buffer of bytes."""
        block = buffer[: box.volume * self.dtype.itemsize].view(self.dtype).view(box.size)
        return shards.paste(block, box, self.pieces.items())


class SavedModules:
    """The modules of one checkpoint. `label` names the checkpoint in errors."""

    def __init__(self, label: str, whole: CommitPart, pieces: Mapping[Key, Mapping[Box, Tensor]]) -> None:
        self._label = label
        self._records = by_name(whole.records)
        self._pieces = pieces
        self._world_size = whole.commit.world_size

    def weights(self, choice: str) -> tuple[dict[str, SavedWeight], bool]:
        """The state dict of `item`, or of `item.submodule`, either of which may end in `@rank`. Raises StateError.

        Also whether it is a LoRA adapter alone, which is all that a module without its frozen weights can give.
        """
        name, rank = choice, None
        if match := re.fullmatch(r"(.*)@([0-9]{1,9})", choice):
            name, rank = match[1], int(match[2])
        item = self._module_that_holds(name)
        prefix = f"{name}."[len(item) + 1 :]
        entries: dict[str, SavedWeight | None] = {}
        frozen = []
        for one in self._ranks(item, rank):
            frozen += self._frozen_keys(item, one, prefix)
            own = self._entries(item, one, prefix)
            if not entries.keys().isdisjoint(own):  # Pipeline stages have no key in common.
                raise self._rank_error(name, item)
            entries |= own
        if rank is None and self._ignores_unlike_weights(item, prefix):
            raise self._rank_error(name, item)
        if frozen:
            entries = {new: entries[old] for old, new in self._adapter_keys(item, entries, frozen).items()}
        if not entries and prefix:
            raise StateError(f"item {item!r} of {self._label} has no tensor under {prefix[:-1]!r}. {self._parts(item)}")
        return self._tensors_alone(name, entries), bool(frozen)

    def _module_that_holds(self, name: str) -> str:
        kinds = {
            item: records[0].entry.kind
            for item, records in self._records.items()
            if item != GLOBAL_GENERATORS and item_of_record(item)[1] is None
        }
        modules = [item for item, kind in kinds.items() if kind == "module"]
        if holders := [item for item in modules if f"{name}.".startswith(f"{item}.")]:
            return max(holders, key=len)
        what = (
            f"item {name!r} of {self._label} is no module" if name in kinds else f"{self._label} has no item {name!r}"
        )
        held = ", ".join(f"{item} ({kind})" for item, kind in sorted(kinds.items())) or "none"
        remedy = (
            f"Choose a module, as in --item {shlex.quote(modules[0])}." if modules else "Only a module can be exported."
        )
        raise StateError(f"{what}. It holds {held}. {remedy}")

    def _ranks(self, item: str, rank: int | None) -> list[int]:
        """The ranks whose records make up the item: for a PerRank one, the lowest of each stage."""
        entries = [record.entry for record in self._records[item]]
        ranks = [entry.rank for entry in entries if entry.rank is not None]
        if rank is None:
            stages = {entry.rank if entry.stage is None else entry.stage: entry.rank or 0 for entry in entries[::-1]}
            return sorted(stages.values())
        ranks = ranks or list(range(self._world_size))
        if rank not in ranks:
            raise StateError(f"item {item!r} of {self._label} has no rank {rank}. It has {name_ranks(ranks)}.")
        return [rank]

    def _record(self, name: str, rank: int) -> Record | None:
        records = self._records.get(name, [])
        return of_rank(records, rank) or next((record for record in records if record.entry.rank is None), None)

    def _frozen_keys(self, item: str, rank: int, prefix: str) -> list[str]:
        record = self._record(Extra.FROZEN.of(item), rank)
        keys = HOST_CODEC.join(record.entry.skeleton, []) if record else None
        return [key.removeprefix(prefix) for key in keys or () if key.startswith(prefix)]

    def _adapter_keys(self, item: str, saved: Collection[str], frozen: list[str]) -> dict[str, str]:
        try:
            return adapter_keys(saved, frozen)
        except StateError as reason:
            raise StateError(
                f"item {item!r} of {self._label} lacks its frozen weights ({first_few(frozen, 1)}), which "
                f"from_pretrained would make up, and it gives no adapter file either, since {reason}. Build the model "
                f"as the script does, give it load_checkpoint(path)[{item!r}] with load_state_dict(strict=False), and "
                "call its save_pretrained."
            ) from None

    def _entries(self, item: str, rank: int, prefix: str) -> dict[str, SavedWeight | None]:
        """One rank's, under `prefix`, and without it. An entry that is not one plain tensor has None."""
        entries = {}
        for name in (item, Extra.IGNORED.of(item), Extra.PARAMETERS.of(item)):
            if record := self._record(name, rank):
                entries.update(self._entries_of(record))
        return {key.removeprefix(prefix): one for key, one in entries.items() if key.startswith(prefix)}

    def _entries_of(self, record: Record) -> dict[str, SavedWeight | None]:
        entry = record.entry
        sharded = {saved.path: saved for saved in entry.sharded}
        entries: dict[str, SavedWeight | None] = {}
        for path, index in HOST_CODEC.outline(entry.skeleton):
            if not path.startswith("value["):  # An attribute of the dict, or no dict at all.
                continue
            if not (match := _ENTRY.fullmatch(path)):
                raise StateError(f"{entry.name!r} of {self._label} has a key that is too long, or no string: {path}")
            key = ast.literal_eval(match[1])
            entries[key] = None
            if path in sharded and not match[2]:
                saved = sharded[path]
                pieces = self._pieces.get((shards.label_of(entry), path), {})
                entries[key] = SavedWeight(dtype_named(saved.dtype), saved.shape, pieces)
            elif index is not None and not match[2]:
                tensor = record.tensors[index]
                entries[key] = SavedWeight(tensor.dtype, tuple(tensor.shape), {Box.whole(tensor.shape): tensor})
        return entries

    def _ignores_unlike_weights(self, item: str, prefix: str) -> bool:
        """Whether ranks differ in what DDP ignores, such as experts of their own, so that none has the whole model."""
        records = [record for record in self._records.get(Extra.IGNORED.of(item), ()) if record.entry.spread]
        is_chosen = any(key.startswith(prefix) for record in records for key in self._entries_of(record))
        return is_chosen and len({record.digest() for record in records}) > 1

    def _rank_error(self, name: str, item: str) -> StateError:
        records = (*self._records[item], *self._records.get(Extra.IGNORED.of(item), ()))
        ranks = [record.entry.rank for record in records if record.entry.rank is not None]
        return StateError(
            f"item {item!r} of {self._label} was saved for each of {name_ranks(ranks)}. Choose one rank's, as in "
            f"--item {shlex.quote(f'{name}@{min(ranks)}')}."
        )

    def _parts(self, item: str) -> str:
        keys = (key for record in self._records[item] for key in self._entries_of(record) if "." in key)
        parts = sorted({f"{item}.{key.partition('.')[0]}" for key in keys})
        return f"Its submodules are {first_few(parts, 12)}." if parts else "It has no submodule with one."

    def _tensors_alone(self, name: str, entries: Mapping[str, SavedWeight | None]) -> dict[str, SavedWeight]:
        others = [key for key, one in entries.items() if one is None]
        if odd := [key for key in others if key.rpartition(".")[2] != _EXTRA_STATE]:
            raise StateError(
                f"item {name!r} of {self._label} has entries that are not plain tensors, as quantized and sparse ones "
                f"are not ({first_few(odd, 3)}), and safetensors cannot hold them. Use load_checkpoint."
            )
        if len(others) == len(entries):
            raise StateError(f"item {name!r} of {self._label} has no tensor to export.")
        if others:
            _log.warning("Left out, since safetensors holds only tensors: %s.", first_few(others, 3))
        return {key: one for key, one in entries.items() if one is not None}


def _cut(box: Box, most: int) -> Iterator[Box]:
    if box.volume <= most:
        yield box
        return
    dim = next(dim for dim, length in enumerate(box.size) if length > 1)
    step = max(most // math.prod(box.size[dim + 1 :]), 1)
    for start in range(0, box.size[dim], step):
        offset = (*box.offset[:dim], box.offset[dim] + start, *box.offset[dim + 1 :])
        size = (*box.size[:dim], min(step, box.size[dim] - start), *box.size[dim + 1 :])
        yield from _cut(Box(offset, size), most)
