"""A commit reuses what the last one found. Whatever changes between two must be in the second all the same."""

import copy
import dataclasses
import functools
import gc
import random
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import dualplane as dp
from dualplane.elastic.items.capture import Capture
from dualplane.elastic.items.kinds import generators
from dualplane.elastic.items.memos import Memos
from tests.elastic.exactness import bits
from tests.elastic.support import assert_same, logged, memory_of

WARM = 5


class Meter:
    def __init__(self):
        self.count = 0
        self.recent = [0.0]
        self.reads = 0

    def state_dict(self):
        self.reads += 1
        return {"count": self.count, "recent": self.recent}

    def load_state_dict(self, state):
        self.count, self.recent = state["count"], state["recent"]


@dataclasses.dataclass
class Adapter:
    rank: int
    targets: set


class Config:
    def __init__(self):
        self.use_cache, self.layers = True, [{"width": 4}]


class Doubled(nn.Linear):
    def state_dict(self, *args, **kwargs):
        return super().state_dict(*args, **kwargs)


def program(ctx, seed, directory):
    """The README's loop, with a part of each kind that a commit keeps."""
    for reseed in (torch.manual_seed, random.seed, np.random.seed):
        reseed(seed)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 4), nn.Linear(4, 2))
    model.sizes, model.settings, model.scale = [4, 2], {"depth": 2}, 1
    model.register_buffer("unset", None)
    optimizer = torch.optim.AdamW(model[:4].parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loader = dp.ElasticLoader(ctx, torch.arange(512.0).view(128, 4) / 512, global_batch_size=8, max_batch_size=4)
    items = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader, "meter": Meter()}
    items |= {"step": 0, "log": [], "best": {"loss": 1.0, "at": [0]}}
    state = dp.State(ctx, items, checkpoints=dp.Checkpoints(directory, every=None))
    return SimpleNamespace(**items, state=state, group=optimizer.param_groups[0], first=model[0], norm=model[1])


def micro_step(run):
    inputs = next(run.batches).to(run.first.weight.dtype)
    (run.model(inputs).square().mean() * run.loader.weight).backward()


def step(run):
    run.batches = iter(run.loader)
    micro_step(run)
    while not run.loader.ends_step:
        micro_step(run)
    run.optimizer.step()
    run.scheduler.step()
    run.model.zero_grad()
    run.state.step += 1


def warm(ctx, directory):
    run = program(ctx, 0, directory)
    run.state.sync()
    for _ in range(WARM):
        step(run)
        run.state.commit()
    renewal = run.state._inventory.memos.renewal
    step(run)
    run.state.commit()
    assert run.state._inventory.memos.renewal is renewal is not None
    return run


def seen(run):
    """All that a resume must bring back."""
    state = run.state
    model = state.model
    attributes = [{k: v for k, v in vars(one).items() if k[0] != "_"} for one in model.modules()]
    gradients = [(one.requires_grad, one.grad) for one in model.parameters()]
    items = [one.state_dict() for one in (model, state.optimizer, state.scheduler, state.loader, state.meter)]
    items[1]["state"] = sorted(items[1]["state"].items())
    draws = random.getstate(), repr(np.random.get_state(legacy=False)), torch.get_rng_state()
    found = [items, attributes, gradients, list(model.buffers()), state.step, state.log, state.best, draws]
    return repr(bits(found)), list(items[0]), [list(one) for one in attributes]


def assert_as_with_no_memory(state):
    """The last commit, and the objects that a rollback would write into, are what a first commit's would be."""
    inventory = state._inventory
    targets = {name: {at: id(one) for at, one in own.by_path().items()} for name, own in inventory.targets.items()}
    slot, seal = next(iter(memory_of(state).sealed().values()))[0]
    committed = {record.entry.name: (record.entry, record.digest()) for record in slot.read(seal).records}
    kept, inventory.memos = inventory.memos, Memos()
    fresh = Capture(inventory)
    inventory.memos = kept
    assert committed == {record.entry.name: (record.entry, record.digest()) for record in fresh.records}
    for name, own in fresh.targets.items():
        if ":" not in name:  # The dicts of extras are made for the occasion.
            assert targets[name] == {at: id(one) for at, one in own.items()}, name


def moments(run):
    return run.optimizer.state[run.first.weight]


def set_data(tensor, change):
    tensor.data = change(tensor.data)


def replace_parameter(run):
    old = run.first.bias
    run.first.bias = run.group["params"][1] = nn.Parameter(old.detach() + 1)
    run.optimizer.state[run.first.bias] = run.optimizer.state.pop(old)


def move_storage(tensor):
    values = tensor.detach().clone()
    tensor.untyped_storage().resize_(1 << 16)
    tensor.data.copy_(values + 1)


def leave_gradients(run):
    run.batches = iter(run.loader)
    micro_step(run)


