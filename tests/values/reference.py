"""What one process makes of a reduction, in Python's own numbers and by the rules in docs/reductions.md."""

import math

import torch

from tests.support.tensors import numbers_in

OPS = ["sum", "mean", "min", "max", "prod", "any", "all"]
_FUNCTIONS = {"sum": sum, "mean": sum, "min": min, "max": max, "prod": math.prod, "any": any, "all": all}


def ops_for(dtype):
    return [op for op in OPS if not (dtype.is_complex and op in ("min", "max"))]


def result_dtype(dtype, op, scaled=False):
    if op in ("any", "all"):
        return torch.bool
    if (op == "mean" or scaled) and not (dtype.is_floating_point or dtype.is_complex):
        return torch.float64
    if dtype == torch.bool:
        return torch.int64 if op == "sum" else dtype
    is_narrow = not (dtype.is_floating_point or dtype.is_complex) and dtype.itemsize < 8
    return torch.int64 if is_narrow and op in ("sum", "prod") else dtype


def reduced(shares, op, scales=None):
    """The reduction of dense CPU tensors."""
    dtype, rows = result_dtype(shares[0].dtype, op, scales is not None), [numbers_in(share) for share in shares]
    if scales is not None:
        rows = [[number * scale for number in row] for row, scale in zip(rows, scales, strict=True)]
    totals = [_FUNCTIONS[op](column) for column in zip(*rows, strict=True)]
    if op == "mean":
        totals = [total / len(shares) for total in totals]
    if dtype.is_floating_point or dtype.is_complex:
        exact = torch.tensor(totals, dtype=torch.complex128 if dtype.is_complex else torch.float64)
    else:
        exact = torch.tensor([(total + 2**63) % 2**64 - 2**63 for total in totals], dtype=torch.int64)
    return exact.to(dtype).view(shares[0].shape)


def assert_equal(actual, expected, note=""):
    """Equal as numbers: any NaN is as good as another, and zero has no sign."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), f"{note}: {actual!r} is not {expected!r}"
    got, wanted = numbers_in(actual), numbers_in(expected)
    assert got == wanted or all(a == b or (a != a and b != b) for a, b in zip(got, wanted, strict=True)), (
        f"{note}: {got} is not {wanted}"
    )
