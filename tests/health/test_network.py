"""Two hosts with two ranks each, in network namespaces, and a network that fails them."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import dualplane as dp
from dualplane.context import communicator_of
from dualplane.testing._processes import run_ranks
from tests.support.failures import PROMPTLY, assert_blames, both_transports, caught, die, my_rank, results, until
from tests.support.hosts import Network

pytestmark = [pytest.mark.long, pytest.mark.netns]


@pytest.fixture
def net():
    with Network(2) as net:
        yield net


def _work_through(hosts, directory, shared_memory, timeout, fate):
    hosts[my_rank() // 2].enter()
    os.environ.update(MASTER_ADDR=hosts[0].address, TORCHELASTIC_USE_AGENT_STORE="False")
    with dp.CommContext(shared_memory=shared_memory) as ctx:
        assert ctx.all_reduce(torch.ones(1 << 20))[-1] == 4
        assert communicator_of(ctx).hosts == (((0, 1), (2, 3)) if shared_memory else ((0,), (1,), (2,), (3,)))
        (directory / f"ready {ctx.rank}").touch()
        until((directory / "go").exists)
        began = time.monotonic()
        if fate == "survives":
            return ctx.all_gather(ctx.rank)
        if fate == "dies" and ctx.rank == 3:
            die()
        error = caught(ctx.all_reduce, torch.ones(1 << 20), timeout=timeout)
    return error, time.monotonic() - began


def _run(net, directory, sabotage, fate, shared_memory=True, timeout=None, afterwards=lambda: None):
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(run_ranks, _work_through, 4, net.hosts, directory, shared_memory, timeout, fate)
        until(lambda: job.done() or len(list(directory.iterdir())) == 4)
        try:
            sabotage()
        finally:  # it may skip the test
            (directory / "go").touch()
        afterwards()
        return job.result()


def test_a_death_is_named_on_both_hosts(net, tmp_path):
    for error, seconds in results(_run(net, tmp_path, lambda: None, "dies")[:3]):
        assert_blames(error, dp.PeerLostError, [3], "on host1")
        assert seconds < PROMPTLY


@both_transports
def test_each_side_of_a_partition_names_the_other(net, tmp_path, shared_memory):
    outcomes = _run(net, tmp_path, lambda: net.partition([0], [1]), "times out", shared_memory, timeout=1)
    for rank, (error, seconds) in enumerate(results(outcomes)):
        assert_blames(error, dp.CommTimeoutError, [2, 3] if rank < 2 else [0, 1], "cut off by the network")
        assert seconds < PROMPTLY
    assert [outcome.exitcode for outcome in outcomes] == [0] * 4


def test_a_partition_that_heals_in_time_does_no_harm(net, tmp_path):
    outcomes = _run(
        net, tmp_path, lambda: net.partition([0], [1]), "survives", afterwards=lambda: (time.sleep(0.5), net.heal())
    )
    assert results(outcomes) == [[0, 1, 2, 3]] * 4


def test_the_store_s_host_vanishes_with_no_reset(net, tmp_path):
    outcomes = _run(net, tmp_path, lambda: net.vanish(0), "times out", timeout=1)[2:]
    for error, seconds in results(outcomes):
        assert_blames(error, dp.CommTimeoutError, [0, 1], "on host0")
        assert seconds < PROMPTLY
    assert [outcome.exitcode for outcome in outcomes] == [0, 0]
