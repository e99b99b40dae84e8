"""TrainableOnly: what it leaves out, what it takes back in, and what it refuses."""

import copy
import itertools

import pytest
import torch
from torch import nn

import dualplane as dp
from dualplane.cli import inspect
from dualplane.elastic.items.extras import weight_hashes
from dualplane.elastic.items.kinds import frozen
from tests.elastic.support import assert_same, descend, logged, memory_of, synced
from tests.support.gpu import no_host_wait

ADAPTERS = {"down", "up", "steps"}


class Adapted(nn.Module):
    """A frozen layer and its adapter. Three ranks cut its shapes unevenly, and some get nothing of `gain`."""

    def __init__(self, seed=0, width=7):
        super().__init__()
        torch.manual_seed(seed)
        self.base = nn.Linear(width, width).requires_grad_(False)
        self.gain = nn.Parameter(torch.ones(1), requires_grad=False)
        self.down = nn.Parameter(torch.randn(2, width))
        self.up = nn.Parameter(torch.zeros(width, 2))
        self.register_buffer("steps", torch.zeros(()))
        self.merged = []

    def forward(self, x):
        return self.gain * self.base(x) + x @ self.down.T @ self.up.T

    def merge(self):
        """As peft does: the version counter does not move."""
        self.base.weight.data += (self.up @ self.down).detach()
        self.merged.append("default")


def start(ctx, path, model, mark=dp.TrainableOnly, **options):
    """Its optimizer lists the frozen parameters too."""
    return synced(ctx, path, {"model": mark(model), "optimizer": torch.optim.Adam(model.parameters(), 0.1)}, **options)


def plain(model):
    return model


def inner(model):
    return getattr(model, "module", model)


def step(state):
    up = inner(state.model).up
    x = torch.arange(2.0 * len(up), device=up.device).view(2, -1).add(state.commits).sin()
    descend(state.optimizer, state.model(x).square().mean())
    inner(state.model).steps += 1


def train(state, steps=1):
    for _ in range(steps):
        step(state)
        state.commit()


def weights(model):
    state = inner(model).state_dict().items()
    return {key: (one.full_tensor() if hasattr(one, "full_tensor") else one).clone().cpu() for key, one in state}


def saved_keys(state):
    return set(dp.load_checkpoint(state.save())["model"])


def count_hashes(patch):
    hashed = []
    patch.setattr(frozen, "hash_of", lambda value: hashed.append(1) or weight_hashes.hash_of(value))
    return hashed


def test_commits_and_checkpoints_cost_the_adapters(ctx, tmp_path, monkeypatch, capsys):
    hashed = count_hashes(monkeypatch)
    model = Adapted(width=1024)
    state = start(ctx, tmp_path, model)
    assert state.model is model
    train(state, 8)
    folder = state.save()
    assert len(hashed) == 3
    assert state._runtime._committer._repeat is not None
    assert sum(file.stat().st_size for file in folder.iterdir()) < 100_000
    assert 50_000 < sum(file.lstat().st_blocks * 512 for file in memory_of(state).folder.iterdir()) < 1_000_000
    assert_same(dict(dp.load_checkpoint(folder)["model"]), {key: weights(model)[key] for key in ADAPTERS})
    assert inspect.main([str(folder)]) == 0
    assert "model: module, 3 tensors" in capsys.readouterr().out
    expected = weights(model)
    step(state)
    state.rollback()
    assert_same(weights(model), expected)
    assert_same(weights(start(ctx, tmp_path, Adapted(width=1024)).model), expected)
    assert len(hashed) == 9


def _flip_a_bit(model):
    model.base.weight.data.view(torch.int32)[100, 17] ^= 1


def _swap_rows(model):
    model.base.weight.data[[3, 4]] = model.base.weight.data[[4, 3]]


def _transpose(model):
    model.base.weight.data = model.base.weight.data.T


def _drop(model):
    model.base.weight = None


