"""A directory's lease: claim files that their holders keep renewing, so that no lock or clock is shared by hosts.

A contender writes its claim and then lists the directory. It holds the lease if it finds no other live claim, and
otherwise withdraws. That takes only writing, listing and deleting, which NFS and object stores have too.
"""

from __future__ import annotations

import contextlib
import math
import os
import random
import secrets
import socket
import threading
import time
from pathlib import Path

import pydantic

from dualplane.elastic.disk.thread import note_progress
from dualplane.errors import StateError, ignoring, raise_if_interruption
from dualplane.system import lifetime

RENEWAL_SECONDS = 1.0
EXPIRY_SECONDS = 5.0  # A claim that is not renewed for so long is a dead job's.
_LEAST_WATCH = 0.4  # The share of that time for which it is watched, however old the file system says that it is.
_ENDING_SECONDS = 2.0  # A job waits so long for a live one, which may be its predecessor and about to end.
_LAST_WRITE_SECONDS = 30.0  # A rescuer waits so long for the rest of the job that it stands in for.
_POLL_SECONDS = 0.02
_JOB = ".owner-"
_RESCUE = ".rescuer"

_held: set[Lease] = set()
_names_in_use: set[str] = set()
_ever_held: set[str] = set()
os.register_at_fork(after_in_child=_held.clear)


class HeldError(StateError):
    """The error for a directory that another live job holds."""


class Claim(pydantic.BaseModel, frozen=True):
    """The process behind a claim file. The defaults stand for one that has yet to say."""

    host: str = "an unknown host"
    process: str = ""  # As a launch would be named after it.
    machine: str = ""
    directory: int = 0  # Its inode, by which a claim in a copy of the directory is told from the real one.

    def __str__(self) -> str:
        return f"pid {self.process.partition('-')[0] or '?'} on {self.host}"


