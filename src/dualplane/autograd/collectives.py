"""The five collectives. The context computes each result, and its adjoint is attached to it afterwards."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from dualplane._torch import not_compiled
from dualplane.autograd.call import DifferentiableCall, Timeout, open_call
from dualplane.autograd.linear import Map, Pieces, attach
from dualplane.collectives.reduce.arithmetic import op_name
from dualplane.context import CommContext

T = TypeVar("T")
Op = str | ReduceOp | ReduceOp.RedOpType

_NONLINEAR: dict[str, Callable[[Tensor, int], Tensor]] = {"min": torch.amin, "max": torch.amax, "prod": torch.prod}


@not_compiled
def all_gather(ctx: CommContext, value: T, *, timeout: Timeout = None) -> list[T]:
    """A differentiable `ctx.all_gather`. A tensor's gradient is the sum of those of its copies.

    Args:
        value: Anything that `ctx` can send. It may differ by rank in any way.

    Returns:
        Every rank's value, in a list by rank.

    Raises:
        MismatchError: If the ranks make different calls, or in backward if they go through different ones.
    """
    call = open_call(ctx, "all_gather", [value], timeout)
    return call.attach([value], ctx.all_gather(value, timeout=timeout), call.all_gather, call.reduce_scatter)


@not_compiled
def all_to_all(ctx: CommContext, values: Sequence[T], *, timeout: Timeout = None) -> list[T]:
    """A differentiable `ctx.all_to_all`. Gradients go back the way that the values came.

    Args:
        values: One for each rank.

    Returns:
        What each rank has in `values[ctx.rank]`, in a list by sender.

    Raises:
        MismatchError: If the ranks make different calls, or in backward if they go through different ones.
    """
    call = open_call(ctx, "all_to_all", values, timeout)
    return call.attach(values, ctx.all_to_all(values, timeout=timeout), call.all_to_all, call.all_to_all)


@not_compiled
def broadcast(ctx: CommContext, value: T | None = None, *, src: int = 0, timeout: Timeout = None) -> T:
    """A differentiable `ctx.broadcast`. The tensors of `src` get the sum of all ranks' gradients.

    Args:
        value: What `src` sends. Tensors that the other ranks pass get zeros as their gradients.

    Returns:
        `src`'s value.

    Raises:
        MismatchError: If the ranks make different calls, or in backward if they go through different ones.
    """
    call = open_call(ctx, "broadcast", [value], timeout)
    result = ctx.broadcast(value, src=src, timeout=timeout)
    ignored = [] if ctx.rank == src else [(t.shape, t.dtype, t.device) for t in call.tensors([value])[0]]

    def forward(pieces: Pieces) -> Pieces:
        return [call.run("broadcast", pieces[0], src=src)]

    def adjoint(pieces: Pieces) -> Pieces:
        total = call.run("reduce", pieces[0], dst=src)
        return [total or [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in ignored]]

    return cast(T, call.attach([value], [result], forward, adjoint)[0])


@not_compiled
def all_reduce(ctx: CommContext, value: T, *, op: Op = "sum", scale: float | None = None, timeout: Timeout = None) -> T:
    """A differentiable `ctx.all_reduce`. Ranks that tie for a min or max share its gradient.

    Args:
        op: "sum", "mean", "min", "max" or "prod", or the like ReduceOp. "any" and "all" give no gradient.
        scale: Multiplies this rank's `value` before a sum or mean.

    Returns:
        The reduction of every rank's `value`, leaf by leaf.

    Raises:
        MismatchError: If the ranks' calls or shapes differ, or in backward if they go through different calls.
    """
    call = open_call(ctx, "all_reduce", [value], timeout)
    result = ctx.all_reduce(value, op=op, scale=scale, timeout=timeout)
    name = op_name(op)
    if name in ("sum", "mean"):
        factor = (1 if scale is None else float(scale)) / (ctx.world_size if name == "mean" else 1)
        [result] = call.attach([value], [result], *_scaled(call.all_reduce, call.all_reduce, factor))
    elif name in _NONLINEAR and call.is_differentiable:
        result = _graft(call, result, _all_reduce_in_parts(ctx, call.tensors([value])[0], name, timeout))
    return result


@not_compiled
def reduce_scatter(ctx: CommContext, values: Sequence[T], *, op: Op = "sum", timeout: Timeout = None) -> T:
    """A differentiable `ctx.reduce_scatter`. Ranks that tie for a min or max share its gradient.

    Args:
        values: One for each rank.
        op: As for `all_reduce`.

    Returns:
        The reduction of every rank's `values[ctx.rank]`.

    Raises:
        MismatchError: If the ranks' calls or shapes differ, or in backward if they go through different calls.
    """
    call = open_call(ctx, "reduce_scatter", values, timeout)
    result = ctx.reduce_scatter(values, op=op, timeout=timeout)
    name = op_name(op)
    if name in ("sum", "mean"):
        factor = 1 / ctx.world_size if name == "mean" else 1
        [result] = call.attach(values, [result], *_scaled(call.reduce_scatter, call.all_gather, factor))
    elif name in _NONLINEAR and call.is_differentiable:
        result = _graft(call, result, _reduce_at_owner(ctx, call.tensors(values), name, timeout))
    return result


def _scaled(forward: Map, adjoint: Map, factor: float) -> tuple[Map, Map]:
    """The pair for a map whose input is first multiplied by this rank's `factor`."""
    if factor == 1:
        return forward, adjoint

    def times(pieces: Pieces) -> Pieces:
        return [[tensor * factor for tensor in piece] for piece in pieces]

    return lambda pieces: forward(times(pieces)), lambda pieces: times(adjoint(pieces))


def _reduce_at_owner(ctx: CommContext, pieces: Pieces, op: str, timeout: Timeout) -> list[Tensor]:
    """A nonlinear reduce_scatter, written as a linear exchange and a local op that torch can differentiate."""
    received = all_to_all(ctx, [[tensor.to_dense() for tensor in piece] for piece in pieces], timeout=timeout)
    return [_NONLINEAR[op](_widened(torch.stack(shares)), 0) for shares in zip(*received, strict=True)]


def _all_reduce_in_parts(ctx: CommContext, tensors: list[Tensor], op: str, timeout: Timeout) -> list[Tensor]:
    """A nonlinear all_reduce in which each rank owns one part of each tensor, so memory does not grow with ranks."""
    parts = [tensor.to_dense().reshape(-1).tensor_split(ctx.world_size) for tensor in tensors]
    mine = _reduce_at_owner(ctx, [[part[rank] for part in parts] for rank in range(ctx.world_size)], op, timeout)
    return [torch.cat(reduced) for reduced in zip(*all_gather(ctx, mine, timeout=timeout), strict=True)]


def _graft(call: DifferentiableCall, result: Any, twins: list[Tensor]) -> Any:
    """Keep the bits of `result`, but send its gradients to `twins`, which are the same numbers with a history."""
    [outputs] = call.tensors([result])
    inputs = [twin.reshape(output.shape).to(output.dtype) for twin, output in zip(twins, outputs, strict=True)]
    return call.replace([result], attach([inputs], [outputs], list, list))[0]


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor
