"""Whole training jobs, killed and resized."""

import os

import pytest
import torch

import dualplane as dp
from tests.elastic import job
from tests.elastic.support import assert_same, die
from tests.support.torchrun import run_torchrun

pytestmark = pytest.mark.long

EVERY_SAMPLE = [(epoch, index) for epoch in range(3) for index in range(23)]


def _train(ctx, directory, noisy, stop=None, kill=False):
    def after_commit(state):
        if state.commits == stop and kill:
            die()
        return state.commits == stop

    return job.train(ctx, directory, noisy=noisy, after_commit=after_commit)


def test_a_job_killed_under_torchrun_ends_with_the_same_bits(tmp_path):
    expected = dp.testing.spawn(_train, 2, None, True, device="cpu")[0]
    finished = run_torchrun(job.__file__, tmp_path / "out.pt", 7, max_restarts=1)
    assert finished.returncode == 0, finished.output
    result = torch.load(tmp_path / "out.pt")
    assert result["resumed"] == ("memory", 7)
    assert finished.output.count("Recovered commit 7 from memory") == 1
    assert_same(result["model"], expected["model"])
    assert not os.path.exists(result["memory"])


def test_a_death_after_an_epoch_s_last_commit_steps_the_scheduler_once(cluster):
    expected = cluster.run(_train, "cc", None, True, device="cpu")[0]
    cluster.attempt(_train, "ab", None, True, 4, True, device="cpu")
    result = cluster.run(_train, "ab", None, True, device="cpu")[0]
    assert result["resumed"] == ("memory", 4)
    assert_same({**result, "resumed": None}, {**expected, "resumed": None})


def test_two_then_three_then_one_rank(tmp_path):
    expected = dp.testing.spawn(_train, 2, None, False, device="cpu")[0]
    dp.testing.spawn(_train, 2, tmp_path, False, 2, device="cpu")
    dp.testing.spawn(_train, 3, tmp_path, False, 8, device="cpu")
    [result] = dp.testing.spawn(_train, 1, tmp_path, False, device="cpu")
    assert result["resumed"] == ("disk", 8)
    assert sorted(result["seen"]) == EVERY_SAMPLE
    torch.testing.assert_close(result["model"], expected["model"], rtol=0, atol=1e-9)
