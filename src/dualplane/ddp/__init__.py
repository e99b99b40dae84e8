"""DistributedDataParallel on a context: every backward is averaged, and all of its traffic is watched.

`module` is the wrapper, and `replica` what it does around a forward. In a backward, `parameters` hears of each
gradient, `reducer` decides whether to average, `reduction` does so in `buckets`, and `traffic` moves them.
"""

from dualplane.ddp.comm_state import has_comm_state, load_comm_state, read_comm_state
from dualplane.ddp.module import DDP

__all__ = ["DDP", "has_comm_state", "load_comm_state", "read_comm_state"]
