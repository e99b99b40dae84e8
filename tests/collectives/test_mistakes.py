"""Ranks that disagree: all raise the same error, nothing is delivered, and the next call works."""

import re
import threading

import pytest
import torch

import dualplane as dp
from dualplane.collectives import mismatch
from dualplane.collectives.mismatch import CallReport
from dualplane.context import communicator_of
from dualplane.errors import UsageError
from tests.support.failures import assert_blames, caught, until
from tests.support.setups import on

Encode, Mismatch = dp.EncodeError, dp.MismatchError
LARGE = 300  # elements: too many for the handshake, whose room these set-ups shrink
everywhere = on("shm-3", "gloo-2", "two-hosts")


def _each(ctx, value):
    return [value] * ctx.world_size


def _ones(odd, *shapes):
    return torch.ones(shapes[odd])


# What a rank does, where `odd` is true on the last one; the error; and what the error must show.
MISTAKES = {
    "calls": (
        lambda ctx, odd, how: ctx.barrier(**how) if odd else ctx.broadcast(torch.ones(LARGE), **how),
        Mismatch,
        ["barrier()", "broadcast(src=0)"],
    ),
    "a reduction and a gather": (
        lambda ctx, odd, how: (ctx.all_gather if odd else ctx.all_reduce)(torch.ones(2), **how),
        Mismatch,
        ["all_gather()", 'all_reduce(op="sum")'],
    ),
    "split and a gather": (
        lambda ctx, odd, how: ctx.split(0, **how) if odd else ctx.all_gather((0, 0), **how),
        Mismatch,
        ["split"],
    ),
    "src": (lambda ctx, odd, how: ctx.broadcast(1, src=int(odd), **how), Mismatch, ["src=0", "src=1"]),
    "scatter's src": (lambda ctx, odd, how: ctx.scatter(_each(ctx, 1), src=int(odd), **how), Mismatch, ["src=1"]),
    "gather's dst": (lambda ctx, odd, how: ctx.gather(1, dst=int(odd), **how), Mismatch, ["dst=0", "dst=1"]),
    "reduce's dst": (lambda ctx, odd, how: ctx.reduce(1, dst=int(odd), **how), Mismatch, ["dst=0", "dst=1"]),
    "ops": (lambda ctx, odd, how: ctx.all_reduce(1, op="max" if odd else "sum", **how), Mismatch, ['"max"', '"sum"']),
    "an unknown op": (lambda ctx, odd, how: ctx.all_reduce(1, op="x" if odd else "sum", **how), Mismatch, ["op='x'"]),
    "keys": (lambda ctx, odd, how: ctx.all_reduce({"ab"[odd]: 1}, **how), Mismatch, ["no value[", "same keys"]),
    "shapes": (
        lambda ctx, odd, how: ctx.all_reduce({"loss": _ones(odd, 8, 6)}, **how),
        Mismatch,
        ["value['loss'] float32[8]", "value['loss'] float32[6]", "all_gather"],
    ),
    "shapes of one size": (
        lambda ctx, odd, how: ctx.reduce_scatter(_each(ctx, _ones(odd, (2, LARGE), (LARGE, 2))), **how),
        Mismatch,
        [f"values[0] float32[{LARGE}, 2]"],
    ),
    "dtypes": (
        lambda ctx, odd, how: ctx.reduce(torch.ones(2, dtype=torch.int32 if odd else torch.float32), **how),
        Mismatch,
        ["int32[2]", "float32[2]"],
    ),
    "a number and a tensor": (
        lambda ctx, odd, how: ctx.all_reduce(1.0 if odd else torch.ones(()), **how),
        Mismatch,
        ["float32[]", "number"],
    ),
    "a root out of range": (lambda ctx, odd, how: ctx.broadcast(1, src=99 * odd, **how), Mismatch, ["not a rank"]),
    "a negative root": (lambda ctx, odd, how: ctx.gather(1, dst=-odd, **how), Mismatch, ["dst=-1 is not a rank"]),
    "a short list to scatter": (
        lambda ctx, odd, how: ctx.scatter([1], src=ctx.world_size - 1, **how),
        Mismatch,
        ["but got 1"],
    ),
    "a short list for all": (
        lambda ctx, odd, how: ctx.all_to_all(_each(ctx, 1)[odd:], **how),
        Mismatch,
        ["one value for each"],
    ),
    "a bad timeout": (lambda ctx, odd, how: ctx.barrier(timeout=-1 if odd else 20, **how), Mismatch, ["timeout=-1"]),
    "a bad color": (lambda ctx, odd, how: ctx.split([0] if odd else 0, **how), Mismatch, ["color=[0]"]),
    "a lock to gather": (
        lambda ctx, odd, how: ctx.all_gather({"hook": threading.Lock() if odd else torch.ones(LARGE)}, **how),
        Encode,
        ["value['hook']", "register_type", "allow_pickle"],
    ),
    "a lock to broadcast": (
        lambda ctx, odd, how: ctx.broadcast(threading.Lock(), src=ctx.world_size - 1, **how),
        Encode,
        ["lock"],
    ),
    "a lock for one rank": (
        lambda ctx, odd, how: ctx.all_to_all([threading.Lock() if odd else 1, *_each(ctx, 1)[1:]], **how),
        Encode,
        ["values[0]"],
    ),
    "a string to reduce": (lambda ctx, odd, how: ctx.all_reduce(["x" if odd else 1], **how), Encode, ["value[0]"]),
}


