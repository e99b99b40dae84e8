"""Keeping the garbage that an aborted NCCL kernel leaves out of commits."""

from __future__ import annotations

from collections.abc import Callable

from dualplane import accelerator
from dualplane.errors import StateError
from dualplane.world.world import World


class AbortGuard:
    """One rank's view of whether NCCL work has been aborted since its State was last restored."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._has_gpu = accelerator.is_gpu(world.device)
        self._known = self._count_aborts()
        self._is_closed = False

    def reset(self) -> None:
        """The items are about to be restored, so what was aborted until now does not matter."""
        self._known = self._count_aborts()

    def is_clean(self) -> bool:
        """As far as is known now. Work that is still pending may yet be aborted."""
        return not self._is_closed and self._count_aborts() == self._known

    def close(self) -> None:
        """Nobody would hear of an abort from now on, so work that is still pending is never found clean."""
        self._is_closed = True

    def mark_step(self) -> Callable[[], bool]:
        """A call for any thread, which waits for all that the current stream has now, and says whether it is clean."""
        if not self._has_gpu:
            return self.is_clean
        end = accelerator.record_event(self._world.device, for_host=True)

        def wait_and_judge() -> bool:
            self._world.nccl.wait_for(end)
            return self.is_clean()

        return wait_and_judge

    def _count_aborts(self) -> int:
        return self._world.nccl.count_aborts() if self._has_gpu else len(self._world.monitor.aborts)


def require_clean(is_clean: bool) -> None:
    if not is_clean:
        raise StateError(
            "NCCL work has failed or was aborted since the last commit, so the items may hold garbage, and were not "
            "committed. Call rollback() to go on from the last good commit."
        )
