"""The process groups of one context: making them, breaking them off after a fault, and ending them."""

from __future__ import annotations

import contextlib
import os
import sys
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from dualplane import _torch, accelerator
from dualplane.config import LONGEST_TIMEOUT
from dualplane.errors import ignoring
from dualplane.memory.chunks import host_bytes
from dualplane.system.jobs import without_preempting
from dualplane.world.group_settings import below_debug_level_detail, eager_gloo, passive_watchdog
from dualplane.world.job_spec import JobSpec
from dualplane.world.nccl_groups import GRACE_SECONDS, NcclGroups

_UNUSED_TAG = 0x7FFFFFFF
_SETUP_SECONDS = 10.0  # gloo's timeout also bounds its own set-up, so until then it is at least this
_CONNECT_SECONDS = 60.0  # the same for NCCL
_LOOP_DESCRIPTORS = 4  # a gloo device's listener and event loop

_default_users: list[Groups] = []  # if dualplane made torch's default group: the open contexts that rely on it
_default_settings = contextlib.ExitStack()  # what lasts as long as that group


def count_descriptors(size: int, makes_default: bool, spans_hosts: bool) -> int:
    """What `Groups.make_all` takes: for each gloo group and interface, a device, and a socket for each peer."""
    interfaces = len(os.environ.get("GLOO_SOCKET_IFNAME", "").split(","))
    return (1 + makes_default + spans_hosts) * interfaces * (size - 1 + _LOOP_DESCRIPTORS)


