"""dp.testing.spawn."""

import os
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist

import dualplane as dp
from dualplane.context import communicator_of
from dualplane.errors import UsageError
from dualplane.testing import _processes
from tests.support.failures import assert_blames, caught, die
from tests.support.torchrun import Job


def _describe(ctx, tag):
    return tag, ctx.rank, ctx.world_size, communicator_of(ctx).options.timeout, torch.rand(()).item()


@pytest.mark.parametrize("size", [1, 3])
def test_results_come_by_rank_and_ranks_draw_their_own_numbers(size):
    seen = dp.testing.spawn(_describe, size, "tag", timeout=77)
    assert [own[:4] for own in seen] == [("tag", rank, size, 77) for rank in range(size)]
    assert len({own[4] for own in seen}) == size


def _raise_on_the_last_rank(ctx):
    ctx.barrier()
    if ctx.rank == 2:
        raise KeyError("first")
    ctx.barrier() if ctx.rank else dist.barrier()


def test_the_first_failure_is_raised_with_its_traceback():
    with pytest.raises(KeyError, match="first") as info:
        dp.testing.spawn(_raise_on_the_last_rank, 3)
    assert "on rank 2" in str(info.value.__cause__)
    assert "in _raise_on_the_last_rank" in str(info.value.__cause__)


def _die_unnoticed(ctx):
    ctx.barrier()
    if ctx.rank == 1:
        die()


def test_a_death_that_no_peer_noticed_is_raised():
    assert_blames(caught(dp.testing.spawn, _die_unnoticed, 2), dp.PeerLostError, [1], f"{-signal.SIGKILL}")


def _outstay(ctx, path):
    pid = ctx.broadcast(os.getpid(), src=1)
    if ctx.rank == 0:
        path.write_text(str(pid))
        raise ValueError("done here")
    time.sleep(600)


def test_no_rank_outlives_a_failure(tmp_path, monkeypatch):
    monkeypatch.setattr(_processes, "_GRACE_SECONDS", 0.2)
    with pytest.raises(ValueError, match="done here"):
        dp.testing.spawn(_outstay, 2, tmp_path / "pid")
    assert not os.path.exists(f"/proc/{(tmp_path / 'pid').read_text()}")


@pytest.mark.parametrize(("fn", "size", "text"), [(lambda ctx: 1, 2, "top level"), (_describe, 0, "world_size=0")])
def test_bad_arguments(fn, size, text):
    assert_blames(caught(dp.testing.spawn, fn, size), UsageError, [], text)


AT_A_PROMPT = """
import dualplane as dp
from tests.testing.test_spawn import _describe

class Tag: ...
def main(ctx): ...

for arguments in [(main, 1), (_describe, 1, Tag())]:
    try:
        dp.testing.spawn(*arguments)
    except dp.DualplaneError as error:
        print(error)
print(dp.testing.spawn(_describe, 1, "importable")[0][0])
"""


@pytest.mark.long
@pytest.mark.parametrize("how", ['"$0" -c "$1"', 'echo "$1" | "$0" -'], ids=["-c", "stdin"])
def test_what_is_defined_in_no_file_is_refused(how):
    with Job(["sh", "-c", how, sys.executable, AT_A_PROMPT]) as job:
        code, output = job.wait()
    assert code == 0, output
    for name in ("main", "Tag"):
        assert f"cannot import {name}, which was defined in a notebook, at a prompt or with `python -c`" in output
    assert "importable" in output
