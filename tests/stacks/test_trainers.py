"""A context opened inside another framework's job adopts its process group, and leaves it working."""

from __future__ import annotations

import importlib.util
from pathlib import Path

import pytest

from tests.support.torchrun import run_torchrun, without_optional_packages

pytestmark = pytest.mark.long

LEAN = without_optional_packages("transformers")


@pytest.mark.parametrize("package", ["accelerate", "lightning"])
def test_the_group_is_adopted_and_left_working(package, tmp_path):
    if importlib.util.find_spec(package) is None:  # importing it here would take seconds
        pytest.skip(f"{package} is not installed")
    returncode, output = run_torchrun(Path(__file__).with_name(f"{package}_script.py"), cwd=tmp_path, env=LEAN)
    assert returncode == 0, output
    assert "rank 0 is done" in output
    assert "rank 1 is done" in output


def test_lightning_trains_a_dp_ddp(tmp_path):
    if importlib.util.find_spec("lightning") is None:
        pytest.skip("lightning is not installed")
    returncode, output = run_torchrun(Path(__file__).with_name("lightning_ddp_script.py"), cwd=tmp_path, env=LEAN)
    assert returncode == 0, output
