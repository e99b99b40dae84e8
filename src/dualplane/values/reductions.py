"""The collectives that compute: all_reduce, reduce and reduce_scatter.

Numbers, and CPU tensors if they are small, ride in the agree round itself. Other tensors are folded on their plane.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dualplane.codec import Codec, flatten
from dualplane.collectives import conflicts
from dualplane.collectives.executor import PendingOp, complete
from dualplane.collectives.handshake import CONFLICT, SPARSE
from dualplane.collectives.reduce import arithmetic
from dualplane.collectives.reduce.inline import InlinePayload
from dualplane.collectives.reduce.plans import Run
from dualplane.collectives.reduce.reducer import NcclReducer, Reducer
from dualplane.collectives.team import Team, sign
from dualplane.config import SIZES
from dualplane.errors import EncodeError, MismatchError
from dualplane.memory.aliasing import mark_written
from dualplane.memory.chunks import Chunk
from dualplane.values import adapting, deliveries
from dualplane.values.operands import Operands
from dualplane.values.results import Results
from dualplane.values.sparse import SparseLeaf
from dualplane.values.targets import find_targets


def all_reduce(
    team: Team, value: Any, op: Any, scale: Any, out: Any, parts: Sequence[Tensor] | None = None
) -> PendingOp:
    """`parts`, given by all ranks or none, marks a bucket: a lone CPU tensor that is its own `out`.

    If there are any, the total is laid out over them, and what the bucket then holds is undefined.
    """
    form = "all_reduce(op={})" if parts is None else "all_reduce(bucket, op={})"  # they are cut differently
    return _begin(team, form, [value], [None], op, scale, out, parts)


def reduce(team: Team, value: Any, dst: int, op: Any) -> PendingOp:
    dst = team.root("reduce", "dst", dst)
    return _begin(team, f"reduce(dst={dst}, op={{}})", [value], [dst], op)


def reduce_scatter(team: Team, values: Any, op: Any) -> PendingOp:
    return _begin(team, "reduce_scatter(op={})", team.one_each("reduce_scatter()", values), range(team.size), op)


def has_device_leaves(codec: Codec, value: Any) -> bool:
    try:
        return any(isinstance(leaf, Tensor) and codec.placement.holds(leaf) for leaf in flatten(value).leaves)
    except EncodeError:
        return False


def _begin(
    team: Team,
    form: str,
    values: Sequence[Any],
    dsts: Sequence[int | None],
    op: Any,
    scale: Any = None,
    out: Any = None,
    parts: Sequence[Tensor] | None = None,
) -> _Reduction:
    name = arithmetic.op_name(op)
    call = form.format(f'"{name}"' if name else repr(op))

    def prepare(values: Sequence[Any]) -> tuple[Operands, Results]:
        try:
            if name is None:
                raise MismatchError(
                    f"op={op!r} is not one of {', '.join(map(repr, arithmetic.OPS))}, or the like ReduceOp."
                )
            operands = Operands(team.codec, values, dsts, name, _checked_scale(scale, name))
            return operands, Results(team.rank, operands, {} if out is None else find_targets(operands, out))
        except (EncodeError, MismatchError) as error:
            problem = error
        raise team.refuse(call, problem)

    return _Reduction(team, call, values, prepare, parts)


def _checked_scale(scale: Any, op: str) -> float | None:
    if scale is None:
        return None
    if op not in ("sum", "mean"):
        raise MismatchError(f"scale= goes with op='sum' or 'mean', not with {op!r}. Scale the value itself.")
    number = scale.item() if isinstance(scale, Tensor) and scale.numel() == 1 else scale
    if not isinstance(number, numbers.Real):
        raise MismatchError(f"scale= must be a real number, but got {scale!r:.80}. Scale the value itself.")
    return float(number)


class _Reduction(PendingOp):
    """Making one agrees with the other ranks, and does all the work but that of streaming large CPU tensors."""

    def __init__(
        self,
        team: Team,
        call: str,
        values: Sequence[Any],
        prepare: Callable[[Sequence[Any]], tuple[Operands, Results]],
        parts: Sequence[Tensor] | None,
    ) -> None:
        self._team, self._call, self._parts = team, call, parts
        self._streamed: Sequence[Run] = ()
        self._operands, self._results = prepare(values)
        self._wrapping = self._results.wrapping() if self._results.targets else ()
        if self._try_to_start():
            return
        self._require_adaptable(parts is None and (bool(self._wrapping) or adapting.can_adapt(values)))
        self._operands, self._results = prepare(adapting.adapt(values, self._all_gather))
        self._wrapping = ()  # Only some ranks may have a narrow out=, so all add up in int64.
        if not self._try_to_start():
            self._require_adaptable(False)

    def move(self) -> None:
        folder, parts = self._team.host_folder, self._parts
        if parts is None:
            self._fold(folder, self._streamed)
            return
        bucket = self._results.totals[0]
        if self._streamed:
            with torch.inference_mode():
                folder.reduce_into(self._streamed[0].recipe, bucket, parts or [bucket])
        elif parts:
            Chunk.joining(parts).unpack(bucket.view(torch.uint8))
        if parts:
            mark_written(parts)

    def finish(self) -> Any:
        return self._results.value()

    def tensors(self) -> Sequence[Tensor]:
        operands, results = self._operands, self._results
        unions = [leaf.union for leaf in results.sparse.values()]
        things = (*operands.originals, *operands.leaves, *results.totals.values(), *unions)
        return [thing for thing in things if isinstance(thing, Tensor)]

    def _try_to_start(self) -> bool:
        """False, with nothing written, if the ranks disagree."""
        flags = self._start(SPARSE if self._operands.sparse else 0)
        if flags == SPARSE:
            self._densify()
            flags = self._start(0)
        return not flags

    def _require_adaptable(self, can_adapt: bool) -> None:
        """After a conflict, raise on every rank, unless some rank can adapt its values."""
        team = self._team
        report = team.report(self._call, () if can_adapt else self._operands.descriptions())
        sides = conflicts.trade(team.agreement, team.rank, report._replace(can_adapt=can_adapt))
        if not conflicts.is_worth_adapting(sides):
            raise team.explain(sides)

    def _all_gather(self, value: Any) -> Any:
        return complete(deliveries.all_gather(self._team, value))

    def _start(self, flags: int) -> int:
        """0, or with nothing done the flags that stand in the way: a conflict, or some rank's sparse tensors."""
        nccl, plan = self._team.nccl, self._operands.plan(self._wrapping)
        launched = [run for run in plan.runs if run.on_device and nccl]
        on_host = [run for run in plan.runs if not (run.on_device and nccl)]
        can_ride = not flags and sum(run.nbytes for run in on_host) <= SIZES.ride
        riders = InlinePayload(self._operands, self._results, plan.numbers, on_host if can_ride else ())
        signature = sign(self._team.lane.label, self._call, plan.digest)
        flags, shares = self._team.agreement.fold(signature, flags, riders.share(), riders.merge)
        if flags & (CONFLICT | SPARSE):
            return flags
        self._results.make_room(plan.runs)
        riders.land(shares, self._team.size)
        self._streamed = () if can_ride else on_host
        if launched or self._streamed:
            self._results.prepare_to_stream([*launched, *self._streamed])
        if launched and nccl:
            with nccl.call():
                self._fold(NcclReducer(nccl), launched)
        return 0

    def _fold(self, folder: Reducer, runs: Sequence[Run]) -> None:
        results = self._results
        for run in runs:
            with torch.inference_mode():  # or an output that was made in that mode could not be written
                folder.reduce(run.recipe, results.inputs(run), results.outputs(run), self._operands.scale, run.dst)

    def _densify(self) -> None:
        """Put dense rows in place of each sparse leaf. Its result is sparse too, unless its out= is dense."""
        leaves, results = self._operands.leaves, self._results
        mine = {index: SparseLeaf(leaves[index]) for index in self._operands.sparse}
        wanted_dense = {
            index for index in mine.keys() & results.targets if results.targets[index].layout is torch.strided
        }
        results.sparse = {index: leaf for index, leaf in mine.items() if index not in wanted_dense}
        patterns = {index: leaf.pattern() for index, leaf in results.sparse.items()}
        everyones = self._all_gather(patterns)
        for index, leaf in mine.items():
            leaves[index] = leaf.densify([theirs.get(index) for theirs in everyones])