@pytest.mark.parametrize("mark", [dp.TrainableOnly, plain])
@pytest.mark.parametrize("change", [_flip_a_bit, _swap_rows, _transpose, _drop, lambda model: model.base.half()])
def test_other_frozen_weights_are_refused(ctx, tmp_path, change, mark):
    state = start(ctx, tmp_path / "first", Adapted(width=600))
    train(state)
    other = Adapted(width=600)
    change(other)
    before = weights(other)
    with pytest.raises(
        dp.StateError, match=r"'model' does not fit.*'base.weight' was float32\[600, 600\] #.*same base"
    ):
        start(ctx, tmp_path / "second", other, mark, start_from=state.save())
    assert_same(weights(other), before)


def test_a_refused_sync_can_be_made_again(ctx, tmp_path):
    train(first := start(ctx, tmp_path, Adapted()))
    state = dp.State(
        ctx,
        {"model": dp.TrainableOnly(model := Adapted(1)), "optimizer": torch.optim.Adam(model.parameters())},
        checkpoints=dp.Checkpoints(tmp_path),
    )
    with pytest.raises(dp.StateError, match=r"1 more differ"):
        state.sync()
    model.base.load_state_dict(Adapted().base.state_dict())
    assert state.sync().commits == 1
    assert_same(weights(model), weights(first.model))
    assert saved_keys(state) == ADAPTERS


@pytest.mark.parametrize(
    ("marks", "seed", "gained"),
    [
        ((dp.TrainableOnly, plain), 0, {"base.weight", "base.bias", "gain"}),
        ((plain, dp.TrainableOnly), 0, set()),
        ((plain, dp.TrainableOnly), 1, {"base.weight", "base.bias"}),
    ],
)
def test_the_mark_may_come_and_go(ctx, tmp_path, marks, seed, gained):
    train(first := start(ctx, tmp_path / "first", Adapted(), marks[0]))
    second = start(ctx, tmp_path / "second", Adapted(seed), marks[1], start_from=first.save())
    assert_same(weights(second.model), weights(first.model))
    train(second)
    assert saved_keys(second) == ADAPTERS | gained
    assert_same(weights(start(ctx, tmp_path / "second", Adapted(seed), marks[1]).model), weights(second.model))


def _train_between_commits(state):
    state.model.base.weight.requires_grad_(True)
    step(state)
    state.model.base.weight.requires_grad_(False)


def _replace(state):
    state.model.base.weight.data = state.model.base.weight + 1


def _assign(state):
    model = copy.deepcopy(state.model)
    model.base.weight.data[3, 0] += 1
    state.model = model
    state.optimizer = torch.optim.Adam(model.parameters(), 0.1)


CHANGES = {
    "unfrozen": lambda state: state.model.base.weight.requires_grad_(True),
    "trained between commits": _train_between_commits,
    "merged": lambda state: state.model.merge(),
    "one element": lambda state: state.model.base.weight[9, 9].add_(1),
    "replaced": _replace,
    "assigned": _assign,
}


def _change(ctx, path, how):
    state = start(ctx, path, Adapted(width=32).to(ctx.device))
    train(state, 6)
    with logged() as messages:
        CHANGES[how](state)
        train(state)
    assert len(messages) == (how != "unfrozen"), (how, messages)
    expected = weights(state.model)
    state.model.base.weight.data.zero_()
    state.rollback()
    assert_same(weights(state.model), expected)
    state.model.requires_grad_(False)  # What was trained stays saved.
    state.commit()
    resumed = start(ctx, path, Adapted(width=32).to(ctx.device))
    assert_same(weights(resumed.model), expected)
    assert resumed.model.merged == state.model.merged
    assert saved_keys(resumed) == ADAPTERS | {"base.weight"}


@pytest.mark.parametrize("how", CHANGES)
def test_a_frozen_weight_that_changes_is_saved_from_then_on(ctx, tmp_path, how):
    _change(ctx, tmp_path, how)


@pytest.mark.parametrize("mark", [dp.TrainableOnly, plain])
def test_weights_that_were_unfrozen_just_before_the_last_commit(ctx, tmp_path, mark):
    first = start(ctx, tmp_path / "first", Adapted(), mark)
    first.model.requires_grad_(True)
    second = start(ctx, tmp_path / "second", Adapted(), start_from=first.save())
    train(second, 2)
    assert_same(dict(dp.load_checkpoint(second.save())["model"]), weights(second.model))


