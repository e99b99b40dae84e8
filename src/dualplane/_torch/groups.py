"""Process groups: making them, torch's tables of them, and the insides of NCCL's."""

import datetime
import functools
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
import torch.distributed as dist

ALL_GATHER_FLAT = "_allgather_base"  # a group's methods, under the names that every release has
REDUCE_SCATTER_FLAT = "_reduce_scatter_base"
_OPTIONS = {"allreduce_coalesced": "AllreduceCoalesced", "allreduce": "Allreduce", "reduce_scatter": "ReduceScatter"}
_OPTIONS |= {"allgather": "Allgather", "alltoall": "AllToAll"}
_OPTIONS |= {method: method.title() for method in ("reduce", "broadcast", "gather", "scatter")}
_DUMP_SIGNAL = "exception_dump"
_world: Any = dist.distributed_c10d._world

store_of: Callable[[dist.ProcessGroup], dist.Store] = dist.distributed_c10d._get_process_group_store


def _backend_of(group: dist.ProcessGroup, device_type: str) -> Any:
    backend = group._get_backend(torch.device(device_type))
    return getattr(backend, "wrapped_pg", backend)  # the debug level DETAIL wraps it


def make_gloo_group(store: dist.Store, rank: int, size: int, seconds: float) -> dist.ProcessGroup:
    """Build a group straight on `store`. Unlike `new_group`, it needs no call from ranks outside it."""
    group = dist.ProcessGroup(store, rank, size)
    backend = dist.ProcessGroupGloo(store, rank, size, datetime.timedelta(seconds=seconds))
    group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    for device in ("cpu", "cuda"):
        group._register_backend(torch.device(device), dist.ProcessGroup.BackendType.GLOO, backend)
    return group


def make_nccl_group(
    store: dist.Store, rank: int, size: int, seconds: float, device: torch.device, given: Any = None
) -> dist.ProcessGroup:
    """Build a group straight on `store`, as `make_gloo_group` does. It connects at its first launch."""
    group = dist.ProcessGroup(store, rank, size)
    group.bound_device_id = device  # or newer releases take the rank for the GPU's index
    backend = dist.ProcessGroupNCCL(store, rank, size, _nccl_options(seconds, given))
    group._set_default_backend(dist.ProcessGroup.BackendType.NCCL)
    group._register_backend(torch.device("cuda"), dist.ProcessGroup.BackendType.NCCL, backend)
    return group


def default_nccl_arguments(device: torch.device, seconds: float) -> dict[str, Any]:
    """For `init_process_group`. Releases with `lazy_init` need the device; the others would connect if given it."""
    options = _nccl_options(seconds)
    device_id = device if hasattr(options, "lazy_init") else None
    return {"backend": "cpu:gloo,cuda:nccl", "pg_options": options, "device_id": device_id}


def _nccl_options(seconds: float, given: Any = None) -> Any:
    """`given` are a script's own `pg_options`, which may be for another backend."""
    options: Any = dist.ProcessGroupNCCL.Options()
    options._timeout = datetime.timedelta(seconds=seconds)
    if isinstance(given, type(options)):
        options.is_high_priority_stream = given.is_high_priority_stream
        options.config = given.config
    if "TORCH_NCCL_USE_COMM_NONBLOCKING" not in os.environ and options.config.blocking not in (0, 1):
        options.config.blocking = 0  # NCCL promises a safe abort only for such a communicator
    if hasattr(options, "lazy_init"):  # those releases otherwise connect as the group is made
        options.lazy_init = True
    return options


def register_group(group: dist.ProcessGroup, backend: str, store: dist.Store, name: str, ranks: Sequence[int]) -> None:
    """Enter a group in torch's tables, so that `torch.distributed` calls take it. `ranks` are its global ranks."""
    group._set_group_name(cast(Any, name))
    _world.pg_map[group] = (backend, store)
    _world.pg_names[group] = name
    _world.pg_backend_config[group] = str(dist.BackendConfig(backend))
    _world.pg_group_ranks[group] = {outer: inner for inner, outer in enumerate(ranks)}
    _world.pg_to_tag[group] = f"ptd:{name}"
    for tag in ("", f"ptd:{name}"):
        _world.tags_to_pg.setdefault(tag, []).append(group)
    torch._C._distributed_c10d._register_process_group(cast(Any, name), group)


