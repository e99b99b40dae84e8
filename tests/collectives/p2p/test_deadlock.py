"""Sends and receives that can never be met become errors, and those that are only slow do not."""

import threading
import time

import pytest
import torch

import dualplane as dp
from tests.support.failures import assert_blames, caught
from tests.support.setups import on

everywhere = on("shm-3", "gloo-2", "two-hosts")


def _pass_round(ctx):
    sent = ctx.send(ctx.rank, dst=(ctx.rank + 1) % ctx.world_size, async_op=True)
    received = ctx.recv(src=(ctx.rank - 1) % ctx.world_size)
    sent.wait()
    return ctx.all_gather(received) == [(rank - 1) % ctx.world_size for rank in range(ctx.world_size)]


def _form_a_cycle(ctx, verb):
    after = (ctx.rank + 1) % ctx.world_size
    if verb == "send":
        error = caught(ctx.send, torch.ones(3), dst=after)
    else:
        error = caught(ctx.recv(src=after, async_op=True).wait)
    return error, _pass_round(ctx)


@everywhere
@pytest.mark.parametrize("verb", ["send", "recv"])
def test_a_cycle_raises_on_all_its_ranks(ranks, verb):
    for error, is_in_step in ranks(_form_a_cycle, verb):
        assert_blames(error, dp.MismatchError, range(ranks.size), "wait for each other", f"{verb}(", "async_op=True")
        assert is_in_step


def _miss_a_collective(ctx, verb):
    """Each rank waits for the one before it, and rank 0 is in a collective."""
    if ctx.rank == 0:
        error = caught(ctx.all_reduce, 1)
    elif verb == "send":
        error = caught(ctx.send, "x", dst=ctx.rank - 1)
    else:
        error = caught(ctx.recv, src=ctx.rank - 1)
    return error, _pass_round(ctx)


@everywhere
@pytest.mark.parametrize("verb", ["send", "recv"])
def test_a_message_against_a_collective(ranks, verb):
    for error, is_in_step in ranks(_miss_a_collective, verb):
        assert isinstance(error, dp.MismatchError)
        assert 'all_reduce(op="sum")' in str(error)
        assert f"{verb}(" in str(error)
        assert is_in_step


def _dawdle(ctx):
    """Each of these waits is long enough to be looked into, and each ends by itself."""
    received = []
    if ctx.rank == 0:
        late = ctx.recv(src=1, async_op=True)
        ctx.barrier()
        received += [late.wait(), ctx.recv(src=1)]
        ctx.barrier()
    else:
        time.sleep(0.4)
        ctx.barrier()
        pending = ctx.barrier(async_op=True)
        time.sleep(0.4)
        ctx.send("a", dst=0)
        ctx.send("b", dst=0, async_op=True)
        pending.wait()
    return received


@on("shm-2", "gloo-2")
def test_slow_and_async_messages_are_no_deadlock(ranks):
    assert ranks(_dawdle) == [["a", "b"], []]


def _receive_on_a_thread(ctx):
    received = []
    if ctx.rank == 0:
        listener = threading.Thread(target=lambda: received.append(ctx.recv(src=1)))
        listener.start()
        time.sleep(0.5)
        ctx.barrier()
        listener.join()
    else:
        ctx.barrier()
        ctx.send("a", dst=0)
    return received


def test_a_listening_thread_is_no_deadlock():
    assert dp.testing.spawn(_receive_on_a_thread, 2) == [["a"], []]
