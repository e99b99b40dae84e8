"""Run `dualplane verify`, and check that it leaves no process, memory or temporary file."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from dualplane.system import lifetime
from tests.support.torchrun import Finished, Job


@contextlib.contextmanager
def start_verify(cwd: Path, *words: object, env: Mapping[str, str] | None = None) -> Iterator[Job]:
    with tempfile.TemporaryDirectory() as temporary:
        env = {"TMPDIR": temporary, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", **(env or {})}
        with Job([sys.executable, "-m", "dualplane", "verify", *words], env=env, cwd=cwd) as job:
            yield job
            assert job.pids() == []
        assert os.listdir(temporary) == []
    assert [launch for launch in lifetime.launches() if launch.name.startswith(f"{job.pid}-")] == []


def verify(cwd: Path, *words: object, timeout: float = 110, env: Mapping[str, str] | None = None) -> Finished:
    with start_verify(cwd, *words, env=env) as job:
        return job.wait(timeout)
