"""Slots: where one part of a commit lies in a host's memory.

Each part has two. A commit unseals the spare one, fills it and seals it, so that whenever a process dies the other
holds a whole commit. While the copy of shards to another host lags, up to two more hold the commits that it needs.
"""

from __future__ import annotations

import errno
import struct
import threading
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import msgpack
import xxhash
from torch import Tensor

from dualplane.codec.skeleton import pack
from dualplane.elastic.commit.memory import segments
from dualplane.elastic.commit.memory.segments import Segment
from dualplane.elastic.items.names import GLOBAL_GENERATORS
from dualplane.elastic.snapshot import HOST_CODEC, Commit, CommitPart, Entry, Record, raw_bytes, view
from dualplane.errors import StateError, raise_if_interruption
from dualplane.system.jobs import Job

WHOLE = "whole"
_HEADER = struct.Struct("=2Q")  # Where the seal starts and ends.
_HEADROOM = 1 << 16  # With a 64th of the size, so that a growing value does not cost new pages at each commit.
_SLOTS = 4  # For the last commit, the next, the one that is mirrored, and the one that is being mirrored.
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
        body: bytes = pack(self)
        return xxhash.xxh3_64_digest(body) + body

    @classmethod
    def unpack(cls, packed: bytes) -> Seal | None:
        if packed[:8] != xxhash.xxh3_64_digest(packed[8:]):
            return None
        commit, author, rows, offsets, destination = msgpack.unpackb(packed[8:], use_list=False)
        entries = list(map(Entry.of_row, rows))
        return cls(Commit(*commit), author, entries, list(offsets), destination and Destination(*destination))


