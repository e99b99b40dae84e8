"""Which launch this process belongs to, where a launch's commit memory lies, and when a launch is over.

A launch is named `<pid>-<start time>[-<suffix>]` after a process that outlives its workers. Its memory is one private
folder in /dev/shm, with a folder in it for each State.
"""

import contextlib
import fcntl
import functools
import os
import re
import stat
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
import xxhash

from dualplane.errors import UsageError, ignoring, raise_if_interruption

BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
SHM = Path("/dev/shm")
ROOT = SHM if os.access(SHM, os.W_OK) else Path(tempfile.gettempdir())

_LAUNCH = re.compile(r"(?P<pid>\d+)-(?P<start>\d+)(-[\w.-]+)?")
_FOLDER = re.compile(rf"dualplane-commits-(?P<user>\d+)-(?P<namespace>\d+)-(?P<launch>{_LAUNCH.pattern})")
_WORKER_VARIABLES = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE")
RESTART_SECONDS = 600.0  # For how long torchrun in another container may be between two sets of workers.

_agent_launches: dict[object, str] = {}  # A worker whose wrapper has exited no longer descends from its agent.


class Launch(NamedTuple):
    """A launch of this user's that has memory on this host."""

    name: str
    folder: Path
    is_local: bool  # Its process ids are ours. Another container's mean nothing here.

    def is_over(self) -> bool:
        """Whether no worker will start for it again. Orphaned ones may still run."""
        if self.is_local:
            return has_ended(self.name)
        has_agent = self.name.count("-") > 1
        return not _is_locked(self.folder) and (not has_agent or idle_seconds(self.folder) > RESTART_SECONDS)


class ProcessStat(NamedTuple):
    """The part of /proc/<pid>/stat that psutil lacks: it has no flags, and its start time moves with the clock."""

    state: str
    flags: int
    start_ticks: str
    caught_signals: int  # a bit for each that has a handler


def read_stat(pid: int) -> ProcessStat:
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()  # The name may hold spaces.
    return ProcessStat(fields[0], int(fields[6]), fields[19], int(fields[31]))


def launch_name(pid: int) -> str:
    """Name a launch after a running process. The start time tells it from a later process with the same pid."""
    return f"{pid}-{read_stat(pid).start_ticks}"


def current_launch() -> str:
    """This process's launch: `DUALPLANE_LAUNCH`, else torchrun's agent or SLURM's step, else the process itself."""
    if given := os.environ.get("DUALPLANE_LAUNCH"):
        if not _LAUNCH.fullmatch(given):
            raise UsageError(f"DUALPLANE_LAUNCH must read <pid>-<start time>[-<suffix>], not {given!r}. Unset it.")
        return given
    worker = (os.getpid(), *map(os.environ.get, _WORKER_VARIABLES))
    if (known := _agent_launches.get(worker)) and not has_ended(known):
        return known
    with ignoring(OSError, psutil.Error):
        for process in _ancestors():
            if "TORCHELASTIC_RUN_ID" in os.environ:
                if not _started_as_worker(process):
                    # One process can be the agent of several runs in turn.
                    run = xxhash.xxh32_hexdigest(os.environb[b"TORCHELASTIC_RUN_ID"])
                    _agent_launches[worker] = f"{launch_name(process.pid)}-{run}"
                    return _agent_launches[worker]
            elif "SLURM_STEP_ID" in os.environ and process.name() == "slurmstepd":
                return launch_name(process.pid)
    return launch_name(os.getpid())


def is_supervised() -> bool:
    """Whether whoever started this process will release its launch's memory."""
    return bool(os.environ.get("DUALPLANE_LAUNCH"))


def is_restarted_warm() -> bool:
    """Whether `run_elastic` answers this process's failure, with a restart or by writing its commits."""
    return bool(os.environ.get("DUALPLANE_SUPERVISED"))


