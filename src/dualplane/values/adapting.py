"""Making the ranks' values alike, where they differ and yet have one right reduction.

A key that a rank's tally lacks counts as zero there, and a numpy scalar that meets another type of number counts as a
Python number. This runs only once the ranks have found that they disagree, so it costs other calls nothing.
"""

import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dualplane.codec import flatten
from dualplane.collectives.reduce import scalars

AllGather = Callable[[Any], list[Any]]
Keys = dict[Any, Any]  # for each key of a tally, the keys of the tally that stands there, or None


def can_adapt(values: Sequence[Any]) -> bool:
    leaves = (leaf for value in values for leaf in flatten(value, _is_tally).leaves)
    return any(_is_tally(leaf) or isinstance(leaf, np.generic) for leaf in leaves)


def adapt(values: Sequence[Any], all_gather: AllGather) -> Any:
    """`values`, as they meet the other ranks'. Every rank must call it."""
    return _with_like_scalars(_with_all_keys(values, all_gather), all_gather)


def _is_tally(value: Any) -> bool:
    """Whether it is a dict that itself reads a missing key as zero."""
    return type(value) is Counter or (type(value) is defaultdict and value.default_factory in (int, float, Counter))


def _with_all_keys(values: Sequence[Any], all_gather: AllGather) -> Any:
    tree = flatten(values, _is_tally)
    places = list(zip(tree.paths(), tree.leaves, strict=True))
    everyones = all_gather({path: _keys_of(leaf) for path, leaf in places if _is_tally(leaf)})
    return tree.rebuild([_filled(leaf, [theirs.get(path) for theirs in everyones]) for path, leaf in places])


def _keys_of(value: Any) -> Keys | None:
    return {key: _keys_of(item) for key, item in value.items()} if _is_tally(value) else None


def _filled(value: Any, everyones: Sequence[Keys | None]) -> Any:
    """A tally's keys come in the order of the ranks, so that `most_common` breaks ties alike on all."""
    if not _is_tally(value):
        return value
    known = [keys for keys in everyones if keys is not None]
    own = copy.copy(value)  # Reading a defaultdict changes it.
    filled = copy.copy(value)
    filled.clear()
    for key in dict.fromkeys(key for keys in known for key in keys):
        filled[key] = _filled(own[key], [keys.get(key) for keys in known])
    return filled


def _with_like_scalars(values: Sequence[Any], all_gather: AllGather) -> Any:
    tree = flatten(values)
    places = list(zip(tree.paths(), tree.leaves, strict=True))
    mine = {
        path: f"numpy {leaf.dtype.name}" if isinstance(leaf, np.generic) else "Python"
        for path, leaf in places
        if isinstance(leaf, np.generic) or type(leaf) in scalars.TYPES
    }
    unlike = {path for theirs in all_gather(mine) for path, form in theirs.items() if mine.get(path, form) != form}
    return tree.rebuild(
        [leaf.item() if path in unlike and isinstance(leaf, np.generic) else leaf for path, leaf in places]
    )
