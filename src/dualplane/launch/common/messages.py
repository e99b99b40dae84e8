"""The messages between a supervisor and its processes: first the requests, then the replies."""

from __future__ import annotations

import contextlib
import pickle
import traceback
from typing import Any, NamedTuple

from dualplane.errors import CommTimeoutError, PeerLostError, RemoteError


class ForkRequest(NamedTuple):
    """A request to fork, and let the copy answer on the socket that comes with this message."""


class ImportRequest(NamedTuple):
    """A request to import these modules."""

    modules: tuple[str, ...]


class LoadRequest(NamedTuple):
    """A request to load this `Program` or `LoggedScript`."""

    program: Any


class RunRequest(NamedTuple):
    """A request to become the worker, with these variables added to the environment."""

    environment: dict[str, str]
    is_restart: bool = False
    predecessor: int | None = None  # the pid of this rank's last worker, if it is killed but may not be gone yet


class Libraries(NamedTuple):
    """The modules that may be imported ahead of a script. All others are the user's own."""

    folders: tuple[str, ...]
    own_package: str  # that of a `-m` module, which is the user's wherever it is installed
    lazy: str  # the module that torch imports only on the way to the first step

    def hold(self, module: str, file: str) -> bool:
        return file.startswith(self.folders) and module.partition(".")[0] != self.own_package


class Statement(NamedTuple):
    """An import statement: `from module import names`, or `import module` if there are none."""

    module: str
    names: tuple[str, ...]


class Conditions(NamedTuple):
    """What a script can set that an import depends on."""

    variables: dict[str, str | None]  # those that differ from the environment at its start; None if removed
    path: list[str]
    argv: list[str]
    directory: str
    cpus: set[int]


class PreloadRequest(NamedTuple):
    """A request to make an import as a script has made it. It comes from that script's worker."""

    statement: Statement
    conditions: Conditions
    libraries: Libraries
    has_used_random: bool  # whether the script had seeded Python's generator by then, or drawn from it


class ScriptRequest(NamedTuple):
    """A request to become a drop-in worker, which runs this `Script` with these variables added to the environment."""

    script: Any
    environment: dict[str, str]
    libraries: Libraries
    wants_imports: bool  # whether to send a `PreloadRequest` for each library that it imports


class StalePreload(NamedTuple):
    """A worker's news that an import was made for it under other conditions than its script's."""

    statement: Statement
    is_exiting: bool  # It has done nothing that a peer could see, so another worker can take its place.


class Started(NamedTuple):
    """The first message of a new process."""

    pid: int


class Prepared(NamedTuple):
    """The reply to an import or a load. `hazard` is why the process can no longer fork safely, if it cannot."""

    hazard: str | None
    kept: dict[str, str]  # the variables of its place in the job that the imports have read


class StatusChange(NamedTuple):
    """The subreaper's news that a process has stopped, continued or ended. `status` is as `os.waitpid` gives it."""

    pid: int
    status: int


class Returned(NamedTuple):
    """The function's result, serialised."""

    result: bytes


class Exited(NamedTuple):
    """The end of a worker that has neither returned nor raised. The code is negative for a signal."""

    code: int


class Raised(NamedTuple):
    """An exception, in a form that can always be sent to another process."""

    text: str  # its type and its message
    traceback: str
    pickled: bytes
    blamed: tuple[int, ...]  # the other ranks that it holds responsible
    timed_out: bool
    fatal: bool  # no restart can help

    @classmethod
    def capture(cls, error: BaseException, *, fatal: bool = False) -> Raised:
        pickled = b""
        with contextlib.suppress(Exception):
            pickled = pickle.dumps(error)
        trace = "".join(traceback.format_exception(error))
        blamed = error.ranks if isinstance(error, PeerLostError | RemoteError | CommTimeoutError) else ()
        timed_out = isinstance(error, CommTimeoutError)
        return cls(f"{type(error).__name__}: {error}", trace, pickled, blamed, timed_out, fatal)

    def rebuild(self, origin: str, fallback: BaseException | None = None) -> BaseException | None:
        """The exception, with the text `origin` as its cause. `fallback` stands in if it did not survive pickling."""
        error = fallback
        with contextlib.suppress(Exception):
            error = pickle.loads(self.pickled)
        if error is not None:
            error.__cause__ = WorkerTraceback(origin)
        return error


class WorkerTraceback(Exception):
    """The cause of an exception from another process, which shows where it was raised."""
