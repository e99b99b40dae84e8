"""dp.DDP's gradients, and torch's options on top of it, against one process."""

from __future__ import annotations

import copy
import gc
import os
import pickle
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.join import Join
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dualplane as dp
from dualplane.context import communicator_of
from dualplane.ddp import skips
from dualplane.testing._processes import run_ranks
from tests.support.models import batch, check_equal_everywhere, check_training, descend, gradients, mlp, squares

TINY = 1e-4  # a bucket size, in MB, that gives the test models several buckets


def _options(ctx):
    for options in (
        {},
        {"bucket_cap_mb": TINY},
        {"bucket_cap_mb": TINY, "gradient_as_bucket_view": True},
        {"bucket_cap_mb": TINY, "static_graph": True},
        {"bucket_cap_mb": TINY, "find_unused_parameters": True},
    ):
        ddp = dp.DDP(ctx, mlp(ctx, norm=True, seed=ctx.rank), **options)
        assert isinstance(ddp, nn.parallel.DistributedDataParallel)
        assert_close(ddp.module.state_dict(), mlp(ctx, norm=True, seed=0).state_dict(), rtol=0, atol=0)
        check_training(ctx, ddp, steps=4)
        check_equal_everywhere(ctx, ddp.state_dict())


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_training_equals_one_process(world_size):
    dp.testing.spawn(_options, world_size)


@pytest.mark.parametrize("options", [{"shared_memory": False}, {"data_backend": "gloo"}], ids=str)
def test_training_on_gloo(options):
    dp.testing.spawn(_options, 2, **options)


def _on_split(ctx):
    with ctx.split(ctx.rank % 2, key=-ctx.rank) as part:
        _options(part)
        _uneven(part, [1, 2])


def test_split_contexts():
    dp.testing.spawn(_on_split, 3)


