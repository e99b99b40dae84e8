"""The part of a reduction that rides in the agree round: its numbers, and its CPU tensors if they are small.

A share is a msgpack list: the numbers, and then the widened elements of each run as bytes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgpack
import torch
from torch import Tensor

from dualplane.collectives.reduce import scalars
from dualplane.collectives.reduce.plans import Run
from dualplane.memory.chunks import Chunk
from dualplane.values.message import to_bytes
from dualplane.values.operands import Operands
from dualplane.values.results import Results


class InlinePayload:
    """`numbers` are indices of leaves."""

    def __init__(self, operands: Operands, results: Results, numbers: Sequence[int], runs: Sequence[Run]) -> None:
        self._operands, self._results = operands, results
        self._numbers, self._runs = numbers, [run for run in runs if run.nbytes]

    def share(self) -> bytes:
        if not (self._numbers or self._runs):
            return b""
        leaves, op, scale = self._operands.leaves, self._operands.op, self._operands.scale
        shares = []
        for run in self._runs:
            elements = torch.frombuffer(to_bytes(self._results.inputs(run)), dtype=run.recipe.dtype)
            shares.append(run.recipe.widen(elements, scale))
        return _pack([scalars.widen(leaves[index], op, scale) for index in self._numbers], shares)

    def merge(self, shares: Sequence[bytes]) -> bytes:
        """One share that stands for several."""
        return _pack(*self._combine(shares))

    def land(self, shares: Sequence[bytes], ranks: int) -> None:
        """Turn shares that stand for all `ranks` into results."""
        if not (self._numbers or self._runs):
            return
        numbers, totals = self._combine(shares)
        for index, number in zip(self._numbers, numbers, strict=True):
            self._results.totals[index] = scalars.conclude(number, self._operands.op, ranks)
        for run, total in zip(self._runs, totals, strict=True):
            if outputs := self._results.outputs(run):
                run.recipe.conclude(total, ranks)
                Chunk.joining(outputs).unpack(run.recipe.narrow(total).view(torch.uint8))

    def _combine(self, shares: Sequence[bytes]) -> tuple[list[Any], list[Tensor]]:
        numbers, *runs = zip(*(msgpack.unpackb(share, object_hook=_unpack_number) for share in shares), strict=True)
        totals = []
        for run, column in zip(self._runs, runs, strict=True):
            tensors = [torch.frombuffer(bytearray(data), dtype=run.recipe.wide) for data in column]
            run.recipe.combine(tensors, tensors[0])
            totals.append(tensors[0])
        return [scalars.combine(column, self._operands.op) for column in zip(*numbers, strict=True)], totals


def _pack(numbers: list[Any], tensors: list[Tensor]) -> bytes:
    return bytes(msgpack.packb([numbers, *(tensor.numpy().tobytes() for tensor in tensors)], default=_pack_number))


def _pack_number(number: int | complex) -> dict[str, Any]:
    return {"int": hex(number)} if isinstance(number, int) else {"real": number.real, "imag": number.imag}


def _unpack_number(fields: dict[str, Any]) -> int | complex:
    return int(fields["int"], 16) if "int" in fields else complex(**fields)
