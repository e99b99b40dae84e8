"""What each kind of item gets back, and what happens when it does not fit."""

import copy
import dataclasses
import random

import numpy as np
import pytest
import torch
from torch import nn

import dualplane as dp
from tests.elastic.support import assert_same, net, states, step, training


@dataclasses.dataclass
class Config:
    rate: float
    mask: torch.Tensor


def restore(ctx, tmp_path, saved, items):
    """Save some items, and sync others from that checkpoint."""
    dp.State(ctx, saved, checkpoints=dp.Checkpoints(tmp_path)).save()
    state = dp.State(ctx, items, checkpoints=dp.Checkpoints(tmp_path))
    assert state.sync().source == "disk"
    return state


def test_items_are_attributes(ctx):
    model = net()
    state = dp.State(ctx, {"model": model, "best": 0.0, "own": dp.PerRank([1])})
    state.best = 2.0
    assert (state.model, state.best, state.own, state.commits) == (model, 2.0, [1], 0)
    assert {"model", "best", "own", "commit"} <= set(dir(state))
    with pytest.raises(AttributeError, match="no item 'bset'"):
        state.bset = 1.0
    with pytest.raises(AttributeError, match="no item 'bset'"):
        _ = state.bset
    for name in ("commits", "commit", "_random"):
        with pytest.raises(AttributeError):
            setattr(state, name, 1)


@pytest.mark.parametrize("name", ["commit", "commits", "sync", "rollback", "save", "_x", "two words", "class", 3])
def test_unusable_names_are_refused(ctx, name):
    with pytest.raises(ValueError, match="cannot name an item"):
        dp.State(ctx, {name: 1})


def test_bad_arguments_are_refused(ctx, tmp_path):
    for make in (
        lambda: dp.State(ctx, [1]),
        lambda: dp.State(ctx, {}, checkpoints="ckpt"),
        lambda: dp.State(ctx, {}).save(),
        lambda: copy.deepcopy(dp.State(ctx, {})),
        lambda: dp.PerRank(1, on_resize="keep"),
        lambda: dp.PerRank(dp.PerRank(1)),
        lambda: dp.Checkpoints(tmp_path, every=0),
        lambda: dp.Checkpoints(tmp_path, every=1.5),
        lambda: dp.Checkpoints(tmp_path, keep=0),
        lambda: dp.Checkpoints("nowhere://bucket/run"),
    ):
        with pytest.raises(ValueError):
            make()
    with pytest.raises(dp.StateError, match="no commit to roll back to"):
        dp.State(ctx, {"x": 1}).rollback()


def test_steps_after_a_rollback_repeat_and_never_touch_the_commit(ctx):
    items = training(ctx)
    state = dp.State(ctx, items)
    state.sync()
    step(ctx, items)
    state.commit()
    committed, ends = states(items), []
    for _ in range(3):
        step(ctx, items)
        step(ctx, items)
        ends.append(states(items))
        state.rollback()
        assert_same(states(items), committed)
        assert all(parameter.grad is None for parameter in items["model"].parameters())
    assert_same(ends[1:], ends[:2])
    assert state.commits == 1


def test_rollback_to_commit_0_empties_the_optimizer(ctx):
    items = training(ctx)
    state = dp.State(ctx, items)
    state.sync()
    step(ctx, items)
    assert state.sync().source == "memory"
    assert not items["optimizer"].state


def test_values_and_tensors_come_back(ctx):
    tensor, parameter = torch.arange(6.0).view(2, 3).t(), nn.Parameter(torch.ones(2))
    config = Config(0.1, torch.tensor([True]))
    state = dp.State(ctx, {"t": tensor, "p": parameter, "log": [1], "config": config, "later": None, "np": np.ones(2)})
    state.commit()
    for _ in range(2):
        tensor.zero_()
        parameter.sum().backward()
        state.log.append(2)
        state.config.mask.fill_(False)
        state.later, state.np[0] = torch.ones(1), 5
        state.rollback()
        assert state.t is tensor and tensor.tolist() == [[0, 3], [1, 4], [2, 5]]
        assert state.p is parameter and parameter.grad is None
        assert (state.log, state.later, state.config.mask.item(), state.np.tolist()) == ([1], None, True, [1, 1])


def test_an_assigned_tensor_is_replaced_not_written_into(ctx, tmp_path):
    state = dp.State(ctx, {"history": torch.zeros(0)}, checkpoints=dp.Checkpoints(tmp_path))
    state.history = torch.ones(3)
    state.save()
    state.history = theirs = torch.zeros(3)
    state.rollback()
    assert state.history.tolist() == [1, 1, 1] and not theirs.any()
    again = dp.State(ctx, {"history": torch.zeros(0)}, checkpoints=dp.Checkpoints(tmp_path))
    again.sync()
    assert again.history.tolist() == [1, 1, 1]


