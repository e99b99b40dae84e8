"""The store that rank 0 serves in a job with no torchrun: where it listens, for how long, and who else wants it."""

import ipaddress
import multiprocessing
import os
import socket
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist

import dualplane as dp
from dualplane.errors import UsageError
from dualplane.testing._processes import run_ranks
from tests.support.failures import (
    PROMPTLY,
    assert_blames,
    caught,
    die,
    my_rank,
    parametrize_at_once,
    results,
    until,
    until_failed,
)
from tests.support.torchrun import free_port

LISTENING = "0A"
LONG_ENOUGH = 1.0  # seconds: several times what a store that nobody uses lasts


def listeners(port):
    """The addresses at which something listens on a port."""
    found = []
    for table in filter(Path.exists, (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))):
        for _, local, _, state, *_ in map(str.split, table.read_text().splitlines()[1:]):
            address, _, own_port = local.partition(":")
            if state == LISTENING and int(own_port, 16) == port:
                found.append(ipaddress.ip_address(bytes.fromhex(address)[::-1]))
    return found


def _without_torchrun(port, address, fn, args):
    del os.environ["TORCHELASTIC_USE_AGENT_STORE"]
    os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port), DUALPLANE_TIMEOUT=str(PROMPTLY))
    return fn(port, *args)


def launch(fn, size, *args, address="127.0.0.1"):
    return results(run_ranks(_without_torchrun, size, free_port(), address, fn, args))


def _look_during_and_after(port):
    with dp.CommContext() as ctx:
        during = listeners(port)
        kept = ctx.control_group, dist.group.WORLD  # as a model that outlives the block keeps them
        worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,), daemon=True)
        worker.start()
        ctx.barrier()
    until(lambda: not listeners(port), PROMPTLY)
    worker.kill()
    return list(map(str, during)), len(kept)


@pytest.mark.parametrize("address", ["127.0.0.1", "localhost"])
def test_the_store_listens_on_its_address_alone_and_until_closed(address):
    assert launch(_look_during_and_after, 2, address=address) == [(["127.0.0.1"], 2)] * 2


def _look_at_a_name_that_resolves_to_loopback(port):
    with dp.CommContext() as ctx:
        return ctx.all_gather([address.is_unspecified for address in listeners(port)])[0]


def test_a_host_s_name_may_mean_another_address_on_other_hosts():
    name = socket.gethostname()
    try:
        is_loopback = ipaddress.ip_address(socket.gethostbyname(name)).is_loopback
    except OSError:
        is_loopback = False
    address = name if is_loopback and name != "localhost" else "127.1"  # no address to `ipaddress`, but it resolves
    assert launch(_look_at_a_name_that_resolves_to_loopback, 2, address=address) == [[True]] * 2


def _outstay_rank_0(port, closed, done):
    with dp.CommContext() as ctx:
        pair = ctx.split(0 if ctx.rank else None)
        ctx.barrier()
        if pair is not None:
            until(closed.exists)
            time.sleep(LONG_ENOUGH)
            assert pair.split(0).all_reduce(1) == 2
            done.touch()
    closed.touch()
    until(done.exists, PROMPTLY)
    until(lambda: not listeners(port), PROMPTLY)


@pytest.mark.long
def test_the_store_stays_for_peers_that_have_not_closed(tmp_path):
    launch(_outstay_rank_0, 3, tmp_path / "closed", tmp_path / "done")


def _lose_a_peer(port):
    with dp.CommContext() as ctx:
        if ctx.rank == 1:
            die()
        until_failed(ctx)
    until(lambda: not listeners(port), PROMPTLY)
    return "ended"


def test_a_dead_peer_does_not_keep_the_store_up():
    outcomes = run_ranks(_without_torchrun, 2, free_port(), "127.0.0.1", _lose_a_peer, ())
    assert results(outcomes[:1]) == ["ended"]


def _outlive_the_first_context(port):
    first = dp.CommContext()
    with dp.CommContext() as second:
        first.close()
        time.sleep(LONG_ENOUGH)
        return second.split(0).all_reduce(1)


@pytest.mark.long
def test_the_store_stays_for_a_context_that_adopted_the_default_group():
    assert launch(_outlive_the_first_context, 2) == [2, 2]


def _open_again(port):
    """At once, with either rank late, and after the store has ended."""
    totals = []
    for late in ((), (), (0,), (1,), (0, 1)):
        time.sleep(LONG_ENOUGH * (my_rank() in late))
        with dp.CommContext() as ctx:
            totals.append(ctx.all_reduce(1))
    return totals


@pytest.mark.long
def test_contexts_follow_each_other():
    assert launch(_open_again, 2) == [[2] * 5] * 2


def _go_on_with_plain_torch(port):
    with dp.CommContext() as ctx:
        ctx.barrier()
    time.sleep(LONG_ENOUGH * (my_rank() == 0))
    dist.init_process_group("gloo", timeout=timedelta(seconds=PROMPTLY))
    totals = [None, None]
    dist.all_gather_object(totals, my_rank())
    dist.destroy_process_group()
    return totals


@pytest.mark.long
def test_the_store_stays_for_a_peer_that_goes_on_with_plain_torch():
    assert launch(_go_on_with_plain_torch, 2) == [[0, 1]] * 2


def _claim_rank_0(*_):
    if my_rank() == 1:
        os.environ["RANK"] = "0"
    return caught(dp.CommContext, timeout=PROMPTLY)


@parametrize_at_once("server", ["rank 0", "torchrun"])
def test_two_processes_claim_rank_0(server):
    errors = launch(_claim_rank_0, 3) if server == "rank 0" else results(run_ranks(_claim_rank_0, 3))
    for error in errors:
        assert_blames(error, dp.MismatchError, [0], "several processes claim to be rank 0")


def _start_a_second_job(port, started, refused):
    os.environ["WORLD_SIZE"] = "2"
    if my_rank() == 2:
        os.environ["RANK"] = "0"
        until(started.exists)
        error = caught(dp.CommContext)
        refused.touch()
        return error
    with dp.CommContext() as ctx:
        started.touch()
        until(refused.exists)
        return ctx.all_reduce(1)


def test_a_second_job_on_the_same_port_is_refused_and_does_no_harm(tmp_path):
    *totals, error = launch(_start_a_second_job, 3, tmp_path / "started", tmp_path / "refused")
    assert totals == [2, 2]
    assert_blames(error, UsageError, [], "cannot serve", "MASTER_PORT", "RANK=0")
