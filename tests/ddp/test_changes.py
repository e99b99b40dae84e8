"""Under dp.DDP a gradient is averaged, or its backward raises, whatever the program does with the module."""

import contextlib
import copy
import types

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.algorithms.join import Join
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dualplane as dp
from dualplane.config import SIZES
from dualplane.ddp import traffic
from tests.support.models import batch, check_equal_everywhere, check_training, gradients, mlp, squares
from tests.support.setups import SETUPS, Pool

TINY = 1e-4  # a bucket size, in MB, that gives the test models several buckets


@pytest.fixture(scope="module")
def pools():
    made = {}
    yield lambda name: made.get(name) or made.setdefault(name, Pool(SETUPS[name]))
    for pool in made.values():
        pool.close()


class Weight(nn.Module):
    def __init__(self, forward=lambda self, x: x * self.w):
        super().__init__()
        self.w, self.bias = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(()))
        self.compute = forward

    def forward(self, x):
        return self.compute(self, x) + self.bias


def _known_values(ctx):
    x = torch.tensor(1.0 + 2 * ctx.rank, requires_grad=True)

    module = Weight()
    module.w.requires_grad_(False)
    ddp = dp.DDP(ctx, module)
    module.w.requires_grad_()
    ddp(x).backward()
    assert module.w.grad == 2

    ddp = dp.DDP(ctx, Weight())
    ddp.module.head = Weight()
    ddp.module.head(ddp(x) - 1).backward()
    assert ddp.module.head.w.grad == 2

    ddp = dp.DDP(ctx, Weight())
    ddp.module(x).backward()
    assert ddp.module.w.grad == 2

    ddp = dp.DDP(ctx, Weight(), find_unused_parameters=True)
    [slope] = torch.autograd.grad(ddp(x), x, create_graph=True)
    (slope * x.detach()).backward()
    assert (ddp.module.w.grad, ddp.module.bias.grad) == (2, None)

    ddp = dp.DDP(ctx, Weight())
    out = ddp(x)
    out.backward(retain_graph=True)
    (10 * out).backward()
    assert ddp.module.w.grad == 22

    def twice(self, x):
        return checkpoint(
            lambda y: y * self.w, checkpoint(lambda y: y * self.w, x, use_reentrant=True), use_reentrant=True
        )

    ddp = dp.DDP(ctx, Weight(twice))
    ddp(x).backward()
    assert ddp.module.w.grad == 4

    ddp = dp.DDP(ctx, Weight(), static_graph=True)
    with ddp.no_sync():
        ddp(x).backward()
    assert ddp.module.w.grad == x
    ddp(x).backward()
    assert ddp.module.w.grad == 4


def test_known_values_for_inputs_1_and_3(pools):
    pools("shm-2")(_known_values)


class Alone(nn.Module):
    """What a DDP would be if it sent nothing."""

    no_sync = contextlib.nullcontext

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        return self.module(x)


def linear(x, inputs, outputs):
    torch.manual_seed(inputs + outputs)
    return nn.Linear(inputs, outputs).to(x)


# Each program yields wherever the gradients must be the mean of those that it gives each rank by itself.


def freezes_and_unfreezes(model, x, rank):
    for frozen in ([0], [3, 5], [], [0, 3], [5], []):
        model.zero_grad()
        for index, layer in enumerate(model.module):
            layer.requires_grad_(index not in frozen)
        yield squares(model, x).backward()


def freezes_between_micro_batches(model, x, rank):
    with model.no_sync():
        squares(model, x).backward()
    model.module[3].requires_grad_(False)
    yield squares(model, 2 * x).backward()


def freezes_everything_for_a_generators_step(model, x, rank):
    for _ in range(2):
        model.requires_grad_(False)
        for _ in range(rank):  # nothing is sent
            squares(model, x.clone().requires_grad_()).backward()
        model.requires_grad_(True)
        yield squares(model, x).backward()


def replaces_and_removes(model, x, rank):
    model.module[5] = linear(x, 8, 3)
    yield squares(model, x).backward()
    model.module[0].bias = nn.Parameter(x.new_ones(8))
    yield squares(model, x).backward()
    del model.module[3]
    yield squares(model, x).backward()
    model.module.insert(1, linear(x, 8, 8))  # this runs no registration hook
    yield squares(model, x).backward()
    nn.utils.parametrizations.weight_norm(model.module[0])
    model.module[1].bias = model.module[0].bias
    yield squares(model, x).backward()


