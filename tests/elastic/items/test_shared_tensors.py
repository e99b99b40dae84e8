"""Items that are declared from the same memory each get their own saved value."""

import pytest
import torch
from torch import nn

import dualplane as dp
from tests.elastic.support import synced


@pytest.mark.parametrize(("assigned", "kept"), ["ab", "ba"])
def test_two_items_declared_from_one_tensor(ctx, tmp_path, assigned, kept):
    state = synced(ctx, tmp_path, dict.fromkeys("ab", torch.zeros(1)))
    setattr(state, assigned, torch.ones(1))
    getattr(state, kept).fill_(2)
    for _ in range(2):  # A resumed State must remember which was assigned.
        state.save()
        declared = torch.zeros(1)
        state = synced(ctx, tmp_path, dict.fromkeys("ab", declared))
        assert getattr(state, kept) is declared
        assert (getattr(state, assigned).item(), declared.item()) == (1, 2)


def test_the_tensor_that_an_item_started_from_is_left_alone(ctx, tmp_path):
    start = torch.zeros(2)
    state = synced(ctx, tmp_path, {"h": start})
    state.h = state.h + 1
    state.save()
    assert (synced(ctx, tmp_path, {"h": start}).h.tolist(), start.tolist()) == ([1, 1], [0, 0])


@pytest.mark.parametrize("name", ["a", "z"])
def test_an_item_declared_from_a_buffer_that_the_module_replaced(ctx, tmp_path, name):
    def start():
        module = nn.BatchNorm1d(1)
        return synced(ctx, tmp_path, {"m": module, name: module.running_mean})

    state = start()
    state.m.running_mean = torch.ones(1)
    state.save()
    state = start()
    assert (state.m.running_mean.item(), getattr(state, name).item()) == (1, 0)


def test_tensors_saved_apart_and_now_declared_as_one(ctx, tmp_path):
    synced(ctx, tmp_path, {"a": torch.ones(1), "b": torch.full((1,), 2.0)}).save()
    state = synced(ctx, tmp_path, dict.fromkeys("ab", torch.zeros(1)))
    assert (state.a.item(), state.b.item()) == (1, 2)


def test_views_that_agree_stay_views(ctx):
    flat, model = torch.arange(4.0), nn.Linear(1, 1)
    items = {"a": flat[:2], "b": flat[2:], "c": flat, "d": model.weight, "m": model}
    state, weight = dp.State(ctx, items), model.weight.item()
    state.commit()
    flat.fill_(9)
    model.weight.data.fill_(9)
    state.rollback()
    assert all(getattr(state, name) is item for name, item in items.items())
    assert (flat.tolist(), model.weight.item()) == ([0, 1, 2, 3], weight)
