"""Putting a linear map between ranks into the autograd graph, to any order.

The backward pass of a linear map is its adjoint, and the adjoint's backward pass is the map again. So one autograd
function, given such a pair, serves every collective.
"""

from collections.abc import Callable, Sequence
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from dualplane._torch import not_compiled

Pieces = list[list[Tensor]]
"""A map's tensors, in one list for each rank that they go to or come from."""

Map = Callable[[Pieces], Pieces]
_FlatMap = Callable[[Sequence[Tensor]], list[Tensor]]


def attach(inputs: Pieces, outputs: Pieces, forward: Map, adjoint: Map) -> Pieces:
    """Return `outputs`, which are `forward(inputs)` worked out already, as differentiable functions of `inputs`."""
    pair = _flattened(forward, inputs), _flattened(adjoint, outputs)
    link = torch.empty(0, device="cpu", requires_grad=True)
    _, *attached = _Linear.apply(pair, list(chain(*outputs)), link, *chain(*inputs))
    return _cut(attached, list(map(len, outputs)))


class _Linear(torch.autograd.Function):
    """The node of a pair's first map. An empty `link` goes in and another comes out, so that all ranks' graphs agree.

    The link that goes in puts the node in the graph of a rank whose inputs need no gradient. The one that comes out
    ties the backward pass to this node, so that a second pass visits both, even where the loss was linear.
    """

    @staticmethod
    def forward(node: Any, pair: Sequence[_FlatMap], known: list[Tensor] | None, link: Tensor, *inputs: Tensor) -> Any:
        outputs = _untied(pair[0](inputs)) if known is None else known
        node.pair = pair
        node.link_device = link.device
        node.layouts = [output.layout for output in outputs]
        link = link.new_empty(0, device=outputs[0].device if outputs else link.device)
        node.save_for_backward(link)
        return link, *(output.detach() for output in outputs)  # tied outputs each need a gradient of their own

    @staticmethod
    @not_compiled
    def backward(node: Any, link: Tensor, *grads: Tensor) -> Any:
        if torch.is_grad_enabled():
            (link,) = node.saved_tensors
        _, *results = _Linear.apply(node.pair[::-1], None, link, *map(_in_layout, grads, node.layouts))
        return None, None, link.new_empty(0, device=node.link_device), *results


def _in_layout(grad: Tensor, layout: torch.layout) -> Tensor:
    """Ranks can only add gradients of one layout, but each rank's loss decides what its own have."""
    if grad.layout == layout:
        return grad
    return grad.to_dense() if layout == torch.strided else grad.to_sparse(layout=layout)


def _untied(tensors: list[Tensor]) -> list[Tensor]:
    """Give each tensor its own memory: a gradient may become a leaf's `.grad`, which is then changed in place."""
    first: dict[int, int] = {}
    return [
        tensor.clone() if tensor.layout == torch.strided and first.setdefault(tensor.data_ptr(), i) != i else tensor
        for i, tensor in enumerate(tensors)
    ]


def _flattened(function: Map, like: Pieces) -> _FlatMap:
    """The same map on flat lists, as autograd has them. Its input is cut into pieces as `like` is."""
    sizes = list(map(len, like))
    return lambda tensors: list(chain(*function(_cut(tensors, sizes))))


def _cut(tensors: Sequence[Tensor], sizes: list[int]) -> Pieces:
    rest = iter(tensors)
    return [list(islice(rest, size)) for size in sizes]
