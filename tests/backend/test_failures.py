"""Mistakes, deaths and stalls on the backend raise dualplane's errors, with global ranks and the user's line."""

import os
import re
import signal
import time
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist

import dualplane as dp
from dualplane.testing._processes import run_ranks
from tests.support.backend import group_on, job, next_line
from tests.support.failures import assert_blames, both_transports_at_once, caught, die, results
from tests.support.setups import on

HERE = r"test_failures\.py:\d+"


def _ones(*shape):
    return torch.ones(shape)


# What the last rank does `wrong`, and a part of the error.
MISTAKES = {
    "size": (lambda g, wrong: dist.all_reduce(_ones(2 + wrong), group=g), "all_reduce(3 x float32, op=SUM)"),
    "dtype": (lambda g, wrong: dist.broadcast(_ones(2).int() if wrong else _ones(2), 0, g), "2 x int32, root=0"),
    "op": (lambda g, wrong: dist.all_reduce(_ones(2), dist.ReduceOp.MAX if wrong else dist.ReduceOp.SUM, g), "MAX"),
    "root": (lambda g, wrong: dist.reduce(_ones(2), int(wrong), group=g), "root=1"),
    "call": (lambda g, wrong: dist.barrier(g) if wrong else dist.all_reduce(_ones(2), group=g), "barrier()"),
    "no rank": (lambda g, wrong: g.broadcast(_ones(2), 7 * wrong).wait(), "root=7 is not a rank"),
    "short list": (lambda g, wrong: dist.all_gather(list(_ones(3 - wrong, 2)), _ones(2), g), "has 2 tensors"),
    "one buffer": (
        lambda g, wrong: dist.all_gather([_ones(2)] * 3 if wrong else list(_ones(3, 2)), _ones(2), g),
        "[tensor] * n",
    ),
    "short output": (lambda g, wrong: dist.all_gather_into_tensor(_ones(6 - wrong), _ones(2), g), "5 x float32"),
    "expanded": (lambda g, wrong: dist.all_reduce(_ones(1).expand(2) if wrong else _ones(2), group=g), "expanded"),
    "meta": (lambda g, wrong: dist.broadcast(_ones(2).to("meta" if wrong else "cpu"), 0, g), "no memory"),
    "sparse": (lambda g, wrong: dist.broadcast(_ones(2).to_sparse() if wrong else _ones(2), 0, g), "to_dense()"),
    "splits": (lambda g, wrong: dist.all_to_all_single(_ones(3), _ones(3), [1, 1, 1 + wrong], None, g), "[1, 1, 2]"),
    "parts": (
        lambda g, wrong: dist.all_to_all_single(_ones(3), _ones(3), [1 + wrong, 1 - wrong, 1], None, g),
        "rank 0 sends it 1 elements, but it expects 2",
    ),
}


def _make_mistakes(ctx):
    group = group_on(ctx)
    for name, (call, text) in MISTAKES.items():
        error = caught(call, group, ctx.rank == 2)
        assert error.ranks == (2,) and text in str(error) and re.search(HERE, str(error)), (name, error)
        assert isinstance(error, RuntimeError) and "distributed_c10d" not in str(error)
        call(group, False)


@on("shm-3")
def test_a_mistake_raises_on_every_rank_and_the_group_goes_on(ranks):
    ranks(_make_mistakes)


def _disagree_in_a_subgroup(ctx):
    group = group_on(ctx, (1, 3, 4))
    if ctx.rank in (1, 3, 4):
        tensor = torch.full((2,), ctx.rank)
        with pytest.raises(dp.MismatchError) as raised:
            line = next_line()
            dist.broadcast(tensor, 4 if ctx.rank == 3 else 1, group)
        assert_blames(raised.value, dp.MismatchError, [3], "ranks 1, 4: broadcast(2 x int64, root=1)", "root=4", line)
        assert tensor.tolist() == [ctx.rank] * 2


@on("two-hosts")
def test_a_subgroups_error_gives_global_ranks(ranks):
    ranks(_disagree_in_a_subgroup)


def _lose_the_last_rank(rank, how):
    group = dist.new_group([1, 3])
    dist.barrier()
    if rank == 3:
        how()
        return None
    tensor = torch.ones(2)
    calls = [
        lambda: dist.recv(tensor, 3),
        lambda: dist.all_reduce(tensor, group=group),
        lambda: dist.all_reduce(tensor, async_op=True).get_future().wait(),
    ]
    error = caught(calls[rank])
    time.sleep(1)  # or it would be the first to have left
    return error


def _raise():
    raise KeyError("bad batch")


@both_transports_at_once
def test_a_death_is_named_in_every_kind_of_wait(shared_memory):
    for error in results(job(_lose_the_last_rank, 4, die, shared_memory=shared_memory)[:3]):
        assert_blames(error, dp.PeerLostError, [3], "rank 3 (pid", "died")
        assert re.search(HERE, str(error))


def test_a_rank_that_destroys_its_group_in_a_finally_block_passes_on_its_exception():
    for error in results(job(_lose_the_last_rank, 4, _raise)[:3]):
        assert_blames(error, dp.PeerLostError, [3], "rank 3 left", "KeyError: 'bad batch'")


