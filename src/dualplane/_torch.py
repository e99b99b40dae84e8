"""Every use of torch's private API, so that a new torch release has one file to be checked against."""

from __future__ import annotations

import collections
import contextlib
import datetime
import functools
import operator
import os
import sys
import threading
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch.autograd.graph import Node
from torch.distributed.algorithms.join import Join

from dualplane.errors import UsageError

# Autograd and DistributedDataParallel

_F = TypeVar("_F", bound=Callable[..., Any])


def not_compiled(function: _F) -> _F:
    """Make a call of `function` a graph break under `torch.compile`, and keep the compiler out of all that it calls.

    Unlike `torch.compiler.disable`, this neither wraps the function nor imports the compiler, so a call costs no more.
    Asking `is_dynamo_compiling()` would not do: it is false in a frame that the compiler has passed over, although the
    compiler still takes up the frames below. The mark is on the code object, so apply it before any other decorator,
    and not to a generator, whose mark the compiler overwrites.
    """
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))  # this frame, and below
    vars(function)["_torchdynamo_disable"] = True  # or a caller that is being traced would inline it
    return function


backward_id: Callable[[], int] = torch._C._current_graph_task_id  # a reentrant backward has its own; -1 outside any
will_run: Callable[[Node], bool] = torch._C._will_engine_execute_node  # in the current backward
implementation_id: Callable[[torch.Tensor], int] = operator.attrgetter("_cdata")  # `swap_tensors` changes it


def in_backward() -> bool:
    return backward_id() != -1


def in_compiled_backward() -> bool:
    """Compiled autograd runs a backward's hooks, but drops the callbacks that they queue for its end."""
    return bool(getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "in_compiled_autograd_region", False))


def accumulates_all_gradients() -> bool:
    """Whether the current backward is neither `autograd.grad` nor limited to some `inputs`."""
    return bool(torch.autograd.Variable._execution_engine.is_checkpoint_valid())