def trains_only_a_new_head_through_the_inner_module(model, x, rank):
    model.requires_grad_(False)
    model.module.append(linear(x, 2, 2))
    yield squares(model.module, x).backward()


def adds_a_lazy_head(model, x, rank):
    model.requires_grad_(False)
    model.module.append(nn.LazyLinear(2, dtype=x.dtype))
    torch.manual_seed(0)
    yield squares(model, x).backward()


def casts_and_assigns_data(model, x, rank):
    model.float().double()
    yield squares(model.module, x).backward()
    model.zero_grad()
    model.module[5].weight.data = x.new_ones(8, 2).t()
    yield squares(model, x).backward()
    model.zero_grad()
    model.float()
    yield squares(model, x.float()).backward()


def swaps_tensors(model, x, rank):
    model.zero_grad()
    for parameter in model.parameters():
        torch.utils.swap_tensors(parameter, nn.Parameter(2 * parameter.detach()))
    yield squares(model, x).backward()


def calls_it_with_other_weights(model, x, rank):
    weights = {name: (rank + 2) * parameter for name, parameter in model.named_parameters()}
    yield torch.func.functional_call(model, weights, x).square().mean().backward()


def makes_several_forwards(model, x, rank):
    yield sum(squares(model, x + step) for step in range(rank + 1)).backward()
    first, second = squares(model, x), squares(model, 2 * x)
    yield first.backward()
    yield second.backward()
    first, second = squares(model, x), squares(model, 2 * x)
    yield second.backward(retain_graph=True)
    yield (first + second).backward()


def takes_gradients_by_hand(model, x, rank):
    for _ in range(rank):  # nothing is sent
        torch.autograd.grad(squares(model, x), list(model.parameters()))
    loss = squares(model, x)
    [slope] = torch.autograd.grad(loss, model.module[0].weight, create_graph=True)
    yield (loss + slope.square().sum()).backward()
    model.zero_grad()
    yield squares(model, x).backward(inputs=[model.module[3].bias])


def assigns_gradients(model, x, rank):
    for parameter in model.parameters():
        parameter.grad = torch.full_like(parameter, rank + 1)
    yield squares(model.module[:1], x).backward()
    model.module[3].weight.grad = x.new_full((8, 8), rank).t()
    yield squares(model, x).backward()


def uses_other_layers_on_each_rank(model, x, rank):
    for step in (0, 0, 1, 2, 2):
        model.zero_grad()
        yield squares(model.module[: (1, 4, 1, 6)[rank * step % 4]], x).backward()


def shares_weights_between_checkpoints(model, x, rank):
    for _ in range(2):
        inputs = [(x + step).requires_grad_() for step in range(rank + 1)]
        yield sum(checkpoint(model.module, each, use_reentrant=True).square().mean() for each in inputs).backward()


def retries_after_an_exception(model, x, rank):
    for with_forward in (True, False):
        hook = model.module[0].bias.register_hook(lambda _: 1 / 0)
        loss = squares(model, x)
        with pytest.raises(ZeroDivisionError):
            loss.backward(retain_graph=True)
        hook.remove()
        model.zero_grad()
        yield (squares(model, x) if with_forward else 3 * loss).backward()


def changes_gradients_in_a_hook(model, x, rank):
    def clip(parameter):
        parameter.grad.clamp_(min=0)

    model.zero_grad()
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(clip)
    yield squares(model, x).backward()


def skips_together_and_evaluates_unevenly(model, x, rank):
    squares(model, x)
    for _ in range(rank):
        squares(model.eval(), x)
        with model.train().no_sync():
            squares(model, x)
    yield squares(model, x).backward()


def computes_metrics_in_train_mode(model, x, rank):
    for _ in range(2):
        for _ in range(rank):
            squares(model, x).item()
        yield squares(model, x).backward()


def learns_from_one_of_several_forwards(model, x, rank):
    for step in range(3):
        losses = [squares(model, x * scale) for scale in (1, 2, 3)]
        yield losses[(rank + step) % 3].backward()