def is_restart() -> bool:
    """Whether commits in this launch's memory are the same job's. A shell's next command may be a new one."""
    return is_restarted_warm() or "TORCHELASTIC_RUN_ID" in os.environ


def is_unlaunched() -> bool:
    """Whether the launch is this process alone, and so ends with it."""
    return current_launch() == launch_name(os.getpid())


def folder_of(launch: str) -> Path:
    return ROOT / f"dualplane-commits-{os.getuid()}-{_pid_namespace()}-{launch}"


def claim(launch: str) -> Path:
    """Make a launch's folder, which only this user can enter."""
    folder = folder_of(launch)
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_mode & 0o077 or not _is_own(folder):
        raise PermissionError(f"{folder} is not a private folder of this user")
    return folder


def launches() -> Iterator[Launch]:
    for folder in sorted(ROOT.glob("dualplane-commits-*")):
        name = _FOLDER.fullmatch(folder.name)
        if name is not None and int(name["user"]) == os.getuid() and _is_own(folder):
            yield Launch(name["launch"], folder, int(name["namespace"]) == _pid_namespace())


def own_launches() -> list[Launch]:
    """Those of which this process is torchrun's agent."""
    prefix = f"{launch_name(os.getpid())}-"
    return [launch for launch in launches() if launch.is_local and launch.name.startswith(prefix)]


def state_folders(launch_folder: Path) -> list[Path]:
    with ignoring(OSError):
        return sorted(Path(entry) for entry in os.scandir(launch_folder) if entry.is_dir(follow_symlinks=False))
    return []


def has_ended(name: str) -> bool:
    """Whether the process that a launch is named after is gone."""
    pid, start, *_ = name.split("-")
    try:
        status = read_stat(int(pid))
    except (FileNotFoundError, ProcessLookupError):
        return True
    except OSError as error:
        raise_if_interruption(error)
        return False
    return status.state == "Z" or status.start_ticks != start


def idle_seconds(folder: Path) -> float:
    """For how long nothing has been committed in a launch's or a State's folder."""
    with ignoring(OSError):
        return time.time() - max(path.stat().st_mtime for path in (folder, *state_folders(folder)))
    return 0


@functools.cache
def machine() -> str:
    """A name that processes share only if their process ids mean the same."""
    return f"{BOOT_ID.read_text().strip()}-{_pid_namespace()}"


def set_link(path: Path, text: str) -> None:
    """Keep a short text as a link, which changes in one step and needs no room in /dev/shm."""
    draft = path.with_name(f".{path.name}-{os.urandom(4).hex()}")
    draft.symlink_to(text)
    draft.replace(path)


def read_link(path: Path) -> str | None:
    try:
        return os.readlink(path)
    except OSError as error:
        raise_if_interruption(error)
        return None


def try_lock(descriptor: int) -> bool:
    """Lock a folder of this host's for this process alone, unless another has a lock on it."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_own(folder: Path) -> bool:
    """Anyone can make a folder of any name in /dev/shm, and its commits say where they are to be written."""
    with ignoring(FileNotFoundError):
        found = folder.lstat()
        return stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid()
    return False


def _is_locked(folder: Path) -> bool:
    with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as stack:
        descriptor = os.open(folder, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        return not try_lock(descriptor)
    return False


def _ancestors() -> Iterator[psutil.Process]:
    """From the parent upwards. Lazily, since those further up may be hidden from this user."""
    pid = os.getppid()
    while pid > 0:
        process = psutil.Process(pid)
        yield process
        pid = process.ppid()


def _started_as_worker(process: psutil.Process) -> bool:
    """Whether a process was started with this worker's torchrun variables, as a wrapper script is."""
    variables = process.environ()
    return all(variables.get(name) == os.environ[name] for name in _WORKER_VARIABLES if name in os.environ)


def _pid_namespace() -> int:
    with ignoring(OSError):
        return os.stat("/proc/self/ns/pid").st_ino
    return 0
