"""Giving an object another's value in place, so that whoever holds it sees the change."""

from typing import Any

import numpy as np

from dualplane import rng

TYPES = (np.ndarray, set, bytearray, *rng.GENERATORS)


def overwrite(old: Any, new: Any) -> bool:
    """Write a value into another of its class. False if that is none of the TYPES, or an array that cannot take it."""
    if isinstance(old, np.ndarray) and old.flags.writeable and (old.shape, old.dtype) == (new.shape, new.dtype):
        old[...] = new
    elif isinstance(old, rng.GENERATORS):
        rng.set_state(old, rng.get_state(new))
    elif isinstance(old, set):
        old.clear()
        old.update(new)
    elif isinstance(old, bytearray):
        old[:] = new
    else:
        return False
    return True
