"""dp.DDP and dp.autograd on the GPU."""

import contextlib
import threading

import pytest
import torch

import dualplane as dp
from dualplane.testing._processes import run_ranks
from tests.autograd import test_collectives
from tests.ddp import test_buffers, test_changes, test_failures, test_module, test_resume
from tests.support.gpu import nccl
from tests.support.models import batch, check_training, mlp, squares
from tests.support.setups import SETUPS, Pool, simulated

pytestmark = pytest.mark.gpu

CHANGES = [
    test_changes.shares_weights_between_checkpoints,
    test_changes.uses_other_layers_on_each_rank,
    test_changes.retries_after_an_exception,
]
SCENARIOS = {
    "options": (test_module._options,),
    "accumulation": (test_module._accumulate,),
    "join": (test_module._joins, [1, 3]),
    "unused parameters": (test_module._unused,),
    "hooks": (test_module._hooks,),
    "sparse gradients": (test_module._odd_parameters,),
    "complex parameters": (test_module.complex_parameters,),
    "late and missing gradients": (test_changes.check_programs, CHANGES, test_changes.OPTIONS[2:3], [1]),
    "new parameters": (test_changes.new_members_follow_rank_0,),
    "a skipped step": (test_changes.a_step_that_one_rank_skips_is_a_mismatch, [{"bucket_cap_mb": test_module.TINY}]),
    "batch norm": (test_buffers._batch_norm,),
    "rotary encoder": (test_buffers.rotary_encoder,),
    "reassigned buffers": (test_buffers.reassigned_buffers,),
    "transposed tensors": (test_collectives.transposed_tensors,),
    "contrastive loss": (test_collectives._contrastive, False),
}


@pytest.fixture(scope="module")
def pair():
    with contextlib.closing(Pool(SETUPS["nccl-2"])) as pool:
        yield pool


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_on_nccl(pair, scenario):
    pair(*SCENARIOS[scenario])


def _mix_cpu_and_gpu_calls(ctx):
    threads, model = set(), dp.DDP(ctx, mlp(ctx))
    for step in range(5):
        xs = [torch.ones(3, device=place, requires_grad=True) for place in ("cpu", ctx.device) * 3]
        sums = [dp.autograd.all_reduce(ctx, x * (index + 1)) for index, x in enumerate(xs)]
        for total in sums:
            total.register_hook(
                lambda _: threads.add((threading.get_ident(), torch.autograd.is_multithreading_enabled()))
            )
        loss = sum(total.sum().to(ctx.device) for total in sums) + squares(model, batch(ctx, step))
        loss.backward()
        assert [x.grad.tolist() for x in xs] == [[2 * (index + 1)] * 3 for index in range(6)]
    assert threads == {(threading.get_ident(), False)}


def test_a_backward_with_cpu_and_gpu_calls_makes_them_in_one_order(pair):
    pair(_mix_cpu_and_gpu_calls)


def _open_and_close():
    with dp.CommContext():
        inside = torch.autograd.is_multithreading_enabled()
    return inside, torch.autograd.is_multithreading_enabled()


def test_autograd_has_its_threads_back_when_the_context_closes():
    assert run_ranks(_open_and_close, 1)[0].result == (False, True)


def _count_launches(ctx, scenario, *args):
    scenario(ctx, *args)
    return len(nccl.launches)


@simulated("it keeps the list of launches")
def test_a_skipped_backward_launches_nothing():
    assert len(set(dp.testing.spawn(_count_launches, 3, test_failures._skipped_backward))) == 1


def _launch_sizes_after_a_restore(ctx):
    def sizes(ddp):
        before = len(nccl.launches)
        squares(ddp, batch(ctx)).backward()
        return [nbytes for _, nbytes in nccl.launches[before:]]

    ddp, new = (dp.DDP(ctx, mlp(ctx), bucket_cap_mb=test_module.TINY) for _ in range(2))
    first = sizes(ddp)
    test_resume.restore(ctx, new, test_resume.commit(ctx, ddp))
    assert sizes(new) == sizes(ddp) != first


def _retry_on_one_rank(ctx):
    ddp = dp.DDP(ctx, mlp(ctx), bucket_cap_mb=test_module.TINY)
    check_training(ctx, ddp, steps=1)
    ddp._reducer._traffic._launch = lambda *_: None  # or the ranks would leave NCCL out of step
    if ctx.rank == 1:
        hook = ddp.module[3].weight.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            squares(ddp, batch(ctx)).backward()
        hook.remove()
    for _ in range(2):
        with pytest.raises(dp.MismatchError, match=r"after \d launches"):
            squares(ddp, batch(ctx)).backward()


def _hidden_state(ctx):
    _launch_sizes_after_a_restore(ctx)
    _retry_on_one_rank(ctx)


@simulated("it keeps the list of launches")
def test_three_ranks_resume_with_the_same_buckets_and_never_pair_different_ones():
    dp.testing.spawn(_hidden_state, 3)


def _join_without_nccl(ctx):
    test_module._uneven(ctx, [3, 2])
    return ctx.device.type, ctx.data_group is ctx.control_group


def test_gloo_as_the_data_backend():
    assert dp.testing.spawn(_join_without_nccl, 2, data_backend="gloo") == [("cuda", True)] * 2


def _straight(ctx):
    ddp = dp.DDP(ctx, mlp(ctx), bucket_cap_mb=test_module.TINY)
    check_training(ctx, ddp, steps=2)
    before, launches = ctx.stats(), len(nccl.launches)
    squares(ddp, batch(ctx)).backward()
    sizes = [nbytes for _, nbytes in nccl.launches[launches:]]
    assert len(sizes) > 2
    assert sum(sizes) == sum(parameter.nbytes for parameter in ddp.parameters())
    assert ctx.stats()["data"] == before["data"]
    assert ctx.stats()["control"]["calls"] == before["control"]["calls"] + 2


@simulated("it keeps the list of launches")
def test_gradients_go_straight_to_the_data_group(pair):
    pair(_straight)


def test_an_aborted_launch_raises_the_cause(tmp_path):
    scenario, released = test_failures._between_buckets, tmp_path / "released"
    survivor, _ = run_ranks(test_failures._with_a_fault, 2, scenario, "kill", released)
    assert (survivor.error, survivor.result) == (None, (dp.PeerLostError, (1,)))
