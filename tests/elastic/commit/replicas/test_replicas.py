"""What differs between ranks is kept for each, repaired or refused, at one world size and across resizes."""

import random

import numpy as np
import pytest
import torch
from torch import nn

import dualplane as dp
from dualplane.elastic.commit.replicas import check
from tests.elastic.support import Copying, assert_same, listing, logged, names, share_small_tensors


def linear(ctx, width=1, weight=1.0):
    layer = nn.Linear(width, 1, bias=False).to(ctx.device)
    nn.init.constant_(layer.weight, weight)
    return layer


def flip(tensor, at, bit):
    tensor.detach().view(-1).view(torch.int32)[at] ^= 1 << bit


def _values_that_differ(ctx, path):
    draws = random.Random(0)
    items = {"count": 0, "sums": {"loss": torch.zeros(1, device=ctx.device)}, "draws": draws, "same": 0}
    items |= {"large": torch.zeros(1 << 19, device=ctx.device), "norm": nn.BatchNorm1d(1).to(ctx.device)}
    state = dp.State(ctx, items, checkpoints=dp.Checkpoints(path))
    if state.sync().source == "fresh":
        state.count, state.same = 10 + 20 * ctx.rank, 5
        for tensor in (state.sums["loss"], state.large, state.norm.running_mean):
            tensor += ctx.rank
        for _ in range(ctx.rank):
            draws.random()
        state.commit()
        state.count, state.large = 0, None
        state.rollback()
        state.save()
    found = [state.sums["loss"].item(), state.large[-1].item(), state.norm.running_mean.item()]
    return state.count, state.same, found, draws.random()


@pytest.mark.parametrize("device", ["cpu", pytest.param(None, marks=pytest.mark.gpu)])
def test_values_that_differ_are_kept_for_each_rank(cluster, tmp_path, device):
    draws = random.Random(0)
    expected = [(10 + 20 * rank, 5, [rank, rank, 0], draws.random()) for rank in range(2)]
    assert cluster.run(_values_that_differ, "aa", tmp_path, device=device) == expected
    cluster.lose()
    assert cluster.run(_values_that_differ, "ab", tmp_path, device=device) == expected
    assert dp.load_checkpoint(tmp_path)["count"] == 10


def _refusal(ctx, path, change, *, width=1, commits=1, **settings):
    model = linear(ctx, width)
    optimizer = torch.optim.SGD(model.parameters(), lr=0, momentum=0.9)
    items = {"model": model, "optimizer": optimizer, "alpha": [nn.Parameter(torch.ones(1, device=ctx.device))]}
    state = dp.State(ctx, items, checkpoints=dp.Checkpoints(path, **settings))
    state.sync()
    state.save()
    state.commit()
    if ctx.rank == 1:
        change(state)
    with pytest.raises(dp.StateError, match="PerRank") as caught:
        for _ in range(commits):
            state.commit()
    assert caught.value.ranks == (1,) and "rank 1" in str(caught.value)
    return str(caught.value), state.sync().commits


def _learn(state):
    state.model.weight.sum().backward()
    state.optimizer.step()


def _refusals(ctx, path):
    lag = ctx.device.type != "cpu"  # A GPU's fingerprints are read at the next commit.
    large = check.SMALL_BYTES
    cases = {
        "optimizer.state.0.momentum_buffer": (_learn, {}),
        "optimizer.param_groups.0.lr": (lambda state: state.optimizer.param_groups[0].update(lr=1), {}),
        "model.weight": (lambda state: state.model.weight.data.add_(1), {"width": large, "commits": 1 + lag}),
        "alpha.0": (lambda state: flip(state.alpha[0], 0, 12), {"commits": 1 + lag}),
    }
    for name, (change, options) in cases.items():
        message, resumed = _refusal(ctx, path / name, change, **options)
        assert message.startswith(f"{name} differs") and resumed == (1 if lag and options else 2), message

    def flip_one(state):
        flip(state.model.weight, large - 1, 20)

    message, resumed = _refusal(ctx, path / "bit", flip_one, width=large, commits=20)
    assert "in 1 elements" in message and "is dropped" in message and resumed == 1
    _refusal(ctx, path / "due", flip_one, width=large, commits=2 + lag, every=4)


