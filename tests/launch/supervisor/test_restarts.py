"""Workers that die, raise or stall are replaced, until that stops helping."""

import ctypes
import os
import resource
import signal
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist

import dualplane as dp
from dualplane.launch.common import linux
from dualplane.system import lifetime
from dualplane.testing._processes import run_ranks
from tests.launch.support import skip_warm_imports, supervise
from tests.support.hosts import Network

pytestmark = pytest.mark.long

IMPORTED_BY = os.getpid()
CALLS = []


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def crash(*_):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def fail(*_):
    raise ValueError("bad batch\nwith more to say")


def die_with_children(journal):
    batches = iter(torch.utils.data.DataLoader(range(100), num_workers=1, collate_fn=own_pid))
    journal.write(pid=next(batches))
    journal.write(pid=subprocess.Popen(["sleep", "100"]).pid)
    journal.write(pid=subprocess.Popen(["sleep", "100"], start_new_session=True).pid)
    die()


def own_pid(_):
    return os.getpid()


def fail_late(_):
    time.sleep(0.3)
    raise OSError("after the others have returned")


# What rank 1 does, what the others do meanwhile, and the cause that the next attempt is given.
FAULTS = [
    (die, dp.CommContext.barrier, "rank 1 was killed by SIGKILL"),
    (fail, dp.CommContext.barrier, "rank 1 raised ValueError: bad batch"),
    (lambda _: sys.exit(3), dp.CommContext.barrier, "rank 1 exited with code 3"),
    (lambda _: os._exit(4), lambda _: dist.all_reduce(torch.ones(1)), "rank 1 exited with code 4"),
    (crash, lambda ctx: dist.recv(torch.ones(1), 2 - ctx.rank), "rank 1 was killed by SIGSEGV"),
    (fail, lambda _: ctypes.PyDLL(None).sleep(100), "rank 1 raised ValueError: bad batch"),  # holds the GIL
    (die_with_children, lambda _: time.sleep(100), "rank 1 was killed by SIGKILL"),
    (fail_late, lambda _: None, "rank 1 raised OSError: after the others have returned"),
    (lambda _: time.sleep(100), lambda ctx: ctx.barrier(timeout=0.3), "rank 1 stalled: "),
]


def parade(ctx, journal):
    attempt = journal.begin(ctx)
    CALLS.append(attempt)
    if attempt < len(FAULTS):
        fault, meanwhile, _ = FAULTS[attempt]
        return fault(journal) if ctx.rank == 1 else meanwhile(ctx)
    is_warm = os.getpid() != IMPORTED_BY
    return ctx.rank, ctx.all_reduce(1), CALLS, is_warm


def test_every_kind_of_fault_in_quick_succession(journal):
    outcomes = supervise(parade, 3, journal, max_retries=len(FAULTS))
    for rank, outcome in enumerate(outcomes):
        assert outcome.error is None
        assert outcome.result == (rank, 3, [len(FAULTS)], True)
        first, *causes = [entry["cause"] for entry in journal.read(rank=rank)]
        assert first is None
        for cause, (_, _, expected) in zip(causes, FAULTS, strict=True):
            assert cause.startswith(expected) and "\n" not in cause
    assert journal.survivors() == []


def stop_then_lose_helpers(ctx, journal):
    attempt, subreaper = journal.begin(ctx), os.getppid()
    if attempt == 0:
        os.kill(os.getpid(), signal.SIGSTOP)
    elif attempt == 1:
        os.kill(IMPORTED_BY, signal.SIGKILL)
        die()
    elif attempt == 2:
        journal.write(pid=subprocess.Popen(["sleep", "100"]).pid)
        os.kill(subreaper, signal.SIGKILL)
        time.sleep(100)
    return attempt


def test_a_world_of_one_outlives_a_stop_and_the_loss_of_its_fork_server_and_subreaper(journal):
    [outcome] = supervise(stop_then_lose_helpers, 1, journal, timeout=0.5)
    assert outcome.result == 3
    assert journal.read(attempt=1)[0]["cause"].startswith("rank 0 stalled")
    assert journal.survivors() == []


def commit_and_fail(ctx, journal):
    attempt = journal.begin(ctx)
    checkpoints = dp.Checkpoints(journal.directory / "checkpoints", every=1000)
    state = dp.State(ctx, {"weights": torch.zeros(3), "step": 0}, checkpoints=checkpoints)
    report = state.sync()
    journal.write(source=report.source, step=state.step, of=ctx.rank, launch=os.environ["DUALPLANE_LAUNCH"])
    if attempt < 4:
        state.step += 1
        state.commit()
    state.step += 100
    ctx.barrier()
    if ctx.rank == 1:
        raise KeyError(f"in attempt {attempt}")
    ctx.barrier()


