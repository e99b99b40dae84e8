"""The Communicator, through which every layer above talks to the other ranks."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import operator
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from dualplane import _torch, accelerator
from dualplane.collectives import mismatch
from dualplane.collectives.executor import Executor
from dualplane.collectives.fast_path import MISSED, open_fast_calls
from dualplane.collectives.handshake import CONFLICT, NO_CALL, Handshake, sign
from dualplane.collectives.mismatch import CallReport
from dualplane.collectives.p2p.channels import Channels
from dualplane.collectives.reduce.arithmetic import op_name
from dualplane.collectives.reduce.bucket import all_reduce, sum_scaled
from dualplane.collectives.reduce.host import HostReducer
from dualplane.collectives.reduce.shared import SharedMemoryReducer
from dualplane.collectives.status import CommunicatorStatus
from dualplane.collectives.transfers import HostTransfer, NcclTransfer
from dualplane.config import Options
from dualplane.errors import DualplaneError, MismatchError, ignoring
from dualplane.health import faults
from dualplane.health.call_sites import stack_of
from dualplane.health.monitor import Status
from dualplane.transport.router import Routers
from dualplane.world.job_spec import JobSpec
from dualplane.world.nccl_groups import announce_abort
from dualplane.world.world import World, open_world

Stats = dict[str, dict[str, float]]

_FLAG = 2  # of `barrier`, in the handshake
_log = logging.getLogger("dualplane")


class Communicator:
    """The ranks of one context, and the calls that they make on tensors and bytes. It knows nothing of the codec.

    `barrier`, `all_reduce` and `sum_scaled` are whole calls. Any other is a function that `run` runs, in up to 5 steps:

    1. Prepare: check the arguments. If this rank cannot go on, `refuse` stops the call on every rank.
    2. `handshake`: the ranks confirm that they are making the same call, and small payloads travel with that.
       A `Reduction` makes its own, on `handshakes`, since its payloads are merged on the way.
    3. Launch: enqueue the GPU tensors on `nccl_transfer`. The function then returns a `PendingOp`.
    4. `PendingOp.move`: stream the CPU tensors through `host_transfer`, in the background for an async call.
    5. `PendingOp.finish`: build the result.

    Every wait in them ends with a `DualplaneError` if a peer dies, fails or is late.

    Args:
        world: The connected ranks. The Communicator closes it.
        routers: The world's shared memory and gloo transports.
        parent: The Communicator that this one was split from, or whose process group it has adopted.
            This one fails and closes with it.

    Attributes:
        rank, size, device, options, hosts: This rank's place. `hosts` lists each host's ranks.
        world, monitor: torch's groups and the store; and the context's fault, if it has one.
        executor, channels: The queue of collectives, and those of send and recv.
        fast_calls: The whole calls of `fast_path.py`, or None unless all ranks share one host's memory.
        nccl, nccl_transfer: The data plane, or None where GPU tensors are staged through the CPU.
    """

    def __init__(self, world: World, routers: Routers, parent: Communicator | None = None) -> None:
        self.world = world
        self.rank = world.rank
        self.size = world.size
        self.device = world.device
        self.options = world.options
        self.monitor = world.monitor
        self.hosts = world.topology.tree.hosts
        self.is_closed = False
        self.label = ""  # see `labelled`
        self.closers: list[Callable[[BaseException | None], None]] = []
        self.status: CommunicatorStatus | None = None  # what `dualplane status` sees

        self.executor = Executor(world, routers, None, lambda: self.channels.deadlocks.check_collective())
        self.channels: Channels = Channels(world, routers, self.executor, self._refuse_with)
        self.router = routers.for_collectives(self.executor.deadline)
        self.nccl = self.executor.open_nccl("all", self.rank, self.size) if world.backend == "nccl" else None
        self.handshakes = Handshake(self.router, world.topology)
        self.host_transfer = HostTransfer(self.router, world.topology)
        self.host_reducer = HostReducer(self.router, world.topology)
        self.nccl_transfer = None if self.nccl is None else NcclTransfer(self.nccl)
        self.fast_calls = None
        if (shared := self.router.one_host) is not None:
            self.host_reducer = SharedMemoryReducer(self.router, world.topology, shared)
            self.fast_calls = open_fast_calls(self, shared.ring)

        self._routers = routers
        self._parent = parent
        self._home_thread = threading.get_ident()
        self._final_stats: Stats | None = None
        self.monitor.attach(self._status, self.channels.deadlocks.on_message)
        if parent is not None:
            parent.monitor.on_fault.append(self.inherit_fault)
            self.inherit_fault()
            parent.on_close(self.close)
            if parent.world.is_backend and not world.is_backend:
                parent.monitor.adopters.append(self.monitor)
                self.on_close(lambda error: parent.monitor.adopters.remove(self.monitor))

    # Whole calls

    @_torch.not_compiled
    def barrier(self, flag: bool = False, detail: str = "") -> bool:
        """Wait for all ranks, which must bring the same `detail`. Returns whether any has set `flag`."""
        fast_calls = self.fast_calls
        if fast_calls and (flags := fast_calls.all_gather("barrier", detail, b"!" * flag, False, None)) is not MISSED:
            return any(flags)

        def barrier() -> bool:
            flags, _ = self.handshake(f"barrier(){detail}", _FLAG if flag else 0)
            return bool(flags)

        return bool(self.run(barrier, ()))

    @_torch.not_compiled
    def all_reduce(self, tensor: Tensor, op: Any, async_op: bool = False, handshake_now: bool = False) -> Any:
        """Reduce a dense tensor in place, with the same bits on every rank.

        Args:
            tensor: This rank's share, with any strides.
            op: As for `CommContext.all_reduce`, but it must keep the dtype.
            async_op: Whether to return a handle.
            handshake_now: Whether an async call returns only once the ranks have agreed, or with a failed handle.
        """
        fast_calls = None if async_op else self.fast_calls
        if fast_calls and fast_calls.all_reduce(tensor, op_name(op), tensor, None) is not MISSED:
            return tensor
        start_here = handshake_now or self.takes_nccl(tensor)
        return self.run(all_reduce, (self, tensor, op), None, async_op, start_here)

    @_torch.not_compiled
    def sum_scaled(self, tensors: Sequence[Tensor], scale: float) -> None:
        """Sum CPU tensors in place, with the bits that `all_reduce` would give if each had been multiplied first.

        Args:
            tensors: All float32 or all float64, with no history, and no byte in common. That is not checked.
            scale: The factor, which all ranks must have.
        """
        self.run(sum_scaled, (self, tensors, scale))

    # Running a call

    @_torch.not_compiled
    def run(
        self,
        call: Callable[..., Any],
        args: tuple[Any, ...],
        timeout: Any = None,
        async_op: bool = False,
        start_here: bool = False,
    ) -> Any:
        """Run `call(*args)` as the next collective. Returns its result, or with `async_op` a handle.

        With `start_here`, this thread takes an async call as far as its launch. A call that may launch NCCL needs that.
        """
        if timeout is None and not async_op and not _torch.is_profiling():
            return self.executor.run(call.__name__, self.label, None, call, args)

        def refuse(problem: DualplaneError) -> DualplaneError:
            return self.refuse(f"{call.__name__}()", problem)

        return self.executor.dispatch(self.label, call, args, timeout, async_op, start_here, refuse)

    def labelled(self, label: str) -> _Label:
        """A `with` block whose calls match only calls with the same label. The outermost label counts."""
        return _Label(self, label)

    def takes_nccl(self, tensor: Tensor) -> bool:
        return self.nccl is not None and tensor.device == self.device

    def keep_backward_on_this_thread(self) -> None:
        """autograd otherwise runs GPU nodes on a second thread, and a backward's calls would come in no fixed order."""
        if accelerator.is_gpu(self.device) and torch.autograd.is_multithreading_enabled():
            torch.autograd.set_multithreading_enabled(False)
            self.on_close(_allow_multithreaded_backward)

    # Steps of a call. `call` is a text such as `broadcast(src=0)`, which all ranks must have in common.

    def handshake(
        self, call: str, flags: int = 0, shared: bytes = b"", addressed: Mapping[int, bytes] | None = None
    ) -> tuple[int, dict[int, bytes]]:
        """Confirm that all ranks are making this call. Send `shared` to all of them, or each of `addressed` to one.

        Returns:
            The bitwise or of all ranks' `flags`, and the payloads that this rank was sent, by sender.

        Raises:
            MismatchError: On every rank, if one is doing something else.
        """
        flags, payloads = self.handshakes.exchange(sign(self.executor.label, call), flags, shared, addressed)
        if flags & CONFLICT:
            raise self.explain(self.compare(self.executor.report(call)))
        return flags, payloads

    def refuse(self, call: str, problem: DualplaneError) -> DualplaneError:
        """In place of a handshake: stop the call on every rank. Returns the error, which all of them raise."""
        return self._refuse_with(self.executor.report(call).with_problem(problem))

    def compare(self, report: CallReport) -> mismatch.Sides:
        """After a handshake that ended in a conflict: what every rank was doing."""
        return mismatch.exchange_reports(self.handshakes, self.monitor.number, report)

    def explain(self, sides: mismatch.Sides) -> DualplaneError:
        stages = {report.stage for report in sides}
        if mismatch.SURVEYING in stages:
            return mismatch.StagedInstead()
        if mismatch.LAUNCHED in stages:
            return self.fail_launches(mismatch.explain(sides, "a call that NCCL has been given"))
        return mismatch.explain(sides, f"call {self.executor.deadline.number}")

    def fail_launches(self, error: DualplaneError) -> DualplaneError:
        """Make a mismatch the fault, since NCCL has been given the call, and hangs or writes garbage."""
        announce_abort()
        ranks = [self.monitor.numbers.index(number) for number in error.ranks]
        return self.monitor.declare(faults.Fault("MismatchError", str(error), ranks))

    def check_root(self, verb: str, argument: str, rank: Any) -> int:
        """`rank`, if it is one. Otherwise the call is refused."""
        try:
            return self.check_rank(argument, rank)
        except MismatchError as error:
            raise self.refuse(f"{verb}({argument}={rank!r})", error) from None

    def check_rank(self, argument: str, rank: Any) -> int:
        """`rank`, if it is one. Otherwise this rank alone raises."""
        is_integer = type(rank) is int or (hasattr(rank, "__index__") and not isinstance(rank, bool | Tensor))
        if is_integer and 0 <= operator.index(rank) < self.size:
            return operator.index(rank)
        raise MismatchError(f"{argument}={rank!r} is not a rank of this context, whose ranks are 0 to {self.size - 1}.")

    def _refuse_with(self, report: CallReport) -> DualplaneError:
        """Take part in a handshake only to stop it."""
        self.handshakes.exchange(NO_CALL, CONFLICT)
        return self.explain(self.compare(report))

    # Figures, failures and the end

    def stats(self) -> Stats:
        if self._final_stats is not None:
            return self._final_stats
        executors = self._executors()
        nccls = [executor.nccl for executor in executors if executor.nccl is not None]
        data = {
            "calls": sum(nccl.calls for nccl in nccls),
            "bytes": sum(nccl.moved for nccl in nccls),
            "seconds": sum((nccl.seconds for nccl in nccls), 0.0),
        }
        seconds = sum(executor.seconds for executor in executors) + (self.fast_calls.seconds if self.fast_calls else 0)
        control = {
            "calls": sum(executor.issued for executor in executors),
            "bytes": self._routers.moved(),
            "seconds": max(seconds - data["seconds"], 0.0),
        }
        return {"control": control, "data": data}

    def fail(self, error: BaseException) -> None:
        """Tell torchrun and the other ranks that this one leaves because of `error`, and who failed first."""
        self.inherit_fault()
        self.monitor.catch_up()
        fault = self.monitor.fault or self._fault_of(error)
        is_cause = self.rank in fault.ranks or fault.kind == "CommTimeoutError"
        faults.tell_torchrun(error, is_cause)  # first: once a peer has exited, torchrun ends this process
        self.monitor.declare(fault)
        self.monitor.was_raised = True
        if self.rank not in fault.ranks and isinstance(error, Exception) and not isinstance(error, DualplaneError):
            _log.error(
                "rank %d raised %s after its context had failed: %s",
                self.monitor.number,
                type(error).__name__,
                fault.text,
            )

    def inherit_fault(self) -> None:
        """Fail along with the context that this one was split from, if that has failed."""
        if self._parent is not None:
            self._parent.inherit_fault()
            if fault := self._parent.monitor.fault:
                error = self._parent.monitor.error(fault)
                where = "" if self._parent.world.is_backend else "the context that this one was split from"
                self.monitor.declare(self.monitor.translate(error, where))

    def check_present(self, global_ranks: set[int]) -> None:
        """Raise the fault, or an error if one of these ranks has left."""
        self.monitor.check()
        if gone := [rank for rank in list(self.monitor.left) if self.world.global_ranks[rank] in global_ranks]:
            raise self.monitor.departed(gone)

    def on_close(self, callback: Callable[[BaseException | None], None]) -> None:
        """Run `callback(error)` first thing at close, the last one registered first."""
        self.closers.append(callback)

    @_torch.not_compiled
    def close(self, error: BaseException | None = None) -> None:
        """Leave, because of `error` if there is one. Each step is taken whatever the others raise."""
        if self.is_closed:
            return
        self.is_closed = True
        with contextlib.ExitStack() as steps:  # last to first
            steps.callback(self._disconnect)
            if self.status is not None:
                steps.callback(self.status.close)
            steps.callback(self._drain)
            for closer in self.closers:
                steps.callback(closer, error)
            self.closers = []
            if error is not None:
                self.fail(error)

    def disown(self) -> None:
        """In a forked child: refuse every call, and leave the connections to the parent process."""
        self.is_closed = True
        self.monitor.fault = faults.FORKED

    def _drain(self) -> None:
        """Let async calls and NCCL work finish, except receives, which nobody may ever send to."""
        self.executor.drain()
        for channel in self.channels:
            if channel.sends:
                channel.executor.drain()
        self.world.nccl.drain()

    def _disconnect(self) -> None:
        self.monitor.leave(self.executor.count_finished())  # a handler or a thread may be closing in mid-call
        if self._parent is not None:
            with ignoring(ValueError):
                self._parent.monitor.on_fault.remove(self.inherit_fault)
            with ignoring(ValueError):
                self._parent.closers.remove(self.close)
        executors = self._executors()
        with contextlib.ExitStack() as steps:  # last to first
            steps.callback(self.channels.clear)
            steps.callback(self.world.close)
            for executor in executors:
                if executor.nccl is not None:
                    steps.callback(executor.nccl.close)
            steps.callback(self._routers.close)
            for executor in executors:
                executor.close()
            self._final_stats = self.stats()
            self.fast_calls = None

    def _fault_of(self, error: BaseException) -> faults.Fault:
        if isinstance(error, DualplaneError):
            relayed = self.monitor.translate(error, "another context")
            if relayed.ranks:
                return relayed
        return self.monitor.fault_of(error)._replace(finished=self.executor.count_finished())

    def _executors(self) -> list[Executor]:
        return [self.executor, *(channel.executor for channel in self.channels)]

    def _status(self) -> Status:
        """This rank's answer when a peer asks who is late."""
        executor = self.executor
        waits_for = next((channel.peer for channel in self.channels if channel.executor.is_blocking()), None)
        stalled_on = executor.deadline.stalled_on()
        return Status(executor.issued, executor.is_blocking(), waits_for, stalled_on, stack_of(self._home_thread))


def open_communicator(
    spec: JobSpec, options: Options, device: torch.device | None, parent: Communicator | None = None
) -> Communicator:
    """Meet the job's other ranks and connect to them."""
    if parent is not None:
        spec = dataclasses.replace(spec, check=functools.partial(parent.check_present, set(spec.global_ranks)))
    world = open_world(spec, options, device)
    try:
        comm = Communicator(world, Routers(world), parent)
        comm.status = CommunicatorStatus(comm)
        comm.status.open()
        return comm
    except BaseException as error:  # there is nothing to close, yet the peers have a context
        world.monitor.declare(world.monitor.fault_of(error))
        world.close()
        raise


class _Label:
    """The `with` block of `Communicator.labelled`. A generator would cost each DDP step more, and be compiled."""

    def __init__(self, comm: Communicator, label: str) -> None:
        self._comm = comm
        self._label = label

    def __enter__(self) -> None:
        self._outer = self._comm.label
        self._comm.label = self._outer or self._label

    def __exit__(self, *_: object) -> None:
        self._comm.label = self._outer


def _allow_multithreaded_backward(error: BaseException | None) -> None:
    torch.autograd.set_multithreading_enabled(True)