@pytest.mark.parametrize(("hosts", "device"), [("aab", "cpu"), pytest.param("aa", None, marks=pytest.mark.gpu)])
def test_parameters_and_optimizer_state_that_differ_are_refused(cluster, tmp_path, hosts, device):
    cluster.run(_refusals, hosts, tmp_path, device=device)
    assert listing(tmp_path / "bit") == listing(tmp_path / "due") == names(1)


class Tagged(nn.Parameter):
    pass


def _disguised(ctx):
    """Parameters are checked whatever their class, their order, or what a hook makes of them."""
    tagged, hooked = linear(ctx), linear(ctx)
    tagged.weight = Tagged(torch.ones(1, 1))
    hooked.register_state_dict_post_hook(lambda _, state, *rest: state.update(weight=state["weight"].clone()))
    for name, module in (("tagged", tagged), ("hooked", hooked)):
        module.weight.data += ctx.rank
        with pytest.raises(dp.StateError, match=f"{name}.weight differs"):
            dp.State(ctx, {name: module}).commit()
    share_small_tensors()
    layers = nn.ModuleDict({name: linear(ctx, 300, "ab".index(name)) for name in ("ba" if ctx.rank else "ab")})
    state = dp.State(ctx, {"layers": layers})
    state.commit()
    state.rollback()
    assert [layers[name].weight.unique().item() for name in "ab"] == [0, 1]


def _unnoticed(ctx):
    """A parameter that only an optimizer holds, one beside a huge element, and a batch that one rank has skipped."""
    stray = nn.Parameter(torch.tensor([-1e9, ctx.rank / 10, 1, 1]))
    with pytest.raises(dp.StateError, match=r"optimizer:parameters.0 differs.*up to 0.1 away"):
        dp.State(ctx, {"optimizer": torch.optim.SGD([stray])}).commit()
    loader = dp.ElasticLoader(ctx, range(12), global_batch_size=3)
    state = dp.State(ctx, {"loader": loader})
    state.sync()
    with pytest.raises(dp.MismatchError, match=r"(?s)position of 'loader'.*rank 1: .*'position': 9") as caught:
        for number, _ in enumerate(loader):
            if (number, ctx.rank) != (1, 1):
                state.commit()
    assert caught.value.ranks == (1,) and state.commits == 1


def _rounding_and_starts(ctx):
    model = linear(ctx, 4, 0.3)
    state = dp.State(ctx, {"model": model})
    state.sync()
    if ctx.rank == 0:
        flip(model.weight, 2, 1)
    with logged() as messages:
        state.commit()
    assert torch.equal(model.weight, linear(ctx, 4, 0.3).weight) and state.commits == 1
    assert ctx.rank > 0 or "model.weight on rank 0 differed from rank 1's by rounding" in messages[0]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    rated = dp.State(ctx, {"optimizer": optimizer})
    optimizer.param_groups[0]["lr"] += 1e-9 * (ctx.rank == 2)
    rated.commit()
    assert optimizer.param_groups[0]["lr"] == 0.1
    _disguised(ctx)
    _unnoticed(ctx)
    with pytest.raises(dp.StateError, match=r"'draws.0.' is a generator whose state on ranks 1, 2.*one seed.*PerRank"):
        dp.State(ctx, {"draws": [np.random.default_rng(ctx.rank)]}).sync()
    lazy = nn.LazyLinear(2)
    assert dp.State(ctx, {"lazy": lazy}).sync().source == "fresh" and lazy.has_uninitialized_params()


def test_rounding_is_repaired_and_a_fresh_start_is_checked(cluster):
    cluster.run(_rounding_and_starts, "aaa")


