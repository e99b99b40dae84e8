"""What a failure looks like from outside the job."""

import json
import os
import re
from pathlib import Path

import pytest

import dualplane as dp
from tests.support.failures import play
from tests.support.torchrun import run_torchrun

pytestmark = pytest.mark.long


def test_the_summary_s_root_cause_is_the_first_failure_with_its_traceback():
    code, output = run_torchrun(Path(__file__).with_name("failing_script.py"), nproc=3)
    root_cause = output.partition("Root Cause")[2]
    assert code == 1
    assert re.search(r"rank +: 2 ", root_cause), output
    assert "in load_batch" in root_cause
    assert "KeyError: 'no such sample'" in root_cause
    assert "RemoteError" not in root_cause


def _fail_with_an_error_file(ctx, directory):
    os.environ["TORCHELASTIC_ERROR_FILE"] = str(directory / f"{ctx.rank}.json")
    ctx.barrier()
    if ctx.rank == 1:
        int("seven")
    ctx.barrier()


def _read(path):
    return json.loads(path.read_text())["message"]["extraInfo"]


def test_survivors_pass_the_cause_to_their_own_host_s_summary_and_come_after_it(tmp_path):
    assert isinstance(play(_fail_with_an_error_file, 2, tmp_path)[0].error, dp.RemoteError)
    survivor, cause = _read(tmp_path / "0.json"), _read(tmp_path / "1.json")
    assert 'int("seven")' in survivor["py_callstack"]
    assert int(cause["timestamp"]) < int(survivor["timestamp"])