class Slot:
    """Room for one part: a segment with a header, the tensors and the seal. The header says where the seal is, if any.

    The process that looks after a slot keeps it attached, so it still has the commit if the folder is deleted.
    """

    def __init__(self, folder: Path, name: str, make_folder: Callable[[], None]) -> None:
        self.is_shards = not name.startswith(WHOLE)
        self.segment: Segment | None = None
        self.reader: Job[Any] | None = None  # A background copy out of it, which `open` waits for.
        self.was_short = False  # Whether the host has had no room for it, until someone takes note.
        self._data_path = folder / f"{name}.data"
        self._data_name = str(self._data_path)  # Each commit looks there, and a Path is slower.
        self._make_folder = make_folder
        self._buffer: Tensor | None = None
        self._bytes = memoryview(b"")  # The buffer's.
        self._pending: tuple[Seal, bytes] | None = None  # The seal and its header, from `open` on.
        self._sealed: tuple[Seal, bytes] | None = None  # The same, once this process has sealed or kept it.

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
            self._use(segment, segments.attach(self._data_path, segment))

    def open(self, seal: Seal, nbytes: int, *, has_helpers: bool) -> None:
        """Forget what the slot holds, and make room for `nbytes` of tensors, where any helpers can find it."""
        self.await_reader()
        packed = seal.pack()
        end = nbytes + len(packed)
        if self._sealed is not None and not has_helpers:  # If it has been deleted, `publish` will see to that.
            self._sealed = None
            self._clear_header()
            is_attached = True
        else:
            is_attached = self.unseal()
        if not is_attached or len(self._bytes) < end:
            self._renew(end + end // 64 + _HEADROOM)
        self.write(nbytes, packed)
        self._pending = seal, _HEADER.pack(nbytes, end)

    def seal(self) -> None:
        self._sealed = self._pending
        self._pending = None
        self.publish()

    def await_reader(self) -> None:
        if self.reader is not None:
            self.reader.join()
            self.reader = None

    def export(self, commit: Commit) -> tuple[int, int, Tensor]:
        """Where the seal starts and ends, and all bytes but the header, for another host's `open_for_copy`."""
        sealed = self._read_sealed()
        if sealed is None or sealed[0].commit != commit:
            raise StateError(f"commit {commit.number} is not sealed")
        start, end = _HEADER.unpack(sealed[1])
        return start, end, self.buffer[_HEADER.size : end]

    def open_for_copy(self, end: int, ranks_here: int) -> Tensor:
        """Forget what the slot holds, and return the room for what `export` has given. Raises StateError."""
        if not self.unseal() or len(self._bytes) < end:
            segments.require_spare_memory(end - len(self._bytes), ranks_here)
            self._renew(end + end // 64 + _HEADROOM)
        return self.buffer[_HEADER.size : end]

    def require_spare_memory(self, nbytes: int, ranks_here: int) -> None:
        """Before a slot gets its first memory, if only a lagging mirror makes it needed. Raises StateError."""
        if self.segment is None:
            self.was_short = True  # So it stays, if this raises.
            segments.require_spare_memory(nbytes, ranks_here)
            self.was_short = False

    def seal_copy(self, commit: Commit, start: int, end: int) -> None:
        seal = Seal.unpack(self.fetch(start, end - start))
        if seal is None or seal.commit != commit:
            raise StateError(f"the copy of commit {commit.number} arrived damaged")
        self._pending = seal, _HEADER.pack(start, end)
        self.seal()

    def publish(self) -> None:
        """Let other processes find the sealed commit, in new memory if its own has been deleted."""
        if self._sealed is None:
            return
        if segments.find(self._data_name) != self.segment:
            self._renew(len(self.buffer), self.buffer)
        _fence()
        self._bytes[: _HEADER.size] = self._sealed[1]

    def unseal(self) -> bool:
        """Returns whether it has a segment that others can find, which is then attached."""
        self._sealed = None
        is_attached = self._can_attach(segments.find(self._data_path))
        if self._bytes:
            self._clear_header()
        return is_attached

    def keep_if(self, commits: Collection[Commit]) -> None:
        """Look after the slot from now on if it holds one of these commits, and otherwise unseal it."""
        found = self._read_sealed() if commits else None
        if found is not None and found[0].commit in commits:
            self._sealed = found
        else:
            self.unseal()

    def drop(self) -> None:
        self.unseal()
        segments.remove(self._data_path, self.segment)
        self._use(None, None)

    def is_free(self, keep: Collection[Commit | None]) -> bool:
        return self._sealed is None or self._sealed[0].commit not in keep

    def holds(self, commit: Commit) -> bool:
        return (seal := self.read_seal()) is not None and seal.commit == commit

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
        self._bytes[offset : offset + len(data)] = data

    def fetch(self, offset: int, nbytes: int) -> bytes:
        return bytes(self._bytes[offset : offset + nbytes])

    def _use(self, segment: Segment | None, buffer: Tensor | None) -> None:
        self._bytes = memoryview(b"") if buffer is None else raw_bytes(buffer)
        self._buffer = buffer
        self.segment = segment

    def _clear_header(self) -> None:
        self._bytes[: _HEADER.size] = bytes(_HEADER.size)
        _fence()

    def _read_sealed(self) -> tuple[Seal, bytes] | None:
        """A header that is torn, or a seal that is being overwritten, fails the seal's checksum."""
        if (sealed := self._sealed) is not None:
            return sealed
        if not self._can_attach(segments.find(self._data_path)):
            return None
        _fence()
        header = self.fetch(0, _HEADER.size)
        _fence()
        start, end = _HEADER.unpack(header)
        seal = Seal.unpack(self.fetch(start, end - start))
        _fence()
        return (seal, header) if seal is not None and self.fetch(0, _HEADER.size) == header else None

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
            self._use(self.segment, None)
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
            except StateError:
                self.was_short = True
                self._use(None, content)
                raise
        if content is not None:
            buffer[_HEADER.size : len(content)] = content[_HEADER.size :]
        self._use(segment, buffer)


Sealed = dict[Commit, list[tuple[Slot, Seal]]]  # Slots by their commit, the newest first.


class DoubleBuffer:
    """The slots of one part. Only two have memory, unless more commits than the last are to be kept."""

    def __init__(self, folder: Path, name: str, make_folder: Callable[[], None]) -> None:
        self.slots = tuple(Slot(folder, f"{name}.{index}", make_folder) for index in range(_SLOTS))

    def sealed(self) -> list[tuple[Slot, Seal]]:
        return [(slot, seal) for slot in self.slots if (seal := slot.read_seal()) is not None]

    def spare(self, *keep: Commit | None) -> Slot:
        """A slot that holds none of `keep`, and if possible one that has memory."""
        for slot in self.slots:
            if slot.segment is not None and slot.is_free(keep):
                return slot
        return next(slot for slot in self.slots if slot.is_free(keep))

    def surplus(self, *keep: Commit | None) -> list[Slot]:
        """The slots that have memory, but for the spare one and those that hold any of `keep`."""
        return [slot for slot in self.slots if slot.segment is not None and slot.is_free(keep)][1:]

    def has_news(self) -> bool:
        """Whether the two newest commits differ in anything but the global generators."""
        sealed = sorted(self.sealed(), key=lambda one: one[1].commit)[-2:]
        if len(sealed) < 2:
            return True
        first, second = ([entry for entry in seal.entries if entry.name != GLOBAL_GENERATORS] for _, seal in sealed)
        if first != second:
            return True
        pairs = zip(*(slot.read(seal).tensors for slot, seal in sealed), strict=False)
        return any(len({xxhash.xxh3_128_digest(raw_bytes(one)) for one in pair}) > 1 for pair in pairs)


def _fence() -> None:
    """Keep this thread's reads and writes before the call ahead of those after it, as other processes see them."""
    lock = threading.Lock()
    with lock:
        pass
    with lock:  # ARM orders an acquire after a release, which neither does by itself.
        pass


def destination_of(slots: Iterable[tuple[Slot, Seal]]) -> Destination | None:
    """Where the commit in these slots belongs. None if it has no directory, or came from there."""
    return next((seal.destination for _, seal in slots if seal.destination), None)
