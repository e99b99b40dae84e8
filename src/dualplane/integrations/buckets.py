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
    """The order in which the gradients of a DDP's first steps come.

    `packed` is the number of those steps, and then the places of its `parameters()` in that order.
    """

    def __init__(self, model: nn.Module, packed: bytes) -> None:
        """With the order of an earlier start, this is collective, and leaves the model's gradients at None."""
        self.packed = packed
        self._seen: dict[int, None] = {}
        self._hooks = []
        self._steps, *places = array("I", packed) or [0]
        ddp: Any = next(filter(_torch.will_rebuild_buckets, (model, *model.children())), None)
        if ddp is None or ddp.process_group.size() < 3:
            return
        self._steps_to_learn = 2 if ddp.static_graph else 1
        parameters = list(ddp.parameters())
        trained = [place for place, one in enumerate(parameters) if one.requires_grad]
        if set(places) == set(trained):
            for _ in range(self._steps):
                _rehearse(ddp, [parameters[place] for place in places])
        for place in trained if self._steps < self._steps_to_learn else ():
            note = functools.partial(self._note, place)
            self._hooks.append(parameters[place].register_post_accumulate_grad_hook(note))

    def end_step(self, ctx: CommContext) -> None:
        if not self._seen:
            return
        self._steps += 1
        self.packed = ctx.broadcast(array("I", [self._steps, *self._seen]).tobytes())  # DDP follows rank 0's too.
        self._seen.clear()
        while self._hooks and self._steps == self._steps_to_learn:
            self._hooks.pop().remove()

    def _note(self, place: int, _: torch.Tensor) -> None:
        self._seen.pop(place, None)  # A step's last backward counts.
        self._seen[place] = None


def _rehearse(ddp: Any, parameters: Sequence[torch.Tensor]) -> None:
    """Take a step from which DDP learns the order, with gradients of zero. Autograd runs the newest node first."""

    def forward() -> torch.Tensor:
        return torch.stack([one.flatten()[:0].sum().real.float() for one in reversed(parameters)]).sum()

    with torch.enable_grad():
        _torch.run_in_place_of_module(ddp, forward).backward()
    ddp.zero_grad(set_to_none=True)