def after_this_node(callback: Callable[[], None]) -> None:
    """Run `callback` once, when the running node of a backward and all of its hooks are done."""

    @not_compiled
    def once(*_: object) -> None:
        handle.remove()
        callback()

    handle = torch._C._current_autograd_node().register_hook(once)


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` at the end of the outermost backward."""
    torch.autograd.Variable._execution_engine.queue_callback(functools.partial(_end_of_backward, callback))


@not_compiled
def _end_of_backward(callback: Callable[[], None]) -> None:
    if torch._C._current_autograd_node() is None:
        callback()
    else:  # this backward was reentrant, and that is the node that started it
        after_this_node(functools.partial(after_backward, callback))


def accumulator(parameter: torch.Tensor) -> Node:
    """The node that adds to the parameter's gradient. It stays the same one only while somebody holds it."""
    with torch.enable_grad():
        return torch.autograd.graph.get_gradient_edge(parameter).node


scale_each = torch._foreach_mul_


def copy_values(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """As `copy_each`, but a NaN may come out as another NaN, which saves a look at each tensor."""
    (copy_each if targets[0].is_complex() else torch._foreach_copy_)(targets, sources)


def gradient_hooks(parameter: Any) -> dict[Any, Any]:
    """The table of `register_post_accumulate_grad_hook`, which itself refuses a frozen or a lazy parameter.

    Hooks on the accumulator would not do: a cast or a move of the parameter replaces that node.
    """
    hooks: dict[Any, Any] | None = parameter._post_accumulate_grad_hooks
    hooks = collections.OrderedDict() if hooks is None else hooks
    parameter._post_accumulate_grad_hooks = hooks  # also if it has them, since `swap_tensors` disconnects them
    return hooks


def steps_in_backward(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, "_in_backward_optimizers")


buffer_table: Callable[[torch.nn.Module], Mapping[str, object]] = operator.attrgetter("_buffers")


def member_tables(module: torch.nn.Module) -> tuple[Mapping[str, object], Mapping[str, object]]:
    """The module's own tables of parameters and of children."""
    return module._parameters, module._modules


def nodes_behind(output: object) -> list[Node]:
    """The autograd nodes of the tensors in a forward's lists, tuples, dicts and dataclasses.

    A view's base counts too, since a write in place takes the view's own node out of the graph.
    """
    if type(output) is torch.Tensor and output._base is None:
        return [] if (own := output.grad_fn) is None else [own]
    tensors = [each for each in torch.nn.parallel.distributed._find_tensors(output) if each.grad_fn is not None]
    bases = [each._base for each in tensors if each._base is not None]
    return [node for each in (*tensors, *bases) if (node := each.grad_fn) is not None]


def finished_work(tensors: list[torch.Tensor]) -> dist.Work:
    """Work that is complete. On a GPU, waiting for it orders the waiter's stream after the current one."""
    device = tensors[0].device
    future: torch.futures.Future[Any] = torch.futures.Future(devices=[device] if device.type == "cuda" else None)
    future.set_result(tensors)
    return torch._C._distributed_c10d._create_work_from_future(future)


def persistent_buffers(owners: Mapping[str, torch.nn.Module]) -> dict[str, torch.Tensor | None]:
    """The modules' own persistent buffers, those set to None included. Each name starts with its owner's key."""
    return {
        prefix + name: buffer
        for prefix, owner in owners.items()
        if owner._buffers
        for name, buffer in owner._buffers.items()
        if name not in owner._non_persistent_buffers_set
    }


def set_persistent_buffer(owner: torch.nn.Module, name: str, buffer: torch.Tensor | None) -> None:
    owner._buffers[name] = buffer


def versions(tensors: Iterable[torch.Tensor | None]) -> list[int]:
    """How often each tensor has been written in place. Inference tensors keep no count."""
    return [0 if tensor is None or tensor.is_inference() else tensor._version for tensor in tensors]


def copy_unnoticed(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """Copy in place, without autograd taking the targets that it has saved for changed."""
    kinds: dict[object, tuple[list[torch.Tensor], list[torch.Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        kind = kinds.setdefault((target.dtype, target.device), ([], []))
        kind[0].append(target)
        kind[1].append(source)
    with torch.no_grad(), torch.autograd._unsafe_preserve_version_counter(tuple(targets)):
        for into, values in kinds.values():
            copy_each(into, values)


# Some gradients, such as that of `sgn`, are zeros that take no memory.
is_symbolic_zero: Callable[[torch.Tensor], bool] = torch.Tensor._is_zerotensor


def ignored_by_ddp(module: torch.nn.Module) -> frozenset[str]:
    return frozenset(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


class _IdleReducer:
    """Stands in for torch's reducer, which Lightning's `manual_backward` arms by hand."""

    def _rebuild_buckets(self) -> bool:
        return False

    def prepare_for_backward(self, outputs: object) -> None:
        pass


class DDPBase(torch.nn.parallel.DistributedDataParallel):
    """torch's class without its reducer, and with the two methods at the top in place of its steps around a forward.

    Under the compiler's "python_reducer" mode, torch's own traced hooks do the averaging instead.
    """

    def _before_module(self) -> None:
        """Runs in each forward, before the module."""

    def _after_module(self, output: object) -> None:
        """Runs in each forward, after the module."""

    def __init__(self, module: torch.nn.Module, **options: Any) -> None:
        # These only tell torch's reducer when to expect a gradient, or when to send it.
        is_static = options.pop("static_graph", False)
        options.pop("delay_all_reduce_named_params", None)
        options.pop("param_to_hook_all_reduce", None)
        super().__init__(module, **options)
        self.static_graph = is_static

    def _names_left_alone(self) -> Container[str]:
        """Those of the parameters whose gradients are not for the subclass to average."""
        if self._use_python_reducer:
            return {name for name, _ in self.module.named_parameters(remove_duplicate=False)}
        return self.parameters_to_ignore

    def _note_buckets(self, *, are_final: bool) -> None:
        """The hooks of ZeroRedundancyOptimizer wait for this."""
        self._has_rebuilt_buckets = are_final

    def _check_manual_backward_finalization_supported(self) -> None:
        raise UsageError("dp.DDP finishes averaging inside `backward()`, and has no manual finalization.")

    @property
    def _is_joining(self) -> bool:
        return bool(self._join_config.enable)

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

    def _pre_forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if self._use_python_reducer:
            return inputs, kwargs
        return self._prepare_forward(inputs, kwargs)

    def _post_forward(self, output: Any) -> Any:
        if self._use_python_reducer:
            return output
        return self._conclude_forward(output)

    @not_compiled
    def _prepare_forward(self, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._before_module()
        if not self.device_ids:
            return inputs, kwargs
        moved_inputs, moved_kwargs = self.to_kwargs(inputs, kwargs, self.device_ids[0])  # type: ignore[no-untyped-call]
        return (moved_inputs[0], moved_kwargs[0]) if moved_inputs else (inputs, kwargs)

    @not_compiled
    def _conclude_forward(self, output: Any) -> Any:
        self._after_module(output)
        return output

    def _register_builtin_comm_hook(self, comm_hook_type: Any) -> None:
        """The C++ hooks need torch's reducer, so their Python twins stand in."""
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook, fp16_compress_hook

        compress = comm_hook_type == dist.BuiltinCommHookType.FP16_COMPRESS
        self.register_comm_hook(self.process_group, fp16_compress_hook if compress else allreduce_hook)


class ScopedJoin(Join):
    """A `Join` of one module that needs no default group, and is in force only inside its `with` block."""

    def _extract_dist_info(self) -> None:
        [module] = self._joinables
        self._process_group, self._device = module.join_process_group, module.join_device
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


# Values


def pytree_nodes() -> Mapping[Any, Any]:
    """The classes registered with torch's pytree, each with its `flatten_fn` and `unflatten_fn`."""
    return torch.utils._pytree.SUPPORTED_NODES


def plain_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Dense tensors, with no conj or neg bit, that lie in a tensor's memory."""
    if tensor._is_zerotensor():
        return []
    if tensor.layout is torch.strided:
        plain = tensor.conj() if tensor.is_conj() else tensor
        return [torch._neg_view(plain) if plain.is_neg() else plain]
    if tensor.is_sparse:
        positions, values = coo_parts(tensor)
        return [positions, *plain_parts(values)]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        indices = [tensor.crow_indices(), tensor.col_indices()]
    else:
        indices = [tensor.ccol_indices(), tensor.row_indices()]
    return [*indices, *plain_parts(tensor.values())]


def awaited(tensor: Any) -> Any:
    """`tensor`, or if it is the pending result of a functional collective, the finished tensor inside it."""
    if type(tensor).__name__ == "AsyncCollectiveTensor":  # Its module differs between releases.
        tensor = tensor.trigger_wait()
    return tensor


def coo_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and the values of a COO tensor, coalesced or not."""
    return tensor._indices(), tensor._values()


# Process groups

_PASSIVE_WATCHDOG = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",  # torchrun always sets it, so it is nobody's wish
    "TORCH_NCCL_DESYNC_DEBUG": "0",  # turns the first back on, as the debug level DETAIL does
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",  # a second thread, which kills the process some minutes after a dump
    "TORCH_NCCL_BLOCKING_WAIT": "0",  # with it there is no watchdog at all, and every launch blocks the host
}
_DUMP_SIGNAL = "exception_dump"
_LAZY_GLOO = "TORCH_GLOO_LAZY_INIT"


class _Overrides:
    """Environment variables that are set for as long as any thread needs them, and then put back."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._undo = contextlib.ExitStack()

    @contextlib.contextmanager
    def applied(self, settings: Callable[[], Mapping[str, str]]) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._set(settings())
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()

    def _set(self, settings: Mapping[str, str]) -> None:
        for name, value in settings.items():
            if name in os.environ:
                self._undo.callback(os.environ.__setitem__, name, os.environ[name])
            else:
                self._undo.callback(os.environ.pop, name, None)
            os.environ[name] = value


_watchdog_overrides = _Overrides()
_gloo_overrides = _Overrides()


def passive_watchdog() -> contextlib.AbstractContextManager[None]:
    """The watchdog of an NCCL group that is made in here only records a failure, for `nccl_failure` to report.

    Otherwise it answers a peer's death by sleeping for a minute, which also blocks the group's end, and then kills
    the process. Its settings exist only as variables that the group's constructor reads, so they are put back after.
    """
    return _watchdog_overrides.applied(_watchdog_settings)


def _watchdog_settings() -> dict[str, str]:
    dumps = "TORCH_NCCL_DUMP_ON_TIMEOUT" in os.environ
    defaults = {"TORCH_NCCL_DUMP_ON_TIMEOUT": "0", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1000" if dumps else "0"}
    return _PASSIVE_WATCHDOG | {name: value for name, value in defaults.items() if name not in os.environ}


def eager_gloo() -> contextlib.AbstractContextManager[None]:
    """A gloo group that is made in here connects at once.

    A lazy one connects inside its first send or receive, where no death, abort or Ctrl-C can end the wait.
    """
    return _gloo_overrides.applied(lambda: {_LAZY_GLOO: "0"} if _LAZY_GLOO in os.environ else {})


@contextlib.contextmanager
def below_debug_level_detail() -> Iterator[None]:
    """At that level, the watchdog of a group that is made kills the process, whatever the variables say."""
    level = dist.get_debug_level()
    dist.set_debug_level(dist.DebugLevel.INFO if level == dist.DebugLevel.DETAIL else level)
    try:
        yield
    finally:
        dist.set_debug_level(level)


def withdraw_dump_signal(store: dist.Store) -> None:
    """A failed NCCL group leaves a key outside every prefix, which the next worker would take for its own failure."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if store.check([_DUMP_SIGNAL]):
        store.delete_key(_DUMP_SIGNAL)


def registered_nccl_groups() -> list[dist.ProcessGroup]:
    """Those that `torch.distributed` calls take, whoever made them. A subclass, as DDP's is, only borrows a backend."""
    configs = list(dist.distributed_c10d._world.pg_backend_config.items())
    return [group for group, config in configs if "cuda:nccl" in config and type(group) is dist.ProcessGroup]


@functools.cache
def call_before_any_abort(callback: Callable[[dist.ProcessGroup], None]) -> None:
    """torch has no hook for this, and its older NCCL backend keeps no trace of an abort. So the method is wrapped."""
    unwrapped = dist.ProcessGroup.abort

    def abort(self: dist.ProcessGroup) -> None:  # under any other name, pybind would call it again as an override
        callback(self)
        unwrapped(self)

    dist.ProcessGroup.abort = abort  # type: ignore[method-assign]


def _backend(group: dist.ProcessGroup, device_type: str) -> Any:
    backend = group._get_backend(torch.device(device_type))
    return getattr(backend, "wrapped_pg", backend)  # the debug level DETAIL wraps it


def nccl_failure(group: dist.ProcessGroup) -> str | None:
    """What the group's watchdog has found, if anything: "TIMEOUT", "COMM_ERROR" or "REMOTE_ERROR"."""
    name: str = _backend(group, "cuda").get_error().name
    return None if name == "SUCCESS" else name


def make_gloo_group(store: dist.Store, rank: int, size: int, seconds: float) -> dist.ProcessGroup:
    """Build a group straight on `store`. Unlike `new_group`, it needs no call from ranks outside it."""
    group = dist.ProcessGroup(store, rank, size)
    with eager_gloo():
        backend = dist.ProcessGroupGloo(store, rank, size, datetime.timedelta(seconds=seconds))
    group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    for device in ("cpu", "cuda"):
        group._register_backend(torch.device(device), dist.ProcessGroup.BackendType.GLOO, backend)
    return group


def make_nccl_group(store: dist.Store, rank: int, size: int, seconds: float, device: torch.device) -> dist.ProcessGroup:
    """The same for NCCL. The group connects at its first launch."""
    group = dist.ProcessGroup(store, rank, size)
    group.bound_device_id = device  # or newer releases take the rank for the GPU's index
    with passive_watchdog(), below_debug_level_detail():
        backend = dist.ProcessGroupNCCL(store, rank, size, _nccl_options(seconds))
    group._set_default_backend(dist.ProcessGroup.BackendType.NCCL)
    group._register_backend(torch.device("cuda"), dist.ProcessGroup.BackendType.NCCL, backend)
    return group


def default_nccl_arguments(device: torch.device, seconds: float) -> dict[str, Any]:
    """For `init_process_group`. Releases with `lazy_init` need the device; the others would connect if given it."""
    options = _nccl_options(seconds)
    device_id = device if hasattr(options, "lazy_init") else None
    return {"backend": "cpu:gloo,cuda:nccl", "pg_options": options, "device_id": device_id}


def _nccl_options(seconds: float) -> Any:
    options: Any = dist.ProcessGroupNCCL.Options()
    options._timeout = datetime.timedelta(seconds=seconds)
    if "TORCH_NCCL_USE_COMM_NONBLOCKING" not in os.environ:
        options.config.blocking = 0  # NCCL promises a safe abort only for such a communicator
    if hasattr(options, "lazy_init"):  # those releases otherwise connect as the group is made
        options.lazy_init = True
    return options


def register_group(group: dist.ProcessGroup, backend: str, store: dist.Store, name: str, ranks: Sequence[int]) -> None:
    """Enter a group in torch's tables, so that `torch.distributed` calls take it. `ranks` are its global ranks."""
    world: Any = dist.distributed_c10d._world
    group._set_group_name(cast(Any, name))
    world.pg_map[group] = (backend, store)
    world.pg_names[group] = name
    world.pg_backend_config[group] = str(dist.BackendConfig(backend))
    world.pg_group_ranks[group] = {outer: inner for inner, outer in enumerate(ranks)}
    world.pg_to_tag[group] = f"ptd:{name}"
    for tag in ("", f"ptd:{name}"):
        world.tags_to_pg.setdefault(tag, []).append(group)
    torch._C._distributed_c10d._register_process_group(cast(Any, name), group)


def forget_group(group: dist.ProcessGroup) -> None:
    """Take a group out of torch's tables without the `shutdown` that `destroy_process_group` would add.

    The default group stays, for `destroy_process_group()` to remove. That shuts down only groups that have a name.
    """
    world: Any = dist.distributed_c10d._world
    name = world.pg_names.pop(group, None)
    if name is None or group is dist.group.WORLD:
        return
    for table in (world.pg_map, world.pg_backend_config, world.pg_group_ranks, world.pg_to_tag):
        table.pop(group, None)
    for groups in world.tags_to_pg.values():
        if group in groups:
            groups.remove(group)
    world.tags_to_pg.pop(f"ptd:{name}", None)
    torch._C._distributed_c10d._unregister_process_group(name)


def set_gloo_timeout(group: dist.ProcessGroup, seconds: float) -> None:
    """Set the timeout of a group's CPU calls, and leave its NCCL backend's alone."""
    _backend(group, "cpu")._set_default_timeout(datetime.timedelta(seconds=seconds))


def is_registered(group: dist.ProcessGroup) -> bool:
    return group in dist.distributed_c10d._world.pg_map


def store_of(group: dist.ProcessGroup) -> dist.Store:
    return dist.distributed_c10d._get_process_group_store(group)


def count_launches(group: dist.ProcessGroup) -> int:
    """How many collectives an NCCL group has launched."""
    return int(_backend(group, "cuda")._get_sequence_number_for_group())


def launch_together(group: dist.ProcessGroup, device: torch.device, enqueue: Callable[[], None]) -> dist.Work:
    """Turn the sends and receives that `enqueue` makes into one NCCL launch."""
    group._start_coalescing(device)
    try:
        enqueue()
    finally:  # NCCL would hold back every later launch of this thread, on any communicator, in an open batch
        work = group._end_coalescing(device)
    return work


def all_gather_flat(group: dist.ProcessGroup, output: torch.Tensor, part: torch.Tensor) -> dist.Work:
    return group._allgather_base(output, part)


def views_like(flat: torch.Tensor, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Consecutive views of `flat`, shaped like `tensors`."""
    return list(torch._utils._unflatten_dense_tensors(flat, tensors))


_HALVES = (torch.float16, torch.bfloat16)
BATCHED_DTYPES = {*_HALVES, torch.float32, torch.float64, torch.uint8, torch.int16, torch.int32, torch.int64}


def copy_across(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """`target.copy_(source)`, for tensors that may be on different devices.

    There CUDA makes a conj or neg source contiguous, which applies its sign, and then sets the bit again. A target's
    bits are safe: they go on a temporary that holds nothing yet.
    """
    if source.device != target.device:
        source = source.resolve_conj().resolve_neg()
    return target.copy_(source)


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """Copy many tensors of one dtype bit for bit, with few kernels where torch has them."""
    if targets[0].dtype not in BATCHED_DTYPES or any(tensor.is_neg() for tensor in (*targets, *sources)):
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
        return
    if targets[0].dtype in _HALVES:  # CUDA's kernel goes through float32, which alters NaNs
        targets, sources = ([tensor.view(torch.int16) for tensor in tensors] for tensors in (targets, sources))
    torch._foreach_copy_(targets, sources)


is_under_transform: Callable[[torch.Tensor], bool] = torch._C._functorch.is_functorch_wrapped_tensor
is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled


# Elastic state


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The module inside a `torch.compile` wrapper, or the module itself."""
    return cast(torch.nn.Module, module._orig_mod) if type(module).__name__ == "OptimizedModule" else module


def children(module: torch.nn.Module) -> dict[str, torch.nn.Module | None]:
    """The module's own table of children. Writing to it runs no registration hook."""
    return module._modules


MODULE_BOOKKEEPING = frozenset({"_is_full_backward_hook", "_compiled_call_impl", "_initialize_hook", "_load_hook"})
OPTIMIZER_BOOKKEEPING = frozenset(
    {"_opt_called", "_warned_capturable_if_run_uncaptured", "_zero_grad_profile_name"}
    | {
        f"_optimizer_{call}_{when}_hooks"
        for call in ("step", "state_dict", "load_state_dict")
        for when in ("pre", "post")
    }
)
_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def own_parameters(module: torch.nn.Module) -> list[tuple[str, torch.nn.Parameter]]:
    return [(name, parameter) for name, parameter in module._parameters.items() if parameter is not None]


def other_buffers(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    """The module's own buffers that are not persistent."""
    buffers = module._buffers
    return {name: buffers[name] for name in sorted(module._non_persistent_buffers_set) if name in buffers}


def hooks_of(owners: Iterable[object], tensors: Iterable[torch.Tensor] = ()) -> list[object]:
    tables = [vars(owner).get(table) for owner in owners for table in _HOOK_TABLES]
    tables += [tensor._backward_hooks for tensor in tensors]
    return [hook for table in tables if table for hook in table.values()]


def takes_load_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """A wrapper may never have called its base class's constructor."""
    return all(hasattr(optimizer, f"_optimizer_load_state_dict_{when}_hooks") for when in ("pre", "post"))


class LazyStart:
    """What a lazy module is before its first forward, which changes its class, its hooks and its tensors."""

    def __init__(self, module: torch.nn.Module) -> None:
        tensors = (*module._parameters.values(), *module._buffers.values())
        self._module = module
        self._classes = [(one, type(one)) for one in tensors if one is not None and torch.nn.parameter.is_lazy(one)]
        self._class = type(module)
        self._handles = {name: vars(module)[name] for name in ("_initialize_hook", "_load_hook")}
        self._hooks = [
            (table, handle.id, table[handle.id])
            for handle in self._handles.values()
            for table in (handle.hooks_dict_ref(), *(ref() for ref in handle.extra_dict_ref))
            if handle.id in table
        ]

    def restore(self) -> None:
        for tensor, cls in self._classes:
            if type(tensor) is not cls:
                tensor.grad = None
                tensor.data = tensor.new_empty(0)
                tensor.__class__ = cls
        self._module.__class__ = self._class
        vars(self._module).update(self._handles)
        for table, key, hook in self._hooks:
            table[key] = hook


def unreduced_gradients(modules: Iterable[torch.nn.Module]) -> list[tuple[Any, str]]:
    """Where FSDP2 holds gradients that it has been told not to reduce yet, as objects and their attributes."""
    places: list[tuple[Any, str]] = []
    for state in (module._get_fsdp_state() for module in modules if hasattr(type(module), "_get_fsdp_state")):  # type: ignore[operator]
        for group in filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]):
            places.append((group, "_partial_reduce_output"))
            for parameter in group.fsdp_params:
                places += [(parameter, name) for name in vars(parameter).keys() & {"unsharded_accumulated_grad"}]
                places.append((getattr(parameter, "_unsharded_param", None), "grad"))
    return [(holder, name) for holder, name in places if getattr(holder, name, None) is not None]


def mark_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Keep a scheduler from warning that it steps before its optimizer has."""
    vars(optimizer)["_opt_called"] = True


def forget_step(scaler: torch.amp.GradScaler) -> None:
    """Drop what a GradScaler remembers of a step that has not reached `update`."""
    if scaler.is_enabled():
        scaler._per_optimizer_states.clear()


def local_shard(tensor: Any) -> torch.Tensor:
    """`to_local` without its autograd node, which costs ten times as much."""
    return cast(torch.Tensor, tensor._local_tensor)


def box_of(shape: Iterable[int], mesh: Any, placements: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Where this rank's shard of a DTensor would start, and its size, as torch's own checkpoints reckon them."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    size, offset = compute_local_shape_and_global_offset(torch.Size(shape), mesh, placements)
    return tuple(offset), tuple(size)


# Warm workers

LAZY_MODULES = ("torch._dynamo",)  # torch imports these, for seconds, when the first optimizer is made
