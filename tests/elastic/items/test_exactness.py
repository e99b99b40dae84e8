"""Real training set-ups, each with a resume and a rollback at every step."""

import copy
import functools
import inspect
import pathlib
import types
import typing
from collections import defaultdict, deque

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.nn.utils import parametrizations, prune
from torch.optim import lr_scheduler as schedulers
from torch.optim import swa_utils

from tests.elastic.exactness import assert_exact, mlp, trainer
from tests.elastic.support import Copying, descend

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")


def subclasses(module, base):
    found = {name: cls for name, cls in vars(module).items() if inspect.isclass(cls) and issubclass(cls, base)}
    return sorted(name for name, cls in found.items() if cls is not base and not name.startswith("_"))


def with_optimizer(name):
    if name == "SparseAdam":
        return sparse_embedding()
    model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.Linear(8, 2, bias=False)) if name == "Muon" else mlp()
    options = {"SGD": {"momentum": 0.9}, "LBFGS": {"max_iter": 2, "history_size": 3}, "Adam": {"amsgrad": True}}
    return trainer(model, getattr(optim, name)(model.parameters(), lr=0.05, **options.get(name, {})))


def sparse_embedding():
    class Lookup(nn.Embedding):
        def forward(self, inputs):
            return super().forward(inputs.abs().long() % 3)

    model = Lookup(3, 2, sparse=True)
    return trainer(model, optim.SparseAdam(model.parameters()))


def _pair(optimizer):
    return [schedulers.LinearLR(optimizer, total_iters=2), schedulers.ExponentialLR(optimizer, 0.8)]


SCHEDULERS = {
    "ChainedScheduler": lambda o: [_pair(o)],
    "ConstantLR": lambda o: [o, 0.5, 3],
    "CosineAnnealingLR": lambda o: [o, 4],
    "CosineAnnealingWarmRestarts": lambda o: [o, 2, 2],
    "CyclicLR": lambda o: [o, 0.01, 0.1, 2],
    "ExponentialLR": lambda o: [o, 0.9],
    "LambdaLR": lambda o: [o, lambda epoch: 1 / (epoch + 1)],
    "LinearLR": lambda o: [o],
    "MultiStepLR": lambda o: [o, [2, 4]],
    "MultiplicativeLR": lambda o: [o, lambda epoch: 0.9],
    "OneCycleLR": lambda o: [o, 0.1, 12],
    "PolynomialLR": lambda o: [o, 8],
    "ReduceLROnPlateau": lambda o: [o, "min", 0.5, 1],
    "SequentialLR": lambda o: [o, _pair(o), [2]],
    "StepLR": lambda o: [o, 2],
}


def with_scheduler(name):
    model = mlp()
    optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scheduler = getattr(schedulers, name)(*SCHEDULERS[name](optimizer))
    scores = (1.0,) if name == "ReduceLROnPlateau" else ()
    return trainer(model, optimizer, lambda _: scheduler.step(*scores), scheduler=scheduler)


def adam(model, *after, **items):
    return trainer(model, optim.Adam(model.parameters(), lr=0.05), *after, **items)


def at(when, change):
    return lambda number: change() and None if number == when else None


def swa():
    model = mlp()
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    average = swa_utils.AveragedModel(model)
    scheduler = swa_utils.SWALR(optimizer, 0.01, anneal_epochs=3)

    def update(number):
        if number >= 2:
            average.update_parameters(model)
            scheduler.step()
            return list(average.parameters())

    return trainer(model, optimizer, update, average=average, scheduler=scheduler)


def ema():
    model = mlp()
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9), use_buffers=True)
    return adam(model, lambda _: [average.update_parameters(model), average.state_dict()], average=average)


