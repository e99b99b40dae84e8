"""dp.DDP and dp.autograd on the device plane, with the strict stand-in for NCCL, and with NCCL itself."""

from __future__ import annotations

import contextlib

import pytest

import dualplane as dp
from dualplane.ddp._gradients import Gradients
from dualplane.testing._processes import run_ranks
from tests import test_autograd, test_ddp, test_ddp_buffers, test_ddp_failures
from tests.support import fake_device, strict_nccl
from tests.support.models import batch, check_training, mlp, squares
from tests.support.setups import SETUPS, Pool, on

OPTIONS = {
    "join": (test_ddp._joins, [1, 3]),
    "unused parameters": (test_ddp._unused,),
    "hooks": (test_ddp._hooks,),
    "sparse gradients": (test_ddp._odd_parameters,),
}


def install():
    """The reducer makes its buckets in C++, where the fake device is the CPU, so they are moved to it on arrival."""
    strict_nccl.install()
    all_reduce, run_hook = Gradients.all_reduce, Gradients.run_hook

    def on_device(self, tensor, *args):
        fake_device._mark(tensor)
        return all_reduce(self, tensor, *args)

    def hook_on_device(self, hook, bucket):
        fake_device._mark(bucket.buffer())
        return run_hook(self, hook, bucket)

    Gradients.all_reduce, Gradients.run_hook = on_device, hook_on_device


def _on_the_stand_in(scenario, args, data_backend):
    install()
    with dp.CommContext(data_backend=data_backend) as ctx:
        scenario(ctx, *args)
    return len(strict_nccl.launches)


def run(scenario, world_size, *args, data_backend="nccl"):
    """Returns how often each rank launched NCCL."""
    outcomes = run_ranks(_on_the_stand_in, world_size, scenario, args, data_backend)
    for outcome in outcomes:
        if outcome.error is not None and not isinstance(outcome.error, dp.RemoteError):
            raise outcome.error
    return [outcome.result for outcome in outcomes]


@pytest.mark.parametrize(
    "scenario",
    [
        test_ddp_buffers.rotary_encoder,
        test_ddp.complex_parameters,
        test_ddp_buffers.reassigned_buffers,
        test_autograd.transposed_tensors,
    ],
)
def test_on_nccl(scenario):
    assert min(run(scenario, 2)) > 0


@on("strict-2", "nccl-2")
@pytest.mark.parametrize("option", OPTIONS)
def test_torchs_options(setup, option):
    scenario, *args = OPTIONS[option]
    if setup == "strict-2":
        assert min(run(scenario, 2, *args)) > 0
    else:
        with contextlib.closing(Pool(SETUPS[setup])) as ranks:
            ranks(scenario, *args)


def test_a_skipped_backward_launches_nothing():
    assert len(set(run(test_ddp_failures._skipped_backward, 3))) == 1


def test_gloo_as_the_data_backend():
    assert run(test_ddp._uneven, 2, [3, 2], data_backend="gloo") == [0, 0]


def _straight(ctx):
    ddp = dp.DDP(ctx, mlp(ctx), bucket_cap_mb=test_ddp.TINY)
    check_training(ctx, ddp, steps=2)
    before, launches = ctx.stats(), len(strict_nccl.launches)
    squares(ddp, batch(ctx)).backward()
    sizes = [nbytes for _, nbytes in strict_nccl.launches[launches:]]
    assert len(sizes) > 2
    assert sum(sizes) == sum(parameter.nbytes for parameter in ddp.parameters())
    assert ctx.stats()["data"] == before["data"]
    assert ctx.stats()["control"]["calls"] == before["control"]["calls"] + 2


def test_gradients_go_straight_to_the_data_group():
    run(_straight, 2)


def _with_a_fault(*args):
    install()
    return test_ddp_failures._with_a_fault(*args)


def test_an_aborted_launch_raises_the_cause(tmp_path):
    survivor, _ = run_ranks(_with_a_fault, 2, test_ddp_failures._between_buckets, "kill", tmp_path / "released")
    assert (survivor.error, survivor.result) == (None, (dp.PeerLostError, (1,)))
