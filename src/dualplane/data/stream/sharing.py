"""Which samples change ranks, so that the shares of each step differ by at most one. As few as can be do."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from dualplane.data.order import Places
from dualplane.data.stream.merge import Stretch


class Shares(NamedTuple):
    """Who gets the samples of some consecutive steps."""

    sizes: Places  # of the shares, by step and rank
    places: Places  # the samples in order. A step's first is there once more for each rank that has no share.
    takers: Places  # the rank that gets each of `places`
    has_moves: bool


def is_even(stretch: Stretch, batch_size: int, world_size: int) -> bool:
    """A quick test for the usual case: that each step takes equally many samples from every rank."""
    if world_size == 1:
        return True
    splits = Counter(split % world_size for split in stretch.splits)
    is_balanced = len(splits) == world_size and len(set(splits.values())) == 1
    return is_balanced and batch_size % len(stretch.splits) == 0 and len(set(stretch.counts)) == 1


def share_out(readers: Places, batch_size: int, world_size: int) -> Shares:
    """The shares, given the rank that has read each sample. Those of a step do not depend on the steps around it."""
    places = np.arange(len(readers))
    steps = -(-len(readers) // batch_size)
    cells = places // batch_size * world_size + readers
    held = np.bincount(cells, minlength=steps * world_size).reshape(steps, world_size)
    if held.min() > 0 and (held.max(axis=1) - held.min(axis=1)).max() <= 1:
        return Shares(held, places, readers, has_moves=False)

    each, extra = np.divmod(held.sum(axis=1, keepdims=True), world_size)
    standing = np.argsort(np.argsort(-held, axis=1, kind="stable"), axis=1)
    sizes = each + (standing < extra)

    # Both lists go step by step, and in each step as many samples are spare as are lacking.
    counts = held.ravel()
    is_spare = places >= np.repeat(counts.cumsum() - counts + sizes.ravel(), counts)
    spare = np.argsort(cells, kind="stable")[is_spare]
    lacking = np.repeat(np.arange(len(counts)) % world_size, np.maximum(sizes - held, 0).ravel())
    takers = readers.copy()
    takers[spare] = lacking

    idle_steps, idle_ranks = np.nonzero(sizes == 0)
    firsts = idle_steps * batch_size
    return Shares(sizes, np.insert(places, firsts, firsts), np.insert(takers, firsts, idle_ranks), has_moves=True)
