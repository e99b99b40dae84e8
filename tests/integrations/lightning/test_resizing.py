"""On another number of ranks, a run keeps its global batch, its order and its schedule, or says why it cannot."""

from collections import defaultdict

import pytest
import torch
from lightning.pytorch import callbacks

from tests.integrations.lightning import script
from tests.integrations.support import Start

pytestmark = [pytest.mark.long, pytest.mark.timeout(240)]

PLAIN = {"model": {"dropout": 0.0, "lists_samples": True, "schedule": "cycle"}, "noise": 0.0}


def samples_by_step(outcome):
    """No kill here comes after a batch of a step that is not yet committed."""
    found = defaultdict(list)
    for _, _, step, numbers in (entry for entry in outcome.notes if entry[0] == "samples"):
        found[step] += numbers
    return {step: sorted(numbers) for step, numbers in found.items()}


def rates(outcome):
    return [entry for entry in outcome.notes if entry[0] == "step"]


def logged(outcome, name):
    return {entry[1]: entry[2][name] for entry in outcome.notes if entry[0] == "log" and name in entry[2]}


def run_both(launcher, folder, starts, **options):
    stock = launcher.run(script.train, folder / "stock", [Start(starts[0].world_size)], **options)
    return launcher.run(script.train, folder / "ours", starts, elastic={}, **options), stock


def test_it_takes_the_same_steps_on_any_number_of_ranks(launcher, tmp_path):
    """An epoch is 3 steps of 12 samples. On 3 ranks a batch has 2 samples, and on the others 3."""
    starts = [Start(2, "begin 2"), Start(3, "begin 3"), Start(2, "validation 3"), Start(3, "begin 5")]
    starts += [Start(1, "begin 6"), Start(2)]
    options = PLAIN | {"batch_size": 3, "limit_train_batches": 6, "val_check_interval": 2}
    ours, stock = run_both(launcher, tmp_path, starts, **options)
    assert samples_by_step(ours) == samples_by_step(stock)
    assert rates(ours) == rates(stock)
    assert logged(ours, "val_loss_epoch").keys() == logged(stock, "val_loss_epoch").keys()
    for name in ("loss_epoch", "count", "accuracy", "seen"):
        assert logged(ours, name) == pytest.approx(logged(stock, name), rel=1e-4), name
    torch.testing.assert_close(ours.results[0]["weights"], stock.results[0]["weights"])


@pytest.mark.parametrize("data", ["points", "seeded"])
def test_an_epoch_that_one_device_began_keeps_its_order(launcher, tmp_path, data):
    starts = [Start(1, "begin 3"), Start(2, "begin 5"), Start(1, "begin 7"), Start(2)]
    ours, stock = run_both(launcher, tmp_path, starts, data=data, **PLAIN)
    steps = samples_by_step(ours)
    assert [steps[step] for step in range(1, 12)] == [samples_by_step(stock)[step] for step in range(1, 12)]
    assert sorted(number for step in range(12, 23) for number in steps[step]) == list(range(script.SAMPLES))
    assert rates(ours) == rates(stock)


def test_an_epoch_keeps_its_steps_where_batches_are_dropped(launcher, tmp_path):
    options = {"batch_size": 4, "accumulate_grad_batches": 1, "loader": {"drop_last": True}}
    ours, stock = run_both(launcher, tmp_path, [Start(2, "begin 3"), Start(1)], **PLAIN, **options)
    assert rates(ours) == rates(stock)


def test_a_scheduler_keeps_its_frequency(launcher, tmp_path):
    options = {"model": {"schedule": "every other step"}, "limit_train_batches": 8}
    ours, stock = run_both(launcher, tmp_path, [Start(2, "begin 4"), Start(1)], **options)
    assert rates(ours) == rates(stock)


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (3, {"data": "elastic", "limit_train_batches": 8}),
        (3, {"cls": script.Sharded}),
        (1, {"data": "split", "max_epochs": 1}),
    ],
    ids=["ElasticLoader", "FSDP2", "a random split"],
)
def test_other_set_ups_are_resized_too(launcher, tmp_path, size, options):
    options = PLAIN | {"batch_size": 3, "limit_train_batches": 6} | options
    ours, stock = run_both(launcher, tmp_path, [Start(2, "begin 3"), Start(size)], **options)
    assert samples_by_step(ours) == samples_by_step(stock)
    torch.testing.assert_close(ours.results[0]["weights"], stock.results[0]["weights"])


def test_fsdp_goes_on_without_a_lost_host(launcher, tmp_path):
    """The copy of the last commit may still have been on its way."""
    options = PLAIN | {"batch_size": 3, "limit_train_batches": 6, "cls": script.Sharded}
    ours, stock = run_both(launcher, tmp_path, [Start(2, "begin 4", hosts="ab"), Start(3, hosts="acc")], **options)
    assert len(rates(ours)) - len(rates(stock)) in (0, 1)
    torch.testing.assert_close(ours.results[0]["weights"], stock.results[0]["weights"])


@pytest.mark.parametrize(
    ("size", "options", "words"),
    [
        (3, {}, "a number of ranks that divides 8"),
        (1, {"data": "stream"}, "until the epoch is over"),
        (1, {"cls": script.Manual, "accumulate_grad_batches": 1}, "Set the batch size to 4"),
        (
            1,
            {"callbacks": [callbacks.GradientAccumulationScheduler({0: 2})], "accumulate_grad_batches": 1},
            "as it goes",
        ),
    ],
)
def test_a_size_that_it_cannot_follow_is_refused_and_nothing_is_lost(launcher, tmp_path, size, options, words):
    options = options | {"elastic": {"checkpoints": True}}
    launcher.run(script.train, tmp_path, [Start(2, "begin 4")], **options)
    refused = launcher.run(script.train, tmp_path, [Start(size)], may_fail=True, **options)
    assert len(refused.errors) == size and all(words in error for error in refused.errors), refused.errors
    steps = [entry[1] for entry in rates(launcher.run(script.train, tmp_path, [Start(2)], **options))]
    assert steps == sorted(set(steps))
