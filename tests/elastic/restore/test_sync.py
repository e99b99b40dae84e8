"""Electing the newest commit, and bringing it to every rank."""

import itertools
import os
import signal

import pytest
import torch

import dualplane as dp
from dualplane.elastic.restore import recovery, transfer
from tests.elastic.support import (
    assert_same,
    before_each_line,
    count_to,
    counter,
    die,
    logged,
    net,
    resumed,
    states,
    step,
    training,
)


def _fresh(ctx):
    state = dp.State(ctx, {"model": net(ctx.rank), "x": ctx.rank, "own": dp.PerRank(ctx.rank)})
    torch.manual_seed(ctx.rank)
    report = state.sync()
    drawn = torch.rand(1).item()
    assert_same(state.model.state_dict(), net(0).state_dict())
    return report.source, report.commits, state.x, state.own, drawn


def test_with_no_commit_rank_0_s_items_win(cluster):
    results = cluster.run(_fresh, "aab")
    assert [result[:4] for result in results] == [("fresh", 0, 0, rank) for rank in range(3)]
    assert len({result[4] for result in results}) == 3


def _train(ctx, steps, seed):
    items = training(ctx, seed)
    state = dp.State(ctx, items)
    report = state.sync()
    for _ in range(steps):
        step(ctx, items)
        state.commit()
    return report.source, states(items)


def test_a_newcomer_as_rank_0_gets_everything_into_a_fresh_optimizer(cluster):
    (_, expected), _ = cluster.run(_train, "ab", 5, 0)
    cluster.lose()
    cluster.run(_train, "ab", 3, 0)
    results = cluster.run(_train, "ca", 2, 1)
    assert [source for source, _ in results] == ["peer", "memory"]
    assert_same(results[0][1], expected)


@pytest.mark.parametrize("lost", "abc")
def test_losing_any_host_loses_no_commit_nor_per_rank_value(cluster, lost):
    cluster.run(count_to, "aabc", 2)
    cluster.lose(lost)
    results = cluster.run(count_to, "aabc", 2)
    assert resumed(results) == [("peer" if host == lost else "memory", 2) for host in "aabc"]
    assert [result["own"] for result in results] == [(rank, 2) for rank in range(4)]


def _resume_in_the_background(ctx):
    recovery.INLINE_BYTES = 0
    state = counter(ctx)
    state.sync()
    state.a.zero_()


def test_a_newcomer_s_memory_then_holds_the_commit(cluster):
    cluster.run(count_to, "a", 2)
    cluster.run(_resume_in_the_background, "ab")
    assert resumed(cluster.run(count_to, "b", 2)) == [("memory", 2)]


def test_the_newest_commit_wins_and_a_recurring_number_does_not_confuse(cluster):
    cluster.run(count_to, "a", 2)
    cluster.run(count_to, "b", 5)
    assert resumed(cluster.run(count_to, "ab", 5)) == [("peer", 5), ("memory", 5)]
    cluster.run(count_to, "cc", 5)  # Another commit 5, made later.
    results = cluster.run(count_to, "ac", 5)
    assert resumed(results) == [("peer", 5), ("memory", 5)]
    assert [result["own"] for result in results] == [(0, 5), (1, 5)]


def _bytes_moved(ctx, commit):
    transfer.BATCH_BYTES = 1 << 20
    frozen = [torch.full((1 << 18,), float(index)) for index in range(8)]
    norm = torch.nn.BatchNorm1d(10)
    state = dp.State(ctx, {"frozen": frozen, "trained": torch.zeros(1 << 18), "norm": norm})
    report = state.sync()
    if commit:
        state.trained += 1
        norm.running_mean += ctx.rank
        state.commit()
    assert state.trained.eq(1).all() and (commit or not norm.running_mean.any())
    return report.bytes_moved


def test_only_what_a_rank_lacks_is_sent(cluster):
    assert cluster.run(_bytes_moved, "aab", True) == [0, 0, 0]
    assert cluster.run(_bytes_moved, "aab", False) == [40, 0, 40]
    newcomer = cluster.run(_bytes_moved, "aac", False)[2]
    assert 2**20 <= newcomer < 2**20 + 30_000  # The trained tensor, and the generators.


def _damage_in_flight(ctx):
    send = ctx.all_to_all
    ctx.all_to_all = lambda values: send([[one + torch.is_tensor(one) for one in value] for value in values])
    state = dp.State(ctx, {"x": torch.full((3,), ctx.rank)})
    with pytest.raises(dp.StateError, match="on rank 1: a tensor of item 'x' arrived damaged"):
        state.sync()
    return state.x.tolist()


def test_what_arrives_is_checked(cluster):
    assert cluster.run(_damage_in_flight, "ab") == [[0] * 3, [1] * 3]


def _sync_behind_a_recv(ctx):
    pending = ctx.recv(src=0, async_op=True) if ctx.rank else None
    state = dp.State(ctx, {"x": torch.full((3,), ctx.rank)})
    state.sync()
    return state.x.tolist(), pending.wait() if pending else ctx.send("mine", dst=1)


