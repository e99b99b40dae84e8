"""The collectives of torch.distributed that compute. Unlike a context's, their results keep the inputs' dtype."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dualplane.backend.calls import Collective
from dualplane.backend.operands import copy_elements, cut, form, form_of_parts, set_apart
from dualplane.collectives.communicator import Communicator
from dualplane.collectives.fast_path import MISSED
from dualplane.collectives.reduce.arithmetic import recipe_for
from dualplane.collectives.reduce.plans import ReducedValue, plan_for
from dualplane.collectives.reduce.reduction import Reduction
from dualplane.errors import EncodeError, MismatchError, raise_if_interruption
from dualplane.memory.overlaps import overlapping

_NAMES = {op.value: name for name, op in dist.ReduceOp.RedOpType.__members__.items()}
_OPS = {"SUM": "sum", "AVG": "mean", "PRODUCT": "prod", "MIN": "min", "MAX": "max", "PREMUL_SUM": "sum"}
_OPS |= {"BAND": "band", "BOR": "bor", "BXOR": "bxor"}
_INDIVISIBLE = (torch.bool, torch.uint16, torch.uint32, torch.uint64)  # torch has no whole division for them


class ReducingCall(Collective):
    """A collective that reduces with a ReduceOp. `shares` are the inputs for each rank that gets a result, or None."""

    shares: dict[int | None, Sequence[Tensor]]

    def __init__(self, inputs: Sequence[Any], outputs: Sequence[Any], op: Any, root: int | None = None) -> None:
        self.inputs = inputs
        self.outputs = outputs
        self.root = root
        self.op = op
        self.op_name = _NAMES[getattr(op, "op", op).value]

    def arithmetic(self, dtype: torch.dtype) -> str:
        """The recipe's op for that dtype. torch's sum of bools is their "or", and its mean of integers is whole."""
        op = _OPS.get(self.op_name, "")
        is_whole = not (dtype.is_floating_point or dtype.is_complex)
        is_undefined = self.op_name == "PREMUL_SUM" if is_whole else op.startswith("b")
        if not op or is_undefined or (dtype in _INDIVISIBLE and op == "mean"):
            raise MismatchError(f"ReduceOp.{self.op_name} is not defined for {dtype}. Convert the tensor first.")
        if dtype is torch.bool and op == "sum":
            return "max"
        try:
            return recipe_for(dtype, "sum" if is_whole and op == "mean" else op, False, True).op
        except ValueError as error:
            raise_if_interruption(error)
            raise EncodeError(f"the tensor cannot be reduced: {error}.") from None

    def describe_reduction(self, forms: Sequence[str]) -> str:
        dtypes = {output.dtype for output in self.outputs}
        if len(set(map(self.arithmetic, dtypes))) > 1:
            raise MismatchError(f"ReduceOp.{self.op_name} means different things for {dtypes}. Reduce them apart.")
        return ", ".join([*forms, f"op={self.op_name}"])

    def move(self, comm: Communicator, text: str) -> None:
        leaves = [share.detach() for shares in self.shares.values() for share in shares]  # one object each
        if not leaves:
            return super().move(comm, text)
        op = self.arithmetic(leaves[0].dtype)
        scale = self.scale()
        values = tuple(ReducedValue(b"", len(shares), dst) for dst, shares in self.shares.items())
        forms = tuple((leaf.dtype, (leaf.numel(),), False) for leaf in leaves)
        plan = plan_for(values, forms, op, scale is not None, tuple(range(len(leaves))))
        reduction = Reduction(comm, plan, leaves, scale)
        if reduction.handshake(text):
            raise comm.explain(comm.compare(comm.executor.report(text)))
        if self.root not in (None, comm.rank):
            self.outputs = []
        reduction.launch(dict(enumerate(self.outputs, comm.rank * len(self.outputs) if len(values) > 1 else 0)))
        reduction.move()
        self.conclude(self.outputs, comm.size)

    def scale(self) -> float | None:
        return float(self.op.__getstate__()[1]) if self.op_name == "PREMUL_SUM" else None

    def conclude(self, outputs: Sequence[Tensor], size: int) -> None:
        """The mean of integers has only been summed so far."""
        for output in outputs if self.op_name == "AVG" else ():
            if self.arithmetic(output.dtype) == "sum":
                with torch.inference_mode():
                    output.div_(size, rounding_mode="trunc")


class AllReduceCall(ReducingCall):
    """An all-reduce, whose tensors are both its inputs and its outputs."""

    __name__ = "all_reduce"

    def run_fast(self, fast_calls: Any, timeout: float) -> Any:
        if len(self.inputs) != 1 or self.root is not None or self.op_name == "PREMUL_SUM":
            return MISSED
        return fast_calls.all_reduce(self.inputs[0], _OPS.get(self.op_name), self.inputs[0], timeout)

    def describe_operands(self, rank: int, size: int) -> str:
        return self.describe_reduction(list(map(form, self.inputs)))

    def prepare(self, comm: Communicator) -> None:
        self.shares = {self.root: self.inputs}

    def move(self, comm: Communicator, text: str) -> None:
        """A coalesced call may name some memory twice, as with the gradients of tied weights."""
        pairs = overlapping(dict(enumerate(self.inputs))) if len(self.inputs) > 1 else []
        tied = {index for pair in pairs for index in pair}
        self.outputs = [tensor.clone() if index in tied else tensor for index, tensor in enumerate(self.inputs)]
        super().move(comm, text)
        for index in tied:
            copy_elements(self.outputs[index], self.inputs[index])


class ReduceCall(AllReduceCall):
    """A reduce. The other ranks' tensors stay as they are."""

    __name__ = "reduce"


