"""One context's calls: which lane each runs in, what they have cost, and their end."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
from collections.abc import Callable
from typing import Any

import torch

from dualplane import _torch, accelerator
from dualplane.codec import Codec, Placement
from dualplane.collectives.executor import Executor
from dualplane.collectives.p2p.channel import Channel
from dualplane.collectives.p2p.deadlock import DeadlockDetector
from dualplane.collectives.team import Team, checked_rank
from dualplane.config import to_seconds
from dualplane.errors import DualplaneError, MismatchError, ignoring, raise_if_interruption
from dualplane.health import faults
from dualplane.health.call_sites import stack_of
from dualplane.health.deadline import Deadline
from dualplane.health.monitor import Status
from dualplane.transport.nccl import NcclTransport
from dualplane.transport.router import Routers
from dualplane.values import reductions
from dualplane.values.loopback import Loopback
from dualplane.world.world import World

_REDUCTIONS = (reductions.all_reduce, reductions.reduce, reductions.reduce_scatter)
_is_profiling = _torch.is_profiling
_log = logging.getLogger("dualplane")


class Label:
    """A block whose calls match only calls with the same label. The outermost label counts."""

    def __init__(self, engine: Communicator, label: str) -> None:
        self._engine = engine
        self._label = label

    def __enter__(self) -> None:
        self._outer = self._engine.label
        self._engine.label = self._outer or self._label

    def __exit__(self, *_: object) -> None:
        self._engine.label = self._outer


class Communicator:
    """`parent` is the engine of the context that this one was split from."""

    def __init__(self, world: World, parent: Communicator | None = None) -> None:
        self.world, self.monitor, self._parent = world, world.monitor, parent
        self.codec = Codec(Placement(world.device), allow_pickle=world.options.allow_pickle)
        self.label = ""
        self.rank = world.rank
        self.size = world.size
        self.device = world.device
        self.options = world.options
        self.hosts = world.topology.tree.hosts
        self.closers: list[Callable[[BaseException | None], None]] = []
        self._wiring = Routers(world)
        self._lane = self._new_lane(None)
        nccl = self._open_nccl("all", world.rank, world.size, self._lane.watch) if world.backend == "nccl" else None
        self.team = Team(world.topology, self._lane, self._wiring.for_collectives(self._lane.watch), nccl, self.codec)
        self._channels: dict[tuple[int, int], Channel] = {}
        self._channels_lock = threading.Lock()
        self._loopback = Loopback(self.codec, world.rank, self._lane.side_stream)
        self._untangler = DeadlockDetector(self.team, self._channels, self._channel)
        self._lane.watch.on_tick = self._untangler.in_collective
        self._home_thread = threading.get_ident()
        self._last_stats: dict[str, dict[str, float]] | None = None
        self.monitor.attach(self._status, self._untangler._file)
        if parent is not None:
            parent.monitor.on_fault.append(self._inherit)
            self._inherit()

    @_torch.not_compiled
    def collective(
        self, call: Callable[..., Any], args: tuple[Any, ...], timeout: Any, async_op: bool, agree_now: bool = False
    ) -> Any:
        """Run `call(*args)`, whose first argument is the team. With `agree_now`, this thread agrees, async or not."""
        if timeout is None and not async_op and not _is_profiling():
            return self._lane.run(call.__name__, self.label, None, call, args)
        here = agree_now or (async_op and self.team.nccl is not None and self._may_launch(call, args))
        refuse = functools.partial(self.team.refuse, f"{call.__name__}()")
        return self._dispatch(self._lane, call.__name__, call, args, timeout, async_op, here, refuse)

    @_torch.not_compiled
    def send(self, value: Any, dst: Any, timeout: Any, async_op: bool) -> Any:
        rank = self.world.rank
        if (dst := checked_rank("dst", dst, self.world.size)) == rank:
            self.monitor.check()
            return self._loopback.send(value) if async_op else self._loopback.send(value).wait()
        channel, args = self._users_channel(rank, dst), (value, async_op)
        return self._dispatch(channel.lane, "send", channel.send, args, timeout, async_op, False, channel.refuse)

    @_torch.not_compiled
    def recv(self, src: Any, out: Any, timeout: Any, async_op: bool) -> Any:
        rank = self.world.rank
        if (src := checked_rank("src", src, self.world.size)) == rank:
            self.monitor.check()
            return self._loopback.recv(out) if async_op else self._loopback.recv(out).wait()
        channel, args = self._users_channel(src, rank), (out, async_op)
        return self._dispatch(channel.lane, "recv", channel.recv, args, timeout, async_op, False, channel.refuse)

    def labelled(self, label: str) -> Label:
        """A `with` block whose calls match only calls under the same label."""
        return Label(self, label)

    def on_close(self, callback: Callable[[BaseException | None], None]) -> None:
        """Run `callback(error)` first thing at close, the last one registered first."""
        self.closers.append(callback)

    def keep_backward_on_this_thread(self) -> None:
        """autograd otherwise runs GPU nodes on a second thread, and a backward's calls would come in no fixed order."""
        if accelerator.is_gpu(self.device) and torch.autograd.is_multithreading_enabled():
            torch.autograd.set_multithreading_enabled(False)
            self.on_close(_allow_multithreaded_backward)

    def takes_nccl(self, tensor: torch.Tensor) -> bool:
        return self.team.nccl is not None and self.codec.placement.holds(tensor)

    def barrier(self, flag: bool = False, detail: str = "") -> bool:
        """Wait for all ranks, which must bring the same `detail`. Returns whether any has set `flag`."""

        def barrier() -> bool:
            return bool(self.team.agree(f"barrier(){detail}", 4 if flag else 0)[0])

        return bool(self.collective(barrier, (), None, False))

    def all_reduce(
        self, tensor: torch.Tensor, op: Any, into: Any = (), async_op: bool = False, handshake_now: bool = False
    ) -> Any:
        """Reduce a dense tensor in place or, with `into`, into those tensors end to end."""
        args = self.team, tensor, op, None, tensor, into if tensor.is_cpu else None
        return self.collective(reductions.all_reduce, args, None, async_op, handshake_now)

    def stats(self) -> dict[str, dict[str, float]]:
        if self._last_stats is not None:
            return self._last_stats
        lanes, planes = self._lanes(), self._nccl_planes()
        data_seconds = sum((plane.seconds for plane in planes), 0.0)
        return {
            "control": {
                "calls": sum(lane.issued for lane in lanes),
                "bytes": self._wiring.moved(),
                "seconds": max(sum(lane.seconds for lane in lanes) - data_seconds, 0.0),
            },
            "data": {
                "calls": sum(plane.calls for plane in planes),
                "bytes": sum(plane.moved for plane in planes),
                "seconds": data_seconds,
            },
        }

    def fail(self, error: BaseException) -> None:
        """Tell torchrun and the other ranks that this one leaves because of `error`, and who failed first."""
        self._inherit()
        self.monitor.catch_up()
        rank, fault = self.world.rank, self.monitor.fault or self._fault_of(error)
        is_cause = rank in fault.ranks or fault.kind == "CommTimeoutError"
        faults.tell_torchrun(error, is_cause)  # first: once a peer has exited, torchrun ends this process
        self.monitor.declare(fault)
        self.monitor.was_raised = True
        if rank not in fault.ranks and isinstance(error, Exception) and not isinstance(error, DualplaneError):
            _log.error("rank %d raised %s after its context had failed: %s", rank, type(error).__name__, fault.text)

    def close(self) -> None:
        """Let async calls and NCCL work finish, except receives, which nobody may ever send to. Then leave."""
        try:
            for lane in (self._lane, *(channel.lane for channel in list(self._channels.values()) if channel.sends)):
                lane.drain()
            self.world.nccl.drain()
        finally:
            self.monitor.leave(self._lane.issued)
            self._tear_down()

    def _tear_down(self) -> None:
        if self._parent is not None:
            with ignoring(ValueError):
                self._parent.monitor.on_fault.remove(self._inherit)
        with contextlib.ExitStack() as steps:  # last to first, and each whatever the others raise
            steps.callback(self._channels.clear)
            steps.callback(self.world.close)
            for plane in self._nccl_planes():
                steps.callback(plane.close)
            steps.callback(self._wiring.close)
            for lane in self._lanes():
                lane.close()
            self._last_stats = self.stats()

    def _fault_of(self, error: BaseException) -> faults.Fault:
        if isinstance(error, DualplaneError) and (relayed := self.monitor.translate(error, "another context")).ranks:
            return relayed
        return faults.exception(error, self.world.rank)._replace(finished=self._lane.finished())

    def _inherit(self) -> None:
        """Fail along with the context that this one was split from."""
        if self._parent is not None:
            self._parent._inherit()
            if fault := self._parent.monitor.fault:
                error = self._parent.monitor.error(fault)
                self.monitor.declare(self.monitor.translate(error, "the context that this one was split from"))

    def _dispatch(
        self,
        lane: Executor,
        name: str,
        call: Callable[..., Any],
        args: tuple[Any, ...],
        timeout: Any,
        async_op: bool,
        launches: bool,
        refuse: Callable[[DualplaneError], DualplaneError],
    ) -> Any:
        try:
            seconds = None if timeout is None else to_seconds(timeout)
        except ValueError as error:
            raise_if_interruption(error)
            problem = MismatchError(f"timeout={timeout!r} is not valid: {error}.")
            seconds, call, args = None, _raise, (lambda: refuse(problem),)
        with torch.profiler.record_function(f"dualplane.{name}") if _is_profiling() else contextlib.nullcontext():
            if async_op:
                return lane.start(name, self.label, seconds, call, args, here=launches)
            return lane.run(name, self.label, seconds, call, args)

    def _may_launch(self, call: Callable[..., Any], args: tuple[Any, ...]) -> bool:
        """A rank knows its own share of a reduction, but not what it is going to be sent."""
        if call in _REDUCTIONS:
            return reductions.has_device_leaves(self.codec, args[1])
        return len(args) > 1

    def _users_channel(self, src: int, dst: int) -> Channel:
        if threading.get_ident() != self._home_thread:
            self._untangler.enabled = False
        return self._channels.get((src, dst)) or self._channel(src, dst)

    def _channel(self, src: int, dst: int) -> Channel:
        self.monitor.check()
        with self._channels_lock:
            if (src, dst) not in self._channels:
                rank = self.world.rank
                lane = self._new_lane(dst if src == rank else src)
                wire = self._wiring.for_pair(src, dst, lane.watch)
                open_nccl = functools.partial(self._open_nccl, f"{src}-{dst}", int(rank == dst), 2, lane.watch)
                channel = self._channels[src, dst] = Channel(
                    (src, dst),
                    self.world.topology,
                    lane,
                    wire,
                    self.codec,
                    open_nccl if self.team.nccl else None,
                    self._untangler.untangle,
                )
                lane.watch.on_tick = lambda: self._untangler.in_channel(channel)
            return self._channels[src, dst]

    def _lanes(self) -> list[Executor]:
        return [self._lane, *(channel.lane for channel in list(self._channels.values()))]

    def _nccl_planes(self) -> list[NcclTransport]:
        planes = [self.team.nccl, *(channel.nccl for channel in list(self._channels.values()))]
        return [plane for plane in planes if plane]

    def _new_lane(self, partner: int | None) -> Executor:
        return Executor(
            Deadline(self.monitor, self.world.options.timeout, partner, str, lambda: None),
            self.world.device,
            self._wiring.cut,
        )

    def _open_nccl(self, name: str, rank: int, size: int, watch: Deadline) -> NcclTransport:
        group = self.world.groups.make_private_nccl(name, rank, size)
        return NcclTransport(group, self.world.nccl, self.device, watch)

    def _status(self) -> Status:
        blocked_on = next(
            (channel.peer for channel in list(self._channels.values()) if channel.lane.is_blocking()), None
        )
        lane = self._lane
        return Status(lane.issued, lane.is_blocking(), blocked_on, lane.watch.stalled_on(), stack_of(self._home_thread))


def _allow_multithreaded_backward(error: BaseException | None) -> None:
    torch.autograd.set_multithreading_enabled(True)


def _raise(make_error: Callable[[], DualplaneError]) -> None:
    raise make_error()
