"""Instances that are no more than their attributes. Their constructors and validators do not run again."""

from __future__ import annotations

import functools
from collections import OrderedDict, UserDict
from types import BuiltinFunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple

from dualplane.codec.errors import Unsendable
from dualplane.codec.kinds.defaults import Default, defaults_of, is_attrs, is_dataclass, pydantic_defaults
from dualplane.codec.kinds.kind import CONTENT, Kind, NoneType, Parts
from dualplane.codec.names import inherits

# Besides dataclasses, these classes and their subclasses keep all of their state in attributes.
_RECORDS = ("argparse:Namespace", "collections:UserDict", "types:SimpleNamespace")
_PYDANTIC = "pydantic.main:BaseModel"
_CACHED_HASH = "_attrs_cached_hash"  # Strings hash otherwise in another process.
_HEAP_TYPE = 1 << 9


class _Layout(NamedTuple):
    """Where the instances of a class keep their state."""

    base: Any  # the builtin type that allocates them
    slots: dict[str, Any]  # descriptors by name
    fields: dict[str, Default]  # the attributes without which an instance would be broken
    hidden: type | None  # a base class written in C, whose state cannot be seen


@functools.lru_cache(maxsize=1024)
def _layout(cls: type) -> _Layout:
    base = next(base for base in (OrderedDict, dict, list, tuple, SimpleNamespace, object) if base in cls.__mro__)
    own = [parent for parent in cls.__mro__ if parent not in base.__mro__]
    slots = {
        name: member
        for parent in reversed(own)
        for name, member in vars(parent).items()
        if type(member) is MemberDescriptorType and "__slots__" in vars(parent)
    }
    inherited = {name for parent in own for name in vars(parent)} - slots.keys()
    return _Layout(base, slots, defaults_of(cls, inherited), next(filter(is_native, own), None))


def is_native(cls: type) -> bool:
    """Whether `cls` is written in C, and may have state of its own."""
    return not cls.__flags__ & _HEAP_TYPE or type(vars(cls).get("__new__")) is BuiltinFunctionType


def _instance_dict(value: object) -> dict[str, Any]:
    return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]


def is_only_attributes(cls: type) -> bool:
    """Whether instances have attributes, and no base class that is written in C hides any other state."""
    layout = _layout(cls)
    return layout.hidden is None and bool(cls.__dictoffset__ or layout.slots)


def get_attributes(value: object) -> dict[str, Any]:
    """Everything in the `__dict__` and the slots of `value`."""
    cls: type = type(value)
    attributes = dict(_instance_dict(value)) if cls.__dictoffset__ else {}
    attributes.pop("__orig_class__", None)  # the annotation `Box[int]`, which typing leaves on `Box[int](...)`
    for name, slot in _layout(cls).slots.items():
        try:
            attributes[name] = slot.__get__(value)
        except AttributeError:
            continue
    if _CACHED_HASH in attributes:
        attributes[_CACHED_HASH] = None
    return attributes


def set_attributes(value: Any, attributes: dict[str, Any]) -> Any:
    """The inverse of `get_attributes`, with defaults for the fields that the class has gained. Returns `value`."""
    cls: type = type(value)
    layout = _layout(cls)
    for name, attribute in attributes.items():
        if name in layout.slots:
            layout.slots[name].__set__(value, attribute)
        else:
            _instance_dict(value)[name] = attribute
    for name, default in layout.fields.items():
        if name not in attributes:
            if default is None:
                raise ValueError(f"the sender's class lacks the field {name!r}. Give that field a default")
            object.__setattr__(value, name, default(value))
    return value


def allocate(cls: type) -> Any:
    """An instance with no attributes and no items."""
    return _layout(cls).base.__new__(cls)


