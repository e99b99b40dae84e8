"""Keeping `torch.compile` out of dualplane's code, and seeing through its wrappers."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

_F = TypeVar("_F", bound=Callable[..., Any])
LAZY_MODULES = ("torch._dynamo",)  # torch imports these, for seconds, when the first optimizer is made


def not_compiled(function: _F) -> _F:
    """Make a call of `function` a graph break under `torch.compile`, and keep the compiler out of all that it calls.

    Unlike `torch.compiler.disable`, this neither wraps the function nor imports the compiler, so a call costs no more.
    Asking `is_dynamo_compiling()` would not do: it is false in a frame that the compiler has passed over, although the
    compiler still takes up the frames below. The mark is on the code object, so apply it before any other decorator,
    and not to a generator, whose mark the compiler overwrites.
    """
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))  # this frame, and below
    vars(function)["_torchdynamo_disable"] = True  # or a caller that is being traced would inline it
    return function


def in_compiled_backward() -> bool:
    """Compiled autograd runs a backward's hooks, but drops the callbacks that they queue for its end."""
    return bool(getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "in_compiled_autograd_region", False))


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The module inside a `torch.compile` wrapper, or the module itself."""
    return cast(torch.nn.Module, module._orig_mod) if type(module).__name__ == "OptimizedModule" else module