def _err(ctx, name):
    def mistake(async_op):
        outcome = MISTAKES[name][0](ctx, ctx.rank == ctx.world_size - 1, {"async_op": async_op})
        return outcome.wait() if async_op else outcome

    return [(caught(mistake, async_op), ctx.all_reduce(torch.ones(LARGE))[-1].item()) for async_op in (False, True)]


@everywhere
@pytest.mark.parametrize("name", MISTAKES)
def test_every_rank_raises_and_the_next_call_works(ranks, name):
    _, kind, texts = MISTAKES[name]
    for seen in zip(*ranks(_err, name), strict=True):
        errors, sums = zip(*seen, strict=True)
        blamed = [0, 1] if ranks.size == 2 and "disagree" in str(errors[0]) else [ranks.size - 1]
        for error in errors:
            assert_blames(error, kind, blamed, "test_mistakes.py:", *texts)
        assert len(set(map(str, errors))) == 1
        assert sums == (ranks.size,) * ranks.size


def _pass_a_wrong_out(ctx, call, size):
    odd = ctx.rank == ctx.world_size - 1
    value = {"a": torch.ones(size), "b": torch.ones(2)}
    out = {"a": torch.zeros(size), "b": torch.zeros(2, dtype=torch.int32 if odd else torch.float32)}
    error = caught(getattr(ctx, call), value, out=out)
    return error, out["a"].any().item(), ctx.all_reduce(1)


@everywhere
@pytest.mark.parametrize("size", [2, LARGE])
@pytest.mark.parametrize("call", ["broadcast", "all_reduce"])
def test_a_wrong_out_on_one_rank_leaves_all_outs_alone(ranks, call, size):
    for error, is_written, count in ranks(_pass_a_wrong_out, call, size):
        assert_blames(error, Mismatch, [ranks.size - 1], "['b']", "int32")
        assert (is_written, count) == (False, ranks.size)


def _mix_planes(ctx):
    return caught(ctx.all_reduce, torch.ones(2, device=ctx.device if ctx.rank else "cpu")), ctx.all_reduce(1)


@on("nccl-3")
def test_tensors_on_different_planes(ranks):
    for error, count in ranks(_mix_planes):
        assert_blames(error, Mismatch, [0], "on the GPU")
        assert count == 3


def _skip_a_broadcast(ctx):
    return caught(ctx.barrier if ctx.rank == 0 else ctx.broadcast)