def test_cpu_tensors_come_back_on_the_cpu_whatever_the_default_device(ctx, tmp_path):
    values = [torch.ones(2), torch.ones(0)]
    with torch.device("meta"):
        state = restore(ctx, tmp_path, {"v": values}, {"v": None})
        found = [state.v, dp.load_checkpoint(tmp_path)["v"]]
        state.rollback()
    assert [tensor.device.type for tensors in (*found, state.v) for tensor in tensors] == ["cpu"] * 6
    assert_same([*found, state.v], [values] * 3)


def test_generators_repeat(ctx):
    own = [random.Random(1), np.random.default_rng(2), np.random.RandomState(3), torch.Generator().manual_seed(4)]

    def draw():
        mine = [own[0].gauss(0, 1), own[1].random(), own[2].randn(), torch.rand(1, generator=own[3]).item()]
        return [*mine, random.gauss(0, 1), np.random.randn(), torch.rand(1).item()]

    state = dp.State(ctx, dict(zip("abcd", own, strict=True)))
    draw()
    state.commit()
    first = draw()
    state.rollback()
    assert draw() == first


def test_a_grad_scaler_forgets_half_a_step(ctx):
    items, scaler = training(ctx), torch.amp.GradScaler("cpu", growth_interval=1)
    state = dp.State(ctx, {**items, "scaler": scaler})
    state.sync()
    for _ in range(2):  # A second unscale_ in one step would raise.
        scaler.scale(items["model"](torch.ones(2, 4)).sum()).backward()
        scaler.unscale_(items["optimizer"])
        state.rollback()
    assert scaler.get_scale() == 65536


@pytest.mark.filterwarnings("error::FutureWarning")
def test_optimizer_state_keeps_its_own_dtype(ctx):
    weight = nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    optimizer = torch.optim.SGD([weight], lr=1)
    optimizer.state[weight]["master"] = torch.tensor([1.0001, 2.0])
    state = dp.State(ctx, {"optimizer": optimizer})
    state.commit()
    state.rollback()
    assert_same(optimizer.state[weight]["master"], torch.tensor([1.0001, 2.0]))


def _odd_tensors():
    dtypes = {dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
    named = {str(dtype)[6:]: dtype for dtype in dtypes}
    raw = torch.arange(96, dtype=torch.uint8).view(2, 48)
    for name, dtype in sorted(named.items()):
        if name.startswith(("float", "bfloat", "complex")) or name in {
            f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)
        }:
            yield name, raw.clone().view(dtype)
    yield "bool", torch.tensor([True, False])
    yield "scalar", torch.tensor(1 + 2j, dtype=torch.complex128)
    yield "empty", torch.zeros(0, 3, dtype=torch.complex128)
    yield "transposed", torch.arange(6.0).view(2, 3).t()
    yield "strided", torch.arange(10)[::3]
    yield "expanded", torch.tensor([1.0, 2.0]).expand(3, 2)
    yield "channels_last", torch.arange(24.0).view(1, 2, 3, 4).contiguous(memory_format=torch.channels_last)
    yield "conj", torch.tensor([1 + 2j]).conj()
    yield "neg", torch.tensor([1 + 2j, 3j]).conj().imag
    yield "coo", torch.eye(3).to_sparse()
    yield "csr", torch.eye(3).to_sparse_csr()


def _holder(buffers):
    module = nn.Module()
    for name, buffer in buffers.items():
        module.register_buffer(f"b_{name}", buffer)
    return module


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("start", [lambda _: torch.zeros(1), lambda _: None, lambda same: same])
def test_buffers_of_any_dtype_layout_and_size_come_back(ctx, tmp_path, start):
    saved = dict(_odd_tensors())
    module = _holder({name: start(buffer) for name, buffer in _odd_tensors()})
    state = restore(ctx, tmp_path, {"m": _holder(saved)}, {"m": module})
    for _ in range(2):  # From disk, then from memory.
        assert_same(dict(module.state_dict()), dict(_holder(saved).state_dict()))
        assert module.b_channels_last.is_contiguous(memory_format=torch.channels_last)
        state.commit()
        for name in saved:
            setattr(module, f"b_{name}", torch.zeros(5))
        state.rollback()
    assert_same(dict(dp.load_checkpoint(tmp_path)["m"]), dict(_holder(saved).state_dict()))


def test_buffers_that_were_unset_tied_or_not_persistent(ctx):
    module = _holder({"unset": None, "one": torch.zeros(2), "two": torch.ones(2)})
    module.register_buffer("cache", torch.zeros(1), persistent=False)
    state = dp.State(ctx, {"m": module})
    state.commit()
    module.b_unset, module.b_two, module.cache = torch.ones(1), module.b_one, torch.ones(3)
    state.rollback()
    assert module.b_unset is None
    module.b_one = theirs = torch.full((2,), 7.0)
    state.rollback()
    assert theirs.tolist() == [7, 7]
    assert (module.b_one.tolist(), module.b_two.tolist(), module.cache.tolist()) == ([0, 0], [1, 1], [0])


def test_botorch_standardize_is_restored(ctx, tmp_path):
    outcome = pytest.importorskip("botorch.models.transforms.outcome")
    trained, new = (outcome.Standardize(2, batch_shape=torch.Size([3])) for _ in range(2))
    y = torch.randn(3, 5, 2, dtype=torch.float64)
    trained(y)
    restore(ctx, tmp_path, {"m": trained}, {"m": new})
    assert_same(new.eval()(y)[0], trained.eval()(y)[0])


