"""`dp.DDP`: when a step, an evaluation or a `join` talks to the other ranks."""

from __future__ import annotations

import copy
import functools
import weakref
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import nn
from torch.distributed.algorithms.join import Join, JoinHook

from dualplane import _torch
from dualplane.ddp._buffers import Buffers
from dualplane.ddp._compare import check_same, describe
from dualplane.ddp._gradients import Gradients
from dualplane.ddp._group import ContextGroup
from dualplane.ddp._landing import Landing
from dualplane.errors import UsageError

if TYPE_CHECKING:
    from dualplane.context import CommContext

_ONE_BUCKET_MB = 1024
_made: weakref.WeakKeyDictionary[CommContext, Counter[str]] = weakref.WeakKeyDictionary()  # by the module's class


class DDP(_torch.DDPBase):
    """A `DistributedDataParallel` over the ranks of `ctx`, which takes torch's keyword arguments.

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
            with ctx._labelled("DDP"):
                check_same(ctx, list(describe(module, ignored, buffers.current(), ddp_kwargs)))
            _made[ctx][type(module).__name__] += 1

        this = weakref.proxy(self)  # a cycle would keep the reducer's hooks on the module after `del ddp`
        gradients = Gradients(ctx, f"{label} gradients", lambda worked: this._after_pass(worked))
        reducer_group = ContextGroup(ctx, label, gradients, for_reducer=True)
        options = {**ddp_kwargs, "process_group": reducer_group, "init_sync": False}
        if not gradients.overlaps and _may_merge_buckets(module, ddp_kwargs):
            options["bucket_cap_mb"] = _ONE_BUCKET_MB
        super().__init__(module, **options)
        self._ctx, self._label, self._options = ctx, label, ddp_kwargs
        self._gradients, self._replicas, self._reducer_group = gradients, buffers, reducer_group
        self._stepping = False  # a training forward has run, and its backward has not
        self._joined = False  # this rank has run out of batches under `join`
        self._use_group(ContextGroup(ctx, label, gradients, for_reducer=False), like=ctx.data_group)
        if init_sync:
            self._follow(0, buffers=self.broadcast_buffers or ddp_kwargs.get("forward_sync_buffers") is not None)

    @_torch.not_compiled
    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        """As torch's. Give the hook `self.process_group` to have its traffic on the context."""
        gradients = self._gradients

        @functools.wraps(hook)
        @_torch.not_compiled
        def in_agreed_pass(state: object, bucket: Any) -> Any:
            return gradients.run_hook(lambda: hook(state, bucket), bucket)

        super().register_comm_hook(state, in_agreed_pass if callable(hook) else hook)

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
        return _Shadow(self, super().join_hook(**kwargs))  # type: ignore[no-untyped-call]

    def will_sync_module_buffers(self) -> bool:
        """False: torch's own broadcast of buffers is never used."""
        return False

    def __deepcopy__(self, memo: dict[int, Any]) -> DDP:
        twin = DDP(self._ctx, copy.deepcopy(self.module, memo), **{**self._options, "init_sync": False})
        twin.training = self.training
        return twin

    def __getstate__(self) -> NoReturn:
        raise UsageError("a dp.DDP belongs to a running job and cannot be pickled. Save `model.module` instead.")

    def _before_module(self) -> None:
        """Buffers are sent after each backward, so before a forward they are only sent if something changed them."""
        self._ctx._keep_backward_on_this_thread()
        self._gradients.forget()
        steps = torch.is_grad_enabled() and self.require_backward_grad_sync
        if steps and (self.module.training or self._is_joining):
            self._refresh_buffers()
            self._stepping = True
        elif self._stepping and not self.module.training and not self._is_joining:
            self._end_step()  # the backward never came

    def _after_rebuild(self) -> None:
        """Only the reducer knows which gradients no rank has used, so with those options it keeps the job."""
        gradients = self._gradients
        is_simple = not (self.gradient_as_bucket_view or self.static_graph or self.find_unused_parameters)
        trained = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        if gradients.landing or (is_simple and gradients.was_plain and Landing.pays_for(trained)):
            gradients.landing = Landing(self._bucket_parameters())
            self._stop_copying_back()

    def _before_shadow_backward(self) -> None:
        self._refresh_buffers()
        self._gradients.open()

    def _refresh_buffers(self) -> None:
        if self._has_buffers_to_send():
            with self._ctx._labelled(f"{self._label} forward"):
                stale = self._ctx.all_reduce(self._stepping or self._replicas.changed(), op="any")
            if stale:
                self._replicas.follow(self._leader())

    def _after_pass(self, worked: bool) -> None:
        if worked:
            self._end_step()
        else:
            self._cancel_rebuild()  # a rank that skipped its first backward would not come to it

    def _end_step(self) -> None:
        self._stepping = False
        if self._has_buffers_to_send():
            self._replicas.follow(self._leader())

    def _has_buffers_to_send(self) -> bool:
        return self._ctx.world_size > 1 and self.broadcast_buffers and self._replicas.exist()

    def _leader(self) -> int:
        """Rank 0, or under `join` the lowest rank that still has batches."""
        return self._lowest_rank(not self._joined) if self._is_joining else 0

    def _lowest_rank(self, candidate: bool) -> int:
        with self._ctx._labelled(f"{self._label}.join"):
            return self._ctx.all_reduce(self._ctx.rank if candidate else self._ctx.world_size, op="min")

    def _follow(self, src: int, buffers: bool) -> None:
        """Take `src`'s parameters, and its buffers if asked."""
        ignored = _torch.ignored_by_ddp(self.module)
        parameters = {name: p.detach() for name, p in self.module.named_parameters() if name not in ignored}
        with self._ctx._labelled("DDP"):
            self._ctx.broadcast(parameters, src=src, out=parameters)
        if buffers:
            self._replicas.follow(src)


class _Shadow(JoinHook):
    """Under `join`, makes a rank with no batches left repeat the calls that the others' steps make."""

    def __init__(self, ddp: DDP, stock: JoinHook) -> None:
        self._ddp, self._stock = ddp, stock

    @_torch.not_compiled
    def main_hook(self) -> None:
        self._ddp._joined = True
        try:
            self._stock.main_hook()
            self._ddp._gradients.finish()
        finally:
            self._ddp._joined = False

    @_torch.not_compiled
    def post_hook(self, is_last_joiner: bool) -> None:
        self._ddp._follow(self._ddp._lowest_rank(is_last_joiner), buffers=self._ddp.broadcast_buffers)


def _label(ctx: CommContext, module: nn.Module, *, numbered: bool) -> str:
    """A name that tells twin modules apart. Only a DDP that all ranks make together can have a number."""
    name = type(module).__name__
    earlier = _made.setdefault(ctx, Counter())[name]
    if not numbered:
        return f"unsynced DDP({name})"
    return f"DDP({name} #{earlier + 1})" if earlier else f"DDP({name})"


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
    for name in ("process_group", "device_mesh"):
        if options.get(name) is not None:
            raise UsageError(
                f"dp.DDP runs on the ranks of its context, so it takes no `{name}`. "
                "Pass a context from `ctx.split(...)` or `dp.CommContext(group=...)` instead."
            )
