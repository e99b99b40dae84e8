"""The job's surroundings: a /dev/shm and a checkpoint disk that no other process on the machine can see."""

from __future__ import annotations

import contextlib
import os
import resource
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from tests.support.torchrun import ROOT

SHM = Path("/dev/shm")
_ISOLATED = "CHAOS_ISOLATED_PID"


def isolate() -> None:
    """Start this command again in mount and IPC namespaces of its own, unless it is in them."""
    if os.environ.get(_ISOLATED) != str(os.getpid()):
        os.environ[_ISOLATED] = str(os.getpid())
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", PYTHONUNBUFFERED="1")
        as_root = ["--map-root-user"] if os.geteuid() else []
        os.execvp("unshare", ["unshare", *as_root, "--mount", "--ipc", sys.executable, *sys.orig_argv[1:]])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # SIGQUIT and SIGXCPU would dump core.
    # A handler, unlike the SIG_IGN of nohup or of a background job, is not passed on to the job.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.default_int_handler)


@contextlib.contextmanager
def tmpfs(path: Path, megabytes: int) -> Iterator[None]:
    if os.environ.get(_ISOLATED) != str(os.getpid()):
        raise RuntimeError("call isolate() first, or the whole machine would see this mount")
    path.mkdir(exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "chaos", path], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


def delete_commit_folders() -> None:
    """Delete the job's folders in /dev/shm, as logind does at a logout."""
    for folder in SHM.glob("dualplane-commits-*"):
        shutil.rmtree(folder, ignore_errors=True)


def fill_disk(filler: IO[bytes]) -> None:
    """Grow a file by all the space that is free on its disk."""
    descriptor = filler.fileno()
    disk = os.fstatvfs(descriptor)
    with contextlib.suppress(OSError):  # Nothing is free, or the job was quicker.
        os.posix_fallocate(descriptor, os.fstat(descriptor).st_size, disk.f_bavail * disk.f_frsize)