def _stall(rank, call):
    group = dist.new_group([1, 2], timeout=timedelta(seconds=1))
    dist.barrier()
    line = next_line()
    time.sleep(3 * (rank == 2))
    return rank == 1 and (caught(call, group), line)


def _barrier(group):
    group.set_timeout(timedelta(seconds=600))
    dist.monitored_barrier(group, timedelta(seconds=1))


def _receive(group):
    dist.recv(torch.ones(1), 2, group)


def _reduce(group):
    dist.all_reduce(torch.ones(1), group=group)


@pytest.mark.parametrize("call", [_barrier, _receive, _reduce])
def test_a_stall_names_the_late_rank_and_its_line(call):
    error, line = results(job(_stall, 3, call))[1]
    assert_blames(error, dp.CommTimeoutError, [2], "rank 1 waited 1 s for rank 2", f"line {line.split(':')[1]}")
    assert re.search(HERE, str(error))


def _skip_a_group(rank):
    return caught(dist.new_group, [0, 2]) if rank == 0 else None


def test_new_group_does_not_wait_for_a_rank_that_has_left():
    assert_blames(results(job(_skip_a_group, 3, timeout=600))[0], dp.PeerLostError, [2], "rank 2 left")


def _name_other_members(rank):
    return caught(dist.new_group, [0, 1] if rank == 0 else [0, 1, 2]) if rank < 2 else time.sleep(2)


def test_ranks_that_disagree_on_a_groups_members_are_told():
    assert {type(error) for error in results(job(_name_other_members, 3))[:2]} == {dp.MismatchError}


def _interrupt_a_wait(rank, wait):
    if rank == 1:
        time.sleep(1.5)
        return caught(dist.barrier)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    work = None if wait == "blocking" else dist.barrier(async_op=True)
    with pytest.raises(KeyboardInterrupt):
        time.sleep(0.1)  # the background thread takes the call
        work.wait() if wait == "work" else dist.barrier()
    return None


@pytest.mark.parametrize("wait", ["blocking", "work", "behind a work"])
def test_ctrl_c_ends_a_wait_and_the_peers_hear_of_it(wait):
    assert_blames(results(job(_interrupt_a_wait, 2, wait))[1], dp.RemoteError, [0], "KeyboardInterrupt")


def _call_from_a_handler(rank):
    if rank == 1:
        return time.sleep(1.5)
    signal.signal(signal.SIGALRM, lambda *_: dist.barrier())
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    return caught(dist.barrier)


def test_a_signal_handler_cannot_call_in_the_middle_of_a_call():
    assert "let the handler set a flag" in str(results(job(_call_from_a_handler, 2))[0])


def _outlive_the_group(rank):
    tensor = torch.ones(1)
    if (child := os.fork()) == 0:
        os._exit("forked from" in str(caught(dist.all_reduce, tensor)))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
    group = dist.group.WORLD
    dist.all_reduce(tensor, async_op=True)
    dist.destroy_process_group()
    assert "destroyed" in str(caught(group.barrier().wait))
    return tensor.item()


def test_a_group_finishes_its_calls_as_it_is_destroyed_and_refuses_later_ones():
    assert results(job(_outlive_the_group, 2)) == [2, 2]


def _adopt(rank, call):
    with dp.CommContext() as ctx:
        assert ctx.all_gather(rank) == [0, 1]
    with pytest.raises(KeyError), dp.CommContext():
        raise KeyError("on every rank")
    dist.barrier()
    try:
        with dp.CommContext():
            return _raise() if rank else caught(call)
    except KeyError:
        time.sleep(1.5)


@pytest.mark.parametrize("call", [dist.barrier, partial(dist.recv, torch.ones(1), 1)])
def test_a_context_adopts_the_group_and_its_failure_ends_a_wait_there(call):
    assert_blames(results(job(_adopt, 2, call))[0], dp.RemoteError, [1], "bad batch")


def _abort_under_a_context(rank):
    with dp.CommContext() as ctx:
        if rank == 0:
            return caught(ctx.barrier)
        dist.group.WORLD.abort()


def test_a_context_fails_with_its_group():
    assert_blames(results(job(_abort_under_a_context, 2))[0], dp.RemoteError, [1], "aborted at test_failures.py")


def _ask_for_others(backend):
    from dualplane.backend import drop_in

    drop_in.install()
    os.environ["DUALPLANE_TIMEOUT"] = "77"
    dist.init_process_group(backend)
    groups = [dist.group.WORLD, dist.new_group(), dist.new_group(backend="gloo", timeout=timedelta(seconds=50))]
    tensor = torch.ones(1)
    for group in groups:
        dist.all_reduce(tensor, group=group)
    seen = [(dist.get_backend(group), group.name(), group.options.timeout) for group in groups]
    dist.destroy_process_group()
    with dp.CommContext():
        assert dist.group.WORLD.name() == "gloo"
    return seen, tensor.item()


@pytest.mark.parametrize("backend", ["gloo", "nccl", "cpu:gloo,cuda:nccl", None])
def test_as_a_drop_in_it_answers_to_the_name_that_was_asked_for(backend):
    asked = backend or "undefined"
    seen = [(asked, "dualplane", 77), (asked, "dualplane", 77), ("gloo", "dualplane", 50)]
    assert results(run_ranks(_ask_for_others, 2, backend)) == [(seen, 8)] * 2
