"""The autograd engine: which backward is running, its nodes, and hooks into it."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import Node

from dualplane._torch.compiler import not_compiled

backward_id: Callable[[], int] = torch._C._current_graph_task_id  # a reentrant backward has its own; -1 outside any
will_run: Callable[[Node], bool] = torch._C._will_engine_execute_node  # in the current backward
is_under_transform: Callable[[torch.Tensor], bool] = torch._C._functorch.is_functorch_wrapped_tensor
is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled
PROFILER_FLAG = "_is_profiler_enabled"  # of `torch.autograd.profiler`: true if any thread profiles, and quicker to read


def unrecorded(call: Callable[..., Any], *args: Any) -> Any:
    """Hide a call from the profiler. A Work of gloo's that ends after the profiler has would write to freed memory."""
    if not is_profiling():
        return call(*args)
    torch._C._autograd._enable_record_function(False)
    try:
        return call(*args)
    finally:
        torch._C._autograd._enable_record_function(True)


def accumulates_all_gradients() -> bool:
    """Whether the current backward is neither `autograd.grad` nor limited to some `inputs`."""
    return bool(torch.autograd.Variable._execution_engine.is_checkpoint_valid())


def after_this_node(callback: Callable[[], None]) -> None:
    """Run `callback` once, when the running node of a backward and all of its hooks are done."""

    @not_compiled
    def once(*_: object) -> None:
        handle.remove()
        callback()

    handle = torch._C._current_autograd_node().register_hook(once)


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` at the end of the outermost backward."""
    torch.autograd.Variable._execution_engine.queue_callback(functools.partial(_end_of_backward, callback))


@not_compiled
def _end_of_backward(callback: Callable[[], None]) -> None:
    if torch._C._current_autograd_node() is None:
        callback()
    else:  # this backward was reentrant, and that is the node that started it
        after_this_node(functools.partial(after_backward, callback))


def accumulator(parameter: torch.Tensor) -> Node:
    """The node that adds to the parameter's gradient. It stays the same one only while somebody holds it."""
    with torch.enable_grad():
        return torch.autograd.graph.get_gradient_edge(parameter).node


def gradient_hooks(parameter: Any) -> dict[Any, Any]:
    """The table of `register_post_accumulate_grad_hook`, which itself refuses a frozen or a lazy parameter.

    Hooks on the accumulator would not do: a cast or a move of the parameter replaces that node.
    """
    hooks: dict[Any, Any] | None = parameter._post_accumulate_grad_hooks
    hooks = collections.OrderedDict() if hooks is None else hooks
    parameter._post_accumulate_grad_hooks = hooks  # also if it has them, since `swap_tensors` disconnects them
    return hooks


def steps_in_backward(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, "_in_backward_optimizers")


def nodes_behind(output: object) -> list[Node]:
    """The autograd nodes of the tensors in a forward's lists, tuples, dicts and dataclasses.

    A view's base counts too, since a write in place takes the view's own node out of the graph.
    """
    if type(output) is torch.Tensor and output._base is None:
        return [] if (own := output.grad_fn) is None else [own]
    tensors = [each for each in torch.nn.parallel.distributed._find_tensors(output) if each.grad_fn is not None]
    bases = [each._base for each in tensors if each._base is not None]
    return [node for each in (*tensors, *bases) if (node := each.grad_fn) is not None]
