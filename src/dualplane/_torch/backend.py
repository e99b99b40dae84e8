"""The places where torch.distributed's Python functions stand between a script and a process group written in Python.

They are changed only once the backend is registered, and they treat every other group as before.
"""

import contextlib
import functools
import inspect
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

_c10d: Any = dist.distributed_c10d
_asked_for = threading.local()


def default_timeouts() -> set[Any]:
    """What torch gives a group for which the script names no timeout."""
    return {_c10d.default_pg_timeout, _c10d.default_pg_nccl_timeout}


def make_room_for(name: str, group_type: type) -> None:
    """Let every call of torch.distributed reach the groups of this backend and class."""

    def is_ours(group: Any) -> bool:
        return isinstance(group or dist.group.WORLD, group_type)

    def monitored_barrier(stock: Any, group: Any = None, timeout: Any = None, wait_all_ranks: bool = False) -> Any:
        """Older releases take only gloo, by name."""
        if not is_ours(group):
            return stock(group, timeout, wait_all_ranks)
        return (group or _c10d.GroupMember.WORLD).monitored_barrier(timeout, wait_all_ranks)

    def split_source(stock: Any, group: Any, *rest: Any) -> Any:
        """No other backend can be split from one of these."""
        return None if is_ours(group) else stock(group, *rest)

    _wrap("monitored_barrier", monitored_barrier)
    _wrap("_get_split_source", split_source)
    _pass_complex_tensors(is_ours)
    vars(_c10d).get("_FR_SELF_RECORDING_BACKENDS", set()).add(name)  # the flight recorder needs a backend in C++


def substitute_backend(choose: Callable[[str], str]) -> None:
    """Make each new group with the backend that `choose` gives for the one asked for, which torch goes on reporting."""

    def new_group(stock: Any, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(stock).bind(*args, **kwargs)
        asked = call.arguments["backend"]
        if not getattr(_asked_for, "is_binding", False):
            call.arguments["backend"] = choose(asked)
        group, store = stock(*call.args, **call.kwargs)
        if call.arguments["backend"] != asked and group in _c10d._world.pg_map:
            _c10d._world.pg_map[group] = (asked, store)
            _c10d._world.pg_backend_config[group] = str(dist.BackendConfig(asked))
        return group, store

    _wrap("_new_process_group_helper", new_group)


@contextlib.contextmanager
def as_asked() -> Iterator[None]:
    """Groups that this thread makes in here get no substitute."""
    _asked_for.is_binding = True
    try:
        yield
    finally:
        _asked_for.is_binding = False


def _wrap(name: str, wrapper: Callable[..., Any]) -> None:
    """Put `wrapper(stock, ...)` in the place of one of torch's functions."""
    stock = getattr(_c10d, name)
    wrapped = functools.wraps(stock)(lambda *args, **kwargs: wrapper(stock, *args, **kwargs))
    for module in (_c10d, dist):
        if hasattr(module, name):
            setattr(module, name, wrapped)


def _pass_complex_tensors(is_ours: Callable[[Any], bool]) -> None:
    """torch hands a group `view_as_real(tensor)`, which raises for a conj view, and rules out a complex product.

    Wrapping the calls would miss those that were imported by name, and hide them from `P2POp` and the compiler. So
    their module gets its own `view_as_real`, which finds the group among its caller's variables.
    """

    def is_called_for_ours() -> bool:
        frame: types.FrameType | None = sys._getframe(2)
        while frame is not None and frame.f_code.co_name == "<listcomp>":
            frame = frame.f_back
        return frame is not None and frame.f_globals is vars(_c10d) and is_ours(frame.f_locals.get("group", object))

    stock_supports = _c10d.supports_complex
    _c10d.supports_complex = lambda op: stock_supports(op) or is_called_for_ours()
    _c10d.torch = types.ModuleType("torch")
    vars(_c10d.torch).update(
        __getattr__=functools.partial(getattr, torch),
        Tensor=torch.Tensor,  # which every call looks up
        view_as_real=lambda tensor: tensor if is_called_for_ours() else torch.view_as_real(tensor),
    )
