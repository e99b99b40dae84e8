"""Mistakes, deaths and stalls under dp.DDP each end in the dualplane error that names the rank."""

from __future__ import annotations

import os
import signal
import time

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

import dualplane as dp
from dualplane.context import communicator_of
from dualplane.testing._processes import run_ranks
from tests.support.models import batch, check_training, mlp, squares

TINY = 1e-4  # a bucket size, in MB, that gives the test models several buckets


def _different_modules(ctx):
    def tie(model):
        model[3].bias = model[0].bias

    def transpose(model):
        model[3].weight = nn.Parameter(model[3].weight.detach().t())

    def reorder(model):
        model[0].weight = model[0]._parameters.pop("weight")

    changes = {
        r"rank 1:     parameter '5.weight' float64\[3, 8\]": lambda m: m.__setitem__(
            5, nn.Linear(8, 3).to(m[0].weight)
        ),
        r"rank 1:     parameter '3.weight' float32\[8, 8\]": lambda m: m[3].float(),
        r"rank 1:     parameter '0.weight' .* frozen": lambda m: m.requires_grad_(False),
        r"rank 1:     parameter '3.bias' tied to '0.bias'": tie,
        r"rank 1:     parameter '3.weight' .* strides \(1, 8\)": transpose,
        r"ranks 0, 2: parameter '0.weight'.*\n  rank 1:     parameter '0.bias'": reorder,
        r"ranks 0, 2: parameter '5.bias'.*\n  rank 1:     no more parameters": lambda m: setattr(m[5], "bias", None),
        r"rank 1:     parameter '6.weight' not initialised": lambda m: m.append(nn.LazyLinear(2)),
        r"rank 1:     buffer 'extra'": lambda m: m.register_buffer("extra", torch.zeros(1)),
    }
    for message, change in changes.items():
        model = mlp(ctx)
        if ctx.rank == 1:
            change(model)
        with pytest.raises(dp.MismatchError, match=message) as caught:
            dp.DDP(ctx, model)
        assert caught.value.ranks == (1,)
    with pytest.raises(dp.MismatchError, match="rank 2:     find_unused_parameters=True"):
        dp.DDP(ctx, mlp(ctx), find_unused_parameters=ctx.rank == 2)
    check_training(ctx, dp.DDP(ctx, mlp(ctx)))


def test_modules_that_differ_are_a_mismatch_that_names_the_parameter():
    dp.testing.spawn(_different_modules, 3)


def _bad_arguments(ctx):
    with pytest.raises(ValueError, match="a CommContext and then a module"):
        dp.DDP(mlp(ctx), ctx)
    with pytest.raises(ValueError, match="takes no `process_group`"):
        dp.DDP(ctx, mlp(ctx), process_group=ctx.data_group)
    with pytest.raises(RuntimeError, match="any parameter that requires a gradient"):
        dp.DDP(ctx, nn.Tanh())


def test_bad_arguments():
    dp.testing.spawn(_bad_arguments, 1)


def _skipped_backward(ctx):
    for hooked in (False, True):
        for warm_up in (0, 2):
            ddp = dp.DDP(ctx, mlp(ctx, norm=True), bucket_cap_mb=TINY)
            if hooked:
                ddp.register_comm_hook(ddp.process_group, fp16_compress_hook)
            check_training(ctx, ddp, steps=warm_up, rtol=0, atol=2e-3)
            loss = squares(ddp, batch(ctx))
            with pytest.raises(dp.MismatchError, match=r"DDP\(Sequential( #\d)?\) gradients") as caught:
                loss.backward() if ctx.rank != 1 else ctx.barrier()
            assert caught.value.ranks == (1,)
            ddp.zero_grad()
            check_training(ctx, ddp, rtol=0, atol=2e-3)


def test_a_skipped_backward_is_a_mismatch_and_the_next_step_works():
    dp.testing.spawn(_skipped_backward, 3)


def _construction(ctx, fail):
    fail()
    dp.DDP(ctx, mlp(ctx))


def _new_parameter(ctx, fail):
    ddp = dp.DDP(ctx, mlp(ctx))
    ddp.module[0] = mlp(ctx)[0]
    fail()
    ddp(batch(ctx))


def _buffers(ctx, fail):
    ddp = dp.DDP(ctx, mlp(ctx, norm=True))
    fail()
    ddp(batch(ctx))


def _between_buckets(ctx, fail, hook=None, **options):
    ddp = dp.DDP(ctx, mlp(ctx), bucket_cap_mb=TINY, **options)
    if hook:
        ddp.register_comm_hook(ddp.process_group, hook)
    check_training(ctx, ddp, steps=2, rtol=0, atol=2e-3)
    ddp.module[3].weight.register_hook(lambda _: fail())
    squares(ddp, batch(ctx)).backward()


def _find_unused(ctx, fail):
    _between_buckets(ctx, fail, find_unused_parameters=True)


def _hook(ctx, fail):
    _between_buckets(ctx, fail, fp16_compress_hook)


def _static_graph(ctx, fail):
    ddp = dp.DDP(ctx, mlp(ctx), static_graph=True)
    loss = squares(ddp, batch(ctx))
    fail()
    loss.backward()


def _join(ctx, fail):
    ddp = dp.DDP(ctx, mlp(ctx))
    with ddp.join():
        if ctx.rank == 1:
            squares(ddp, batch(ctx)).backward()
        fail()


def _be_impatient(ctx):
    """Shorten the timeout only from here on, so that a slow start cannot be taken for the stall."""
    communicator_of(ctx).executor._default_timeout = 0.5


def _with_a_fault(scenario, fault, released, shared_memory=True):
    def fail():
        if ctx.rank != 1:
            if fault == "stall":
                _be_impatient(ctx)
            return
        if fault == "raise":
            raise KeyError("the cause")
        while fault == "stall" and not released.exists():
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)

    with dp.CommContext(shared_memory=shared_memory) as ctx:
        try:
            scenario(ctx, fail)
        except dp.DualplaneError as error:
            return type(error), error.ranks
        finally:
            released.touch()


SCENARIOS = [_construction, _new_parameter, _buffers, _between_buckets, _find_unused, _hook, _static_graph, _join]


@pytest.mark.parametrize(
    ("scenario", "shared_memory"), [*((scenario, True) for scenario in SCENARIOS), (_between_buckets, False)]
)
@pytest.mark.parametrize(
    ("fault", "error"), [("kill", dp.PeerLostError), ("raise", dp.RemoteError), ("stall", dp.CommTimeoutError)]
)
def test_a_failed_peer_is_named(scenario, shared_memory, fault, error, tmp_path):
    survivor, _ = run_ranks(_with_a_fault, 2, scenario, fault, tmp_path / "released", shared_memory)
    assert (survivor.error, survivor.result) == (None, (error, (1,)))


def _twins(ctx):
    twins = [dp.DDP(ctx, nn.Linear(2, 2).to(ctx.device)) for _ in range(2)]
    x = torch.ones(2, device=ctx.device) * (ctx.rank + 1)
    with pytest.raises(dp.MismatchError, match=r"DDP\(Linear #2\) gradients"):
        twins[ctx.rank](x).sum().backward()


def test_ranks_that_step_different_twins_do_not_mix_their_gradients():
    dp.testing.spawn(_twins, 2)
