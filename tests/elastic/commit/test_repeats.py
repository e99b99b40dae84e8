"""A loop's later commits skip most of a Transaction, and must notice all that one would."""

import random
import shutil

import pytest
import torch
from torch import nn

import dualplane as dp
from dualplane.elastic.commit import committer, repeat
from dualplane.elastic.commit.memory import copier, slots
from dualplane.elastic.commit.memory.host_memory import HostMemory
from tests.elastic.support import before_each_line, listing, memory_of, names

WARM = 8


def _state(ctx, directory=None, width=8, **settings):
    """Its contents say which commit they belong to."""
    items = {"model": nn.Linear(width, width), "n": 0, "note": 0, "own": dp.PerRank(0)}
    state = dp.State(ctx, items, checkpoints=directory and dp.Checkpoints(directory, **settings))
    state.sync()
    return state


def _advance(state):
    state.n += 1
    for parameter in state.model.parameters():
        parameter.data.fill_(state.n)


def _is_repeated(state):
    """Commit, and say whether that was without a Transaction."""
    before = state._runtime._committer._repeat
    state.commit()
    return before is not None and state._runtime._committer._repeat is before


def _warm_up(state):
    repeated = []
    for _ in range(WARM):
        _advance(state)
        repeated.append(_is_repeated(state))
    assert repeated[-1]


def _seen(state):
    weights = state.model.weight.unique().tolist()
    return state.n, state.note, state.own, weights, state.model.training, random.random(), torch.rand(1).item()


def _change_on_the_last_rank(ctx):
    state = _state(ctx)
    changes = {
        "generator": (True, lambda: (random.random(), torch.rand(1))),
        "own item": (True, lambda: setattr(state, "own", state.n)),
        "storage": (False, lambda: setattr(state.model.weight, "data", state.model.weight.data.clone())),
        "own tensor": (False, lambda: setattr(state, "own", torch.ones(1))),
        "replica": (False, lambda: setattr(state, "note", 5)),
    }
    for name, (is_repeated, change) in changes.items():
        _warm_up(state)
        _advance(state)
        if ctx.rank == ctx.world_size - 1:
            change()
        assert _is_repeated(state) == is_repeated, name
        state.commit()  # This one goes into the other slot, and on some ranks begins as a Repeat.
        expected = _seen(state)
        _advance(state)
        state.rollback()
        assert _seen(state) == expected, name
        state.note = state.own = 0
    _warm_up(state)
    state.own = ctx.rank + 10
    torch.rand(ctx.rank)
    assert _is_repeated(state)
    return _seen(state)


def _resume(ctx):
    return _seen(_state(ctx))


@pytest.mark.parametrize("hosts", ["aa", "aab"])
def test_what_changes_on_one_rank_is_in_every_host_s_commit(cluster, hosts):
    expected = cluster.run(_change_on_the_last_rank, hosts)
    if "b" in hosts:
        cluster.lose("b")
    assert cluster.run(_resume, hosts) == expected


def _diverge(ctx):
    for width in (8, 1024):  # The second is checked a slice at a time.
        state = _state(ctx, width=width)
        _warm_up(state)
        state.model.weight.data[width // 2, 0] += ctx.rank
        with pytest.raises(dp.StateError, match=r"model\.weight differs on rank 1"):
            for _ in range(16 if width > 8 else 1):
                state.commit()


def test_replicas_that_part_are_refused(cluster):
    cluster.run(_diverge, "aa")


def _checkpoint(ctx, directory):
    state = _state(ctx, directory, every=WARM + 2, keep=None)
    _warm_up(state)
    if ctx.rank == 0:
        shutil.rmtree(memory_of(state).folder)
    _advance(state)
    assert _is_repeated(state)
    in_memory = [commit.number for commit in HostMemory(memory_of(state).folder).sealed()]
    for _ in range(2 * WARM):
        _advance(state)
        state.commit()
    return in_memory


def test_checkpoints_stay_on_time_and_deleted_memory_is_made_again(cluster, tmp_path):
    assert cluster.run(_checkpoint, "aa", tmp_path) == [[WARM + 1]] * 2
    assert listing(tmp_path) == names(10, 20, 25)
    assert dp.load_checkpoint(tmp_path / names(20)[0])["model"]["weight"].unique().tolist() == [20]


def test_a_kill_at_any_line_leaves_a_whole_commit(ctx):
    state = _state(ctx)
    _warm_up(state)
    memory, newest = HostMemory(memory_of(state).folder), []

    def look():
        for commit, [(slot, seal)] in memory.sealed().items():
            assert all(tensor.eq(commit.number).all() for tensor in slot.read(seal).tensors)
        newest.append(next(iter(memory.sealed())).number)

    _advance(state)
    with before_each_line(tuple(module.__file__ for module in (committer, repeat, copier, slots)), look):
        assert _is_repeated(state)
    assert newest == sorted(newest) and (newest[0], newest[-1]) == (WARM, WARM + 1)


def test_a_parameter_that_gets_new_memory_at_its_old_address_is_followed(ctx):
    memory = bytearray(4 * 16)
    model = nn.Linear(4, 4, bias=False)
    model.weight.data = torch.frombuffer(memory, dtype=torch.float32).view(4, 4)
    state = dp.State(ctx, {"model": model, "n": 0, "generator": torch.Generator()})
    state.sync()
    for _ in range(WARM):
        _advance(state)
        state.commit()
    model.share_memory()
    model.weight.data = torch.frombuffer(memory, dtype=torch.float32).view(4, 4)
    _advance(state)
    state.commit()
    _advance(state)
    state.rollback()
    assert model.weight.unique().tolist() == [WARM + 1]


class _Slotted(torch.optim.SGD):
    __slots__ = ("phase",)


def test_an_optimizer_s_slots_are_followed(ctx):
    model = nn.Linear(4, 4)
    optimizer = _Slotted(model.parameters(), lr=0.1)
    optimizer.phase = 1
    state = dp.State(ctx, {"model": model, "optimizer": optimizer})
    state.sync()
    for _ in range(WARM):
        state.commit()
    optimizer.phase = 2
    state.commit()
    optimizer.phase = 3
    state.rollback()
    assert optimizer.phase == 2
