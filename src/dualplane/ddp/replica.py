"""When a forward, an evaluation or a `join` talks to the other ranks."""

import weakref
from typing import Any

import torch
from torch.distributed.algorithms.join import Join, JoinHook

from dualplane import _torch
from dualplane.ddp.buffers import Buffers
from dualplane.ddp.reducer import GradientReducer, weakly
from dualplane.ddp.traffic import GradientTraffic


class Replica(JoinHook):
    """One rank's side of a DDP's steps, which keeps its buffers and new parameters equal to the other ranks'.

    It is also the wrapper's `JoinHook`, with which a rank that has no batches left shadows the others' calls.
    """

    def __init__(self, traffic: GradientTraffic, wrapper: Any, options: dict[str, Any], buffers: Buffers) -> None:
        self.reducer = GradientReducer(traffic, wrapper, options, on_averaged=weakly(self._end_step))
        self.is_in_step = False  # a training forward has run, and its backward has not
        self.divides_by_world_size = True  # under `join`, and not by the number of ranks that have batches
        self._ctx = traffic.ctx
        self._comm = traffic.comm
        self._label = traffic.label
        self._wrapper: Any = weakref.proxy(wrapper)
        self._buffers = buffers
        self._version = self.reducer.parameters.version  # at which the buffers were last looked for
        self._has_joined = False  # this rank has run out of batches under `join`

    def before_forward(self, is_training: bool, syncs: bool, is_joining: bool) -> None:
        """Buffers are sent after each backward, so before a forward they are only sent if something changed them."""
        self._comm.keep_backward_on_this_thread()
        if torch.is_grad_enabled():
            self.reducer.begin_forward()
            if is_joining:
                Join.notify_join_context(self._wrapper)
                self._count_active_ranks(syncs)
            if is_training or is_joining:
                self._begin_step(syncs)
        if self.is_in_step and not is_training and not is_joining:
            self._end_step()  # the backward never came

    def broadcast_module(self, src: int, with_buffers: bool) -> None:
        module = self._wrapper.module
        ignored = _torch.ignored_by_ddp(module)
        parameters = {name: each.detach() for name, each in module.named_parameters() if name not in ignored}
        with self._comm.labelled("DDP"):
            self._ctx.broadcast(parameters, src=src, out=parameters)
        if with_buffers:
            self._buffers.follow(src)

    @_torch.not_compiled
    def main_hook(self) -> None:
        self._has_joined = True
        try:
            syncs = self._count_active_ranks(syncs=False)
            self.reducer.parameters.find_replacements(claim=True)
            self._begin_step(syncs)
            if syncs:
                self.reducer.shadow_backward()
        finally:
            self._has_joined = False

    @_torch.not_compiled
    def post_hook(self, is_last_joiner: bool) -> None:
        self.reducer.divisor = self._comm.size
        self.broadcast_module(self._lowest_rank(is_last_joiner), self._wrapper.broadcast_buffers)

    def _count_active_ranks(self, syncs: bool) -> bool:
        """Under `join`, count the ranks that still have batches. Returns whether their backward will be averaged."""
        with self._comm.labelled(f"{self._label}.join"):
            active, syncing = self._ctx.all_reduce([int(not self._has_joined), int(syncs)])
        self.reducer.divisor = self._comm.size if self.divides_by_world_size else active
        return syncing > 0

    def _begin_step(self, syncs: bool) -> None:
        if self.reducer.parameters.new:
            self.reducer.replicate_new_parameters(self._leader())
        if not syncs:
            return
        if self._has_buffers_to_send():
            with self._comm.labelled(f"{self._label} forward"):
                are_stale = self._comm.barrier(self.is_in_step or self._buffers.changed())
            if are_stale:
                self._buffers.follow(self._leader())
        self.is_in_step = True

    def _end_step(self) -> None:
        self.is_in_step = False
        if self._has_buffers_to_send():
            self._buffers.follow(self._leader())

    def _has_buffers_to_send(self) -> bool:
        if self._version != self.reducer.parameters.version:
            self._version = self.reducer.parameters.version
            self._buffers.look_in(self._wrapper.module)
        return self._comm.size > 1 and self._wrapper.broadcast_buffers and self._buffers.exist()

    def _leader(self) -> int:
        """Rank 0, or under `join` the lowest rank that still has batches."""
        return self._lowest_rank(not self._has_joined) if _torch.is_joining(self._wrapper) else 0

    def _lowest_rank(self, is_candidate: bool) -> int:
        with self._comm.labelled(f"{self._label}.join"):
            return self._ctx.all_reduce(self._comm.rank if is_candidate else self._comm.size, op="min")