def test_a_new_state_on_the_same_module_goes_on_saving_what_has_changed(ctx, tmp_path):
    first = start(ctx, tmp_path, model := Adapted())
    for parameter in model.parameters():
        parameter.data += 1
    first.commit()
    train(start(ctx, tmp_path, model))
    assert_same(weights(start(ctx, tmp_path, Adapted()).model), weights(model))


def test_a_rollback_past_a_change_is_refused(ctx, tmp_path):
    state = start(ctx, tmp_path, model := Adapted(width=600))
    train(state, 4)
    model.base.requires_grad_(True)
    state.rollback()
    assert not model.base.weight.requires_grad
    assert saved_keys(state) == ADAPTERS
    step(state)
    _flip_a_bit(model)  # No sample shows it.
    before = weights(model)
    with pytest.raises(dp.StateError, match=r"'base.weight' was.*nothing was loaded. Restart the script"):
        state.rollback()
    assert_same(weights(model), before)
    assert saved_keys(state) == ADAPTERS | {"base.weight"}


def test_a_write_of_the_same_values_costs_nothing(ctx, tmp_path):
    state = start(ctx, tmp_path, model := Adapted())
    model.load_state_dict(weights(model))
    model.double().float()
    assert saved_keys(state) == ADAPTERS


def test_a_change_before_a_first_commit_with_no_sync(ctx, tmp_path):
    state = dp.State(ctx, {"model": dp.TrainableOnly(model := Adapted())}, checkpoints=dp.Checkpoints(tmp_path))
    model.base.bias.data += 1
    assert saved_keys(state) == ADAPTERS | {"base.bias"}


def test_other_items_may_refer_to_frozen_parameters(ctx, tmp_path):
    def make():
        model = Adapted()
        held = {"weight": model.base.weight, "layer": model.base, "view": model.state_dict()["base.bias"]}
        return synced(ctx, tmp_path, {"model": dp.TrainableOnly(model), "held": held})

    make().commit()
    state = make()
    assert state.held["weight"] is state.model.base.weight and state.held["layer"] is state.model.base
    assert state.held["view"].data_ptr() == state.model.base.bias.data_ptr()
    assert saved_keys(state) == ADAPTERS


class Packed(torch.Tensor):
    """A quantized weight that supports nothing but `detach`."""

    def __new__(cls, codes, scale):
        made = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)
        made.codes, made.scale = codes, scale
        return made

    def __tensor_flatten__(self):
        return ["codes"], {"scale": self.scale}

    @staticmethod
    def __tensor_unflatten__(tensors, notes, *_):
        return Packed(tensors["codes"], notes["scale"])

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        assert op is torch.ops.aten.detach.default
        return Packed(args[0].codes, args[0].scale)


class Scaled(nn.Module):
    """Saves its scales under its weight's name, as bitsandbytes does."""

    def __init__(self, scale):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4, 1, dtype=torch.uint8), requires_grad=False)
        self.absmax = torch.tensor([scale])

    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[f"{prefix}weight.absmax"] = self.absmax


def _holding(make):
    return lambda value: nn.ParameterList([nn.Parameter(make(value), requires_grad=False)])


def _tied(value):
    return nn.ParameterList([nn.Parameter(torch.tensor(value), requires_grad=False)] * 2)


def _renamed(value):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    return checkpoint_wrapper(_tied(value))


KINDS = {
    "codes": _holding(lambda value: Packed(torch.full((3,), int(value), dtype=torch.int8), 0.5)),
    "scale": _holding(lambda value: Packed(torch.ones(3, dtype=torch.int8), value)),
    "scales beside": Scaled,
    "sparse": _holding(lambda value: (torch.eye(3) * value).to_sparse()),
    "float8": _holding(lambda value: torch.full((3,), value).to(torch.float8_e4m3fn)),
    "complex": _holding(lambda value: torch.full((2, 3), value * 1j, dtype=torch.complex128).T),
    "bool": _holding(lambda value: torch.tensor([value > 1])),
    "expanded": _holding(lambda value: torch.tensor(value).expand(1000, 3)),
    "tied": _tied,
    "renamed": _renamed,
}


