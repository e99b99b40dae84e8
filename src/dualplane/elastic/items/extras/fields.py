"""The fields of modules, optimizers and the small objects in them."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Collection
from types import MemberDescriptorType
from typing import Any

from torch import nn

from dualplane import _torch
from dualplane.codec.kinds import kind_of, objects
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
    return not (is_constant or is_shared) and all(
        _is_inert(one, depth) for one in objects.get_attributes(value).values()
    )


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
