"""The places where torch.distributed's Python functions stand between a script and a process group written in Python.

They are changed only once the backend is registered, and they treat every other group as before.
"""

import contextlib
import functools
import importlib
import inspect
import itertools
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

from dualplane._torch.autograd import after_backward

_c10d: Any = dist.distributed_c10d
_bindings: Any = torch._C._distributed_c10d
_asked_for = threading.local()
_reducer = threading.local()


def default_timeouts() -> set[Any]:
    """What torch gives a group for which the script names no timeout."""
    return {_c10d.default_pg_timeout, _c10d.default_pg_nccl_timeout}


def make_room_for(group_type: type) -> None:
    """Let every call of torch.distributed reach the groups of this class."""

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

    def batch_isend_irecv(stock: Any, p2p_op_list: Any) -> Any:
        """Older releases coalesce only for groups of torch's own class, and none ends a batch after an error."""
        group: Any = getattr(p2p_op_list[0], "group", object) if type(p2p_op_list) is list and p2p_op_list else object
        if not is_ours(group):
            return stock(p2p_op_list)
        return (group or _c10d.GroupMember.WORLD).as_one_batch(lambda: stock(p2p_op_list))

    _wrap("batch_isend_irecv", batch_isend_irecv)
    _wrap("monitored_barrier", monitored_barrier)
    _wrap("_get_split_source", split_source)
    _pass_complex_tensors(is_ours)
    _fit_ddp(is_ours)
    _route_operators(is_ours)
    if torch.__version__ < "2.13":
        _show_to_compiler(group_type)
    if hasattr(_c10d, "_maybe_attach_flight_recorder"):  # it needs a backend in C++
        _wrap("_maybe_attach_flight_recorder", lambda stock, pg, *rest: None if is_ours(pg) else stock(pg, *rest))


