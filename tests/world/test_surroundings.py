"""Opening a context under torch's and the launchers' less usual settings."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import dualplane as dp
from dualplane.testing._processes import run_ranks
from dualplane.world import devices
from tests.support.failures import PROMPTLY, assert_blames, caught, die, my_rank, play, results
from tests.support.torchrun import run_torchrun


def _die_before_the_first_call(ctx):
    if ctx.rank == 1:
        time.sleep(0.3)
        die()
    signal.alarm(2 * PROMPTLY)  # a hang inside gloo ends the process
    return caught(ctx.barrier), os.environ["TORCH_GLOO_LAZY_INIT"]


def test_a_death_is_noticed_where_gloo_would_connect_at_the_first_call(monkeypatch):
    monkeypatch.setenv("TORCH_GLOO_LAZY_INIT", "1")
    outcomes = play(_die_before_the_first_call, 3, shared_memory=False)[::2]
    assert [outcome.exitcode for outcome in outcomes] == [0, 0]
    for error, setting in results(outcomes):
        assert_blames(error, dp.PeerLostError, [1])
        assert setting == "1"


def _train_at_debug_level_detail():
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    with dp.CommContext() as ctx:
        model = dp.DDP(ctx, torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)))
        for _ in range(3):
            model(torch.randn(4, 2)).square().sum().backward()
        first, second = ctx.all_gather(model.module[0].weight.grad)
        assert torch.equal(first, second)
        with dp.CommContext() as adopter:
            assert adopter.all_reduce(1) == 2
        with pytest.raises(RuntimeError, match="mismatch between collectives"):  # what that level is for
            dist.all_reduce(torch.ones(1 + ctx.rank))
        ctx.barrier()


def test_debug_level_detail():
    results(run_ranks(_train_at_debug_level_detail, 2))


def _join_with_or_without_a_default_group(path, owner):
    rank = my_rank()
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        del os.environ[name]
    if rank == owner:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with dp.CommContext(store=dist.FileStore(path), rank=rank, world_size=2, timeout=PROMPTLY) as ctx:
        total = torch.ones(1)
        dist.all_reduce(total, group=ctx.control_group)
        return ctx.all_gather(dist.is_initialized()), total.item()


@pytest.mark.parametrize(("owner", "expected"), [(0, [True, False]), (1, [False, True]), (None, [True, True])])
def test_a_default_group_is_made_only_if_no_process_has_one(tmp_path, owner, expected):
    outcomes = run_ranks(_join_with_or_without_a_default_group, 2, str(tmp_path / "store"), owner)
    assert results(outcomes) == [(expected, 2)] * 2


def _open_with_virtual_local_ranks():
    """Two agents with two workers each, on one machine."""
    os.environ.update(LOCAL_RANK="0", GROUP_RANK=str(my_rank() // 2))
    indices = []
    choose_device = devices.choose_device
    devices.choose_device = lambda wanted, index, group: (indices.append(index), choose_device(wanted, index, group))[1]
    with dp.CommContext() as ctx, dp.CommContext() as adopter:
        return ctx.local_rank, adopter.local_rank, indices


def test_virtual_local_ranks_pick_the_device_but_are_not_the_local_rank():
    assert results(run_ranks(_open_with_virtual_local_ranks, 4)) == [(0, 0, [0, 0]), (1, 1, [0, 0])] * 2


@pytest.mark.long
def test_torchrun_s_virtual_local_rank(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import dualplane as dp\nctx = dp.CommContext(device='cpu')\nprint(ctx.all_gather(ctx.local_rank))"
    )
    code, output = run_torchrun("--virtual-local-rank", script)
    assert (code, output.count("[0, 1]")) == (0, 2), output
