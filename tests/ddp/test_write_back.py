"""dp.DDP when it sums CPU gradients where they lie, which thresholds are shrunk to make it do."""

import copy
import functools
import inspect

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dualplane as dp
from dualplane.config import SIZES
from dualplane.ddp import traffic
from tests.ddp import test_module
from tests.support.models import batch, check_equal_everywhere, check_training, descend, gradients, mlp, squares
from tests.support.setups import SETUPS, Pool

TINY = test_module.TINY


@pytest.fixture(scope="module", params=["shm-pair", "gloo-2", "three-levels"])
def ranks(request):
    pool = Pool(SETUPS[request.param])
    yield lambda scenario, *args: [pool(_with_write_back, overlap, scenario, *args) for overlap in (False, True)]
    pool.close()


def _with_write_back(ctx, overlap, scenario, *args):
    SIZES.write_back, traffic._overlap_pays = 0, lambda ctx: overlap
    scenario(ctx, *args)


def writes_back(ddp):
    return ddp._reducer._layout.buckets[-1].is_large


def warm(ctx, module, **options):
    """A DDP past the step that lays out its buckets."""
    ddp = dp.DDP(ctx, module, **options)
    check_training(ctx, ddp, steps=2)
    assert writes_back(ddp)
    return ddp


class Layouts(nn.Module):
    """Parameters that lie in a bucket in each way: in order, transposed, channels_last, with gaps, empty and tied."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        options = {"dtype": torch.float64}
        self.first, self.second = nn.Linear(4, 40, **options), nn.Linear(40, 4, **options)
        self.turned = nn.Parameter(torch.randn(40, 40, **options).t() / 6)
        self.gappy = nn.Parameter(torch.randn(40, 80, **options)[:, ::2].div_(6))
        self.conv = nn.Conv2d(2, 10, (1, 2), **options).to(memory_format=torch.channels_last)
        self.nothing = nn.Parameter(torch.empty(0, **options))
        self.table = nn.Embedding(4, 4, **options)

    def forward(self, x):
        hidden = (self.first(x) @ self.turned @ self.gappy @ self.turned).tanh() + self.nothing.sum()
        return self.conv((self.second(hidden) * self.table(x.argmax(1))).view(-1, 2, 1, 2))


def _layouts(ctx):
    is_known = "batched_grad_copy" in inspect.signature(nn.parallel.DistributedDataParallel).parameters
    for options in ({"batched_grad_copy": True} if is_known else {}, {"bucket_cap_mb": TINY}, {"bucket_cap_mb": 0.01}):
        ddp = warm(ctx, Layouts(), **options)
        check_training(ctx, ddp, steps=1)
        check_equal_everywhere(ctx, ddp.state_dict())


@pytest.mark.filterwarnings("ignore:Grad strides do not match")
def test_gradients_of_every_layout_equal_one_process(ranks):
    ranks(_layouts)


def _same_bits(ctx):
    def train(dtype, threshold):
        SIZES.write_back = threshold
        ddp = dp.DDP(ctx, Layouts().to(dtype), bucket_cap_mb=0.004)
        for step in range(3):
            squares(ddp, batch(ctx, step, dtype=dtype)).backward()
            descend(ddp)
        assert writes_back(ddp) == (not threshold)
        return ddp.state_dict()

    for dtype in (torch.float32, torch.bfloat16):
        assert_close(train(dtype, 0), train(dtype, 1 << 30), rtol=0, atol=0)


def test_the_bits_are_those_of_a_bucket(ranks):
    ranks(_same_bits)


def _assigned_gradients(ctx):
    """Each rank has them in another form, so some sum them where they lie while others copy them."""
    module = nn.ParameterList(torch.zeros(30, 20) for _ in range(5))
    ddp = dp.DDP(ctx, module)

    def local(rank):
        return torch.randn(30, 20, generator=torch.Generator().manual_seed(rank)).mul_(5).sinh_().add_(3e38 * eye)

    eye = torch.eye(30, 20)  # a sum before the scaling would overflow there
    expected = functools.reduce(torch.add, [local(rank) * (1 / ctx.world_size) for rank in range(ctx.world_size)])
    for step in range(3):
        mine = local(ctx.rank)
        forms = [mine.clone(), mine.t().contiguous().t(), torch._neg_view(-mine)]
        ddp.zero_grad()
        module[1].grad = forms[(ctx.rank + step) % 3]
        module[2].grad = mine.clone()
        module[3].grad = mine.clone() if ctx.rank else module[2].grad.view(30, 20)
        module[4].grad = mine.clone() if ctx.rank else mine.to_sparse()
        (module[0] * mine).sum().backward()
        exactly = {"rtol": 0, "atol": 0} if traffic.communicator_of(ctx).world.topology.is_flat else {}
        assert_close([parameter.grad for parameter in module], [expected] * 5, **exactly)
    assert writes_back(ddp)


def test_gradients_that_are_strided_sparse_or_share_memory_on_some_ranks(ranks):
    ranks(_assigned_gradients)


class _AddThroughNumpy(torch.autograd.Function):
    """Its gradients are two storages over the same bytes."""

    @staticmethod
    def forward(ctx, a, b):
        return a + b

    @staticmethod
    def backward(ctx, gradient):
        return torch.from_numpy(gradient.numpy()), torch.from_numpy(gradient.numpy())


class Shifted(nn.Module):
    """The gradient of its shift lies in memory that the backward of its input has still to read."""

    def __init__(self, through_numpy):
        super().__init__()
        torch.manual_seed(0)
        self.shift, self.through_numpy = nn.Parameter(torch.randn(3, 200, dtype=torch.float64)), through_numpy

    def forward(self, x):
        return _AddThroughNumpy.apply(x, self.shift) if self.through_numpy else x + self.shift.view(600).view(3, 200)


def _shared_memory(ctx):
    for through_numpy in (False, True):
        ddp = dp.DDP(ctx, Shifted(through_numpy))
        for step in range(3):
            ours, alone = (batch(ctx, step).repeat(1, 50).requires_grad_() for _ in range(2))
            squares(copy.deepcopy(ddp.module), alone.tanh()).backward()
            squares(ddp, ours.tanh()).backward()
            assert_close(ours.grad, alone.grad)
            check_equal_everywhere(ctx, gradients(ddp))
            descend(ddp)
        assert writes_back(ddp)


def test_a_gradient_is_not_overwritten_while_backward_needs_its_memory(ranks):
    ranks(_shared_memory)


def _kept_gradients(ctx):
    ddp = warm(ctx, mlp(ctx), bucket_cap_mb=TINY)
    alone, parameters = copy.deepcopy(ddp.module), list(ddp.parameters())

    def step(number):
        (sum(squares(alone, batch(ctx, number, rank)) for rank in range(ctx.world_size)) / ctx.world_size).backward()
        squares(ddp, batch(ctx, number)).backward()
        assert_close(gradients(ddp), gradients(alone))

    step(0)
    earlier, expected = [parameter.grad for parameter in parameters], copy.deepcopy(gradients(alone))
    ddp.zero_grad(), alone.zero_grad()
    step(1)
    assert_close(earlier, expected)

    kept = [parameter.grad for parameter in parameters]
    step(2)
    assert all(parameter.grad is gradient for parameter, gradient in zip(parameters, kept, strict=True))

    flat = torch.zeros(sum(map(torch.numel, parameters)), dtype=torch.float64)
    for parameter, part in zip(parameters, flat.split(list(map(torch.numel, parameters))), strict=True):
        parameter.grad = part.view_as(parameter)
    alone.zero_grad()
    step(3)
    assert_close(flat, nn.utils.parameters_to_vector(gradients(alone)))


def test_gradients_stay_the_users_own_tensors(ranks):
    ranks(_kept_gradients)


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return None


def _late_changes(ctx):
    ddp = warm(ctx, mlp(ctx), bucket_cap_mb=TINY)
    alone = copy.deepcopy(ddp.module)
    (squares(alone, batch(ctx, rank=0)) / ctx.world_size).backward()
    loss = squares(ddp, batch(ctx))
    (_NoGradient.apply(loss) if ctx.rank else loss).backward()
    assert_close(gradients(ddp), gradients(alone))
    ddp.zero_grad()

    ddp.register_comm_hook(ddp.process_group, default_hooks.fp16_compress_hook)
    check_training(ctx, ddp, rtol=0, atol=2e-3)
    check_equal_everywhere(ctx, ddp.state_dict())


def test_a_rank_with_no_gradients_and_a_hook_that_comes_late(ranks):
    ranks(_late_changes)


def _hook_that_clips(ctx):
    """As with torch's class, what it does to gradients that are already in their buckets is lost."""
    ddp = warm(ctx, mlp(ctx), bucket_cap_mb=TINY)
    head = ddp.module[-1].weight

    def clip(_):
        head.grad.mul_(ctx.rank + 2)

    ddp.module[0].weight.register_post_accumulate_grad_hook(clip)
    check_training(ctx, ddp)