def write_into_used_gradients(run):
    leave_gradients(run)
    micro_step(run)
    run.model[4].zero_grad()
    run.optimizer.step()
    run.state.commit()
    for parameter in run.group["params"]:
        parameter.grad.data.add_(1)


def replace_scheduler(run):
    run.state.scheduler = run.scheduler = torch.optim.lr_scheduler.ExponentialLR(run.optimizer, 0.5)


def halve(module, state, prefix, _):
    state[prefix + "bias"] = state[prefix + "bias"] / 2


CHANGES = {
    "nothing": lambda run: None,
    "write through data": lambda run: run.first.weight.data.add_(1),
    "write through numpy": lambda run: moments(run)["exp_avg"].numpy().fill(3),
    "new data": lambda run: set_data(run.first.weight, lambda data: data + 1),
    "transposed data": lambda run: set_data(run.first.weight, torch.t),
    "negated view": lambda run: set_data(run.first.weight, torch._neg_view),
    "reshaped buffer": lambda run: set_data(run.norm.num_batches_tracked, lambda data: data.view(1)),
    "retyped buffer": lambda run: set_data(run.norm.num_batches_tracked, lambda data: data.view(torch.float64)),
    "moved storage": lambda run: move_storage(run.first.weight),
    "moved moment": lambda run: move_storage(moments(run)["exp_avg"]),
    "swapped tensor": lambda run: torch.utils.swap_tensors(run.first.bias, nn.Parameter(torch.ones(4))),
    "new parameter": replace_parameter,
    "frozen": lambda run: run.first.bias.requires_grad_(False),
    "new buffer": lambda run: setattr(run.norm, "running_mean", torch.ones(4)),
    "set buffer": lambda run: setattr(run.model, "unset", torch.ones(2)),
    "gained buffer": lambda run: run.first.register_buffer("mask", torch.ones(2)),
    "passing buffer": lambda run: run.first.register_buffer("cache", torch.ones(2), persistent=False),
    "attribute": lambda run: setattr(run.model[2], "p", 0.5),
    "equal attribute": lambda run: setattr(run.model, "scale", 1.0),
    "gained attribute": lambda run: setattr(run.first, "calls", torch.ones(1)),
    "lost attribute": lambda run: delattr(run.model, "scale"),
    "renamed attribute": lambda run: run.model.settings.update(width=run.model.settings.pop("depth")),
    "list attribute": lambda run: run.model.sizes.reverse(),
    "mode": lambda run: run.norm.eval(),
    "gradients": leave_gradients,
    "gradients through data": write_into_used_gradients,
    "rate": lambda run: run.group.update(lr=0.5),
    "whole rate": lambda run: run.group.update(lr=1),
    "tensor rate": lambda run: run.group.update(lr=torch.tensor(0.5)),
    "betas": lambda run: run.group.update(betas=(0.5, 0.75)),
    "listed betas": lambda run: run.group.update(betas=[0.5, 0.75]),
    "flag": lambda run: run.group.update(maximize=True),
    "gained setting": lambda run: run.group.update(name="body"),
    "gained group": lambda run: run.optimizer.add_param_group({"params": run.model[4].parameters()}),
    "new group": lambda run: run.optimizer.param_groups.__setitem__(0, {**run.group, "eps": 0.5}),
    "gained parameter": lambda run: run.group["params"].append(run.model[4].bias),
    "reordered parameters": lambda run: run.group["params"].reverse(),
    "new moment": lambda run: moments(run).update(exp_avg=torch.ones(4, 4)),
    "gained entry": lambda run: moments(run).update(seen=3),
    "cleared state": lambda run: run.optimizer.state.clear(),
    "loaded state": lambda run: run.optimizer.load_state_dict(copy.deepcopy(run.optimizer.state_dict())),
    "optimizer's attribute": lambda run: run.optimizer.defaults.update(eps=0.5),
    "scheduler's setting": lambda run: setattr(run.scheduler, "gamma", 0.5),
    "scheduler's list": lambda run: setattr(run.scheduler, "base_lrs", [0.5]),
    "new scheduler": replace_scheduler,
    "counter's type": lambda run: setattr(run.state, "step", torch.tensor(7)),
    "huge counter": lambda run: setattr(run.state, "step", 1 << 80),
    "appended": lambda run: run.log.append(0.5),
    "appended tensor": lambda run: run.log.append(torch.ones(2)),
    "long text": lambda run: run.log.append("x" * (1 << 16)),
    "new list": lambda run: setattr(run.state, "log", [1]),
    "new part": lambda run: run.best.update(at=[3]),
    "tensor in a part": lambda run: run.meter.recent.append(torch.ones(1)),
    "holds a moment": lambda run: run.log.append(moments(run)["exp_avg"]),
    "holds a parameter": lambda run: run.log.append(run.first.weight),
    "shares a new list": lambda run: setattr(run.meter, "recent", run.scheduler.get_last_lr()),
    "shares an old list": lambda run: setattr(run.meter, "recent", run.best["at"]),
    "takes an attribute": lambda run: setattr(run.meter, "recent", run.model.sizes),
    "python's generator": lambda run: random.random(),
    "numpy's generator": lambda run: np.random.rand(),
}

