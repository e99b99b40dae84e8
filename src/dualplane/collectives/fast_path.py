"""The fast path: where all ranks share a host, the commonest calls are each one call into the native core.

It gathers short payloads, and gathers, broadcasts or reduces one contiguous CPU tensor. If any rank's call is
another, or needs anything more, such as a profiler's record or a place behind async calls, it *misses* on every rank
and has changed nothing. The caller then makes the call on the general path, which also words every error.
"""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import msgpack
import torch
from torch import Tensor

from dualplane import _torch
from dualplane._native import core
from dualplane.collectives.handshake import sign
from dualplane.collectives.reduce.arithmetic import OPS, WORKING_DTYPE, recipe_for
from dualplane.collectives.reduce.shared import direct_kernel
from dualplane.config import SIZES
from dualplane.errors import DecodeError, is_interruption
from dualplane.memory import pages

if TYPE_CHECKING:
    from dualplane.collectives.communicator import Communicator

MISSED: Any = NotImplemented  # in place of a result

_PLANS = 1024  # of each kind
_FORM = struct.Struct("B??IQ")  # fast_calls.c: Form
_FORM_MARK = 0xC1
_DTYPES = {str(dtype): dtype for dtype in WORKING_DTYPE if not dtype.is_complex}  # the core does not look for conj
_CPU = torch.device("cpu")


class TensorPlan(NamedTuple):
    """All that the core needs to know of a call on one tensor. A loop makes the same calls, so plans are cached."""

    signature: int  # equal on two ranks just if they make the same call on like tensors
    nbytes: int
    kernel: int
    divisor: int
    is_inline: bool  # the tensor travels with the signature
    is_cold: bool  # the result is written past the cache

    def pack(self) -> bytes:
        return struct.pack("QQii??0Q", *self)


def open_fast_calls(comm: Communicator, ring: core.Ring) -> core.FastCalls:
    """The core's whole calls, which take their turns in `comm`'s executor."""
    executor = comm.executor

    def on_error(error: BaseException, is_under_way: bool) -> None:
        """An error in the operands, such as a tensor with no memory, is only a miss."""
        if is_under_way or is_interruption(error):
            executor.abandon(error)
            raise error

    cached = functools.lru_cache(_PLANS)
    hooks = SimpleNamespace(
        comm=comm,
        executor=executor,
        deadline=executor.deadline,
        monitor=comm.monitor,
        acquire=executor.turn.acquire,
        without_blocking=(False,),
        release=executor.turn.release,
        begin=executor.begin_fast_call,
        on_error=on_error,
        profiler=torch.autograd.profiler,
        profiler_flag=_torch.PROFILER_FLAG,
        plan_gather=_signature,
        plan_broadcast=cached(functools.partial(_plan_broadcast, comm.size)),
        plan_reduce=cached(functools.partial(_plan_reduce, comm.size)),
        plan_form=cached(_plan_form),
        allocate_form=_allocate_form,
        allocate=_allocate,
        mark_written=_torch.increment_versions,
        is_contiguous=Tensor.is_contiguous,
        is_neg=Tensor.is_neg,
        data_ptr=Tensor.data_ptr,
        storage_offset=Tensor.storage_offset,
        tensor_type=Tensor,
        parameter_type=torch.nn.Parameter,
    )
    return core.FastCalls(ring, hooks)


@functools.lru_cache(_PLANS)
def _signature(label: str, name: str, detail: object) -> int:
    return int.from_bytes(sign(label, name, repr(detail).encode()), "little")


def _plan_broadcast(size: int, label: str, src: int, dtype: torch.dtype, shape: torch.Size) -> bytes | None:
    if not 0 <= src < size or str(dtype) not in _DTYPES:
        return None
    nbytes = math.prod(shape) * dtype.itemsize
    signature = _signature(label, "broadcast", (src, dtype, tuple(shape)))
    return TensorPlan(signature, nbytes, 0, 1, nbytes <= SIZES.offer, nbytes >= SIZES.cold).pack()


def _plan_reduce(size: int, label: str, op: str, dtype: torch.dtype, shape: torch.Size) -> bytes | None:
    if op not in OPS or str(dtype) not in _DTYPES:
        return None
    kernel = direct_kernel(recipe_for(dtype, op, False))
    if kernel is None:
        return None
    nbytes = math.prod(shape) * dtype.itemsize
    signature = _signature(label, "all_reduce", (op, dtype, tuple(shape)))
    is_inline = nbytes * (size - 1) <= SIZES.offer  # every rank reads all of it
    return TensorPlan(signature, nbytes, kernel, size if op == "mean" else 1, is_inline, nbytes >= SIZES.cold).pack()


def _plan_form(dtype: torch.dtype, shape: torch.Size) -> bytes | None:
    """What the ranks that have no tensor for this one are told of it."""
    if str(dtype) not in _DTYPES:
        return None
    described: bytes = msgpack.packb((str(dtype), *shape))
    length = _FORM.size + len(described)
    nbytes = math.prod(shape) * dtype.itemsize
    return _FORM.pack(_FORM_MARK, length + nbytes <= SIZES.offer, nbytes >= SIZES.cold, length, nbytes) + described


@functools.lru_cache(_PLANS)
def _read_form(described: bytes, nbytes: int) -> Callable[[], Tensor]:
    name, *shape = msgpack.unpackb(described)
    if math.prod(shape) * _DTYPES[name].itemsize != nbytes:
        raise DecodeError(f"a message in shared memory is damaged: no {name} tensor of {shape} has {nbytes} bytes")
    return functools.partial(torch.empty, shape, dtype=_DTYPES[name], device=_CPU)


def _allocate_form(described: bytes, nbytes: int) -> Tensor:
    return _prepared(_read_form(described, nbytes)())


def _allocate(share: Tensor) -> Tensor:
    return _prepared(torch.empty_like(share, memory_format=torch.contiguous_format))


def _prepared(fresh: Tensor) -> Tensor:
    if fresh.nbytes >= pages.HUGE_PAGE:
        pages.prepare([fresh])
    return fresh
