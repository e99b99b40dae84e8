"""Slots: where one part of a commit lies in a host's memory.

Each part has two. A commit unseals the spare one, fills it and seals it, so that whenever a process dies the other
holds a whole commit.
"""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import msgpack
import xxhash
from torch import Tensor

from dualplane.elastic.commit.memory import segments
from dualplane.elastic.commit.memory.segments import Segment
from dualplane.elastic.items.names import GLOBAL_GENERATORS
from dualplane.elastic.snapshot import HOST_CODEC, Commit, CommitPart, Entry, Record, Sharded, raw_bytes, view
from dualplane.errors import raise_if_interruption
from dualplane.system import lifetime
from dualplane.system.jobs import Job

WHOLE = "whole"
_HEADROOM = 1 << 16  # With a 64th of the size, so that a growing value does not cost new pages at each commit.
_TRIES = 3  # To make a slot while its folder is being deleted.


class Destination(NamedTuple):
    """The place on disk where a commit belongs, for whoever finds it in memory after its job has gone."""

    directory: bytes
    keep: int
    ranks: tuple[int, ...]  # Those that share the directory.
    job: str
    host: str
    inode: int  # To find the directory if it is renamed.
    volume: str  # What was mounted there, to tell a deleted directory from one that is out of sight.


class Seal(NamedTuple):
    """The table of contents of a filled slot: its commit, its records, and where each tensor starts."""

    commit: Commit
    author: int
    entries: list[Entry]
    offsets: list[int]
    destination: Destination | None

    def pack(self) -> bytes:
        body: bytes = msgpack.packb(self)
        return xxhash.xxh3_64_digest(body) + body

    @classmethod
    def unpack(cls, packed: bytes) -> Seal | None:
        if packed[:8] != xxhash.xxh3_64_digest(packed[8:]):
            return None
        commit, author, rows, offsets, destination = msgpack.unpackb(packed[8:], use_list=False)
        entries = [Entry(*row)._replace(sharded=tuple(Sharded(*one) for one in row[5])) for row in rows]
        return cls(Commit(*commit), author, entries, list(offsets), destination and Destination(*destination))


