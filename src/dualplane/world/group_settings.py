"""The settings under which process groups are made, so that none can hang or kill the process.

They exist only as globals that a group's constructor reads, so each is a `with` block that puts them back.
"""

import contextlib
import os
from collections.abc import Iterator

import torch.distributed as dist

from dualplane.system.environment import EnvironmentOverride

_PASSIVE_WATCHDOG = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",  # torchrun always sets it, so it is nobody's wish
    "TORCH_NCCL_DESYNC_DEBUG": "0",  # turns the first back on, as the debug level DETAIL does
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",  # a second thread, which kills the process some minutes after a dump
    "TORCH_NCCL_BLOCKING_WAIT": "0",  # with it there is no watchdog at all, and every launch blocks the host
}
_LAZY_GLOO = "TORCH_GLOO_LAZY_INIT"


def _watchdog_settings() -> dict[str, str]:
    dumps = "TORCH_NCCL_DUMP_ON_TIMEOUT" in os.environ
    defaults = {"TORCH_NCCL_DUMP_ON_TIMEOUT": "0", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1000" if dumps else "0"}
    return _PASSIVE_WATCHDOG | {name: value for name, value in defaults.items() if name not in os.environ}


# The watchdog of an NCCL group that is made in here only records a failure, for `nccl_failure` to report. Otherwise it
# answers a peer's death by sleeping for a minute, which also blocks the group's end, and then kills the process.
passive_watchdog = EnvironmentOverride(_watchdog_settings)

# A gloo group that is made in here connects at once. A lazy one connects inside its first send or receive, where no
# death, abort or Ctrl-C can end the wait.
eager_gloo = EnvironmentOverride(lambda: {_LAZY_GLOO: "0"} if _LAZY_GLOO in os.environ else {})


@contextlib.contextmanager
def below_debug_level_detail() -> Iterator[None]:
    """At that level, the watchdog of a group that is made kills the process, whatever the variables say."""
    level = dist.get_debug_level()
    dist.set_debug_level(dist.DebugLevel.INFO if level == dist.DebugLevel.DETAIL else level)
    try:
        yield
    finally:
        dist.set_debug_level(level)
