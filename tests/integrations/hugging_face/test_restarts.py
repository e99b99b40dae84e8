"""A Trainer that is killed again and again ends as an undisturbed stock one does."""

import pytest
from transformers import EarlyStoppingCallback

import dualplane as dp
from tests.integrations.hugging_face import script
from tests.integrations.support import Start, assert_same_bits, logs_of, repeated_steps

pytestmark = [pytest.mark.long, pytest.mark.timeout(240)]

EVALUATED = {"eval_strategy": "steps", "eval_steps": 4}
BY_EPOCH = dict.fromkeys(("eval_strategy", "save_strategy", "logging_strategy"), "epoch")
BEST = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "save_total_limit": 1}
FSDP2 = {"fsdp": True, "fsdp_config": {"version": 2, "transformer_layer_cls_to_wrap": ["GPT2Block"]}}

# The world size, the points at which it is killed, and the script's options. On 2 ranks an epoch has 6 steps.
CASES = {
    "every kind of point": (
        2,
        "substep 1, end 1, log 2, begin 4, evaluation 4, metrics 4, substep 5, epoch 6, begin 7, end 8, "
        "evaluation 12, epoch 12, train end, after training",
        EVALUATED | {"model": {"batch_norm": True}},  # Each rank evaluates with statistics of its own.
    ),
    "alone": (1, "substep 3, evaluation 4, epoch 11, end 12", EVALUATED | {"eval_on_start": True, "logging_steps": 3}),
    "three ranks, whose buckets are laid out anew": (
        3,
        "end 2, substep 4, begin 5",
        {"ddp_find_unused_parameters": False, "ddp_bucket_cap_mb": 0.005},
    ),
    "a static graph": (
        3,
        "end 2, end 3, end 5",
        {"ddp_static_graph": True, "gradient_accumulation_steps": 1, "max_steps": 7},
    ),
    "by the epoch, and the best model": (
        2,
        "end 6, evaluation 6, save 6, substep 8, save 12, train end",
        BY_EPOCH | BEST,
    ),
    "early stopping and a plateau": (
        2,
        "end 3, evaluation 4, metrics 6, save 8",
        {"callbacks": [EarlyStoppingCallback(3, 10.0)], "lr_scheduler_type": "reduce_lr_on_plateau"}
        | {"lr_scheduler_kwargs": {"patience": 0, "threshold": 0.5}, "eval_strategy": "steps", "eval_steps": 2}
        | {"save_strategy": "steps", "save_steps": 2}
        | BEST,
    ),
    "callbacks and a subclass with state": (
        2,
        "log 2, substep 4, begin 7, end 8",
        {"callbacks": [script.Remembering()], "cls": script.Annealing, "disable_tqdm": False},
    ),
    "LoRA in bfloat16": (2, "end 2, evaluation 4, begin 7", EVALUATED | {"model": {"lora": True}, "bf16": True}),
    "a loss scale": (2, "end 2, end 5, substep 8", {"cls": script.Scaled}),
    "a collator that draws": (2, "end 2, evaluation 4, begin 7", EVALUATED | {"collator": script.masking_collator}),
    "persistent workers that draw": (
        2,
        "end 3, end 5, begin 7, evaluation 8",
        EVALUATED
        | {"collator": script.masking_collator, "dataloader_num_workers": 2, "dataloader_persistent_workers": True},
    ),
    "grouped by length": (2, "end 2, end 8", {"train_sampling_strategy": "group_by_length"}),
    "a stream": (2, "end 2, begin 6, epoch 6, begin 7, substep 9", {"data": "stream", "max_steps": 14}),
    "a stream of Parquet files": (2, "end 3, begin 7, end 9", {"data": "parquet", "max_steps": 10}),
    "an ElasticLoader": (2, "end 2, epoch 3, end 5", {"cls": script.OwnLoader, "gradient_accumulation_steps": 1}),
    "a stream with workers": (2, "end 3, end 8", {"data": "stream", "max_steps": 10, "dataloader_num_workers": 2}),
    "a stream that each rank reads": (
        2,
        "end 3, end 8",
        {"data": "stream", "max_steps": 10, "accelerator_config": {"dispatch_batches": False}},
    ),
    "FSDP2": (2, "substep 2, evaluation 4, begin 7", EVALUATED | FSDP2),
    "FSDP2 from the start": (2, "end 3, evaluation 8", EVALUATED | {"model": {"sharded": True}}),
    "FSDP2 from the start, and LoRA": (2, "end 3", {"model": {"sharded": True, "lora": True}}),
    "FSDP2 and LoRA": (2, "end 3, end 8", FSDP2 | {"model": {"lora": True}}),
}


