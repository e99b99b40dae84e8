"""The process groups of one context: making them, breaking them off after a fault, and ending them."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from dualplane import _torch
from dualplane.config import LONGEST_TIMEOUT
from dualplane.world.watch import is_over, set_going

_UNUSED_TAG = 0x7FFFFFFF
_SETUP_SECONDS = 10.0  # gloo's timeout also bounds its own set-up, so until then it is at least this
_NCCL_GRACE_SECONDS = 10.0  # torch's watchdog ends the process at an NCCL timeout, so let ours come first
_SHUTDOWN_SECONDS = 5.0

_default_users: list[Groups] = []  # if dualplane made torch's default group: the open contexts that rely on it


class Groups:
    """Owns every group that a context makes. `ranks` are the context's ranks in torch's default group."""

    def __init__(self, store: dist.Store, name: str, rank: int, ranks: Sequence[int], timeout: float) -> None:
        self._store, self._name, self._rank, self._ranks = store, name, rank, ranks
        self._timeout = timeout
        self._gloo: list[dist.ProcessGroup] = []
        self._nccl: list[dist.ProcessGroup] = []
        self._aborted = False

    def make_default(self, backend: str) -> None:
        hook = sys.excepthook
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
        store = dist.PrefixStore(f"{backend}/users", self._store)
        _torch.register_group(group, backend, store, f"{self._name}-{backend}", self._ranks)
        return group

    def make_private_gloo(self) -> dist.ProcessGroup:
        """It neither times out nor is aborted: its user keeps the time, and ends it with `break_gloo`."""
        store = dist.PrefixStore("private-gloo", self._store)
        return _torch.make_group("gloo", store, self._rank, len(self._ranks), LONGEST_TIMEOUT)

    def make_private_nccl(self, name: str, rank: int, size: int) -> dist.ProcessGroup:
        return self._make("nccl", f"private-nccl/{name}", rank, size, max(self._timeout, 60) + _NCCL_GRACE_SECONDS)

    def _make(self, backend: str, name: str, rank: int, size: int, seconds: float) -> dist.ProcessGroup:
        # A store serves one call at a time, and two communicators that connect at once each block in theirs.
        store = self._store.clone() if backend == "nccl" else self._store
        group = _torch.make_group(backend, dist.PrefixStore(name, store), rank, size, seconds)
        (self._gloo if backend == "gloo" else self._nccl).append(group)
        return group

    def abort(self) -> None:
        """Release every thread that is blocked in one of the groups, and cancel pending NCCL work."""
        self._aborted = True
        stoppers = [set_going(group.abort) for group in self._nccl]  # at once: one can wait for another's kernel
        for group in self._gloo:
            break_gloo(group)
        for stopper in stoppers:
            is_over(stopper, _SHUTDOWN_SECONDS)

    def close(self) -> None:
        ends_default = _default_users == [self]
        if self in _default_users:
            _default_users.remove(self)
        if self._nccl and not self._aborted:  # NCCL's orderly end can wait for peers, so it gets only so long
            ender = set_going(lambda: self._shut_down_nccl(ends_default))
            if not is_over(ender, _SHUTDOWN_SECONDS):
                self.abort()
        for group in self._gloo + self._nccl:
            if group is not dist.group.WORLD and _torch.is_registered(group):
                dist.destroy_process_group(group)
        if ends_default and dist.is_initialized():
            dist.destroy_process_group()
        self._gloo, self._nccl, self._store = [], [], dist.HashStore()  # let go of the store's connection

    def _shut_down_nccl(self, default_too: bool) -> None:
        for group in self._nccl:
            if default_too or group is not dist.group.WORLD:
                group.shutdown()


def break_gloo(group: dist.ProcessGroup) -> None:
    """Fail all pending and later work in a gloo group.

    `abort()` does not do that, but a receive that times out does: gloo then closes every pair in the group.
    """
    for peer in range(group.size()):
        if peer != group.rank():
            with contextlib.suppress(RuntimeError):
                group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