def test_wrappers_leave_no_trace_in_keys(ctx, tmp_path):
    inner = net(1)
    state = restore(ctx, tmp_path, {"m": torch.compile(dp.DDP(ctx, torch.compile(inner)))}, {"m": net(2)})
    assert_same(state.m.state_dict(), inner.state_dict())
    net().load_state_dict(dp.load_checkpoint(tmp_path)["m"])


def test_nor_do_wrappers_further_down(ctx, tmp_path):
    def tree(seed, wrap):
        first, second = net(seed), net(seed + 1)
        first[1].running_mean.fill_(seed)
        if wrap:
            first[1] = torch.compile(first[1])
            first, second = dp.DDP(ctx, first), torch.compile(dp.DDP(ctx, second))
        return nn.ModuleDict({"g": first, "module": second})

    plain = restore(ctx, tmp_path / "a", {"m": tree(1, True)}, {"m": tree(3, False)}).m
    assert_same(plain.state_dict(), tree(1, False).state_dict())
    wrapped = tree(3, True)
    layout = dict(wrapped.named_modules())
    restore(ctx, tmp_path / "b", {"m": plain}, {"m": wrapped})
    assert dict(wrapped.named_modules()) == layout
    assert_same(wrapped.state_dict(), tree(1, True).state_dict())


@pytest.mark.filterwarnings("error:Detected call of")
def test_a_scheduler_may_step_first_after_a_resume(ctx, tmp_path):
    saved = training(ctx)
    saved["optimizer"].step()
    state = restore(ctx, tmp_path, saved, training(ctx))
    state.scheduler.step()
    assert state.scheduler.last_epoch == 1


def test_checkpoints_take_numpy_integers(tmp_path):
    assert repr(dp.Checkpoints(tmp_path, every=np.int64(3), keep=np.int8(2))).endswith("every=3, keep=2)")


def test_tied_and_lazy_parameters(ctx, tmp_path):
    tied = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    tied[1].weight = tied[0].weight
    lazy = nn.Sequential(nn.LazyLinear(3), nn.Linear(3, 3))
    restore(ctx, tmp_path, {"m": tied}, {"m": lazy})
    assert_same(lazy.state_dict(), tied.state_dict())


class Fussy:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]
        if self.value == "bad":
            raise KeyError("refused")


def _sgd(model):
    return torch.optim.SGD(model.parameters())


MISFITS = {
    "shape": (lambda: net(), lambda: net(width=9), r"'0.weight' was saved as float32\[8, 4\], and is float32\[9, 4\]"),
    "dtype": (lambda: net(), lambda: net().double(), "float64"),
    "extra key": (lambda: net(), lambda: net()[:3], "'3.weight' is not in the module"),
    "missing key": (lambda: net()[:3], lambda: net(), "'3.weight' was not saved"),
    "kind": (lambda: net(), lambda: 1.0, "saved from a module"),
    "tensor": (lambda: torch.zeros(3), lambda: torch.zeros(4), r"saved as float32\[3\]"),
    "optimizer": (lambda: _sgd(net()), lambda: torch.optim.Adam(net().parameters()), "saved from SGD"),
    "parameters": (lambda: _sgd(net()), lambda: _sgd(net(width=9)), "shapes"),
    "scheduler": (
        lambda: torch.optim.lr_scheduler.StepLR(_sgd(net()), 1),
        lambda: torch.optim.lr_scheduler.CosineAnnealingLR(_sgd(net()), 1),
        "saved from StepLR",
    ),
    "generator": (random.Random, np.random.default_rng, "PCG64"),
    "refusal": (lambda: Fussy("bad"), lambda: Fussy("good"), "KeyError: 'refused'"),
}


@pytest.mark.parametrize("case", MISFITS)
def test_a_misfit_names_the_item_and_loads_nothing(ctx, tmp_path, case):
    saved, live, why = MISFITS[case]
    others = {"a": net(1), "b": Fussy(1)}
    items = {**others, "z": live()}
    before = states({name: item for name, item in items.items() if hasattr(item, "state_dict")})
    dp.State(ctx, {"a": net(2), "b": Fussy(2), "z": saved()}, checkpoints=dp.Checkpoints(tmp_path)).save()
    random_state = copy.deepcopy(torch.manual_seed(5).get_state())
    with pytest.raises(dp.StateError, match=f"item 'z' does not fit {tmp_path}.*{why}"):
        dp.State(ctx, items, checkpoints=dp.Checkpoints(tmp_path)).sync()
    assert_same(states({name: items[name] for name in before}), before)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert ctx.all_reduce(1) == 1


@pytest.mark.parametrize("items", [{"a": 1}, {"a": 1, "b": 2, "c": 3}])
def test_other_items_than_were_saved_are_an_error(ctx, tmp_path, items):
    with pytest.raises(dp.StateError, match="it holds a, b, and the State has a"):
        restore(ctx, tmp_path, {"a": 1, "b": 2}, items)
