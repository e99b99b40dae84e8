import importlib.util

import pytest

from tests.integrations.support import Launcher

if importlib.util.find_spec("lightning") is None:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="package")
def launcher():
    modules = "tests.integrations.lightning.script", "dualplane.integrations.lightning", "torch._dynamo"
    launcher = Launcher(*modules)
    yield launcher
    launcher.close()