def _on_store(path):
    rank = int(os.environ.pop("RANK"))
    for name in ("WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        os.environ.pop(name, None)
    with dp.CommContext(store=dist.FileStore(path, 2), rank=rank, world_size=2) as ctx:
        _options(ctx)
        _uneven(ctx, [1, 2])
        _hooks(ctx)


def test_a_context_on_a_store(tmp_path):
    assert [outcome.error for outcome in run_ranks(_on_store, 2, str(tmp_path / "store"))] == [None, None]


def complex_parameters(ctx):
    """A founding case."""
    torch.manual_seed(ctx.rank)
    model = nn.Sequential(nn.Linear(4, 3, dtype=torch.complex128), nn.Linear(3, 2, dtype=torch.complex128))
    check_training(ctx, dp.DDP(ctx, model.to(ctx.device)), dtype=torch.complex128)


def test_complex_parameters():
    dp.testing.spawn(complex_parameters, 2)


class Odd(nn.Module):
    """Tied, frozen, integer, channels_last, empty and sparse-gradient parameters."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.frozen = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False)
        self.second.weight = self.first.weight
        self.shift = nn.Parameter(torch.randint(5, (1,), dtype=torch.int16), requires_grad=False)
        self.conv = nn.Conv2d(2, 2, (1, 2)).to(memory_format=torch.channels_last)
        self.nothing = nn.Parameter(torch.empty(0))
        self.table = nn.Embedding(5, 2, sparse=True)

    def forward(self, x):
        hidden = self.second(self.frozen(self.first(x)).tanh()) + self.shift + self.nothing.sum()
        return self.conv(hidden.view(-1, 2, 1, 2)).flatten(1) * self.table(x.argmax(1))


def _odd_parameters(ctx):
    torch.manual_seed(ctx.rank)
    ddp = dp.DDP(ctx, Odd().to(ctx.device, torch.float64), bucket_cap_mb=TINY)
    check_equal_everywhere(ctx, ddp.state_dict())
    check_training(ctx, ddp)
    assert ddp.module.second.weight is ddp.module.first.weight


def test_tied_frozen_and_sparse_parameters():
    dp.testing.spawn(_odd_parameters, 3)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(nn.Linear(4, 2) for _ in range(3))

    def forward(self, x, branch):
        return self.branches[branch](x)


def _unused(ctx):
    for options in ({"find_unused_parameters": True}, {"static_graph": True}):
        ddp = dp.DDP(ctx, Branches().to(ctx.device, torch.float64), bucket_cap_mb=TINY, **options)
        check_training(ctx, ddp, lambda model, x, rank: model(x, rank).square().mean())


def test_parameters_that_some_or_all_ranks_leave_unused():
    dp.testing.spawn(_unused, 2)


def _accumulate(ctx):
    ddp = dp.DDP(ctx, mlp(ctx, norm=True), bucket_cap_mb=TINY)
    alone = copy.deepcopy(ddp.module)
    for _ in range(2):
        for rank in range(2):
            for micro in range(2 * rank + 1):
                (squares(alone, batch(ctx, micro, rank)) / 2).backward()
        with ddp.no_sync():
            for micro in range(2 * ctx.rank):
                squares(ddp, batch(ctx, micro + 1)).backward()
        squares(ddp, batch(ctx)).backward()
        assert_close(gradients(ddp), gradients(alone))
        descend(ddp)
        descend(alone)


def test_no_sync_with_unequal_numbers_of_micro_batches():
    dp.testing.spawn(_accumulate, 2)


def _uneven(ctx, counts, join=dp.DDP.join, **options):
    for over_all in (True, False):
        ddp = dp.DDP(ctx, mlp(ctx, norm=True), bucket_cap_mb=TINY, **options)
        alone = copy.deepcopy(ddp.module)
        for step in range(max(counts[: ctx.world_size])):
            active = [rank for rank in range(ctx.world_size) if step < counts[rank]]
            total = sum(squares(alone, batch(ctx, step, rank)) for rank in active)
            (total / (ctx.world_size if over_all else len(active))).backward()
            descend(alone)
        with join(ddp, divide_by_initial_world_size=over_all):
            for step in range(counts[ctx.rank]):
                squares(ddp, batch(ctx, step)).backward()
                descend(ddp)
        assert_close(list(ddp.parameters()), list(alone.parameters()))
        assert ddp.module[1].num_batches_tracked == max(counts[: ctx.world_size])
        check_equal_everywhere(ctx, ddp.state_dict())
        with torch.no_grad():
            for step in range(ctx.rank):
                ddp(batch(ctx, step))
        check_training(ctx, ddp, steps=1)


def _joins(ctx, counts):
    _uneven(ctx, counts)
    _uneven(ctx, counts, find_unused_parameters=True)
    _uneven(ctx, counts, lambda ddp, **options: Join([ddp], **options))
    ddp = dp.DDP(ctx, mlp(ctx))
    with pytest.raises(RuntimeError, match="exhausted"), ddp.join(throw_on_early_termination=True):
        for step in range(counts[ctx.rank]):
            squares(ddp, batch(ctx, step)).backward()


@pytest.mark.parametrize("counts", [[2, 1], [0, 4, 2]], ids=str)
def test_join(counts):
    dp.testing.spawn(_joins, len(counts), counts, shared_memory=len(counts) == 2)


def _hooks(ctx):
    seen = []

    def own_hook(state, bucket):
        seen.append(bucket.index())
        future = torch.futures.Future()
        future.set_result(state.all_reduce(bucket.buffer(), op="mean"))
        return future

    for state, hook, tolerance in (
        (lambda ddp: ddp.process_group, default_hooks.allreduce_hook, 1e-12),
        (lambda ddp: ddp.process_group, default_hooks.fp16_compress_hook, 2e-3),
        (lambda ddp: ctx.data_group, default_hooks.allreduce_hook, 1e-12),
        (lambda ddp: ctx, own_hook, 1e-12),
    ):
        ddp = dp.DDP(ctx, mlp(ctx, norm=True), bucket_cap_mb=TINY)
        ddp.register_comm_hook(state(ddp), hook)
        check_training(ctx, ddp, rtol=0, atol=tolerance)
        with ddp.join():
            for step in range(ctx.rank):
                squares(ddp, batch(ctx, step)).backward()
                descend(ddp)
        check_equal_everywhere(ctx, ddp.state_dict())
    assert max(seen) > 0


def _power_sgd(ctx):
    ddp = dp.DDP(ctx, mlp(ctx, dtype=torch.float32))
    state = powerSGD_hook.PowerSGDState(ddp.process_group, start_powerSGD_iter=2, min_compression_rate=1)
    ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    before = squares(ddp.module, batch(ctx, rank=0, dtype=torch.float32))
    for _ in range(6):
        squares(ddp, batch(ctx, dtype=torch.float32)).backward()
        descend(ddp)
    assert state.compression_stats()[0] > 1
    assert squares(ddp.module, batch(ctx, rank=0, dtype=torch.float32)) < before
    check_equal_everywhere(ctx, ddp.state_dict())


@pytest.mark.parametrize("scenario", [_hooks, _power_sgd])
def test_communication_hooks(scenario):
    dp.testing.spawn(scenario, 2)


def _autocast(ctx):
    def loss(model, x, rank):
        with torch.autocast(ctx.device.type, torch.bfloat16, cache_enabled=False):
            return model(x).float().square().mean()

    check_training(ctx, dp.DDP(ctx, mlp(ctx, dtype=torch.float32)), loss, dtype=torch.float32, steps=2)


def test_autocast():
    dp.testing.spawn(_autocast, 2)


class Doubled(nn.Sequential):
    """The compiler passes over a module that is made only of torch's own classes."""

    def forward(self, x):
        return 2 * self[0](x)


def _compiled(ctx):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    ddp = dp.DDP(ctx, Doubled(mlp(ctx, norm=True)))
    check_training(ctx, ddp, run=torch.compile(ddp, backend=backend))
    check_equal_everywhere(ctx, ddp.state_dict())
    assert len(graphs) == 1  # the module, and nothing of the context

    @torch.compile(backend="eager")
    def whole_step(x):
        sum(dp.autograd.all_gather(ctx, ddp(x))).square().mean().backward()

    alone = copy.deepcopy(ddp.module)
    whole_step(batch(ctx))
    sum(alone(batch(ctx, rank=rank)) for rank in range(2)).square().mean().backward()
    assert_close(gradients(ddp), gradients(alone))


def test_torch_compile():
    dp.testing.spawn(_compiled, 2)


class Recomputed(nn.Module):
    def __init__(self, layers, reentrant):
        super().__init__()
        self.layers, self.reentrant = layers, reentrant

    def forward(self, x):
        x = x.detach().requires_grad_()
        for part in (self.layers[:3], self.layers[3:]):
            x = checkpoint(part, x, use_reentrant=self.reentrant)
        return x


class Centred(nn.Module):
    """Subtracts the mean over all ranks' batches, so its backward talks between the reducer's buckets."""

    def __init__(self, ctx):
        super().__init__()
        self.mean = lambda x: dp.autograd.all_reduce(ctx, x.mean(0), op="mean")

    def forward(self, x):
        return x - self.mean(x)


def _inside_backward(ctx):
    for reentrant in (True, False):
        ddp = dp.DDP(ctx, Recomputed(mlp(ctx, norm=True), reentrant), bucket_cap_mb=TINY)
        check_training(ctx, ddp)
        check_equal_everywhere(ctx, ddp.state_dict())

    model, alone = mlp(ctx), mlp(ctx)
    model[2], alone[2] = Centred(ctx), Centred(ctx)
    alone[2].mean = lambda x: x.mean(0)
    ddp = dp.DDP(ctx, model, bucket_cap_mb=TINY)
    for step in range(3):
        squares(ddp, batch(ctx, step)).backward()
        squares(alone, torch.cat([batch(ctx, step, rank) for rank in range(2)])).backward()
        assert_close(gradients(ddp), gradients(alone))

    halves = nn.Sequential(*(dp.DDP(ctx, half) for half in (mlp(ctx, norm=True)[:3], mlp(ctx)[3:])))
    halves.module = nn.Sequential(*(half.module for half in halves))
    check_training(ctx, halves, run=lambda x: halves[1](halves[0](x)))


@pytest.mark.parametrize("shared_memory", [True, False])
def test_checkpointing_collectives_and_other_modules_in_the_same_backward(shared_memory):
    dp.testing.spawn(_inside_backward, 2, shared_memory=shared_memory)


def _same_bits(ctx):
    def train(restart_at=None, **options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 301), nn.Tanh(), nn.Linear(301, 67), nn.Tanh(), nn.Linear(67, 2))
        ddp = dp.DDP(ctx, model, **options)
        for step in range(4):
            if step == restart_at:
                ddp = dp.DDP(ctx, copy.deepcopy(ddp.module), **options)
            squares(ddp, batch(ctx, step, dtype=torch.float32).cpu()).backward()
            descend(ddp)
        return ddp.state_dict()

    undisturbed = train()
    for other in (train(bucket_cap_mb=TINY), train(restart_at=2, bucket_cap_mb=0.01)):
        assert_close(other, undisturbed, rtol=0, atol=0)


