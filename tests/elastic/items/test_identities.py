"""A restore keeps the objects that the program holds, and what cannot come back is refused at the commit."""

import dataclasses
import random
from collections import OrderedDict, defaultdict, deque

import numpy as np
import pytest
import torch
from torch import nn

import dualplane as dp
from tests.elastic.support import Copying, descend, synced


@pytest.mark.parametrize("make", [lambda: nn.Parameter(torch.zeros(1)), lambda: torch.zeros(1, requires_grad=True)])
def test_an_optimizer_goes_on_stepping_the_parameters_in_a_container(ctx, tmp_path, make):
    for _ in range(2):
        held = {"log_alpha": make()}
        optimizer = torch.optim.SGD(held.values(), lr=1)
        state = synced(ctx, tmp_path, {"held": held, "optimizer": optimizer})
        for _ in range(3):
            descend(optimizer, state.held["log_alpha"].sum())
        state.save()
    assert held["log_alpha"].item() == -6


class Tally:
    def __init__(self):
        self.counts = defaultdict(lambda: 0)
        self.seen = set()


def test_local_names_stay_good(ctx, tmp_path):
    for _ in range(2):
        average, array, history, tally, copying = {"w": torch.zeros(1)}, np.zeros(1), [], Tally(), Copying()
        weight, seen, log, total, draws = average["w"], tally.seen, copying._log, copying.total, random.Random(0)
        items = {"average": average, "array": array, "history": history, "tally": tally, "copying": copying}
        state = synced(ctx, tmp_path, {**items, "nested": [draws]})
        for _ in range(5):
            for is_kept in (False, True):
                for number in (weight, array, total):
                    number += 1
                history.append(draws.random())
                log.append(0)
                tally.counts["steps"] += 1
                seen.add(len(history))
                state.commit() if is_kept else state.rollback()
        state.save()
    assert [weight.item(), array.item(), total.item(), len(log), tally.counts["steps"], len(seen)] == [10] * 6
    again = random.Random(0)
    assert history == [again.random() for _ in range(10)]
    assert all(getattr(state, name) is item for name, item in items.items()) and copying.total is total
    assert dp.load_checkpoint(tmp_path)["tally"] == {"counts": {"steps": 10}, "seen": set(range(1, 11))}


def test_what_a_container_no_longer_holds_is_left_alone(ctx, tmp_path):
    for run in range(2):
        data = torch.arange(4.0)
        model = nn.Linear(1, 1)
        model.register_buffer("scale", data[0])
        optimizer = torch.optim.SGD(model.parameters(), lr=data[0])
        last = {"batch": data[:2], "ids": (ids := [0, 1])}
        state = synced(ctx, tmp_path, {"last": last, "model": model, "optimizer": optimizer})
        if run == 0:
            state.last.update(batch=data[2:], ids=[2, 3])
            model.scale = optimizer.param_groups[0]["lr"] = data[1]
            state.save()
            model.scale = optimizer.param_groups[0]["lr"] = data[2]
            state.rollback()
        assert (model.scale, optimizer.param_groups[0]["lr"], data.tolist()) == (1, 1, [0, 1, 2, 3])
    assert (state.last["batch"].tolist(), state.last["ids"]) == ([2, 3], [2, 3])
    assert (data.tolist(), ids) == ([0, 1, 2, 3], [0, 1])


class Renaming:
    def __init__(self, shared, own):
        self.shared, self.own = shared, own
        self.parameter = nn.Parameter(torch.ones(1))

    def state_dict(self):
        return {"a": self.shared, "b": list(self.own), "c": self.parameter.detach()}

    def load_state_dict(self, state):
        self.shared, self.own = list(state["a"]), state["b"]
        self.parameter.data.copy_(state["c"])


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_what_is_shared_stays_shared(ctx, tmp_path):
    np.save(tmp_path / "table.npy", np.ones(2))
    table = torch.from_numpy(np.load(tmp_path / "table.npy", mmap_mode="r"))
    rate, grid, norm, shared, own = torch.tensor(1.0), torch.zeros(2, 2), nn.BatchNorm1d(1), [1], [2]
    optimizer = torch.optim.SGD(norm.parameters(), lr=rate)
    holder = Renaming(shared, own)
    parts = [norm.running_mean, norm.weight.detach(), {norm.weight}, frozenset([norm.bias]), grid[:, 0], table]
    items = {"rate": rate, "nets": [norm], "optimizer": optimizer, "parts": parts, "shared": shared, "holder": holder}
    state = dp.State(ctx, items)
    state.sync()
    before = list(parts)
    for number in (rate, grid, norm.running_mean):
        number += 1
    own.append(3)
    holder.parameter.grad = torch.ones(1)
    state.rollback()
    assert optimizer.param_groups[0]["lr"] is rate and holder.shared is shared and holder.own is own
    assert [parts[at] is before[at] for at in (0, 1, 2, 4, 5)] == [True] * 5 and parts[0] is norm.running_mean
    assert [*parts[2], *parts[3]] == [norm.weight, norm.bias] and next(iter(parts[3])) is norm.bias
    assert (rate, own, grid.tolist(), holder.parameter.grad) == (1, [2], [[0, 1], [0, 1]], None)