def test_the_programs_own_recv_may_be_pending(cluster):
    assert cluster.run(_sync_behind_a_recv, "aa") == [([0] * 3, None), ([0] * 3, "mine")]


def test_each_host_is_supplied_once_and_suppliers_double():
    hosts = [(rank, rank + 1) for rank in range(0, 64, 2)]
    steps = {3: 0}
    pairs = [pair for one_round in transfer.routes(hosts, {3}) for pair in one_round]
    for supplier, receiver in pairs:
        steps[supplier] = steps[receiver] = steps[supplier] + 1
    assert sorted(receiver for _, receiver in pairs) == [rank for rank in range(64) if rank != 3]
    assert sum(supplier // 2 != receiver // 2 for supplier, receiver in pairs) == 31
    assert max(steps.values()) == 6


def _share_out(old, rank, world_size):
    return [value for values in old for value in values][rank::world_size]


def _resize(ctx, first):
    items = {"reset": dp.PerRank("initial", on_resize="reset"), "dealt": dp.PerRank([], on_resize=_share_out)}
    state = dp.State(ctx, items)
    with logged() as messages:
        state.sync()
    found = state.reset, list(state.dealt), torch.rand(1).item()
    state.reset = ctx.rank
    state.dealt += [2 * ctx.rank, 2 * ctx.rank + 1]
    if first:
        return state.commit()
    state.rollback()
    assert (state.reset, state.dealt, torch.rand(1).item()) == found
    return *found[:2], messages


def test_per_rank_items_at_another_size(cluster):
    cluster.run(_resize, "ab", True)
    results = cluster.run(_resize, "aac", False)
    assert [result[:2] for result in results] == [("initial", [0, 3]), ("initial", [1]), ("initial", [2])]
    assert "from peers" in results[0][2][0] and "went from 2 to 3 ranks" in results[0][2][0]


def _refuse_resize(ctx):
    state = dp.State(ctx, {"stream": dp.PerRank(0, on_resize="error")})
    state.sync()
    state.commit()


def test_on_resize_error(cluster):
    cluster.run(_refuse_resize, "aa")
    with pytest.raises(dp.StateError, match=r"item 'stream'.*saved by 2 ranks, and there are now 1"):
        cluster.run(_refuse_resize, "a")


def _restarted(ctx):
    os.environ["DUALPLANE_RESTART_CAUSE"] = "rank 1 was killed by SIGKILL"
    return count_to(ctx, 2)["log"]


def test_a_recovery_logs_one_line(cluster):
    assert [result["log"] for result in cluster.run(count_to, "aa", 2)] == [[], []]
    [line], other = cluster.run(_restarted, "aa")
    assert line.startswith("Recovered commit 2 from memory in 0.") and line.endswith("rank 1 was killed by SIGKILL")
    assert other == []


class _Stream(torch.utils.data.IterableDataset):
    def __init__(self, rank):
        self.rank = rank

    def __iter__(self):
        return iter(range(100 * self.rank, 100 * self.rank + 12))


def _read_a_stream(ctx, batches, workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    loader = StatefulDataLoader(_Stream(ctx.rank), batch_size=2, num_workers=workers)
    state = dp.State(ctx, {"loader": dp.PerRank(loader), "seen": dp.PerRank([])})
    state.sync()
    for _, batch in zip(range(batches), loader, strict=False):
        state.seen += batch.tolist()
        state.commit()
    return state.seen


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stateful_data_loader_resumes(cluster, workers):
    pytest.importorskip("torchdata")
    cluster.run(_read_a_stream, "aa", 2, workers)
    assert cluster.run(_read_a_stream, "aa", 99, workers) == [list(range(12)), list(range(100, 112))]


@pytest.mark.gpu
def test_a_newcomer_gets_gpu_state_on_its_gpu(cluster):
    cluster.run(_train, "a", 3, 0)
    (_, first), (source, second) = cluster.run(_train, "ab", 0, 1)
    assert source == "peer"
    assert_same(second, first)


class _Preempted(TimeoutError):
    pass


def _preempt(*_):
    raise _Preempted


def _interrupted(ctx, line):
    """A signal handler raises before this line of rank 0's calls. Returns what each rank gets."""
    signal.signal(signal.SIGUSR1, _preempt)
    state, lines = dp.State(ctx, training(ctx)), itertools.count()
    files = ("items/inventory.py", "restore/loading.py", "restore/election.py", "memory/slots.py", "commit/group.py")
    try:
        with before_each_line(files, lambda: (ctx.rank, next(lines)) == (0, line) and die(signal.SIGUSR1)):
            state.sync()
            while True:
                state.commit()
                state.rollback()
    except Exception as error:
        return type(error)


def test_a_signal_handlers_exception_comes_out_as_it_is():
    assert dp.testing.spawn(_interrupted_often, 2) == [{_Preempted}, {dp.RemoteError}]


def _interrupted_often(ctx):
    found = set()
    for line in range(5, 3000, 199):
        with ctx.split(0) as own:
            found.add(_interrupted(own, line))
        ctx.barrier()
    return found