def stands_in_for_an_empty_batch(model, x, rank):
    for step in range(3):
        model.zero_grad()
        is_empty = rank == step == 1
        yield (sum(0 * each.sum() for each in model.parameters()) if is_empty else squares(model, x)).backward()


def skips_together_in_a_new_branch(model, x, rank):
    for step in range(3):
        if rank == step == 1:  # noqa: SIM108 - the branches must be on different lines
            loss = squares(model, 2 * x)
        else:
            loss = squares(model, x)
        if step != 1:
            yield loss.backward()


def writes_to_an_output_that_is_a_view(model, x, rank):
    model.module.append(nn.Flatten(0))
    for _ in range(rank):
        with model.no_sync():
            output = model(x)
        output.mul_(2).sum().backward()
    yield model(x).mul_(2).sum().backward()


def hides_its_output_in_an_object(model, x, rank):
    model.module.register_forward_hook(lambda _, __, output: types.SimpleNamespace(loss=output.square().mean()))
    for _ in range(rank + 1):
        with model.no_sync():
            output = model(x)
        output.loss.backward()
    yield model.module(x).loss.backward()


PROGRAMS = [
    computes_metrics_in_train_mode,
    learns_from_one_of_several_forwards,
    stands_in_for_an_empty_batch,
    skips_together_in_a_new_branch,
    writes_to_an_output_that_is_a_view,
    hides_its_output_in_an_object,
    freezes_and_unfreezes,
    freezes_between_micro_batches,
    freezes_everything_for_a_generators_step,
    replaces_and_removes,
    trains_only_a_new_head_through_the_inner_module,
    adds_a_lazy_head,
    casts_and_assigns_data,
    swaps_tensors,
    calls_it_with_other_weights,
    makes_several_forwards,
    takes_gradients_by_hand,
    assigns_gradients,
    uses_other_layers_on_each_rank,
    shares_weights_between_checkpoints,
    retries_after_an_exception,
    changes_gradients_in_a_hook,
    skips_together_and_evaluates_unevenly,
]
OPTIONS = [
    {},
    {"bucket_cap_mb": TINY},
    {"bucket_cap_mb": TINY, "gradient_as_bucket_view": True},
    {"bucket_cap_mb": TINY, "find_unused_parameters": True},
    {"bucket_cap_mb": TINY, "static_graph": True, "hooked": True},
]


def _trace(ctx, program, model, rank, warm_up):
    for step in range(warm_up):
        squares(model, batch(ctx, step, rank)).backward()
    return [copy.deepcopy(gradients(model)) for _ in program(model, batch(ctx, 9, rank), rank)]


def _mean(values):
    present = [value for value in values if value is not None]
    return sum(present) / len(values) if present else None


def check_programs(ctx, programs, options=OPTIONS, warm_ups=(0, 2)):
    for program in programs:
        for warm_up in warm_ups:
            alone = [_trace(ctx, program, Alone(mlp(ctx)), rank, warm_up) for rank in range(ctx.world_size)]
            expected = [[_mean(each) for each in zip(*step, strict=True)] for step in zip(*alone, strict=True)]
            for chosen in map(dict, options):
                where = f"{program.__name__} after {warm_up} steps, with {chosen}"
                is_hooked = chosen.pop("hooked", False)
                ddp = dp.DDP(ctx, mlp(ctx), **chosen)
                if is_hooked:
                    ddp.register_comm_hook(ddp.process_group, allreduce_hook)
                got = _trace(ctx, program, ddp, ctx.rank, warm_up)
                assert_close(got, expected, msg=lambda text, where=where: f"{where}: {text}")


def _programs(ctx, is_eager, *choices):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SIZES, "write_back", 0 if is_eager else 1 << 30)
        patch.setattr(traffic, "_overlap_pays", lambda ctx: is_eager)
        check_programs(ctx, PROGRAMS, *choices)


def test_gradients_are_the_mean_of_each_ranks_own(pools):
    pools("shm-2")(_programs, True, OPTIONS[1:3], [1])


