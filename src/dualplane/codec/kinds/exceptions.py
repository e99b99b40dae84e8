"""Exceptions: their class, arguments and attributes. The traceback, the cause and the context stay behind."""

from __future__ import annotations

from typing import Any

from dualplane.codec.errors import Unsendable
from dualplane.codec.kinds.kind import Kind, Parts
from dualplane.codec.kinds.objects import get_attributes, is_native, set_attributes

_MEMBERS = {ImportError: ("name", "path"), AttributeError: ("name",), NameError: ("name",)}  # not made from `args`


def _builtin_base(cls: Any) -> Any:
    """The built-in exception that lays out the instances of `cls`. Its constructor runs, and no subclass's."""
    while cls.__module__ != "builtins":
        if is_native(cls):
            raise Unsendable(f"it derives from {cls.__qualname__}, whose state is not in attributes")
        cls = cls.__base__
    return cls


def _members(base: type) -> tuple[str, ...]:
    return next((names for cls, names in _MEMBERS.items() if issubclass(base, cls)), ())


def _open(error: BaseException) -> Parts:
    base = _builtin_base(type(error))
    arguments = base.__reduce__(error)[1]  # An OSError's include its file names, unlike its `args`.
    members = [getattr(base, name).__get__(error) for name in _members(base)]
    return [list(arguments), members, get_attributes(error)], None


def _build(cls: type, _children: None, arguments: list[Any], members: list[Any], attributes: dict[str, Any]) -> Any:
    base = _builtin_base(cls)
    error = base.__new__(cls, *arguments)
    base.__init__(error, *arguments)
    for name, member in zip(_members(base), members, strict=True):
        getattr(base, name).__set__(error, member)
    return set_attributes(error, attributes)


KINDS = (Kind(45, _open, _build, (list, list, dict), accepts=lambda cls: BaseException in cls.__mro__, format=2),)
