"""The process groups of one context: making them, breaking them off after a fault, and ending them."""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from dualplane import _torch
from dualplane.config import LONGEST_TIMEOUT
from dualplane.world.faults import Fault
from dualplane.world.threads import TICK, is_over, set_going, without_preempting

_UNUSED_TAG = 0x7FFFFFFF
_SETUP_SECONDS = 10.0  # gloo's timeout also bounds its own set-up, so until then it is at least this
_NCCL_GRACE_SECONDS = 10.0  # NCCL's timeout cannot say who is late, so let ours come first
_NCCL_POLL_SECONDS = 0.25
NCCL_NOTICE_SECONDS = 3.0  # NCCL can see a peer's death this long before the monitor, which knows who it was
_SHUTDOWN_SECONDS = 5.0
_UNFINISHED = "rank %d aborted NCCL as it closed: the results of any work that was pending are undefined"
_log = logging.getLogger("dualplane")

_default_users: list[Groups] = []  # if dualplane made torch's default group: the open contexts that rely on it


class Groups:
    """Owns every group that a context makes. `ranks` are the context's ranks in torch's default group.

    `on_failure` is told when NCCL work has failed or timed out, before the groups are aborted.
    """

    def __init__(self, store: dist.Store, name: str, rank: int, ranks: Sequence[int], timeout: float) -> None:
        self._store, self._name, self._rank, self._ranks = store, name, rank, ranks
        self._timeout = timeout
        self._gloo: list[dist.ProcessGroup] = []
        self._nccl: list[dist.ProcessGroup] = []
        self._aborted = False
        self._over = threading.Event()  # aborted, or closing
        self._lookout: threading.Thread | None = None
        self.on_failure: Callable[[Fault], object] = lambda fault: None

    def make_default(self, backend: str) -> None:
        hook = sys.excepthook
        with _torch.passive_watchdog() if backend == "nccl" else contextlib.nullcontext():
            dist.init_process_group(
                "cpu:gloo,cuda:nccl" if backend == "nccl" else "gloo",
                store=dist.PrefixStore("default", self._store),
                rank=self._rank,
                world_size=len(self._ranks),
                timeout=timedelta(seconds=self._timeout + _NCCL_GRACE_SECONDS),
            )
        sys.excepthook = hook  # torch wraps the hook once more at each init, and never unwraps it
        _default_users[:] = [self]
        default = dist.group.WORLD
        if default is not None:
            _torch.set_gloo_timeout(default, self._timeout)
            self._gloo.append(default)
            if backend == "nccl":
                self._nccl.append(default)

    def share_default(self) -> None:
        """If another context made the default group, keep it up until this one closes too."""
        if _default_users:
            _default_users.append(self)

    def make_public(self, backend: str) -> dist.ProcessGroup:
        """A group that `torch.distributed` calls take."""
        seconds = max(self._timeout, _SETUP_SECONDS) if backend == "gloo" else self._timeout + _NCCL_GRACE_SECONDS
        group = self._make(backend, backend, self._rank, len(self._ranks), seconds)
        if backend == "gloo":
            _torch.set_gloo_timeout(group, self._timeout)
        else:
            self._post_lookout()
        store = dist.PrefixStore(f"{backend}/users", self._store)
        _torch.register_group(group, backend, store, f"{self._name}-{backend}", self._ranks)
        return group

    def make_private_gloo(self) -> dist.ProcessGroup:
        """It neither times out nor is aborted: its user keeps the time, and ends it with `break_gloo`."""
        store = dist.PrefixStore("private-gloo", self._store)
        with without_preempting():
            return _torch.make_group("gloo", store, self._rank, len(self._ranks), LONGEST_TIMEOUT)

    def make_private_nccl(self, name: str, rank: int, size: int) -> dist.ProcessGroup:
        return self._make("nccl", f"private-nccl/{name}", rank, size, max(self._timeout, 60) + _NCCL_GRACE_SECONDS)

    def _make(self, backend: str, name: str, rank: int, size: int, seconds: float) -> dist.ProcessGroup:
        # A store serves one call at a time, and two communicators that connect at once each block in theirs.
        store = self._store.clone() if backend == "nccl" else self._store
        group = _torch.make_group(backend, dist.PrefixStore(name, store), rank, size, seconds)
        (self._gloo if backend == "gloo" else self._nccl).append(group)
        return group

    def _post_lookout(self) -> None:
        if self._lookout is None:
            self._lookout = threading.Thread(target=self._look_out, name="dualplane-nccl", daemon=True)
            self._lookout.start()

    def _look_out(self) -> None:
        """Act on what torch's watchdogs find. The fault comes first, so that no aborted result passes for good."""
        while not self._over.wait(_NCCL_POLL_SECONDS):
            failure = next(filter(None, map(_torch.nccl_failure, self._nccl)), None)
            if failure and not self._over.wait(0 if failure == "TIMEOUT" else NCCL_NOTICE_SECONDS):
                self.on_failure(self._fault_for(failure))
                self.abort()

    def _fault_for(self, failure: str) -> Fault:
        if failure == "TIMEOUT":
            text = (
                f"NCCL work on rank {self._rank} did not finish in time: a rank has not made the same call, or its GPU "
                "is stuck. If that is only slow, raise timeout= or DUALPLANE_TIMEOUT."
            )
            return Fault("CommTimeoutError", text)
        text = f"NCCL work failed on rank {self._rank}. See that rank's output, and run with NCCL_DEBUG=WARN."
        return Fault("RemoteError", text, [self._rank])

    def abort(self) -> None:
        """Release every thread that is blocked in one of the groups, and cancel pending NCCL work."""
        self._aborted = True
        self._over.set()
        stoppers = [set_going(group.abort) for group in self._nccl]  # at once: one can wait for another's kernel
        for group in self._gloo:
            break_gloo(group)
        _are_over(stoppers)

    def drain(self) -> None:
        """Let pending NCCL work finish. Call it while a fault can still abort that work, and so end the wait."""
        deadline = time.monotonic() + self._timeout + _NCCL_GRACE_SECONDS
        threads = [] if self._aborted else self._start_draining()
        for thread in threads:
            while not (is_over(thread, TICK) or self._aborted or time.monotonic() > deadline):
                pass
        if threads and self._aborted:
            _log.warning(_UNFINISHED, self._rank)

    def _start_draining(self) -> list[threading.Thread]:
        return [set_going(functools.partial(_torch.drain_nccl, group)) for group in self._nccl]

    def close(self) -> None:
        self._over.set()
        if self._lookout is not None:
            is_over(self._lookout, 2 * _SHUTDOWN_SECONDS)
        ends_default = _default_users == [self]
        if self in _default_users:
            _default_users.remove(self)
        default = dist.group.WORLD
        if default is not None and default in self._nccl and _default_users:
            self._nccl.remove(default)
            _default_users[0]._nccl.append(default)
            _default_users[0]._post_lookout()
        if not self._aborted:
            self._shut_down_nccl()
        for group in self._nccl:
            _torch.forget_group(group)
        for group in self._gloo:
            if group is not default and _torch.is_registered(group):
                dist.destroy_process_group(group)
        if ends_default and dist.is_initialized():
            dist.destroy_process_group()
        self._gloo, self._nccl, self._store = [], [], dist.HashStore()  # let go of the store's connection

    def _shut_down_nccl(self) -> None:
        """`shutdown` holds a lock that `abort` needs, so it is called only once no work is pending.

        It may still wait for the host's other ranks, which made their channels in another order. So each group gets a
        thread, and one that takes too long is left to finish when they come.
        """
        if _are_over(self._start_draining()):
            _are_over([set_going(group.shutdown) for group in self._nccl])
        else:
            _log.warning(_UNFINISHED, self._rank)
            self.abort()


def _are_over(threads: Iterable[threading.Thread]) -> bool:
    deadline = time.monotonic() + _SHUTDOWN_SECONDS
    return all(is_over(thread, deadline - time.monotonic()) for thread in threads)


def break_gloo(group: dist.ProcessGroup) -> None:
    """Fail all pending and later work in a gloo group.

    `abort()` does not do that, but a receive that times out does: gloo then closes every pair in the group.
    """
    for peer in range(group.size()):
        if peer != group.rank():
            with contextlib.suppress(RuntimeError):
                group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
