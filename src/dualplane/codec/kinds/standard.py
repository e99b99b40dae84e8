"""Values from Python's standard library that hold no places."""

from __future__ import annotations

import datetime as dt
import decimal
import enum
import functools
import importlib.util
import pathlib
import uuid
import zoneinfo
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from dualplane.codec.errors import Unsendable
from dualplane.codec.kinds.kind import Kind, NoneType, Parts, atom

_PATHS = {
    cls.__name__: cls
    for cls in (pathlib.PosixPath, pathlib.WindowsPath, pathlib.PurePosixPath, pathlib.PureWindowsPath)
}
_DATE = ("year", "month", "day")
_TIME = ("hour", "minute", "second", "microsecond")


def _take_int(number: int) -> list[bytes]:
    return [number.to_bytes(number.bit_length() // 8 + 1, "little", signed=True)]


def _make_datetime(fold: int, zone: dt.tzinfo | None, *numbers: Any) -> dt.datetime:
    return dt.datetime(*numbers).replace(tzinfo=zone, fold=fold)


def _take_timezone(zone: Any) -> list[Any]:
    offset, *name = zone.__getinitargs__()
    return [offset, name[0] if name else None]


def _make_timezone(offset: dt.timedelta, name: str | None) -> dt.timezone:
    return dt.timezone(offset) if name is None else dt.timezone(offset, name)


def _take_zone_key(zone: zoneinfo.ZoneInfo) -> list[str]:
    if zone.key is None:
        raise Unsendable("it is a ZoneInfo that was read from a file and has no key")
    return [zone.key]


@functools.lru_cache(maxsize=64)
def _make_zone(key: str) -> zoneinfo.ZoneInfo:
    """zoneinfo imports packages in its search for a key that it cannot find, so it is only asked for real ones."""
    package = importlib.util.find_spec("tzdata")
    bundled = [f"{folder}/zoneinfo" for folder in package.submodule_search_locations or ()] if package else []
    if not any(pathlib.Path(folder, key).is_file() for folder in (*zoneinfo.TZPATH, *bundled)):
        raise ValueError(f"this host has no time zone {key!r:.60}")
    return zoneinfo.ZoneInfo(key)


def _take_set(members: set[Any] | frozenset[Any]) -> list[list[Any]]:
    """The members, in an order that does not depend on the process's hash seed."""
    return [sorted(members) if set(map(type, members)) in ({int}, {str}) else sorted(members, key=_rank_of)]


def _rank_of(member: Any) -> str:
    if isinstance(member, frozenset):
        return f"{{{sorted(map(_rank_of, member))}}}"
    if isinstance(member, tuple):
        return str(list(map(_rank_of, member)))
    return hex(member) if type(member) is int else repr(member)


def _set_maker(cls: type[set[Any]] | type[frozenset[Any]]) -> Callable[[list[Any]], Any]:
    def make(members: list[Any]) -> Any:
        made = cls(members)
        if len(made) != len(members):
            raise ValueError("members of a set that differed on the sender are equal here")
        return made

    return make


def _open_enum(member: enum.Enum) -> Parts:
    if type(member).__members__.get(member.name) is member:
        return [member.name], None
    if isinstance(member, enum.Flag):
        return [member.value], None
    raise Unsendable(f"it is not one of the members that {type(member).__qualname__} declares")


def _build_enum(cls: type[enum.Enum], _children: None, name_or_bits: str | int) -> enum.Enum:
    if isinstance(name_or_bits, int) and issubclass(cls, enum.Flag):
        return cls(name_or_bits)
    if name_or_bits not in cls.__members__:
        raise ValueError(f"it has no member {name_or_bits!r:.60} here")
    return cls.__members__[str(name_or_bits)]


KINDS = (
    atom(20, int, (bytes,), _take_int, lambda data: int.from_bytes(data, "little", signed=True)),
    atom(21, complex, (float, float), attrgetter("real", "imag"), complex),
    atom(22, set, (list,), _take_set, _set_maker(set)),
    atom(23, frozenset, (list,), _take_set, _set_maker(frozenset)),
    atom(24, range, (int,) * 3, attrgetter("start", "stop", "step"), range),
    atom(25, slice, (object,) * 3, attrgetter("start", "stop", "step"), slice),
    atom(26, (*_PATHS.values(),), (str, str), lambda p: [type(p).__name__, str(p)], lambda cls, p: _PATHS[cls](p)),
    atom(27, dt.datetime, (int, object, *(int,) * 7), attrgetter("fold", "tzinfo", *_DATE, *_TIME), _make_datetime),
    atom(28, dt.date, (int,) * 3, attrgetter(*_DATE), dt.date),
    atom(29, dt.timedelta, (int,) * 3, attrgetter("days", "seconds", "microseconds"), dt.timedelta),
    atom(30, dt.timezone, (dt.timedelta, (str, NoneType)), _take_timezone, _make_timezone),
    atom(31, zoneinfo.ZoneInfo, (str,), _take_zone_key, _make_zone),
    atom(32, decimal.Decimal, (str,), lambda number: [str(number)], decimal.Decimal),
    atom(33, uuid.UUID, (bytes,), lambda value: [value.bytes], lambda data: uuid.UUID(bytes=data)),
    Kind(34, _open_enum, _build_enum, ((str, int),), accepts=lambda cls: enum.Enum in cls.__mro__),
)
