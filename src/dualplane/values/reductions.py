"""The collectives that compute on values, leaf by leaf: all_reduce, reduce and reduce_scatter."""

import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dualplane import _torch
from dualplane.codec import Codec, flatten
from dualplane.collectives.communicator import Communicator
from dualplane.collectives.pending import PendingOp, complete
from dualplane.collectives.reduce.arithmetic import check_op, describe_op
from dualplane.collectives.reduce.reduction import Reduction
from dualplane.errors import EncodeError, MismatchError
from dualplane.values import adapting, deliveries
from dualplane.values.operands import Operands
from dualplane.values.results import Results, find_targets
from dualplane.values.sparse import SparseLeaf

_SPARSE = 2  # a flag in the handshake: a rank has sparse tensors


def all_reduce(comm: Communicator, codec: Codec, value: Any, op: Any, scale: Any, out: Any) -> PendingOp:
    call = f"all_reduce(op={describe_op(op)})"
    return _ValueReduction(comm, codec, call, [None], op, scale, out).start([value])


def reduce(comm: Communicator, codec: Codec, value: Any, dst: int, op: Any) -> PendingOp:
    dst = comm.check_root("reduce", "dst", dst)
    call = f"reduce(dst={dst}, op={describe_op(op)})"
    return _ValueReduction(comm, codec, call, [dst], op).start([value])


def reduce_scatter(comm: Communicator, codec: Codec, values: Any, op: Any) -> PendingOp:
    values = deliveries.one_for_each_rank(comm, "reduce_scatter()", values)
    call = f"reduce_scatter(op={describe_op(op)})"
    return _ValueReduction(comm, codec, call, range(comm.size), op).start(values)


@_torch.not_compiled
def may_launch(comm: Communicator, value: Any) -> bool:
    """Whether a reduction of `value` takes NCCL."""
    try:
        leaves = flatten(value).leaves if comm.nccl else ()
    except EncodeError:
        return False
    return any(isinstance(leaf, Tensor) and comm.takes_nccl(leaf) for leaf in leaves)


@dataclasses.dataclass(eq=False)
class _ValueReduction(PendingOp):
    """A Reduction of the leaves of one value for each of `dsts`, whose totals are built into a value again."""

    _comm: Communicator
    _codec: Codec
    _call: str
    _dsts: Sequence[int | None]
    _op: Any
    _scale: Any = None
    _out: Any = None

    def start(self, values: Sequence[Any]) -> PendingOp:
        """All steps up to the launch. Nothing is written unless the ranks agree."""
        self._prepare(values)
        wrapping = self._results.wrapping() if self._results.targets else ()
        if not self._handshake(wrapping):
            self._raise_mismatch(unless_adaptable=bool(wrapping) or adapting.can_adapt(values))
            self._prepare(adapting.adapt(values, self._all_gather))
            if not self._handshake(wrapping=()):  # Only some ranks may have a narrow out=, so all add up in int64.
                self._raise_mismatch(unless_adaptable=False)
        self._launch()
        return self

    def move(self) -> None:
        self._reduction.move()

    def finish(self) -> Any:
        return self._results.value()

    def tensors(self) -> Sequence[Tensor]:
        unions = [leaf.union for leaf in self._results.sparse.values()]
        things = (*self._operands.originals, *self._operands.leaves, *self._results.totals.values(), *unions)
        return [thing for thing in things if isinstance(thing, Tensor)]

    def _prepare(self, values: Sequence[Any]) -> None:
        """Flatten the values, and check their leaves and those of `out`."""
        try:
            op = check_op(self._op)
            self._operands = Operands(self._codec, values, self._dsts, op, _check_scale(self._scale, op))
            targets = {} if self._out is None else find_targets(self._operands, self._out)
        except (EncodeError, MismatchError) as error:
            raise self._comm.refuse(self._call, error) from error.__cause__
        self._results = Results(self._comm.rank, self._operands, targets)

    def _handshake(self, wrapping: tuple[int, ...]) -> bool:
        """Whether the ranks agree. If any has sparse tensors, they make those dense, and shake hands again."""
        flags = self._plan(wrapping).handshake(self._call, _SPARSE if self._operands.sparse else 0)
        if flags == _SPARSE:
            self._densify()
            flags = self._plan(wrapping).handshake(self._call)
        return not flags

    def _plan(self, wrapping: tuple[int, ...]) -> Reduction:
        operands = self._operands
        self._reduction = Reduction(self._comm, operands.plan(wrapping), operands.leaves, operands.scale)
        return self._reduction

    def _launch(self) -> None:
        reduction = self._reduction
        self._results.allocate(reduction.plan.groups)
        if reduction.launched or reduction.streamed:
            self._results.prepare_to_stream([*reduction.launched, *reduction.streamed])
        reduction.launch(self._results.totals)

    def _raise_mismatch(self, unless_adaptable: bool) -> None:
        """After a conflict, raise on every rank, unless all are in this call and some may yet make their values fit."""
        comm = self._comm
        report = comm.executor.report(self._call, () if unless_adaptable else self._operands.descriptions())
        sides = comm.compare(report._replace(can_adapt=unless_adaptable))
        is_one_call = all(side.call == report.call and not side.problem for side in sides)
        if not (is_one_call and any(side.can_adapt for side in sides)):
            raise comm.explain(sides)

    def _densify(self) -> None:
        """Put dense rows in place of each sparse leaf. Its result is sparse too, unless its out= is dense."""
        leaves = self._operands.leaves
        results = self._results
        mine = {index: SparseLeaf(leaves[index]) for index in self._operands.sparse}
        dense = {index for index in mine.keys() & results.targets if results.targets[index].layout is torch.strided}
        results.sparse = {index: leaf for index, leaf in mine.items() if index not in dense}
        everyones = self._all_gather({index: leaf.pattern() for index, leaf in results.sparse.items()})
        for index, leaf in mine.items():
            leaves[index] = leaf.densify([theirs.get(index) for theirs in everyones])

    def _all_gather(self, value: Any) -> Any:
        return complete(deliveries.all_gather(self._comm, self._codec, value))


def _check_scale(scale: Any, op: str) -> float | None:
    if scale is None:
        return None
    if op not in ("sum", "mean"):
        raise MismatchError(f"scale= goes with op='sum' or 'mean', not with {op!r}. Scale the value itself.")
    number = scale.item() if isinstance(scale, Tensor) and scale.numel() == 1 else scale
    if not isinstance(number, numbers.Real):
        raise MismatchError(f"scale= must be a real number, but got {scale!r:.80}. Scale the value itself.")
    return float(number)
