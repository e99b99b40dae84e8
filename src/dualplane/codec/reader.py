"""From a skeleton and its tensors back to the value. Nothing in the skeleton is taken on trust.

The Reader builds one object from its finished parts. The walk that finishes them is _native/decoder.c, or else the
Reader's own, which gives the same value and also finds an error's path.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from dualplane.codec.errors import PathError, raise_damaged
from dualplane.codec.items import divide, kind_tagged, kind_with_head, parse, unpack_node
from dualplane.codec.kinds.containers import DICT
from dualplane.codec.kinds.custom import PICKLED, PYTREE, REGISTERED
from dualplane.codec.kinds.kind import Kind
from dualplane.codec.kinds.objects import direct_allocator
from dualplane.codec.kinds.repeats import SCALARS, TOO_REPETITIVE, Repeats
from dualplane.codec.paths import step
from dualplane.codec.pool import PoolReader
from dualplane.codec.skeleton import PLAIN, POOLED, SHARED, TENSOR, Head, Header
from dualplane.errors import DecodeError, raise_if_interruption
from dualplane.system.collector import uncollected

try:
    from dualplane._native.decoder import read_tree
except ImportError:
    read_tree = None  # type: ignore[assignment]


@uncollected
def read(skeleton: bytes, header: Header, tensors: Sequence[Tensor], allow_pickle: bool) -> Any:
    if read_tree is not None and header.version > 1:
        reader = Reader(tensors, allow_pickle, header.heads)
        try:
            return read_tree(skeleton, header.tree_start, reader, tensors, reader.shared, {})
        except Exception as error:
            raise_if_interruption(error)
    return Reader(tensors, allow_pickle).read(parse(skeleton)[1])


class Reader:
    """The decoder of one value."""

    def __init__(self, tensors: Sequence[Tensor], allow_pickle: bool, heads: Sequence[Head] = ()) -> None:
        self.shared: dict[int, Any] = {}  # by serial, or by the id of a SHARED item
        self._taken: dict[int, Any] = {}  # by the id of a POOLED item, which an out= may have put in several places
        self._tensors = tensors
        self._allow_pickle = allow_pickle
        self._heads = heads
        self._classes: dict[tuple[int, str], type] = {}

    def read(self, item: Any) -> Any:
        """The value that `item` stands for. Raises DecodeError."""
        try:
            return self._values([item], 0)[0]
        except PathError as problem:  # The node is well-formed, but this process cannot make what it stands for.
            raise DecodeError(f"{problem.path('value')} cannot be rebuilt: {problem}") from problem.__cause__
        except Exception as error:
            raise_damaged(error)

    def build(self, tag: int, name: Any, parts: list[Any]) -> Any:
        """The value of a node of format 2, whose parts are values already."""
        if tag == POOLED:
            return self._pool.take(name, *parts)
        kind = kind_tagged(tag)
        fields, keys, children = divide(kind, parts)
        self._check_parts(kind, fields, keys)
        return _make(kind, self._class(kind, name), fields, keys, children)

    def recipe(self, number: int) -> tuple[Callable[..., Any] | None, type | None, tuple[str, ...]]:
        """`(allocate, cls, keys)` for a head. A tuple is `allocate(cls, values)`. Others are filled key by key."""
        tag, name, keys = self._heads[number]
        kind = kind_with_head(tag)
        cls = self._class(kind, name)
        if kind is DICT:
            return None, dict, keys
        if allocate := direct_allocator(kind, cls, keys):
            return allocate, cls, keys
        return lambda _, values: _make(kind, cls, [empty() for empty in kind.fields], keys, values), tuple, keys

    def check_repeats(self, values: Iterable[Any]) -> None:
        """Refuse values that are about to be hashed or searched, if sharing would make that endless."""
        if self._repeats.are_excessive(values):
            raise PathError(f"{TOO_REPETITIVE}.")

    @functools.cached_property
    def _pool(self) -> PoolReader:
        return PoolReader(self._tensors[-1])

    @functools.cached_property
    def _repeats(self) -> Repeats:
        return Repeats(printing=False)

    def _values(self, items: list[Any], depth: int, kind: Kind | None = None, keys: Any = None) -> list[Any]:
        """The value of each item. Children come with their parent's `kind` and `keys`, which name one that fails."""
        values: list[Any] = []
        tensors = self._tensors
        try:
            for item in items:
                if type(item) is not list:
                    values.append(item)
                elif item[0] == TENSOR:
                    values.append(tensors[item[1]])
                elif item[0] == PLAIN:
                    values.append(item[1])
                elif item[0] == POOLED:
                    if id(item) not in self._taken:
                        self._taken[id(item)] = self._pool.take(item[1], item[2])
                    values.append(self._taken[id(item)])
                elif item[0] == SHARED:
                    if id(item) not in self.shared:
                        self.shared[id(item)] = self._values(item[2:], depth)[0]
                    values.append(self.shared[id(item)])
                else:
                    values.append(self._node(item, depth + 1))
        except PathError as problem:
            if kind is not None:
                problem.steps.append(step(kind, len(values) if keys is None else keys[len(values)]))
            raise
        return values

    def _node(self, node: list[Any], depth: int) -> Any:
        kind, name, fields, keys, items, serial = unpack_node(node, depth)
        if serial in self.shared:
            return self.shared[serial]
        cls = self._class(kind, name)
        if fields:
            fields = self._values(fields, depth)
        if keys is not None and list in map(type, keys):
            keys = self._values(keys, depth)
        self._check_parts(kind, fields, keys)
        value = _make(kind, cls, fields, keys, items and self._values(items, depth, kind, keys))
        if kind.shared and serial is not None:
            self.shared[serial] = value
        return value

    def _check_parts(self, kind: Kind, fields: list[Any], keys: list[Any] | None) -> None:
        _check_types(kind, tuple(map(type, fields)))
        if self.shared and not SCALARS.issuperset(map(type, fields)):
            for position, field in enumerate(fields):
                if position not in kind.unread:
                    self.check_repeats(field if kind.fields[position] is list else (field,))
        if self.shared and keys:
            self.check_repeats(keys)

    def _class(self, kind: Kind, name: Any) -> type | None:
        if kind is PICKLED and not self._allow_pickle:
            raise PathError("it was pickled. Open this side with allow_pickle=True too, if you trust the sender.")
        if kind.accepts is None:
            return kind.types[0] if kind.types else None
        if type(name) is not str:
            raise ValueError(f"node {kind.tag} names no class")
        cls = self._classes.get((kind.tag, name))
        if cls is None:
            cls = kind.find(name)
            if cls is None:
                raise PathError(_missing_class(kind, name))
            if not kind.accepts(cls):
                raise PathError(f"{name.replace(':', '.')} is another kind of class here than on the sender.")
            self._classes[kind.tag, name] = cls
        return cls