def test_commits_reset_the_count_and_the_first_cause_since_is_raised(journal):
    bystander, culprit = supervise(commit_and_fail, 2, journal, max_retries=2)
    starts = journal.read(of=0)
    assert [start["step"] for start in starts] == [0, 1, 2, 3, 4, 4]
    assert [start["source"] for start in starts] == ["fresh", *["memory"] * 5]
    assert isinstance(culprit.error, KeyError) and culprit.error.args == ("in attempt 3",)
    assert isinstance(bystander.error, dp.RemoteError) and bystander.error.ranks == (1,)
    assert all(part in str(bystander.error) for part in ("in attempt 3", "commit_and_fail", "2 restarts", "attempt 5"))
    assert dp.load_checkpoint(journal.directory / "checkpoints")["step"] == 4
    assert not any(lifetime.folder_of(entry["launch"]).exists() for entry in journal.read(launch=...))


def outgrow_memory(ctx, journal):
    checkpoints = dp.Checkpoints(journal.directory / "checkpoints", every=1000)
    state = dp.State(ctx, {"weights": torch.zeros(1 << 20), "step": 0}, checkpoints=checkpoints)
    journal.write(source=state.sync().source, step=state.step, of=ctx.rank)
    if state.step < 2:
        state.step += 1
        state.commit()
        ctx.barrier()
        if ctx.rank == 1:
            die()
    ctx.barrier()


def supervise_on(host, journal):
    host.enter()
    os.environ.update(MASTER_ADDR=host.address, TORCHELASTIC_USE_AGENT_STORE="False")
    skip_warm_imports()
    dp.run_elastic(outgrow_memory, journal, max_retries=2)


@pytest.mark.netns
def test_a_small_dev_shm_makes_no_difference(journal):
    with Network(1, shm_size="1m") as net:
        assert [outcome.error for outcome in run_ranks(supervise_on, 2, net[0], journal)] == [None, None]
        assert list(net[0].shm.iterdir()) == []
    assert [(e["source"], e["step"]) for e in journal.read(of=0)] == [("fresh", 0), ("memory", 1), ("memory", 2)]


def end_badly(ctx, code):
    if code is None:
        return "fine" if ctx.rank == 0 else lambda: "not picklable"
    return sys.exit(code) if ctx.rank == 0 else ctx.barrier()


def catch_two_endings():
    skip_warm_imports()
    caught = []
    for code in (7, None):
        with pytest.raises(dp.DualplaneError) as info:
            dp.run_elastic(end_badly, code, max_retries=1)
        caught.append((getattr(info.value, "code", None), isinstance(info.value, SystemExit), str(info.value)))
    with dp.CommContext() as ctx:
        return caught, ctx.all_reduce(1), [pid for pid in linux.children() if not linux.is_ending(pid)]


def test_exit_codes_and_bad_results_reach_every_rank_and_the_caller_goes_on():
    for outcome in run_ranks(catch_two_endings, 2):
        assert outcome.error is None
        (exited, unpicklable), total, children = outcome.result
        assert exited[:2] == (7, True) and "rank 0 exited with code 7" in exited[2]
        assert "must be picklable" in unpicklable[2] and "gave up" not in unpicklable[2]
        assert (total, children) == (2, [])


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([lambda ctx: None], {}, "top level of a module"),
        ([die, (n for n in "generator")], {}, "must be picklable"),
        (["train"], {}, "needs a function"),
        ([die], {"max_retries": -1}, "max_retries"),
        ([die], {"max_retries": 1.5}, "max_retries"),
        ([die], {"timeout": -1}, "timeout"),
        ([die], {"epochs": 3}, "epochs=.*by position"),
        ([die], {"store": dist.HashStore()}, "store=.*torchrun"),
    ],
)
def test_bad_arguments_are_refused_before_anything_starts(arguments, options, message):
    with pytest.raises(dp.DualplaneError, match=message):
        dp.run_elastic(*arguments, **options)


def test_a_bad_host_timeout_is_refused(monkeypatch):
    monkeypatch.setenv("DUALPLANE_HOST_TIMEOUT", "soon")
    with pytest.raises(dp.DualplaneError, match=r"DUALPLANE_HOST_TIMEOUT.*'soon'"):
        dp.run_elastic(die)


def use_own_limit():
    dp.run_elastic(die, max_retries=int(os.environ["RANK"]))


def test_ranks_must_agree_on_max_retries():
    for outcome in run_ranks(use_own_limit, 2):
        assert isinstance(outcome.error, dp.MismatchError) and "max_retries" in str(outcome.error)
