"""What dp.DDP hands to State, so that a resumed or rolled-back run has the undisturbed one's bits."""

import collections
import contextlib
import copy
import random
import threading

import numpy as np
import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.testing import assert_close

import dualplane as dp
from dualplane.context import codec_of
from dualplane.ddp import load_comm_state, read_comm_state
from tests.support.models import batch, check_training, descend, gradients, mlp, squares
from tests.support.setups import Pool, Setup

TINY = 1e-4  # a bucket size, in MB, that gives the test models several buckets
STEPS = 8


@pytest.fixture(scope="module")
def ranks():
    with contextlib.closing(Pool(Setup("aaa", tiny=False))) as pool:
        yield pool


def stored(ctx, value):
    skeleton, tensors, _ = codec_of(ctx).split(value)
    return codec_of(ctx).join(skeleton, [tensor.clone() for tensor in tensors])


def commit(ctx, ddp):
    return stored(ctx, (ddp.state_dict(), read_comm_state(ddp.module)))


def restore(ctx, ddp, saved):
    weights, hidden = stored(ctx, saved)
    ddp.load_state_dict(weights)
    ddp.zero_grad()
    load_comm_state(ddp.module, hidden)


def train(ctx, ddp, steps):
    for step in steps:
        squares(ddp, batch(ctx, step, dtype=torch.float32)).backward()
        descend(ddp)
    return copy.deepcopy(ddp.state_dict())


def no_hook(ddp):
    pass


def power_sgd(ddp):
    state = powerSGD_hook.PowerSGDState(ddp.process_group, start_powerSGD_iter=2, min_compression_rate=1)
    ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)


class Residual:
    __slots__ = ("history", "value", "weight")


class Noisy:
    """The state of a hook that no library knows: nested, cyclic, partly made on first use, partly not state at all."""

    def __init__(self, group):
        self.group, self.lock, self.myself, self.shrink = group, threading.Lock(), self, lambda x: x / 2
        self.generators = random.Random(1), np.random.default_rng(2), torch.Generator().manual_seed(3)
        self.residuals = {}
        self.calls = np.zeros(1)


def noisy_hook(state, bucket):
    flat, first = bucket.buffer(), bucket.parameters()[0]
    if first not in state.residuals:
        made = state.residuals[first] = state.latest = Residual()
        made.value, made.weight, made.history = None, first, collections.deque(maxlen=2)
    residual = state.residuals[first]
    assert residual.weight is first and state.myself is state and state.latest in state.residuals.values()
    python, numpy, own = state.generators
    state.calls += 1
    residual.history.append(python.random() + numpy.random() + torch.rand((), generator=own).item())
    if residual.value is not None and residual.value.shape == flat.shape:
        flat += residual.value
    residual.value = state.shrink(flat)
    flat *= sum(residual.history) / state.calls.item()
    return state.group.allreduce(flat).get_future()


def noisy(ddp):
    state = Noisy(ddp.process_group)
    ddp.register_comm_hook(state, noisy_hook)
    return state


def same_bits(ctx, register):
    def build(seed):
        return dp.DDP(ctx, mlp(ctx, dtype=torch.float32, seed=seed), bucket_cap_mb=3 * TINY)

    ddp = build(0)
    commits = [commit(ctx, ddp)]  # from before the hook
    register(ddp)
    for step in range(STEPS):
        undisturbed = train(ctx, ddp, [step])
        commits.append(commit(ctx, ddp))
    for step in (4, 0, 1):
        for _ in range(ctx.rank):  # the step that the rollback cuts short
            squares(ddp, batch(ctx, dtype=torch.float32))
        restore(ctx, ddp, commits[step])
        early, late = build(1), build(2)
        register(early)
        restore(ctx, early, commits[step])
        restore(ctx, late, commits[step])
        restore(ctx, late, commit(ctx, late))
        register(late)
        for each in (ddp, early, late):
            assert_close(train(ctx, each, range(step, STEPS)), undisturbed, rtol=0, atol=0)
    return commits[-1][1] is not None


@pytest.mark.parametrize("register", [no_hook, power_sgd, noisy])
def test_a_resume_or_a_rollback_gives_the_undisturbed_bits(ranks, register):
    assert ranks(same_bits, register) == [register is not no_hook] * 3


def _in_place(ctx):
    ddp = dp.DDP(ctx, mlp(ctx, dtype=torch.float32))
    state = noisy(ddp)
    first = commit(ctx, ddp)
    train(ctx, ddp, range(2))
    saved, calls = commit(ctx, ddp), state.calls.item()
    held = [state.residuals, state.calls, state.lock, state.latest, state.latest.history, *state.generators]
    train(ctx, ddp, range(2))
    restore(ctx, ddp, saved)
    now = [state.residuals, state.calls, state.lock, state.latest, state.latest.history, *state.generators]
    assert list(map(id, now)) == list(map(id, held)) and state.calls == calls
    restore(ctx, ddp, first)
    assert not state.residuals and not hasattr(state, "latest")


