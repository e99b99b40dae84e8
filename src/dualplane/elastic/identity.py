"""Which memory is a State's.

With checkpoints, that of its directory. Without, that of its items' names and its place among the States with those
names. A State that is made again in the same process after a failure goes on in the memory of the one that failed.
"""

import contextlib
import itertools
import os
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import xxhash

from dualplane.elastic.items.capture import Capture
from dualplane.elastic.items.inventory import Inventory
from dualplane.errors import DualplaneError, StateError


class _Declared(NamedTuple):
    """An item as it was given, less the elements of its tensors, which two starts may draw differently."""

    digest: bytes
    find_object: Callable[[], Any]


class _Interrupted(NamedTuple):
    """A State of this process whose context has failed."""

    memory_name: str
    world_size: int
    items: dict[str, _Declared]


_serials_in_use: defaultdict[str, set[int]] = defaultdict(set)
_interrupted: dict[tuple[str, int], _Interrupted] = {}
os.register_at_fork(after_in_child=_interrupted.clear)


class Identity:
    """The name of one State's memory. `directory` is a real path or a URL, or empty."""

    def __init__(self, title: str, directory: str, world_size: int) -> None:
        self._title = title
        self._directory = directory
        self._world_size = world_size
        self._items: dict[str, _Declared] = {}
        self.serial = 0
        if not directory:
            self.serial = next(serial for serial in itertools.count() if serial not in _serials_in_use[title])
            _serials_in_use[title].add(self.serial)

    def own_name(self) -> str:
        if self._directory:
            return xxhash.xxh3_64_hexdigest(os.fsencode(self._directory))
        return f"{xxhash.xxh3_64_hexdigest(self._title.encode())}-{self.serial}{_subgroup(self._world_size)}"

    def inherited_name(self, inventory: Inventory) -> str | None:
        """The memory of the failed State that this one takes the place of. Raises StateError if it is another's."""
        if self._directory:
            return None
        with contextlib.suppress(DualplaneError):
            captured = Capture(inventory).captured
            self._items = {
                name: _declare(inventory.items[name].value, captured[name].record.entry.skeleton)
                for name in inventory.declared
                if not inventory.is_per_rank(name)
            }
        earlier = _interrupted.get((self._title, self.serial))
        if earlier is None:
            return None
        if earlier.world_size != self._world_size:
            return earlier.memory_name
        for name in self._items.keys() & earlier.items.keys():
            was = earlier.items[name]
            now = self._items[name]
            if was.digest != now.digest and (now.find_object() is None or was.find_object() is not now.find_object()):
                raise StateError(
                    f"an earlier {self._title} of this process failed and left a commit, but its item {name!r} began "
                    "with another value, so this may be a new trial and not a retry. Give each trial's State "
                    "checkpoints=dp.Checkpoints(directory) with a directory of its own, and a retry the same one."
                )
        return earlier.memory_name

    def hand_on(self, memory_name: str | None) -> None:
        """After a failure: let the next such State take this one's place, and its memory if that holds a commit."""
        if not self._directory:
            _serials_in_use[self._title].discard(self.serial)
            if memory_name is not None:
                _interrupted[self._title, self.serial] = _Interrupted(memory_name, self._world_size, self._items)


def _declare(value: Any, skeleton: bytes) -> _Declared:
    try:
        return _Declared(xxhash.xxh3_128_digest(skeleton), weakref.ref(value))
    except TypeError:
        return _Declared(xxhash.xxh3_128_digest(skeleton), lambda: None)


def _subgroup(world_size: int) -> str:
    """Tells the parts of a job apart, where each keeps a State of the same items."""
    whole_job = os.environ.get("WORLD_SIZE", os.environ.get("SLURM_NTASKS")) in (None, str(world_size))
    return "" if whole_job else f"-group{os.environ.get('RANK', os.environ.get('SLURM_PROCID'))}"
