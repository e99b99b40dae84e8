"""A collective of torch.distributed as NCCL's calls.

Most go to torch's own method as they are. The others go as flat copies or as bytes, or through the NcclReducer. What is
launched depends only on what all ranks have in common, so a rank whose tensors are strided launches as the others do.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from dualplane import _torch, accelerator
from dualplane.backend import calls, reducing
from dualplane.backend.operands import Parts, cut, flatten
from dualplane.backend.work import FinishedWork
from dualplane.collectives.communicator import Communicator
from dualplane.collectives.handshake import sign
from dualplane.collectives.reduce.arithmetic import is_ordinary, recipe_for
from dualplane.collectives.reduce.reducer import NcclReducer
from dualplane.memory.chunks import copy_tensor, is_plain
from dualplane.memory.strides import lacks_memory

_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_INTEGERS = {torch.uint8, torch.int8, torch.int32, torch.int64}
NCCL_DTYPES = {*_FLOATS, *_INTEGERS, torch.bool}
# NCCL's minimum and maximum of floats drop a NaN, and it has no bitwise ops.
_NCCL_REDUCES = dict.fromkeys(["SUM", "PRODUCT"], _FLOATS | _INTEGERS) | dict.fromkeys(["MIN", "MAX"], _INTEGERS)
# Older releases of torch give NCCL half of a float32 as the factor for bfloat16, which makes 0 of 0.5.
_NCCL_REDUCES |= {"AVG": _FLOATS, "PREMUL_SUM": _FLOATS - {torch.bfloat16}}
_OPS_ON_BOOLS = dict.fromkeys(["SUM", "MAX", "BOR"], dist.ReduceOp.MAX)
_OPS_ON_BOOLS |= dict.fromkeys(["PRODUCT", "MIN", "BAND"], dist.ReduceOp.MIN)

# torch's method for each call: with a list of parts, with one flat tensor, and with several that are coalesced.
_METHODS: dict[type, tuple[str, str, str]] = {
    reducing.AllReduceCall: ("", "allreduce", "allreduce_coalesced"),
    reducing.ReduceCall: ("", "reduce", ""),
    reducing.ReduceScatterCall: ("reduce_scatter", _torch.REDUCE_SCATTER_FLAT, "reduce_scatter_tensor_coalesced"),
    calls.BroadcastCall: ("", "broadcast", ""),
    calls.AllGatherCall: ("allgather", _torch.ALL_GATHER_FLAT, "allgather_into_tensor_coalesced"),
    calls.GatherCall: ("gather", "gather", ""),
    calls.ScatterCall: ("scatter", "scatter", ""),
    calls.AllToAllCall: ("alltoall", "alltoall_base", ""),
}


class Plan:
    """All about a collective that its kind, dtypes and shapes decide. It holds no tensor, so it can be kept.

    Attributes:
        text, signature: What the ranks compare.
        is_direct: Whether torch's method can take the call's own tensors, if they are plain and lie apart.
        is_reduced_here: Whether the NcclReducer takes it, since NCCL's own reduction is missing or wrong.
    """

    def __init__(self, call: Any, comm: Communicator) -> None:
        operands = [*call.inputs, *call.outputs]
        tensors = flatten(operands)
        dtypes = {tensor.dtype for tensor in tensors}
        is_rooted = call.root is not None  # then only the root has the parts
        has_lists = not is_rooted and any(type(parts) is list for parts in operands)
        is_list_unlike_flat = has_lists and not isinstance(call, calls.AllToAllCall)
        self.text = f"{call.describe(comm)} on NCCL{', with a list' if is_list_unlike_flat else ''}"
        self.signature = sign("", self.text)
        self.op = _OPS_ON_BOOLS.get(getattr(call, "op_name", "")) if dtypes == {torch.bool} else None
        self.is_reduced_here = isinstance(call, reducing.ReducingCall) and not (
            self.op is not None or dtypes <= _NCCL_REDUCES.get(call.op_name, set())
        )
        # For one rank, NCCL before 2.29.7 can miss the last elements of a reduction that scales.
        self.is_reduced_here |= comm.size == 1 and getattr(call, "op_name", "") in ("AVG", "PREMUL_SUM")
        on_list, on_flat, coalesced = _METHODS[type(call)]
        is_several = len(call.inputs) > 1
        self.is_coalesced = is_several and bool(coalesced) and len(dtypes) == 1 and not has_lists
        self.method = coalesced if self.is_coalesced else on_list if has_lists else on_flat
        self.options_type = _torch.options_of(self.method)
        shapes = {tensor.shape for tensor in tensors}
        has_odd_shapes = len(shapes) > 1 and (has_lists or is_rooted)  # torch compares the shapes of parts
        if isinstance(call, calls.AllToAllCall):
            has_odd_shapes = () in shapes
        is_one_launch = self.is_coalesced or not is_several
        self.is_direct = is_one_launch and dtypes <= NCCL_DTYPES and not (self.is_reduced_here or has_odd_shapes)

    def options(self, call: Any, given: Any, is_async: bool) -> Any:
        if type(given) is self.options_type and self.op is None:
            return given
        options = self.options_type()
        options.asyncOp = is_async
        if call.root is not None:
            options.rootRank = call.root
        if isinstance(call, reducing.ReducingCall):
            options.reduceOp = call.op if self.op is None else self.op
        return options


class StreamWork(FinishedWork):
    """The Work of a call that has just been enqueued on the current stream. Its `wait` orders another behind it."""

    def __init__(self, results: Sequence[Any], device: torch.device) -> None:
        super().__init__(results)
        self._stream = accelerator.current_stream(device)
        self._end = accelerator.record_event(device)

    def wait(self, timeout: timedelta | None = None) -> bool:
        accelerator.follow(self._end, self._stream.device)
        return True

    def is_completed(self) -> bool:
        return accelerator.has_happened(self._end)

    def get_future(self) -> torch.futures.Future[Any]:
        with accelerator.on_stream(self._stream):
            return super().get_future()


def key_of(call: Any) -> tuple[Any, ...]:
    """What a Plan depends on. The sizes of an all-to-all, which may be new each time, are no part of it."""
    key = [type(call), call.root, getattr(call, "op_name", ""), len(call.inputs)]
    if isinstance(call, calls.AllToAllCall):
        tensors = flatten([*call.inputs, *call.outputs])
        return *key, type(call.inputs[0]), tensors[0].dtype, all(map(Tensor.dim, tensors))
    for parts in call.inputs if call.inputs is call.outputs else (*call.inputs, *call.outputs):
        key.append(tuple([(t.dtype, t.shape) for t in parts]) if type(parts) is list else (parts.dtype, parts.shape))
    return tuple(key)


def is_fit(tensor: Tensor, device: torch.device) -> bool:
    """Whether NCCL can read and write the tensor where it lies."""
    is_dense = is_ordinary(tensor) and tensor.layout is torch.strided
    return is_dense and is_plain(tensor) and tensor.device == device and not lacks_memory(tensor)


def lie_apart(call: Any, tensors: list[Tensor], rank: int) -> bool:
    """Whether no two of the call's fit tensors overlap, but for a rank's own part, which NCCL can leave in place."""
    spans = [(tensor.data_ptr(), tensor.nbytes) for tensor in tensors]
    if call.inputs is not call.outputs and not isinstance(call, calls.AllToAllCall):
        gathers = isinstance(call, calls.AllGatherCall | calls.GatherCall)
        owns, wholes = (call.inputs, call.outputs) if gathers else (call.outputs, call.inputs)
        for own, parts in zip(owns, wholes, strict=False):
            if type(parts) is not list or parts:
                place = parts[rank].data_ptr() if type(parts) is list else parts.data_ptr() + rank * own.nbytes
                if place == own.data_ptr():
                    spans.remove((place, own.nbytes))
    spans.sort()
    return all(start + nbytes <= following for (start, nbytes), (following, _) in itertools.pairwise(spans))


def launch_directly(group: Any, plan: Plan, call: Any, options: Any) -> dist.Work | None:
    """One call of torch's method, which has no Work for a blocking call."""
    method = getattr(group, plan.method)
    inputs, outputs = call.inputs, call.outputs
    if inputs is outputs:
        work = method(inputs, options)
    elif isinstance(call, calls.AllToAllCall):
        work = method(outputs[0], inputs[0], *(call.splits[::-1] if plan.method != "alltoall" else ()), options)
    elif isinstance(call, calls.GatherCall):
        work = method([cut(outputs[0], group.size())] if group.rank() == call.root else [], inputs, options)
    elif isinstance(call, calls.ScatterCall):
        work = method(outputs, [cut(inputs[0], group.size())] if group.rank() == call.root else [], options)
    elif plan.method in (_torch.ALL_GATHER_FLAT, _torch.REDUCE_SCATTER_FLAT):
        work = method(outputs[0], inputs[0], options)
    else:
        work = method(outputs, inputs, options)
    return cast("dist.Work | None", work)


