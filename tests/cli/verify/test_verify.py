"""`dualplane verify` on whole scripts."""

import os
import signal
import sys
from pathlib import Path

import pytest

import dualplane as dp
from dualplane.cli import main
from dualplane.elastic.commit.saving import rescue
from dualplane.system import lifetime
from tests.cli.verify import scripts
from tests.support.torchrun import Job
from tests.support.verify import start_verify, verify

SCRIPT = scripts.__file__


def contents(*folders):
    paths = (path for folder in folders for path in (folder, *folder.rglob("*")))
    return {path: (path.lstat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths}


@pytest.mark.long
def test_a_sound_script_passes_and_real_work_is_left_alone(tmp_path):
    with dp.CommContext(device="cpu") as ctx:
        scripts.pretrain(ctx, dp.Checkpoints(tmp_path / "pretrained"), 1)
    with Job([sys.executable, SCRIPT, "die_unsaved"], cwd=tmp_path) as real:
        assert real.wait().returncode == 1
    (dead,) = (launch for launch in lifetime.launches() if launch.name.startswith(f"{real.pid}-"))
    kept = [tmp_path / "pretrained", tmp_path / "second", dead.folder]
    before = contents(*kept)
    try:
        flags = ["--nnodes=1:4", "--rdzv-endpoint=127.0.0.1:1", "--nproc-per-node=3"]
        code, output = verify(tmp_path, *flags, "-m", "tests.cli.verify.scripts", "stages")
        assert contents(*kept) == before
    finally:
        rescue.release(dead.name)
    assert code == 0, output
    assert "world size is 3" in output and "ended after 5 commits" in output and "noise" not in output
    assert sorted(os.listdir(tmp_path)) == ["notes", "pretrained", "second"]
    assert dp.load_checkpoint(tmp_path / "second")["step"] == 77
    resumes = set((tmp_path / "notes").read_text().splitlines())
    assert resumes >= {"first 1 memory", "first 2 memory", "first 3 disk", "second 4 disk", "second 5 memory"}


@pytest.mark.long
def test_a_script_that_changes_its_frozen_weights_passes(tmp_path):
    code, output = verify(tmp_path, SCRIPT, "unfreeze_and_merge")
    assert code == 0 and "ended after 5 commits" in output, output


@pytest.mark.long
@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (
            ["--nproc-per-node=2", SCRIPT, "forget_a_generator", "1"],
            ["in commit 3:\n  item 'model', key ['bias'], on rank 1: float32[2] #", "has undeclared state"],
        ),
        (
            ["--no-python", sys.executable, SCRIPT, "read_the_clock"],
            ["in commit 1:\n  item 'log', key ['time'], on rank 0: ", "is not deterministic"],
        ),
        ([SCRIPT, "crash_at_a_resume", "0"], ["after a kill: rank 0 exited with code 1", "| ValueError: no warm-up"]),
        ([SCRIPT, "skip_in_every_epoch"], ["one early kill", "in commit 3:", "has undeclared state"]),
        ([SCRIPT, "only_sync"], ["no commit to compare", "| nothing to do"]),
    ],
    ids=["undeclared", "clock", "crash", "late", "no-commit"],
)
def test_a_fault_is_named(tmp_path, words, expected):
    code, output = verify(tmp_path, *words)
    assert code == 1 and all(text in output for text in expected), output
    assert len(output.splitlines()) < 35


@pytest.mark.long
def test_ctrl_c_leaves_nothing(tmp_path):
    with start_verify(tmp_path, "--nproc-per-node=2", SCRIPT, "hang") as job:
        job.until(Path(tmp_path, "hanging at 1").exists)
        os.killpg(job.pid, signal.SIGINT)
        code, output = job.wait()
    assert code == 130 and "Traceback" not in output
    assert os.listdir(tmp_path) == ["hanging at 1"]


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ([], 2, "training_script"),
        (["--commits=0", SCRIPT], 2, "--commits: must be a whole number"),
        (["--nproc-per-node=0", SCRIPT], 1, "--nproc-per-node"),
        (["--nproc-per-node=many", SCRIPT], 1, "--nproc-per-node=many"),
        (["missing.py"], 1, "no script 'missing.py'"),
        (["--no-python", "-m", "sh"], 1, "not both"),
    ],
)
def test_bad_arguments_are_named(words, code, message, capsys):
    with pytest.raises(SystemExit) as info:
        sys.exit(main(["verify", *words]))
    assert info.value.code == code and message in capsys.readouterr().err


@pytest.mark.long
def test_drop_in_gives_the_script_the_backend(tmp_path):
    script = "import torch.distributed as d; d.init_process_group('nccl'); print('by', type(d.group.WORLD).__module__)"
    (tmp_path / "train.py").write_text(script)
    assert "by dualplane." in verify(tmp_path, "--drop-in", "train.py").output