def grad_scaler():
    model = mlp()
    optimizer = optim.Adam(model.parameters())
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)

    def step(number):
        optimizer.zero_grad()
        scaler.scale(model(torch.randn(6, 4)).square().mean() * (torch.inf if number == 2 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        return [scaler.get_scale(), *model.parameters()]

    return {"model": model, "optimizer": optimizer, "scaler": scaler}, step


def changed(change):
    model = mlp()
    change(model)
    return adam(model)


def pruning_as_it_goes():
    model = mlp()
    prune.identity(model[0], "weight")
    return adam(model, lambda _: prune.l1_unstructured(model[0], "weight", 2, model[0].weight_orig) and None)


def quantisation_aware():
    quantization = pytest.importorskip("torch.ao.quantization")
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    quantization.prepare_qat(model, inplace=True)
    return adam(model, at(3, lambda: model.apply(quantization.disable_observer)))


def lazy():
    return adam(nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.Linear(8, 2)))


def tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    return adam(model)


def unfreezing():
    model = mlp()
    model[0].requires_grad_(False)
    optimizer = optim.Adam(model[1:].parameters(), lr=0.05)

    def unfreeze():
        optimizer.add_param_group({"params": list(model[0].requires_grad_().parameters()), "lr": 0.01})

    return trainer(model, optimizer, at(1, unfreeze), at(3, lambda: model[4].requires_grad_(False)))


def modes_and_dropout():
    model = mlp()
    return adam(model, at(1, model[1].eval), lambda number: setattr(model[3], "p", number / 10))


class Recurrent(nn.Module):
    """Keeps its state in plain attributes and in a buffer that is not persistent."""

    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(4, 2)
        self.hidden = None
        self.calls = 0
        self.recent = deque(maxlen=2)
        self.total = torch.zeros(())
        self.register_buffer("cache", torch.zeros(2), persistent=False)

    def forward(self, inputs):
        self.hidden = self.cell(inputs, None if self.hidden is None else self.hidden.detach())
        self.calls += 1
        self.recent.append(inputs.mean())
        self.total.data += inputs.sum()
        self.cache += 0.1
        if self.calls == 2:
            self.register_buffer("late", inputs.std())
        return self.hidden / self.calls + sum(self.recent) + self.total + self.cache + getattr(self, "late", 0)


def growing_parameter():
    class Points(nn.Module):
        def __init__(self):
            super().__init__()
            self.points = nn.Parameter(torch.randn(4, 2))

        def forward(self, inputs):
            return inputs @ self.points

    model = Points()
    optimizer = optim.Adam(model.parameters())

    def grow():
        optimizer.state.clear()
        model.points = nn.Parameter(torch.cat([model.points.detach(), torch.randn(4, 1)], dim=1))
        optimizer.param_groups[0]["params"][0] = model.points

    return trainer(model, optimizer, at(2, grow))


def accumulation(set_to_none):
    model = mlp()
    optimizer = optim.Adam(model.parameters(), lr=0.05)

    def step(number):
        model(torch.randn(6, 4)).square().mean().backward()
        if number % 3 == 2:
            optimizer.step()
            optimizer.zero_grad(set_to_none)
        return [*model.parameters(), [one.grad for one in model.parameters()]]

    return {"model": model, "optimizer": optimizer}, step


class Lookahead(optim.Optimizer):
    """A wrapper that never calls its base's constructor, and whose state dict leaves its own state out."""

    def __init__(self, inner):
        self.inner = inner
        self.param_groups = inner.param_groups
        self.defaults = inner.defaults
        self.state = defaultdict(dict)
        self.slow = {}
        self.count = 0

    def step(self):
        self.inner.step()
        self.count += 1
        for parameter in self.param_groups[0]["params"] if self.count % 2 else ():
            slow = self.slow.setdefault(parameter, parameter.detach().clone())
            self.state[parameter]["pull"] = self.state[parameter].get("pull", 0.5) * 0.9
            parameter.data.copy_(slow.lerp_(parameter.detach(), self.state[parameter]["pull"]))

    def zero_grad(self):
        self.inner.zero_grad()

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class Sharpness(optim.Optimizer):
    """A wrapper whose state dict leaves out the optimizer inside it."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})
        self.base = optim.Adam(self.param_groups)
        self.param_groups = self.base.param_groups

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad += self.state[parameter].get("last", 0)
            self.state[parameter]["last"] = parameter.grad / 2
        self.base.step()


def wrapped(wrap):
    model = mlp()
    optimizer = wrap(model.parameters())

    def decay(_):
        optimizer.param_groups[0]["lr"] *= 0.9

    return trainer(model, optimizer, decay)


class Warmup(schedulers.LRScheduler):
    def __init__(self, optimizer, then):
        self.then = then
        self.shape = lambda epoch: (epoch + 1) / 3
        super().__init__(optimizer)

    def step(self):
        self.last_epoch += 1
        if self.last_epoch > 2:
            self.then.step()
        else:
            self.optimizer.param_groups[0]["lr"] = self.base_lrs[0] * self.shape(self.last_epoch)


def warmup():
    model = mlp()
    optimizer = optim.SGD(model.parameters(), lr=torch.tensor(0.1))
    scheduler = Warmup(optimizer, schedulers.StepLR(optimizer, 2, 0.5))
    return trainer(model, optimizer, lambda _: scheduler.step(), scheduler=scheduler)


class Learner:
    """Gives one state dict for all that it holds."""

    def __init__(self):
        self.model = mlp().bfloat16()
        self.optimizer = optim.Adam(self.model.parameters(), lr=0.05)

    def state_dict(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])


def learner():
    one = Learner()
    group = one.optimizer.param_groups[0]
    return {"learner": one}, trainer(one.model, one.optimizer, lambda number: group.update(lr=0.1 / (number + 1)))[1]


class Agent(Learner):
    """Replaces the module and the optimizer that it holds."""

    def renew(self):
        self.model = copy.deepcopy(self.model)
        self.optimizer = optim.Adam(self.model.parameters(), lr=0.01)


def renewing_agent():
    agent = Agent()

    def step(number):
        return trainer(agent.model, agent.optimizer, at(2, agent.renew))[1](number)

    return {"agent": agent}, step


class Statistics:
    def __init__(self):
        self.count = 0
        self.mean = np.zeros(4)


class SelfContained(nn.Linear):
    """Holds its optimizer, its scheduler and an object of its own, and trains a tensor that is not its parameter."""

    def __init__(self):
        super().__init__(4, 2)
        self.statistics = Statistics()
        self.vocabulary = {number: (number,) for number in range(5000)}
        self.scale = [torch.ones(1, requires_grad=True)]
        self.optimizer = optim.Adam([*self.parameters(), *self.scale], lr=0.05)
        self.scheduler = schedulers.StepLR(self.optimizer, 2)

    def forward(self, inputs):
        self.statistics.count += 1
        self.statistics.mean += inputs.mean(0).numpy()
        self.device = inputs.device
        shift = torch.from_numpy(self.statistics.mean / self.statistics.count).float()
        return super().forward(inputs - shift) * self.scale[0]


def self_contained():
    model = SelfContained()
    return {"model": model}, trainer(model, model.optimizer, lambda _: model.scheduler.step())[1]


def halve(inputs):
    return inputs / 2


class Phased(nn.Linear):
    """Is given another function of each sort that has a name."""

    def __init__(self):
        super().__init__(4, 2)
        self.choices = [lambda inputs: inputs + 1, lambda inputs: inputs * 3]
        self.first, self.last = self.choices[0], None

    def negate(self, inputs):
        return -inputs

    def forward(self, inputs):
        return (self.last or abs)(self.first(super().forward(inputs)))


def changing_functions():
    model = Phased()
    changes = [("last", torch.tanh), ("first", model.choices[1]), ("last", model.negate), ("first", nn.functional.gelu)]
    return adam(model, lambda number: setattr(model, *[*changes, ("first", halve)][number % 5]))


class Settings(dict):
    __getattr__ = dict.__getitem__


class Configured(nn.Linear):
    """Keeps numbers beside functions and paths, at some depth."""

    def __init__(self):
        super().__init__(4, 2)
        self.settings = Settings(noise=0.0, act=torch.tanh, folder=pathlib.Path())
        self.heads = [types.SimpleNamespace(statistics=Statistics(), act=torch.relu)]
        self.counts = defaultdict(lambda: 1)

    def forward(self, inputs):
        self.settings["noise"] += 0.5
        self.heads[0].statistics.count += 1
        self.counts[self.heads[0].statistics.count % 2] += 1
        shift = self.settings.noise + self.heads[0].statistics.count + sum(self.counts.values())
        return self.settings.act(super().forward(inputs)) + shift


class Alternating(nn.Linear):
    """Comes to have second names for its tensors, writes through the one, and reads through the other."""

    def __init__(self):
        super().__init__(4, 2)
        self.slots = [torch.zeros(2), torch.zeros(2)]
        self.register_buffer("total", torch.zeros(2))
        self.current, self.views = self.slots[0], []

    def forward(self, inputs):
        return super().forward(inputs) + self.slots[1] + self.total + sum(self.views)


def second_names():
    model, best = Alternating(), {}

    def change(number):
        if number == 1:
            model.current, model.views = model.slots[1], [model.total, model.bias.detach()]
            best.update(model.state_dict())
        for tensor in (model.current, *model.views[:1]) if number > 2 else ():
            tensor += 1
        return best

    return adam(model, change, best=best)


def accumulation_through_data():
    model = mlp()
    optimizer = optim.SGD(model.parameters(), lr=0.05)

    def step(number):
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            parameter.grad.data.mul_(number % 2).add_(torch.randn_like(parameter))
        if number % 2:
            optimizer.step()
        return list(model.parameters())

    return {"model": model, "optimizer": optimizer}, step


class Experience(typing.NamedTuple):
    inputs: torch.Tensor
    reward: float


class Normaliser:
    __slots__ = ("device", "is_on", "mean")

    def __init__(self):
        self.device, self.is_on, self.mean = torch.device("cpu"), None, 0.0


class Equipped(nn.Linear):
    """Holds a replay buffer, a long table, helpers, a hidden twin of itself, and a mask on its weight."""

    def __init__(self):
        super().__init__(4, 2)
        self.replay, self.table = deque(maxlen=3), [0.0] * 5000
        self.normaliser, self.points = Normaliser(), torch.quasirandom.SobolEngine(2)
        self.copying, self.twin = Copying(), [nn.Linear(4, 2).requires_grad_(False)]
        self.weight.mask = torch.ones(2, 4)

    def forward(self, inputs):
        self.replay.append(Experience(inputs, inputs.sum().item()))
        self.table[2500] += 1
        self.normaliser.mean += 0.25
        self.copying.total += 1
        self.twin[0].weight.data.lerp_(self.weight.data, 0.5)
        self.weight.mask = self.weight.mask * 0.9
        shift = (
            self.table[2500] + self.normaliser.mean + self.copying.total + self.points.draw() + self.replay[0].reward
        )
        return nn.functional.linear(inputs, self.weight * self.weight.mask) + self.twin[0](inputs) + shift / 10


def lasting_modes():
    """A backbone begins to train, and a teacher ceases to just before a commit."""
    backbone, head, teacher = mlp().eval(), nn.Linear(2, 2), mlp()
    items, step = trainer(nn.Sequential(backbone, head), optim.Adam([*backbone.parameters(), *head.parameters()]))

    def teach(number):
        if number == 1:
            backbone.train()
        seen = [step(number), teacher(torch.randn(6, 4))]
        if number == 2:
            teacher.eval()
        return seen

    return {"backbone": backbone, "head": head, "teacher": teacher, "optimizer": items["optimizer"]}, teach


def adversaries():
    generator, critic = mlp(), nn.Linear(2, 1)
    items, train = adam(generator)
    optimizer = optim.Adam(critic.parameters())

    def step(number):
        seen = train(number)
        descend(optimizer, critic(generator.eval()(torch.randn(6, 4)).detach()).sum())
        generator.train()
        return [seen, critic.weight]

    return {**items, "critic": critic, "second": optimizer}, step


class Adapter(nn.Sequential):
    """Gives and takes only its last layer, by methods with no `strict`."""

    def state_dict(self):
        return self[-1].state_dict()

    def load_state_dict(self, state):
        self[-1].load_state_dict(state)


def swapping():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))

    def swap(_):
        model[0], model[2] = model[2], model[0]

    return adam(model, swap)


def changed_defaults():
    model = mlp()
    optimizer = optim.SGD(model[4].parameters(), lr=0.1)
    add_group = at(3, lambda: optimizer.add_param_group({"params": list(model[0].parameters())}))
    items, step = trainer(model, optimizer, at(1, lambda: optimizer.defaults.update(lr=0.5)), add_group)
    return items, lambda number: [model.zero_grad(), step(number)]


def omitting():
    """Its state dict leaves out a frozen layer, a trained one and its buffers."""
    model = mlp()
    for parameter in model[0].requires_grad_(False).parameters():
        nn.init.normal_(parameter, generator=torch.Generator().manual_seed(0))

    def omit(_, state, *rest):
        for key in [key for key in state if not key.startswith("4")]:
            del state[key]

    model.register_state_dict_post_hook(omit)
    return adam(model)


def in_containers():
    items, step = with_scheduler("StepLR")
    return {"all": {"nets": [items["model"]], "rest": (items["scheduler"], items["optimizer"])}}, step


SETUPS = {
    **{name: functools.partial(with_optimizer, name) for name in subclasses(optim, optim.Optimizer)},
    **{name: functools.partial(with_scheduler, name) for name in subclasses(schedulers, schedulers.LRScheduler)},
    **{make.__name__: make for make in (swa, ema, grad_scaler, pruning_as_it_goes, quantisation_aware, lazy, tied)},
    **{make.__name__: make for make in (unfreezing, modes_and_dropout, growing_parameter, warmup, learner)},
    **{make.__name__: make for make in (in_containers, renewing_agent, self_contained)},
    **{make.__name__: make for make in (changing_functions, second_names, accumulation_through_data)},
    **{make.__name__: make for make in (lasting_modes, adversaries, swapping, changed_defaults, omitting)},
    "adapter": lambda: adam(Adapter(*mlp())),
    "equipped": lambda: adam(Equipped()),
    "configured": lambda: adam(Configured()),
    "spectral_norm": lambda: changed(lambda model: parametrizations.spectral_norm(model[0])),
    "weight_norm": lambda: changed(lambda model: parametrizations.weight_norm(model[0])),
    "orthogonal": lambda: changed(lambda model: parametrizations.orthogonal(model[0])),
    "hooked_spectral_norm": lambda: changed(lambda model: nn.utils.spectral_norm(model[0])),
    "pruned": lambda: changed(lambda model: prune.random_unstructured(model[0], "weight", 0.5)),
    "recurrent": lambda: adam(Recurrent()),
    "accumulation": lambda: accumulation(set_to_none=True),
    "accumulation_into_zeros": lambda: accumulation(set_to_none=False),
    "lookahead": lambda: wrapped(lambda parameters: Lookahead(optim.Adam(parameters))),
    "sharpness": lambda: wrapped(Sharpness),
}
QUICK = {"lazy", "unfreezing", "recurrent", "accumulation", "lookahead", "warmup", "learner"}


@pytest.mark.parametrize("name", [pytest.param(one, marks=[] if one in QUICK else pytest.mark.long) for one in SETUPS])
def test_a_resume_or_a_rollback_at_any_step_changes_no_bit(ctx, tmp_path, name):
    assert_exact(ctx, SETUPS[name], tmp_path)