def open_object(value: Any) -> Parts:
    """The attributes as children, beside the items of an object that is also a container.

    Two sorts of a container's attributes are fields instead: its bookkeeping (private or None, such as a state dict's
    `_metadata`), and the names of those that merely mirror an item (as in Hugging Face's `ModelOutput`).
    """
    cls: type = type(value)
    layout = _layout(cls)
    if layout.hidden is not None:
        raise Unsendable(f"it derives from {layout.hidden.__qualname__}, whose state is not in attributes")
    attributes = get_attributes(value)
    if CONTENT in attributes:
        raise Unsendable("it has an attribute with an empty name")
    content: Any
    if layout.base in (OrderedDict, dict):
        content = dict(layout.base.items(value))
    elif layout.base in (list, tuple):
        content = list(layout.base.__iter__(value))
    elif UserDict in cls.__mro__:
        content = attributes.pop("data")
    else:
        return [{}, []], attributes
    items = content if type(content) is dict else {}
    mirrored = [name for name, attribute in attributes.items() if name in items and items[name] is attribute]
    for name in mirrored:
        del attributes[name]
    private = [name for name, attribute in attributes.items() if attribute is None or name.startswith("_")]
    return [{name: attributes.pop(name) for name in private}, mirrored], {CONTENT: content, **attributes}


def build_object(cls: type, attributes: dict[str, Any], bookkeeping: dict[str, Any], mirrored: list[str]) -> Any:
    """The inverse of `open_object`."""
    layout = _layout(cls)
    if layout.hidden is not None:
        raise ValueError(f"it derives from {layout.hidden.__qualname__} here")
    content = attributes.pop(CONTENT, None)
    value = tuple.__new__(cls, list.copy(content)) if layout.base is tuple else layout.base.__new__(cls)
    if layout.base in (OrderedDict, dict):
        for key, item in dict.items(content):
            layout.base.__setitem__(value, key, item)
    elif layout.base is list:
        list.extend(value, list.copy(content))
    elif UserDict in cls.__mro__:
        attributes["data"] = content
    attributes.update(bookkeeping)
    for name in mirrored:
        attributes[name] = dict.__getitem__(content, name)
    return set_attributes(value, attributes)


def _is_namedtuple(cls: type) -> bool:
    return tuple in cls.__mro__ and any({"_fields", "_make"} <= vars(parent).keys() for parent in cls.__mro__)


def _open_namedtuple(value: Any) -> Parts:
    return [get_attributes(value)], dict(zip(type(value)._fields, tuple.__iter__(value), strict=True))


def _build_namedtuple(cls: Any, items: dict[str, Any], attributes: dict[str, Any]) -> Any:
    whole = {**getattr(cls, "_field_defaults", {}), **items}
    if whole.keys() != set(cls._fields):
        raise ValueError(f"its fields are {cls._fields} here, and {tuple(items)} on the sender")
    return set_attributes(tuple.__new__(cls, [whole[name] for name in cls._fields]), attributes)


def _open_model(model: Any) -> Parts:
    attributes = get_attributes(model)
    extra = attributes.pop("__pydantic_extra__", None)
    private = attributes.pop("__pydantic_private__", None)
    fields = [set(attributes.pop("__pydantic_fields_set__")), None if private is None else list(private)]
    return fields, {**attributes, **(private or {}), **({} if extra is None else {CONTENT: extra})}


def _build_model(cls: Any, attributes: dict[str, Any], fields_set: set[str], private: list[str] | None) -> Any:
    gained = pydantic_defaults(cls, attributes)
    attributes.update(gained)
    if gained_private := [name for name in gained if name in cls.__private_attributes__]:
        private = [*(private or ()), *gained_private]
    state = {
        "__pydantic_fields_set__": set(fields_set),
        "__pydantic_extra__": attributes.pop(CONTENT, None),
        "__pydantic_private__": None if private is None else {name: attributes.pop(name) for name in private},
    }
    return set_attributes(object.__new__(cls), {**attributes, **state})


KINDS = (
    Kind(40, _open_namedtuple, _build_namedtuple, (dict,), dict, accepts=_is_namedtuple),
    Kind(41, open_object, build_object, (dict, list), dict, accepts=is_dataclass),
    Kind(42, _open_model, _build_model, (set, (list, NoneType)), dict, accepts=lambda cls: inherits(cls, _PYDANTIC)),
    Kind(43, open_object, build_object, (dict, list), dict, accepts=lambda cls: inherits(cls, *_RECORDS)),
)
ATTRS = Kind(44, open_object, build_object, (dict, list), dict, accepts=is_attrs, format=2)
