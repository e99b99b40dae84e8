"""The life of a context's NCCL groups: connecting, watching for failures, aborting, and ending in bounded time.

An aborted kernel leaves garbage in its outputs, and can pass it to a peer whose own kernel then seems to succeed. So
before pending work is aborted, every rank that shares a context with this process is told of it. Whoever is about to
trust a result, as a commit is, waits for it and then looks at `count_aborts`.
"""

from __future__ import annotations

import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable

import torch
import torch.distributed as dist

from dualplane import _torch, accelerator
from dualplane.health.faults import Fault
from dualplane.health.monitor import Monitor
from dualplane.system.jobs import Job, run_interruptibly, start_job
from dualplane.system.stopwatch import Stopwatch

GRACE_SECONDS = 10.0  # NCCL's timeout cannot say who is late, so let ours come first
NOTICE_SECONDS = 3.0  # NCCL can see a peer's death this long before the monitor, which knows who it was
_POLL_SECONDS = 0.25
_LAST_WORK_SECONDS = 0.5  # after a fault, work that needs nothing more of the failed rank has this long to finish
_WARNING_SECONDS = 0.2  # for the news of an abort to get ahead of the garbage
_SHUTDOWN_SECONDS = 5.0
_log = logging.getLogger("dualplane")

_open: weakref.WeakSet[NcclGroups] = weakref.WeakSet()
_accounted_for: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()  # groups whose failure is old news
_aborted: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()  # by a context, or by the program


class NcclGroups:
    """The NCCL groups that end with one context. With torch's default group, those are the program's own too."""

    def __init__(self, monitor: Monitor, device: torch.device, timeout: float) -> None:
        self.is_aborted = False
        self.monitor = monitor
        self.device = device
        self._timeout = timeout
        self.own: list[dist.ProcessGroup] = []
        self.before_spoiling: Callable[[], None] = lambda: None  # called before an abort of pending work
        self.await_checks: Callable[[], None] | None = None  # if its launches are checked only afterwards
        self._connected: set[dist.ProcessGroup] = set()  # so that a call need not ask torch each time
        self._last_launches: dict[dist.ProcessGroup, accelerator.Event] = {}
        self._has_unseen_launches = False
        self._over = threading.Event()  # aborted, or closing
        self._poller = threading.Thread(target=self._poll_watchdogs, name="dualplane-nccl", daemon=True)
        _open.add(self)
        if accelerator.is_gpu(device):
            _torch.call_before_any_abort(_warn_of_programs_abort)

    def add(self, group: dist.ProcessGroup) -> None:
        self.own.append(group)
        self._has_unseen_launches |= group is dist.group.WORLD
        if self._poller.ident is None:
            self._poller.start()

    def hand_default_to(self, other: NcclGroups) -> None:
        if (default := dist.group.WORLD) in self.own:
            self.own.remove(default)
            other.add(default)

    def expect_unseen_launches(self) -> None:
        """A group has been handed out or adopted, so from now on any work on the device may be NCCL's."""
        self._has_unseen_launches = True
        heed_deterministic_mode()

    def connect(self, group: dist.ProcessGroup, check: Callable[[], None]) -> None:
        """Make the group's communicator, if this is its first use. Every rank of the group must call.

        A first launch blocks until all have come, and no abort ends that. So a helper thread makes one, in this
        thread's place and on its stream, and `check` can give up on it.
        """
        if group in self._connected:
            return
        if _torch.count_launches(group):
            self._connected.add(group)
            return
        heed_deterministic_mode()
        stream = accelerator.current_stream(self.device)

        def launch() -> None:
            with accelerator.on_stream(stream):
                group.allreduce(torch.zeros(1, device=self.device)).wait()

        run_interruptibly(launch, check)

    def note_launches(self, group: dist.ProcessGroup) -> None:
        """The current stream has waited for all that was launched on the group."""
        self._last_launches[group] = accelerator.record_event(self.device)

    def count_aborts(self) -> int:
        """Ask the watchdogs and the peers how often GPU results may have been spoiled. It covers all finished work."""
        self._find_failure()
        self.monitor.catch_up()
        return len(self.monitor.aborts)

    def abort(self) -> None:
        """After a fault: cancel pending work, which releases every thread that waits for the GPU."""
        self.is_aborted = True
        self._over.set()
        groups = self._live_groups()
        if not (groups or self._has_unseen_launches):
            return
        launches = list(map(_torch.count_launches, groups))  # the program may go on launching on its own

        def has_launched_more() -> bool:
            return list(map(_torch.count_launches, groups)) != launches

        spoils = not _has_succeeded(self._await_own_work(), _LAST_WORK_SECONDS) or has_launched_more()
        if spoils:
            announce_abort()
            self.before_spoiling()
            time.sleep(_WARNING_SECONDS)
        _aborted.update(groups)
        _run_at_once(group.abort for group in groups)
        if not spoils and has_launched_more():
            announce_abort()

    def drain(self) -> None:
        """Let pending work finish. If it does not, raise the fault, unless the program has been told of it."""
        if self.own and not self.monitor.was_raised:
            self._finish(self._await_own_work())
            if self.count_aborts():
                self.monitor.check()

    def wait_for(self, event: accelerator.Event) -> None:
        """Block until the event has happened. If the GPU fails or outlasts the timeout, that is the context's fault."""
        self._finish(_await_work([event], None))

    def close(self) -> None:
        """Shut the groups down, and keep torch from doing it again, which it would with no time limit."""
        self._over.set()
        if self._poller.is_alive():
            self._poller.join(_SHUTDOWN_SECONDS)
        groups = self._groups()
        if not self.is_aborted:
            _run_at_once(group.shutdown for group in self._live_groups())
        for group in groups:
            _torch.forget_group(group)
        _open.discard(self)
        self.own.clear()
        self._connected.clear()
        self._last_launches.clear()

    def _groups(self) -> list[dist.ProcessGroup]:
        if dist.group.WORLD not in self.own:
            return list(self.own)
        ours = {group for context in list(_open) for group in context.own}
        return [*self.own, *(group for group in _torch.registered_nccl_groups() if group not in ours)]

    def _live_groups(self) -> list[dist.ProcessGroup]:
        return [group for group in self._groups() if group not in _aborted]

    def _await_own_work(self) -> Job[None]:
        return _await_work(list(self._last_launches.values()), self.device if self._has_unseen_launches else None)

    def _finish(self, work: Job[None]) -> None:
        if not _has_succeeded(work, self._timeout + GRACE_SECONDS):
            raise self.monitor.declare(self._fault_for("COMM_ERROR" if work.error else "TIMEOUT")) from work.error

    def _poll_watchdogs(self) -> None:
        """Turn what torch's watchdogs find into the context's fault, which aborts the groups."""
        while not self._over.wait(_POLL_SECONDS):
            failure = self._find_failure()
            if failure and not self._over.wait(0 if failure == "TIMEOUT" else NOTICE_SECONDS):
                self.monitor.declare(self._fault_for(failure))

    def _find_failure(self) -> str | None:
        """The failure of one of this context's groups. That of any group, an adopted one too, counts as an abort."""
        mine = self._live_groups()
        others = [group for group in _torch.registered_nccl_groups() if group not in _aborted]
        failures = {group: _torch.nccl_failure(group) for group in (*mine, *others)}
        if news := [group for group, failure in failures.items() if failure and group not in _accounted_for]:
            announce_abort()
            _accounted_for.update(news)
        return next((failures[group] for group in mine if failures[group]), None)

    def _fault_for(self, failure: str) -> Fault:
        rank = self.monitor.number
        if failure == "TIMEOUT":
            text = (
                f"GPU work on rank {rank} did not finish in time: a rank has not made the same call, or its GPU "
                "is stuck. If that is only slow, raise timeout= or DUALPLANE_TIMEOUT."
            )
            return Fault("CommTimeoutError", text)
        text = f"GPU work failed on rank {rank}. See that rank's output, and run with NCCL_DEBUG=WARN."
        return Fault("RemoteError", text, [self.monitor.rank])


