import pytest

from dualplane.elastic import lifetime
from tests.launch.support import Journal


@pytest.fixture
def journal(tmp_path):
    yield Journal(tmp_path)
    lifetime.sweep()
