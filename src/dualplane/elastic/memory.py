"""A host's commit memory: files in /dev/shm that outlive the workers.

Each part has a shelf of two slots. A commit unseals the spare slot, fills it and seals it, so that whenever a process
dies the other slot holds a whole commit.
"""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import logging
import mmap
import os
import secrets
import shutil
import threading
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, NamedTuple

import msgpack
import torch
import xxhash
from torch import Tensor

from dualplane.elastic import lifetime
from dualplane.elastic.snapshot import HOST_CODEC, Commit, Entry, Part, Record, Sharded, allocate, format_bytes, view

_log = logging.getLogger("dualplane")
_HEADROOM = 1 << 16  # So that a value that grows a little does not cost a new mapping at each commit.
_WHOLE = "whole"
_abandoned: dict[Path, int] = {}  # Folders to free at exit, and the process that is to do so.


class Seal(NamedTuple):
    """What a filled slot holds, and where each tensor starts."""

    commit: Commit
    author: int
    entries: list[Entry]
    offsets: list[int]

    def pack(self) -> bytes:
        body: bytes = msgpack.packb(self)
        return xxhash.xxh3_64_digest(body) + body

    @classmethod
    def unpack(cls, packed: bytes) -> Seal | None:
        if packed[:8] != xxhash.xxh3_64_digest(packed[8:]):
            return None
        commit, author, rows, offsets = msgpack.unpackb(packed[8:], use_list=False)
        entries = [Entry(*row)._replace(sharded=tuple(Sharded(*one) for one in row[-1])) for row in rows]
        return cls(Commit(*commit), author, entries, list(offsets))


