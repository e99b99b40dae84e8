"""The Trainer example on a tiny random GPT-2."""

import re
import sys

import pytest
from safetensors.torch import load_file

from tests.examples.support import EXAMPLES
from tests.examples.test_gpt2 import TEXT, write_tiny_model
from tests.integrations.support import assert_same_bits
from tests.support.torchrun import Job, without_optional_packages
from tests.support.verify import verify

pytestmark = pytest.mark.long

pytest.importorskip("peft")

SCRIPT = (EXAMPLES / "lora_trainer/main.py", "text", "--model=tiny", "--length=8")


@pytest.fixture
def folder(tmp_path):
    write_tiny_model(tmp_path / "tiny", dropout=0.1)
    (tmp_path / "text").write_text(TEXT)
    return tmp_path


@pytest.mark.timeout(300)
def test_a_killed_run_logs_and_saves_what_an_undisturbed_one_does(folder):
    run = (sys.executable, "-m", "dualplane", "run", "--drop-in", "--standalone", "--local-addr=127.0.0.1")
    env = without_optional_packages() | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    losses = {}
    for name, flags in (("calm", ()), ("killed", ("--kill-at=3",))):
        command = [*run, "--nproc-per-node=2", *SCRIPT, *flags, f"--output={name}", f"--checkpoint-dir={name}-commits"]
        with Job(command, cwd=folder, env=env) as job:
            code, output = job.wait(140)
        assert code == 0, output
        losses[name] = re.findall(r"'loss': '(.*?)'", output)
    assert "Recovered commit 2 from memory" in output
    assert losses["killed"] == losses["calm"] and len(losses["calm"]) == 6
    assert_same_bits(*(load_file(folder / name / "adapter_model.safetensors") for name in losses))


@pytest.mark.timeout(400)
def test_it_passes_dualplane_verify(folder):
    code, output = verify(
        folder, "--commits=2", "--nproc-per-node=1", *SCRIPT, timeout=380, env=without_optional_packages()
    )
    assert code == 0, output
