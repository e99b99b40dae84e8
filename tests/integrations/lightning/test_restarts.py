"""A Trainer that is killed again and again ends as an undisturbed stock one does."""

import functools

import pytest
from lightning.pytorch import callbacks

import dualplane as dp
from tests.integrations.lightning import script
from tests.integrations.lightning.script import Saving
from tests.integrations.support import Start, assert_same_bits, logs_of, repeated_steps

pytestmark = [pytest.mark.long, pytest.mark.timeout(240)]

BEST = Saving(monitor="val_loss", save_top_k=2, save_last=True)
RATES = callbacks.LearningRateMonitor("step")
WORKERS = {"num_workers": 2}

# The world size, the points at which it is killed, and the script's options. On 2 ranks an epoch has 6 steps, of which
# the last is short. Alone it has 11.
CASES = {
    "every kind of point": (
        2,
        "substep 1, end 1, log 1, validation 2, saved 2, saving 4, substep 5, end 6, epoch 6, begin 7, saved 10, "
        "epoch 12, train end, after fit",
        {"val_check_interval": 4, "callbacks": [BEST, RATES, script.Remembering()], "tests": True},
    ),
    "alone, by the epoch, with a progress bar": (
        1,
        "substep 3, validation 11, epoch 11, saved 11, begin 12, end 14, saved 22",
        {"model": {"schedule": "epoch"}, "callbacks": [Saving()], "enable_progress_bar": True, "data": "seeded"},
    ),
    "three ranks, and one cycle": (3, "end 2, substep 4, begin 5, end 7", {"model": {"schedule": "cycle"}}),
    "validation within a step, and a plain progress bar": (
        2,
        "validation 1, end 3, validation 3, substep 8",
        {"val_check_interval": 3, "callbacks": [callbacks.TQDMProgressBar()], "enable_progress_bar": True},
    ),
    "early stopping and a plateau": (
        2,
        "validation 2, begin 3, epoch 4, end 5, validation 6, train end",
        {"callbacks": [callbacks.EarlyStopping("val_loss", 10.0, 1)], "model": {"schedule": "plateau"}}
        | {"max_epochs": 9, "min_epochs": 4, "limit_train_batches": 4, "num_sanity_val_steps": 0},
    ),
    "a limit of steps": (
        2,
        "saved 3, validation 7, end 9, epoch 9, train end",
        {"max_steps": 9, "val_check_interval": 13, "check_val_every_n_epoch": None, "max_time": "00:01:00:00"}
        | {"callbacks": [Saving(every_n_train_steps=3, save_top_k=-1)]},
    ),
    "LoRA in bfloat16": (2, "end 2, validation 6, begin 8", {"model": {"lora": True}, "precision": "bf16-mixed"}),
    "a gradient scaler": (1, "end 2, substep 6, begin 12", {"scaled": True}),
    "averaged weights": (
        2,
        "end 3, validation 6, begin 8, train end, after fit",
        {"callbacks": [functools.partial(callbacks.EMAWeightAveraging, decay=0.5)]},
    ),
    "thawing, and more accumulation": (
        1,
        "end 3, begin 12, end 13, begin 15",
        {"callbacks": [script.Thawing(), callbacks.GradientAccumulationScheduler({0: 2, 1: 4})]}
        | {"accumulate_grad_batches": 1, "model": {"schedule": "plateau"}},
    ),
    "manual optimization": (
        2,
        "begin 2, end 6, validation 16, end 20",
        {"cls": script.Manual, "accumulate_grad_batches": 1},
    ),
    "FSDP2": (2, "substep 2, validation 6, saved 6, end 8", {"cls": script.Sharded, "callbacks": [Saving()]}),
    "workers": (2, "end 3, begin 7, end 8", {"loader": WORKERS}),
    "persistent workers": (
        1,
        "end 2, validation 4, begin 5, end 7",
        {"loader": WORKERS | {"persistent_workers": True}, "val_check_interval": 4, "limit_train_batches": 8},
    ),
    "a stream": (2, "end 2, begin 6, validation 6, begin 7, substep 9", {"data": "stream"}),
    "a stream with workers": (1, "end 3, end 8", {"data": "stream", "loader": WORKERS}),
    "two loaders": (2, "begin 3, end 4, begin 7, end 12", {"data": "loaders max_size_cycle"}),
    "two streams that cycle": (1, "begin 2, begin 3, begin 5, begin 6, end 9", {"data": "streams max_size_cycle"}),
    "two streams that run out": (1, "begin 3, begin 4, end 9", {"data": "streams max_size"}),
    "a data module that reloads": (
        2,
        "end 2, end 6, begin 9, end 11, validation 15",
        {"data": "module", "reload_dataloaders_every_n_epochs": 2, "max_epochs": 4, "accumulate_grad_batches": 1}
        | {"limit_train_batches": 4, "val_check_interval": 3},
    ),
    "an ElasticLoader": (2, "end 2, validation 4, begin 5, substep 7", {"data": "elastic"}),
    "a weighted sampler, and batch norm": (2, "end 2, begin 7, end 9", {"data": "weighted", "cls": script.Normalized}),
    "a step that fetches": (1, "end 2, end 13", {"cls": script.Fetching, "accumulate_grad_batches": 1}),
    "a StatefulDataLoader": (1, "end 2, begin 12, substep 14", {"data": "stateful"}),
}


