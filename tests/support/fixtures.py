"""The `ranks` fixture: warm ranks for each set-up, which last as long as the tests of one folder."""

import pytest

from tests.support.setups import SETUPS, Pool, param


def pytest_generate_tests(metafunc):
    is_chosen = any("setup" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))
    if "setup" in metafunc.fixturenames and not is_chosen:
        metafunc.parametrize("setup", [param(name) for name in SETUPS])


@pytest.fixture(scope="session")
def pools():
    pools = {name: Pool(setup) for name, setup in SETUPS.items()}
    yield pools
    for pool in pools.values():
        pool.close()


@pytest.fixture
def ranks(pools, setup):
    """Runs a function on the ranks of each set-up in turn, or of those that `@on` names."""
    return pools[setup]
