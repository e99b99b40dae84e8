"""What a reduction of Python numbers computes. It is Python's own arithmetic, so ints are exact."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

TYPES = (bool, int, float, complex)


def widen(number: Any, op: str, scale: float | None) -> Any:
    if op in ("any", "all"):
        return bool(number)
    if scale is not None:
        return _scaled(number, operator.mul, scale)
    return int(number) if op == "sum" and isinstance(number, bool) else number


def combine(numbers: Sequence[Any], op: str) -> Any:
    """From left to right. NaN propagates."""
    if op in ("min", "max", "any", "all"):
        if any(number != number for number in numbers):
            return math.nan
        return min(numbers) if op in ("min", "all") else max(numbers)
    if op == "prod" and all(isinstance(number, bool) for number in numbers):
        return all(numbers)
    return functools.reduce(functools.partial(_apply, operator.mul if op == "prod" else operator.add), numbers)


def conclude(total: Any, op: str, ranks: int) -> Any:
    return _scaled(total, operator.truediv, ranks) if op == "mean" else total


def _scaled(number: Any, how: Callable[[Any, Any], Any], factor: float) -> Any:
    if isinstance(number, complex):
        return complex(how(number.real, factor), how(number.imag, factor))
    return _apply(how, number, factor)


def _apply(how: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    """Where Python would raise for an int that is too large for a float, give what floats give."""
    try:
        return how(a, b)
    except OverflowError:
        return how(_saturated(a), _saturated(b))


def _saturated(number: Any) -> Any:
    if isinstance(number, int) and number.bit_length() > 1023:
        return math.inf if number > 0 else -math.inf
    return number
