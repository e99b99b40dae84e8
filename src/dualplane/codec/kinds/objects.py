"""Instances that are no more than their attributes. Their constructors and validators do not run again."""

import functools
from collections import OrderedDict, UserDict
from inspect import isdatadescriptor
from types import BuiltinFunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple

from dualplane.codec.errors import Unsendable
from dualplane.codec.kinds.defaults import Default, defaults_of, is_attrs, is_dataclass, pydantic_defaults
from dualplane.codec.kinds.kind import CONTENT, Kind, NoneType, Parts, subclasses

# Besides dataclasses, these classes and their subclasses keep all of their state in attributes.
_RECORDS = ("argparse:Namespace", "collections:UserDict", "types:SimpleNamespace")
_PYDANTIC = "pydantic.main:BaseModel"
_CACHED_HASH = "_attrs_cached_hash"  # Strings hash otherwise in another process.
_ANNOTATION = "__orig_class__"  # `Box[int]`, which typing leaves on `Box[int](...)`
SPECIAL_KEYS = frozenset({CONTENT, _CACHED_HASH, _ANNOTATION})
_HEAP_TYPE = 1 << 9


class _ClassInfo(NamedTuple):
    """The places in which the instances of a class keep their state."""

    base: Any  # the builtin type that allocates them
    slots: dict[str, Any]  # descriptors by name
    fields: dict[str, Default]  # the attributes without which an instance would be broken
    hidden: type | None  # a base class written in C, whose state cannot be seen


@functools.lru_cache(maxsize=1024)
def _class_info(cls: type) -> _ClassInfo:
    base = next(base for base in (OrderedDict, dict, list, tuple, SimpleNamespace, object) if base in cls.__mro__)
    own = [parent for parent in cls.__mro__ if parent not in base.__mro__]
    slots = {
        name: member
        for parent in reversed(own)
        for name, member in vars(parent).items()
        if type(member) is MemberDescriptorType and "__slots__" in vars(parent)
    }
    inherited = {name for parent in own for name in vars(parent)} - slots.keys()
    return _ClassInfo(base, slots, defaults_of(cls, inherited), next(filter(is_native, own), None))


def is_native(cls: type) -> bool:
    """Whether `cls` is written in C, and may have state of its own."""
    return not cls.__flags__ & _HEAP_TYPE or type(vars(cls).get("__new__")) is BuiltinFunctionType


def _instance_dict(value: object) -> dict[str, Any]:
    return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]


def is_only_attributes(cls: type) -> bool:
    """Whether instances have attributes, and no base class that is written in C hides any other state."""
    info = _class_info(cls)
    return info.hidden is None and bool(cls.__dictoffset__ or info.slots)


def get_attributes(value: object) -> dict[str, Any]:
    """Everything in the `__dict__` and the slots of `value`."""
    cls: type = type(value)
    attributes = dict(_instance_dict(value)) if cls.__dictoffset__ else {}
    attributes.pop(_ANNOTATION, None)
    for name, slot in _class_info(cls).slots.items():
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
    info = _class_info(cls)
    for name, attribute in attributes.items():
        if name in info.slots:
            info.slots[name].__set__(value, attribute)
        else:
            _instance_dict(value)[name] = attribute
    for name, default in info.fields.items():
        if name not in attributes:
            if default is None:
                raise ValueError(f"the sender's class lacks the field {name!r}. Give that field a default")
            object.__setattr__(value, name, default(value))
    return value


def allocate(cls: type) -> Any:
    """An instance with no attributes and no items."""
    return _class_info(cls).base.__new__(cls)


def _flatten_object(value: Any) -> Parts:
    """The attributes as children, beside the items of an object that is also a container.

    Two sorts of a container's attributes are fields instead: its bookkeeping (private or None, such as a state dict's
    `_metadata`), and the names of those that merely mirror an item (as in Hugging Face's `ModelOutput`).
    """
    cls: type = type(value)
    info = _class_info(cls)
    if info.hidden is not None:
        raise Unsendable(f"it derives from {info.hidden.__qualname__}, whose state is not in attributes")
    attributes = get_attributes(value)
    if CONTENT in attributes:
        raise Unsendable("it has an attribute with an empty name")
    content: Any
    if info.base in (OrderedDict, dict):
        content = dict(info.base.items(value))
    elif info.base in (list, tuple):
        content = list(info.base.__iter__(value))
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