def forget_group(group: dist.ProcessGroup) -> None:
    """Take a group out of torch's tables without the `shutdown` that `destroy_process_group` would add.

    The default group stays, for `destroy_process_group()` to remove. That shuts down only groups that have a name.
    """
    name = _world.pg_names.pop(group, None)
    if name is None or group is dist.group.WORLD:
        return
    for table in (_world.pg_map, _world.pg_backend_config, _world.pg_group_ranks, _world.pg_to_tag):
        table.pop(group, None)
    for groups in _world.tags_to_pg.values():
        if group in groups:
            groups.remove(group)
    _world.tags_to_pg.pop(f"ptd:{name}", None)
    torch._C._distributed_c10d._unregister_process_group(name)


def set_gloo_timeout(group: dist.ProcessGroup, seconds: float) -> None:
    """Set the timeout of a group's CPU calls, and leave its NCCL backend's alone."""
    _backend_of(group, "cpu")._set_default_timeout(datetime.timedelta(seconds=seconds))


def is_registered(group: dist.ProcessGroup) -> bool:
    return group in _world.pg_map


def finished_future(tensors: list[torch.Tensor]) -> torch.futures.Future[Any]:
    """A future that is complete. On a GPU, waiting for it orders the waiter's stream after the current one."""
    devices: list[Any] = list({tensor.device for tensor in tensors if tensor.is_cuda})
    future: torch.futures.Future[Any] = torch.futures.Future(devices=devices or None)
    future.set_result(tensors)
    return future


def finished_work(tensors: list[torch.Tensor]) -> dist.Work:
    return torch._C._distributed_c10d._create_work_from_future(finished_future(tensors))


def options_of(method: str) -> Any:
    """The class of the options that a group's method takes."""
    name = next(name for word, name in _OPTIONS.items() if word in method)
    return getattr(torch._C._distributed_c10d, f"{name}Options")


def count_launches(group: dist.ProcessGroup) -> int:
    """How many collectives an NCCL group has launched."""
    return int(_backend_of(group, "cuda")._get_sequence_number_for_group())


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


def nccl_failure(group: dist.ProcessGroup) -> str | None:
    """What the group's watchdog has found, if anything: "TIMEOUT", "COMM_ERROR" or "REMOTE_ERROR"."""
    name: str = _backend_of(group, "cuda").get_error().name
    return None if name == "SUCCESS" else name


def withdraw_addresses() -> None:
    """Delete what torch's groups have posted in order to connect. They must all have read it by now.

    torchrun keeps its store through a restart, and `init_process_group` would take those for its new peers'.
    """
    store = dist.distributed_c10d._get_default_store()
    try:
        keys = store.list_keys()
    except IndexError:  # A key is a prefix itself, as a CommContext's is. That prefix is new at each start.
        return
    for key in keys:
        if re.search(r"(^|/)(cpu|cuda)//", key) and "dualplane" not in key:
            store.delete_key(key)


def withdraw_dump_signal(store: dist.Store) -> None:
    """A failed NCCL group leaves a key outside every prefix, which the next worker would take for its own failure."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if store.check([_DUMP_SIGNAL]):
        store.delete_key(_DUMP_SIGNAL)


def registered_nccl_groups() -> list[dist.ProcessGroup]:
    """Those that `torch.distributed` calls take, whoever made them. A subclass, as DDP's is, only borrows a backend."""
    configs = list(_world.pg_backend_config.items())
    return [group for group, config in configs if "cuda:nccl" in config and type(group) is dist.ProcessGroup]


@functools.cache
def call_before_any_abort(callback: Callable[[dist.ProcessGroup], None]) -> None:
    """torch has no hook for this, and its older NCCL backend keeps no trace of an abort. So the method is wrapped."""
    unwrapped = dist.ProcessGroup.abort

    def abort(self: dist.ProcessGroup) -> None:  # under any other name, pybind would call it again as an override
        callback(self)
        unwrapped(self)

    dist.ProcessGroup.abort = abort  # type: ignore[method-assign]
