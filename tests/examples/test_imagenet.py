"""The image example, from its functions in one process up to the demo under torchrun."""

from __future__ import annotations

import json
import math
import re
import sys

import pytest
import torch

import dualplane as dp
from tests.examples.support import EXAMPLES, import_example, kill_worker, write_folders
from tests.support.gpu import SHARING_A_GPU
from tests.support.torchrun import Job, start_torchrun
from tests.support.verify import verify

pytestmark = pytest.mark.long

pytest.importorskip("torchvision")
pytest.importorskip("tqdm")
example = import_example("imagenet_elastic")

MAIN = EXAMPLES / "imagenet_elastic/main.py"
SMALL = ["-a", "shufflenet_v2_x0_5", "--image-size=32", "-j0", "-b4", "--lr=0.01", "--lr-step=1", "--epochs=2"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Nine images, so that an epoch ends with a batch of one."""
    return write_folders(tmp_path_factory.mktemp("images"), train=9, val=5)


def run(ctx, data, directory, *flags):
    args = example.parse_args([str(data), "--checkpoint-dir", str(directory), *SMALL, *flags])
    train_set, val_set = example.open_folders(args.data, args.image_size)
    if args.evaluate:
        example.evaluate(ctx, args, val_set)
    else:
        example.train(ctx, args, train_set, val_set)


def run_alone(data, directory, *flags):
    with dp.CommContext(device="cpu") as ctx:
        run(ctx, data, directory, *flags)


def metrics(directory):
    return [json.loads(line) for line in (directory / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def undisturbed(data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("undisturbed")
    run_alone(data, directory)
    return directory


def test_metrics_have_a_line_an_epoch(undisturbed):
    rows = metrics(undisturbed)
    assert [list(row) for row in rows] == [["epoch", "loss", "top1", "top5", "val_images"]] * 2
    assert [(row["epoch"], row["top5"], row["val_images"]) for row in rows] == [(1, 100, 5), (2, 100, 5)]


class Crash(Exception):
    pass


@pytest.mark.parametrize(
    ("owner", "name", "call"),
    [(example, "validate", 1), (dp.State, "save", 1), (dp.State, "save", 2), (example, "write_metrics", 2)],
    ids=["validation", "saving-the-best", "saving-the-epoch", "writing-the-last-line"],
)
def test_a_failure_between_epochs_changes_nothing(data, undisturbed, tmp_path, monkeypatch, owner, name, call):
    original, calls = getattr(owner, name), iter(range(1, 100))

    def fail_once(*args):
        if next(calls) == call:
            raise Crash
        return original(*args)

    monkeypatch.setattr(owner, name, fail_once)
    with pytest.raises(Crash):
        run_alone(data, tmp_path)
    run_alone(data, tmp_path)

    assert metrics(tmp_path) == metrics(undisturbed)
    assert dp.load_checkpoint(tmp_path)["scheduler"]["last_epoch"] == 2
    for checkpoint in ["", "best"]:
        ours, theirs = (dp.load_checkpoint(directory / checkpoint)["model"] for directory in (tmp_path, undisturbed))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_evaluate_repeats_the_best_score(data, undisturbed, capsys):
    best = max(metrics(undisturbed), key=lambda row: row["top1"])
    run_alone(data, undisturbed, "-e")
    assert capsys.readouterr().out == f"best: epoch {best['epoch']}, {example.describe(best)}\n"


def test_evaluate_refuses_another_architecture(data, undisturbed):
    with pytest.raises(example.DataError, match="best is not a squeezenet1_1"):
        run_alone(data, undisturbed, "-e", "-a", "squeezenet1_1")


def test_a_checkpoint_of_other_classes_is_refused(undisturbed, tmp_path):
    other = write_folders(tmp_path, train=9, val=3, classes=("red", "green", "teal"))
    for flags in [[], ["-e"]]:
        with pytest.raises(example.DataError, match=r"differ in the classes \['blue', 'teal'\]"):
            run_alone(other, undisturbed, *flags)


def test_auxiliary_heads_are_trained(data, tmp_path):
    run_alone(data, tmp_path, "-a", "googlenet", "--epochs=1", "-b9", "--wd=0")
    saved = dp.load_checkpoint(tmp_path)["optimizer"]
    assert len(saved["state"]) == len(saved["param_groups"][0]["params"])
    assert math.isfinite(metrics(tmp_path)[0]["loss"])


@pytest.mark.parametrize("arch", ["alexnet", "inception_v3", "maxvit_t", "vit_b_16", "vit_h_14"])
def test_the_default_image_size_fits_the_model(arch):
    args = example.parse_args(["-a", arch])
    with torch.device("meta"):
        logits = example.make_model(args, 7)(torch.empty(2, 3, args.image_size, args.image_size))
    assert (logits[0] if isinstance(logits, tuple) else logits).shape == (2, 7)


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["-b0"], "--batch-size must be at least 1"), (["-e", "--checkpoint-dir=nowhere"], "nowhere/best is missing")],
)
def test_a_bad_flag_is_named(flags, message, capsys):
    with pytest.raises(SystemExit):
        example.parse_args(flags)
    assert message in capsys.readouterr().err


def test_three_ranks_count_each_image_once(data, tmp_path):
    dp.testing.spawn(run, 3, data, tmp_path, "--epochs=1", "-j1", device="cpu")
    (row,) = metrics(tmp_path)
    assert row["val_images"] == 5
    assert math.isfinite(row["loss"])


@pytest.mark.timeout(300)
def test_the_demo_recovers_learns_and_leaves_nothing(tmp_path):
    pytest.importorskip("sklearn")
    env = {"TMPDIR": str(tmp_path), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"), "CUDA_VISIBLE_DEVICES": ""}
    with Job([sys.executable, MAIN.with_name("demo.py")], env=env, cwd=tmp_path) as job:
        returncode, output = job.wait(280)
        assert returncode == 0, output
        assert job.pids() == []
    assert re.findall(r"starting at commit \d+ \((\w+)\)", output) == ["fresh", "memory"]
    assert re.findall(r"epoch (\d)/3 done", output) == list("123")
    assert float(re.search(r"final accuracy ([\d.]+)%", output)[1]) >= 95
    assert {path.name for path in tmp_path.iterdir()} <= {"cache"}


@pytest.mark.timeout(300)
def test_it_passes_dualplane_verify(data, tmp_path):
    """Six commits cross the end of an epoch, with its validation, its two saves and its metrics."""
    code, output = verify(tmp_path, "--commits=6", "--nproc-per-node=2", MAIN, data, *SMALL, "-j1", timeout=280)
    assert code == 0 and "through 6 resumes, one of them from disk" in output, output
    assert list(tmp_path.iterdir()) == []


def train_on_digits(ctx, *flags):
    args = example.parse_args(list(map(str, flags)))
    example.train(ctx, args, *example.open_digits(args.image_size))


def run_with_a_kill(patience, *flags):
    """Returns the job's output. It fails after `patience` seconds of silence, so that a hang costs little."""
    with start_torchrun(*SHARING_A_GPU, MAIN, "-p1", *flags) as job:
        is_killed = False
        while job.process.poll() is None:
            seen = job.output
            if "step 3/" in seen and not is_killed:
                kill_worker(job, rank=1)
                is_killed = True
            job.until(lambda: job.output != seen or job.process.poll() is not None, patience)  # noqa: B023
        returncode, output = job.wait()
    assert returncode == 0, output
    return output


@pytest.mark.gpu
@pytest.mark.timeout(300)
def test_two_gpu_ranks_recover_with_the_bits_of_an_undisturbed_run(tmp_path, pytestconfig, monkeypatch):
    pytest.importorskip("sklearn")
    patience = (pytestconfig.getoption("timeout") or 120) + 3
    monkeypatch.setenv("DUALPLANE_DATA_BACKEND", "nccl")
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    flags = ["-a", "resnet18", "--image-size=16", "-b256", "--epochs=1", "-j1", "--deterministic", "--checkpoint-dir"]
    output = run_with_a_kill(patience, *flags, tmp_path / "killed")
    dp.testing.spawn(train_on_digits, 2, *flags, tmp_path / "undisturbed", timeout=15)

    assert re.findall(r"starting at commit \d+ \((\w+)\) on (\w+)", output) == [("fresh", "cuda"), ("memory", "cuda")]
    assert metrics(tmp_path / "killed") == metrics(tmp_path / "undisturbed")
    (row,) = metrics(tmp_path / "killed")
    assert row["loss"] < 2.2 and row["val_images"] == 360  # by chance it would be 2.3
    ours, theirs = (dp.load_checkpoint(tmp_path / name) for name in ("killed", "undisturbed"))
    for item in (lambda saved: saved["model"], lambda saved: saved["optimizer"]["state"]):
        torch.testing.assert_close(item(ours), item(theirs), rtol=0, atol=0)
