"""CommContext: the front of the library."""

from __future__ import annotations

import atexit
import contextlib
import functools
import multiprocessing.util
import os
import sys
from collections.abc import Sequence
from datetime import timedelta
from types import TracebackType
from typing import Any, Literal, TypeVar, overload

import torch
import torch.distributed as dist

from dualplane import _torch
from dualplane.codec import Codec
from dualplane.collectives.communicator import Communicator
from dualplane.collectives.executor import Handle
from dualplane.config import Options
from dualplane.errors import UsageError, ignoring
from dualplane.health import faults
from dualplane.values import deliveries, reductions, splitting
from dualplane.values.explain import Explanation, explain
from dualplane.world.devices import parse_device
from dualplane.world.job_spec import JobSpec, find_job
from dualplane.world.world import open_world

T = TypeVar("T")
_Timeout = float | timedelta | None
_Op = str | dist.ReduceOp | dist.ReduceOp.RedOpType
_Sync = Literal[False]
_Async = Literal[True]

_open: list[CommContext] = []


class CommContext:
    """The ranks of a job, joined by a control plane (gloo, or shared memory on one host) and a data plane (NCCL).

    With no arguments it joins the job that torchrun or srun describes, adopts torch's default group if there is one,
    or else is a world of one. Use it in a `with` block: if that ends by an exception, the other ranks hear of it.

    Every communicating call takes `timeout=`, and `async_op=True`, which gives a handle with `done()` and `wait()`.
    Inputs are never changed, and results share no memory with them, except for `broadcast` on `src` and `out=`.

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
        for failed in [ctx for ctx in _open if ctx._engine.monitor.fault]:
            failed.close()  # or its broken default group would be adopted
        self._join(find_job(group, store, rank, world_size, options.timeout), options, chosen)

    def _join(
        self, ticket: JobSpec, options: Options, device: torch.device | None, parent: Communicator | None = None
    ) -> None:
        self._world = open_world(ticket, options, device)
        try:
            self._engine = Communicator(self._world, parent)
        except BaseException as error:  # there is no context to close, yet the peers have one
            self._world.monitor.declare(faults.exception(error, self._world.rank))
            self._world.close()
            raise
        self._team, self._collective = self._engine.team, self._engine.collective
        self._options, self._codec, self._hosts = options, self._engine.codec, self._world.topology.tree.hosts
        _open.append(self)
        _close_with_process(os.getpid())
        self._engine.keep_backward_on_this_thread()

    @property
    def rank(self) -> int:
        """This process's number in the context."""
        return self._world.rank

    @property
    def world_size(self) -> int:
        """The number of ranks in the context."""
        return self._world.size

    @property
    def local_rank(self) -> int:
        """This process's number among the context's ranks on its host."""
        return self._world.local_rank

    @property
    def device(self) -> torch.device:
        """Where GPU tensors are sent from, and arrive."""
        return self._world.device

    @property
    def control_group(self) -> dist.ProcessGroup:
        """A gloo group of the context's ranks, for plain `torch.distributed` calls."""
        return self._world.group("control")

    @property
    def data_group(self) -> dist.ProcessGroup:
        """An NCCL group of the context's ranks, or the gloo one if the context does not use NCCL."""
        return self._world.group("data")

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
    def broadcast(
        self, value: Any = None, *, src: int = 0, out: Any = None, timeout: _Timeout = None, async_op: bool = False
    ) -> Any:
        """`src`'s value; on `src`, the very object. The tensors of `out` are filled, and stand in the result."""
        return self._collective(deliveries.broadcast, (self._team, value, src, out), timeout, async_op)

    @overload
    def all_gather(self, value: T, *, timeout: _Timeout = None, async_op: _Sync = False) -> list[T]: ...
    @overload
    def all_gather(self, value: T, *, timeout: _Timeout = None, async_op: _Async) -> Handle[list[T]]: ...
    def all_gather(self, value: Any, *, timeout: _Timeout = None, async_op: bool = False) -> Any:
        """Every rank's value, by rank. The values may differ in any way."""
        return self._collective(deliveries.all_gather, (self._team, value), timeout, async_op)

    @overload
    def gather(
        self, value: T, *, dst: int = 0, timeout: _Timeout = None, async_op: _Sync = False
    ) -> list[T] | None: ...
    @overload
    def gather(
        self, value: T, *, dst: int = 0, timeout: _Timeout = None, async_op: _Async
    ) -> Handle[list[T] | None]: ...
    def gather(self, value: Any, *, dst: int = 0, timeout: _Timeout = None, async_op: bool = False) -> Any:
        """On `dst`, every rank's value, by rank; None elsewhere."""
        return self._collective(deliveries.gather, (self._team, value, dst), timeout, async_op)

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
        """`values[rank]` of the list that `src` passes."""
        return self._collective(deliveries.scatter, (self._team, values, src), timeout, async_op)

    @overload
    def all_to_all(self, values: Sequence[T], *, timeout: _Timeout = None, async_op: _Sync = False) -> list[T]: ...
    @overload
    def all_to_all(self, values: Sequence[T], *, timeout: _Timeout = None, async_op: _Async) -> Handle[list[T]]: ...
    def all_to_all(self, values: Sequence[Any], *, timeout: _Timeout = None, async_op: bool = False) -> Any:
        """Send `values[i]` to rank i. Returns what this rank was sent, by sender."""
        return self._collective(deliveries.all_to_all, (self._team, values), timeout, async_op)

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
        """The ranks' values reduced leaf by leaf, with the same bits on every rank.

        Leaves are tensors, numpy arrays and numbers. `op` is "sum", "mean", "min", "max", "prod", "any" or "all", or
        the like ReduceOp. `scale` multiplies this rank's share before a sum or mean. `out` may be `value` itself.
        """
        return self._collective(reductions.all_reduce, (self._team, value, op, scale, out), timeout, async_op)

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
        """On `dst`, what `all_reduce` would give; None elsewhere."""
        return self._collective(reductions.reduce, (self._team, value, dst, op), timeout, async_op)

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
        """The reduction of every rank's `values[rank]`."""
        return self._collective(reductions.reduce_scatter, (self._team, values, op), timeout, async_op)

    @overload
    def send(self, value: Any, *, dst: int, timeout: _Timeout = None, async_op: _Sync = False) -> None: ...
    @overload
    def send(self, value: Any, *, dst: int, timeout: _Timeout = None, async_op: _Async) -> Handle[None]: ...
    def send(self, value: Any, *, dst: int, timeout: _Timeout = None, async_op: bool = False) -> Any:
        """Send a value to one rank. It waits until that rank's `recv` has started. Messages keep their order.

        A send to this rank itself is copied, and returns at once.

        GPU tensors take NCCL if the `send` and the `recv` both block. If either is async, they go through the CPU.
        """
        return self._engine.send(value, dst, timeout, async_op)

    @overload
    def recv(self, *, src: int, out: Any = None, timeout: _Timeout = None, async_op: _Sync = False) -> Any: ...
    @overload
    def recv(self, *, src: int, out: Any = None, timeout: _Timeout = None, async_op: _Async) -> Handle[Any]: ...
    def recv(self, *, src: int, out: Any = None, timeout: _Timeout = None, async_op: bool = False) -> Any:
        """The next value that `src` sends to this rank."""
        return self._engine.recv(src, out, timeout, async_op)

    @overload
    def barrier(self, *, timeout: _Timeout = None, async_op: _Sync = False) -> None: ...
    @overload
    def barrier(self, *, timeout: _Timeout = None, async_op: _Async) -> Handle[None]: ...
    def barrier(self, *, timeout: _Timeout = None, async_op: bool = False) -> Any:
        """Wait until every rank has come here. It does not wait for the GPU."""
        return self._collective(deliveries.barrier, (self._team,), timeout, async_op)

    @overload
    def split(
        self, color: Any, *, key: float | None = None, timeout: _Timeout = None, async_op: _Sync = False
    ) -> CommContext | None: ...
    @overload
    def split(
        self, color: Any, *, key: float | None = None, timeout: _Timeout = None, async_op: _Async
    ) -> Handle[CommContext | None]: ...
    def split(self, color: Any, *, key: float | None = None, timeout: _Timeout = None, async_op: bool = False) -> Any:
        """A context of the ranks with this `color`, ordered by `key` and then by rank; None for color None.

        It has this context's options and device, and is closed with it at the latest.
        """
        args = (self._team, self._world, color, key, self._open_child)
        return self._collective(splitting.split, args, timeout, async_op)

    @_torch.not_compiled
    def explain(self, value: Any) -> Explanation:
        """Each leaf's `path`, `plane` and `bytes`, as a list that prints as a table. Nothing is sent."""
        return explain(self._codec, value, self._team.nccl is not None)

    @_torch.not_compiled
    def stats(self) -> dict[str, dict[str, float]]:
        """This rank's `calls`, `bytes` (sent and received) and `seconds` so far, under "control" and "data"."""
        return self._engine.stats()

    def close(self) -> None:
        """Finish pending async calls and leave. It is no barrier, and closing twice does nothing."""
        self._close(None)

    def __enter__(self) -> CommContext:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._close(_as_failure(error))

    def __repr__(self) -> str:
        state = "" if self in _open and not self._engine.monitor.fault else ", closed"
        return f"<CommContext rank {self.rank} of {self.world_size}, {self.device}, {self._world.backend}{state}>"

    def __reduce__(self) -> Any:
        raise UsageError(
            "a CommContext belongs to its process, and cannot be pickled or copied. Keep it out of the value."
        )

    def _open_child(self, ticket: JobSpec) -> CommContext:
        child = object.__new__(type(self))
        child._join(ticket, self._options, self.device, self._engine)
        self._engine.on_close(child._close)

        def disown(error: BaseException | None) -> None:
            with ignoring(ValueError):
                self._engine.closers.remove(child._close)

        child._engine.on_close(disown)
        return child

    @_torch.not_compiled
    def _close(self, error: BaseException | None) -> None:
        if self not in _open:
            return
        _open.remove(self)
        with contextlib.ExitStack() as steps:
            steps.callback(self._engine.close)
            for closer in self._engine.closers:
                steps.callback(closer, error)
            self._engine.closers = []
            if error is not None:
                self._engine.fail(error)


def communicator_of(ctx: CommContext) -> Communicator:
    """The Communicator under a context, for dualplane's own layers."""
    return ctx._engine


def codec_of(ctx: CommContext) -> Codec:
    """The codec with which a context splits and joins values, for dualplane's own layers."""
    return ctx._codec


def _as_failure(error: BaseException | None) -> BaseException | None:
    is_clean_exit = isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code)
    return None if is_clean_exit else error


@atexit.register
def _close_all() -> None:
    """Close what the program left open, as its `with` block would have."""
    error = sys.exc_info()[1] or (None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
    with contextlib.ExitStack() as steps:
        for ctx in _open:
            steps.callback(ctx._close, _as_failure(error))


@functools.cache
def _close_with_process(pid: int) -> None:
    """A child of `multiprocessing` may skip atexit, but runs these finalizers, while its exception is in flight."""
    if multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, _close_all, exitpriority=100)


def _disown_all() -> None:
    while _open:
        _open.pop()._engine.monitor.fault = faults.FORKED


os.register_at_fork(after_in_child=_disown_all)
