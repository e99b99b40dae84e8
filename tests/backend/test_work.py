"""Async calls on the backend: their Work, their futures, and their order among threads and callbacks."""

import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import dualplane as dp
from dualplane.system.jobs import JobThread
from tests.support.backend import group_on, next_line
from tests.support.failures import assert_blames, caught, logged, until
from tests.support.setups import on

both = on("shm-2", "gloo-2")


def _start_before_the_peer(ctx):
    group = group_on(ctx)
    tensor = torch.ones(3)
    if ctx.rank == 1:
        ctx.barrier()
    line = next_line()
    work = dist.all_reduce(tensor, group=group, async_op=True)
    doubled = work.get_future().then(lambda future: 2 * future.value()[0])
    if ctx.rank == 0:
        assert not work.is_completed() and not doubled.done()
        assert_blames(caught(work.wait, timedelta(seconds=0.5)), dp.CommTimeoutError, [1], line, "goes on")
        ctx.barrier()
    until(work.is_completed)  # with no wait to drive it
    assert work.is_success() and work.result()[0] is tensor and work.get_future().wait()[0] is tensor
    return doubled.wait().tolist()


@both
def test_an_async_call_returns_at_once_and_ends_by_itself(ranks):
    assert ranks(_start_before_the_peer) == [[4, 4, 4]] * 2


def _chain_without_waiting(ctx):
    group = group_on(ctx)
    tensor = torch.ones(2)
    whole = torch.empty(4)
    dist.all_reduce(tensor, group=group, async_op=True)
    dist.all_gather_into_tensor(whole, tensor, group, async_op=True)
    dist.all_reduce(whole, group=group)
    return whole.tolist()


@both
def test_calls_run_in_the_order_in_which_they_were_made(ranks):
    assert ranks(_chain_without_waiting) == [[4] * 4] * 2


def _cross_two_groups(ctx):
    groups = [group_on(ctx), group_on(ctx, (0, 1))][:: 1 - 2 * ctx.rank]
    tensors = [torch.ones(1), torch.ones(1)]
    works = [dist.all_reduce(tensor, group=group, async_op=True) for tensor, group in zip(tensors, groups, strict=True)]
    return [work.wait() and tensor.item() for work, tensor in zip(works, tensors, strict=True)]


@both
def test_groups_do_not_hold_each_other_up(ranks):
    assert ranks(_cross_two_groups) == [[2, 2]] * 2


def _call_from_callbacks(ctx):
    """On one rank each future is complete before it gets its callback, and on the other it is not."""
    group = group_on(ctx)

    def reduce_again(future):
        [tensor] = future.value()
        return dist.all_reduce(tensor[1:], group=group, async_op=True).get_future().wait()[0].sum().item()

    futures = []
    for length in range(2, 6):
        work = dist.all_reduce(torch.ones(length), group=group, async_op=True)
        if ctx.rank == 0:
            time.sleep(0.02)
            work.wait()
        futures.append(work.get_future().then(reduce_again))
    return torch.futures.wait_all(futures)


@both
def test_calls_in_a_callback_have_one_place_on_all_ranks(ranks):
    assert ranks(_call_from_callbacks) == [[4, 8, 12, 16]] * 2


def _add_callbacks_late(ctx):
    """Rank 0 adds them to futures that are pending, and rank 1 to complete ones."""
    group = group_on(ctx)
    tensors = [torch.tensor([10.0**power]) for power in range(5)]
    time.sleep(0.2 * ctx.rank)
    future = dist.all_reduce(tensors[0], group=group, async_op=True).get_future()
    for index in (1, 3):
        dist.all_reduce(tensors[index], group=group, async_op=True)
        time.sleep(0.03)
        future = future.then(lambda _, tensor=tensors[index + 1]: dist.all_reduce(tensor, group=group))
    future.wait()
    return torch.cat(tensors).tolist()


@both
def test_so_do_those_of_a_callback_that_is_added_after_further_calls(ranks):
    assert ranks(_add_callbacks_late) == [[2, 20, 200, 2000, 20000]] * 2


def _call_from_many_threads(ctx):
    group = group_on(ctx)
    tensors = [torch.ones(300) for _ in range(4)]

    def reduce(tensor):
        for step in range(30):
            tensor.fill_(1)
            if work := dist.all_reduce(tensor, group=group, async_op=step % 3 == 0):
                work.wait()

    threads = [threading.Thread(target=reduce, args=(tensor,)) for tensor in tensors]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return torch.cat(tensors).unique().tolist(), group._get_sequence_number_for_group() >= 120


@both
def test_any_thread_may_call(ranks):
    assert ranks(_call_from_many_threads) == [([2], True)] * 2


def _fail_in_the_background(ctx):
    group = group_on(ctx)
    line = next_line()
    works = [dist.all_reduce(torch.ones(1 + ctx.rank), group=group, async_op=True) for _ in range(3)]
    assert_blames(caught(works[0].wait), dp.MismatchError, [0, 1], line)
    future = works[1].get_future()
    assert caught(future.wait) is works[1].exception() and not works[1].is_success()
    with pytest.raises(RuntimeError, match="ranks disagree"):
        future.then(lambda done: done.value()).wait()
    with logged() as messages:
        dist.barrier(group)
    return [line in message and "not waited for" in message for message in messages]


@both
def test_an_async_error_is_raised_by_its_wait_or_else_logged(ranks):
    assert ranks(_fail_in_the_background) == [[True]] * 2


def test_threads_that_each_bring_a_first_job_start_one_background_thread(monkeypatch):
    starts = []
    start = threading.Thread.start
    background = JobThread("test")
    callers = [threading.Thread(target=background.submit, args=(int,)) for _ in range(2)]

    def start_slowly(thread):
        starts.append(thread)
        time.sleep(0.1)
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_slowly)
    for caller in callers:
        start(caller)
    for caller in callers:
        caller.join()
    background.close()
    assert starts == [background]
