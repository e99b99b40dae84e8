"""Small plain values, whose skeleton is bare msgpack: one call makes it, and one reads it."""

from typing import Any

from dualplane.codec.errors import raise_damaged
from dualplane.codec.skeleton import PLAIN_BYTES, PLAIN_CONTAINERS, PLAIN_LEVELS, is_plain, pack, unpack

__all__ = ["pack_plain", "unpack_plain"]


def portable_pack_plain(value: Any, /) -> bytes | None:
    """The skeleton of a small value that is only scalars, lists and dicts, none of those shared. Else None."""
    level = [value]
    containers: list[Any] = []
    for _ in range(PLAIN_LEVELS):
        found = [item for item in level if type(item) is list or type(item) is dict]
        containers += found
        if len(containers) > PLAIN_CONTAINERS or sum(map(len, found)) > PLAIN_BYTES:
            return None
        level = [item for each in found for item in (each.values() if type(each) is dict else each)]
    if len(set(map(id, containers))) < len(containers) or not is_plain((value,), PLAIN_LEVELS, PLAIN_BYTES):
        return None
    packed = pack(value)
    return packed if len(packed) <= PLAIN_BYTES else None


def portable_unpack_plain(skeleton: bytes, /) -> Any:
    """The value of a bare skeleton. Raises DecodeError."""
    try:
        return unpack(skeleton)
    except Exception as error:
        raise_damaged(error)


try:
    from dualplane._native.decoder import unpack_plain
    from dualplane._native.encoder import pack_plain
except ImportError:
    pack_plain = portable_pack_plain
    unpack_plain = portable_unpack_plain