class Lease:
    """One process's hold on a directory.

    A job's lease lasts for as long as it trains. A rescuer's lasts for as long as it writes what `job` left in memory.
    """

    def __init__(self, directory: Path, job: str, *, is_rescue: bool = False) -> None:
        self._directory = directory
        self._job = job
        self._is_rescue = is_rescue
        self._path = directory / f"{_RESCUE if is_rescue else _JOB + job}-{secrets.token_hex(6)}"
        self._released = threading.Event()
        _names_in_use.add(self._path.name)
        self._renewer = threading.Thread(target=self._renew, name="dualplane-lease", daemon=True)

    @property
    def is_acquired(self) -> bool:
        return self in _held

    def acquire(self) -> None:
        """Raises HeldError, or OSError if the directory cannot be written."""
        expired: set[Path] = set()
        while True:
            now = self.put()
            rivals = [path for path in self._other_claims() if path not in expired and not self._is_dead(path)]
            if not rivals:
                break
            self._path.unlink(missing_ok=True)
            if self._await_expiry(rivals[0], now):
                expired.add(rivals[0])
            time.sleep(random.SystemRandom().random() * _POLL_SECONDS)  # Two contenders must not keep in step.
        for path in self._other_claims():
            # A job that was only suspended finds its claim gone, and so learns that it has a successor.
            if (path in expired or self._is_dead(path)) and not (self._is_rescue and path.name.startswith(_JOB)):
                path.unlink(missing_ok=True)
        self._keep_renewing()

    def share(self) -> None:
        """Add this process to the holders of a lease that its job has."""
        self.put()
        self._keep_renewing()

    def follow(self, directory: Path) -> None:
        """The directory has been renamed, with the claim in it."""
        self._directory = directory
        self._path = directory / self._path.name

    def put(self) -> float:
        """Write the claim, and return the time by the file system's clock."""
        claim = Claim(
            host=socket.gethostname(),
            process=lifetime.launch_name(os.getpid()),
            machine=lifetime.machine(),
            directory=self._directory.stat().st_ino,
        )
        try:
            self._path.write_text(claim.model_dump_json())
        except OSError:
            with ignoring(OSError):
                self._path.unlink()
            raise
        return self._path.stat().st_mtime

    def require_no_successor(self) -> None:
        """Any rank of the job may ask. Raises HeldError."""
        names = os.listdir(self._directory)
        rivals = [name for name in names if name.startswith(_JOB) and not self._is_of_job(name)]
        if not any(map(self._is_of_job, names)) and (rivals or self.is_acquired):
            who = f" ({_read(self._directory / rivals[0])[0]})" if rivals else ""
            raise HeldError(f"another job{who} has taken the directory over while this one was silent")

    def release(self) -> None:
        if self.is_acquired:
            _held.discard(self)
            self._released.set()
            with ignoring(OSError):
                self._path.unlink()
            if self._renewer.is_alive():
                self._renewer.join(RENEWAL_SECONDS)

    def _other_claims(self) -> list[Path]:
        names = sorted(name for name in os.listdir(self._directory) if name.startswith((_JOB, _RESCUE)))
        if not self._is_rescue:  # Hosts that could not see each other's files at first each have a holder.
            names = [name for name in names if not self._is_of_job(name)]
        return [self._directory / name for name in names if name != self._path.name]

    def _is_of_job(self, name: str) -> bool:
        return name.startswith(f"{_JOB}{self._job}-")

    def _await_expiry(self, path: Path, now: float) -> bool:
        """Watch a claim until it has expired (True) or is gone (False). Raises HeldError if it stays alive."""
        _, last = _read(path)
        start = time.monotonic()
        expiry = start + max(EXPIRY_SECONDS - max(now - (last or now), 0), _LEAST_WATCH * EXPIRY_SECONDS)
        while not self._is_dead(path):
            claim, renewed = _read(path)
            if renewed is None:
                return False
            is_silent = renewed == last and time.monotonic() > expiry
            if is_silent and not self._is_local(claim):
                return True
            if is_silent or (renewed != last and time.monotonic() - start > self._timeout_for(path)):
                raise HeldError(
                    f"{self._directory} is held by a live job: {claim}. Two jobs would resume from each other's "
                    "state, so end that one, or give this one a directory of its own."
                )
            if renewed != last:
                last = renewed
                expiry = time.monotonic() + EXPIRY_SECONDS
            note_progress(self._directory)
            time.sleep(_POLL_SECONDS)
        return True

    def _timeout_for(self, path: Path) -> float:
        """For how many seconds a live claim is waited for."""
        if path.name.startswith(_RESCUE):
            return math.inf
        if not self._is_rescue:
            return _ENDING_SECONDS
        return _LAST_WRITE_SECONDS if self._is_of_job(path.name) else 0

    def _is_local(self, claim: Claim) -> bool:
        """Whether it is enough to look at the holder's process."""
        return claim.machine == lifetime.machine() and claim.directory == self._directory.stat().st_ino

    def _is_dead(self, path: Path) -> bool:
        claim, _ = _read(path)
        if claim.machine != lifetime.machine():
            return False
        if claim.process == lifetime.launch_name(os.getpid()) and path.name not in _names_in_use:
            return True  # It is from before an exec.
        return lifetime.has_ended(claim.process) or not self._is_local(claim)

    def _keep_renewing(self) -> None:
        _held.add(self)
        _ever_held.add(os.path.realpath(self._directory))
        with contextlib.suppress(RuntimeError):  # Early Python 3.12 starts no thread at exit.
            self._renewer.start()

    def _renew(self) -> None:
        while not self._released.wait(RENEWAL_SECONDS):
            with ignoring(OSError):
                os.utime(self._path)


def is_held_here(directory: Path) -> bool:
    """Whether this process holds the directory's lease, or has held it."""
    return os.path.realpath(directory) in _ever_held


def release_all() -> None:
    """The process is about to end, so a successor on another host need not wait."""
    for lease in list(_held):
        lease.release()


def _read(path: Path) -> tuple[Claim, float | None]:
    """A claim, and when it was last renewed: None if it is gone. Opening a file makes NFS ask the server."""
    try:
        with path.open("rb") as file:
            renewed = os.fstat(file.fileno()).st_mtime
            text = file.read()
    except OSError as error:
        raise_if_interruption(error)
        return Claim(), path.lstat().st_mtime if os.path.lexists(path) else None
    with contextlib.suppress(pydantic.ValidationError):
        return Claim.model_validate_json(text), renewed
    return Claim(), renewed
