"""Send anything between PyTorch ranks at wire speed, never hang, and lose no step."""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, Any

from dualplane._version import __version__
from dualplane.errors import (
    CommTimeoutError,
    DecodeError,
    DualplaneError,
    EncodeError,
    MismatchError,
    PeerLostError,
    RemoteError,
    StateError,
)

if TYPE_CHECKING:
    from dualplane import autograd, testing
    from dualplane.codec import register_type
    from dualplane.context import CommContext
    from dualplane.data import ElasticLoader, ElasticStream
    from dualplane.ddp import DDP
    from dualplane.elastic.disk.checkpoints import Checkpoints
    from dualplane.elastic.items.inventory import PerRank
    from dualplane.elastic.items.kinds.frozen import TrainableOnly
    from dualplane.elastic.restore.reading import load_checkpoint
    from dualplane.elastic.state import State
    from dualplane.integrations import make_elastic
    from dualplane.launch import run_elastic

__all__ = [
    "DDP",
    "Checkpoints",
    "CommContext",
    "CommTimeoutError",
    "DecodeError",
    "DualplaneError",
    "ElasticLoader",
    "ElasticStream",
    "EncodeError",
    "MismatchError",
    "PeerLostError",
    "PerRank",
    "RemoteError",
    "State",
    "StateError",
    "TrainableOnly",
    "__version__",
    "autograd",
    "load_checkpoint",
    "make_elastic",
    "register_type",
    "run_elastic",
    "testing",
]

# Each name loads on first use, so a program pays only for the layers that it needs.
_HOMES = {
    "register_type": "codec",
    "CommContext": "context",
    "autograd": "autograd",
    "DDP": "ddp",
    "ElasticLoader": "data",
    "ElasticStream": "data",
    "Checkpoints": "elastic.disk.checkpoints",
    "PerRank": "elastic.items.inventory",
    "State": "elastic.state",
    "TrainableOnly": "elastic.items.kinds.frozen",
    "load_checkpoint": "elastic.restore.reading",
    "make_elastic": "integrations",
    "run_elastic": "launch",
    "testing": "testing",
}

if "DUALPLANE_AGENT" in os.environ:  # The job can resize, and the script may be about to read its rank.
    importlib.import_module("dualplane.system.placement").watch()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'dualplane' has no attribute {name!r}")
        module = importlib.import_module(f"dualplane.{_HOMES[name]}")
        globals()[name] = found = module if _HOMES[name] == name else getattr(module, name)
        return found


def __dir__() -> list[str]:
    return list(__all__)
