"""Stock programs give the right results under `dualplane run --drop-in`."""

import re

import pytest
import torch

from tests.launch.drop_in_programs import awkward_tensors, frameworks, on_gpus
from tests.launch.support import start_drop_in
from tests.support.torchrun import run_torchrun, without_optional_packages

pytestmark = pytest.mark.long


def test_tensors_that_gloo_or_nccl_get_wrong():
    with start_drop_in("-m", awkward_tensors.__name__) as job:
        code, output = job.wait()
    assert code == 0, output
    assert sorted(re.findall(r"^(\S+) by dualplane\.", output, re.MULTILINE)) == sorted(
        ["nccl", "gloo", "cpu:gloo,cuda:nccl"] * 2
    )


@pytest.mark.gpu
def test_a_script_on_gpus_is_killed_and_starts_again_warm(tmp_path):
    env = {"DUALPLANE_DATA_BACKEND": "nccl", "NCCL_SOCKET_IFNAME": "lo"}
    with start_drop_in(on_gpus.__file__, tmp_path, max_restarts=1, env=env) as job:
        code, output = job.wait()
    assert code == 0, output
    assert re.findall(r"^from step (.*)", output, re.MULTILINE) == ["0, cold"] * 2 + ["2, warm"] * 2, output
    assert re.findall(r"^weight (.*)", output, re.MULTILINE) == ["[[-6.0, -6.0]]"] * 2


@pytest.mark.timeout(240)
@pytest.mark.parametrize(("program", "package"), [("hugging_face", "transformers"), ("lightning", "lightning")])
def test_a_framework_ends_with_the_weights_that_gloo_gives(program, package, tmp_path):
    pytest.importorskip(package)
    env = without_optional_packages("peft", *{"transformers"} - {package}) | {"HF_HUB_OFFLINE": "1"}
    code, output = run_torchrun(frameworks.__file__, program, tmp_path / "gloo", env=env)
    assert code == 0, output
    with start_drop_in(frameworks.__file__, program, tmp_path / "ours", env=env) as job:
        code, output = job.wait()
    assert code == 0, output
    for rank in range(2):
        stock, expected = torch.load(tmp_path / f"gloo/{rank}.pt")
        ours, results = torch.load(tmp_path / f"ours/{rank}.pt")
        assert ours["backend"] == stock["backend"] == "gloo"
        assert ours["home"].startswith("dualplane.") and stock["home"].startswith("torch.")
        torch.testing.assert_close(results, expected, rtol=0, atol=0)
