"""A process that has too few file descriptors left for a context."""

import contextlib
import os
import resource

import pytest

import dualplane as dp
from dualplane.errors import UsageError
from dualplane.testing._processes import run_ranks
from tests.support.failures import assert_blames, both_transports, caught, my_rank, results
from tests.support.torchrun import free_port

LIMIT = 256


@contextlib.contextmanager
def only_spare(count):
    """Use up all descriptors but that many."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (LIMIT, limits[1]))
    taken = []
    with contextlib.suppress(OSError):
        while True:
            taken.append(os.open(os.devnull, os.O_RDONLY))
    for _ in range(count):
        os.close(taken.pop())
    try:
        yield
    finally:
        for descriptor in taken:
            os.close(descriptor)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def _try_with_ever_more(shared_memory, call, spares):
    """The errors, until there are enough descriptors."""
    errors = []
    for spare in spares:
        try:
            with contextlib.ExitStack() as stack:
                parent = stack.enter_context(dp.CommContext(shared_memory=shared_memory)) if call == "split" else None
                with only_spare(spare) if my_rank() == 1 else contextlib.nullcontext():
                    ctx = parent.split(0) if parent else dp.CommContext(shared_memory=shared_memory)
                    stack.enter_context(ctx).barrier()
                    return errors
        except dp.DualplaneError as error:
            errors.append(error)
    raise AssertionError(f"never enough: {errors[-1]}")


def _check_errors(shared_memory, call, spares):
    for errors in results(run_ranks(_try_with_ever_more, 3, shared_memory, call, spares)):
        assert len(errors) >= 2
        for error in errors:
            assert f"limit of {LIMIT} open files" in str(error)
            assert "ulimit -n" in str(error)


def test_every_rank_of_a_split_is_told_the_limit():
    _check_errors(True, "split", [0, 16, 100])


@pytest.mark.long
@both_transports
@pytest.mark.parametrize("call", ["split", "open"])
def test_any_number_is_either_refused_or_enough(shared_memory, call):
    _check_errors(shared_memory, call, range(4, 80, 2))


def _reach_the_store_with_none(port, rank, spare):
    del os.environ["TORCHELASTIC_USE_AGENT_STORE"]
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_PORT=str(port))
    with only_spare(spare):
        return caught(dp.CommContext, timeout=5)


@pytest.mark.parametrize(("rank", "spare"), [(0, 4), (1, 0)])
def test_too_few_for_the_store(rank, spare):
    [error] = results(run_ranks(_reach_the_store_with_none, 1, free_port(), rank, spare))
    assert_blames(error, UsageError, [rank], f"limit of {LIMIT} open files")
