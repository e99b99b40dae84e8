"""`dualplane export` of a LightningModule, and of the network inside it."""

import pytest
from safetensors.torch import load_file

from dualplane.cli import main
from tests.integrations.lightning import script
from tests.integrations.support import Start, assert_same_bits

pytestmark = pytest.mark.long


def test_the_module_and_its_network(launcher, tmp_path, capsys):
    outcome = launcher.run(script.train, tmp_path, [Start(2)], elastic={"checkpoints": True}, max_steps=2)
    for item, prefix in (("model", ""), ("model.net", "net.")):
        assert main(["export", str(tmp_path / "commits"), str(tmp_path / item), "--item", item]) == 0
        expected = {key.removeprefix(prefix): one for key, one in outcome.results[0]["weights"].items()}
        assert_same_bits(load_file(tmp_path / item / "model.safetensors"), expected)
    assert capsys.readouterr().out.count("export it with --item model.net.") == 1