def launch_copies(group: Any, reducer: NcclReducer, plan: Plan, call: Any, device: torch.device, apart: bool) -> None:
    """Enqueue the call on the current stream, with a flat copy for each tensor that NCCL cannot take as it is."""
    is_in_place = call.inputs is call.outputs
    written: list[tuple[Tensor, Tensor]] = []

    def stand_in(parts: Parts, is_read: bool, is_written: bool) -> Any:
        if not isinstance(parts, Tensor):
            return [stand_in(part, is_read, is_written) for part in parts]
        flat = flat_stand_in(parts, device, is_read, apart or not is_read)
        if is_written and flat.data_ptr() != parts.data_ptr():
            written.append((flat, parts))
        return flat if plan.is_reduced_here else as_nccl_takes(flat)

    is_source = group.rank() == call.root
    gets_result = not is_source if isinstance(call, calls.BroadcastCall) else is_source or call.root is None
    flat = copy.copy(call)
    flat.inputs = [stand_in(parts, True, is_in_place and gets_result) for parts in call.inputs]
    flat.outputs = flat.inputs if is_in_place else [stand_in(parts, False, True) for parts in call.outputs]
    if isinstance(call, calls.AllToAllCall) and any(call.splits):
        width = call.inputs[0].itemsize // flat.inputs[0].itemsize
        flat.splits = [[count * width for count in counts] for counts in (call.sent, call.received)]
    for step in [flat] if plan.is_coalesced or len(call.inputs) < 2 else _one_by_one(flat):
        if plan.is_reduced_here:
            _reduce(reducer, step, group.rank(), group.size())
        elif work := launch_directly(group, plan, step, plan.options(step, None, False)):
            work.wait()
    for source, target in written:
        copy_tensor(source.view(target.shape), target)


