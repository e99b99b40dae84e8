"""Ranks that are killed, exit early or raise."""

import contextlib
import itertools
import os
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist

import dualplane as dp
from dualplane.memory.chunks import Chunk
from dualplane.testing._processes import run_ranks
from dualplane.world.groups import Groups
from tests.support.failures import (
    CALLS,
    PROMPTLY,
    assert_blames,
    both_transports,
    both_transports_at_once,
    caught,
    die,
    logged,
    make_every_call,
    my_rank,
    play,
    results,
    until,
    until_failed,
)


def _raise_on_a_bad_batch():
    raise ValueError("bad batch")


ENDS = {
    "killed": (die, dp.PeerLostError, ["died"]),
    "exits": (sys.exit, dp.PeerLostError, ["left"]),
    "raises": (_raise_on_a_bad_batch, dp.RemoteError, ["ValueError: bad batch", "in _raise_on_a_bad_batch"]),
}


def _end_before_every_call(end, victim, shared_memory):
    with contextlib.ExitStack() as stack:
        contexts = [stack.enter_context(dp.CommContext(shared_memory=shared_memory)) for _ in CALLS]
        contexts[0].barrier()
        if my_rank() == victim:
            time.sleep(0.1)
            ENDS[end][0]()
        began = time.monotonic()
        errors = make_every_call(contexts, victim)
        errors["the next call"] = caught(contexts[0].barrier)
    return errors, time.monotonic() - began


@both_transports
@pytest.mark.parametrize(("end", "size", "victim"), [("killed", 3, 0), ("exits", 2, 1), ("raises", 3, 1)])
def test_every_call_names_a_rank_that_has_gone(end, size, victim, shared_memory):
    outcomes = run_ranks(_end_before_every_call, size, end, victim, shared_memory)
    del outcomes[victim]
    for errors, seconds in results(outcomes):
        for error in errors.values():
            assert_blames(error, ENDS[end][1], [victim], f"rank {victim}", *ENDS[end][2])
        assert seconds < PROMPTLY
    assert [outcome.exitcode for outcome in outcomes] == [0] * (size - 1)


def _die_in_transfer(ctx, call, victim):
    value = torch.ones(8 << 20, 2)[:, 0]  # strided, so that every chunk is packed and unpacked
    if ctx.rank == victim:
        chunks = itertools.count()
        for name in ("pack", "unpack"):
            copy = getattr(Chunk, name)
            setattr(Chunk, name, lambda *args, copy=copy: copy(*args) if next(chunks) < 3 else die())
    if call == "broadcast":
        ctx.broadcast(value, out=value)
    elif call == "all_reduce":
        ctx.all_reduce(value, async_op=True).wait()
    elif call == "all_to_all":
        ctx.all_to_all([value] * 3)
    elif ctx.rank == 0:
        ctx.send(value, dst=1)
    elif ctx.rank == 1:
        ctx.recv(src=0, out=value)
    ctx.barrier()


@both_transports
@pytest.mark.parametrize(
    ("call", "victim"), [("broadcast", 0), ("broadcast", 2), ("all_reduce", 1), ("all_to_all", 1), ("send", 1)]
)
def test_a_death_in_the_middle_of_a_transfer(call, victim, shared_memory):
    outcomes = play(_die_in_transfer, 3, call, victim, shared_memory=shared_memory)
    assert outcomes.pop(victim).exitcode == -signal.SIGKILL
    for outcome in outcomes:
        assert_blames(outcome.error, dp.PeerLostError, [victim], "died")
        assert outcome.exitcode == 0


def _wait_in_a_chain(ctx):
    ctx.barrier()
    if ctx.rank == ctx.world_size - 1:
        time.sleep(0.1)
        die()
    ctx.recv(src=ctx.rank + 1)


@pytest.mark.parametrize(("size", "shared_memory"), [(3, False), (11, True)])  # at 11, not all ranks are neighbours
def test_ranks_that_wait_on_live_peers_name_the_dead_one(size, shared_memory):
    for outcome in play(_wait_in_a_chain, size, shared_memory=shared_memory)[:-1]:
        assert_blames(outcome.error, dp.PeerLostError, [size - 1], "died")


class _Sleepers(torch.utils.data.Dataset):
    """Its worker stays alive, with all that it inherited, until told to go."""

    def __init__(self, ctx, directory):
        self.ctx, self.directory = ctx, directory

    def __getitem__(self, index):
        if index == 0:
            return str(caught(self.ctx.barrier))
        until((self.directory / "go").exists)
        os._exit(0)

    def __len__(self):
        return 2