@on("shm-3")
def test_the_message_groups_ranks_by_what_they_did(ranks):
    assert re.fullmatch(
        r"ranks disagree on call \d+\n"
        r"  ranks 1, 2: broadcast\(src=0\)   at failures.py:\d+\n"
        r"  rank 0:     barrier\(\)          at failures.py:\d+\n"
        r"Every rank must make the same calls in the same order, with matching arguments.",
        str(ranks(_skip_a_broadcast)[0]),
    )


def _err_in_pairs(ctx):
    if ctx.rank > 1:
        return None
    out = torch.zeros(3)
    if ctx.rank == 0:
        errors = [caught(ctx.send, threading.Lock(), dst=1), caught(ctx.send, torch.ones(LARGE), dst=1)]
        errors.append(caught(lambda: ctx.send(1, dst=1, timeout="soon", async_op=True).wait()))
        ctx.send(torch.ones(3), dst=1)
        return errors, False, 3, caught(ctx.send, 1, dst=99)
    errors = [caught(ctx.recv, src=0), caught(ctx.recv, src=0, out=out), caught(ctx.recv, src=0)]
    return errors, out.any().item(), ctx.recv(src=0, out=out).sum().item(), caught(ctx.recv, src=-1)


@everywhere
def test_both_ends_of_a_message_raise(ranks):
    for (lock, wrong_out, timeout), is_written, total, no_rank in ranks(_err_in_pairs)[:2]:
        assert_blames(lock, Encode, [0], "send(dst=1)", "recv(src=0)")
        assert_blames(wrong_out, Mismatch, [1], "float32[3]")
        assert_blames(timeout, Mismatch, [0], "timeout='soon'")
        assert_blames(no_rank, Mismatch, [], "is not a rank")
        assert (is_written, total) == (False, 3)


def _err_in_a_subgroup(ctx):
    with ctx.split(min(ctx.rank, 1)) as group:
        error = caught(group.broadcast, 1, src=group.rank) if ctx.rank else None
        return error, group.all_reduce(1), ctx.all_reduce(1)


@on("shm-3")
def test_a_mistake_stays_in_its_subgroup(ranks):
    alone, *pair = ranks(_err_in_a_subgroup)
    assert alone == (None, 1, 3)
    for error, *counts in pair:
        assert_blames(error, Mismatch, [0, 1], "src=1")
        assert counts == [2, 3]


def _call_from_two_threads(ctx):
    if ctx.rank == 1:
        ctx.recv(src=0)
        return ctx.barrier()
    waiter = threading.Thread(target=ctx.barrier)
    waiter.start()
    until(lambda: communicator_of(ctx).executor.running)
    error = caught(ctx.all_gather, 1)
    ctx.send(None, dst=1, async_op=True)
    waiter.join()
    return error


@on("shm-2")
def test_two_threads_in_one_context_are_refused(ranks):
    assert_blames(ranks(_call_from_two_threads)[0], UsageError, [], "another thread")


def _leaves(rank):
    return (("value['loss']", f"float32[{rank}]"), *((f"value[{index}]", "int8[1]") for index in range(50)))


@pytest.mark.parametrize(
    ("report_of", "text"),
    [
        (lambda rank: CallReport("barrier()" if rank == 617 else "all_gather()", "a.py:1"), "ranks 0-616, 618-999:"),
        (lambda rank: CallReport(f"broadcast(src={rank % 2})", "a.py:1"), "and 494 more:"),
        (lambda rank: CallReport(f"broadcast(src={rank})", f"a.py:{rank}"), "ranks 6-999: something else"),
        (lambda rank: CallReport("all_reduce()", "a.py:1", _leaves(rank)), "need one shape"),
        (lambda rank: CallReport(f"reduce(op={'x' * 9999})", "a.py:1", problem=f"no {rank}"), "On rank 0: no 0"),
    ],
)
def test_the_message_stays_short_at_1000_ranks(report_of, text):
    shares = [mismatch._pack({report_of(rank): [rank]}) for rank in range(1000)]
    merged = mismatch._pack(mismatch._unpack(shares))
    message = str(mismatch.explain(mismatch._unpack([merged]), "call 1"))
    assert text in message
    assert len(message) < 1000
