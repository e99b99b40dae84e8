"""CommContext: the front of the library."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from types import TracebackType
from typing import Any, Literal, TypeVar, overload

import torch
import torch.distributed as dist

from dualplane import _torch
from dualplane.codec import Codec, Placement
from dualplane.collectives import exits
from dualplane.collectives.communicator import Communicator, open_communicator
from dualplane.collectives.fast_path import MISSED
from dualplane.collectives.pending import Handle
from dualplane.config import Options
from dualplane.errors import UsageError
from dualplane.values import deliveries, reductions, splitting
from dualplane.values.explain import Explanation, explain
from dualplane.values.fast_path import FastPath
from dualplane.values.point_to_point import PointToPoint
from dualplane.world.devices import parse_device
from dualplane.world.job_spec import JobSpec, find_job

T = TypeVar("T")
_Timeout = float | timedelta | None
_Op = str | dist.ReduceOp | dist.ReduceOp.RedOpType
_Sync = Literal[False]
_Async = Literal[True]


class CommContext:
    """The ranks of a job, joined by a control plane (gloo, or shared memory on one host) and a data plane (NCCL).

    With no arguments it joins the job that torchrun or srun describes, adopts torch's default group if there is one,
    or else is a world of one. Use it in a `with` block: if that ends by an exception, the other ranks hear of it.

    Every communicating call takes `timeout=`, and `async_op=True`, which gives a handle with `done()` and `wait()`.
    Inputs are never changed, and results share no memory with them, except for `broadcast` on `src` and `out=`.
    Any of them may raise what is listed below.

    Args:
        group: A process group to adopt, in place of the default one. Only its own ranks take part.
        device: Where this rank's GPU tensors live. By default the local rank's GPU, or the CPU if there is none.
        data_backend: "auto", "nccl", or "gloo", which stages GPU tensors through the CPU.
        timeout: How long a call waits for a peer, in seconds or as a timedelta. By default 600 s.
        shared_memory: Whether ranks of one host use shared memory. By default they do.
        allow_pickle: Whether values of unknown types are pickled. Unpickling runs the sender's code.
        store, rank, world_size: Together, they join processes that were launched apart.

    `data_backend`, `timeout` and `shared_memory` default to DUALPLANE_DATA_BACKEND, DUALPLANE_TIMEOUT and
    DUALPLANE_SHARED_MEMORY where those are set.

    Raises:
        ValueError: An option or a launcher variable is wrong, or the context is closed.
        EncodeError, MismatchError: On every rank of a call, if one's value cannot be sent or their calls differ.
        DecodeError: On a rank that cannot rebuild what it received.
        PeerLostError, RemoteError, CommTimeoutError: A peer has died, failed or is late. These close the context.
    """

    @_torch.not_compiled
    def __init__(
        self,
        *,
        group: dist.ProcessGroup | None = None,
        device: torch.device | str | int | None = None,
        data_backend: str | None = None,
        timeout: _Timeout = None,
        shared_memory: bool | None = None,
        allow_pickle: bool = False,
        store: dist.Store | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        options = Options.resolve(
            data_backend=data_backend, timeout=timeout, shared_memory=shared_memory, allow_pickle=allow_pickle
        )
        chosen = parse_device(device)
        exits.close_failed()  # or a broken default group would be adopted
        spec = find_job(group, store, rank, world_size, options.timeout)
        self._attach(open_communicator(spec, options, chosen, getattr(spec.adopted, "communicator", None)))

    def _attach(self, comm: Communicator) -> None:
        self._comm = comm
        self._codec = Codec(Placement(comm.device), allow_pickle=comm.options.allow_pickle)
        self._fast_path = FastPath(comm)
        self._point_to_point = PointToPoint(comm, self._codec)
        self._has_nccl = comm.nccl is not None  # A rank cannot know whether it is about to be sent GPU tensors.
        exits.close_at_exit(comm)
        comm.keep_backward_on_this_thread()

    @property
    def rank(self) -> int:
        """This process's number in the context."""
        return self._comm.rank

    @property
    def world_size(self) -> int:
        """The number of ranks in the context."""
        return self._comm.size

    @property
    def local_rank(self) -> int:
        """This process's number among the context's ranks on its host."""
        return self._comm.world.local_rank

    @property
    def device(self) -> torch.device:
        """Where GPU tensors are sent from, and arrive."""
        return self._comm.device

    @property
    def control_group(self) -> dist.ProcessGroup:
        """A gloo group of the context's ranks, for plain `torch.distributed` calls."""
        return self._comm.world.group("control")

    @property
    def data_group(self) -> dist.ProcessGroup:
        """An NCCL group of the context's ranks, or the gloo one if the context does not use NCCL."""
        return self._comm.world.group("data")

    @overload
    def broadcast(
        self,
        value: T | None = None,
        *,
        src: int = 0,
        out: Any = None,
        timeout: _Timeout = None,
        async_op: _Sync = False,
    ) -> T: ...
    @overload
    def broadcast(
        self, value: T | None = None, *, src: int = 0, out: Any = None, timeout: _Timeout = None, async_op: _Async
    ) -> Handle[T]: ...
    @_torch.not_compiled
    def broadcast(
        self, value: Any = None, *, src: int = 0, out: Any = None, timeout: _Timeout = None, async_op: bool = False
    ) -> Any:
        """Send one rank's value to all.

        Args:
            value: What `src` sends. The other ranks' is ignored.
            src: The sending rank.
            out: A value whose tensors are filled in place, and stand in the result.

        Returns:
            `src`'s value; on `src`, the very object.
        """
        if not async_op and (result := self._fast_path.broadcast(value, src, out, timeout)) is not MISSED:
            return result
        args = (self._comm, self._codec, value, src, out)
        return self._comm.run(deliveries.broadcast, args, timeout, async_op, self._has_nccl)

    @overload
    def all_gather(self, value: T, *, timeout: _Timeout = None, async_op: _Sync = False) -> list[T]: ...
    @overload
    def all_gather(self, value: T, *, timeout: _Timeout = None, async_op: _Async) -> Handle[list[T]]: ...
    @_torch.not_compiled
    def all_gather(self, value: Any, *, timeout: _Timeout = None, async_op: bool = False) -> Any:
        """Send every rank's value to all.

        Args:
            value: This rank's. The ranks' values may differ in any way.

        Returns:
            The values, by rank.
        """
        if not async_op and (result := self._fast_path.all_gather(value, timeout)) is not MISSED:
            return result
        args = (self._comm, self._codec, value)
        return self._comm.run(deliveries.all_gather, args, timeout, async_op, self._has_nccl)

    @overload
    def gather(
        self, value: T, *, dst: int = 0, timeout: _Timeout = None, async_op: _Sync = False
    ) -> list[T] | None: ...
    @overload
    def gather(
        self, value: T, *, dst: int = 0, timeout: _Timeout = None, async_op: _Async
    ) -> Handle[list[T] | None]: ...
    def gather(self, value: Any, *, dst: int = 0, timeout: _Timeout = None, async_op: bool = False) -> Any:
        """Send every rank's value to one.

        Args:
            value: This rank's. The ranks' values may differ in any way.
            dst: The receiving rank.

        Returns:
            On `dst`, the values by rank. Elsewhere, None.
        """
        args = (self._comm, self._codec, value, dst)
        return self._comm.run(deliveries.gather, args, timeout, async_op, self._has_nccl)

    @overload
    def scatter(
        self, values: Sequence[T] | None = None, *, src: int = 0, timeout: _Timeout = None, async_op: _Sync = False
    ) -> T: ...
    @overload
    def scatter(
        self, values: Sequence[T] | None = None, *, src: int = 0, timeout: _Timeout = None, async_op: _Async
    ) -> Handle[T]: ...
    def scatter(
        self, values: Sequence[Any] | None = None, *, src: int = 0, timeout: _Timeout = None, async_op: bool = False
    ) -> Any:
        """Send each rank its own item of one rank's list.

        Args:
            values: On `src`, one value for each rank. The other ranks' is ignored.
            src: The sending rank.

        Returns:
            `src`'s `values[rank]`.
        """
        args = (self._comm, self._codec, values, src)
        return self._comm.run(deliveries.scatter, args, timeout, async_op, self._has_nccl)

    @overload
    def all_to_all(self, values: Sequence[T], *, timeout: _Timeout = None, async_op: _Sync = False) -> list[T]: ...
    @overload
    def all_to_all(self, values: Sequence[T], *, timeout: _Timeout = None, async_op: _Async) -> Handle[list[T]]: ...
    def all_to_all(self, values: Sequence[Any], *, timeout: _Timeout = None, async_op: bool = False) -> Any:
        """Send a value from every rank to every rank.

        Args:
            values: One value for each rank.

        Returns:
            What this rank was sent, by sender.
        """
        args = (self._comm, self._codec, values)
        return self._comm.run(deliveries.all_to_all, args, timeout, async_op, self._has_nccl)

    @overload
    def all_reduce(
        self,
        value: T,
        *,
        op: _Op = "sum",
        scale: float | None = None,
        out: Any = None,
        timeout: _Timeout = None,
        async_op: _Sync = False,
    ) -> T: ...
    @overload
    def all_reduce(
        self,
        value: T,
        *,
        op: _Op = "sum",
        scale: float | None = None,
        out: Any = None,
        timeout: _Timeout = None,
        async_op: _Async,
    ) -> Handle[T]: ...
    @_torch.not_compiled
    def all_reduce(
        self,
        value: Any,
        *,
        op: _Op = "sum",
        scale: float | None = None,
        out: Any = None,
        timeout: _Timeout = None,
        async_op: bool = False,
    ) -> Any:
        """Reduce the ranks' values leaf by leaf.

        Args:
            value: Tensors, numpy arrays and numbers, in the same structure on every rank.
            op: "sum", "mean", "min", "max", "prod", "any" or "all", or the like ReduceOp.
            scale: Multiplies this rank's share before a sum or a mean.
            out: A value whose tensors are filled in place, and stand in the result. It may be `value` itself.

        Returns:
            That structure with the totals, which have the same bits on every rank.
        """
        is_simple = not async_op and scale is None
        if is_simple and (result := self._fast_path.all_reduce(value, op, out, timeout)) is not MISSED:
            return result
        args = (self._comm, self._codec, value, op, scale, out)
        start_here = async_op and reductions.may_launch(self._comm, value)
        return self._comm.run(reductions.all_reduce, args, timeout, async_op, start_here)

    @overload
    def reduce(
        self, value: T, *, dst: int = 0, op: _Op = "sum", timeout: _Timeout = None, async_op: _Sync = False
    ) -> T | None: ...
    @overload
    def reduce(
        self, value: T, *, dst: int = 0, op: _Op = "sum", timeout: _Timeout = None, async_op: _Async
    ) -> Handle[T | None]: ...
    def reduce(
        self, value: Any, *, dst: int = 0, op: _Op = "sum", timeout: _Timeout = None, async_op: bool = False
    ) -> Any:
        """Reduce the ranks' values for one rank.

        Args:
            value, op: As for `all_reduce`.
            dst: The receiving rank.

        Returns:
            On `dst`, what `all_reduce` would give. Elsewhere, None.
        """
        args = (self._comm, self._codec, value, dst, op)
        start_here = async_op and reductions.may_launch(self._comm, value)
        return self._comm.run(reductions.reduce, args, timeout, async_op, start_here)

    @overload
    def reduce_scatter(
        self, values: Sequence[T], *, op: _Op = "sum", timeout: _Timeout = None, async_op: _Sync = False
    ) -> T: ...
    @overload
    def reduce_scatter(
        self, values: Sequence[T], *, op: _Op = "sum", timeout: _Timeout = None, async_op: _Async
    ) -> Handle[T]: ...
    def reduce_scatter(
        self, values: Sequence[Any], *, op: _Op = "sum", timeout: _Timeout = None, async_op: bool = False
    ) -> Any:
        """Reduce one value for each rank.

        Args:
            values, op: One value for each rank, and the op, as for `all_reduce`.

        Returns:
            The reduction of every rank's `values[rank]`.
        """
        args = (self._comm, self._codec, values, op)
        start_here = async_op and reductions.may_launch(self._comm, values)
        return self._comm.run(reductions.reduce_scatter, args, timeout, async_op, start_here)

    @overload
    def send(self, value: Any, *, dst: int, timeout: _Timeout = None, async_op: _Sync = False) -> None: ...
    @overload
    def send(self, value: Any, *, dst: int, timeout: _Timeout = None, async_op: _Async) -> Handle[None]: ...
    def send(self, value: Any, *, dst: int, timeout: _Timeout = None, async_op: bool = False) -> Any:
        """Send a value to one rank. It waits until that rank's `recv` has started. Messages keep their order.

        Args:
            value: Its GPU tensors take NCCL if the `send` and the `recv` both block, and otherwise go through the CPU.
            dst: The receiving rank. A send to this rank itself is copied, and returns at once.
        """
        return self._point_to_point.send(value, dst, timeout, async_op)

    @overload
    def recv(self, *, src: int, out: Any = None, timeout: _Timeout = None, async_op: _Sync = False) -> Any: ...
    @overload
    def recv(self, *, src: int, out: Any = None, timeout: _Timeout = None, async_op: _Async) -> Handle[Any]: ...
    def recv(self, *, src: int, out: Any = None, timeout: _Timeout = None, async_op: bool = False) -> Any:
        """Receive from one rank.

        Args:
            src: The sending rank.
            out: A value whose tensors are filled in place, and stand in the result.

        Returns:
            The next value that `src` sends to this rank.
        """
        return self._point_to_point.recv(src, out, timeout, async_op)

    @overload
    def barrier(self, *, timeout: _Timeout = None, async_op: _Sync = False) -> None: ...
    @overload
    def barrier(self, *, timeout: _Timeout = None, async_op: _Async) -> Handle[None]: ...
    @_torch.not_compiled
    def barrier(self, *, timeout: _Timeout = None, async_op: bool = False) -> Any:
        """Wait until every rank has come here. It does not wait for the GPU."""
        if not async_op and self._fast_path.barrier(timeout):
            return None
        return self._comm.run(deliveries.barrier, (self._comm,), timeout, async_op)

    @overload
    def split(
        self, color: Any, *, key: float | None = None, timeout: _Timeout = None, async_op: _Sync = False
    ) -> CommContext | None: ...
    @overload
    def split(
        self, color: Any, *, key: float | None = None, timeout: _Timeout = None, async_op: _Async
    ) -> Handle[CommContext | None]: ...
    def split(self, color: Any, *, key: float | None = None, timeout: _Timeout = None, async_op: bool = False) -> Any:
        """Open contexts of subgroups.

        Args:
            color: An int, a string or a tuple. Ranks with the same one share a context.
            key: Orders the ranks of that context. Ties go by their rank in this one.

        Returns:
            A context with this one's options and device, closed with it at the latest. None for color None.
        """
        args = (self._comm, self._codec, color, key, self._open_child)
        return self._comm.run(splitting.split, args, timeout, async_op, self._has_nccl)

    @_torch.not_compiled
    def explain(self, value: Any) -> Explanation:
        """Say how `value` would travel, without sending it.

        Returns:
            Each leaf's `path`, `plane` and `bytes`, as a list that prints as a table.
        """
        return explain(self._codec, value, self._has_nccl)

    @_torch.not_compiled
    def stats(self) -> dict[str, dict[str, float]]:
        """This rank's `calls`, `bytes` (sent and received) and `seconds` so far, under "control" and "data"."""
        return self._comm.stats()

    def close(self) -> None:
        """Finish pending async calls and leave. It is no barrier, and closing twice does nothing."""
        self._comm.close()

    def __enter__(self) -> CommContext:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._comm.close(exits.as_failure(error))

    def __repr__(self) -> str:
        state = ", closed" if self._comm.is_closed or self._comm.monitor.fault else ""
        return f"<CommContext rank {self.rank} of {self.world_size}, {self.device}, {self._comm.world.backend}{state}>"

    def __reduce__(self) -> Any:
        raise UsageError(
            "a CommContext belongs to its process, and cannot be pickled or copied. Keep it out of the value."
        )

    def _open_child(self, spec: JobSpec) -> CommContext:
        child = object.__new__(type(self))
        child._attach(open_communicator(spec, self._comm.options, self.device, self._comm))
        return child


def communicator_of(ctx: CommContext) -> Communicator:
    """The Communicator under a context, for dualplane's own layers."""
    return ctx._comm  # noqa: SLF001


def codec_of(ctx: CommContext) -> Codec:
    """The codec with which a context splits and joins values, for dualplane's own layers."""
    return ctx._codec  # noqa: SLF001