def _die_with_a_worker(ctx, directory):
    ctx.barrier()
    if ctx.rank == 1:
        batches = iter(torch.utils.data.DataLoader(_Sleepers(ctx, directory), batch_size=None, num_workers=1))
        ctx.send(next(batches), dst=0)
        ctx.recv(src=0)
        die()
    seen_by_worker = ctx.recv(src=1)
    began = time.monotonic()
    error = caught(lambda: (ctx.send(None, dst=1), ctx.barrier()))
    ctx.close()
    (directory / "go").touch()
    return seen_by_worker, error, time.monotonic() - began


@both_transports
def test_a_forked_worker_neither_hides_a_death_nor_uses_the_context(tmp_path, shared_memory):
    [(seen_by_worker, error, seconds)] = results(play(_die_with_a_worker, 2, tmp_path, shared_memory=shared_memory)[:1])
    assert "forked from" in seen_by_worker
    assert_blames(error, dp.PeerLostError, [1], "died")
    assert seconds < PROMPTLY


def _fail_in_a_subgroup(ctx):
    with ctx.split(ctx.rank // 2) as pair:
        ctx.barrier()
        if ctx.rank == 3:
            try:
                _raise_on_a_bad_batch()
            except ValueError as error:
                pair.__exit__(ValueError, error, None)
                until_failed(ctx)  # so it is rank 2 that carries the news out of the pair
                raise
        try:
            pair.recv(src=1) if pair.rank == 0 else until_failed(pair)
            pair.barrier()
        except dp.DualplaneError as error:
            if ctx.rank == 2:
                raise
            in_pair = error
    return in_pair, caught(ctx.barrier)


@both_transports
def test_blame_is_renumbered_between_a_subgroup_and_its_parent(shared_memory):
    outcomes = play(_fail_in_a_subgroup, 4, shared_memory=shared_memory)
    assert_blames(outcomes[2].error, dp.RemoteError, [1], "bad batch")
    for in_other_pair, in_parent in results(outcomes[:2]):
        assert_blames(in_parent, dp.RemoteError, [3], "bad batch", "here rank 3")
        assert_blames(in_other_pair, dp.RemoteError, [], "split from", "bad batch")


def _raise_right_after_a_call(shared_memory):
    sums = []
    for attempt in range(6):
        with contextlib.suppress(ValueError), dp.CommContext(shared_memory=shared_memory) as ctx:
            sums.append(ctx.all_reduce(ctx.rank))
            if ctx.rank == attempt % 3:
                _raise_on_a_bad_batch()
            assert_blames(caught(ctx.barrier), dp.RemoteError, [attempt % 3])
    return sums


@both_transports
def test_a_call_that_the_failed_rank_finished_still_succeeds_and_contexts_reopen(shared_memory):
    assert results(run_ranks(_raise_right_after_a_call, 3, shared_memory)) == [[3] * 6] * 3


def _leave_at_once(shared_memory):
    """Rank 0 is gone before the others could have finished opening, were they not waited for."""
    _make_public, opened = Groups._make_public, 0
    if my_rank():
        Groups._make_public = lambda *args: (_make_public(*args), time.sleep(0.15))[0]
    for end in (lambda: None, _raise_on_a_bad_batch):
        with contextlib.suppress(ValueError), dp.CommContext(shared_memory=shared_memory) as ctx:
            opened += 1
            if ctx.rank == 0:
                end()
    return opened, dist.is_initialized()


@both_transports_at_once
def test_a_rank_that_leaves_at_once_does_not_break_the_others_opening(shared_memory):
    assert results(run_ranks(_leave_at_once, 3, shared_memory)) == [(2, False)] * 3


def _let_mistakes_escape(shared_memory):
    for _ in range(5):
        with pytest.raises(dp.MismatchError), dp.CommContext(shared_memory=shared_memory) as ctx:
            ctx.barrier() if ctx.rank == 0 else ctx.broadcast()
    return True


@both_transports
def test_a_mistake_that_ends_every_rank_is_no_remote_error_on_the_slower_ones(shared_memory):
    assert results(run_ranks(_let_mistakes_escape, 3, shared_memory)) == [True] * 3


def _wait_in_plain_torch():
    with logged() as messages, pytest.raises(RuntimeError), dp.CommContext() as ctx:
        ctx.barrier()
        if ctx.rank == 2:
            time.sleep(0.1)
            die()
        dist.recv(torch.empty(1), src=1 - ctx.rank)
    return messages


def test_plain_torch_calls_are_released_and_the_cause_is_logged():
    for [message] in results(run_ranks(_wait_in_plain_torch, 3)[:2]):
        assert "rank 2 (pid" in message
