"""Keeping the program from going on with the garbage that an abort or a mismatch leaves on the GPU.

A script that is blocked in `.item()` makes no call that could raise. So before the abort releases it, the error is
raised in the main thread, wherever that is, as Ctrl-C would be.
"""

from __future__ import annotations

import ctypes
import threading
import time
import weakref

from dualplane.collectives.communicator import Communicator
from dualplane.errors import DualplaneError
from dualplane.health import faults
from dualplane.health.call_sites import is_in_a_call
from dualplane.health.monitor import IN_FLIGHT_SECONDS, Monitor
from dualplane.system.jobs import TICK
from dualplane.world import nccl_groups

_armed: weakref.WeakSet[Alarm] = weakref.WeakSet()
_lock = threading.Lock()


class Alarm:
    """What follows a fault of one group that has used NCCL.

    Attributes:
        heard: `Monitor.told` at the group's latest launch. If that has grown, the program knows of a fault.
    """

    def __init__(self, comm: Communicator) -> None:
        self.heard = Monitor.told
        self.monitor = comm.monitor
        self._has_rung = False
        comm.monitor.on_fault.append(self._on_fault)  # it runs before the abort, which was appended earlier
        comm.world.nccl.before_spoiling = self._ring
        _armed.add(self)

    def has_been_heard(self) -> bool:
        return self.heard != Monitor.told

    def _on_fault(self) -> None:
        if self.monitor.aborts:  # of a peer, whose garbage may have come already
            self._ring()

    def _ring(self) -> None:
        """Garbage spreads through the process's other groups, and their work may be stuck behind this one's."""
        fault = self.monitor.fault
        if self._has_rung or fault is None or fault is faults.CLOSED:
            return
        self._has_rung = True
        error = self.monitor.error(fault)
        nccl_groups.announce_abort()
        for other in list(_armed):
            other.monitor.declare(other.monitor.translate(error, ""))
        with _lock:
            self._interrupt(error)

    def _interrupt(self, error: DualplaneError) -> None:
        main = threading.main_thread()
        patience = time.monotonic() + IN_FLIGHT_SECONDS + 2 * TICK  # for a call to raise it by itself
        while not self.has_been_heard() and is_in_a_call(main.ident) and time.monotonic() < patience:
            time.sleep(TICK / 5)
        if not self.has_been_heard() and main.is_alive():
            Monitor.told += 1
            carrier = type("Carrier", (type(error),), {"__new__": lambda *_: error})  # Python takes only a class
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(main.ident or 0), ctypes.py_object(carrier))
