"""The same script under each real launcher."""

import sys

import pytest
import torch

from tests.integrations.lightning import launched, script
from tests.integrations.support import FLAGS, RUN, Start, assert_same_bits
from tests.support.torchrun import TORCHRUN, Job, without_optional_packages

pytestmark = [pytest.mark.long, pytest.mark.timeout(400)]

COMMANDS = {
    "torchrun": (*TORCHRUN, *FLAGS, "--max-restarts=2", launched.__file__, "plain"),
    "drop-in": (*RUN, "--drop-in", *FLAGS, launched.__file__, "plain"),
    "run_elastic": (*RUN, *FLAGS, launched.__file__, "run_elastic"),
    "its own": (sys.executable, launched.__file__, "checkpoints"),
}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_killed_job_ends_with_the_bits_and_the_logs_of_a_stock_run(launcher, tmp_path, name):
    stock = launcher.run(script.train, tmp_path / "stock", [Start(2)])
    folder = tmp_path / "ours"
    folder.mkdir()
    env = {} if name == "drop-in" else without_optional_packages("transformers")  # Its preloading should meet them all.
    for _ in range(1 + len(launched.KILLS) if name == "its own" else 1):  # Lightning's launcher restarts nothing.
        with Job([*COMMANDS[name], folder], env=env | {"GLOO_SOCKET_IFNAME": "lo"}) as job:
            code, output = job.wait(300)
    assert code == 0, output
    assert (folder / "starts-0").stat().st_size == 1 + len(launched.KILLS), output
    assert_same_bits(torch.load(folder / "weights"), stock.results[0]["weights"])
    assert (folder / "notes").read_text().count('"step"') == 12
    assert script.files_of(folder) == script.files_of(tmp_path / "stock")