def heed_deterministic_mode() -> None:
    """NVLS adds in no fixed order. torch turns it off only if the mode is set when a group is made, but NCCL looks
    when the group connects, at its first use."""
    if torch.are_deterministic_algorithms_enabled():
        os.environ.setdefault("NCCL_ALGO", "^NVLS")


def await_checks() -> None:
    """Raise unless all that this process has launched was what its peers launched. It does not wait for the GPU."""
    for context in list(_open):
        if context.await_checks is not None:
            context.await_checks()


def _warn_of_programs_abort(group: dist.ProcessGroup) -> None:
    """The program aborts a group itself, as it may have to with one that a context has adopted."""
    if group in _aborted or group not in _torch.registered_nccl_groups():
        return
    _aborted.add(group)
    devices = {context.device for context in list(_open) if accelerator.is_gpu(context.device)}
    if not all(_has_succeeded(_await_work([], device), _LAST_WORK_SECONDS) for device in devices):
        announce_abort()
        time.sleep(_WARNING_SECONDS)


def _await_work(events: list[accelerator.Event], whole_device: torch.device | None) -> Job[None]:
    """Ask the GPU, since torch's watchdog drops failed work from its list as if it had finished."""

    def wait_for_all() -> None:
        for event in events:
            accelerator.wait_for(event)
        if whole_device is not None:
            accelerator.wait_for_all_streams(whole_device)

    return start_job(wait_for_all)


def announce_abort() -> None:
    """Tell all that share a context or a group with this process that its GPU results may be garbage."""
    for context in list(_open):
        context.monitor.announce_abort()


def _has_succeeded(work: Job[None], seconds: float) -> bool:
    stopwatch = Stopwatch()
    while not work.wait():
        if stopwatch.read() >= seconds:
            return False
    return work.error is None


def _run_at_once(calls: Iterable[Callable[[], None]]) -> None:
    """Each on a thread of its own, since one can wait for another, and for a bounded time."""
    deadline = time.monotonic() + _SHUTDOWN_SECONDS
    for job in [start_job(call) for call in calls]:
        if job.wait(max(deadline - time.monotonic(), 0)) and job.error:
            _log.error("could not end an NCCL group: %s", job.error)