def assert_same_run(ours, stock):
    assert len(ours.results) == len(stock.results) > 0
    for own, expected in zip(ours.results, stock.results, strict=True):
        assert_same_bits(own["weights"], expected["weights"])
        assert repr(own | {"weights": None}) == repr(expected | {"weights": None})  # A norm may be NaN.
    assert repr(logs_of(ours)) == repr(logs_of(stock))


@pytest.mark.parametrize("case", CASES)
def test_it_ends_with_the_bits_and_the_logs_of_a_stock_run(launcher, tmp_path, case):
    size, points, options = CASES[case]
    points = points.split(", ")
    stock = launcher.run(script.fine_tune, tmp_path / "stock", [Start(size)], **options)
    starts = [Start(size, point, victim) for victim, point in enumerate(points)]
    ours = launcher.run(script.fine_tune, tmp_path / "ours", [*starts, Start(size)], elastic={}, **options)
    assert_same_run(ours, stock)
    in_flight = {int(point.split()[1]) for point in points if point.startswith(("end", "log"))}
    assert len(set(repeated_steps(ours))) == len(repeated_steps(ours)) and set(repeated_steps(ours)) <= in_flight
    assert "not what it was" not in ours.output


def test_steps_that_are_repeated_are_logged_once(launcher, tmp_path):
    options = {"callbacks": [script.Remembering()]}
    stock = launcher.run(script.fine_tune, tmp_path / "stock", [Start(2)], **options)
    starts = [Start(2, "begin 3", 0), Start(2, "begin 6", 0), Start(2)]
    ours = launcher.run(script.fine_tune, tmp_path / "ours", starts, elastic={"commit_every": 3}, **options)
    assert_same_run(ours, stock)
    assert repeated_steps(ours) == [1, 2, 4, 5]


def test_a_later_launch_goes_on_from_the_directory_and_a_finished_run_takes_no_step(launcher, tmp_path):
    options = EVALUATED | {"model": {"lora": True}}
    stock = launcher.run(script.fine_tune, tmp_path / "stock", [Start(2)], **options)
    for start in (Start(2, "substep 5"), Start(2), Start(2)):
        ours = launcher.run(script.fine_tune, tmp_path / "ours", [start], elastic={"checkpoints": True}, **options)
    assert_same_run(ours, stock)
    assert repeated_steps(ours) == []
    assert all("lora_" in key for key in dp.load_checkpoint(tmp_path / "ours/commits", items=["model"])["model"])


@pytest.mark.parametrize("data", ["list", "stream"])
def test_a_finished_run_goes_on_if_it_is_given_more_steps(launcher, tmp_path, data):
    options = {"lr_scheduler_type": "constant", "data": data}
    stock = launcher.run(script.fine_tune, tmp_path / "stock", [Start(2)], max_steps=11, **options)
    starts = [Start(2, options={"max_steps": steps}) for steps in (4, 6, 11)]
    ours = launcher.run(script.fine_tune, tmp_path / "ours", starts, elastic={"checkpoints": True}, **options)
    assert_same_bits(ours.results[0]["weights"], stock.results[0]["weights"])
    assert repeated_steps(ours) == []


def test_a_run_can_begin_at_a_checkpoint_of_the_trainer_s_own(launcher, tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 2}
    launcher.run(script.fine_tune, tmp_path / "first", [Start(2, "begin 4")], **saving)
    options = {"resume": str(tmp_path / "first/out/checkpoint-2")}
    stock = launcher.run(script.fine_tune, tmp_path / "stock", [Start(2)], **options)
    half_written = tmp_path / "checkpoint-4"  # As a script finds it that looks for the last one after a kill in a save.
    half_written.mkdir()
    starts = [Start(2, "substep 3"), Start(2, "substep 5"), Start(2, "substep 8")]
    starts.append(Start(2, options={"resume": str(half_written)}))
    assert_same_run(launcher.run(script.fine_tune, tmp_path / "ours", starts, elastic={}, **options), stock)


def test_a_stop_at_a_signal_holds_for_one_launch_and_early_stopping_for_all(launcher, tmp_path):
    callbacks = [script.Preempted(3), EarlyStoppingCallback(1, 10.0)]
    options = EVALUATED | {"metric_for_best_model": "loss"}
    stock = launcher.run(script.fine_tune, tmp_path / "stock", [Start(2)], callbacks=callbacks[1:], **options)
    options |= {"callbacks": callbacks, "elastic": {"checkpoints": True}}
    launches = [Start(2, "train end"), Start(2)], [Start(2)], [Start(2)]
    ours = [launcher.run(script.fine_tune, tmp_path / "ours", starts, **options).results[0] for starts in launches]
    assert [result["summary"][0] for result in ours] == [3, 8, 8]
    assert_same_bits(ours[-1]["weights"], stock.results[0]["weights"])
