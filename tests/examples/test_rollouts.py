"""The trainer and its inference ranks, each started as its own command."""

from __future__ import annotations

import re
import sys
from contextlib import ExitStack

import pytest

import dualplane as dp
from tests.examples.support import EXAMPLES, import_example
from tests.support.torchrun import Job, free_port
from tests.support.verify import verify

pytestmark = pytest.mark.long


def success_rates(device, updates):
    """The share of each update's rollouts that reach the goal. They must all come from its weights."""
    command = [sys.executable, EXAMPLES / "rollouts/main.py", "--world-size=3", f"--port={free_port()}"]
    command += [f"--device={device}", f"--updates={updates}"]
    with ExitStack() as stack:
        jobs = [stack.enter_context(Job([*command, f"--rank={rank}"])) for rank in range(3)]
        finished = [job.wait() for job in jobs]
    assert [returncode for returncode, _ in finished] == [0, 0, 0], finished
    found = re.findall(r"32 rollouts of weights \[(\d+)\], (\d+)% reach", finished[0].output)
    assert [int(version) for version, _ in found] == list(range(updates))
    return [int(percent) for _, percent in found]


ON_A_REAL_GPU = pytest.mark.gpu(real_only="20 simulated updates come too near the time limit")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=ON_A_REAL_GPU)])
def test_the_policy_learns_from_rollouts_of_its_newest_weights(device):
    rates = success_rates(device, 20)
    assert rates[0] <= 60
    assert rates[-1] >= 90


@pytest.mark.gpu
def test_weights_and_rollouts_pass_between_gpus():
    assert max(success_rates("cuda:0", 4)) > 0


def test_it_passes_dualplane_verify(tmp_path):
    script = [EXAMPLES / "rollouts/main.py", f"--port={free_port()}", "--checkpoint-dir=run"]
    code, output = verify(tmp_path, "--commits=4", "--nproc-per-node=3", *script)
    assert code == 0 and "through 4 resumes, one of them from disk" in output, output


def train(ctx, directory, updates):
    example = import_example("rollouts")
    state = example.make_state(ctx, directory)
    state.sync()
    if ctx.rank == 0:
        example.trainer(ctx, state, updates)
    else:
        example.inference(ctx, state, rollouts=2)


def test_it_resumes_with_more_inference_ranks(tmp_path):
    dp.testing.spawn(train, 2, tmp_path, 2, device="cpu")
    dp.testing.spawn(train, 3, tmp_path, 3, device="cpu")
    saved = dp.load_checkpoint(tmp_path)
    assert saved["version"] == 3 and saved["optimizer"][0]["state"][0]["step"] == 3
