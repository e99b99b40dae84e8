"""One differentiable call: which of its tensors carry gradients, and the linear maps that carry them."""

import itertools
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from dualplane.autograd.linear import Map, Pieces, attach
from dualplane.codec import Tree, flatten, unwrapped
from dualplane.context import CommContext, communicator_of
from dualplane.errors import EncodeError

Timeout = float | timedelta | None

_numbers = itertools.count(1)


class DifferentiableCall:
    """One call of `dp.autograd`, with the places in its values that are differentiable on every rank."""

    def __init__(self, ctx: CommContext, label: str, places: set[str], timeout: Timeout) -> None:
        self._ctx = ctx
        self._label = label
        self._places = places
        self._timeout = timeout
        self.is_differentiable = bool(places) and torch.is_grad_enabled()

    def tensors(self, values: Sequence[Any]) -> Pieces:
        """The differentiable tensors of each value."""
        trees = map(flatten, values)
        return [[unwrapped(tree.leaves[i]) for i in self._indices(tree)] for tree in trees]

    def replace(self, values: Sequence[Any], pieces: Pieces) -> list[Any]:
        """The values, with `pieces` standing where `tensors(values)` stood."""
        rebuilt = []
        for tree, piece in zip(map(flatten, values), pieces, strict=True):
            new = dict(zip(self._indices(tree), piece, strict=True))
            rebuilt.append(tree.rebuild([new.get(i, leaf) for i, leaf in enumerate(tree.leaves)]))
        return rebuilt

    def attach(self, values: Sequence[Any], results: list[Any], forward: Map, adjoint: Map) -> list[Any]:
        """Make `results`, which the context computed from `values` as `forward` would, differentiable."""
        if not self.is_differentiable:
            return results
        return self.replace(results, attach(self.tensors(values), self.tensors(results), forward, adjoint))

    def all_gather(self, pieces: Pieces) -> Pieces:
        return list(self.run("all_gather", pieces[0]))

    def reduce_scatter(self, pieces: Pieces) -> Pieces:
        return [self.run("reduce_scatter", pieces)]

    def all_reduce(self, pieces: Pieces) -> Pieces:
        return [self.run("all_reduce", pieces[0])]

    def all_to_all(self, pieces: Pieces) -> Pieces:
        return list(self.run("all_to_all", pieces))

    def run(self, collective: str, value: Any, **options: Any) -> Any:
        """Run one of the context's collectives as part of this call's backward pass."""
        with communicator_of(self._ctx).labelled(self._label):
            return getattr(self._ctx, collective)(value, timeout=self._timeout, **options)

    def _indices(self, tree: Tree) -> list[int]:
        return [
            i
            for i, (place, leaf) in enumerate(zip(tree.paths(), tree.leaves, strict=True))
            if place in self._places and isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex())
        ]


def open_call(ctx: CommContext, name: str, values: Any, timeout: Timeout) -> DifferentiableCall:
    """Have the ranks tell each other which places in their `values` require grad: those that do on any count on all.

    They also take one number for the call, so that the backward passes of two calls can never be paired.
    """
    comm = communicator_of(ctx)
    comm.keep_backward_on_this_thread()
    with comm.labelled(f"autograd.{name}"):
        headers = ctx.all_gather((next(_numbers), list(_requiring_grad(values))), timeout=timeout)
    places = {place for _, places in headers for place in places}
    return DifferentiableCall(ctx, f"backward of autograd.{name} #{headers[0][0]}", places, timeout)


def _requiring_grad(values: Any) -> set[str]:
    """The places that require grad in any of the values. Bad values are left for the context to refuse on all ranks."""
    if not torch.is_grad_enabled() or not isinstance(values, Sequence | Tensor):
        return set()
    try:
        leaves = [pair for tree in map(flatten, values) for pair in zip(tree.paths(), tree.leaves, strict=True)]
    except EncodeError:
        return set()
    return {place for place, leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad}
