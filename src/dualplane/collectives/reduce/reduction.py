"""One reduction of tensors and numbers, from its handshake to its last byte."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import msgpack
import torch
from torch import Tensor

from dualplane.collectives.handshake import sign
from dualplane.collectives.pending import PendingOp
from dualplane.collectives.reduce import scalars
from dualplane.collectives.reduce.plans import DtypeGroup, ReductionPlan
from dualplane.collectives.reduce.reducer import NcclReducer, Reducer
from dualplane.collectives.transfers import to_bytes
from dualplane.config import SIZES
from dualplane.memory.chunks import Chunk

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


class InlinePayload:
    """The leaves of a reduction that are small enough to travel inside the handshake, which saves a second round.

    A rank's share is a msgpack list: its numbers, and then the widened elements of each of `groups` as bytes.
    """

    def __init__(self, plan: ReductionPlan, groups: Sequence[DtypeGroup]) -> None:
        self._op = plan.op
        self._numbers = plan.numbers
        self._groups = [group for group in groups if group.nbytes]

    def pack(self, leaves: Sequence[Any], scale: float | None) -> bytes:
        """This rank's share."""
        if not (self._numbers or self._groups):
            return b""
        tensors = []
        for group in self._groups:
            elements = torch.frombuffer(to_bytes(group.inputs(leaves)), dtype=group.recipe.dtype)
            tensors.append(group.recipe.widen(elements, scale))
        return _pack([scalars.widen(leaves[index], self._op, scale) for index in self._numbers], tensors)

    def merge(self, shares: Sequence[bytes]) -> bytes:
        """One share that stands for several."""
        return _pack(*self._combine(shares))

    def unpack(self, shares: Sequence[bytes], totals: dict[int, Any], rank: int, size: int) -> None:
        """Fill `totals` from shares that stand for all ranks."""
        if not (self._numbers or self._groups):
            return
        numbers, tensors = self._combine(shares)
        for index, number in zip(self._numbers, numbers, strict=True):
            totals[index] = scalars.conclude(number, self._op, size)
        for group, total in zip(self._groups, tensors, strict=True):
            if outputs := group.outputs(totals, rank):
                group.recipe.conclude(total, size)
                Chunk.joining(outputs).unpack(group.recipe.narrow(total).view(torch.uint8))

    def _combine(self, shares: Sequence[bytes]) -> tuple[list[Any], list[Tensor]]:
        numbers, *columns = zip(*(msgpack.unpackb(share, object_hook=_unpack_number) for share in shares), strict=True)
        totals = []
        for group, column in zip(self._groups, columns, strict=True):
            tensors = [torch.frombuffer(bytearray(data), dtype=group.recipe.wide) for data in column]
            group.recipe.combine(tensors, tensors[0])
            totals.append(tensors[0])
        return [scalars.combine(column, self._op) for column in zip(*numbers, strict=True)], totals


def _pack(numbers: list[Any], tensors: list[Tensor]) -> bytes:
    return bytes(msgpack.packb([numbers, *(tensor.numpy().tobytes() for tensor in tensors)], default=_pack_number))


def _pack_number(number: int | complex) -> dict[str, Any]:
    return {"int": hex(number)} if isinstance(number, int) else {"real": number.real, "imag": number.imag}


def _unpack_number(fields: dict[str, Any]) -> int | complex:
    return int(fields["int"], 16) if "int" in fields else complex(**fields)
