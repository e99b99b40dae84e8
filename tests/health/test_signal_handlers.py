"""A signal handler that raises in the middle of a call: its own exception comes out, and the peers hear of it."""

import contextlib
import functools
import signal
import sys
from pathlib import Path

import pytest
import torch

import dualplane as dp
from dualplane.codec import Codec, Placement, flatten
from dualplane.errors import ignoring, is_interruption
from dualplane.testing._processes import run_ranks
from dualplane.transport.router import Routers
from dualplane.world.host import Host
from tests.support.failures import assert_blames, both_transports, caught, my_rank, results, until_failed

PACKAGE = str(Path(dp.__file__).parent)


class Preempted(TimeoutError, ValueError):
    """Of the kinds that the library catches for reasons of its own."""


class WorkerDied(RuntimeError):
    """What a DataLoader's handler of SIGCHLD raises."""


def preempt(number, frame):
    raise Preempted


def _drop_arguments(number, frame):
    del number, frame
    raise Preempted


def _uninstall(*arguments):
    signal.signal(arguments[0], signal.SIG_IGN)
    raise Preempted


class _Handler:
    def __call__(self, number, frame):
        del number, frame
        raise Preempted


@contextlib.contextmanager
def handling(handler):
    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, previous)


def ring(*_):
    signal.raise_signal(signal.SIGUSR1)


@pytest.mark.parametrize(
    "handler",
    [preempt, _drop_arguments, _uninstall, _Handler(), _Handler().__call__, functools.partial(_drop_arguments)],
    ids=["function", "no arguments left", "uninstalled", "object", "method", "partial"],
)
def test_every_form_of_handler_is_recognised(handler):
    with handling(handler):
        with pytest.raises(Preempted) as info:
            ring()
        assert is_interruption(info.value)


def test_an_error_of_a_call_that_a_handler_makes_is_wrapped_as_ever():
    class Broken:
        def __reduce__(self):
            raise Preempted

    codec = Codec(Placement(torch.device("cpu")), allow_pickle=True)
    with handling(lambda *_: codec.split(Broken())), pytest.raises(dp.EncodeError):
        ring()


def test_a_handler_can_ignore_its_own_errors():
    ignored = []

    def handler(number, frame):
        with ignoring(ValueError):
            int("seven")
        ignored.append(True)

    with handling(handler):
        ring()
    assert ignored


@contextlib.contextmanager
def signal_at(position):
    """Have the signal arrive as the library makes its call number `position`. Yields a list that says if it did."""
    arrived = []
    calls = iter(range(sys.maxsize))

    def count(frame, event, _):
        caller = frame.f_back if event == "call" else frame
        is_ours = event in ("call", "c_return") and caller.f_code.co_filename.startswith(PACKAGE)
        is_finalizer = frame.f_code.co_name in ("<genexpr>", "remove", "_remove")  # Python drops what those raise
        if is_ours and not is_finalizer and next(calls) == position:
            arrived.append(True)
            ring()

    sys.setprofile(count)
    try:
        yield arrived
    finally:
        sys.setprofile(None)


class _Pickled:
    def __init__(self):
        self.tensor = torch.ones(1)


def _interrupt_the_codec_everywhere():
    codec = Codec(Placement(torch.device("cpu")), allow_pickle=True)
    value = {"a": [torch.ones(2), {1, 2}], "b": _Pickled()}

    def use_codec():
        skeleton, tensors, _ = codec.split(value)
        codec.specs(skeleton)
        codec.outline(skeleton)
        codec.match(skeleton, value)
        codec.join(skeleton, tensors)
        flatten(value)

    with handling(preempt):
        for position in range(sys.maxsize):
            with contextlib.suppress(Preempted), signal_at(position) as arrived:
                use_codec()
                break
    assert not arrived, "the exception was swallowed"
    return position


def test_the_codec_lets_it_out_wherever_it_arrives():
    assert results(run_ranks(_interrupt_the_codec_everywhere, 1))[0] > 100


class _Ringing:
    """A value that brings the signal on while it is encoded or decoded."""


def _interrupt_coding(shared_memory):
    seen = []
    signal.signal(signal.SIGUSR1, preempt)
    for side in ("encode", "decode"):
        dp.register_type(_Ringing, ring if side == "encode" else lambda _: 0, ring)
        with dp.CommContext(shared_memory=shared_memory) as ctx:
            src = 0 if side == "encode" else 1
            if ctx.rank == 0:
                with pytest.raises(Preempted):
                    ctx.broadcast(_Ringing(), src=src)
                until_failed(ctx)
            else:
                seen.append(caught(lambda: (ctx.broadcast(_Ringing(), src=src), ctx.barrier())))  # noqa: B023
    return seen


@both_transports
def test_peers_hear_of_it_even_if_the_program_catches_it(shared_memory):
    _, errors = results(run_ranks(_interrupt_coding, 2, shared_memory))
    assert len(errors) == 2
    for error in errors:
        assert_blames(error, dp.RemoteError, [0], "Preempted")


def _make_calls(ctx):
    ctx.all_reduce({"a": torch.ones(2), "b": 1})
    ctx.all_gather(torch.ones(2), async_op=True).wait()
    ctx.send([torch.ones(2)], dst=1) if ctx.rank == 0 else ctx.recv(src=0)


def _interrupt_everywhere(shared_memory, kind, stride):
    def handler(number, frame):
        raise kind

    signal.signal(signal.SIGUSR1, handler)
    for position in range(0, sys.maxsize, stride):
        with contextlib.suppress(kind, dp.RemoteError), dp.CommContext(shared_memory=shared_memory) as ctx:
            with signal_at(position if my_rank() == 0 else -1) as arrived:
                _make_calls(ctx)
            assert not arrived, "the exception was swallowed"
            ctx.barrier()
            return position


@pytest.mark.long
@pytest.mark.parametrize(("shared_memory", "kind"), [(True, Preempted), (False, WorkerDied)], ids=["shm", "gloo"])
def test_calls_let_it_out_wherever_it_arrives(shared_memory, kind):
    assert min(results(run_ranks(_interrupt_everywhere, 2, shared_memory, kind, 5))) > 100


def _interrupt_opening(owner, step):
    signal.signal(signal.SIGUSR1, preempt)
    if my_rank() == 1:
        return caught(lambda: dp.CommContext().barrier())
    setattr(owner, step, ring)
    with pytest.raises(Preempted):
        dp.CommContext()


@pytest.mark.parametrize(("owner", "step"), [(Host, "attach"), (Routers, "for_collectives")])
def test_opening_a_context_lets_it_out(owner, step):
    assert_blames(results(run_ranks(_interrupt_opening, 2, owner, step))[1], dp.RemoteError, [0], "Preempted")
