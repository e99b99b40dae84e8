"""One State's memory on a host: a folder in /dev/shm that outlives the workers, and the locks of those who use it."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import itertools
import os
import secrets
import shutil
import weakref
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from dualplane.elastic.commit.memory import segments
from dualplane.elastic.commit.memory.slots import WHOLE, DoubleBuffer, Seal, Sealed, Slot, destination_of
from dualplane.elastic.snapshot import Commit
from dualplane.errors import ignoring, raise_if_interruption
from dualplane.system import lifetime

_RUN = "run"
_TOKEN = "token"
_FAILED = "failed"
_WRITTEN = "written"

_in_use: weakref.WeakSet[HostMemory] = weakref.WeakSet()


class HostMemory:
    """The double buffers of one State on this host. Making one touches nothing, so it can also look at a dead job's."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._token = secrets.token_hex(8)  # After `join`, the same in all the ranks that share the memory.
        # Not a bound method: in a cycle, the slots' pages would wait for the garbage collector.
        self._make_folder = functools.partial(HostMemory._make_again, weakref.proxy(self))
        self.whole = DoubleBuffer(folder, WHOLE, self._make_folder)
        self._shards: dict[int, DoubleBuffer] = {}
        self.mirrors: dict[int, Slot] = {}  # Copies of other hosts' shards: those that this process has looked at.
        self.receiving: set[Slot] = set()  # The mirror slots that another thread is filling.
        self._launch = ""
        self._bound: tuple[str, int] | None = None
        self._descriptor: int | None = None

    @property
    def run(self) -> str | None:
        """The id of the run whose directory these commits belong in."""
        return self.binding[0]

    @property
    def binding(self) -> tuple[str | None, int]:
        """The run, and the lowest rank of the host."""
        run, _, rank = (lifetime.read_link(self.folder / _RUN) or "").partition(" ")
        return run or None, int(rank or 0)

    @property
    def has_failed_write(self) -> bool:
        """Whether the last write to disk failed, in this start of the job or an earlier one."""
        return os.path.lexists(self.folder / _FAILED)

    def join(self, launch: str) -> str:
        """Make the folder, and hold a shared lock on it, which keeps sweeps away. Returns the memory's token."""
        self._launch = launch
        while not self._is_locked_in_place():
            self.unlock()
            with contextlib.suppress(FileNotFoundError):  # A sweep has just freed it.
                lifetime.claim(launch)
                self.folder.mkdir(exist_ok=True)
                self._descriptor = os.open(self.folder, os.O_RDONLY)
                fcntl.flock(self._descriptor, fcntl.LOCK_SH)
        _in_use.add(self)
        with contextlib.suppress(FileExistsError):
            (self.folder / _TOKEN).symlink_to(self._token)  # Made with its content in one step; the first rank wins.
        self._token = os.readlink(self.folder / _TOKEN)
        return self._token

    def bind(self, run: str, rank: int) -> None:
        self._bound = run, rank
        with contextlib.suppress(FileNotFoundError):
            lifetime.set_link(self.folder / _RUN, f"{run} {rank}")

    def note_failed_write(self) -> None:
        with ignoring(OSError):
            (self.folder / _FAILED).touch()

    def note_written(self, commit: Commit) -> None:
        """It is not written again, so deleting its checkpoint takes the run back to the one before."""
        with ignoring(OSError):
            lifetime.set_link(self.folder / _WRITTEN, commit.id)
            (self.folder / _FAILED).unlink()

    def shards(self, index: int) -> DoubleBuffer:
        """The double buffer of the host's `index`th rank."""
        if index not in self._shards:
            self._shards[index] = DoubleBuffer(self.folder, f"shards-{index}", self._make_folder)
        return self._shards[index]

    def shard_indices(self) -> list[int]:
        return sorted({*self._shards, *self._indices("shards-")})

    def mirror(self, index: int) -> Slot:
        if index not in self.mirrors:
            self.mirrors[index] = Slot(self.folder, f"mirror-{index}", self._make_folder)
        return self.mirrors[index]

    def mirror_indices(self) -> list[int]:
        return sorted({*self.mirrors, *self._indices("mirror-")})

    def sealed(self, *, with_mirrors: bool = True) -> Sealed:
        """Each commit's own slots come before its mirrors."""
        slots = [slot for buffer in (self.whole, *map(self.shards, self.shard_indices())) for slot in buffer.slots]
        slots += map(self.mirror, self.mirror_indices() if with_mirrors else ())
        found: Sealed = {}
        for slot in slots:
            if (seal := slot.read_seal()) is not None:
                found.setdefault(seal.commit, []).append((slot, seal))
        return dict(sorted(found.items(), reverse=True))

    def unwritten(self, *, with_mirrors: bool = False) -> Sealed:
        """Those of `sealed` that a directory may lack. Commit 0 holds no work.

        Mirrors are for a writer that has the directory to itself, since their authors may be writing the same files.
        """
        written = lifetime.read_link(self.folder / _WRITTEN)
        newer = itertools.takewhile(
            lambda sealed: sealed[0].id != written, self.sealed(with_mirrors=with_mirrors).items()
        )
        owed = {commit: self._owed(slots) for commit, slots in newer if commit.number}
        return {commit: slots for commit, slots in owed.items() if slots}

    def was_short(self) -> bool:
        """Whether one of the host's own slots has found no room since the last call."""
        short = [slot for slot in self._slots() if slot.was_short and slot not in self.mirrors.values()]
        for slot in short:
            slot.was_short = False
        return bool(short)

    def drop_shards_from(self, first: int, keep: Collection[Commit]) -> None:
        """Free the double buffers of ranks that this host no longer has, unless one of `keep` is in them."""
        for index in [index for index in self._shards if index >= first]:
            if not any(seal.commit in keep for _, seal in self._shards[index].sealed()):
                for slot in self._shards.pop(index).slots:
                    slot.drop()

    def drop_older(self, commit: Commit) -> None:
        """Free the slots that this process has sealed with an earlier commit."""
        for slot in self._slots():
            if slot.commit is not None and slot.commit < commit:
                slot.drop()

    @contextlib.contextmanager
    def writing(self, name: str, *, wait: bool) -> Iterator[bool]:
        """Keep the host's other processes from writing the same part to disk. False if one is, and not to `wait`."""
        with contextlib.ExitStack() as stack:
            try:
                lock = stack.enter_context((self.folder / f"writing-{name}").open("a"))
                stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # A forked child may keep the file open.
                fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                is_mine = True
            except OSError as error:
                raise_if_interruption(error)
                is_mine = not isinstance(error, BlockingIOError)  # With the folder gone, nobody else has the part.
            yield is_mine

    def close(self) -> None:
        """Leave the commits for whoever comes next, and let go of their pages."""
        try:
            for slot in self._slots():
                slot.publish()
        finally:
            self.unlock()
            self.whole = DoubleBuffer(self.folder, WHOLE, self._make_folder)
            self._shards = {}
            self.mirrors = {}

    def unlock(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def leave(self, attempt: str, rank: int, ranks_here: int) -> bool:
        """Note that a rank has ended well, and say whether all of the host's have."""
        with ignoring(OSError):
            (self.folder / f"left-{attempt}-{rank}").touch()
            return len(list(self.folder.glob(f"left-{attempt}-*"))) == ranks_here
        return False

    def _slots(self) -> list[Slot]:
        own = [slot for buffer in (self.whole, *self._shards.values()) for slot in buffer.slots]
        return [*own, *self.mirrors.values()]

    def _indices(self, prefix: str) -> list[int]:
        names: list[str] = []
        with contextlib.suppress(FileNotFoundError):
            names = [name for name in os.listdir(self.folder) if name.startswith(prefix) and name.endswith(".data")]
        return [int(name.split(".")[0].removeprefix(prefix)) for name in names]

    def _owed(self, slots: list[tuple[Slot, Seal]]) -> list[tuple[Slot, Seal]]:
        """Of one commit's slots, those that belong in this host's directory."""
        own = [one for one in slots if one[0] not in self.mirrors.values()]
        mirrors = slots[len(own) :]
        destination = destination_of(own)
        if destination is None:  # The host has joined since. It shares the directory if all others did.
            found = destination_of(mirrors)
            if found is None or len(found.ranks) < slots[0][1].commit.world_size:
                return []
            destination = found
        lacking = set(destination.ranks) - {seal.author for slot, seal in own if slot.is_shards}
        return own + list({one[1].author: one for one in mirrors if one[1].author in lacking}.values())

    def _make_again(self) -> None:
        """Bring the folder back if it has been deleted, as logind does at logout."""
        self.join(self._launch)
        if self._bound is not None:
            self.bind(*self._bound)

    def _is_locked_in_place(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return self._descriptor is not None and os.path.samestat(os.fstat(self._descriptor), self.folder.stat())
        return False


def free_if(folder: Path, may_free: Callable[[], bool]) -> None:
    """Hold a State's folder alone, and free it if it `may_free`. Not while a live rank or another sweep has it."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except FileNotFoundError:
        return
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor)
        stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        if lifetime.try_lock(descriptor) and folder.exists() and may_free():
            free(folder)


def free(folder: Path) -> None:
    """Free a State's memory, written or not, and its launch's folder if that empties it."""
    with contextlib.suppress(FileNotFoundError):
        for path in list(folder.glob("*.data")):
            segments.remove(path)
    shutil.rmtree(folder, ignore_errors=True)
    with ignoring(OSError):
        folder.parent.rmdir()


def _unlock_in_child() -> None:
    """An orphaned DataLoader worker must not pass for a live rank."""
    for memory in list(_in_use):
        memory.unlock()


os.register_at_fork(after_in_child=_unlock_in_child)