@pytest.mark.parametrize("kind", KINDS)
def test_frozen_weights_of_any_kind(ctx, tmp_path, kind):
    def make(value):
        model = nn.ModuleDict({"base": KINDS[kind](value), "head": nn.Linear(1, 1, bias=False)})
        return synced(ctx, tmp_path, {"model": dp.TrainableOnly(model)})

    first = make(1.0)
    assert saved_keys(first) == {"head.weight"}
    assert make(1.0).model.head.weight == first.model.head.weight
    with pytest.raises(dp.StateError, match=r"its frozen weight 'base"):
        make(2.0)


def test_a_fingerprint_is_the_same_in_every_release_and_however_it_is_cut(monkeypatch):
    tensor = torch.arange(-105.0, 105).view(5, 6, 7)
    whole = weight_hashes.hash_of(tensor)
    assert weight_hashes.join_hashes({"w": whole}, [{"w": whole}]) == (
        {"w": "float32[5, 6, 7] #4e358084c5420000"},
        set(),
    )
    monkeypatch.setattr(weight_hashes, "_HOST_ELEMENTS", 4)
    assert weight_hashes.hash_of(tensor.permute(2, 0, 1).contiguous().permute(1, 2, 0)) == whole
    sums = set()
    for first, second in itertools.combinations(range(16), 2):  # Two flipped signs must not cancel.
        signs = torch.ones(16)
        signs[[first, second]] = -1
        sums.add(weight_hashes.hash_of(signs.view(4, 4)))
    assert len(sums) == 120


def test_bad_arguments(ctx):
    model = Adapted()
    for bad in (None, model.state_dict(), Adapted, dp.PerRank(model), dp.TrainableOnly(model)):
        with pytest.raises(ValueError, match=r"takes a torch.nn.Module"):
            dp.TrainableOnly(bad)
    with pytest.raises(ValueError, match=r"nets\[0\] is a TrainableOnly inside an item"):
        dp.State(ctx, {"nets": [dp.TrainableOnly(model)]}).sync()
    state = dp.State(ctx, {"model": dp.TrainableOnly(model)})
    state.sync()
    with pytest.raises(ValueError, match=r"TrainableOnly belongs in the items"):
        state.model = dp.TrainableOnly(model)
    with pytest.raises(ValueError, match=r"takes a torch.nn.Module"):
        state.model = None
    assert state.model is model


@pytest.mark.parametrize("marks", [(dp.TrainableOnly, plain), (plain, dp.TrainableOnly)])
def test_a_module_may_be_assigned_before_sync(ctx, tmp_path, marks):
    state = dp.State(ctx, {"model": marks[0](Adapted())}, checkpoints=dp.Checkpoints(tmp_path))
    state.model = marks[1](model := Adapted(1))
    state.sync()
    assert state.model is model
    assert saved_keys(state) == ADAPTERS


