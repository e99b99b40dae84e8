"""The end of a context: nothing is lost, nothing waits, and nothing is left behind."""

import gc
import itertools
import os
import signal
import threading
import time

import pytest
import torch

import dualplane as dp
from benchmarks import soak
from dualplane.config import SIZES
from dualplane.errors import UsageError
from dualplane.memory.chunks import Chunk
from dualplane.testing._processes import run_ranks
from dualplane.transport.gloo import GlooTransport
from tests.support.failures import (
    assert_blames,
    both_transports,
    both_transports_at_once,
    caught,
    parametrize_at_once,
    play,
    results,
    until,
)


def _leave_before_a_slow_reader(ctx, call):
    value = torch.arange(1 << 20)
    if ctx.rank == 1:
        unpack = Chunk.unpack
        Chunk.unpack = lambda *args: (time.sleep(0.1), unpack(*args))
    out = torch.empty(1 << 20, 2, dtype=torch.int64)[:, 0]
    if call == "broadcast":
        return ctx.broadcast(value) is value if ctx.rank == 0 else ctx.broadcast(out=out).equal(value)
    return bool(ctx.send(value, dst=1, async_op=True)) if ctx.rank == 0 else ctx.recv(src=0, out=out).equal(value)


@parametrize_at_once(("call", "shared_memory"), list(itertools.product(["broadcast", "send"], [True, False])))
def test_a_slow_reader_gets_all_that_a_leaver_sent(call, shared_memory):
    assert dp.testing.spawn(_leave_before_a_slow_reader, 2, call, shared_memory=shared_memory) == [True, True]


def _leave_before_a_stopped_reader():
    """Rank 1 stops when it has sent its frame, before it has asked gloo for the rest of rank 0's."""
    SIZES.frame = 256
    with dp.CommContext(shared_memory=False) as ctx:
        pids = ctx.all_gather(os.getpid())
        if ctx.rank == 1:
            read = GlooTransport._read
            GlooTransport._read = lambda *to: (time.sleep(0.2), os.kill(os.getpid(), signal.SIGSTOP), read(*to))[-1]
        value = ctx.broadcast(list(range(1000)))
        if ctx.rank == 0:
            threading.Timer(1.5, os.kill, (pids[1], signal.SIGCONT)).start()
    return value


def test_a_stopped_reader_gets_all_that_a_leaver_sent():
    assert results(run_ranks(_leave_before_a_stopped_reader, 2)) == [list(range(1000))] * 2


def _close_one_by_one(ctx, directory):
    ctx.barrier()
    if ctx.rank:
        until((directory / "closed").exists)
    never = ctx.recv(src=2, async_op=True) if ctx.rank == 0 else None
    if ctx.rank == 1:
        ctx.send("still here", dst=2)
    last_words = ctx.recv(src=1) if ctx.rank == 2 else None
    calls = ctx.stats()["control"]["calls"]
    ctx.close()
    ctx.close()
    assert ctx.stats()["control"]["calls"] == calls == 2
    (directory / "closed").touch()
    return caught(never.wait) if never else last_words, caught(ctx.barrier), caught(ctx.send, 1, dst=ctx.rank)


@both_transports
def test_close_is_no_barrier_and_the_others_go_on(tmp_path, shared_memory):
    first, second, third = results(play(_close_one_by_one, 3, tmp_path, shared_memory=shared_memory))
    assert third[0] == "still here"
    for error in (*first, *second[1:], *third[1:]):
        assert_blames(error, UsageError, [], "is closed")


def _never_close(fails):
    ctx = dp.CommContext(shared_memory=False)
    value = ctx.broadcast("last words")
    if ctx.rank == 1:
        return value, caught(ctx.barrier)
    if fails:
        raise SystemExit("no more disk")


@pytest.mark.parametrize(("fails", "kind", "text"), [(False, dp.PeerLostError, "left"), (True, dp.RemoteError, "disk")])
def test_a_multiprocessing_child_closes_what_it_left_open(fails, kind, text):
    [(value, error)] = results(run_ranks(_never_close, 2, fails)[1:])
    assert value == "last words"
    assert_blames(error, kind, [0], text)


def _measure_leaks(shared_memory):
    gc.freeze()  # or each measurement's collection walks all of torch
    return soak.leaks(1000 if shared_memory else 300, 10, shared_memory)


@both_transports_at_once
def test_calls_and_contexts_leak_nothing(shared_memory):
    for growth in sum(results(run_ranks(_measure_leaks, 2, shared_memory)), ()):
        assert (growth.descriptors, growth.threads, growth.segments) == (0, 0, 0)
        assert growth.memory < 4 << 20