class Slot:
    """Room for one part: a segment with the tensors and then the seal, and a link that says where the seal is.

    The process that looks after a slot remembers both, so it still has the commit if the folder is deleted.
    """

    def __init__(self, folder: Path, name: str, make_folder: Callable[[], None]) -> None:
        self.is_shards = not name.startswith(WHOLE)
        self.segment: Segment | None = None
        self.reader: Job[Any] | None = None  # A background copy out of it, which `open` waits for.
        self._data_path = folder / f"{name}.data"
        self._link_path = folder / f"{name}.seal"
        self._make_folder = make_folder
        self._buffer: Tensor | None = None
        self._pending: tuple[Seal, str] | None = None  # The seal and its link's text, from `open` on.
        self._sealed: tuple[Seal, str] | None = None  # The same, once this process has sealed or kept it.

    @property
    def commit(self) -> Commit | None:
        """What this process has sealed or kept here."""
        return self._sealed[0].commit if self._sealed else None

    @property
    def buffer(self) -> Tensor:
        if self._buffer is None:
            raise FileNotFoundError(f"{self._data_path} is not attached")
        return self._buffer

    def attach(self, segment: Segment | None) -> None:
        if segment is not None and segment != self.segment:
            self._buffer = segments.attach(self._data_path, segment)
            self.segment = segment

    def open(self, seal: Seal, nbytes: int) -> None:
        """Forget what the slot holds, and make room for `nbytes` of tensors."""
        if self.reader is not None:
            self.reader.join()
            self.reader = None
        self.unseal()
        packed = seal.pack()
        end = nbytes + len(packed)
        found = segments.find(self._data_path)
        if found is None or found.nbytes < end or not self._can_attach(found):
            self._renew(end + end // 64 + _HEADROOM)
        self.write(nbytes, packed)
        self._pending = seal, f"{seal.commit.id} {nbytes} {end}"

    def seal(self) -> None:
        self._sealed = self._pending
        self._pending = None
        self.publish()

    def publish(self) -> None:
        """Let other processes find the sealed commit, in new memory if its own has been deleted."""
        if self._sealed is None:
            return
        if segments.find(self._data_path) != self.segment:
            self._renew(len(self.buffer), self.buffer)
        with contextlib.suppress(FileExistsError, FileNotFoundError):
            self._link_path.symlink_to(self._sealed[1])

    def unseal(self) -> None:
        self._sealed = None
        self._link_path.unlink(missing_ok=True)

    def keep_if(self, commit: Commit | None) -> None:
        """Look after the slot from now on if it holds this commit, and otherwise unseal it."""
        found = self._read_sealed() if commit is not None and self.holds(commit) else None
        if found is None:
            self.unseal()
        self._sealed = found

    def drop(self) -> None:
        self.unseal()
        segments.remove(self._data_path, self.segment)
        self.segment = self._buffer = None

    def holds(self, commit: Commit) -> bool:
        return self.commit == commit or (lifetime.read_link(self._link_path) or "").startswith(commit.id)

    def read_seal(self) -> Seal | None:
        found = self._read_sealed()
        return found[0] if found else None

    def read(self, seal: Seal) -> CommitPart:
        """The sealed part, as views that hold until the slot is opened again."""
        buffer = self.buffer
        offsets = iter(seal.offsets)
        records = []
        for entry in seal.entries:
            specs = HOST_CODEC.specs(entry.skeleton)
            records.append(Record(entry, specs, [view(buffer, next(offsets), spec) for spec in specs]))
        return CommitPart(seal.commit, seal.author, records, self.is_shards)

    def write(self, offset: int, data: bytes) -> None:
        self.buffer.numpy().data[offset : offset + len(data)] = data

    def fetch(self, offset: int, nbytes: int) -> bytes:
        return bytes(self.buffer.numpy().data[offset : offset + nbytes])

    def _read_sealed(self) -> tuple[Seal, str] | None:
        if (sealed := self._sealed) is not None:
            return sealed
        text = lifetime.read_link(self._link_path)
        if text is None or not self._can_attach(segments.find(self._data_path)):
            return None
        commit, start, end = text.split()
        seal = Seal.unpack(self.fetch(int(start), int(end) - int(start)))
        return (seal, text) if seal is not None and seal.commit.id == commit else None

    def _can_attach(self, segment: Segment | None) -> bool:
        try:
            self.attach(segment)
        except OSError as error:
            raise_if_interruption(error)
            if error.errno not in (errno.ENOENT, errno.EINVAL, errno.EIDRM):
                raise  # It is there, and must not pass for absent.
            return False
        return segment is not None

    def _renew(self, nbytes: int, content: Tensor | None = None) -> None:
        if content is None:
            self._buffer = None
        for tries_left in reversed(range(_TRIES)):
            try:
                self._make_folder()
                segments.remove(self._data_path, self.segment)
                segments.create(self._data_path, nbytes)
                segment = segments.find(self._data_path) or Segment(0, 0, True)
                buffer = segments.attach(self._data_path, segment)
                break
            except FileNotFoundError:
                if not tries_left:
                    raise
        if content is not None:
            buffer[: len(content)] = content
        self.segment = segment
        self._buffer = buffer


Sealed = dict[Commit, list[tuple[Slot, Seal]]]  # Slots by their commit, the newest first.


class DoubleBuffer:
    """The two slots of one part."""

    def __init__(self, folder: Path, name: str, make_folder: Callable[[], None]) -> None:
        self.slots = (Slot(folder, f"{name}.0", make_folder), Slot(folder, f"{name}.1", make_folder))

    def sealed(self) -> list[tuple[Slot, Seal]]:
        return [(slot, seal) for slot in self.slots if (seal := slot.read_seal()) is not None]

    def spare(self, keep: Commit | None) -> Slot:
        """The slot that does not hold `keep`."""
        return self.slots[1] if keep is not None and self.slots[0].commit == keep else self.slots[0]

    def has_news(self) -> bool:
        """Whether the two slots differ in anything but the global generators."""
        sealed = self.sealed()
        if len(sealed) < 2:
            return True
        first, second = ([entry for entry in seal.entries if entry.name != GLOBAL_GENERATORS] for _, seal in sealed)
        if first != second:
            return True
        pairs = zip(*(slot.read(seal).tensors for slot, seal in sealed), strict=False)
        return any(len({xxhash.xxh3_128_digest(raw_bytes(one)) for one in pair}) > 1 for pair in pairs)


def destination_of(slots: Iterable[tuple[Slot, Seal]]) -> Destination | None:
    """Where the commit in these slots belongs. None if it has no directory, or came from there."""
    return next((seal.destination for _, seal in slots if seal.destination), None)
