"""`dp.DDP`: torch's interface and options, on top of a reducer of our own."""

from __future__ import annotations

import copy
import functools
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn
from torch.distributed.algorithms.join import Join, JoinHook

from dualplane import _torch
from dualplane.context import CommContext
from dualplane.ddp.buffers import Buffers
from dualplane.ddp.comm_state import CommState
from dualplane.ddp.compare import check_same, describe
from dualplane.ddp.replica import Replica
from dualplane.ddp.traffic import ContextGroup, GradientTraffic
from dualplane.errors import UsageError

# These only tell torch's reducer when to expect a gradient, or when to send it.
_NEEDLESS_OPTIONS = ("static_graph", "delay_all_reduce_named_params", "param_to_hook_all_reduce")
_made: weakref.WeakKeyDictionary[CommContext, Counter[str]] = weakref.WeakKeyDictionary()  # by the module's class


class DDP(_torch.DDPBase):
    """A `DistributedDataParallel` over the ranks of a context. Every rank must construct it.

    Every backward outside `no_sync` leaves averaged gradients or raises, however the module has changed since.
    Every rank starts from rank 0's parameters. Persistent buffers follow rank 0 whatever their dtype, layout or shape,
    and non-persistent ones are left alone. Evaluation sends nothing, so ranks may have any number of batches.

    Args:
        ctx: The context whose ranks average their gradients.
        module: This rank's copy of the model, on its device.
        **ddp_kwargs: torch's keyword arguments, except `process_group`, `device_mesh` and `mixed_precision`.

    Raises:
        MismatchError: On every rank, if the modules or the options differ. It names the first parameter that does.
        ValueError: For one of those three arguments, or an optimizer that steps inside the backward pass.
    """

    @_torch.not_compiled
    def __init__(self, ctx: CommContext, module: nn.Module, **ddp_kwargs: Any) -> None:
        _check_arguments(ctx, module, ddp_kwargs)
        init_sync = ddp_kwargs.get("init_sync", True)
        label = _label(ctx, module, numbered=init_sync)
        ignored = _torch.ignored_by_ddp(module)
        buffers = Buffers(ctx, f"{label} buffers", module, ignored)
        if init_sync:
            check_same(ctx, list(describe(module, ignored, buffers.current(), ddp_kwargs)))
            _made[ctx][type(module).__name__] += 1

        traffic = GradientTraffic(ctx, label)
        group = ContextGroup(traffic)
        options = {name: value for name, value in ddp_kwargs.items() if name not in _NEEDLESS_OPTIONS}
        options |= {"process_group": group, "init_sync": False}
        super().__init__(module, **options)
        self.static_graph = ddp_kwargs.get("static_graph", False)
        self._use_group(group, like=ctx.data_group)

        self._ctx = ctx
        self._options = ddp_kwargs
        self._replica = Replica(traffic, self, ddp_kwargs, buffers)
        self._reducer = self._replica.reducer
        if init_sync:
            with_buffers = self.broadcast_buffers or ddp_kwargs.get("forward_sync_buffers") is not None
            self._replica.broadcast_module(0, with_buffers)
        self._comm_state = CommState(traffic.comm, self._replica, _torch.uncompiled(module))

    @_torch.not_compiled
    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        """As torch's. Give the hook `self.process_group` to have its traffic on the context.

        Args:
            state: The hook's first argument. A `State` that holds this module also keeps what is in it.
            hook: Takes `state` and a bucket, and returns a future of the bucket's average.

        Raises:
            ValueError: If this DDP has a hook already.
        """
        if self._reducer.hook is not None:
            raise UsageError("a DDP takes one communication hook, and this one has it already.")
        self._note_comm_hook(state, hook)
        self._reducer.hook = functools.partial(hook, state)
        self._comm_state.attach_hook_state(state)

    @_torch.not_compiled
    def join(
        self, divide_by_initial_world_size: bool = True, enable: bool = True, throw_on_early_termination: bool = False
    ) -> Join:
        """A `with` block in which ranks may have different numbers of training batches. Its arguments are torch's."""
        return _torch.ScopedJoin(
            [self], enable, throw_on_early_termination, divide_by_initial_world_size=divide_by_initial_world_size
        )

    @_torch.not_compiled
    def join_hook(self, **kwargs: Any) -> JoinHook:
        """The hook with which torch's `Join` stands in for this rank once its batches have run out."""
        self._replica.divides_by_world_size = kwargs.get("divide_by_initial_world_size", True)
        return self._replica

    def __deepcopy__(self, memo: dict[int, Any]) -> DDP:
        twin = DDP(self._ctx, copy.deepcopy(self.module, memo), **{**self._options, "init_sync": False})
        twin.training = self.training
        return twin

    def __getstate__(self) -> NoReturn:
        raise UsageError("a dp.DDP belongs to a running job and cannot be pickled. Save `model.module` instead.")

    @_torch.not_compiled
    def _before_module(self, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._replica.before_forward(self.module.training, self.require_backward_grad_sync, _torch.is_joining(self))
        if not self.device_ids:
            return inputs, kwargs
        moved_inputs, moved_kwargs = self.to_kwargs(inputs, kwargs, self.device_ids[0])  # type: ignore[no-untyped-call]
        return (moved_inputs[0], moved_kwargs[0]) if moved_inputs else (inputs, kwargs)

    @_torch.not_compiled
    def _after_module(self, output: Any) -> Any:
        if torch.is_grad_enabled():
            syncs = self.require_backward_grad_sync
            self._reducer.watch_outputs(output, syncs, is_step=syncs and self.module.training)
        return output


def _label(ctx: CommContext, module: nn.Module, *, numbered: bool) -> str:
    """A name that tells twin modules apart. Only a DDP that all ranks make together can have a number."""
    name = type(module).__name__
    earlier = _made.setdefault(ctx, Counter())[name]
    if not numbered:
        return f"unsynced DDP({name})"
    return f"DDP({name} #{earlier + 1})" if earlier else f"DDP({name})"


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