def _replicas(ctx, path):
    for name, wrap in {"ours": lambda model: dp.DDP(ctx, model), "torch": nn.parallel.DistributedDataParallel}.items():
        train(state := start(ctx, path / name, wrap(Adapted())), 5)
        assert saved_keys(state) == ADAPTERS
        assert_same(weights(start(ctx, path / name, Adapted()).model), weights(state.model))

    other = Adapted(seed=ctx.rank // 2)
    before = weights(other)
    with pytest.raises(dp.StateError, match=r"on rank 2: .*its frozen weight 'base.weight'"):
        start(ctx, path / "ours", other)
    assert_same(weights(other), before)

    with logged() as messages:
        unseeded = start(ctx, path / "unseeded", Adapted(seed=ctx.rank))
    assert sum("differs between ranks" in message for message in messages) == (ctx.rank == 0)
    assert_same(weights(unseeded.model), weights(Adapted(seed=0)))
    train(unseeded, 5)
    assert saved_keys(unseeded) == ADAPTERS | {"base.weight", "base.bias"}
    resumed = start(ctx, path / "unseeded", Adapted(seed=10 + ctx.rank))
    assert_same(weights(resumed.model), weights(unseeded.model))

    train(resumed, 5)
    if ctx.rank == 1:
        resumed.model.gain.data += 1
    with pytest.raises(dp.StateError, match=r"model.gain differs on rank 1"):
        resumed.commit()

    with pytest.raises(dp.MismatchError, match=r"TrainableOnly\(model\)"):
        start(ctx, path / "odd", Adapted(), plain if ctx.rank else dp.TrainableOnly)


@pytest.mark.long
def test_replicas(cluster, tmp_path):
    cluster.run(_replicas, "aab", tmp_path)


def _per_rank(ctx, path, seed):
    model = Adapted(seed + ctx.rank)
    state = synced(ctx, path, {"model": dp.PerRank(dp.TrainableOnly(model), lambda old, *_: old[-1])})
    assert_same(model.base.state_dict(), Adapted(seed + ctx.rank).base.state_dict())
    model.steps += ctx.rank + 1
    state.commit()
    state.rollback()
    assert [set(one) for one in dp.load_checkpoint(state.save())["model"]] == [ADAPTERS] * ctx.world_size
    return int(model.steps)


def _per_rank_thrice(ctx, path):
    found = _per_rank(ctx, path, 0), _per_rank(ctx, path, 0)
    with pytest.raises(dp.StateError, match=r"on rank 1: .*its frozen weight 'base.weight'"):
        _per_rank(ctx, path, -ctx.rank)
    return found


def test_each_rank_may_have_a_base_of_its_own(cluster, tmp_path):
    assert cluster.run(_per_rank_thrice, "aa", tmp_path) == [(1, 2), (2, 4)]
    assert cluster.run(_per_rank, "a", tmp_path, 0) == [5]


def _sharded(ctx, path, shape):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = shape and init_device_mesh(ctx.device.type, shape, mesh_dim_names=("outer", "inner")[-len(shape) :])

    def make(change=None):
        model = Adapted().to(ctx.device)
        if change:
            model.base.weight.data[-1, -1] += change
        for module in (model.base, model) if shape else ():
            fully_shard(module, mesh=mesh)
        return start(ctx, path, model)

    state = make()
    first = weights(state.model)
    train(state, 2)
    state.model.gain.data.mul_(2)  # Only the first shard has it.
    state.commit()
    step(state)
    state.rollback()
    assert saved_keys(state) == ADAPTERS | {"gain"}
    last = weights(state.model)
    with pytest.raises(dp.StateError, match=r"its frozen weight 'base.weight'"):
        make(change=1)
    return first, last


@pytest.mark.parametrize(
    "shapes",
    [
        [(3,), None],
        pytest.param([None, (2,), (2, 2), (3,), (1,)], marks=pytest.mark.long),
    ],
)
def test_fsdp_resumes_under_any_sharding(cluster, tmp_path, shapes):
    last = weights(Adapted())
    for shape in shapes:
        first, newest = cluster.run(_sharded, "a" * torch.Size(shape or ()).numel(), tmp_path, shape, device="cpu")[0]
        assert_same(first, last)
        last = newest


def _on_a_gpu(ctx, path):
    for how in CHANGES:
        _change(ctx, path / how, how)
    with pytest.MonkeyPatch.context() as patch:
        hashed = count_hashes(patch)
        state = start(ctx, path / "quiet", Adapted().to(ctx.device))
        train(state, 4)
        torch.cuda.synchronize()
        with no_host_wait():
            state.commit()
        assert len(hashed) == 3
    state.model.base.bias.data += 1  # Only a sample shows it, which the next commit reads.
    train(state, 2)
    assert saved_keys(state) == ADAPTERS | {"base.bias"}
    state.model.gain.data += 1  # A checkpoint does not wait for the next one.
    assert saved_keys(state) == ADAPTERS | {"base.bias", "gain"}
    return weights(state.model)


@pytest.mark.gpu
def test_on_a_gpu(ctx, cluster, tmp_path):
    [expected] = cluster.run(_on_a_gpu, "a", tmp_path)
    assert_same(weights(start(ctx, tmp_path / "quiet", Adapted()).model), expected)


@pytest.mark.long
def test_compiled(ctx, tmp_path):
    train(state := start(ctx, tmp_path, torch.compile(model := Adapted(), backend="eager")), 3)
    assert saved_keys(state) == ADAPTERS
    assert_same(weights(start(ctx, tmp_path, Adapted()).model), weights(model))