def _experts(ctx, path, wrap=lambda item: item):
    model = nn.Sequential(linear(ctx, weight=ctx.rank + 1.0), linear(ctx, weight=ctx.rank + 1.0))
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["1.weight"])
    ddp = dp.DDP(ctx, model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    state = dp.State(ctx, {"model": wrap(ddp), "optimizer": wrap(optimizer)}, checkpoints=dp.Checkpoints(path))
    state.sync()
    start = [layer.weight.item() for layer in model]
    optimizer.zero_grad()
    ddp(torch.tensor([ctx.rank + 1.0])).sum().backward()
    optimizer.step()
    state.save()
    return start, optimizer.state[model[1].weight]["momentum_buffer"].item()


def _hidden_parts(ctx, path):
    model = linear(ctx)
    model.probe, model.stream = [linear(ctx, weight=ctx.rank)], Copying()
    model.stream.total += ctx.rank
    state = dp.State(ctx, {"model": model}, checkpoints=dp.Checkpoints(path))
    state.sync()
    for tensor in (model.probe[0].weight.data, model.stream.total):
        tensor += 10
    state.save()
    return model.probe[0].weight.item(), model.stream.total.item()


def test_what_a_module_holds_outside_its_tree_is_each_rank_s_own(cluster, tmp_path):
    assert cluster.run(_hidden_parts, "aa", tmp_path) == [(10, 10), (11, 11)]
    assert cluster.run(_hidden_parts, "aaa", tmp_path) == [(20, 20), (21, 21), (12, 12)]


def _last_rank_s(item):
    return dp.PerRank(item, on_resize=lambda old, rank, size: old[-1])


def test_parameters_that_ddp_ignores_are_each_rank_s_own(cluster, tmp_path):
    assert cluster.run(_experts, "aa", tmp_path) == [([1, 1], 1), ([1, 2], 2)]
    assert dp.load_checkpoint(tmp_path)["model"]["1.weight"].item() == 0.5
    assert dp.load_checkpoint(tmp_path)["optimizer"]["state"][1]["momentum_buffer"].item() == 1
    assert cluster.run(_experts, "aa", tmp_path) == [([-0.25, 0.5], 0.25), ([-0.25, 1], 0.5)]
    with pytest.raises(dp.StateError, match=r"value of its own on each of 2 ranks.*on_resize"):
        cluster.run(_experts, "a", tmp_path)
    assert cluster.run(_experts, "a", tmp_path, _last_rank_s)[0][0][1] == 0.75


def _stretch(ctx):
    torch.manual_seed(ctx.rank)
    random.seed(ctx.rank)
    np.random.seed(0)
    own = torch.Generator().manual_seed(100 + ctx.rank)
    state = dp.State(ctx, {"own": dp.PerRank(own), "log": []})
    state.sync()
    found = list(state.log)
    if ctx.rank == 0:
        state.log.append(ctx.world_size)
    draws = [torch.randint(1 << 62, (), generator=one).item() for one in (None, own)] + [random.random()]
    shared = np.random.random()
    state.commit()
    return found, draws, shared


def test_generators_go_on_at_every_size_and_rank_0_s_value_is_everyones(cluster):
    sizes = [2, 3, 2, 3]
    stretches = [cluster.run(_stretch, "a" * size) for size in sizes]
    draws = [draw for results in stretches for _, own, _ in results for draw in own]
    assert len(set(draws)) == len(draws) == 30
    shared = np.random.RandomState(0)
    for number, results in enumerate(stretches):
        assert [(found, one) for found, _, one in results] == [(sizes[:number], shared.random())] * sizes[number]


def _tally(ctx, has_parameters):
    module = linear(ctx) if has_parameters else nn.Identity()
    module.steps = module.total = 0
    state = dp.State(ctx, {f"module{has_parameters}": module})
    state.sync()
    module.steps += 1
    module.total += ctx.rank + 1
    state.commit()
    return module.steps, module.total


def _tallies(ctx):
    return _tally(ctx, True), _tally(ctx, False)


def test_attributes_that_differ_stay_with_their_rank_at_a_resize(cluster):
    cluster.run(_tallies, "aa")
    assert cluster.run(_tallies, "aaa") == [((2, total),) * 2 for total in (2, 4, 3)]
    with pytest.raises(dp.StateError, match=r"'moduleFalse'.*on_resize"):
        cluster.run(_tallies, "aa")


def _count(ctx, path, wrap):
    state = dp.State(ctx, {"count": 0 if wrap is None else dp.PerRank(0, *wrap)}, checkpoints=dp.Checkpoints(path))
    state.sync()
    state.count += 4 + ctx.rank
    state.commit()
    return state.count


def _share(old, rank, size):
    return sum(old) * (rank == 0)


@pytest.mark.parametrize("wrap", [(), None])
def test_other_per_rank_state_stops_a_resize_until_told_what_to_do(cluster, tmp_path, wrap):
    cluster.run(_count, "aa", tmp_path, wrap)
    with pytest.raises(dp.StateError, match=r"item 'count'.*2 ranks, and there are now 3.*on_resize=fn"):
        cluster.run(_count, "aaa", tmp_path, wrap)
    assert cluster.run(_count, "aaa", tmp_path, [_share]) == [13, 5, 6]


def _accumulate(ctx, path, stop):
    """Two steps, each of several micro-batches, with a commit after every one."""
    model = dp.DDP(ctx, linear(ctx, weight=0.0).double())
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    data = torch.arange(24.0).double().view(-1, 1)
    loader = dp.ElasticLoader(ctx, data, global_batch_size=12, max_batch_size=2, shuffle=False)
    state = dp.State(ctx, {"model": model, "optimizer": optimizer, "loader": loader}, checkpoints=dp.Checkpoints(path))
    state.sync()
    for count, batch in enumerate(loader, start=1):
        model.require_backward_grad_sync = loader.ends_step
        (model(batch).mean() * loader.weight).backward()
        if loader.ends_step:
            optimizer.step()
            optimizer.zero_grad()
        state.commit()
        if count == stop:
            state.save()
            break
    return count, round(model.module.weight.item(), 9)


def test_no_micro_batch_counts_twice(cluster, tmp_path):
    cluster.run(_accumulate, "aa", tmp_path, 1)
    assert cluster.run(_accumulate, "aa", tmp_path, 4) == [(4, -5.5)] * 2  # It goes on within the step.
    assert cluster.run(_accumulate, "aaa", tmp_path, None) == [(2, -23)] * 3  # It repeats the step.


def _zero(ctx, path, steps):
    from torch.distributed.optim import ZeroRedundancyOptimizer  # The import fails on a simulated GPU.

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 2))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, ctx.control_group, lr=0.1)
    if path is None:
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    state = dp.State(ctx, {"model": model, "optimizer": optimizer}, checkpoints=path and dp.Checkpoints(path))
    state.sync()
    for number in range(2 * steps):
        optimizer.zero_grad()
        model(torch.ones(3)).square().sum().backward()
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.9
        state.commit() if number % 2 else state.rollback()
    return (state.save() and model.state_dict()) if path else (model.state_dict(), optimizer.state_dict())


