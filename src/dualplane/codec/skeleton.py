"""The bytes of a skeleton. docs/values.md describes the format, which checkpoints keep for ever.

A plain value is bare msgpack. Any other is a header, a table, and a tree. _native/skeleton.h repeats the constants.
"""

import functools
import struct
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import msgpack
from xxhash import xxh3_64, xxh3_64_intdigest

from dualplane.codec.specs import Spec, spec_of_row

MAX_DEPTH = 250  # two msgpack levels and two Python frames for each, which is inside the limits of both
LARGE = 1 << 16  # from this length on, str and bytes travel as tensors

# The limits of a bare skeleton.
PLAIN_LEVELS = 4
PLAIN_BYTES = 4096
PLAIN_CONTAINERS = 64

# Up to these lengths, a str or bytes and a tuple of such scalars are written out wherever they stand.
SHORT_TEXT = 64
SHORT_TUPLE = 16
RECORD_KEYS = 128  # the most that a head has

# The tags of the nodes that are no kind's.
TENSOR = 0
PLAIN = 1
POOLED = 2
REFERENCE = 3
SHARED = 4
RECORD = 5
LONE_TENSOR: bytes = msgpack.packb((TENSOR, 0))  # the packed tree of a value that is one dense tensor

MAGIC = b"\xc1"  # the one byte that starts no msgpack value
VERSION = 2
_HEADER = struct.Struct("<cBQ")  # magic byte, version, checksum of the rest
_TABLE_SIZE = struct.Struct("<Q")
_TABLE_START = _HEADER.size + _TABLE_SIZE.size
_FLOAT = struct.Struct(">d")  # as msgpack has it, after a byte for its type
_SHORT = 1 << 10


Groups = Sequence[tuple[Spec, Sequence[int]]]  # each distinct spec, with the indices of the tensors that have it


class Head(NamedTuple):
    """What the records of one class, or the dicts, with the same keys have in common."""

    tag: int
    name: str | None
    keys: tuple[str, ...]


class Header(NamedTuple):
    """All of a skeleton that comes before its tree."""

    version: int
    specs: tuple[Spec, ...]
    groups: Groups
    heads: tuple[Head, ...]
    tree_start: int


def is_plain(items: Iterable[Any], levels: int, too_long: int = LARGE) -> bool:
    """Whether msgpack alone carries all of `items` unchanged, looking through `levels` of lists and dicts."""
    for item in items:
        cls = type(item)
        if cls is str or cls is bytes:
            if len(item) >= too_long:
                return False
        elif cls is int:
            if item.bit_length() > 63:
                return False
        elif cls is float or cls is bool or item is None:
            continue
        elif cls is dict and levels:
            if not (is_plain(item.values(), levels - 1, too_long) and is_plain(item, 0, too_long)):
                return False
        elif not (cls is list and levels and is_plain(item, levels - 1, too_long)):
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


def unpack(data: bytes, **hooks: Any) -> Any:
    """The inverse of `pack`."""
    if len(data) > _SHORT:
        # msgpack allocates each list at its declared length. A dry run shows that the items are really there.
        dry_run = msgpack.Unpacker(max_buffer_size=len(data), read_size=len(data))
        dry_run.feed(data)
        dry_run.skip()
    return msgpack.unpackb(
        data, strict_map_key=False, unicode_errors="surrogatepass", ext_hook=_refuse_extension, max_ext_len=0, **hooks
    )


def _refuse_extension(code: int, data: bytes) -> NoReturn:
    raise ValueError(f"msgpack extension {code} has no place in a skeleton")


def pack_skeleton(table: bytes, tree: bytes, version: int = VERSION) -> bytes:
    """The skeleton with this packed table and this packed tree."""
    start = _TABLE_SIZE.pack(len(table)) + table
    checksum = xxh3_64(start)
    checksum.update(tree)
    return b"".join((_HEADER.pack(MAGIC, version, checksum.intdigest()), start, tree))


def find_floats(skeleton: bytes, floats: Iterable[float]) -> list[int]:
    """Where each of these stands in a skeleton, for `with_floats`. Empty unless each stands there once."""
    packed = list(map(pack, floats))
    return [skeleton.index(one) + 1 for one in packed] if all(skeleton.count(one) == 1 for one in packed) else []


def with_floats(skeleton: bytes, floats: Mapping[int, float]) -> bytes:
    """The skeleton with other floats at some offsets."""
    patched = bytearray(skeleton)
    for offset, value in floats.items():
        _FLOAT.pack_into(patched, offset, value)
    if skeleton[:1] == MAGIC:
        _HEADER.pack_into(patched, 0, MAGIC, skeleton[1], xxh3_64_intdigest(patched[_HEADER.size :]))
    return bytes(patched)


def format_of(skeleton: bytes) -> int:
    """The format that a skeleton has. Its first two bytes are enough to tell."""
    return skeleton[1] if skeleton[:1] == MAGIC else 1


def is_outdated(skeleton: bytes) -> bool:
    """Whether an earlier release wrote it, and this one would write other bytes for the same value."""
    return skeleton[:1] == MAGIC and skeleton[1] < VERSION


def read_header(skeleton: bytes) -> Header:
    """The header of a skeleton that starts with `MAGIC`, once its checksum is seen to be right."""
    return _cached_header(skeleton) if len(skeleton) < _SHORT else _read_header(skeleton)


def _read_header(skeleton: bytes) -> Header:
    _, version, checksum = _HEADER.unpack_from(skeleton)
    if not 1 <= version <= VERSION:
        raise ValueError(f"it has format {version}, and this release of dualplane reads up to format {VERSION}")
    if xxh3_64_intdigest(memoryview(skeleton)[_HEADER.size :]) != checksum:
        raise ValueError("its checksum is wrong")
    tree_start = _TABLE_START + _TABLE_SIZE.unpack_from(skeleton, _HEADER.size)[0]
    table = skeleton[_TABLE_START:tree_start]
    read_table = _cached_table if len(table) < 1 << 18 else _read_table
    return Header(version, *read_table(table), tree_start)


def _read_table(table: bytes) -> tuple[tuple[Spec, ...], Groups, tuple[Head, ...]]:
    rows, row_of_tensor, *heads = unpack(table)
    distinct = {number: spec_of_row(*row) for number, row in enumerate(rows)}
    indices = defaultdict(list)
    for index, number in enumerate(row_of_tensor):
        indices[number].append(index)
    groups = [(distinct[number], own) for number, own in indices.items()]
    return tuple(map(distinct.__getitem__, row_of_tensor)), groups, tuple(map(_read_head, heads))


def _read_head(row: list[Any]) -> Head:
    tag, name, keys = row
    if len(set(keys)) != len(keys):
        raise ValueError("a head has a key twice")
    return Head(tag, name, tuple(map(sys.intern, keys)))


# A loop sends the same tensors at every step, often in the very same skeleton.
_cached_header = functools.lru_cache(maxsize=256)(_read_header)
_cached_table = functools.lru_cache(maxsize=32)(_read_table)
