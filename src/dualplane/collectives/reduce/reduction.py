"""One reduction of tensors and numbers, from its handshake to its last byte."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from dualplane.collectives.handshake import sign
from dualplane.collectives.pending import PendingOp
from dualplane.collectives.reduce.inline import InlinePayload
from dualplane.collectives.reduce.plans import DtypeGroup, ReductionPlan
from dualplane.collectives.reduce.reducer import NcclReducer, Reducer
from dualplane.config import SIZES

if TYPE_CHECKING:
    from dualplane.collectives.communicator import Communicator


class Reduction(PendingOp):
    """A reduction of a flat list of leaves, in three steps: `handshake`, `launch` and `move`.

    Numbers travel in the handshake, and so do CPU tensors if they are small together. Larger ones are `streamed` in
    `move`. GPU tensors are `launched` on NCCL, or count as CPU tensors where there is none.

    Args:
        comm: The ranks.
        plan: The groups that the leaves fall into.
        leaves: Dense tensors with no history, numbers, and None.
        scale: Multiplies this rank's share.
    """

    def __init__(self, comm: Communicator, plan: ReductionPlan, leaves: Sequence[Any], scale: float | None) -> None:
        self._comm = comm
        self.plan = plan
        self._leaves = leaves
        self._scale = scale
        self._totals: dict[int, Any] = {}
        self._shares: Sequence[bytes] = ()
        self.launched = [group for group in plan.groups if group.on_device and comm.nccl]
        self.streamed = [group for group in plan.groups if not (group.on_device and comm.nccl)]
        inline: list[DtypeGroup] = []
        if sum(group.nbytes for group in self.streamed) <= SIZES.inline:
            inline = self.streamed
            self.streamed = []
        self._inline = InlinePayload(plan, inline)

    def handshake(self, call: str, flags: int = 0) -> int:
        """Returns all ranks' flags, with CONFLICT if their calls or plans differ. Go on only if there are none."""
        signature = sign(self._comm.executor.label, call, self.plan.digest)
        share = b"" if flags else self._inline.pack(self._leaves, self._scale)
        flags, self._shares = self._comm.handshakes.reduce(signature, flags, share, self._inline.merge)
        return flags

    def launch(self, totals: dict[int, Any]) -> None:
        """Start writing. `totals` has a tensor at the index of each leaf that this rank gets, and takes the numbers."""
        comm = self._comm
        self._totals = totals
        self._inline.unpack(self._shares, totals, comm.rank, comm.size)
        if self.launched and comm.nccl:
            with comm.nccl.call():
                self._reduce(NcclReducer(comm.nccl), self.launched)

    def move(self) -> None:
        self._reduce(self._comm.host_reducer, self.streamed)

    def _reduce(self, reducer: Reducer, groups: Sequence[DtypeGroup]) -> None:
        for group in groups:
            inputs = group.inputs(self._leaves)
            outputs = group.outputs(self._totals, self._comm.rank)
            with torch.inference_mode():  # or an output that was made in that mode could not be written
                reducer.reduce(group.recipe, inputs, outputs, self._scale, group.dst)
