"""The process groups of one context: making them, breaking them off after a fault, and ending them."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from dualplane import _torch
from dualplane.config import LONGEST_TIMEOUT
from dualplane.errors import ignoring
from dualplane.system.threads import without_preempting
from dualplane.world.group_settings import below_debug_level_detail, eager_gloo, passive_watchdog
from dualplane.world.nccl_groups import GRACE_SECONDS, NcclGroups, bound_launches, order_launches

_UNUSED_TAG = 0x7FFFFFFF
_SETUP_SECONDS = 10.0  # gloo's timeout also bounds its own set-up, so until then it is at least this
_CONNECT_SECONDS = 60.0  # the same for NCCL
_LOOP_DESCRIPTORS = 4  # a gloo device's listener and event loop

_default_users: list[Groups] = []  # if dualplane made torch's default group: the open contexts that rely on it
_default_settings = contextlib.ExitStack()  # what lasts as long as that group


def count_descriptors(gloo_groups: int, size: int) -> int:
    """What that many groups take: on each interface, a device and a socket for each peer."""
    interfaces = len(os.environ.get("GLOO_SOCKET_IFNAME", "").split(","))
    return gloo_groups * interfaces * (size - 1 + _LOOP_DESCRIPTORS)


class Groups:
    """Every process group that a context makes. `ranks` are the context's ranks in torch's default group."""

    def __init__(
        self, store: dist.Store, name: str, rank: int, ranks: Sequence[int], timeout: float, nccl: NcclGroups
    ) -> None:
        self.nccl = nccl
        self._store, self._name, self._rank, self._ranks = store, name, rank, ranks
        self._timeout = timeout
        self._gloo: list[dist.ProcessGroup] = []

    def prepare_for_nccl(self) -> None:
        order_launches()
        bound_launches(max(self._timeout, _CONNECT_SECONDS))
        _torch.withdraw_dump_signal(self._store)

    def make_default(self, backend: str, lease: contextlib.ExitStack) -> None:
        """Make torch's default group. It takes over the `lease` on the store, which contexts that adopt it meet on."""
        seconds = self._timeout + GRACE_SECONDS
        arguments: dict[str, Any] = {"backend": backend}
        hook = sys.excepthook
        with contextlib.ExitStack() as lasting, contextlib.ExitStack() as brief:
            brief.enter_context(eager_gloo)
            if backend == "nccl":
                lasting.enter_context(passive_watchdog)  # also for the subgroups that the program will make
                brief.enter_context(below_debug_level_detail())
                arguments = _torch.default_nccl_arguments(self.nccl.device, seconds)
            store = dist.PrefixStore("default", self._store)
            size = len(self._ranks)
            dist.init_process_group(
                store=store, rank=self._rank, world_size=size, timeout=timedelta(seconds=seconds), **arguments
            )
            _default_settings.push(lasting.pop_all())
        _default_settings.push(lease.pop_all())
        sys.excepthook = hook  # torch wraps the hook once more at each init, and never unwraps it
        _default_users[:] = [self]
        default = dist.group.WORLD
        if default is not None:
            _torch.set_gloo_timeout(default, self._timeout)
            self._gloo.append(default)
            if backend == "nccl":
                self.nccl.add(default)

    def share_default(self) -> None:
        """If another context made the default group, keep it up until this one closes too."""
        if _default_users:
            _default_users.append(self)

    def make_public(self, backend: str) -> dist.ProcessGroup:
        """A group that `torch.distributed` calls take."""
        size = len(self._ranks)
        if backend == "gloo":
            seconds = max(self._timeout, _SETUP_SECONDS)
            with eager_gloo:
                group = _torch.make_gloo_group(dist.PrefixStore("gloo", self._store), self._rank, size, seconds)
            _torch.set_gloo_timeout(group, self._timeout)
            self._gloo.append(group)
        else:
            group = self._make_nccl("nccl", self._rank, size, self._timeout)
        store = dist.PrefixStore(f"{backend}/users", self._store)
        _torch.register_group(group, backend, store, f"{self._name}-{backend}", self._ranks)
        return group

    def make_private_gloo(self) -> dist.ProcessGroup:
        """It neither times out nor is aborted: its user keeps the time, and ends it with `break_gloo`."""
        store = dist.PrefixStore("private-gloo", self._store)
        with without_preempting(), eager_gloo:
            return _torch.make_gloo_group(store, self._rank, len(self._ranks), LONGEST_TIMEOUT)

    def make_private_nccl(self, name: str, rank: int, size: int) -> dist.ProcessGroup:
        return self._make_nccl(f"private-nccl/{name}", rank, size, max(self._timeout, _CONNECT_SECONDS))

    def _make_nccl(self, name: str, rank: int, size: int, seconds: float) -> dist.ProcessGroup:
        # A store serves one call at a time, and two communicators that connect at once each block in theirs.
        store = dist.PrefixStore(name, self._store.clone())
        with passive_watchdog, below_debug_level_detail():
            group = _torch.make_nccl_group(store, rank, size, seconds + GRACE_SECONDS, self.nccl.device)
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
        self._gloo, self._store = [], dist.HashStore()  # let go of the store's connection


def break_gloo(group: dist.ProcessGroup) -> None:
    """Fail all pending and later work in a gloo group.

    `abort()` does not do that, but a receive that times out does: gloo then closes every pair in the group.
    """
    for peer in range(group.size()):
        if peer != group.rank():
            with ignoring(RuntimeError):
                group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