OWN_CODE = {
    "hook": lambda run: run.first.register_state_dict_post_hook(halve),
    "optimizer's hook": lambda run: run.optimizer.register_state_dict_post_hook(lambda _, state: state.update(a=1)),
    "method": lambda run: setattr(run.optimizer, "state_dict", lambda: {"state": {}, "param_groups": []}),
    "ignored": lambda run: setattr(run.model, "_ddp_params_and_buffers_to_ignore", ["0.bias"]),
    "not persistent": lambda run: run.norm._non_persistent_buffers_set.add("running_var"),
}

REFUSED = {
    "gained module": (lambda run: run.model.append(nn.ReLU()), "submodule '5' has changed"),
    "other module": (lambda run: run.model.__setitem__(2, nn.ReLU()), "submodule '2' has changed"),
    "other class": (lambda run: setattr(run.first, "__class__", Doubled), "submodule '0' has changed"),
    "gained parameter": (lambda run: setattr(run.first, "gain", nn.Parameter(torch.ones(1))), "gained '0.gain'"),
    "tie": (lambda run: setattr(run.model[3], "weight", run.first.weight), "tied"),
    "stranger": (lambda run: run.group["params"].append(torch.ones(1, requires_grad=True)), "belongs to no item"),
    "function": (lambda run: run.log.append(lambda: None), "'log' cannot be committed"),
    "freed": (lambda run: run.first.weight.untyped_storage().resize_(0), "'model' cannot be committed"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_commits_comes_back(ctx, tmp_path, change):
    run = warm(ctx, tmp_path / "first")
    CHANGES[change](run)
    for _ in range(WARM):  # What has changed is then kept in its turn.
        run.state.commit()
        assert_as_with_no_memory(run.state)
    if change == "mode":  # Until a step has used them, modes are those of a validation.
        step(run)
    path = run.state.save()
    expected = seen(run)
    run.first.weight.data = torch.zeros(4, 4)
    run.state.rollback()
    assert seen(run) == expected
    resumed = program(ctx, 1, tmp_path / "second")
    resumed.state.sync(start_from=path)
    assert seen(resumed) == expected


@pytest.mark.parametrize("change", OWN_CODE)
def test_a_change_in_how_an_item_gives_its_state_counts(ctx, tmp_path, change):
    run = warm(ctx, tmp_path)
    OWN_CODE[change](run)
    for _ in range(WARM):
        run.first.bias.data.add_(1)
        run.state.commit()
        assert_as_with_no_memory(run.state)


@pytest.mark.parametrize("change", REFUSED)
def test_what_could_not_come_back_is_refused_at_every_commit(ctx, tmp_path, change):
    run = warm(ctx, tmp_path)
    make, message = REFUSED[change]
    make(run)
    for _ in range(2):
        with pytest.raises((dp.StateError, dp.EncodeError), match=message):
            run.state.commit()


def test_a_class_that_gains_code_for_its_state_is_asked_again(ctx, tmp_path, monkeypatch):
    run = warm(ctx, tmp_path)
    monkeypatch.setattr(nn.Dropout, "get_extra_state", lambda self: 1)
    with pytest.raises(dp.StateError, match=r"gained '2\._extra_state'"):
        run.state.commit()


@pytest.mark.parametrize("on_tensor", [False, True])
def test_a_new_hook_is_warned_of(ctx, tmp_path, on_tensor):
    run = warm(ctx, tmp_path)
    (run.first.weight.register_hook if on_tensor else run.first.register_forward_hook)(lambda *_: None)
    with logged() as messages:
        run.state.commit()
    assert "gained a hook" in messages[0]


@pytest.mark.parametrize("kind", ["a counter", "a metric"])
def test_a_module_whose_attributes_change_at_every_step_is_not_read_again(ctx, monkeypatch, kind):
    model = nn.Sequential(nn.Linear(2, 2))
    model.calls = 1000
    if kind == "a metric":
        model.total = pytest.importorskip("torchmetrics").SumMetric()
    state = dp.State(ctx, {"model": model})
    state.sync()

    def count():
        model.calls += 1
        if kind == "a metric":
            model.total(1.0)

    for _ in range(12):
        count()
        state.commit()
    with monkeypatch.context() as patch:
        patch.setattr(type(state._inventory.items["model"]), "read", None)
        count()
        state.commit()
    model.register_buffer("late", torch.ones(1))
    count()
    state.commit()
    count()
    model.late.zero_()
    state.rollback()
    assert (model.calls, model.late.item()) == (1014, 1)
    assert kind != "a metric" or model.total.compute() == 14


def test_an_attribute_that_changes_in_place_is_looked_at_every_time(ctx):
    model = nn.Linear(2, 2)
    model.table, model.array, model.box = torch.zeros(2), np.zeros(2), SimpleNamespace(count=0)
    model.register_buffer("cache", torch.zeros(2), persistent=False)
    state = dp.State(ctx, {"model": model})
    state.sync()
    changes = [model.table.data.add_, model.cache.data.add_, model.array.fill, lambda n: setattr(model.box, "count", n)]
    for change in changes:
        for _ in range(WARM):
            state.commit()
        change(1)
        state.commit()
        assert_as_with_no_memory(state)


def transformer(ctx):
    """What a Hugging Face model and its schedule have: configs, a constant buffer, a marked parameter, partials."""
    model = nn.Linear(2, 2)
    model.config, model.adapters, model.lock = Config(), {"default": Adapter(8, {"q"})}, threading.Lock()
    model.register_buffer("frequencies", torch.ones(2), persistent=False)
    model.weight.scale = 1
    optimizer = torch.optim.SGD(model.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, functools.partial(pow, 0.5))
    state = dp.State(ctx, {"model": model, "optimizer": optimizer, "scheduler": scheduler})
    state.sync()
    for _ in range(WARM):
        optimizer.step()
        scheduler.step()
        state.commit()
    assert state._inventory.memos.renewal.uses >= 3
    return state


DEEP_CHANGES = {
    "setting": lambda state: setattr(state.model.config, "use_cache", False),
    "gained setting": lambda state: setattr(state.model.config, "window", 3),
    "inside a setting": lambda state: state.model.config.layers[0].update(width=5),
    "new config": lambda state: setattr(state.model, "config", copy.copy(state.model.config)),
    "field": lambda state: setattr(state.model.adapters["default"], "rank", 4),
    "inside a field": lambda state: state.model.adapters["default"].targets.add("v"),
    "constant": lambda state: state.model.frequencies.data.mul_(2),
    "new constant": lambda state: setattr(state.model, "frequencies", torch.zeros(2)),
    "mark": lambda state: setattr(state.model.weight, "scale", 2),
    "note on a schedule": lambda state: setattr(state.scheduler.lr_lambdas[0], "seen", [1]),
}


@pytest.mark.parametrize("change", DEEP_CHANGES)
def test_a_transformer_s_commits_are_renewed_and_miss_nothing(ctx, change):
    state = transformer(ctx)
    for make in (DEEP_CHANGES[change], lambda state: setattr(state.model.config, "use_cache", None)):
        make(state)
        for _ in range(WARM):
            state.commit()
            assert_as_with_no_memory(state)


def test_a_rollback_after_a_refused_commit_writes_into_the_last_one_s_objects(ctx, tmp_path):
    run = warm(ctx, tmp_path)
    rates = run.scheduler._last_lr
    expected = seen(run)
    step(run)
    run.log.append(lambda: None)
    with pytest.raises(dp.EncodeError):
        run.state.commit()
    run.state.rollback()
    assert seen(run) == expected and run.scheduler._last_lr is rates


def test_each_commit_reads_an_object_once(ctx, tmp_path):
    """Its `state_dict` may communicate, and only some ranks may find that the last commit is of no use."""
    run = warm(ctx, tmp_path)
    before = run.meter.reads
    run.state.commit()
    run.scheduler.base_lrs = [0.5]
    run.state.commit()
    assert run.meter.reads == before + 2


def test_a_dropped_state_keeps_nothing_alive(ctx, tmp_path):
    run = warm(ctx, tmp_path)
    held = [weakref.ref(one) for one in (run.model, run.optimizer, run.meter, moments(run)["exp_avg"])]
    del run
    gc.collect()
    assert [one() for one in held] == [None] * 4


def test_every_move_of_a_global_generator_shows():
    item = generators.GlobalGenerators(torch.device("cpu"), None)
    moves = [random.random, *[lambda: random.gauss(0, 1)] * 2, np.random.rand, *[np.random.randn] * 2]
    moves += [lambda: np.random.seed(3), lambda: np.random.set_state((*np.random.get_state()[:3], 1, 0.5))]
    former = np.random.get_bit_generator()
    moves += [lambda: np.random.set_bit_generator(np.random.PCG64(0)), np.random.rand]
    moves += [lambda: np.random.set_bit_generator(former), lambda: torch.rand(1)]
    for move in moves:
        before = item.read()
        move()
        assert item.read() != before
        assert_same(item.read(), generators.GlobalGenerators(torch.device("cpu"), None).read())