def flat_stand_in(tensor: Tensor, device: torch.device, is_read: bool, may_share: bool = True) -> Tensor:
    """The tensor's own memory if that is fit, and otherwise new memory, with its elements if they are to be read."""
    if may_share and is_fit(tensor, device):
        return tensor.as_strided((tensor.numel(),), (1,))
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device=device)
    if is_read:
        copy_tensor(tensor, flat.view(tensor.shape))
    return flat


def as_nccl_takes(flat: Tensor) -> Tensor:
    return flat if flat.dtype in NCCL_DTYPES else flat.view(torch.uint8)


def _one_by_one(call: Any) -> list[Any]:
    steps = [copy.copy(call) for _ in call.inputs]
    for step, source, target in zip(steps, call.inputs, call.outputs, strict=True):
        step.inputs = [source]
        step.outputs = step.inputs if call.inputs is call.outputs else [target]
    return steps


def _reduce(reducer: NcclReducer, call: reducing.ReducingCall, rank: int, size: int) -> None:
    """A reduce-scatter reduces all parts, and keeps its own."""
    is_scattered = isinstance(call, reducing.ReduceScatterCall)
    for parts, output in zip(call.inputs, call.outputs, strict=True):
        shares = cut(parts, size) if is_scattered else []
        totals = [torch.cat(list(shares)) if is_scattered else output]
        op = call.arithmetic(output.dtype)
        scale = call.scale()
        recipe = recipe_for(output.dtype, op, scale is not None, True)
        gets_result = call.root in (None, rank)
        reducer.reduce(recipe, totals, totals if gets_result else [], scale, call.root)
        if is_scattered:
            copy_tensor(totals[0].split([len(share) for share in shares])[rank], output)
        if gets_result:
            call.conclude([output], size)
