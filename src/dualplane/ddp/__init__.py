"""DistributedDataParallel on a context: every backward is averaged, and all of its traffic is watched."""

from dualplane.ddp.module import DDP, load_comm_state, read_comm_state

__all__ = ["DDP", "load_comm_state", "read_comm_state"]
