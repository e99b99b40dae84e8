"""Ranks that are stopped, stuck or only slow, and Ctrl-C."""

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import dualplane as dp
from dualplane.health.liveness import LivenessLink
from dualplane.memory.chunks import Chunk
from dualplane.testing._processes import run_ranks
from dualplane.world import host
from tests.support.failures import (
    CALLS,
    PROMPTLY,
    assert_blames,
    both_transports_at_once,
    caught,
    logged,
    make_every_call,
    my_rank,
    play,
    results,
    until_failed,
)


def stop():
    os.kill(os.getpid(), signal.SIGSTOP)


def _stall_before_every_call(shared_memory):
    with contextlib.ExitStack() as stack:
        contexts = [stack.enter_context(dp.CommContext(shared_memory=shared_memory)) for _ in CALLS]
        pids = contexts[0].all_gather(os.getpid())
        if my_rank() == 1:
            stop()
        began = time.monotonic()
        errors = make_every_call(contexts, 1, timeout=0.5)
    os.kill(pids[1], signal.SIGKILL)
    return errors, time.monotonic() - began


@both_transports_at_once
def test_every_call_names_a_stopped_rank_and_closes(shared_memory):
    [(errors, seconds)] = results(run_ranks(_stall_before_every_call, 2, shared_memory)[:1])
    for name, error in errors.items():
        assert_blames(error, dp.CommTimeoutError, [1], "waited 0.5 s for rank 1", "no answer", "failures.py:")
        assert name.removeprefix("async ").removesuffix(" in place") in str(error)
    assert seconds < PROMPTLY


def _load_forever(ctx):
    until_failed(ctx)


def _stall_behind_others(ctx):
    """Rank 0 waits for rank 1, which waits for rank 2."""
    ctx.barrier()
    if ctx.rank == 2:
        _load_forever(ctx)
    if ctx.rank == 1:
        return caught(ctx.recv, src=2)
    with logged() as messages:
        return caught(ctx.barrier, timeout=2), messages


@both_transports_at_once
def test_the_stuck_rank_is_logged_then_named_with_its_stack(shared_memory):
    (first, messages), second, (third, _) = results(play(_stall_behind_others, 3, shared_memory=shared_memory))
    for error in (first, second, third):
        assert_blames(error, dp.CommTimeoutError, [2], "in barrier at failures.py:", "in _load_forever")
    assert len(messages) == 1
    assert "for rank 2 in barrier at failures.py:" in messages[0]


def _wait_for_a_rank_that_is_two_links_away(ctx):
    """Of ten ranks, only 0 and 5 have no liveness link to each other."""
    ctx.barrier()
    if ctx.rank == 5:
        _load_forever(ctx)
    elif ctx.rank != 0:
        return caught(ctx.barrier)
    return caught(ctx.barrier, timeout=0.5)


@pytest.mark.long
def test_a_stack_reaches_a_rank_that_is_no_neighbour():
    for error in results(play(_wait_for_a_rank_that_is_two_links_away, 10)):
        assert_blames(error, dp.CommTimeoutError, [5], "rank 0 waited", "in _load_forever")


def _count_warnings_and_stacks(ctx):
    heard = []
    receive = LivenessLink.receive

    def eavesdrop(link):
        notices = receive(link)
        heard.extend(notice for notice in notices or () if notice[0] == "status")
        return notices

    LivenessLink.receive = eavesdrop
    ctx.barrier()
    with logged() as messages:
        if ctx.rank == 3:
            _load_forever(ctx)
        error = caught(ctx.barrier, timeout=3)
    return error, messages, len(heard)


@pytest.mark.long
def test_a_long_wait_is_logged_once_a_job_and_only_who_asks_is_sent_stacks():
    errors, messages, stacks = zip(*results(play(_count_warnings_and_stacks, 4)), strict=True)
    for error in errors:
        assert_blames(error, dp.CommTimeoutError, [3], "in _load_forever")
    [message] = [message for own in messages for message in own]
    assert "for rank 3 in barrier" in message
    assert stacks[3] == 0


def _suspend_the_job(rank, pids):
    """Rank 1 stops both, as a scheduler would, once rank 0 is waiting for it."""
    if rank == 1:
        time.sleep(0.3)
        script = 'kill -STOP "$@"; sleep 4; kill -CONT "$@"'
        subprocess.run(["sh", "-c", script, "sh", *map(str, pids)], check=True)
        time.sleep(0.3)


def _wait_through_a_suspension(shared_memory):
    with dp.CommContext(shared_memory=shared_memory) as ctx:
        pids = ctx.all_gather(os.getpid())
        if ctx.rank == 0:
            waits = [ctx.recv(src=1, timeout=3, async_op=True), ctx.all_reduce(1, timeout=3, async_op=True)]
        _suspend_the_job(ctx.rank, pids)
        with dp.CommContext(timeout=3) as opened_meanwhile:
            opened_meanwhile.barrier()
        if ctx.rank == 0:
            return [wait.wait() for wait in waits]
        return ctx.send("late", dst=0), ctx.all_reduce(1)


