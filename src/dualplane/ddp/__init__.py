"""DistributedDataParallel on a context: every backward is averaged, and all of its traffic is watched."""

from dualplane.ddp._module import DDP

__all__ = ["DDP"]
