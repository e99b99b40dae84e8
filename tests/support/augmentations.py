"""Augmentations that a program keeps in a file of their own, each with a generator of its own."""

import numpy as np

_FIRST, _SECOND = np.random.default_rng(5), np.random.default_rng(5)


class Jitter:
    generator = np.random.default_rng(5)


def named():
    return _FIRST.random()


def imported():
    return _SECOND.random()
