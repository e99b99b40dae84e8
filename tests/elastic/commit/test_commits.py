"""Commits in host memory, and the calls' agreement."""

import copy
import random
import signal
import time

import pytest
import torch

import dualplane as dp
from dualplane.elastic.commit import committer, vote
from dualplane.elastic.commit.memory import copier, slots
from dualplane.elastic.commit.memory.host_memory import HostMemory
from dualplane.elastic.progress import ProgressTracker
from tests.elastic.support import (
    advance,
    assert_same,
    before_each_line,
    count_to,
    counter,
    die,
    memory_of,
    resumed,
    share_small_tensors,
)

COMMIT_CODE = tuple(module.__file__ for module in (committer, vote, copier, slots))


@pytest.mark.parametrize("hosts", ["a", "aa", "aab"])
def test_commits_outlive_every_worker(cluster, hosts):
    assert resumed(cluster.run(count_to, hosts, 3)) == [("fresh", 0)] * len(hosts)
    results = cluster.run(count_to, hosts, 3)
    assert resumed(results) == [("memory", 3)] * len(hosts)
    assert [result["own"] for result in results] == [(rank, 3) for rank in range(len(hosts))]


def test_another_launch_sees_nothing(cluster):
    cluster.run(count_to, "a", 3)
    assert resumed(cluster.run(count_to, "b", 0)) == [("fresh", 0)]


def test_a_host_keeps_two_copies_for_all_its_ranks(cluster):
    cluster.run(count_to, "aaa", 4, None, {"size": 1 << 19})
    used = sum(path.stat().st_size for path in cluster.folder("a").glob("*/*.data"))
    assert 2 * 2**22 < used < 2.1 * 2**22
    assert cluster.folder("a").stat().st_mode & 0o777 == 0o700


def _mixed_state(ctx, where):
    """A State of many tensors that takes one of the three ways to its slot."""
    share_small_tensors()
    if where == "unstaged":
        copier.has_room = lambda *_: False
    place = {"dtype": torch.float64, "device": "cpu" if where == "host" else ctx.device}
    tensors = {f"t{index}": torch.zeros(40 + index, **place) for index in range(12)}
    tensors["image"] = torch.zeros(2, 3, 4, 5, **place).contiguous(memory_format=torch.channels_last)
    tensors |= {"turned": torch.zeros(9, 7, **place).t(), "small": torch.zeros(2, **place), "host": torch.zeros(300)}
    module = torch.nn.ParameterDict(tensors).requires_grad_(False)
    module.register_buffer("statistics", torch.zeros(500, **place))
    return dp.State(ctx, {"module": module, "rank": ctx.rank})


def _scramble(tensors, seed):
    generator = torch.Generator().manual_seed(seed)
    for tensor in tensors.values():
        tensor.copy_(torch.randn(tensor.shape, generator=generator))


def _lowest_rank_wins(ctx, where):
    state = _mixed_state(ctx, where)
    written, copy_block = [], copier.Copier._copy_block

    def counted(self, block):
        written.append(block.stop - block.start)
        copy_block(self, block)

    copier.Copier._copy_block = counted
    shares = []
    for case in ("same", "other values", "another shape"):
        _scramble(state.module.state_dict(), len(case))
        expected = copy.deepcopy(state.module.state_dict())
        if ctx.rank > 0 and case == "other values":
            state.module.statistics += ctx.rank
        elif ctx.rank == 1 and case == "another shape":
            state.module.statistics = state.module.statistics.repeat(2)
        written.clear()
        state.commit()
        _scramble(state.module.state_dict(), 0)
        state.rollback()
        assert_same(state.module.state_dict(), expected)
        assert state.rank == ctx.rank
        shares.append(sum(written))
    return shares[0]


@pytest.mark.parametrize(
    "where", ["host", *(pytest.param(way, marks=pytest.mark.gpu) for way in ("staged", "unstaged"))]
)
def test_ranks_share_the_copying_and_buffers_are_the_lowest_s(cluster, where):
    shares = cluster.run(_lowest_rank_wins, "aaa", where, device="cpu" if where == "host" else None)
    assert all(share > 1000 for share in shares)


def test_the_lowest_rank_wins_across_hosts(cluster):
    cluster.run(_lowest_rank_wins, "abb", "host")


@pytest.mark.gpu
@pytest.mark.parametrize("where", ["staged", "unstaged"])
@pytest.mark.parametrize("hosts", ["a", "ab"])
def test_gpu_commits_keep_the_lowest_rank_s_values(cluster, where, hosts):
    cluster.run(_lowest_rank_wins, hosts, where)


def _commit_returns_before_the_copy(ctx):
    state = _mixed_state(ctx, "staged")
    state.sync()
    original = copier.Copier.copy
    copier.Copier.copy = lambda self: (time.sleep(0.3), original(self))
    state.module["t5"].fill_(1)
    state.commit()
    unsealed = [commit.number for commit in HostMemory(memory_of(state).folder).sealed()] == [0]
    state.module["t5"].fill_(2)
    state.rollback()
    return unsealed, state.module["t5"].unique().tolist()


@pytest.mark.gpu
def test_device_tensors_are_copied_behind_the_next_step(cluster):
    assert cluster.run(_commit_returns_before_the_copy, "aa") == [(True, [1])] * 2


def _lose_a_helper(ctx):
    state = _mixed_state(ctx, "staged")
    state.sync()
    state.rollback()
    if ctx.rank == 1:
        copier.Copier.copy = lambda _: (time.sleep(0.1), die())
    state.commit()
    state.commit()


