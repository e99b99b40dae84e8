"""The order of an epoch's samples. Saved positions refer to it, so no release may change what these functions give."""

import math
import struct
from collections.abc import Callable
from weakref import WeakValueDictionary

import numpy as np
import xxhash
from numpy.typing import NDArray

Places = NDArray[np.int64]
Order = Callable[[Places], Places]  # from places in the epoch to the indices of the samples there

LARGEST_TABLE = 2**21  # Shuffling this many indices outright takes tens of milliseconds.
_ROUNDS = 8

# Those in use, so that a rollback within an epoch neither shuffles again nor holds a second one.
_tables: WeakValueDictionary[tuple[int, int, int], Places] = WeakValueDictionary()


def hash_words(*key: object) -> tuple[int, ...]:
    """Four 32-bit seeds for a key."""
    return struct.unpack("<4I", xxhash.xxh3_128_digest(repr(key).encode()))


def shuffled_table(size: int, seed: int, epoch: int) -> Order:
    """An exactly uniform shuffle, whose time and memory grow with the size."""
    table = _tables.get((size, seed, epoch))
    if table is None:
        table = np.arange(size)
        # RandomState, because numpy keeps its stream the same in every release.
        np.random.RandomState(hash_words("order", seed, epoch)).shuffle(table)
        _tables[size, seed, epoch] = table
    return table.take


class LazyShuffle:
    """A pseudorandom permutation of `range(size)` that is computed for just the places that are asked for.

    It is a Feistel network on a grid that is about square: each round moves every cell along one axis, by a keyed hash
    of its place on the other, which can be undone and so loses no cell. The grid has a few cells too many. One that
    lands on those goes through the network again, until it is back in range (cycle walking).

    Only unsigned 64-bit arithmetic is used, so the result depends on no library's generators.
    """

    def __init__(self, size: int, seed: int, epoch: int) -> None:
        height = math.isqrt(size)
        width = -(-size // height)
        self._size = np.uint64(size)
        self._height = np.uint64(height)
        self._width = np.uint64(width)
        words = [hash_words("round", seed, epoch, number) for number in range(_ROUNDS)]
        self._keys = [np.uint64(high << 32 | low) for high, low, _, _ in words]

    def __call__(self, places: Places) -> Places:
        cells = self._permute(places.astype(np.uint64))
        while (outside := cells >= self._size).any():
            cells[outside] = self._permute(cells[outside])
        return cells.astype(np.int64)

    def _permute(self, cells: NDArray[np.uint64]) -> NDArray[np.uint64]:
        rows, columns = np.divmod(cells, self._width)
        for row_key, column_key in zip(self._keys[::2], self._keys[1::2], strict=True):
            rows = (rows + _scramble(columns + row_key)) % self._height
            columns = (columns + _scramble(rows + column_key)) % self._width
        permuted: NDArray[np.uint64] = rows * self._width + columns
        return permuted


def _scramble(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """A hash of 63 bits, to which a row or column can be added without overflow. The multipliers are SplitMix64's."""
    words = (words ^ words >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return (words ^ words >> np.uint64(31)) >> np.uint64(1)