def test_a_hooks_state_is_restored_in_place(ranks):
    ranks(_in_place)


def _resized(ctx):
    ddp = dp.DDP(ctx, mlp(ctx, dtype=torch.float32), bucket_cap_mb=3 * TINY)
    power_sgd(ddp)
    train(ctx, ddp, range(4))
    weights, hidden = ctx.broadcast(commit(ctx, ddp))
    with ctx.split(ctx.rank // 2) as part:
        ddp = dp.DDP(part, mlp(ctx, dtype=torch.float32))
        power_sgd(ddp)
        ddp.load_state_dict(weights)
        load_comm_state(ddp.module, hidden)
        trained = part.all_gather(train(part, ddp, range(2)))
        assert_close(trained[0], trained[-1], rtol=0, atol=0)
        assert ddp._comm_hooks[0][1].iter == 6


def test_a_hook_goes_on_at_another_size(ranks):
    ranks(_resized)


def _pending_gradients(ctx):
    for as_views in (False, True):
        options = {"bucket_cap_mb": TINY, "gradient_as_bucket_view": as_views}
        ddp = dp.DDP(ctx, mlp(ctx), **options)
        check_training(ctx, ddp, steps=2)
        with ddp.no_sync():
            squares(ddp, batch(ctx, 1)).backward()
        ddp.module[3].requires_grad_(False)
        saved, pending = commit(ctx, ddp), copy.deepcopy(gradients(ddp))
        squares(ddp, batch(ctx, 2)).backward()
        undisturbed = copy.deepcopy(gradients(ddp))

        new = mlp(ctx, seed=1)
        new[0].requires_grad_(False)
        new = dp.DDP(ctx, new, **options)
        new.requires_grad_().module[3].requires_grad_(False)
        for each in (ddp, new):
            restore(ctx, each, saved)
            for parameter, gradient in zip(each.parameters(), pending, strict=True):
                parameter.grad = gradient.clone()
            squares(each, batch(ctx, 2)).backward()
            assert_close(gradients(each), undisturbed, rtol=0, atol=0)


def test_restored_flags_and_pending_gradients(ranks):
    ranks(_pending_gradients)


def _run_with_state(ctx, module, form, directory=None, last=STEPS):
    """Train up to step `last`. With a directory, resume just before it, and roll it back once."""
    if form == "compiled":
        module = torch.compile(module, backend="eager")
        module.forward = module._orig_mod.forward  # torch's compiler refuses buckets this small

    def wrap():
        ddp = dp.DDP(ctx, module, bucket_cap_mb=3 * TINY)
        power_sgd(ddp)
        return ddp

    ddp = None if form == "wrapped later" else wrap()
    items = {"model": ddp if form == "wrapper" else module, "step": 0}
    state = dp.State(ctx, items, checkpoints=directory and dp.Checkpoints(directory))
    state.sync()
    assert state.step == (last - 1 if directory else 0)
    if ddp is None:
        state.commit()
        ddp = wrap()
    while state.step < last:
        if directory:
            train(ctx, ddp, [STEPS])
            state.rollback()
        train(ctx, ddp, [state.step])
        state.step += 1
        state.commit()
    return ddp


def _resumed_at_every_step(ctx, forms, directory, keeps_module=False):
    module = mlp(ctx, dtype=torch.float32)
    with ctx.split(0) as part:
        undisturbed = _run_with_state(part, copy.deepcopy(module), "wrapper", last=5)
    for last in range(1, 6):
        with ctx.split(0) as part:
            form = forms[last % len(forms)]
            resumed = _run_with_state(part, module if keeps_module else copy.deepcopy(module), form, directory, last)
    assert_close(list(resumed.parameters()), list(undisturbed.parameters()), rtol=0, atol=0)


@pytest.mark.parametrize(
    "forms",
    [
        ["wrapper", "wrapped later", "module"],
        *(pytest.param([form], marks=pytest.mark.long) for form in ("wrapper", "module", "wrapped later")),
        pytest.param(["compiled", "wrapper"], marks=pytest.mark.long),
    ],
    ids=", ".join,
)
def test_a_state_keeps_power_sgd_through_resumes_and_rollbacks(ranks, forms, tmp_path):
    ranks(_resumed_at_every_step, forms, tmp_path)


@pytest.mark.long
def test_the_wrapper_of_a_closed_context_does_not_take_the_hooks_state(ranks, tmp_path):
    ranks(_resumed_at_every_step, ["wrapped later"], tmp_path, True)
