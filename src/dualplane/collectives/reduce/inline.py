"""The part of a reduction that travels inside its handshake."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgpack
import torch
from torch import Tensor

from dualplane.collectives.reduce import scalars
from dualplane.collectives.reduce.plans import DtypeGroup, ReductionPlan
from dualplane.collectives.transfers import to_bytes
from dualplane.memory.chunks import Chunk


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
