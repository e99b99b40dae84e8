"""Whether NCCL takes a group's GPU tensors, and the way that a collective then goes."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dualplane import _torch, accelerator
from dualplane.backend import reducing
from dualplane.backend.calls import AllToAllCall, BarrierCall, Collective
from dualplane.backend.gpu import launches
from dualplane.backend.gpu.alarm import Alarm
from dualplane.backend.gpu.checks import Checks
from dualplane.backend.gpu.launches import Plan, StreamWork
from dualplane.backend.gpu.messages import Messages
from dualplane.backend.mailbox import Mailbox
from dualplane.backend.operands import flatten, set_apart
from dualplane.backend.work import CallQueue, FinishedWork
from dualplane.collectives import mismatch
from dualplane.collectives.communicator import Communicator
from dualplane.collectives.handshake import CONFLICT, sign
from dualplane.collectives.reduce.reducer import NcclReducer
from dualplane.errors import DualplaneError, EncodeError, MismatchError, ignoring, raise_if_interruption
from dualplane.health.monitor import Monitor
from dualplane.system.jobs import run_interruptibly
from dualplane.transport.nccl import NcclTransport, blame
from dualplane.world import devices

_CHECK_SECONDS = 0.1
_MOST_PLANS = 1024


class GpuRoute:
    """One group's way for GPU tensors. It is made at the group's first, and is for that one's device.

    Args:
        comm, queue, mailbox: The group's control plane.
        device: Tensors on any other are copied to this one.
        wanted: The option `data_backend`.
        nccl_options: The script's `pg_options`, if any.
    """

    def __init__(
        self,
        comm: Communicator,
        queue: CallQueue,
        mailbox: Mailbox,
        device: torch.device,
        wanted: str,
        nccl_options: Any,
    ) -> None:
        self.checks = Checks(comm, queue)
        self.device = device
        self.group: dist.ProcessGroup | None = None  # once all ranks have connected
        self.identity = "" if wanted == "gloo" else devices.nccl_identity(device) or ""
        self.identities: dict[int, str] = {}  # the other ranks', as they become known
        self._comm = comm
        self._queue = queue
        self._wanted = wanted
        self._nccl_options = nccl_options
        self._is_staged = False
        self._alarm: Alarm | None = None
        self._plans: dict[tuple[Any, ...], Plan] = {}
        self._stream: accelerator.Stream | None = None
        self._no_work = FinishedWork(())
        self._over = threading.Event()
        self.messages = Messages(self, comm, mailbox)

    @property
    def has_used_nccl(self) -> bool:
        return self._alarm is not None

    def launch(
        self, call: Collective, tensors: list[Tensor], results: Sequence[Any], opts: Any, timeout: float
    ) -> dist.Work | None:
        """Returns None for a call that is left to the control plane, which also refuses one that is wrong in itself."""
        if self._is_staged or isinstance(call, reducing.SparseAllReduceCall):
            return None
        comm = self._comm
        device = self.device
        is_fit = all(launches.is_fit(tensor, device) for tensor in tensors)
        try:
            plan = self._plan_for(call) if is_fit else Plan(call, comm)
            is_apart = len(tensors) == 1 or (is_fit and launches.lie_apart(call, tensors, comm.rank))
            if not is_apart and call.inputs is not call.outputs:  # tied gradients are reduced in copies
                set_apart([], flatten(call.outputs), [])  # it raises if they overlap
        except (EncodeError, MismatchError) as error:
            raise_if_interruption(error)
            return None
        if self.group is None and not self.connect(plan.text, timeout):
            return None
        is_async = getattr(opts, "asyncOp", True)
        with self.launching:
            self.checks.add(plan, call, timeout)
            if plan.is_direct and is_fit and is_apart:
                work = launches.launch_directly(self.group, plan, call, plan.options(call, opts, is_async))
                return work or self._no_work
            if not is_async:
                launches.launch_copies(self.group, self._reducer, plan, call, device, is_apart)
                return self._no_work
            self._stream = stream = self._stream or accelerator.new_stream(device)
            start = accelerator.record_event(device)
            with accelerator.on_stream(stream):
                accelerator.follow(start, device)
                accelerator.keep_for_current_stream(tensors, device)
                launches.launch_copies(self.group, self._reducer, plan, call, device, is_apart)
                _torch.announce_in_flight(work := StreamWork(results, device))
                return work

    def launch_barrier(self, timeout: float) -> None:
        """Order the current stream behind all ranks' earlier collectives, async ones too, as NCCL's barrier does."""
        if self.group is not None:
            with self.launching:
                self.checks.add(self._barrier, None, timeout)
                self.group.allreduce(torch.zeros(1, device=self.device)).wait()
        if self._stream is not None:
            with accelerator.on_stream(self._stream):
                copied = accelerator.record_event(self.device)
            accelerator.follow(copied, self.device)

    def connect(self, text: str, timeout: float) -> bool:
        """With all ranks, at the call `text`: find out whether they can use NCCL, and connect if so."""
        with ignoring(mismatch.StagedInstead):
            self._queue.run(text, self._comm.executor.run, text, "", timeout, self._survey, (text,))
        return self.group is not None

    def make_group(self, name: str, rank: int, size: int) -> dist.ProcessGroup:
        """An NCCL group, which connects at its first launch, and ends with this one."""
        world = self._comm.world
        if self._alarm is None:
            world.groups.prepare_nccl()
            world.nccl.device = self.device
            world.nccl.expect_unseen_launches()  # an event for each launch would cost more than all the rest
            world.nccl.await_checks = self._await_checks
            self._alarm = Alarm(self._comm)
            self.launching = _Launching(self._comm, self._alarm)
            for step in (self.checks.make_progress, self.messages.make_progress):  # one must not hold up the other
                threading.Thread(target=self._repeat, args=(step,), name="dualplane-checks", daemon=True).start()
        return world.groups.make_private_nccl(name, rank, size, self._nccl_options)

    def is_at_rest(self) -> bool:
        """Whether all that waits for a peer is something that the program is blocked in."""
        return not self.checks.is_in_background and self.messages.is_at_rest()

    def close(self, error: BaseException | None) -> None:
        """Check what is left. The Communicator then waits for the GPU, and raises a fault that has spoiled its work."""
        try:
            if error is None and not self._comm.monitor.fault:
                self._await_checks("destroy_process_group", with_sends=True)
        finally:
            self._over.set()
            self.group = None  # torch frees a communicator's memory only with its last reference
            vars(self).pop("_reducer", None)
            self.messages.close()
            if self._alarm is not None:  # A fault that only a background thread has raised is news to the program.
                self._comm.monitor.was_raised = bool(self._comm.monitor.fault) and self._alarm.has_been_heard()

    @functools.cached_property
    def _barrier(self) -> Plan:
        tensors = [torch.empty(0, device=self.device)]
        plan = Plan(reducing.AllReduceCall(tensors, tensors, dist.ReduceOp.SUM), self._comm)
        plan.text = "barrier()"
        plan.signature = sign("NCCL", plan.text)
        return plan

    def _plan_for(self, call: Collective) -> Plan:
        key = launches.key_of(call)
        if (plan := self._plans.get(key)) is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            plan = self._plans[key] = Plan(call, self._comm)
        elif isinstance(call, AllToAllCall):
            call.count_parts(self._comm.size)
        return plan

    def _survey(self, text: str) -> None:
        comm = self._comm
        flags, theirs = comm.handshakes.exchange(sign("survey", text), 0, self.identity.encode())
        if flags & CONFLICT:
            raise comm.explain(comm.compare(comm.executor.report(text)._replace(stage=mismatch.SURVEYING)))
        self.identities = {rank: bytes(theirs.get(rank, b"")).decode() for rank in range(comm.size)}
        self.identities[comm.rank] = self.identity
        identities = [each or None for each in self.identities.values()]
        if devices.choose_backend(self._wanted, identities, comm.rank) != "nccl":
            self._is_staged = True
            return
        group = self.make_group("all", comm.rank, comm.size)
        transport = NcclTransport(group, comm.world.nccl, self.device, comm.executor.deadline)
        with transport.call():
            self._reducer = NcclReducer(transport)
        self.group = group

    def _await_checks(self, name: str = "a commit", with_sends: bool = False) -> None:
        """A fault that the program has heard of is not raised again."""
        monitor = self._comm.monitor
        if self._alarm is not None and not (monitor.fault and self._alarm.has_been_heard()):
            self.messages.await_envelopes(with_sends)
            if self.checks.checked < self.checks.launched:
                self._queue.run(name, self.checks.ahead_of(monitor.check))

    def _repeat(self, step: Callable[[], None]) -> None:
        """A step's error has become the group's fault."""
        while not self._over.wait(_CHECK_SECONDS) and not self._comm.monitor.fault:
            with contextlib.suppress(DualplaneError):
                step()


class StreamBarrierCall(BarrierCall):
    """A barrier that first waits for what the current stream has now, as NCCL's does."""

    def __init__(self, device: torch.device) -> None:
        super().__init__((), ())
        self._end = accelerator.record_event(device)

    def run(self, comm: Communicator, timeout: float) -> None:
        run_interruptibly(lambda: accelerator.wait_for(self._end), comm.monitor.check)
        super().run(comm, timeout)


class _Launching:
    """The `with` block of a call's launches. The peers cannot go on without them, so any error in it is a fault."""

    def __init__(self, comm: Communicator, alarm: Alarm) -> None:
        self._comm = comm
        self._alarm = alarm

    def __enter__(self) -> None:
        self._comm.monitor.check()
        self._alarm.heard = Monitor.told

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None:
            blame(error, self._comm.monitor)
            self._comm.executor.abandon(error)
        else:
            self._comm.monitor.check()  # an abort may not have known of these launches