class Slot:
    """Room for one part: a data file and its seal, or, where /dev/shm has no room, memory of this process."""

    def __init__(self, memory: HostMemory, name: str) -> None:
        self._memory, self._name = memory, name
        self._mapped: tuple[tuple[int, int], Tensor] | None = None
        self._private: Tensor | None = None
        self._private_seal: Seal | None = None
        self.reader: Future[Any] | None = None  # A background copy out of this slot.
        self.commit: Commit | None = None  # As this process last sealed or read it.

    @property
    def is_shared(self) -> bool:
        return self._private is None

    @property
    def buffer(self) -> Tensor:
        if self._private is not None:
            return self._private
        with self._path("data").open("r+b", buffering=0) as file:
            found = os.fstat(file.fileno())
            if self._mapped is None or self._mapped[0] != (found.st_ino, found.st_size):
                pages = mmap.mmap(file.fileno(), found.st_size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
                self._mapped = (found.st_ino, found.st_size), torch.frombuffer(pages, dtype=torch.uint8)
        return self._mapped[1]

    def open(self, nbytes: int) -> None:
        """Forget what the slot holds, and make room for `nbytes`."""
        if self.reader is not None:
            wait([self.reader])
            self.reader = None
        self.unseal()
        if self._memory.has_room:
            try:
                self._reserve(nbytes)
            except OSError as error:
                self._memory.give_up(error, nbytes)
        if not self._memory.has_room and (self._private is None or len(self._private) < nbytes):
            self.drop()
            self._private = allocate(nbytes + _HEADROOM)

    def seal(self, seal: Seal) -> None:
        if self._private is None:
            try:
                self._path("unsealed").write_bytes(seal.pack())
                self._path("unsealed").replace(self._path("seal"))
            except OSError as error:
                self._private = self.buffer
                self._memory.give_up(error, len(self._private))
        if self._private is not None:
            self._private_seal = seal
        self.commit = seal.commit

    def unseal(self) -> None:
        self.commit = self._private_seal = None
        self._remove("seal")

    def drop(self) -> None:
        self.unseal()
        self._remove("data")
        self._mapped = self._private = None

    def read_seal(self) -> Seal | None:
        if self._private is not None or self._memory.folder is None:
            return self._private_seal
        try:
            return Seal.unpack(self._path("seal").read_bytes())
        except OSError:
            return None

    def read(self, seal: Seal) -> Part:
        """The sealed part, as views that hold until the slot is opened again."""
        buffer, offsets, records = self.buffer, iter(seal.offsets), []
        for entry in seal.entries:
            specs = HOST_CODEC.specs(entry.skeleton)
            records.append(Record(entry, specs, [view(buffer, next(offsets), spec) for spec in specs]))
        return Part(seal.commit, seal.author, records, is_shards=not self._name.startswith(_WHOLE))

    def post(self, offset: int, note: bytes) -> None:
        """Write a note for another rank. A system call, unlike a store, is ordered after this rank's copying."""
        with self._path("data").open("r+b", buffering=0) as file:
            os.pwrite(file.fileno(), note, offset)

    def fetch(self, offset: int, nbytes: int) -> bytes:
        with self._path("data").open("rb", buffering=0) as file:
            return os.pread(file.fileno(), nbytes, offset)

    def _reserve(self, nbytes: int) -> None:
        descriptor = os.open(self._path("data"), os.O_RDWR | os.O_CREAT, 0o600)
        try:
            if os.fstat(descriptor).st_size <= nbytes:
                os.posix_fallocate(descriptor, 0, nbytes + _HEADROOM)  # Or a full /dev/shm would be a SIGBUS.
        finally:
            os.close(descriptor)

    def _remove(self, suffix: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._path(suffix).unlink()

    def _path(self, suffix: str) -> Path:
        if self._memory.folder is None:
            raise FileNotFoundError("there is no commit memory")
        return self._memory.folder / f"{self._name}.{suffix}"


class Shelf:
    """The two slots of one part."""

    def __init__(self, memory: HostMemory, name: str) -> None:
        self.slots = (Slot(memory, f"{name}.0"), Slot(memory, f"{name}.1"))

    def sealed(self) -> list[tuple[Slot, Seal]]:
        return [(slot, seal) for slot in self.slots if (seal := slot.read_seal()) is not None]

    def spare(self, keep: Commit | None) -> Slot:
        """The slot that does not hold `keep`."""
        return self.slots[1] if keep is not None and self.slots[0].commit == keep else self.slots[0]

    def keep_only(self, keep: Commit | None) -> None:
        """Unseal every other commit, so that one that lost an election cannot win a later one."""
        for slot in self.slots:
            seal = slot.read_seal()
            if seal is not None and seal.commit == keep:
                slot.commit = keep
            else:
                slot.unseal()


class HostMemory:
    """One State's memory on this host. Ranks that read the same `token` share it."""

    def __init__(self, key: str) -> None:
        self.folder: Path | None = None
        self.token = secrets.token_hex(8)
        self.has_room = True
        self.whole = Shelf(self, _WHOLE)
        self._shards: dict[int, Shelf] = {}
        self._trouble: OSError | None = None
        self._seats: int | None = None
        try:
            folder = lifetime.claim(lifetime.current_launch()) / key
            folder.mkdir(exist_ok=True)
            with contextlib.suppress(FileExistsError):
                (folder / "token").symlink_to(self.token)  # Made with its content in one step; the first rank wins.
            _abandoned.pop(folder, None)
            self.folder, self.token = folder, os.readlink(folder / "token")
        except OSError as error:
            self._trouble = error

    def shards(self, index: int) -> Shelf:
        """The shelf of the host's `index`th rank."""
        return self._shards.setdefault(index, Shelf(self, f"shards-{index}"))

    def shard_indices(self) -> list[int]:
        files = self.folder.glob("shards-*.data") if self.folder else ()
        return sorted({*self._shards, *(int(file.name.split(".")[0].removeprefix("shards-")) for file in files)})

    def drop_shards_from(self, first: int, keep: Commit | None) -> None:
        """Free the shelves of ranks that this host no longer has, unless `keep` is on them."""
        for index in [index for index in self._shards if index >= first]:
            if keep is None or keep not in (slot.commit for slot in self._shards[index].slots):
                for slot in self._shards.pop(index).slots:
                    slot.drop()

    def give_up(self, error: OSError, nbytes: int) -> None:
        if self.has_room:
            _log.warning(
                "Commits need %s in %s (two copies of %s), which is not to be had: %s. They stay in this process "
                "instead, so a restart recovers from peers or from disk. With Docker, raise --shm-size.",
                format_bytes(2 * nbytes),
                lifetime.ROOT,
                format_bytes(nbytes),
                self._trouble or error,
            )
            if self.folder is not None:
                with contextlib.suppress(OSError):
                    (self.folder / lifetime.FRAGILE).touch()
        self.has_room = False

    def announce(self, commit: Commit) -> None:
        """Let the launch's supervisor see that training has moved on."""
        if self.folder is not None and commit.number > 0:
            with contextlib.suppress(OSError):
                link = self.folder / f"{lifetime.NEWEST}-{os.getpid()}"
                link.symlink_to(commit.id)
                link.replace(self.folder / lifetime.NEWEST)

    def take_seat(self, seat: int) -> bool:
        """Lock one byte until `close`, unless a live process has it. A forked child does not inherit such a lock."""
        try:
            if self._seats is None and self.folder is not None:
                self._seats = os.open(self.folder / "seats", os.O_RDWR | os.O_CREAT, 0o600)
            if self._seats is not None:
                fcntl.lockf(self._seats, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, seat)
        except OSError:
            return False
        return self._seats is not None

    def leave(self, attempt: str, rank: int, ranks_here: int) -> None:
        """Note that a rank has ended well. The last one to do so frees the memory."""
        if self.folder is None:
            return
        with contextlib.suppress(OSError):
            (self.folder / f"left-{attempt}-{rank}").touch()
            if len(list(self.folder.glob(f"left-{attempt}-*"))) == ranks_here:
                _free(self.folder)

    def abandon(self) -> None:
        """Keep the memory for this process's next context, but no longer than the process lives."""
        if self.folder is not None:
            _abandoned[self.folder] = os.getpid()
            if not threading.main_thread().is_alive():
                _free_abandoned()

    def close(self) -> None:
        if self._seats is not None:
            os.close(self._seats)
        self.whole, self._shards = Shelf(self, _WHOLE), {}


def _free(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):
        folder.parent.rmdir()  # Fails while another State's memory is in it.


@atexit.register
def _free_abandoned() -> None:
    for folder, pid in _abandoned.items():
        if pid == os.getpid():
            _free(folder)
