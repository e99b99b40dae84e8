"""Whether the shards are the same on every rank, and at a resume. Saved states hold these hashes."""

import dataclasses
import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
import xxhash

from dualplane.context import CommContext
from dualplane.data.stream.shards import Shards
from dualplane.errors import StateError, ignoring
from dualplane.formatting import first_few

_log = logging.getLogger("dualplane")

ACCEPT_VARIABLE = "DUALPLANE_ACCEPT_CHANGED_SHARDS"
_DIGITS = 8  # of each hash, in hexadecimal
_NO_FILE = "-" * _DIGITS
_UNREADABLE = "?" * _DIGITS
_HASHED_BYTES = 256 << 20  # of all files together, as far as the next two bounds allow
_FEWEST_BYTES = 16 << 10
_MOST_BYTES = 16 << 20
_MOST_ITEMS = 1000
_SIGNATURE = re.compile(r"(?i)(://[^?]*)\?(.*&)?[\w-]*(signature|sig|token)=.*")


class Fingerprints:
    """Two hashes for each shard: of its name, and of the local files that it names. Making them is collective.

    Files count where both runs have them, so a copy may move. A shard that could not be read is expected to change.
    """

    def __init__(self, ctx: CommContext, shards: Shards) -> None:
        self._ctx = ctx
        self._shards = shards
        self._unreadable: set[int] = set()  # in the latest pass
        self._excused: set[int] = set()  # those that this process has ever found unreadable
        names, files = zip(*self._hash(range(len(shards))), strict=True)
        self.names = "".join(names)
        self.files = "".join(files)
        self.summary = f"{len(shards)} shards with digest {_digest(self.names)}"

    def mark_unreadable(self, index: int) -> None:
        self._unreadable.add(index)
        self._excused.add(index)
        self._set_files({index: _UNREADABLE})

    def renew_unreadable(self) -> None:
        """Hash those shards again, since they may have been repaired. It is collective."""
        if indices := sorted(self._unreadable):
            self._set_files({index: files for index, (_, files) in zip(indices, self._hash(indices), strict=True)})
            self._unreadable.clear()

    def require_same(self, names: str, files: str) -> None:
        """Raise StateError unless the hashes of a saved state are for these shards."""
        if (names, files) == (self.names, self.files):
            return
        remedy = "Give every restart the same shards in the same order, or start a new run in another directory."
        if (len(names), len(files)) != (len(self.names), len(self.files)):
            raise StateError(
                f"The stream's state is for {len(names) // _DIGITS} shards, but it has {len(self._shards)}. {remedy}"
            )
        indices = range(len(self._shards))
        if changed := [self._shards.name(index) for index in indices if self._differs(index, names, files)]:
            found = f"The stream's shards have changed since its state was saved: {first_few(changed, 3)}."
            if os.environ.get(ACCEPT_VARIABLE) != "1":
                raise StateError(
                    f"{found} {remedy} If the samples that were already read are the same, as after a repair, "
                    f"resume once with {ACCEPT_VARIABLE}=1."
                )
            _log.warning("%s It goes on, since %s is set.", found, ACCEPT_VARIABLE)
        # A file that is missing for now has to come back as it was.
        missing = [index for index in indices if _at(self.files, index) == _NO_FILE]
        self._set_files({index: _at(files, index) for index in missing if _at(files, index) != _UNREADABLE})

    def _differs(self, index: int, names: str, files: str) -> bool:
        both = {_at(files, index), _at(self.files, index)}
        if _UNREADABLE in both or index in self._excused:
            return False
        return _at(names, index) != _at(self.names, index) if _NO_FILE in both else len(both) > 1

    def _set_files(self, hashes: Mapping[int, str]) -> None:
        self.files = "".join(hashes.get(index) or _at(self.files, index) for index in range(len(self._shards)))

    def _hash(self, indices: Sequence[int]) -> list[tuple[str, str]]:
        """Each rank looks at its part of the files."""
        size = self._ctx.world_size
        parts = self._ctx.all_gather([self._hash_one(index) for index in indices[self._ctx.rank :: size]])
        return [parts[at % size][at // size] for at in range(len(indices))]

    def _hash_one(self, index: int) -> tuple[str, str]:
        identity = self._shards.identity(index)
        names = _names_in(identity)
        most_bytes = min(max(_HASHED_BYTES // len(self._shards) // (len(names) or 1), _FEWEST_BYTES), _MOST_BYTES)
        hashes = {name: _hash_file(name, most_bytes) for name in names}
        contents = _describe(identity, lambda name: hashes[name] or name)
        return _digest(_describe(identity, str)), _digest(contents) if any(hashes.values()) else _NO_FILE


def digest_of_list(shards: Shards) -> str:
    """A hash for ranks to compare, which may keep their copies of the files in different directories."""
    identities = [shards.identity(index) for index in range(len(shards))]
    paths = [name for identity in identities for name in _names_in(identity) if "/" in name]
    root = os.path.commonprefix(paths).rpartition("/")[0]  # noqa: RUF071 (commonpath refuses a mix with URLs)
    return _digest(" ".join(_describe(identity, lambda name: name.removeprefix(root)) for identity in identities))


def _names_in(identity: Any) -> set[str]:
    names = set()

    def note(name: str) -> str:
        names.add(name)
        return name

    _describe(identity, note)
    return names


def _at(hashes: str, index: int) -> str:
    return hashes[index * _DIGITS : (index + 1) * _DIGITS]


def _digest(text: str) -> str:
    return xxhash.xxh32_hexdigest(text.encode(errors="backslashreplace"))


def _describe(value: Any, rename: Callable[[str], str], depth: int = 6) -> str:
    """Text that is the same for an equal value in another process. Whatever may be a path goes through `rename`."""
    if isinstance(value, str | os.PathLike):
        return rename(_SIGNATURE.sub(r"\1", os.fsdecode(value)))  # A URL is signed anew for each run.
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        value = [len(value), value.reshape(-1)[:_MOST_ITEMS].tolist()] if value.ndim else value.item()  # type: ignore[arg-type]
    elif dataclasses.is_dataclass(value):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    elif isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, list | tuple | set | frozenset):
        items = value if isinstance(value, Sequence) else sorted(value, key=repr)
        parts = [_describe(item, rename, depth - 1) for item in islice(items, _MOST_ITEMS if depth else 0)]
        return f"{len(value)}[{', '.join(parts)}]"
    if " at 0x" not in (text := repr(value)):
        return text
    # An object of the program's own is known by the files and URLs that it names. The rest of it may differ by rank.
    places = list(filter(_names_a_place, getattr(value, "__dict__", {}).values()))
    return type(value).__name__ + (_describe(places, rename, depth) if places else "")


def _names_a_place(value: Any) -> bool:
    name = value[0] if isinstance(value, list | tuple) and value else value
    return isinstance(name, str | os.PathLike) and (os.path.isfile(name) or "://" in os.fsdecode(name))


def _hash_file(path: str, most_bytes: int) -> str:
    """Of its size and its contents, or of evenly spaced blocks of them. Empty if it is no readable local file."""
    path = path.removeprefix("file://")
    with ignoring(OSError, ValueError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                size = os.fstat(file.fileno()).st_size
                digest = xxhash.xxh3_64(str(size).encode())
                blocks = 1 if size <= most_bytes else 4 if most_bytes < 1 << 20 else 16
                length = most_bytes // blocks
                for number in range(blocks):
                    file.seek(number * (size - length) // (blocks - 1 or 1))
                    digest.update(file.read(min(length, size)))
                return digest.hexdigest()
    return ""
