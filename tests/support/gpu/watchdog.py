"""ProcessGroupNCCL's watchdog: what it notices, and when it ends the process.

Names in backticks are in torch's csrc/distributed/c10d/ProcessGroupNCCL.cpp.
"""

import os
import threading
import time

import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType

from tests.support.gpu import faults
from tests.support.gpu.streams import device

_DUMP_SIGNAL = "exception_dump"
_WATCHDOG_SECONDS = 0.1
_SIGABRT = 134


def setting(name, default):
    return int(os.environ.get(f"TORCH_NCCL_{name}", default))


class Watchdog:
    """The thread that watches one communicator's `pending` work. Under a blocking wait, it is never started."""

    _made = 0

    def __init__(self, backend, store):
        """The constructors of `Watchdog` and `HeartbeatMonitor`."""
        self.pending = []
        self._backend = backend
        debugs = setting("DESYNC_DEBUG", 0) or dist.get_debug_level() == dist.DebugLevel.DETAIL
        self._kills = setting("ASYNC_ERROR_HANDLING", 3) in (1, 3) or debugs
        self._rethrows = setting("RETHROW_CUDA_ERRORS", 1)
        self._dump_seconds = 4 * setting("WAIT_TIMEOUT_DUMP_MILSEC", 15_000) / 1000
        self._root = store
        while isinstance(self._root, dist.PrefixStore):
            self._root = self._root.underlying_store
        Watchdog._made += 1
        if self._made == 1 and setting("DUMP_ON_TIMEOUT", 1) and self._root.check([_DUMP_SIGNAL]):
            faults.report("the heartbeat monitor finds an old dump signal in the store, and acts on it")

    def start(self):
        threading.Thread(target=self._watch, name="simulated-watchdog", daemon=True).start()

    def _watch(self):
        """`Watchdog::runLoop`. It drops failed work like finished work, though the kernel is still stuck."""
        backend = self._backend
        while not backend.is_ended or self.pending:
            time.sleep(_WATCHDOG_SECONDS)
            for work in list(self.pending):
                if device.error is not None:
                    return os._exit(_SIGABRT) if self._rethrows else None
                is_late = time.monotonic() - work.began > backend.options._timeout.total_seconds()
                is_cut_off = self._has_lost_a_socket()
                if (is_late or is_cut_off) and not work.end.has_happened() and not backend.is_ended:
                    self._fail(ErrorType.TIMEOUT if is_late else ErrorType.COMM_ERROR)
                if is_late or is_cut_off or work.end.has_happened():
                    self.pending.remove(work)

    def _has_lost_a_socket(self):
        """NCCL's src/misc/socket.cc, `socketProgress`: a peer that has died or aborted, and whose data is still needed,
        is an error. Only ranks on different hosts have sockets, and NVLink notices nothing."""
        kernels = list(self._backend.kernels)
        return "NCCL_HOSTID" in os.environ and any(kernel.waits_for_the_departed() for kernel in kernels)

    def _fail(self, error):
        self._backend.error = error
        self._root.set(_DUMP_SIGNAL, bytes(4))
        if self._kills:
            faults.report("the watchdog is going to end the process")
        time.sleep(self._dump_seconds)
        if self._kills:
            os._exit(_SIGABRT)
