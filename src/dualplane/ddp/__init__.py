"""DistributedDataParallel on a context: torch's own reducer, with all of its traffic watched by the context."""

from dualplane.ddp._module import DDP

__all__ = ["DDP"]
