"""At another world size a Trainer keeps its global batch, or says why it cannot."""

from collections import defaultdict

import pytest
import torch

from tests.integrations.hugging_face import script
from tests.integrations.hugging_face.test_restarts import FSDP2
from tests.integrations.support import Start, logs_of

pytestmark = [pytest.mark.long, pytest.mark.timeout(240)]

# A global batch of 12 on 2 ranks, and nothing random in the model, so that every size computes the same gradient.
OPTIONS = {"cls": script.Listing, "model": {"dropout": 0.0}, "per_device_train_batch_size": 3, "optim": "sgd"}
STREAM = {"data": "stream", "max_steps": 7}
DROP_LAST = {"dataloader_drop_last": True, "samples": 44}


def samples_by_step(outcome):
    steps = defaultdict(list)
    for kind, step, *numbers in outcome.notes:
        steps[step] += numbers[0] if kind == "samples" else []
    return {step: sorted(numbers) for step, numbers in steps.items()}


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((2, 3, 1, 4), {}),
        ((2, 3, 1, 2), {"train_sampling_strategy": "batch_rebalance"}),
        (
            (2, 1, 4, 1),
            DROP_LAST | {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 1, "max_steps": 8},
        ),
        ((2, 1, 3, 2), {"train_sampling_strategy": "group_by_length", "max_steps": 8}),
        ((2, 3, 2, 3), FSDP2 | {"optim": "adamw_torch", "adam_epsilon": 0.01}),
        ((2, 3, 1, 2), STREAM | {"samples": 51}),
        ((2, 3, 1, 2), {"cls": script.ListingOwnLoader, "gradient_accumulation_steps": 1}),
    ],
    ids=["shuffled", "rebalanced", "drop_last", "grouped by length", "FSDP2", "a stream", "an ElasticLoader"],
)
def test_each_step_has_the_samples_and_the_update_that_it_would_have_had(launcher, tmp_path, sizes, options):
    options = OPTIONS | {"samples": 48, "callbacks": [] if "fsdp" in options else [script.Remembering()]} | options
    stock = launcher.run(script.fine_tune, tmp_path / "stock", [Start(2)], **options)
    starts = list(map(Start, sizes, ("begin 2", "begin 5", "begin 7", None)))
    ours = launcher.run(script.fine_tune, tmp_path / "ours", starts, elastic={}, **options)
    assert samples_by_step(ours) == samples_by_step(stock)
    for result in ours.results:
        torch.testing.assert_close(result["weights"], stock.results[0]["weights"])
    for (_, step, own), (_, expected_step, expected) in zip(logs_of(ours), logs_of(stock), strict=True):
        assert step == expected_step
        assert own | {"epoch": 0} == pytest.approx(expected | {"epoch": 0}, rel=1e-4)


@pytest.mark.parametrize(
    ("size", "changes", "options", "message"),
    [
        (3, {}, {"per_device_train_batch_size": 2}, "global batch of 8 samples, which 3 ranks cannot share equally"),
        (2, {"gradient_accumulation_steps": 1}, {}, "Set per_device_train_batch_size and gradient_accumulation_steps"),
        (3, {}, STREAM | {"dataloader_num_workers": 2}, "2 workers take turns by the batch"),
        (4, {}, DROP_LAST, "dataloader_drop_last would drop each epoch's last step"),
        (3, {}, {"cls": script.FixedBatches}, "Have get_train_dataloader take its batch size from the Trainer's args"),
    ],
    ids=["no equal shares", "other settings", "a stream's workers", "drop_last", "a loader of its own"],
)
def test_what_cannot_be_kept_is_refused_on_every_rank_and_nothing_is_lost(
    launcher, tmp_path, size, changes, options, message
):
    options = OPTIONS | options | {"elastic": {"checkpoints": True}, "max_steps": 4}
    starts = [Start(2, "begin 3"), Start(size, options=changes)]
    refused = launcher.run(script.fine_tune, tmp_path, starts, may_fail=True, **options)
    assert len(refused.errors) == size and all(message in error for error in refused.errors), refused.errors
    finished = launcher.run(script.fine_tune, tmp_path, [Start(2)], **options)
    assert [entry[1] for entry in finished.notes if entry[0] == "step"] == [1, 2, 3, 4]