@pytest.mark.long
@pytest.mark.parametrize(("setup", "is_eager"), [("alone", False), ("shm-2", True), ("shm-3", False)])
def test_so_they_are_with_every_option_and_from_the_first_step(pools, setup, is_eager):
    pools(setup)(_programs, is_eager)


def new_members_follow_rank_0(ctx):
    for through_the_wrapper in (True, False):
        ddp = dp.DDP(ctx, mlp(ctx))
        torch.manual_seed(ctx.rank)
        ddp.module.extend(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).to(ctx.device, torch.float64))
        with torch.no_grad():
            for _ in range(ctx.rank):
                ddp(batch(ctx))
        if through_the_wrapper:
            with ddp.no_sync():
                check_equal_everywhere(ctx, ddp(batch(ctx, rank=0)).detach())
        squares(ddp if through_the_wrapper else ddp.module, batch(ctx)).backward()
        check_equal_everywhere(ctx, ddp.state_dict())


def a_change_on_one_rank_is_a_mismatch(ctx):
    changes = {
        r"no '3\.bias' float64\[8\]": lambda module: module[3].bias.requires_grad_(False),
        r"new '0\.bias'": lambda module: setattr(module[0], "bias", nn.Parameter(module[0].bias.detach())),
        r"'3\.weight' .* strides": lambda module: setattr(module[3].weight, "data", module[3].weight.data.t()),
    }
    for message, change in changes.items():
        ddp = dp.DDP(ctx, mlp(ctx), bucket_cap_mb=TINY)
        check_training(ctx, ddp, steps=2)
        if ctx.rank == 1:
            change(ddp.module)
        with pytest.raises(dp.MismatchError, match=message) as caught:
            squares(ddp, batch(ctx)).backward()
        assert 1 in caught.value.ranks
        if ctx.rank != 1:
            change(ddp.module)
        ddp.zero_grad()
        check_training(ctx, ddp, steps=1)


def a_step_that_one_rank_skips_is_a_mismatch(ctx, choices=OPTIONS[:4]):
    for options in choices:
        ddp = dp.DDP(ctx, mlp(ctx), **options)
        backwards = 0
        with pytest.raises(dp.MismatchError, match=r"(?s)different steps.*rank 1: +1.*op=\"any\"") as caught:
            for step in range(10):
                loss = squares(ddp, batch(ctx, step))
                if step != (2 if ctx.rank == 1 else 7):
                    loss.backward()
                    backwards += 1
        assert backwards == 2 and 1 in caught.value.ranks
        ddp.zero_grad()
        check_training(ctx, ddp, steps=1)


def a_backward_around_the_wrapper_on_one_rank_is_a_mismatch(ctx):
    ddp = dp.DDP(ctx, mlp(ctx))
    check_training(ctx, ddp, steps=2)
    with pytest.raises(dp.MismatchError, match=r"around the wrapper.*no_sync"):
        squares(ddp.module if ctx.rank == 1 else ddp, batch(ctx)).backward()
    ddp.zero_grad()
    check_training(ctx, ddp, steps=1)


def one_rank_retries_before_anything_was_sent(ctx):
    ddp = dp.DDP(ctx, mlp(ctx))
    if ctx.rank == 1:
        hook = ddp.module[0].bias.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            squares(ddp, batch(ctx, 5)).backward()
        hook.remove()
        ddp.zero_grad()
    check_training(ctx, ddp, steps=2)


def wrappers_share_parameters(ctx):
    module = mlp(ctx)
    first, second = dp.DDP(ctx, module), dp.DDP(ctx, nn.Sequential(module[0], nn.Tanh()))
    for ddp in (first, second, first):
        for _ in range(ctx.rank):
            with ddp.no_sync():
                squares(ddp, batch(ctx)).backward()
        module.zero_grad()
        check_training(ctx, ddp, steps=1)
    dp.DDP(ctx, module)  # it takes the parameters, and is deleted
    check_training(ctx, first, steps=1, run=module)


def a_module_is_free_once_its_wrapper_or_context_is_gone(ctx):
    with ctx.split(0) as part:
        outlived = dp.DDP(part, mlp(ctx))
    alone = mlp(ctx)
    squares(alone, batch(ctx)).backward()
    for module in (outlived.module, dp.DDP(ctx, mlp(ctx)).module):
        squares(module, batch(ctx)).backward()
        assert_close(gradients(module), gradients(alone))
    with pytest.raises(dp.DualplaneError, match="closed"):
        squares(outlived, batch(ctx)).backward()