@pytest.mark.gpu
def test_a_death_during_a_background_copy_is_no_hang(cluster):
    assert isinstance(cluster.attempt(_lose_a_helper, "aa")[0].error, dp.PeerLostError)


def _watch_every_line(ctx):
    """What a kill would leave is whatever is in the files at that moment."""
    share_small_tensors()
    state = counter(ctx, size=200)
    state.sync()
    memory, looks = HostMemory(memory_of(state).folder), []

    def look():
        numbers = []
        for slot in memory.whole.slots:
            if (seal := slot.read_seal()) is not None:
                a, b = (record.tensors[0].clone() for record in slot.read(seal).records[:2])
                if slot.read_seal() == seal:
                    assert a.eq(seal.commit.number).all() and b.eq(-seal.commit.number).all()
                    numbers.append(seal.commit.number)
        looks.append(max(numbers))

    for number in (1, 2):
        advance(ctx, state)
        with before_each_line(COMMIT_CODE, look):
            state.commit()
        assert looks[-1] == number
    assert looks == sorted(looks)
    return len(looks)


def test_memory_holds_a_whole_commit_at_every_line_of_a_commit(cluster):
    assert min(cluster.run(_watch_every_line, "aa")) > 100


def _die_in_commit(ctx, victim, line):
    share_small_tensors()
    state = counter(ctx)
    state.sync()
    advance(ctx, state)
    lines = iter(range(line))
    with before_each_line(COMMIT_CODE, lambda: ctx.rank == victim and next(lines, None) is None and die()):
        while True:
            state.commit()
            advance(ctx, state)


def test_a_kill_in_a_commit_loses_only_that_commit(cluster):
    chance, reached = random.Random(0), 0
    for victim in (0, 1, 2, 0):
        outcomes = cluster.attempt(_die_in_commit, "aab", victim, chance.randrange(100, 700))
        assert outcomes[victim].exitcode == -signal.SIGKILL
        (commits,) = {result["commits"] for result in cluster.run(count_to, "aab", 0)}
        assert commits >= reached
        reached = commits
    assert reached > 0


def _several_states(ctx, commits):
    half = ctx.split(ctx.rank % 2)
    made = [dp.State(context, {"x": 0}) for context in (ctx, ctx, half)]
    found = [(state.sync().commits, state.x) for state in made]
    for index, state in enumerate(made):
        for _ in range(commits * (index + 1)):
            state.x += 1 + (index == 2) * ctx.rank
            state.commit()
    half.close()
    return found


def test_several_states_and_subgroups_keep_apart(cluster):
    cluster.run(_several_states, "aa", 1)
    assert cluster.run(_several_states, "aa", 0) == [[(1, 1), (2, 2), (3, 3)], [(1, 1), (2, 2), (3, 6)]]


def _commit_without_sync(ctx):
    with pytest.raises(dp.StateError, match=r"commit 2 of an earlier run.*sync\(\)"):
        counter(ctx).commit()


def test_a_commit_does_not_bury_an_earlier_run(cluster):
    cluster.run(count_to, "aa", 2)
    cluster.run(_commit_without_sync, "aa")
    assert resumed(cluster.run(count_to, "aa", 2)) == [("memory", 2)] * 2


def _mistakes(ctx, directory):
    odd = ctx.rank == 1
    state = counter(ctx, directory)
    with pytest.raises(dp.MismatchError, match=r"(?s)\.sync.*\.commit"):
        state.commit() if odd else state.sync()
    state.sync()
    for wrong in (state.rollback, state.sync, state.save, ctx.barrier):
        with pytest.raises(dp.MismatchError, match=r"(?s)\.commit.*test_commits\.py"):
            wrong() if odd else state.commit()
    with pytest.raises(dp.MismatchError, match=r"(?s)save\('a'\).*save\('b'\)"):
        state.save("b" if odd else "a")
    with pytest.raises(dp.MismatchError, match=r"(?s)State\(x\).*State\(x, y\)"):
        dp.State(ctx, {"x": 1, "y": 2} if odd else {"x": 1}).sync()
    with pytest.raises(dp.MismatchError, match=r"PerRank\(z\)"):
        dp.State(ctx, {"z": dp.PerRank(1) if odd else 1}).sync()
    with pytest.raises(dp.MismatchError, match="every=2"):
        dp.State(ctx, {"w": 1}, checkpoints=dp.Checkpoints(directory / "w", every=1 + odd)).sync()
    with pytest.raises(dp.StateError, match=r"on rank 1: item 'm' does not fit rank 0's state"):
        dp.State(ctx, {"m": torch.nn.Linear(2, 2 + odd)}).sync()
    for name in ("n", "own"):
        setattr(state, name, {"hook": (lambda: 0) if odd else None})
        with pytest.raises(dp.EncodeError, match=rf"rank 1: item '{name}'.*value\['hook'\]") as caught:
            state.commit()
        assert caught.value.ranks == (1,)
        state.rollback()
    twins = [dp.State(ctx, {"twin": 1}) for _ in range(2)]
    for twin in twins:
        twin.sync()
    with pytest.raises(dp.MismatchError, match="last commit"):
        twins[odd].commit()
    advance(ctx, state)
    state.commit()
    return state.commits


def test_mistakes_raise_on_every_rank_and_the_next_call_works(cluster, tmp_path):
    assert cluster.run(_mistakes, "aab", tmp_path) == [1] * 3


def test_only_new_commits_count_as_progress(cluster):
    progress, advances = ProgressTracker(cluster.launch("a")), []
    for last in (0, 1, 1, 2):
        cluster.run(count_to, "a", last)
        advances.append(progress.has_advanced())
    assert advances == [False, True, False, True]
