"""What a State keeps of a module beyond its state dict: attributes, functions and modes, and what it leaves alone."""

import typing

import pytest
import torch
from torch import nn

import dualplane as dp
from dualplane.elastic.items.extras import fields
from tests.elastic.support import Copying, descend, logged, synced


class Layer(nn.Linear):
    """Its file is this one, which also holds functions that it has only imported."""


def test_an_attribute_that_the_run_left_alone_takes_the_new_setting(ctx, tmp_path):
    for rate, scale in ((0.1, 1.0), (0.5, 2.0)):
        model = nn.Sequential(nn.Dropout(rate))
        model.steps, model.table = 0, torch.full((2,), scale)
        state = synced(ctx, tmp_path, {"model": model})
        model.steps += 1
        model.eval()  # As for a validation, after which the best is saved.
        state.save()
        model.train()
    resumed = synced(ctx, tmp_path, {"model": model}).model
    assert (resumed[0].p, resumed.table.tolist(), resumed.steps, resumed.training) == (0.5, [2, 2], 2, True)


def test_a_flag_that_stands_for_something_unsaved_is_not_saved(ctx, tmp_path):
    for run in range(2):
        model = nn.Sequential(nn.Identity(), nn.Identity())
        state = synced(ctx, tmp_path, {"model": model})
        if run == 0:
            model[0].is_compiled, model[0].kernel = True, lambda: None
            model._has_hooks = model[1].register_forward_hook(print) is not None
            with logged() as messages:
                state.save()
    assert not hasattr(model[0], "is_compiled") and not hasattr(model, "_has_hooks")
    assert "'kernel'" in messages[0] and "is_compiled" in messages[0]


def test_a_function_that_set_up_gave_comes_back_and_may_be_wrapped(ctx):
    model = nn.Identity()
    model.act = torch.relu
    state = dp.State(ctx, {"model": model})
    state.sync()
    model.act = own = lambda inputs: inputs
    state.commit()
    model.act = lambda inputs: -inputs
    state.rollback()
    assert model.act is own
    model.act = torch.no_grad()(own)
    state.commit()
    assert state.commits == 2


@pytest.mark.parametrize("name", ["os:system", "builtins:eval", "torch.load", f"{__name__}:logged", ".__class__"])
def test_a_checkpoint_cannot_name_just_any_function(ctx, tmp_path, monkeypatch, name):
    model = Layer(1, 1, bias=False)
    state = synced(ctx, tmp_path, {"model": model})
    model.act = print
    with monkeypatch.context() as patch:
        patch.setattr(fields, "name_function", lambda *_: name)
        state.save()
    model = Layer(1, 1, bias=False)
    with pytest.raises(dp.StateError, match=f"was {name}, which this program lacks"):
        synced(ctx, tmp_path, {"model": model})
    assert not hasattr(model, "act")


class Borg:
    shared: typing.ClassVar = {"calls": 0}

    def __init__(self):
        self.__dict__ = self.shared


class Unwritten(Copying):
    def state_dict(self):
        raise NotImplementedError


def test_a_module_s_helpers_that_are_not_its_to_keep_are_left_alone(ctx, tmp_path):
    model = nn.Identity()
    model.process, model.stream = Borg(), Unwritten()
    model.register_buffer("mask", torch.ones(1 << 18))
    model.register_buffer("cache", cache := torch.zeros(1), persistent=False)
    model.register_state_dict_post_hook(lambda _, state, *rest: state.clear())
    state = synced(ctx, tmp_path, {"model": model})
    assert sum(file.stat().st_size for file in state.save().iterdir()) < 1 << 18
    for tensor in (model.mask, cache):
        tensor += 1
    model.process.calls += 1
    state.rollback()
    assert (model.mask.max(), cache.item(), model.process.calls) == (1, 0, 1) and model.cache is cache


def test_a_commit_in_a_validation_has_the_modes_of_the_last_step(ctx, tmp_path):
    for run in range(2):
        model = nn.Sequential(nn.Linear(1, 1), nn.Dropout()).eval()
        state = synced(ctx, tmp_path, {"model": model, "optimizer": torch.optim.SGD(model.parameters())})
        if run == 0:
            model.train()[1].eval()
            descend(state.optimizer, model(torch.ones(1)))
            model.eval()
            state.save()
            state.rollback()
            assert not model.training
    assert [one.training for one in model.modules()] == [True, True, False]


def test_what_a_module_gains_after_set_up_and_cannot_keep_is_logged_once(ctx):
    model = nn.Linear(1, 1)
    model.events, model._is_warm = [], False
    state = dp.State(ctx, {"model": model})
    state.sync()
    model.register_forward_hook(lambda *_: None)
    with logged() as messages:
        state.commit()
        model._is_warm = True
        state.commit()
        model._is_warm = False
        state.rollback()
        model.register_forward_hook(nn.Identity())
        state.commit()
        assert model._is_warm and not messages
        model.weight.register_hook(lambda gradient: gradient)
        model.events.append(object())
        state.commit()
        state.commit()
    assert ["'events'" in messages[0], "gained a hook" in messages[1], len(messages)] == [True, True, 2]