@pytest.mark.parametrize("shared_memory", [True, False])
def test_cpu_sums_do_not_depend_on_the_buckets(shared_memory):
    dp.testing.spawn(_same_bits, 3, shared_memory=shared_memory)


def _as_an_object(ctx):
    ddp = dp.DDP(ctx, mlp(ctx))
    group = ddp.process_group
    assert (dist.get_rank(group), dist.get_world_size(group)) == (ctx.rank, 2)
    ranks = [torch.empty(1, device=ctx.device) for _ in range(2)]
    dist.all_gather(ranks, torch.full_like(ranks[0], ctx.rank), group=group)
    assert torch.cat(ranks).tolist() == [0, 1]

    twin = copy.deepcopy(ddp)
    check_training(ctx, twin)
    assert_close(ddp.module.state_dict(), mlp(ctx).state_dict())
    with pytest.raises(dp.DualplaneError, match=r"Save `model\.module`"):
        pickle.dumps(ddp)

    gc.disable()
    gone = weakref.ref(twin)
    del twin
    assert gone() is None


def test_its_group_copies_and_lifetime():
    dp.testing.spawn(_as_an_object, 2)


def _long_run(ctx):
    closers = len(communicator_of(ctx).closers)
    skips._MOST_UNREACHED = 8
    teacher = dp.DDP(ctx, mlp(ctx))
    for _ in range(20):
        copy.deepcopy(teacher)
        teacher(batch(ctx))
    log = teacher._reducer._forwards
    assert (len(log._unreached), len(log._counts)) == (8, 1)
    assert len(communicator_of(ctx).closers) == closers


def test_copies_and_forwards_with_no_backward_leave_nothing_that_grows():
    dp.testing.spawn(_long_run, 2, device="cpu")
