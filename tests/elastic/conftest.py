import pytest

import dualplane as dp
from tests.elastic.support import Cluster


@pytest.fixture
def cluster():
    made = Cluster()
    yield made
    made.lose()


@pytest.fixture
def ctx():
    """A world of one, in this process."""
    with dp.CommContext(device="cpu") as made:
        yield made