def substitute_backend(choose: Callable[[str], str], has_gpu: Callable[[], bool]) -> None:
    """Make each new group with the backend that `choose` gives for the one asked for, which torch goes on reporting."""

    def new_group(stock: Any, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(stock).bind(*args, **kwargs)
        asked = call.arguments["backend"]
        if not getattr(_asked_for, "is_binding", False):
            call.arguments["backend"] = choose(asked)
        if call.arguments["backend"] != asked and "gloo" in asked and "nccl" not in asked:
            call.arguments["device_id"] = None  # or it would connect NCCL at once, which gloo's users do not expect
        group, store = stock(*call.args, **call.kwargs)
        if call.arguments["backend"] != asked and group in _c10d._world.pg_map:
            _c10d._world.pg_map[group] = (asked, store)
            _c10d._world.pg_backend_config[group] = str(dist.BackendConfig(asked))
        return group, store

    def default_device(stock: Any, group: Any = None) -> Any:
        """Checkpoints put shards there. It is the CPU for a group that takes CPU tensors, which NCCL's would not."""
        config = _c10d._world.pg_backend_config.get(group or dist.group.WORLD, "")
        is_for_gpus = config.startswith("cuda:") and "," not in config
        return torch.device("cuda") if is_for_gpus and has_gpu() else stock(group)

    _wrap("_new_process_group_helper", new_group)
    _wrap("_get_pg_default_device", default_device)


@contextlib.contextmanager
def as_asked() -> Iterator[None]:
    """Groups that this thread makes in here get no substitute."""
    _asked_for.is_binding = True
    try:
        yield
    finally:
        _asked_for.is_binding = False


def announce_in_flight(work: Any) -> None:
    """Under `allow_inflight_collective_as_graph_input_ctx`, `wait_tensor` waits for plain async calls too."""
    if _bindings._allow_inflight_collective_as_graph_input():
        for tensor in work.result():
            _bindings._register_work(tensor, work)


def before_ddp_waits(wait: Callable[[], None]) -> None:
    """In a backward, run `wait` ahead of DDP's own wait for its buckets."""
    if getattr(_reducer, "waits_at_once", False):
        wait()
    else:
        after_backward(wait)


def _wrap(name: str, wrapper: Callable[..., Any], owner: Any = _c10d) -> None:
    """Put `wrapper(stock, ...)` in the place of one of torch's functions or methods."""
    stock = getattr(owner, name)
    wrapped = functools.wraps(stock)(lambda *args, **kwargs: wrapper(stock, *args, **kwargs))
    setattr(owner, name, wrapped)
    if getattr(dist, name, None) is stock:
        setattr(dist, name, wrapped)


def _fit_ddp(is_ours: Callable[[Any], bool]) -> None:
    """The places where DDP's C++ takes a Work or its future to be written in C++ too."""
    held: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def hold_work(stock: Any, reducer: Any, work: Any, *rest: Any) -> None:
        """Under Join, the reducer keeps only the C++ half of a Work, whose `wait` alone would never return."""
        held[reducer] = work
        stock(reducer, work, *rest)

    def register_hook(stock: Any, ddp: Any, comm_hook_type: Any) -> Any:
        """The C++ hook for float16 cannot read a Python future. Its twin in Python gives the same bits."""
        if is_ours(ddp.process_group) and comm_hook_type == _bindings.BuiltinCommHookType.FP16_COMPRESS:
            return ddp.register_comm_hook(ddp.process_group, fp16_compress_hook)
        return stock(ddp, comm_hook_type)

    def reduce_all(stock: Any, reducer: Any) -> None:
        """A static graph's first backward starts every bucket and waits for them in one callback."""
        _reducer.waits_at_once = True
        try:
            stock(reducer)
        finally:
            _reducer.waits_at_once = False

    _wrap("_delay_all_reduce", reduce_all, _bindings.Reducer)
    _wrap("_set_forward_pass_work_handle", hold_work, _bindings.Reducer)
    _wrap("_register_builtin_comm_hook", register_hook, DistributedDataParallel)


def _route_operators(is_ours: Callable[[Any], bool]) -> None:
    """The functional operators of compiled code whose C++ kernels cannot reach a group in Python."""

    def all_gather_out(group: Any, input: torch.Tensor, size: int, *, out: torch.Tensor) -> torch.Tensor:
        _bindings._register_work(out, group.allgather(out, input))
        return out

    def batch_p2p(group: Any, kinds: list[str], peers: list[int], tags: list[int], tensors: Any) -> list[torch.Tensor]:
        batch = [
            dist.P2POp(getattr(dist, kind), tensor, group=group, tag=tag, group_peer=peer)
            for kind, peer, tag, tensor in zip(kinds, peers, tags, tensors, strict=True)
        ]
        results = [each.tensor if each.op is dist.irecv else each.tensor.new_empty(0) for each in batch]
        works = itertools.cycle(dist.batch_isend_irecv(batch))  # a coalesced batch has only one
        for result in results:
            _bindings._register_work(result, next(works))
        return results

    def route(operator: Any, ours: Callable[..., Any]) -> None:
        def kernel(*args: Any, **kwargs: Any) -> Any:
            group = _bindings._resolve_process_group(args[-1]) if isinstance(args[-1], str) else args[-1]
            if is_ours(group):
                return ours(group, *args[:-1], **kwargs)
            return operator._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)

        torch.library.register_kernel(operator, ("cpu", "cuda"), kernel)

    operators = torch.ops._c10d_functional
    if torch.__version__ < "2.14":
        route(operators.all_gather_into_tensor_out.default, all_gather_out)
    if hasattr(operators, "batch_p2p_ops"):
        route(operators.batch_p2p_ops.default, batch_p2p)


def _show_to_compiler(group_type: type) -> None:
    """Older compilers know a process group by its exact class, and break the graph at any other."""
    variables = importlib.import_module("torch._dynamo.variables.distributed")
    if variable := getattr(variables, "ProcessGroupVariable", None):
        _wrap("is_process_group", lambda stock, value: type(value) is group_type or stock(value), variable)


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
