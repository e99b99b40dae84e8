"""What a reduction of tensors computes, for each dtype and op.

Each rank widens its share into a dtype that both torch and NCCL compute in, shares are combined there, and the
total is narrowed into the result's dtype.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from dualplane.errors import MismatchError
from dualplane.memory.kernels import combine_natively
from dualplane.memory.strides import ORDINARY

OPS = ("sum", "mean", "min", "max", "prod", "any", "all")
_REDUCE_OPS = {"SUM": "sum", "AVG": "mean", "MIN": "min", "MAX": "max", "PRODUCT": "prod"}

_SMALL_FLOATS = [dtype for name, dtype in vars(torch).items() if name.startswith("float8_")]
# The dtype that stands in for each one, in torch and in NCCL. Wider integers wrap to the same bits when narrowed.
WORKING_DTYPE: dict[torch.dtype, torch.dtype] = {
    **{dtype: dtype for dtype in (torch.uint8, torch.int8, torch.int32, torch.int64, torch.float32, torch.float64)},
    **{dtype: dtype for dtype in (torch.complex64, torch.complex128)},
    **dict.fromkeys((torch.float16, torch.bfloat16, *_SMALL_FLOATS), torch.float32),
    **dict.fromkeys((torch.int16, torch.uint16), torch.int32),
    **dict.fromkeys((torch.bool, torch.uint32, torch.uint64), torch.int64),
    torch.complex32: torch.complex64,
}
_KERNELS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "prod": torch.mul,
    "min": lambda a, b, out=None: _extreme(torch.minimum(a, b), a, b, True, out),
    "max": lambda a, b, out=None: _extreme(torch.maximum(a, b), a, b, False, out),
    "band": torch.bitwise_and,  # these three are torch.distributed's alone
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}
_SIGN_BIT = -(1 << 63)


def op_name(op: object) -> str | None:
    """The name of an op that was given as a string or a ReduceOp, if it is one that dualplane has."""
    if isinstance(op, str):
        return op if op in OPS else None
    if isinstance(op, dist.ReduceOp.RedOpType) or type(op) is dist.ReduceOp:
        return next((name for member, name in _REDUCE_OPS.items() if op == getattr(dist.ReduceOp, member)), None)
    return None


def describe_op(op: object) -> str:
    """The op as a call's text has it, which is the same for a name and its ReduceOp."""
    name = op_name(op)
    return f'"{name}"' if name else repr(op)


def check_op(op: object) -> str:
    name = op_name(op)
    if name is None:
        raise MismatchError(f"op={op!r} is not one of {', '.join(map(repr, OPS))}, or the like ReduceOp.")
    return name


def is_ordinary(tensor: Tensor) -> bool:
    """Whether torch computes on its elements as they are, be it dense or sparse."""
    return type(tensor) in ORDINARY and not (tensor.is_quantized or tensor.is_nested or tensor.is_mkldnn)


