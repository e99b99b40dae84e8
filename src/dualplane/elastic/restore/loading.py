"""Putting saved records into the live items: all of them on every rank, or none."""

from __future__ import annotations

import contextlib
import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dualplane.codec import Codec, flatten
from dualplane.elastic.items import shards
from dualplane.elastic.items.inventory import Inventory
from dualplane.elastic.items.kinds import GLOBAL_GENERATORS, Item, ValueItem, storage_of
from dualplane.elastic.items.shards import Box, Geometry, Key
from dualplane.elastic.snapshot import Entry, Record, dtype_named, rebuild
from dualplane.errors import EncodeError, StateError, name_ranks, raise_if_interruption

_log = logging.getLogger("dualplane")


class Loader:
    """One rank's part in a restore: `decode`, fill `targets`, `check`, `load_doubtful`, then `load_rest` or `undo`."""

    def __init__(self, inventory: Inventory, origin: str) -> None:
        self._inventory, self._origin = inventory, origin
        self._states: dict[str, Any] = {}
        self._fits: dict[str, str] = {}
        self._geometries: dict[Key, Geometry] = {}
        self._backups: dict[str, Any] = {}
        self.targets: dict[Key, tuple[Box, Tensor]] = {}

    def require_names(self, records: Sequence[Record]) -> None:
        entries = [record.entry for record in records if record.entry.name != GLOBAL_GENERATORS]
        saved = {entry.name if entry.rank is None else f"PerRank({entry.name})" for entry in entries}
        if saved != set(self._inventory.names):
            raise StateError(
                f"{self._origin} does not fit this State: it holds {', '.join(sorted(saved)) or 'no items'}, and the "
                f"State has {', '.join(self._inventory.names) or 'none'}. Use the same items or another directory; "
                "dp.load_checkpoint reads what was saved."
            )

    def decode(self, record: Record, owned: Collection[int] = ()) -> None:
        """Rebuild an item's state. Tensors are copied, unless their id is in `owned` or the item only reads them."""
        name, item = record.entry.name, self._inventory.items[record.entry.name]
        with self._about(name):
            if record.entry.kind != item.kind:
                raise StateError(f"it was saved from {_a(record.entry.kind)}, and is now {_a(item.kind)}")
            paths = item.borrowed()
            outline = self._inventory.codec.outline(record.entry.skeleton) if paths else ()
            borrowed = {id(record.tensors[index]) for path, index in outline if index is not None and path in paths}
            self._states[name] = rebuild(self._inventory.codec, record, borrowed | set(owned))
            self._fits[name] = record.entry.fit
            self._plan_shards(name, item, record)

    def decode_per_rank(self, name: str, saved: Sequence[Record], saved_size: int, world_size: int) -> None:
        """Rebuild a per-rank item's state from the old ranks' records, unless it is to be reset."""
        rank, on_resize = self._inventory.rank, self._inventory.on_resize[name]
        with self._about(name):
            if [record.entry.rank for record in saved] != list(range(saved_size)):
                raise StateError(f"it was not saved for each of {name_ranks(range(saved_size))}")
            if saved_size != world_size:
                if on_resize == "error":
                    raise StateError(
                        f"it was saved by {saved_size} ranks, there are now {world_size}, and its on_resize is 'error'"
                    )
                if not callable(on_resize):
                    return
                old = [rebuild(self._inventory.codec, record) for record in saved]
                self._states[name] = on_resize(old, rank, world_size)
                self._fits[name] = saved[0].entry.fit
                return
        self.decode(saved[rank])

    def check(self) -> None:
        for name in self._states:
            with self._about(name):
                tensors = {
                    path: geometry.wrap(self.targets[owner, path][1])
                    for (owner, path), geometry in self._geometries.items()
                    if owner == name
                }
                if tensors:
                    self._states[name] = shards.replace(self._states[name], tensors)
                self._inventory.items[name].check(self._states[name], self._fits[name])
        self.targets = {}

    def load_doubtful(self) -> None:
        """Load the items whose own code may yet refuse, having kept what they held."""
        for name in sorted(self._states, key=lambda name: name != GLOBAL_GENERATORS):
            item = self._inventory.items[name]
            with self._about(name):
                if item.may_refuse():
                    self._backups[name] = _copy(self._inventory.codec, item.read())
                    item.load(self._states[name])

    def undo(self) -> None:
        for name, state in reversed(self._backups.items()):
            try:
                self._inventory.items[name].load(state)
            except Exception as error:
                raise_if_interruption(error)
                _log.warning("Item %r refused its own former state too, and may be half loaded: %s", name, error)

    def load_rest(self) -> None:
        values: dict[str, ValueItem] = {}
        for name, item in self._inventory.items.items():
            with self._about(name):
                item.drop_step()
                if name in self._states and isinstance(item, ValueItem):
                    values[name] = item
                # The generators go once more, last, since another item's loading may have drawn from them.
                elif name in self._states and (name not in self._backups or name == GLOBAL_GENERATORS):
                    item.load(self._states.pop(name))
        self._load_values(values)

    def _load_values(self, values: dict[str, ValueItem]) -> None:
        """They go after the modules, since a declared tensor may share memory with one, or with another value."""
        restored: defaultdict[int, list[Tensor]] = defaultdict(list)
        if any(isinstance(item.value, Tensor) for item in values.values()):
            for module in (item.value for item in self._inventory.items.values() if item.kind == "module"):
                for tensor in (*module.parameters(), *module.buffers()):
                    restored[storage_of(tensor)].append(tensor)
        for name, item in values.items():
            with self._about(name):
                state = self._states.pop(name)
                if item.load_in_place(state, self._fits[name], restored):
                    restored[storage_of(item.value)].append(item.value)
                else:
                    item.load(state)

    def _plan_shards(self, name: str, item: Item, record: Record) -> None:
        """Decide how each saved DTensor is to be spread now, and cut whole tensors that have become DTensors."""
        state = self._states[name]
        if not record.entry.sharded and not shards.are_in_use():
            return
        templates: dict[str, Any] = {}
        with contextlib.suppress(EncodeError):  # What it holds now may be the very reason for a rollback.
            templates = _leaves(item.templates(state))
        for saved in record.entry.sharded:
            if isinstance(templates.get(saved.path), Tensor) or (mesh := self._any_mesh()) is None:
                geometry = Geometry.like(templates.get(saved.path), saved)
            else:
                geometry = Geometry.as_saved(mesh, saved)
            self._geometries[name, saved.path] = geometry
            self.targets[name, saved.path] = geometry.box, self._empty(geometry, dtype_named(saved.dtype))
        if any(map(shards.is_dtensor, templates.values())):
            cut = {}
            for path, whole in _leaves(state).items():
                like: Any = templates.get(path)
                if isinstance(whole, Tensor) and whole.dim() and shards.is_dtensor(like) and like.shape == whole.shape:
                    geometry = Geometry(tuple(whole.shape), like.device_mesh, tuple(like.placements))
                    local = self._empty(geometry, whole.dtype)
                    cut[path] = geometry.wrap(shards.paste(local, geometry.box, [(Box.whole(whole.shape), whole)]))
            self._states[name] = shards.replace(state, cut) if cut else state

    def _empty(self, geometry: Geometry, dtype: torch.dtype) -> Tensor:
        if geometry.mesh is not None and geometry.mesh.device_type == "cpu":
            return torch.empty(geometry.box.size, dtype=dtype, device="cpu")
        return self._inventory.codec.placement.empty(geometry.box.size, dtype)

    def _any_mesh(self) -> Any:
        for item in self._inventory.items.values():
            if item.kind in ("module", "value"):
                for leaf in flatten(item.read()).leaves:
                    if shards.is_dtensor(leaf):
                        return leaf.device_mesh
        return None

    @contextlib.contextmanager
    def _about(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise_if_interruption(error)
            why = str(error) if isinstance(error, StateError) else f"{type(error).__name__}: {error}"
            raise StateError(f"item {name!r} does not fit {self._origin}: {why}") from error


def _copy(codec: Codec, state: Any) -> Any:
    if shards.are_in_use() and shards.holds_dtensors(state):
        tree = flatten(state)
        return tree.rebuild([leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in tree.leaves])
    skeleton, tensors, specs = codec.split(state, pool=True)
    return rebuild(codec, Record(Entry("", None, "", "", skeleton), specs, tensors))


def _leaves(value: Any) -> dict[str, Any]:
    tree = flatten(value)
    return dict(zip(tree.paths(), tree.leaves, strict=True))


def _a(kind: str) -> str:
    return {
        "value": "a plain value or tensor",
        "object": "an object with a state dict",
        "optimizer": "an optimizer",
    }.get(kind, f"a {kind}")
