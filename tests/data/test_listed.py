"""ElasticLoader(batches=fn)."""

import itertools
import random

import numpy as np
import pytest
import torch

import dualplane as dp
from tests.data.support import at_size, flat, take_steps, three_ranks
from tests.data.test_loader import draws, make, make_all, seed_everything, values

EPOCHS = [[[4, 0, 0, 7, 2], [], [1], np.array([9, 8]), range(7), []], [torch.tensor([3, 5, 6])], []]


def run(ctx, options, state=None, steps=None):
    loader = dp.ElasticLoader(ctx, range(10), **{"batches": EPOCHS.__getitem__} | options)
    if state is not None:
        loader.load_state_dict(state)
    return take_steps(ctx, loader, steps), loader.state_dict()


@three_ranks
def test_the_listed_batches_come_at_any_size_and_through_resumes(ranks):
    state, seen = None, []
    for size, steps in [(2, 1), (3, 2), (1, None), (2, None), (3, None)]:
        batches, state = at_size(ranks, size, run, {"max_batch_size": size}, state, steps)[0]
        seen += batches
    assert seen == [[0, 0, 2, 4, 7], [1], [8, 9], list(range(7)), [3, 5, 6]]
    assert state["epoch"] == 3  # for which the function is never asked


def lengths(ctx, max_batch_size):
    loader = dp.ElasticLoader(ctx, range(10), batches=EPOCHS.__getitem__, max_batch_size=max_batch_size)
    return [(len(loader), len([loader.weight for _ in itertools.islice(loader, len(loader))])) for _ in range(2)]


@three_ranks
def test_len_is_that_of_the_present_epoch(ranks):
    assert ranks(lengths, None) == [[(4, 4), (1, 1)]] * 3
    assert ranks(lengths, 1) == [[(7, 7), (1, 1)]] * 3


def test_without_padding_ranks_go_their_own_ways():
    loaders = make_all(range(10), 3, batches=lambda _: [[0], [1, 2, 3, 4], [5, 6]], pad=False)
    for epoch in range(2):
        assert [values(itertools.islice(loader, len(loader))) for loader in loaders] == [
            [[0], [1, 2], [5]],
            [[3], [6]],
            [[4]],
        ]
        assert [loader.epoch for loader in loaders] == [epoch + 1] * 3


STATEFUL = np.random.default_rng()


def careless(epoch):
    order = torch.randperm(10).tolist()
    random.shuffle(order)
    yield from np.array_split(STATEFUL.permutation(np.random.permutation(order)), 3)


def run_carelessly(ctx):
    seed_everything()
    torch.manual_seed(ctx.rank)
    expected = draws()
    seed_everything()
    torch.manual_seed(ctx.rank)
    before, state = run(ctx, {"batches": careless}, steps=1)
    assert draws() == expected
    after, state = run(ctx, {"batches": careless}, state)
    return before + after, run(ctx, {"batches": careless}, state)[0]


@three_ranks
def test_the_function_finds_the_generators_seeded(ranks):
    [(first, second)] = at_size(ranks, 1, run_carelessly)
    assert flat(first) == flat(second) == list(range(10)) and first != second
    assert ranks(run_carelessly)[0] == (first, second)


def differ(ctx):
    with pytest.raises(dp.MismatchError, match=r"what ElasticLoader's batches\(0\) returns") as caught:
        run(ctx, {"batches": lambda _: [[0, 1, 2 + (ctx.rank == 2)]]})
    assert caught.value.ranks == (2,)
    with pytest.raises(dp.DualplaneError, match=r"batches\(0\)\[0\] holds the index 10"):
        run(ctx, {"batches": lambda _: [[8 + ctx.rank]]})
    for steps in (1, None):
        _, state = run(ctx, {}, steps=steps)
        with pytest.raises(dp.StateError, match=r"batches\(0\) returns other lists"):
            run(ctx, {"batches": lambda _: [[4, 0, 0, 7, 2], [1]]}, state)
    with pytest.raises(dp.StateError, match="with batches=, but this loader has 10 samples with shuffle=True"):
        run(ctx, {"batches": None, "global_batch_size": 2}, state)


@three_ranks
def test_a_function_that_differs_between_ranks_or_runs_is_noticed(ranks):
    ranks(differ)


def test_a_function_that_differs_after_a_rollback_is_noticed():
    calls = itertools.count()
    loader = make(range(10), batches=lambda _: [[next(calls)], [9]], pad=False)
    start = loader.state_dict()
    assert values(loader) + values(loader) == [[0], [9], [1], [9]]
    loader.load_state_dict(start)
    with pytest.raises(ValueError, match="other lists than before"):
        values(loader)


@pytest.mark.parametrize(
    ("listed", "message"),
    [
        (None, "must return lists"),
        ([1, 2], r"\[0\] must be a list of integers"),
        ([[0], [1.0]], r"\[1\] must be a list of integers"),
        ([torch.tensor([True])], "not a mask"),
        ([[0, -1]], "holds the index -1, but the dataset has 10"),
    ],
)
def test_bad_batches_are_named(listed, message):
    with pytest.raises(ValueError, match=message):
        values(make(range(10), batches=lambda _: listed, pad=False))


@pytest.mark.parametrize("options", [{"global_batch_size": 2}, {"shuffle": False}, {"drop_last": True}])
def test_batches_excludes_the_options_that_it_replaces(options):
    with pytest.raises(ValueError, match=f"batches or {next(iter(options))}, and not both"):
        make(range(10), batches=careless, **options)


def test_one_of_them_is_needed():
    with pytest.raises(ValueError, match=r"needs global_batch_size.* or else batches"):
        make(range(10))
    with pytest.raises(ValueError, match="batches must be a function"):
        make(range(10), batches=[[0]])
