"""Which launch this process belongs to, and how long a launch's commit memory lives.

A launch is named `<pid>-<start time>[-<suffix>]` after a process that outlives its workers. Its memory is one private
folder in /dev/shm, which anyone may sweep away once that process is gone.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import stat
import time
from collections.abc import Iterator
from pathlib import Path

import xxhash

from dualplane.errors import UsageError

ROOT = Path("/dev/shm")
# In each State's folder. Neither takes a page of data, so both can be made in a full /dev/shm.
NEWEST = "newest"  # A link whose text is the id of the last commit that would outlive this host's workers.
FRAGILE = "fragile"  # An empty file, once commits have had to stay in a worker's own memory.

_LAUNCH = re.compile(r"(?P<pid>\d+)-(?P<start>\d+)(-[\w.-]+)?")
_FOLDER = re.compile(r"dualplane-commits-(?P<user>\d+)-(?P<namespace>\d+)-(?P<launch>.+)")
_WORKER_VARIABLES = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_ERROR_FILE")
_FOREIGN_IDLE_SECONDS = 24 * 3600  # Another container's pids mean nothing here, so its leftovers go by age.


def launch_name(pid: int) -> str:
    """Name a launch after a running process. The start time tells it from a later process with the same pid."""
    return f"{pid}-{_status(pid)[19]}"


def current_launch() -> str:
    """This process's launch: `DUALPLANE_LAUNCH`, else torchrun's agent or SLURM's step, else the process itself."""
    if given := os.environ.get("DUALPLANE_LAUNCH"):
        if not _LAUNCH.fullmatch(given):
            raise UsageError(f"DUALPLANE_LAUNCH must read <pid>-<start time>[-<suffix>], not {given!r}. Unset it.")
        return given
    with contextlib.suppress(OSError):
        for pid in _ancestors():
            if "TORCHELASTIC_RUN_ID" in os.environ:
                if not _started_as_worker(pid):
                    # One process can be the agent of several runs in turn.
                    return f"{launch_name(pid)}-{xxhash.xxh32_hexdigest(os.environb[b'TORCHELASTIC_RUN_ID'])}"
            elif "SLURM_STEP_ID" in os.environ and Path(f"/proc/{pid}/comm").read_text().strip() == "slurmstepd":
                return launch_name(pid)
    return launch_name(os.getpid())


def is_supervised() -> bool:
    """Whether whoever started this process will call `release` for its launch."""
    return bool(os.environ.get("DUALPLANE_LAUNCH"))


def is_unlaunched() -> bool:
    """Whether the launch is this process alone, and so ends with it."""
    return current_launch() == launch_name(os.getpid())


def folder_of(launch: str) -> Path:
    return ROOT / f"dualplane-commits-{os.getuid()}-{_pid_namespace()}-{launch}"


def claim(launch: str) -> Path:
    """Sweep dead launches, and return this one's folder, which only this user can enter."""
    sweep(but=launch)
    folder = folder_of(launch)
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise PermissionError(f"{folder} is not a private folder of this user")
    return folder


def release(launch: str) -> None:
    """Free a launch's memory on this host."""
    shutil.rmtree(folder_of(launch), ignore_errors=True)


def newest_commit(launch: str) -> str | None:
    """A token that changes with each commit that the launch makes on this host; None before the first."""
    ids = []
    with contextlib.suppress(OSError):
        ids = [os.readlink(link) for link in _marks(launch, NEWEST)]
    return "".join(ids) or None


def is_fragile(launch: str) -> bool:
    """Whether killing this host's workers could lose commits that are not on disk."""
    try:
        return bool(_marks(launch, FRAGILE))
    except OSError:
        return True


def sweep(but: str | None = None) -> None:
    """Free the memory of this user's launches that have ended."""
    for folder in ROOT.glob("dualplane-commits-*"):
        name = _FOLDER.fullmatch(folder.name)
        if name is None or int(name["user"]) != os.getuid() or name["launch"] == but:
            continue
        local = int(name["namespace"]) == _pid_namespace()
        if _has_ended(name["launch"]) if local else _is_idle(folder):
            shutil.rmtree(folder, ignore_errors=True)


def _marks(launch: str, name: str) -> list[Path]:
    return [state / name for state in sorted(folder_of(launch).iterdir()) if os.path.lexists(state / name)]


def _has_ended(launch: str) -> bool:
    name = _LAUNCH.fullmatch(launch)
    if name is None:
        return False
    try:
        status = _status(int(name["pid"]))
    except (FileNotFoundError, ProcessLookupError):
        return True
    except OSError:
        return False
    return status[0] == "Z" or status[19] != name["start"]


def _is_idle(folder: Path) -> bool:
    try:
        touched = max(path.stat().st_mtime for path in (folder, *folder.iterdir()))
    except OSError:
        return False
    return time.time() - touched > _FOREIGN_IDLE_SECONDS


def _status(pid: int) -> list[str]:
    """The fields of /proc/<pid>/stat that follow the command's name, which may itself hold spaces."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()


def _ancestors() -> Iterator[int]:
    pid = os.getppid()
    while pid > 0:
        yield pid
        pid = int(_status(pid)[1])


def _started_as_worker(pid: int) -> bool:
    """Whether a process was started with this worker's torchrun variables, as a wrapper script is."""
    variables = Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
    return all(
        os.fsencode(f"{name}={os.environ[name]}") in variables for name in _WORKER_VARIABLES if name in os.environ
    )


def _pid_namespace() -> int:
    try:
        return os.stat("/proc/self/ns/pid").st_ino
    except OSError:
        return 0