@pytest.mark.long
def test_a_partitioned_optimizer_resumes_at_any_size(cluster, ctx, tmp_path):
    for hosts in ("aa", "a", "aab"):
        found = cluster.run(_zero, hosts, tmp_path, 2)[-1]
    weights, moments = _zero(ctx, None, 6)
    assert_same(dict(found), dict(weights))
    assert_same(dp.load_checkpoint(tmp_path)["optimizer"]["state"], moments["state"])


def _renamed(ctx, path, is_first):
    items = {"kept": 0, "old": 0} if is_first else {"kept": 0, "new": linear(ctx, weight=ctx.rank + 1.0)}
    state = dp.State(ctx, items, checkpoints=dp.Checkpoints(path))
    if is_first:
        state.kept = 7
        return state.save()
    with pytest.raises(dp.StateError, match=r"it holds kept, old, and the State has kept, new.*strict=False"):
        state.sync()
    with logged() as messages:
        state.sync(strict=False)
    state.new.weight.data.zero_()
    state.rollback()
    state.save()
    return state.kept, state.new.weight.item(), any("made: new. Dropped items: old" in line for line in messages)


def test_a_sync_that_is_not_strict_takes_other_item_names(cluster, tmp_path):
    cluster.run(_renamed, "aa", tmp_path, True)
    assert cluster.run(_renamed, "aa", tmp_path, False) == [(7, 1, True), (7, 1, False)]
    assert dp.load_checkpoint(tmp_path).keys() == {"kept", "new"}
