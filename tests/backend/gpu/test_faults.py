"""A mismatch, a death or a stall behind a launch raises on every rank, and no rank goes on with garbage."""

import contextlib
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import dualplane as dp
from dualplane.testing._processes import run_ranks
from tests.support.backend import job, next_line
from tests.support.failures import PROMPTLY, assert_blames, caught, die, parametrize_at_once, results, until
from tests.support.gpu import is_real, own_gpu, short_timeout
from tests.support.setups import simulated

pytestmark = pytest.mark.gpu
mostly_waiting = pytest.mark.parametrize if is_real() else parametrize_at_once  # a stuck kernel keeps a real GPU busy


def connect(mismatch="hangs"):
    """A tensor on this rank's GPU, once NCCL has carried a collective, and a message from rank 0 to rank 1."""
    os.environ["SIMULATED_NCCL_MISMATCH"] = mismatch
    dist.all_reduce(x := torch.ones(6, device=own_gpu()))
    if dist.get_rank() < 2:
        (dist.recv if dist.get_rank() else dist.send)(x, 1 - dist.get_rank())
    dist.barrier()
    return x


def error_behind(launch, x):
    """The error of a script that makes a call and reads its result, with no further call, and how long it took."""

    def go_on():
        launch()
        x.sum().item()
        until(lambda: False, PROMPTLY)  # A real NCCL may finish a mismatch, and a CPU's call is no call on it.

    began = time.monotonic()
    return caught(go_on), time.monotonic() - began


# What the odd rank does, what the others do, and words of the error.
MISMATCHES = {
    "size": (lambda x: dist.all_reduce(x[:4]), dist.all_reduce, "all_reduce(4 x float32, op=SUM) on NCCL"),
    "root": (lambda x: dist.broadcast(x, 1), lambda x: dist.broadcast(x, 0), "root=1"),
    "device": (lambda x: dist.all_reduce(x.cpu()), dist.all_reduce, "all_reduce(6 x float32, op=SUM)   "),
    "refused": (lambda x: dist.all_reduce(x, dist.ReduceOp.BOR), dist.all_reduce, "BOR is not defined"),
    "parts": (
        lambda x: dist.all_to_all_single(x[:5], x + 1, [1, 2, 2], [2, 2, 2]),
        lambda x: dist.all_to_all_single(x, x + 1),
        "rank 0 sends it 2 elements, but it expects 1",
    ),
}


def _disagree(rank, name):
    x = connect()
    odd, usual, _ = MISMATCHES[name]
    for _ in range(3):
        dist.all_reduce(x)
    error, seconds = error_behind(lambda: (odd if rank == 1 else usual)(x), x)
    torch.cuda.synchronize()
    time.sleep(1)  # and it is not raised a second time, unasked
    return error, seconds, caught(dist.barrier)


@mostly_waiting("name", MISMATCHES)
def test_a_mismatch_raises_on_every_rank(name):
    for error, seconds, later in results(job(_disagree, 3, name)):
        assert_blames(error, dp.MismatchError, [1], MISMATCHES[name][2], "at test_faults.py:")
        assert isinstance(later, dp.MismatchError)
        assert seconds < PROMPTLY


RECEIVES = {
    "size": (lambda x: dist.recv(x[:4], 0), "receives 4 x float32 on NCCL at test_faults.py:"),
    "on the CPU": (lambda x: dist.recv(x.cpu(), 0), "a GPU tensor at both ends"),
    "any source": (dist.recv, "needs a src"),
}


def _receive_wrongly(rank, name):
    x = connect()
    return error_behind(lambda: RECEIVES[name][0](x) if rank else dist.send(x, 1), x)[0]


@mostly_waiting("name", RECEIVES)
def test_a_message_that_does_not_fit_its_receive_raises_on_both(name):
    for error in results(job(_receive_wrongly, 2, name)):
        assert isinstance(error, dp.MismatchError) and 1 in error.ranks
        assert "rank 0 sends 6 x float32 on NCCL" in str(error) and RECEIVES[name][1] in str(error)


def _read_after(launch, x):
    """The error, which must come before the script has seen a number."""
    seen = []
    with pytest.raises(dp.DualplaneError) as info:
        launch()
        seen.append(x.sum().item())
    assert seen == []
    return info.value


