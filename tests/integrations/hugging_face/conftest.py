import importlib.util

import pytest

from tests.integrations.support import Launcher

if importlib.util.find_spec("transformers") is None:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="package")
def launcher():
    modules = "tests.integrations.hugging_face.script", "dualplane.integrations.hugging_face", "torch._dynamo"
    launcher = Launcher(*modules, "datasets")
    yield launcher
    launcher.close()
