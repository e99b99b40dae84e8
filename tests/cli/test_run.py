"""`dualplane run` changes torchrun's defaults, and nothing that the user has said."""

import os
import sys

import pytest
from torch.distributed import run as torchrun

from dualplane import __version__
from dualplane.cli import main, run
from tests.support.torchrun import Job

pytestmark = pytest.mark.long


def configure(line):
    return torchrun.config_from_args(run.parse(line.split()))


def test_a_job_that_can_resize_gets_the_elastic_settings():
    config, _, arguments = configure("--nnodes 1:3 --rdzv-endpoint a:1 --role mine train.py --nnodes 9 -- -h")
    assert (config.rdzv_backend, config.max_restarts, config.role) == ("c10d", 20, "mine")
    assert config.rdzv_configs.items() >= run.RENDEZVOUS.items()
    assert arguments[-5:] == ["train.py", "--nnodes", "9", "--", "-h"]


def test_flags_and_variables_win(monkeypatch):
    config, _, _ = configure(
        "--nnodes=1:3 --rdzv_endpoint=a:1 --max_restarts=0 --rdzv-conf=last_call_timeout=9,x=1 t.py"
    )
    assert config.max_restarts == 0
    assert config.rdzv_configs.items() >= {**run.RENDEZVOUS, "last_call_timeout": "9", "x": "1"}.items()
    monkeypatch.setenv("PET_MAX_RESTARTS", "7")
    assert configure("train.py")[0].max_restarts == 7


def test_a_static_launch_stays_static():
    config, _, _ = configure("--nnodes 2 --node-rank 1 --rdzv-endpoint a:1 train.py")
    assert (config.rdzv_backend, config.rdzv_configs["rank"]) == ("static", 1)


@pytest.mark.parametrize(("nnodes", "message"), [("1:3", "--rdzv-endpoint"), ("two", "MIN:MAX"), ("3:1", "MIN <= MAX")])
def test_bad_sizes_are_explained(nnodes, message, capsys):
    assert main(["run", "--nnodes", nnodes, "train.py"]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "text"), [(["--help"], "inspect"), (["--version"], __version__), (["run", "--help"], "--nproc-per-node")]
)
def test_help(words, text, capsys):
    with pytest.raises(SystemExit) as info:
        main(words)
    assert info.value.code == 0 and text in capsys.readouterr().out


def test_workers_are_restarted_and_their_exit_code_passes_through():
    command = os.path.join(os.path.dirname(sys.executable), "dualplane")
    script = "echo try $TORCHELASTIC_RESTART_COUNT $TORCH_DISABLE_SHARE_RDZV_TCP_STORE; exit 5"
    with Job([command, "run", "--standalone", "--local-addr=127.0.0.1", "--no-python", "sh", "-c", script]) as job:
        code, output = job.wait()
    assert code == 5
    assert [line for line in output.splitlines() if line.startswith("try")] == [f"try {n} 1" for n in range(4)]