def assert_same_run(ours, stock, folder):
    assert len(ours.results) == len(stock.results) > 0
    for own, expected in zip(ours.results, stock.results, strict=True):
        assert_same_bits(own["weights"], expected["weights"])
        assert own | {"weights": None} == expected | {"weights": None}
    assert logs_of(ours) == logs_of(stock)
    assert script.files_of(folder / "ours") == script.files_of(folder / "stock")
    assert "not what it was" not in ours.output and "a resume will lack" not in ours.output


@pytest.mark.parametrize("case", CASES)
def test_it_ends_with_the_bits_and_the_logs_of_a_stock_run(launcher, tmp_path, case):
    size, points, options = CASES[case]
    points = points.split(", ")
    stock = launcher.run(script.train, tmp_path / "stock", [Start(size)], **options)
    starts = [Start(size, point, victim) for victim, point in enumerate(points)]
    ours = launcher.run(script.train, tmp_path / "ours", [*starts, Start(size)], elastic={}, **options)
    assert_same_run(ours, stock, tmp_path)
    in_flight = [point for point in points if point.startswith(("end", "log", "saved"))]
    assert len(repeated_steps(ours)) <= len(in_flight) * (2 if options.get("cls") is script.Manual else 1)


def test_steps_that_are_repeated_are_logged_once(launcher, tmp_path):
    options = {"callbacks": [script.Remembering(), RATES]}
    stock = launcher.run(script.train, tmp_path / "stock", [Start(2)], **options)
    starts = [Start(2, "begin 3", 0), Start(2, "begin 6", 0), Start(2)]
    ours = launcher.run(script.train, tmp_path / "ours", starts, elastic={"commit_every": 3}, **options)
    assert_same_run(ours, stock, tmp_path)
    assert repeated_steps(ours) == [1, 2, 4, 5]


def test_a_later_launch_goes_on_from_the_directory_and_a_finished_run_takes_no_step(launcher, tmp_path):
    options = {"model": {"lora": True}, "callbacks": [BEST], "max_steps": 10}
    stock = launcher.run(script.train, tmp_path / "stock", [Start(2)], **options)
    for start in (Start(2, "substep 5"), Start(2), Start(2)):
        ours = launcher.run(script.train, tmp_path / "ours", [start], elastic={"checkpoints": True}, **options)
    assert_same_run(ours, stock, tmp_path)
    assert repeated_steps(ours) == []
    assert all("lora_" in key for key in dp.load_checkpoint(tmp_path / "ours/commits", items=["model"])["model"])


def test_a_finished_run_goes_on_if_it_is_given_more_steps_epochs_or_time(launcher, tmp_path):
    stock = launcher.run(script.train, tmp_path / "stock", [Start(2)], max_epochs=3)
    limits = [{"max_steps": 4}, {"max_steps": 6}, {"max_epochs": 1}, {"max_epochs": 2}, {"max_epochs": 3}]
    starts = [Start(2, options=limit) for limit in limits]
    ours = launcher.run(script.train, tmp_path / "ours", starts, elastic={"checkpoints": True})
    assert_same_bits(ours.results[0]["weights"], stock.results[0]["weights"])
    assert repeated_steps(ours) == []


@pytest.mark.parametrize(
    ("first", "later"),
    [
        ({"max_time": {"seconds": 1e-6}}, {"max_time": {"seconds": 600}}),
        ({"callbacks": [script.Pausing()]}, {}),
        ({"callbacks": [script.stop_early()], "max_epochs": 5}, {"callbacks": [script.stop_early()], "max_epochs": 5}),
    ],
    ids=["max_time", "a callback's own stop", "early stopping"],
)
def test_a_later_launch_goes_on_after_any_stop_but_an_early_one(launcher, tmp_path, first, later):
    for options in (first, later):
        outcome = launcher.run(script.train, tmp_path, [Start(1)], elastic={"checkpoints": True}, **options)
    assert outcome.results[0]["progress"][0] == 22  # Two epochs.
    assert repeated_steps(outcome) == []


def test_one_rank_s_early_stop_holds_for_all_in_a_later_launch(launcher, tmp_path):
    options = {"cls": script.Uneven, "callbacks": [callbacks.EarlyStopping("own", patience=1)], "max_epochs": 9}
    for _ in range(2):
        ours = launcher.run(script.train, tmp_path, [Start(2)], elastic={"checkpoints": True}, **options)
        assert [one["progress"][0] for one in ours.results] == [12, 12]


@pytest.mark.parametrize("step", [4, 6])
def test_a_run_can_begin_at_a_checkpoint_of_lightning_s_own(launcher, tmp_path, step):
    saving = [Saving(save_top_k=-1), Saving(every_n_train_steps=4)]
    launcher.run(script.train, tmp_path / "first", [Start(2)], callbacks=saving, max_epochs=1)
    options = {
        "resume": str(tmp_path / f"first/lightning_logs/version_0/checkpoints/epoch=0-step={step}.ckpt"),
        "max_epochs": 3,
    }
    stock = launcher.run(script.train, tmp_path / "stock", [Start(2)], **options)
    starts = [Start(2, point) for point in (f"substep {step + 1}", f"begin {step + 2}", "end 9", "end 14")]
    ours = launcher.run(script.train, tmp_path / "ours", [*starts, Start(2)], elastic={}, **options)
    assert_same_run(ours, stock, tmp_path)
