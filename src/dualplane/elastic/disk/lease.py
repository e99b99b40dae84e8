"""A directory's lease: claim files that their holders keep renewing, so that no lock or clock is shared by hosts.

A contender writes its claim and then lists the directory. It holds the lease if it finds no other live claim, and
otherwise withdraws. That takes only writing, listing and deleting, which NFS and object stores have too.
"""

from __future__ import annotations

import contextlib
import math
import os
import random
import re
import secrets
import socket
import threading
import time
from pathlib import Path

import pydantic

from dualplane.elastic.storage import files, url
from dualplane.elastic.storage.requests import StoreError
from dualplane.elastic.storage.thread import note_progress
from dualplane.elastic.storage.url import Location, Url
from dualplane.errors import StateError, ignoring, raise_if_interruption
from dualplane.system import lifetime
from dualplane.system.agent_board import AgentBoard

RENEWAL_SECONDS = 1.0
EXPIRY_SECONDS = 5.0  # A claim that is not renewed for so long is a dead job's.
_LEAST_WATCH = 0.4  # The share of that time for which it is watched, however old the file system says that it is.
_ENDING_SECONDS = 2.0  # A job waits so long for a live one, which may be its predecessor and about to end.
_LAST_WRITE_SECONDS = 30.0  # A rescuer waits so long for the rest of the job that it stands in for.
_POLL_SECONDS = 0.02
_STORE_FACTOR = 3  # In a store, where requests are slow and cost money, renewal and expiry take so many times as long.
_STORE_POLL_SECONDS = 0.25
_PULSE = ".pulse"  # Where a claim cannot be touched, this file is written instead. Rewriting it would undo its removal.
_JOB = ".owner-"
_RESCUE = ".rescuer"
_CLAIM = re.compile(r"\.(owner|rescuer)-[^.]*")

_held: set[Lease] = set()
_names_in_use: set[str] = set()
_ever_held: set[Location] = set()
os.register_at_fork(after_in_child=_held.clear)


class HeldError(StateError):
    """The error for a directory that another live job holds."""


class Claim(pydantic.BaseModel, frozen=True):
    """The process behind a claim file. The defaults stand for one that has yet to say."""

    host: str = "an unknown host"
    process: str = ""  # As a launch would be named after it.
    machine: str = ""
    directory: int = 0  # Its inode, by which a claim in a copy of the directory is told from the real one.
    path: str = ""  # Likewise, for mounts whose inodes change.
    round: tuple[str, int] | None = None  # Of a worker in a job that can resize: the job, and the round's number.

    def __str__(self) -> str:
        return f"pid {self.process.partition('-')[0] or '?'} on {self.host}"


