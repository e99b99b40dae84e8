"""Values from Python's standard library that are leaves."""

import datetime as dt
import decimal
import enum
import functools
import importlib.util
import pathlib
import uuid
import zoneinfo
from operator import attrgetter
from typing import Any

from dualplane.codec.errors import Unsendable
from dualplane.codec.kinds.kind import Kind, NoneType, Parts, leaf, subclasses
from dualplane.codec.kinds.objects import get_attributes, is_native, set_attributes
from dualplane.codec.kinds.repeats import TOO_REPETITIVE, Repeats

_PATHS = {name: getattr(pathlib, name) for name in ("PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath")}
_DATE = ("year", "month", "day")
_TIME = ("hour", "minute", "second", "microsecond")
_ERROR_MEMBERS = {ImportError: ("name", "path"), AttributeError: ("name",), NameError: ("name",)}  # not in `args`


def _encode_int(number: int) -> list[bytes]:
    return [number.to_bytes(number.bit_length() // 8 + 1, "little", signed=True)]


def _decode_datetime(fold: int, zone: dt.tzinfo | None, *numbers: Any) -> dt.datetime:
    return dt.datetime(*numbers).replace(tzinfo=zone, fold=fold)


def _encode_timezone(zone: Any) -> list[Any]:
    offset, *name = zone.__getinitargs__()
    return [offset, name[0] if name else None]


def _decode_timezone(offset: dt.timedelta, name: str | None) -> dt.timezone:
    return dt.timezone(offset) if name is None else dt.timezone(offset, name)


def _encode_zone_key(zone: zoneinfo.ZoneInfo) -> list[str]:
    if zone.key is None:
        raise Unsendable("it is a ZoneInfo that was read from a file and has no key")
    return [zone.key]


@functools.lru_cache(maxsize=64)
def _decode_zone(key: str) -> zoneinfo.ZoneInfo:
    """zoneinfo imports packages in its search for a key that it cannot find, so it is only asked for real ones."""
    package = importlib.util.find_spec("tzdata")
    bundled = [f"{directory}/zoneinfo" for directory in package.submodule_search_locations or ()] if package else []
    if not any(pathlib.Path(directory, key).is_file() for directory in (*zoneinfo.TZPATH, *bundled)):
        raise ValueError(f"this host has no time zone {key!r:.60}")
    return zoneinfo.ZoneInfo(key)


def _encode_set(members: set[Any] | frozenset[Any]) -> list[list[Any]]:
    """The members, in an order that does not depend on the process's hash seed."""
    is_ordered = set(map(type, members)) in ({int}, {str})
    if is_ordered or not Repeats(printing=True).are_excessive(members):
        return [sorted(members, key=None if is_ordered else _sort_key)]
    if Repeats(printing=False).are_excessive(members):
        raise Unsendable(TOO_REPETITIVE, "Send a list.")
    return [list(members)]


def _sort_key(member: Any) -> str:
    if isinstance(member, frozenset):
        return f"{{{sorted(map(_sort_key, member))}}}"
    if isinstance(member, tuple):
        return str(list(map(_sort_key, member)))
    return hex(member) if type(member) is int else repr(member)


def _decode_set(cls: type[set[Any] | frozenset[Any]], members: list[Any]) -> Any:
    made = cls(members)
    if len(made) != len(members):
        raise ValueError("members of a set that differed on the sender are equal here")
    return made


def _flatten_enum(member: enum.Enum) -> Parts:
    if type(member).__members__.get(member.name) is member:
        return [member.name], None
    if isinstance(member, enum.Flag):
        return [member.value], None
    raise Unsendable(f"it is not one of the members that {type(member).__qualname__} declares")


def _unflatten_enum(cls: type[enum.Enum], _children: None, name_or_bits: str | int) -> enum.Enum:
    if isinstance(name_or_bits, int) and issubclass(cls, enum.Flag):
        return cls(name_or_bits)
    if name_or_bits not in cls.__members__:
        raise ValueError(f"it has no member {name_or_bits!r:.60} here")
    return cls.__members__[str(name_or_bits)]


def _builtin_base(cls: Any) -> Any:
    """The built-in exception that lays out the instances of `cls`. Its constructor runs, and no subclass's."""
    while cls.__module__ != "builtins":
        if is_native(cls):
            raise Unsendable(f"it derives from {cls.__qualname__}, whose state is not in attributes")
        cls = cls.__base__
    return cls


def _error_members(base: type) -> tuple[str, ...]:
    return next((names for cls, names in _ERROR_MEMBERS.items() if issubclass(base, cls)), ())


def _flatten_error(error: BaseException) -> Parts:
    """Its arguments and attributes. The traceback, the cause and the context stay behind."""
    base = _builtin_base(type(error))
    arguments = base.__reduce__(error)[1]  # An OSError's include its file names, unlike its `args`.
    members = [getattr(base, name).__get__(error) for name in _error_members(base)]
    return [list(arguments), members, get_attributes(error)], None


def _unflatten_error(cls: type, _children: None, arguments: list[Any], members: list[Any], attributes: Any) -> Any:
    base = _builtin_base(cls)
    error = base.__new__(cls, *arguments)
    base.__init__(error, *arguments)
    for name, member in zip(_error_members(base), members, strict=True):
        getattr(base, name).__set__(error, member)
    return set_attributes(error, attributes)


KINDS = (
    leaf(20, int, (bytes,), _encode_int, lambda data: int.from_bytes(data, "little", signed=True)),
    leaf(21, complex, (float, float), attrgetter("real", "imag")),
    leaf(22, set, (list,), _encode_set, functools.partial(_decode_set, set)),
    leaf(23, frozenset, (list,), _encode_set, functools.partial(_decode_set, frozenset)),
    leaf(24, range, (int,) * 3, attrgetter("start", "stop", "step")),
    leaf(25, slice, (object,) * 3, attrgetter("start", "stop", "step"), unread=(0, 1, 2)),
    leaf(26, (*_PATHS.values(),), (str, str), lambda p: [type(p).__name__, str(p)], lambda cls, p: _PATHS[cls](p)),
    leaf(27, dt.datetime, (int, object, *(int,) * 7), attrgetter("fold", "tzinfo", *_DATE, *_TIME), _decode_datetime),
    leaf(28, dt.date, (int,) * 3, attrgetter(*_DATE)),
    leaf(29, dt.timedelta, (int,) * 3, attrgetter("days", "seconds", "microseconds")),
    leaf(30, dt.timezone, (dt.timedelta, (str, NoneType)), _encode_timezone, _decode_timezone),
    leaf(31, zoneinfo.ZoneInfo, (str,), _encode_zone_key, _decode_zone),
    leaf(32, decimal.Decimal, (str,), lambda number: [str(number)]),
    leaf(33, uuid.UUID, (bytes,), lambda value: [value.bytes], lambda data: uuid.UUID(bytes=data)),
    Kind(34, _flatten_enum, _unflatten_enum, ((str, int),), accepts=subclasses(enum.Enum)),
    Kind(45, _flatten_error, _unflatten_error, (list, list, dict), accepts=subclasses(BaseException), unread=(0, 1, 2)),
)
