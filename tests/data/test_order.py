"""The orders of an epoch: that they are permutations, look random, and never change."""

import collections
import itertools
import math
import tracemalloc

import numpy as np
import pytest

from dualplane.data.order import LARGEST_TABLE, LazyShuffle, shuffled_table
from tests.data.test_loader import global_batches, make, make_all, values

LAZY_SIZES = [LARGEST_TABLE + 1, 10**8, 2**40 + 12345]


def assert_uniform(counts):
    """Pearson's test, on both sides: a shuffle that spreads its samples too evenly is not random either."""
    counts = np.asarray(counts)
    freedom = len(counts) - 1
    statistic = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
    assert abs(statistic - freedom) < 4.5 * math.sqrt(2 * freedom)


def assert_independent(first, second, size):
    """Both in their high and their low digits, and in their difference."""
    for digit in (lambda indices: indices // -(-size // 16), lambda indices: indices % 16):
        assert_uniform(np.bincount(16 * digit(first) + digit(second), minlength=256))
    assert_uniform(np.bincount((first - second) % size // -(-size // 256), minlength=256))


@pytest.mark.parametrize("size", [1, 2, 3, 5, 16, 17, 1000, LARGEST_TABLE + 1])
def test_a_lazy_shuffle_holds_each_index_once(size):
    order = LazyShuffle(size, 0, 0)(np.arange(size))
    assert np.array_equal(np.bincount(order), np.ones(size))


def test_every_order_of_a_small_dataset_is_as_likely():
    counts = collections.Counter(tuple(shuffled_table(4, 0, epoch)(np.arange(4))) for epoch in range(1200))
    assert_uniform([counts[order] for order in itertools.permutations(range(4))])


@pytest.mark.parametrize("size", LAZY_SIZES)
def test_samples_at_related_places_are_independent(size):
    order = LazyShuffle(size, 0, 0)
    width = -(-size // math.isqrt(size))
    places = np.arange(0, 40_000, 2)
    for distance in (1, 100_000, 100 * width, size // 2):  # The third is in the same column of the network's grid.
        assert_independent(order(places), order(places + distance), size)


@pytest.mark.parametrize("size", LAZY_SIZES)
@pytest.mark.parametrize(("seed", "epoch"), [(0, 1), (1, 0)])
def test_epochs_and_seeds_are_independent(size, seed, epoch):
    places = np.arange(size - 20_000, size)
    assert_independent(LazyShuffle(size, 0, 0)(places), LazyShuffle(size, seed, epoch)(places), size)


def test_a_sample_does_not_stay_near_its_place():
    size = LARGEST_TABLE + 1
    places = np.arange(0, size, 16)
    order = LazyShuffle(size, 0, 0)(places)
    assert_uniform(np.bincount(places * 16 // size * 16 + order * 16 // size))


def test_any_sample_may_begin_an_epoch():
    size = LARGEST_TABLE + 1
    firsts = np.concatenate([LazyShuffle(size, 0, epoch)(np.array([0])) for epoch in range(1000)])
    assert_uniform(np.bincount(firsts * 32 // size, minlength=32))


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (LARGEST_TABLE, [1856145, 1929903, 29098]),
        (LARGEST_TABLE + 1, [1958124, 1434831, 96131]),
        (2**63 - 1, [1812130625329623675, 1866740097107604593, 6366745726596494973]),
    ],
)
def test_the_order_of_a_large_dataset_never_changes(size, expected):
    assert next(iter(make(range(size), global_batch_size=3))).tolist() == expected  # Saved positions refer to it.


def test_a_huge_epoch_ends_alike_at_any_world_size_and_takes_no_memory():
    size = 10**8
    alone = make(range(size), global_batch_size=7)
    state = alone.state_dict() | {"epoch": 3, "position": size - 1000}
    loaders = make_all(range(size), 3, global_batch_size=7, max_batch_size=2)
    for loader in (alone, *loaders):
        loader.load_state_dict(state)
    tracemalloc.start()
    try:
        expected = values(alone)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()
    assert len(set(itertools.chain(*expected))) == 1000
    assert global_batches(loaders) == expected


@pytest.mark.parametrize("batch_size", [3, 5000, 30_000])
def test_a_long_epoch_has_no_seams(batch_size):
    size = 1000 if batch_size == 3 else 70_001
    loaders = make_all(range(size), 2, global_batch_size=batch_size, shuffle=False)
    starts = range(0, size, batch_size)
    assert global_batches(loaders) == [list(range(size)[start : start + batch_size]) for start in starts]
