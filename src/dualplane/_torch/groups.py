"""Process groups: making a gloo one, and torch's tables of them."""

import datetime
from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.distributed as dist


def backend_of(group: dist.ProcessGroup, device_type: str) -> Any:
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
    backend_of(group, "cpu")._set_default_timeout(datetime.timedelta(seconds=seconds))


def is_registered(group: dist.ProcessGroup) -> bool:
    return group in dist.distributed_c10d._world.pg_map


def store_of(group: dist.ProcessGroup) -> dist.Store:
    return dist.distributed_c10d._get_process_group_store(group)


def finished_work(tensors: list[torch.Tensor]) -> dist.Work:
    """Work that is complete. On a GPU, waiting for it orders the waiter's stream after the current one."""
    device = tensors[0].device
    future: torch.futures.Future[Any] = torch.futures.Future(devices=[device] if device.type == "cuda" else None)
    future.set_result(tensors)
    return torch._C._distributed_c10d._create_work_from_future(future)
