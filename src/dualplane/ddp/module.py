"""`dp.DDP`: when a step, an evaluation or a `join` talks to the other ranks."""

from __future__ import annotations

import copy
import functools
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import nn
from torch.distributed.algorithms.join import Join, JoinHook

from dualplane import _torch
from dualplane.context import CommContext, communicator_of
from dualplane.ddp.buffers import Buffers
from dualplane.ddp.compare import check_same, describe
from dualplane.ddp.group import ContextGroup
from dualplane.ddp.hook_state import HookState
from dualplane.ddp.reducer import GradientReducer
from dualplane.ddp.traffic import GradientTraffic
from dualplane.errors import UsageError

_ONE_BUCKET_MB = 1024
_made: weakref.WeakKeyDictionary[CommContext, Counter[str]] = weakref.WeakKeyDictionary()  # by the module's class
_wrappers: weakref.WeakValueDictionary[int, DDP] = weakref.WeakValueDictionary()  # by the id of their module
_unclaimed: dict[int, Any] = {}  # what was restored before the wrapping, likewise


def read_comm_state(module: nn.Module) -> Any:
    """What the DDP around a module carries from step to step. None if there is none, or nothing to keep."""
    ddp = _wrapper_of(module)
    return _unclaimed.get(id(module)) if ddp is None else ddp._read_comm_state()


def load_comm_state(module: nn.Module, state: Any) -> None:
    """The inverse, for the module's DDP, or else for the next that is made around it."""
    if (ddp := _wrapper_of(module)) is not None:
        ddp._load_comm_state(state)
        return
    if state is not None and id(module) not in _unclaimed:
        weakref.finalize(module, _unclaimed.pop, id(module), None)
    if state is not None or id(module) in _unclaimed:
        _unclaimed[id(module)] = state


def _wrapper_of(module: nn.Module) -> DDP | None:
    """The program may still hold the wrapper of a context that has closed, and be about to make the next."""
    ddp = _wrappers.get(id(module))
    return ddp if ddp is not None and ddp._reducer.is_open else None


@dataclass
class _Progress:
    """Where a DDP is in its step. An assignment to a module's own attributes takes microseconds."""

    version: int  # of the parameters, when the buffers were last looked for
    is_stepping: bool = False  # a training forward has run, and its backward has not
    has_joined: bool = False  # this rank has run out of batches under `join`
    divides_by_all: bool = True  # under `join`, by the world size and not by the ranks that have batches