@pytest.mark.long
@both_transports_at_once
def test_the_time_that_a_job_is_suspended_does_not_count(shared_memory):
    assert results(run_ranks(_wait_through_a_suspension, 2, shared_memory)) == [["late", 2], (None, 2)]


class _Lazy:
    pass


def _stall_inside_a_call():
    """Rank 0 hears from rank 3 only through rank 2, which leads their host."""
    host._machine_hint = lambda: "aabb"[my_rank()]
    with dp.CommContext() as ctx:
        dp.register_type(_Lazy, lambda _: _load_forever(ctx), lambda _: _Lazy())
        ctx.barrier()
        value, timeout = _Lazy() if ctx.rank == 3 else 1, None if ctx.rank else 1
        return caught(lambda: (ctx.all_gather(value, timeout=timeout), ctx.barrier()))


def test_a_rank_that_is_stuck_inside_the_call_is_named_and_not_its_relay():
    for error in results(run_ranks(_stall_inside_a_call, 4)):
        assert_blames(error, dp.CommTimeoutError, [3], "in _load_forever")


def _stop_in_transfer(ctx):
    pids = ctx.all_gather(os.getpid())
    value = torch.ones(8 << 20, 2)[:, 0]
    if ctx.rank == 1:
        Chunk.unpack = lambda *_: stop()
    error = caught(ctx.broadcast, value, out=value, timeout=2)
    ctx.close()
    if ctx.rank == 0:
        os.kill(pids[1], signal.SIGKILL)
    return error


@both_transports_at_once
def test_a_rank_that_stops_in_the_middle_of_a_transfer(shared_memory):
    for error in results(play(_stop_in_transfer, 3, shared_memory=shared_memory)[::2]):
        assert_blames(error, dp.CommTimeoutError, [1], "no answer")


def _stall_in_plain_torch(ctx):
    def wait_out(group):
        began = time.monotonic()
        with pytest.raises(RuntimeError, match="Timed out waiting 1000ms"):
            dist.all_reduce(torch.ones(1), group=group)
        return time.monotonic() - began

    ctx.barrier(timeout=60)
    with ThreadPoolExecutor(2) as pool:
        seconds = list(pool.map(wait_out, (None, ctx.control_group) if ctx.rank == 0 else ()))
    ctx.barrier(timeout=60)
    return seconds


def test_plain_torch_calls_have_the_context_s_timeout():
    seconds = dp.testing.spawn(_stall_in_plain_torch, 2, timeout=1)[0]
    assert 1 <= min(seconds) <= max(seconds) < PROMPTLY


def _hold_the_gil(ctx):
    if ctx.rank == 1:
        ctypes.PyDLL(None).usleep(1_500_000)
    return ctx.all_gather(ctx.rank), ctx.recv(src=1) if ctx.rank == 0 else ctx.send("late", dst=0)


@both_transports_at_once
def test_a_slow_rank_that_holds_the_gil_is_not_taken_for_dead(shared_memory):
    assert dp.testing.spawn(_hold_the_gil, 2, shared_memory=shared_memory) == [([0, 1], "late"), ([0, 1], None)]


WAITS = {name: CALLS[name] for name in ("barrier", "send", "recv", "async all_reduce", "async recv")}
WAITS["behind an async call"] = lambda ctx, peer: (ctx.barrier(async_op=True), ctx.barrier())
WAITS["close"] = lambda ctx, peer: (ctx.barrier(async_op=True), ctx.close())


def _interrupted(call, *args, **kwargs):
    """How long a call lasts if Ctrl-C comes soon after it starts."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    began = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        call(*args, **kwargs)
    return time.monotonic() - began


def _interrupt_every_wait(shared_memory):
    seen = []
    for wait in WAITS.values():
        with dp.CommContext(shared_memory=shared_memory) as ctx:
            ctx.barrier()
            if ctx.rank == 0:
                seen.append(_interrupted(wait, ctx, 1))
            else:
                until_failed(ctx)
                seen.append(caught(ctx.barrier))
    return seen


@both_transports_at_once
def test_ctrl_c_ends_every_wait_and_peers_hear_of_it(shared_memory):
    seconds, errors = results(run_ranks(_interrupt_every_wait, 2, shared_memory))
    assert max(seconds) < PROMPTLY
    for error in errors:
        assert_blames(error, dp.RemoteError, [0], "KeyboardInterrupt", "Traceback")


def _interrupt_joining():
    seconds = [_interrupted(dp.CommContext, store=dist.HashStore(), rank=rank, world_size=2) for rank in (0, 1)]
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        os.environ.update(RANK="1", WORLD_SIZE="2", MASTER_PORT=str(taken.getsockname()[1]))
        seconds.append(_interrupted(dp.CommContext))  # nobody listens
        taken.listen()
        seconds.append(_interrupted(dp.CommContext))  # the store's process is stopped
    return seconds


def test_ctrl_c_ends_the_wait_for_others_to_join():
    assert max(results(run_ranks(_interrupt_joining, 1))[0]) < PROMPTLY