class Groups:
    """Every process group that a context makes. `prefix` sets their keys and names apart from other contexts'."""

    def __init__(self, spec: JobSpec, prefix: str, timeout: float, nccl: NcclGroups) -> None:
        self.store: dist.Store = dist.PrefixStore(prefix, spec.store)
        self.global_ranks = spec.global_ranks
        self.nccl = nccl
        self.public: dict[str, dist.ProcessGroup] = {}  # what users are given for the "control" and the "data" plane
        self.private_gloo: dist.ProcessGroup | None = None  # for the transport between hosts
        self._name = prefix.replace("/", "-")
        self._rank = spec.rank
        self._size = len(spec.global_ranks)
        self._lease = spec.lease
        self.is_backend = spec.is_backend
        self._timeout = timeout
        self._gloo: list[dist.ProcessGroup] = []
        if accelerator.is_gpu(nccl.device) and spec.adopted in _torch.registered_nccl_groups():
            nccl.expect_unseen_launches()

    def make_all(self, backend: str, makes_default: bool, spans_hosts: bool) -> None:
        """Make the groups that a context starts with. It blocks until every rank has come."""
        if not self.is_backend:
            self._make_users_groups(backend, makes_default)
        if spans_hosts:  # This one neither times out nor is aborted: its user keeps the time, and breaks it.
            store = dist.PrefixStore("private-gloo", self.store)
            with without_preempting(), eager_gloo:
                self.private_gloo = _torch.make_gloo_group(store, self._rank, self._size, LONGEST_TIMEOUT)

    def prepare_nccl(self) -> None:
        """Before the first NCCL group is made."""
        _configure_nccl(max(self._timeout, _CONNECT_SECONDS) + GRACE_SECONDS)
        _torch.withdraw_dump_signal(self.store)

    def _make_users_groups(self, backend: str, makes_default: bool) -> None:
        if backend == "nccl":
            self.prepare_nccl()
        if makes_default:
            self._make_default(backend)
        elif _default_users:  # another context made it: keep it up until this one closes too
            _default_users.append(self)
        self.public["control"] = self.public["data"] = self._make_public("gloo")
        if backend == "nccl":
            self.public["data"] = self._make_public("nccl")

    def _make_default(self, backend: str) -> None:
        """Make torch's default group. It takes over the lease on the store, which contexts that adopt it meet on."""
        seconds = self._timeout + GRACE_SECONDS
        arguments: dict[str, Any] = {"backend": backend}
        hook = sys.excepthook
        with contextlib.ExitStack() as lasting, contextlib.ExitStack() as brief:
            brief.enter_context(eager_gloo)
            brief.enter_context(_torch.as_asked())
            if backend == "nccl":
                lasting.enter_context(passive_watchdog)  # also for the subgroups that the program will make
                brief.enter_context(below_debug_level_detail())
                arguments = _torch.default_nccl_arguments(self.nccl.device, seconds)
            store = dist.PrefixStore("default", self.store)
            dist.init_process_group(
                store=store, rank=self._rank, world_size=self._size, timeout=timedelta(seconds=seconds), **arguments
            )
            _default_settings.push(lasting.pop_all())
        _default_settings.push(self._lease.pop_all())
        sys.excepthook = hook  # torch wraps the hook once more at each init, and never unwraps it
        _default_users[:] = [self]
        if (default := dist.group.WORLD) is not None:
            _torch.set_gloo_timeout(default, self._timeout)
            self._gloo.append(default)
            if backend == "nccl":
                self.nccl.add(default)

    def _make_public(self, backend: str) -> dist.ProcessGroup:
        """A group that `torch.distributed` calls take."""
        if backend == "gloo":
            seconds = max(self._timeout, _SETUP_SECONDS)
            with eager_gloo:
                group = _torch.make_gloo_group(dist.PrefixStore("gloo", self.store), self._rank, self._size, seconds)
            _torch.set_gloo_timeout(group, self._timeout)
            self._gloo.append(group)
        else:
            group = self._make_nccl("nccl", self._rank, self._size, self._timeout)
        store = dist.PrefixStore(f"{backend}/users", self.store)
        _torch.register_group(group, backend, store, f"{self._name}-{backend}", self.global_ranks)
        return group

    def make_private_nccl(self, name: str, rank: int, size: int, options: Any = None) -> dist.ProcessGroup:
        return self._make_nccl(f"private-nccl/{name}", rank, size, max(self._timeout, _CONNECT_SECONDS), options)

    def extend_nccl_timeout(self, seconds: float) -> None:
        """Let the launches of every NCCL group, present or to come, take at least this long."""
        if seconds > max(self._timeout, _CONNECT_SECONDS):
            self._timeout = seconds
            for group in self.nccl.own:
                group.set_timeout(timedelta(seconds=seconds + GRACE_SECONDS))

    def _make_nccl(self, name: str, rank: int, size: int, seconds: float, options: Any = None) -> dist.ProcessGroup:
        # A store serves one call at a time, and two communicators that connect at once each block in theirs.
        store = dist.PrefixStore(name, self.store.clone())
        with passive_watchdog, below_debug_level_detail():
            group = _torch.make_nccl_group(store, rank, size, seconds + GRACE_SECONDS, self.nccl.device, options)
        self.nccl.add(group)
        return group

    def abort(self) -> None:
        """Release every thread that is blocked in one of the groups, and cancel pending NCCL work."""
        for group in self._gloo:
            break_gloo(group)
        self.nccl.abort()

    def close(self) -> None:
        ends_default = _default_users == [self]
        if self in _default_users:
            _default_users.remove(self)
        if _default_users:
            self.nccl.hand_default_to(_default_users[0].nccl)
        self.nccl.close()
        for group in self._gloo:
            if group is not dist.group.WORLD and _torch.is_registered(group):
                dist.destroy_process_group(group)
        if ends_default:
            _default_settings.close()
            if dist.is_initialized():
                dist.destroy_process_group()
        self._gloo = []
        self.public = {}
        self.private_gloo = None
        self.store = dist.HashStore()  # let go of the store's connection


def _configure_nccl(launch_seconds: float) -> None:
    """It must come before the process's first launch, at which NCCL reads its settings."""
    # Kernels of different communicators can deadlock unless they keep the order of their launches. NCCL then also takes
    # launches from two threads at once for a fatal error, though they lose only an order that they never had.
    if "NCCL_LAUNCH_ORDER_IMPLICIT" not in os.environ:
        os.environ["NCCL_LAUNCH_ORDER_IMPLICIT"] = "1"
        os.environ.setdefault("NCCL_LAUNCH_RACE_FATAL", "0")
    # torch polls a non-blocking launch until it is through, even after an abort, and by default for half an hour.
    os.environ.setdefault("TORCH_NCCL_NONBLOCKING_TIMEOUT", str(round(launch_seconds)))


def break_gloo(group: dist.ProcessGroup) -> None:
    """Fail all pending and later work in a gloo group.

    `abort()` does not do that, but a receive that times out does: gloo then closes every pair in the group.
    """
    for peer in range(group.size()):
        if peer != group.rank():
            with ignoring(RuntimeError):
                group.recv([host_bytes(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
