"""The functions that attributes hold: telling whether one is another, and names by which a restart finds them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from dualplane.codec.names import find_loaded, name_of
from dualplane.elastic.items.extras.fields import DEPTH, SHORT, fields_of
from dualplane.elastic.items.references.containers import SCALARS, Category, category_of


def behaviour_of(value: Any) -> Any:
    """A function's code, whatever is wrapped around it, or another object's class."""
    if category_of(type(value)) is not Category.FUNCTION:
        return type(value)
    inner = inspect.unwrap(value)
    if isinstance(inner, functools.partial | MethodType):
        return behaviour_of(inner.func if isinstance(inner, functools.partial) else inner.__func__)
    return getattr(inner, "__code__", None) or getattr(inner, "__qualname__", type(inner))


def functions_in(holder: Any, depth: int = DEPTH) -> list[Any]:
    """The code of the functions that an object holds, with the numbers and strings that they are bound to."""
    found: list[Any] = []
    for value in fields_of(holder).values() if depth else ():
        category = category_of(type(value))
        if category is Category.FUNCTION:
            bound = [cell.cell_contents for cell in getattr(value, "__closure__", None) or ()]
            if isinstance(value, functools.partial):
                bound = [*value.args, *value.keywords.values()]
            found.append((behaviour_of(value), [one for one in bound if type(one) in SCALARS]))
        elif isinstance(value, nn.Module | torch.optim.Optimizer):
            continue
        elif category is Category.STATEFUL or (isinstance(value, list | tuple) and len(value) <= SHORT):
            found += functions_in(value, depth - 1)
    return found


def name_function(owner: Any, function: Any, declared: Mapping[str, Any]) -> str | None:
    """A name by which `find_function` gives it again, in any process of the program."""
    if category_of(type(function)) is not Category.FUNCTION:
        return None
    names = [name for name, one in declared.items() if one is function]
    if isinstance(function, MethodType):
        names.append(f".{function.__name__}")
    elif hasattr(function, "__qualname__"):
        names += [name_of(function), torch.overrides.resolve_name(function) or ""]
    return next((name for name in names if find_function(owner, name, declared) == function), None)


def find_function(owner: Any, name: str, declared: Mapping[str, Any]) -> Any:
    """A declared function, a method of the owner, a function of the script or of the owner's file, or a torch op.

    A checkpoint can name no other, so that loading one never reaches code that the program does not use.
    """
    if name in declared:
        return declared[name]
    if name.startswith("."):
        method = getattr(type(owner), name[1:], None)
        return MethodType(method, owner) if isinstance(method, FunctionType) else None
    if name.partition(":")[0] in ("__main__", type(owner).__module__):
        found = find_loaded(name, FunctionType)
        return found if found is not None and name_of(found) == name else None
    return _torch_ops().get(name)


@functools.cache
def _torch_ops() -> dict[str | None, Any]:
    spaces = torch.overrides.get_overridable_functions()
    return {torch.overrides.resolve_name(op): op for space in (torch, nn.functional) for op in spaces[space]}