@functools.lru_cache(maxsize=1024)
def _check_types(kind: Kind, types: tuple[type, ...]) -> None:
    for cls, expected in zip(types, kind.fields, strict=True):
        if expected is not object and cls not in (expected if type(expected) is tuple else (expected,)):
            raise ValueError(f"a field of node {kind.tag} is a {cls.__name__}")


def _make(kind: Kind, cls: type | None, fields: list[Any], keys: Sequence[Any] | None, children: Any) -> Any:
    if keys is not None:
        children = dict(zip(keys, children, strict=True))
        if len(children) != len(keys):
            raise PathError("keys that differed on the sender are equal here.")
    try:
        return kind.unflatten(cls, children, *fields)
    except Exception as error:
        raise_if_interruption(error)
        what = "unpickling it" if cls is None else f"making a {cls.__qualname__}"
        raise PathError(f"{what} raised {type(error).__name__}: {error!s:.300}") from error


def _missing_class(kind: Kind, name: str) -> str:
    module, _, qualified = name[:300].partition(":")
    if kind is REGISTERED:
        return f"{module}.{qualified} is not registered here. Call dp.register_type for it in every process."
    if kind is PYTREE:
        return f"{module}.{qualified} is not registered with torch's pytree here. Register it in every process."
    return f"there is no class {qualified} in a loaded module {module}. Decoding imports nothing: import it first."
