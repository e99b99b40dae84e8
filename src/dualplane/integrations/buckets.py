"""Giving a restarted DDP the buckets that it had.

torch's DDP lays them out anew after its first step, in the order in which the gradients came. Where a gradient lies in
a bucket decides in which order three or more ranks add it up, so a restart's first step would round otherwise.
"""

import functools
from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from dualplane import _torch
from dualplane.context import CommContext


class GradientOrder:
    """The order in which the gradients of a DDP's first step come, by the places of its `parameters()`."""

    def __init__(self, model: nn.Module, packed: bytes) -> None:
        """With the order of an earlier start, this is collective, and leaves the model's gradients at None."""
        self.packed = packed
        self._seen: dict[int, None] = {}
        places = array("I", packed)
        self._hooks = []
        ddp: Any = next(filter(_torch.will_rebuild_buckets, (model, *model.children())), None)
        if ddp is None or ddp.process_group.size() < 3:
            return
        parameters = list(ddp.parameters())
        trained = [place for place, one in enumerate(parameters) if one.requires_grad]
        if not places:
            for place in trained:
                note = functools.partial(self._note, place)
                self._hooks.append(parameters[place].register_post_accumulate_grad_hook(note))
        elif set(places) == set(trained):
            _rehearse(ddp, [parameters[place] for place in places])

    def end_step(self, ctx: CommContext) -> None:
        if self._hooks:
            self.packed = ctx.broadcast(array("I", self._seen).tobytes())  # DDP follows rank 0's too.
        while self._hooks:
            self._hooks.pop().remove()

    def _note(self, place: int, _: torch.Tensor) -> None:
        self._seen.pop(place, None)  # A step's last backward counts.
        self._seen[place] = None


def _rehearse(ddp: Any, parameters: Sequence[torch.Tensor]) -> None:
    """Take the steps from which DDP learns the order, with gradients of zero. Autograd runs the newest node first."""

    def forward() -> torch.Tensor:
        return torch.stack([one.flatten()[:0].sum().real.float() for one in reversed(parameters)]).sum()

    with torch.enable_grad():
        for _ in range(2 if ddp.static_graph else 1):
            _torch.run_in_place_of_module(ddp, forward).backward()
    ddp.zero_grad(set_to_none=True)