class Adopting(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *_):
        self.weight.data = state[prefix + "weight"]


def test_no_live_tensor_lies_in_a_commit(ctx):
    first, second = nn.Linear(1, 1, bias=False), Adopting(1, 1, bias=False)
    first.register_buffer("former", torch.zeros(1, 1))
    state = dp.State(ctx, {"first": first, "second": second})
    state.sync()
    first.former = first.weight.detach()
    expected = [first.weight.item(), second.weight.item()]
    state.commit()
    for _ in range(2):
        state.rollback()
        assert [first.weight.item(), second.weight.item()] == expected
        first.former += 5
        second.weight.data += 5


def test_what_left_an_item_for_a_while_still_resumes(ctx, tmp_path):
    for run in range(2):
        pool, model, extra = [Tally(), Tally()], nn.Linear(1, 1), []
        model.is_warm = True
        optimizer = torch.optim.SGD(model.parameters())
        state = synced(ctx, tmp_path, {"pool": pool, "model": model, "optimizer": optimizer, "extra": extra})
        if run == 0:
            busy = pool.pop(0)
            state.commit()
            busy.seen.add(1)
            pool.append(busy)
            extra.append(torch.ones(1, requires_grad=True))
            optimizer.param_groups[0]["params"].append(extra[0])
            del model.is_warm
            state.save()
    assert [one.seen for one in pool] == [set(), {1}] and not hasattr(model, "is_warm")
    assert optimizer.param_groups[0]["params"][-1] is extra[0] and extra[0].requires_grad


def test_an_optimizer_keeps_its_groups_its_tensors_and_their_dtypes(ctx, tmp_path):
    for _ in range(2):
        weight = nn.Parameter(torch.ones(1, dtype=torch.bfloat16))
        optimizer = torch.optim.SGD([weight], lr=1)
        group = optimizer.param_groups[0]
        state = synced(ctx, tmp_path, {"weight": weight, "optimizer": optimizer})
        own = optimizer.state[weight].setdefault("own", [torch.tensor(1000.0), "name", deque(maxlen=2)])
        own[0] += 1
        state.save()
        own[0] += 1
        state.rollback()
    group["lr"] = 0.25
    descend(optimizer, weight.sum())
    assert weight.item() == 0.75 and optimizer.state[weight]["own"] is own
    assert (own[0].dtype, own[0].item(), own[1], own[2].maxlen) == (torch.float32, 1002, "name", 2)


def test_optimizer_state_follows_its_parameter(ctx, tmp_path):
    for order in ("ab", "ba"):
        model = nn.ModuleDict({name: nn.Linear(1, 1, bias=False) for name in order})
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
        state = synced(ctx, tmp_path, {"model": model, "optimizer": optimizer})
        if order == "ab":
            descend(optimizer, model.a.weight.sum() + 2 * model.b.weight.sum())
            state.save()
    assert [optimizer.state[model[name].weight]["momentum_buffer"].item() for name in "ab"] == [1, 2]


def test_an_optimizer_that_is_made_over_other_parameters_is_refused_and_left_as_it_was(ctx, tmp_path):
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    synced(ctx, tmp_path, {"model": model, "optimizer": torch.optim.SGD(model[0].parameters())}).save()
    optimizer = torch.optim.SGD(model[1].parameters())
    with pytest.raises(dp.StateError, match=r"other parameters or groups.*strict=False"):
        synced(ctx, tmp_path, {"model": model, "optimizer": optimizer})
    assert optimizer.param_groups[0]["params"][0] is model[1].weight


def test_only_unused_gradients_are_saved(ctx, tmp_path):
    for run in range(2):
        weight = nn.Parameter(torch.ones(1))
        optimizer = torch.optim.SGD([weight], lr=1)
        state = synced(ctx, tmp_path, {"weight": weight, "optimizer": optimizer})
        (2 * weight).sum().backward()
        if run == 0:
            state.save()
    optimizer.step()
    state.commit()
    state.rollback()
    assert (weight.item(), weight.grad) == (-3, None)


def _stray_group(state):
    state.optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})


def _linear_schedule(optimizer, steps):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)


