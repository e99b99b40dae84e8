from datetime import timedelta

import pytest

from dualplane.config import LONGEST_TIMEOUT, Options
from dualplane.errors import UsageError
from dualplane.formatting import name_ranks


@pytest.fixture(autouse=True)
def _no_variables(monkeypatch):
    for name in ("TIMEOUT", "DATA_BACKEND", "SHARED_MEMORY"):
        monkeypatch.delenv(f"DUALPLANE_{name}", raising=False)


def test_defaults(monkeypatch):
    monkeypatch.setenv("DUALPLANE_TIMEOUT", " ")
    monkeypatch.setenv("DUALPLANE_ALLOW_PICKLE", "1")  # only the program itself may allow that
    expected = {"data_backend": "auto", "timeout": 600, "shared_memory": True, "allow_pickle": False}
    assert Options.resolve(timeout=None).model_dump() == expected


def test_arguments_come_before_variables(monkeypatch):
    monkeypatch.setenv("DUALPLANE_TIMEOUT", "2.5")
    monkeypatch.setenv("DUALPLANE_SHARED_MEMORY", "0")
    monkeypatch.setenv("DUALPLANE_DATA_BACKEND", "gloo")
    assert Options.resolve() == Options(timeout=2.5, shared_memory=False, data_backend="gloo")
    given = {"timeout": 7, "shared_memory": True, "data_backend": "auto"}
    assert Options.resolve(**given) == Options(**given)


@pytest.mark.parametrize(("timeout", "seconds"), [(timedelta(minutes=2), 120), (float("inf"), LONGEST_TIMEOUT)])
def test_timeouts(timeout, seconds):
    assert Options.resolve(timeout=timeout).timeout == seconds


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), True, timedelta(0), [1], "soon"])
def test_a_bad_timeout(timeout):
    with pytest.raises(UsageError, match=r"timeout=.* is not valid: a timeout is a positive number"):
        Options.resolve(timeout=timeout)


@pytest.mark.parametrize(("name", "text"), [("TIMEOUT", "10m"), ("SHARED_MEMORY", "maybe"), ("DATA_BACKEND", "mpi")])
def test_a_bad_variable_is_named(monkeypatch, name, text):
    monkeypatch.setenv(f"DUALPLANE_{name}", text)
    with pytest.raises(UsageError, match=f"DUALPLANE_{name}='{text}' is not valid"):
        Options.resolve()


@pytest.mark.parametrize(
    ("ranks", "text"),
    [
        ([3], "rank 3"),
        ([1, 0], "ranks 0, 1"),
        ([0, *range(2, 1000)], "ranks 0, 2-999"),
        (range(0, 1000, 2), "ranks 0, 2, 4, 6, 8, 10 and 494 more"),
    ],
)
def test_naming_ranks(ranks, text):
    assert name_ranks(ranks) == text
