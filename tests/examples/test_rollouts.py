"""The trainer and its inference ranks, each started as its own command."""

from __future__ import annotations

import re
import sys
from contextlib import ExitStack

import pytest

from tests.examples.support import EXAMPLES
from tests.support.torchrun import Job, free_port

pytestmark = pytest.mark.long


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_the_policy_learns_from_rollouts_of_its_newest_weights(device):
    command = [sys.executable, EXAMPLES / "rollouts/main.py", "--world-size=3", f"--port={free_port()}"]
    with ExitStack() as stack:
        jobs = [stack.enter_context(Job([*command, f"--rank={rank}", f"--device={device}"])) for rank in range(3)]
        finished = [job.wait() for job in jobs]
    assert [returncode for returncode, _ in finished] == [0, 0, 0], finished
    updates = re.findall(r"32 rollouts of weights \[(\d+)\], (\d+)% reach", finished[0].output)
    assert [int(version) for version, _ in updates] == list(range(20))
    assert int(updates[0][1]) <= 60
    assert int(updates[-1][1]) >= 90
