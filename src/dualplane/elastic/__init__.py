"""State that survives a restart: commits in host memory, checkpoints on disk, and the election between them."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dualplane.elastic.disk.checkpoints import Checkpoints
    from dualplane.elastic.items.per_rank import PerRank
    from dualplane.elastic.restore.reading import load_checkpoint
    from dualplane.elastic.state import State

__all__ = ["Checkpoints", "PerRank", "State", "load_checkpoint"]

# Loaded on first use, so that a supervisor can import `lifetime` without the rest.
_HOMES = {
    "Checkpoints": "disk.checkpoints",
    "load_checkpoint": "restore.reading",
    "PerRank": "items.per_rank",
    "State": "state",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