class ReduceScatterCall(ReducingCall):
    """A reduce-scatter, with the `Parts` of an input for each output. The parts of a list may differ in size."""

    __name__ = "reduce_scatter"

    def describe_operands(self, rank: int, size: int) -> str:
        pairs = zip(self.inputs, self.outputs, strict=True)
        return self.describe_reduction([form_of_parts(parts, own, rank, size) for parts, own in pairs])

    def prepare(self, comm: Communicator) -> None:
        parts = [part for each in self.inputs for part in cut(each, comm.size)]
        kept = [(index * comm.size + comm.rank, index) for index in range(len(self.outputs))]
        parts = set_apart(parts, self.outputs, kept)
        self.shares = {rank: parts[rank :: comm.size] for rank in range(comm.size)}


class SparseAllReduceCall(ReducingCall):
    """The sum of one COO tensor, such as an embedding's gradient: every rank gathers all entries, and adds them up."""

    __name__ = "all_reduce"

    def check_tensors(self, rank: int) -> None:
        if self.op_name != "SUM":
            raise MismatchError(f"sparse tensors have no ReduceOp.{self.op_name}. Reduce a to_dense() one.")

    def describe_operands(self, rank: int, size: int) -> str:
        [tensor] = self.inputs
        return f"{form(tensor, list(tensor.shape))} with {tensor.sparse_dim()} sparse dimensions"

    def move(self, comm: Communicator, text: str) -> None:
        [tensor] = self.inputs
        own = tensor.detach().cpu().coalesce()
        _, counts = comm.handshake(text, shared=b"%d" % len(own.values()))
        loads = {comm.rank: [own.indices().T, own.values()]}
        for peer, count in counts.items():
            loads[peer] = [each.new_empty(int(count), *each.shape[1:]) for each in loads[comm.rank]]
        comm.host_transfer.share(loads)
        indices, values = map(torch.cat, zip(*(loads[rank] for rank in range(comm.size)), strict=True))
        total = torch.sparse_coo_tensor(indices.T, values, own.shape, device="cpu", check_invariants=False)
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.copy_(total.coalesce())