def _unflatten_object(cls: type, attributes: dict[str, Any], bookkeeping: dict[str, Any], mirrored: list[str]) -> Any:
    """The inverse of `_flatten_object`."""
    info = _class_info(cls)
    if info.hidden is not None:
        raise ValueError(f"it derives from {info.hidden.__qualname__} here")
    content = attributes.pop(CONTENT, None)
    value = tuple.__new__(cls, list.copy(content)) if info.base is tuple else info.base.__new__(cls)
    if info.base in (OrderedDict, dict):
        for key, item in dict.items(content):
            info.base.__setitem__(value, key, item)
    elif info.base is list:
        list.extend(value, list.copy(content))
    elif UserDict in cls.__mro__:
        attributes["data"] = content
    attributes.update(bookkeeping)
    for name in mirrored:
        attributes[name] = dict.__getitem__(content, name)
    return set_attributes(value, attributes)


def _is_namedtuple(cls: type) -> bool:
    return tuple in cls.__mro__ and any({"_fields", "_make"} <= vars(parent).keys() for parent in cls.__mro__)


def _flatten_namedtuple(value: Any) -> Parts:
    return [get_attributes(value)], dict(zip(type(value)._fields, tuple.__iter__(value), strict=True))


def _unflatten_namedtuple(cls: Any, items: dict[str, Any], attributes: dict[str, Any]) -> Any:
    whole = {**getattr(cls, "_field_defaults", {}), **items}
    if whole.keys() != set(cls._fields):
        raise ValueError(f"its fields are {cls._fields} here, and {tuple(items)} on the sender")
    return set_attributes(tuple.__new__(cls, [whole[name] for name in cls._fields]), attributes)


def _flatten_model(model: Any) -> Parts:
    attributes = get_attributes(model)
    extra = attributes.pop("__pydantic_extra__", None)
    private = attributes.pop("__pydantic_private__", None)
    fields = [set(attributes.pop("__pydantic_fields_set__")), None if private is None else list(private)]
    return fields, {**attributes, **(private or {}), **({} if extra is None else {CONTENT: extra})}


def _unflatten_model(cls: Any, attributes: dict[str, Any], fields_set: set[str], private: list[str] | None) -> Any:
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


def record(tag: int, **options: Any) -> Kind:
    """The kind of classes whose instances are no more than their attributes and items."""
    return Kind(tag, _flatten_object, _unflatten_object, (dict, list), dict, has_head=True, unread=(0,), **options)


def is_only_dict(kind: Kind, cls: type) -> bool:
    """Whether the children of an instance are its `__dict__`, as long as that has none of the `SPECIAL_KEYS`."""
    return _is_simple_record(kind, cls) and bool(cls.__dictoffset__) and not _class_info(cls).slots


def _is_simple_record(kind: Kind, cls: type) -> bool:
    if kind.flatten is not _flatten_object:
        return False
    info = _class_info(cls)
    return info.hidden is None and info.base in (object, SimpleNamespace) and UserDict not in cls.__mro__


@functools.lru_cache(maxsize=1024)
def direct_allocator(kind: Kind, cls: Any, keys: tuple[str, ...]) -> Any:
    """The `__new__` of a record with these keys, if a tuple of its children, or `object.__setattr__`, does the rest."""
    info = _class_info(cls)
    if not info.fields.keys() <= set(keys):
        return None
    if kind is NAMEDTUPLE:
        return tuple.__new__ if keys == cls._fields else None
    if not _is_simple_record(kind, cls) or not SPECIAL_KEYS.isdisjoint(keys):
        return None
    members = {name: member for parent in reversed(cls.__mro__) for name, member in vars(parent).items()}
    for key in keys:
        if members.get(key) is not info.slots[key] if key in info.slots else isdatadescriptor(members.get(key)):
            return None
    return info.base.__new__


NAMEDTUPLE = Kind(
    40, _flatten_namedtuple, _unflatten_namedtuple, (dict,), dict, accepts=_is_namedtuple, has_head=True, unread=(0,)
)
KINDS = (
    NAMEDTUPLE,
    record(41, accepts=is_dataclass),
    Kind(42, _flatten_model, _unflatten_model, (set, (list, NoneType)), dict, accepts=subclasses(_PYDANTIC)),
    record(43, accepts=subclasses(*_RECORDS)),
)
ATTRS = record(44, accepts=is_attrs)
