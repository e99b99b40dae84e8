"""The bytes of a skeleton. docs/values.md describes the format, which checkpoints keep for ever.

A plain value is bare msgpack. Any other is a header, a table of specs, and a tree of items. An item is a msgpack
scalar or a node: `[TENSOR, index]`, `[PLAIN, list or dict]`, `[POOLED, form, offset]` or
`[tag, class name, fields, keys, children, serial]`.
"""

import functools
import struct
from collections.abc import Iterable
from typing import Any, NoReturn

import msgpack
from xxhash import xxh3_64_intdigest

from dualplane.codec.specs import Spec, spec_of_row

MAX_DEPTH = 250  # two msgpack levels and two Python frames for each, which is inside the limits of both
LARGE = 1 << 16  # from this length on, str and bytes travel as tensors
PLAIN_LEVELS = 4  # how far down `is_plain` looks; it is asked again at each level, so this bounds the repeated work

# The tags of the nodes that are no kind's.
TENSOR = 0
PLAIN = 1
POOLED = 2
LONE_TENSOR: bytes = msgpack.packb((TENSOR, 0))  # the packed tree of a value that is one dense tensor

MAGIC = b"\xc1"  # the one byte that starts no msgpack value
_VERSION = 2  # which only a skeleton with a pool or with a kind of that format needs
_HEADER = struct.Struct("<cBQ")  # magic byte, version, checksum of the rest
_TABLE_SIZE = struct.Struct("<Q")
_TABLE_START = _HEADER.size + _TABLE_SIZE.size
_SHORT = 1 << 10


def is_plain(items: Iterable[Any], levels: int) -> bool:
    """Whether msgpack alone carries all of `items` unchanged, looking through `levels` of lists and dicts."""
    for item in items:
        cls = type(item)
        if cls is str or cls is bytes:
            if len(item) >= LARGE:
                return False
        elif cls is int:
            if item.bit_length() > 63:
                return False
        elif cls is float or cls is bool or item is None:
            continue
        elif cls is dict and levels:
            if not (is_plain(item.values(), levels - 1) and is_plain(item, 0)):
                return False
        elif not (cls is list and levels and is_plain(item, levels - 1)):
            return False
    return True


_idle_packers: list[Any] = []


def pack(item: Any) -> bytes:
    """`item` in msgpack. It holds only what `is_plain` accepts, in lists, tuples and dicts."""
    try:
        packer = _idle_packers.pop()  # making one costs as much as packing a small value, and threads cannot share it
    except IndexError:
        packer = msgpack.Packer()
    try:
        packed: bytes = packer.pack(item)
    except UnicodeEncodeError:
        packed = msgpack.packb(item, unicode_errors="surrogatepass")
    else:
        if len(packed) < 1 << 20:  # a packer never shrinks its buffer
            _idle_packers.append(packer)
    return packed


def unpack(data: bytes) -> Any:
    """The inverse of `pack`."""
    if len(data) > _SHORT:
        # msgpack allocates each list at its declared length. A dry run shows that the items are really there.
        dry_run = msgpack.Unpacker(max_buffer_size=len(data), read_size=len(data))
        dry_run.feed(data)
        dry_run.skip()
    return msgpack.unpackb(
        data, strict_map_key=False, unicode_errors="surrogatepass", ext_hook=_refuse_extension, max_ext_len=0
    )


def _refuse_extension(code: int, data: bytes) -> NoReturn:
    raise ValueError(f"msgpack extension {code} has no place in a skeleton")


def pack_skeleton(table: bytes, tree: bytes, version: int = 1) -> bytes:
    """The skeleton with this packed table of specs and this packed tree."""
    body = b"".join((_TABLE_SIZE.pack(len(table)), table, tree))
    return _HEADER.pack(MAGIC, version, xxh3_64_intdigest(body)) + body


def format_of(skeleton: bytes) -> int:
    """The oldest format that has all that a skeleton uses. Its first two bytes are enough to tell."""
    return skeleton[1] if skeleton[:1] == MAGIC else 1


def unpack_skeleton(skeleton: bytes) -> tuple[tuple[Spec, ...], bytes]:
    """The specs and the packed tree of a skeleton that starts with `MAGIC`."""
    return _cached_skeleton(skeleton) if len(skeleton) < _SHORT else _read_skeleton(skeleton)


def _read_skeleton(skeleton: bytes) -> tuple[tuple[Spec, ...], bytes]:
    _, version, checksum = _HEADER.unpack_from(skeleton)
    if not 1 <= version <= _VERSION:
        raise ValueError(f"it has format {version}, and this release of dualplane reads up to format {_VERSION}")
    if xxh3_64_intdigest(memoryview(skeleton)[_HEADER.size :]) != checksum:
        raise ValueError("its checksum is wrong")
    tree_start = _TABLE_START + _TABLE_SIZE.unpack_from(skeleton, _HEADER.size)[0]
    table = skeleton[_TABLE_START:tree_start]
    read_table = _cached_table if len(table) < 1 << 18 else _read_table
    return read_table(table), skeleton[tree_start:]


def _read_table(table: bytes) -> tuple[Spec, ...]:
    rows, row_of_tensor = unpack(table)
    distinct = {number: spec_of_row(*row) for number, row in enumerate(rows)}
    return tuple(map(distinct.__getitem__, row_of_tensor))


# A loop sends the same tensors at every step, often in the very same skeleton.
_cached_skeleton = functools.lru_cache(maxsize=256)(_read_skeleton)
_cached_table = functools.lru_cache(maxsize=32)(_read_table)


def parse(skeleton: bytes) -> tuple[tuple[Spec, ...], Any]:
    """The specs and the root item of any skeleton."""
    if skeleton[:1] != MAGIC:
        return (), [PLAIN, unpack(skeleton)]
    specs, tree = unpack_skeleton(skeleton)
    return specs, unpack(tree)
