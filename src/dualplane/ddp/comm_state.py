"""What a State keeps of a DDP besides its module, so that a resumed run has the undisturbed one's bits."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterable
from typing import Any

from torch import nn

from dualplane.collectives.communicator import Communicator
from dualplane.ddp.hook_state import HookRecord, HookStateRecorder, HookStateRestorer
from dualplane.ddp.replica import Replica

_live: weakref.WeakValueDictionary[int, CommState] = weakref.WeakValueDictionary()  # by the id of the wrapped module
_unclaimed: dict[int, Any] = {}  # what was restored before the wrapping, likewise


def read_comm_state(module: nn.Module) -> Any:
    """What the DDP around a module carries from step to step. None if there is none, or nothing to keep."""
    live = _live_state_of(module)
    return _unclaimed.get(id(module)) if live is None else live.read()


def has_comm_state(modules: Iterable[nn.Module]) -> bool:
    """Whether `read_comm_state` gives anything for one of these. It asks only the few that may have a DDP."""
    wrapped = {reference.key for reference in _live.valuerefs()} | _unclaimed.keys()
    states = [read_comm_state(module) for module in modules if id(module) in wrapped]
    return states.count(None) < len(states)


def load_comm_state(module: nn.Module, state: Any) -> None:
    """The inverse, for the module's DDP, or else for the next that is made around it."""
    if (live := _live_state_of(module)) is not None:
        live.load(state)
    elif id(module) in _unclaimed:
        _unclaimed[id(module)] = state
    elif state is not None:
        _unclaimed[id(module)] = state
        weakref.finalize(module, _unclaimed.pop, id(module), None)


def _live_state_of(module: nn.Module) -> CommState | None:
    """The program may still hold the wrapper of a context that has closed, and be about to make the next."""
    live = _live.get(id(module))
    return live if live is not None and not live.comm.is_closed else None


class CommState:
    """The buckets of the DDP around `module`, and the state of its communication hook. It never communicates.

    The buckets matter to a hook, and to the order in which NCCL adds up more than two ranks.
    """

    def __init__(self, comm: Communicator, replica: Replica, module: nn.Module) -> None:
        self.comm = comm
        self._reducer = replica.reducer
        self._replica = replica
        self._hook_state: object = None
        self._initial: HookRecord | None = None  # for a rollback to a commit from before the hook
        self._waiting: HookRecord | None = None  # restored for a hook that the program has yet to register
        _live[id(module)] = self
        if (restored := _unclaimed.pop(id(module), None)) is not None:
            self.load(restored)

    def attach_hook_state(self, state: object) -> None:
        """Keep the state object of the hook that the reducer has just got."""
        self._hook_state = state
        self._initial = copy.deepcopy(self._read_hook_state())
        if self._waiting is None:
            self._reducer.replan(None)  # whatever came before, a hook starts from the same buckets
        else:
            self._load_hook_state(self._waiting)
            self._waiting = None
            self._reducer.replan(self._reducer.plan)

    def read(self) -> Any:
        """A value that holds the hook's live tensors, or None."""
        hook = self._read_hook_state()
        if hook is None and (self.comm.size <= 2 or self.comm.world.backend != "nccl"):
            return None
        plan = self._reducer.plan
        return {"buckets": None if plan is None else ["\n".join(names) for names in plan], "hook": hook}

    def load(self, state: Any) -> None:
        """Go back to what `read` gave, at any world size, and forget any step in progress.

        Every rank makes this call, once its parameters are restored.
        """
        state = state or {"buckets": None, "hook": None}
        buckets = state["buckets"]
        if state["hook"] is None and self._reducer.hook is not None:
            buckets = None  # as when the hook was registered
        self._reducer.reset(None if buckets is None else [names.split("\n") for names in buckets])
        self._load_hook_state(state["hook"])
        self._replica.is_in_step = False

    def _read_hook_state(self) -> HookRecord | None:
        if self._reducer.hook is None:
            return self._waiting
        return HookStateRecorder(self._reducer.parameters.names).read(self._hook_state)

    def _load_hook_state(self, record: HookRecord | None) -> None:
        if self._reducer.hook is None:
            self._waiting = record
        else:
            restorer = HookStateRestorer(self._reducer.parameters.named)
            restorer.load(record or copy.deepcopy(self._initial), self._hook_state)