class DDP(_torch.DDPBase):
    """A `DistributedDataParallel` over the ranks of `ctx`, which takes torch's keyword arguments.

    Every backward outside `no_sync` leaves averaged gradients or raises, however the module has changed since.
    Every rank starts from rank 0's parameters. Persistent buffers follow rank 0 whatever their dtype, layout or shape,
    and non-persistent ones are left alone. Evaluation sends nothing, so ranks may have any number of batches.

    Raises:
        MismatchError: on every rank, if the modules or the options differ. It names the first parameter that does.
    """

    @_torch.not_compiled
    def __init__(self, ctx: CommContext, module: nn.Module, **ddp_kwargs: Any) -> None:
        _check_arguments(ctx, module, ddp_kwargs)
        init_sync = ddp_kwargs.get("init_sync", True)
        label = _label(ctx, module, numbered=init_sync)
        ignored = _torch.ignored_by_ddp(module)
        buffers = Buffers(ctx, f"{label} buffers", module, ignored)
        if init_sync:
            with communicator_of(ctx).labelled("DDP"):
                check_same(ctx, list(describe(module, ignored, buffers.current(), ddp_kwargs)))
            _made[ctx][type(module).__name__] += 1

        gradients = GradientTraffic(ctx)
        group = ContextGroup(ctx, label, gradients)
        options = {**ddp_kwargs, "process_group": group, "init_sync": False}
        if not gradients.overlaps and _may_merge_buckets(module, ddp_kwargs):
            options["bucket_cap_mb"] = _ONE_BUCKET_MB
        super().__init__(module, **options)
        self._ctx = ctx
        self._label = label
        self._options = ddp_kwargs
        self._replicas = buffers
        self._reducer = GradientReducer(ctx, label, self, gradients, _bucket_caps(options), _bucket_caps(ddp_kwargs))
        self._progress = _Progress(self._reducer.parameters.version)
        self._hook_state = HookState(self._reducer.parameters)
        self._use_group(group, like=ctx.data_group)
        if init_sync:
            self._follow(0, buffers=self.broadcast_buffers or ddp_kwargs.get("forward_sync_buffers") is not None)
        key = id(_torch.uncompiled(module))
        _wrappers[key] = self
        if (restored := _unclaimed.pop(key, None)) is not None:
            self._load_comm_state(restored)

    @_torch.not_compiled
    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        """As torch's. Give the hook `self.process_group` to have its traffic on the context.

        A `State` that holds this module also keeps what is in `state`.
        """
        if self._reducer.hook is not None:
            raise UsageError("a DDP takes one communication hook, and this one has it already.")
        self._note_comm_hook(state, hook)
        self._reducer.hook = functools.partial(hook, state)
        was_restored = self._hook_state.attach(state)
        self._reducer.replan(self._reducer.plan if was_restored else None)  # whatever came before, the same buckets

    @_torch.not_compiled
    def join(
        self, divide_by_initial_world_size: bool = True, enable: bool = True, throw_on_early_termination: bool = False
    ) -> Join:
        """As torch's: inside the block, ranks may have different numbers of training batches."""
        return _torch.ScopedJoin(
            [self], enable, throw_on_early_termination, divide_by_initial_world_size=divide_by_initial_world_size
        )

    @_torch.not_compiled
    def join_hook(self, **kwargs: Any) -> JoinHook:
        self._progress.divides_by_all = kwargs.get("divide_by_initial_world_size", True)
        return _Shadow(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> DDP:
        twin = DDP(self._ctx, copy.deepcopy(self.module, memo), **{**self._options, "init_sync": False})
        twin.training = self.training
        return twin

    def __getstate__(self) -> NoReturn:
        raise UsageError("a dp.DDP belongs to a running job and cannot be pickled. Save `model.module` instead.")

    @_torch.not_compiled
    def _read_comm_state(self) -> Any:
        """What this rank needs, besides the module, to go on with the same bits. It does not communicate.

        The buckets matter to a hook, and to the order in which NCCL adds up more than two ranks.
        """
        hook = self._hook_state.read()
        if hook is None and (self._ctx.world_size < 3 or communicator_of(self._ctx).world.backend != "nccl"):
            return None
        plan = self._reducer.plan
        return {"buckets": None if plan is None else ["\n".join(names) for names in plan], "hook": hook}

    @_torch.not_compiled
    def _load_comm_state(self, state: Any) -> None:
        """Go back to what `_read_comm_state` gave, and forget any step in progress. It does not communicate.

        Every rank makes this call, once its parameters are restored. The same state serves any world size.
        """
        buckets, hook = (None, None) if state is None else (state["buckets"], state["hook"])
        if hook is None and self._reducer.hook is not None:
            buckets = None  # as when the hook was registered
        self._reducer.reset(None if buckets is None else [names.split("\n") for names in buckets])
        self._hook_state.load(hook)
        self._progress.is_stepping = False

    def _before_module(self) -> None:
        """Buffers are sent after each backward, so before a forward they are only sent if something changed them."""
        communicator_of(self._ctx).keep_backward_on_this_thread()
        is_joining = self._is_joining
        is_training = self.module.training
        if torch.is_grad_enabled():
            self._reducer.forget_backward()
            self._reducer.parameters.find_replacements(claim=True)
            self._reducer.active_ranks = self._ctx.world_size
            if is_joining:
                Join.notify_join_context(self)
                self._call_roll(self.require_backward_grad_sync)
            if is_training or is_joining:
                self._prepare_step(self.require_backward_grad_sync)
                return
        if self._progress.is_stepping and not is_training and not is_joining:
            self._end_step()  # the backward never came

    def _after_module(self, output: object) -> None:
        if torch.is_grad_enabled():
            syncs = self.require_backward_grad_sync
            self._reducer.follow_outputs(output, syncs, is_step=syncs and self.module.training)

    def _call_roll(self, syncs: bool) -> bool:
        """Under `join`, count the ranks that still have batches. Returns whether their backward will be averaged."""
        with communicator_of(self._ctx).labelled(f"{self._label}.join"):
            active, syncing = self._ctx.all_reduce([int(not self._progress.has_joined), int(syncs)])
        self._reducer.active_ranks = self._ctx.world_size if self._progress.divides_by_all else active
        return syncing > 0

    def _prepare_step(self, syncs: bool) -> None:
        if self._reducer.parameters.new:
            self._reducer.replicate_new_parameters(self._leader())
        if not syncs:
            return
        if self._has_buffers_to_send():
            with communicator_of(self._ctx).labelled(f"{self._label} forward"):
                stale = self._ctx.all_reduce(self._progress.is_stepping or self._replicas.changed(), op="any")
            if stale:
                self._replicas.follow(self._leader())
        self._progress.is_stepping = True

    def _end_step(self) -> None:
        self._progress.is_stepping = False
        if self._has_buffers_to_send():
            self._replicas.follow(self._leader())

    def _has_buffers_to_send(self) -> bool:
        version = self._reducer.parameters.version
        if version != self._progress.version:
            self._progress.version = version
            self._replicas.look_in(self.module)
        return self._ctx.world_size > 1 and self.broadcast_buffers and self._replicas.exist()

    def _leader(self) -> int:
        """Rank 0, or under `join` the lowest rank that still has batches."""
        return self._lowest_rank(not self._progress.has_joined) if self._is_joining else 0

    def _lowest_rank(self, candidate: bool) -> int:
        with communicator_of(self._ctx).labelled(f"{self._label}.join"):
            return self._ctx.all_reduce(self._ctx.rank if candidate else self._ctx.world_size, op="min")

    def _follow(self, src: int, buffers: bool) -> None:
        """Take `src`'s parameters, and its buffers if asked."""
        ignored = _torch.ignored_by_ddp(self.module)
        parameters = {name: p.detach() for name, p in self.module.named_parameters() if name not in ignored}
        with communicator_of(self._ctx).labelled("DDP"):
            self._ctx.broadcast(parameters, src=src, out=parameters)
        if buffers:
            self._replicas.follow(src)


class _Shadow(JoinHook):
    """Under `join`, makes a rank with no batches left repeat the calls that the others' steps make."""

    def __init__(self, ddp: DDP) -> None:
        self._ddp = ddp

    @_torch.not_compiled
    def main_hook(self) -> None:
        ddp = self._ddp
        ddp._progress.has_joined = True
        try:
            syncs = ddp._call_roll(False)
            ddp._reducer.parameters.find_replacements(claim=True)
            ddp._prepare_step(syncs)
            if syncs:
                ddp._reducer.shadow_backward()
        finally:
            ddp._progress.has_joined = False

    @_torch.not_compiled
    def post_hook(self, is_last_joiner: bool) -> None:
        self._ddp._reducer.active_ranks = self._ddp._ctx.world_size
        self._ddp._follow(self._ddp._lowest_rank(is_last_joiner), buffers=self._ddp.broadcast_buffers)


def _label(ctx: CommContext, module: nn.Module, *, numbered: bool) -> str:
    """A name that tells twin modules apart. Only a DDP that all ranks make together can have a number."""
    name = type(module).__name__
    earlier = _made.setdefault(ctx, Counter())[name]
    if not numbered:
        return f"unsynced DDP({name})"
    return f"DDP({name} #{earlier + 1})" if earlier else f"DDP({name})"


def _bucket_caps(options: dict[str, Any]) -> list[float]:
    """In bytes. torch's default starts with a small bucket, to get the traffic going."""
    cap = options.get("bucket_cap_mb")
    return [size * 2**20 for size in options.get("bucket_cap_mb_list") or ([1, 25] if cap is None else [cap])]


def _may_merge_buckets(module: nn.Module, options: dict[str, Any]) -> bool:
    """Buckets that overlap nothing only make ranks wait for each other more often.

    Ranks may differ on this, since rank 0 lays the buckets out, except with `find_unused_parameters`.
    """
    is_chosen = any(options.get(name) is not None for name in ("bucket_cap_mb", "bucket_cap_mb_list"))
    return not (is_chosen or options.get("find_unused_parameters")) and all(p.is_cpu for p in module.parameters())


def _check_arguments(ctx: object, module: object, options: dict[str, Any]) -> None:
    if isinstance(ctx, nn.Module) or not isinstance(module, nn.Module):
        got = f"{type(ctx).__name__} and {type(module).__name__}"
        raise UsageError(f"dp.DDP takes a CommContext and then a module, but got {got}")
    if options.get("mixed_precision") is not None:
        raise UsageError("dp.DDP takes no `mixed_precision`. Run the forward under `torch.autocast` instead.")
    for name in ("process_group", "device_mesh"):
        if options.get(name) is not None:
            raise UsageError(
                f"dp.DDP runs on the ranks of its context, so it takes no `{name}`. "
                "Pass a context from `ctx.split(...)` or `dp.CommContext(group=...)` instead."
            )