class Lease:
    """One process's hold on a directory.

    A job's lease lasts for as long as it trains. A rescuer's lasts for as long as it writes what `job` left in memory.
    """

    def __init__(self, directory: Location, job: str, *, is_rescue: bool = False) -> None:
        self._directory = directory
        self._job = job
        self._is_rescue = is_rescue
        self._path = directory / f"{_RESCUE if is_rescue else _JOB + job}-{secrets.token_hex(6)}"
        self._factor = _STORE_FACTOR if isinstance(directory, Url) else 1
        self._poll_seconds = _STORE_POLL_SECONDS if isinstance(directory, Url) else _POLL_SECONDS
        self._released = threading.Event()
        _names_in_use.add(self._path.name)
        self._renewer = threading.Thread(target=self._renew, name="dualplane-lease", daemon=True)

    @property
    def is_acquired(self) -> bool:
        return self in _held

    def acquire(self) -> None:
        """Raises HeldError, or OSError or StoreError if the directory cannot be written."""
        expired: set[Location] = set()
        while True:
            now = self.put()
            rivals = [path for path in self._other_claims() if path not in expired and not self._is_dead(path)]
            if not rivals:
                break
            _remove(self._path)
            if self._await_expiry(rivals[0], now):
                expired.add(rivals[0])
            time.sleep(random.SystemRandom().random() * self._poll_seconds)  # Contenders must not keep in step.
        for path in self._other_claims():
            # A job that was only suspended finds its claim gone, and so learns that it has a successor.
            if (path in expired or self._is_dead(path)) and not (self._is_rescue and path.name.startswith(_JOB)):
                _remove(path)
        names = files.names(self._directory, _JOB)
        files.delete(self._directory, [name for name in names if name.removesuffix(_PULSE) not in names])
        self._keep_renewing()

    def share(self) -> None:
        """Add this process to the holders of a lease that its job has."""
        self.put()
        self._keep_renewing()

    def follow(self, directory: Location) -> None:
        """The directory has been renamed, with the claim in it."""
        self._directory = directory
        self._path = directory / self._path.name

    def put(self) -> float:
        """Write the claim, and return the time by the file system's clock."""
        claim = Claim(
            host=socket.gethostname(),
            process=lifetime.launch_name(os.getpid()),
            machine=lifetime.machine(),
            directory=files.inode_of(self._directory),
            path=ascii(str(url.real(self._directory))),
            round=None if self._is_rescue else _present_round(),
        )
        try:
            files.put(self._path, claim.model_dump_json().encode())
        except OSError:
            with ignoring(OSError):
                _remove(self._path)
            raise
        return files.modified(self._path)

    def require_no_successor(self) -> None:
        """Any rank of the job may ask. Raises HeldError."""
        if self._is_rescue:
            if not self._claims(self._path.name):
                raise HeldError("another process has taken the directory over while this one was silent")
            return
        names = self._claims(_JOB)
        rivals = [name for name in names if not self._is_of_job(name)]
        if not any(map(self._is_of_job, names)) and (rivals or self.is_acquired):
            who = f" ({_read(self._directory / rivals[0])[0]})" if rivals else ""
            raise HeldError(f"another job{who} has taken the directory over while this one was silent")

    def is_held_by_job(self) -> bool:
        """Whether any rank of the job has a claim."""
        return self.is_acquired or bool(self._claims(f"{_JOB}{self._job}-"))

    def release(self) -> None:
        """Two threads may do so at a signal, and neither returns before the claim is gone."""
        if self.is_acquired:
            self._released.set()
            if self._renewer.is_alive():
                self._renewer.join(RENEWAL_SECONDS)
            with ignoring(OSError, StoreError):  # One that stays will expire.
                _remove(self._path, once=True)
            _held.discard(self)
            _names_in_use.discard(self._path.name)

    def _claims(self, prefix: str) -> list[str]:
        return sorted(name for name in files.names(self._directory, prefix) if _CLAIM.fullmatch(name))

    def _other_claims(self) -> list[Location]:
        names = self._claims(".")
        if not self._is_rescue:  # Hosts that could not see each other's files at first each have a holder.
            names = [name for name in names if not self._is_of_job(name)]
        return [self._directory / name for name in names if name != self._path.name]

    def _is_of_job(self, name: str) -> bool:
        return name.startswith(f"{_JOB}{self._job}-")

    def _await_expiry(self, path: Location, now: float) -> bool:
        """Watch a claim until it has expired (True) or is gone (False). Raises HeldError if it stays alive."""
        _, last = _read(path)
        start = time.monotonic()
        lifespan = EXPIRY_SECONDS * self._factor
        expiry = start + max(lifespan - max(now - (last or now), 0), _LEAST_WATCH * lifespan)
        while not self._is_dead(path):
            claim, renewed = _read(path)
            if renewed is None:
                return False
            is_silent = renewed == last and time.monotonic() > expiry
            if is_silent and not self._is_suspended_here(claim):
                return True
            if is_silent or (renewed != last and time.monotonic() - start > self._timeout_for(path)):
                raise HeldError(
                    f"{self._directory} is held by a live job: {claim}. Two jobs would resume from each other's "
                    "state, so end that one, or give this one a directory of its own."
                )
            if renewed != last:
                last = renewed
                expiry = time.monotonic() + lifespan
            note_progress(self._directory)
            time.sleep(self._poll_seconds)
        return True

    def _timeout_for(self, path: Location) -> float:
        """For how many seconds a live claim is waited for."""
        if path.name.startswith(_RESCUE):
            return math.inf
        if not self._is_rescue:
            return _ENDING_SECONDS
        return _LAST_WRITE_SECONDS if self._is_of_job(path.name) else 0

    def _is_local(self, claim: Claim) -> bool:
        """Whether it is enough to look at the holder's process."""
        is_here = claim.directory == files.inode_of(self._directory) or claim.path == ascii(
            str(url.real(self._directory))
        )
        return claim.machine == lifetime.machine() and is_here

    def _is_suspended_here(self, claim: Claim) -> bool:
        """For a silent claim. In a store, a process that runs on may just have failed to delete it."""
        if isinstance(self._directory, Url) and self._is_local(claim):
            with ignoring(OSError):
                return lifetime.read_stat(int(claim.process.partition("-")[0])).state in ("T", "t")
        return self._is_local(claim)

    def _is_dead(self, path: Location) -> bool:
        claim, _ = _read(path)
        if claim.machine != lifetime.machine():  # A round begins only once the workers of the last have been stopped.
            present = _present_round()
            return bool(claim.round and present and claim.round[0] == present[0] and claim.round[1] < present[1])
        if claim.process == lifetime.launch_name(os.getpid()) and path.name not in _names_in_use:
            return True  # It is from before an exec, or could not be deleted.
        return lifetime.has_ended(claim.process) or not self._is_local(claim)

    def _keep_renewing(self) -> None:
        _held.add(self)
        _ever_held.add(url.real(self._directory))
        with contextlib.suppress(RuntimeError):  # Early Python 3.12 starts no thread at exit.
            self._renewer.start()

    def _renew(self) -> None:
        while not self._released.wait(RENEWAL_SECONDS * self._factor):
            with ignoring(OSError, StoreError):
                if not _touch(self._path) and self._path.is_file() and not self._released.is_set():
                    files.put(_pulse_of(self._path), b"", once=True)


def is_held_here(directory: Location) -> bool:
    """Whether this process holds the directory's lease, or has held it."""
    return url.real(directory) in _ever_held


def release_all() -> None:
    """The process is about to end, so a successor on another host need not wait."""
    for lease in list(_held):
        lease.release()


def _present_round() -> tuple[str, int] | None:
    board = AgentBoard.find()
    return board.present_round() if board else None


def _read(path: Location) -> tuple[Claim, float | None]:
    """A claim, and when it was last renewed: None if it is gone."""
    try:
        renewed = files.modified(path)
        text = path.read_bytes()
    except OSError as error:
        raise_if_interruption(error)
        return Claim(), path.lstat().st_mtime if isinstance(path, Path) and os.path.lexists(path) else None
    with ignoring(OSError):
        renewed = max(renewed, files.modified(_pulse_of(path)))
    with contextlib.suppress(pydantic.ValidationError):
        return Claim.model_validate_json(text), renewed
    return Claim(), renewed


def _touch(path: Location) -> bool:
    """Whether its time could be set, as it cannot in a bucket."""
    if isinstance(path, Path):
        with ignoring(OSError):
            os.utime(path)
            return True
    return False


def _pulse_of(path: Location) -> Location:
    return path.parent / f"{path.name}{_PULSE}"


def _remove(path: Location, *, once: bool = False) -> None:
    files.delete(path.parent, [path.name, _pulse_of(path).name], once=once)
