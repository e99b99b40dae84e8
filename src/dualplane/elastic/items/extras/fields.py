"""Looking into modules, optimizers and the small objects in them: their fields, and the functions in those."""

import ast
import contextlib
import functools
import inspect
from collections.abc import Collection, Mapping
from types import FunctionType, MemberDescriptorType, MethodType
from typing import Any

import torch
from torch import nn

from dualplane import _torch
from dualplane.codec.kinds import kind_of, objects
from dualplane.codec.names import find_loaded, name_of
from dualplane.elastic.items.references.containers import SCALARS, Category, category_of

DEPTH = 4  # How far inside an attribute objects are looked for,
SHORT = 256  # and in containers of up to how many items.
_BUFFER = " (buffer)"  # Ends the name of a buffer that is in no state dict.


def fields_of(owner: Any, buffers: Collection[str] = ()) -> dict[str, Any]:
    """Its attributes, and its items by names such as `['lr']`. Of a module's persistent buffers, only these."""
    fields = dict(getattr(owner, "__dict__", ()))
    if isinstance(owner, nn.Module):
        fields.update({name + _BUFFER: buffer for name, buffer in _torch.other_buffers(owner).items()})
        for name in buffers:
            fields[name + _BUFFER] = getattr(owner, name, None)
    elif isinstance(owner, dict | list | tuple):
        fields.update(_items_of(owner))
    elif hasattr(type(owner), "__slots__"):
        fields.update(objects.get_attributes(owner))
    return fields


def stateful_attributes(holder: Any, skip: Collection[str] = ()) -> dict[str, Any]:
    """The objects with a state dict among an object's attributes and in their short lists and dicts, by path."""
    found = {}
    for name, attribute in getattr(holder, "__dict__", {}).items():
        if name not in skip and type(attribute) not in SCALARS:
            found[f".{name}"] = attribute
            if is_short(attribute):
                found |= _items_of(attribute, f".{name}")
    return {path: one for path, one in found.items() if category_of(type(one)) is Category.STATEFUL}


def is_short(value: Any) -> bool:
    return isinstance(value, dict | list | tuple) and len(value) <= SHORT


def set_field(owner: Any, name: str, value: Any) -> None:
    if name.endswith(_BUFFER):
        name = name.removesuffix(_BUFFER)
        owner.register_buffer(name, value, persistent=name in _torch.persistent_buffers({"": owner}))
    elif name.startswith("["):
        owner[ast.literal_eval(name[1:-1])] = value
    elif isinstance(getattr(type(owner), name, None), MemberDescriptorType):
        object.__setattr__(owner, name, value)
    else:
        vars(owner)[name] = value


def delete_field(owner: Any, name: str) -> None:
    with contextlib.suppress(AttributeError, KeyError):
        if name.startswith("["):
            del owner[ast.literal_eval(name[1:-1])]
        else:
            delattr(owner, name.removesuffix(_BUFFER))


def is_struct(value: Any, depth: int = DEPTH) -> bool:
    """Whether it is an object that holds only values, functions and its like, as running statistics or settings do.

    One with a hash of its own is a constant, in which only a cached hash would change. One whose class holds its
    fields is the whole process's.
    """
    cls = type(value)
    if category_of(cls) not in (Category.INSTANCE, Category.MUTABLE) or not objects.is_only_attributes(cls):
        return False
    namespaces = [vars(base) for base in cls.__mro__[:-1]]
    is_constant = any(names.get("__hash__") is not None for names in namespaces)
    is_shared = cls.__dictoffset__ and any(one is vars(value) for names in namespaces for one in names.values())
    if is_constant or is_shared:
        return False
    return all(_is_inert(one, depth) for one in objects.get_attributes(value).values())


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


def _items_of(container: Any, prefix: str = "") -> dict[str, Any]:
    items = dict.items(container) if isinstance(container, dict) else enumerate(container)
    return {f"{prefix}[{key!r}]": one for key, one in items if type(key) in (str, int)}


def _is_inert(value: Any, depth: int) -> bool:
    if type(value) in SCALARS:
        return True
    if isinstance(value, dict | list | tuple):
        children = value.values() if isinstance(value, dict) else value
        return len(value) > SHORT or (depth > 0 and all(_is_inert(one, depth - 1) for one in children))
    category = category_of(type(value))
    if category is Category.INSTANCE:
        return depth > 0 and is_struct(value, depth - 1)
    return category is Category.FUNCTION or (category is not Category.STATEFUL and kind_of(type(value)) is not None)
