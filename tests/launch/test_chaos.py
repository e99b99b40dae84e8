"""A short run of the chaos benchmark, what its long run draws, and that its checks can fail."""

import itertools
import signal
import subprocess
import sys

import pytest

from benchmarks.chaos import plan
from benchmarks.chaos.ledger import Ledger
from benchmarks.training_job import Event, Job
from tests.support import torchrun


@pytest.mark.long
@pytest.mark.timeout(330)
def test_no_fault_of_a_short_run_loses_work():
    if subprocess.run(["unshare", "--map-root-user", "--mount", "--ipc", "true"], capture_output=True).returncode:
        pytest.skip("this user may not make mount and IPC namespaces")
    # This seed has each kind of mishap, SIGTERM, SIGXCPU, SIGKILL, a full disk, a deleted folder and resizes.
    with torchrun.Job([sys.executable, "-m", "benchmarks.chaos", "--faults=15", "--seed=2590"]) as job:
        code, output = job.wait(300)
    assert code == 0, output
    assert "15 of 15 faults dealt" in output


def test_the_long_run_draws_every_fault_and_launcher():
    stretches = plan.draw(300, seed=0)
    faults = [fault for stretch in stretches for fault in stretch.faults]
    endings = [fault for fault in faults if isinstance(fault, plan.Ending)]
    assert [fault.number for fault in faults] == list(range(1, 301))
    assert {fault.kind for fault in faults if isinstance(fault, plan.Mishap)} == set(plan.KINDS)
    signals = {(ending.signal, ending.target) for ending in endings if ending.signal and not ending.deletes_memory}
    assert signals == set(itertools.product(plan.SIGNALS, plan.TARGETS))
    assert {ending.signal is None for ending in endings if ending.deletes_memory} == {True, False}
    assert any(ending.fills_disk for ending in endings)
    assert {ending.launcher for ending in endings} == {*plan.AGENTS, *plan.BARE}
    assert [len({fault.ranks for fault in stretch.faults}) for stretch in stretches] == [1, 3, 1, 3]


def event(phase, step, rank=0, size=1, samples=()):
    return Event(0, rank, 0, phase, step, size, 0, samples)


@pytest.mark.parametrize(
    ("fault", "least"),
    [
        (plan.Ending(signal.SIGKILL, number=7), 11),
        (plan.Ending(signal.SIGTERM, deletes_memory=True, number=7), 11),
        (plan.Ending(signal.SIGKILL, deletes_memory=True, number=7), 8),
    ],
)
def test_a_lost_commit_is_blamed_once_on_its_fault(fault, least, tmp_path):
    for resumed, losses in ((least, 0), (least - 1, 1)):
        ledger = Ledger(Job(tmp_path))
        ledger.culprit = fault
        ledger.read([event("load", 8), event("load", 11, rank=1), event("load", 10), event("commit", 12)])
        ledger.read([event("resume", resumed), event("resume", resumed, rank=1)])
        assert ["fault 7" in breach for breach in ledger.broken] == [True] * losses


def test_the_samples_of_a_step_are_those_of_its_last_try(tmp_path):
    undisturbed = Ledger(Job(tmp_path))
    undisturbed.read([event("step", 0, samples=[1, 2])])
    ledger = Ledger(Job(tmp_path))
    ledger.read([event("step", 0, rank=2, size=3, samples=[2]), event("step", 0, size=2, samples=[1])])
    ledger.check_samples(undisturbed, 1, "the run")
    assert len(ledger.broken) == 1
    ledger.read([event("step", 0, rank=1, size=2, samples=[2])])
    ledger.check_samples(undisturbed, 1, "the run")
    assert len(ledger.broken) == 1
