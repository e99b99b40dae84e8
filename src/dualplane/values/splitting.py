"""Agreeing on subgroups."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from dualplane.collectives.executor import Later, complete
from dualplane.collectives.team import Team
from dualplane.errors import MismatchError
from dualplane.values import deliveries
from dualplane.world.job_spec import JobSpec
from dualplane.world.world import World


def split(team: Team, world: World, color: Any, key: Any, enter: Callable[[JobSpec], Any]) -> Later | None:
    """Enter the world of the ranks with this color, ordered by key and then by rank."""
    if key is not None and (not isinstance(key, numbers.Real) or key != key):
        raise team.refuse("split()", MismatchError(f"key={key!r} is not a number, so ranks cannot be ordered by it."))
    if not (color is None or isinstance(color, str | numbers.Integral | tuple)):
        raise team.refuse("split()", MismatchError(f"color={color!r:.80} is not an int, a string, a tuple or None."))
    team.lane.label = team.lane.label or "split"
    choices = complete(deliveries.all_gather(team, (color, team.rank if key is None else key)))
    if color is None:
        return None
    members = sorted((rank for rank in range(team.size) if choices[rank][0] == color), key=lambda r: choices[r][1])
    store = dist.PrefixStore(f"split/{team.lane.watch.number}/{members[0]}", world.store)
    ticket = JobSpec(
        store, members.index(team.rank), [world.global_ranks[rank] for rank in members], check=world.monitor.check
    )
    return Later(lambda: enter(ticket))
