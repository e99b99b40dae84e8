"""Working out which job a new context belongs to, from its arguments and its surroundings."""

import dataclasses
from collections.abc import Callable, Sequence

import torch.distributed as dist

from dualplane import _torch
from dualplane.errors import UsageError
from dualplane.world.launcher import Launcher, open_store, read_launcher
from dualplane.world.store_server import StoreLease


@dataclasses.dataclass(frozen=True)
class JobSpec:
    """A description of the job that a rank is about to join, with all that it needs to find the others."""

    store: dist.Store
    rank: int
    global_ranks: Sequence[int]  # the context's ranks, as torch's default group numbers them
    local_rank: int | None = None  # None: count the context's ranks on this host
    agent: str | None = None  # of those, count only the ones that this agent of torchrun started
    device_index: int | None = None  # the launcher's local rank, which picks the GPU
    adopted: dist.ProcessGroup | None = None
    makes_default: bool = False  # if every rank's spec says so
    is_backend: bool = False  # it is for a group of torch.distributed: errors give global ranks, and it has no others
    check: Callable[[], None] = lambda: None  # raises if there is no point in waiting for the others
    lease: StoreLease = dataclasses.field(default_factory=StoreLease)  # keeps `store` up


def find_job(
    group: dist.ProcessGroup | None, store: dist.Store | None, rank: int | None, world_size: int | None, timeout: float
) -> JobSpec:
    if any(argument is not None for argument in (store, rank, world_size)):
        return _launched_apart(group, store, rank, world_size)
    if group is not None or dist.is_initialized():
        return _adopt(dist.group.WORLD if group is None else group)
    if (launcher := read_launcher()) is None:
        return JobSpec(dist.HashStore(), 0, range(1), makes_default=True)
    lease = StoreLease()
    try:
        store = open_store(launcher, timeout, lease)
    except BaseException:
        lease.close()
        raise
    spec = JobSpec(store, launcher.rank, range(launcher.world_size), makes_default=True, lease=lease)
    return _placed(spec, launcher)


def _placed(spec: JobSpec, launcher: Launcher) -> JobSpec:
    """The spec of a context that spans the launcher's job, with this rank's place on its host."""
    # `torchrun --virtual-local-rank` shows each worker one GPU, and tells them all that they are local rank 0.
    may_be_virtual = launcher.agent is not None and launcher.local_rank == 0
    local_rank = None if may_be_virtual else launcher.local_rank
    return dataclasses.replace(spec, local_rank=local_rank, agent=launcher.agent, device_index=launcher.local_rank)


def _launched_apart(group: object, store: object, rank: object, world_size: object) -> JobSpec:
    if group is not None:
        raise UsageError("pass either group=, or store= with rank= and world_size=, but not both")
    if not (isinstance(store, dist.Store) and isinstance(rank, int) and isinstance(world_size, int)):
        raise UsageError(
            "store= (a torch.distributed.Store), rank= and world_size= go together, but got "
            f"store={store!r}, rank={rank!r}, world_size={world_size!r}. Pass all three, or none."
        )
    if not 0 <= rank < world_size:
        raise UsageError(f"rank={rank} is outside a world of {world_size}. Ranks count from 0.")
    # A process that has a job of its own keeps torch's default group for that job.
    launcher, has_own_job = _launcher_hints()
    index = launcher.local_rank if launcher else None
    is_free = not dist.is_initialized() and not has_own_job
    return JobSpec(store, rank, range(world_size), device_index=index, makes_default=is_free)


def _adopt(group: object) -> JobSpec:
    if not isinstance(group, dist.ProcessGroup) or not _torch.is_registered(group):
        raise UsageError(
            f"group={group!r} is not a live process group that this rank belongs to. Open the context only on the "
            "group's own ranks; for a DeviceMesh, pass mesh.get_group(name)."
        )
    launcher, _ = _launcher_hints()
    ranks = dist.get_process_group_ranks(group)
    index = launcher.local_rank if launcher else None
    spec = JobSpec(_torch.store_of(group), group.rank(), ranks, device_index=index, adopted=group)
    return _placed(spec, launcher) if launcher and group is dist.group.WORLD else spec


def _launcher_hints() -> tuple[Launcher | None, bool]:
    """What the launcher says and whether there is one, for a context that does not depend on a launcher."""
    try:
        launcher = read_launcher()
    except UsageError:
        return None, True
    return launcher, launcher is not None