def _lose_a_peer(rank, how):
    x = connect()
    if rank == 1:
        time.sleep(0.3)
        return die() if how == "death" else None if how == "exit" else time.sleep(short_timeout() + 3)

    line = next_line()
    error = _read_after(lambda: dist.all_reduce(x), x)
    return error, line


@pytest.mark.long
@mostly_waiting("how", ["death", "exit", "stall"])
def test_a_script_that_waits_for_the_gpu_never_sees_what_an_abort_leaves(how):
    first, lost, last = job(_lose_a_peer, 3, how, timeout=short_timeout() if how == "stall" else 60)
    for error, line in results([first, last]):
        if how == "stall":
            assert_blames(
                error, dp.CommTimeoutError, [1], f"all_reduce(6 x float32, op=SUM) on NCCL at {line}", "sleep"
            )
        else:
            assert isinstance(error, dp.PeerLostError) and "rank 1" in str(error)
    assert lost.exitcode == (-signal.SIGKILL if how == "death" else 0)


def _disagree_in_a_subgroup(rank):
    """Rank 2 is in no group that fails, but its call is stuck behind one."""
    x = connect()
    pair = dist.new_group([0, 1])
    if rank < 2:
        dist.all_reduce(x, group=pair)

    def launch():
        if rank < 2:
            dist.all_reduce(x[: 4 + rank], group=pair)
        dist.all_reduce(x)

    return _read_after(launch, x)


@simulated("a real NCCL may finish a mismatch")
def test_a_fault_releases_the_other_groups():
    for error in results(job(_disagree_in_a_subgroup, 3)):
        assert isinstance(error, dp.MismatchError) and "5 x float32" in str(error)


def _never_come(rank, call):
    x = torch.ones(2, device=own_gpu())
    if rank == 1:
        time.sleep(0.3)
        die()
    return caught(dist.all_reduce, x) if call == "all_reduce" else caught(dist.send, x, 1)


@parametrize_at_once("call", ["all_reduce", "send"])
def test_a_death_ends_the_wait_to_connect(call):
    assert_blames(*results(job(_never_come, 2, call)[:1]), dp.PeerLostError, [1], "died")


def _never_send(rank, has_connected):
    x = connect() if has_connected else torch.ones(6, device=own_gpu())
    if rank == 0:
        return time.sleep(short_timeout() + 3)
    return _read_after(lambda: dist.recv(x, 0), x)


@pytest.mark.long
@mostly_waiting("has_connected", [False, True])
def test_a_send_that_never_comes_is_a_timeout_that_names_its_rank(has_connected):
    outcomes = job(_never_send, 2, has_connected, timeout=short_timeout())
    assert_blames(*results(outcomes[1:]), dp.CommTimeoutError, [0], "at test_faults.py:", "sleep")


def _end_on_a_mismatch():
    import dualplane.backend  # noqa: F401

    dist.init_process_group("dualplane")
    x = connect("corrupts")
    dist.all_reduce(x, dist.ReduceOp.PRODUCT if dist.get_rank() else dist.ReduceOp.SUM)


def test_a_script_whose_last_call_is_a_mismatch_does_not_exit_with_0():
    for outcome in run_ranks(_end_on_a_mismatch, 2):
        assert outcome.exitcode == 1 or isinstance(outcome.error, dp.MismatchError)


def _commit_a_mismatch(rank, directory, call):
    x = connect("corrupts").zero_()
    with contextlib.suppress(dp.DualplaneError), dp.CommContext() as ctx:
        state = dp.State(ctx, {"x": dp.PerRank(x), "step": 0}, checkpoints=dp.Checkpoints(directory, every=1))
        state.sync()
        state.save()
        state.step = 1
        if call == "all_reduce":
            dist.all_reduce(x, dist.ReduceOp.PRODUCT if rank else dist.ReduceOp.SUM)
        else:
            dist.recv(x.view(torch.int32), 0) if rank else dist.send(x, 1)
        state.commit()
        state.save()
        return "saved"
    return "raised"


@pytest.mark.parametrize("call", ["all_reduce", "recv"])
def test_no_commit_holds_the_result_of_a_mismatch(tmp_path, call):
    assert results(job(_commit_a_mismatch, 2, tmp_path, call)) == ["raised"] * 2
    assert dp.load_checkpoint(tmp_path)["step"] == 0
