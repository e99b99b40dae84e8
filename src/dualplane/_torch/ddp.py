"""torch's `DistributedDataParallel` and `Join`, opened up so that another reducer can take the place of torch's."""

import weakref
from collections.abc import Callable, Container
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

from dualplane._torch.compiler import not_compiled
from dualplane.errors import UsageError


def ignored_by_ddp(module: torch.nn.Module) -> frozenset[str]:
    return frozenset(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def names_left_alone(ddp: DistributedDataParallel) -> Container[str]:
    """Those of the parameters whose gradients are not for another reducer to average."""
    if ddp._use_python_reducer:
        return {name for name, _ in ddp.module.named_parameters(remove_duplicate=False)}
    return ddp.parameters_to_ignore


def is_joining(ddp: DistributedDataParallel) -> bool:
    return bool(ddp._join_config.enable)


def note_buckets(ddp: DistributedDataParallel, *, are_final: bool) -> None:
    """The hooks of ZeroRedundancyOptimizer wait for this."""
    ddp._has_rebuilt_buckets = are_final


class _IdleReducer:
    """A stand-in for torch's reducer, which Lightning's `manual_backward` arms by hand."""

    def _rebuild_buckets(self) -> bool:
        return False

    def prepare_for_backward(self, outputs: object) -> None:
        pass


class DDPBase(DistributedDataParallel):
    """torch's class without its reducer. A subclass gives the two steps around a forward, marked `not_compiled`.

    Under the compiler's "python_reducer" mode, torch's own traced hooks do the averaging, and neither step runs.
    """

    _before_module: Callable[[tuple[Any, ...], dict[str, Any]], Any]  # returns the module's arguments
    _after_module: Callable[[Any], Any]  # returns its output

    def _use_group(self, group: dist.ProcessGroup, like: dist.ProcessGroup) -> None:
        """Make `group` the module's public one. It takes the ranks of `like`, and its backends for what it lacks."""
        if self._use_python_reducer:  # compiled collectives find their group by its registered name
            self.process_group = like
            return
        self.process_group = group
        group.bound_device_id = like.bound_device_id  # or registering would unbind the backends
        for device in like._device_types:
            group._register_backend(device, dist.ProcessGroup.BackendType.CUSTOM, like._get_backend(device))
        world: Any = dist.distributed_c10d._world
        for table in (world.pg_map, world.pg_group_ranks, world.pg_backend_config):
            if like in table:
                table[group] = table[like]
                weakref.finalize(self, table.pop, group, None)

    def _note_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        self._check_comm_hook(hook)  # type: ignore[no-untyped-call]
        self._comm_hooks.append((hook, state))

    def _ddp_init_helper(self, *_: Any) -> None:
        self.reducer = cast(Any, _IdleReducer())
        self._passing_sync_batchnorm_handle(self.module)  # type: ignore[no-untyped-call]

    def _set_static_graph(self) -> None:
        self.static_graph = True

    def _get_ddp_logging_data(self) -> dict[str, Any]:
        return {}

    def _check_manual_backward_finalization_supported(self) -> None:
        raise UsageError("dp.DDP finishes averaging inside `backward()`, and has no manual finalization.")

    def _pre_forward(self, *inputs: Any, **kwargs: Any) -> Any:
        return (inputs, kwargs) if self._use_python_reducer else self._before_module(inputs, kwargs)

    def _post_forward(self, output: Any) -> Any:
        return output if self._use_python_reducer else self._after_module(output)

    def _register_builtin_comm_hook(self, comm_hook_type: Any) -> None:
        """The C++ hooks need torch's reducer, so their Python twins stand in."""
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook, fp16_compress_hook

        compress = comm_hook_type == dist.BuiltinCommHookType.FP16_COMPRESS
        self.register_comm_hook(self.process_group, fp16_compress_hook if compress else allreduce_hook)


class ScopedJoin(Join):
    """A `Join` of one module that needs no default group, and is in force only inside its `with` block."""

    def _extract_dist_info(self) -> None:
        [module] = self._joinables
        self._process_group = module.join_process_group
        self._device = module.join_device
        self._rank = self._process_group.rank()

    @not_compiled
    def __enter__(self) -> None:
        self._set_joinable_configs()

    @not_compiled
    def __exit__(self, *error: Any) -> None:
        try:
            super().__exit__(*error)
        finally:
            module: Any = self._joinables[0]
            module._join_config = module._join_config._replace(enable=False)


def will_rebuild_buckets(module: torch.nn.Module) -> bool:
    """Whether it is torch's own DDP, and has yet to lay its buckets out in the order of a backward."""
    if not isinstance(module, DistributedDataParallel) or isinstance(module, DDPBase):
        return False
    has_reducer = not (module._use_python_reducer or module._delay_all_reduce_all_params)
    return (
        has_reducer and not module._has_rebuilt_buckets and (module.static_graph or not module.find_unused_parameters)
    )


def run_in_place_of_module(ddp: DistributedDataParallel, forward: Callable[[], torch.Tensor]) -> torch.Tensor:
    """One forward of `ddp`, with another function where its module's would be."""
    ddp._pre_forward(None)
    return cast(torch.Tensor, ddp._post_forward(forward()))