def a_parameter_is_a_plain_tensor(ctx):
    module = nn.Linear(1, 1)
    module._parameters["weight"] = torch.ones(1, 1, requires_grad=True)  # as in a loaded TorchScript module
    ddp = dp.DDP(ctx, module)
    ddp(torch.tensor([1.0 + 2 * ctx.rank])).backward()
    assert ddp.module.weight.grad.item() == pytest.approx(ctx.world_size)


def a_gradient_of_symbolic_zeros(ctx):
    ddp = dp.DDP(ctx, Weight(lambda self, x: self.w.sgn()))
    ddp(None).backward()
    assert ddp.module.w.grad == 0


def what_cannot_be_averaged_is_refused(ctx):
    module = mlp(ctx)
    with pytest.raises(ValueError, match="autocast"):
        dp.DDP(ctx, module, mixed_precision=object())
    module[0].bias._in_backward_optimizers = []  # as torch's `_apply_optimizer_in_backward` marks it
    with pytest.raises(ValueError, match=r"'0\.bias' has an optimizer that steps inside"):
        dp.DDP(ctx, module)


def join_after_a_change(ctx):
    table = nn.Embedding(3, 2, sparse=True).to(ctx.device)
    ddp = dp.DDP(ctx, nn.Sequential(table), gradient_as_bucket_view=True)
    torch.manual_seed(ctx.rank)
    ddp.module.append(nn.Linear(2, 1).to(ctx.device))
    with ddp.join():
        for _ in range(2 * ctx.rank - 1):
            ddp(torch.tensor([ctx.rank], device=ctx.device)).sum().backward()
    check_equal_everywhere(ctx, ddp.state_dict())
    if ctx.rank == 1:  # its one step, in which rank 0 had no batch
        assert ddp.module[1].bias.grad.item() == pytest.approx(1 - 1 / ctx.world_size)


def join_with_a_sharded_optimizer(ctx):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    models = dp.DDP(ctx, mlp(ctx)), nn.parallel.DistributedDataParallel(mlp(ctx))
    for ddp in models:
        optimizer = ZeroRedundancyOptimizer(ddp.parameters(), torch.optim.SGD, ddp.process_group, lr=0.1)
        with Join([ddp, optimizer]):
            for step in range(ctx.rank + 1):
                optimizer.zero_grad()
                squares(ddp, batch(ctx, step)).backward()
                optimizer.step()
    assert_close(*(ddp.state_dict() for ddp in models))


@pytest.mark.long
@pytest.mark.parametrize("setup", ["shm-2", "shm-3"])
def test_join_with_a_sharded_optimizer(pools, setup):
    pools(setup)(join_with_a_sharded_optimizer)


def _compiled_autograd(ctx):
    ddp = dp.DDP(ctx, mlp(ctx))
    with torch._dynamo.config.patch(compiled_autograd=True), pytest.raises(ValueError, match="python_reducer"):
        torch.compile(lambda x: squares(ddp, x).backward(), backend="aot_eager")(batch(ctx))
    ddp.zero_grad()
    check_training(ctx, ddp, steps=1)


@pytest.mark.long
def test_compiled_autograd_is_refused(pools):
    pools("shm-2")(_compiled_autograd)


SCENARIOS = [
    new_members_follow_rank_0,
    a_change_on_one_rank_is_a_mismatch,
    a_step_that_one_rank_skips_is_a_mismatch,
    a_backward_around_the_wrapper_on_one_rank_is_a_mismatch,
    one_rank_retries_before_anything_was_sent,
    wrappers_share_parameters,
    a_module_is_free_once_its_wrapper_or_context_is_gone,
    a_parameter_is_a_plain_tensor,
    a_gradient_of_symbolic_zeros,
    what_cannot_be_averaged_is_refused,
    join_after_a_change,
]


@pytest.mark.parametrize("setup", ["shm-2", pytest.param("shm-3", marks=pytest.mark.long)])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_across_ranks(pools, setup, scenario):
    pools(setup)(scenario)
