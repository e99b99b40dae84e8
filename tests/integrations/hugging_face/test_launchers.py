"""The same script under each real launcher."""

import pytest
import torch

from tests.integrations.hugging_face import launched, script
from tests.integrations.support import FLAGS, RUN, Start, assert_same_bits
from tests.support.torchrun import TORCHRUN, Job, without_optional_packages

pytestmark = [pytest.mark.long, pytest.mark.timeout(300)]

COMMANDS = {
    "torchrun": (*TORCHRUN, *FLAGS, "--max-restarts=2", launched.__file__, "plain"),
    "drop-in": (*RUN, "--drop-in", *FLAGS, launched.__file__, "plain"),
    "run_elastic": (*RUN, *FLAGS, launched.__file__, "run_elastic"),
}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_killed_job_ends_with_the_bits_of_a_stock_run(launcher, tmp_path, name):
    stock = launcher.run(script.fine_tune, tmp_path / "stock", [Start(2)])
    env = {} if name == "drop-in" else without_optional_packages("peft")  # Its preloading should meet them all.
    with Job([*COMMANDS[name], tmp_path], env=env | {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}) as job:
        code, output = job.wait(280)
    assert code == 0, output
    assert output.count("Recovered commit") == len(launched.KILLS), output
    assert_same_bits(torch.load(tmp_path / "weights"), stock.results[0]["weights"])
    assert (tmp_path / "notes").read_text().count('"step"') == 12