def test_a_hook_that_writes_other_gradients_leaves_the_ranks_equal(ranks):
    ranks(_hook_that_clips)


def _twice_in_one_backward(ctx):
    def loss(model, x, rank):
        inputs = (x.clone().requires_grad_(), (2 * x).requires_grad_())
        return sum(checkpoint(model, each, use_reentrant=True).square().mean() for each in inputs)

    check_training(ctx, warm(ctx, mlp(ctx), bucket_cap_mb=TINY), loss)


def test_the_whole_model_runs_twice_in_one_backward(ranks):
    ranks(_twice_in_one_backward)


def _skipped_backward(ctx):
    ddp = warm(ctx, mlp(ctx), bucket_cap_mb=TINY)
    loss = squares(ddp, batch(ctx))
    with pytest.raises(dp.MismatchError, match="gradients"):
        ctx.barrier() if ctx.rank else loss.backward()
    ddp.zero_grad()
    check_training(ctx, ddp)


def test_training_goes_on_after_a_skipped_backward(ranks):
    ranks(_skipped_backward)


def _torchs_options(ctx):
    test_module._options(ctx)
    test_module._uneven(ctx, [4, 1, 3, 0])
    if ctx.world_size == 2:
        for scenario in (
            test_module._accumulate,
            test_module._unused,
            test_module._inside_backward,
            test_module._odd_parameters,
        ):
            scenario(ctx)


def test_torchs_options_join_and_checkpointing(ranks):
    ranks(_torchs_options)


def _buckets(ctx):
    traffic._overlap_pays = lambda ctx: ctx.rank == 1
    wide = nn.Sequential(nn.Linear(4, 400), *(nn.Linear(400, 400) for _ in range(3))).double()
    ddp = warm(ctx, wide)
    check_training(ctx, ddp, steps=1)
    return len(ddp._reducer.plan)


def test_rank_0_merges_the_buckets_if_nothing_can_overlap():
    assert dp.testing.spawn(_buckets, 2, device="cpu") == [1, 1]