UNRESTORABLE = {
    "module for None": (lambda state: setattr(state, "teacher", nn.Linear(1, 1)), "Make both before sync"),
    "other optimizer": (lambda s: setattr(s, "optimizer", torch.optim.Adam(s.model.parameters())), "Make both"),
    "module in a list": (lambda state: state.pool.append(nn.Linear(1, 1)), r"pool\[0\] is a Linear that was not there"),
    "head": (lambda state: state.model.append(nn.Linear(1, 1)), "gained '2.bias'.*Build it whole before sync"),
    "layer": (lambda state: state.model.append(nn.Tanh()), "submodule '2' has changed"),
    "twin": (lambda state: setattr(state, "other", state.model), "have become one object"),
    "tie": (lambda state: setattr(state.model[0], "weight", state.model[1].weight), "tied"),
    "function": (lambda state: setattr(state.model[0], "act", lambda x: x), "'0.act' has been given another function"),
    "object": (lambda state: setattr(state.model[0], "tally", Box(print)), "'0.tally'.*an object of another class"),
    "schedule": (lambda s: setattr(s, "scheduler", _linear_schedule(s.optimizer, 9)), "LambdaLR with other functions"),
    "stray group": (_stray_group, "parameter 0 of its group 1 belongs to no item"),
}


@pytest.mark.parametrize("case", UNRESTORABLE)
def test_what_a_restart_could_not_load_is_refused_at_once(ctx, case):
    change, why = UNRESTORABLE[case]
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    model[0].act, model[0].tally = torch.relu, Tally()
    optimizer = torch.optim.SGD(model.parameters())
    state = dp.State(
        ctx,
        {
            "model": model,
            "optimizer": optimizer,
            "scheduler": _linear_schedule(optimizer, 5),
            "other": nn.Sequential(),
            "teacher": None,
            "pool": [],
        },
    )
    state.sync()
    state.commit()
    state.scheduler = _linear_schedule(optimizer, 5)
    state.commit()
    with pytest.raises(dp.DualplaneError, match=why):
        change(state)
        state.commit()
    assert state.commits == 2


def test_no_call_stops_a_tensor_from_being_resized(ctx, tmp_path):
    for _ in range(2):
        model, extra = nn.BatchNorm1d(2), torch.zeros(2)
        model.note = torch.zeros(2)
        state = synced(ctx, tmp_path, {"model": model, "extra": extra})
        state.save()
        state.rollback()
        assert [len(tensor.resize_(8)) for tensor in (model.running_mean, model.note, extra)] == [8] * 3


def test_a_rollback_can_keep_items(ctx):
    loader = dp.ElasticLoader(ctx, range(4), global_batch_size=1, shuffle=False)
    state = dp.State(ctx, {"loader": loader, "total": 0})
    state.sync()
    for batch in loader:
        state.total += 10 ** batch.item()
        state.rollback(keep=("loader",)) if batch == 2 else state.commit()
    assert state.total == 1011
    model = nn.Identity()
    model.skipped = []
    other = dp.State(ctx, {"model": model, "skipped": model.skipped})
    other.sync()
    model.skipped.append(3)
    other.rollback(keep=["skipped"])
    assert other.skipped == model.skipped == [3]
    for keep in ("loader", ["laoder"], 3):
        with pytest.raises(ValueError, match=r"keep must list items of State\(loader, total\)"):
            state.rollback(keep=keep)


class Holder:
    def __init__(self, held):
        self.held = held

    def state_dict(self):
        return self.held.state_dict()

    def load_state_dict(self, state):
        self.held.load_state_dict(state)


def test_a_kept_item_stays_whatever_else_holds_it(ctx):
    copying, model, scaler = Copying(), nn.Sequential(nn.Linear(1, 1)), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters())
    items = {"copying": copying, "holder": Holder(copying), "model": model, "head": model[0], "scaler": scaler}
    state = dp.State(ctx, items)
    state.sync()
    for _ in range(2):
        copying.total += 1
        scaler.scale(model(torch.ones(1))).backward()
        scaler.unscale_(optimizer)
        state.rollback(keep=["copying", "scaler"])
    assert copying.total == 2
    for name in ("head", "model"):
        with pytest.raises(dp.StateError, match="'head' is a part of 'model'"):
            state.rollback(keep=[name])


def test_new_objects_of_a_declared_class_resume(ctx, tmp_path):
    for run in range(2):
        state = synced(ctx, tmp_path, {"meter": Tally(), "past": []})
        if run == 0:
            state.past.append(Tally())
            state.meter = Tally()
            state.meter.seen.add(1)
            state.meter.counts = state.past[0].counts = None
            state.save()
    assert [(type(one), one.seen) for one in (state.meter, *state.past)] == [(Tally, {1}), (Tally, set())]


