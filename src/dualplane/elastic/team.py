"""The ranks that keep one State: who shares memory, who shares a directory, and how they fail together."""

from __future__ import annotations

import contextlib
import os
import secrets
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from dualplane.elastic.memory import HostMemory, Shelf
from dualplane.errors import DualplaneError, EncodeError, MismatchError, StateError, UsageError, name_ranks
from dualplane.world.threads import TICK

if TYPE_CHECKING:
    from dualplane.context import CommContext

T = TypeVar("T")

_ERRORS = {error.__name__: error for error in (EncodeError, MismatchError, StateError, UsageError)}


class Team:
    """Finds out by looking, not by host names. Making one is collective."""

    def __init__(self, ctx: CommContext, key: str, directory: Path | None, settings: str) -> None:
        """`key` must differ where `directory` does: a host's lowest rank writes for all that share its memory."""
        self.ctx = ctx
        self.rank: int = ctx.rank
        hellos = ctx.all_gather((settings, secrets.token_hex(6), _subgroup(ctx)))
        require_same([hello[0] for hello in hellos], "State's checkpoints", "Give every rank the same settings.")
        _, self.attempt, subgroup = hellos[0]
        self.memory: HostMemory = self.attempt_everywhere(lambda: HostMemory(key + subgroup))
        self.hosts = _groups(ctx.all_gather(self.memory.token))
        self.host = next(host for host in self.hosts if self.rank in host)
        self.directories = self.hosts
        if directory is not None and len(self.directories) > 1:
            self.directories = self._probe(directory)
        self.directory = next(ranks for ranks in self.directories if self.rank in ranks)

    @property
    def leads(self) -> bool:
        """Whether this is the lowest rank of its host."""
        return self.rank == self.host[0]

    def shard_shelves(self) -> list[Shelf]:
        """The shelves of shards that this rank looks after: its own, and its share of those that a resize left."""
        indices = self.memory.shard_indices()
        return [self.memory.shards(index) for index in indices if self.host[index % len(self.host)] == self.rank]

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result of `work`. If it fails on any rank, every rank raises."""
        result, failure, cause = None, None, None
        try:
            result = work()
        except DualplaneError as error:
            failure, cause = (type(error).__name__, str(error)), error.__cause__
        except Exception as error:
            failure, cause = ("StateError", f"{type(error).__name__}: {error}"), error
        outcomes = self.ctx.all_gather((result, failure))
        first = next((failure for _, failure in outcomes if failure is not None), None)
        if first is not None:
            ranks = [rank for rank, (_, failure) in enumerate(outcomes) if failure is not None]
            raise _ERRORS.get(first[0], StateError)(f"on {name_ranks(ranks)}: {first[1]}", ranks) from cause
        return [result for result, _ in outcomes]  # type: ignore[misc]

    def wait_while_healthy(self, future: Future[Any], seconds: float) -> None:
        """Wait for this rank's own work, but no longer than that, nor once the context has failed."""
        deadline = time.monotonic() + seconds
        while not (wait([future], TICK).done or self.ctx._world.monitor.fault or time.monotonic() > deadline):
            pass

    def attempt_everywhere(self, work: Callable[[], T]) -> T:
        """This rank's result of `work`, once it has succeeded on every rank."""
        results: list[T] = []
        self.gather(lambda: results.append(work()))
        return results[0]

    def _probe(self, directory: Path) -> list[tuple[int, ...]]:
        """Merge the groups of ranks that see each other's files."""
        first = next(ranks[0] for ranks in self.directories if self.rank in ranks)
        prefix = f".probe-{self.attempt}-"
        lowest = first
        try:
            if first == self.rank:
                with contextlib.suppress(OSError):
                    directory.mkdir(parents=True, exist_ok=True)
                    (directory / f"{prefix}{first}").touch()
            self.ctx.barrier()
            with contextlib.suppress(OSError):
                lowest = min([first, *(int(path.name.removeprefix(prefix)) for path in directory.glob(f"{prefix}*"))])
            return _groups(self.ctx.all_gather(lowest))
        finally:
            with contextlib.suppress(OSError):
                (directory / f"{prefix}{self.rank}").unlink()


def require_same(sides: Sequence[str], subject: str, remedy: str) -> None:
    groups = _groups(sides)
    if len(groups) > 1:
        lines = [f"  {name_ranks(ranks)}: {sides[ranks[0]]}" for ranks in groups[:6]]
        odd = [rank for ranks in sorted(groups, key=len, reverse=True)[1:] for rank in ranks]
        raise MismatchError("\n".join([f"ranks disagree on {subject}", *lines, remedy]), odd)


def _groups(labels: Sequence[Hashable]) -> list[tuple[int, ...]]:
    groups: dict[Hashable, list[int]] = {}
    for rank, label in enumerate(labels):
        groups.setdefault(label, []).append(rank)
    return [tuple(ranks) for ranks in groups.values()]


def _subgroup(ctx: CommContext) -> str:
    """Tells the parts of a job apart, where each keeps a State of the same items."""
    whole_job = os.environ.get("WORLD_SIZE", os.environ.get("SLURM_NTASKS")) in (None, str(ctx.world_size))
    return "" if whole_job else f"-group{os.environ.get('RANK', os.environ.get('SLURM_PROCID'))}"
