"""Injecting faults into real ranks, and seeing what the others make of them."""

import contextlib
import logging
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest
import torch

import dualplane as dp
from dualplane.testing._processes import run_ranks

PROMPTLY = 15  # seconds: generous on a busy machine, and far below any timeout that could stand in for detection


def parametrize_at_once(names, cases):
    """Like `pytest.mark.parametrize`, but the cases run side by side: for jobs that mostly wait and use no fixture."""

    def decorate(test):
        def run_cases():
            failures = []

            def run(case):
                try:
                    test(*case) if isinstance(names, tuple) else test(case)
                except BaseException as error:
                    failures.append((case, error))

            threads = [threading.Thread(target=run, args=(case,), daemon=True) for case in cases]
            # `Process.start` polls every child, and of two threads that poll one at once, only one gets its exit code.
            with patch("multiprocessing.process._cleanup"):
                for thread in threads:
                    thread.start()
                for thread in threads:
                    thread.join()
            for case, error in failures:
                raise AssertionError(f"it failed with {names} = {case}") from error

        return run_cases

    return decorate


both_transports = pytest.mark.parametrize("shared_memory", [True, False], ids=["shm", "gloo"])
both_transports_at_once = parametrize_at_once("shared_memory", [True, False])

# Every call, made so that it needs `peer`.
CALLS = {
    "barrier": lambda ctx, peer, **how: ctx.barrier(**how),
    "broadcast": lambda ctx, peer, **how: ctx.broadcast(src=peer, **how),
    "broadcast in place": lambda ctx, peer, **how: ctx.broadcast(src=peer, out=torch.ones(2), **how),
    "all_gather": lambda ctx, peer, **how: ctx.all_gather("x", **how),
    "gather": lambda ctx, peer, **how: ctx.gather("x", dst=peer, **how),
    "scatter": lambda ctx, peer, **how: ctx.scatter(src=peer, **how),
    "all_to_all": lambda ctx, peer, **how: ctx.all_to_all([0] * ctx.world_size, **how),
    "all_reduce": lambda ctx, peer, **how: ctx.all_reduce(torch.ones(2), **how),
    "reduce": lambda ctx, peer, **how: ctx.reduce(1, dst=peer, **how),
    "reduce_scatter": lambda ctx, peer, **how: ctx.reduce_scatter([1] * ctx.world_size, **how),
    "split": lambda ctx, peer, **how: ctx.split(0, **how),
    "send": lambda ctx, peer, **how: ctx.send("x", dst=peer, **how),
    "recv": lambda ctx, peer, **how: ctx.recv(src=peer, **how),
    "async all_reduce": lambda ctx, peer, **how: ctx.all_reduce(1, async_op=True, **how).wait(),
    "async send": lambda ctx, peer, **how: ctx.send("x", dst=peer, async_op=True, **how).wait(),
    "async recv": lambda ctx, peer, **how: ctx.recv(src=peer, async_op=True, **how).wait(),
}


def my_rank():
    return int(os.environ["RANK"])


def play(fn, size, *args, **options):
    """Like `spawn`, but it returns every rank's outcome, whatever that is."""
    return run_ranks(_in_context, size, fn, args, options)


def _in_context(fn, args, options):
    with dp.CommContext(**options) as ctx:
        return fn(ctx, *args)


def results(outcomes):
    for outcome in outcomes:
        if outcome.error is not None:
            raise outcome.error
    assert not any(outcome.exitcode for outcome in outcomes), "a rank has crashed"
    return [outcome.result for outcome in outcomes]


def caught(call, *args, **kwargs):
    """The error that a call raises."""
    with pytest.raises(dp.DualplaneError) as info:
        call(*args, **kwargs)
    return info.value


def make_every_call(contexts, peer, **how):
    """Make all CALLS at once, each on a context of its own. Returns their errors by name."""
    with ThreadPoolExecutor(len(CALLS)) as pool:
        errors = pool.map(lambda ctx, call: caught(call, ctx, peer, **how), contexts, CALLS.values())
        return dict(zip(CALLS, errors, strict=True))


def assert_blames(error, kind, ranks, *texts):
    assert (type(error), getattr(error, "ranks", None)) == (kind, tuple(ranks)), error
    for text in texts:
        assert text in str(error)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)


def until_failed(ctx):
    """Stay out of the context's calls until it has heard of a fault."""
    until(lambda: repr(ctx).endswith("closed>"))


@contextlib.contextmanager
def logged():
    """Yields the list of what dualplane logs in the block."""
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("dualplane").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("dualplane").removeHandler(handler)