def test_a_kept_loader_leaves_its_abandoned_step_s_gradients_behind(ctx):
    weight = nn.Parameter(torch.zeros(1))
    loader = dp.ElasticLoader(ctx, range(4), global_batch_size=2, max_batch_size=1)
    state = dp.State(ctx, {"loader": loader, "weight": weight})
    state.sync()
    batches = iter(loader)
    next(batches)
    weight.sum().backward()
    state.commit()
    next(batches)
    state.rollback(keep=["loader"])
    assert weight.grad is None


def test_what_the_script_has_gained_since_the_commit_stays(ctx, tmp_path):
    for is_new in (False, True):
        tally, model = Tally(), nn.Linear(1, 1)
        items = {"tally": tally, "model": model, "optimizer": torch.optim.SGD(model.parameters(), momentum=0.9)}
        if is_new:
            tally.gained = 1
            items["scheduler"] = torch.optim.lr_scheduler.OneCycleLR(items["optimizer"], 1, 10)
        state = synced(ctx, tmp_path, items, strict=False)
        state.save()
    state.scheduler.step()
    assert tally.gained == 1 and state.optimizer.param_groups[0]["lr"] > 0.04


@dataclasses.dataclass
class Box:
    content: object


def _graph(chance):
    """Items that share containers, tensors, modules and optimizers in random ways, and all of those objects."""
    made = [nn.Linear(2, 2) for _ in range(chance.randint(1, 2))]
    made += [nn.Parameter(torch.rand(2)), made[0].weight, torch.rand(3), np.zeros(2)]
    trained = [made[-4], *(one for module in made[:-4] for one in module.parameters())]
    items = {"roots": made[:-3]}
    made.append(chance.choice([torch.optim.Adam, torch.optim.Adagrad])(chance.sample(trained, 2)))
    made.append(torch.optim.lr_scheduler.StepLR(made[-1], 1))
    items["steppers"] = made[-2:]
    for _ in range(chance.randint(3, 8)):
        children = chance.choices(made, k=chance.randint(1, 3))
        named = dict(zip("abc", children, strict=False))
        made.append(
            chance.choice([children, tuple(children), deque(children), named, OrderedDict(named), Box(children)])
        )
    items |= {f"item{number}": chance.choice(made) for number in range(chance.randint(1, 4))}
    return {**items, "all": Box(chance.sample(made, len(made)))}, made


def _disturb(chance, items, made):
    optimizer, scheduler = items["steppers"]
    descend(optimizer, sum((one * chance.random()).sum() for one in optimizer.param_groups[0]["params"]))
    scheduler.step()
    for one in chance.choices(made, k=6):
        new = chance.choice([chance.random(), torch.full((2,), chance.random()), [chance.choice(made)], *made])
        if isinstance(one, list | deque):
            one.insert(chance.randint(0, len(one)), new) if chance.random() < 0.7 or not one else one.pop()
        elif isinstance(one, dict):
            one[chance.choice("abcd")] = new
        elif isinstance(one, Box):
            one.content = new
        elif type(one) in (torch.Tensor, np.ndarray):
            one += chance.random()


def _picture(value, made, seen):
    """Every value, which of the original objects each is, and where any object comes again."""
    if not isinstance(value, tuple | float):
        if id(value) in seen:
            return "again", seen[id(value)]
        seen[id(value)] = len(seen)
    origin = next((at for at, one in enumerate(made) if one is value and not isinstance(one, tuple)), None)
    if hasattr(value, "state_dict"):
        return origin, repr(value.state_dict())
    if isinstance(value, torch.Tensor | np.ndarray | float):
        return origin, value if isinstance(value, float) else value.tolist()
    children = [value.content] if isinstance(value, Box) else value.values() if isinstance(value, dict) else value
    keys = list(value) if isinstance(value, dict) else None
    return origin, type(value), keys, [_picture(child, made, seen) for child in children]


def test_random_graphs_keep_their_values_and_identities(ctx, tmp_path):
    for seed in range(25):
        items, made = _graph(random.Random(seed))
        state = synced(ctx, tmp_path / str(seed), items)
        chance = random.Random(seed)
        for _ in range(2):
            _disturb(chance, items, made)
        expected = _picture([getattr(state, name) for name in items], made, {})
        path = state.save()
        _disturb(chance, items, made)
        state.rollback()
        assert _picture([getattr(state, name) for name in items], made, {}) == expected, seed
        items, made = _graph(random.Random(seed))
        state = synced(ctx, tmp_path / str(seed), items)
        assert _picture([getattr(state, name) for name in items], made, {}) == expected, seed
        assert dp.load_checkpoint(path).keys() == items.keys()
