"""Run real commands, torchrun above all, with a time limit, and leave no process behind."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

T = TypeVar("T")

ROOT = Path(__file__).resolve().parents[2]
TORCHRUN = (sys.executable, "-m", "torch.distributed.run")


class Finished(NamedTuple):
    returncode: int
    output: str  # stdout and stderr together


class Job:
    """A running command and all that it starts. Leaving the `with` block kills whatever is left of them.

    Its processes are known by a mark in their environment, so those that change session or parent are found too.
    The repository is on their PYTHONPATH, so scripts can import from `tests`.
    """

    def __init__(
        self, command: Sequence[object], *, env: Mapping[str, str] | None = None, cwd: Path | str | None = None
    ) -> None:
        self._mark = uuid.uuid4().hex
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - closed by close()
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        defaults = {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1", "PYTHONPATH": path}
        self.process = subprocess.Popen(
            [*_tied_to_us(), *map(str, command)],
            env={**os.environ, **defaults, **(env or {}), "TEST_JOB_MARK": self._mark},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self.pid = self.process.pid

    @property
    def output(self) -> str:
        """What has been printed so far."""
        descriptor = self._log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def pids(self) -> list[int]:
        """The job's live processes."""
        return [pid for pid, environ in read_processes("environ") if self._mark.encode() in environ]

    def poll(self) -> int | None:
        """The command's exit code, once it has one."""
        return self.process.poll()

    def wait(self, timeout: float = 90) -> Finished:
        """Wait for the command itself to exit."""
        try:
            return Finished(self.process.wait(timeout), self.output)
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"still running after {timeout} s. Output:\n{self.output}") from None

    def until(self, condition: Callable[[], T], timeout: float = 60) -> T:
        """Wait for `condition()` to be true, and return it. Fails if the command exits first."""
        deadline = time.monotonic() + timeout
        while True:
            returncode = self.process.poll()
            if result := condition():
                return result
            if returncode is not None:
                raise ChildProcessError(f"exited with {returncode} before the condition held. Output:\n{self.output}")
            if time.monotonic() > deadline:
                raise TimeoutError(f"the condition did not hold within {timeout} s. Output:\n{self.output}")
            time.sleep(0.01)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        kill_all(self.pids)
        self._log.close()

    def __enter__(self) -> Job:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _tied_to_us() -> list[str]:
    """A prefix that has a command sent SIGTERM if the test run is killed. The tie is to the thread that starts it."""
    is_possible = shutil.which("setpriv") and threading.current_thread() is threading.main_thread()
    return ["setpriv", "--pdeathsig=TERM"] if is_possible else []


def start_torchrun(
    *arguments: object,
    nproc: int = 2,
    max_restarts: int = 0,
    env: Mapping[str, str] | None = None,
    cwd: Path | str | None = None,
) -> Job:
    """Start `torchrun --standalone` on loopback. `arguments` are further flags, then the script and its own."""
    flags = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={nproc}", f"--max-restarts={max_restarts}"]
    return Job([*TORCHRUN, *flags, *arguments], env={"GLOO_SOCKET_IFNAME": "lo", **(env or {})}, cwd=cwd)


def run_torchrun(
    *arguments: object,
    nproc: int = 2,
    max_restarts: int = 0,
    env: Mapping[str, str] | None = None,
    cwd: Path | str | None = None,
    timeout: float = 90,
) -> Finished:
    """Run a script to its end under `torchrun --standalone`."""
    with start_torchrun(*arguments, nproc=nproc, max_restarts=max_restarts, env=env, cwd=cwd) as job:
        return job.wait(timeout)


def without_optional_packages(*more: str) -> dict[str, str]:
    """The variables of a job that sees neither these packages nor those that frameworks import only if they are there.

    That takes seconds off each start of a process. It is not for `gpu` tests, which have a sitecustomize of their own.
    """
    optional = ("datasets", "matplotlib", "pandas", "scipy", "sklearn", "timm", "torchao", "torchvision")
    path = [str(Path(__file__).with_name("hiding")), str(ROOT), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, path)), "TEST_HIDDEN_PACKAGES": " ".join([*optional, *more])}


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def read_processes(entry: str, read: Callable[[Path], T] = Path.read_bytes) -> Iterator[tuple[int, T]]:
    """Yield each live process's id and its /proc/<pid>/<entry>."""
    for name in os.listdir("/proc"):
        if name.isdigit():
            try:
                yield int(name), read(Path("/proc", name, entry))
            except OSError:
                continue


def signal_all(pids: Iterable[int], number: int) -> None:
    """Signal those of the processes that still exist."""
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def kill_all(find: Callable[[], Sequence[int]], timeout: float = 20) -> None:
    """SIGKILL the processes that `find` lists, until it lists none."""
    deadline = time.monotonic() + timeout
    while pids := find():
        if time.monotonic() > deadline:
            raise TimeoutError(f"processes {pids} outlived SIGKILL")
        signal_all(pids, signal.SIGKILL)
        time.sleep(0.01)