class Recipe(NamedTuple):
    """The arithmetic that reduces flat tensors of one dtype with one op."""

    op: str
    dtype: torch.dtype
    working: torch.dtype
    result: torch.dtype
    kernel: str  # a key of _KERNELS
    weight: float = 1.0  # `combine` multiplies each share of a sum of floats by it

    @property
    def in_pairs(self) -> bool:
        """Complex sums go as pairs of reals: NCCL has no complex, and torch's complex add turns inf into NaN."""
        return self.working.is_complex and self.kernel == "sum"

    @property
    def wide(self) -> torch.dtype:
        return self.working.to_real() if self.in_pairs else self.working

    @property
    def growth(self) -> int:
        """How many times its own bytes a share takes while it is widened."""
        return max(self.working.itemsize // self.dtype.itemsize, 1)

    @property
    def flips_sign(self) -> bool:
        """Flipping the top bit makes uint64 order as int64 does."""
        return self.dtype == torch.uint64 and self.op in ("min", "max")

    def widen(self, share: Tensor, scale: float | None) -> Tensor:
        """May return `share` itself, or a view of it."""
        if self.op in ("any", "all"):
            return share.to(WORKING_DTYPE[self.dtype]).ne(0).view(torch.uint8)
        wide = share if self.dtype is self.working else share.to(self.working)
        if self.in_pairs:
            wide = wide.view(self.wide)
        if self.flips_sign:
            return wide ^ _SIGN_BIT
        return wide if scale is None else wide * scale

    def combine(self, shares: Sequence[Tensor], into: Tensor) -> None:
        """Combine contiguous shares from left to right, in the dtype that stands in for theirs. `into` may be one."""
        if combine_natively(self.kernel, shares, into, self.weight):
            return
        if (wide := WORKING_DTYPE[into.dtype]) is not into.dtype:
            shares = [share.to(wide) for share in shares]
            self.combine(shares, shares[0])
            into.copy_(shares[0])
            return
        if self.weight != 1:
            shares = [share * self.weight for share in shares]
        if len(shares) == 1:
            into.copy_(shares[0])
            return
        kernel = _complex_product if into.is_complex() else _KERNELS[self.kernel]
        total = shares[0]
        for share in shares[1:-1]:
            total = kernel(total, share) if total is shares[0] else kernel(total, share, out=total)
        kernel(total, shares[-1], out=into)

    def conclude(self, total: Tensor, ranks: int) -> None:
        """The last step on a wide total, in place."""
        if self.op == "mean" and ranks > 1:
            # A GPU would multiply by a plain number's reciprocal, which is exact only for a power of two.
            total.div_(ranks if total.is_cpu or ranks.bit_count() == 1 else total.new_full((), ranks))
        elif self.flips_sign:
            total ^= _SIGN_BIT

    def narrow(self, total: Tensor) -> Tensor:
        total = total.view(self.working) if self.in_pairs else total
        return total if self.working is self.result else total.to(self.result)


@functools.cache
def recipe_for(dtype: torch.dtype, op: str, scaled: bool, wraps: bool = False) -> Recipe:
    """With `wraps`, integers keep their dtype. Raises ValueError, with the reason, if there is no recipe."""
    if dtype not in WORKING_DTYPE:
        raise ValueError(f"torch has no arithmetic on {dtype}. Convert it first, or collect it with all_gather")
    if dtype.is_complex and op in ("min", "max"):
        raise ValueError(f"complex numbers have no order, so no {op}. Reduce abs(), or real and imag apart")
    if op in ("any", "all") or (dtype == torch.bool and op in ("min", "max", "prod")):
        return Recipe(op, dtype, torch.uint8, torch.bool, "max" if op in ("any", "max") else "min")
    if (op == "mean" or scaled) and not (dtype.is_floating_point or dtype.is_complex):
        return Recipe(op, dtype, torch.float64, torch.float64, "sum")
    is_narrow = not (dtype.is_floating_point or dtype.is_complex) and dtype.itemsize < 8
    if is_narrow and op in ("sum", "prod") and (dtype == torch.bool or not wraps):
        return Recipe(op, dtype, torch.int64, torch.int64, op)
    return Recipe(op, dtype, WORKING_DTYPE[dtype], dtype, "sum" if op == "mean" else op)


def _extreme(chosen: Tensor, a: Tensor, b: Tensor, is_least: bool, out: Tensor | None) -> Tensor:
    """`chosen`, with -0 less than 0. Which of the two torch chooses depends on an element's position."""
    if chosen.is_floating_point():
        chosen = torch.where((a == b) & (a.signbit() != b.signbit()), -0.0 if is_least else 0.0, chosen)
    return chosen if out is None else out.copy_(chosen)


def _complex_product(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """In steps that round alike everywhere. torch's own product depends on the CPU, and on an element's position."""
    return torch.complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real, out=out)
