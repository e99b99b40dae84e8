import pytest

from dualplane.elastic.commit.saving import rescue
from tests.launch.support import Journal


@pytest.fixture
def journal(tmp_path):
    yield Journal(tmp_path)
    rescue.sweep()
